//! How far a lane's producers have come at one moment, and which of them a row lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::operator::Moment;
use hourglass_model::{Endpoint, REGISTRY};

use super::digest::State;
use super::roster::{Listed, Roster};
use super::{FAR_AHEAD, upgrade};
use crate::program::{FAR, Rhythm, RootProgram, floor, in_range};

/// While revisions are on, a window need not wait long, since a producer that returns revises it.
const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(5 * 60);

/// How far one producer counts as having come, or an input that has no producer yet, or those that are unheard of.
pub(super) struct Pass<'a> {
    pub(super) name: Result<&'a Endpoint, &'a str>,
    pub(super) reached: i64,
    /// How far it has come before the lateness, unless its provider will soon vouch for more.
    pub(super) latest: Option<i64>,
    /// Up to here it has passed windows that others may be missing from.
    pub(super) lead: i64,
    pub(super) wait: Option<Duration>,
}

pub(super) struct Standing<'a> {
    pub(super) passes: Vec<Pass<'a>>,
    members: Vec<Listed<'a>>,
    rhythm: Rhythm,
    /// No window is final before the clock has passed it by the lateness.
    pub(super) by_the_clock: i64,
    /// Time may bring a row though no input comes.
    pub(super) waits_on_clock: bool,
}

fn wait_for(program: &RootProgram, grace: Option<Duration>, moment: Moment) -> Option<Duration> {
    let default = (program.revises() && !moment.is_of_first_release()).then_some(DEFAULT_MAX_WAIT);
    (!program.is_strict()).then(|| program.max_wait.or(default).or(grace).unwrap_or(moment.grace))
}

/// `newest` is the latest time in the lane's input.
fn passes<'a>(
    program: &RootProgram,
    rhythm: Rhythm,
    members: &[Listed<'a>],
    lacks_registry: bool,
    newest: i64,
    moment: Moment,
) -> Vec<Pass<'a>> {
    let by_the_clock = in_range(moment.wall) - rhythm.lateness;
    let in_reach = members.iter().filter(|(.., member)| !member.is_away());
    let passed_in_reach = in_reach.map(|(.., member)| member.progress() - rhythm.lateness).fold(by_the_clock, i64::min);
    let lead_of_absent = passed_in_reach.min(newest + program.tail);
    let pass = |(_, name, member): &Listed<'a>| {
        let (progress, own) = (member.progress(), member.latest.unwrap_or(-FAR));
        let reached = progress - rhythm.lateness;
        let mut lead = (own - rhythm.lateness).max(reached.min(own + member.delay() + program.tail));
        if member.is_away() {
            lead = lead.max(lead_of_absent);
        }
        Pass {
            name: Ok(name),
            reached,
            latest: (member.state == State::Active || member.is_away()).then_some(progress),
            lead: lead.min(by_the_clock),
            wait: wait_for(program, member.grace, moment),
        }
    };
    let unheard_of = lacks_registry.then(|| Pass {
        name: Err(REGISTRY),
        reached: -FAR,
        latest: Some(-FAR),
        lead: lead_of_absent,
        wait: wait_for(program, None, moment),
    });
    members.iter().map(pass).chain(unheard_of).collect()
}

impl<'a> Standing<'a> {
    /// Of one producer's lane, or else of the lane that all share.
    pub(super) fn of(
        program: &'a RootProgram,
        rhythm: Rhythm,
        roster: &'a Roster,
        (producer, newest): (Option<&Endpoint>, i64),
        moment: Moment,
    ) -> Standing<'a> {
        let members = producer.map_or_else(|| roster.members().collect(), |producer| roster.members_for(producer));
        let lacks_registry = producer.is_none() && roster.may_be_incomplete();
        let wall = in_range(moment.wall);
        let ((mut passes, once_ended), by_the_clock) = match moment.is_of_first_release() {
            true => (upgrade::passes(program, rhythm, &members, moment), wall + FAR_AHEAD + program.tail),
            false => ((passes(program, rhythm, &members, lacks_registry, newest, moment), FAR), wall - rhythm.lateness),
        };
        if producer.is_none() && program.nodes.iter().any(|node| node.tables.len() > 1) {
            let present = BTreeSet::from_iter(members.iter().map(|(input, ..)| *input));
            for (number, input) in (0..).zip(&program.inputs).filter(|(number, _)| !present.contains(number)) {
                let (reached, latest) = if roster.has_begun(number) { (once_ended, None) } else { (-FAR, Some(-FAR)) };
                let wait = wait_for(program, None, moment);
                passes.push(Pass { name: Err(&input.topic), reached, latest, lead: -FAR, wait });
            }
        }
        let waits_on_clock = lacks_registry
            || members.iter().any(|(.., member)| member.is_away())
            || passes.iter().all(|pass| pass.reached > by_the_clock);
        Standing { passes, members, rhythm, by_the_clock, waits_on_clock }
    }

    /// Every producer has given all of the range, so no row waits for anything.
    pub(super) fn finish(&mut self) {
        self.passes.clear();
        (self.by_the_clock, self.waits_on_clock) = (i64::MAX, false);
    }

    pub(super) fn is_complete(&self) -> bool {
        !self.members.is_empty() && self.members.iter().all(|(.., member)| member.is_complete())
    }

    /// Whether all that a range still waits for is out of reach.
    pub(super) fn is_stalled(&self) -> bool {
        !self.is_complete() && self.members.iter().all(|(.., member)| member.is_complete() || member.is_away())
    }

    pub(super) fn incomplete(&self) -> Vec<String> {
        let incomplete = self.members.iter().filter(|(.., member)| !member.is_complete());
        BTreeSet::from_iter(incomplete.map(|(_, name, _)| name.to_string())).into_iter().collect()
    }

    /// Input from before this time is late once the producers have passed it, whether or not it had a row.
    pub(super) fn settled(&self) -> i64 {
        self.members.iter().filter_map(|(.., member)| member.latest).max().unwrap_or(-FAR) - self.rhythm.lateness
    }

    pub(super) fn lead(&self) -> i64 {
        floor(self.passes.iter().map(|pass| pass.lead).max().unwrap_or(-FAR), self.rhythm.beat.unwrap_or(1_000_000))
    }

    /// A window whose end some have passed and others not is worth reporting before any has passed it by the lateness.
    pub(super) fn foreseen(&self) -> i64 {
        let Some(beat) = self.rhythm.beat else {
            return self.passes.iter().map(|pass| pass.lead).max().unwrap_or(-FAR);
        };
        let (lead, end) = (self.lead(), floor(self.settled() + self.rhythm.lateness, beat));
        if self.passes.iter().any(|pass| pass.latest.is_some_and(|latest| latest < lead + beat)) {
            lead.max(end)
        } else {
            lead
        }
    }

    /// Who had not come as far as a row needs.
    pub(super) fn missing(&self, needs: i64) -> BTreeSet<String> {
        // One that has passed the window's end, though not yet by the lateness, is named only if nobody else is.
        let is_short = |pass: &Pass<'_>| pass.reached < needs && pass.latest.is_none_or(|latest| latest < needs);
        let is_early = self.passes.iter().all(|pass| pass.lead < needs);
        let is_absent = |pass: &Pass<'_>| is_short(pass) && (!is_early || pass.latest.is_some());
        let is_any_absent = self.passes.iter().any(is_absent);
        let behind = |pass: &&Pass<'_>| if is_any_absent { is_absent(pass) } else { pass.reached < needs };
        let own =
            self.passes.iter().filter(behind).map(|pass| pass.name.map_or_else(str::to_owned, Endpoint::to_string));
        own.chain(self.inherited().filter(|(_, since)| *since < needs).map(|(name, _)| name.clone())).collect()
    }

    /// The producers that the queries below lack, each with the time from which they do.
    fn inherited(&self) -> impl Iterator<Item = (&String, i64)> {
        self.members.iter().flat_map(|(.., member)| &member.missing).map(|(name, since)| (name, *since))
    }

    /// How far all have come, if those that are out of reach are waited for no longer than a window waits.
    pub(super) fn horizon(&self, moment: Moment) -> i64 {
        let excused = |(at, pass): (usize, &Pass<'_>)| {
            let since = self.members.get(at).and_then(|(.., member)| member.away_since);
            let wait = pass.wait.filter(|wait| since.is_some_and(|since| moment.time.since(since) >= *wait));
            pass.reached.max(wait.map_or(-FAR, |wait| self.by_the_clock - crate::program::micros(wait)))
        };
        self.passes.iter().enumerate().map(excused).fold(self.by_the_clock, i64::min)
    }

    /// Those that have not come this far, and those that the queries below lack, each with how far it has come.
    pub(super) fn short_of(&self, time: i64) -> BTreeMap<String, i64> {
        let own = self.passes.iter().filter(|pass| pass.reached < time);
        let own = own.map(|pass| (pass.name.map_or_else(str::to_owned, Endpoint::to_string), pass.reached));
        own.chain(self.inherited().map(|(name, since)| (name.clone(), since))).collect()
    }
}
