//! The circuits of one provider. The manager passes each input to its circuit, and carries out the circuit's actions.
//!
//! An input for a circuit that the manager does not have is ignored, because it may come from a peer or an application
//! that has yet to hear of the circuit's end.

mod inspect;
mod lookups;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hourglass_hcdl::Circuit;
use hourglass_model::codec::Corrupt;
use hourglass_model::lease::Lease;
use hourglass_model::time::Time;
use hourglass_model::timers::Timers;
use hourglass_model::{CircuitId, ProviderName};
use hourglass_registry::{AskId, Found};
use hourglass_services::flow::Owner;
use hourglass_services::layer::{Holdings, ModuleRecord};

use lookups::Lookups;

use crate::circuit::{Action, Env, ManagedCircuit};
use crate::ending::Ending;
use crate::placer::RoundTrips;
use crate::setup::Request;
use crate::terms::{Terms, lease_of};
use crate::{
    CircuitState, Compiled, Context, Event, MoveError, PeerRoundTrips, Report, SetupError, SurveyReply, record,
};

/// After any call, [`run`](Manager::run) and then [`poll`](Manager::poll) until `None`.
pub struct Manager {
    me: ProviderName,
    circuits: BTreeMap<CircuitId, ManagedCircuit>,
    names: BTreeMap<String, CircuitId>,
    lookups: Lookups,
    /// The circuits that are due for a tick.
    dirty: BTreeSet<CircuitId>,
    /// The circuits whose assignments wait for the disk.
    awaiting_sync: BTreeSet<CircuitId>,
    round_trips: RoundTrips,
    timers: Timers<CircuitId>,
    events: VecDeque<Event>,
}

impl Manager {
    pub fn load(me: ProviderName, context: &mut Context<'_>) -> Result<Manager, Corrupt> {
        let mut manager = Manager {
            me,
            circuits: BTreeMap::new(),
            names: BTreeMap::new(),
            lookups: Lookups::default(),
            dirty: BTreeSet::new(),
            awaiting_sync: BTreeSet::new(),
            round_trips: RoundTrips::new(),
            timers: Timers::default(),
            events: VecDeque::new(),
        };
        for stored in record::load_all(context.storage)? {
            manager.insert(ManagedCircuit::load(stored, context.now, context.storage));
        }
        for id in Vec::from_iter(manager.circuits()) {
            manager.step_in(context, id, ManagedCircuit::on_loaded);
        }
        Ok(manager)
    }

    /// Begins to set a circuit up. Unless this fails, [`Event::SetUp`] gives the outcome.
    pub fn open(
        &mut self,
        id: CircuitId,
        name: Option<String>,
        request: Circuit,
        queries: Vec<Compiled>,
        context: &mut Context<'_>,
    ) -> Result<(), SetupError> {
        let find_module = |hash: &str| ModuleRecord::find(context.storage, hash);
        let (checked, needs) = Request::check(&request, queries, &self.me, context.network, find_module)?;
        let now = context.now;
        let lease = Lease::new(lease_of(&request, name.is_some()), now.time);
        let terms = Terms::new(id, Owner { manager: self.me.clone(), name }, &request, needs, now);
        self.insert(ManagedCircuit::new(terms, checked, lease, Ending::new(request.until, now.wall), now));
        self.step_in(context, id, |circuit, _| circuit.on_opened());
        Ok(())
    }

    pub fn renew(&mut self, id: CircuitId, context: &mut Context<'_>) {
        self.step_in(context, id, ManagedCircuit::on_renew);
    }

    /// Sets a running circuit's `until` to the present moment, if it has none. It still gets all earlier items.
    pub fn end_now(&mut self, id: CircuitId, context: &mut Context<'_>) {
        self.step_in(context, id, ManagedCircuit::on_end_now);
    }

    pub fn delete(&mut self, id: CircuitId, context: &mut Context<'_>) {
        self.step_in(context, id, |circuit, env| circuit.on_delete(env.storage));
    }

    /// Moves an operator, and pins it to its new host. Unless this fails, [`Event::Moved`] gives the outcome.
    pub fn move_operator(
        &mut self,
        id: CircuitId,
        operator: &str,
        to: ProviderName,
        context: &mut Context<'_>,
    ) -> Result<(), MoveError> {
        self.step_in(context, id, |circuit, env| circuit.on_move_request(operator, to, env))
            .unwrap_or_else(|| Err(MoveError::not_running()))
    }

    /// Call with this provider's own round trips, including those to its edges, before asking for a report or opening
    /// a circuit.
    pub fn set_own_round_trips(&mut self, own: PeerRoundTrips) {
        self.round_trips.insert(self.me.clone(), own);
    }

    pub fn on_found(&mut self, ask: AskId, found: Vec<Found>, context: &mut Context<'_>) {
        if let Some((id, need)) = self.lookups.need_of(ask) {
            self.step_in(context, id, |circuit, env| circuit.on_found(need, found, env))
                .expect("a lookup ends with its circuit");
        }
    }

    pub fn on_settled(&mut self, ask: AskId, whole: bool) {
        if let Some((id, need)) = self.lookups.need_of(ask) {
            self.step(id, |circuit, _| circuit.on_settled(need, whole)).expect("a lookup ends with its circuit");
        }
    }

    pub fn on_report(&mut self, from: &ProviderName, report: Report, context: &mut Context<'_>) {
        self.step_in(context, report.circuit, |circuit, env| circuit.on_report(from, report, env));
    }

    /// Answers a provider that has a fragment of a circuit and lists what it holds. Returns whether the circuit is alive.
    pub fn on_liveness_check(&mut self, from: &ProviderName, id: CircuitId, holdings: Holdings, now: Time) -> bool {
        self.step(id, |circuit, _| circuit.on_liveness_check(from, holdings, now));
        self.is_alive(id)
    }

    pub fn on_survey_reply(&mut self, from: &ProviderName, SurveyReply { circuit: id, place, gauges }: SurveyReply) {
        if self.is_alive(id) {
            let (round_trips, capacity) = place.unzip();
            self.round_trips.extend(round_trips.map(|round_trips| (from.clone(), round_trips)));
            self.step(id, |circuit, _| circuit.on_survey_reply(from, capacity, gauges));
        }
    }

    /// Call when messages to or from `host` may have been lost. `None` stands for every host.
    pub fn on_reconnected(&mut self, host: Option<&ProviderName>) {
        for id in Vec::from_iter(self.circuits()) {
            self.step(id, |circuit, _| circuit.on_reconnected(host));
        }
    }

    /// Ticks every circuit that is due, until none is.
    pub fn run(&mut self, context: &mut Context<'_>) {
        self.dirty.extend(self.timers.take_due(context.now.time));
        let synced = context.storage.synced_commit();
        self.dirty.extend(self.awaiting_sync.extract_if(.., |id| !self.circuits[id].awaits_plan_sync(synced)));
        while let Some(id) = self.dirty.pop_first() {
            self.step_in(context, id, ManagedCircuit::on_tick).expect("a circuit that was forgotten is not due");
        }
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn deadline(&self) -> Time {
        if self.dirty.is_empty() && self.events.is_empty() { self.timers.deadline() } else { Time::ZERO }
    }

    /// Panics if the manager's state is inconsistent. It may be called between any two calls. Only the circuits that
    /// have had an input since the last check are examined in depth.
    pub fn check_invariants(&self) {
        for (name, id) in &self.names {
            assert_eq!(
                self.owner(*id).and_then(|owner| owner.name.as_ref()),
                Some(name),
                "a name has the wrong circuit"
            );
        }
        let is_known = |id| self.circuits.contains_key(id);
        assert!(self.dirty.iter().chain(&self.awaiting_sync).all(is_known), "a circuit that was forgotten is due");
        self.lookups.check_invariants(|id| self.is_alive(id));
        for circuit in self.circuits.values() {
            circuit.check_invariants();
        }
    }

    fn is_alive(&self, id: CircuitId) -> bool {
        self.standing(id).is_some_and(|standing| standing != CircuitState::Lapsed)
    }

    fn insert(&mut self, circuit: ManagedCircuit) {
        if let Some(name) = &circuit.terms().owner.name {
            self.names.insert(name.clone(), circuit.id());
        }
        self.circuits.insert(circuit.id(), circuit);
    }

    fn forget(&mut self, id: CircuitId) {
        let circuit = self.circuits.remove(&id).expect("a circuit is forgotten once");
        if let Some(name) = &circuit.terms().owner.name {
            self.names.remove(name);
        }
        self.dirty.remove(&id);
        self.awaiting_sync.remove(&id);
    }

    /// Like [`step`](Self::step), for an input that needs the rest of the provider.
    fn step_in<T>(
        &mut self,
        context: &mut Context<'_>,
        id: CircuitId,
        input: impl FnOnce(&mut ManagedCircuit, &mut Env<'_>) -> T,
    ) -> Option<T> {
        let result = self.step(id, |circuit, round_trips| {
            input(
                circuit,
                &mut Env { now: context.now, storage: context.storage, network: context.network, round_trips },
            )
        });
        self.lookups.flush(context.registry);
        result
    }

    /// Gives a circuit one input, and carries out its actions. `None` if there is no such circuit.
    fn step<T>(&mut self, id: CircuitId, input: impl FnOnce(&mut ManagedCircuit, &RoundTrips) -> T) -> Option<T> {
        let circuit = self.circuits.get_mut(&id)?;
        let result = input(circuit, &self.round_trips);
        while let Some(action) = circuit.poll() {
            match action {
                Action::Emit(event) => self.events.push_back(event),
                Action::Registry(action) => self.lookups.queue(id, action),
                Action::WakeBy(time) => self.timers.schedule_by(&id, time),
                Action::CancelWake => self.timers.cancel(&id),
                Action::WakeNow => _ = self.dirty.insert(id),
                Action::WakeWhenSynced => _ = self.awaiting_sync.insert(id),
                Action::Forget => {
                    self.forget(id);
                    break;
                }
            }
        }
        Some(result)
    }
}
