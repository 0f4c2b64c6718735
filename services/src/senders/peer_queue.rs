//! The senders that share one link, and whose turn it is to send on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hourglass_model::{Endpoint, FlowId, Priority};

#[derive(Default)]
pub(super) struct PeerQueue {
    by_handle: BTreeMap<u32, FlowId>,
    groups: BTreeMap<Endpoint, Group>,
    /// The sources that may have something to send. They take turns within each priority.
    ready: BTreeMap<Priority, Turns>,
}

/// The senders that read one source for this peer, and so can share transmissions. Parked ones are left out.
#[derive(Default)]
struct Group {
    flows: BTreeSet<FlowId>,
    /// Where the last transmission ended, so that senders at other positions get their turn.
    served_to: u64,
}

#[derive(Default)]
struct Turns {
    order: VecDeque<Endpoint>,
    waiting: BTreeSet<Endpoint>,
}

impl PeerQueue {
    pub(super) fn add(&mut self, handle: u32, source: &Endpoint, flow: FlowId) {
        self.by_handle.insert(handle, flow);
        self.join_group(source, flow);
    }

    pub(super) fn remove(&mut self, handle: u32, source: &Endpoint, flow: FlowId) {
        self.by_handle.remove(&handle);
        self.leave_group(source, flow);
        if self.group(source).next().is_none() {
            self.groups.remove(source);
        }
    }

    pub(super) fn join_group(&mut self, source: &Endpoint, flow: FlowId) {
        self.groups.entry(source.clone()).or_default().flows.insert(flow);
    }

    pub(super) fn leave_group(&mut self, source: &Endpoint, flow: FlowId) {
        if let Some(group) = self.groups.get_mut(source) {
            group.flows.remove(&flow);
        }
    }

    pub(super) fn flow_at(&self, handle: u32) -> Option<FlowId> {
        self.by_handle.get(&handle).copied()
    }

    pub(super) fn flows(&self) -> impl Iterator<Item = FlowId> {
        self.by_handle.values().copied()
    }

    pub(super) fn group(&self, source: &Endpoint) -> impl Iterator<Item = FlowId> {
        self.groups.get(source).into_iter().flat_map(|group| &group.flows).copied()
    }

    pub(super) fn served_to(&self, source: &Endpoint) -> u64 {
        self.groups.get(source).map_or(0, |group| group.served_to)
    }

    pub(super) fn set_served_to(&mut self, source: &Endpoint, position: u64) {
        if let Some(group) = self.groups.get_mut(source) {
            group.served_to = position;
        }
    }

    pub(super) fn enqueue(&mut self, priority: Priority, source: &Endpoint) {
        let turns = self.ready.entry(priority).or_default();
        if !turns.waiting.contains(source) {
            turns.waiting.insert(source.clone());
            turns.order.push_back(source.clone());
        }
    }

    /// The most urgent priority that may have something to send.
    pub(super) fn most_urgent(&self) -> Option<Priority> {
        self.ready.iter().find(|(_, turns)| !turns.order.is_empty()).map(|(priority, _)| *priority)
    }

    pub(super) fn dequeue(&mut self, priority: Priority) -> Option<Endpoint> {
        let turns = self.ready.get_mut(&priority)?;
        turns.waiting.take(&turns.order.pop_front()?)
    }
}
