//! Compares what one circuit read with what it was owed.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::Start;
use hourglass_model::entry::GapReason;

use super::causes::DAY;
use super::judge::{Delivery, Fate, Verdict};
use super::routes::Route;
use super::{Event, Reading, Record};
use crate::scenario::{Circuit, FaultKind};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expectation {
    None,
    /// The reading may or may not arrive, for example because it was posted while the circuit was being opened.
    Allowed,
    Owed,
}

/// What a circuit saw of one producer.
#[derive(Default)]
struct Track {
    /// By reading, its first and its last position among the circuit's events.
    positions: BTreeMap<usize, (usize, usize)>,
    last: Option<usize>,
    /// How often the circuit has gone back to an earlier reading.
    returns: usize,
}

/// The check of one circuit.
pub(super) struct Audit<'a> {
    record: &'a Record<'a>,
    index: usize,
    circuit: &'a Circuit,
    routes: BTreeMap<usize, &'a Route<'a>>,
    /// Every event but the readings, with its position and its time.
    non_readings: Vec<(usize, Duration, &'a Event)>,
    /// By producer, the position of its first reading among the events.
    first_positions: BTreeMap<usize, usize>,
    /// If the circuit was ever lost, when it was last opened again.
    reopened_at: Option<Duration>,
    destinations: &'a [Option<usize>],
}

impl<'a> Audit<'a> {
    pub(super) fn new(record: &'a Record<'a>, index: usize, destinations: &'a [Option<usize>]) -> Audit<'a> {
        let circuit = &record.scenario.circuits[index];
        let events = &record.events[index];
        let routes = record.routes[index].iter().map(|route| (route.producer, route)).collect();
        let non_readings = events.iter().enumerate().filter(|(_, (_, event))| !matches!(event, Event::Reading { .. }));
        let non_readings = Vec::from_iter(non_readings.map(|(position, (time, event))| (position, *time, event)));
        let reopened_at = non_readings.iter().rposition(|(.., event)| matches!(event, Event::Vanished)).map(|last| {
            let reopened = non_readings[last..].iter().find(|(.., event)| matches!(event, Event::Opened));
            reopened.map_or(Duration::MAX, |(_, time, _)| *time)
        });
        let mut first_positions = BTreeMap::new();
        for (position, (_, event)) in events.iter().enumerate() {
            if let Event::Reading { producer, .. } = event {
                first_positions.entry(*producer).or_insert(position);
            }
        }
        Audit { record, index, circuit, routes, non_readings, first_positions, reopened_at, destinations }
    }

    pub(super) fn run(&self, verdict: &mut Verdict) {
        self.check_notices(verdict);
        if let Some(plan) = &self.circuit.plan {
            if let Some(problem) = self.record.judge_query(self.index, plan, verdict) {
                self.problem(verdict, format_args!("{problem}"));
            }
            return;
        }
        if !self.circuit.modules.is_empty() {
            let (keeps_readings, problem) = self.record.judge_outputs(self.index, verdict);
            if let Some(problem) = problem {
                self.problem(verdict, format_args!("{problem}"));
            }
            if !keeps_readings {
                return;
            }
        }
        let tracks = self.check_readings(verdict);
        for route in self.routes.values() {
            self.settle(route, &tracks, verdict);
        }
    }

    fn problem(&self, verdict: &mut Verdict, text: std::fmt::Arguments) {
        let provider = &self.record.scenario.providers[self.circuit.provider].name;
        verdict.problems.push(format!("circuit {} at {provider} {text}", self.circuit.name));
    }

    fn check_notices(&self, verdict: &mut Verdict) {
        let went_back = self.record.has_had_fault(self.circuit.provider, FaultKind::loses_data);
        let unexplained = self.non_readings.iter().find_map(|(_, time, event)| match event {
            Event::Vanished if !went_back => Some((time, "vanished".to_owned())),
            Event::Rewound if !went_back => Some((time, "lost lines that had been read".to_owned())),
            Event::UnknownProducerGap { provider } if !self.record.has_had_fault(*provider, FaultKind::loses_data) => {
                Some((time, "had a gap of an unknown producer".to_owned()))
            }
            // A stale listing may name a producer again that the circuit has finished with. Such a gap covers no
            // reading.
            Event::Gap { producer: Some(it), lost: None, reason }
                if *reason == GapReason::Expired && self.may_be_forgotten(*it, *time) =>
            {
                None
            }
            Event::Gap { producer: None, reason, .. }
                if self.record.explains_gap_of_idle_stage(self.index, *reason) =>
            {
                None
            }
            Event::Gap { .. } if self.record.explains_gap_without_producers(self.index) => None,
            Event::Gap { reason, .. } if !self.routes.values().any(|route| self.gap_of(route, event).is_some()) => {
                Some((time, format!("had a gap ({})", reason.as_str())))
            }
            _ => None,
        });
        if let Some((time, what)) = unexplained {
            self.problem(verdict, format_args!("{what} at {time:.1?}, which nothing in the scenario explains"));
        }
    }

    /// The count and the reason, if the event is a gap that concerns this route and has an explanation.
    fn gap_of(&self, route: &Route, event: &Event) -> Option<(Option<u64>, GapReason)> {
        match event {
            Event::Gap { producer, lost, reason } => {
                let concerns = producer.is_none_or(|producer| producer == route.producer);
                (concerns && self.record.explains_gap(self.circuit, route, *reason)).then_some((*lost, *reason))
            }
            Event::UnknownProducerGap { provider } => {
                let concerns = *provider == self.record.scenario.producers[route.producer].offer.provider;
                concerns.then_some((None, GapReason::Diverged))
            }
            _ => None,
        }
    }

    /// Goes through the lines in order, and counts those that are altered, misdirected, repeated or out of order.
    fn check_readings(&self, verdict: &mut Verdict) -> BTreeMap<usize, Track> {
        let mut tracks: BTreeMap<usize, Track> = BTreeMap::new();
        let mut first_error = None;
        for (position, (read, event)) in self.record.events[self.index].iter().enumerate() {
            let &Event::Reading { producer, index, is_intact } = event else { continue };
            let reading = &self.record.readings[producer][index];
            let route = self.routes.get(&producer);
            let rival = route.and_then(|route| route.one_of).and_then(|group| self.picked(group));
            // A `match="one"` picks another producer once its first has ended and been forgotten.
            let has_rival = rival.is_some_and(|it| it != producer && !self.may_be_forgotten(it, *read))
                && self.rollback_notices(route, position) == 0;
            let track = tracks.entry(producer).or_default();
            let is_repeat = track.positions.contains_key(&index);
            let mut is_in_order = track.last < Some(index);
            if !is_in_order && track.returns < self.rollback_notices(route, position) {
                track.returns += 1;
                is_in_order = true;
            }
            track.last = if is_in_order { Some(index) } else { track.last };
            track.positions.entry(index).or_insert((position, position)).1 = position;

            let is_misdirected =
                has_rival || route.is_none_or(|route| self.expectation(route, reading) == Expectation::None);
            for ledger in [&mut verdict.circuits[self.index], &mut verdict.producers[producer]] {
                ledger.deliveries += 1;
                ledger.altered += u64::from(!is_intact);
                ledger.misdirected += u64::from(is_misdirected);
                ledger.repeated += u64::from(is_repeat && is_in_order);
                ledger.duplicated += u64::from(is_repeat && !is_in_order);
                ledger.reordered += u64::from(!is_repeat && !is_in_order);
            }
            if !is_repeat {
                verdict.deliveries.push(Delivery {
                    circuit: self.index,
                    producer,
                    posted: reading.posted,
                    read: *read,
                });
            }
            let errors = [(!is_intact, "altered"), (is_misdirected, "though it had not asked for it")];
            let errors = errors.into_iter().chain([(!is_in_order, if is_repeat { "again" } else { "out of order" })]);
            let error = errors.filter(|(holds, _)| *holds).map(|(_, how)| (producer, index, how, read)).next();
            first_error = first_error.or(error);
        }
        if let Some((producer, index, how, read)) = first_error {
            let from = self.endpoint(producer);
            self.problem(verdict, format_args!("got reading {index} of {from} {how}, at {read:.1?}"));
        }
        tracks
    }

    /// How often the consumer had been told of a wipe or a restore before this position.
    fn rollback_notices(&self, route: Option<&&Route>, position: usize) -> usize {
        let warns = |event: &Event| match event {
            Event::Vanished | Event::Rewound => true,
            gap => route.and_then(|route| self.gap_of(route, gap)).is_some_and(|(_, why)| why == GapReason::Diverged),
        };
        self.non_readings.iter().filter(|(at, _, event)| *at < position && warns(event)).count()
    }

    /// The candidate of a `match="one"` that was heard from first.
    fn picked(&self, group: usize) -> Option<usize> {
        let skipped = self.non_readings.iter().filter_map(|(position, _, event)| match event {
            Event::Gap { producer: Some(producer), lost: Some(_), .. } => Some((producer, position)),
            _ => None,
        });
        let is_candidate = |producer: &usize| self.routes.get(producer).is_some_and(|it| it.one_of == Some(group));
        let heard = self.first_positions.iter().chain(skipped).filter(|(producer, _)| is_candidate(producer));
        // A gap of unknown size may be from a producer that was gone before it could be read, so it counts only if
        // nothing else came.
        let named = || {
            self.non_readings.iter().rev().find_map(|(.., event)| match event {
                Event::Gap { producer, .. } => producer.filter(is_candidate),
                _ => None,
            })
        };
        heard.min_by_key(|(_, position)| **position).map(|(producer, _)| *producer).or_else(named)
    }

    fn expectation(&self, route: &Route, reading: &Reading) -> Expectation {
        let destination = reading.patient.map(|patient| self.destinations[patient as usize]);
        let is_sent_here = route.hospitals.as_ref().is_none_or(|hospitals| match destination {
            Some(Some(hospital)) => hospitals.contains(&hospital),
            Some(None) => true,
            None => false,
        });
        if route.is_uncertain {
            return Expectation::Allowed;
        }
        if !is_sent_here || !route.passes(&reading.text) {
            return Expectation::None;
        }
        let opened =
            self.non_readings.iter().find(|(.., event)| matches!(event, Event::Opened)).map(|(_, time, _)| *time);
        let since = opened.map(|opened| match self.circuit.hcdl.from {
            Start::Beginning => opened.saturating_sub(self.retain_of(route.producer)),
            // The start is measured on the producer's wall clock, which may have been stepped.
            Start::Ago(span) | Start::AcceptedAgo(span) if !self.record.has_clock_steps() => {
                opened.saturating_sub(span.min(self.retain_of(route.producer)))
            }
            Start::Ago(_) | Start::AcceptedAgo(_) | Start::At(_) => Duration::MAX,
            Start::Now => opened,
        });
        // The dispatch service learns whose a new circuit is only from the hospital's next count of beds.
        // It holds the readings of a patient whom it cannot place.
        let is_known = route.hospitals.is_none()
            || self.circuit.at.is_zero() && self.reopened_at.is_none() && destination != Some(None);
        // A range that ends now waits only for the producers that the circuit has found.
        let is_in_range = self.circuit.hcdl.until.is_none()
            || (reading.accepted < Some(self.circuit.at) && self.first_positions.contains_key(&route.producer));
        // A `match="one"` picks another once its producer has been forgotten, and does not go back.
        let returned = self.record.returns.get(&route.producer).copied();
        let is_replaced = route.one_of.is_some()
            && returned.is_some_and(|at| reading.posted >= at && self.may_be_forgotten(route.producer, at));
        let is_owed = reading.accepted.is_some()
            && is_known
            && is_in_range
            && !is_replaced
            && since.is_some_and(|since| reading.posted >= since);
        if is_owed { Expectation::Owed } else { Expectation::Allowed }
    }

    /// Enters the fates of one route's readings in the verdict.
    fn settle(&self, route: &Route, tracks: &BTreeMap<usize, Track>, verdict: &mut Verdict) {
        if route.one_of.is_some_and(|group| !self.is_checked_candidate(group, route)) {
            return;
        }
        let readings = &self.record.readings[route.producer];
        let mut first_lost = None;
        for (index, fate) in self.fates(route, tracks.get(&route.producer).unwrap_or(&Track::default())) {
            if fate == Fate::Lost {
                let circuit = self.index;
                let producer = route.producer;
                let posted = readings[index].posted;
                first_lost.get_or_insert((index, posted, 0)).2 += 1;
                verdict.missing.push(Delivery { circuit, producer, posted, read: Duration::MAX });
            }
            verdict.circuits[self.index].count(fate);
            let worst = &mut verdict.fates[route.producer][index];
            *worst = fate.max(*worst);
        }
        if let Some((index, posted, count)) = first_lost {
            let from = self.endpoint(route.producer);
            let accepted = readings[index].accepted.expect("only an accepted reading is owed");
            let first = format!("reading {index}, posted at {posted:.3?} and accepted at {accepted:.3?}");
            self.problem(verdict, format_args!("never got {count} from {from}; the first was {first}"));
        }
    }

    /// The fate of each reading that the circuit got or was owed on one route.
    fn fates(&self, route: &Route, track: &Track) -> Vec<(usize, Fate)> {
        let readings = &self.record.readings[route.producer];
        let mut gaps = Vec::new();
        let mut admitted = Some(0);
        for (position, time, event) in &self.non_readings {
            let Some((lost, reason)) = self.gap_of(route, event) else { continue };
            // A gap covers only earlier readings. But a gap of unknown size is not repeated until an item has come.
            let horizon = match (lost, reason) {
                (None, GapReason::Diverged) => self.record.last_data_loss(self.circuit, route).unwrap_or_default(),
                (None, _) => Duration::MAX,
                (Some(_), _) => *time,
            };
            gaps.push(Gap { position: *position, covers_until: horizon.max(*time), reason });
            admitted = admitted.zip(lost).map(|(sum, lost)| sum + lost);
        }
        let holds_any = |from, to| self.holds_any(readings, track, from, to);
        let may_be_erased = |reading| self.record.may_have_erased(self.circuit, route, reading, holds_any);
        let is_covered = |index, reading: &Reading| {
            let had_reached =
                |since| self.first_read_since(readings, track, since).is_some_and(|read| read <= reading.posted);
            gaps_around(&gaps, index, route, track).any(|gap| {
                reading.posted <= gap.covers_until
                    && self.record.may_be_missing(self.circuit, route, reading, gap.reason, had_reached)
            })
        };
        let mut fates = Vec::new();
        for (index, reading) in readings.iter().enumerate().filter(|(_, reading)| reading.accepted.is_some()) {
            let fate = if track.positions.contains_key(&index) {
                Fate::Delivered
            } else if self.expectation(route, reading) != Expectation::Owed {
                continue;
            } else if self.reopened_at >= Some(reading.posted) {
                Fate::Reported
            } else if admitted.is_some() && may_be_erased(reading) {
                // No provider knew of this reading, so a gap's count does not include it.
                Fate::Erased
            } else if admitted != Some(0) && is_covered(index, reading) {
                admitted = admitted.map(|count| count - 1);
                Fate::Reported
            } else if may_be_erased(reading) {
                Fate::Erased
            } else {
                Fate::Lost
            };
            fates.push((index, fate));
        }
        fates
    }

    /// Whether this route is the one to check among the candidates for a `match="one"`. That is the candidate that was
    /// heard from. If none was, and each was owed something, it is the first that could have been picked. Of several
    /// that were there at once, the circuit has lost readings only if it has for each.
    fn is_checked_candidate(&self, group: usize, route: &Route) -> bool {
        let owes = |route: &Route| {
            let provider = self.record.scenario.producers[route.producer].offer.provider;
            let is_harmed = self.record.has_had_fault(provider, |kind| kind.loses_data() || kind == FaultKind::Death);
            let may_be_gone = self.retain_of(route.producer) < self.record.scenario.duration;
            // A circuit that was made anew has picked anew.
            let is_owed =
                |it: &Reading| self.reopened_at < Some(it.posted) && self.expectation(route, it) == Expectation::Owed;
            !is_harmed && !may_be_gone && self.record.readings[route.producer].iter().any(is_owed)
        };
        let mut candidates = self.routes.values().filter(|other| other.one_of == Some(group));
        let found_at = |it: &Route| self.record.scenario.producers[it.producer].from.max(self.circuit.at);
        let has_loss = |it: &Route| self.fates(it, &Track::default()).iter().any(|(_, fate)| *fate == Fate::Lost);
        match self.picked(group) {
            Some(picked) => picked == route.producer && self.rollback_notices(Some(&route), usize::MAX) == 0,
            None => {
                let first =
                    candidates.clone().min_by_key(|it| (found_at(it), has_loss(it))).expect("the route is one of them");
                route.producer == first.producer && candidates.all(|other| owes(other))
            }
        }
    }

    /// Whether the consumer's provider has had a reading that was posted in this span, and has not been rolled back
    /// since.
    fn holds_any(&self, readings: &[Reading], track: &Track, from: Duration, to: Duration) -> bool {
        let went_back = self.non_readings.iter().rfind(|(.., event)| matches!(event, Event::Vanished | Event::Rewound));
        let first = readings.partition_point(|reading| reading.posted < from);
        let within = track
            .positions
            .range(first..)
            .take_while(|(index, _)| readings[**index].accepted.unwrap_or(Duration::MAX) <= to);
        within.into_iter().any(|(_, (_, last))| went_back.is_none_or(|(position, ..)| last > position))
    }

    /// When the circuit first read one of the readings that were posted since some time.
    fn first_read_since(&self, readings: &[Reading], track: &Track, since: Duration) -> Option<Duration> {
        let first = readings.partition_point(|reading| reading.posted < since);
        let (_, (position, _)) = track.positions.range(first..).next()?;
        Some(self.record.events[self.index][*position].0)
    }

    fn may_be_forgotten(&self, producer: usize, time: Duration) -> bool {
        let last = self.record.readings[producer].last().map_or(Duration::ZERO, |reading| reading.posted);
        let paused = self.record.scenario.producers[producer].pause.map(|(ends, _)| ends);
        time.saturating_sub(paused.map_or(last, |ends| ends.min(last))) >= self.retain_of(producer)
    }

    fn retain_of(&self, producer: usize) -> Duration {
        let scenario = self.record.scenario;
        scenario.providers[scenario.producers[producer].offer.provider].retain.unwrap_or(DAY)
    }

    fn endpoint(&self, producer: usize) -> String {
        self.record.scenario.endpoint(&self.record.scenario.producers[producer].offer)
    }
}

/// A gap that concerns one route, and that the scenario explains.
struct Gap {
    /// The gap's position among the circuit's events.
    position: usize,
    /// The gap covers no reading that was posted after this.
    covers_until: Duration,
    reason: GapReason,
}

/// The gaps that were read between the two delivered readings on either side of a missing one.
fn gaps_around<'a>(gaps: &'a [Gap], missing: usize, route: &Route, track: &Track) -> impl Iterator<Item = &'a Gap> {
    let is_orderly = !route.is_staged && track.returns == 0;
    let beyond = |neighbour: Option<(_, &(usize, usize))>| {
        neighbour.filter(|_| is_orderly).map(|(_, (position, _))| gaps.partition_point(|gap| gap.position < *position))
    };
    let first = beyond(track.positions.range(..missing).next_back());
    let end = beyond(track.positions.range(missing..).next());
    gaps.get(first.unwrap_or(0)..end.unwrap_or(gaps.len())).into_iter().flatten().rev()
}
