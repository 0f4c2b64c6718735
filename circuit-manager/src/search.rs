//! Filling a circuit's needs from the registry: at set-up, and with each producer that arrives later.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, Value};
use hourglass_registry::{AskId, Found};
use hourglass_services::flow::{Begin, Health};
use hourglass_services::layer::DAY;

use crate::circuit::{Branch, CONSUMER, Managed, Phase};
use crate::need::{Need, NeedKind, Unfit};
use crate::{Context, Manager, SetupError, VIEW_CIRCUITS};

/// Long enough for the registry to have dropped a service that its own provider says is gone.
const SEARCH_AGAIN: Duration = Duration::from_secs(2);
/// They are shown one at a time, each until it is mended.
const MAX_PASSED_OVER: usize = 64;

#[derive(Default)]
pub(crate) struct Search {
    ask: Option<AskId>,
    /// Whether the registry's answer was whole, once it has given one.
    pub(crate) settled: Option<bool>,
    pub(crate) was_ever_whole: bool,
    /// What was found and has not been acted on, or would not do.
    pub(crate) found: BTreeMap<Endpoint, Found>,
    pub(crate) flows: BTreeSet<FlowId>,
    /// The latest producers that would do, but for something that their owners or the circuit's could mend.
    passed_over: VecDeque<(Endpoint, String)>,
    again_at: Option<Time>,
}

impl Search {
    /// Names the last producer that was passed over, and says why. An earlier one may have gone, unheard of.
    pub(crate) fn passed_over(&self) -> Option<String> {
        self.passed_over.back().map(|(producer, why)| format!("`{producer}` {why}"))
    }

    pub(crate) fn left_out(&self) -> impl Iterator<Item = String> {
        self.passed_over.iter().map(|(producer, _)| producer.to_string())
    }

    /// Those that would do, and are within reach.
    pub(crate) fn fit<'a>(&'a self, need: &'a Need, manager: &'a ProviderName) -> impl Iterator<Item = &'a Found> {
        self.found.values().filter(|found| fitness(need, found, manager, &[]).is_ok())
    }

    /// Prefers a service that is still running, then the lower stated load, then one that is here.
    pub(crate) fn pick(&self, need: &Need, manager: &ProviderName, taken: &[&Endpoint]) -> Option<&Found> {
        let rank = |found: &Found| (found.listing.ended, load_of(found), found.provider != *manager, found.edge);
        let fit = self.found.values().filter(|found| fitness(need, found, manager, taken).is_ok());
        fit.min_by(|one, other| rank(one).partial_cmp(&rank(other)).unwrap_or(std::cmp::Ordering::Equal))
    }

    /// Names the service that came nearest, and why it would not do.
    pub(crate) fn failure(&self, need: &Need, manager: &ProviderName, taken: &[&Endpoint]) -> SetupError {
        let unfit = self
            .found
            .values()
            .filter_map(|found| Some((fitness(need, found, manager, taken).err()?, found.endpoint())));
        let nearest = unfit.max();
        let why = match (&nearest, self.settled) {
            (Some((unfit, endpoint)), _) => format!("`{endpoint}` {unfit}"),
            (None, Some(true)) => "none is announced; announce one, or relax the topic or the predicates".to_owned(),
            (None, _) => "none is announced here, and the rest of the network is out of reach".to_owned(),
        };
        if matches!(nearest, Some((Unfit::NotAllowed, _))) {
            return SetupError::NotAllowed { need: need.to_string(), why };
        }
        let mend = if need.kind == NeedKind::Operator { "" } else { "; with wait=\"true\" the circuit waits for one" };
        SetupError::NoMatch { need: need.to_string(), why: why + mend }
    }
}

pub(crate) fn load_of(found: &Found) -> f64 {
    match found.listing.offer.qos.get("load") {
        Some(Value::Int(load)) => *load as f64,
        Some(Value::UInt(load)) => *load as f64,
        Some(Value::Float(load)) => *load,
        _ => 0.0,
    }
}

/// The providers that may see the items which a producer gives to this manager's circuits, unless all may.
pub(crate) fn readers_of(found: &Found, manager: &ProviderName) -> Option<BTreeSet<ProviderName>> {
    let gets_older_items = |allowed: &&BTreeSet<ProviderName>| found.provider == *manager || allowed.contains(manager);
    let allowed =
        found.listing.offer.allow.as_ref().or(found.listing.former_allow.as_ref().filter(gets_older_items))?;
    Some(allowed.iter().chain([&found.provider]).cloned().collect())
}

fn fitness(need: &Need, found: &Found, manager: &ProviderName, taken: &[&Endpoint]) -> Result<(), Unfit> {
    need.judge(found, manager)?;
    // An operator tells circuits apart, but not two places in one circuit.
    if taken.contains(&&found.endpoint()) {
        return Err(Unfit::Taken);
    }
    if found.listing.overdue {
        return Err(Unfit::Ended);
    }
    if found.reachable { Ok(()) } else { Err(Unfit::Unreachable) }
}

impl Manager {
    pub(crate) fn search(&mut self, id: CircuitId, need: usize, context: &mut Context<'_>) {
        self.stop_search(id, need, context);
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        let (Some(search), Some(wanted)) = (circuit.searches.get_mut(need), circuit.record.needs.get(need)) else {
            return;
        };
        if circuit.record.closed || (wanted.wants_one() && !search.flows.is_empty()) {
            search.settled = Some(true);
            return;
        }
        let ask = context.registry.ask(wanted.query(), wanted.kind != NeedKind::Operator);
        (search.ask, search.settled) = (Some(ask), None);
        self.asks.insert(ask, (id, need));
    }

    pub(crate) fn search_for_producers(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let needs = self.circuits.get(&id).into_iter().flat_map(|circuit| circuit.record.needs.iter().enumerate());
        let producers: Vec<usize> =
            needs.filter(|(_, need)| need.kind != NeedKind::Operator).map(|(at, _)| at).collect();
        producers.into_iter().for_each(|need| self.search(id, need, context));
    }

    pub(crate) fn stop_search(&mut self, id: CircuitId, need: usize, context: &mut Context<'_>) {
        let search = self.circuits.get_mut(&id).and_then(|circuit| circuit.searches.get_mut(need));
        if let Some(ask) = search.and_then(|search| search.ask.take()) {
            self.asks.remove(&ask);
            context.registry.cancel(ask);
        }
    }

    pub(crate) fn stop_searches(&mut self, id: CircuitId, context: &mut Context<'_>) {
        for need in 0..self.circuits.get(&id).map_or(0, |circuit| circuit.searches.len()) {
            self.stop_search(id, need, context);
        }
    }

    /// Whether a circuit would have taken in a producer at `provider`. Unless the provider `had_producers`, that
    /// holds only for a circuit that has no producer at all.
    pub fn may_have_missed(&self, id: CircuitId, provider: &ProviderName, had_producers: bool) -> bool {
        let mut needs = self.circuits.get(&id).into_iter().flat_map(Managed::open_needs);
        needs.any(|(need, search)| {
            need.provider.as_ref().is_none_or(|wanted| wanted == provider) && (had_producers || search.flows.is_empty())
        })
    }

    /// Whether a running circuit would take in a producer that it has not heard of.
    pub fn takes_newcomers(&self, id: CircuitId) -> bool {
        let circuit = self.circuits.get(&id).filter(|it| it.is_running() && !it.record.closed);
        circuit.is_some_and(|circuit| circuit.open_needs().next().is_some())
    }

    pub fn reads_at(&self, id: CircuitId, provider: &ProviderName) -> bool {
        let Some(circuit) = self.circuits.get(&id) else { return false };
        circuit
            .branches
            .values()
            .any(|it| circuit.is_from_producer(it) && it.source.provider == *provider && !it.is_unbegun)
    }

    pub fn begin_of(&self, id: CircuitId) -> Option<Begin> {
        self.circuits.get(&id).map(|circuit| circuit.record.begin)
    }

    pub fn is_asking(&self, ask: AskId) -> bool {
        self.asks.contains_key(&ask)
    }

    pub fn on_found(&mut self, ask: AskId, found: Vec<Found>, context: &mut Context<'_>) {
        let Some((id, need)) = self.asks.get(&ask).copied() else { return };
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        if let Some(search) = circuit.searches.get_mut(need) {
            // A circuit that is only now being made has not missed it.
            let is_new = matches!(circuit.phase, Phase::Resolving { .. });
            let is_asked_for = |found: &Found| circuit.record.needs[need].could_be(&found.endpoint());
            let found = found.into_iter().filter(|found| is_asked_for(found) && !(is_new && found.listing.overdue));
            for found in found {
                // One root may be cut off from an owner that the others reach.
                if found.reachable || !search.found.get(&found.endpoint()).is_some_and(|known| known.reachable) {
                    search.found.insert(found.endpoint(), found);
                }
            }
        }
        if !matches!(circuit.phase, Phase::Resolving { .. }) {
            self.take_in(id, need, context);
        }
    }

    pub fn on_settled(&mut self, ask: AskId, whole: bool) {
        let Some((id, need)) = self.asks.get(&ask) else { return };
        if let Some(search) = self.circuits.get_mut(id).and_then(|circuit| circuit.searches.get_mut(*need)) {
            search.settled = Some(whole);
            search.was_ever_whole |= whole;
            self.stirred.insert(*id);
        }
    }

    /// Gives a branch to each producer that was found for a need and fits it.
    pub(crate) fn take_in(&mut self, id: CircuitId, need: usize, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        let Some(leg) = circuit.record.plan.legs.iter().position(|leg| leg.need() == Some(need)) else { return };
        let (Some(search), Some(wanted)) = (circuit.searches.get_mut(need), circuit.record.needs.get(need)) else {
            return;
        };
        let wants_one = wanted.wants_one();
        let joining: Vec<Found> = if wants_one {
            // A range looks no further once the registry has answered, so it waits for one that is away.
            let is_awaited = |found: &&Found| {
                circuit.record.sealed && fitness(wanted, found, &self.me, &[]) == Err(Unfit::Unreachable)
            };
            let picked = search.pick(wanted, &self.me, &[]).or_else(|| search.found.values().find(is_awaited));
            picked.filter(|_| search.flows.is_empty()).cloned().into_iter().collect()
        } else {
            search.found.values().filter(|found| wanted.judge(found, &self.me).is_ok()).cloned().collect()
        };
        for found in std::mem::take(&mut search.found).into_values() {
            let producer = found.endpoint();
            search.passed_over.retain(|(known, _)| *known != producer);
            if let Err(unfit @ (Unfit::NotAllowed | Unfit::Schema(_))) = wanted.judge(&found, &self.me) {
                if search.passed_over.len() == MAX_PASSED_OVER {
                    search.passed_over.pop_front();
                }
                search.passed_over.push_back((producer, unfit.to_string()));
            }
        }
        joining.iter().for_each(|found| circuit.join(leg, need, found, context));
        if wants_one && !joining.is_empty() {
            circuit.searches[need].settled = Some(true);
            self.stop_search(id, need, context);
        }
        self.stirred.insert(id);
    }

    /// Call when a branch was removed. Its service may have been announced anew before we heard that it was gone.
    pub(crate) fn search_again_soon(&mut self, id: CircuitId, need: usize, now: Time) {
        if let Some(search) = self.circuits.get_mut(&id).and_then(|circuit| circuit.searches.get_mut(need)) {
            self.timers.ring_by(&id, *search.again_at.get_or_insert(now + SEARCH_AGAIN));
        }
    }

    pub(crate) fn search_again_if_due(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let mut due = Vec::new();
        for (need, search) in self.circuits.get_mut(&id).into_iter().flat_map(|it| it.searches.iter_mut().enumerate()) {
            due.extend(search.again_at.take_if(|at| *at <= context.now.time).map(|_| need));
            self.timers.ring_by(&id, search.again_at.unwrap_or(Time::NEVER));
        }
        due.into_iter().for_each(|need| self.search(id, need, context));
    }
}

impl Managed {
    /// Whether the registry has answered for every producer that the circuit wants.
    pub(crate) fn has_searched(&self) -> bool {
        let mut needs = self.record.needs.iter().zip(&self.searches);
        needs.all(|(need, search)| need.kind == NeedKind::Operator || search.settled.is_some())
    }

    /// Call after a rollback. Whether the circuit may have had a producer since, which will not tell it of the loss.
    pub(crate) fn may_have_forgotten_producers(&self) -> bool {
        let has_remote_stage =
            self.record.plan.stages.iter().any(|it| it.endpoint.provider != self.record.owner.manager);
        // A provider is taken to retain its items for a day.
        let may_have_expired = self.record.birth.time_away() >= DAY;
        let may_pick_another = |need: &Need| has_remote_stage && need.wants_one() && need.service.is_none();
        !self.record.closed && self.open_needs().any(|(need, _)| may_have_expired || may_pick_another(need))
    }

    /// The needs that one more producer could fill.
    fn open_needs(&self) -> impl Iterator<Item = (&Need, &Search)> {
        self.record.needs.iter().zip(&self.searches).filter(|(need, search)| {
            need.kind != NeedKind::Operator
                && (search.flows.is_empty() || (!need.wants_one() && need.service.is_none()))
        })
    }

    fn join(&mut self, leg: usize, need: usize, found: &Found, context: &mut Context<'_>) {
        let source = found.endpoint();
        let alike = self.record.plan.legs_like(&self.record.plan.legs[leg]);
        let known = alike.map(|(other, _)| self.flow_id(other, &source)).find(|flow| self.branches.contains_key(flow));
        let flow = known.unwrap_or_else(|| self.flow_id(leg, &source));
        self.searches[need].flows.insert(flow);
        self.restrict_stages(leg, found, context);

        match self.branches.get(&flow).map(Branch::health) {
            // Whatever was wrong may be what the new announcement mends.
            Some(Health::Refused(_)) => {}
            Some(_) => return,
            None => {
                let health = (!found.reachable).then_some(Health::Disconnected);
                let helper = self.helper_for(leg, found, context);
                // The producer may have been on the circuit before, when its flow led to another host.
                let generation = self.record.edition;
                self.insert_branch(Branch {
                    helper,
                    health,
                    generation,
                    is_unbegun: true,
                    source_born: found.listing.born,
                    ..Branch::new(flow, leg, source, found.edge)
                });
                self.save_branch(flow, context.storage);
                self.note_joining(flow);
                // After a crash the manager might pick another, or move the stage without this flow's cursor.
                let is_remote = *self.host_of(&self.branches[&flow]) != self.record.owner.manager;
                // A steady stream of producers must not hold every assignment back.
                let may_wait =
                    self.record.needs[need].wants_one() || self.held_for <= Some(context.storage.synced_commit());
                if self.is_running() && is_remote && may_wait {
                    self.held_for = Some(context.storage.pending_commit());
                }
                self.assign_helpers_after(flow);
            }
        }
        self.assign_branch(flow);
    }

    /// Storing a producer's items, or choosing where to work on them, must not open them to providers that it does not
    /// allow, unless that is the very point, as with an exported view.
    fn restrict_stages(&mut self, leg: usize, found: &Found, context: &mut Context<'_>) {
        let is_export = self.record.owner.name.as_ref().is_some_and(|name| name.starts_with(VIEW_CIRCUITS));
        let Some(allowed) = readers_of(found, &self.record.owner.manager).filter(|_| !is_export) else { return };
        let plan = &self.record.plan;
        for stage in plan.stages_after(&plan.legs[leg]).chain([CONSUMER]).collect::<Vec<_>>() {
            if self.narrow_readers(stage, &allowed) {
                self.save(context.storage);
                // Other circuits may read what a store or an application's operator gives.
                if let Some(stage) = self.record.plan.stages.get(stage).filter(|stage| !stage.is_movable()) {
                    self.assign_whole(&stage.endpoint.provider.clone());
                }
            }
        }
    }
}
