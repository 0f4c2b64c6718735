//! Damaged and random bytes cost only their own connection.

use std::io::{Read, Write};
use std::net::Shutdown;

use super::raw::{DISCONNECT, PINGREQ, PUBACK, PUBCOMP, PUBREC, PUBREL, packet, text};
use super::*;

/// A whole conversation, with a packet of each kind that a client sends.
fn conversation(connect: &Connect, maker: &Raw) -> Vec<u8> {
    let properties = if connect.is_v5 { [vec![9, 0x01, 1, 0x26], text("k"), text("v")].concat() } else { Vec::new() };
    let mut packets = vec![connect.bytes(), maker.subscription("noise/+", 2)];
    packets.extend((0..3).map(|qos| maker.message(qos, 1, "noise/a", r#"{"at":[1,"x"]}"#)));
    packets.push(packet(0x32, &[text("noise/b"), vec![0, 2], properties].concat()));
    packets.extend([PUBREL, PUBACK, PUBREC, PUBCOMP].map(|kind| packet(kind, &[0, 1])));
    packets.push(packet(0xa2, &[vec![0, 3], vec![0; connect.is_v5.into()], text("noise/+")].concat()));
    packets.extend([vec![PINGREQ, 0], vec![DISCONNECT, 0]]);
    packets.concat()
}

fn damage(random: &mut fastrand::Rng, bytes: &mut Vec<u8>) {
    let at = random.usize(..bytes.len());
    match random.u8(..6) {
        0 => bytes[at] ^= 1 << random.u8(..8),
        1 => bytes[at] = random.choice([0, 1, 0x7f, 0x80, 0xff]).unwrap(),
        2 => drop(bytes.splice(at..at, (0..random.usize(1..40)).map(|_| random.u8(..)).collect::<Vec<_>>())),
        3 => drop(bytes.splice(at.., (0..random.usize(1..300)).map(|_| random.u8(..)).collect::<Vec<_>>())),
        4 => drop(bytes.drain(at.max(1)..(at + random.usize(1..9)).min(bytes.len()))),
        _ => bytes.truncate(at + 1),
    }
}

#[test]
fn no_bytes_make_the_node_panic_or_disturb_another_client() {
    let node = gateway(&[]);
    let address = node.mqtt();
    let mut steady = Connect::v3("a steady client").to(&node);
    let mut watcher = Connect::v3("a steady watcher").to(&node);
    watcher.subscribe("the steady topic", 1);
    let will = Some((vec![0x18, 0, 0, 0, 0], "noise/will", "gone"));
    let connects = [Connect::v3("x"), Connect::v3("y").persistent(), Connect::v5("x"), Connect::v5("y").persistent()];
    let connects = connects.map(|connect| Connect { will: will.clone(), password: Some("any".into()), ..connect });
    let whole = connects.each_ref().map(|connect| conversation(connect, &connect.to(&node)));

    let seeds = std::env::var("HOURGLASS_MQTT_SEEDS").map_or(400, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = random.choice(&whole).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            damage(&mut random, &mut bytes);
        }
        let mut socket = Raw::open(address).socket;
        // The node may hang up at any point.
        let _ = bytes.chunks(random.usize(1..200)).try_for_each(|chunk| socket.write_all(chunk));
        let _ = socket.shutdown(Shutdown::Write);
        let end = socket.read_to_end(&mut Vec::new());
        assert!(!end.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock), "seed {seed} hangs");
        if seed % 20 == 19 {
            steady.publish_all("the steady topic", &[seed.to_string()]);
            assert_eq!(watcher.take(1), [seed.to_string()]);
            assert!(!node.node.log().contains("panicked"), "by seed {seed}");
        }
    }
    assert!(node.service("noise/a").unwrap().seq > 0, "the conversation must get somewhere");
}

#[test]
fn what_came_before_a_malformed_packet_is_accepted_however_the_bytes_are_cut() {
    let node = gateway(&[]);
    let mut device = Connect::v5("device").to(&node);
    let bytes = [device.message(1, 1, "vitals", "x".repeat(200)), vec![0x36, 0]].concat();
    for byte in bytes.iter() {
        device.send(&[*byte]);
    }
    assert_eq!(device.answer(PUBACK, 1).0, 0);
    assert_eq!(device.farewell(), 0x81);
}
