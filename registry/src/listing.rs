//! What the registry holds, and what it can be asked.

use std::collections::BTreeSet;
use std::sync::Arc;

use hourglass_expr::{Condition, Probe, Rank};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, ProviderName, ServiceName, Topic, TopicFilter, Value};
use hourglass_services::flow::Selection;
use hourglass_services::layer::{Description, Offer};
use serde::{Deserialize, Serialize};

/// Running circuits are listed here. As in MQTT, no wildcard matches a topic that begins with `$`.
pub const CONTROL_TOPIC: &str = "$circuits";
pub const VIEW_TOPIC: &str = "$views";
/// Every provider has a producer of this topic. So that three cores do not hold all of those listings, each is kept at
/// the roots of its provider's name, which it gives in [`OWNER_PREDICATE`].
pub const HEALTH_TOPIC: &str = "$health";
pub const OWNER_PREDICATE: &str = "provider";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub service: ServiceName,
    pub offer: Offer,
    /// Earlier descriptions under which the service produced items that it still holds. A circuit may want those items.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former: Vec<Description>,
    /// The topics of still older descriptions. Their predicates are not kept, so they match any condition.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_topics: BTreeSet<Topic>,
    /// The `allow` that still covers the service's older items, although the offer has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_allow: Option<BTreeSet<ProviderName>>,
    /// When the provider created the service. A service that is deleted and announced again gets a new time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub born: Option<Time>,
    pub ended: bool,
    /// The service is due to be deleted, and stays listed only for the circuits that missed it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overdue: bool,
    /// The core that should merge the partial results of queries at the service's provider.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<ProviderName>,
}

impl Listing {
    pub fn new(service: ServiceName, offer: Offer) -> Listing {
        Listing {
            service,
            offer,
            former: Vec::new(),
            former_topics: BTreeSet::new(),
            former_allow: None,
            born: None,
            ended: false,
            overdue: false,
            parent: None,
        }
    }

    fn formerly_fitted(&self, selection: &Selection) -> bool {
        let is_wanted = |topic| selection.topic.as_ref().is_none_or(|filter| filter.matches(topic));
        self.former.iter().any(|former| former.fits(selection)) || self.former_topics.iter().any(is_wanted)
    }

    fn descriptions(&self) -> impl Iterator<Item = &Description> {
        std::iter::once(&self.offer.description).chain(&self.former)
    }

    pub(crate) fn topics(&self) -> impl Iterator<Item = &Topic> {
        self.descriptions().flat_map(|description| &description.topics).chain(&self.former_topics)
    }

    /// The listing's predicates, including the former ones.
    pub(crate) fn ranks(&self) -> impl Iterator<Item = (&str, Rank)> {
        self.descriptions().flat_map(|it| &it.predicates).map(|(key, value)| (key.as_str(), Rank::of(value)))
    }

    /// Whether the listing can match a query regardless of the query's conditions.
    pub(crate) fn has_unknown_predicates(&self) -> bool {
        !self.former_topics.is_empty()
    }

    /// The first levels of the listing's topics, which decide its roots.
    pub(crate) fn shards(&self) -> BTreeSet<&str> {
        self.topics().map(|topic| self.shard_of(topic)).collect()
    }

    fn shard_of<'a>(&'a self, topic: &'a Topic) -> &'a str {
        match self.offer.description.predicates.get(OWNER_PREDICATE) {
            Some(Value::Text(owner)) if topic.as_str() == HEALTH_TOPIC => owner,
            _ => topic.first_level(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub provider: ProviderName,
    pub listing: Arc<Listing>,
    pub reachable: bool,
    pub edge: bool,
}

impl Found {
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { provider: self.provider.clone(), service: self.listing.service.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Query {
    pub selection: Selection,
    pub provider: Option<ProviderName>,
    pub service: Option<ServiceName>,
    /// Also match by what a service was formerly announced as.
    pub former: bool,
    /// For a watch: report a match again whenever its provider becomes reachable again.
    pub returns: bool,
}

impl Query {
    /// `None` if a match could be under any topic.
    pub(crate) fn shard(&self) -> Option<&str> {
        self.selection.topic.as_ref().and_then(TopicFilter::first_level).filter(|level| *level != HEALTH_TOPIC)
    }

    pub(crate) fn probe(&self) -> Probe {
        Probe::AllOf(self.selection.conditions.iter().map(Condition::probe).collect())
    }

    pub(crate) fn matches(&self, provider: &ProviderName, listing: &Listing) -> bool {
        self.provider.as_ref().is_none_or(|wanted| wanted == provider)
            && self.service.as_ref().is_none_or(|wanted| *wanted == listing.service)
            && (self.selection.topic.is_some() || !listing.topics().any(Topic::is_reserved))
            && (listing.offer.description.fits(&self.selection)
                || (self.former && listing.formerly_fitted(&self.selection)))
    }
}
