//! The watermarks of a lane's producers at one moment, and which producers a row lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::operator::StepContext;
use hourglass_model::{Endpoint, REGISTRY};

use super::partial_result::State;
use super::roster::{Listed, Roster};
use super::{FAR_AHEAD, upgrade};
use crate::program::{MAX_TIME, RootProgram, WindowTiming, clamp_time, floor};

/// The default wait while revisions are on. It can be short, since a producer that returns revises the window.
const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(5 * 60);

/// The watermark of one producer. It also stands in for a query input that has no producer yet, or for the producers
/// that the registry has not listed. `name` is then the topic, or the registry.
pub(super) struct ProducerWatermark<'a> {
    pub(super) name: Result<&'a Endpoint, &'a str>,
    pub(super) reached: i64,
    /// The watermark before the lateness is subtracted, or `None` if the provider will soon advance it with an idle
    /// report.
    pub(super) latest: Option<i64>,
    /// Up to this time, the producer has passed windows from which other producers may be missing.
    pub(super) high_watermark: i64,
    pub(super) wait: Option<Duration>,
}

pub(super) struct Watermarks<'a> {
    pub(super) per_producer: Vec<ProducerWatermark<'a>>,
    members: Vec<Listed<'a>>,
    timing: WindowTiming,
    /// The wall clock less the lateness. No window is final before this has passed its end.
    pub(super) clock_limit: i64,
    /// A timer can make a row due without new input.
    pub(super) waits_on_clock: bool,
}

fn wait_for(program: &RootProgram, grace: Option<Duration>, moment: StepContext) -> Option<Duration> {
    let default = (program.revises() && !moment.is_of_first_release()).then_some(DEFAULT_MAX_WAIT);
    (!program.is_strict()).then(|| program.max_wait.or(default).or(grace).unwrap_or(moment.grace))
}

/// The watermark of each member. `newest` is the latest time in the lane's input.
fn per_producer<'a>(
    program: &RootProgram,
    timing: WindowTiming,
    members: &[Listed<'a>],
    lacks_registry: bool,
    newest: i64,
    moment: StepContext,
) -> Vec<ProducerWatermark<'a>> {
    let clock_limit = clamp_time(moment.wall) - timing.lateness;
    let reachable = members.iter().filter(|(.., member)| !member.is_away());
    let reachable_watermark =
        reachable.map(|(.., member)| member.progress() - timing.lateness).fold(clock_limit, i64::min);
    let high_watermark_if_away = reachable_watermark.min(newest + program.tail);
    let watermark = |(_, name, member): &Listed<'a>| {
        let progress = member.progress();
        let own = member.latest.unwrap_or(-MAX_TIME);
        let reached = progress - timing.lateness;
        let mut high_watermark = (own - timing.lateness).max(reached.min(own + member.delay() + program.tail));
        if member.is_away() {
            high_watermark = high_watermark.max(high_watermark_if_away);
        }
        ProducerWatermark {
            name: Ok(name),
            reached,
            latest: (member.state == State::Active || member.is_away()).then_some(progress),
            high_watermark: high_watermark.min(clock_limit),
            wait: wait_for(program, member.grace, moment),
        }
    };
    let unknown_producers = lacks_registry.then(|| ProducerWatermark {
        name: Err(REGISTRY),
        reached: -MAX_TIME,
        latest: Some(-MAX_TIME),
        high_watermark: high_watermark_if_away,
        wait: wait_for(program, None, moment),
    });
    members.iter().map(watermark).chain(unknown_producers).collect()
}

impl<'a> Watermarks<'a> {
    /// The watermarks for one producer's lane, or for the shared lane if `producer` is `None`.
    pub(super) fn of(
        program: &'a RootProgram,
        timing: WindowTiming,
        roster: &'a Roster,
        (producer, newest): (Option<&Endpoint>, i64),
        moment: StepContext,
    ) -> Watermarks<'a> {
        let members = producer.map_or_else(|| roster.members().collect(), |producer| roster.members_for(producer));
        let lacks_registry = producer.is_none() && roster.may_be_incomplete();
        let wall = clamp_time(moment.wall);
        let is_first_release = moment.is_of_first_release();
        let clock_limit = if is_first_release { wall + FAR_AHEAD + program.tail } else { wall - timing.lateness };
        let (mut per_producer, once_ended) = if is_first_release {
            upgrade::per_producer(program, timing, &members, moment)
        } else {
            (per_producer(program, timing, &members, lacks_registry, newest, moment), MAX_TIME)
        };
        if producer.is_none() && program.nodes.iter().any(|node| node.tables.len() > 1) {
            let present = BTreeSet::from_iter(members.iter().map(|(input, ..)| *input));
            for (number, input) in (0..).zip(&program.inputs).filter(|(number, _)| !present.contains(number)) {
                let (reached, latest) =
                    if roster.has_begun(number) { (once_ended, None) } else { (-MAX_TIME, Some(-MAX_TIME)) };
                let wait = wait_for(program, None, moment);
                per_producer.push(ProducerWatermark {
                    name: Err(&input.topic),
                    reached,
                    latest,
                    high_watermark: -MAX_TIME,
                    wait,
                });
            }
        }
        let waits_on_clock = lacks_registry
            || members.iter().any(|(.., member)| member.is_away())
            || per_producer.iter().all(|watermark| watermark.reached > clock_limit);
        Watermarks { per_producer, members, timing, clock_limit, waits_on_clock }
    }

    /// Call this when every producer has given all of the range, so that no row waits for anything.
    pub(super) fn finish(&mut self) {
        self.per_producer.clear();
        self.clock_limit = i64::MAX;
        self.waits_on_clock = false;
    }

    pub(super) fn is_complete(&self) -> bool {
        !self.members.is_empty() && self.members.iter().all(|(.., member)| member.is_complete())
    }

    /// Whether every producer that a range still waits for is unreachable.
    pub(super) fn is_stalled(&self) -> bool {
        !self.is_complete() && self.members.iter().all(|(.., member)| member.is_complete() || member.is_away())
    }

    pub(super) fn incomplete(&self) -> Vec<String> {
        let incomplete = self.members.iter().filter(|(.., member)| !member.is_complete());
        BTreeSet::from_iter(incomplete.map(|(_, name, _)| name.to_string())).into_iter().collect()
    }

    /// The newest reading less the lateness. Earlier input is late once the producers have passed it, even if its
    /// window had no row.
    pub(super) fn settled(&self) -> i64 {
        self.members.iter().filter_map(|(.., member)| member.latest).max().unwrap_or(-MAX_TIME) - self.timing.lateness
    }

    pub(super) fn high_watermark(&self) -> i64 {
        floor(
            self.per_producer.iter().map(|watermark| watermark.high_watermark).max().unwrap_or(-MAX_TIME),
            self.timing.boundary_step.unwrap_or(1_000_000),
        )
    }

    /// The watermark up to which provisional rows are emitted. It includes a window whose end only some producers have
    /// passed, even before any has passed it by the lateness.
    pub(super) fn preview_limit(&self) -> i64 {
        let Some(boundary_step) = self.timing.boundary_step else {
            return self.per_producer.iter().map(|watermark| watermark.high_watermark).max().unwrap_or(-MAX_TIME);
        };
        let high_watermark = self.high_watermark();
        let end = floor(self.settled() + self.timing.lateness, boundary_step);
        if self
            .per_producer
            .iter()
            .any(|watermark| watermark.latest.is_some_and(|latest| latest < high_watermark + boundary_step))
        {
            high_watermark.max(end)
        } else {
            high_watermark
        }
    }

    /// The producers that had not reached the watermark that a row needs.
    pub(super) fn missing(&self, needed_watermark: i64) -> BTreeSet<String> {
        // A producer that has passed the window's end, though not yet by the lateness, is named only if no other
        // producer is.
        let is_short = |watermark: &ProducerWatermark<'_>| {
            watermark.reached < needed_watermark && watermark.latest.is_none_or(|latest| latest < needed_watermark)
        };
        let is_early = self.per_producer.iter().all(|watermark| watermark.high_watermark < needed_watermark);
        let is_absent =
            |watermark: &ProducerWatermark<'_>| is_short(watermark) && (!is_early || watermark.latest.is_some());
        let is_any_absent = self.per_producer.iter().any(is_absent);
        let behind = |watermark: &&ProducerWatermark<'_>| {
            if is_any_absent { is_absent(watermark) } else { watermark.reached < needed_watermark }
        };
        let own = self
            .per_producer
            .iter()
            .filter(behind)
            .map(|watermark| watermark.name.map_or_else(str::to_owned, Endpoint::to_string));
        own.chain(self.inherited().filter(|(_, since)| *since < needed_watermark).map(|(name, _)| name.clone()))
            .collect()
    }

    /// The producers that the queries below lack, each with the time from which it is missing.
    fn inherited(&self) -> impl Iterator<Item = (&String, i64)> {
        self.members.iter().flat_map(|(.., member)| &member.missing).map(|(name, since)| (name, *since))
    }

    /// The lowest watermark, where an unreachable producer is waited for no longer than a window waits for it.
    pub(super) fn horizon(&self, moment: StepContext) -> i64 {
        let after_max_wait = |(at, watermark): (usize, &ProducerWatermark<'_>)| {
            let since = self.members.get(at).and_then(|(.., member)| member.away_since);
            let wait = watermark.wait.filter(|wait| since.is_some_and(|since| moment.time.since(since) >= *wait));
            watermark.reached.max(wait.map_or(-MAX_TIME, |wait| self.clock_limit - crate::program::micros(wait)))
        };
        self.per_producer.iter().enumerate().map(after_max_wait).fold(self.clock_limit, i64::min)
    }

    /// The producers whose watermark is below `time`, and those that the queries below lack, each with its watermark.
    pub(super) fn short_of(&self, time: i64) -> BTreeMap<String, i64> {
        let own = self.per_producer.iter().filter(|watermark| watermark.reached < time);
        let own =
            own.map(|watermark| (watermark.name.map_or_else(str::to_owned, Endpoint::to_string), watermark.reached));
        own.chain(self.inherited().map(|(name, since)| (name.clone(), since))).collect()
    }
}
