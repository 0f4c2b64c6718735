//! From a request to a running circuit, or back to nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_hcdl::{Circuit, NodeKind};
use hourglass_model::lease::Lease;
use hourglass_model::time::Time;
use hourglass_model::{
    CircuitId, Delivery, Endpoint, Predicates, ProviderName, ServiceName, Start, Until, Value, excerpt,
};
use hourglass_registry::{CONTROL_TOPIC, Listing};
use hourglass_services::ServiceRole;
use hourglass_services::flow::{Begin, Birth, Health, Owner, Refusal, SETUP_LIMIT, STRAGGLER_LIMIT};
use hourglass_services::layer::{Description, ModuleRecord, Offer};

use crate::assign::HostState;
use crate::circuit::{Branch, CircuitRecord, Managed, Phase};
use crate::coverage::Coverage;
use crate::need::{Need, NeedKind, resolve};
use crate::plan::{Plan, Source, Work};
use crate::planner::Findings;
use crate::query::{Compiled, ancestry, expand};
use crate::search::Search;
use crate::{Context, Event, Manager, Order, canonical, lease_of};

/// The most producers and operators that one circuit may name. Each is a watch at three cores.
pub(crate) const MAX_NEEDS: usize = 1024;
/// A longer request is listed under the control topic without its text.
const LISTED_HCDL_BYTES: usize = 2048;

#[derive(Clone, Debug, thiserror::Error)]
pub enum SetupError {
    #[error(
        "no provider of this network listens at `{0}`; use an address that `hourglass status` shows, or a provider's name"
    )]
    UnknownAddress(String),
    #[error(
        "the consumer's endpoint is on `{asked}`, but this is `{here}`; post the circuit to `{asked}`, or leave the endpoint out"
    )]
    ConsumerElsewhere { asked: ProviderName, here: ProviderName },
    #[error("{0}")]
    Contradiction(String),
    #[error(
        "the circuit names {0} producers and operators, and the limit is {MAX_NEEDS}; select them by topic instead"
    )]
    TooManyNeeds(usize),
    #[error("there is no {need} to use: {why}")]
    NoMatch { need: String, why: String },
    #[error("there is no {need} that this provider may read: {why}; ask its owner to add this provider")]
    NotAllowed { need: String, why: String },
    #[error("`{host}` cannot take its part of the circuit: {fault}; nothing was set up")]
    Host { host: ProviderName, fault: String },
    #[error(
        "`{0}` is out of reach, so nothing was set up; try again, or let a producer be waited for with wait=\"true\""
    )]
    Unreachable(String),
    #[error("this provider has no module `{0}`; upload it with POST /v1/modules, and give the hash that that answers")]
    NoModule(String),
    #[error("{0}; nothing was set up")]
    NoPlace(String),
    #[error("the circuit was deleted while it was being set up")]
    Deleted,
}

impl Manager {
    /// Begins to set a circuit up. [`Event::SetUp`] tells how that ends.
    pub fn open(
        &mut self,
        id: CircuitId,
        name: Option<String>,
        request: Circuit,
        queries: Vec<Compiled>,
        context: &mut Context<'_>,
    ) -> Result<(), SetupError> {
        if let Some(endpoint) = &request.consumer.endpoint {
            let asked = resolve(&endpoint.host, context.network)?;
            if asked != self.me {
                return Err(SetupError::ConsumerElsewhere { asked, here: self.me.clone() });
            }
        }
        let expanded = Box::new(expand(&request, &queries)?);
        let needs = Need::all_of(&expanded, context.network)?;
        if needs.len() > MAX_NEEDS {
            return Err(SetupError::TooManyNeeds(needs.len()));
        }
        let mut modules = BTreeMap::new();
        for node in request.nodes() {
            if let NodeKind::Wasm { module, .. } = &node.kind {
                let known =
                    ModuleRecord::find(context.storage, module).ok_or_else(|| SetupError::NoModule(excerpt(module)))?;
                modules.insert(known.hash.clone(), known);
            }
        }
        let (now, count) = (context.now, needs.len());
        let lease = Lease::new(lease_of(&request, name.is_some()), now.time);
        let record = CircuitRecord {
            id,
            request: canonical(&request, name.is_some()),
            owner: Owner { manager: self.me.clone(), name },
            birth: Birth::at(now),
            begin: match request.from {
                Start::Now => Begin::Creation,
                Start::Beginning => Begin::Oldest,
                Start::At(time) => Begin::EventTime(time),
                Start::Ago(ago) => Begin::EventTime(now.wall_at(now.time - ago)),
            },
            until: request.until,
            was_ended: false,
            priority: request.priority,
            delivery: request.delivery,
            notify: request.notify,
            needs,
            plan: Plan::default(),
            edition: 0,
            placed: 0,
            is_provisional: false,
            had_stale_plan: false,
            moving: None,
            readers: BTreeMap::new(),
            coverage: Coverage::default(),
            sealed: request.until.is_some_and(|until| !matches!(until, Until::At(time) if time > now.wall)),
            closed: false,
            complete: false,
            lapsed: false,
        };
        self.insert(Managed::new(
            record,
            lease,
            Phase::Resolving { request: expanded, queries, modules, since: now.time },
        ));
        (0..count).for_each(|need| self.search(id, need, context));
        Ok(())
    }

    /// Whether the circuit is as a config file makes it by default: named, lossless, from now on and for ever.
    pub fn is_standing_from_now(&self, id: CircuitId) -> bool {
        self.circuits.get(&id).is_some_and(|Managed { record, lease, .. }| {
            record.owner.name.is_some()
                && (record.begin, record.delivery) == (Begin::Creation, Delivery::Lossless)
                && record.until.is_none()
                && lease.expires() == Time::NEVER
        })
    }

    pub(crate) fn set_up(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let outcome = self.realize(id, context).and_then(|()| {
            let Some(circuit) = self.circuits.get(&id) else { return Ok(false) };
            let Phase::Linking { since } = circuit.phase else { return Ok(false) };
            let next =
                [STRAGGLER_LIMIT, SETUP_LIMIT].map(|limit| since + limit).into_iter().find(|at| *at > context.now.time);
            self.timers.ring_by(&id, next.unwrap_or(Time::NEVER));
            circuit.is_linked(context.now.time.since(since))
        });
        match outcome {
            Ok(false) => {}
            Ok(true) => self.start(id, context),
            Err(error) => self.undo(id, error, context),
        }
    }

    pub(crate) fn undo(&mut self, id: CircuitId, error: SetupError, context: &mut Context<'_>) {
        self.answer(id, Err(error));
        self.forget(id, context);
    }

    pub(crate) fn answer(&mut self, id: CircuitId, result: Result<(), SetupError>) {
        if self.circuits.get_mut(&id).and_then(|circuit| circuit.answer_by.take()).is_some() {
            self.events.push_back(Event::SetUp { circuit: id, result });
        }
    }

    /// Once the registry has answered: picks the operators, makes the plan, and gives each source its branch.
    fn realize(&mut self, id: CircuitId, context: &mut Context<'_>) -> Result<(), SetupError> {
        let Some(circuit) = self.circuits.get_mut(&id) else { return Ok(()) };
        let Phase::Resolving { request, queries, modules, since } = &circuit.phase else { return Ok(()) };
        if circuit.searches.iter().any(|search| search.settled.is_none()) && context.now.time < *since + SETUP_LIMIT {
            self.timers.ring_by(&id, *since + SETUP_LIMIT);
            return Ok(());
        }
        let mut operators: BTreeMap<usize, Endpoint> = BTreeMap::new();
        let needs = circuit.record.needs.iter().zip(&circuit.searches).enumerate();
        for (index, (need, search)) in needs.filter(|(_, (need, _))| !need.waits()) {
            let taken: Vec<&Endpoint> = operators.values().collect();
            let picked = search.pick(need, &self.me, &taken).ok_or_else(|| search.failure(need, &self.me, &taken))?;
            if need.kind == NeedKind::Operator {
                operators.insert(index, picked.endpoint());
            }
        }
        let ancestries_of = |(need, search): (&Need, &Search)| {
            let fit = search.found.values().filter(|found| found.reachable && need.judge(found, &self.me).is_ok());
            fit.map(|found| ancestry(found, context.network)).collect()
        };
        let searches = circuit.record.needs.iter().zip(&circuit.searches).filter(|_| !queries.is_empty());
        let ancestries: Vec<_> = searches.map(ancestries_of).collect();
        let plan_with = |operators: &BTreeMap<_, _>, hosts: &BTreeMap<_, _>| {
            let findings = Findings { operators, hosts, modules, queries, ancestries: &ancestries };
            Plan::new(id, request, &self.me, &circuit.record.needs, findings, context.network)
        };
        let mut plan = plan_with(&operators, &BTreeMap::new())?;
        if let Some(inquiries) = circuit.inquiries_for(&plan, context.network) {
            self.begin_survey(id, inquiries, context.now.time);
            return Ok(());
        }
        if let Some(canvass) = circuit.canvass.as_ref() {
            if !canvass.is_over(context.now.time) {
                self.timers.ring_by(&id, canvass.until);
                return Ok(());
            }
            let choices =
                circuit.ground(&plan, &self.atlas, context.network).choose().map_err(SetupError::NoPlace)?.picks;
            let elements = plan.stages.iter().enumerate().filter(|(_, stage)| !stage.work.is_waypoint());
            let (mut hosts, mut reasons) = (BTreeMap::new(), Vec::new());
            for (element, (index, stage)) in elements.enumerate() {
                let pick = choices.get(&index);
                match (&stage.work, pick) {
                    (Work::Operator { need }, Some((endpoint, _))) => _ = operators.insert(*need, endpoint.clone()),
                    (_, Some((endpoint, _))) => _ = hosts.insert(element, endpoint.provider.clone()),
                    (_, None) => {}
                }
                reasons.push(pick.map(|(_, reason)| reason.clone()));
            }
            plan = plan_with(&operators, &hosts)?;
            for (stage, reason) in plan.stages.iter_mut().filter(|stage| !stage.work.is_waypoint()).zip(reasons) {
                stage.reason = reason.unwrap_or(std::mem::take(&mut stage.reason));
            }
        }
        circuit.record.plan = plan;
        circuit.keep_findings();
        circuit.begin_coverage();
        circuit.phase = Phase::Linking { since: context.now.time };

        for leg in 0..circuit.record.plan.legs.len() {
            if let Source::Stage(stage) = circuit.record.plan.legs[leg].source {
                let source = circuit.record.plan.stages[stage].endpoint.clone();
                let (flow, source_is_edge) =
                    (circuit.flow_id(leg, &source), !context.network.is_core(&source.provider));
                circuit.insert_branch(Branch::new(flow, leg, source, source_is_edge));
            }
        }
        circuit.assign_everywhere();
        for need in 0..circuit.searches.len() {
            if operators.contains_key(&need) {
                self.stop_search(id, need, context);
            } else {
                self.take_in(id, need, context);
            }
        }
        self.circuits.get_mut(&id).expect("taking producers in ends no circuit").update_coverage(context.storage);
        Ok(())
    }

    fn start(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        circuit.phase = Phase::Running;
        circuit.answer_by = Some(context.now.time + STRAGGLER_LIMIT);
        circuit.lease.renew(context.now.time);
        circuit.save(context.storage);
        circuit.branches.keys().for_each(|flow| circuit.save_branch(*flow, context.storage));
        circuit.assign_everywhere();
        circuit.list(context);
        tracing::info!(circuit = %id, name = circuit.record.owner.name, "a circuit is running");
        self.events.push_back(Event::Recorded(id));
        self.stirred.insert(id);
        self.take_bearings(id, context);
    }

    /// The application is answered once every host has started, so that what it publishes next travels together with
    /// what other circuits get.
    pub(crate) fn await_start(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get(&id) else { return };
        match circuit.answer_by.filter(|by| *by > context.now.time && circuit.hosts.values().any(HostState::is_awaited))
        {
            Some(by) => self.timers.ring_by(&id, by),
            None => {
                self.renew(id, context);
                self.answer(id, Ok(()));
                self.stirred.insert(id);
            }
        }
    }

    /// Takes up a circuit that was read from disk.
    pub(crate) fn resume(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id).filter(|circuit| circuit.is_running()) else { return };
        circuit.assign_everywhere();
        circuit.list(context);
        circuit.resume_moving(context);
        if context.storage.rollback().is_some() && circuit.may_have_forgotten_producers() {
            self.events.push_back(Event::WentBack(id));
        }
        self.search_for_producers(id, context);
    }

    /// Has every provider drop its part. Those further upstream follow as their flows are closed.
    pub(crate) fn tear_down(&mut self, id: CircuitId, context: &mut Context<'_>) {
        self.stop_searches(id, context);
        self.timers.cancel(&id);
        self.answer_move(id, Err(crate::MoveError::Refused("the circuit has ended".to_owned())));
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        circuit.searches.iter_mut().for_each(|search| search.flows.clear());
        for flow in circuit.branches.keys().copied().collect::<Vec<_>>() {
            circuit.remove_branch(flow, context.storage);
        }
        if let Some(service) = listed_name(id) {
            context.registry.withdraw(&service);
        }
        let remote = std::mem::take(&mut circuit.hosts).into_keys().filter(|host| *host != self.me);
        self.events.extend(remote.chain([self.me.clone()]).map(|to| Event::Order { to, order: Order::Remove(id) }));
    }
}

impl Managed {
    /// Whether every link that the circuit cannot do without is formed, and the others have had their time.
    fn is_linked(&self, waited: Duration) -> Result<bool, SetupError> {
        let is_awaited = |(name, host): &(&ProviderName, &HostState)| {
            host.is_awaited() && (waited < STRAGGLER_LIMIT || !self.only_helps(name))
        };
        let mut awaited = self.hosts.iter().find(is_awaited).map(|(name, _)| name.to_string());
        for branch in
            self.branches.values().filter(|branch| !self.is_from_producer(branch) && !self.is_from_helper(branch))
        {
            match branch.health() {
                Health::Connected => {}
                // A stage may be opened from below a moment before its own assignment arrives.
                Health::Connecting | Health::Refused(Refusal::Missing) => awaited = Some(branch.source.to_string()),
                // Its host will say why, if the provider is unknown.
                Health::Disconnected if awaited.is_some() => {}
                _ => return Err(failure(branch, "operator".to_owned())),
            }
        }
        for (need, search) in self.record.needs.iter().zip(&self.searches) {
            let branches = || search.flows.iter().filter_map(|flow| self.branches.get(flow));
            let has_one = need.waits() || branches().any(|branch| branch.health() == Health::Connected);
            match (branches().find(|branch| branch.health() == Health::Connecting), branches().next()) {
                (Some(straggler), _) if !has_one || waited < STRAGGLER_LIMIT => {
                    awaited = Some(straggler.source.to_string())
                }
                (None, Some(branch)) if !has_one => return Err(failure(branch, need.to_string())),
                _ => {}
            }
        }
        match awaited {
            Some(awaited) if waited >= SETUP_LIMIT => Err(SetupError::Unreachable(awaited)),
            awaited => Ok(awaited.is_none()),
        }
    }

    /// Lists the circuit under the control topic, where other managers can find it.
    fn list(&self, context: &mut Context<'_>) {
        let (Some(service), Ok(topic)) = (listed_name(self.id()), CONTROL_TOPIC.parse()) else { return };
        let hcdl = Some(&self.record.request).filter(|request| request.len() <= LISTED_HCDL_BYTES);
        let facts =
            [("id", Some(self.id().to_string())), ("name", self.record.owner.name.clone()), ("hcdl", hcdl.cloned())];
        let predicates: Predicates =
            facts.into_iter().filter_map(|(key, text)| Some((key.to_owned(), Value::Text(text?)))).collect();
        let description = Description { topics: vec![topic], predicates };
        let offer = Offer { role: ServiceRole::Circuit, description, ..Offer::default() };
        context.registry.announce(Listing::new(service, offer));
    }
}

fn failure(branch: &Branch, need: String) -> SetupError {
    let why = |refusal| format!("`{}` refused, since {refusal}", branch.source);
    match branch.health() {
        Health::Refused(Refusal::NotAllowed) => SetupError::NotAllowed { need, why: why(Refusal::NotAllowed) },
        Health::Refused(refusal) => SetupError::NoMatch { need, why: why(refusal) },
        _ => SetupError::Unreachable(branch.source.to_string()),
    }
}

fn listed_name(id: CircuitId) -> Option<ServiceName> {
    format!("$circuit/{id}").parse().ok()
}
