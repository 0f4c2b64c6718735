//! The producers and circuits that a config declares. Each is the command that a user would type, run as a child, so
//! that a stuck file or webhook cannot hold the provider up. They reach the API by a door of their own on loopback.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

const PARENT_VARIABLE: &str = "HOURGLASS_PARENT";
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
/// For a child to send or acknowledge what it has in hand.
const FAREWELL: Duration = Duration::from_secs(2);
/// What `--post` says, after its name, when its URL fails and when it works again.
const POST_FAILS: &str = "cannot post";
const POST_WORKS: &str = "posting works again";

#[derive(Clone)]
pub(crate) struct Errand {
    /// As messages name it.
    pub(crate) title: String,
    pub(crate) arguments: Vec<OsString>,
    /// Not among the arguments, which other users can see, since a URL often holds a secret.
    pub(crate) post: Option<String>,
    /// The file that it follows, and would wait for without complaint.
    pub(crate) file: Option<PathBuf>,
}

impl std::fmt::Debug for Errand {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.title)
    }
}

/// What is wrong with each errand, by its title.
#[derive(Clone, Default)]
pub(crate) struct Troubles(Arc<Mutex<BTreeMap<String, String>>>);

impl Troubles {
    pub(crate) fn warnings(&self) -> Vec<String> {
        let troubles = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        troubles.iter().map(|(title, trouble)| format!("{title}: {trouble}")).collect()
    }

    fn has(&self, title: &str) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).contains_key(title)
    }

    /// Logs a change.
    fn set(&self, title: &str, trouble: Option<&str>) {
        let mut troubles = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match trouble {
            Some(trouble) if troubles.insert(title.into(), trouble.into()).as_deref() != Some(trouble) => {
                tracing::warn!("{title}: {trouble}");
            }
            None if troubles.remove(title).is_some() => tracing::info!("{title} works again"),
            _ => {}
        }
    }
}

pub(crate) struct Supervisor {
    pub(crate) door: SocketAddr,
    pub(crate) secret: Arc<str>,
    /// Where the children keep their places.
    pub(crate) state: PathBuf,
    pub(crate) troubles: Troubles,
}

impl Supervisor {
    /// The tasks end soon after `stopping` is set, and need the API until then.
    pub(crate) fn start(self, errands: &[Errand], stopping: &watch::Receiver<bool>) -> JoinSet<()> {
        let supervisor = Arc::new(self);
        errands.iter().map(|errand| supervisor.clone().keep_running(errand.clone(), stopping.clone())).collect()
    }

    async fn keep_running(self: Arc<Self>, errand: Errand, mut stopping: watch::Receiver<bool>) {
        let mut pause = PAUSES.0;
        loop {
            let started = Instant::now();
            let outcome = match self.spawn(&errand) {
                Ok(mut child) => tokio::select! {
                    outcome = self.attend(&errand, &mut child) => outcome,
                    () = stopped(&mut stopping) => return dismiss(child).await,
                },
                Err(error) => Err(format!("cannot be started: {error}")),
            };
            self.troubles.set(&errand.title, outcome.as_ref().err().map(String::as_str));
            if outcome.is_ok() {
                return;
            }
            pause = if started.elapsed() > PAUSES.1 { PAUSES.0 } else { PAUSES.1.min(pause * 2) };
            tokio::select! {
                () = sleep(pause / 2) => {}
                () = stopped(&mut stopping) => return,
            }
        }
    }

    fn spawn(&self, errand: &Errand) -> std::io::Result<Child> {
        // This one is still there once an upgrade has replaced the file.
        let running = Path::new("/proc/self/exe");
        let mut command = Command::new(if running.exists() { running.into() } else { std::env::current_exe()? });
        command.arg0("hourglass").args(&errand.arguments).process_group(0).kill_on_drop(true);
        command.env("HOURGLASS_API", self.door.to_string()).env("HOURGLASS_TOKEN", &*self.secret);
        command.env("XDG_STATE_HOME", std::path::absolute(&self.state)?);
        command.env(PARENT_VARIABLE, std::process::id().to_string());
        command.env_remove("HOURGLASS_POST").envs(errand.post.iter().map(|url| ("HOURGLASS_POST", url)));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
    }

    /// Passes what it says to the log. If it fails, the last of that is the cause.
    async fn attend(&self, Errand { title, file, .. }: &Errand, child: &mut Child) -> Result<(), String> {
        let mut lines = child.stderr.take().map(|stderr| BufReader::new(stderr).lines()).ok_or("it has no stderr")?;
        let (mut last, mut is_proven) = (String::new(), false);
        loop {
            let line = match timeout(PAUSES.0, lines.next_line()).await {
                Ok(Ok(Some(line))) => line,
                Ok(_) => break,
                Err(_) if std::mem::replace(&mut is_proven, true) && file.is_none() => continue,
                // It has outlived whatever ended the last one.
                Err(_) => {
                    let absent = file.as_ref().filter(|file| !file.exists());
                    let trouble = absent.map(|file| format!("there is no file {} yet; check `file`", file.display()));
                    self.troubles.set(title, trouble.as_deref());
                    continue;
                }
            };
            let Some(message) = line.strip_prefix("hourglass: ") else {
                last =
                    if last.len() < 1000 { format!("{}. {}", last.trim_end_matches('.'), line.trim()) } else { last };
                continue;
            };
            last = message.to_owned();
            if message.starts_with(POST_FAILS) || message.starts_with(POST_WORKS) {
                is_proven = true;
                self.troubles.set(title, message.starts_with(POST_FAILS).then_some(message));
            } else if message.starts_with("warning") || message.starts_with("gap") {
                tracing::warn!("{title}: {message}");
            } else if is_proven || !self.troubles.has(title) {
                tracing::info!("{title}: {message}");
            }
        }
        match child.wait().await {
            Ok(status) if status.success() => Ok(()),
            Ok(status) if last.is_empty() => Err(format!("it ended with {status}, and is started again")),
            _ => Err(last.trim().to_owned()),
        }
    }
}

async fn stopped(stopping: &mut watch::Receiver<bool>) {
    let _ = stopping.wait_for(|stopping| *stopping).await;
}

async fn dismiss(mut child: Child) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
        let _ = kill_process(pid, Signal::TERM);
        let _ = timeout(FAREWELL, child.wait()).await;
    }
}

/// In a command that a node has started, makes sure that it does not outlive that node.
pub fn follow_parent() {
    let Some(parent) = std::env::var(PARENT_VARIABLE).ok().and_then(|id| Pid::from_raw(id.parse().ok()?)) else {
        return;
    };
    std::thread::spawn(move || {
        while rustix::process::getppid() == Some(parent) {
            std::thread::sleep(Duration::from_millis(200));
        }
        std::process::exit(1);
    });
}

/// Whether this process is a node's standing producer or circuit.
pub fn is_standing() -> bool {
    std::env::var_os(PARENT_VARIABLE).is_some()
}
