//! The top of a tracked query. It gives a group's row again whenever that changes, or what may be claimed for it does.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hourglass_expr::{Column, Scalar, Scope, Term};
use hourglass_model::entry::{Bound, RowMarks};
use hourglass_model::operator::{Archive, Emission, Engine, Input, Moment, Row};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, Timestamp, codec};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::CoordinatorProgram;
use super::answers::{Answer, Estimates, rounded_up};
use super::holdings::Holdings;
use super::message::Presence;
use super::site::EFFORT;
use super::updates::values_of;
use crate::engine::{failure, write_row};
use crate::program::{Heading, WINDOW};
use crate::run::{Context, Frame, Library};

/// A group's rows are at least this far apart, and further where working them out takes long.
const SPACING: Duration = Duration::from_millis(100);
const NANOS_AN_ENTRY: u64 = 50;
/// Producers that have just joined get this long to report, before a row names them as missing.
const WELCOME: Duration = Duration::from_secs(1);
const MAX_JOINED_GROUPS: usize = 100_000;
const FUEL_A_ROW: u64 = 200_000;
const MISFIT: &str = "a number beyond 1e30 or a value of the wrong type";

/// The keys of each table.
type Group = Vec<Bytes>;

pub(crate) struct Coordinator {
    program: CoordinatorProgram,
    library: Library,
    holdings: Holdings,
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
    /// Since the last round began.
    effort: u64,
    quiet_until: Time,
    welcome_until: Time,
    is_welcoming: bool,
    has_given_all: bool,
}

impl Coordinator {
    pub(crate) fn new(mut program: CoordinatorProgram, snapshot: Option<&[u8]>) -> Option<Coordinator> {
        let firsts = program.inputs.iter().map(|(_, first)| *first).collect();
        let (holdings, state) = Holdings::open(program.site.clone(), firsts, snapshot)?;
        Some(Coordinator { library: Library::new(std::mem::take(&mut program.blocks)), program, holdings, state })
    }

    fn has_news(&self) -> bool {
        let heard = &self.holdings.heard;
        heard.failure.is_none()
            && (!heard.stirred.is_empty()
                || heard.has_news_of_producers
                || self.state.is_welcoming
                || (heard.is_finished && !self.state.has_given_all))
    }

    fn begin_round(&mut self, now: Time) {
        let (window, heard, state) = (self.holdings.window(), &mut self.holdings.heard, &mut self.state);
        let before = (state.window.clone(), state.is_partial);
        let mut changes_all = std::mem::replace(&mut state.window, window.clone()) != window;
        (state.effort, state.quiet_until) = (0, now + SPACING);
        let mut is_partial = false;
        for (notes, window) in heard.notes.values_mut().zip(window.iter().cycle()) {
            notes.partial.take_if(|(_, last)| *last < window.start);
            is_partial |= notes.partial.is_some_and(|(first, _)| first < window.end);
        }
        changes_all |= state.is_partial != is_partial;
        state.is_partial = is_partial;
        if std::mem::take(&mut heard.has_news_of_producers) || state.is_welcoming {
            let missing = heard.inflows.presences().into_iter().filter(|(_, word)| *word == Presence::Missing);
            let missing = Vec::from_iter(missing.map(|(name, _)| name));
            state.is_welcoming = now < state.welcome_until && missing != state.missing && !missing.is_empty();
            if state.is_welcoming && !heard.is_finished {
                // The next round would no longer see that anything has changed for every group.
                (state.window, state.is_partial) = before;
                return;
            }
            (changes_all, state.is_welcoming) = (changes_all || missing != state.missing, false);
            state.missing = missing;
        }
        let mut stirred = BTreeMap::<usize, BTreeSet<Bytes>>::new();
        for (measure, id) in std::mem::take(&mut heard.stirred) {
            for (table, _) in self.program.tables.iter().enumerate().filter(|(_, it)| it.contains(&measure)) {
                stirred.entry(table).or_default().insert(id.0.clone());
                state.parts.entry(table).or_default().insert(id.0.clone());
            }
        }
        let (tables, none) = (0..self.program.tables.len(), BTreeSet::new());
        let count =
            tables.clone().map(|it| state.parts.get(&it).map_or(0, BTreeSet::len)).fold(1, usize::saturating_mul);
        if tables.len() > 1 && count > MAX_JOINED_GROUPS {
            return self.holdings.fail(format!("the join has over {MAX_JOINED_GROUPS} groups; group by fewer values"));
        }
        for (changed, keys) in stirred.iter().filter(|_| count > 0) {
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
        state.has_given_all = heard.is_finished;
        if state.has_given_all && self.program.keys.is_empty() {
            state.due.insert(vec![Bytes::new(); tables.len()]);
        }
    }

    fn give_rows(&mut self, moment: Moment, out: &mut Vec<Emission>) {
        if self.state.due.is_empty() {
            self.begin_round(moment.time);
        }
        let limit = self.state.effort + EFFORT;
        while self.state.effort < limit
            && let Some(group) = self.state.due.pop_first()
        {
            out.extend(self.row_of(group, moment).map(Emission::Row));
        }
        let rest = Duration::from_nanos(self.state.effort.saturating_mul(NANOS_AN_ENTRY));
        self.state.quiet_until = moment.time + rest.max(SPACING);
    }

    /// `None` if it is the same as the last. A group that has left the window gets one more row, of nothing.
    fn row_of(&mut self, group: Group, moment: Moment) -> Option<Row> {
        let (program, state) = (&self.program, &mut self.state);
        let estimates = Estimates::of(&self.holdings, &program.tables, &group, state.window.clone().unwrap_or(0..1));
        let answers = Vec::from_iter(program.asks.iter().map(|ask| estimates.answer(ask, program.bound)));
        state.effort += estimates.effort() + answers.iter().map(|answer| answer.effort).sum::<u64>();
        let is_gone = estimates.empty_tables().next().is_some();
        estimates.empty_tables().for_each(|table| _ = state.parts.entry(table).or_default().remove(&group[table]));

        let keys = Vec::from_iter(group.iter().map(|keys| values_of(keys)));
        let keys = program.keys.iter().map(|(table, at)| keys.get(*table)?.get(*at).cloned());
        let values =
            Vec::from_iter(keys.map(Option::unwrap_or_default).chain(answers.iter().map(|it| it.value.clone())));
        let window = state.window.as_ref().map(|it| (Timestamp::from_micros(it.start), Timestamp::from_micros(it.end)));
        let times = Vec::from_iter(window.into_iter().flat_map(<[Timestamp; 2]>::from).map(Scalar::Time));
        let context = Context::new(&self.library, FUEL_A_ROW, moment.memory);
        let outer = Frame::first(&context, WINDOW, &times);
        let frame = outer.with(program.slot, &values);
        let json = write_row(&program.headings, &Vec::from_iter(program.outputs.iter().map(|term| frame.value(term))));
        let missing = state.missing.iter().map(Endpoint::to_string).collect();
        let bound = Some(program.claim(&answers));
        let marks = RowMarks { window, missing, bound, is_partial: state.is_partial, ..RowMarks::default() };

        let hash = xxh3_64(&codec::encode(&(Bytes::from(json.clone()), &marks)));
        let is_lone = program.keys.is_empty() && (state.has_given_all || state.given.contains_key(&group));
        let is_new = match is_gone && !is_lone {
            true => state.given.remove(&group).is_some(),
            false => state.given.insert(group, hash) != Some(hash),
        };
        is_new.then(|| Row { json, time: moment.wall, marks: Arc::new(marks), item: None })
    }
}

impl CoordinatorProgram {
    fn claim(&self, answers: &[Answer]) -> Bound {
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
    fn step(&mut self, moment: Moment, input: &Input, _: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        match input {
            _ if self.failure().is_some() => return false,
            Input::Tick if self.deadline(moment) > moment.time => return false,
            Input::Tick => self.give_rows(moment, out),
            _ if !self.holdings.take(input, moment.memory) => return false,
            // With a rest between welcomes, so that producers which keep joining cannot hold the rows up.
            Input::Expect { .. }
                if self.state.welcome_until == Time::ZERO || moment.time.since(self.state.welcome_until) > WELCOME =>
            {
                self.state.welcome_until = moment.time + WELCOME;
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
        !self.state.due.is_empty() || (self.holdings.heard.is_finished && self.has_news())
    }

    fn deadline(&self, moment: Moment) -> Time {
        match () {
            () if self.is_busy() => moment.time,
            () if self.has_news() => self.state.quiet_until,
            () => Time::NEVER,
        }
    }

    fn failure(&self) -> Option<&str> {
        self.holdings.heard.failure.as_deref()
    }

    fn bytes(&self) -> u64 {
        self.holdings.bytes()
    }

    fn snapshot(&self) -> Vec<u8> {
        self.holdings.snapshot(&self.state)
    }

    fn warnings(&self) -> Vec<String> {
        let notes = self.holdings.heard.notes.iter();
        let inputs = notes.filter_map(|(at, notes)| Some((&self.program.inputs.get(*at as usize)?.0, notes)));
        let warnings =
            BTreeSet::from_iter(inputs.flat_map(|(input, notes)| notes.warnings(input, MISFIT, "did not count")));
        self.failure().map(|why| format!("the query has stopped: {why}")).into_iter().chain(warnings).collect()
    }
}
