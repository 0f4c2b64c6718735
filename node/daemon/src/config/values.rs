//! Addresses, hosts, origins and counts, as people type them.

use std::fmt::Display;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::str::FromStr;

use hourglass_model::{ProviderName, excerpt};
use hourglass_runtime::address::{HostPort, split_host};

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
