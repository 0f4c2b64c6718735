//! Reads the state that release 0.1.0 left: a snapshot, and inputs that it had already acted on.
//!
//! Those inputs must close just the windows that they closed then, or a row would be lost or come twice. So they, and
//! only they, are replayed by that release's rules, under which a producer that had ended had passed every window.

use std::collections::BTreeMap;

use hourglass_model::Endpoint;
use hourglass_model::operator::{Input, Moment};

use super::digest::State;
use super::roster::{Listed, Member};
use super::standing::Pass;
use crate::program::{FAR, Rhythm, RootProgram, in_range, micros};

/// Word of idleness that was younger than this when it came was taken to hold until the link failed.
const FRESH: i64 = 10_000_000;

/// Gives the members that a flow's end, or a change in its reach, has changed.
pub(super) fn restate(members: &mut BTreeMap<Endpoint, Member>, input: &Input) -> Vec<Endpoint> {
    let restated = members.iter_mut().filter_map(|(name, member)| {
        member.state = match (input, member.state) {
            (Input::Reach { .. }, State::Idle(_)) => State::Active,
            (Input::Ended { .. }, State::Active | State::Idle(_)) => State::Ended,
            _ => return None,
        };
        Some(name.clone())
    });
    restated.collect()
}

pub(super) fn doubt_idleness(member: &mut Member, is_reachable: bool, moment: Moment) {
    let wall = in_range(moment.wall);
    if let State::Idle(at) = member.state {
        member.state = if is_reachable { State::Idle(at.min(wall)) } else { State::Active };
    }
    member.is_fresh = matches!(member.state, State::Idle(at) if wall - at < FRESH);
}

/// The members' passes, and how far one that had ended had come.
pub(super) fn passes<'a>(
    program: &RootProgram,
    rhythm: Rhythm,
    members: &[Listed<'a>],
    moment: Moment,
) -> (Vec<Pass<'a>>, i64) {
    let own = |member: &Member| member.latest.map_or(-FAR, |latest| latest - rhythm.lateness);
    let active = members.iter().filter(|(.., member)| member.state == State::Active);
    let foremost = active.map(|(.., member)| own(member)).max().unwrap_or(-FAR);
    let (margin, is_strict) = (rhythm.lateness.min(micros(program.idle)), program.is_strict());
    let present = in_range(moment.wall) - margin;
    let once_ended = if rhythm.beat.is_some() { FAR } else { foremost.max(present) };
    let pass = |(_, name, member): &Listed<'a>| {
        let reached = own(member).max(match member.state {
            State::Active => -FAR,
            State::Idle(at) if is_strict || !member.is_fresh => at - margin,
            State::Idle(_) => foremost.max(present),
            State::Ended | State::Complete => once_ended,
        });
        let last_row = member.latest.map_or(-FAR, |latest| latest + program.tail);
        Pass {
            name: Ok(name),
            reached,
            latest: (member.state == State::Active).then(|| member.latest.unwrap_or(-FAR)),
            lead: own(member).max(reached.min(last_row).min(present)),
            wait: (!is_strict).then(|| program.max_wait.or(member.grace).unwrap_or(moment.grace)),
        }
    };
    (members.iter().map(pass).collect(), once_ended)
}
