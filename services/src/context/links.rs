//! The providers that this one is linked to, and since when.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;

/// Long enough for an announcement to reach the registry, and for the circuits that watch it to open their flows.
pub(crate) const TIME_TO_BE_ASKED: Duration = Duration::from_secs(3);

/// A provider always counts as linked to itself.
pub(crate) struct Links {
    me: ProviderName,
    linked_since: BTreeMap<ProviderName, Time>,
}

impl Links {
    pub(super) fn new(me: ProviderName, now: Time) -> Links {
        Links { linked_since: BTreeMap::from([(me.clone(), now)]), me }
    }

    pub(crate) fn add(&mut self, peer: &ProviderName, now: Time) {
        self.linked_since.insert(peer.clone(), now);
    }

    /// Returns whether the peer was linked.
    pub(crate) fn remove(&mut self, peer: &ProviderName) -> bool {
        self.linked_since.remove(peer).is_some()
    }

    pub(crate) fn linked_since(&self, peer: &ProviderName) -> Option<Time> {
        self.linked_since.get(peer).copied()
    }

    pub(crate) fn contains(&self, peer: &ProviderName) -> bool {
        self.linked_since.contains_key(peer)
    }

    pub(crate) fn has_other_peer(&self) -> bool {
        self.linked_since.len() > 1
    }

    /// The other providers that have been linked for long enough to have opened their flows.
    pub(crate) fn established(&self, now: Time) -> impl Iterator<Item = &ProviderName> {
        let others = self.linked_since.iter().filter(|(peer, _)| **peer != self.me);
        others.filter(move |(_, since)| now.since(**since) >= TIME_TO_BE_ASKED).map(|(peer, _)| peer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_established_only_once_it_has_had_time_to_open_its_flows() {
        let [me, peer] = ["me", "peer"].map(|name| name.parse::<ProviderName>().unwrap());
        let mut links = Links::new(me.clone(), Time::ZERO);
        assert!(links.contains(&me) && !links.has_other_peer());
        links.add(&peer, Time::ZERO);
        assert_eq!(links.established(Time::ZERO).count(), 0);
        assert_eq!(Vec::from_iter(links.established(Time::ZERO + TIME_TO_BE_ASKED)), [&peer]);
        assert!(links.remove(&peer) && !links.remove(&peer));
    }
}
