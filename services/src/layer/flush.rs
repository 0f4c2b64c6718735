//! Emptying the relays before a stage moves. Under `drop-oldest` a full source frees what a relay holds, and the way to
//! the stage's new host may not lead through that relay.
//!
//! The old host opens each relayed input again as *flushing*. A relay then takes no more from the source, passes on what
//! only it may have, and says when that is all. Any later opening ends this.

use hourglass_model::{CircuitId, FlowId, ProviderName, ServiceName};

use super::{Intake, ServiceLayer};
use crate::flow::{Health, Signal};

impl ServiceLayer {
    /// Whether a relay upstream may hold what has yet to come here. One that has been out of reach since before the
    /// flush is not waited for, or a dead core would hold every move up.
    fn awaits_relay(&self, flow: FlowId) -> bool {
        let Some(intake) = self.intakes.get(&flow).filter(|intake| intake.spec().is_buffered()) else { return false };
        let origin = &intake.spec().source.provider;
        match &intake.upstream {
            Some(upstream) => upstream.peer != *origin && !upstream.is_flushed,
            None if intake.progress.finished.is_some() || matches!(intake.health, Health::Refused(_)) => false,
            None => {
                intake.is_flushing
                    || (intake.health == Health::Connecting && self.unrouted.contains(origin))
                    || (intake.wanted_room > 0 && self.hop_towards(origin).is_some_and(|hop| hop != origin))
            }
        }
    }

    /// Whether a relay gives its source no credit. It stays connected, to hear when the flow has left it behind.
    pub(super) fn is_shut(&self, flow: FlowId) -> bool {
        let origin = self.intakes.get(&flow).map(Intake::spec).filter(|it| it.flushes).map(|it| &it.source.provider);
        origin.is_some_and(|origin| self.hop_towards(origin) == Some(origin))
    }

    /// Begins to flush a stage's inputs, if it has not, and gives whether that is done.
    pub(super) fn flush_inputs(&mut self, circuit: CircuitId, name: &ServiceName) -> bool {
        let mut awaited = self.intakes_into(circuit, name);
        awaited.retain(|flow| self.awaits_relay(*flow));
        for flow in &awaited {
            if self.intakes.get_mut(flow).is_some_and(|intake| !std::mem::replace(&mut intake.is_flushing, true)) {
                self.reconnect(*flow);
            }
        }
        awaited.is_empty()
    }

    /// How many steps the inputs that are being flushed have had, if there are any such.
    pub(super) fn flush_progress(&self, circuit: CircuitId, name: &ServiceName) -> Option<u64> {
        let inputs = self.intakes_into(circuit, name).into_iter().filter_map(|flow| self.intakes.get(&flow));
        inputs.filter(|it| it.is_flushing).map(|it| it.progress.cursor.steps).reduce(u64::saturating_add)
    }

    /// For a stage that stays after all.
    pub(super) fn resume_input(&mut self, flow: FlowId) {
        let was_flushing = self.intakes.get_mut(&flow).is_some_and(|intake| std::mem::take(&mut intake.is_flushing));
        if was_flushing { self.reconnect(flow) } else { self.connect(flow) }
    }

    /// For a relay whose receiver was cut off before it had everything, and so cannot move. It may be away for long.
    pub(super) fn abandon_flush(&mut self, flow: FlowId) {
        if let Some(relay) = self.intakes.get_mut(&flow).filter(|intake| intake.relay_log().is_some()) {
            (relay.record.spec.flushes, relay.is_flushing) = (false, false);
            self.save_intake(flow);
            self.reconnect(flow);
        }
    }

    /// Says so if a relay's receiver is owed that word, and has been sent everything.
    pub(super) fn say_flushed(&mut self, flow: FlowId) {
        let (Some(tap), Some(relay)) = (self.taps.get(&flow), self.intakes.get(&flow)) else { return };
        let is_passed_on = || tap.steps >= relay.progress.cursor.steps || relay.is_cache(&self.storage);
        let is_due = tap.owes_flushed && is_passed_on() && !self.awaits_relay(flow);
        if let Some(tap) = self.taps.get_mut(&flow).filter(|_| is_due) {
            tap.owes_flushed = false;
            let (peer, lane, signal) = (tap.peer.clone(), tap.priority.into(), Signal::Flushed { handle: tap.handle });
            self.send(&peer, lane, signal.into());
        }
    }

    pub(super) fn on_flushed(&mut self, peer: &ProviderName, handle: u32) {
        let Some(flow) = self.intake_at(peer, handle) else { return };
        if let Some(upstream) = self.intakes.get_mut(&flow).and_then(|intake| intake.upstream.as_mut()) {
            upstream.is_flushed = true;
        }
        self.say_flushed(flow);
    }
}
