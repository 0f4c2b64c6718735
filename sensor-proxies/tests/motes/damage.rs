//! Seeded damage: nothing panics, every item is JSON, and a damaged frame or line costs only itself.

use std::time::Duration;

use fastrand::Rng;
use hourglass_sensor_proxies::mote::{Layouts, MoteSession, Protocol, Sensor, Source, forwarded};

use super::contiki::REPORT;
use super::layouts::WEATHER;
use super::{Heard, dialogue, frame, hear, hear_in_chunks, message};

const SEEDS: u64 = 400;

/// Flags and escapes are far more frequent than by chance.
fn noise(random: &mut Rng, length: usize) -> Vec<u8> {
    (0..length).map(|_| if random.u8(..5) == 0 { random.u8(0x7d..=0x7e) } else { random.u8(..) }).collect()
}

fn damage(random: &mut Rng, bytes: &mut Vec<u8>) {
    let at = random.usize(..bytes.len());
    let length = random.usize(1..400);
    match random.u8(..4) {
        0 => bytes[at] ^= 1 << random.u8(..8),
        1 => drop(bytes.remove(at)),
        2 => bytes.truncate(at),
        _ => drop(bytes.splice(at..at, noise(random, length))),
    }
}

#[test]
fn a_damaged_frame_costs_only_itself() {
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let mut stream = Vec::new();
        let mut sent = Vec::new();
        let mut spared = Vec::new();
        for index in 0..20 {
            let length = random.usize(..40);
            let mut bytes = message(0xee, &[vec![index], noise(random, length)].concat());
            sent.push(hear(&mut dialogue(Protocol::Frames), &bytes).items.remove(0));
            if random.u8(..4) == 0 {
                damage(random, &mut bytes)
            } else {
                spared.extend(sent.last().cloned())
            }
            stream.extend(bytes);
        }
        let heard = hear_in_chunks(&mut dialogue(Protocol::Frames), &stream, random).items;
        assert!(heard.iter().all(|item| sent.contains(item)), "seed {seed} made an item up");
        assert!(heard.iter().filter(|item| spared.contains(item)).eq(&spared), "seed {seed}");
    }
}

#[test]
fn a_damaged_collect_view_line_costs_only_itself() {
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let mut stream = Vec::new();
        let mut spared = Vec::new();
        for index in 0..12 {
            let mut bytes = REPORT.replace("63034", &(index * 1111).to_string()).into_bytes();
            if index > 0 && random.u8(..3) == 0 {
                damage(random, &mut bytes);
            } else {
                spared.extend(hear(&mut dialogue(Protocol::CollectView), &[&bytes[..], b"\n"].concat()).items);
            }
            stream.extend(bytes.into_iter().chain(*b"\r\n"));
        }
        let heard = hear_in_chunks(&mut dialogue(Protocol::CollectView), &stream, random).items;
        assert!(heard.iter().filter(|item| spared.contains(item)).eq(&spared), "seed {seed}");
    }
}

#[test]
fn any_packet_of_any_application_gives_json_on_either_link() {
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let [mut serial, mut forwarder] = [Protocol::Frames, Protocol::Forwarder]
            .map(|protocol| MoteSession::new(protocol, crate::TELOSB, Sensor::Humidity, WEATHER.parse().unwrap()));
        forwarder.feed(Duration::ZERO, b"U ").unwrap();
        serial.opened(Duration::ZERO);
        serial.want_interval(Duration::ZERO, Some(Duration::from_millis(random.u64(..100_000))));
        for second in 0..20 {
            let kind = random.choice([6, 7, 0x20, 0x21, 0x64, 0x70, 0x71, 0x93]).unwrap();
            let length = random.usize(..30);
            let heard = hear(&mut serial, &message(kind, &noise(random, length)));
            assert_eq!(hear(&mut forwarder, &forwarded(&heard.packets[0]).unwrap()).packets, heard.packets);
            let any = hear(&mut serial, &frame(&[vec![random.u8(0x40..0x47)], noise(random, length)].concat()));
            serial.advance(Duration::from_secs(second), 0);
            for item in heard.items.iter().chain(&any.items).chain(&Heard::from(&mut serial).items) {
                assert!(serde_json::from_str::<serde_json::Value>(&item.json).unwrap()["app"].is_string());
            }
        }
        let _ = forwarder.feed(Duration::ZERO, &noise(random, 600));
    }
}

#[test]
fn a_damaged_description_is_refused_or_decodes_without_a_panic() {
    let mut refused = 0;
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let mut text = WEATHER.as_bytes().to_vec();
        let mut source = b"serial@/dev/ttyUSB0:telosb".to_vec();
        damage(random, &mut source);
        let _ = String::from_utf8_lossy(&source).parse::<Source>();
        damage(random, &mut text);
        let Ok(layouts) = String::from_utf8_lossy(&text).parse::<Layouts>() else {
            refused += 1;
            continue;
        };
        let mut dialogue = MoteSession::new(Protocol::Frames, None, Sensor::Raw, layouts);
        for (kind, length) in (0..40).flat_map(|length| [(0x20, length), (0x21, length)]) {
            assert!(!hear(&mut dialogue, &message(kind, &noise(random, length))).items.is_empty());
        }
    }
    assert!((1..SEEDS).contains(&refused));
}
