//! The list of members. A core knows them all; an edge knows the cores, and the members that were revoked.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::ProviderName;
use hourglass_model::codec::Corrupt;
use hourglass_services::layer::OwedFlows;
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use super::revocations::short_hash;
use super::{Grant, Subject};
use crate::driver::PublicKey;
use crate::settings::Role;

/// Each field has a version that only rises, so records of a member merge to the same result in any order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) grant: Grant,
    /// Grants up to this version are revoked.
    pub(crate) revoked_through: u64,
    /// The flows that the member had yet to finish when it was last revoked, if it could be asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) owed: Option<OwedFlows>,
    #[serde(rename = "whereabouts")]
    pub(super) location: Location,
}

/// A core's addresses and parent, as that core itself publishes them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Location {
    pub(super) version: u64,
    pub(super) advertised: Vec<String>,
    pub(super) aliases: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) parent: Option<ProviderName>,
}

impl Member {
    pub(super) fn new(grant: Grant) -> Member {
        Member { grant, revoked_through: 0, owed: None, location: Location::default() }
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.revoked_through >= self.grant.version
    }

    pub(crate) fn is_live_core(&self) -> bool {
        self.grant.role == Role::Core && !self.is_revoked()
    }

    /// Whether edges are sent this record. That stays true of an edge that was once revoked, so that other edges also
    /// learn when it is invited back.
    pub(crate) fn concerns_edges(&self) -> bool {
        self.grant.role == Role::Core || self.revoked_through > 0
    }
}

/// Why a peer is refused. The text is shown to that peer's owner.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum AuthError {
    #[error("it is not a member of this network; join with an invite from one of its cores")]
    Unknown,
    #[error("`{0}` was revoked; it needs a fresh invite to rejoin")]
    Revoked(ProviderName),
    #[error("`{0}` was invited again and now has another key; this copy needs a fresh invite to rejoin")]
    Replaced(ProviderName),
}

pub(crate) struct Directory {
    network: PublicKey,
    members: BTreeMap<ProviderName, Member>,
    /// An index of the few members that [concern edges](Member::concerns_edges).
    known_to_edges: BTreeSet<ProviderName>,
    /// The members whose record has changed, each with its earlier record.
    changed: BTreeMap<ProviderName, Option<Member>>,
    /// The members that are revoked or have a new key, and for which this core has yet to sign a revocation.
    unsigned: BTreeSet<ProviderName>,
}

impl Directory {
    pub(super) fn load(network: PublicKey, storage: &Storage) -> Result<Directory, Corrupt> {
        let members =
            Table::Member.all::<Member>(storage)?.into_iter().map(|member| (member.grant.name.clone(), member));
        let members = BTreeMap::from_iter(members);
        let known_to_edges =
            members.iter().filter(|(_, it)| it.concerns_edges()).map(|(name, _)| name.clone()).collect();
        let unsigned = members.iter().filter(|(_, it)| it.revoked_through > 0).map(|(name, _)| name.clone()).collect();
        Ok(Directory { network, members, known_to_edges, changed: BTreeMap::new(), unsigned })
    }

    pub(crate) fn get(&self, name: &ProviderName) -> Option<&Member> {
        self.members.get(name)
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.values()
    }

    pub(crate) fn concerning_edges(&self) -> impl Iterator<Item = &Member> {
        self.known_to_edges.iter().map(|name| &self.members[name]).filter(|member| member.concerns_edges())
    }

    pub(crate) fn cores(&self) -> impl Iterator<Item = &Member> {
        self.concerning_edges().filter(|member| member.is_live_core())
    }

    pub(crate) fn with_key(&self, key: PublicKey) -> impl Iterator<Item = &Member> {
        self.members().filter(move |member| member.grant.key == key)
    }

    pub(crate) fn name_of(&self, key: PublicKey) -> Option<&str> {
        self.with_key(key).next().map(|member| member.grant.name.as_str())
    }

    pub(super) fn has_core_with(&self, key: PublicKey) -> bool {
        self.cores().any(|core| core.grant.key == key)
    }

    /// True of a revoked core too.
    pub(crate) fn has_core_role(&self, name: &ProviderName) -> bool {
        self.get(name).is_some_and(|member| member.grant.role == Role::Core)
    }

    /// Whether `name` is known and not revoked.
    pub(crate) fn is_member(&self, name: &ProviderName) -> bool {
        self.get(name).is_some_and(|member| !member.is_revoked())
    }

    pub(crate) fn is_revoked(&self, name: &ProviderName) -> bool {
        self.get(name).is_some_and(Member::is_revoked)
    }

    pub(super) fn merge(&mut self, received: Member, storage: &mut Storage) {
        let name = received.grant.name.clone();
        let known = self.members.get(&name);
        let merged = known.map_or(received.clone(), |known| {
            let newer = std::cmp::max_by_key(known, &received, |member| (member.grant.version, member.grant.key));
            let same_key = [known, &received].into_iter().filter(|member| member.grant.key == newer.grant.key);
            let last_revoked = std::cmp::max_by_key(known, &received, |member| (member.revoked_through, &member.owed));
            Member {
                grant: newer.grant.clone(),
                revoked_through: last_revoked.revoked_through,
                owed: last_revoked.owed.clone(),
                location: same_key.map(|member| member.location.clone()).max().unwrap_or_default(),
            }
        });
        if known != Some(&merged) {
            if merged.revoked_through > 0 || known.is_some_and(|known| known.grant.key != merged.grant.key) {
                self.unsigned.insert(name.clone());
            }
            Table::Member.put(storage, name.as_str(), &merged);
            if merged.concerns_edges() {
                self.known_to_edges.insert(name.clone());
            }
            let before = self.members.insert(name.clone(), merged);
            self.changed.entry(name).or_insert(before);
        }
    }

    /// Merges a record without marking a new edge as changed, so that it is not gossiped further. The sender tells
    /// every core, and a core that the sender cannot reach learns of the edge from the edge's own chain. If every core
    /// passed the record on, the messages for each join would grow with the square of the number of cores.
    pub(super) fn merge_from_core(&mut self, received: Member, storage: &mut Storage) {
        let name = received.grant.name.clone();
        let is_new_edge = !received.concerns_edges() && self.get(&name).is_none();
        self.merge(received, storage);
        if is_new_edge {
            self.changed.remove(&name);
        }
    }

    pub(super) fn take_changed(&mut self) -> BTreeMap<ProviderName, Option<Member>> {
        std::mem::take(&mut self.changed)
    }

    pub(super) fn take_unsigned(&mut self) -> Vec<Subject> {
        let members = std::mem::take(&mut self.unsigned).into_iter().map(|name| &self.members[&name]);
        members.map(|it| Subject::Member { grant: it.grant.clone(), revoked_through: it.revoked_through }).collect()
    }

    /// A hash that is equal at two providers which know of the same revocations of members.
    pub(super) fn digest_of_revoked(&self) -> u64 {
        let hash =
            |it: &Member| short_hash(&[&it.revoked_through.to_le_bytes(), it.grant.name.as_str().as_bytes()].concat());
        self.concerning_edges().filter(|member| member.revoked_through > 0).fold(0, |all, member| all ^ hash(member))
    }

    /// Merges the valid grants of a chain, and returns the member of its last grant if `key` is that member's.
    ///
    /// A grant counts only if the core that signed it is still a member, so a revoked core can admit nobody.
    pub(super) fn authenticate(
        &mut self,
        key: PublicKey,
        chain: &[Grant],
        storage: &mut Storage,
    ) -> Result<&Member, AuthError> {
        let own = chain.last().filter(|own| own.key == key).ok_or(AuthError::Unknown)?;
        for (issuer, grant) in chain.iter().zip(&chain[1..]) {
            let is_newer = self.get(&grant.name).is_none_or(|known| known.grant.version < grant.version);
            let may_issue =
                self.get(&issuer.name).is_some_and(|known| known.is_live_core() && known.grant.key == issuer.key);
            if is_newer && may_issue && grant.is_signed_by(issuer.key, self.network) {
                self.merge(Member::new(grant.clone()), storage);
            }
        }
        match self.get(&own.name) {
            Some(member) if member.grant.key != key && member.grant.version >= own.version => {
                Err(AuthError::Replaced(own.name.clone()))
            }
            Some(member) if member.grant.key == key && member.is_revoked() => Err(AuthError::Revoked(own.name.clone())),
            Some(member) if member.grant.key == key => Ok(member),
            _ => Err(AuthError::Unknown),
        }
    }

    /// A grant version above any that this name has had. The wall clock orders the grants of cores that have not seen
    /// each other's.
    pub(super) fn next_version(&self, name: &ProviderName, unix_seconds: u64) -> u64 {
        self.get(name)
            .map_or(0, |known| known.grant.version.max(known.revoked_through))
            .saturating_add(1)
            .max(unix_seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::Signer;
    use crate::testing::storage;

    #[test]
    fn a_chain_admits_a_member_never_heard_of_unless_its_issuer_is_revoked_or_no_core() {
        let mut storage = storage();
        let [founder, core, edge, other] = [1, 2, 3, 4].map(|byte| Signer::new(&[byte; 32]));
        let network = founder.key();
        let grant = |by: &Signer, name: &str, role, to: &Signer| {
            Grant::issue(by, network, name.parse().unwrap(), role, to.key(), 1)
        };
        let first = grant(&founder, "founder", Role::Core, &founder);
        let second = grant(&founder, "core", Role::Core, &core);
        let mut directory = Directory::load(network, &storage).unwrap();
        directory.merge(Member::new(first.clone()), &mut storage);

        let of_edge = vec![first.clone(), second.clone(), grant(&core, "edge", Role::Edge, &edge)];
        assert!(directory.authenticate(edge.key(), &of_edge, &mut storage).is_ok());
        assert_eq!(directory.authenticate(other.key(), &of_edge, &mut storage), Err(AuthError::Unknown));

        let by_edge = [of_edge.clone(), vec![grant(&edge, "other", Role::Edge, &other)]].concat();
        let forged = vec![first.clone(), grant(&other, "other", Role::Edge, &other)];
        let by_revoked = vec![first, second.clone(), grant(&core, "other", Role::Edge, &other)];
        directory.merge(Member { revoked_through: 1, ..Member::new(second) }, &mut storage);
        for chain in [by_edge, forged, by_revoked] {
            assert_eq!(directory.authenticate(other.key(), &chain, &mut storage), Err(AuthError::Unknown));
        }
        assert!(directory.authenticate(edge.key(), &of_edge, &mut storage).is_ok(), "those admitted before stay");
    }
}
