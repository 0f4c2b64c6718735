//! The partial result that a scan or a merge sends towards the root. It is MessagePack, with empty fields left out.
//!
//! Wherever `producer` is `None`, the producer is the source of the flow.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::entry::{Origin, RowMarks};
use hourglass_model::{Endpoint, Epoch, Topic, codec};
use serde::{Deserialize, Serialize};

use super::Diagnostics;
use crate::program::{MAX_TIME, Row};
use crate::run::Cells;

pub(crate) const UNREADABLE: &str = "a provider sent a partial result that cannot be read; run the same version on all";

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct PartialResult {
    /// The progress reports take effect after the slices and rows have been applied.
    #[serde(rename = "words", skip_serializing_if = "Vec::is_empty")]
    pub(super) reports: Vec<ProgressReport>,
    /// Partial aggregates, by the start of their slice of time.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) slices: BTreeMap<i64, Slice>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) batches: Vec<Batch>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) sections: Vec<Section>,
    #[serde(rename = "notes", skip_serializing_if = "is_default")]
    pub(super) diagnostics: Diagnostics,
}

/// One producer's watermark and state.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ProgressReport {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) producer: Option<Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) latest: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) state: State,
    /// How long the producer's provider may be unreachable before windows stop waiting for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) grace: Option<Duration>,
    /// The learned delay: how much older than their acceptance the producer's recent readings were. `None` if the scan
    /// has seen none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) delay: Option<i64>,
    /// The merge that forwards this report cannot reach the producer.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) is_away: bool,
    /// If the producer is another query: the producers that its rows lack, each with the time from which it is missing.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) missing: BTreeMap<String, i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum State {
    #[default]
    Active,
    /// The producer's provider had no more items for it as of this wall time.
    Idle(i64),
    /// Only release 0.1.0 sends this. The producer may come back, so its watermark does not advance.
    Ended,
    /// The producer has given all of its range, or will give this query no more.
    Complete,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Slice(pub(super) Cells, pub(super) Vec<Part>);

/// The items that one producer contributed to a slice in one epoch, so that a `late` notice can name them.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Part {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) producer: Option<Endpoint>,
    pub(super) epoch: Epoch,
    /// The first and the last sequence number.
    pub(super) seqs: (u64, u64),
    pub(super) count: u64,
}

impl Slice {
    pub(super) fn add_part(&mut self, producer: Option<&Endpoint>, epoch: Epoch, seqs: (u64, u64), count: u64) {
        // Search only the recent parts. Items mostly come in runs, and a duplicate part only costs an extra notice.
        let mut recent = self.1.iter_mut().rev().take(8);
        match recent.find(|part| part.epoch == epoch && part.producer.as_ref() == producer) {
            Some(part) => {
                part.seqs = (part.seqs.0.min(seqs.0), part.seqs.1.max(seqs.1));
                part.count = part.count.saturating_add(count);
            }
            None => self.1.push(Part { producer: producer.cloned(), epoch, seqs, count }),
        }
    }
}

/// Rows from one producer's items, each with its item's sequence number and time.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Batch {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) producer: Option<Endpoint>,
    pub(super) topic: Option<Topic>,
    pub(super) epoch: Epoch,
    pub(super) rows: Vec<(u64, i64, Row)>,
}

/// The results for one window of another query's rows. They are kept apart, because a revision may replace them.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Section {
    pub(super) origin: Origin,
    /// If the marks have a revision number, this section replaces the earlier sections for its window.
    pub(super) marks: RowMarks,
    pub(super) time: i64,
    pub(super) epoch: Epoch,
    /// The first and the last sequence number.
    pub(super) seqs: (u64, u64),
    pub(super) cells: Cells,
    pub(super) rows: Vec<(u64, Row)>,
}

impl PartialResult {
    /// Unreadable bytes give a partial result that fails the query, because the items that they covered would be
    /// missing.
    pub(super) fn read(bytes: &[u8]) -> PartialResult {
        codec::decode(bytes).ok().filter(PartialResult::is_valid).unwrap_or_else(|| {
            let failure = Some(UNREADABLE.to_owned());
            PartialResult { diagnostics: Diagnostics { failure, ..Diagnostics::default() }, ..PartialResult::default() }
        })
    }

    fn is_valid(&self) -> bool {
        let idle_at = |report: &ProgressReport| if let State::Idle(at) = report.state { Some(at) } else { None };
        let mut times = (self.reports.iter().flat_map(|report| report.latest.into_iter().chain(idle_at(report))))
            .chain(self.slices.keys().copied())
            .chain(self.batches.iter().flat_map(|batch| &batch.rows).map(|(_, time, _)| *time))
            .chain(self.reports.iter().flat_map(|report| report.missing.values().copied().chain(report.delay)))
            .chain(self.sections.iter().map(|section| section.time))
            .chain(self.diagnostics.sampled.into_iter().chain(self.diagnostics.partial).flat_map(<[i64; 2]>::from));
        times.all(|time| (-MAX_TIME..=MAX_TIME).contains(&time))
    }
}
