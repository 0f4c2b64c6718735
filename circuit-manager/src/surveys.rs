//! Asks providers how far apart they are and what they would run.
//!
//! Nothing is measured for a survey, because links know their round trips from their heartbeats. So a network in which
//! nothing is being placed pays nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{Endpoint, ProviderName, ServiceName};
use hourglass_services::layer::{Gauge, HostCapacity};

use crate::plan::Plan;

/// A provider that has not replied within this time is not considered as a host.
const REPLY_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Surveys {
    /// The survey that is under way, or whose replies have yet to be acted on.
    current: Option<Round>,
    /// What the last survey found about the stages at their hosts, for predicting the circuit's delay.
    last: Option<Replies>,
}

struct Round {
    awaited: BTreeSet<ProviderName>,
    deadline: Time,
    is_wide: bool,
    replies: Replies,
}

#[derive(Default)]
pub(crate) struct Replies {
    pub(crate) capacities: BTreeMap<ProviderName, HostCapacity>,
    pub(crate) gauges: BTreeMap<Endpoint, Gauge>,
}

/// Whom to ask about what.
#[derive(Debug, PartialEq)]
pub(crate) struct Questions {
    /// For each provider, the services of its [`Survey`](crate::Survey).
    pub(crate) services: BTreeMap<ProviderName, BTreeMap<ServiceName, Option<u64>>>,
    /// Every provider that could host a stage is asked.
    pub(crate) is_wide: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum SurveyState {
    Idle,
    /// Some replies are missing, and are waited for until this time.
    Waiting(Time),
    /// Act on the replies, and then call [`Surveys::finish`].
    Answered,
}

impl Surveys {
    /// Replaces any survey that is under way. Returns the deadline for the replies.
    pub(crate) fn begin(&mut self, questions: &Questions, now: Time) -> Time {
        let deadline = now + REPLY_LIMIT;
        let awaited = questions.services.keys().cloned().collect();
        self.current = Some(Round { awaited, deadline, is_wide: questions.is_wide, replies: Replies::default() });
        deadline
    }

    /// `capacity` is `None` if the provider is unreachable. Returns whether this was the last reply that was missing.
    pub(crate) fn on_reply(
        &mut self,
        from: &ProviderName,
        capacity: Option<HostCapacity>,
        gauges: BTreeMap<ServiceName, Gauge>,
    ) -> bool {
        let Some(round) = self.current.as_mut().filter(|round| round.awaited.contains(from)) else { return false };
        round.awaited.remove(from);
        if let Some(capacity) = capacity {
            round.replies.capacities.insert(from.clone(), capacity);
        }
        for (service, gauge) in gauges {
            round.replies.gauges.insert(Endpoint { provider: from.clone(), service }, gauge);
        }
        round.awaited.is_empty()
    }

    pub(crate) fn state(&self, now: Time) -> SurveyState {
        match &self.current {
            None => SurveyState::Idle,
            Some(round) if round.awaited.is_empty() || round.deadline <= now => SurveyState::Answered,
            Some(round) => SurveyState::Waiting(round.deadline),
        }
    }

    /// Whether the current survey asked every possible host. `None` if there is no current survey.
    pub(crate) fn is_wide(&self) -> Option<bool> {
        self.current.as_ref().map(|round| round.is_wide)
    }

    /// The replies to the current survey so far, or else what was kept of the last survey.
    pub(crate) fn replies(&self) -> Option<&Replies> {
        self.current.as_ref().map(|round| &round.replies).or(self.last.as_ref())
    }

    /// Ends the current survey, if any. Keeps only what it found about the plan's stages and their hosts.
    pub(crate) fn finish(&mut self, plan: &Plan) {
        if let Some(Round { mut replies, .. }) = self.current.take() {
            replies.gauges.retain(|endpoint, _| plan.stages.iter().any(|stage| stage.endpoint == *endpoint));
            replies.capacities.retain(|provider, _| plan.stages.iter().any(|stage| stage.host() == provider));
            self.last = Some(replies);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{PINNED_FILTER, ROOMY, name, planned, questions_for, seconds};

    #[test]
    fn a_survey_ends_with_its_last_reply_or_at_its_deadline() {
        let mut surveys = Surveys::default();
        let deadline = surveys.begin(&questions_for(&["core-1", "core-2"]), seconds(0));
        assert!(!surveys.on_reply(&name("core-1"), Some(ROOMY), BTreeMap::new()));
        assert_eq!(surveys.state(seconds(1)), SurveyState::Waiting(deadline));
        assert_eq!(surveys.state(deadline), SurveyState::Answered);

        assert!(surveys.on_reply(&name("core-2"), None, BTreeMap::new()));
        assert_eq!(surveys.state(seconds(1)), SurveyState::Answered);
    }

    #[test]
    fn only_replies_that_were_asked_for_and_concern_the_plan_are_kept() {
        let mut surveys = Surveys::default();
        surveys.begin(&questions_for(&["core-1", "core-2"]), seconds(0));
        for provider in ["core-1", "core-2", "edge-1"] {
            surveys.on_reply(&name(provider), Some(ROOMY), BTreeMap::new());
        }
        let known = |surveys: &Surveys| Vec::from_iter(surveys.replies().unwrap().capacities.keys().cloned());
        assert_eq!(known(&surveys), [name("core-1"), name("core-2")]);

        surveys.finish(planned(PINNED_FILTER).1.plan());
        assert_eq!(known(&surveys), [name("core-1")]);
        assert_eq!(surveys.state(seconds(0)), SurveyState::Idle);
    }
}
