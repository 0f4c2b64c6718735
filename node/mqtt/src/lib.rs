//! Internal to Hourglass: a server for MQTT 3.1, 3.1.1 and 5 devices, and bridges to other brokers.
//! `docs/reference/mqtt.md` is the manual.
//!
//! ```text
//! socket -> wire -> inbound (one a connection) -> ingester (one a node) -> provider: synced, then acknowledged
//! socket <- wire <- outbound <- a circuit for each subscription: acknowledged once the peer has
//! ```
//!
//! An [`exchange`] joins the two halves to one socket, for the server and for a bridge alike. Every packet is handled
//! as MQTT 5's; only the [`wire`] knows of older versions.

mod bridge;
mod config;
mod connections;
mod discards;
mod exchange;
mod inbound;
mod leniency;
mod load;
mod outbound;
mod rules;
mod server;
mod session;
mod spelling;
mod throttled_log;
mod version3;
mod wire;

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytestring::ByteString;
use hourglass_formats::DecodeOptions;
use hourglass_model::ProviderName;
use hourglass_provider::TokenTable;
use hourglass_provider::api::{Checkpoint, Problem, request};
use hourglass_runtime::handle::ProviderHandle;
use hourglass_runtime::shutdown::stopped;
use hourglass_runtime::tls::Tls;
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

pub use self::bridge::{Bridge, Direction, Secret};
pub use self::config::MqttConfig;
use self::discards::Discards;
use self::inbound::{Ingester, IngesterHandle};
pub use self::load::{MqttLoad, MqttUsage};
use self::outbound::FullTopics;
pub use self::rules::{Pattern, Rule, Template};
use self::server::{Server, WaitingWills};
use self::throttled_log::ThrottledLog;

/// The bytes that a packet may have beyond the largest item, for the longest topic and for properties.
const PACKET_OVERHEAD: usize = 128 << 10;
/// The delay before the provider is asked again, if it was full or was recovering from a disk error.
const RETRY: Duration = Duration::from_millis(250);
/// The user property that a bridge puts on what it writes. Its value names the network.
const NETWORK_PROPERTY: &str = "hourglass-network";

/// The settings and resources with which a node starts MQTT.
pub struct Mqtt {
    pub config: MqttConfig,
    pub item_limits: DecodeOptions,
    pub me: ProviderName,
    pub listener: Option<(TcpListener, SocketAddr)>,
    pub tls: Option<Arc<Tls>>,
    /// The number of file descriptors that the process may have open.
    pub descriptors: u64,
    pub provider: ProviderHandle,
    pub load: MqttLoad,
    pub tokens: watch::Receiver<TokenTable>,
    pub stopping: watch::Receiver<bool>,
    /// Dropped during shutdown, once MQTT has no more messages for the provider.
    pub done: oneshot::Sender<()>,
}

/// What the server and the bridges share.
struct Shared {
    me: ProviderName,
    network: ByteString,
    provider: ProviderHandle,
    ingester: IngesterHandle,
    throttled_log: ThrottledLog,
    discards: Discards,
    full_topics: FullTopics,
    waiting_wills: WaitingWills,
    max_packet_bytes: usize,
    stopping: watch::Receiver<bool>,
}

impl Mqtt {
    /// Once this returns, changed rules are in force and the bridges' circuits collect. The tasks end with the node.
    pub async fn start(self) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        let stopping = self.stopping.clone();
        if self.listener.is_some() || !self.config.bridges.is_empty() || !self.config.rules.is_empty() {
            tokio::select! {
                () = self.start_tasks(&mut tasks) => {}
                () = stopped(stopping) => {}
            }
        }
        tasks
    }

    async fn start_tasks(self, tasks: &mut JoinSet<()>) {
        let Mqtt { config, item_limits, me, listener, tls, descriptors, provider, load, tokens, stopping, done } = self;
        let network = retry_until_ok(async || {
            let key = provider.ask(request::Network).await?;
            Ok(key.0[..8].iter().map(|byte| format!("{byte:02x}")).collect::<String>())
        });
        let shared = Arc::new(Shared {
            me,
            network: network.await.into(),
            ingester: Ingester::start(&config, &item_limits, provider.clone()).await,
            provider,
            throttled_log: ThrottledLog::default(),
            discards: Discards::default(),
            full_topics: FullTopics::default(),
            waiting_wills: WaitingWills::default(),
            max_packet_bytes: item_limits.max_item_bytes + PACKET_OVERHEAD,
            stopping,
        });
        let mut workers = JoinSet::new();
        let mut watched = Weak::new();
        match listener {
            Some((listener, bound)) => {
                let server = Server::new(shared.clone(), &config, bound, descriptors, tokens, tls);
                let restored = server.restore_sessions().await;
                watched = Arc::downgrade(&restored.server);
                workers.spawn(restored.serve(listener));
            }
            None if config.bridges.is_empty() => {
                tracing::warn!("there are [[mqtt.topic]] rules, but no MQTT comes in; add --mqtt HOST:PORT");
            }
            None => {}
        }
        load.watch(&config, watched);
        bridge::start_all(&shared, &config.bridges, &mut workers).await;
        tasks.spawn(async move {
            let workers_done = async { while workers.join_next().await.is_some() {} };
            shared.throttled_log.flush_until(shared.discards.report_until(&shared.provider, workers_done)).await;
            drop(done);
        });
    }
}

impl Shared {
    async fn stopped(&self) {
        stopped(self.stopping.clone()).await;
    }

    /// Whether a message was written by a bridge of this network, which therefore has it already.
    fn is_echo(&self, publish: &rmqtt_codec::types::Publish) -> bool {
        let mut properties = publish.properties.iter().flat_map(|properties| &properties.user_properties);
        properties.any(|(name, value)| *name == NETWORK_PROPERTY && *value == self.network)
    }
}

async fn read_checkpoints(provider: &ProviderHandle, prefix: Vec<u8>) -> Result<Vec<(Vec<u8>, Vec<u8>)>, Problem> {
    provider.ask(request::Checkpoints { prefix }).await
}

async fn write_checkpoints(provider: &ProviderHandle, checkpoints: Vec<Checkpoint>) -> Result<(), Problem> {
    if checkpoints.is_empty() {
        return Ok(());
    }
    provider.ask(request::SaveCheckpoints { checkpoints }).await
}

/// Repeats a request that the provider refuses only while it recovers from a disk error.
async fn retry_until_ok<T, F: Future<Output = Result<T, Problem>>>(ask: impl Fn() -> F) -> T {
    loop {
        match ask().await {
            Ok(answer) => return answer,
            Err(_) => sleep(RETRY).await,
        }
    }
}
