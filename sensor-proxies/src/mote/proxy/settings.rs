//! What a proxy's owner chooses, by flag or in a `[[mote]]` table.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use hourglass_model::{Predicates, ProviderName, ServiceName, Topic, format_duration};
use hourglass_runtime::address::HostPort;
use hourglass_runtime::sockets::host_name;
use hourglass_runtime::text_file;

use crate::mote::{Layouts, Platform, Protocol, Sensor, Source};

#[derive(Clone, Debug)]
pub struct MoteSettings {
    pub source: Source,
    pub topic: Topic,
    /// By default the topic.
    pub name: Option<ServiceName>,
    pub predicates: Predicates,
    pub allow: Option<BTreeSet<ProviderName>>,
    /// The platform of the motes that sample. By default it is that of the attached mote, if the source names it.
    pub platform: Option<Platform>,
    /// By default what the platform's stock firmware samples.
    pub sensor: Option<Sensor>,
    /// The sampling interval that the user asks for. Circuits may ask for a shorter one.
    pub interval: Option<Duration>,
    /// The shortest interval that a circuit can get.
    pub min_interval: Option<Duration>,
    pub(super) layouts: Layouts,
    pub(super) forward: Option<HostPort>,
}

impl MoteSettings {
    pub fn new(source: Source, topic: Topic) -> MoteSettings {
        MoteSettings {
            source,
            topic,
            name: None,
            predicates: Predicates::new(),
            allow: None,
            platform: None,
            sensor: None,
            interval: None,
            min_interval: None,
            layouts: Layouts::default(),
            forward: None,
        }
    }

    /// Reads the owner's packet types.
    pub fn read_packets(&mut self, path: &Path) -> Result<(), String> {
        let layouts = text_file::read(path).and_then(|text| text.parse().map_err(|error| format!("{error}")));
        self.layouts = layouts.map_err(|cause| format!("{}: {cause}", path.display()))?;
        Ok(())
    }

    /// Says where to offer a SerialForwarder port. A port alone is on loopback.
    pub fn forward_at(&mut self, address: &str) -> Result<(), String> {
        let on_loopback = |port| Ok(HostPort { host: "127.0.0.1".into(), port });
        self.forward = Some(address.trim().parse().map_or_else(|_| address.trim().parse(), on_loopback)?);
        Ok(())
    }

    pub fn service_name(&self) -> Result<ServiceName, String> {
        let of_topic = || self.topic.as_str().parse().map_err(|error| format!("{error}; give the proxy a name"));
        self.name.clone().map_or_else(of_topic, Ok)
    }

    pub fn check(&self) -> Result<(), String> {
        let is_for_tinyos = self.sensor.is_some_and(|it| it != Sensor::default())
            || self.layouts != Layouts::default()
            || self.forward.is_some();
        if self.source.protocol() == Protocol::CollectView && is_for_tinyos {
            return Err("`sensor`, `packets` and `forward` are for TinyOS; a Contiki source takes none of them".into());
        }
        if matches!(self.source, Source::Simulated(_)) && self.platform.is_some_and(|it| !it.is_telos()) {
            return Err("the simulated motes are TelosB motes; leave `platform` out".into());
        }
        if let Some((interval, least)) = self.interval.zip(self.min_interval).filter(|(it, least)| it < least) {
            let interval = format_duration(interval);
            let least = format_duration(least);
            return Err(format!("the `interval` of {interval} is below the `min-interval` of {least}; change one"));
        }
        if let (Source::Tcp { host, port, .. }, Some(own)) = (&self.source, &self.forward)
            && *port == own.port
            && ["localhost", "127.0.0.1", &own.host].contains(&host.as_str())
        {
            return Err(format!("the source, {}, is the proxy's own `forward` port; name the mote's", self.source));
        }
        if self.topic.is_reserved() || self.service_name()?.is_reserved() {
            return Err("a leading `$` is kept for Hourglass's own topics and services; remove it".into());
        }
        Ok(())
    }

    pub(super) fn platform(&self) -> Option<Platform> {
        self.platform.or(self.source.platform())
    }

    pub(super) fn sensor(&self) -> Sensor {
        self.sensor.or(self.platform().map(Platform::stock_sensor)).unwrap_or_default()
    }

    /// Says why some values will stay raw, if any will that the owner did not ask to have raw.
    pub(super) fn conversion_warning(&self) -> Option<String> {
        let converts = |sensor| self.platform().is_some_and(|platform| platform.converts(sensor));
        let mut sensors = [self.sensor()].into_iter().chain(self.layouts.sensors());
        let sensor = sensors.find(|sensor| *sensor != Sensor::Raw && !converts(*sensor))?.name();
        match self.platform() {
            _ if self.source.protocol() == Protocol::CollectView => None,
            Some(platform) => {
                Some(format!("no formula for {sensor} on {platform} is known, so items have only the raw value"))
            }
            None => Some(format!(
                "the motes' platform is not known, so items have the raw value and no {sensor}; name it with \
                 --platform (`platform` in a config), as in --platform telosb"
            )),
        }
    }

    /// Identifies this proxy. It is the same at each start, and differs for a proxy that reads other motes.
    pub(super) fn signature(&self) -> u32 {
        let predicates = matches!(self.source, Source::Simulated(_)).then_some(&self.predicates);
        crc32fast::hash(format!("{} {} {predicates:?}", host_name(), self.source).as_bytes())
    }

    /// The name of the spool's folder. It is the same at each start with the same `scope`, even if the device has been
    /// renamed.
    pub(super) fn spool_name(&self, scope: &str) -> String {
        let name = self.name.as_ref().map_or(self.topic.as_str(), ServiceName::as_str);
        let readable = String::from_iter(name.chars().filter(char::is_ascii_alphanumeric).take(32));
        format!("{readable}-{:08x}", crc32fast::hash(format!("{scope} {name}").as_bytes()))
    }

    /// The shorter of the user's interval and the one that the circuits ask for.
    pub(super) fn interval_given(&self, asked: Option<Duration>) -> Option<Duration> {
        let asked = asked.map(|asked| asked.max(self.min_interval.unwrap_or_default()));
        asked.into_iter().chain(self.interval).min()
    }
}
