//! One `hourglass node` as a child process, with a temporary data directory and ports that the system picks.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hourglass_client::Client;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::process::Process;
use super::{ANY_PORT, POLL};

/// A node starts or stops within a second; this allows for a debug build on a machine that is very busy.
const PATIENCE: Duration = Duration::from_secs(30);
const READY: &str = " is ready: api http";
/// Enough for a panic's message, or a refusal and what led to it.
const LAST_LINES: usize = 12;

/// Dropping it kills the process and removes its files.
pub struct Node {
    // The process comes before the directory, so that it is dropped first.
    process: Option<Process>,
    directory: TempDir,
    binary: PathBuf,
    pub(super) flags: Vec<String>,
    /// While this is set, nothing is waited for.
    pub(super) is_cancelled: Arc<AtomicBool>,
    api: Port,
    listen: Option<Port>,
}

/// A port that is bound but not listening. The system gives it to nobody else, a node may still listen on it, and a
/// dial is refused while no node does.
pub(super) struct Port {
    pub(super) address: SocketAddr,
    _socket: Socket,
}

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("cannot run a node: {0}")]
    Io(#[from] io::Error),
    #[error("a node ended before it was ready ({status}); its log:\n{log}")]
    Exited { status: ExitStatus, log: String },
    #[error("a node did not {awaited} within {PATIENCE:?}; its log:\n{log}")]
    Stuck { awaited: &'static str, log: String },
    #[error("the node is not running")]
    Down,
    #[error("interrupted")]
    Cancelled,
}

impl Node {
    /// Starts a founder, or with `--join` among the flags a further core, and waits until it serves.
    pub fn core(binary: &Path, flags: &[&str]) -> Result<Node, NodeError> {
        Node::new(binary, true)?.start_with(flags)
    }

    /// Starts an edge, whose flags hold its `--join`, and waits until it serves.
    pub fn edge(binary: &Path, flags: &[&str]) -> Result<Node, NodeError> {
        Node::new(binary, false)?.start_with(flags)
    }

    /// A node that has its addresses, and does not run yet.
    pub(super) fn new(binary: &Path, is_core: bool) -> io::Result<Node> {
        Ok(Node {
            process: None,
            directory: tempfile::Builder::new().prefix("hourglass-").tempdir()?,
            binary: binary.into(),
            flags: Vec::new(),
            is_cancelled: Arc::default(),
            api: Port::reserve()?,
            listen: is_core.then(Port::reserve).transpose()?,
        })
    }

    fn start_with(mut self, flags: &[&str]) -> Result<Node, NodeError> {
        self.flags = flags.iter().map(ToString::to_string).collect();
        self.restart()?;
        Ok(self)
    }

    /// The API address, which stays the same across restarts.
    pub fn api(&self) -> SocketAddr {
        self.api.address
    }

    /// Where a core listens for other providers.
    pub fn listen(&self) -> Option<SocketAddr> {
        self.listen.as_ref().map(|port| port.address)
    }

    pub fn client(&self) -> Client {
        Client::new(&self.api().to_string()).expect("a socket address is HOST:PORT")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.path("data")
    }

    /// A path beside the data directory, which is removed with it.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The node's peak resident memory in this run, in bytes.
    pub fn peak_memory(&self) -> Option<u64> {
        peak_memory(self.process.as_ref()?.id())
    }

    /// Everything that the node has written to stderr, in every run.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.path("stderr.log")
    }

    pub(super) fn end_of_log(&self) -> String {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len().saturating_sub(LAST_LINES)..].join("\n")
    }

    /// Runs `action` while the node's files cannot change, whether the node runs or not.
    pub(super) fn frozen<T>(&mut self, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        match &mut self.process {
            Some(process) => process.frozen(action),
            None => action(),
        }
    }

    /// As `kill -9`. Returns once the process is gone.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Sends SIGTERM, and waits for it to end.
    pub fn terminate(&mut self) -> Result<ExitStatus, NodeError> {
        self.process.as_mut().ok_or(NodeError::Down)?.terminate()?;
        self.wait_for_exit()
    }

    pub fn wait_for_exit(&mut self) -> Result<ExitStatus, NodeError> {
        let status = self.wait_to("stop", Node::exit_status)?;
        self.kill();
        Ok(status)
    }

    /// Starts the node on the same data and addresses, after a `kill -9` if it is running, and waits until it serves.
    pub fn restart(&mut self) -> Result<(), NodeError> {
        self.kill();
        let earlier_runs = self.log().matches(READY).count();
        let mut command = Command::new(&self.binary);
        command.arg("node").args(&self.flags).arg("--data-dir").arg(self.data_dir());
        command.arg(format!("--api={}", self.api())).args(self.listen().map(|listen| format!("--listen={listen}")));
        let log = File::options().create(true).append(true).open(self.log_path())?;
        self.process = Some(Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log))?);

        self.wait_to("start", |node| match node.exit_status()? {
            Some(status) => Err(NodeError::Exited { status, log: node.end_of_log() }),
            None => Ok((node.log().matches(READY).count() > earlier_runs).then_some(())),
        })
    }

    pub(super) fn exit_status(&mut self) -> Result<Option<ExitStatus>, NodeError> {
        Ok(self.process.as_mut().ok_or(NodeError::Down)?.exit_status()?)
    }

    fn wait_to<T>(
        &mut self,
        awaited: &'static str,
        look: impl Fn(&mut Node) -> Result<Option<T>, NodeError>,
    ) -> Result<T, NodeError> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match look(self)? {
                Some(found) => return Ok(found),
                None if self.is_cancelled.load(SeqCst) => return Err(NodeError::Cancelled),
                None if Instant::now() > deadline => return Err(NodeError::Stuck { awaited, log: self.end_of_log() }),
                None => sleep(POLL),
            }
        }
    }
}

impl Port {
    pub(super) fn reserve() -> io::Result<Port> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&ANY_PORT.into())?;
        let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Port { address, _socket: socket })
    }
}

/// A process's peak resident memory, in bytes. Available only on Linux.
pub fn peak_memory(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}
