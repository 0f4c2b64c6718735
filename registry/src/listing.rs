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
/// Every provider has a producer of this topic. So that three cores do not hold them all, each is kept at the roots of
/// its provider's name, which it gives as a predicate.
pub const HEALTH_TOPIC: &str = "$health";
pub const OWNER_PREDICATE: &str = "provider";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub service: ServiceName,
    pub offer: Offer,
    /// What it was announced as when it gave items that it still has. A circuit may want those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former: Vec<Description>,
    /// The topics of still older descriptions, which match whatever the predicates.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_topics: BTreeSet<Topic>,
    /// The `allow` that still covers its older items, though the offer has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_allow: Option<BTreeSet<ProviderName>>,
    /// When its provider made it. A service that is forgotten and announced again gets a new time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub born: Option<Time>,
    pub ended: bool,
    /// Its time is up, and it is listed only for circuits that missed it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overdue: bool,
    /// The core that its provider would have merge its queries' partial results.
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

    /// Its predicates, the former ones too.
    pub(crate) fn ranks(&self) -> impl Iterator<Item = (&str, Rank)> {
        self.descriptions().flat_map(|it| &it.predicates).map(|(key, value)| (key.as_str(), Rank::of(value)))
    }

    /// Whether it can match a query whatever its conditions.
    pub(crate) fn is_blurred(&self) -> bool {
        !self.former_topics.is_empty()
    }

    /// The first levels of its topics, which decide its roots.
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
    /// A watch also gives a match again whenever its provider comes back within reach.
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
