//! The moves that a manager makes by itself: away from a host that is drained or short of memory, back to a pin, and to
//! a placement that has stayed clearly better.
//!
//! A *review* is a survey followed by a run of the placer.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::backoff::Backoff;
use hourglass_model::time::Time;
use hourglass_services::layer::StageState;

use crate::hosts::Hosts;
use crate::layout::Layout;
use crate::migration::PlannedMove;
use crate::placer::Placer;
use crate::plan::{Mobility, Plan, Stage};
use crate::{MoveError, Network};

const INTERVAL: Duration = Duration::from_secs(60);
/// While a stage must move and cannot, the delay between reviews doubles from the first of these to the last.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// An optional move must save this share of the cost and these microseconds, in [`STREAK`] reviews in a row.
const MIN_SAVED_SHARE: f64 = 0.25;
const MIN_SAVED_MICROS: u64 = 5000;
const STREAK: u8 = 3;
/// After an optional move there is no other for a cooldown, which doubles each time from the first of these to the last.
const FIRST_COOLDOWN: Duration = Duration::from_secs(10 * 60);
const LAST_COOLDOWN: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) struct Rebalancer {
    last_review: Option<Time>,
    retry: Backoff,
    /// How many reviews in a row have found a clearly better placement.
    streak: u8,
    cooldown: Backoff,
    cooldown_until: Option<Time>,
    /// The moves that were decided on and have yet to be made.
    queued: VecDeque<PlannedMove>,
    /// Why a stage that should move has not.
    warning: Option<String>,
}

/// How soon a circuit's placement should be reviewed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Urgency {
    /// A stage must leave its host.
    MustMove,
    /// A stage is free to move, or is away from its pin.
    Periodic,
    Never,
}

/// The result of a review.
pub(crate) enum Advice {
    /// This move is needed whatever it costs.
    Forced(PlannedMove),
    /// These moves, if there are any, give the best placement.
    Optional { moves: VecDeque<PlannedMove>, cost: u64, present_cost: u64 },
    /// No placement works, for this reason.
    NoPlace(String),
}

impl Default for Rebalancer {
    fn default() -> Rebalancer {
        Rebalancer {
            last_review: None,
            retry: Backoff::new(FIRST_RETRY, LAST_RETRY),
            streak: 0,
            cooldown: Backoff::new(FIRST_COOLDOWN, LAST_COOLDOWN),
            cooldown_until: None,
            queued: VecDeque::new(),
            warning: None,
        }
    }
}

impl Rebalancer {
    pub(crate) fn warning(&self) -> Option<&String> {
        self.warning.as_ref()
    }

    /// Returns when the next review is due. `None` means that one is due now, and the caller must begin its survey.
    pub(crate) fn poll_review(&mut self, urgency: Urgency, now: Time) -> Option<Time> {
        if urgency != Urgency::MustMove {
            self.retry.reset();
            self.warning = None;
        }
        let due = match urgency {
            Urgency::MustMove => self.last_review.map_or(now, |last| last + self.retry.current()),
            Urgency::Periodic => *self.last_review.get_or_insert(now) + INTERVAL,
            Urgency::Never => Time::NEVER,
        };
        if due > now {
            return Some(due);
        }
        self.last_review = Some(now);
        if urgency == Urgency::MustMove {
            self.retry.next_delay();
        }
        None
    }

    pub(crate) fn on_advice(&mut self, advice: Advice, now: Time) {
        match advice {
            Advice::Forced(forced) => self.queued = VecDeque::from([forced]),
            Advice::NoPlace(why) => self.warning = Some(why),
            Advice::Optional { moves, cost, present_cost } => {
                let saving = present_cost.saturating_sub(cost);
                let is_better = saving >= MIN_SAVED_MICROS && saving as f64 >= present_cost as f64 * MIN_SAVED_SHARE;
                self.streak = if is_better { self.streak.saturating_add(1) } else { 0 };
                if self.streak >= STREAK && self.cooldown_until.is_none_or(|until| until <= now) {
                    self.cooldown_until = Some(self.cooldown.schedule(now));
                    self.queued = moves;
                } else {
                    self.warning = None;
                }
            }
        }
    }

    /// Takes the next queued move whose stage is not at its destination already.
    pub(crate) fn next_move(&mut self, plan: &Plan) -> Option<PlannedMove> {
        std::iter::from_fn(|| self.queued.pop_front()).find(|planned| *plan.stages[planned.stage].host() != planned.to)
    }

    /// Call when any move ends. `failure` is given only if the move was one of the rebalancer's.
    pub(crate) fn on_move_ended(&mut self, failure: Option<&MoveError>, now: Time) {
        self.warning = failure.map(MoveError::to_string);
        self.last_review = Some(now);
        self.streak = 0;
        match failure {
            Some(_) => self.queued.clear(),
            None => self.retry.reset(),
        }
    }

    pub(crate) fn check_invariants(&self, plan: &Plan) {
        let is_movable = |planned: &PlannedMove| plan.stages[planned.stage].is_movable();
        assert!(self.queued.iter().all(is_movable), "a move is queued for a stage that cannot move");
    }
}

impl Urgency {
    pub(crate) fn of(layout: &Layout, hosts: &Hosts, network: &dyn Network) -> Urgency {
        let stages = &layout.plan().stages;
        let is_away_from_pin = |stage: &Stage| stage.pin().is_some_and(|pin| pin != stage.host());
        if stages.iter().enumerate().any(|(index, stage)| is_evicted(stage, hosts) || layout.is_detour(index, network))
        {
            Urgency::MustMove
        } else if stages.iter().any(|stage| stage.mobility == Mobility::Free || is_away_from_pin(stage)) {
            Urgency::Periodic
        } else {
            Urgency::Never
        }
    }
}

impl Advice {
    /// `title_of` names a stage in a message.
    pub(crate) fn of(
        placer: &Placer<'_>,
        layout: &Layout,
        hosts: &Hosts,
        title_of: impl FnOnce(usize) -> String,
    ) -> Advice {
        let stages = &layout.plan().stages;
        let evicted_helper = || move_for_evicted_helper(placer, layout, hosts).map(Advice::Forced);
        let choice = match placer.choose() {
            Ok(choice) => choice,
            Err(error) => return evicted_helper().unwrap_or_else(|| Advice::NoPlace(error.describe(title_of))),
        };
        let changes = choice.picks.into_iter().filter(|(stage, (to, _))| stages[*stage].endpoint != *to);
        let mut moves =
            VecDeque::from_iter(changes.map(|(stage, (to, reason))| PlannedMove { stage, to: to.provider, reason }));
        let is_forced = |planned: &PlannedMove| {
            let stage = &stages[planned.stage];
            stage.mobility != Mobility::Free || placer.objection(planned.stage, stage.host()).is_some()
        };
        let forced = moves.iter().position(is_forced).and_then(|at| moves.remove(at)).map(Advice::Forced);
        forced.or_else(evicted_helper).unwrap_or(Advice::Optional {
            moves,
            cost: choice.cost,
            present_cost: choice.present_cost,
        })
    }
}

/// Whether a stage's host has asked for the stage to be moved away.
fn is_evicted(stage: &Stage, hosts: &Hosts) -> bool {
    let state = hosts.stage_states(&stage.endpoint).next();
    let is_crowded = stage.pin().is_none() && matches!(state, Some(StageState::Crowded(_)));
    stage.is_movable()
        && (hosts.is_draining(stage.host()) || is_crowded)
        && !matches!(state, Some(StageState::Failed(_)))
}

/// The placer leaves helpers out. A helper goes to the next host on its path, or else to any provider that accepts it.
fn move_for_evicted_helper(placer: &Placer<'_>, layout: &Layout, hosts: &Hosts) -> Option<PlannedMove> {
    let stages = layout.plan().stages.iter().enumerate();
    stages.filter(|(_, stage)| stage.is_helper() && is_evicted(stage, hosts)).find_map(|(index, stage)| {
        let why = placer.objection(index, stage.host())?;
        let mut places = [layout.host_after(index)].into_iter().chain(placer.places_for(index));
        let to = places.find(|provider| placer.objection(index, provider).is_none())?;
        Some(PlannedMove { stage: index, to: to.clone(), reason: format!("`{}` {why}", stage.host()) })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{PINNED_FILTER, name, planned, seconds};

    #[test]
    fn an_optional_move_needs_three_good_reviews_in_a_row_and_then_cools_down() {
        let (_, layout) = planned(PINNED_FILTER);
        let mut rebalancer = Rebalancer::default();
        let mut moves_at = |now, cost| {
            let moves = VecDeque::from([PlannedMove { stage: 0, to: name("core-2"), reason: String::new() }]);
            rebalancer.on_advice(Advice::Optional { moves, cost, present_cost: 100_000 }, seconds(now));
            rebalancer.next_move(layout.plan()).is_some()
        };
        let costs = [50_000, 50_000, 80_000, 50_000, 50_000, 50_000];
        assert_eq!(costs.map(|cost| moves_at(0, cost)), [false, false, false, false, false, true]);
        assert_eq!([599, 600, 1799, 1800].map(|now| moves_at(now, 50_000)), [false, true, false, true]);
    }

    #[test]
    fn a_stage_that_cannot_leave_is_reviewed_ever_less_often_and_warned_of() {
        let mut rebalancer = Rebalancer::default();
        let mut now = seconds(0);
        for delay in [1, 2, 4, 8, 16, 30, 30] {
            assert_eq!(rebalancer.poll_review(Urgency::MustMove, now), None);
            rebalancer.on_advice(Advice::NoPlace("no room".to_owned()), now);
            let next = rebalancer.poll_review(Urgency::MustMove, now).unwrap();
            assert_eq!(next.since(now), Duration::from_secs(delay));
            now = next;
        }
        assert!(rebalancer.warning().is_some());
        assert_eq!(rebalancer.poll_review(Urgency::Never, now), Some(Time::NEVER));
        assert!(rebalancer.warning().is_none());
    }
}
