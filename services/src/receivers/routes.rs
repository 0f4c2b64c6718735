//! The linked peer through which each provider's flows come.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::{FlowId, ProviderName};

/// An *origin* is the provider that a flow's source is on.
#[derive(Default)]
pub(crate) struct Routes {
    by_origin: BTreeMap<ProviderName, Route>,
    /// The origins whose next hop has not been looked up yet.
    unrouted: BTreeSet<ProviderName>,
}

#[derive(Default)]
struct Route {
    hop: Option<ProviderName>,
    flows: BTreeSet<FlowId>,
}

impl Routes {
    pub(super) fn add(&mut self, origin: &ProviderName, flow: FlowId) {
        if !self.by_origin.contains_key(origin) {
            self.unrouted.insert(origin.clone());
        }
        self.by_origin.entry(origin.clone()).or_default().flows.insert(flow);
    }

    pub(super) fn remove(&mut self, origin: &ProviderName, flow: FlowId) {
        let route = self.by_origin.get_mut(origin).expect("every receiver has a route");
        route.flows.remove(&flow);
        if route.flows.is_empty() {
            self.by_origin.remove(origin);
            self.unrouted.remove(origin);
        }
    }

    /// Returns the flows that must be opened again, since their hop is new or has changed.
    pub(super) fn set_hop(&mut self, origin: &ProviderName, hop: Option<ProviderName>) -> BTreeSet<FlowId> {
        let is_new = self.unrouted.remove(origin);
        let Some(route) = self.by_origin.get_mut(origin).filter(|route| is_new || route.hop != hop) else {
            return BTreeSet::new();
        };
        route.hop = hop;
        route.flows.clone()
    }

    pub(super) fn forget_hop(&mut self, peer: &ProviderName) {
        for route in self.by_origin.values_mut() {
            route.hop.take_if(|hop| hop == peer);
        }
    }

    pub(crate) fn hop_towards(&self, origin: &ProviderName) -> Option<&ProviderName> {
        self.by_origin.get(origin)?.hop.as_ref()
    }

    pub(super) fn is_unrouted(&self, origin: &ProviderName) -> bool {
        self.unrouted.contains(origin)
    }

    pub(crate) fn first_unrouted(&self) -> Option<&ProviderName> {
        self.unrouted.first()
    }

    pub(crate) fn origins(&self) -> BTreeSet<ProviderName> {
        self.by_origin.keys().cloned().collect()
    }

    pub(crate) fn flows_from(&self, origin: &ProviderName) -> BTreeSet<FlowId> {
        self.by_origin.get(origin).map(|route| route.flows.clone()).unwrap_or_default()
    }

    pub(super) fn flow_count(&self) -> usize {
        self.by_origin.values().map(|route| route.flows.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{circuit, provider};

    #[test]
    fn flows_are_reopened_when_they_are_first_routed_and_when_their_hop_changes() {
        let (van, core, flow) = (provider("van"), provider("core"), FlowId { circuit: circuit(1), number: 1 });
        let mut routes = Routes::default();
        routes.add(&van, flow);
        assert_eq!(routes.first_unrouted(), Some(&van));
        let reopened = [None, None, Some(core.clone()), Some(core.clone())].map(|hop| routes.set_hop(&van, hop).len());
        assert_eq!(reopened, [1, 0, 1, 0]);
        routes.forget_hop(&core);
        assert_eq!((routes.hop_towards(&van), routes.first_unrouted()), (None, None));
    }
}
