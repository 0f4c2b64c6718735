//! Who this provider is, and who else belongs to its network.
//!
//! A network is named by its founder's key. A member holds a chain of grants from that key down to its own, each signed
//! by a core, so any core can admit it without having heard of it. Cores trust each other, and gossip what they know.
//! A grant never expires; a later grant for the same name replaces it, and a revocation ends it.

mod admission;
mod directory;
mod grant;
mod identity;
mod invite;
mod revocations;
mod revoking;

use std::collections::BTreeMap;

use bytes::Bytes;
use hourglass_circuit_manager::Network;
use hourglass_model::ProviderName;
use hourglass_model::codec::Corrupt;
use hourglass_storage::Storage;

pub(crate) use self::admission::Joined;
use self::directory::Location;
pub(crate) use self::directory::{AuthError, Directory, Member};
pub use self::grant::public_key;
pub(crate) use self::grant::{Grant, Signer, verify};
pub(crate) use self::identity::Identity;
pub(crate) use self::invite::Secret;
pub use self::invite::{Invite, InviteError};
use self::revocations::Revocations;
pub(crate) use self::revocations::{Digests, Revocation, Subject};
pub(crate) use self::revoking::REVOCATIONS_PER_MESSAGE;
use crate::api::{Problem, ProblemKind};
use crate::driver::PublicKey;
use crate::settings::{Addresses, Role};

/// What a provider knows about itself before it reads the list of members.
#[derive(Clone)]
pub(crate) struct Profile {
    pub(crate) identity: Identity,
    pub(crate) signer: Signer,
    pub(crate) addresses: Addresses,
    pub(crate) parent: Option<ProviderName>,
    /// Drawn at random on each start, to tell two running copies of one provider apart.
    pub(crate) instance: u64,
}

/// Owns this provider's identity, the list of members and the signed revocations. It sends nothing itself: after a
/// change, the caller passes on what [`take_changed`](Self::take_changed) and
/// [`sign_revocations`](Self::sign_revocations) return.
pub(crate) struct Membership {
    identity: Identity,
    signer: Signer,
    addresses: Addresses,
    parent: Option<ProviderName>,
    instance: u64,
    directory: Directory,
    revocations: Revocations,
}

impl Membership {
    pub(crate) fn load(profile: Profile, storage: &Storage) -> Result<Membership, Corrupt> {
        let Profile { identity, signer, addresses, parent, instance } = profile;
        let directory = Directory::load(identity.network, storage)?;
        let revocations = Revocations::load(identity.network, storage)?;
        Ok(Membership { identity, signer, addresses, parent, instance, directory, revocations })
    }

    pub(crate) fn name(&self) -> &ProviderName {
        &self.identity.name
    }

    pub(crate) fn role(&self) -> Role {
        self.identity.role
    }

    pub(crate) fn is_core(&self) -> bool {
        self.identity.role == Role::Core
    }

    pub(crate) fn key(&self) -> PublicKey {
        self.signer.key()
    }

    /// The founder's key, which names the network.
    pub(crate) fn network(&self) -> PublicKey {
        self.identity.network
    }

    pub(crate) fn instance(&self) -> u64 {
        self.instance
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(crate) fn directory(&self) -> &Directory {
        &self.directory
    }

    pub(crate) fn advertised_addresses(&self) -> &[String] {
        &self.addresses.advertised
    }

    /// False while this provider has an invite that no core has accepted yet.
    pub(crate) fn has_joined(&self) -> bool {
        self.identity.pending_invite().is_none()
    }

    /// The core that this edge is linked to, or was last linked to.
    pub(crate) fn home_name(&self) -> Option<&ProviderName> {
        self.identity.home.as_ref()
    }

    pub(crate) fn home_member(&self) -> Option<&Member> {
        self.directory.get(self.home_name()?)
    }

    pub(crate) fn set_home(&mut self, home: ProviderName, storage: &mut Storage) {
        self.identity.home = Some(home);
        self.identity.save(storage);
    }

    /// The key of the configured parent, if that is a core. An edge prefers its parent as its home, because its partial
    /// results go there anyway.
    pub(crate) fn parent_key(&self) -> Option<PublicKey> {
        let parent = self.directory.get(self.parent.as_ref()?)?;
        parent.is_live_core().then_some(parent.grant.key)
    }

    pub(crate) fn other_cores(&self) -> impl Iterator<Item = &Member> {
        self.directory.cores().filter(|core| core.grant.name != self.identity.name)
    }

    /// The other cores with their addresses. The invite's addresses stand in until its issuer has advertised any.
    pub(crate) fn addresses_of_other_cores(&self) -> Vec<(PublicKey, Vec<String>)> {
        let with_addresses = |core: &Member| match &self.identity.issuer {
            Some(issuer) if issuer.0 == core.grant.key && core.location.advertised.is_empty() => issuer.clone(),
            _ => (core.grant.key, core.location.advertised.clone()),
        };
        self.other_cores().map(with_addresses).collect()
    }

    /// Saves the identity, and adds the members in its chain of grants to the directory.
    pub(crate) fn save_identity(&mut self, storage: &mut Storage) {
        self.identity.save(storage);
        for grant in &self.identity.chain {
            self.directory.merge(Member::new(grant.clone()), storage);
        }
    }

    /// Puts this core's addresses and parent in its own record. Only a core itself sets those, and it raises the
    /// version so that they replace whatever it published before a restore.
    pub(crate) fn publish_location(&mut self, storage: &mut Storage) {
        let own = self.directory.get(self.name()).filter(|own| self.is_core() && own.grant.key == self.key());
        let Some(own) = own.cloned() else { return };
        let mut location = Location {
            version: own.location.version,
            advertised: self.addresses.advertised.clone(),
            aliases: self.addresses.aliases.clone(),
            parent: self.parent.clone(),
        };
        if location != own.location {
            location.version = location.version.saturating_add(1);
            self.directory.merge(Member { location, ..own }, storage);
        }
    }

    /// Merges the records that a core has sent.
    pub(crate) fn on_members(&mut self, members: Vec<Member>, storage: &mut Storage) {
        for member in members {
            self.directory.merge_from_core(member, storage);
        }
        self.publish_location(storage);
    }

    /// The members whose record has changed since the last call, each with its earlier record.
    pub(crate) fn take_changed(&mut self) -> BTreeMap<ProviderName, Option<Member>> {
        self.directory.take_changed()
    }

    /// Checks that this provider may invite or revoke `name`. `verb` says which, for the error message.
    fn check_authority(&self, name: &ProviderName, verb: &str) -> Result<(), Problem> {
        self.check_is_core(verb)?;
        if !self.has_joined() {
            return Err(ProblemKind::Unavailable
                .because("this core has not yet been admitted to its network; try again once it has"));
        }
        if name == self.name() {
            return Err(
                ProblemKind::Conflict.because(format!("`{name}` is this core itself; {verb} it on another core"))
            );
        }
        Ok(())
    }

    pub(crate) fn check_is_core(&self, verb: &str) -> Result<(), Problem> {
        if self.is_core() {
            return Ok(());
        }
        let detail = format!("`{}` is an edge, and only a core may {verb}; run this on a core", self.name());
        Err(ProblemKind::Forbidden.because(detail))
    }

    pub(crate) fn check_is_member(&self, name: &ProviderName) -> Result<(), Problem> {
        if self.directory.is_member(name) {
            return Ok(());
        }
        Err(ProblemKind::NotFound
            .because(format!("`{name}` is no member of this network; `hourglass status` lists this core's peers")))
    }
}

impl Network for Membership {
    /// An advertised address wins over an alias, since every machine has a loopback address.
    fn provider_at(&self, address: &str) -> Option<ProviderName> {
        let among = |addresses: &[String]| addresses.iter().any(|known| known.eq_ignore_ascii_case(address));
        if among(&self.addresses.advertised) || among(&self.addresses.aliases) {
            return Some(self.identity.name.clone());
        }
        let advertiser = self.directory.cores().find(|core| among(&core.location.advertised));
        let core = advertiser.or_else(|| self.directory.cores().find(|core| among(&core.location.aliases)));
        core.map(|core| core.grant.name.clone())
    }

    fn is_core(&self, provider: &ProviderName) -> bool {
        self.directory.has_core_role(provider)
    }

    fn is_revoked(&self, provider: &ProviderName) -> bool {
        self.directory.is_revoked(provider)
    }

    fn cores(&self) -> Vec<ProviderName> {
        self.directory.cores().map(|core| core.grant.name.clone()).collect()
    }

    fn parent_of(&self, core: &ProviderName) -> Option<ProviderName> {
        self.directory.get(core)?.location.parent.clone()
    }

    fn home(&self) -> Option<ProviderName> {
        self.identity.home.clone()
    }

    fn sign(&self, bytes: &[u8]) -> Bytes {
        self.signer.sign(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{founder, name, storage};

    #[test]
    fn a_core_replaces_an_older_location_of_its_own_that_a_peer_remembers() {
        let mut storage = storage();
        let mut core = founder("core", &mut storage);
        let own = core.directory.get(&name("core")).unwrap().clone();
        let before_restore = Location { version: 7, advertised: vec!["old:1".into()], ..Location::default() };

        core.on_members(vec![Member { location: before_restore, ..own }], &mut storage);

        assert_eq!(core.directory.get(&name("core")).unwrap().location.version, 8);
        assert_eq!(core.provider_at("old:1"), None);
        assert_eq!(core.provider_at("CORE:16800"), Some(name("core")));
    }
}
