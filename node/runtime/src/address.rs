//! Hosts and ports, as people type them.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;
use std::str::FromStr;

use hourglass_model::excerpt;

/// The longest DNS name.
const MAX_HOST_BYTES: usize = 253;

/// `HOST:PORT`, not yet resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// As [`split_host`] gives it.
    pub host: String,
    pub port: u16,
}

/// Reads `HOST` or `HOST:PORT`. The host comes back in lower case, with no brackets and no final dot.
pub fn split_host(text: &str) -> Option<(String, Option<u16>)> {
    let (host, rest) = match text.strip_prefix('[') {
        Some(bracketed) => {
            let (address, rest) = bracketed.split_once(']')?;
            (address.parse::<Ipv6Addr>().ok()?.to_string(), rest)
        }
        None => {
            let (name, rest) = text.split_at(text.find(':').unwrap_or(text.len()));
            let name = name.strip_suffix('.').unwrap_or(name);
            let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
            (is_name && (1..=MAX_HOST_BYTES).contains(&name.len())).then(|| (name.to_ascii_lowercase(), rest))?
        }
    };
    let port = if rest.is_empty() { None } else { Some(rest.strip_prefix(':')?.parse().ok()?) };
    Some((host, port))
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<HostPort, String> {
        match split_host(text) {
            Some((host, Some(port))) => Ok(HostPort { host, port }),
            _ => Err(format!(
                "`{}` is not HOST:PORT; write it as `127.0.0.1:16800`, `core.example.org:16800` or `[::1]:16800`, \
                 with a port of at most 65535",
                excerpt(text)
            )),
        }
    }
}

impl Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let HostPort { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
