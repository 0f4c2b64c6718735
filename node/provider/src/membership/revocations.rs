//! Signed revocations, which providers keep for each other so that a restore from a backup cannot undo them.
//!
//! Each provider signs what it has revoked: its tokens and unused invites and, on a core, every member that it knows
//! to be revoked or to have a new key. Its peers keep a copy. When a link comes up, the greetings carry digests, and
//! records travel only if those differ. Records are signed, so a peer can return one but cannot invent one.

use std::collections::BTreeMap;

use bytes::Bytes;
use hourglass_model::codec::Corrupt;
use hourglass_model::{ProviderName, codec};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use super::{Grant, Signer, verify};
use crate::driver::PublicKey;
use crate::random::digest;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Revocation {
    pub(crate) issuer: PublicKey,
    pub(crate) subject: Subject,
    signature: Bytes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Subject {
    /// The member's latest grant, which replaces its earlier keys, and how far its grants are revoked.
    Member { grant: Grant, revoked_through: u64 },
    /// One of the issuer's tokens or invites, identified by a hash of its digest.
    Secret(Bytes),
}

/// Hashes of the revocations that a provider holds, which it sends in its greeting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Digests {
    /// The revocations that the sender signed.
    pub(super) own: u64,
    /// The revocations that the receiver signed.
    pub(super) peers: u64,
    /// The members that the sender knows to have been revoked.
    pub(super) members: u64,
}

/// The key of a record. An issuer has at most one record in each slot.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
enum Slot {
    Member(ProviderName),
    Secret(Bytes),
}

pub(crate) struct Revocations {
    network: PublicKey,
    by_issuer: BTreeMap<PublicKey, Signed>,
}

#[derive(Default)]
struct Signed {
    records: BTreeMap<Slot, Revocation>,
    /// The exclusive or of a hash of each record.
    digest: u64,
}

const SECRET_BYTES: usize = 16;

impl Subject {
    pub(crate) fn secret(secrets_digest: &[u8; 32]) -> Subject {
        Subject::Secret(Bytes::copy_from_slice(&digest(secrets_digest)[..SECRET_BYTES]))
    }

    fn slot(&self) -> Slot {
        match self {
            Subject::Member { grant, .. } => Slot::Member(grant.name.clone()),
            Subject::Secret(hash) => Slot::Secret(hash.clone()),
        }
    }

    /// Of two records in one slot, the higher is kept.
    fn rank(&self) -> Option<(u64, u64, PublicKey)> {
        match self {
            Subject::Member { grant, revoked_through } => Some((*revoked_through, grant.version, grant.key)),
            Subject::Secret(_) => None,
        }
    }

    fn signed_bytes(&self, network: PublicKey) -> Vec<u8> {
        let subject = match self {
            Subject::Member { grant, revoked_through } => {
                [b"m", &revoked_through.to_le_bytes()[..], &grant.signed_bytes(network)].concat()
            }
            Subject::Secret(hash) => [b"s", &hash[..]].concat(),
        };
        [b"hourglass revocation\0", &network.0[..], &subject].concat()
    }
}

impl Revocations {
    pub(crate) fn load(network: PublicKey, storage: &Storage) -> Result<Revocations, Corrupt> {
        let mut revocations = Revocations { network, by_issuer: BTreeMap::new() };
        for revocation in Table::Revocation.all(storage)? {
            revocations.insert(revocation);
        }
        Ok(revocations)
    }

    pub(crate) fn digest_of(&self, issuer: PublicKey) -> u64 {
        self.by_issuer.get(&issuer).map_or(0, |signed| signed.digest)
    }

    pub(crate) fn count_of(&self, issuer: PublicKey) -> usize {
        self.by_issuer.get(&issuer).map_or(0, |signed| signed.records.len())
    }

    pub(crate) fn signed_by(&self, issuer: PublicKey) -> impl Iterator<Item = &Revocation> {
        self.by_issuer.get(&issuer).into_iter().flat_map(|signed| signed.records.values())
    }

    /// Whether we hold the issuer's record of this subject, or a later record in the same slot.
    pub(crate) fn covers(&self, issuer: PublicKey, subject: &Subject) -> bool {
        let known = self.by_issuer.get(&issuer).and_then(|signed| signed.records.get(&subject.slot()));
        known.is_some_and(|known| known.subject.rank() >= subject.rank())
    }

    /// Returns `None` if the signer's records already cover the subject.
    pub(crate) fn sign(&mut self, signer: &Signer, subject: Subject, storage: &mut Storage) -> Option<Revocation> {
        if self.covers(signer.key(), &subject) {
            return None;
        }
        let signature = signer.sign(&subject.signed_bytes(self.network));
        let revocation = Revocation { issuer: signer.key(), subject, signature };
        self.keep(revocation.clone(), storage);
        Some(revocation)
    }

    pub(crate) fn is_genuine(&self, Revocation { issuer, subject, signature }: &Revocation) -> bool {
        let is_well_formed = match subject {
            Subject::Member { grant, .. } => grant.is_well_formed(),
            Subject::Secret(hash) => hash.len() == SECRET_BYTES,
        };
        is_well_formed && verify(*issuer, &subject.signed_bytes(self.network), signature)
    }

    /// Stores a revocation, which must be genuine, and not yet [covered](Self::covers).
    pub(crate) fn keep(&mut self, revocation: Revocation, storage: &mut Storage) {
        assert!(!self.covers(revocation.issuer, &revocation.subject), "a record is replaced only by a later one");
        let name = [&revocation.issuer.0[..], &codec::encode(&revocation.subject.slot())].concat();
        Table::Revocation.put(storage, name, &revocation);
        self.insert(revocation);
    }

    fn insert(&mut self, revocation: Revocation) {
        let network = self.network;
        let signed = self.by_issuer.entry(revocation.issuer).or_default();
        signed.digest ^= short_hash(&revocation.subject.signed_bytes(network));
        if let Some(replaced) = signed.records.insert(revocation.subject.slot(), revocation) {
            signed.digest ^= short_hash(&replaced.subject.signed_bytes(network));
        }
    }
}

pub(super) fn short_hash(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*digest(bytes).first_chunk().expect("a digest has 32 bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Role;
    use crate::testing::storage;

    fn member(core: &Signer, name: &str, revoked_through: u64) -> Subject {
        let grant = Grant::issue(core, core.key(), name.parse().unwrap(), Role::Edge, PublicKey([9; 32]), 1);
        Subject::Member { grant, revoked_through }
    }

    #[test]
    fn a_revocation_cannot_be_altered_or_put_in_anothers_name() {
        let [core, edge] = [1, 2].map(|byte| Signer::new(&[byte; 32]));
        let mut storage = storage();
        let mut revocations = Revocations::load(core.key(), &storage).unwrap();
        let genuine = revocations.sign(&core, member(&core, "a", 1), &mut storage).unwrap();
        let by_edge = revocations.sign(&edge, member(&core, "b", 1), &mut storage).unwrap();
        assert!(revocations.is_genuine(&genuine));
        for forged in [
            Revocation { issuer: core.key(), ..by_edge },
            Revocation { subject: member(&core, "b", 1), ..genuine.clone() },
            Revocation { subject: member(&core, "a", 2), ..genuine.clone() },
        ] {
            assert!(!revocations.is_genuine(&forged), "{forged:?}");
        }
        assert!(!Revocations::load(edge.key(), &storage).unwrap().is_genuine(&genuine), "in another network");
    }

    #[test]
    fn the_digest_depends_only_on_the_latest_records_and_survives_a_restart() {
        let core = Signer::new(&[1; 32]);
        let digest_after = |subjects: &[Subject]| {
            let mut storage = storage();
            let mut revocations = Revocations::load(core.key(), &storage).unwrap();
            for subject in subjects {
                revocations.sign(&core, subject.clone(), &mut storage);
            }
            let reloaded = Revocations::load(core.key(), &storage).unwrap().digest_of(core.key());
            assert_eq!(reloaded, revocations.digest_of(core.key()));
            reloaded
        };
        let [first, again, token] = [member(&core, "a", 1), member(&core, "a", 2), Subject::secret(&[3; 32])];
        let whole = digest_after(&[first.clone(), again.clone(), token.clone()]);
        assert_eq!(whole, digest_after(&[token.clone(), again, first.clone()]));
        assert_ne!(whole, digest_after(&[first, token]));
    }
}
