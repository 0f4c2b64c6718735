//! A core passing a flow on. A relay is a receiver and a sender over one log, which keeps the flow's steps while the next
//! provider is away.
//!
//! Before a stage moves, the relays on its inputs are *flushed*. Under `drop-oldest` a full source frees what a relay
//! holds, and the way to the stage's new host may not lead through that relay. So the old host opens each relayed input
//! again as flushing. A relay then takes no more from the source, passes on whatever only it may have, and signals when
//! that is all. Any later opening ends the flush.

use bytes::Bytes;
use hourglass_link::Lane;
use hourglass_model::FlowId;
use hourglass_model::codec::Reader;
use hourglass_storage::Read;

use crate::context::{Context, READ_RETRY};
use crate::flow::{Change, Health, Mark, Refusal, Signal, Step};
use crate::receivers::{EncodedSteps, Receivers, StoredStep};
use crate::regroup::Mask;
use crate::senders::{SendTurn, Senders, narrow};

pub(crate) struct Relays<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) senders: &'a mut Senders,
    pub(crate) receivers: &'a mut Receivers,
}

impl Relays<'_> {
    /// Keeps a step that the flow's receiver has just taken. `from` is the mark that it follows.
    pub(crate) fn store(
        &mut self,
        flow: FlowId,
        from: Option<Mark>,
        step: &Step,
        mask: Option<Mask>,
        encoded: &mut EncodedSteps,
    ) {
        let relay = self.receivers.existing_mut(flow);
        match from {
            Some(from) => relay.store_step(self.cx, from, step, mask, encoded),
            None => {
                relay.keep_first_step(step);
                self.senders.send_step_to(self.cx, Lane::Control, step.clone(), flow);
            }
        }
    }

    /// Sends the next stored steps of the turn's flows. Those that several flows have alike go in one transmission.
    pub(crate) fn serve(&mut self, turn: SendTurn) {
        let Some(mut queues) = self.read_steps(&turn) else { return };
        loop {
            let mut transmissions: Vec<(Bytes, Vec<_>)> = Vec::new();
            queues.retain_mut(|(flow, queue)| {
                let can_send = self.senders.get(*flow).is_some_and(|sender| sender.can_send());
                let Some(StoredStep { mask, step, .. }) = queue.next().filter(|_| can_send) else { return false };
                match transmissions.iter_mut().find(|(other, _)| *other == step) {
                    Some((_, flows)) => flows.push((*flow, mask)),
                    // A piggybacking flow only joins a transmission that is being sent anyway.
                    None if turn.piggybacking.contains(flow) => return false,
                    None => transmissions.push((step, vec![(*flow, mask)])),
                }
                true
            });
            if transmissions.is_empty() {
                break;
            }
            for (step, flows) in transmissions {
                self.forward(turn.priority.into(), &step, flows);
            }
        }
        for flow in turn.flows.iter().chain(&turn.piggybacking) {
            self.send_flushed_if_due(*flow);
        }
        for flow in &turn.piggybacking {
            self.senders.wake(*flow);
        }
        let reached = self.senders.get(turn.flows[0]).map_or(turn.position, |sender| sender.next_position());
        self.senders.end_turn(&turn, reached);
    }

    /// `None` if the disk cannot be read just now. A relay whose log is damaged is abandoned, and the source sends again.
    fn read_steps(&mut self, turn: &SendTurn) -> Option<Vec<(FlowId, std::vec::IntoIter<StoredStep>)>> {
        let mut queues = Vec::new();
        for flow in turn.flows.iter().chain(&turn.piggybacking).copied() {
            let log = self.receivers[flow].relay_log().expect("only a relay gets a turn for a remote source");
            let next_step = self.senders.get(flow).expect("only an open flow gets a turn").steps_sent();
            let steps: Option<Vec<StoredStep>> = match self.cx.storage.read(log, next_step, turn.bytes) {
                Ok(Read::Frames(frames)) => frames.iter().map(|frame| StoredStep::read(&frame.body).ok()).collect(),
                Ok(_) => None,
                Err(_) => {
                    self.cx.schedule_flow(flow, self.cx.now.time + READ_RETRY);
                    return None;
                }
            };
            match steps {
                Some(steps) => queues.push((flow, steps.into_iter())),
                None => self.abandon(flow, Refusal::Rerouted),
            }
        }
        Some(queues)
    }

    fn forward(&mut self, lane: Lane, stored: &Bytes, mut flows: Vec<(FlowId, Option<Mask>)>) {
        let Ok(mut step) = Step::read(&mut Reader::new(stored), stored) else {
            for (flow, _) in flows {
                self.abandon(flow, Refusal::Rerouted);
            }
            return;
        };
        if let Change::Entries { entries, .. } = &mut step.change {
            *entries = narrow(std::mem::take(entries), &mut flows);
        }
        let relay = &self.receivers[flows[0].0];
        step.behind = relay.behind() + relay.positions_after(step.to);
        self.senders.send_step(self.cx, lane, step, flows);
    }

    /// Call when the health of a relay's receiver has changed.
    pub(crate) fn on_health_changed(&mut self, flow: FlowId) {
        self.senders.owe_caught_up(flow, self.receivers[flow].spec().reports_caught_up);
        self.pass_on_reach(flow);
        self.send_flushed_if_due(flow);
    }

    /// Tells the next provider, if it has the flow open, whether the source is in reach.
    pub(crate) fn pass_on_reach(&mut self, flow: FlowId) {
        let (Some(sender), Some(relay)) = (self.senders.get(flow), self.receivers.get(flow)) else { return };
        if relay.health() != Health::Connecting {
            let reachable = relay.health() == Health::Connected;
            let source_keeps = relay.can_promise_source_keeps(&self.cx.storage);
            sender.signal(self.cx, |handle| Signal::Reachability { handle, reachable, source_keeps });
        }
    }

    pub(crate) fn pass_on_unjudged(&mut self, flow: FlowId) {
        let tally = self.receivers.get(flow).and_then(|relay| relay.unjudged());
        if let Some((sender, tally)) = self.senders.get(flow).zip(tally) {
            sender.signal(self.cx, |handle| Signal::Unjudged { handle, tally: tally.clone() });
        }
    }

    /// Sends `Flushed` if the next provider asked for it, and no relay up to here has anything that only it holds.
    pub(crate) fn send_flushed_if_due(&mut self, flow: FlowId) {
        let (Some(sender), Some(relay)) = (self.senders.get(flow), self.receivers.get(flow)) else { return };
        let is_passed_on = || sender.steps_sent() >= relay.steps_received() || relay.is_cache(&self.cx.storage);
        if sender.owes_flushed() && is_passed_on() && !self.receivers.awaits_relay(flow) {
            self.senders.send_flushed(self.cx, flow);
        }
    }

    /// The next provider has closed the flow, or has gone. A relay goes on receiving for it, unless the flow is finished
    /// or is not buffered.
    pub(crate) fn on_sender_detached(&mut self, flow: FlowId, is_finished: bool) {
        if self.receivers.relay(flow).is_some_and(|relay| is_finished || !relay.spec().is_buffered()) {
            self.receivers.remove(self.cx, flow, is_finished);
        }
    }

    /// Drops a relay and its log, and tells the next provider why.
    pub(crate) fn abandon(&mut self, flow: FlowId, refusal: Refusal) {
        self.senders.refuse(self.cx, flow, refusal);
        self.receivers.remove(self.cx, flow, false);
    }

    pub(crate) fn stored_bytes(&self) -> u64 {
        self.receivers.iter().filter_map(|relay| relay.relay_log()).map(|log| self.cx.storage.bytes(log)).sum()
    }

    /// Frees what the next relay on the way holds too, wherever the source also keeps it.
    pub(crate) fn trim_caches(&mut self) {
        for relay in self.receivers.iter() {
            relay.trim_cache(&mut self.cx.storage);
        }
    }

    /// Drops the largest relays whose sources keep their items, until the rest take an eighth of the buffer.
    pub(crate) fn shrink_caches(&mut self) {
        self.trim_caches();
        let storage = &self.cx.storage;
        let caches = self.receivers.iter().filter(|relay| relay.is_cache(storage));
        let mut caches = Vec::from_iter(caches.filter_map(|it| Some((storage.bytes(it.relay_log()?), it.spec().id))));
        let mut total: u64 = caches.iter().map(|(bytes, _)| bytes).sum();
        caches.retain(|(_, flow)| !self.holds_only_steps_in_transit(*flow));
        caches.sort_unstable();
        while let Some((bytes, flow)) = caches.pop().filter(|_| total > self.cx.policy.buffer_limit / 8) {
            self.abandon(flow, Refusal::Rerouted);
            total -= bytes;
        }
    }

    /// Whether the next provider has the flow open, and the relay holds no more than it would be sent again at once: two
    /// grants of credit, each of which one step may overshoot. Dropping that could keep it from ever passing a step on.
    fn holds_only_steps_in_transit(&mut self, flow: FlowId) -> bool {
        let log = self.receivers[flow].relay_log().expect("only a relay is a cache");
        let last_two_steps = self.cx.storage.bytes_from(log, self.cx.storage.head(log).saturating_sub(2));
        self.senders.is_attached(flow)
            && self.cx.storage.bytes(log) <= 2 * self.cx.policy.credit_window() + last_two_steps
    }
}
