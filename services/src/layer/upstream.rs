//! An intake's dealings with its sender: opening the flow towards its source, and how that is going.

use std::time::Duration;

use hourglass_model::operator::Input;
use hourglass_model::{FlowId, ProviderName};

use super::intake::{IntakeRecord, Purpose, Upstream};
use super::relay_search::{RelaySearch, SearchStep};
use super::{DAY, Event, Intake, ServiceLayer};
use crate::flow::{FlowSpec, Freed, Health, Open, Refusal, Signal, Target};

/// After a restart, links get this long to come back before a consumer is told of a disconnection.
const RESTART_PATIENCE: Duration = Duration::from_secs(5);
pub(super) const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(30);
const RELAY_RETRY: Duration = Duration::from_secs(2);

impl ServiceLayer {
    /// Opens the flow from its cursor, if it is not open and there is a way to its source.
    pub(super) fn connect(&mut self, flow: FlowId) {
        let idle = |intake: &&Intake| intake.upstream.is_none() && intake.progress.finished.is_none();
        let Some(intake) = self.intakes.get(&flow).filter(idle) else { return };
        let origin = &intake.spec().source.provider;
        let sleeps = intake.target().is_some() && self.parts.get(&flow.circuit).is_some_and(|part| part.dormant);
        if sleeps
            || self.is_held_back(intake)
            || self.unrouted.contains(origin)
            || (intake.health == Health::Refused(Refusal::Revoked)
                && (intake.is_source_revoked || intake.ends_with_revocation()))
        {
            return;
        }
        let Some(hop) = self.hop_towards(origin).cloned() else {
            let patience = self.started + RESTART_PATIENCE;
            if intake.health == Health::Connecting && intake.progress.told.is_some() && self.now.time < patience {
                self.flow_timers.ring_by(&flow, patience);
            } else {
                self.set_health(flow, Health::Disconnected);
            }
            return;
        };
        // Only the sink's own core may pass a flow on to another core, so no flow can go round in a circle.
        if matches!(intake.record.purpose, Purpose::Relay { for_sink: false, .. }) && hop != *origin {
            return self.be_refused(flow, Refusal::Rerouted);
        }
        let is_linked = |core: &ProviderName| self.peers.contains_key(core);
        let (hop, freed) =
            match intake.search.as_ref().map(|it| it.next(self.contact.other_cores(), is_linked, self.now.time)) {
                None if self.policy.relays && hop == *origin && hop != self.me => (hop, Freed::Refuse),
                None | Some(SearchStep::GiveUp) => (hop, Freed::Gap),
                Some(SearchStep::Ask(core)) => (core, Freed::Seek),
                Some(SearchStep::Wait) => {
                    self.flow_timers.ring_by(&flow, self.now.time + RELAY_RETRY);
                    return self.set_health(flow, Health::Disconnected);
                }
            };
        let credit = if self.has_room_to_receive(flow) { self.credit_among(0) } else { 0 };
        let (Some(intake), Some(peer)) = (self.intakes.get_mut(&flow), self.peers.get_mut(&hop)) else { return };
        let handle = self.next_handle;
        self.next_handle = handle.wrapping_add(1);
        peer.intakes.insert(handle, flow);
        intake.upstream =
            Some(Upstream { peer: hop.clone(), handle, received: 0, synced: (None, 0), credit, is_flushed: false });
        intake.is_flushing |= intake.spec().flushes && hop != intake.spec().source.provider;
        let IntakeRecord { spec, birth, running, .. } = &intake.record;
        let cursor = intake.progress.cursor.clone();
        let attended = intake.target().is_some() || self.taps.contains_key(&flow);
        // A set-up goes on without a producer that is out of reach, and word of that may be lost.
        let has_waited = spec.is_from_producer() && (intake.health == Health::Disconnected || birth.is_reckoned);
        let setting_up = !running && cursor.mark().is_none() && !has_waited;
        let spec = FlowSpec {
            flushes: spec.flushes || (intake.is_flushing && hop != spec.source.provider),
            is_unread: spec.is_unread || (spec.ends_in_store && self.readers.is_absent(flow.circuit)),
            ..spec.clone()
        };
        let open = Open { handle, spec, birth: *birth, setting_up, attended, cursor, credit, freed };
        self.signal(&hop, Signal::Open(Box::new(open)));
        self.receipts.owe(flow);
    }

    /// A new opening replaces the old one at the sender. If there is none, the old one is closed: a sender that is not
    /// told keeps its part for as long as the link lasts.
    pub(super) fn reconnect(&mut self, flow: FlowId) {
        let opening = |layer: &Self| layer.intakes.get(&flow)?.upstream.as_ref().map(|it| (it.peer.clone(), it.handle));
        let old = opening(self);
        self.disconnect(flow, None);
        self.connect(flow);
        if let Some((peer, handle)) = old.filter(|(peer, _)| opening(self).is_none_or(|(now, _)| now != *peer)) {
            self.signal(&peer, Signal::Close { handle, finished: false });
        }
    }

    /// Forgets the present opening. With `close`, the sender is told, and whether the flow is finished.
    pub(super) fn disconnect(&mut self, flow: FlowId, close: Option<bool>) {
        let Some(upstream) = self.intakes.get_mut(&flow).and_then(|intake| intake.upstream.take()) else { return };
        let Some(peer) = self.peers.get_mut(&upstream.peer) else { return };
        peer.intakes.remove(&upstream.handle);
        if let Some(finished) = close {
            self.signal(&upstream.peer, Signal::Close { handle: upstream.handle, finished });
        }
    }

    pub(super) fn intake_at(&self, peer: &ProviderName, handle: u32) -> Option<FlowId> {
        self.peers.get(peer)?.intakes.get(&handle).copied()
    }

    pub(super) fn on_reach(&mut self, peer: &ProviderName, handle: u32, reachable: bool, source_keeps: bool) {
        let Some(flow) = self.intake_at(peer, handle) else { return };
        let intake = self.intakes.get_mut(&flow).expect("a peer lists only intakes that exist");
        if intake.relay_log().is_some() && intake.record.source_keeps_from.is_some() != source_keeps {
            intake.record.source_keeps_from = source_keeps.then_some(intake.progress.cursor.steps);
            self.save_intake(flow);
        }
        self.set_health(flow, if reachable { Health::Connected } else { Health::Disconnected });
    }

    pub(super) fn on_refused(&mut self, peer: &ProviderName, handle: u32, refusal: Refusal) {
        let Some(flow) = self.intake_at(peer, handle) else { return };
        self.disconnect(flow, None);
        let intake = self.intakes.get_mut(&flow).expect("a peer lists only intakes that exist");
        let is_from_source = *peer == intake.spec().source.provider;
        match &mut intake.search {
            None if refusal == Refusal::OnlyAtRelay && is_from_source => {
                intake.search = Some(RelaySearch::new(peer.clone(), self.now.time, self.policy.grace.max(DAY)));
            }
            Some(search) if !is_from_source => search.on_refused(peer.clone()),
            _ => return self.be_refused(flow, refusal),
        }
        self.connect(flow);
    }

    /// A sink keeps its cursor and asks again, ever less often, since most refusals can be mended at the source.
    pub(super) fn be_refused(&mut self, flow: FlowId, refusal: Refusal) {
        let Some(intake) = self.intakes.get_mut(&flow).filter(|intake| intake.progress.finished.is_none()) else {
            return;
        };
        if intake.relay_log().is_some() {
            // If the source was wiped, the relay has the only copy of what it has yet to pass on, so the refusal waits.
            let has_more = intake.progress.held.map_or(1, |held| held.steps) < intake.progress.cursor.steps;
            if !has_more || matches!(refusal, Refusal::NotAllowed | Refusal::Revoked | Refusal::Moved(_)) {
                return self.abandon_relay(flow, refusal);
            }
            self.flow_timers.ring_by(&flow, self.now.time + RELAY_RETRY);
            return self.set_health(flow, Health::Disconnected);
        }
        let longest = if refusal == Refusal::Rerouted { FIRST_RETRY * 4 } else { LAST_RETRY };
        self.flow_timers.ring_by(&flow, self.now.time + intake.retry.min(longest));
        intake.retry = (intake.retry * 2).min(LAST_RETRY);
        if refusal != Refusal::Rerouted {
            self.set_health(flow, Health::Refused(refusal));
        } else if intake.retry > longest * 8 {
            self.set_health(flow, Health::Disconnected);
        }
    }

    pub(super) fn set_health(&mut self, flow: FlowId, health: Health) {
        let Some(intake) = self.intakes.get_mut(&flow) else { return };
        if health == Health::Connected {
            intake.retry = FIRST_RETRY;
        }
        if std::mem::replace(&mut intake.health, health) == health {
            return;
        }
        let is_relay = intake.relay_log().is_some();
        self.doubt_level(flow);
        if is_relay {
            self.pass_on_reach(flow);
            self.say_flushed(flow);
        } else {
            self.events.push_back(Event::FlowChanged(flow));
            self.tell(flow);
            // A stage may be opened before its own assignment has arrived, and has not ended for that.
            let is_producer = self.intakes.get(&flow).is_some_and(|intake| intake.spec().is_from_producer());
            let input = match health {
                Health::Refused(Refusal::Missing) if !is_producer => {
                    Input::Reach { flow: flow.number, reachable: false }
                }
                Health::Refused(Refusal::Moved(_)) => Input::Reach { flow: flow.number, reachable: false },
                Health::Refused(_) | Health::Complete | Health::Retired => Input::Complete { flow: flow.number },
                _ => Input::Reach { flow: flow.number, reachable: health == Health::Connected },
            };
            match input {
                Input::Complete { .. } => self.complete_engine_input(flow),
                input => self.tell_engine(flow, input),
            }
            if let (Health::Refused(_), Some(log)) = (health, self.target_log(flow)) {
                self.await_commit(flow, self.storage.head(log));
            }
        }
    }

    /// Call once the step that finished a flow is synced.
    pub(super) fn finish_intake(&mut self, flow: FlowId) {
        let Some(intake) = self.intakes.get(&flow) else { return };
        let Some((health, offset)) = intake.progress.finished else { return };
        self.await_commit(flow, offset);
        self.disconnect(flow, Some(true));
        self.set_health(flow, health);
    }

    /// A flow into an operator is not over until the operator has committed its input through `offset`.
    fn await_commit(&mut self, flow: FlowId, offset: u64) {
        if let Some(Target::Operator { service, .. }) = self.intakes.get(&flow).and_then(Intake::target)
            && let Some(service) = self.services.get_mut(service).filter(|service| service.committed().0 < offset)
            // Its input is freed, uncommitted, when its last circuit goes.
            && service.record.input.is_some_and(|input| self.storage.base(input) < offset)
        {
            service.draining.insert(flow, offset);
        }
    }
}
