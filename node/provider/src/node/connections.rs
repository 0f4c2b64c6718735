//! Bytes in and out of connections, and what follows when a link comes up or goes down.

use std::fmt::Display;
use std::time::Duration;

use hourglass_link::LinkError;
use hourglass_model::{Priority, ProviderName};
use hourglass_services::flow::{FlowMessage, FlowSpec, Refusal};

use super::Node;
use crate::clock;
use crate::links::{Linked, Stage};
use crate::membership::verify;
use crate::seam::{ConnectionId, Output, PublicKey};
use crate::settings::Role;
use crate::wire::{Control, Greeting, Message};

/// Keeps one turn to a few milliseconds for each busy peer.
const STEPS_A_TURN: usize = 8;
const TIME_TO_CATCH_UP: Duration = Duration::from_secs(3);

impl Node {
    pub(super) fn dial(&mut self) {
        let is_greeting = |key| self.links.strangers().any(|(_, it)| it.key == key && it.dialed.is_some());
        let attempts = self.dialer.due(self.now.time, is_greeting);
        self.outputs.extend(attempts.into_iter().map(|(key, address)| Output::Dial { key, address }));
    }

    pub(super) fn on_dial_failed(&mut self, key: PublicKey, reason: String) {
        if self.dialer.on_failure(key, reason.clone()) {
            tracing::info!(core = self.name_of(key), reason, "cannot reach a core; still trying");
        }
    }

    pub(super) fn name_of(&self, key: PublicKey) -> Option<&str> {
        self.around.directory.members().find(|member| member.grant.key == key).map(|member| member.grant.name.as_str())
    }

    pub(super) fn on_found_core(&mut self, key: PublicKey, address: String) {
        let is_shunned =
            self.around.directory.members().any(|member| member.grant.key == key && !member.is_live_core());
        if self.is_core()
            && key != self.around.signer.key()
            && !is_shunned
            && self.around.identity.pending_invite().is_none()
        {
            self.dialer.hint(self.now.time, key, address);
        }
    }

    pub(super) fn on_received(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.links.receive(id, bytes);
        while let Some(connection) = self.links.get_mut(id) {
            let peer = connection.linked().cloned();
            // Word of members comes first on a new link, but may take a moment.
            if let Some(peer) = peer.as_ref().filter(|_| self.now.time.since(connection.opened) > TIME_TO_CATCH_UP) {
                self.layer.note_message_from(&peer.name);
            }
            let bytes = connection.link.next_message(self.now.time);
            match bytes.and_then(|bytes| Ok(bytes.map(|bytes| Message::from_bytes(&bytes)).transpose()?)) {
                Ok(None) => return,
                Ok(Some(message)) => self.on_message(id, peer, message),
                Err(error) => return self.fail_connection(id, &error),
            }
        }
    }

    fn on_message(&mut self, id: ConnectionId, peer: Option<Linked>, mut message: Message) {
        if let Some((birth, connection)) = message.birth_mut().zip(self.links.get_mut(id)) {
            birth.arrive(&connection.link, self.now);
        }
        match (peer, message) {
            (_, Message::Control(Control::Refuse(rejection))) => self.on_refused(id, *rejection),
            (None, Message::Control(Control::Hello(greeting))) => self.on_hello(id, greeting),
            (None, Message::Control(Control::Welcome(greeting, grant))) => self.on_welcome(id, &greeting, grant),
            (Some(peer), Message::Flow(message)) => self.on_flow_message(id, &peer, message),
            (Some(peer), Message::Control(Control::Registry(message))) => self.registry.on_message(&peer.name, message),
            (Some(peer), Message::Control(Control::Letter(letter))) => self.on_letter(&peer, *letter),
            (Some(peer), Message::Control(Control::Members(members))) if peer.role == Role::Core => {
                self.on_members(members);
                self.spread_revocations([]);
            }
            (Some(peer), Message::Control(Control::Revocations(revocations))) => {
                self.on_revocations(id, &peer, revocations)
            }
            (Some(peer), Message::Control(Control::FailingDisk(member)))
                if peer.role == Role::Core || member == peer.name =>
            {
                self.note_failing_disk(&member, peer.role == Role::Edge)
            }
            (Some(peer), Message::Control(Control::ReachesEveryCore(reaches))) if peer.role == Role::Core => {
                self.layer.set_home_informed(reaches)
            }
            (Some(peer), Message::Control(Control::RollCall)) => self.call_roll(&peer.name),
            (Some(peer), Message::Control(Control::Roll(age))) if peer.role == Role::Core => self.layer.on_roll(age),
            _ => self.drop_connection(id, &"it sent a message out of turn"),
        }
    }

    fn on_flow_message(&mut self, id: ConnectionId, peer: &Linked, mut message: FlowMessage) {
        if let Some(open) = message.as_open() {
            if let Err(refusal) = self.check_right(peer, &open.spec) {
                return self.layer.refuse_open(&peer.name, open, refusal);
            }
            if let (Priority::Alert, Some(connection)) = (open.spec.priority, self.links.get_mut(id)) {
                connection.link.expect_alerts();
            }
        }
        self.layer.on_message(&peer.name, message);
    }

    /// Cores are trusted to have checked. An edge may open a flow only to itself, and in another manager's name only
    /// with that manager's warrant; otherwise `allow` would keep nobody out.
    fn check_right(&self, peer: &Linked, spec: &FlowSpec) -> Result<(), Refusal> {
        let directory = &self.around.directory;
        if directory.is_revoked(&spec.source.provider) {
            return Err(Refusal::Revoked);
        }
        let manager = &spec.owner.manager;
        let is_warranted = || match (directory.get(manager), &spec.warrant) {
            (Some(manager), Some(warrant)) => verify(manager.grant.key, &spec.claim(), warrant),
            _ => false,
        };
        if peer.role == Role::Edge && spec.sink != peer.name {
            return Err(Refusal::NotAllowed);
        }
        let has_right = peer.role == Role::Core || *manager == peer.name || is_warranted();
        // What this provider knows of the members and their keys may be out of date, so the opener is to ask again.
        if !has_right || directory.is_revoked(manager) || directory.is_revoked(&spec.sink) {
            return Err(Refusal::Rerouted);
        }
        Ok(())
    }

    pub(super) fn send(&mut self, id: ConnectionId, control: Control) {
        self.links.send(id, control.lane(), Message::Control(control));
    }

    pub(super) fn tell(&mut self, peer: &ProviderName, control: Control) {
        if let Some(id) = self.links.id_of(peer) {
            self.send(id, control);
        }
    }

    pub(super) fn serve_peers(&mut self) {
        for peer in self.layer.busy_peers().cloned().collect::<Vec<_>>() {
            for _ in 0..STEPS_A_TURN {
                let Some(id) = self.links.id_of(&peer) else { break };
                if !self.links.get(id).is_some_and(|connection| self.layer.serve(&peer, &connection.link)) {
                    break;
                }
                self.carry_layer_events();
                self.transmit_on(id);
            }
        }
    }

    pub(super) fn has_peers_to_serve(&self) -> bool {
        self.layer.busy_peers().any(|peer| self.links.to(peer).is_some_and(|to| self.layer.can_serve(peer, &to.link)))
    }

    pub(super) fn transmit(&mut self) {
        self.links.take_stirred(self.now.time).into_iter().for_each(|id| self.transmit_on(id));
    }

    pub(super) fn transmit_on(&mut self, id: ConnectionId) {
        match self.links.transmit(self.now.time, id) {
            Ok(outputs) => self.outputs.extend(outputs),
            Err(error) => self.fail_connection(id, &error),
        }
    }

    fn fail_connection(&mut self, id: ConnectionId, error: &LinkError) {
        let Some(connection) = self.links.get(id) else { return };
        let (key, dialed) = (connection.key, connection.dialed.is_some());
        if !matches!(error, LinkError::Silent(_)) && !self.mismatched.contains_key(&key) {
            tracing::warn!(peer = self.name_of(key), "dropping a connection: {error}");
        }
        if let LinkError::Version { .. } = error {
            // It learns our version from the first bytes that we send.
            self.outputs.extend(self.links.transmit(self.now.time, id).unwrap_or_default());
            match self.name_of(key).map(|name| format!("cannot link to `{name}`: {error}")) {
                Some(warning) => drop(self.mismatched.insert(key, (self.now.time, warning))),
                None if dialed => self.refusal = Some(format!("cannot link to a core: {error}")),
                None => {}
            }
            if dialed {
                self.dialer.on_refusal(self.now.time, key);
            }
        }
        self.drop_connection(id, error);
    }

    pub(super) fn link_up(&mut self, id: ConnectionId, peer: Linked, greeting: &Greeting) {
        if let Some(old) = self.links.id_of(&peer.name) {
            self.drop_connection(old, &"it has connected anew");
        }
        self.spread_revocations([]);
        self.links.admit(id, peer.clone());
        self.exchange_revocations(id, greeting);
        let Some(connection) = self.links.get(id) else { return };
        let key = connection.key;
        tracing::info!(peer = %peer.name, "connected");
        self.mismatched.remove(&key);
        if peer.role == Role::Core {
            self.dialer.on_link_up(self.now.time, key, connection.dialed.as_ref());
            self.refusal = None;
        }
        self.compare_starts(&peer, key, greeting);
        self.layer.on_link_up(&peer.name);
        self.note_link_change(&peer);
        self.introduce_members(&peer);
        match (self.registry.core_mut(), peer.role) {
            (Some(core), Role::Core) => core.on_core_up(&peer.name, key.0),
            (Some(core), Role::Edge) => core.on_edge_up(&peer.name, greeting.instance, greeting.max_disconnect),
            (None, _) => {
                self.registry.set_home(Some(peer.name.clone()));
                self.layer.set_home_informed(true);
                self.home_clock = Some((self.now.time, greeting.wall));
                // The flows that the core opens right behind its greeting need that clock to find their ranges.
                self.set_clock(clock::compared_with(self.now, greeting.wall));
                self.around.identity.home = Some(peer.name.clone());
                self.around.identity.save(self.layer.storage());
            }
        }
        match peer.role {
            Role::Core => self.tell_edges_of_reach(self.links.linked().cloned().collect()),
            Role::Edge if self.reaches_every_core() => {}
            Role::Edge => self.tell_edges_of_reach(vec![peer.clone()]),
        }
        self.manager.on_reconnected(self.is_core().then_some(&peer.name));
    }

    pub(super) fn drop_connection(&mut self, id: ConnectionId, reason: &dyn Display) {
        let Some(connection) = self.links.remove(self.now.time, id) else { return };
        self.outputs.push_back(Output::Close { connection: id });
        let Stage::Linked(peer) = connection.stage else { return };
        tracing::info!(peer = %peer.name, "disconnected: {reason}");
        self.dialer.on_link_down(self.now.time, connection.key);
        self.layer.on_link_down(&peer.name);
        self.note_link_change(&peer);
        match (self.registry.core_mut(), peer.role) {
            (Some(core), Role::Core) => core.on_core_down(&peer.name),
            (Some(core), Role::Edge) => core.on_edge_down(&peer.name),
            (None, _) => {
                self.registry.set_home(None);
                self.dialer.seek(self.now.time, self.parent_key().or(Some(connection.key)));
            }
        }
        if peer.role == Role::Core {
            self.tell_edges_of_reach(self.links.linked().cloned().collect());
        }
        // What was meant for this link must not be sent on its successor.
        self.carry_layer_events();
        self.registry.flush(self.now.time);
        while let Some(event) = self.registry.poll() {
            self.on_registry_event(event);
        }
    }

    /// Tells nobody: consumers hear of a disconnection only if it outlasts a restart.
    pub(super) fn close_all(&mut self) {
        for connection in self.links.ids() {
            self.links.remove(self.now.time, connection);
            self.outputs.push_back(Output::Close { connection });
        }
    }
}
