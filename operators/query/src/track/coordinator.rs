//! The top of a tracked query. It emits a group's row again whenever the row or its error bound changes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hourglass_expr::{Column, Scalar, Scope, Term};
use hourglass_model::entry::{Bound, RowMarks};
use hourglass_model::operator::{Archive, Emission, Engine, Input, Row, StepContext};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, Timestamp, codec};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::CoordinatorProgram;
use super::answers::{Answer, Estimates, rounded_up};
use super::message::Presence;
use super::site::EFFORT;
use super::store::SummaryStore;
use super::updates::values_of;
use crate::engine::{failure, write_row};
use crate::program::{Heading, WINDOW};
use crate::run::{Context, Frame, Library};

/// A group's rows are at least this far apart, and further if computing them takes long.
const SPACING: Duration = Duration::from_millis(100);
const NANOS_PER_ENTRY: u64 = 50;
/// Producers that have just joined get this long to report, before a row names them as missing.
const JOIN_GRACE: Duration = Duration::from_secs(1);
const MAX_JOINED_GROUPS: usize = 100_000;
const FUEL_PER_ROW: u64 = 200_000;
const MISMATCHED_VALUE: &str = "a number beyond 1e30 or a value of the wrong type";

/// The encoded group keys, one for each table.
type Group = Vec<Bytes>;

pub(crate) struct Coordinator {
    program: CoordinatorProgram,
    library: Library,
    store: SummaryStore,
    state: State,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    /// For each table, the keys that it has readings of.
    parts: BTreeMap<usize, BTreeSet<Bytes>>,
    /// A hash of each group's last row.
    given: BTreeMap<Group, u64>,
    due: BTreeSet<Group>,
    missing: Vec<Endpoint>,
    window: Option<Range<i64>>,
    /// Readings in the window were left out, since they were dated far ahead when they came.
    #[serde(default)]
    is_partial: bool,
    /// The effort spent since the last round began.
    effort: u64,
    quiet_until: Time,
    #[serde(rename = "welcome_until")]
    join_grace_until: Time,
    #[serde(rename = "is_welcoming")]
    is_in_join_grace: bool,
    #[serde(rename = "has_given_all")]
    has_emitted_all: bool,
}

impl Coordinator {
    pub(crate) fn new(mut program: CoordinatorProgram, snapshot: Option<&[u8]>) -> Option<Coordinator> {
        let firsts = program.inputs.iter().map(|(_, first)| *first).collect();
        let (store, state) = SummaryStore::open(program.site.clone(), firsts, snapshot)?;
        Some(Coordinator { library: Library::new(std::mem::take(&mut program.blocks)), program, store, state })
    }

    fn has_changes(&self) -> bool {
        let received = &self.store.received;
        received.failure.is_none()
            && (!received.dirty.is_empty()
                || received.has_presence_changes
                || self.state.is_in_join_grace
                || (received.is_finished && !self.state.has_emitted_all))
    }

    fn begin_round(&mut self, now: Time) {
        let window = self.store.window();
        let received = &mut self.store.received;
        let state = &mut self.state;
        // With every reading left out there is no window, and only an empty row can tell the consumer so.
        let is_all_left_out = window.is_none() && received.diagnostics.values().any(|it| it.partial.is_some());
        let mut is_partial = is_all_left_out;
        if let Some(window) = &window {
            for diagnostics in received.diagnostics.values_mut() {
                diagnostics.partial.take_if(|(_, last)| *last < window.start);
                is_partial |= diagnostics.partial.is_some_and(|(first, _)| first < window.end);
            }
        }
        let mut changes_all = state.window != window || state.is_partial != is_partial;
        state.effort = 0;
        state.quiet_until = now + SPACING;
        if std::mem::take(&mut received.has_presence_changes) || state.is_in_join_grace {
            let missing =
                received.inflows.presences().into_iter().filter(|(_, presence)| *presence == Presence::Missing);
            let missing = Vec::from_iter(missing.map(|(name, _)| name));
            state.is_in_join_grace = now < state.join_grace_until && missing != state.missing && !missing.is_empty();
            if state.is_in_join_grace && !received.is_finished {
                return;
            }
            changes_all = changes_all || missing != state.missing;
            state.is_in_join_grace = false;
            state.missing = missing;
        }
        state.window = window;
        state.is_partial = is_partial;
        let mut dirty = BTreeMap::<usize, BTreeSet<Bytes>>::new();
        for (measure, id) in std::mem::take(&mut received.dirty) {
            for (table, _) in self.program.tables.iter().enumerate().filter(|(_, it)| it.contains(&measure)) {
                dirty.entry(table).or_default().insert(id.0.clone());
                state.parts.entry(table).or_default().insert(id.0.clone());
            }
        }
        let tables = 0..self.program.tables.len();
        let none = BTreeSet::new();
        let count =
            tables.clone().map(|it| state.parts.get(&it).map_or(0, BTreeSet::len)).fold(1, usize::saturating_mul);
        if tables.len() > 1 && count > MAX_JOINED_GROUPS {
            return self.store.fail(format!("the join has over {MAX_JOINED_GROUPS} groups; group by fewer values"));
        }
        for (changed, keys) in dirty.iter().filter(|_| count > 0) {
            let parts =
                tables.clone().map(|it| if it == *changed { keys } else { state.parts.get(&it).unwrap_or(&none) });
            state.due.extend(parts.fold(vec![Group::new()], |groups, keys| {
                let extended = |group: &Group| {
                    Vec::from_iter(keys.iter().map(|key| [&group[..], std::slice::from_ref(key)].concat()))
                };
                groups.iter().flat_map(extended).collect()
            }));
        }
        state.due.extend(state.given.keys().filter(|_| changes_all).cloned());
        state.has_emitted_all = received.is_finished;
        if is_all_left_out || (state.has_emitted_all && self.program.keys.is_empty()) {
            state.due.insert(vec![Bytes::new(); tables.len()]);
        }
    }

    fn emit_rows(&mut self, moment: StepContext, out: &mut Vec<Emission>) {
        if self.state.due.is_empty() {
            self.begin_round(moment.time);
        }
        let limit = self.state.effort + EFFORT;
        while self.state.effort < limit
            && let Some(group) = self.state.due.pop_first()
        {
            out.extend(self.row_of(group, moment).map(Emission::Row));
        }
        let rest = Duration::from_nanos(self.state.effort.saturating_mul(NANOS_PER_ENTRY));
        self.state.quiet_until = moment.time + rest.max(SPACING);
    }

    /// A group's row, or `None` if it is the same as the last. A group that has left the window gets one last, empty
    /// row.
    fn row_of(&mut self, group: Group, moment: StepContext) -> Option<Row> {
        let program = &self.program;
        let state = &mut self.state;
        let estimates = Estimates::of(&self.store, &program.tables, &group, state.window.clone().unwrap_or(0..1));
        let answers =
            Vec::from_iter(program.statistics.iter().map(|statistic| estimates.answer(statistic, program.bound)));
        state.effort += estimates.effort() + answers.iter().map(|answer| answer.effort).sum::<u64>();
        let is_gone = estimates.empty_tables().next().is_some();
        for table in estimates.empty_tables() {
            state.parts.entry(table).or_default().remove(&group[table]);
        }

        let keys = Vec::from_iter(group.iter().map(|keys| values_of(keys)));
        let keys = program.keys.iter().map(|(table, at)| keys.get(*table)?.get(*at).cloned());
        let values =
            Vec::from_iter(keys.map(Option::unwrap_or_default).chain(answers.iter().map(|it| it.value.clone())));
        let window = state.window.as_ref().map(|it| (Timestamp::from_micros(it.start), Timestamp::from_micros(it.end)));
        let times = Vec::from_iter(window.into_iter().flat_map(<[Timestamp; 2]>::from).map(Scalar::Time));
        let context = Context::new(&self.library, FUEL_PER_ROW, moment.memory);
        let outer = Frame::first(&context, WINDOW, &times);
        let frame = outer.with(program.slot, &values);
        let json = write_row(&program.headings, &Vec::from_iter(program.outputs.iter().map(|term| frame.value(term))));
        let missing = state.missing.iter().map(Endpoint::to_string).collect();
        let marks = RowMarks {
            window,
            missing,
            bound: Some(program.error_bound(&answers)),
            is_partial: state.is_partial,
            ..RowMarks::default()
        };

        let hash = xxh3_64(&codec::encode(&(Bytes::from(json.clone()), &marks)));
        let is_lone = (state.is_partial && state.window.is_none())
            || (program.keys.is_empty() && (state.has_emitted_all || state.given.contains_key(&group)));
        let is_new = if is_gone && !is_lone {
            state.given.remove(&group).is_some()
        } else {
            state.given.insert(group, hash) != Some(hash)
        };
        is_new.then(|| Row { json, time: moment.wall, marks: Arc::new(marks), item: None })
    }
}

impl CoordinatorProgram {
    fn error_bound(&self, answers: &[Answer]) -> Bound {
        let loosest = answers.iter().map(|answer| answer.bound).fold(0.0, f64::max);
        let error = |(heading, term): (&Heading, &Term)| match (heading, term) {
            (Heading::Named(name), Term::Column(Column { row, index })) if *row == self.slot => {
                Some((name.clone(), rounded_up(answers.get(index.checked_sub(self.keys.len())?)?.error?)))
            }
            _ => None,
        };
        Bound {
            relative: if loosest <= self.bound { self.bound } else { rounded_up(loosest).min(1.0) },
            absolute: self.headings.iter().zip(&self.outputs).filter_map(error).collect(),
        }
    }
}

impl Engine for Coordinator {
    fn step(&mut self, moment: StepContext, input: &Input, _: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        match input {
            _ if self.failure().is_some() => return false,
            Input::Tick if self.deadline(moment) > moment.time => return false,
            Input::Tick => self.emit_rows(moment, out),
            _ if !self.store.take(input, moment.memory) => return false,
            // Leave a gap between grace periods, so that producers which keep joining cannot hold up the rows.
            Input::Expect { .. }
                if self.state.join_grace_until == Time::ZERO
                    || moment.time.since(self.state.join_grace_until) > JOIN_GRACE =>
            {
                self.state.join_grace_until = moment.time + JOIN_GRACE;
            }
            _ => {}
        }
        if let Some(why) = self.failure() {
            out.push(failure(why));
            self.state = State::default();
        }
        true
    }

    fn is_busy(&self) -> bool {
        !self.state.due.is_empty() || (self.store.received.is_finished && self.has_changes())
    }

    fn deadline(&self, moment: StepContext) -> Time {
        if self.is_busy() {
            moment.time
        } else if self.has_changes() {
            self.state.quiet_until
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
        self.store.snapshot(&self.state)
    }

    fn warnings(&self) -> Vec<String> {
        let diagnostics = self.store.received.diagnostics.iter();
        let inputs =
            diagnostics.filter_map(|(at, diagnostics)| Some((&self.program.inputs.get(*at as usize)?.0, diagnostics)));
        let warnings = BTreeSet::from_iter(
            inputs.flat_map(|(input, diagnostics)| diagnostics.warnings(input, MISMATCHED_VALUE, "did not count")),
        );
        self.failure().map(|why| format!("the query has stopped: {why}")).into_iter().chain(warnings).collect()
    }
}
