//! From a connection with a proven key to a link with a member.
//!
//! The dialer says hello with its chain of grants, or with an invite. The core answers with its own chain, or with why not.

use std::time::Duration;

use hourglass_model::excerpt;
use hourglass_model::time::Time;
use hourglass_storage::Rollback;

use super::Node;
use crate::links::{Connection, Linked, Stage};
use crate::membership::{Grant, Member, Stranger};
use crate::seam::{ConnectionId, Output, PublicKey};
use crate::settings::Role;
use crate::starts::Starts;
use crate::wire::{Control, Greeting, Rejection};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const MAX_STRANGERS: usize = 512;
/// When a link returns, an edge's home answers within one beat of the dialer. Another core is kept waiting that long.
const HOME_ADVANTAGE: Duration = Duration::from_millis(500);
/// How long a link gets to show that it is alive when a rival has its identity, beyond three of its round trips.
const RIVAL_PATIENCE: Duration = Duration::from_millis(400);
/// Two cores that dial each other at once both keep the connection that the first in name dialed.
const CROSSING: Duration = Duration::from_secs(1);

impl Node {
    pub(super) fn on_connected(&mut self, id: ConnectionId, key: PublicKey, dialed: Option<String>) {
        let is_wanted = match dialed {
            None => self.is_core() && self.around.identity.pending_invite().is_none(),
            Some(_) if self.is_core() => !self.links.linked().any(|peer| self.key_of(peer) == Some(key)),
            Some(_) => self.links.linked().next().is_none(),
        };
        let is_repeat = dialed.is_some() && self.links.strangers().any(|(_, it)| it.key == key && it.dialed.is_some());
        if !is_wanted || is_repeat || self.stopping.is_some() || key == self.around.signer.key() {
            return self.outputs.push_back(Output::Close { connection: id });
        }
        if self.links.strangers().len() >= MAX_STRANGERS
            && let Some(oldest) = self.links.strangers().map(|(id, _)| id).min()
        {
            self.drop_connection(oldest, &"too many connections have yet to say who they are");
        }
        let home = self.around.identity.home.as_ref().and_then(|home| self.around.directory.get(home));
        let passes_home_by = home.is_some_and(|home| home.is_live_core() && home.grant.key != key);
        let until = self.now.time + if passes_home_by { HOME_ADVANTAGE } else { Duration::ZERO };
        let stage = if dialed.is_some() { Stage::Standby { until } } else { Stage::AwaitingHello };
        self.links.open(self.now.time, id, key, dialed, stage);
    }

    fn key_of(&self, peer: &Linked) -> Option<PublicKey> {
        self.links.to(&peer.name).map(|connection| connection.key)
    }

    /// An edge greets one core at a time, or two would each take it for their own. It first waits for its start to be on disk.
    fn may_greet(&self) -> bool {
        let storage = self.layer.peek_storage();
        let is_greeting = || self.links.strangers().any(|(_, it)| matches!(it.stage, Stage::AwaitingWelcome));
        self.is_core() || (!is_greeting() && (self.starts.present(storage).is_some() || storage.is_failing()))
    }

    fn is_due_at(&self, connection: &Connection) -> Time {
        match &connection.stage {
            Stage::Standby { until } if self.may_greet() => *until,
            Stage::Contending { until, .. } => *until,
            _ => connection.opened + HANDSHAKE_LIMIT,
        }
    }

    pub(super) fn strangers_deadline(&self) -> Time {
        self.links.strangers().map(|(_, connection)| self.is_due_at(connection)).min().unwrap_or(Time::NEVER)
    }

    pub(super) fn tend_strangers(&mut self) {
        for id in self.links.strangers().map(|(id, _)| id).collect::<Vec<_>>() {
            let Some(connection) = self.links.get(id) else { continue };
            let is_due = self.is_due_at(connection) <= self.now.time;
            match connection.stage {
                Stage::Standby { .. } if !self.is_core() && self.links.linked().next().is_some() => {
                    self.drop_connection(id, &"another core was first");
                }
                Stage::Standby { .. } if is_due && self.may_greet() => {
                    self.send(id, Control::Hello(Box::new(self.greeting(connection.key))));
                    self.set_stage(id, Stage::AwaitingWelcome);
                }
                Stage::Contending { .. } => self.settle_contention(id, is_due),
                _ if is_due => self.drop_connection(id, &"it took too long to say who it is"),
                _ => {}
            }
        }
    }

    fn set_stage(&mut self, id: ConnectionId, stage: Stage) -> Option<Stage> {
        self.links.get_mut(id).map(|connection| std::mem::replace(&mut connection.stage, stage))
    }

    fn greeting(&self, peer: PublicKey) -> Greeting {
        let (identity, directory) = (&self.around.identity, &self.around.directory);
        Greeting {
            network: identity.network,
            chain: identity.chain.clone(),
            invite: identity.pending_invite().map(|invite| (invite.name, invite.secret)),
            instance: self.instance,
            start: self.starts.present(self.layer.peek_storage()),
            your_starts: Some(Starts::of_peer(peer, self.layer.peek_storage())),
            you_replace_member: false,
            wall: self.now.wall,
            max_disconnect: self.settings.grace(),
            revocations: Some(self.revocation_digests(peer)),
            is_revoked: identity
                .chain
                .last()
                .zip(directory.get(self.me()))
                .is_some_and(|(own, known)| known.revoked_through >= own.version),
        }
    }

    pub(super) fn on_hello(&mut self, id: ConnectionId, greeting: Box<Greeting>) {
        let Some(connection) = self.links.get(id).filter(|it| matches!(it.stage, Stage::AwaitingHello)) else {
            return self.drop_connection(id, &"it said hello out of turn");
        };
        let key = connection.key;
        if greeting.network != self.around.identity.network {
            return self.refuse(id, "this core belongs to another network", true);
        }
        if greeting.invite.is_some() {
            self.set_stage(id, Stage::Joining);
            return self.take_invite(id, key, greeting);
        }
        let peer = match self.authenticate(key, &greeting) {
            Ok(peer) => peer,
            Err(reason) => return self.refuse(id, &reason, true),
        };
        if greeting.is_revoked
            && let Some(own) =
                self.around.directory.get(&peer.name).filter(|own| greeting.chain.last() == Some(&own.grant))
        {
            // Anybody may be believed against itself.
            self.around
                .directory
                .merge(Member { revoked_through: own.grant.version, owed: None, ..own.clone() }, self.layer.storage());
            self.spread_revocations([]);
            return self.refuse(id, &Stranger::Revoked(peer.name).to_string(), true);
        }
        if let Some(home) = self.registry.core().and_then(|core| core.home_of_twin(&peer.name, peer.instance)) {
            return self.refuse_twin(id, &peer, &format!("`{home}`"));
        }
        let old = self.links.id_of(&peer.name).and_then(|old| self.links.get_mut(old)).filter(|old| old.key == key);
        if let Some(old) = old.filter(|old| old.linked().is_some_and(|old| old.instance != peer.instance)) {
            // Either it has restarted and the old link is dead, or there are two of it.
            old.link.probe(self.now.time);
            let until = self.now.time + RIVAL_PATIENCE + old.link.round_trip().unwrap_or_default() * 3;
            self.set_stage(id, Stage::Contending { greeting, since: self.now.time, until });
        } else if self.prefers_own_dial(key, &peer) {
            self.drop_connection(id, &"we dialed it at the same moment");
        } else {
            self.welcome(id, &greeting, None);
        }
    }

    fn prefers_own_dial(&self, key: PublicKey, peer: &Linked) -> bool {
        let ours = self.links.strangers().map(|(_, it)| it).filter(|it| matches!(it.stage, Stage::AwaitingWelcome));
        let is_crossing = |it: &Connection| {
            it.key == key
                && it.dialed.is_some()
                && self.now.time.since(it.opened) < CROSSING + it.link.round_trip().unwrap_or_default() * 2
        };
        *self.me() < peer.name && ours.chain(self.links.to(&peer.name)).any(is_crossing)
    }

    fn settle_contention(&mut self, id: ConnectionId, is_due: bool) {
        let Some(Stage::Contending { greeting, since, .. }) = self.links.get(id).map(|it| &it.stage) else { return };
        let old = greeting.chain.last().and_then(|grant| self.links.to(&grant.name));
        if let Some(old) = old.filter(|old| old.link.has_answered_since(*since)).and_then(Connection::linked).cloned() {
            self.refuse_twin(id, &old, "this core");
        } else if (is_due || old.is_none())
            && let Some(Stage::Contending { greeting, .. }) = self.set_stage(id, Stage::AwaitingHello)
        {
            self.welcome(id, &greeting, None);
        }
    }

    fn refuse_twin(&mut self, id: ConnectionId, peer: &Linked, at: &str) {
        self.twins.insert(peer.name.clone(), self.now.time);
        let reason = format!(
            "another running copy of `{}` is connected to {at}; this one keeps its items, and is let in once that one stops",
            peer.name
        );
        self.refuse(id, &reason, false);
    }

    fn authenticate(&mut self, key: PublicKey, greeting: &Greeting) -> Result<Linked, String> {
        let member = self.around.directory.authenticate(key, &greeting.chain, self.layer.storage());
        let Grant { name, role, .. } = member.map_err(|stranger| stranger.to_string())?.grant.clone();
        if name == *self.me() {
            return Err(format!("`{name}` is the name of this provider itself"));
        }
        Ok(Linked { name, role, instance: greeting.instance, keeps_revocations: greeting.revocations.is_some() })
    }

    /// `grant` is the one that its invite has just earned it.
    pub(super) fn welcome(&mut self, id: ConnectionId, greeting: &Greeting, grant: Option<Grant>) {
        let Some(key) = self.links.get(id).map(|connection| connection.key) else { return };
        let chain = grant.clone().map_or_else(|| greeting.chain.clone(), |grant| vec![grant]);
        // It may have been revoked while it waited.
        match self.authenticate(key, &Greeting { chain, invite: None, ..*greeting }) {
            Ok(peer) => {
                let crossing =
                    self.links.strangers().filter(|(other, it)| *other != id && it.key == key && it.dialed.is_some());
                for other in crossing.map(|(other, _)| other).collect::<Vec<_>>() {
                    self.drop_connection(other, &"it dialed us at the same moment");
                }
                let invite = grant.as_ref().and_then(|grant| self.issued_invite(&grant.name));
                let you_replace_member = invite.and_then(|it| it.issued_after).is_some_and(|(version, _)| version > 0);
                self.send(id, Control::Welcome(Box::new(Greeting { you_replace_member, ..self.greeting(key) }), grant));
                self.link_up(id, peer, greeting);
            }
            Err(reason) => self.refuse(id, &reason, true),
        }
    }

    pub(super) fn on_welcome(&mut self, id: ConnectionId, greeting: &Greeting, grant: Option<Grant>) {
        let Some(connection) = self.links.get(id).filter(|it| matches!(it.stage, Stage::AwaitingWelcome)) else {
            return self.drop_connection(id, &"it welcomed us out of turn");
        };
        let key = connection.key;
        let is_ours = |grant: &Grant| grant.key == self.around.signer.key() && grant.name == *self.me();
        if let (Some(invite), Some(grant)) = (self.around.identity.pending_invite(), grant.filter(is_ours))
            && invite.issuer == key
        {
            // The invite named this key, so all that it says of the network is believed.
            let chain: Vec<Grant> = greeting.chain.iter().cloned().chain([grant]).collect();
            chain
                .iter()
                .for_each(|grant| self.around.directory.merge(Member::new(grant.clone()), self.layer.storage()));
            let was_member = !self.around.identity.chain.is_empty();
            if greeting.you_replace_member && !was_member {
                self.around.identity.replaces_member = true;
                self.layer.note_replacing_member();
            }
            self.around.identity.admitted(chain);
            self.around.identity.save(self.layer.storage());
            tracing::info!(name = %self.me(), "joined the network");
            if was_member {
                self.report_readmission();
            }
            self.outputs.push_back(Output::Admitted);
            self.state_whereabouts();
        }
        match self.authenticate(key, greeting) {
            Ok(peer) if peer.role == Role::Core => self.link_up(id, peer, greeting),
            Ok(_) => self.drop_connection(id, &"it is no core"),
            Err(reason) => {
                self.dialer.on_refusal(self.now.time, key);
                self.refuse(id, &reason, true);
            }
        }
    }

    pub(super) fn compare_starts(&mut self, peer: &Linked, key: PublicKey, greeting: &Greeting) {
        if let Some(start) = greeting.start {
            Starts::note_peer(key, start, self.layer.storage());
        }
        // Only cores are trusted, but an only core has nobody else to tell it.
        let is_believed = peer.role == Role::Core || self.around.directory.cores().nth(1).is_none();
        if is_believed && greeting.your_starts.iter().flatten().flatten().any(|start| self.starts.has_lost(*start)) {
            let note = format!(
                "`{}` knows of a start of this node that its data directory does not, so the disk was rolled back. \
                 Readings that it had accepted may be lost, so its consumers get a gap.",
                peer.name
            );
            tracing::warn!("{note}");
            self.notes.push(note);
            self.report_rollback(Rollback::Restored);
        }
    }

    pub(super) fn refuse(&mut self, id: ConnectionId, reason: &str, lasting: bool) {
        tracing::warn!("turned a peer away: {reason}");
        let key = self.links.get(id).map(|connection| connection.key);
        let revocation =
            self.around.directory.members().find(|it| Some(it.grant.key) == key && it.is_revoked()).cloned();
        self.send(id, Control::Refuse(Box::new(Rejection { reason: reason.to_owned(), lasting, revocation })));
        self.transmit_on(id);
        self.drop_connection(id, &reason);
    }

    pub(super) fn on_refused(&mut self, id: ConnectionId, rejection: Rejection) {
        let Rejection { reason, lasting, revocation } = rejection;
        // A stranger that dialed us has no say in what we tell our owner.
        let key = self.links.get(id).filter(|it| it.dialed.is_some() || it.linked().is_some()).map(|it| it.key);
        let is_core = self.links.get(id).and_then(Connection::linked).is_none_or(|peer| peer.role == Role::Core);
        self.drop_connection(id, &"it turned us away");
        let Some(key) = key.filter(|_| is_core) else { return };
        if let Some(own) = revocation.filter(|member| member.grant.name == *self.me())
            && self.around.directory.cores().any(|core| core.grant.key == key)
        {
            self.around.directory.merge(own, self.layer.storage());
        }
        let reason: String = reason.split(char::is_control).map(str::trim).collect::<Vec<_>>().join(" ");
        let reason = if reason.len() > 400 { excerpt(&reason).to_string() } else { reason };
        if lasting && self.around.identity.pending_invite().is_some_and(|invite| invite.issuer == key) {
            return self.outputs.push_back(Output::Fatal(format!("the invite was refused: {reason}")));
        }
        self.dialer.on_refusal(self.now.time, key);
        let refusal = format!(
            "{} turned this provider away: {reason}",
            self.name_of(key).map_or("a core".to_owned(), |name| format!("`{name}`"))
        );
        if self.refusal.as_ref() != Some(&refusal) {
            tracing::error!("{refusal}");
            self.refusal = Some(refusal);
        }
    }
}
