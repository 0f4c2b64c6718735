//! What a service remembers of flows whose circuits vanished, in case they come back.
//!
//! A revoked manager may be invited back with its circuits, which are live again from that moment. A source hears of
//! that only later, so it frees an item only once it knows that the manager was still revoked when the item came.

use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{FlowId, ProviderName};
use serde::{Deserialize, Serialize};

/// Past this many, the oldest is forgotten, which can only repeat its items or give a gap if its circuit does come back.
const MAX_FLOWS: usize = 64;
/// How long a readmitted manager gets to open its flows again. It may have come back without its circuits.
const TIME_TO_RETURN: Duration = Duration::from_secs(60);

/// The oldest first.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct VanishedFlows(Vec<VanishedFlow>);

#[derive(Serialize, Deserialize)]
struct VanishedFlow {
    flow: FlowId,
    manager: ProviderName,
    /// Zero if nothing was delivered.
    delivered: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hold: Option<Hold>,
}

/// The items that a revoked manager's flow would be owed, had that manager been invited back.
#[derive(Serialize, Deserialize)]
struct Hold {
    from: u64,
    until: Time,
    readmitted_at: Option<Time>,
}

impl VanishedFlows {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// With `hold_until`, the flow's manager was revoked, and items from `delivered` on are held for it.
    pub(super) fn add(&mut self, flow: FlowId, manager: ProviderName, delivered: u64, hold_until: Option<Time>) {
        self.0.retain(|known| known.flow != flow);
        self.0.drain(..self.0.len().saturating_sub(MAX_FLOWS - 1));
        let hold = hold_until.map(|until| Hold { from: delivered, until, readmitted_at: None });
        self.0.push(VanishedFlow { flow, manager, delivered, hold });
    }

    pub(super) fn delivered(&self, flow: FlowId) -> Option<u64> {
        self.0.iter().find(|known| known.flow == flow).map(|known| known.delivered)
    }

    pub(super) fn first_held(&self) -> Option<u64> {
        self.holds().map(|hold| hold.from).min()
    }

    /// Whether a manager has been invited back, and has yet to open its flow again.
    pub(super) fn awaits_return(&self) -> bool {
        self.holds().any(|hold| hold.readmitted_at.is_some())
    }

    fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.0.iter().filter_map(|known| known.hold.as_ref())
    }

    /// Returns whether anything is held for that manager.
    pub(super) fn on_readmitted(&mut self, manager: &ProviderName, now: Time) -> bool {
        let theirs = self.0.iter_mut().filter(|known| known.manager == *manager);
        theirs.filter_map(|known| known.hold.as_mut()).map(|hold| hold.readmitted_at = Some(now)).count() > 0
    }

    /// Returns whether anything was held for the flow. Its send cursor keeps the items from now on.
    pub(super) fn on_opened(&mut self, flow: FlowId) -> bool {
        self.0.iter_mut().find(|known| known.flow == flow).is_some_and(|known| known.hold.take().is_some())
    }

    /// This provider has all news of members up to the time `informed`, and `position` is the first item after that.
    pub(super) fn release(&mut self, informed: Time, position: u64, now: Time) {
        for known in &mut self.0 {
            known.hold.take_if(|hold| match hold.readmitted_at {
                Some(readmitted_at) => {
                    readmitted_at + TIME_TO_RETURN <= informed || hold.until.max(readmitted_at + TIME_TO_RETURN) <= now
                }
                None => hold.until <= now,
            });
            if let Some(hold) = known.hold.as_mut().filter(|hold| hold.readmitted_at.is_none()) {
                hold.from = hold.from.max(position);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use hourglass_model::CircuitId;

    fn at(seconds: u64) -> Time {
        Time::ZERO + Duration::from_secs(seconds)
    }

    fn revoked() -> (VanishedFlows, FlowId, ProviderName) {
        let (flow, manager) = (FlowId { circuit: CircuitId::from_bytes([1; 16]), number: 1 }, "van".parse().unwrap());
        let mut flows = VanishedFlows::default();
        flows.add(flow, ProviderName::clone(&manager), 10, Some(at(1000)));
        (flows, flow, manager)
    }

    #[test]
    fn only_items_from_after_the_last_news_are_held_and_only_for_the_grace_period() {
        let (mut flows, flow, _) = revoked();
        flows.release(at(20), 50, at(500));
        assert_eq!((flows.first_held(), flows.awaits_return()), (Some(50), false));
        flows.release(at(20), 50, at(1000));
        assert_eq!((flows.first_held(), flows.delivered(flow)), (None, Some(10)));
    }

    #[test]
    fn a_readmitted_manager_gets_a_minute_in_touch_to_open_its_flow() {
        let (mut flows, flow, manager) = revoked();
        assert!(!flows.on_readmitted(&"another".parse().unwrap(), at(30)));
        assert!(flows.on_readmitted(&manager, at(30)));
        flows.release(at(89), 70, at(500));
        assert_eq!((flows.first_held(), flows.awaits_return()), (Some(10), true));
        flows.release(at(90), 70, at(500));
        assert!(flows.first_held().is_none() && !flows.on_opened(flow));
    }

    #[test]
    fn an_opening_ends_the_hold() {
        let (mut flows, flow, _) = revoked();
        assert!(flows.on_opened(flow));
        assert_eq!(flows.first_held(), None);
    }
}
