//! The readings that one request carries.

use hourglass_model::Timestamp;
use serde::{Deserialize, Serialize};

/// A body is also a record of the spool, so its fields are part of that format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Body {
    /// Random for each run of a proxy.
    pub(super) run: String,
    /// How many readings that run took before these.
    pub(super) first: u64,
    pub(super) readings: u64,
    /// In the format of [`hourglass_connector::timed`], by the uptime of that run.
    pub(super) lines: String,
    /// The time at which that run's uptime was zero. Only a later run needs it.
    pub(super) started: Timestamp,
}

impl Body {
    /// Its `Idempotency-Key`, in a numbered series.
    pub(super) fn key(&self) -> String {
        format!("{}-{}", self.run, self.first)
    }

    /// Whether the two have the same last reading.
    pub(super) fn ends_as(&self, other: &Body) -> bool {
        self.run == other.run && self.first + self.readings == other.first + other.readings
    }

    /// Splits the body in two, unless it has a single reading. A later run splits at the same place, so the halves keep
    /// their keys.
    pub(super) fn halves(&self) -> Option<[Body; 2]> {
        let half = self.readings / 2;
        let (end, _) = self.lines.match_indices('\n').take(half as usize).last()?;
        let (before, after) = self.lines.split_at(end + 1);
        let part = |first, readings, lines: &str| Body {
            run: self.run.clone(),
            first,
            readings,
            lines: lines.into(),
            started: self.started,
        };
        Some([part(self.first, half, before), part(self.first + half, self.readings - half, after)])
    }
}
