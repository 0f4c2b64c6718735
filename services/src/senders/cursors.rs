//! All send cursors, by flow and by service.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, FlowId, ServiceName};
use hourglass_storage::{LogId, Table};

use super::SendCursor;
use crate::catalog::{Catalog, Service};
use crate::context::Context;

/// How stale the saved progress of a cursor may get. Losing it in a crash only keeps items a little longer.
const SAVE_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct SendCursors {
    cursors: BTreeMap<FlowId, SendCursor>,
    by_service: BTreeMap<ServiceName, ServiceFlows>,
    unsaved: BTreeSet<FlowId>,
    save_at: Option<Time>,
}

/// The flows out of one service that exists. Each is either active or [parked](super::parking).
pub(super) struct ServiceFlows {
    pub(super) log: LogId,
    pub(super) active: BTreeSet<FlowId>,
    pub(super) parked: BTreeSet<FlowId>,
    /// The head of the log when the cursors of the parked flows were last brought up to date.
    pub(super) parked_updated_at: u64,
    /// The flows whose `buffer` element has a limit of its own.
    pub(super) limited: BTreeSet<FlowId>,
}

impl Index<FlowId> for SendCursors {
    type Output = SendCursor;

    #[track_caller]
    fn index(&self, flow: FlowId) -> &SendCursor {
        self.cursors.get(&flow).expect("the caller has made sure that the flow has a send cursor")
    }
}

impl SendCursors {
    pub(crate) fn get(&self, flow: FlowId) -> Option<&SendCursor> {
        self.cursors.get(&flow)
    }

    pub(super) fn get_mut(&mut self, flow: FlowId) -> Option<&mut SendCursor> {
        self.cursors.get_mut(&flow)
    }

    #[track_caller]
    pub(super) fn existing_mut(&mut self, flow: FlowId) -> &mut SendCursor {
        self.cursors.get_mut(&flow).expect("the caller has made sure that the flow has a send cursor")
    }

    pub(crate) fn contains(&self, flow: FlowId) -> bool {
        self.cursors.contains_key(&flow)
    }

    pub(crate) fn len(&self) -> usize {
        self.cursors.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &SendCursor> {
        self.cursors.values()
    }

    pub(crate) fn of_circuit(&self, circuit: CircuitId) -> impl Iterator<Item = &SendCursor> {
        self.cursors.range(circuit.flows()).map(|(_, cursor)| cursor)
    }

    /// One circuit's cursors in one service's log.
    pub(crate) fn of_circuit_in(&self, circuit: CircuitId, name: &ServiceName) -> impl Iterator<Item = &SendCursor> {
        self.of_circuit(circuit).filter(move |cursor| cursor.spec.source.service == *name)
    }

    /// Retired cursors are left out, here and in the other lists by service.
    pub(crate) fn of_service(&self, name: &ServiceName) -> impl Iterator<Item = &SendCursor> {
        let flows = self.by_service.get(name).into_iter().flat_map(|flows| flows.active.iter().chain(&flows.parked));
        flows.map(|flow| &self[*flow])
    }

    pub(crate) fn flows_of_service(&self, name: &ServiceName) -> Vec<FlowId> {
        self.of_service(name).map(|cursor| cursor.spec.id).collect()
    }

    /// The service's cursors but for the parked ones, which are owed nothing.
    pub(crate) fn active(&self, name: &ServiceName) -> impl Iterator<Item = &SendCursor> {
        self.by_service.get(name).into_iter().flat_map(|flows| &flows.active).map(|flow| &self[*flow])
    }

    /// The service's cursors that have a buffer limit of their own.
    pub(crate) fn limited(&self, name: &ServiceName) -> impl Iterator<Item = &SendCursor> {
        self.by_service.get(name).into_iter().flat_map(|flows| &flows.limited).map(|flow| &self[*flow])
    }

    /// A parked flow is owed nothing, whatever its cursor says.
    pub(crate) fn is_parked(&self, cursor: &SendCursor) -> bool {
        self.by_service.get(&cursor.spec.source.service).is_some_and(|flows| flows.parked.contains(&cursor.spec.id))
    }

    pub(super) fn service_flows(&self, name: &ServiceName) -> Option<&ServiceFlows> {
        self.by_service.get(name)
    }

    pub(super) fn service_flows_mut(&mut self, name: &ServiceName) -> Option<&mut ServiceFlows> {
        self.by_service.get_mut(name)
    }

    pub(super) fn services_with_parked_flows(&self) -> Vec<ServiceName> {
        self.by_service.iter().filter(|(_, flows)| !flows.parked.is_empty()).map(|(name, _)| name.clone()).collect()
    }

    /// Adds or replaces a cursor. Its service is `None` if that has been deleted.
    pub(super) fn insert(&mut self, cursor: SendCursor, service: Option<&Service>) {
        let flow = cursor.spec.id;
        if let Some(service) = service.filter(|_| !cursor.is_retired()) {
            let flows = self.by_service.entry(service.name().clone()).or_insert_with(|| ServiceFlows {
                log: service.log(),
                active: BTreeSet::new(),
                parked: BTreeSet::new(),
                parked_updated_at: 0,
                limited: BTreeSet::new(),
            });
            flows.active.insert(flow);
            if cursor.spec.buffer.is_some_and(|buffer| buffer.limit.is_some()) {
                flows.limited.insert(flow);
            }
        }
        self.cursors.insert(flow, cursor);
    }

    /// The flow must not be parked.
    pub(super) fn remove(&mut self, cx: &mut Context, flow: FlowId) -> SendCursor {
        let cursor = self.cursors.remove(&flow).expect("the caller has made sure that the flow has a send cursor");
        if let Some(flows) = self.by_service.get_mut(&cursor.spec.source.service) {
            flows.active.remove(&flow);
            flows.limited.remove(&flow);
        }
        Table::SendCursor.delete(&mut cx.storage, flow.to_bytes());
        Table::SendProgress.delete(&mut cx.storage, flow.to_bytes());
        cursor
    }

    pub(super) fn forget_service(&mut self, name: &ServiceName) {
        self.by_service.remove(name);
    }

    /// Has the cursor's progress saved within a second.
    pub(super) fn note_progress(&mut self, cx: &mut Context, flow: FlowId) {
        self.unsaved.insert(flow);
        self.save_at.get_or_insert(cx.now.time + SAVE_DELAY);
        cx.note_room_freed();
    }

    pub(super) fn save_deadline(&self) -> Time {
        self.save_at.unwrap_or(Time::NEVER)
    }

    pub(super) fn save(&mut self, cx: &mut Context, catalog: &Catalog) {
        self.save_at = None;
        for flow in std::mem::take(&mut self.unsaved) {
            // The flow may have been removed since it made progress.
            if let Some(cursor) = self.get(flow) {
                cursor.save_progress(cx);
                self.trim_delivered(cx, catalog, &cursor.spec.source.service);
            }
        }
    }

    /// Frees what all of a private stage's flows have delivered, since nobody can replay it. Their cursors must be saved.
    pub(crate) fn trim_delivered(&self, cx: &mut Context, catalog: &Catalog, name: &ServiceName) {
        // The stage that took the items may be a stale copy, and the real one may yet ask for them.
        if cx.was_rolled_back_recently() {
            return;
        }
        if let Some(service) = catalog.get(name).filter(|it| it.kind().is_private() && !it.is_snapshot()) {
            let delivered = self.of_service(name).map(|cursor| cursor.delivered().max(cursor.floor())).min();
            cx.storage.trim(service.log(), delivered.unwrap_or(0));
        }
    }

    pub(super) fn check_invariants(&self, catalog: &Catalog) {
        for (name, flows) in &self.by_service {
            assert_eq!(catalog.get(name).map(Service::log), Some(flows.log), "`{name}` has flows in another log");
            assert!(flows.active.is_disjoint(&flows.parked), "a flow of `{name}` is both active and parked");
            for flow in flows.active.iter().chain(&flows.parked).chain(&flows.limited) {
                assert_eq!(self[*flow].spec.source.service, *name);
            }
        }
        assert!(self.unsaved.is_empty() || self.save_at.is_some(), "progress would never be saved");
    }
}
