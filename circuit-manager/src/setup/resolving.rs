//! From a request, and what the registry and a survey answered, to a plan.

use std::collections::BTreeMap;

use hourglass_hcdl::{Circuit, NodeKind};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, ProviderName, excerpt};
use hourglass_services::layer::ModuleRecord;

use super::SetupError;
use crate::Network;
use crate::need::{MAX_NEEDS, Need, resolve};
use crate::placer::{Choice, Placer, RoundTrips, Subject};
use crate::plan::{Compiled, Plan, PlanInputs, Work, ancestry, expand, make_plan};
use crate::searches::{Search, Searches};
use crate::surveys::{Questions, SurveyState, Surveys};
use crate::terms::Terms;

/// A request that has passed the checks which need no other provider.
pub(crate) struct Request {
    /// With its queries given their inputs.
    circuit: Circuit,
    queries: Vec<Compiled>,
    /// By their hashes.
    modules: BTreeMap<String, ModuleRecord>,
}

impl Request {
    /// Returns the request and its needs.
    pub(crate) fn check(
        request: &Circuit,
        queries: Vec<Compiled>,
        manager: &ProviderName,
        network: &dyn Network,
        find_module: impl Fn(&str) -> Option<ModuleRecord>,
    ) -> Result<(Request, Vec<Need>), SetupError> {
        if let Some(endpoint) = &request.consumer.endpoint {
            let asked = resolve(&endpoint.host, network)?;
            if asked != *manager {
                return Err(SetupError::ConsumerElsewhere { asked, here: manager.clone() });
            }
        }
        let circuit = expand(request, &queries)?;
        let needs = Need::all_of(&circuit, network)?;
        if needs.len() > MAX_NEEDS {
            return Err(SetupError::TooManyNeeds(needs.len()));
        }
        let mut modules = BTreeMap::new();
        for node in request.nodes() {
            if let NodeKind::Wasm { module, .. } = &node.kind {
                let known = find_module(module).ok_or_else(|| SetupError::NoModule(excerpt(module)))?;
                modules.insert(known.hash.clone(), known);
            }
        }
        Ok((Request { circuit, queries, modules }, needs))
    }

    pub(crate) fn module_hashes(&self) -> impl Iterator<Item = &String> {
        self.modules.keys()
    }
}

/// What a plan is made from.
pub(crate) struct Resolver<'a> {
    pub(crate) terms: &'a Terms,
    pub(crate) searches: &'a Searches,
    pub(crate) surveys: &'a Surveys,
    pub(crate) round_trips: &'a RoundTrips,
    pub(crate) network: &'a dyn Network,
}

#[derive(Debug)]
pub(crate) enum Resolution {
    /// Answers are missing, and are waited for until this time.
    WakeBy(Time),
    /// Begin this survey, and try again when it is answered.
    Survey(Questions),
    Planned(Plan),
}

impl Resolver<'_> {
    /// The registry is waited for until `deadline`.
    ///
    /// A draft plan puts each stage at its default host. If a survey shows that there is a choice, the placer picks the
    /// hosts and the plan is made again, because the hosts decide which filters need a buffer stage.
    pub(super) fn resolve(&self, request: &Request, deadline: Time, now: Time) -> Result<Resolution, SetupError> {
        if !self.searches.are_all_answered() && now < deadline {
            return Ok(Resolution::WakeBy(deadline));
        }
        let mut operators = self.searches.pick_operators()?;
        let ancestries = if request.queries.is_empty() { Vec::new() } else { self.ancestries() };
        let plan_with = |operators: &BTreeMap<_, _>, hosts: &BTreeMap<_, _>| {
            let Request { circuit, queries, modules } = request;
            let inputs = PlanInputs { operators, hosts, modules, queries, ancestries: &ancestries };
            make_plan(circuit, self.terms, inputs, self.network)
        };
        let draft = plan_with(&operators, &BTreeMap::new())?;
        let subject = Subject::New { plan: &draft, manager: self.terms.manager(), searches: self.searches };
        if let Some(questions) = subject.open_questions(self.surveys, self.network) {
            return Ok(Resolution::Survey(questions));
        }
        match self.surveys.state(now) {
            SurveyState::Idle => return Ok(Resolution::Planned(draft)),
            SurveyState::Waiting(deadline) => return Ok(Resolution::WakeBy(deadline)),
            SurveyState::Answered => {}
        }

        let choice = Placer::new(subject, self.surveys.replies(), self.round_trips, self.network).choose();
        let choice =
            choice.map_err(|error| SetupError::NoPlace(error.describe(|stage| draft.stages[stage].title())))?;
        let picks = picks_in_order(&draft, choice);
        let mut hosts = BTreeMap::new();
        for (position, (work, pick)) in picks.iter().enumerate() {
            match (work, pick) {
                (Work::Operator { need }, Some((endpoint, _))) => _ = operators.insert(*need, endpoint.clone()),
                (_, Some((endpoint, _))) => _ = hosts.insert(position, endpoint.provider.clone()),
                (_, None) => {}
            }
        }
        let mut plan = plan_with(&operators, &hosts)?;
        for (stage, (_, pick)) in plan.stages.iter_mut().filter(|stage| !stage.is_buffer_stage()).zip(picks) {
            if let Some((_, reason)) = pick {
                stage.reason = reason;
            }
        }
        Ok(Resolution::Planned(plan))
    }

    /// For each need, the ancestry of each reachable producer.
    fn ancestries(&self) -> Vec<Vec<Vec<ProviderName>>> {
        let of_search = |search: &Search| {
            search.fitting().filter(|found| found.reachable).map(|found| ancestry(found, self.network)).collect()
        };
        self.searches.iter().map(of_search).collect()
    }
}

/// Each stage that is not a buffer stage, with the endpoint that was picked for it and the reason. These stages come in
/// the same order in every plan of one request.
fn picks_in_order(draft: &Plan, mut choice: Choice) -> Vec<(&Work, Option<(Endpoint, String)>)> {
    let stages = draft.stages.iter().enumerate().filter(|(_, stage)| !stage.is_buffer_stage());
    stages.map(|(index, stage)| (&stage.work, choice.picks.remove(&index))).collect()
}
