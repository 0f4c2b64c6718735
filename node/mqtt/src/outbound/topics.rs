//! From the Hourglass topic of a circuit's line to the MQTT topic that its message is sent on.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hourglass_model::entry::Origin;
use hourglass_model::{Endpoint, Topic, Value};
use hourglass_provider::api::request;
use hourglass_runtime::handle::ProviderHandle;

use crate::spelling::{self, FULL_TOPIC};

/// The size of the cache. Each topic in it may be 64 KiB long.
const MAX_REMEMBERED: usize = 256;
const MAX_TOPIC_BYTES: usize = u16::MAX as usize;
/// Mosquitto hangs up on a topic with more levels.
const MAX_LEVELS_FOR_A_BROKER: usize = 200;

/// A cache of the full text of long topics, which is looked up in the registry.
#[derive(Default)]
pub(crate) struct FullTopics(Mutex<Remembered>);

type Remembered = HashMap<(Endpoint, Topic), Option<String>>;

impl FullTopics {
    /// The topic as it was published. `None` if it was too long for Hourglass, and its producer is no longer listed.
    pub(super) async fn of(&self, origin: &Origin, provider: &ProviderHandle) -> Option<String> {
        let name = origin.topic.as_str();
        if !spelling::looks_abridged(name) {
            return Some(spelling::unescape(name));
        }
        let key = (origin.producer.clone(), origin.topic.clone());
        if let Some(known) = self.remembered().get(&key) {
            return known.clone();
        }
        let lookup = request::Services { topic: Some(origin.topic.clone().into()), conditions: Vec::new() };
        let listings = provider.ask(lookup).await.ok()?.listings;
        let listing = listings.into_iter().find(|listing| listing.endpoint == origin.producer)?;
        // Any application may announce this predicate, so it counts only if it fits the topic.
        let topic = match listing.predicates.get(FULL_TOPIC) {
            Some(Value::Text(topic)) if spelling::spell(topic) == name && !topic.contains(['+', '#', '\0']) => {
                Some(topic.clone())
            }
            _ => None,
        };
        let mut remembered = self.remembered();
        if remembered.len() >= MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(key, topic.clone());
        topic
    }

    fn remembered(&self) -> MutexGuard<'_, Remembered> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The nearest topic that does not make a receiver disconnect. Otherwise it would be sent the same message for ever.
pub(super) fn sendable(prefix: &str, topic: &str, takes_any_character: bool, is_broker: bool) -> String {
    let encode = |topic: &str| {
        let topic = format!("{prefix}{topic}");
        if takes_any_character { topic } else { spelling::encode_unsafe(&topic) }
    };
    let fits = |topic: &String| {
        topic.len() <= MAX_TOPIC_BYTES && !(is_broker && topic.split('/').count() > MAX_LEVELS_FOR_A_BROKER)
    };
    let spelled = || Some(encode(&spelling::spell(topic))).filter(fits);
    Some(encode(topic)).filter(fits).or_else(spelled).unwrap_or_else(|| encode(&spelling::cut(topic)))
}
