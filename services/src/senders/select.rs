//! Which of a transmission's items each flow wants. This is where a circuit's filters run: at the source, so that what
//! nobody wants never crosses a link.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use hourglass_expr::{ItemView, Verdict};
use hourglass_model::entry::{Entry, Item};
use hourglass_model::{Endpoint, FlowId, Timestamp};

use super::SendCursor;
use crate::catalog::EraView;
use crate::flow::{Begin, FlowSpec, Tally};
use crate::regroup::{Mask, regroup};

/// The positions in `range`, with short runs joined and recipients kept.
pub(super) fn clip(stored: &[Entry], range: Range<usize>) -> Vec<Entry> {
    let mut first = 0;
    let mut clipped = Vec::new();
    for alike in stored.chunk_by(|one, other| one.recipients == other.recipients) {
        let groups = regroup(alike, |index, _| range.contains(&(first + index)).then_some(()));
        clipped
            .extend(groups.into_iter().map(|((), entry)| Entry { recipients: alike[0].recipients.clone(), ..entry }));
        first += positions(alike);
    }
    clipped
}

/// The positions in `range`, with every run kept apart.
pub(super) fn clip_each(stored: &[Entry], range: Range<usize>) -> Vec<Entry> {
    let (mut first, mut clipped) = (0, Vec::with_capacity(stored.len()));
    for entry in stored.chunks(1) {
        let end = first + positions(entry);
        if range.start <= first && end <= range.end {
            clipped.extend_from_slice(entry);
        } else {
            clipped.extend(clip(entry, range.start.saturating_sub(first)..range.end.saturating_sub(first)));
        }
        first = end;
    }
    clipped
}

/// What filters could not judge, by the filter key of the flows that have them.
pub(super) type Tallies = BTreeMap<Bytes, Tally>;

fn positions(entries: &[Entry]) -> usize {
    entries.iter().map(|entry| entry.span() as usize).sum()
}

pub(super) struct Wanted<'a> {
    entries: &'a [Entry],
    source: &'a Endpoint,
    era: &'a EraView<'a>,
    by_filter_key: BTreeMap<Bytes, Option<Mask>>,
    tallies: &'a mut Tallies,
}

impl<'a> Wanted<'a> {
    pub(super) fn new(
        entries: &'a [Entry],
        source: &'a Endpoint,
        era: &'a EraView<'a>,
        tallies: &'a mut Tallies,
    ) -> Wanted<'a> {
        Wanted { entries, source, era, by_filter_key: BTreeMap::new(), tallies }
    }

    /// `None` if the flow wants them all.
    pub(super) fn by(&mut self, cursor: &SendCursor) -> Option<Mask> {
        if cursor.spec.is_from_producer() && !cursor.spec.selections.iter().any(|selection| self.era.fits(selection)) {
            return Some(Mask::default());
        }
        if !self.by_filter_key.contains_key(&cursor.filter_key) {
            let mut tally = Tally::default();
            self.by_filter_key.insert(cursor.filter_key.clone(), self.filter(&cursor.spec, &mut tally));
            if !cursor.spec.filters.is_empty() {
                self.tallies.entry(cursor.filter_key.clone()).or_default().add(&tally);
            }
        }
        let filtered = self.by_filter_key.get(&cursor.filter_key)?;
        let is_for_it = |entry: &Entry| entry.is_for(cursor.spec.id.circuit);
        if self.entries.iter().all(is_for_it) {
            return filtered.clone();
        }
        let addressed =
            self.entries.iter().flat_map(|entry| std::iter::repeat_n(is_for_it(entry), entry.span() as usize));
        Some(addressed.enumerate().map(|(at, is)| is && filtered.as_ref().is_none_or(|mask| mask.get(at))).collect())
    }

    fn filter(&self, spec: &FlowSpec, tally: &mut Tally) -> Option<Mask> {
        let from = match spec.begin {
            Begin::EventTime(from) => Some(from),
            Begin::Creation | Begin::Earlier(_) | Begin::Oldest => None,
        };
        if spec.filters.is_empty() && from.is_none() && spec.before.is_none() {
            return None;
        }
        let predicates = &self.era.description.predicates;
        let mut passes = |producer: &str, accepted: Timestamp, Item { kind, payload, time, .. }: Item<'_>| {
            from.is_none_or(|from| time >= from)
                && spec.before.is_none_or(|before| time < before || (spec.or_accepted_before && accepted < before))
                && spec.filters.iter().all(|filter| {
                    let verdict = filter.judge(&ItemView { kind, payload, time, producer, predicates });
                    tally.count(verdict);
                    verdict == Verdict::Match
                })
        };
        let mut flags = Vec::with_capacity(positions(self.entries));
        for entry in self.entries {
            match entry.run() {
                Some(run) => {
                    let producer = run.origin.as_ref().map_or(self.source, |origin| &origin.producer).to_string();
                    flags.extend(run.items().map(|item| passes(&producer, run.accepted, item)));
                }
                None => flags.push(true),
            }
        }
        flags.contains(&false).then(|| flags.into_iter().collect())
    }
}

/// Keeps only what some flow wants, and restates each mask over what is kept.
pub(crate) fn narrow(entries: Vec<Entry>, masks: &mut [(FlowId, Option<Mask>)]) -> Vec<Entry> {
    let mut union = Mask::default();
    for (_, mask) in masks.iter() {
        match mask {
            Some(mask) => union.add(mask),
            None => return entries.into_iter().map(|entry| Entry { recipients: None, ..entry }).collect(),
        }
    }
    let kept: Vec<usize> = (0..positions(&entries)).filter(|at| union.get(*at)).collect();
    for (_, mask) in masks {
        *mask = mask.take().filter(|own| *own != union).map(|own| kept.iter().map(|at| own.get(*at)).collect());
    }
    regroup(&entries, |index, _| union.get(index).then_some(())).into_iter().map(|((), entry)| entry).collect()
}
