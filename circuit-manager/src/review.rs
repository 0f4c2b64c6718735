//! The moves that a manager makes by itself: away from a host that is drained or short of memory, back to a pin, and to
//! a place that has stayed clearly better.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, ProviderName};
use hourglass_services::layer::StageState;

use crate::choosing::Choice;
use crate::circuit::Managed;
use crate::ground::Ground;
use crate::plan::{Siting, Stage, Work};
use crate::survey::Canvass;
use crate::{Context, Manager, MoveError, Network};

const INTERVAL: Duration = Duration::from_secs(60);
/// How often a host that wants to be rid of a stage is looked at: at first, and at last.
const PLEA_RETRIES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// Another placement must save this share of the cost, and these microseconds, so many reviews in a row.
const CLEARLY_BETTER: (f64, u64) = (0.25, 5000);
const STREAK: u8 = 3;
/// After such a move there is no other for this long, and for twice as long each time.
const FIRST_CALM: Duration = Duration::from_secs(10 * 60);
const LAST_CALM: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Default)]
pub(crate) struct Review {
    last: Option<Time>,
    retry: Duration,
    streak: u8,
    calm: Duration,
    calm_until: Option<Time>,
    /// The moves of the better placement that have yet to be made.
    wanted: BTreeMap<usize, (ProviderName, String)>,
    pub(crate) findings: Option<Box<Canvass>>,
    /// Why a stage that should move has not.
    pub(crate) trouble: Option<String>,
}

impl Review {
    pub(crate) fn note_move(&mut self, failure: Option<&MoveError>, now: Time) {
        (self.trouble, self.last, self.streak) = (failure.map(MoveError::to_string), Some(now), 0);
        match failure {
            Some(_) => self.wanted.clear(),
            None => self.retry = Duration::ZERO,
        }
    }

    fn weigh(&mut self, choice: &Choice, now: Time) -> bool {
        let saving = choice.present_cost.saturating_sub(choice.cost);
        let is_better = saving >= CLEARLY_BETTER.1 && saving as f64 >= choice.present_cost as f64 * CLEARLY_BETTER.0;
        self.streak = if is_better { self.streak.saturating_add(1) } else { 0 };
        let is_due = self.streak >= STREAK && self.calm_until.is_none_or(|until| until <= now);
        if is_due {
            self.calm = (self.calm * 2).clamp(FIRST_CALM, LAST_CALM);
            self.calm_until = Some(now + self.calm);
        }
        is_due
    }
}

impl Managed {
    fn is_unwanted(&self, stage: &Stage) -> bool {
        self.hosts.get(&stage.endpoint.provider).is_some_and(|host| {
            let state = host.stages.iter().find(|it| it.service == stage.endpoint.service).map(|it| &it.state);
            let is_crowded =
                matches!((state, &stage.siting), (Some(StageState::Crowded(_)), Siting::Free | Siting::Settled));
            stage.is_movable() && (host.is_draining || is_crowded) && !matches!(state, Some(StageState::Failed(_)))
        })
    }

    /// Gives when the next review is due, and whether a stage must move.
    fn review_due(&mut self, now: Time, network: &dyn Network) -> (Time, bool) {
        let stages = &self.record.plan.stages;
        let is_away = |it: &Stage| matches!(&it.siting, Siting::Pinned(pin) if *pin != it.endpoint.provider);
        if stages.iter().enumerate().any(|(index, stage)| self.is_unwanted(stage) || self.is_detour(index, network)) {
            return (self.review.last.map_or(now, |last| last + self.review.retry), true);
        }
        (self.review.retry, self.review.trouble) = (Duration::ZERO, None);
        match stages.iter().any(|stage| stage.siting == Siting::Free || is_away(stage)) {
            true => (*self.review.last.get_or_insert(now) + INTERVAL, false),
            false => (Time::NEVER, false),
        }
    }

    /// A helper is not weighed: it goes to the next host on its way, or else to any that will have it.
    fn refuge_for_helper(&self, ground: &Ground<'_>) -> Option<(usize, (ProviderName, String))> {
        let mut stages = self.record.plan.stages.iter().enumerate();
        stages.find_map(|(index, stage)| {
            let from = &stage.endpoint.provider;
            let why = ground
                .objection(index, from)
                .filter(|_| matches!(stage.work, Work::Helper(_)) && self.is_unwanted(stage))?;
            let mut places = [self.host_after(index)].into_iter().chain(ground.places_for(index));
            Some((index, (places.find(|it| ground.objection(index, it).is_none())?.clone(), format!("`{from}` {why}"))))
        })
    }
}

impl Manager {
    pub(crate) fn review(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let is_open = |it: &&mut Managed| {
            it.record.moving.is_none()
                && it.doubt.allows_moves()
                && !it.record.sealed
                && !it.record.plan.stages.is_empty()
        };
        let (now, Some(circuit)) = (context.now.time, self.circuits.get_mut(&id).filter(is_open)) else { return };
        match &circuit.canvass {
            Some(canvass) if !canvass.is_over(now) => return self.timers.ring_by(&id, canvass.until),
            Some(_) => {
                let ground = circuit.ground(&circuit.record.plan, &self.atlas, context.network);
                let (choice, helper, stages) =
                    (ground.choose(), circuit.refuge_for_helper(&ground), &circuit.record.plan.stages);
                let picks =
                    choice.iter().flat_map(|choice| &choice.picks).filter(|(at, (to, _))| stages[**at].endpoint != *to);
                let moves = BTreeMap::from_iter(picks.map(|(at, (to, why))| (*at, (to.provider.clone(), why.clone()))));
                let is_forced = |at: usize| {
                    stages[at].siting != Siting::Free || ground.objection(at, &stages[at].endpoint.provider).is_some()
                };
                let forced = moves.iter().find(|(at, _)| is_forced(**at)).map(|(at, to)| (*at, to.clone())).or(helper);
                let review = &mut circuit.review;
                match (forced, choice) {
                    (Some(forced), _) => review.wanted = BTreeMap::from([forced]),
                    (None, Ok(choice)) if review.weigh(&choice, now) => review.wanted = moves,
                    (None, outcome) => review.trouble = outcome.err(),
                }
                circuit.keep_findings();
            }
            None => {}
        }
        while let Some((stage, (to, reason))) = circuit.review.wanted.pop_first() {
            if circuit.record.plan.stages[stage].endpoint.provider != to {
                circuit.begin_move(stage, to, false, reason, context);
                self.stirred.insert(id);
                return;
            }
        }
        let (due, must_move) = circuit.review_due(now, context.network);
        if due > now {
            return self.timers.ring_by(&id, due);
        }
        let review = &mut circuit.review;
        review.last = Some(now);
        review.retry =
            if must_move { (review.retry * 2).clamp(PLEA_RETRIES[0], PLEA_RETRIES[1]) } else { Duration::ZERO };
        let inquiries = circuit.all_inquiries(&circuit.record.plan, context.network);
        self.begin_survey(id, inquiries, now);
    }
}
