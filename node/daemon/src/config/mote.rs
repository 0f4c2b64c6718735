//! The `[[mote]]` tables, whose keys are the arguments of `hourglass mote`.

use std::path::Path;
use std::time::Duration;

use hourglass_model::{Predicates, ProviderName, ServiceName, Topic, parse_interval};
use hourglass_sensor_proxies::mote::{MoteSettings, Platform, Sensor, Source};
use serde::{Deserialize, Deserializer};

use super::fields::{Text, list, predicates, read_with, trimmed};
use super::table::{Heading, KeyError, Table, Tables};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct MoteTable {
    #[serde(deserialize_with = "trimmed")]
    source: Option<Source>,
    #[serde(deserialize_with = "trimmed")]
    topic: Option<Topic>,
    #[serde(deserialize_with = "trimmed")]
    name: Option<ServiceName>,
    #[serde(deserialize_with = "predicates")]
    predicates: Predicates,
    #[serde(deserialize_with = "list")]
    allow: Option<Vec<ProviderName>>,
    #[serde(deserialize_with = "trimmed")]
    platform: Option<Platform>,
    #[serde(deserialize_with = "trimmed")]
    sensor: Option<Sensor>,
    packets: Option<Text>,
    #[serde(deserialize_with = "interval")]
    interval: Option<Duration>,
    #[serde(deserialize_with = "interval")]
    min_interval: Option<Duration>,
    forward: Option<Text>,
}

impl Heading for MoteTable {
    const HEADING: &str = "[[mote]]";
}

/// A relative path is taken from `directory`.
pub(super) fn read(tables: &Tables<MoteTable>, directory: &Path) -> Result<Vec<MoteSettings>, KeyError> {
    let mut proxies: Vec<MoteSettings> = Vec::new();
    for table in &tables.0 {
        let proxy = settings(table, directory)?;
        if proxies.iter().any(|other| other.service_name() == proxy.service_name()) {
            return Err(table.error("name", "an earlier [[mote]] has this name, or this topic and none; give another"));
        }
        let has_same_source = |other: &MoteSettings| other.source.to_string() == proxy.source.to_string();
        if !matches!(proxy.source, Source::Simulated(_)) && proxies.iter().any(has_same_source) {
            return Err(table.error("source", "an earlier [[mote]] reads it already; keep one"));
        }
        proxies.push(proxy);
    }
    Ok(proxies)
}

fn settings(table: &Table<MoteTable>, directory: &Path) -> Result<MoteSettings, KeyError> {
    let mut proxy = MoteSettings::new(table.required("source", &table.source)?, table.required("topic", &table.topic)?);
    if let Source::Path { path, .. } = &mut proxy.source {
        *path = directory.join(&path);
    }
    proxy.name = table.name.clone();
    proxy.predicates = table.predicates.clone();
    proxy.allow = table.allow.clone().map(FromIterator::from_iter);
    proxy.platform = table.platform;
    proxy.sensor = table.sensor;
    proxy.interval = table.interval;
    proxy.min_interval = table.min_interval;
    if let Some(path) = table.packets.as_deref() {
        proxy.read_packets(&directory.join(path)).map_err(|cause| table.error("packets", cause))?;
    }
    if let Some(address) = &table.forward {
        proxy.forward_at(address).map_err(|cause| table.error("forward", cause))?;
    }
    proxy.check().map_err(|cause| table.error("[[mote]]", cause))?;
    Ok(proxy)
}

fn interval<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    read_with(deserializer, parse_interval)
}
