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
use hourglass_provider::api::{Answer, Claim, Problem, ProxyRequest, Request, ServiceRole, Terms};
use hourglass_runtime::handle::ProviderHandle;
use tokio::time::Instant;

use super::Sender;
use super::message::{Refusal, Why};
use crate::rules::{Rule, Wish};
use crate::{MqttConfig, insist, mismatched};

/// The door of the node's own clients. A bridge's door is its broker's address.
pub(crate) const SERVER_DOOR: &str = "mqtt";
/// A bridge never leaves, so a topic that has been silent this long is out of use though its sender is still there.
const IN_USE: Duration = Duration::from_secs(60 * 60);
/// A producer that has more senders than this is kept alive by their messages.
const WATCHED_SENDERS: usize = 8;
/// A fraction of what the provider takes in a turn.
const RENEWED_AT_ONCE: usize = 64;

pub(super) struct Producers {
    provider: ProviderHandle,
    rules: Vec<Rule>,
    limits: DecodeOptions,
    max_routes: usize,
    /// How many routes there are, with a long topic counting as several.
    routes_weight: usize,
    /// What has been looked up. The provider checks it with each consignment, so it may be stale or be dropped.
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
}

#[derive(Default)]
struct Use {
    senders: Vec<Weak<Sender>>,
    /// `None` if it has had a message since the last renewal.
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

    /// Brings the producers of earlier runs under today's rules, since `allow` also covers what they still hold. One
    /// that no rule matches is left until its next message: a start without the config file must open nothing up.
    pub(super) async fn apply_rules(&self) {
        for (name, old) in insist(|| terms_of(&self.provider, None)).await {
            let Some(claim) = &old.claim else { continue };
            let Some(wish) = Wish::of(&self.rules, &claim.source).ok().filter(|wish| wish.has_rule) else { continue };
            let mut new = old.clone();
            if wish.names(&claim.proxy, &claim.source).any(|wanted| wanted == name) {
                (new.offer, new.time_field) = (wish.offer, wish.time_field);
            } else if wish.offer.allow.is_some() {
                new.offer.allow = wish.offer.allow;
            }
            if new != old
                && let Err(problem) = self.restate(&name, new).await
            {
                tracing::warn!("MQTT: the service `{name}` cannot follow its changed rule: {problem}");
            }
        }
    }

    async fn restate(&self, name: &ServiceName, terms: Terms) -> Result<(), Problem> {
        self.provider.ask(Request::Proxy(ProxyRequest::Restate { name: name.clone(), terms })).await?;
        tracing::info!("MQTT: the service `{name}` is announced anew, since the [[mqtt.topic]] rules have changed");
        Ok(())
    }

    pub(super) async fn route(&mut self, sender: &Arc<Sender>, topic: &str) -> Result<Arc<Route>, Refusal> {
        let route = match self.routes.get(&sender.door).and_then(|routes| routes.get(topic)) {
            Some(route) => route.clone(),
            None => {
                let route = Arc::new(self.find_route(&sender.door, topic).await?);
                self.routes.entry(sender.door.clone()).or_default().insert(topic.to_owned(), route.clone());
                self.routes_weight += Claim::weight_of(topic);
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

    async fn find_route(&mut self, door: &str, topic: &str) -> Result<Route, Refusal> {
        let wish = Wish::of(&self.rules, topic).map_err(|cause| Why::Unacceptable.because(cause))?;
        let mut taken = None;
        for name in wish.names(door, topic) {
            let Some(producer) = self.producer(&name, &wish, door, topic).await? else {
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
            let time_field = wish.time_field.clone().or_else(|| producer.terms.time_field.clone());
            let options = DecodeOptions { time_field, ..self.limits.clone() };
            return Ok(Route {
                topic: topic.to_owned(),
                producer,
                format: wish.format,
                columns: wish.columns,
                options,
            });
        }
        Err(Why::Unacceptable
            .because("no name is free for its producer; give it a `service` with an [[mqtt.topic]] rule"))
    }

    /// The service of this name, if it can take the topic's messages.
    async fn producer(
        &mut self,
        name: &ServiceName,
        wish: &Wish,
        door: &str,
        topic: &str,
    ) -> Result<Option<Arc<Producer>>, Refusal> {
        let claim = Some(Claim { proxy: door.to_owned(), source: topic.to_owned(), sender: None });
        let wanted = Terms { offer: wish.offer.clone(), time_field: wish.time_field.clone(), claim };
        let found = match self.known.get(name) {
            Some(producer) => Some(Terms::clone(&producer.terms)),
            None => terms_of(&self.provider, Some(name)).await?.pop().map(|(_, terms)| terms),
        };
        let terms = match found {
            None => wanted,
            Some(found) => match &found.claim {
                None if door == SERVER_DOOR && is_all_of(&found, wish) => found,
                // Its owner may well mean its `allow` to cover these messages, so they go nowhere else.
                None if wish.service.as_ref() == Some(name) => {
                    return Err(Why::Unacceptable.because(format!(
                        "its rule names the service `{name}`, which an application has announced otherwise; name \
                         another, or wait until that one has ended and --retain has passed"
                    )));
                }
                Some(claim)
                    if claim.proxy == door
                        && (&found.offer, &found.time_field) == (&wanted.offer, &wanted.time_field) =>
                {
                    found
                }
                Some(claim) if claim.proxy == door && self.has_passed_to(topic, wish, name, claim, &found) => {
                    self.restate(name, wanted.clone()).await?;
                    wanted
                }
                _ => return Ok(None),
            },
        };
        let producer = Arc::new(Producer { name: name.clone(), terms: Arc::new(terms) });
        Ok(Some(self.known.entry(name.clone()).or_insert(producer).clone()))
    }

    /// Whether a producer that earlier rules made is now this topic's. What another topic left in it stays as closed.
    fn has_passed_to(&self, topic: &str, wish: &Wish, name: &ServiceName, claim: &Claim, old: &Terms) -> bool {
        let is_still_wanted = || {
            Wish::of(&self.rules, &claim.source)
                .is_ok_and(|wish| wish.names(&claim.proxy, &claim.source).any(|wanted| wanted == *name))
        };
        let keeps_allow = old.offer.allow.is_none() || old.offer.allow == wish.offer.allow;
        !self.known.contains_key(name) && (claim.source == topic || (keeps_allow && !is_still_wanted()))
    }

    pub(super) fn forget(&mut self, name: &ServiceName) {
        if self.known.remove(name).is_some() {
            self.routes.values_mut().for_each(|routes| routes.retain(|_, route| route.producer.name != *name));
        }
    }

    /// Call between rounds, since all routes to one service must have the same terms within a round.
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
        let (provider, names) = (self.provider.clone(), Vec::from_iter(self.in_use.keys().cloned()));
        tokio::spawn(async move {
            for names in names.chunks(RENEWED_AT_ONCE) {
                let renew = |name: &ServiceName| provider.ask(Request::RenewService { name: name.clone() });
                futures::future::join_all(names.iter().map(renew)).await;
            }
        });
    }
}

/// Whether an application's service is all that the rules ask for, and on no other topic.
fn is_all_of(found: &Terms, wish: &Wish) -> bool {
    let (has, wants) = (&found.offer.description, &wish.offer.description);
    let is_as_closed = |wanted| found.offer.allow.as_ref().is_some_and(|allowed| allowed.is_subset(wanted));
    found.offer.role == ServiceRole::Producer
        && has.topics == wants.topics
        && wants.predicates.iter().all(|(key, value)| has.predicates.get(key) == Some(value))
        && wish.offer.allow.as_ref().is_none_or(is_as_closed)
}

pub(crate) async fn terms_of(
    provider: &ProviderHandle,
    name: Option<&ServiceName>,
) -> Result<Vec<(ServiceName, Terms)>, Problem> {
    match provider.ask(Request::Proxy(ProxyRequest::Terms { name: name.cloned() })).await? {
        Answer::Terms(terms) => Ok(terms),
        _ => Err(mismatched()),
    }
}
