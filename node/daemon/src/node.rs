//! Starts and stops a node: takes the data directory and the ports, serves, and stops on a signal.
//!
//! Every check that can fail runs before the provider starts, and those that need no data directory run before one is
//! created.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use hourglass_connector::Stop;
use hourglass_http::{Metrics, Server, ServerResources};
use hourglass_mqtt::{Mqtt, MqttLoad};
use hourglass_provider::{Input, Provider, Resources, Role, StartError, TokenTable};
use hourglass_runtime::error::{NodeError, cannot_start};
use hourglass_runtime::handle::ProviderHandle;
use hourglass_runtime::random;
use hourglass_runtime::shutdown::{Signals, stopped};
use hourglass_runtime::sockets::{self, bind, resolve};
use hourglass_transport::Network;
use rustix::fs::Mode;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::config::Config;
use crate::connectors::{self, Connector, supervise};
use crate::driver::{Clock, Driver, QUEUED_INPUTS};
use crate::storage::{DataDir, FileDisk, OpenFiles, ShareStore, Syncer};

/// How long the API waits for the node's invite to be accepted. After that it serves anyway, so that an offline node
/// can take readings.
const ADMISSION_WAIT: Duration = Duration::from_secs(3);
/// How long the provider has to save its state at a stop. The readings that it has accepted are on disk already.
const STOP_WAIT: Duration = Duration::from_secs(5);
/// How long MQTT has to hand over what its clients have sent, before the provider stops taking it.
const MQTT_STOP_WAIT: Duration = Duration::from_secs(4);
/// How long the last answers have to reach their clients.
const LAST_ANSWERS_WAIT: Duration = Duration::from_secs(1);

/// Runs a node until SIGTERM or SIGINT. It sets the process's umask, descriptor limit and signal handlers.
pub fn run(config: Config) -> Result<(), NodeError> {
    // sled creates its files with whatever mode this leaves.
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        let signals = Signals::install().map_err(cannot_start)?;
        Node::start(&config)?.run_until(signals.wait()).await
    });
    // A blocking task may take many seconds, and nobody needs its result now.
    runtime.shutdown_background();
    outcome
}

/// A provider that has started, with all that drives it.
pub(crate) struct Node {
    driver: Driver,
    inputs: mpsc::Sender<Input>,
    pub(crate) servers: Servers,
    provider: ProviderHandle,
    /// These start at once, since a mote does not wait.
    motes: Vec<Connector>,
    /// These start together with the API.
    files_and_circuits: Vec<Connector>,
    mqtt_done: oneshot::Receiver<()>,
    stop: watch::Sender<bool>,
    _data: DataDir,
}

/// The servers that the node's clients connect to.
pub(crate) struct Servers {
    server: Server,
    mqtt: Mqtt,
    pub(crate) api: TcpListener,

    /// The message that says that the node is ready, with its addresses.
    ready: String,
    logs_json: bool,
}

impl Node {
    pub(crate) fn start(config: &Config) -> Result<Node, NodeError> {
        let descriptors = sockets::raise_descriptor_limit();
        let api_address = resolve("api", &config.api)?;
        let listen_address = resolve("listen", &config.listen_address())?;
        let mqtt_address = config.mqtt.listen.as_ref().map(|address| resolve("mqtt", address)).transpose()?;
        let mote_proxies = connectors::open_motes(config)?;
        let tls = config.tls().map_err(NodeError::Settings)?;
        let metrics = Metrics::new(config.data_dir.clone()).map_err(cannot_start)?;
        let data = DataDir::open(&config.data_dir).map_err(|error| NodeError::Failed(error.to_string()))?;
        let (api, api_address) = bind("api", api_address)?;
        let mqtt_listener = mqtt_address.map(|address| bind("mqtt", address)).transpose()?;
        // A founder takes its port first, or a failed start would leave a network of one behind.
        let is_founder = data.is_new() && config.settings.join.is_none();
        let mut peers = is_founder.then(|| bind("listen", listen_address)).transpose()?;

        let clock = Clock::start();
        let files = OpenFiles::new(data.log(), descriptors);
        let mut provider = open_provider(config, &data, &files, clock)?;
        data.keep_copy_of_key();
        let mut share = None;
        if provider.role() == Role::Core {
            peers = Some(peers.map_or_else(|| bind("listen", listen_address), Ok)?);
            share = Some(ShareStore::open(data.registry(), |_, value| provider.restore_share(value)));
        } else if config.listen.is_some() || !config.advertise.is_empty() {
            tracing::warn!("--listen and --advertise are ignored: {} is an edge, which only dials", provider.name());
        }
        let (listener, listening) = peers.unzip();
        provider.start(sockets::addresses(&config.advertise, listening, api_address));

        let (inputs, input_queue) = mpsc::channel(QUEUED_INPUTS);
        let (handle, calls) = ProviderHandle::new();
        let driver = Driver {
            provider,
            clock,
            network: Network::start(data.secret_key(), listener, config.dial_via.clone(), inputs.clone())
                .map_err(cannot_start)?,
            syncer: Syncer::start(&files, &inputs, metrics.sync_times()).map_err(cannot_start)?,
            share,
            inputs: input_queue,
            calls,
            waiting: BTreeMap::new(),
            has_large_body: false,
            tokens: watch::Sender::default(),
            admitted: watch::Sender::new(false),
        };
        let (stop, stopping) = watch::channel(false);
        let motes = connectors::motes(config, mote_proxies, &data.connector_state(), &handle);
        let files_and_circuits = connectors::files_and_circuits(config, &data.connector_state(), &handle);
        let ready = format!(
            "{} is ready: api {}://{api_address}{}{}",
            driver.provider.name(),
            if tls.is_some() { "https" } else { "http" },
            listening.map(|address| format!(", listening on {address}")).unwrap_or_default(),
            mqtt_listener.as_ref().map(|(_, address)| format!(", mqtt {address}")).unwrap_or_default(),
        );
        let (done, mqtt_done) = oneshot::channel();
        let mqtt = Mqtt {
            done,
            load: MqttLoad::default(),
            tls: tls.clone(),
            config: config.mqtt.clone(),
            item_limits: config.item_limits(),
            me: driver.provider.name().clone(),
            listener: mqtt_listener,
            descriptors,
            provider: handle.clone(),
            tokens: driver.tokens.subscribe(),
            stopping: stopping.clone(),
        };

        let resources = ServerResources { bound: api_address, descriptors, tls, metrics, mqtt: mqtt.load.clone() };
        let server = Server::new(&config.http(), resources, handle.clone(), driver.tokens.subscribe(), stopping);
        let servers = Servers { server, mqtt, api, ready, logs_json: config.logs_json() };
        Ok(Node { driver, inputs, servers, provider: handle, motes, files_and_circuits, mqtt_done, stop, _data: data })
    }

    /// Serves until `stop_signal` ends, or the provider cannot go on.
    pub(crate) async fn run_until(self, stop_signal: impl Future<Output = ()>) -> Result<(), NodeError> {
        let Node { mut driver, inputs, servers, provider, motes, files_and_circuits, mqtt_done, stop, _data } = self;
        let readiness = || may_serve(driver.tokens.subscribe(), driver.admitted.subscribe(), stop.subscribe());
        let is_ready = readiness();
        let serving = tokio::spawn(async move {
            if is_ready.await {
                servers.serve().await;
            }
        });

        let stop_connectors = Stop::default();
        let mut supervisors = JoinSet::new();
        for connector in motes {
            supervisors.spawn(supervise(connector, provider.clone(), stop_connectors.clone()));
        }
        for connector in files_and_circuits {
            let is_ready = readiness();
            let supervisor = supervise(connector, provider.clone(), stop_connectors.clone());
            supervisors.spawn(async move {
                if is_ready.await {
                    supervisor.await;
                }
            });
        }

        let stopping = async {
            stop_signal.await;
            stop_connectors.request();
            stop.send_replace(true);
            let _ = tokio::join!(supervisors.join_all(), timeout(MQTT_STOP_WAIT, mqtt_done));
            let _ = inputs.send(Input::Stop).await;
            sleep(STOP_WAIT).await;
            Err(format!("gave up waiting for the disk after {STOP_WAIT:?}; everything that was accepted is safe"))
        };
        let outcome = tokio::select! {
            biased;
            outcome = driver.run() => outcome,
            outcome = stopping => outcome,
        };
        stop_connectors.request();
        stop.send_replace(true);
        let _ = tokio::join!(driver.finish(), timeout(LAST_ANSWERS_WAIT, serving));
        outcome.inspect(|()| tracing::info!("stopped")).map_err(NodeError::Failed)
    }
}

impl Servers {
    async fn serve(self) {
        let Servers { server, mqtt, api, ready, logs_json } = self;
        let mqtt = mqtt.start().await;
        // With text logs the message bypasses the log, so that scripts can wait for it at any log level.
        match logs_json {
            true => tracing::info!("{ready}"),
            false => _ = io::stderr().write_all(format!("hourglass: {ready}\n").as_bytes()),
        }
        tokio::join!(server.serve(api), mqtt.join_all());
    }
}

fn open_provider(config: &Config, data: &DataDir, files: &OpenFiles, clock: Clock) -> Result<Provider, NodeError> {
    let seed = random::bytes()?;
    let disk = Box::new(FileDisk::new(files.clone(), data.key_path()));
    let resources = Resources { disk, secret_key: data.secret_key(), seed };
    let mut settings = config.settings.clone();
    settings.hosting.megafuel = megafuel();
    Provider::open(settings, resources, clock.read()).map_err(|error| match error {
        StartError::Settings(cause) => NodeError::Settings(cause),
        StartError::Storage(cause) => NodeError::Failed(format!("{}: {cause}", config.data_dir.display())),
    })
}

/// Waits until the node may serve, while clients wait in the API socket's backlog. Returns false if the node stops
/// first.
async fn may_serve(
    mut tokens: watch::Receiver<TokenTable>,
    mut admission: watch::Receiver<bool>,
    stopping: watch::Receiver<bool>,
) -> bool {
    let is_ready = async {
        // Wait for the tokens however long recovery takes. Without them, the guard would refuse valid tokens and let
        // anyone local create a first admin token.
        let has_tokens = tokens.changed().await.is_ok();
        let _ = timeout(ADMISSION_WAIT, admission.wait_for(|admitted| *admitted)).await;
        has_tokens
    };
    tokio::select! {
        biased;
        () = stopped(stopping) => false,
        is_ready = is_ready => is_ready,
    }
}

/// Times a loop that costs about what an interpreted instruction does, so that placement can tell a slow machine.
fn megafuel() -> Duration {
    let trial = |_| {
        let started = std::time::Instant::now();
        (0..50_000u64).fold(1, |state: u64, step| std::hint::black_box(state.rotate_left(5) ^ step));
        started.elapsed() * 20
    };
    (0..3).map(trial).min().unwrap_or_default()
}
