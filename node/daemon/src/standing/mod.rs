//! The producers and circuits that a config declares. Each is the command that a user would type, run as a child, so
//! that a stuck file or webhook cannot hold the provider up. They reach the API by a door of their own on loopback.

mod child;
mod trouble;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use hourglass_runtime::handle::ProviderHandle;
use hourglass_runtime::shutdown::stopped;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub use self::child::{
    BOOKMARK_FAILS, OPEN_FAILS, OPEN_WORKS, POST_FAILS, POST_WORKS, follow_parent, is_standing, webhook_url,
};
use self::child::{LASTING_TROUBLES, PARENT_VARIABLE};
use self::trouble::Trouble;

/// The pause before a child is started again doubles from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(15));
/// A child that has run this long has got past whatever ended the last one. Its file is looked for as often.
const TRIAL: Duration = Duration::from_secs(1);
/// A message of many lines is cut at about this length.
const MAX_CAUSE_BYTES: usize = 1000;
/// For a child to send or acknowledge what it has in hand.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Errand {
    /// As messages name it.
    pub(crate) title: String,
    pub(crate) arguments: Vec<OsString>,
    /// Not among the arguments, which other users can see, since a URL often holds a secret.
    pub(crate) post: Option<String>,
    /// The file that it follows, and would wait for without complaint.
    pub(crate) file: Option<PathBuf>,
    pub(crate) text: Option<CircuitText>,
}

/// Where a standing circuit is written out.
#[derive(Clone, Debug)]
pub enum CircuitText {
    HcdlFile(PathBuf),
    SqlFile(PathBuf),
    Sql { title: String, sql: String },
}

impl std::fmt::Debug for Errand {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.title)
    }
}

pub(crate) struct Supervisor {
    pub(crate) door: SocketAddr,
    pub(crate) secret: Arc<str>,
    /// Where the children keep their places.
    pub(crate) state: PathBuf,
    pub(crate) provider: ProviderHandle,
}

impl Supervisor {
    /// The tasks end soon after `stopping` is set, and need the API until then.
    pub(crate) fn start(self, errands: &[Errand], stopping: &watch::Receiver<bool>) -> JoinSet<()> {
        let supervisor = Arc::new(self);
        errands.iter().map(|errand| supervisor.clone().keep_running(errand.clone(), stopping.clone())).collect()
    }

    async fn keep_running(self: Arc<Self>, errand: Errand, stopping: watch::Receiver<bool>) {
        let (mut pause, mut trouble) = (PAUSES.0, Trouble::new(self.provider.clone(), errand.title.clone()));
        loop {
            let started = Instant::now();
            let outcome = match self.spawn(&errand) {
                Ok(mut child) => tokio::select! {
                    outcome = attend(&errand, &mut child, &mut trouble) => outcome,
                    () = stopped(stopping.clone()) => return dismiss(child).await,
                },
                Err(error) => Err(format!("cannot be started: {error}")),
            };
            trouble.set(outcome.clone().err()).await;
            if outcome.is_ok() {
                return;
            }
            pause = if started.elapsed() > PAUSES.1 { PAUSES.0 } else { pause };
            tokio::select! {
                () = sleep(pause) => pause = PAUSES.1.min(pause * 2),
                () = stopped(stopping.clone()) => return,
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
}

/// Passes what a child says to the log and the status. If it fails, the last of that is the cause.
async fn attend(Errand { title, file, .. }: &Errand, child: &mut Child, trouble: &mut Trouble) -> Result<(), String> {
    let mut lines = child.stderr.take().map(|stderr| BufReader::new(stderr).lines()).ok_or("it has no stderr")?;
    let (started, mut last) = (Instant::now(), String::new());
    let mut lasting = LASTING_TROUBLES.map(|_| None::<String>);
    let mut look_at = started + TRIAL;
    loop {
        let line = match timeout_at(look_at, lines.next_line()).await {
            Ok(Ok(Some(line))) => line,
            Ok(_) => break,
            Err(_) => {
                let absent = file.as_ref().filter(|file| !file.exists());
                let absent = absent.map(|file| format!("there is no file {} yet; check `file`", file.display()));
                trouble.set(absent.or(lasting.iter().find_map(Clone::clone))).await;
                look_at = Instant::now() + TRIAL;
                continue;
            }
        };
        let Some(message) = line.strip_prefix("hourglass: ") else {
            if last.len() < MAX_CAUSE_BYTES {
                last = format!("{}. {}", last.trim_end_matches('.'), line.trim());
            }
            continue;
        };
        last = message.to_owned();
        let is_about = |(start, end): &(&str, Option<&str>)| message.starts_with(start) || *end == Some(message);
        if let Some(index) = LASTING_TROUBLES.iter().position(is_about) {
            let has_begun = message.starts_with(LASTING_TROUBLES[index].0);
            lasting[index] = has_begun.then(|| message.trim_start_matches("warning: ").to_owned());
            trouble.set(lasting.iter().find_map(Clone::clone)).await;
        } else if message.starts_with("warning") || message.starts_with("gap") {
            tracing::warn!("{title}: {message}");
        } else if started.elapsed() > TRIAL || !trouble.is_set() {
            // One that keeps failing says the same at each start.
            tracing::info!("{title}: {message}");
        }
    }
    match child.wait().await {
        Ok(status) if status.success() => Ok(()),
        Ok(status) if last.is_empty() || status.signal().is_some() => {
            Err(format!("it ended with {status}, and is started again"))
        }
        _ if last.contains(" --") => Err(format!("{} (a --flag is a key of its table)", last.trim())),
        _ => Err(last.trim().to_owned()),
    }
}

async fn dismiss(mut child: Child) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
        let _ = kill_process(pid, Signal::TERM);
        let _ = timeout(FAREWELL, child.wait()).await;
    }
}
