//! Which peer each provider's flows come through, and what happens when a link comes or goes.

use std::collections::BTreeSet;

use hourglass_model::{FlowId, ProviderName};

use super::{Peer, ServiceLayer};
use crate::flow::Health;

/// The flows whose source is on one provider.
#[derive(Default)]
pub(super) struct Route {
    hop: Option<ProviderName>,
    flows: BTreeSet<FlowId>,
}

/// The linked peer through which a provider is reached, if there is one.
type NextHop<'a> = &'a dyn Fn(&ProviderName) -> Option<ProviderName>;

impl ServiceLayer {
    /// The cores that are members, but for this provider.
    pub fn set_other_cores(&mut self, cores: Vec<ProviderName>) {
        if self.policy.relays {
            self.contact.set_other_cores(&cores);
        }
    }

    /// Follow it with [`reroute`](Self::reroute) and [`ask_again_soon`](Self::ask_again_soon).
    pub fn on_link_up(&mut self, peer: &ProviderName) {
        self.peers.insert(peer.clone(), Peer::new(self.now.time));
    }

    /// Call on an edge that has a new home, or whose home has found or lost another core.
    pub fn set_home_informed(&mut self, reaches_every_core: bool) {
        self.contact.set_home_informed(reaches_every_core, self.now.time);
    }

    pub fn note_message_from(&mut self, peer: &ProviderName) {
        self.contact.on_message(peer, self.now.time);
    }

    pub fn on_link_down(&mut self, name: &ProviderName) {
        let Some(peer) = self.peers.remove(name) else { return };
        self.busy_peers.remove(name);
        for flow in peer.taps.into_values() {
            if self.detach_tap(flow).is_some_and(|tap| tap.owes_flushed) {
                self.abandon_flush(flow);
            }
            self.on_relay_unattended(flow, false);
        }
        for route in self.routes.values_mut().filter(|route| route.hop.as_ref() == Some(name)) {
            route.hop = None;
        }
        for flow in peer.intakes.into_values() {
            self.disconnect(flow, None);
            self.set_health(flow, Health::Disconnected);
        }
    }

    /// Call when the way to these providers may have changed, or with `None` to any.
    pub fn reroute(&mut self, origins: Option<&BTreeSet<ProviderName>>, next_hop: NextHop<'_>) {
        for origin in origins.cloned().unwrap_or_else(|| self.routes.keys().cloned().collect()) {
            self.route(&origin, next_hop);
        }
    }

    /// Call each turn, for the providers that flows have only now been asked from.
    pub fn route_newcomers(&mut self, next_hop: NextHop<'_>) {
        while let Some(origin) = self.unrouted.first().cloned() {
            self.route(&origin, next_hop);
        }
    }

    fn route(&mut self, origin: &ProviderName, next_hop: NextHop<'_>) {
        let new = self.unrouted.remove(origin);
        let hop = if *origin == self.me { Some(self.me.clone()) } else { next_hop(origin) };
        let hop = hop.filter(|hop| self.peers.contains_key(hop));
        let Some(route) = self.routes.get_mut(origin).filter(|route| new || route.hop != hop) else { return };
        route.hop = hop;
        for flow in route.flows.clone() {
            self.disconnect(flow, Some(false));
            self.connect(flow);
        }
    }

    pub(super) fn hop_towards(&self, origin: &ProviderName) -> Option<&ProviderName> {
        self.routes.get(origin)?.hop.as_ref()
    }

    pub(super) fn add_route(&mut self, origin: ProviderName, flow: FlowId) {
        if !self.routes.contains_key(&origin) {
            self.unrouted.insert(origin.clone());
        }
        self.routes.entry(origin).or_default().flows.insert(flow);
    }

    pub(super) fn remove_route(&mut self, origin: &ProviderName, flow: FlowId) {
        let Some(route) = self.routes.get_mut(origin) else { return };
        route.flows.remove(&flow);
        if route.flows.is_empty() {
            self.routes.remove(origin);
            self.unrouted.remove(origin);
        }
    }

    pub(super) fn flows_from(&self, provider: &ProviderName) -> BTreeSet<FlowId> {
        self.routes.get(provider).map(|route| route.flows.clone()).unwrap_or_default()
    }
}
