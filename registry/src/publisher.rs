//! The agent's job for listings: it keeps each client's listings at their roots, as listings and cores come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hourglass_model::{ProviderName, ServiceName};

use crate::listing::Listing;
use crate::message::Body;
use crate::outbox::Outbox;
use crate::ring::Ring;

#[derive(Default)]
pub(crate) struct Publisher {
    /// The providers that this core is the agent of: itself, and the edges that are linked to it.
    clients: BTreeMap<ProviderName, Client>,
}

#[derive(Default)]
struct Client {
    listings: BTreeMap<ServiceName, Arc<Listing>>,
    /// The client has sent all of its listings, so any other listing of it that a root holds is stale.
    is_complete: bool,
}

/// For each root, the listings of one owner to put and to remove.
#[derive(Default)]
struct Changes(BTreeMap<ProviderName, (Vec<Arc<Listing>>, Vec<ServiceName>)>);

impl Publisher {
    /// Starts from no listings, even if the client was known.
    pub(crate) fn add_client(&mut self, client: ProviderName) {
        self.clients.insert(client, Client::default());
    }

    /// The roots keep the client's listings.
    pub(crate) fn remove_client(&mut self, client: &ProviderName) {
        self.clients.remove(client);
    }

    pub(crate) fn has_client(&self, client: &ProviderName) -> bool {
        self.clients.contains_key(client)
    }

    pub(crate) fn clients(&self) -> impl ExactSizeIterator<Item = &ProviderName> {
        self.clients.keys()
    }

    pub(crate) fn publish(
        &mut self,
        owner: &ProviderName,
        put: Vec<Arc<Listing>>,
        remove: &[ServiceName],
        ring: &Ring,
        outbox: &mut Outbox,
    ) {
        let client = self.clients.get_mut(owner).expect("only a client publishes");
        let mut changes = Changes::default();
        for old in remove.iter().filter_map(|service| client.listings.remove(service)) {
            changes.remove(ring.roots_of(&old), &old);
        }
        for listing in put {
            let roots = ring.roots_of(&listing);
            if let Some(old) = client.listings.insert(listing.service.clone(), listing.clone()) {
                changes.remove(ring.roots_of(&old).difference(&roots).copied(), &old);
            }
            changes.put(roots, &listing);
        }
        changes.send(owner, outbox);
    }

    /// Takes a client's statement that it has sent all of its listings, and has every core drop any others.
    pub(crate) fn on_complete(&mut self, owner: &ProviderName, ring: &Ring, outbox: &mut Outbox) {
        self.clients.get_mut(owner).expect("only a client publishes").is_complete = true;
        self.prune(owner, &Ring::default(), ring, outbox);
    }

    /// Moves a client's listings from their roots in `before` to their roots in `ring`.
    pub(crate) fn move_listings(&self, owner: &ProviderName, before: &Ring, ring: &Ring, outbox: &mut Outbox) {
        let mut changes = Changes::default();
        for listing in self.clients[owner].listings.values() {
            let old = before.roots_of(listing);
            let new = ring.roots_of(listing);
            changes.put(new.difference(&old).copied(), listing);
            changes.remove(old.difference(&new).copied().filter(|root| ring.contains(root)), listing);
        }
        changes.send(owner, outbox);
        self.prune(owner, before, ring, outbox);
    }

    /// Tells each core that is not in `already_told` exactly which of a client's listings it should hold.
    fn prune(&self, owner: &ProviderName, already_told: &Ring, ring: &Ring, outbox: &mut Outbox) {
        let client = &self.clients[owner];
        if !client.is_complete {
            return;
        }
        let untold = ring.cores().filter(|core| !already_told.contains(core));
        let mut kept: BTreeMap<&ProviderName, BTreeSet<_>> = untold.map(|core| (core, BTreeSet::new())).collect();
        for listing in client.listings.values() {
            for root in ring.roots_of(listing) {
                if let Some(services) = kept.get_mut(root) {
                    services.insert(listing.service.clone());
                }
            }
        }
        for (core, services) in kept {
            outbox.send_to_core(core, Body::Keep { owner: owner.clone(), services });
        }
    }
}

impl Changes {
    fn put<'a>(&mut self, roots: impl IntoIterator<Item = &'a ProviderName>, listing: &Arc<Listing>) {
        for root in roots {
            let (put, _) = self.0.entry(root.clone()).or_default();
            put.push(listing.clone());
        }
    }

    fn remove<'a>(&mut self, roots: impl IntoIterator<Item = &'a ProviderName>, listing: &Listing) {
        for root in roots {
            let (_, remove) = self.0.entry(root.clone()).or_default();
            remove.push(listing.service.clone());
        }
    }

    fn send(self, owner: &ProviderName, outbox: &mut Outbox) {
        for (root, (put, remove)) in self.0 {
            for body in Body::publications(owner, put, remove) {
                outbox.send_to_core(&root, body);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{listing, name, outbox, ring, sent};

    #[test]
    fn a_new_core_is_told_to_drop_stale_listings_only_once_the_client_has_sent_all_of_its_own() {
        let edge = name("edge");
        let mut outbox = outbox();
        let mut publisher = Publisher::default();
        publisher.add_client(edge.clone());
        publisher.publish(&edge, vec![listing("meter")], &[], &ring(&["a"]), &mut outbox);
        assert!(matches!(&sent(&mut outbox)[..], [(to, Body::Publish { .. })] if to == "a"));

        publisher.move_listings(&edge, &ring(&["a"]), &ring(&["a", "b"]), &mut outbox);
        assert!(matches!(&sent(&mut outbox)[..], [(to, Body::Publish { .. })] if to == "b"));

        publisher.on_complete(&edge, &ring(&["a", "b"]), &mut outbox);
        assert!(matches!(&sent(&mut outbox)[..], [(_, Body::Keep { .. }), (_, Body::Keep { .. })]));
        publisher.move_listings(&edge, &ring(&["a", "b"]), &ring(&["a", "b", "c"]), &mut outbox);
        assert!(matches!(&sent(&mut outbox)[..], [(_, Body::Publish { .. }), (to, Body::Keep { .. })] if to == "c"));
    }
}
