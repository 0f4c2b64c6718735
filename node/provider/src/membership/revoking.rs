//! Revoking members, and exchanging signed revocations with peers so that they survive a restore from a backup.

use hourglass_model::ProviderName;
use hourglass_services::layer::OwedFlows;
use hourglass_storage::{Storage, Table};

use super::invite::IssuedInvite;
use super::{Digests, Grant, Member, Membership, Revocation, Subject};
use crate::api::{Problem, ProblemKind};
use crate::driver::PublicKey;

/// An edge is not trusted with a core's memory, so a core keeps only this many of an edge's revoked tokens.
const MAX_REVOCATIONS_OF_EDGE: usize = 4096;
pub(crate) const REVOCATIONS_PER_MESSAGE: usize = 256;

/// What a peer's message of revocations turned out to hold.
#[derive(Default)]
pub(crate) struct Received {
    /// Revocations that this provider once signed, and had lost in a restore.
    pub(crate) recovered: Vec<Revocation>,
    /// The message had a bad signature or too many records, so the link should be closed.
    pub(crate) is_invalid: bool,
}

impl Membership {
    pub(crate) fn check_revoke(&self, name: &ProviderName) -> Result<(), Problem> {
        self.check_authority(name, "revoke")
    }

    /// Revokes a name that is in the directory. `owed` lists the flows that the member had yet to finish, if it said.
    pub(crate) fn revoke(&mut self, name: &ProviderName, owed: Option<OwedFlows>, storage: &mut Storage) {
        let member = self.directory.get(name).expect("a member is never forgotten").clone();
        // Revoking a name again cancels the invites for it that were issued in between, at any core.
        let revoked_through = member.grant.version.max(member.revoked_through.saturating_add(1));
        self.directory.merge(Member { revoked_through, owed, ..member }, storage);
    }

    /// Deletes the invite for a name that never joined.
    pub(crate) fn delete_invite(&self, name: &ProviderName, storage: &mut Storage) -> Result<(), Problem> {
        if IssuedInvite::load(name, storage).is_none() {
            return Err(ProblemKind::NotFound.because(format!(
                "`{name}` is no member, and has no invite from this core; `hourglass status` lists its peers"
            )));
        }
        Table::Invite.delete(storage, name.as_str());
        Ok(())
    }

    /// Revokes a peer that says that its own `grant` is revoked, which is safe to believe of anybody. Returns false,
    /// and does nothing, if that is not the member's current grant.
    pub(crate) fn accept_self_revocation(&mut self, grant: &Grant, storage: &mut Storage) -> bool {
        let Some(member) = self.directory.get(&grant.name).filter(|member| member.grant == *grant) else {
            return false;
        };
        let revoked = Member { revoked_through: grant.version, owed: None, ..member.clone() };
        self.directory.merge(revoked, storage);
        true
    }

    /// Records that this provider is revoked, if `record` is its own and `sender` is a core.
    pub(crate) fn accept_own_revocation(&mut self, sender: PublicKey, record: Member, storage: &mut Storage) {
        if record.grant.name == *self.name() && self.directory.has_core_with(sender) {
            self.directory.merge(record, storage);
        }
    }

    /// Whether this provider has been told that its current grant is revoked.
    pub(crate) fn knows_itself_revoked(&self) -> bool {
        let grant_and_record = self.identity.chain.last().zip(self.directory.get(self.name()));
        grant_and_record.is_some_and(|(grant, record)| record.revoked_through >= grant.version)
    }

    /// Whether this provider has signed the revocation of the token or invite with this digest.
    pub(crate) fn has_revoked_secret(&self, digest: &[u8; 32]) -> bool {
        self.revocations.covers(self.key(), &Subject::secret(digest))
    }

    /// Signs `secret` and, on a core, the members that were revoked or got a new key since the last call. Returns the
    /// new records, for the caller to send to every peer.
    pub(crate) fn sign_revocations(&mut self, secret: Option<Subject>, storage: &mut Storage) -> Vec<Revocation> {
        let members = if self.is_core() { self.directory.take_unsigned() } else { Vec::new() };
        let subjects = secret.into_iter().chain(members);
        subjects.filter_map(|subject| self.revocations.sign(&self.signer, subject, storage)).collect()
    }

    pub(crate) fn revocation_digests(&self, peer: PublicKey) -> Digests {
        Digests {
            own: self.revocations.digest_of(self.key()),
            peers: self.revocations.digest_of(peer),
            members: self.directory.digest_of_revoked(),
        }
    }

    /// The records of each set of revocations for which a peer's digest differs from ours.
    pub(crate) fn revocations_for(&self, peer: PublicKey, theirs: Digests) -> Vec<Revocation> {
        let ours = self.revocation_digests(peer);
        let mut differing = Vec::new();
        if ours.peers != theirs.own {
            differing.extend(self.revocations.signed_by(peer).cloned());
        }
        if ours.own != theirs.peers {
            differing.extend(self.revocations.signed_by(self.key()).cloned());
        }
        // A core's member records are trusted without a signature. An edge has to show what other cores have signed.
        if ours.members != theirs.members && !self.is_core() {
            let other_cores = self.directory.cores().map(|core| core.grant.key).filter(|core| *core != peer);
            let signed = other_cores.flat_map(|core| self.revocations.signed_by(core));
            differing.extend(signed.filter(|it| matches!(it.subject, Subject::Member { .. })).cloned());
        }
        differing
    }

    pub(crate) fn on_revocations(
        &mut self,
        sender: PublicKey,
        revocations: Vec<Revocation>,
        storage: &mut Storage,
    ) -> Received {
        let own_key = self.key();
        let mut received = Received { is_invalid: revocations.len() > REVOCATIONS_PER_MESSAGE, ..Received::default() };
        for revocation in revocations.into_iter().take(REVOCATIONS_PER_MESSAGE) {
            let issuer = revocation.issuer;
            let is_by_core = self.directory.has_core_with(issuer);
            let has_room = is_by_core || self.revocations.count_of(issuer) < MAX_REVOCATIONS_OF_EDGE;
            let is_kept = issuer == own_key || (issuer == sender && has_room);
            let is_wanted = if let Subject::Member { .. } = revocation.subject { is_by_core } else { is_kept };
            if !is_wanted || self.revocations.covers(issuer, &revocation.subject) {
                continue;
            }
            if !self.revocations.is_genuine(&revocation) {
                received.is_invalid = true;
                break;
            }
            // The sender's own records are not merged: a linked core sends its member records itself, and an edge needs
            // only some of them.
            if let Subject::Member { grant, revoked_through } = revocation.subject.clone()
                && issuer != sender
            {
                self.directory.merge(Member { revoked_through, ..Member::new(grant) }, storage);
            }
            if issuer == own_key {
                received.recovered.push(revocation.clone());
            }
            if is_kept {
                self.revocations.keep(revocation, storage);
            }
        }
        received
    }
}

#[cfg(test)]
mod tests {
    use crate::settings::Role;
    use crate::testing::{admit, founder, name, storage};

    #[test]
    fn a_restored_core_gets_back_from_an_edge_the_revocation_that_it_lost() {
        let mut storage = storage();
        let mut core = founder("core", &mut storage);
        let (mut keeper, mut keeper_storage) = admit(&mut core, "keeper", Role::Edge, &mut storage);
        admit(&mut core, "stolen", Role::Edge, &mut storage);
        core.revoke(&name("stolen"), None, &mut storage);
        let signed = core.sign_revocations(None, &mut storage);
        keeper.on_revocations(core.key(), signed, &mut keeper_storage);
        assert_eq!(keeper.revocations_for(core.key(), core.revocation_digests(keeper.key())), []);

        let mut storage = crate::testing::storage();
        let mut restored = founder("core", &mut storage);
        let returned = keeper.revocations_for(restored.key(), restored.revocation_digests(keeper.key()));
        let received = restored.on_revocations(keeper.key(), returned, &mut storage);

        assert!(!received.is_invalid);
        assert_eq!(received.recovered.len(), 1);
        assert!(restored.directory.is_revoked(&name("stolen")));
    }
}
