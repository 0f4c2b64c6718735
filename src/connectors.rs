//! Runs a connector from the command line: over HTTP, with its messages on stderr, until a signal.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use hourglass_client::Client;
use hourglass_connector::{Component, Context, Event, Failure, Health, Progress, RemoteNode, Reporter, Stop};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::terminal::say;

pub(crate) fn context(client: &Client) -> Context {
    let stderr = Stderr { bar: ProgressBar::hidden(), failing: Mutex::default() };
    let reporter = Reporter::new(move |event| stderr.show(event));
    Context { node: Arc::new(RemoteNode(client.clone())), stop: Stop::default(), reporter }
}

/// From here on, the first SIGINT or SIGTERM requests a clean stop, and a second ends the process at once.
pub(crate) fn stop_on_signal(stop: &Stop) -> Result<(), Failure> {
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|error| Failure::other(format!("cannot catch signals: {error}")))?;
    let stop = stop.clone();
    std::thread::spawn(move || {
        let mut signals = signals.forever();
        signals.next();
        stop.request();
        signals.next();
        std::process::exit(1);
    });
    Ok(())
}

struct Stderr {
    /// It is drawn only if stderr is a terminal.
    bar: ProgressBar,
    failing: Mutex<BTreeSet<Component>>,
}

impl Stderr {
    fn show(&self, event: Event) {
        match event {
            Event::Info(message) | Event::Gap(message) => self.say(&message),
            Event::Warning(message) => self.say(&format!("warning: {message}")),
            Event::Health(component, health) => self.show_health(component, health),
            Event::Progress(Progress::Checking { bytes }) => {
                self.start_bar("checking [{wide_bar}] {decimal_bytes} of {decimal_total_bytes}, {eta} left", bytes);
            }
            Event::Progress(Progress::Sending { items }) => {
                self.start_bar("sending  [{wide_bar}] {human_pos} of {human_len} items, {eta} left", items);
            }
            Event::Progress(Progress::Advanced(count)) => self.bar.inc(count as u64),
            Event::Progress(Progress::Finished) => self.clear_bar(),
        }
    }

    fn show_health(&self, component: Component, health: Health) {
        let mut failing = self.failing.lock().unwrap_or_else(PoisonError::into_inner);
        let was_failing = failing.remove(&component);
        match (health, component) {
            (Health::Failing(cause), _) => {
                failing.insert(component);
                self.show(if component == Component::Destination { Event::Info(cause) } else { Event::Warning(cause) });
            }
            (Health::Healthy, Component::Destination) if was_failing => self.say("posting works again"),
            (Health::Healthy, Component::Input) if was_failing => self.say("the new file could be opened after all"),
            // A source says by itself that it is waiting for its file.
            (Health::Healthy | Health::FileMissing(_), _) => {}
        }
    }

    /// Writes a line above the bar.
    fn say(&self, message: &str) {
        self.bar.suspend(|| say(message));
    }

    fn start_bar(&self, template: &str, length: u64) {
        self.clear_bar();
        self.bar.set_style(ProgressStyle::with_template(template).expect("a valid template").progress_chars("=> "));
        self.bar.set_length(length);
        self.bar.reset();
        self.bar.set_draw_target(ProgressDrawTarget::stderr());
    }

    fn clear_bar(&self) {
        self.bar.finish_and_clear();
        self.bar.set_draw_target(ProgressDrawTarget::hidden());
    }
}
