//! A SUBSCRIBE is a circuit.

use hourglass_client::Announcement;

use super::raw::{PUBACK, packet, text};
use super::*;
use crate::support::{noise, vitals};

#[test]
fn mosquitto_sub_hears_the_whole_network_through_an_outage_and_leaves_no_circuit() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let hospital = gateway(&[]);
    let readings = vitals(25);
    let ambulance = hospital.add_edge_with("amb", &[], &ANY_PORT);
    let flags =
        ["-V 311 -q 0 -t amb/+/vitals", "-V 31 -q 1 -t amb/#", "-V 5 -q 2 -t #", "-V 311 -q 2 -t +/7/+ -t other"];
    let mut subscribers = flags.map(|flags| mosquitto.subscriber(hospital.mqtt(), &format!("-v {flags}")));
    hospital.wait_for_circuits(5);

    mosquitto.publish_lines(ambulance.mqtt(), "-q 1 -t amb/7/vitals", &readings[..200]);
    ambulance.cut();
    mosquitto.publish_lines(ambulance.mqtt(), "-q 1 -t amb/7/vitals", &readings[200..]);
    ambulance.heal();
    let expected = Vec::from_iter(readings.iter().map(|reading| format!("amb/7/vitals {reading}")));
    for subscriber in subscribers.iter_mut() {
        assert_eq!(subscriber.take(expected.len()), expected);
    }
    drop(subscribers);
    hospital.wait_for_circuits(0);
}

#[test]
fn what_is_published_right_after_the_suback_is_delivered_and_nothing_from_before() {
    let node = gateway(&[]);
    let edge = node.add_edge_with("amb", &[], &ANY_PORT);
    let mut near = Connect::v3("a").to(&node);
    let mut far = Connect::v3("b").to(&edge);
    let mut chart = Connect::v5("c").to(&node);
    for round in 0..6 {
        let device = if round % 2 == 0 { &mut near } else { &mut far };
        let topic = format!("round/{round}");
        if round < 2 {
            device.publish_all(&topic, &["before"]);
            node.wait_to_find(&topic, &[&format!("{}/{topic}", ["gateway", "amb"][round])]);
        }
        assert_eq!(chart.subscribe(&topic, 1), 1);
        device.publish_all(&topic, &["after"]);
        assert_eq!(chart.take(1), ["after"]);
        chart.unsubscribe(&topic);
        assert_eq!(node.circuits().unwrap().len(), 0);
        device.publish_all(&topic, &["too late"]);
    }
    chart.ping();
}

#[test]
fn a_slow_subscriber_gets_no_more_than_it_asked_for_frees_only_what_it_acknowledged_and_holds_nobody_back() {
    let node = gateway(&[]);
    let readings = numbers(0..500);
    let mut slow = Connect::v5("slow").with(&[0x21, 0, 3]).to(&node);
    let mut quick = Connect::v3("quick").to(&node);
    slow.subscribe("vitals", 1);
    let id = node.circuits().unwrap().remove(0).id;
    quick.subscribe("vitals", 1);
    node.offer("monitor", Announcement::new("vitals"));
    node.send("monitor", &readings);
    assert_eq!(quick.take(500), readings);

    let first = [(); 3].map(|()| slow.receive());
    slow.ping();
    for nth in [0, 2] {
        slow.step(PUBACK, first[nth].id);
    }
    assert_eq!(slow.take(497), readings[3..]);
    slow.ping();
    wait_for("one line to be freed", || node.circuit(&id).unwrap().acked_offset, |offset| *offset == 1);
    slow.step(PUBACK, first[1].id);
    wait_for("all to be freed", || node.circuit(&id).unwrap().acked_offset, |offset| *offset == 500);
}

#[test]
fn a_subscriber_that_reads_nothing_for_long_then_gets_all_of_each_subscription_in_order() {
    let node = gateway(&[]);
    let readings = noise(120, 5000);
    let mut stalled = Connect::v3("stalled").to(&node);
    let mut device = Connect::v3("device").to(&node);
    let topics = Vec::from_iter((0..20).map(|bed| format!("bed/{bed}")));
    for topic in topics.iter() {
        assert_eq!(stalled.subscribe(topic, 0), 0);
    }
    for topic in topics.iter() {
        device.publish_all(topic, &readings);
    }
    let messages = Vec::from_iter((0..20 * 120).map(|_| stalled.receive()));
    for topic in topics {
        assert!(messages.iter().filter(|it| it.topic == topic).map(raw::Message::text).eq(&readings), "{topic}");
    }
}

#[test]
fn a_subscriber_is_told_of_every_gap() {
    let hospital = gateway(&[]);
    let ambulance = hospital.add_edge_with("amb", &[], &["--buffer-limit=100KB", "--when-full=drop-oldest"]);
    let mut chart = Connect::v5("chart").with(&[0x27, 0, 0, 8, 0]).to(&hospital);
    ambulance.offer("monitor", Announcement::new("vitals"));
    chart.subscribe("vitals", 1);
    let id = hospital.circuits().unwrap().remove(0).id;
    assert_eq!(chart.subscribe("$hourglass/#", 1), 1);
    let mut next = || {
        let message = chart.receive();
        (message.qos == 1).then(|| chart.step(PUBACK, message.id));
        (message.topic, serde_json::from_slice::<serde_json::Value>(&message.payload).unwrap())
    };
    ambulance.send("monitor", &noise(1, 3000));
    let too_large = serde_json::json!({"notice": "gap", "topic": "vitals", "lost": 1, "reason": "item too large"});
    assert_eq!(next(), ("$hourglass/gap".into(), too_large));
    hospital.wait_for_discarded("Maximum Packet Size", 1);

    ambulance.cut();
    for part in noise(300, 1000).chunks(10) {
        ambulance.send("monitor", part);
    }
    ambulance.heal();
    let mut accounted = 0;
    let mut lost = 0;
    while accounted < 300 {
        let (topic, payload) = next();
        if topic == "vitals" {
            assert_eq!(payload["n"], accounted);
        } else {
            assert_eq!((&payload["producer"], &payload["reason"]), (&"amb/monitor".into(), &"buffer full".into()));
            lost += payload["lost"].as_u64().unwrap();
        }
        accounted += payload["lost"].as_u64().unwrap_or(1);
    }
    assert!(lost > 0);

    hospital.delete_circuit(&id).unwrap();
    assert_eq!(next().1["reason"], "circuit deleted");
    ambulance.send("monitor", &numbers(7..8));
    assert_eq!(next().1["n"], 7);
}

#[test]
fn what_is_left_out_is_refused_in_the_protocols_own_way() {
    let node = gateway(&["--max-mqtt-subscriptions=2"]);
    let mut new = Connect::v5("").to(&node);
    let mut old = Connect::v3("").to(&node);
    for (unavailable, what) in [([0x25, 0], "retained messages"), ([0x2a, 0], "shared subscriptions")] {
        assert!(new.welcome.windows(2).any(|pair| pair == unavailable), "{what}");
    }
    assert_eq!(new.subscribe("a", 4), 0x83, "No Local");
    for (filter, code) in
        [("$share/g/a", 0x9e), ("$SYS/#", 0x8f), ("a/#/b", 0x8f), ("a", 0), ("b", 0), ("a", 0), ("c", 0x97)]
    {
        assert_eq!((new.subscribe(filter, 0), old.subscribe(filter, 0)), (code, code.min(0x80)), "{filter}");
    }
    new.send(&packet(0x82, &[vec![0, 7, 2, 0x0b, 42], text("a"), vec![0]].concat()));
    new.expect(0x90);
    old.publish(0, 0, "a", "1");
    assert_eq!(new.receive().properties, [0x0b, 42], "a subscription's identifier");

    new.send(&packet(0x30, &[text("a"), vec![3, 0x23, 0, 1]].concat()));
    assert_eq!(new.farewell(), 0x94, "a topic alias");
    assert_eq!(Connect::v5("scram").with(&[&[0x15][..], &text("SCRAM-SHA-1")].concat()).knock(&node).welcome[1], 0x8c);
    let mut future = Raw::open(node.mqtt());
    let mut bytes = Connect::v3("future").bytes();
    bytes[8] = 6;
    future.send(&bytes);
    assert_eq!(future.expect(raw::CONNACK), [0, 1]);
    assert_eq!(Connect::v3("").persistent().knock(&node).welcome, [0, 2]);
}

#[test]
fn a_subscriber_to_a_view_gets_its_revisions() {
    let node = gateway(&[]);
    node.offer("bed", Announcement::new("vitals").time_field("at"));
    let view = "CREATE EXPORTED VIEW lows AS SELECT min(spo2) AS low FROM vitals [RANGE 1m] WHERE spo2 < 99";
    crate::support::stdout_of(node.run(&["query", view, "--from=start"]));
    let mut chart = Connect::v3("chart").to(&node);
    chart.subscribe("lows", 1);
    let reading = |second: u64, spo2: u8| format!(r#"{{"at":{},"spo2":{spo2}}}"#, 1_577_836_800 + second);
    node.send("bed", &[reading(1, 98), reading(600, 99)]);
    assert_eq!(chart.take(1), [r#"{"low":98}"#]);
    node.send("bed", &[reading(2, 70)]);
    let window = r#""_window_start":"2020-01-01T00:00:00.000Z","_window_end":"2020-01-01T00:01:00.000Z""#;
    let revision = chart.take(1).remove(0);
    assert!(revision.starts_with(&format!(r#"{{"low":70,"_revision":1,{window},"_producer":"#)), "{revision}");
}
