//! The flows that share one link, and whose turn it is to send on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hourglass_model::time::Time;
use hourglass_model::{Endpoint, FlowId, Priority};

/// A provider that is linked to this one, or this one itself.
pub(super) struct Peer {
    pub(super) linked_since: Time,
    pub(super) taps: BTreeMap<u32, FlowId>,
    pub(super) intakes: BTreeMap<u32, FlowId>,
    pub(super) groups: BTreeMap<Endpoint, Group>,
    /// The sources that may have something to send, taking turns within each priority.
    ready: BTreeMap<Priority, Turns>,
}

/// The taps that read one source for one peer, and so can share transmissions.
#[derive(Default)]
pub(super) struct Group {
    pub(super) flows: BTreeSet<FlowId>,
    /// Where the last transmission ended, so that taps at other positions get their turn.
    pub(super) served_to: u64,
}

#[derive(Default)]
struct Turns {
    order: VecDeque<Endpoint>,
    waiting: BTreeSet<Endpoint>,
}

impl Peer {
    pub(super) fn new(linked_since: Time) -> Peer {
        let (taps, intakes) = (BTreeMap::new(), BTreeMap::new());
        Peer { linked_since, taps, intakes, groups: BTreeMap::new(), ready: BTreeMap::new() }
    }

    pub(super) fn queue(&mut self, priority: Priority, source: &Endpoint) {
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

    pub(super) fn take_turn(&mut self, priority: Priority) -> Option<Endpoint> {
        let turns = self.ready.get_mut(&priority)?;
        turns.waiting.take(&turns.order.pop_front()?)
    }
}
