//! What a provider tells the cores about itself.

use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_services::losses::Loss;
use serde::{Deserialize, Serialize};

use super::growth::{Growth, TOLERANCE, differ};

pub(super) const MAX_LOSSES: usize = 20;
const MAX_CORES: usize = 64;
const MAX_TEXT_BYTES: usize = 600;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Summary {
    /// The backlog, unless it is so young that it is only on its way.
    pub(super) backlog: u64,
    pub(super) backlog_age: Duration,
    pub(super) is_draining: bool,
    /// How the backlog would grow in an outage. `None` until that is known.
    pub(super) growth: Option<Growth>,
    /// Accepted readings a second.
    pub(super) rate: f64,
    pub(super) buffer_percent: u64,
    /// The round trip to an edge's home.
    pub(super) rtt_ms: Option<f64>,
    /// The cores that a core has no link to.
    pub(super) unlinked_cores: Vec<ProviderName>,
    pub(super) unseen_losses: u64,
    /// The latest of those.
    pub(super) losses: Vec<Loss>,
    pub(super) warnings: u64,
    pub(super) first_warning: Option<String>,
}

/// How much a summary differs from the one that the cores have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Difference {
    Negligible,
    Minor,
    /// The picture that the cores have would mislead.
    Major,
}

impl Summary {
    pub(super) fn difference_from(&self, sent: &Summary) -> Difference {
        let has_moved = |fraction: f64| {
            let has_grown_otherwise = match (&self.growth, &sent.growth) {
                (Some(growth), Some(sent)) => growth.differs_from(sent, fraction),
                (growth, sent) => growth.is_some() != sent.is_some(),
            };
            has_grown_otherwise || differ(self.backlog as f64, sent.backlog as f64, fraction, 0.0)
        };
        let is_major = has_moved(0.5)
            || (self.warnings, self.unseen_losses) != (sent.warnings, sent.unseen_losses)
            || self.unlinked_cores != sent.unlinked_cores;
        let is_minor = has_moved(TOLERANCE)
            || differ(self.rate, sent.rate, 2.0 * TOLERANCE, 0.05)
            || differ(self.rtt_ms.unwrap_or(0.0), sent.rtt_ms.unwrap_or(0.0), 0.5, 20.0)
            || self.buffer_percent.abs_diff(sent.buffer_percent) > 1
            || (self.is_draining, &self.losses, &self.first_warning)
                != (sent.is_draining, &sent.losses, &sent.first_warning);
        match (is_major, is_minor) {
            (true, _) => Difference::Major,
            (false, true) => Difference::Minor,
            (false, false) => Difference::Negligible,
        }
    }

    /// Cuts what came from a peer down to the size that is kept.
    pub(super) fn bounded(mut self) -> Summary {
        self.losses.truncate(MAX_LOSSES);
        self.unlinked_cores.truncate(MAX_CORES);
        let of_losses = self.losses.iter_mut().flat_map(|Loss { subject, .. }| {
            subject.circuit.iter_mut().flat_map(|(_, name)| name).chain([&mut subject.reason])
        });
        for text in of_losses.chain(&mut self.first_warning) {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
            text.shrink_to_fit();
        }
        self.losses.shrink_to_fit();
        self.unlinked_cores.shrink_to_fit();
        self
    }
}
