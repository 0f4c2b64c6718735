//! Listening sockets, the addresses at which they can be reached, and the limit on file descriptors.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use hourglass_provider::Addresses;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::TcpListener;

use crate::address::HostPort;
use crate::error::{NodeError, cannot_start};

/// The pause after a failed accept. Otherwise it would fail again at once, as when descriptors have run out.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// With this keepalive, the connection of a client that has vanished ends after about a minute, and so stops renewing
/// its lease.
pub const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);
/// Room for every edge of a restarted core to connect at once.
const BACKLOG: i32 = 1024;
/// The most descriptors that macOS grants, although it calls its hard limit infinite.
const FALLBACK_DESCRIPTORS: u64 = 10_240;

/// A name with both kinds of address, such as `localhost`, means the IPv4 one, which is where clients look first.
pub fn resolve(flag: &str, address: &HostPort) -> Result<SocketAddr, NodeError> {
    let found = address
        .to_string()
        .to_socket_addrs()
        .and_then(|all| all.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| io::Error::other("the name has no address")));
    found.map_err(|error| {
        // No top-level domain is a number, so this is a mistyped IP address. Any other failure may pass, as at boot.
        if address.host.rsplit('.').next().is_some_and(|label| label.bytes().all(|byte| byte.is_ascii_digit())) {
            return NodeError::Settings(format!("--{flag}: `{}` is neither an IP address nor a name", address.host));
        }
        NodeError::Failed(format!(
            "--{flag}: cannot resolve `{address}` ({error}); check the name and DNS, or give an address of this machine"
        ))
    })
}

/// Also returns the bound address, which has the port that the system picked if 0 was asked for.
pub fn bind(flag: &str, address: SocketAddr) -> Result<(TcpListener, SocketAddr), NodeError> {
    let (listener, bound) = bind_std(flag, address)?;
    Ok((TcpListener::from_std(listener).map_err(cannot_start)?, bound))
}

/// Like [`bind`], for a listener that a runtime on another thread will use. It is in non-blocking mode.
pub fn bind_std(flag: &str, address: SocketAddr) -> Result<(std::net::TcpListener, SocketAddr), NodeError> {
    let bound = listen(address).and_then(|listener| listener.local_addr().map(|bound| (listener, bound)));
    bound.map_err(|error| {
        NodeError::Failed(match error.kind() {
            io::ErrorKind::AddrInUse => {
                format!("{address} is already in use, perhaps by another node; stop that, or choose another --{flag}")
            }
            _ => format!("cannot listen on {address}: {error}; choose another --{flag}"),
        })
    })
}

/// Fails if the port is taken, but not because connections of an earlier run are still winding down.
fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// `listening` is `None` on an edge.
pub fn addresses(advertise: &[HostPort], listening: Option<SocketAddr>, api: SocketAddr) -> Addresses {
    let interfaces: Vec<IpAddr> = if_addrs::get_if_addrs()
        .unwrap_or_default()
        .iter()
        .filter(|interface| !interface.is_loopback() && !interface.is_link_local())
        .map(if_addrs::Interface::ip)
        .collect();
    addresses_among(&interfaces, advertise, listening, api)
}

fn addresses_among(
    interfaces: &[IpAddr],
    advertise: &[HostPort],
    listening: Option<SocketAddr>,
    api: SocketAddr,
) -> Addresses {
    let advertised = match listening {
        None => Vec::new(),
        Some(bound) if advertise.is_empty() => reached_at(interfaces, bound).iter().map(ToString::to_string).collect(),
        Some(_) => advertise.iter().map(ToString::to_string).collect(),
    };
    let mut aliases = Vec::new();
    for bound in listening.into_iter().chain([api]) {
        for address in reached_at(interfaces, bound) {
            aliases.push(address.to_string());
            if address.ip().is_loopback() {
                aliases.push(format!("localhost:{}", address.port()));
            }
        }
        if bound.ip().is_unspecified() {
            aliases.push(bound.to_string());
        }
    }
    Addresses { advertised, aliases }
}

/// Where a bound socket can be reached, best first.
fn reached_at(interfaces: &[IpAddr], bound: SocketAddr) -> Vec<SocketAddr> {
    if !bound.ip().is_unspecified() {
        return vec![bound];
    }
    // A socket on `[::]` takes IPv4 too.
    let mut ips: Vec<IpAddr> = interfaces.iter().copied().filter(|ip| ip.is_ipv4() || bound.is_ipv6()).collect();
    ips.sort_by_key(IpAddr::is_ipv6);
    ips.push(Ipv4Addr::LOCALHOST.into());
    ips.into_iter().map(|ip| SocketAddr::new(ip, bound.port())).collect()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_ascii_lowercase()
}

/// Raises the limit on open descriptors as far as it goes, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(FALLBACK_DESCRIPTORS).max(current.unwrap_or(0));
    let raised = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    if raised.is_ok() { wanted } else { current.unwrap_or(wanted) }
}

pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_nodes_cannot_share_a_port() {
        let first = listen("127.0.0.1:0".parse().unwrap()).unwrap();
        assert_eq!(listen(first.local_addr().unwrap()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }

    #[test]
    fn a_core_advertises_what_it_was_told_or_else_where_it_can_be_reached() {
        let interfaces = ["2001:db8::7".parse().unwrap(), "192.0.2.7".parse().unwrap()];
        let api = "127.0.0.1:2".parse().unwrap();
        let of = |advertise: &[HostPort], listening: &str| {
            addresses_among(&interfaces, advertise, listening.parse().ok(), api)
        };
        assert_eq!(of(&[], "0.0.0.0:1").advertised, ["192.0.2.7:1", "127.0.0.1:1"]);
        assert_eq!(of(&[], "[::]:1").advertised, ["192.0.2.7:1", "[2001:db8::7]:1", "127.0.0.1:1"]);
        assert_eq!(of(&[], "192.0.2.7:1").advertised, ["192.0.2.7:1"]);

        let told = of(&["core.example:9".parse().unwrap()], "127.0.0.1:1");
        assert_eq!(told.advertised, ["core.example:9"]);
        assert_eq!(told.aliases, ["127.0.0.1:1", "localhost:1", "127.0.0.1:2", "localhost:2"]);
        assert!(of(&["core.example:9".parse().unwrap()], "an edge").advertised.is_empty());
    }
}
