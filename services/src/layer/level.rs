//! Telling a sink that it has caught up. A link that is back says nothing of what is still queued behind it.

use hourglass_model::operator::Input;
use hourglass_model::{FlowId, ProviderName};

use super::ServiceLayer;
use crate::flow::{Health, Signal};

impl ServiceLayer {
    /// Says so if the flow's receiver is owed that word, and has been sent everything.
    pub(super) fn say_level(&mut self, flow: FlowId) {
        if !self.is_level(flow) || !self.send_held(flow) {
            return;
        }
        if let Some(tap) = self.taps.get_mut(&flow) {
            tap.owes_level = false;
            let (peer, lane, signal) = (tap.peer.clone(), tap.priority.into(), Signal::Level { handle: tap.handle });
            self.send(&peer, lane, signal.into());
        }
    }

    fn is_level(&self, flow: FlowId) -> bool {
        let Some(tap) = self.taps.get(&flow).filter(|tap| tap.owes_level && tap.queued.is_empty()) else {
            return false;
        };
        match (self.feeds.get(&flow), self.intakes.get(&flow)) {
            (Some(_), _) => self
                .services
                .get(&tap.source.service)
                .is_some_and(|it| tap.next >= self.storage.synced_head(it.record.log)),
            (None, relay) => relay.is_some_and(|relay| relay.is_level && tap.steps >= relay.progress.cursor.steps),
        }
    }

    pub(super) fn on_level(&mut self, peer: &ProviderName, handle: u32) {
        let Some(flow) = self.intake_at(peer, handle) else { return };
        // Word of a new outage may have overtaken it.
        if let Some(intake) = self.intakes.get_mut(&flow).filter(|intake| intake.health == Health::Connected) {
            intake.is_level = true;
            self.tell_engine(flow, Input::Level { flow: flow.number });
            self.wake(flow);
        }
    }

    /// Call when a flow's health has changed.
    pub(super) fn doubt_level(&mut self, flow: FlowId) {
        let Some(intake) = self.intakes.get_mut(&flow) else { return };
        intake.is_level = false;
        if let Some(tap) = self.taps.get_mut(&flow).filter(|_| intake.relay_log().is_some()) {
            tap.owes_level = intake.spec().says_level;
        }
    }
}
