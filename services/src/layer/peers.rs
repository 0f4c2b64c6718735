//! What the layer is told of links and of other members, and what it sends on each link.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_link::{Lane, Link};
use hourglass_model::entry::GapReason;
use hourglass_model::{Priority, ProviderName};

use super::connection::{self, connect, set_health, take_refusal};
use super::upstream::UpstreamView;
use super::{ServiceLayer, messages, notices};
use crate::context::RecentRollback;
use crate::flow::{FlowMessage, Health, Lineage, Open, OwedFlows, Refusal, Signal};
use crate::fragments::ManagerSetback;
use crate::senders::Serving;

/// Keeps one turn to a few milliseconds, so that heartbeats and requests are never kept waiting.
const LOCAL_STEPS_A_TURN: usize = 16;
const LOCAL_STEP_BYTES: usize = 256 << 10;

/// Returns the linked peer through which a provider is reached, if there is one.
type NextHop<'a> = &'a dyn Fn(&ProviderName) -> Option<ProviderName>;

impl ServiceLayer {
    /// Follow it with [`reroute`](Self::reroute) and [`ask_again_soon`](Self::ask_again_soon).
    pub fn on_link_up(&mut self, peer: &ProviderName) {
        self.cx.links.add(peer, self.cx.now.time);
        self.senders.add_peer(peer);
        self.receivers.add_peer(peer);
    }

    pub fn on_link_down(&mut self, peer: &ProviderName) {
        connection::on_link_down(self, peer);
    }

    /// Call when the way to these providers may have changed, or with `None` the way to any.
    pub fn reroute(&mut self, origins: Option<&BTreeSet<ProviderName>>, next_hop: NextHop<'_>) {
        for origin in origins.cloned().unwrap_or_else(|| self.receivers.routes().origins()) {
            connection::route(self, &origin, next_hop);
        }
    }

    /// Call each turn. It finds the way to each provider that has only now become the source of a flow.
    pub fn route_new_sources(&mut self, next_hop: NextHop<'_>) {
        while let Some(origin) = self.receivers.routes().first_unrouted().cloned() {
            connection::route(self, &origin, next_hop);
        }
    }

    pub fn on_message(&mut self, peer: &ProviderName, message: FlowMessage) {
        messages::on_message(self, peer, message);
    }

    /// Turns down an opening that its sender had no right to.
    pub fn refuse_open(&mut self, peer: &ProviderName, open: &Open, refusal: Refusal) {
        self.cx.signal(peer, Signal::Refused { handle: open.handle, refusal });
    }

    /// The linked peers that may have something to be sent.
    pub fn busy_peers(&self) -> impl Iterator<Item = &ProviderName> {
        self.senders.busy_peers().iter().filter(|peer| **peer != self.cx.me)
    }

    /// Whether [`serve`](Self::serve) would do anything.
    pub fn can_serve(&self, peer: &ProviderName, link: &Link) -> bool {
        self.senders.most_urgent(peer).is_some_and(|priority| link.wanted_message_size(priority.into()).is_some())
    }

    /// Takes one turn for `peer`, if its link has room. What it sends must go to the link before the next turn.
    pub fn serve(&mut self, peer: &ProviderName, link: &Link) -> bool {
        let Some(priority) = self.senders.next_priority(peer) else { return false };
        let Some(bytes) = link.wanted_message_size(priority.into()) else { return false };
        self.take_turn(peer, priority, bytes, &|lane| link.is_idle(lane));
        true
    }

    /// Serves the flows that begin and end on this provider.
    pub fn serve_locally(&mut self) {
        let me = self.cx.me.clone();
        for _ in 0..LOCAL_STEPS_A_TURN {
            while let Some(message) = self.cx.next_local_message() {
                self.on_message(&me, message);
            }
            let Some(priority) = self.senders.next_priority(&me) else { return };
            self.take_turn(&me, priority, LOCAL_STEP_BYTES, &|_| true);
        }
    }

    fn take_turn(&mut self, peer: &ProviderName, priority: Priority, bytes: usize, is_idle: &dyn Fn(Lane) -> bool) {
        let upstream = &UpstreamView { receivers: &self.receivers, stages: &self.stages };
        let mut serving = Serving { cx: &mut self.cx, catalog: &self.catalog, senders: &mut self.senders, upstream };
        if let Some(relayed) = serving.take_turn(peer, priority, bytes, is_idle) {
            self.relays().serve(relayed);
        }
    }

    /// `cores` are the cores that are members, but for this provider.
    pub fn set_other_cores(&mut self, cores: Vec<ProviderName>) {
        if self.cx.policy.relays {
            self.cx.contact.set_other_cores(&cores);
        }
    }

    /// Call on an edge that has a new home, or whose home has found or lost another core.
    pub fn set_home_informed(&mut self, reaches_every_core: bool) {
        self.cx.contact.set_home_informed(reaches_every_core, self.cx.now.time);
    }

    pub fn note_message_from(&mut self, peer: &ProviderName) {
        self.cx.contact.on_message(peer, self.cx.now.time);
    }

    /// Every member had seen this provider's listings `age` ago.
    pub fn note_seen_by_all(&mut self, age: Duration) {
        self.catalog.note_seen_by_all(age, self.cx.now.time);
    }

    /// Call when a manager that was out of reach may be back.
    pub fn ask_again_soon(&mut self, may_be_back: impl Fn(&ProviderName) -> bool) {
        self.fragments.ask_again_soon(may_be_back, self.cx.now.time);
    }

    pub fn note_setback_of(&mut self, manager: &ProviderName, setback: ManagerSetback) {
        self.fragments.note_setback_of(manager, setback);
    }

    /// What this provider would tell the others if it left the network now. `None` if that is too long a list.
    pub fn owed_flows(&self) -> Option<OwedFlows> {
        let owed = self.senders.cursors().iter().filter_map(|cursor| {
            let service = self.catalog.get(&cursor.spec().source.service)?;
            let head = self.cx.storage.head(service.log());
            let has_items = cursor.owed_from(cursor.delivered()).is_some_and(|from| from < head);
            // A query waits for a live producer, until a gap tells it not to.
            let is_awaited = cursor.spec().scan.is_some() && !service.has_ended();
            (has_items || is_awaited)
                .then(|| (cursor.spec().id, Lineage::of(&self.cx.storage, service.log()).mark(head)))
        });
        OwedFlows::new(owed.collect())
    }

    /// The provider's circuits stop at once, and are removed a little later. A circuit that reads from it gets a gap,
    /// unless `owed` shows that the circuit has had everything.
    pub fn note_revoked(&mut self, provider: &ProviderName, owed: Option<&OwedFlows>) {
        // After a rollback, this provider may have lost what the list takes to be delivered.
        let owed = owed.filter(|_| self.cx.storage.rollback().is_none() && !self.cx.was_rolled_back_recently());
        for flow in self.receivers.routes().flows_from(provider) {
            let Some(receiver) = self.receivers.get_mut(flow) else { continue };
            receiver.note_source_revoked(owed);
            self.receivers.close(&mut self.cx, flow, false);
            take_refusal(self, flow, Refusal::Revoked);
        }
        for circuit in self.fragments.managed_by(provider) {
            self.fragments.note_manager_revoked(circuit, self.cx.now.time);
            for flow in self.receivers.flows_of(circuit) {
                self.receivers.close(&mut self.cx, flow, false);
            }
        }
    }

    /// A revoked provider has been invited back, so its circuits wake and the flows from it are opened again.
    pub fn note_readmitted(&mut self, provider: &ProviderName) {
        for circuit in self.fragments.note_manager_readmitted(provider) {
            self.confirm_circuit(circuit, provider);
        }
        self.catalog.note_readmitted(&mut self.cx, provider);
        for flow in self.receivers.routes().flows_from(provider) {
            if self.receivers.get_mut(flow).is_some_and(|receiver| receiver.note_source_readmitted()) {
                set_health(self, flow, Health::Disconnected);
                connect(self, flow);
            }
        }
    }

    /// Call if this provider's name had an earlier grant.
    pub fn note_replacing_member(&mut self) {
        self.cx.setbacks.note_replacing_member();
    }

    /// Whether this provider took an earlier member's name within the grace period.
    pub fn has_recently_replaced_member(&self) -> bool {
        self.cx.setbacks.has_replaced_within(self.cx.policy.grace, self.cx.now.time)
    }

    pub fn remember_rollback(&mut self, rollback: RecentRollback) {
        self.cx.setbacks.note_rollback(rollback);
    }

    /// Whether this provider's storage was rolled back within the grace period.
    pub fn was_rolled_back_recently(&self) -> bool {
        self.cx.was_rolled_back_recently()
    }

    /// Puts a gap into each producer's and each stage's log, after a rollback. Returns whether there is any producer.
    pub fn report_rollback(&mut self, reason: GapReason) -> bool {
        notices::report_rollback(self, reason)
    }
}
