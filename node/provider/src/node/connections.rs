//! Routes the messages of other providers, and handles links and members that come and go.

use std::fmt::Display;
use std::time::Duration;

use hourglass_model::{Priority, ProviderName};
use hourglass_services::flow::FlowMessage;
use hourglass_services::layer::{ManagerSetback, OwedFlows};
use hourglass_services::losses;
use hourglass_storage::Rollback;

use super::Node;
use crate::api::{Answer, DrainView};
use crate::clock::{self, Clock};
use crate::deferred::AfterSync;
use crate::driver::{ConnectionId, Output, RequestId};
use crate::membership::{AuthError, Joined, Member, Revocation};
use crate::peers::{Authenticated, Peer, Progress};
use crate::requests::{Outcome, out_of_reach};
use crate::settings::Role;
use crate::wire::{Body, Control, Message};
use crate::{hosting, members, outbox};

/// Keeps one turn to a few milliseconds for each busy peer.
const STEPS_PER_TURN: usize = 8;
/// Member records are sent first on a new link, but may take this long to arrive.
const TIME_TO_CATCH_UP: Duration = Duration::from_secs(3);

impl Node {
    pub(super) fn on_received(&mut self, id: ConnectionId, bytes: &[u8], clock: &mut Clock) {
        self.peers.receive(id, bytes, self.now.time);
        while let Some((opened, peer)) = self.peers.connection(id) {
            let peer = peer.cloned();
            if let Some(peer) = peer.as_ref().filter(|_| self.now.time.since(opened) > TIME_TO_CATCH_UP) {
                self.layer.note_message_from(&peer.name);
            }
            match (self.peers.next_message(id, self.now), peer) {
                (Ok(None), _) => return,
                (Ok(Some(Message::Control(Control::Refuse(rejection)))), _) => {
                    let core = self.peers.key_of_refusing_core(id);
                    self.disconnect(id, &"it refused us");
                    if let Some(core) = core {
                        self.handshake().on_refused(core, *rejection);
                    }
                }
                (Ok(Some(message)), None) => self.on_handshake_message(id, message, clock),
                (Ok(Some(Message::Flow(message))), Some(peer)) => self.on_flow_message(&peer, message),
                (Ok(Some(Message::Control(control))), Some(peer)) => self.on_control(&peer, control),
                (Err(error), _) => {
                    let lost =
                        self.peers.fail(id, &error, self.now.time, self.membership.directory(), &mut self.outputs);
                    return self.link_down(lost);
                }
            }
        }
    }

    fn on_handshake_message(&mut self, id: ConnectionId, message: Message, clock: &mut Clock) {
        match message {
            Message::Control(Control::Hello(greeting)) => match self.handshake().on_hello(id, greeting) {
                Some(Progress::Authenticated(authenticated)) => self.link_up(authenticated),
                Some(Progress::Redeemed { greeting, grant }) => {
                    self.deferred.push(AfterSync::Welcome { connection: id, greeting, grant })
                }
                None => {}
            },
            Message::Control(Control::Welcome(greeting, grant)) => {
                if let Some(joined) = grant.and_then(|grant| self.handshake().join(id, &greeting, grant)) {
                    match joined {
                        Joined::AsNewMember => {}
                        Joined::AsReplacement => self.layer.note_replacing_member(),
                        Joined::Again => members::report_readmission(&mut self.layer, &self.manager),
                    }
                    self.outputs.push(Output::Admitted);
                    self.membership.publish_location(self.layer.storage());
                }
                if let Some(authenticated) = self.handshake().on_welcome(id, greeting) {
                    if !self.membership.is_core() {
                        clock.compare_with(self.now.time, authenticated.greeting.wall);
                    }
                    self.link_up(authenticated);
                }
            }
            _ => self.disconnect(id, &"it sent an unexpected message"),
        }
    }

    fn on_flow_message(&mut self, peer: &Peer, mut message: FlowMessage) {
        if let Some(open) = message.as_open() {
            if let Err(refusal) = hosting::authorize_flow(peer, &open.spec, self.membership.directory()) {
                return self.layer.refuse_open(&peer.name, open, refusal);
            }
            if open.spec.priority == Priority::Alert {
                self.peers.expect_alerts(peer);
            }
        }
        self.layer.on_message(&peer.name, message);
    }

    fn on_control(&mut self, peer: &Peer, control: Control) {
        let Node { membership, peers, layer, registry, .. } = self;
        let is_core = peer.role == Role::Core;
        match control {
            Control::Registry(message) => registry.on_message(&peer.name, message),
            Control::Routed(message) => {
                if let Some((from, body)) = outbox::receive(peer, *message, membership, peers, registry) {
                    self.on_routed(&from, body);
                }
            }
            Control::Members(members) if is_core => {
                membership.on_members(members, layer.storage());
                self.apply_member_changes();
                self.publish_revocations();
            }
            Control::Revocations(revocations) => self.on_revocations(peer, revocations),
            Control::FailingDisk(member) if is_core || member == peer.name => {
                members::on_failing_disk(&member, !is_core, peers, registry)
            }
            Control::ReachesEveryCore(reaches) if is_core => layer.set_home_informed(reaches),
            Control::Summary(news) if let Some(core) = registry.core() => {
                if membership.directory().is_member(&news.provider) {
                    self.fleet.on_news(peer, *news, core, peers, layer.storage(), self.now);
                }
            }
            Control::AskWatermark => members::request_watermark(&peer.name, membership, peers, layer, registry),
            Control::Watermark(age) if is_core => layer.note_seen_by_all(age),
            _ => self.disconnect(peer.connection, &"it sent an unexpected message"),
        }
    }

    pub(super) fn on_routed(&mut self, from: &ProviderName, body: Body) {
        match body {
            Body::Order(order) => self.host().on_order(from, order),
            Body::Report(report) => {
                self.circuits().with_manager(|manager, context| manager.on_report(from, report, context))
            }
            Body::LivenessCheck(circuits) => {
                let reply = self.circuits().answer_liveness_check(from, circuits);
                self.send(from, reply);
            }
            Body::LivenessReply { alive, gone } => self.host().on_liveness_reply(from, alive, &gone),
            Body::SurveyReply(reply) => self.manager.on_survey_reply(from, reply),
            Body::Fetch { hash, offset } => {
                if let Some(piece) = self.layer.module_piece(hash, offset) {
                    self.send(from, Body::Module(piece));
                }
            }
            Body::Module(piece) => {
                if let Some((hash, offset)) = self.layer.take_module_piece(piece, || self.manager.modules()) {
                    self.send(from, Body::Fetch { hash, offset });
                }
            }
            Body::Drain(is_draining) if self.membership.directory().has_core_role(from) => {
                let body = Body::Drained(Some(self.host().set_draining(is_draining)));
                self.deferred.push(AfterSync::Send { to: from.clone(), body });
            }
            Body::Drained(view) => self.on_drained(from, view),
            Body::AskOwed if self.membership.directory().get(from).is_some_and(Member::is_live_core) => {
                self.send(from, Body::Owed(self.layer.owed_flows()))
            }
            Body::Owed(owed) => self.on_owed(from, owed),
            Body::MarkLossesSeen(shown) if self.membership.directory().has_core_role(from) => {
                losses::mark_seen(self.layer.storage(), shown.as_deref());
                self.fleet.report_soon();
            }
            // Only a core may ask for these.
            Body::Drain(_) | Body::AskOwed | Body::MarkLossesSeen(_) => {}
        }
    }

    pub(super) fn on_drained(&mut self, from: &ProviderName, view: Option<DrainView>) {
        if let Some(request) = self.waiting.take_drain(from, view.as_ref().map(|view| view.draining)) {
            self.outputs.reply(request, view.map(Answer::Drain).ok_or_else(|| out_of_reach(from)));
        }
    }

    pub(super) fn on_owed(&mut self, from: &ProviderName, owed: Option<OwedFlows>) {
        if let Some(request) = self.waiting.take_revocation(from) {
            self.finish_revocation(request, from, owed);
        }
    }

    pub(super) fn finish_revocation(&mut self, request: RequestId, member: &ProviderName, owed: Option<OwedFlows>) {
        self.membership.revoke(member, owed, self.layer.storage());
        // The member's record is sent first, since the signed revocation does not say what the member owed.
        self.apply_member_changes();
        self.publish_revocations();
        self.reply(request, Ok(Outcome::AfterSync(Answer::Done)));
    }

    fn publish_revocations(&mut self) {
        members::publish_revocations(None, &mut self.membership, &mut self.peers, self.layer.storage());
    }

    fn on_revocations(&mut self, peer: &Peer, revocations: Vec<Revocation>) {
        let Node { membership, tokens, peers, layer, outputs, .. } = self;
        let received = membership.on_revocations(peer.key, revocations, layer.storage());
        if !received.recovered.is_empty() {
            members::restore_revocations(&received.recovered, peer, membership, tokens, peers, layer.storage());
            outputs.push(Output::Tokens(tokens.clone()));
        }
        self.publish_revocations();
        // This closes the link of a member that was let in before its revocation came back.
        self.apply_member_changes();
        if received.is_invalid {
            tracing::warn!(peer = %peer.name, "dropping a connection: it sent a revocation that its issuer did not sign");
            self.disconnect(peer.connection, &"it sent a forged revocation");
        }
    }

    /// Acts on the member records that have changed. A core also passes them on to its peers.
    pub(super) fn apply_member_changes(&mut self) {
        let mut changed = Vec::new();
        let mut have_cores_changed = false;
        for (name, before) in self.membership.take_changed() {
            let member = self.membership.directory().get(&name).expect("a member is never forgotten").clone();
            have_cores_changed |= member.grant.role == Role::Core || before.as_ref().is_some_and(Member::is_live_core);
            if before.as_ref().is_some_and(|before| before.grant.key != member.grant.key) {
                self.layer.note_setback_of(&name, ManagerSetback::Replaced);
                // The replacement has none of the fragments that its name was assigned, so it will not ask about them.
                self.manager.on_reconnected(Some(&name));
            }
            if name != *self.membership.name() {
                self.close_link_if_invalid(&member);
                let was_revoked = before.is_some_and(|before| before.is_revoked());
                members::apply_revocation(&member, was_revoked, &mut self.layer, &mut self.registry);
                if member.is_revoked() {
                    self.fleet.forget(&name, self.layer.storage());
                }
            }
            changed.push(member);
        }
        if self.membership.is_core() && !changed.is_empty() {
            self.peers.broadcast(|peer| members::records_for(peer, changed.iter()));
        }
        if have_cores_changed {
            // Without a checkpoint, a provider that lost its journal might know only cores that have since gone.
            self.layer.storage().checkpoint();
            self.update_cores();
            if let Some(core) = self.registry.core() {
                members::tell_edges_of_reach(&mut self.peers, core);
            }
        }
    }

    fn close_link_if_invalid(&mut self, member: &Member) {
        let name = &member.grant.name;
        let Some(peer) = self.peers.get(name) else { return };
        let reason = if member.is_revoked() {
            AuthError::Revoked(name.clone()).to_string()
        } else if peer.key != member.grant.key {
            format!("`{name}` was invited again and now has another key")
        } else {
            return;
        };
        let directory = self.membership.directory();
        let lost = self.peers.refuse(peer.connection, &reason, true, self.now.time, directory, &mut self.outputs);
        self.link_down(lost);
    }

    pub(super) fn update_cores(&mut self) {
        let Node { membership, peers, layer, registry, outputs, now, .. } = self;
        members::update_cores(membership, peers, layer, registry, outputs, now.time);
    }

    pub(super) fn link_up(&mut self, Authenticated { peer, greeting }: Authenticated) {
        if let Some(old) = self.peers.get(&peer.name) {
            self.disconnect(old.connection, &"it has connected again");
        }
        self.publish_revocations();
        self.peers.admit(&peer, self.now.time);
        if let Some(theirs) = greeting.revocations {
            self.peers.send_revocations_to(&peer, &self.membership.revocations_for(peer.key, theirs));
        }
        if self.rollbacks.compare_starts(&peer, &greeting, self.membership.directory(), self.layer.storage()) {
            let id = self.random.number();
            self.rollbacks.report(Rollback::Restored, id, &mut self.layer, &mut self.registry, self.now);
        }
        self.layer.on_link_up(&peer.name);
        let home_of = |edge: &ProviderName| self.registry.core().and_then(|core| core.home_of(edge));
        let is_own_edge = |edge: &ProviderName| home_of(edge) == Some(self.membership.name());
        self.fleet.on_link_up(&peer, is_own_edge, &mut self.peers, self.now.time);
        if let Some(core) = self.registry.core_mut() {
            members::on_link_up_at_core(&peer, &greeting, &self.membership, &mut self.peers, core);
            self.manager.on_reconnected(Some(&peer.name));
        } else {
            self.registry.set_home(Some(peer.name.clone()));
            self.layer.set_home_informed(true);
            // The flows that the core opens right after its greeting need the core's clock to find their ranges.
            self.set_clock(clock::compared_with(self.now, greeting.wall));
            self.membership.set_home(peer.name, self.layer.storage());
            self.manager.on_reconnected(None);
        }
    }

    pub(super) fn disconnect(&mut self, id: ConnectionId, reason: &dyn Display) {
        let lost = self.peers.close(id, reason, self.now.time, &mut self.outputs);
        self.link_down(lost);
    }

    /// Takes what a method of [`Peers`](crate::peers::Peers) that may close a link has returned.
    fn link_down(&mut self, lost: Option<Peer>) {
        let Some(peer) = lost else { return };
        let Node { membership, peers, layer, registry, now, .. } = self;
        members::on_link_down(&peer, membership, peers, layer, registry, now.time);
        self.fleet.on_link_down(&peer, peers, layer.storage(), *now);
        // Route the pending events now, so that messages for the lost link are dropped and not sent on its successor.
        self.route_layer_events();
        self.route_registry_events();
    }

    pub(super) fn transmit(&mut self, id: ConnectionId) {
        let lost = self.peers.transmit(id, self.now.time, self.membership.directory(), &mut self.outputs);
        self.link_down(lost);
    }

    /// Lets the service layer send items to each peer for which it has some.
    pub(super) fn serve_peers(&mut self) {
        for name in Vec::from_iter(self.layer.busy_peers().cloned()) {
            for _ in 0..STEPS_PER_TURN {
                let Some((id, link)) = self.peers.link_to(&name) else { break };
                if !self.layer.serve(&name, link) {
                    break;
                }
                self.route_layer_events();
                self.transmit(id);
            }
        }
    }

    pub(super) fn has_peers_to_serve(&self) -> bool {
        let can_serve = |name| self.peers.link_to(name).is_some_and(|(_, link)| self.layer.can_serve(name, link));
        self.layer.busy_peers().any(can_serve)
    }
}
