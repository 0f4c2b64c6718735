//! The `[[mote]]` tables, whose keys are the arguments of `hourglass mote`.

use std::path::Path;

use hourglass_model::parse_interval;
use hourglass_sensor_proxies::mote::Source;

use super::ConfigError;
use super::section::Section;
use super::values::{each, parse};
use crate::mote::MoteSettings;

const KEYS: [&str; 11] = [
    "source",
    "topic",
    "name",
    "predicates",
    "allow",
    "platform",
    "sensor",
    "packets",
    "interval",
    "min-interval",
    "forward",
];

/// A relative path is taken from `directory`.
pub(super) fn read(top: &Section<'_>, directory: &Path) -> Result<Vec<MoteSettings>, ConfigError> {
    let mut proxies: Vec<MoteSettings> = Vec::new();
    for section in top.sections("mote", "[[mote]]", &KEYS)? {
        let proxy = proxy(&section, directory)?;
        if proxies.iter().any(|other| other.service_name() == proxy.service_name()) {
            return Err(
                section.fault("name", "an earlier [[mote]] has this name, or this topic and none; give another")
            );
        }
        let is_same_place = |other: &MoteSettings| other.source.to_string() == proxy.source.to_string();
        if !matches!(proxy.source, Source::Simulated(_)) && proxies.iter().any(is_same_place) {
            return Err(section.fault("source", "an earlier [[mote]] reads it already; keep one"));
        }
        proxies.push(proxy);
    }
    Ok(proxies)
}

fn proxy(section: &Section<'_>, directory: &Path) -> Result<MoteSettings, ConfigError> {
    let mut proxy = MoteSettings::new(section.required("source", parse)?, section.required("topic", parse)?);
    if let Source::Path { path, .. } = &mut proxy.source {
        *path = directory.join(&path);
    }
    proxy.name = section.optional("name", parse)?;
    proxy.predicates = section.predicates("predicates")?;
    proxy.allow = section.list("allow", |texts| Ok(each(texts, parse)?.into_iter().collect()))?;
    proxy.platform = section.optional("platform", parse)?;
    proxy.sensor = section.optional("sensor", parse)?;
    proxy.interval = section.optional("interval", parse_interval)?;
    proxy.min_interval = section.optional("min-interval", parse_interval)?;
    section.optional("packets", |path| proxy.read_packets(&directory.join(path)))?;
    section.optional("forward", |address| proxy.forward_at(address))?;
    proxy.check().map_err(|cause| section.fault("[[mote]]", cause))?;
    Ok(proxy)
}
