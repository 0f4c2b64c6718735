//! Sends routed messages, such as those between a circuit's manager and its hosts, to any provider in the network.
//!
//! An edge sends everything to its home. Cores are all linked to each other, and reach an edge through its home.
//! A message may be lost, so whoever needs it sends it again.

use std::collections::{BTreeMap, VecDeque};

use hourglass_circuit_manager::{HostError, Order, Report, SurveyReply};
use hourglass_model::{CircuitId, ProviderName};
use hourglass_registry::Registry;

use crate::membership::Membership;
use crate::peers::{Peer, Peers};
use crate::settings::Role;
use crate::wire::{Body, Control, Routed};

pub(crate) struct Outbox {
    me: ProviderName,
    /// Messages from this provider to itself, as when it hosts a fragment of a circuit that it manages.
    to_self: VecDeque<Body>,
    /// The reports being collected for each manager and circuit, so that many changes share one message.
    reports: BTreeMap<(ProviderName, CircuitId), Report>,
}

impl Outbox {
    pub(crate) fn new(me: ProviderName) -> Outbox {
        Outbox { me, to_self: VecDeque::new(), reports: BTreeMap::new() }
    }

    /// Drops the message if there is no route.
    pub(crate) fn send(&mut self, to: &ProviderName, body: Body, peers: &mut Peers, registry: &Registry) {
        drop(self.try_send(to, body, peers, registry));
    }

    /// Returns the message if there is no route.
    #[must_use]
    pub(crate) fn try_send(
        &mut self,
        to: &ProviderName,
        body: Body,
        peers: &mut Peers,
        registry: &Registry,
    ) -> Option<Body> {
        if *to == self.me {
            self.to_self.push_back(body);
            return None;
        }
        let message = Routed { from: self.me.clone(), to: to.clone(), body };
        forward(message, true, peers, registry).map(|undelivered| undelivered.body)
    }

    pub(crate) fn pop_to_self(&mut self) -> Option<Body> {
        self.to_self.pop_front()
    }

    /// The report that will be sent to `manager` about `circuit`. Calling this is enough to have one sent.
    pub(crate) fn report(&mut self, manager: ProviderName, circuit: CircuitId) -> &mut Report {
        self.reports.entry((manager, circuit)).or_insert_with(|| Report::new(circuit))
    }

    pub(crate) fn take_reports(&mut self) -> impl Iterator<Item = (ProviderName, Report)> + use<> {
        std::mem::take(&mut self.reports).into_iter().map(|((manager, _), report)| (manager, report))
    }
}

/// The linked peer through which `to` is reached. Flows take the same routes as messages.
pub(crate) fn next_hop(to: &ProviderName, peers: &Peers, registry: &Registry) -> Option<ProviderName> {
    let hop = match registry.core() {
        Some(core) => peers.get(to).or_else(|| peers.get(core.home_of(to)?)),
        None => peers.all().next(),
    };
    hop.map(|peer| peer.name.clone())
}

/// Handles a message that came over a link. Returns its sender and body if it is for this provider, and otherwise
/// forwards it.
pub(crate) fn receive(
    peer: &Peer,
    message: Routed,
    membership: &Membership,
    peers: &mut Peers,
    registry: &Registry,
) -> Option<(ProviderName, Body)> {
    let is_forged = peer.role == Role::Edge && message.from != peer.name;
    if is_forged || membership.directory().is_revoked(&message.from) {
        return None;
    }
    if message.to == *membership.name() {
        return Some((message.from, message.body));
    }
    if !membership.is_core() {
        return None;
    }
    // A message passes between cores only once, so it cannot loop while they disagree about an edge's home.
    let Routed { from, to, body } = forward(message, peer.role == Role::Edge, peers, registry)?;
    let reply = reply_for_unreachable(&to, body, membership)?;
    if from == *membership.name() {
        return Some((to, reply));
    }
    drop(forward(Routed { from: to, to: from, body: reply }, true, peers, registry));
    None
}

/// Returns the message if there is no route. Unless `may_use_core`, only a direct link counts as a route.
fn forward(message: Routed, may_use_core: bool, peers: &mut Peers, registry: &Registry) -> Option<Routed> {
    match next_hop(&message.to, peers, registry).filter(|hop| may_use_core || *hop == message.to) {
        Some(hop) => {
            peers.send(&hop, Control::Routed(Box::new(message)));
            None
        }
        None => Some(message),
    }
}

/// The reply to give on behalf of a provider that cannot be reached, so that whoever waits for one fails at once.
/// Other messages get no reply, because they are sent again anyway.
pub(crate) fn reply_for_unreachable(to: &ProviderName, body: Body, membership: &Membership) -> Option<Body> {
    Some(match body {
        Body::Order(Order::Assign(assignment)) => {
            // An edge does not know all the members.
            let may_be_member = !membership.is_core() || membership.directory().is_member(to);
            let error = if may_be_member {
                HostError::Unreachable
            } else {
                HostError::Refused("it is not a member of this network".to_owned())
            };
            Body::Report(Report { error: Some(error), ..Report::new(assignment.fragment.circuit) })
        }
        Body::Order(Order::Survey(survey)) => {
            Body::SurveyReply(SurveyReply { circuit: survey.circuit, place: None, gauges: BTreeMap::new() })
        }
        Body::Drain(_) => Body::Drained(None),
        Body::AskOwed => Body::Owed(None),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hourglass_model::time::Time;

    use super::*;
    use crate::driver::{ConnectionId, PublicKey};
    use crate::testing::{circuit, founder, name, storage};

    fn unlinked_core() -> (Peers, Registry) {
        (Peers::new(Role::Core, Duration::ZERO, 1), Registry::new(name("core"), Some([1; 32]), Time::ZERO))
    }

    #[test]
    fn a_message_to_ourselves_is_queued_and_one_without_a_route_comes_back() {
        let (mut peers, registry) = unlinked_core();
        let mut outbox = Outbox::new(name("core"));
        assert!(outbox.try_send(&name("core"), Body::Drain(true), &mut peers, &registry).is_none());
        assert!(matches!(outbox.try_send(&name("edge"), Body::AskOwed, &mut peers, &registry), Some(Body::AskOwed)));
        assert!(matches!(outbox.pop_to_self(), Some(Body::Drain(true))));
        assert!(outbox.pop_to_self().is_none());
    }

    #[test]
    fn changes_to_one_circuit_share_a_report() {
        let mut outbox = Outbox::new(name("edge"));
        for (id, serial) in [(1, 10), (2, 20), (1, 11)] {
            outbox.report(name("core"), circuit(id)).serials.push(serial);
        }
        assert_eq!(Vec::from_iter(outbox.take_reports().map(|(_, report)| report.serials)), [vec![10, 11], vec![20]]);
        assert_eq!(outbox.take_reports().count(), 0);
    }

    #[test]
    fn only_a_core_may_deliver_a_message_in_the_name_of_another_provider() {
        let (mut peers, registry) = unlinked_core();
        let membership = founder("core", &mut storage());
        for (role, from, is_delivered) in
            [(Role::Edge, "peer", true), (Role::Edge, "x", false), (Role::Core, "x", true)]
        {
            let key = PublicKey([2; 32]);
            let connection = ConnectionId(1);
            let peer = Peer {
                name: name("peer"),
                role,
                key,
                connection,
                instance: 1,
                keeps_revocations: true,
                knows_summaries: true,
            };
            let message = Routed { from: name(from), to: name("core"), body: Body::AskOwed };
            assert_eq!(receive(&peer, message, &membership, &mut peers, &registry).is_some(), is_delivered);
        }
    }
}
