//! Inviting, and keeping revocations with peers so that they outlast a restore.

use hourglass_model::ProviderName;
use hourglass_storage::Table;

use super::Node;
use super::requests::Deferred;
use crate::api::{Problem, ProblemKind};
use crate::links::Linked;
use crate::membership::{Digests, Grant, Invite, IssuedInvite, Member, Revocation, Secret, Subject};
use crate::random::digest;
use crate::seam::{ConnectionId, Output, PublicKey};
use crate::settings::Role;
use crate::wire::{Control, Greeting};

/// An edge is not trusted with a core's memory, so a core keeps only this many of its revoked tokens.
const MAX_REVOCATIONS_OF_EDGE: usize = 4096;
const REVOCATIONS_A_MESSAGE: usize = 256;

impl Node {
    pub(super) fn check_authority(&self, name: &ProviderName, verb: &str) -> Result<(), Problem> {
        if !self.is_core() {
            let detail = format!("`{}` is an edge, and only a core may {verb}; run this on a core", self.me());
            return Err(ProblemKind::Forbidden.because(detail));
        }
        if self.around.identity.pending_invite().is_some() {
            return Err(ProblemKind::Unavailable
                .because("this core has not yet been admitted to its network; try again once it has"));
        }
        if name == self.me() {
            return Err(
                ProblemKind::Conflict.because(format!("`{name}` is this core itself; {verb} it on another core"))
            );
        }
        Ok(())
    }

    pub(super) fn issued_invite(&self, name: &ProviderName) -> Option<IssuedInvite> {
        Table::Invite.get(self.layer.peek_storage(), name.as_str()).ok().flatten()
    }

    fn revoked_through(&self, name: &ProviderName) -> u64 {
        self.around.directory.get(name).map_or(0, |member| member.revoked_through)
    }

    pub(super) fn invite(&mut self, name: ProviderName, role: Role) -> Result<String, Problem> {
        self.check_authority(&name, "invite")?;
        if self.around.directory.get(&name).is_some_and(|known| known.grant.role != role && !known.is_revoked()) {
            let mend = if role == Role::Core { "an edge; leave --core out" } else { "a core; add --core" };
            return Err(ProblemKind::Conflict.because(format!("`{name}` is a member as {mend}, or revoke it first")));
        }
        self.cancel_unused_invite(&name);
        let secret = self.random.bytes();
        let version = self.around.directory.get(&name).map_or(0, |member| member.grant.version);
        let issued = IssuedInvite {
            digest: digest(&secret),
            role,
            revoked_through: self.revoked_through(&name),
            used_by: None,
            issued_after: Some((version, self.instance)),
        };
        Table::Invite.put(self.layer.storage(), name.as_str(), &issued);
        let (network, issuer) = (self.around.identity.network, self.around.signer.key());
        Ok(Invite { network, issuer, secret, role, name, addresses: self.around.addresses.advertised.clone() }
            .to_string())
    }

    pub(super) fn cancel_unused_invite(&mut self, name: &ProviderName) {
        if let Some(unused) = self.issued_invite(name).filter(|issued| issued.used_by.is_none()) {
            self.spread_revocations([Subject::secret(&unused.digest)]);
        }
    }

    /// The welcome waits until the invite's use is on disk, or a crash could let a second key in.
    pub(super) fn take_invite(&mut self, connection: ConnectionId, key: PublicKey, greeting: Box<Greeting>) {
        if self.layer.storage().is_failing() {
            return self.refuse(
                connection,
                "this core's disk is full or failing, so it can admit nobody just now",
                false,
            );
        }
        let Some((name, secret)) = &greeting.invite else { return };
        match self.redeem(name, secret, key) {
            Ok(grant) => self.deferred.push(Deferred::Welcome { connection, greeting, grant }),
            Err(reason) => self.refuse(connection, &format!("{reason}; ask a core for a fresh invite"), true),
        }
    }

    fn redeem(&mut self, name: &ProviderName, secret: &Secret, key: PublicKey) -> Result<Grant, String> {
        let (own_key, directory) = (self.around.signer.key(), &self.around.directory);
        let is_cancelled = directory.revocations.covers(own_key, &Subject::secret(&digest(secret)));
        let issued = self.issued_invite(name).filter(|issued| issued.digest == digest(secret) && !is_cancelled);
        let mut issued =
            issued.ok_or_else(|| format!("this invite for `{name}` was revoked, or replaced by a newer one"))?;
        if issued.revoked_through < self.revoked_through(name) {
            return Err(format!("`{name}` was revoked after this invite was issued"));
        }
        let user_before_restore = issued.issued_after.zip(directory.get(name)).and_then(|((version, run), member)| {
            let is_own = || member.grant.is_signed_by(own_key, self.around.identity.network);
            (run != self.instance && member.grant.version > version && is_own()).then_some(member.grant.key)
        });
        if let Some(user) = issued.used_by.or(user_before_restore) {
            let own = self.around.directory.get(name).filter(|member| user == key && member.grant.key == key);
            return own
                .map(|member| member.grant.clone())
                .ok_or_else(|| format!("this invite for `{name}` has already been used"));
        }
        let version =
            self.around.directory.next_version(name, u64::try_from(self.now.wall.as_micros() / 1_000_000).unwrap_or(0));
        let grant =
            Grant::issue(&self.around.signer, self.around.identity.network, name.clone(), issued.role, key, version);
        issued.used_by = Some(key);
        Table::Invite.put(self.layer.storage(), name.as_str(), &issued);
        self.around.directory.merge(Member::new(grant.clone()), self.layer.storage());
        Ok(grant)
    }

    /// Signs these and, on a core, what it has learned of members since the last call. Every peer gets a copy.
    pub(super) fn spread_revocations(&mut self, secrets: impl IntoIterator<Item = Subject>) {
        let members = if self.is_core() { self.around.directory.take_unsigned() } else { Vec::new() };
        let sign = |subject| self.around.directory.revocations.sign(&self.around.signer, subject, self.layer.storage());
        let signed = Vec::from_iter(secrets.into_iter().chain(members).filter_map(sign));
        if !signed.is_empty() {
            let keepers = self.links.linked().filter(|peer| peer.keeps_revocations);
            for id in Vec::from_iter(keepers.filter_map(|peer| self.links.id_of(&peer.name))) {
                self.send_revocations(id, &signed);
            }
        }
    }

    fn send_revocations(&mut self, id: ConnectionId, revocations: &[Revocation]) {
        revocations.chunks(REVOCATIONS_A_MESSAGE).for_each(|some| self.send(id, Control::Revocations(some.to_vec())));
    }

    pub(super) fn revocation_digests(&self, peer: PublicKey) -> Digests {
        let directory = &self.around.directory;
        let [own, peers] = [self.around.signer.key(), peer].map(|issuer| directory.revocations.digest_of(issuer));
        Digests { own, peers, members: directory.digest_of_revoked() }
    }

    /// Sends a peer that has just linked each set of revocations on which its greeting disagrees with ours.
    pub(super) fn exchange_revocations(&mut self, id: ConnectionId, greeting: &Greeting) {
        let Some((peer, theirs)) = self.links.get(id).map(|it| it.key).zip(greeting.revocations) else { return };
        let (ours, directory) = (self.revocation_digests(peer), &self.around.directory);
        let mut differing = Vec::new();
        if ours.peers != theirs.own {
            differing.extend(directory.revocations.signed_by(peer).cloned());
        }
        if ours.own != theirs.peers {
            differing.extend(directory.revocations.signed_by(self.around.signer.key()).cloned());
        }
        // A core's word on members is believed anyway. An edge shows what other cores have signed.
        if ours.members != theirs.members && !self.is_core() {
            let others = directory.cores().map(|core| core.grant.key).filter(|core| *core != peer);
            let signed = others.flat_map(|core| directory.revocations.signed_by(core));
            differing.extend(signed.filter(|it| matches!(it.subject, Subject::Member { .. })).cloned());
        }
        self.send_revocations(id, &differing);
    }

    pub(super) fn on_revocations(&mut self, id: ConnectionId, peer: &Linked, revocations: Vec<Revocation>) {
        let Some(peers_key) = self.links.get(id).map(|connection| connection.key) else { return };
        let (own_key, mut recovered) = (self.around.signer.key(), Vec::new());
        let mut is_forged = revocations.len() > REVOCATIONS_A_MESSAGE;
        for revocation in revocations.into_iter().take(REVOCATIONS_A_MESSAGE) {
            let (issuer, directory) = (revocation.issuer, &mut self.around.directory);
            let is_by_core = directory.cores().any(|core| core.grant.key == issuer);
            let is_kept = issuer == own_key
                || (issuer == peers_key
                    && (is_by_core || directory.revocations.count_of(issuer) < MAX_REVOCATIONS_OF_EDGE));
            let is_wanted = if let Subject::Member { .. } = revocation.subject { is_by_core } else { is_kept };
            if !is_wanted || directory.revocations.covers(issuer, &revocation.subject) {
                continue;
            }
            if !directory.revocations.is_genuine(&revocation) {
                is_forged = true;
                break;
            }
            // A linked core tells of its members itself, and an edge needs to know only of some.
            if let Subject::Member { grant, revoked_through } = revocation.subject.clone()
                && issuer != peers_key
            {
                directory.merge(Member { revoked_through, ..Member::new(grant) }, self.layer.storage());
            }
            recovered.extend((issuer == own_key).then(|| revocation.clone()));
            if is_kept {
                directory.revocations.keep(revocation, self.layer.storage());
            }
        }
        if !recovered.is_empty() {
            self.apply_recovered(peer, &recovered);
        }
        self.spread_revocations([]);
        // This cuts the link of a member that was let in before its revocation came back.
        self.spread_member_changes();
        if is_forged {
            tracing::warn!(peer = %peer.name, "dropping a connection: it sent a revocation that its issuer did not sign");
            self.drop_connection(id, &"it sent a forged revocation");
        }
    }

    /// For revocations that this provider made, and had lost.
    fn apply_recovered(&mut self, peer: &Linked, recovered: &[Revocation]) {
        let (own_key, revocations) = (self.around.signer.key(), &self.around.directory.revocations);
        let is_revoked = |digest: &[u8; 32]| revocations.covers(own_key, &Subject::secret(digest));
        let tokens = self.tokens.revoke_matching(is_revoked, self.layer.storage());
        let members = Vec::from_iter(recovered.iter().filter_map(|it| match &it.subject {
            Subject::Member { grant, .. } => Some(grant.name.as_str()),
            Subject::Secret(_) => None,
        }));
        tracing::warn!(peer = %peer.name, ?tokens, ?members, "got back revocations that were lost in a restore");
        self.outputs.push_back(Output::Tokens(self.tokens.clone()));
        let others = self.links.linked().filter(|other| other.keeps_revocations && other.name != peer.name);
        for id in Vec::from_iter(others.filter_map(|other| self.links.id_of(&other.name))) {
            self.send_revocations(id, recovered);
        }
    }
}
