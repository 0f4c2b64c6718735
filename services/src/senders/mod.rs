//! The sending side of flows: a durable [`SendCursor`] for each flow whose source is here, and a [`Sender`] for each
//! flow that a receiver has open. A relay has a sender and no cursor, since it reads the log of its own receiver.

mod cursor;
mod cursors;
mod first_gaps;
mod gates;
mod opening;
mod parking;
mod partials;
mod peer_queue;
mod progress;
mod scan;
mod select;
mod sender;
mod serve;
mod start;
#[cfg(test)]
mod tests;
mod unjudged;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hourglass_link::Lane;
use hourglass_model::codec::Corrupt;
use hourglass_model::entry::GapReason;
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, FlowId, Priority, ProviderName, ServiceName};
use hourglass_storage::{Commit, Table};

pub(crate) use self::cursor::SendCursor;
pub(crate) use self::cursors::SendCursors;
use self::gates::Gates;
pub(crate) use self::partials::PARTIAL_RESULT_TOPIC;
use self::peer_queue::PeerQueue;
pub(crate) use self::select::narrow;
use self::sender::Phase;
pub(crate) use self::sender::Sender;
pub(crate) use self::serve::{RelayState, SendTurn, Serving, Upstream};
pub(crate) use self::start::SourceState;
use crate::catalog::Catalog;
use crate::context::{Context, Effect};
use crate::flow::{Ack, Body, Change, FlowMessage, FlowSpec, Open, Recipient, Refusal, Signal, Step};
use crate::regroup::Mask;

pub(crate) struct Senders {
    cursors: SendCursors,
    attached: BTreeMap<FlowId, Sender>,
    /// One for each linked peer, and one for this provider itself.
    peers: BTreeMap<ProviderName, PeerQueue>,
    /// The peers whose queue may hold something.
    busy_peers: BTreeSet<ProviderName>,
    gates: Gates,
    /// The flows that are to be told that they are retired, each once this commit is synced.
    retiring: VecDeque<(Commit, FlowId)>,
}

impl Senders {
    pub(crate) fn load(cx: &Context, catalog: &Catalog) -> Result<Senders, Corrupt> {
        let mut cursors = SendCursors::default();
        for spec in Table::SendCursor.all::<FlowSpec>(&cx.storage)? {
            let progress = Table::SendProgress.get(&cx.storage, spec.id.to_bytes())?.unwrap_or_default();
            let service = catalog.get(&spec.source.service);
            cursors.insert(SendCursor::new(spec, progress, None), service);
        }
        Ok(Senders {
            cursors,
            attached: BTreeMap::new(),
            peers: BTreeMap::from([(cx.me.clone(), PeerQueue::default())]),
            busy_peers: BTreeSet::new(),
            gates: Gates::default(),
            retiring: VecDeque::new(),
        })
    }

    pub(crate) fn cursors(&self) -> &SendCursors {
        &self.cursors
    }

    pub(crate) fn get(&self, flow: FlowId) -> Option<&Sender> {
        self.attached.get(&flow)
    }

    #[track_caller]
    fn existing_mut(&mut self, flow: FlowId) -> &mut Sender {
        self.attached.get_mut(&flow).expect("the caller has made sure that the flow has a sender")
    }

    /// Whether a receiver has the flow open.
    pub(crate) fn is_attached(&self, flow: FlowId) -> bool {
        self.attached.contains_key(&flow)
    }

    /// Whether a receiver at another provider than `peer` has the flow open.
    pub(crate) fn is_attached_elsewhere(&self, flow: FlowId, peer: &ProviderName) -> bool {
        self.get(flow).is_some_and(|sender| sender.peer != *peer)
    }

    pub(crate) fn attached_flows_of(&self, circuit: CircuitId) -> Vec<FlowId> {
        self.attached.range(circuit.flows()).map(|(flow, _)| *flow).collect()
    }

    /// `None` for a stale handle.
    pub(crate) fn flow_at(&self, peer: &ProviderName, handle: u32) -> Option<FlowId> {
        self.peers.get(peer)?.flow_at(handle)
    }

    pub(crate) fn add_peer(&mut self, peer: &ProviderName) {
        self.peers.insert(peer.clone(), PeerQueue::default());
    }

    /// Returns the flows that were open to the peer. The caller must detach them.
    pub(crate) fn remove_peer(&mut self, peer: &ProviderName) -> Vec<FlowId> {
        self.busy_peers.remove(peer);
        self.peers.remove(peer).iter().flat_map(PeerQueue::flows).collect()
    }

    pub(crate) fn attach_relay(&mut self, cx: &mut Context, peer: &ProviderName, open: &Open) {
        self.attach(cx, peer, open, Phase::Open);
    }

    /// A flow has one sender. A newer opening takes over, from whichever peer it comes.
    fn attach(&mut self, cx: &mut Context, peer: &ProviderName, open: &Open, phase: Phase) -> &mut Sender {
        let flow = open.spec.id;
        if let Some(old) = self.detach(cx, flow).filter(|old| old.peer != *peer) {
            old.signal(cx, |handle| Signal::Refused { handle, refusal: Refusal::Rerouted });
        }
        if let Some(flow_with_same_handle) = self.flow_at(peer, open.handle) {
            self.detach(cx, flow_with_same_handle);
        }
        let queue = self.peers.get_mut(peer).expect("only a linked peer's opening is taken");
        queue.add(open.handle, &open.spec.source, flow);
        self.attached.entry(flow).insert_entry(Sender::new(peer, open, phase)).into_mut()
    }

    /// Removes the flow's sender, if it has one. Its cursor stays.
    pub(crate) fn detach(&mut self, cx: &mut Context, flow: FlowId) -> Option<Sender> {
        let service = self.get(flow)?.source.service.clone();
        self.resume(cx, &service, flow);
        let sender = self.attached.remove(&flow).expect("resuming a flow keeps its sender");
        // The peer is gone already if its link went down.
        if let Some(queue) = self.peers.get_mut(&sender.peer) {
            queue.remove(sender.handle, &sender.source, flow);
        }
        cx.add_effect(Effect::FlowEndRemoved(flow.circuit));
        Some(sender)
    }

    /// Detaches the flow's sender, and tells the receiver why.
    pub(crate) fn refuse(&mut self, cx: &mut Context, flow: FlowId, refusal: Refusal) {
        if let Some(sender) = self.detach(cx, flow) {
            sender.signal(cx, |handle| Signal::Refused { handle, refusal });
        }
    }

    /// Takes the credit of an acknowledgement. Returns its flow, unless the handle is stale.
    pub(crate) fn take_credit(&mut self, peer: &ProviderName, ack: Ack) -> Option<FlowId> {
        let flow = self.flow_at(peer, ack.handle)?;
        let sender = self.existing_mut(flow);
        let was_blocked = !sender.can_send();
        sender.raise_credit(ack.credit);
        if was_blocked {
            self.wake(flow);
        }
        Some(flow)
    }

    /// Gives the flow a turn on its link, if it has a sender with credit.
    pub(crate) fn wake(&mut self, flow: FlowId) {
        let Some(sender) = self.attached.get(&flow).filter(|sender| sender.can_send()) else { return };
        if let Some(queue) = self.peers.get_mut(&sender.peer) {
            queue.enqueue(sender.priority, &sender.source);
            if !self.busy_peers.contains(&sender.peer) {
                self.busy_peers.insert(sender.peer.clone());
            }
        }
    }

    pub(crate) fn wake_readers_of(&mut self, name: &ServiceName) {
        for flow in Vec::from_iter(self.cursors.active(name).map(|cursor| cursor.spec.id)) {
            self.wake(flow);
        }
    }

    pub(crate) fn busy_peers(&self) -> &BTreeSet<ProviderName> {
        &self.busy_peers
    }

    pub(crate) fn most_urgent(&self, peer: &ProviderName) -> Option<Priority> {
        self.peers.get(peer)?.most_urgent()
    }

    /// As [`most_urgent`](Self::most_urgent), but a peer with nothing queued also stops being busy.
    pub(crate) fn next_priority(&mut self, peer: &ProviderName) -> Option<Priority> {
        let priority = self.most_urgent(peer);
        if priority.is_none() {
            self.busy_peers.remove(peer);
        }
        priority
    }

    /// Queues the turn's source again. Its flows have been served up to `position`.
    pub(crate) fn end_turn(&mut self, turn: &SendTurn, position: u64) {
        let queue = self.peers.get_mut(&turn.peer).expect("a link does not go down during a turn");
        queue.set_served_to(&turn.source, position);
        queue.enqueue(turn.priority, &turn.source);
    }

    /// Sends a step that is for one flow alone.
    pub(crate) fn send_step_to(&mut self, cx: &mut Context, lane: Lane, step: Step, flow: FlowId) {
        self.send_step(cx, lane, step, vec![(flow, None)]);
    }

    /// Sends one transmission for flows that all have the same peer. Each has the mask of the items that are its own.
    pub(crate) fn send_step(&mut self, cx: &mut Context, lane: Lane, step: Step, flows: Vec<(FlowId, Option<Mask>)>) {
        if matches!(step.change, Change::Gap(gap) if gap.reason != GapReason::Diverged) {
            for (flow, _) in &flows {
                self.repeat_skipped_warning(cx, lane, *flow, &step);
            }
        }
        let cost = step.cost();
        let mut peer = None;
        let mut recipients = Vec::with_capacity(flows.len());
        for (flow, mask) in flows {
            // A relay passes on the step that begins a flow whether or not the next provider is attached.
            let Some(sender) = self.attached.get_mut(&flow) else { continue };
            sender.count_step(&step, cost);
            if matches!(step.change, Change::Gap(_)) && sender.source.provider == cx.me {
                cx.add_effect(Effect::GapSent(sender.source.service.clone()));
            }
            peer.get_or_insert_with(|| sender.peer.clone());
            recipients.push(Recipient { handle: sender.handle, mask });
        }
        if let Some(peer) = peer {
            cx.send(&peer, lane, FlowMessage(Body::Step(step, recipients)));
        }
    }

    /// A gap must not hide a warning, among the positions that it skips, that items are repeated.
    fn repeat_skipped_warning(&mut self, cx: &mut Context, lane: Lane, flow: FlowId, gap: &Step) {
        let (Some(sender), Some(cursor)) = (self.get(flow), self.cursors.get(flow)) else { return };
        if cursor.progress.may_skip_repeat_warning(sender.next..gap.to.position) {
            let flows =
                self.cursors.service_flows(&sender.source.service).expect("a gap skips part of a log that exists");
            let to = sender.present_mark(&cx.storage, flows.log);
            self.send_step_to(
                cx,
                lane,
                Step { to, behind: gap.behind, change: Change::gap(GapReason::Diverged) },
                flow,
            );
        }
    }

    /// For a relay whose own source has gone out of reach or come back.
    pub(crate) fn owe_caught_up(&mut self, flow: FlowId, is_wanted: bool) {
        self.attached.entry(flow).and_modify(|sender| sender.owes_caught_up = is_wanted);
    }

    pub(crate) fn send_flushed(&mut self, cx: &mut Context, flow: FlowId) {
        let sender = self.existing_mut(flow);
        sender.owes_flushed = false;
        sender.signal_in_order(cx, Signal::Flushed { handle: sender.handle });
    }

    pub(crate) fn deadline(&self) -> Time {
        self.cursors.save_deadline()
    }

    pub(crate) fn check_invariants(&self, cx: &Context, catalog: &Catalog) {
        self.cursors.check_invariants(catalog);
        for (flow, sender) in &self.attached {
            assert_eq!(self.flow_at(&sender.peer, sender.handle), Some(*flow), "a sender is missing from its queue");
        }
        let queued: usize = self.peers.values().map(|queue| queue.flows().count()).sum();
        assert_eq!(queued, self.attached.len(), "a queue has a flow with no sender");
        assert!(self.peers.keys().all(|peer| cx.links.contains(peer)), "a queue has outlived its link");
    }
}
