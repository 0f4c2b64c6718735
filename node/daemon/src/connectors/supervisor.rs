//! Runs a connector on a thread of its own, restarts it when it fails or panics, and shows its health in the status.
//!
//! Nothing here waits for that thread without a timeout, so a connector that hangs cannot hold up the node's shutdown.

#[cfg(not(panic = "unwind"))]
compile_error!("a panic in a connector must end only its thread, so the node needs `panic = \"unwind\"`");

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use hourglass_connector::{Component, Event, Failure, Health, Reporter, Stop};
use hourglass_model::backoff::Backoff;
use hourglass_provider::api::{ProxyRequest, Request};
use hourglass_runtime::handle::ProviderHandle;
use hourglass_sinks::terminal::printable;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

const FIRST_RESTART: Duration = Duration::from_secs(1);
const LONGEST_RESTART: Duration = Duration::from_secs(15);
/// A connector that has run this long has got past whatever ended its last run.
const SETTLING_TIME: Duration = Duration::from_secs(1);
/// How often a warning is repeated to the provider, which forgets its warnings if its disk fails.
const WARNING_REFRESH: Duration = Duration::from_secs(1);
/// How long a connector has to send or acknowledge what it holds, after a stop. A followed file takes up to 3 s.
const STOP_TIMEOUT: Duration = Duration::from_secs(4);
/// A failure of many lines is cut after about this many bytes.
const MAX_WARNING_BYTES: usize = 1000;

type Run = dyn Fn(&Stop, Reporter) -> Result<(), Failure> + Send + Sync;
type ComponentHealth = BTreeMap<Component, Health>;

pub(crate) struct Connector {
    /// The name that the log and the status use for it.
    title: String,
    /// Blocks until the connector has finished, has failed, or has obeyed the stop.
    run: Arc<Run>,
}

/// Ends when the connector has finished, or at most [`STOP_TIMEOUT`] after a stop is requested.
pub(crate) async fn supervise(connector: Connector, provider: ProviderHandle, stop: Stop) {
    let (warning, changes) = watch::channel(None);
    tokio::spawn(show_in_status(connector.title.clone(), changes, provider));
    connector.keep_running(&stop, warning, STOP_TIMEOUT).await;
}

impl Connector {
    pub(crate) fn new(
        title: String,
        run: impl Fn(&Stop, Reporter) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        Connector { title, run: Arc::new(run) }
    }

    async fn keep_running(&self, stop: &Stop, warning: watch::Sender<Option<String>>, stop_timeout: Duration) {
        let mut backoff = Backoff::new(FIRST_RESTART, LONGEST_RESTART);
        while !stop.is_requested() {
            let started = Instant::now();
            let deadline = async {
                stop.requested().await;
                sleep(stop_timeout).await;
            };
            let outcome = tokio::select! {
                outcome = self.run_once(stop, &warning) => outcome,
                () = deadline => Err(Failure::other(format!("it did not stop within {stop_timeout:?}, and is abandoned"))),
            };
            self.set_warning(&warning, outcome.as_ref().err().map(on_one_line));
            if outcome.is_ok() {
                return;
            }
            if started.elapsed() > LONGEST_RESTART {
                backoff.reset();
            }
            let _ = timeout(backoff.next_delay(), stop.requested()).await;
        }
    }

    async fn run_once(&self, stop: &Stop, warning: &watch::Sender<Option<String>>) -> Result<(), Failure> {
        let settled_at = Instant::now() + SETTLING_TIME;
        let (health_sender, mut health) = watch::channel(ComponentHealth::new());
        // A connector that keeps failing says the same at each start.
        let quiet_until = if warning.borrow().is_some() { settled_at } else { Instant::now() };
        let reporter = self.reporter(health_sender, quiet_until, stop.clone());

        let (outcome_sender, mut outcome) = oneshot::channel();
        let run = self.run.clone();
        let stop = stop.clone();
        let spawned = thread::Builder::new().name("connector".into()).spawn(move || {
            let _ = outcome_sender.send(run(&stop, reporter));
        });
        spawned.map_err(|error| Failure::other(format!("cannot be started: {error}")))?;

        let mut is_settled = false;
        loop {
            tokio::select! {
                biased;
                // A panic drops the sender.
                outcome = &mut outcome => {
                    return outcome.unwrap_or_else(|_| Err(Failure::other("it panicked, and is started again; please report this as a bug")));
                }
                Ok(()) = health.changed() => {}
                () = sleep_until(settled_at), if !is_settled => is_settled = true,
            }
            let cause = health.borrow().values().find_map(describe);
            self.set_warning(warning, cause);
        }
    }

    /// The reporter runs on the connector's threads, so a flood of messages costs the provider's thread nothing.
    fn reporter(&self, health: watch::Sender<ComponentHealth>, quiet_until: Instant, stop: Stop) -> Reporter {
        let title = self.title.clone();
        Reporter::new(move |event| match event {
            Event::Info(_) if Instant::now() < quiet_until || stop.is_requested() => {}
            Event::Info(message) => tracing::info!("{title}: {}", printable(&message)),
            Event::Warning(message) | Event::Gap(message) => tracing::warn!("{title}: {}", printable(&message)),
            Event::Health(component, state) => health.send_modify(|all| _ = all.insert(component, state)),
            Event::Progress(_) => {}
        })
    }

    fn set_warning(&self, warning: &watch::Sender<Option<String>>, cause: Option<String>) {
        if *warning.borrow() == cause {
            return;
        }
        match &cause {
            Some(cause) => tracing::warn!("{}: {cause}", self.title),
            None => tracing::info!("{} works again", self.title),
        }
        warning.send_replace(cause);
    }
}

/// Keeps the provider's status up to date with a connector's warning, until the sender is dropped.
async fn show_in_status(subject: String, mut warning: watch::Receiver<Option<String>>, provider: ProviderHandle) {
    loop {
        let refresh = if warning.borrow().is_some() { WARNING_REFRESH } else { Duration::MAX };
        if let Ok(Err(_closed)) = timeout(refresh, warning.changed()).await {
            return;
        }
        let message = warning.borrow_and_update().clone();
        let _ = provider.ask(Request::Proxy(ProxyRequest::Warn { subject: subject.clone(), message })).await;
    }
}

fn describe(health: &Health) -> Option<String> {
    let cause = match health {
        Health::Healthy => return None,
        Health::FileMissing(path) => format!("there is no file {} yet; check `file`", path.display()),
        Health::Failing(cause) => cause.clone(),
    };
    Some(printable(&cause).into_owned())
}

fn on_one_line(failure: &Failure) -> String {
    let text = failure.to_string();
    let mut lines = text.lines().map(|line| printable(line.trim()));
    let mut joined = lines.next().unwrap_or_default().into_owned();
    for line in lines {
        if joined.len() < MAX_WARNING_BYTES {
            joined = format!("{}. {line}", joined.trim_end_matches('.'));
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::sync::{Mutex, mpsc};

    use super::*;

    /// Only a failing test waits this long.
    const TEST_TIMEOUT: Duration = Duration::from_secs(30);

    /// Runs a connector while `story` watches its warning, and returns the last warning once it has been stopped.
    async fn run_during(
        connector: Connector,
        story: impl AsyncFnOnce(&mut watch::Receiver<Option<String>>),
    ) -> Option<String> {
        let stop = Stop::default();
        let (sender, mut warning) = watch::channel(None);
        let story = async {
            story(&mut warning).await;
            stop.request();
        };
        let both = async { tokio::join!(connector.keep_running(&stop, sender, Duration::from_millis(500)), story) };
        timeout(TEST_TIMEOUT, both).await.unwrap();
        warning.borrow().clone()
    }

    async fn wait_for(warning: &mut watch::Receiver<Option<String>>, words: &str) {
        warning.wait_for(|cause| cause.as_ref().is_some_and(|cause| cause.contains(words))).await.unwrap();
    }

    #[tokio::test]
    async fn a_connector_that_panics_is_shown_in_the_status_and_started_again() {
        let runs = AtomicU32::new(0);
        let connector = Connector::new("test".into(), move |stop, _| {
            assert!(runs.fetch_add(1, Ordering::Relaxed) > 0, "the first run panics");
            let _ = stop.sleep(TEST_TIMEOUT);
            Ok(())
        });
        let story = async |warning: &mut watch::Receiver<Option<String>>| {
            wait_for(warning, "it panicked").await;
            warning.wait_for(Option::is_none).await.unwrap();
        };
        assert_eq!(run_during(connector, story).await, None);
    }

    #[tokio::test]
    async fn a_connector_that_hangs_shows_its_worst_component_and_is_abandoned_at_a_stop() {
        let (_release, blocked) = mpsc::channel::<()>();
        let blocked = Mutex::new(blocked);
        let connector = Connector::new("test".into(), move |_, reporter| {
            reporter.health(Component::Destination, Health::Failing("it answered 503".into()));
            reporter.health(Component::Checkpoint, Health::Failing("the disk is full".into()));
            blocked.lock().unwrap().recv().map_err(Failure::other)
        });
        let last = run_during(connector, async |warning| wait_for(warning, "503").await).await;
        assert!(last.unwrap().contains("is abandoned"));
    }
}
