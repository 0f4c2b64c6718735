//! What motes say, and are told, with no device and no clock.

mod captures;
mod contiki;
mod damage;
mod downlink;
mod layouts;
mod platforms;
mod vectors;

use std::path::PathBuf;
use std::time::Duration;

use hourglass_sensor_proxies::mote::{Event, Layouts, MoteItem, MoteSession, Platform, Protocol, Sensor};

const TELOSB: Option<Platform> = Some(Platform::TELOSB);

fn hex(text: &str) -> Vec<u8> {
    text.split_ascii_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect()
}

/// Worked out bit by bit, apart from the product's way.
fn frame(body: &[u8]) -> Vec<u8> {
    let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { crc << 1 ^ 0x1021 };
    let crc = body.iter().fold(0, |crc, byte| (0..8).fold(crc ^ u16::from(*byte) << 8, shift));
    let escaped = |byte: u8| if matches!(byte, 0x7d | 0x7e) { vec![0x7d, byte ^ 0x20] } else { vec![byte] };
    [vec![0x7e], body.iter().copied().chain(crc.to_le_bytes()).flat_map(escaped).collect(), vec![0x7e]].concat()
}

/// The frame of a 2.x packet from mote 9.
fn message(kind: u8, payload: &[u8]) -> Vec<u8> {
    frame(&[&[0x45, 0, 0xff, 0xff, 0, 9, payload.len() as u8, 0x22, kind], payload].concat())
}

fn dialogue(protocol: Protocol) -> MoteSession {
    MoteSession::new(protocol, TELOSB, Sensor::Voltage, Layouts::default())
}

#[derive(Debug, Default, PartialEq)]
struct Heard {
    items: Vec<MoteItem>,
    packets: Vec<Vec<u8>>,
    written: Vec<u8>,
    remarks: Vec<String>,
}

impl Heard {
    fn from(dialogue: &mut MoteSession) -> Heard {
        let mut heard = Heard::default();
        while let Some(event) = dialogue.poll() {
            match event {
                Event::Item(item) => heard.items.push(item),
                Event::Packet(packet) => heard.packets.push(packet),
                Event::Write(bytes) => heard.written.extend(bytes),
                Event::Note(text) | Event::Warning(text) => heard.remarks.push(text),
            }
        }
        heard
    }

    fn json(&self) -> Vec<&str> {
        self.items.iter().map(|item| item.json.as_str()).collect()
    }
}

fn hear(dialogue: &mut MoteSession, bytes: &[u8]) -> Heard {
    dialogue.feed(Duration::ZERO, bytes).unwrap();
    Heard::from(dialogue)
}

/// Feeds a whole stream in chunks of random sizes, and ends it.
fn hear_in_chunks(dialogue: &mut MoteSession, mut bytes: &[u8], random: &mut fastrand::Rng) -> Heard {
    let longest = 1 << random.u8(..10);
    while !bytes.is_empty() {
        let chunk = bytes.split_off(..random.usize(1..=longest).min(bytes.len())).unwrap();
        dialogue.feed(Duration::ZERO, chunk).unwrap();
    }
    dialogue.closed(Duration::ZERO);
    Heard::from(dialogue)
}

/// A public file that is kept beside the repository.
fn shared(name: &str) -> Option<Vec<u8>> {
    let bytes = std::fs::read(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../shared/data").join(name)).ok();
    if bytes.is_none() {
        eprintln!("skipped: ../shared/data/{name} is absent");
    }
    bytes
}
