//! One client cannot use up what all need.

use std::io::Write;

use super::raw::{PUBACK, packet};
use super::*;
use crate::support::noise;

fn with_token(node: &Provider, name: &str) -> impl Fn(&'static str) -> Connect + use<> {
    let token = node.create_token(name, &["publish", "read"]).unwrap();
    move |client| Connect { password: Some(token.clone()), ..Connect::v5(client) }
}

#[test]
fn connections_that_never_finish_their_connect_keep_nobody_out() {
    let node = gateway(&["--max-mqtt-clients=4"]);
    let mut steady = Connect::v3("steady").to(&node);
    let mut half_open = Vec::from_iter((0..100).map(|_| Raw::open(node.mqtt())));
    for raw in half_open.iter_mut() {
        let _ = raw.socket.write_all(&[0x10]);
    }
    Connect::v3("late").to(&node).publish_all("vitals", &["1"]);
    steady.publish_all("vitals", &["2"]);
    assert_eq!(half_open[0].next(), None);
}

#[test]
fn at_the_limit_a_stalled_client_or_one_of_the_largest_group_gives_way() {
    let node = gateway(&["--max-mqtt-clients=4"]);
    let [greedy, modest] = ["greedy", "modest"].map(|name| with_token(&node, name));
    let [mut stalled, _dead, mut healthy, newest] = ["a", "b", "c", "d"].map(|client| greedy(client).to(&node));
    assert_eq!(greedy("e").knock(&node).welcome[1], 0x97);
    let _other = modest("f").to(&node);
    assert_eq!(newest.farewell(), 0x97);
    // A client's own earlier connection never keeps it out.
    let _again = greedy("b").to(&node);

    stalled.send(&[0x32, 100, 0]);
    wait_for("the stalled client's place", || greedy("e").knock(&node).welcome[1], |code| *code == 0);
    assert_eq!(stalled.farewell(), 0x97);
    healthy.publish_all("vitals", &["1"]);
}

#[test]
fn half_sent_packets_share_a_fixed_amount_of_memory_and_give_way_to_a_whole_one() {
    let node = gateway(&[]);
    let before = node.node.peak_memory().unwrap();
    let half = packet(0x30, &vec![1; 1_000_000]);
    let _stalled = Vec::from_iter((0..200).map(|_| {
        let mut raw = Connect::v3("").to(&node);
        // The node may stop reading, or hang up.
        raw.socket.set_write_timeout(Some(std::time::Duration::from_millis(20))).unwrap();
        let _ = raw.socket.write_all(&half[..950_000]);
        raw
    }));
    Connect::v3("camera").to(&node).publish_all("frames", &[vec![2; 10], vec![3; 1_000_000]]);
    assert!(
        node.node.peak_memory().unwrap() < before + (130 << 20),
        "{} MiB more",
        (node.node.peak_memory().unwrap() - before) >> 20
    );
}

#[test]
fn one_group_of_clients_leaves_persistent_sessions_for_the_others_also_after_a_restart() {
    let mut node = gateway(&["--max-mqtt-clients=16"]);
    let [greedy, modest] = ["greedy", "modest"].map(|name| with_token(&node, name));
    let is_let_in = |node: &Provider, n: usize| greedy(n.to_string().leak()).persistent().knock(node).welcome[1] == 0;
    assert_eq!((0..20).filter(|n| is_let_in(&node, *n)).count(), 14);
    node.node.restart().unwrap();
    assert!(!is_let_in(&node, 20) && is_let_in(&node, 0));
    modest("other").persistent().to(&node);
}

#[test]
fn one_client_leaves_topics_for_the_others_also_after_a_restart() {
    let mut node = gateway(&["--max-mqtt-topics=16"]);
    for round in 0..2 {
        let mut greedy = Connect::v3("greedy").to(&node);
        for n in 0..20 {
            greedy.publish_all(&format!("request/{round}/{n}"), &["1"]);
        }
        assert_eq!(node.holdings("request/#").len(), 14);
        node.node.restart().unwrap();
    }
    // The other client had asked for this topic first.
    let mut greedy = Connect::v3("greedy").to(&node);
    greedy.publish_all("alerts", &["rejected"]);
    Connect::v3("monitor").to(&node).publish_all("alerts", &["accepted"]);
    assert_eq!(node.payloads("alerts"), ["accepted"]);
}

#[test]
fn a_client_that_takes_a_new_id_for_each_topic_leaves_topics_for_other_tokens() {
    let node = gateway(&["--max-mqtt-topics=16"]);
    let [greedy, modest] = ["greedy", "modest"].map(|name| with_token(&node, name));
    for n in 0..20 {
        greedy(n.to_string().leak()).to(&node).publish_all(&format!("request/{n}"), &["1"]);
    }
    assert_eq!(node.holdings("request/#").len(), 15);
    modest("monitor").to(&node).publish_all("alerts", &["accepted"]);
    assert_eq!(node.payloads("alerts"), ["accepted"]);
}

#[test]
fn a_connection_whose_topic_has_no_room_holds_up_no_other() {
    let node = gateway(&["--buffer-limit=200KB"]);
    let _unread = Reader::open(&node, "unread", &circuit("", r#"<producer topic="video" wait="true"/>"#));
    let mut camera = Connect::v3("camera").to(&node);
    let frames = Vec::from_iter((1..).zip(noise(600, 1000)).flat_map(|(id, it)| camera.message(1, id, "video", it)));
    camera.send(&frames);
    node.wait_for_log("a message has to wait for room");
    let mut monitor = Connect::v3("monitor").to(&node);
    for alert in numbers(0..10).iter() {
        monitor.publish_all("alerts", &[alert]);
    }
    assert_eq!(node.payloads("alerts"), numbers(0..10));
}

#[test]
fn a_client_that_floods_an_unread_topic_stays_connected_and_all_its_alerts_reach_the_core() {
    let hospital = gateway(&[]);
    let ambulance = hospital.add_edge_with("amb", &[], &[&ANY_PORT[..], &["--buffer-limit=200KB"]].concat());
    let mut reader = Reader::open(&hospital, "alerts", &circuit("", r#"<producer topic="alerts" wait="true"/>"#));
    let mut device = Connect::v3("device").to(&ambulance);
    let alerts = numbers(0..50);
    let debug = noise(20, 1000);
    for alert in &alerts {
        device.publish_all("debug", &debug);
        device.publish(1, 1, "alerts", alert);
        assert_eq!(device.answer(PUBACK, 1).0, 0);
    }
    reader.assert_whole(&ambulance, "alerts", &alerts);
    let kept = ambulance.holdings("debug").len();
    let dropped = ambulance.status().unwrap().dropped_items as usize;
    assert!(dropped > 0 && kept + dropped == 1000, "{kept} kept and {dropped} dropped");
}

#[test]
fn a_token_cannot_take_or_end_the_session_of_another_until_that_is_revoked() {
    let node = gateway(&[]);
    let [owner, other] = ["owner", "other"].map(|name| with_token(&node, name));
    owner("chart").persistent().to(&node).subscribe("vitals", 1);
    Connect::v3("device").to(&node).publish_all("vitals", &["1"]);
    assert_eq!([other("chart"), other("chart").persistent()].map(|it| it.knock(&node).welcome[1]), [0x87; 2]);
    node.revoke_token("owner").unwrap();
    assert_eq!(other("chart").persistent().to(&node).take(1), ["1"]);
}

#[test]
fn a_token_cannot_take_the_session_of_a_device_that_only_publishes() {
    let mut node = gateway(&[]);
    let [owner, other] = ["owner", "other"].map(|name| with_token(&node, name));
    let knock = |node: &Provider| [other("pump"), other("pump").persistent()].map(|it| it.knock(node).welcome[1]);
    let mut pump = owner("pump").persistent().to(&node);
    assert_eq!(knock(&node), [0x87; 2]);
    pump.publish_all("doses", &["1"]);
    // An admin who looks in leaves it to its owner.
    Connect::v5("pump").persistent().to(&node).disconnect();
    node.node.restart().unwrap();
    assert_eq!(knock(&node), [0x87; 2]);
    owner("pump").persistent().to(&node);
}

#[test]
fn a_token_cannot_cancel_the_will_of_another_after_a_restart() {
    let mut node = gateway(&[]);
    let [owner, other] = ["owner", "other"].map(|name| with_token(&node, name));
    let will = Some((Vec::new(), "status", "gone"));
    let _pump = Connect { will: will.clone(), keep_alive: 3, ..owner("pump") }.to(&node);
    node.node.restart().unwrap();
    Connect { will, ..other("pump") }.to(&node).disconnect();
    assert_eq!(wait_for("the will", || node.payloads("status"), |wills| !wills.is_empty()), ["gone"]);
}

#[test]
fn the_status_and_the_metrics_warn_from_half_of_the_clients_and_topics_and_name_the_holder() {
    let node = gateway(&["--max-mqtt-clients=4", "--max-mqtt-topics=16"]);
    let fleet = with_token(&node, "fleet");
    let mut greedy = fleet("greedy").persistent().to(&node);
    for n in 0..7 {
        greedy.publish_all(&format!("request/{n}"), &["1"]);
    }
    assert_eq!(node.status().unwrap().warnings, [""; 0]);

    let _second = fleet("second").persistent().to(&node);
    greedy.publish_all("request/7", &["1"]);
    let warnings = node.status().unwrap().warnings;
    for words in [
        ["2 of its 4 connections", "`127.0.0.1 fleet` has 2", "--max-mqtt-clients"],
        ["2 of its 4 sessions", "`127.0.0.1 fleet` has 2", "--max-mqtt-clients"],
        ["8 of its 16 topics, with about", "`greedy` has 8", "--max-mqtt-topics"],
    ] {
        assert!(warnings.iter().any(|it| words.iter().all(|word| it.contains(word))), "{words:?} in {warnings:?}");
    }
    let metrics = node.http_text("GET /metrics", &[], "").2;
    for series in [
        r#"hourglass_mqtt_limit{resource="sessions"} 4"#,
        r#"hourglass_mqtt_largest_held{holder="127.0.0.1 fleet",resource="connections"} 2"#,
        r#"hourglass_mqtt_full_in_seconds{holder="greedy",resource="topics"}"#,
    ] {
        assert!(metrics.contains(series), "{series} in {metrics}");
    }
}
