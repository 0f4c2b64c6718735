//! How much of `--max-mqtt-clients` and `--max-mqtt-topics` is in use, for the status and the metrics.

use std::sync::{Arc, OnceLock, Weak};

use hourglass_model::excerpt;
use hourglass_model::shares::Shares;
use hourglass_provider::api::request;
use hourglass_provider::time_left;
use hourglass_runtime::handle::ProviderHandle;
use serde::Serialize;
use utoipa::ToSchema;

use super::connections::Origin;
use super::server::Server;
use crate::MqttConfig;

/// What the HTTP API can see of MQTT. It is empty until MQTT has started, and on a node without MQTT.
#[derive(Clone, Default)]
pub struct MqttLoad(Arc<OnceLock<Watched>>);

struct Watched {
    max_topics: usize,
    server: Weak<Server>,
}

/// How much of one of MQTT's limits is in use.
#[derive(Serialize, ToSchema)]
pub struct MqttUsage {
    /// `connections`, `sessions` or `topics`.
    pub resource: &'static str,
    pub used: u64,
    pub limit: u64,
    /// From half full, the client or the origin that has the most.
    pub largest_holder: Option<String>,
    /// From half full, how many it has.
    pub largest_held: Option<u64>,
    /// From half full, while new topics come: the seconds until it is refused, if none are forgotten.
    pub full_in_s: Option<u64>,
    #[serde(skip)]
    fix: &'static str,
}

impl MqttLoad {
    pub(super) fn watch(&self, config: &MqttConfig, server: Weak<Server>) {
        let _ = self.0.set(Watched { max_topics: config.max_topics, server });
    }

    pub async fn usage(&self, provider: &ProviderHandle) -> Vec<MqttUsage> {
        let Some(Watched { max_topics, server }) = self.0.get() else { return Vec::new() };
        let mut usage = Vec::from_iter(server.upgrade().into_iter().flat_map(|server| server.usage()));
        let request = request::Tags { max_producers: *max_topics };
        if let Ok(claims) = provider.ask(request).await {
            let fix = "give many topics one `topic` and `service` with an [[mqtt.topic]] rule, shorten --retain or raise \
                       --max-mqtt-topics";
            let topics = MqttUsage::new("topics", claims.used, *max_topics, claims.largest_holder, fix);
            let full_in = claims.full_in.filter(|_| topics.largest_holder.is_some());
            usage.push(MqttUsage { full_in_s: full_in.map(|time| time.as_secs_f64().ceil() as u64), ..topics });
        }
        usage
    }
}

impl MqttUsage {
    fn new(resource: &'static str, used: u64, limit: usize, largest: Option<(String, u64)>, fix: &'static str) -> Self {
        let limit = limit as u64;
        let (largest_holder, largest_held) = largest.filter(|_| used >= limit.div_ceil(2)).unzip();
        MqttUsage { resource, used, limit, largest_holder, largest_held, full_in_s: None, fix }
    }

    pub(super) fn of(resource: &'static str, shares: &Shares<Origin>, limit: usize, fix: &'static str) -> Self {
        let largest = shares.largest().map(|(origin, held)| (origin.to_string(), held as u64));
        MqttUsage::new(resource, shares.total() as u64, limit, largest, fix)
    }

    pub fn warning(&self) -> Option<String> {
        let MqttUsage { resource, used, limit, fix, .. } = self;
        let holder = excerpt(self.largest_holder.as_ref()?);
        let held = self.largest_held?;
        let time = match self.full_in_s {
            None => String::new(),
            Some(0) => ", so new ones may be refused".to_owned(),
            seconds => format!(", {}", time_left(seconds)),
        };
        Some(format!("MQTT is using {used} of its {limit} {resource}{time}: `{holder}` has {held}; {fix}"))
    }
}
