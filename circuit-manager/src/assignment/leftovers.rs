//! Finds the send cursors and relays that a provider still holds for a circuit, and that a move, a restore or the end of
//! a flow has made useless.

use hourglass_model::{Endpoint, FlowId};
use hourglass_services::flow::{Health, Refusal};

use crate::Order;
use crate::layout::Layout;

pub(crate) struct Leftovers<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) version: u64,
    pub(crate) snapshot_flow: Option<FlowId>,
    pub(crate) is_running: bool,
    pub(crate) is_complete: bool,
    /// The registry has answered for every need for producers since the manager started.
    pub(crate) has_searched: bool,
}

impl Leftovers<'_> {
    /// The order, if any, for a source that has a send cursor for `flow` which no receiver has open.
    pub(crate) fn for_cursor(&self, flow: FlowId) -> Option<Order> {
        // A restored source may have the cursor of a flow that has since been retired. But if it is the manager that
        // was restored, the manager may have yet to find that producer again.
        let is_retired = self.is_running
            && self.has_searched
            && self.layout.branches().get(flow).is_none()
            && self.snapshot_flow != Some(flow);
        (self.is_delivered(flow) || is_retired).then_some(Order::Finished(flow))
    }

    /// The order, if any, for a core that relays `flow` from `source` while no receiver has the relay open.
    pub(crate) fn for_relay(&self, flow: FlowId, fencing_token: u64, source: Endpoint) -> Option<Order> {
        if !self.is_running {
            return None;
        }
        let unless_home_to = match self.layout.branches().get(flow) {
            Some(_) if self.is_delivered(flow) => Vec::new(),
            Some(branch) => {
                // A sink that has heard from the source by another route will not come to this relay.
                let has_other_route = matches!(branch.health, Health::Connected | Health::Refused(Refusal::Missing));
                if branch.fencing_token <= fencing_token && !has_other_route {
                    return None;
                }
                let ends = vec![source.provider.clone(), self.layout.host_of(branch).clone()];
                if branch.source == source { ends } else { Vec::new() }
            }
            None if self.version < fencing_token || self.snapshot_flow == Some(flow) => return None,
            None => Vec::new(),
        };
        Some(Order::DropRelay(flow, fencing_token, unless_home_to))
    }

    fn is_delivered(&self, flow: FlowId) -> bool {
        self.is_complete || self.layout.branches().get(flow).is_some_and(|branch| branch.health == Health::Complete)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{VITALS, flow, manager, name, planned, producer};

    fn running(layout: &Layout) -> Leftovers<'_> {
        Leftovers { layout, version: 3, snapshot_flow: None, is_running: true, is_complete: false, has_searched: true }
    }

    #[test]
    fn an_unknown_cursor_is_dropped_only_once_the_registry_has_answered() {
        let (_, layout) = planned(VITALS);
        assert!(matches!(running(&layout).for_cursor(flow(1)), Some(Order::Finished(_))));
        assert!(Leftovers { has_searched: false, ..running(&layout) }.for_cursor(flow(1)).is_none());
    }

    #[test]
    fn a_relay_is_kept_while_its_sink_may_come_for_it_or_its_token_is_from_a_forgotten_version() {
        let (_, mut layout) = planned(VITALS);
        let known = layout.add_producer(0, &producer("edge-1"), None, 2);
        let order = |flow, token| running(&layout).for_relay(flow, token, producer("edge-1").endpoint());
        assert!(order(known, 2).is_none());
        assert!(matches!(order(known, 1), Some(Order::DropRelay(_, 1, ends)) if ends == [name("edge-1"), manager()]));
        assert!(order(flow(1), 4).is_none());
        assert!(matches!(order(flow(1), 3), Some(Order::DropRelay(_, 3, ends)) if ends.is_empty()));
    }
}
