//! A proxy for a network of motes: a producer that is fed by a device.
//!
//! The [`device`] is read without a pause, since a mote does not wait. Its readings wait in a [`backlog`] until the
//! [`service`] has had them accepted. The same proxy runs inside a node, on a thread of its own, or beside one over
//! HTTP.

mod backlog;
mod body;
mod device;
mod forwarder;
mod pty;
mod recording;

mod service;
mod settings;
mod spool;
mod uplink;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hourglass_connector::timed::When;
use hourglass_connector::{NodeApi, Stop};
use hourglass_runtime::error::{NodeError, cannot_start};
use hourglass_runtime::random;
use hourglass_runtime::shutdown::Signals;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use self::backlog::Backlog;
use self::device::Device;
use self::forwarder::Forwarder;
pub use self::pty::SimulatedPort;
use self::service::Service;
pub use self::settings::MoteSettings;
use self::uplink::Uplink;
use crate::mote::{Counts, Event, MoteSession, Protocol, Taken};

/// How long a proxy beside a node keeps trying to send its last readings after it is told to stop.
const REMOTE_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// Inside a node the provider is at hand, so a proxy that needs longer than this is being refused.
const LOCAL_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a stopping proxy has to report the readings that it discarded.
const LAST_REPORT_WAIT: Duration = Duration::from_secs(1);
/// How long a stopping proxy waits for the command that restores the motes' interval to be sent.
const LAST_COMMAND_WAIT: Duration = Duration::from_millis(300);

/// A proxy that has checked its settings and taken its port, and so can no longer fail to start.
pub struct MoteProxy {
    settings: MoteSettings,
    forward_listener: Option<std::net::TcpListener>,
    input: Input,
}

fn block_on(proxy: impl Future<Output = Result<(), NodeError>>) -> Result<(), NodeError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
    let outcome = runtime.block_on(proxy);
    // Do not wait for a request to a node that hangs, or for the read of a silent pipe.
    runtime.shutdown_background();
    outcome
}

enum Input {
    Live(Option<SimulatedPort>),
    Recording(PathBuf),
}

/// What the device's side and the service's side share.
struct Shared {
    started: Instant,
    backlog: Backlog,
    device: watch::Sender<DeviceState>,
    /// The shortest sampling interval that a circuit asks for.
    asked: watch::Sender<Option<Duration>>,
    /// Set when the proxy is stopping. The intervals that circuits ask for are then ignored.
    is_stopping: watch::Sender<bool>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct DeviceState {
    is_connected: bool,
    counts: Counts,
    interval: Option<Duration>,
}

impl Shared {
    /// Takes the readings, counts and messages that a dialogue has produced, and gives its other events to `pass_on`.
    fn take_from(&self, dialogue: &mut MoteSession, is_connected: bool, mut pass_on: impl FnMut(Event)) {
        let now = self.started.elapsed().as_secs_f64();
        while let Some(event) = dialogue.poll() {
            match event {
                Event::Item(item) => match item.taken {
                    Taken::Ago(age) => self.backlog.push(When::Uptime(now - age.as_secs_f64()), &item.json),
                    Taken::At(time) => self.backlog.push(When::Time(time), &item.json),
                },
                Event::Note(text) => tracing::info!("{text}"),
                Event::Warning(text) => tracing::warn!("{text}"),
                other => pass_on(other),
            }
        }
        let counts = dialogue.counts();
        let before = self.device.send_replace(DeviceState { is_connected, counts, interval: dialogue.interval() });
        if counts.bad > before.counts.bad {
            let detail = "each frame counts as one, though it may have held more; check the cable and the speed";
            let damaged = Some(counts.bad - before.counts.bad);
            self.backlog.with_unreported(|unreported| unreported.add("damaged frames", damaged, detail.into()));
        }
    }
}

impl MoteProxy {
    pub fn open(settings: MoteSettings) -> Result<MoteProxy, NodeError> {
        settings.check().map_err(NodeError::Settings)?;
        let input = match recording::path_of(&settings.source).map_err(NodeError::Settings)? {
            Some(_) if settings.interval.is_some() || settings.forward.is_some() => {
                let source = &settings.source;
                return Err(NodeError::Settings(format!(
                    "{source} is a recording, which takes no interval or forward"
                )));
            }
            Some(path) => Input::Recording(path),
            None => Input::Live(device::simulate(&settings).map_err(cannot_start)?),
        };
        let forward_listener = settings.forward.as_ref().map(Forwarder::bind).transpose()?;
        Ok(MoteProxy { settings, forward_listener, input })
    }

    pub fn is_recording(&self) -> bool {
        matches!(self.input, Input::Recording(_))
    }

    /// Runs until SIGTERM or SIGINT, or the end of a recording. Readings wait for the node in a folder under `spools`,
    /// whose name depends on the node's `address`.
    pub fn run_beside_node(
        self,
        node: Arc<dyn NodeApi>,
        address: &str,
        spools: Option<&Path>,
    ) -> Result<(), NodeError> {
        let spool_name = self.settings.spool_name(&format!("{address} {}", self.settings.topic));
        let spool = spools.map(|spools| spools.join(spool_name));
        block_on(async {
            let signals = Signals::install().map_err(cannot_start)?;
            self.run(Uplink { node, is_inside_node: false }, spool, signals.wait(), REMOTE_DRAIN_TIMEOUT).await
        })
    }

    /// Blocks until a stop is requested. Readings wait for the provider in a folder under `spools`.
    pub fn run_inside_node(self, node: Arc<dyn NodeApi>, stop: &Stop, spools: &Path) -> Result<(), NodeError> {
        let _span = tracing::info_span!("mote", topic = %self.settings.topic).entered();
        let spool = spools.join(self.settings.spool_name(""));
        block_on(self.run(Uplink { node, is_inside_node: true }, Some(spool), stop.requested(), LOCAL_DRAIN_TIMEOUT))
    }

    /// After `stop`, the node has `drain_timeout` in which to accept the last readings.
    async fn run(
        self,
        uplink: Uplink,
        spool: Option<PathBuf>,
        stop: impl Future<Output = ()>,
        drain_timeout: Duration,
    ) -> Result<(), NodeError> {
        let is_recording = self.is_recording();
        let MoteProxy { settings, forward_listener, input } = self;
        let forwarder = forward_listener.map(Forwarder::start).transpose().map_err(cannot_start)?;
        if let Some(warning) = settings.conversion_warning() {
            tracing::warn!("{warning}");
        }
        // A recording is read no faster than the node takes it.
        let backlog = Backlog::new(random::hex_id()?, spool.filter(|_| !is_recording));

        let shared = Arc::new(Shared {
            started: Instant::now(),
            backlog,
            device: watch::Sender::default(),
            asked: watch::Sender::default(),
            is_stopping: watch::Sender::default(),
        });
        let mut dialogue = MoteSession::new(
            settings.source.protocol(),
            settings.platform(),
            settings.sensor(),
            settings.layouts.clone(),
        );
        let mut service = Service::new(&settings, uplink, &shared, is_recording)?;
        let mut read_outcome = Ok(());
        let mut is_stopped = false;
        let reading = async {
            let mut stop = std::pin::pin!(stop);
            let read = async {
                match input {
                    Input::Recording(path) => recording::read(path, &settings.source, &mut dialogue, &shared).await,
                    Input::Live(port) => Device::new(&settings, port, forwarder, &mut dialogue, &shared).run().await,
                }
            };
            let leave = async {
                stop.as_mut().await;
                is_stopped = true;
                // Motes that a circuit has sped up would otherwise stay so, and drain their batteries.
                if shared.asked.borrow().is_some() && settings.source.protocol() != Protocol::CollectView {
                    shared.is_stopping.send_replace(true);
                    sleep(LAST_COMMAND_WAIT).await;
                }
            };
            tokio::select! {
                outcome = read => read_outcome = outcome,
                () = leave => {}
            }
            dialogue.closed(shared.started.elapsed());
            shared.take_from(&mut dialogue, false, |_| {});
            shared.backlog.close();
            if !is_stopped {
                stop.await;
            }
            sleep(drain_timeout).await;
        };
        let served = tokio::select! {
            served = service.run() => served,
            () = reading => Ok(()),
            () = shared.backlog.keep_spooling() => Ok(()),
        };
        // A proxy that was refused its name must not leave readings for the one that has it.
        shared.backlog.shut_down(!matches!(served, Err(NodeError::Settings(_)))).await;
        let _ = timeout(LAST_REPORT_WAIT, service.report_discards()).await;
        shared.backlog.keep_unreported();
        let summary = service.summary(dialogue.counts());
        match (served.and(read_outcome), summary) {
            (Ok(()), Ok(summary)) if is_recording && is_stopped => {
                Err(NodeError::Failed(format!("stopped before the end of {}; {summary}", settings.source)))
            }
            (Ok(()), Ok(summary)) => {
                tracing::info!("{summary}");
                Ok(())
            }
            (Ok(()), Err(summary)) => Err(NodeError::Failed(summary)),
            (Err(NodeError::Failed(cause)), Ok(summary) | Err(summary)) => {
                Err(NodeError::Failed(format!("{cause}\n{summary}")))
            }
            (Err(NodeError::Settings(cause)), Err(summary)) => Err(NodeError::Settings(format!("{cause}\n{summary}"))),
            (Err(error), Ok(_)) => Err(error),
        }
    }
}
