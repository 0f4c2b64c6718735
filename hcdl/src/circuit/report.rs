//! Collects errors by byte offset as they are found, and gives them lines and columns at the end.

use hourglass_model::diagnostic::Locator;
use hourglass_model::{Diagnostic, Diagnostics};

/// Nobody reads more errors than this, and a response should not be larger than its request.
const MAX_ERRORS: usize = 100;

#[derive(Default)]
pub(super) struct Report(Vec<(usize, String)>);

impl Report {
    pub(super) fn add(&mut self, offset: usize, message: impl Into<String>) {
        if !self.is_full() {
            self.0.push((offset, message.into()));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.len() >= MAX_ERRORS
    }

    /// Removes the errors that lie after `offset`.
    pub(super) fn retract_after(&mut self, offset: usize) {
        self.0.retain(|(at, _)| *at <= offset);
    }

    pub(super) fn into_errors(mut self, text: &str) -> Diagnostics {
        self.0.sort_by_key(|(offset, _)| *offset);
        let mut locator = Locator::new(text);
        Diagnostics(
            self.0
                .into_iter()
                .map(|(offset, message)| Diagnostic { position: locator.locate(offset), message })
                .collect(),
        )
    }
}
