//! A PUBACK means accepted.

use hourglass_client::Payload;

use super::raw::PUBACK;
use super::*;
use crate::support::{noise, vitals};

#[test]
fn mosquitto_pub_is_accepted_in_every_version_and_at_every_qos() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut node = gateway(&[]);
    let readings = vitals(19);
    let kinds = || ["31", "311", "5"].into_iter().flat_map(|version| (0..3).map(move |qos| (version, qos)));
    for (version, qos) in kinds() {
        mosquitto.publish_lines(node.mqtt(), &format!("-V {version} -q {qos} -t v{version}/{qos}"), &readings);
    }
    let last_at_qos_0 = || ["v31/0", "v311/0", "v5/0"].map(|name| node.service(name).map_or(0, |it| it.seq as usize));
    wait_for("what was not acknowledged", last_at_qos_0, |counts| *counts == [readings.len(); 3]);
    for version in ["311", "5"] {
        mosquitto.publish(node.mqtt(), &format!("-V {version} -q 1 -r -t retained"), version);
    }

    node.node.restart().unwrap();
    for (version, qos) in kinds() {
        assert_eq!(node.payloads(&format!("v{version}/{qos}")), readings, "{version} at {qos}");
    }
    assert_eq!(node.payloads("retained"), ["311", "5"]);
}

#[test]
fn a_payload_is_json_text_or_bytes_and_a_subscriber_gets_it_as_it_was_published() {
    let node = gateway(&[]);
    let payloads: [&[u8]; 7] =
        [b"21.50", b"[1, 2]", b"{\r\n  \"spo2\": 88\r\n}\r\n", b"ON\nOFF", b"{\"cut\":", b"", b"\xff\x00\n"];
    let filter = r#"<filter where="spo2 = 88"><producer topic="any" wait="true"/></filter>"#;
    let mut filtered = Reader::open(&node, "low", &circuit("", filter));
    let mut subscriber = Connect::v3("sub").to(&node);
    subscriber.subscribe("any", 0);
    let mut device = Connect::v3("device").to(&node);
    device.publish_all("any", &payloads);
    for payload in payloads.iter() {
        assert_eq!(subscriber.receive().payload, *payload);
    }

    device.publish_all("any", &["\u{feff}true"]);
    let show = |item: hourglass_client::Item| match item.data {
        Payload::Json(json) => format!("json {json}"),
        Payload::Text(text) => format!("text {text}"),
        Payload::Bytes(bytes) => format!("bytes {bytes:?}"),
        other => panic!("{other:?}"),
    };
    let expected = [
        "json 21.50",
        "json [1, 2]",
        "json {\"spo2\": 88}",
        "text ON\nOFF",
        "text {\"cut\":",
        "text ",
        "bytes [255, 0, 10]",
        "json true",
    ];
    assert_eq!(Vec::from_iter(node.holdings("any").into_iter().map(show)), expected);
    filtered.wait_for_items(1);
    assert_eq!(filtered.payloads(), ["{\"spo2\": 88}"]);
}

#[test]
fn many_connections_with_many_in_flight_are_each_acknowledged_in_order_and_survive_a_kill() {
    let mut node = gateway(&[]);
    let readings = numbers(0..2000);
    std::thread::scope(|scope| {
        for (client, is_v5) in [("a", false), ("b", true), ("c", false), ("d", true)] {
            let mut device = Connect { is_v5, ..Connect::v3(client) }.to(&node);
            let readings = &readings;
            scope.spawn(move || {
                let topic = |id: u16| format!("{}/{client}", id % 2);
                device.send(&Vec::from_iter(
                    (1..).zip(readings).flat_map(|(id, it)| device.message(1, id, &topic(id), it)),
                ));
                for id in 1..=2000 {
                    assert_eq!(device.answer(PUBACK, id).0, 0);
                }
            });
        }
    });
    node.node.restart().unwrap();
    for client in ["a", "b", "c", "d"] {
        assert_eq!(node.payloads(&format!("1/{client}")), Vec::from_iter(readings.iter().step_by(2).cloned()));
    }
    assert_eq!(node.holdings("0/+").len(), 4000);
}

#[test]
fn a_full_node_holds_back_then_hangs_up_and_counts_what_it_drops_at_qos_0() {
    let mut node = gateway(&["--buffer-limit=100KB"]);
    // A circuit that nobody reads keeps the topic from giving up its oldest items.
    let mut reader = Reader::open(&node, "all", &circuit("", r#"<producer topic="vitals" wait="true"/>"#));
    let mut new = Connect::v5("new").to(&node);
    let readings = noise(300, 1000);
    new.send(&Vec::from_iter((1..).zip(&readings).flat_map(|(id, reading)| new.message(1, id, "vitals", reading))));
    let mut answers = Vec::from_iter(std::iter::from_fn(|| new.next()));
    let (_, farewell) = answers.pop().filter(|(kind, _)| *kind == super::raw::DISCONNECT).unwrap();
    assert!(farewell[0] == 0x97 && String::from_utf8_lossy(&farewell).contains("the buffer is full"));
    let accepted = answers.len();
    assert!((50..200).contains(&accepted), "{accepted}");
    assert!(answers.iter().all(|(kind, body)| *kind == PUBACK && body.get(2).is_none_or(|code| *code == 0)));

    let mut old = Connect::v3("old").to(&node);
    let mut idle = Connect::v5("idle").to(&node);
    for _ in 0..50 {
        old.publish(0, 0, "vitals", &readings[299]);
    }
    // The answer to this packet comes after the acknowledgements of those messages.
    old.step(super::raw::PUBREL, 9);
    old.answer(super::raw::PUBCOMP, 9);
    old.publish(1, 1, "vitals", &readings[accepted]);
    idle.ping();
    old.ping();
    node.wait_for_discarded("no room for QoS 0", 50);
    reader.wait_for_items(accepted + 1);
    old.answer(PUBACK, 1);
    assert_eq!(reader.payloads(), readings[..=accepted]);

    node.node.terminate().unwrap();
    assert_eq!(idle.farewell(), 0x8b);
    let log = node.node.log();
    assert!(log.contains("dropped a QoS 0 message (50 of this kind so far)") && log.matches("dropped a").count() < 5);
}

#[test]
fn what_real_clients_send_is_taken_though_the_codec_is_stricter() {
    use super::raw::{packet, text};
    let node = gateway(&[]);
    let mut device = Connect { resumes: true, ..Connect::v5("") }.to(&node);
    let no_expiry = vec![5, 2, 0, 0, 0, 0];
    let odd_format = vec![2, 1, 2];
    for (id, properties) in [(1, no_expiry), (2, odd_format)] {
        device.send(&packet(0x32, &[text("door"), vec![0, id], properties, vec![b'0' + id]].concat()));
        assert_eq!(device.answer(PUBACK, id.into()).0, 0);
    }
    assert_eq!(node.payloads("door"), ["1", "2"]);

    assert_eq!(device.subscribe("s/#", 1), 1);
    Connect::v3("other").to(&node).publish_all("s/\u{ffff}", &["1"]);
    assert_eq!(device.receive().topic, "s/%EF%BF%BF");
}

#[test]
fn a_client_that_closes_and_is_back_at_once_loses_nothing_at_qos_0() {
    let node = gateway(&[]);
    let readings = numbers(0..5000);
    for part in readings.chunks(1000) {
        let mut device = Connect::v3("device").to(&node);
        device.send(&Vec::from_iter(part.iter().flat_map(|reading| device.message(0, 0, "vitals", reading))));
    }
    Connect::v3("device").to(&node);
    assert_eq!(node.payloads("vitals"), readings);
}

#[test]
fn a_burst_at_qos_0_waits_for_room_that_is_about_to_come() {
    let node = gateway(&["--buffer-limit=100KB"]);
    let readings = noise(150, 1000);
    let mut reader = Reader::open(&node, "all", &circuit("", r#"<producer topic="vitals" wait="true"/>"#));
    let mut device = Connect::v3("device").to(&node);
    device.send(&Vec::from_iter(readings.iter().flat_map(|reading| device.message(0, 0, "vitals", reading))));
    reader.wait_for_items(readings.len());
    assert_eq!(reader.payloads(), readings);
}

#[test]
fn what_was_sent_at_qos_0_before_a_stop_is_accepted_or_counted() {
    let mut node = gateway(&[]);
    let readings = numbers(0..20_000);
    let mut device = Connect::v3("device").to(&node);
    device.send(&Vec::from_iter(readings.iter().flat_map(|reading| device.message(0, 0, "vitals", reading))));
    node.node.terminate().unwrap();
    node.node.restart().unwrap();
    let accepted = node.payloads("vitals");
    let discarded = node.status().unwrap().discarded_items as usize;
    assert!(accepted == readings[..readings.len() - discarded], "{} accepted, {discarded} counted", accepted.len());
}
