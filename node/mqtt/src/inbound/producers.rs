//! Which producer takes each MQTT topic's messages.
//!
//! - An application's service is never announced anew. One that is on just the right topic, and is all that the rule
//!   asks for, takes the messages as it stands.
//! - Two topics share a producer only if the rules say the same of both.
//! - Otherwise the topic's producer gets a second name, and the log says so.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hourglass_formats::{DecodeOptions, Format};
use hourglass_model::{ServiceName, excerpt};
use hourglass_provider::api::{OwnerTag, Problem, ServiceRole, Terms, request};
use hourglass_runtime::handle::ProviderHandle;
use tokio::time::Instant;

use super::Sender;
use super::message::{Refusal, RefusalKind};
use crate::rules::{Rule, TopicPlan};
use crate::{MqttConfig, retry_until_ok};

/// The ingress of the node's own clients. A bridge's ingress is its broker's address.
pub(crate) const SERVER_INGRESS: &str = "mqtt";
/// A topic that has been silent this long is out of use even if its sender is connected, as a bridge always is.
const IN_USE: Duration = Duration::from_secs(60 * 60);
/// The most senders that are tracked for one producer. Further senders keep it alive only with their messages.
const WATCHED_SENDERS: usize = 8;
/// How many leases are renewed at once. It is a fraction of the requests that the provider takes in one turn.
const RENEWED_AT_ONCE: usize = 64;

pub(super) struct Producers {
    provider: ProviderHandle,
    rules: Vec<Rule>,
    limits: DecodeOptions,
    max_routes: usize,
    /// How many routes there are, with a long topic counting as several.
    routes_weight: usize,
    /// A cache of routes, by ingress and topic. The provider checks the terms with each append, so an entry may be
    /// stale or be dropped.
    routes: HashMap<Arc<str>, HashMap<String, Arc<Route>>>,
    known: HashMap<ServiceName, Arc<Producer>>,
    in_use: HashMap<ServiceName, Use>,
}

pub(super) struct Producer {
    pub(super) name: ServiceName,
    pub(super) terms: Arc<Terms>,
}

pub(super) struct Route {
    pub(super) topic: String,
    pub(super) producer: Arc<Producer>,
    pub(super) format: Option<Format>,
    pub(super) columns: Vec<String>,
    pub(super) options: DecodeOptions,
    /// Kept only where the rule names a zone, to tell the two passes of its repeated hour apart.
    pub(super) recent_times: std::sync::Mutex<hourglass_formats::RecentTimes>,
}

#[derive(Default)]
struct Use {
    senders: Vec<Weak<Sender>>,
    /// `None` if the producer has had a message since the last renewal.
    silent_since: Option<Instant>,
}

impl Producers {
    pub(super) fn new(config: &MqttConfig, limits: &DecodeOptions, provider: ProviderHandle) -> Producers {
        Producers {
            provider,
            rules: config.rules.clone(),
            limits: limits.clone(),
            max_routes: config.max_topics.saturating_mul(2),
            routes_weight: 0,
            routes: HashMap::new(),
            known: HashMap::new(),
            in_use: HashMap::new(),
        }
    }

    /// Applies the current rules to the producers of earlier runs, since `allow` also covers the items that they still
    /// hold. A producer that no rule matches is left alone until its next message, so that starting without the config
    /// file exposes nothing.
    pub(super) async fn apply_rules(&self) {
        for (name, old) in retry_until_ok(|| terms_of(&self.provider, None)).await {
            let Some(owner_tag) = &old.owner_tag else { continue };
            let Some(plan) = TopicPlan::of(&self.rules, &owner_tag.source).ok().filter(|plan| plan.has_rule) else {
                continue;
            };
            let mut new = old.clone();
            if plan.names(&owner_tag.proxy, &owner_tag.source).any(|wanted| wanted == name) {
                new.offer = plan.offer;
                new.time_field = plan.time_field;
            } else if plan.offer.allow.is_some() {
                new.offer.allow = plan.offer.allow;
            }
            if new != old
                && let Err(problem) = self.restate(&name, new).await
            {
                tracing::warn!("MQTT: the service `{name}` cannot follow its changed rule: {problem}");
            }
        }
    }

    async fn restate(&self, name: &ServiceName, terms: Terms) -> Result<(), Problem> {
        self.provider.ask(request::ChangeTerms { name: name.clone(), terms }).await?;
        tracing::info!("MQTT: the service `{name}` is announced anew, since the [[mqtt.topic]] rules have changed");
        Ok(())
    }

    pub(super) async fn route(&mut self, sender: &Arc<Sender>, topic: &str) -> Result<Arc<Route>, Refusal> {
        let route = match self.routes.get(&sender.ingress).and_then(|routes| routes.get(topic)) {
            Some(route) => route.clone(),
            None => {
                let route = Arc::new(self.find_route(&sender.ingress, topic).await?);
                self.routes.entry(sender.ingress.clone()).or_default().insert(topic.to_owned(), route.clone());
                self.routes_weight += OwnerTag::weight_of(topic);
                route
            }
        };
        if self.in_use.len() < self.max_routes || self.in_use.contains_key(&route.producer.name) {
            let Use { senders, silent_since } = self.in_use.entry(route.producer.name.clone()).or_default();
            *silent_since = None;
            if !senders.iter().any(|known| known.as_ptr() == Arc::as_ptr(sender)) {
                senders.retain(|known| known.strong_count() > 0);
                senders.extend((senders.len() < WATCHED_SENDERS).then(|| Arc::downgrade(sender)));
            }
        }
        Ok(route)
    }

    async fn find_route(&mut self, ingress: &str, topic: &str) -> Result<Route, Refusal> {
        let plan = TopicPlan::of(&self.rules, topic).map_err(|cause| RefusalKind::Unacceptable.because(cause))?;
        let mut taken = None;
        for name in plan.names(ingress, topic) {
            let Some(producer) = self.producer(&name, &plan, ingress, topic).await? else {
                taken.get_or_insert(name);
                continue;
            };
            if let Some(taken) = taken {
                tracing::warn!(
                    "MQTT: the service `{taken}` is announced otherwise, so the topic `{}` has the service `{name}`; \
                     an [[mqtt.topic]] rule's `service` can name another",
                    excerpt(topic)
                );
            }
            let time_field = plan.time_field.clone().or_else(|| producer.terms.time_field.clone());
            let options = DecodeOptions { time_field, spelling: plan.spelling, ..self.limits.clone() };
            return Ok(Route {
                topic: topic.to_owned(),
                producer,
                format: plan.format,
                columns: plan.columns,
                options,
                recent_times: Default::default(),
            });
        }
        Err(RefusalKind::Unacceptable
            .because("no name is free for its producer; give it a `service` with an [[mqtt.topic]] rule"))
    }

    /// The service of this name, if it can take the topic's messages.
    async fn producer(
        &mut self,
        name: &ServiceName,
        plan: &TopicPlan,
        ingress: &str,
        topic: &str,
    ) -> Result<Option<Arc<Producer>>, Refusal> {
        let owner_tag = Some(OwnerTag { proxy: ingress.to_owned(), source: topic.to_owned(), sender: None });
        let wanted = Terms { offer: plan.offer.clone(), time_field: plan.time_field.clone(), owner_tag };
        let found = match self.known.get(name) {
            Some(producer) => Some(Terms::clone(&producer.terms)),
            None => terms_of(&self.provider, Some(name)).await?.pop().map(|(_, terms)| terms),
        };
        let terms = match found {
            None => wanted,
            Some(found) => match &found.owner_tag {
                None if ingress == SERVER_INGRESS && is_all_of(&found, plan) => found,
                // The application's `allow` is probably meant to cover these messages, so they must not go to another
                // service.
                None if plan.service.as_ref() == Some(name) => {
                    return Err(RefusalKind::Unacceptable.because(format!(
                        "its rule names the service `{name}`, which an application has announced otherwise; name \
                         another, or wait until that one has ended and --retain has passed"
                    )));
                }
                Some(owner_tag)
                    if owner_tag.proxy == ingress
                        && (&found.offer, &found.time_field) == (&wanted.offer, &wanted.time_field) =>
                {
                    found
                }
                Some(owner_tag)
                    if owner_tag.proxy == ingress && self.may_take_over(topic, plan, name, owner_tag, &found) =>
                {
                    self.restate(name, wanted.clone()).await?;
                    wanted
                }
                _ => return Ok(None),
            },
        };
        let producer = Arc::new(Producer { name: name.clone(), terms: Arc::new(terms) });
        Ok(Some(self.known.entry(name.clone()).or_insert(producer).clone()))
    }

    /// Whether this topic may take over a producer that was made under earlier rules. Items that another topic left in
    /// the producer must keep their `allow`.
    fn may_take_over(
        &self,
        topic: &str,
        plan: &TopicPlan,
        name: &ServiceName,
        owner_tag: &OwnerTag,
        old: &Terms,
    ) -> bool {
        let is_still_wanted = || {
            TopicPlan::of(&self.rules, &owner_tag.source)
                .is_ok_and(|plan| plan.names(&owner_tag.proxy, &owner_tag.source).any(|wanted| wanted == *name))
        };
        let keeps_allow = old.offer.allow.is_none() || old.offer.allow == plan.offer.allow;
        !self.known.contains_key(name) && (owner_tag.source == topic || (keeps_allow && !is_still_wanted()))
    }

    pub(super) fn forget(&mut self, name: &ServiceName) {
        if self.known.remove(name).is_some() {
            for routes in self.routes.values_mut() {
                routes.retain(|_, route| route.producer.name != *name);
            }
        }
    }

    /// Empties the cache if it is too large. This must happen between rounds, since within a round all routes to one
    /// service must have the same terms.
    pub(super) fn trim(&mut self) {
        if self.routes_weight > self.max_routes {
            self.routes_weight = 0;
            self.routes.clear();
            self.known.clear();
        }
    }

    /// Keeps alive the producers whose senders are still connected. The others end when their leases lapse.
    pub(super) fn renew(&mut self) {
        self.in_use.retain(|_, Use { senders, silent_since }| {
            senders.iter().any(|sender| sender.strong_count() > 0)
                && silent_since.get_or_insert_with(Instant::now).elapsed() < IN_USE
        });
        let provider = self.provider.clone();
        let names = Vec::from_iter(self.in_use.keys().cloned());
        tokio::spawn(async move {
            for names in names.chunks(RENEWED_AT_ONCE) {
                let renew = |name: &ServiceName| provider.ask(request::RenewService { name: name.clone() });
                futures::future::join_all(names.iter().map(renew)).await;
            }
        });
    }
}

/// Whether an application's service has everything that the rules ask for, and no other topic.
fn is_all_of(found: &Terms, plan: &TopicPlan) -> bool {
    let has = &found.offer.description;
    let wants = &plan.offer.description;
    let is_as_closed = |wanted| found.offer.allow.as_ref().is_some_and(|allowed| allowed.is_subset(wanted));
    found.offer.role == ServiceRole::Producer
        && has.topics == wants.topics
        && wants.predicates.iter().all(|(key, value)| has.predicates.get(key) == Some(value))
        && plan.offer.allow.as_ref().is_none_or(is_as_closed)
}

pub(crate) async fn terms_of(
    provider: &ProviderHandle,
    name: Option<&ServiceName>,
) -> Result<Vec<(ServiceName, Terms)>, Problem> {
    provider.ask(request::Terms { name: name.cloned() }).await
}
