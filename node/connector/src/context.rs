//! What a connector is given, and what it reports to whoever runs it.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{NodeApi, Stop};

#[derive(Clone)]
pub struct Context {
    /// `stop` does not interrupt calls to this node, so that a connector can still clean up.
    pub node: Arc<dyn NodeApi>,
    pub stop: Stop,
    pub reporter: Reporter,
}

/// Passes a connector's events on: to stderr on the command line, and to the log and the status inside a node.
#[derive(Clone)]
pub struct Reporter(Arc<dyn Fn(Event) + Send + Sync>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Info(String),
    Warning(String),
    /// A circuit has lost items.
    Gap(String),
    /// The health of a component has changed. Every component is healthy until the connector says otherwise.
    Health(Component, Health),
    Progress(Progress),
}

/// A part of a connector that can fail while the connector keeps running. The most important comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    /// Where a sink writes.
    Destination,
    /// What a source reads.
    Input,
    /// Where the connector saves its position.
    Checkpoint,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Healthy,
    /// The connector is waiting for this file to be created.
    FileMissing(PathBuf),
    /// With the cause and its consequence, for the user.
    Failing(String),
}

/// How far a source has got through an input of known size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Checking {
        bytes: u64,
    },
    Sending {
        items: u64,
    },
    /// By so many bytes while checking, or so many items while sending.
    Advanced(usize),
    Finished,
}

impl Reporter {
    pub fn new(handle: impl Fn(Event) + Send + Sync + 'static) -> Reporter {
        Reporter(Arc::new(handle))
    }

    pub fn info(&self, message: impl Display) {
        self.0(Event::Info(message.to_string()));
    }

    pub fn warn(&self, message: impl Display) {
        self.0(Event::Warning(message.to_string()));
    }

    pub fn gap(&self, message: impl Display) {
        self.0(Event::Gap(message.to_string()));
    }

    pub fn health(&self, component: Component, health: Health) {
        self.0(Event::Health(component, health));
    }

    pub fn progress(&self, progress: Progress) {
        self.0(Event::Progress(progress));
    }
}

/// `1 item`, `2 items`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
