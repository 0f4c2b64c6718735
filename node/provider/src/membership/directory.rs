//! What this provider knows of the members. A core knows them all; an edge knows the cores, and who was revoked.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::ProviderName;
use hourglass_model::codec::Garbled;
use hourglass_services::layer::OwedFlows;
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use super::revocations::short_hash;
use super::{Grant, Revocations, Subject};
use crate::seam::PublicKey;
use crate::settings::Role;

/// Each part only ever rises, so two records of a member merge the same way everywhere, in any order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) grant: Grant,
    /// Grants up to this version are revoked.
    pub(crate) revoked_through: u64,
    /// What it still owed when it was last revoked, if it could say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) owed: Option<OwedFlows>,
    pub(crate) whereabouts: Whereabouts,
}

/// A core's own word on where it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Whereabouts {
    pub(crate) version: u64,
    pub(crate) advertised: Vec<String>,
    pub(crate) aliases: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) parent: Option<ProviderName>,
}

impl Member {
    pub(crate) fn new(grant: Grant) -> Member {
        Member { grant, revoked_through: 0, owed: None, whereabouts: Whereabouts::default() }
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.revoked_through >= self.grant.version
    }

    pub(crate) fn is_live_core(&self) -> bool {
        self.grant.role == Role::Core && !self.is_revoked()
    }

    /// An edge that was once revoked stays of concern, so that other edges also hear when it is invited back.
    pub(crate) fn concerns_edges(&self) -> bool {
        self.grant.role == Role::Core || self.revoked_through > 0
    }
}

/// Why a peer is not let in, in words for its owner.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Stranger {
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
    /// The few that [concern edges](Member::concerns_edges).
    notable: BTreeSet<ProviderName>,
    /// Those whose record has changed, with the record as it was.
    changed: BTreeMap<ProviderName, Option<Member>>,
    /// Those that are revoked or have a new key, which a core has yet to put its own signature to.
    unsigned: BTreeSet<ProviderName>,
    pub(crate) revocations: Revocations,
}

impl Directory {
    pub(crate) fn load(network: PublicKey, storage: &Storage) -> Result<Directory, Garbled> {
        let members =
            Table::Member.all::<Member>(storage)?.into_iter().map(|member| (member.grant.name.clone(), member));
        let members = BTreeMap::from_iter(members);
        let notable = members.iter().filter(|(_, it)| it.concerns_edges()).map(|(name, _)| name.clone()).collect();
        let unsigned = members.iter().filter(|(_, it)| it.revoked_through > 0).map(|(name, _)| name.clone()).collect();
        let revocations = Revocations::load(network, storage)?;
        Ok(Directory { network, members, notable, changed: BTreeMap::new(), unsigned, revocations })
    }

    pub(crate) fn get(&self, name: &ProviderName) -> Option<&Member> {
        self.members.get(name)
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.values()
    }

    pub(crate) fn concerning_edges(&self) -> impl Iterator<Item = &Member> {
        self.notable.iter().filter_map(|name| self.get(name)).filter(|member| member.concerns_edges())
    }

    pub(crate) fn cores(&self) -> impl Iterator<Item = &Member> {
        self.concerning_edges().filter(|member| member.is_live_core())
    }

    pub(crate) fn is_revoked(&self, name: &ProviderName) -> bool {
        self.get(name).is_some_and(Member::is_revoked)
    }

    pub(crate) fn merge(&mut self, heard: Member, storage: &mut Storage) {
        let name = heard.grant.name.clone();
        let known = self.members.get(&name);
        let merged = known.map_or(heard.clone(), |known| {
            let newer = std::cmp::max_by_key(known, &heard, |member| (member.grant.version, member.grant.key));
            let same_key = [known, &heard].into_iter().filter(|member| member.grant.key == newer.grant.key);
            let last_revoked = std::cmp::max_by_key(known, &heard, |member| (member.revoked_through, &member.owed));
            Member {
                grant: newer.grant.clone(),
                revoked_through: last_revoked.revoked_through,
                owed: last_revoked.owed.clone(),
                whereabouts: same_key.map(|member| member.whereabouts.clone()).max().unwrap_or_default(),
            }
        });
        if known != Some(&merged) {
            if merged.revoked_through > 0 || known.is_some_and(|known| known.grant.key != merged.grant.key) {
                self.unsigned.insert(name.clone());
            }
            Table::Member.put(storage, name.as_str(), &merged);
            self.notable.extend(merged.concerns_edges().then(|| name.clone()));
            let before = self.members.insert(name.clone(), merged);
            self.changed.entry(name).or_insert(before);
        }
    }

    /// A new edge is not news to pass on. The sender tells every core, and one that it cannot reach learns of the edge
    /// from the edge's own chain. If all passed it on, each join would cost the square of the cores.
    pub(crate) fn merge_from_core(&mut self, heard: Member, storage: &mut Storage) {
        let (name, is_new_edge) =
            (heard.grant.name.clone(), !heard.concerns_edges() && self.get(&heard.grant.name).is_none());
        self.merge(heard, storage);
        if is_new_edge {
            self.changed.remove(&name);
        }
    }

    pub(crate) fn take_changed(&mut self) -> BTreeMap<ProviderName, Option<Member>> {
        std::mem::take(&mut self.changed)
    }

    pub(crate) fn take_unsigned(&mut self) -> Vec<Subject> {
        let members = std::mem::take(&mut self.unsigned).into_iter().map(|name| &self.members[&name]);
        members.map(|it| Subject::Member { grant: it.grant.clone(), revoked_through: it.revoked_through }).collect()
    }

    /// The same at two providers that know of the same revocations of members.
    pub(crate) fn digest_of_revoked(&self) -> u64 {
        let hash =
            |it: &Member| short_hash(&[&it.revoked_through.to_le_bytes(), it.grant.name.as_str().as_bytes()].concat());
        self.concerning_edges().filter(|member| member.revoked_through > 0).fold(0, |all, member| all ^ hash(member))
    }

    /// Learns what a chain of grants proves, and gives the member that it ends in if `key` is that member's.
    ///
    /// A grant counts only if the core that signed it is still a member, so a revoked core can admit nobody.
    pub(crate) fn authenticate(
        &mut self,
        key: PublicKey,
        chain: &[Grant],
        storage: &mut Storage,
    ) -> Result<&Member, Stranger> {
        let own = chain.last().filter(|own| own.key == key).ok_or(Stranger::Unknown)?;
        for (issuer, grant) in chain.iter().zip(&chain[1..]) {
            let is_news = self.get(&grant.name).is_none_or(|known| known.grant.version < grant.version);
            let may_issue =
                self.get(&issuer.name).is_some_and(|known| known.is_live_core() && known.grant.key == issuer.key);
            if is_news && may_issue && grant.is_signed_by(issuer.key, self.network) {
                self.merge(Member::new(grant.clone()), storage);
            }
        }
        match self.get(&own.name) {
            Some(member) if member.grant.key != key && member.grant.version >= own.version => {
                Err(Stranger::Replaced(own.name.clone()))
            }
            Some(member) if member.grant.key == key && member.is_revoked() => Err(Stranger::Revoked(own.name.clone())),
            Some(member) if member.grant.key == key => Ok(member),
            _ => Err(Stranger::Unknown),
        }
    }

    /// Higher than any that this name has had. The wall clock settles it between cores that have not heard of each other's.
    pub(crate) fn next_version(&self, name: &ProviderName, unix_seconds: u64) -> u64 {
        self.get(name)
            .map_or(0, |known| known.grant.version.max(known.revoked_through))
            .saturating_add(1)
            .max(unix_seconds)
    }
}

#[cfg(test)]
mod tests {
    use hourglass_storage::StorageOptions;
    use hourglass_storage::memory_disk::MemoryDisk;

    use super::*;
    use crate::membership::Signer;

    #[test]
    fn a_chain_admits_a_member_never_heard_of_unless_its_issuer_is_revoked_or_no_core() {
        let options = StorageOptions { segment_bytes: 1 << 16, checkpoint_bytes: 1 << 20, block_bytes: 4096 };
        let (mut storage, _) = Storage::open(Box::new(MemoryDisk::new()), options, 1).unwrap();
        let [founder, core, edge, other] = [1, 2, 3, 4].map(|byte| Signer::new(&[byte; 32]));
        let network = founder.key();
        let grant = |by: &Signer, name: &str, role, to: &Signer| {
            Grant::issue(by, network, name.parse().unwrap(), role, to.key(), 1)
        };
        let (first, second) =
            (grant(&founder, "founder", Role::Core, &founder), grant(&founder, "core", Role::Core, &core));
        let mut directory = Directory::load(network, &storage).unwrap();
        directory.merge(Member::new(first.clone()), &mut storage);

        let of_edge = vec![first.clone(), second.clone(), grant(&core, "edge", Role::Edge, &edge)];
        assert!(directory.authenticate(edge.key(), &of_edge, &mut storage).is_ok());
        assert_eq!(directory.authenticate(other.key(), &of_edge, &mut storage), Err(Stranger::Unknown));

        let by_edge = [of_edge.clone(), vec![grant(&edge, "other", Role::Edge, &other)]].concat();
        let forged = vec![first.clone(), grant(&other, "other", Role::Edge, &other)];
        let by_revoked = vec![first, second.clone(), grant(&core, "other", Role::Edge, &other)];
        directory.merge(Member { revoked_through: 1, ..Member::new(second) }, &mut storage);
        for chain in [by_edge, forged, by_revoked] {
            assert_eq!(directory.authenticate(other.key(), &chain, &mut storage), Err(Stranger::Unknown));
        }
        assert!(directory.authenticate(edge.key(), &of_edge, &mut storage).is_ok(), "those admitted before stay");
    }
}
