//! Parsers for the values of settings, as people type them.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use hourglass_model::{ProviderName, excerpt, format_size, parse_size};
use hourglass_provider::ModuleSenders;
use hourglass_runtime::address::{HostPort, split_host};

use super::fields::Text;

pub(super) fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|error: T::Err| error.to_string())
}

/// Each text may itself be a list, with commas.
pub(super) fn each<T>(texts: &[Text], read: fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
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

pub(super) fn count(text: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let count = text.trim().replace('_', "").parse().ok().filter(|count| range.contains(count));
    count.ok_or_else(|| format!("`{}` is not a whole number from {} to {}", excerpt(text), range.start(), range.end()))
}

pub(super) fn positive_size(text: &str) -> Result<u64, String> {
    match parse_size(text).map_err(|error| error.to_string())? {
        0 => Err("nothing would fit; give a size above zero, such as `64MiB`".into()),
        bytes => Ok(bytes),
    }
}

pub(super) fn size_up_to(text: &str, ceiling: usize) -> Result<usize, String> {
    let bytes = usize::try_from(positive_size(text)?).ok().filter(|bytes| *bytes <= ceiling);
    bytes.ok_or_else(|| format!("it can be at most {}", format_size(ceiling as u64)))
}

pub(super) fn is_json(format: &str) -> Result<bool, String> {
    match format.trim().to_ascii_lowercase().as_str() {
        "json" => Ok(true),
        "text" => Ok(false),
        _ => Err("write `text` or `json`".into()),
    }
}

pub(super) fn module_senders(texts: &[Text]) -> Result<ModuleSenders, String> {
    let words = each(texts, |word| Ok(word.to_owned()))?;
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["any"] => Ok(ModuleSenders::Any),
        ["none"] => Ok(ModuleSenders::Only(BTreeSet::new())),
        ref names if names.contains(&"any") || names.contains(&"none") => {
            Err("give `any`, or `none`, or the names of providers".into())
        }
        ref names => names.iter().map(|name| parse(name)).collect::<Result<_, _>>().map(ModuleSenders::Only),
    }
}

pub(super) fn name_of_host(host_name: &str) -> ProviderName {
    let label = host_name.split('.').next().unwrap_or_default();
    label.parse().or_else(|_| "hourglass".parse()).expect("`hourglass` is a valid name")
}
