//! Reads the state that release 0.1.0 left: a snapshot, and inputs that it had already applied.
//!
//! Those inputs must close exactly the windows that they closed then, or a row would be lost or repeated. So those
//! inputs, and no others, are replayed by that release's rules, under which a producer that had ended had passed every
//! window.

use std::collections::BTreeMap;

use hourglass_model::Endpoint;
use hourglass_model::operator::{Input, StepContext};

use super::partial_result::State;
use super::roster::{Listed, Member};
use super::watermarks::ProducerWatermark;
use crate::program::{MAX_TIME, RootProgram, WindowTiming, clamp_time, micros};

/// An idle report that was younger than this on arrival was taken to hold until the link failed.
const FRESH: i64 = 10_000_000;

/// Applies the end of a flow, or a change in its reachability, and returns the members whose state changed.
pub(super) fn update_states(members: &mut BTreeMap<Endpoint, Member>, input: &Input) -> Vec<Endpoint> {
    let restated = members.iter_mut().filter_map(|(name, member)| {
        member.state = match (input, member.state) {
            (Input::Reachability { .. }, State::Idle(_)) => State::Active,
            (Input::Ended { .. }, State::Active | State::Idle(_)) => State::Ended,
            _ => return None,
        };
        Some(name.clone())
    });
    restated.collect()
}

pub(super) fn limit_idle_report(member: &mut Member, is_reachable: bool, moment: StepContext) {
    let wall = clamp_time(moment.wall);
    if let State::Idle(at) = member.state {
        member.state = if is_reachable { State::Idle(at.min(wall)) } else { State::Active };
    }
    member.is_fresh = matches!(member.state, State::Idle(at) if wall - at < FRESH);
}

/// The members' watermarks, and the watermark of a producer that had ended.
pub(super) fn per_producer<'a>(
    program: &RootProgram,
    timing: WindowTiming,
    members: &[Listed<'a>],
    moment: StepContext,
) -> (Vec<ProducerWatermark<'a>>, i64) {
    let own = |member: &Member| member.latest.map_or(-MAX_TIME, |latest| latest - timing.lateness);
    let active = members.iter().filter(|(.., member)| member.state == State::Active);
    let foremost = active.map(|(.., member)| own(member)).max().unwrap_or(-MAX_TIME);
    let margin = timing.lateness.min(micros(program.idle));
    let is_strict = program.is_strict();
    let present = clamp_time(moment.wall) - margin;
    let once_ended = if timing.boundary_step.is_some() { MAX_TIME } else { foremost.max(present) };
    let watermark = |(_, name, member): &Listed<'a>| {
        let reached = own(member).max(match member.state {
            State::Active => -MAX_TIME,
            State::Idle(at) if is_strict || !member.is_fresh => at - margin,
            State::Idle(_) => foremost.max(present),
            State::Ended | State::Complete => once_ended,
        });
        let last_row = member.latest.map_or(-MAX_TIME, |latest| latest + program.tail);
        ProducerWatermark {
            name: Ok(name),
            reached,
            latest: (member.state == State::Active).then(|| member.latest.unwrap_or(-MAX_TIME)),
            high_watermark: own(member).max(reached.min(last_row).min(present)),
            wait: (!is_strict).then(|| program.max_wait.or(member.grace).unwrap_or(moment.grace)),
        }
    };
    (members.iter().map(watermark).collect(), once_ended)
}
