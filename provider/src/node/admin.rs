//! What a core's owner may do to the membership: invite, and revoke.

use hourglass_hcdl::ProviderName;
use hourglass_services::records::Table;

use super::Node;
use super::requests::Deferred;
use crate::api::{Problem, ProblemKind};
use crate::membership::{Grant, Invite, IssuedInvite, Member, Secret};
use crate::random::digest;
use crate::seam::{ConnectionId, PublicKey};
use crate::settings::Role;
use crate::wire::Greeting;

impl Node {
    fn check_authority(&self, name: &ProviderName, verb: &str) -> Result<(), Problem> {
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

    fn issued_invite(&self, name: &ProviderName) -> Option<IssuedInvite> {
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
        let secret = self.random.bytes();
        let issued =
            IssuedInvite { digest: digest(&secret), role, revoked_through: self.revoked_through(&name), used_by: None };
        Table::Invite.put(self.layer.storage(), name.as_str(), &issued);
        let (network, issuer) = (self.around.identity.network, self.around.signer.key());
        Ok(Invite { network, issuer, secret, role, name, addresses: self.around.addresses.advertised.clone() }
            .to_string())
    }

    pub(super) fn revoke(&mut self, name: &ProviderName) -> Result<(), Problem> {
        self.check_authority(name, "revoke")?;
        match self.around.directory.get(name).cloned() {
            Some(member) => {
                // Revoking a name again cancels the invites for it that were issued in between, at any core.
                let revoked_through = member.grant.version.max(member.revoked_through.saturating_add(1));
                self.around.directory.merge(Member { revoked_through, ..member }, self.layer.storage());
            }
            None if self.issued_invite(name).is_some() => Table::Invite.delete(self.layer.storage(), name.as_str()),
            None => {
                let detail = format!(
                    "`{name}` is no member, and has no invite from this core; `hourglass status` lists its peers"
                );
                return Err(ProblemKind::NotFound.because(detail));
            }
        }
        tracing::info!(%name, "revoked");
        Ok(())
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
        let issued = self.issued_invite(name).filter(|issued| issued.digest == digest(secret));
        let mut issued =
            issued.ok_or_else(|| format!("this invite for `{name}` was revoked, or replaced by a newer one"))?;
        if issued.revoked_through < self.revoked_through(name) {
            return Err(format!("`{name}` was revoked after this invite was issued"));
        }
        if let Some(user) = issued.used_by {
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
}
