//! An edge and a core as network namespaces, joined by a veth pair or through a slow link.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::Outcome;
use crate::packets::SlowLink;
use crate::process::find_program;

/// From the range that is kept for benchmarks (RFC 2544).
pub const EDGE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const CORE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
/// Every interface has this address, so that no ARP is needed, or counted.
const HARDWARE: &str = "02:00:00:00:00:01";
const NOBODY: &str = "02:00:00:00:00:02";

pub struct Network {
    pub edge: Host,
    pub core: Host,
    _middle: Option<(SlowLink, Host)>,
}

/// A network namespace, which lasts as long as the process that holds it.
pub struct Host {
    holder: Child,
}

impl Network {
    /// With `is_metered`, a packet is never longer than on Ethernet, so that every header is counted.
    pub fn direct(is_metered: bool) -> Outcome<Network> {
        let (edge, core) = (Host::new()?, Host::new()?);
        edge.join("up", &core, "down", is_metered)?;
        edge.address("up", EDGE, CORE)?;
        core.address("down", CORE, EDGE)?;
        Ok(Network { edge, core, _middle: None })
    }

    /// Each packet is queued and delayed on its way, so that TCP behaves as it would there.
    pub fn slow(bits_a_second: f64, one_way: std::time::Duration) -> Outcome<Network> {
        let (edge, core, middle) = (Host::new()?, Host::new()?, Host::new()?);
        for (host, side, own, other) in [(&edge, "up", EDGE, CORE), (&core, "down", CORE, EDGE)] {
            host.join(side, &middle, side, true)?;
            host.address(side, own, other)?;
            middle.ip(&format!("route add {own} dev {side}"))?;
            middle.ip(&format!("neighbour add {own} dev {side} lladdr {HARDWARE}"))?;
        }
        let link = middle.run(|| SlowLink::start(bits_a_second, one_way))?;
        Ok(Network { edge, core, _middle: Some((link, middle)) })
    }

    /// While it is cut, packets vanish and nobody is told.
    pub fn set_cut(&self, is_cut: bool) -> Outcome<()> {
        let address = if is_cut { NOBODY } else { HARDWARE };
        self.edge.ip(&format!("neighbour replace {CORE} dev up lladdr {address}"))?;
        self.core.ip(&format!("neighbour replace {EDGE} dev down lladdr {address}"))
    }

    /// Both directions on the edge's interface, with their Ethernet headers.
    pub fn link_bytes(&self) -> Outcome<f64> {
        Ok(self.edge.counter("up", 0)? + self.edge.counter("up", 8)?)
    }

    pub fn bytes_at_core(&self) -> Outcome<f64> {
        self.core.counter("down", 0)
    }
}

impl Host {
    pub fn new() -> Outcome<Host> {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "echo; read -r line"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut host = Host { holder: command.spawn()? };
        BufReader::new(host.holder.stdout.take().ok_or("no pipe")?).read_line(&mut String::new())?;
        // A kernel without IPv6 has none of its chatter either.
        host.run(|| Ok(fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1").is_ok()))?;
        host.ip("link set lo up")?;
        Ok(host)
    }

    /// Sockets that it opens, and processes that it starts, stay on this host.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Outcome<T> + Send) -> Outcome<T> {
        let namespace = File::open(format!("/proc/{}/ns/net", self.holder.id()))?;
        let inside = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).map_err(|_| "a thread panicked")?
    }

    fn ip(&self, words: &str) -> Outcome<()> {
        let program = find_program("ip", "IP_COMMAND").ok_or("`ip` is missing; install iproute2")?;
        let output = self.run(|| Ok(Command::new(program).args(words.split(' ')).output()?))?;
        if output.status.success() {
            return Ok(());
        }
        Err(format!("ip {words}: {}", String::from_utf8_lossy(&output.stderr)).into())
    }

    fn join(&self, own: &str, other: &Host, theirs: &str, is_metered: bool) -> Outcome<()> {
        self.ip(&format!("link add name {own} type veth peer name {theirs} netns {}", other.holder.id()))?;
        let segments = if is_metered { " gso_max_segs 1" } else { "" };
        self.ip(&format!("link set dev {own} address {HARDWARE}{segments} up"))?;
        other.ip(&format!("link set dev {theirs} address {HARDWARE}{segments} up"))
    }

    fn address(&self, device: &str, own: Ipv4Addr, other: Ipv4Addr) -> Outcome<()> {
        self.ip(&format!("address add {own}/24 dev {device}"))?;
        self.ip(&format!("neighbour add {other} dev {device} lladdr {HARDWARE}"))
    }

    fn counter(&self, device: &str, column: usize) -> Outcome<f64> {
        let table = fs::read_to_string(format!("/proc/{}/net/dev", self.holder.id()))?;
        let row = table.lines().find_map(|line| line.trim().strip_prefix(device)?.strip_prefix(':'));
        Ok(row.and_then(|row| row.split_whitespace().nth(column)).ok_or("no such interface")?.parse()?)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
