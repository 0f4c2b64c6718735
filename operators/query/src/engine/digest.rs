//! What a scan or a merge sends up. It is MessagePack, with whatever is empty left out.
//!
//! A producer that is not named is the source of the flow.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::entry::{Origin, RowMarks};
use hourglass_model::{Endpoint, Epoch, Topic, codec};
use serde::{Deserialize, Serialize};

use super::Notes;
use crate::program::{FAR, Row};
use crate::run::Cells;

pub(crate) const UNREADABLE: &str = "a provider sent a digest that cannot be read; run the same version on all";

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Digest {
    /// They hold once the slices and rows are taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) words: Vec<Word>,
    /// By their start.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) slices: BTreeMap<i64, Slice>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) batches: Vec<Batch>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) sections: Vec<Section>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) notes: Notes,
}

/// How far a producer has come.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Word {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) producer: Option<Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) latest: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) state: State,
    /// How long its provider may be away.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) grace: Option<Duration>,
    /// How much older than their acceptance its readings have lately been, if the scan has seen any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) delay: Option<i64>,
    /// The merge that speaks for it cannot reach it.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) is_away: bool,
    /// If it gives a query's rows: the producers that those lack, each with the time from which they do.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) missing: BTreeMap<String, i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum State {
    #[default]
    Active,
    /// Its provider vouches that it had had nothing more at this wall time.
    Idle(i64),
    /// Only release 0.1.0 says this. The producer may come back, so it has passed nothing by that.
    Ended,
    /// It has given all of its range, or will give this query no more.
    Complete,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Slice(pub(super) Cells, pub(super) Vec<Part>);

/// The items in a slice that one producer gave in one epoch, for saying which were late.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Part {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) producer: Option<Endpoint>,
    pub(super) epoch: Epoch,
    /// The first and the last.
    pub(super) seqs: (u64, u64),
    pub(super) count: u64,
}

impl Slice {
    pub(super) fn credit(&mut self, producer: Option<&Endpoint>, epoch: Epoch, seqs: (u64, u64), count: u64) {
        // Parts come mostly in runs, and one too many only costs a notice.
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

/// What came of another query's rows for one window. They are kept apart, since a revision may replace them.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Section {
    pub(super) origin: Origin,
    /// With a revision's number, it replaces the earlier sections for its window.
    pub(super) marks: RowMarks,
    pub(super) time: i64,
    pub(super) epoch: Epoch,
    /// The first and the last.
    pub(super) seqs: (u64, u64),
    pub(super) cells: Cells,
    pub(super) rows: Vec<(u64, Row)>,
}

impl Digest {
    /// One that cannot be read is a failure of the query, since whatever it stood for would be missing.
    pub(super) fn read(bytes: &[u8]) -> Digest {
        codec::decode(bytes).ok().filter(Digest::is_sane).unwrap_or_else(|| {
            let failure = Some(UNREADABLE.to_owned());
            Digest { notes: Notes { failure, ..Notes::default() }, ..Digest::default() }
        })
    }

    fn is_sane(&self) -> bool {
        let idle_at = |word: &Word| if let State::Idle(at) = word.state { Some(at) } else { None };
        let mut times = (self.words.iter().flat_map(|word| word.latest.into_iter().chain(idle_at(word))))
            .chain(self.slices.keys().copied())
            .chain(self.batches.iter().flat_map(|batch| &batch.rows).map(|(_, time, _)| *time))
            .chain(self.words.iter().flat_map(|word| word.missing.values().copied().chain(word.delay)))
            .chain(self.sections.iter().map(|section| section.time))
            .chain(self.notes.sampled.into_iter().chain(self.notes.partial).flat_map(<[i64; 2]>::from));
        times.all(|time| (-FAR..=FAR).contains(&time))
    }
}
