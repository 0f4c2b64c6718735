//! Addresses, hosts, origins and counts, as people type them.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::str::FromStr;

use hourglass_model::{ProviderName, excerpt};

/// The longest DNS name.
const MAX_HOST_BYTES: usize = 253;

/// `HOST:PORT`, not yet resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HostPort {
    /// As [`split_host`] gives it.
    pub(crate) host: String,
    pub(crate) port: u16,
}

/// Addresses that cores advertise, each with the one to dial in its place.
#[derive(Clone, Debug, Default)]
pub(crate) struct Detours(pub(super) Vec<(HostPort, HostPort)>);

impl Detours {
    pub(crate) fn route(&self, address: String) -> String {
        let wanted = address.parse::<HostPort>().ok();
        let detour = self.0.iter().find(|(advertised, _)| Some(advertised) == wanted.as_ref());
        detour.map_or(address, |(_, other)| other.to_string())
    }
}

/// The scheme, host and port of a web page. Two spellings of one origin are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    scheme: String,
    host: String,
    port: Option<u16>,
}

/// Reads `HOST` or `HOST:PORT`. The host comes back in lower case, with no brackets and no final dot.
pub(crate) fn split_host(text: &str) -> Option<(String, Option<u16>)> {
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

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Origin, String> {
        let read = || {
            let (scheme, rest) = text.split_once("://")?;
            let scheme = scheme.to_ascii_lowercase();
            let (host, port) = split_host(rest.strip_suffix('/').unwrap_or(rest))?;
            let port = port.filter(|port| !matches!((scheme.as_str(), port), ("http", 80) | ("https", 443)));
            scheme.starts_with(|first: char| first.is_ascii_alphabetic()).then_some(Origin { scheme, host, port })
        };
        read().ok_or_else(|| {
            let text = excerpt(text);
            format!("`{text}` is not an origin; name one, with no path or wildcard, such as `http://localhost:3000`")
        })
    }
}

pub(super) fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|error: T::Err| error.to_string())
}

/// Each text may itself be a list, with commas.
pub(super) fn each<T>(texts: &[String], read: fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    texts.iter().flat_map(|text| text.split(',')).map(|text| read(text.trim())).collect()
}

pub(super) fn dialable(text: &str) -> Result<HostPort, String> {
    let address: HostPort = text.parse()?;
    if address.port == 0 || address.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified()) {
        return Err(format!("nobody can dial `{address}`; give the host and port at which others reach this node"));
    }
    Ok(address)
}

pub(super) fn detour(text: &str) -> Result<(HostPort, HostPort), String> {
    let (advertised, other) = text.split_once('=').ok_or_else(|| {
        format!("`{}` is not CORE=OTHER; write it as `core.example.org:16800=127.0.0.1:9000`", excerpt(text))
    })?;
    Ok((dialable(advertised.trim())?, dialable(other.trim())?))
}

/// A port is dropped, since an allowed host is allowed on any.
pub(super) fn host(text: &str) -> Result<String, String> {
    let host = split_host(text).map(|(host, _)| host).or_else(|| Some(text.parse::<Ipv6Addr>().ok()?.to_string()));
    host.ok_or_else(|| {
        format!("`{}` is not a host; name one, with no scheme or wildcard, such as `gateway.local`", excerpt(text))
    })
}

pub(super) fn directory(text: &str) -> Result<PathBuf, String> {
    if text.trim().is_empty() {
        return Err("it is empty; name a directory".into());
    }
    if text.contains(char::is_control) {
        return Err(format!("`{}` holds a control character; in TOML, put a path in 'single quotes'", excerpt(text)));
    }
    // No shell reads a config file, or the value in `--data-dir=~/data`.
    match (PathBuf::from(text).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Ok(home.join(rest)),
        _ => Ok(text.into()),
    }
}

pub(super) fn count(text: &str, ceiling: usize) -> Result<usize, String> {
    let count = text.trim().replace('_', "").parse().ok().filter(|count| (1..=ceiling).contains(count));
    count.ok_or_else(|| format!("`{}` is not a whole number from 1 to {ceiling}", excerpt(text)))
}

pub(super) fn name_of_host(host_name: &str) -> ProviderName {
    let label = host_name.split('.').next().unwrap_or_default();
    label.parse().or_else(|_| "hourglass".parse()).expect("`hourglass` is a valid name")
}
