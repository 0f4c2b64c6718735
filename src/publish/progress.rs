//! A bar on stderr, if that is a terminal. Anywhere else only the messages appear.

use std::fmt::Display;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::terminal::say;

/// Clones share the bar. It is not drawn until a stage begins.
#[derive(Clone)]
pub(super) struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Self {
        Self(ProgressBar::hidden())
    }

    pub fn checking(&self, bytes: u64) {
        self.begin("checking [{wide_bar}] {decimal_bytes} of {decimal_total_bytes}, {eta} left", bytes);
    }

    pub fn sending(&self, items: u64) {
        self.begin("sending  [{wide_bar}] {human_pos} of {human_len} items, {eta} left", items);
    }

    fn begin(&self, template: &str, length: u64) {
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        self.end();
        self.0.set_style(style.progress_chars("=> "));
        self.0.set_length(length);
        self.0.reset();
        self.0.set_draw_target(ProgressDrawTarget::stderr());
    }

    /// By bytes or by items, as the stage has it.
    pub fn advance(&self, count: usize) {
        self.0.inc(count as u64);
    }

    /// Leaves no trace of the bar.
    pub fn end(&self) {
        self.0.finish_and_clear();
        self.0.set_draw_target(ProgressDrawTarget::hidden());
    }

    /// Writes a line above the bar.
    pub fn say(&self, message: impl Display) {
        self.0.suspend(|| say(message));
    }
}
