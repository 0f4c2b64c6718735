//! What a service announces about itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hourglass_model::{Predicates, ProviderName, Topic};
use serde::{Deserialize, Serialize};

use crate::flow::Selection;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServiceRole {
    #[default]
    Producer,
    Operator,
    Store,
    /// A running circuit, as listed under the control topic.
    Circuit,
    /// The definition of a view.
    View,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub role: ServiceRole,
    pub description: Description,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    #[serde(default, skip_serializing_if = "Predicates::is_empty")]
    pub qos: Predicates,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow: Option<BTreeSet<ProviderName>>,
    /// The unit of each field that has one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub units: BTreeMap<String, String>,
}

impl Offer {
    /// A service's own provider may always read it.
    pub fn allows(&self, manager: &ProviderName, own_provider: &ProviderName) -> bool {
        manager == own_provider || self.allow.as_ref().is_none_or(|allowed| allowed.contains(manager))
    }
}

/// What circuits find a service by.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub topics: Vec<Topic>,
    pub predicates: Predicates,
}

impl Description {
    pub fn fits(&self, selection: &Selection) -> bool {
        self.has_topic_of(selection) && selection.conditions.iter().all(|condition| condition.holds(&self.predicates))
    }

    pub(super) fn has_topic_of(&self, selection: &Selection) -> bool {
        selection.topic.as_ref().is_none_or(|filter| self.topics.iter().any(|topic| filter.matches(topic)))
    }
}

/// Marks a producer that a connector inside the node has announced by itself, as MQTT does for each topic.
///
/// The connector recognises its producers by their tags after a restart. An application's announcement removes the
/// tag, so a connector never takes an application's service for its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnerTag {
    /// The name of the connector.
    pub proxy: String,
    /// What the connector first made the service for, such as an MQTT topic.
    pub source: String,
    /// Whose share of the limit on tagged services this one counts against.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sender: Option<Arc<Account>>,
}

impl OwnerTag {
    /// A tag counts against the limit once for each KiB of its source, which is kept in memory.
    pub fn weight_of(source: &str) -> usize {
        source.len().div_ceil(1 << 10).max(1)
    }
}

/// A client can change its id at will, so tags are also counted by where the client connects from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub client: String,
    pub origin: String,
}

impl Account {
    /// For a sender that is its own origin.
    pub fn named(name: &str) -> Account {
        Account { client: name.to_owned(), origin: name.to_owned() }
    }
}

/// All that a connector needs to know of a service before it appends items.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    pub offer: Offer,
    pub time_field: Option<String>,
    /// `None` on an application's service.
    pub owner_tag: Option<OwnerTag>,
}
