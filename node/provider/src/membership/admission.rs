//! Letting providers in: issuing and redeeming invites, joining with one, and checking a peer's chain of grants.

use hourglass_model::{ProviderName, Timestamp};
use hourglass_storage::{Storage, Table};

use super::invite::IssuedInvite;
use super::{Grant, Invite, Member, Membership, Secret, Subject};
use crate::api::{Problem, ProblemKind};
use crate::driver::PublicKey;
use crate::random::digest;
use crate::settings::Role;

/// How this provider came to be a member, when a core accepted its invite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Joined {
    /// Under a name that no member had before.
    AsNewMember,
    /// With an empty data directory, under the name of an earlier member whose circuits may still be running.
    AsReplacement,
    /// With the data directory that it had as a member before.
    Again,
}

impl Membership {
    pub(crate) fn check_invite(&self, name: &ProviderName, role: Role) -> Result<(), Problem> {
        self.check_authority(name, "invite")?;
        if self.directory.get(name).is_some_and(|known| known.grant.role != role && !known.is_revoked()) {
            let fix = if role == Role::Core { "an edge; leave --core out" } else { "a core; add --core" };
            return Err(ProblemKind::Conflict.because(format!("`{name}` is a member as {fix}, or revoke it first")));
        }
        Ok(())
    }

    /// Issues an invite that has passed [`check_invite`](Self::check_invite). It replaces any earlier one for the name.
    pub(crate) fn issue_invite(&self, name: ProviderName, role: Role, secret: Secret, storage: &mut Storage) -> Invite {
        let version = self.directory.get(&name).map_or(0, |member| member.grant.version);
        let issued = IssuedInvite {
            digest: digest(&secret),
            role,
            revoked_through: self.revoked_through(&name),
            used_by: None,
            issued_after: Some((version, self.instance)),
        };
        Table::Invite.put(storage, name.as_str(), &issued);
        let addresses = self.addresses.advertised.clone();
        Invite { network: self.network(), issuer: self.key(), secret, role, name, addresses }
    }

    fn revoked_through(&self, name: &ProviderName) -> u64 {
        self.directory.get(name).map_or(0, |member| member.revoked_through)
    }

    /// What to revoke in order to cancel this core's unused invite for `name`, if it has one.
    pub(crate) fn unused_invite(&self, name: &ProviderName, storage: &Storage) -> Option<Subject> {
        let unused = IssuedInvite::load(name, storage).filter(|issued| issued.used_by.is_none())?;
        Some(Subject::secret(&unused.digest))
    }

    /// Whether `name` already had a member when this core invited it.
    pub(crate) fn invite_replaces_member(&self, name: &ProviderName, storage: &Storage) -> bool {
        let issued_after = IssuedInvite::load(name, storage).and_then(|issued| issued.issued_after);
        issued_after.is_some_and(|(version, _)| version > 0)
    }

    /// Exchanges an invite for a grant to `key`. The same key may redeem it again, since its welcome may have been
    /// lost.
    pub(crate) fn redeem(
        &mut self,
        name: &ProviderName,
        secret: &Secret,
        key: PublicKey,
        wall: Timestamp,
        storage: &mut Storage,
    ) -> Result<Grant, String> {
        let is_cancelled = self.revocations.covers(self.key(), &Subject::secret(&digest(secret)));
        let mut issued = IssuedInvite::load(name, storage)
            .filter(|issued| issued.digest == digest(secret) && !is_cancelled)
            .ok_or_else(|| format!("this invite for `{name}` was revoked, or replaced by a newer one"))?;
        if issued.revoked_through < self.revoked_through(name) {
            return Err(format!("`{name}` was revoked after this invite was issued"));
        }
        if let Some(user) = issued.used_by.or_else(|| self.user_before_restore(name, &issued)) {
            let member = self.directory.get(name).filter(|member| user == key && member.grant.key == key);
            return member
                .map(|member| member.grant.clone())
                .ok_or_else(|| format!("this invite for `{name}` has already been used"));
        }
        let unix_seconds = u64::try_from(wall.as_micros() / 1_000_000).unwrap_or(0);
        let version = self.directory.next_version(name, unix_seconds);
        let grant = Grant::issue(&self.signer, self.network(), name.clone(), issued.role, key, version);
        issued.used_by = Some(key);
        Table::Invite.put(storage, name.as_str(), &issued);
        self.directory.merge(Member::new(grant.clone()), storage);
        Ok(grant)
    }

    /// The key that used an invite, if a restore of this core has erased the record of that use.
    fn user_before_restore(&self, name: &ProviderName, issued: &IssuedInvite) -> Option<PublicKey> {
        let (version, instance) = issued.issued_after?;
        let grant = &self.directory.get(name)?.grant;
        let was_granted_since =
            instance != self.instance && grant.version > version && grant.is_signed_by(self.key(), self.network());
        was_granted_since.then_some(grant.key)
    }

    /// Takes the grant that a core sent for our pending invite. Returns `None` if we have no invite from `issuer`, or
    /// if the grant is not for us.
    pub(crate) fn join(
        &mut self,
        issuer: PublicKey,
        issuer_chain: &[Grant],
        grant: Grant,
        replaces_member: bool,
        storage: &mut Storage,
    ) -> Option<Joined> {
        let invite = self.identity.pending_invite()?;
        if invite.issuer != issuer || grant.key != self.key() || grant.name != *self.name() {
            return None;
        }
        // The invite named the issuer's key, so the issuer's chain is trusted without checking its signatures.
        let chain: Vec<Grant> = issuer_chain.iter().cloned().chain([grant]).collect();
        for grant in &chain {
            self.directory.merge(Member::new(grant.clone()), storage);
        }
        let joined = if !self.identity.chain.is_empty() {
            Joined::Again
        } else if replaces_member {
            self.identity.replaces_member = true;
            Joined::AsReplacement
        } else {
            Joined::AsNewMember
        };
        self.identity.admitted(chain);
        self.identity.save(storage);
        tracing::info!(name = %self.name(), "joined the network");
        Some(joined)
    }

    /// Returns the grant of the member that has `key`, or the reason to give the peer for refusing it.
    pub(crate) fn authenticate(
        &mut self,
        key: PublicKey,
        chain: &[Grant],
        storage: &mut Storage,
    ) -> Result<Grant, String> {
        let member = self.directory.authenticate(key, chain, storage).map_err(|error| error.to_string())?;
        if member.grant.name == self.identity.name {
            return Err(format!("`{}` is the name of this provider itself", member.grant.name));
        }
        Ok(member.grant.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{WALL, founder, invited, name, storage};

    #[test]
    fn an_invite_admits_one_key_however_often_that_key_asks() {
        let mut storage = storage();
        let mut core = founder("core", &mut storage);
        let invite = core.issue_invite(name("edge"), Role::Edge, [1; 16], &mut storage);
        let mut redeem = |secret, key| core.redeem(&invite.name, secret, PublicKey([key; 32]), WALL, &mut storage);

        assert!(redeem(&[2; 16], 1).is_err());
        let grant = redeem(&invite.secret, 1).unwrap();
        assert_eq!(redeem(&invite.secret, 1), Ok(grant));
        assert!(redeem(&invite.secret, 2).is_err());
    }

    #[test]
    fn a_provider_joins_only_with_its_own_grant_from_the_issuer_of_its_invite() {
        let mut storage = storage();
        let mut core = founder("core", &mut storage);
        let invite = core.issue_invite(name("edge"), Role::Edge, [1; 16], &mut storage);
        let mut edge_storage = crate::testing::storage();
        let mut edge = invited(&invite, &edge_storage);
        let grant = core.redeem(&invite.name, &invite.secret, edge.key(), WALL, &mut storage).unwrap();
        let chain = core.identity.chain.clone();
        let mut join = |issuer, grant: &Grant| edge.join(issuer, &chain, grant.clone(), false, &mut edge_storage);

        assert_eq!(join(PublicKey([9; 32]), &grant), None);
        assert_eq!(join(core.key(), &chain[0]), None);
        assert_eq!(join(core.key(), &grant), Some(Joined::AsNewMember));
        assert!(edge.has_joined());
        assert_eq!(core.authenticate(edge.key(), &edge.identity.chain, &mut storage), Ok(grant));
    }
}
