//! What the circuit manager is lent of the rest of the provider.

use bytes::Bytes;
use hourglass_circuit_manager::{Context, Manager, Network};
use hourglass_model::ProviderName;
use hourglass_model::time::Now;
use hourglass_registry::Registry;
use hourglass_services::layer::ServiceLayer;

use super::Node;
use crate::membership::{Directory, Identity, Signer};
use crate::settings::{Addresses, Role};

/// Who this provider is and whom it knows, apart from the rest so that its manager can be lent it.
pub(super) struct Surroundings {
    pub(super) identity: Identity,
    pub(super) signer: Signer,
    pub(super) addresses: Addresses,
    pub(super) directory: Directory,
}

impl Surroundings {
    pub(super) fn context<'a>(
        &'a self,
        now: Now,
        layer: &'a mut ServiceLayer,
        registry: &'a mut Registry,
    ) -> Context<'a> {
        Context { now, storage: layer.storage(), registry, network: self }
    }
}

impl Network for Surroundings {
    /// An advertised address wins over an alias, since every machine has a loopback address.
    fn provider_at(&self, address: &str) -> Option<ProviderName> {
        let among = |addresses: &[String]| addresses.iter().any(|known| known.eq_ignore_ascii_case(address));
        if among(&self.addresses.advertised) || among(&self.addresses.aliases) {
            return Some(self.identity.name.clone());
        }
        let advertiser = self.directory.cores().find(|core| among(&core.whereabouts.advertised));
        let core = advertiser.or_else(|| self.directory.cores().find(|core| among(&core.whereabouts.aliases)));
        core.map(|core| core.grant.name.clone())
    }

    fn is_core(&self, provider: &ProviderName) -> bool {
        self.directory.get(provider).is_some_and(|member| member.grant.role == Role::Core)
    }

    fn is_revoked(&self, provider: &ProviderName) -> bool {
        self.directory.is_revoked(provider)
    }

    fn cores(&self) -> Vec<ProviderName> {
        self.directory.cores().map(|core| core.grant.name.clone()).collect()
    }

    fn parent_of(&self, core: &ProviderName) -> Option<ProviderName> {
        self.directory.get(core)?.whereabouts.parent.clone()
    }

    fn home(&self) -> Option<ProviderName> {
        self.identity.home.clone()
    }

    fn sign(&self, claim: &[u8]) -> Bytes {
        self.signer.sign(claim)
    }
}

impl Node {
    pub(super) fn with_manager<T>(&mut self, call: impl FnOnce(&mut Manager, &mut Context<'_>) -> T) -> T {
        call(&mut self.manager, &mut self.around.context(self.now, &mut self.layer, &mut self.registry))
    }
}
