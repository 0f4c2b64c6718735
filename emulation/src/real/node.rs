//! One `hourglass node` as a child process, with a temporary data directory and ports that the system picks.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use hourglass_client::Client;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::process::Process;

/// A node starts or stops within a second; this allows for a debug build on a machine that is very busy.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);
const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Dropping it kills the process and removes its files.
pub struct Node {
    // The process comes before the directory, so that it is dropped first.
    process: Option<Process>,
    directory: TempDir,
    binary: PathBuf,
    flags: Vec<String>,
    api: SocketAddr,
    listen: Option<SocketAddr>,
    /// Its ports are held while it is down, so that nothing else is given them.
    held_ports: Vec<Socket>,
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
}

impl Node {
    /// Starts a founder, or with `--join` among the flags a further core, and waits until it serves.
    pub fn core(binary: &Path, flags: &[&str]) -> Result<Node, NodeError> {
        Node::new(binary, flags, Some(ANY_PORT))
    }

    /// Starts an edge, whose flags hold its `--join`, and waits until it serves.
    pub fn edge(binary: &Path, flags: &[&str]) -> Result<Node, NodeError> {
        Node::new(binary, flags, None)
    }

    fn new(binary: &Path, flags: &[&str], listen: Option<SocketAddr>) -> Result<Node, NodeError> {
        let mut node = Node {
            process: None,
            directory: tempfile::Builder::new().prefix("hourglass-").tempdir()?,
            binary: binary.into(),
            flags: flags.iter().map(ToString::to_string).collect(),
            api: ANY_PORT,
            listen,
            held_ports: Vec::new(),
        };
        node.restart()?;
        Ok(node)
    }

    /// The same before and after a restart.
    pub fn api(&self) -> SocketAddr {
        self.api
    }

    /// Where a core listens for other providers.
    pub fn listen(&self) -> Option<SocketAddr> {
        self.listen
    }

    pub fn client(&self) -> Client {
        Client::new(&self.api.to_string()).expect("a socket address is HOST:PORT")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    /// The most memory that it has had resident in this run, in bytes. Only Linux tells.
    pub fn peak_memory(&self) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.as_ref()?.id())).ok()?;
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
        Some(kibibytes.parse::<u64>().ok()? << 10)
    }

    /// All that it has written to stderr, in every run.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.directory.path().join("stderr.log")
    }

    /// As `kill -9`. Returns once the process is gone.
    pub fn kill(&mut self) {
        if self.process.take().is_some() {
            self.held_ports = self.listen.into_iter().chain([self.api]).flat_map(hold).collect();
        }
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

    /// Starts it on the same data and addresses, after a `kill -9` if it is running, and waits until it serves.
    pub fn restart(&mut self) -> Result<(), NodeError> {
        self.kill();
        let earlier_runs = self.log().lines().filter_map(ready_addresses).count();
        let mut command = Command::new(&self.binary);
        command.arg("node").args(&self.flags).arg("--data-dir").arg(self.data_dir());
        command.arg(format!("--api={}", self.api)).args(self.listen.map(|listen| format!("--listen={listen}")));
        let log = File::options().create(true).append(true).open(self.log_path())?;
        self.held_ports.clear();
        self.process = Some(Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log))?);

        (self.api, self.listen) = self.wait_to("start", |node| match node.exit_status()? {
            Some(status) => Err(NodeError::Exited { status, log: node.log() }),
            None => Ok(node.log().lines().filter_map(ready_addresses).nth(earlier_runs)),
        })?;
        Ok(())
    }

    fn exit_status(&mut self) -> Result<Option<ExitStatus>, NodeError> {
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
                None if Instant::now() > deadline => return Err(NodeError::Stuck { awaited, log: self.log() }),
                None => sleep(POLL),
            }
        }
    }
}

/// Reads `hourglass: NAME is ready: api http://HOST:PORT[, listening on HOST:PORT]`.
fn ready_addresses(line: &str) -> Option<(SocketAddr, Option<SocketAddr>)> {
    let (_, addresses) = line.split_once(" is ready: api http://")?;
    Some(match addresses.split_once(", listening on ") {
        Some((api, listen)) => (api.parse().ok()?, Some(listen.parse().ok()?)),
        None => (addresses.parse().ok()?, None),
    })
}

/// Bound and not listening, so that a dial is refused as it would be with nobody there.
fn hold(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}
