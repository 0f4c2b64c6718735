//! A proxy for a network of motes: a producer that is fed by a device.
//!
//! The [`device`] is read without a pause, since a mote does not wait. Its readings stand in a [`backlog`] until the
//! [`service`] has had them accepted. The same proxy runs inside a node, or beside one through its API.

mod backlog;
mod body;
mod device;
mod forwarder;
mod pty;
mod recording;
mod resident;
mod service;
mod settings;
mod spool;
mod uplink;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hourglass_client::Client;
use hourglass_connector::timed::When;
use hourglass_runtime::error::{NodeError, cannot_start};
use hourglass_runtime::random;
use hourglass_runtime::shutdown::Signals;
use hourglass_sensor_proxies::mote::{Counts, Dialogue, Event, Protocol, Taken};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use self::backlog::Backlog;
use self::device::Device;
use self::forwarder::Forwarder;
pub use self::pty::SimulatedPort;
pub(crate) use self::resident::Residents;
use self::service::Service;
pub use self::settings::MoteSettings;
use self::uplink::Uplink;

/// How long a proxy that is told to stop goes on trying to hand its last readings over.
const LAST_READINGS_WAIT: Duration = Duration::from_secs(5);
/// For the report of what a proxy gave up at its end.
const LAST_REPORT_WAIT: Duration = Duration::from_secs(1);
/// For the order that puts the motes' interval back to leave.
const LAST_ORDER_WAIT: Duration = Duration::from_millis(300);

/// Runs a proxy until SIGTERM or SIGINT, or the end of a recording. Readings wait for the node in a folder under `spools`.
pub fn run_mote_proxy(settings: MoteSettings, client: Client, spools: Option<PathBuf>) -> Result<(), NodeError> {
    let spool =
        spools.map(|spools| spools.join(settings.spool_name(&format!("{} {}", client.address(), settings.topic))));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        let signals = Signals::install().map_err(cannot_start)?;
        Proxy::open(settings)?.run(Uplink::Remote(client), spool, signals.wait(), LAST_READINGS_WAIT).await
    });
    // A request to a node that hangs, or the read of a silent pipe, is of no use now.
    runtime.shutdown_background();
    outcome
}

/// A proxy that has taken whatever it could be refused at its start.
struct Proxy {
    settings: MoteSettings,
    forwarder: Option<Forwarder>,
    input: Input,
}

enum Input {
    Live(Option<SimulatedPort>),
    Recording(PathBuf),
}

/// What the device's side and the service's side share.
struct Shared {
    started: Instant,
    backlog: Backlog,
    health: watch::Sender<Health>,
    /// The shortest sampling interval that a circuit asks for.
    asked: watch::Sender<Option<Duration>>,
    /// From now on what circuits ask for does not count.
    is_leaving: watch::Sender<bool>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Health {
    is_connected: bool,
    counts: Counts,
    interval: Option<Duration>,
}

impl Shared {
    /// Takes the readings, counts and remarks that a dialogue has, and passes its other events on.
    fn take_from(&self, dialogue: &mut Dialogue, is_connected: bool, mut pass_on: impl FnMut(Event)) {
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
        let before = self.health.send_replace(Health { is_connected, counts, interval: dialogue.interval() });
        if counts.bad > before.counts.bad {
            let detail = "each frame counts as one, though it may have held more; check the cable and the speed";
            let damaged = Some(counts.bad - before.counts.bad);
            self.backlog.with_unreported(|unreported| unreported.add("damaged frames", damaged, detail.into()));
        }
    }
}

impl Proxy {
    fn open(settings: MoteSettings) -> Result<Proxy, NodeError> {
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
        let forwarder = settings.forward.as_ref().map(Forwarder::listen).transpose()?;
        Ok(Proxy { settings, forwarder, input })
    }

    fn is_recording(&self) -> bool {
        matches!(self.input, Input::Recording(_))
    }

    /// After `stop`, its last readings have `patience` to be accepted.
    async fn run(
        self,
        uplink: Uplink,
        spool: Option<PathBuf>,
        stop: impl Future<Output = ()>,
        patience: Duration,
    ) -> Result<(), NodeError> {
        let is_recording = self.is_recording();
        let Proxy { settings, forwarder, input } = self;
        settings.conversion_warning().inspect(|warning| tracing::warn!("{warning}"));
        // A recording is read no faster than the node takes it.
        let backlog = Backlog::new(random::word()?, spool.filter(|_| !is_recording));
        let (health, asked, is_leaving) = Default::default();
        let shared = Arc::new(Shared { started: Instant::now(), backlog, health, asked, is_leaving });
        let mut dialogue =
            Dialogue::new(settings.source.protocol(), settings.platform(), settings.sensor(), settings.layouts.clone());
        let mut service = Service::new(&settings, uplink, &shared, is_recording)?;
        let (mut unread, mut is_stopped) = (Ok(()), false);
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
                    shared.is_leaving.send_replace(true);
                    sleep(LAST_ORDER_WAIT).await;
                }
            };
            tokio::select! {
                outcome = read => unread = outcome,
                () = leave => {}
            }
            dialogue.closed(shared.started.elapsed());
            shared.take_from(&mut dialogue, false, |_| {});
            shared.backlog.close();
            if !is_stopped {
                stop.await;
            }
            sleep(patience).await;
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
        let account = service.account(dialogue.counts());
        match (served.and(unread), account) {
            (Ok(()), Ok(account)) if is_recording && is_stopped => {
                Err(NodeError::Failed(format!("stopped before the end of {}; {account}", settings.source)))
            }
            (Ok(()), Ok(account)) => {
                tracing::info!("{account}");
                Ok(())
            }
            (Ok(()), Err(account)) => Err(NodeError::Failed(account)),
            (Err(NodeError::Failed(cause)), Ok(account) | Err(account)) => {
                Err(NodeError::Failed(format!("{cause}\n{account}")))
            }
            (Err(NodeError::Settings(cause)), Err(account)) => Err(NodeError::Settings(format!("{cause}\n{account}"))),
            (Err(error), Ok(_)) => Err(error),
        }
    }
}
