//! The sending ends of flows: attaching one when its receiver opens the flow, and counting what it has sent.

use std::collections::VecDeque;

use hourglass_link::Lane;
use hourglass_model::entry::{Gap, GapReason};
use hourglass_model::{Endpoint, Epoch, FlowId, Priority, ProviderName};

use super::digesting::Digesting;
use super::{Event, ServiceLayer};
use crate::flow::{Ack, Body, Change, FlowMessage, Mark, Open, Recipient, Refusal, Signal, Step};
use crate::regroup::Mask;

pub(super) struct Tap {
    pub(super) peer: ProviderName,
    pub(super) handle: u32,
    pub(super) source: Endpoint,
    pub(super) priority: Priority,
    spent: u64,
    credit: u64,
    pub(super) phase: Phase,
    /// How many steps the receiver has, counting those on their way, and where the last of them ends.
    pub(super) steps: u64,
    pub(super) sent: Option<Mark>,
    /// Where to read next in the source's log. It passes `sent` over items that the flow does not want.
    pub(super) next: u64,
    /// Steps that go before any more items.
    pub(super) queued: VecDeque<(Mark, Change)>,
    /// The receiver has been told that the producer ended.
    pub(super) ended: bool,
    /// The receiver wants to know when it has caught up, and has not been told.
    pub(super) owes_level: bool,
    pub(super) owes_flushed: bool,
    pub(super) digesting: Digesting,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its feed is not yet on disk.
    Gated,
    /// The receiver knows where the flow begins, and may have to wait for its first items.
    Begun,
    Open,
    Complete,
}

impl Tap {
    pub(super) fn can_send(&self) -> bool {
        self.phase == Phase::Open && self.spent < self.credit
    }

    /// Whether the receiver's last step lies in this epoch.
    pub(super) fn knows_epoch(&self, epoch: Epoch) -> bool {
        self.sent.is_some_and(|sent| sent.epoch == epoch)
    }
}

impl ServiceLayer {
    pub(super) fn on_open(&mut self, peer: &ProviderName, open: Open) {
        let (flow, handle) = (open.spec.id, open.handle);
        if !self.peers.contains_key(peer) {
            return;
        }
        let outcome = if let Err(refusal) = self.check_generation(&open.spec) {
            Err(refusal)
        } else if !open.attended && self.taps.get(&flow).is_some_and(|tap| tap.peer != *peer) {
            if self.feeds.get(&flow).is_some_and(|feed| feed.spec.generation < open.spec.generation) {
                self.events.push_back(Event::Superseded(Box::new(open.spec)));
            }
            Err(Refusal::Rerouted)
        } else {
            self.clear_earlier_generation(&open.spec);
            if open.spec.source.provider == self.me { self.open_feed(peer, open) } else { self.open_relay(peer, open) }
        };
        if let Err(refusal) = outcome {
            self.signal(peer, Signal::Refused { handle, refusal });
        }
    }

    /// Turns down an opening that its sender had no right to.
    pub fn refuse_open(&mut self, peer: &ProviderName, open: &Open, refusal: Refusal) {
        self.signal(peer, Signal::Refused { handle: open.handle, refusal });
    }

    /// A flow has one tap: a newer opening, from whichever peer, takes over.
    pub(super) fn attach_tap(&mut self, peer: &ProviderName, open: &Open, phase: Phase) -> &mut Tap {
        let flow = open.spec.id;
        if let Some(old) = self.detach_tap(flow).filter(|old| old.peer != *peer) {
            self.signal(&old.peer, Signal::Refused { handle: old.handle, refusal: Refusal::Rerouted });
        }
        if let Some(clashing) = self.tap_at(peer, open.handle) {
            self.detach_tap(clashing);
        }
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.taps.insert(open.handle, flow);
            peer.groups.entry(open.spec.source.clone()).or_default().flows.insert(flow);
        }
        let tap = Tap {
            peer: peer.clone(),
            handle: open.handle,
            source: open.spec.source.clone(),
            priority: open.spec.priority,
            spent: 0,
            credit: open.credit,
            phase,
            steps: open.cursor.steps,
            sent: open.cursor.mark(),
            next: open.cursor.mark().map_or(0, |mark| mark.position),
            queued: VecDeque::new(),
            ended: open.cursor.ended,
            owes_level: open.spec.says_level,
            owes_flushed: open.spec.flushes,
            digesting: Digesting::default(),
        };
        self.taps.entry(flow).insert_entry(tap).into_mut()
    }

    pub(super) fn detach_tap(&mut self, flow: FlowId) -> Option<Tap> {
        self.rouse(&self.taps.get(&flow)?.source.service.clone(), flow);
        let tap = self.taps.remove(&flow)?;
        if let Some(peer) = self.peers.get_mut(&tap.peer) {
            peer.taps.remove(&tap.handle);
            if let Some(group) = peer.groups.get_mut(&tap.source) {
                group.flows.remove(&flow);
                if group.flows.is_empty() {
                    peer.groups.remove(&tap.source);
                }
            }
        }
        self.doubt(flow.circuit);
        Some(tap)
    }

    /// Tells the receiver why it gets no more.
    pub(super) fn refuse_tap(&mut self, flow: FlowId, refusal: Refusal) {
        if let Some(tap) = self.detach_tap(flow) {
            self.signal(&tap.peer, Signal::Refused { handle: tap.handle, refusal });
        }
    }

    fn tap_at(&self, peer: &ProviderName, handle: u32) -> Option<FlowId> {
        self.peers.get(peer)?.taps.get(&handle).copied()
    }

    pub(super) fn on_close(&mut self, peer: &ProviderName, handle: u32, finished: bool) {
        let Some(flow) = self.tap_at(peer, handle) else { return };
        self.detach_tap(flow);
        if !self.feeds.contains_key(&flow) {
            self.on_relay_unattended(flow, finished);
        } else if finished {
            self.remove_feed(flow);
        } else {
            self.forget_relayed(flow);
        }
    }

    pub(super) fn on_ack(&mut self, peer: &ProviderName, ack: Ack) {
        let Some(flow) = self.tap_at(peer, ack.handle) else { return };
        if let Some(tap) = self.taps.get_mut(&flow) {
            let was_stalled = !tap.can_send();
            tap.credit = tap.credit.max(ack.credit);
            if was_stalled {
                self.wake(flow);
            }
        }
        if self.feeds.contains_key(&flow) { self.on_feed_ack(flow, ack) } else { self.on_relay_ack(flow, ack) }
    }

    /// Notes that a tap may have something to send.
    pub(super) fn wake(&mut self, flow: FlowId) {
        let Some(tap) = self.taps.get(&flow).filter(|tap| tap.can_send()) else { return };
        if let Some(peer) = self.peers.get_mut(&tap.peer) {
            peer.queue(tap.priority, &tap.source);
            if !self.busy_peers.contains(&tap.peer) {
                self.busy_peers.insert(tap.peer.clone());
            }
        }
    }

    /// Call before a flow skips to `position`. A warning that items may come again must not be skipped with them.
    fn repeat_skipped_warning(&mut self, lane: Lane, flow: FlowId, position: u64, behind: u64) {
        let (Some(tap), Some(feed)) = (self.taps.get(&flow), self.feeds.get(&flow)) else { return };
        if feed.progress.may_skip_repeat_warning(tap.next..position) {
            let to = self.mark_reached(tap, self.services[&tap.source.service].record.log);
            let change = Change::Gap(Gap { lost: None, reason: GapReason::Diverged });
            self.send_step(lane, Step { to, behind, change }, vec![(flow, None)]);
        }
    }

    /// One transmission to flows that all have the same peer.
    pub(super) fn send_step(&mut self, lane: Lane, step: Step, members: Vec<(FlowId, Option<Mask>)>) {
        if matches!(step.change, Change::Gap(gap) if gap.reason != GapReason::Diverged) {
            members
                .iter()
                .for_each(|(flow, _)| self.repeat_skipped_warning(lane, *flow, step.to.position, step.behind));
        }
        let (cost, mut peer, mut recipients) = (step.cost(), None, Vec::with_capacity(members.len()));
        for (flow, mask) in members {
            let Some(tap) = self.taps.get_mut(&flow) else { continue };
            tap.spent += cost;
            tap.steps += 1;
            tap.sent = Some(step.to);
            tap.next = step.to.position;
            match step.change {
                Change::Entries { .. } => tap.ended &= !step.has_items(),
                Change::Ended => tap.ended = true,
                Change::Complete | Change::Retired => tap.phase = Phase::Complete,
                Change::Gap(_) | Change::Began => {}
            }
            if let (Change::Gap(_), true) = (&step.change, tap.source.provider == self.me)
                && let Some(running) = self.engines.get_mut(&tap.source.service)
            {
                running.must_resend = true;
                self.engine_timers.ring_by(&tap.source.service, self.now.time);
            }
            peer.get_or_insert_with(|| tap.peer.clone());
            recipients.push(Recipient { handle: tap.handle, mask });
        }
        if let Some(peer) = peer {
            self.send(&peer, lane, FlowMessage(Body::Step(step, recipients)));
        }
    }
}
