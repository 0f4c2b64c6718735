//! A proxy's way to its provider: within the process, or through the API.

use hourglass_client::Client;
use hourglass_connector::timed::{self, Moment};
use hourglass_connector::unreported::Report;
use hourglass_formats::DecodeOptions;
use hourglass_model::{Predicates, ProviderName, ServiceName, Timestamp};
use hourglass_provider::api::{
    Announcement, Answer, IdempotencyKey, Problem, ProblemKind, ProxyRequest, Request, ServiceView,
};
use hourglass_runtime::error::NodeError;
use hourglass_runtime::handle::ProviderHandle;
use serde::{Deserialize, Deserializer};
use tokio::task::spawn_blocking;

use super::MoteSettings;

pub(super) enum Uplink {
    Local { provider: ProviderHandle, limits: DecodeOptions },
    Remote(Client),
}

/// The service, as its provider has it.
#[derive(Deserialize)]
pub(super) struct Standing {
    #[serde(deserialize_with = "from_text")]
    pub(super) now: Timestamp,
    pub(super) ended: bool,
    #[serde(default)]
    pub(super) qos: Predicates,
    /// The shortest that a circuit asks for.
    pub(super) interval_ms: Option<u64>,
}

pub(super) enum Trouble {
    /// The request may or may not have taken effect.
    Away(String),
    Full(String),
    /// The body, or an item in it, is over one of the node's limits.
    TooLarge(String),
    /// The provider has accepted this key already, or a later one of its series.
    KeyUsed,
    /// The provider does not know the service, as after a wipe.
    Unannounced,
    Refused(NodeError),
}

impl Uplink {
    /// Gives the service's endpoint.
    pub(super) async fn announce(
        &self,
        name: &ServiceName,
        settings: &MoteSettings,
        qos: Predicates,
    ) -> Result<String, Trouble> {
        let MoteSettings { topic, predicates, allow, .. } = settings.clone();
        match self {
            Uplink::Local { provider, .. } => {
                let announcement = Announcement { topics: vec![topic], predicates, qos, allow, ..Default::default() };
                provider.ask(Request::Announce { name: name.clone(), announcement }).await?;
                Ok(describe(provider, name).await?.listing.endpoint.to_string())
            }
            Uplink::Remote(client) => {
                let json = |value| serde_json::to_value(value).unwrap_or_default();
                let mut offer = hourglass_client::Announcement::new(topic.as_str());
                offer = predicates.into_iter().fold(offer, |offer, (key, value)| offer.predicate(key, json(value)));
                offer = qos.into_iter().fold(offer, |offer, (key, value)| offer.qos(key, json(value)));
                if let Some(providers) = allow {
                    offer = offer.allow(providers.iter().map(ProviderName::as_str));
                }
                Ok(call(client, name, move |client, name| client.announce(name, &offer)).await?.listing.endpoint)
            }
        }
    }

    /// Returns once the [`timed`] body is synced. `clocks` is one moment, on its clock and on the provider's.
    pub(super) async fn accept(
        &self,
        name: &ServiceName,
        body: &[u8],
        key: &str,
        clocks: (f64, Timestamp),
    ) -> Result<(), Trouble> {
        match self {
            Uplink::Local { provider, limits } => {
                let is_wall_suspect = describe(provider, name).await?.is_now_suspect;
                let now = Moment { uptime: Some(clocks.0), wall: clocks.1, is_wall_suspect };
                let batches = timed::pack(&String::from_utf8_lossy(body), now, limits)
                    .map_err(|bad| Trouble::TooLarge(bad.to_string()))?;
                let key =
                    Some(IdempotencyKey { key: key.into(), fingerprint: crc32fast::hash(body), is_numbered: true });
                provider.ask(Request::Accept { name: name.clone(), batches, key }).await?;
            }
            Uplink::Remote(client) => {
                let (media_type, body, key) = (timed::content_type(clocks.0, clocks.1), body.to_vec(), key.to_owned());
                call(client, name, move |client, name| {
                    client.post_items_with(name, &media_type, &[("numbered", "true")], &body, Some(&key))
                })
                .await?;
            }
        }
        Ok(())
    }

    pub(super) async fn look(&self, name: &ServiceName) -> Result<Standing, Trouble> {
        let json = match self {
            Uplink::Local { provider, .. } => {
                serde_json::to_string(&describe(provider, name).await?).unwrap_or_default()
            }
            Uplink::Remote(client) => {
                call(client, name, |client, name| client.get_raw(&["services", name], &[])).await?
            }
        };
        let strange = |error| format!("the node is older than this proxy, or is no Hourglass node ({error})");
        serde_json::from_str(&json).map_err(|error| Trouble::Refused(NodeError::Failed(strange(error))))
    }

    pub(super) async fn report(&self, name: &ServiceName, report: Report) -> Result<(), Trouble> {
        let source = format!("mote proxy `{name}`");
        match self {
            Uplink::Local { provider, .. } => {
                provider.ask(Request::Proxy(ProxyRequest::Discard(report.for_provider(&source)))).await?;
                Ok(())
            }
            Uplink::Remote(client) => {
                call(client, name, move |client, _| client.report_discard(&report.for_client(&source))).await
            }
        }
    }

    /// One inside a node has no owner at hand to start it again, so it waits out whatever it is refused.
    pub(super) fn is_local(&self) -> bool {
        matches!(self, Uplink::Local { .. })
    }

    /// A proxy inside a node stops only with that node, and goes on when it starts again, so it does not end.
    pub(super) async fn end(&self, name: &ServiceName) -> Result<(), Trouble> {
        match self {
            Uplink::Local { .. } => Ok(()),
            Uplink::Remote(client) => call(client, name, Client::end_service).await,
        }
    }
}

fn from_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
}

async fn describe(provider: &ProviderHandle, name: &ServiceName) -> Result<Box<ServiceView>, Trouble> {
    match provider.ask(Request::Service { name: name.clone() }).await? {
        Answer::Service(service) => Ok(service),
        _ => Err(Trouble::Unannounced),
    }
}

async fn call<T: Send + 'static>(
    client: &Client,
    name: &ServiceName,
    request: impl FnOnce(&Client, &str) -> Result<T, hourglass_client::Error> + Send + 'static,
) -> Result<T, Trouble> {
    let (client, name) = (client.clone(), name.clone());
    let answer = spawn_blocking(move || request(&client, name.as_str())).await;
    answer.map_err(|error| Trouble::Away(error.to_string()))?.map_err(|error| match error.status() {
        _ if error.is_transient() => Trouble::Away(error.to_string()),
        Some(404) => Trouble::Unannounced,
        Some(408 | 429 | 500) => Trouble::Away(error.to_string()),
        Some(507) => Trouble::Full(error.to_string()),
        Some(413) => Trouble::TooLarge(error.to_string()),
        Some(422) => Trouble::KeyUsed,
        Some(400) => Trouble::Refused(NodeError::Settings(error.to_string())),
        _ => Trouble::Refused(NodeError::Failed(error.to_string())),
    })
}

impl From<Problem> for Trouble {
    fn from(Problem { kind, detail, .. }: Problem) -> Trouble {
        match kind {
            ProblemKind::Unavailable => Trouble::Away(detail),
            ProblemKind::Full => Trouble::Full(detail),
            ProblemKind::TooLarge => Trouble::TooLarge(detail),
            ProblemKind::KeyReused => Trouble::KeyUsed,
            ProblemKind::NotFound => Trouble::Unannounced,
            _ => Trouble::Refused(NodeError::Failed(detail)),
        }
    }
}
