//! The payloads of TinyOS's stock applications, as items. What is not understood is kept in hex.

use std::time::Duration;

use super::deduplicator::Deduplicator;
use super::item::{MoteItem, Object, Taken};
use super::layouts::Layouts;
use super::packet::Packet;
use super::platform::Platform;
use super::units::{FAILED, Sensor, from_ticks};

const RADIO_COUNT: u8 = 0x06;
const RADIO_SENSE: u8 = 0x07;
pub(super) const PRINTF: u8 = 0x64;
const CTP_BEACON: u8 = 0x70;
const CTP_DATA: u8 = 0x71;
const CTP_DEBUG: u8 = 0x72;
pub(super) const OSCILLOSCOPE: u8 = 0x93;

/// Also MultihopOscilloscope's. How many readings it holds is chosen when the firmware is built.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Oscilloscope {
    pub(super) version: u16,
    /// In ticks.
    pub(super) interval: u16,
    pub(super) id: u16,
    pub(super) count: u16,
    /// Oldest first.
    pub(super) readings: Vec<u16>,
}

pub(super) struct Apps {
    platform: Option<Platform>,
    sensor: Sensor,
    layouts: Layouts,
    deduplicator: Deduplicator,
}

/// The result of decoding one packet.
pub(super) enum Decoded {
    Items(Vec<MoteItem>),
    Oscilloscope(Oscilloscope),
    /// Part of what a mote printed.
    Text,
}

impl Oscilloscope {
    pub(super) fn parse(payload: &[u8]) -> Option<Oscilloscope> {
        let (words, []) = payload.as_chunks() else { return None };
        match words.iter().copied().map(u16::from_be_bytes).collect::<Vec<_>>()[..] {
            [version, interval, id, count, ref readings @ ..] if !readings.is_empty() => {
                Some(Oscilloscope { version, interval, id, count, readings: readings.to_vec() })
            }
            _ => None,
        }
    }

    /// Whether this is a host's command to change the interval, which a forwarder may pass on to its other clients. It
    /// holds no readings.
    fn is_command(&self) -> bool {
        self.version > 0 && (self.id, self.count) == (0, 0) && self.readings.iter().all(|raw| *raw == 0)
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let head = [self.version, self.interval, self.id, self.count];
        head.iter().chain(&self.readings).flat_map(|word| word.to_be_bytes()).collect()
    }
}

impl Apps {
    pub(super) fn new(platform: Option<Platform>, sensor: Sensor, layouts: Layouts) -> Apps {
        Apps { platform, sensor, layouts, deduplicator: Deduplicator::default() }
    }

    /// The owner's layouts come first, since applications do not agree on their types.
    pub(super) fn decode(&mut self, now: Duration, packet: Packet<'_>) -> Decoded {
        if let Some(items) = self.layouts.decode(packet, self.platform) {
            return Decoded::Items(items);
        }
        let named = |app| Object::new(app, packet.source);
        let item = match (packet.kind, packet.payload) {
            _ if packet.is_old() => whole("unknown", packet),
            (OSCILLOSCOPE, payload) if let Some(readings) = Oscilloscope::parse(payload) => {
                if !readings.is_command() {
                    return Decoded::Oscilloscope(readings);
                }
                whole("oscilloscope-order", packet)
            }
            (PRINTF, _) => return Decoded::Text,
            (CTP_DATA, [_options, hops, _, _, identified @ ..]) if identified.len() >= 4 => {
                return self.collected(now, packet, *hops, identified);
            }
            (RADIO_COUNT, &[high, low]) => named("radio-count").with("counter", u16::from_be_bytes([high, low])),
            (RADIO_SENSE, &[0, 0, high, low]) => self.sensed(named("radio-sense"), u16::from_be_bytes([high, low])),
            (RADIO_SENSE, &[high, low, _, _]) => {
                self.sensed(named("radio-sense"), FAILED).with("error", u16::from_be_bytes([high, low]))
            }
            (CTP_BEACON, _) => whole("ctp-beacon", packet),
            (CTP_DEBUG, _) => whole("ctp-debug", packet),
            _ => whole("unknown", packet),
        };
        Decoded::Items(vec![item.just_now()])
    }

    pub(super) fn readings(&self, packet: &Oscilloscope) -> impl Iterator<Item = MoteItem> {
        let head = Object::new("oscilloscope", packet.id).with("count", packet.count);
        let ages = (1..=packet.readings.len() as u32).rev().map(|age| from_ticks(age * u32::from(packet.interval)));
        ages.zip(&packet.readings).map(move |(age, raw)| self.sensed(head.clone(), *raw).taken(Taken::Ago(age)))
    }

    /// `identified` is the origin (2), its sequence number, the collection's id and the application's payload.
    fn collected(&mut self, now: Duration, packet: Packet<'_>, hops: u8, identified: &[u8]) -> Decoded {
        let origin = u16::from_be_bytes([identified[0], identified[1]]);
        let sequence = identified[2];
        let collection = identified[3];
        let inner = Packet { source: Some(origin), kind: collection, payload: &identified[4..], ..packet };
        if self.deduplicator.is_repeat(now, (origin, collection), sequence, inner.payload) {
            return Decoded::Items(Vec::new());
        }
        match (self.layouts.decode(inner, self.platform), Oscilloscope::parse(inner.payload)) {
            (Some(items), _) => Decoded::Items(items),
            (None, Some(readings)) if collection == OSCILLOSCOPE => Decoded::Oscilloscope(readings),
            (None, _) => {
                let item = Object::new("ctp", origin).with("seq", sequence).with("hops", hops);
                Decoded::Items(vec![item.with("collection", collection).with_hex("payload", inner.payload).just_now()])
            }
        }
    }

    fn sensed(&self, item: Object, raw: u16) -> Object {
        let item = item.with("raw", Some(raw).filter(|raw| *raw != FAILED));
        match self.platform.filter(|platform| platform.converts(self.sensor)) {
            Some(platform) => item.with(self.sensor.name(), platform.convert(self.sensor, raw, None)),
            None => item,
        }
    }
}

fn whole(app: &str, Packet { destination, source, group, kind, payload }: Packet<'_>) -> Object {
    let item = Object::new(app, source).with("destination", destination).with("source", source);
    item.with("group", group).with("type", kind).with_hex("payload", payload)
}
