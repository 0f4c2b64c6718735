//! The services that have a [`OwnerTag`], and how much of the limit on them each sender has used.

use std::collections::BTreeMap;
use std::sync::Arc;

use hourglass_model::ServiceName;
use hourglass_model::shares::Shares;

use super::{Account, OwnerTag};

#[derive(Default)]
pub(super) struct TagQuota {
    /// Each with its sender and its weight.
    services: BTreeMap<ServiceName, (Arc<Account>, usize)>,
    by_client: Shares<String>,
    by_origin: Shares<String>,
}

impl TagQuota {
    /// Notes a service's tag, or that it has none.
    pub(super) fn set(&mut self, name: &ServiceName, tag: Option<&OwnerTag>) {
        if let Some((sender, weight)) = self.services.remove(name) {
            self.by_client.remove(&sender.client, weight);
            self.by_origin.remove(&sender.origin, weight);
        }
        if let Some(tag) = tag {
            let (sender, weight) = (tag.sender.clone().unwrap_or_default(), OwnerTag::weight_of(&tag.source));
            self.by_client.add(sender.client.clone(), weight);
            self.by_origin.add(sender.origin.clone(), weight);
            self.services.insert(name.clone(), (sender, weight));
        }
    }

    /// One client gets seven eighths. One origin gets a sixteenth more, so that a client leaves some for its neighbours.
    pub(super) fn has_room_for(&self, tag: &OwnerTag, limit: usize) -> bool {
        let (sender, weight) = (tag.sender.clone().unwrap_or_default(), OwnerTag::weight_of(&tag.source));
        let leaves_a_sixteenth = self.by_origin.total() + weight <= limit - limit / 16;
        self.by_client.has_room(&sender.client, weight, limit)
            && (leaves_a_sixteenth || self.by_origin.has_room(&sender.origin, weight, limit))
    }

    pub(super) fn total(&self) -> usize {
        self.by_client.total()
    }

    /// The client that has the most, or its origin if most of that origin's tags are other clients'.
    pub(super) fn largest_holder(&self) -> Option<(&String, usize)> {
        let (client, origin) = self.by_client.largest().zip(self.by_origin.largest())?;
        Some(if 2 * client.1 > origin.1 { client } else { origin })
    }

    pub(super) fn weights(&self) -> impl Iterator<Item = (&ServiceName, usize)> {
        self.services.iter().map(|(name, (_, weight))| (name, *weight))
    }

    pub(super) fn contains(&self, name: &ServiceName) -> bool {
        self.services.contains_key(name)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &ServiceName> {
        self.services.keys()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_topic_counts_as_several_until_its_tag_is_removed() {
        let tag = |sender: &str, bytes| OwnerTag {
            proxy: "mqtt".into(),
            source: "x".repeat(bytes),
            sender: Some(Account { client: sender.into(), origin: "here".into() }.into()),
        };
        let (mut quota, name) = (TagQuota::default(), "long".parse().unwrap());
        (0..2).for_each(|_| quota.set(&name, Some(&tag("greedy", 14 << 10))));
        assert!(!quota.has_room_for(&tag("greedy", 1), 16) && quota.has_room_for(&tag("other", 1), 16));
        quota.set(&name, None);
        assert!(!quota.contains(&name) && quota.has_room_for(&tag("greedy", 1), 16));
    }
}
