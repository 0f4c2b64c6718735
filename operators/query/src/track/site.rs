//! The part of a tracked query that runs at each provider with producers, and at each parent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::operator::{Archive, Emission, Engine, Input, SitePosition, StepContext};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, codec};
use serde::{Deserialize, Serialize};

use super::SiteProgram;
use super::message::{CellId, Message, Presence};
use super::store::SummaryStore;
use crate::engine::{Diagnostics, has_seen_more, seen_by_either, widen};

/// The least time between two messages, so that a burst costs only one.
const SPACING: Duration = Duration::from_millis(50);
/// The most bytes that one step may send. `EFFORT` is about how many entries it may process.
const FULL_BYTES: usize = 512 << 10;
pub(super) const EFFORT: u64 = 2_000_000;

pub(crate) struct Site {
    store: SummaryStore,
    reporter: Reporter,
}

#[derive(Default, Serialize, Deserialize)]
struct Reporter {
    serial: u64,
    /// The receiver has, or will have, every message since the last reset.
    #[serde(rename = "is_in_step")]
    is_in_sync: bool,
    #[serde(rename = "told")]
    reported: BTreeMap<Endpoint, Presence>,
    /// The fields that were reported as seen. The next field has those reported with type mismatches.
    #[serde(rename = "told_seen")]
    reported_seen: Option<u64>,
    #[serde(rename = "told_misfits")]
    reported_mismatches: BTreeSet<String>,
    /// The times of the readings that it has reported as left out.
    #[serde(default)]
    reported_partial: Option<(i64, i64)>,
    #[serde(rename = "has_said_all")]
    has_flushed: bool,
    round: Option<Round>,
    quiet_until: Time,
}

/// One pass of reporting: the cells still to check, and the changes of presence to send after them.
#[derive(Serialize, Deserialize)]
struct Round {
    cells: BTreeSet<(usize, CellId)>,
    #[serde(rename = "words")]
    presences: Vec<(Endpoint, Presence)>,
    #[serde(rename = "is_afresh")]
    is_reset: bool,
    is_last: bool,
}

impl Site {
    pub(crate) fn new(program: SiteProgram, snapshot: Option<&[u8]>) -> Option<Site> {
        let (mut store, reporter) = SummaryStore::open(program, Vec::new(), snapshot)?;
        store.received.site_position.get_or_insert(SitePosition { depth: 1, levels: 1, sites: 1 });
        Some(Site { store, reporter })
    }

    /// Whether there is a new kind of warning, which is worth a message. Mere counts go with whatever is sent next.
    fn has_new_diagnostics(&self) -> bool {
        let is_new_kind = |diagnostics: &Diagnostics| {
            let is_reported = |(first, last): (i64, i64)| {
                self.reporter.reported_partial.is_some_and(|it| it.0 <= first && last <= it.1)
            };
            has_seen_more(diagnostics.seen, self.reporter.reported_seen)
                || !diagnostics.partial.is_none_or(is_reported)
                || diagnostics.type_mismatches.keys().any(|field| !self.reporter.reported_mismatches.contains(field))
        };
        self.store.received.diagnostics.values().any(is_new_kind)
    }

    fn has_changes(&self) -> bool {
        let received = &self.store.received;
        let reporter = &self.reporter;
        let is_dirty = !received.dirty.is_empty() || received.has_presence_changes || self.has_new_diagnostics();
        !reporter.is_in_sync
            || (received.failure.is_none() && (is_dirty || (received.is_finished && !reporter.has_flushed)))
    }

    fn begin_round(&mut self) -> Round {
        let store = &mut self.store;
        let reporter = &mut self.reporter;
        let is_reset = !reporter.is_in_sync;
        reporter.is_in_sync = true;
        if is_reset {
            for cell_map in &mut store.cell_maps {
                cell_map.reset_reported();
            }
            reporter.reported = Default::default();
            reporter.has_flushed = Default::default();
        }
        let mut presences = Vec::new();
        let mut has_grown = false;
        if std::mem::take(&mut store.received.has_presence_changes) || is_reset {
            let now = store.received.inflows.presences();
            let sites = store.received.inflows.sites();
            has_grown = store.received.sites != sites;
            store.received.sites = sites;
            presences.extend(
                reporter.reported.keys().filter(|it| !now.contains_key(it)).map(|it| (it.clone(), Presence::Ended)),
            );
            presences.extend(
                now.clone().into_iter().filter(|(name, presence)| reporter.reported.get(name) != Some(presence)),
            );
            reporter.reported = now;
        }
        let is_over =
            store.received.is_finished || reporter.reported.values().all(|presence| *presence == Presence::Ended);
        if (is_over && !reporter.has_flushed) || is_reset || (has_grown && !is_over) {
            store.mark_all_dirty();
        }
        reporter.has_flushed = is_over;
        Round { cells: std::mem::take(&mut store.received.dirty), presences, is_reset, is_last: is_over }
    }

    fn send_message(&mut self, now: Time, out: &mut Vec<Emission>) {
        let mut round = self.reporter.round.take().unwrap_or_else(|| self.begin_round());
        let mut message = Message { is_reset: std::mem::take(&mut round.is_reset), ..Message::default() };
        let mut bytes = 0;
        let mut effort = 0;
        while bytes < FULL_BYTES
            && effort < EFFORT
            && let Some((measure, id)) = round.cells.pop_first()
        {
            let (report, own_effort) = self.store.report(measure, &id, round.is_last);
            bytes += report.as_ref().map_or(0, |it| it.len() + id.0.len());
            effort += own_effort;
            message.items.extend(report.map(|report| (measure, id, report.into())));
        }
        if round.cells.is_empty() {
            message.presences = round.presences
        } else {
            self.reporter.round = Some(round)
        }
        self.reporter.quiet_until = now + SPACING;
        if message.items.is_empty() && message.presences.is_empty() && !message.is_reset && !self.has_new_diagnostics()
        {
            return;
        }
        let reporter = &mut self.reporter;
        for diagnostics in std::mem::take(&mut self.store.received.diagnostics).into_values() {
            message.diagnostics.absorb(diagnostics);
        }
        message.diagnostics.seen =
            message.diagnostics.seen.filter(|seen| has_seen_more(Some(*seen), reporter.reported_seen));
        reporter.reported_seen = seen_by_either(reporter.reported_seen, message.diagnostics.seen);
        reporter.reported_mismatches.extend(message.diagnostics.type_mismatches.keys().cloned());
        if let Some(times) = message.diagnostics.partial {
            widen(&mut reporter.reported_partial, times);
        }
        if message.is_reset {
            message.diagnostics.partial = reporter.reported_partial;
        }
        message.diagnostics.failure.clone_from(&self.store.received.failure);
        message.serial = Some(reporter.serial);
        reporter.serial = reporter.serial.wrapping_add(1);
        out.push(Emission::PartialResult(codec::encode(&message)));
    }
}

impl Engine for Site {
    fn step(&mut self, moment: StepContext, input: &Input, _: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        match input {
            Input::Tick if self.deadline(moment) > moment.time => return false,
            Input::Tick => self.send_message(moment.time, out),
            Input::Resend => {
                self.reporter.is_in_sync = false;
                self.reporter.round = None;
            }
            _ if self.failure().is_some() => return false,
            Input::SitePosition(site_position) if self.store.received.site_position == Some(*site_position) => {
                return false;
            }
            Input::SitePosition(site_position) => {
                self.store.received.site_position = Some(*site_position);
                self.store.mark_all_dirty();
            }
            _ if !self.store.take(input, moment.memory) => return false,
            _ if std::mem::take(&mut self.store.received.has_child_reset) || self.failure().is_some() => {
                self.reporter.is_in_sync = false;
                self.reporter.round = None;
            }
            _ => {}
        }
        true
    }

    fn is_busy(&self) -> bool {
        self.reporter.round.is_some() || (self.store.received.is_finished && self.has_changes())
    }

    fn deadline(&self, moment: StepContext) -> Time {
        if self.is_busy() {
            moment.time
        } else if self.has_changes() {
            self.reporter.quiet_until
        } else {
            Time::NEVER
        }
    }

    fn failure(&self) -> Option<&str> {
        self.store.received.failure.as_deref()
    }

    fn bytes(&self) -> u64 {
        self.store.bytes()
    }

    fn snapshot(&self) -> Vec<u8> {
        self.store.snapshot(&self.reporter)
    }
}
