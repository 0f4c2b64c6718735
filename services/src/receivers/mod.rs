//! The receiving side of flows: a [`Receiver`] for each flow that ends here or is relayed here.
//!
//! The receiver pulls. It opens its flow from its own cursor, so an outage, a restart and a new route are all handled
//! the same way: the flow is opened again.

mod connection;
mod health;
mod receipts;
mod receiver;
mod relay_log;
mod relay_search;
mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use hourglass_model::codec::Corrupt;
use hourglass_model::{CircuitId, FlowId, ProviderName, ServiceName};
use hourglass_storage::Table;

pub(crate) use self::connection::{AfterRefusal, NextHop, OpenOptions};
pub(crate) use self::health::DueNotice;
pub(crate) use self::receipts::Acks;
use self::receipts::Receipts;
use self::receiver::{Purpose, ReceiverRecord};
pub(crate) use self::receiver::{Receiver, ReceiverProgress};
pub(crate) use self::relay_log::{EncodedSteps, StoredStep};
use self::routes::Routes;
use crate::context::{Context, Effect, Event, LogOwner};
use crate::flow::{Birth, Cursor, FlowSpec, Target};

pub(crate) struct Receivers {
    receivers: BTreeMap<FlowId, Receiver>,
    /// The open flows by their handles. There is a map for each linked peer, and one for this provider itself.
    handles: BTreeMap<ProviderName, BTreeMap<u32, FlowId>>,
    next_handle: u32,
    routes: Routes,
    receipts: Receipts,
    inputs: BTreeMap<ServiceName, ServiceInputs>,
}

/// The flows that lead into one operator or stage. There is at least one.
#[derive(Default)]
struct ServiceInputs {
    flows: BTreeSet<FlowId>,
    /// The flows that will be over once the operator has committed its input through this offset.
    draining: BTreeMap<FlowId, u64>,
    /// One of the flows has had a list of the providers that may see its items.
    is_restricted: bool,
    /// The circuits that have been told that they miss some of the operator's outputs because of such a list.
    withheld_from: BTreeSet<CircuitId>,
}

/// Which circuits get the outputs that an operator does not address.
pub(crate) struct OutputAccess {
    /// `None` if all do.
    pub(crate) allowed: Option<BTreeSet<CircuitId>>,
    /// The circuits that do not, and have not been told so yet.
    pub(crate) newly_withheld: BTreeSet<CircuitId>,
}

impl Index<FlowId> for Receivers {
    type Output = Receiver;

    #[track_caller]
    fn index(&self, flow: FlowId) -> &Receiver {
        self.receivers.get(&flow).expect("the caller has made sure that the flow has a receiver")
    }
}

impl Receivers {
    pub(crate) fn load(cx: &mut Context) -> Result<Receivers, Corrupt> {
        let mut receivers = Receivers {
            receivers: BTreeMap::new(),
            handles: BTreeMap::from([(cx.me.clone(), BTreeMap::new())]),
            next_handle: 0,
            routes: Routes::default(),
            receipts: Receipts::default(),
            inputs: BTreeMap::new(),
        };
        for mut record in Table::Receiver.all::<ReceiverRecord>(&cx.storage)? {
            let flow = record.spec.id;
            record.birth.resume(cx.now);
            let mut progress: ReceiverProgress =
                Table::ReceiverProgress.get(&cx.storage, flow.to_bytes())?.unwrap_or_default();
            // Since the state that a rollback has brought back, the flow may have been retired and begun anew.
            if cx.storage.rollback().is_some() && progress.began.take().is_some() {
                receivers.receipts.note_change(flow);
            }
            if let Purpose::Relay { log, .. } = record.purpose {
                cx.set_log_owner(log, LogOwner::Relay(flow));
            }
            receivers.insert(record, progress);
        }
        Ok(receivers)
    }

    pub(crate) fn get(&self, flow: FlowId) -> Option<&Receiver> {
        self.receivers.get(&flow)
    }

    pub(crate) fn get_mut(&mut self, flow: FlowId) -> Option<&mut Receiver> {
        self.receivers.get_mut(&flow)
    }

    #[track_caller]
    pub(crate) fn existing_mut(&mut self, flow: FlowId) -> &mut Receiver {
        self.receivers.get_mut(&flow).expect("the caller has made sure that the flow has a receiver")
    }

    pub(crate) fn relay(&self, flow: FlowId) -> Option<&Receiver> {
        self.get(flow).filter(|receiver| !receiver.is_sink())
    }

    pub(crate) fn len(&self) -> usize {
        self.receivers.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Receiver> {
        self.receivers.values()
    }

    pub(crate) fn of_circuit(&self, circuit: CircuitId) -> impl Iterator<Item = &Receiver> {
        self.receivers.range(circuit.flows()).map(|(_, receiver)| receiver)
    }

    pub(crate) fn flows_of(&self, circuit: CircuitId) -> Vec<FlowId> {
        self.receivers.range(circuit.flows()).map(|(flow, _)| *flow).collect()
    }

    /// The receivers of all circuits that lead into a service.
    pub(crate) fn inputs_of(&self, name: &ServiceName) -> impl Iterator<Item = &Receiver> {
        self.inputs.get(name).into_iter().flat_map(|inputs| &inputs.flows).map(|flow| &self[*flow])
    }

    /// The receivers of one circuit that lead into a service.
    pub(crate) fn inputs_in(&self, circuit: CircuitId, name: &ServiceName) -> impl Iterator<Item = &Receiver> {
        let flows = self.inputs.get(name).into_iter().flat_map(move |inputs| inputs.flows.range(circuit.flows()));
        flows.map(|flow| &self[*flow])
    }

    pub(crate) fn flows_into(&self, circuit: CircuitId, name: &ServiceName) -> Vec<FlowId> {
        self.inputs_in(circuit, name).map(|receiver| receiver.spec().id).collect()
    }

    pub(crate) fn has_inputs(&self, name: &ServiceName) -> bool {
        self.inputs.contains_key(name)
    }

    pub(crate) fn routes(&self) -> &Routes {
        &self.routes
    }

    fn insert(&mut self, record: ReceiverRecord, progress: ReceiverProgress) {
        let flow = record.spec.id;
        let receiver = Receiver::new(record, progress);
        if let Some(name) = receiver.service() {
            let inputs = self.inputs.entry(name.clone()).or_default();
            inputs.flows.insert(flow);
            inputs.is_restricted |= receiver.record.readers.is_some();
        }
        self.routes.add(&receiver.spec().source.provider, flow);
        assert!(self.receivers.insert(flow, receiver).is_none(), "a flow has only one receiver here");
    }

    /// Undoes [`insert`](Self::insert). The flow must not be open.
    fn take(&mut self, cx: &mut Context, flow: FlowId) -> Receiver {
        let receiver = self.receivers.remove(&flow).expect("the caller has made sure that the flow has a receiver");
        if let Some(name) = receiver.service() {
            let inputs = self.inputs.get_mut(name).expect("a receiver is listed under its service");
            inputs.flows.remove(&flow);
            inputs.draining.remove(&flow);
            if inputs.flows.is_empty() {
                self.inputs.remove(name);
            }
        }
        cx.cancel_flow_timer(flow);
        self.routes.remove(&receiver.spec().source.provider, flow);
        receiver
    }

    /// Adds a flow that ends here. `progress` is how far it had come at its stage's last host.
    pub(crate) fn add_sink(
        &mut self,
        spec: FlowSpec,
        target: Target,
        birth: Birth,
        running: bool,
        fingerprint: Option<u64>,
        progress: ReceiverProgress,
    ) {
        self.receipts.note_change(spec.id);
        let purpose = Purpose::Sink(target);
        self.insert(
            ReceiverRecord { spec, birth, purpose, running, fingerprint, readers: None, source_keeps_from: None },
            progress,
        );
    }

    /// Gives a flow another source or another target, and leaves it closed. A flow whose source has moved had all that
    /// the old source gave, and begins afresh in the new one's log. With only a new target, it goes on from its cursor.
    pub(crate) fn redirect(&mut self, cx: &mut Context, spec: FlowSpec, target: Target) {
        let flow = spec.id;
        let has_source_moved = self[flow].spec().source != spec.source;
        self.close(cx, flow, has_source_moved);
        let Receiver { mut record, mut progress, .. } = self.take(cx, flow);
        record.spec = spec;
        record.purpose = Purpose::Sink(target);
        if has_source_moved {
            progress.cursor = Cursor::default();
        }
        self.insert(record, progress);
        self.receipts.note_change(flow);
    }

    /// Takes a manager's latest spec for a flow that ends here. Returns whether it differs.
    pub(crate) fn update_sink(&mut self, spec: FlowSpec, readers: Option<BTreeSet<ProviderName>>) -> bool {
        let receiver = self.receivers.get_mut(&spec.id).expect("the flow has just been attached");
        if let Some(name) = receiver.service() {
            self.inputs.get_mut(name).expect("a receiver is listed under its service").is_restricted |=
                readers.is_some();
        }
        let has_changed = receiver.record.spec != spec;
        receiver.record.spec = spec;
        receiver.record.readers = readers;
        has_changed
    }

    /// Lets items flow, now that the circuit is set up. Returns false if they could already.
    pub(crate) fn start(&mut self, flow: FlowId) -> bool {
        let record = &mut self.existing_mut(flow).record;
        let was_running = record.running;
        record.running = true;
        if !was_running {
            self.receipts.note_change(flow);
        }
        !was_running
    }

    /// Deletes a receiver, and its log if it is a relay. With `is_finished`, the sender is told that nothing more is owed.
    pub(crate) fn remove(&mut self, cx: &mut Context, flow: FlowId, is_finished: bool) -> Receiver {
        self.close(cx, flow, is_finished);
        let receiver = self.take(cx, flow);
        if let Some(log) = receiver.relay_log() {
            cx.remove_log(log);
        }
        Table::Receiver.delete(&mut cx.storage, flow.to_bytes());
        Table::ReceiverProgress.delete(&mut cx.storage, flow.to_bytes());
        cx.add_effect(Effect::FlowEndRemoved(flow.circuit));
        receiver
    }

    /// A flow into an operator is not over until the operator has committed its input through `offset`.
    pub(crate) fn drain_until(&mut self, name: &ServiceName, flow: FlowId, offset: u64) {
        self.inputs.get_mut(name).expect("the flow leads into this operator").draining.insert(flow, offset);
    }

    pub(crate) fn is_draining(&self, name: &ServiceName, flow: FlowId) -> bool {
        self.inputs.get(name).is_some_and(|inputs| inputs.draining.contains_key(&flow))
    }

    /// An operator has committed its input through `offset`.
    pub(crate) fn note_commit(&mut self, cx: &mut Context, name: &ServiceName, offset: u64) {
        let Some(inputs) = self.inputs.get_mut(name) else { return };
        for (flow, _) in inputs.draining.extract_if(.., |_, awaited| *awaited <= offset) {
            cx.emit(Event::FlowChanged(flow));
        }
    }

    /// Any output of an operator may be made from any of its inputs. So while some inputs have an `allow`, an output that
    /// is not addressed goes only to the circuits that all of them allow. `outputs` are the flows out of the operator.
    pub(crate) fn restrict_outputs<'a>(
        &mut self,
        name: &ServiceName,
        outputs: impl Iterator<Item = &'a FlowSpec>,
    ) -> OutputAccess {
        let Some(inputs) = self.inputs.get_mut(name).filter(|inputs| inputs.is_restricted) else {
            return OutputAccess { allowed: None, newly_withheld: BTreeSet::new() };
        };
        let receivers = inputs.flows.iter().map(|flow| &self.receivers[flow]);
        let allow_lists =
            BTreeSet::from_iter(receivers.clone().filter_map(|receiver| receiver.record.readers.as_ref()));
        let mut allowed = BTreeSet::new();
        let mut withheld = BTreeSet::new();
        let mut classify = |spec: &FlowSpec| {
            let is_allowed = allow_lists.iter().all(|readers| readers.contains(&spec.owner.manager));
            if is_allowed { &mut allowed } else { &mut withheld }.insert(spec.id.circuit);
        };
        receivers.map(Receiver::spec).for_each(&mut classify);
        outputs.for_each(classify);
        let access = OutputAccess {
            allowed: (!withheld.is_empty()).then_some(allowed),
            newly_withheld: &withheld - &inputs.withheld_from,
        };
        inputs.withheld_from = withheld;
        access
    }

    pub(crate) fn check_invariants(&self, cx: &Context) {
        let (mut open, mut into_services) = (0, 0);
        for (flow, receiver) in &self.receivers {
            if let Some(connection) = &receiver.connection {
                assert_eq!(
                    self.flow_at(&connection.peer, connection.handle),
                    Some(*flow),
                    "an open flow has no handle"
                );
                open += 1;
            }
            if let Some(name) = receiver.service() {
                assert!(self.inputs[name].flows.contains(flow), "a flow into `{name}` is not listed under it");
                into_services += 1;
            }
            assert!(receiver.relay_log().is_none_or(|log| cx.log_owner(log) == Some(&LogOwner::Relay(*flow))));
        }
        assert_eq!(self.handles.values().map(BTreeMap::len).sum::<usize>(), open, "a handle has outlived its opening");
        assert_eq!(self.inputs.values().map(|inputs| inputs.flows.len()).sum::<usize>(), into_services);
        assert_eq!(self.routes.flow_count(), self.receivers.len(), "a route has outlived its flow");
        assert!(self.handles.keys().all(|peer| cx.links.contains(peer)), "handles have outlived their link");
    }
}

#[cfg(test)]
mod tests;
