//! Bridges to a real Mosquitto broker, and to a broker of version 3 that is played by hand.

use std::net::TcpListener;

use hourglass_client::Announcement;

use super::mosquitto::{Broker, USER};
use super::raw::{CONNACK, PUBACK, packet};
use super::*;

const ANYTHING: &str = "topic readwrite #";

fn bridge(broker: &Broker, rest: &str) -> String {
    let [user, password] = USER;
    format!("[[mqtt.bridge]]\nbroker = '{}'\nusername = '{user}'\npassword = '{password}'\n{rest}\n", broker.address)
}

#[track_caller]
fn wait_for_payloads(node: &Provider, topic: &str, last: &str) -> Vec<String> {
    wait_for(last, || node.payloads(topic), |payloads| payloads.iter().any(|payload| payload == last))
}

#[track_caller]
fn wait_until_up(node: &Provider, times: usize) {
    wait_for("the bridge", || node.node.log().matches("is up, with MQTT").count(), |count| *count == times);
}

#[test]
fn a_bridge_reads_under_the_topic_rules_through_a_restart_of_either_end() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker(ANYTHING);
    let readings = numbers(0..300);
    broker.start();
    mosquitto.publish(broker.address, "-q 1 -r -t plant/kiln", "retained");
    let rules = "[[mqtt.topic]]\nmatch = 'plant/timed'\ntime_field = 'at'\n\
                 [[mqtt.topic]]\nmatch = 'plant/+'\ntopic = 'heat'\npredicates.unit = '{1}'\n";
    let config = ConfigFile::new(&(bridge(&broker, "read = ['plant/#', 'old']") + rules));
    let mut node = Provider::found_with("gateway", &[&config.flag(), "--max-item-size=1000"]);
    wait_until_up(&node, 1);
    // These can never be accepted, and must not hold up what follows.
    mosquitto.publish_lines(
        broker.address,
        "-q 1 -t plant/timed",
        &[numbers(0..30), vec!["x".repeat(100_000)]].concat(),
    );
    mosquitto.publish_lines(broker.address, "-q 1 -t plant/kiln", &readings[..100]);
    wait_for_payloads(&node, "heat", &readings[99]);
    assert_eq!(node.service("plant/kiln").unwrap().listing.predicates["unit"], "kiln");

    node.node.terminate().unwrap();
    mosquitto.publish_lines(broker.address, "-q 1 -t plant/kiln", &readings[100..200]);
    broker.stop();
    config.write(&(bridge(&broker, "read = 'plant/#'") + rules));
    node.node.restart().unwrap();
    node.wait_for_log("is down, and keeps trying: cannot connect");
    broker.start();
    wait_until_up(&node, 2);
    mosquitto.publish(broker.address, "-q 1 -t old", "no longer read");
    mosquitto.publish_lines(broker.address, "-q 1 -t plant/kiln", &readings[200..]);
    assert_eq!(wait_for_payloads(&node, "#", &readings[299]), [&["retained".to_owned()], &readings[..]].concat());
    assert_eq!(node.status().unwrap().rejected_items, 31);
    let log = node.node.log();
    assert!(log.matches("cannot connect").count() == 1 && !log.contains(USER[1]) && !log.contains("session gone"));
}

#[test]
fn a_full_node_leaves_messages_with_the_broker() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker(ANYTHING);
    let readings = crate::support::noise(300, 1000);
    broker.start();
    let config = ConfigFile::new(&bridge(&broker, "read = 'vitals'"));
    let mut node = Provider::found_with("gateway", &[&config.flag(), "--buffer-limit=100KB"]);
    let mut reader = Reader::open(&node, "all", &circuit("", r#"<producer topic="vitals" wait="true"/>"#));
    wait_until_up(&node, 1);
    mosquitto.publish_lines(broker.address, "-q 1 -t vitals", &readings);
    node.wait_for_log("a message has to wait for room");
    node.node.terminate().unwrap();
    node.node.restart().unwrap();
    reader.assert_whole(&node, "vitals", &readings);
}

#[test]
fn a_bridge_keeps_what_it_is_to_write_until_the_broker_has_it_also_when_its_config_changes() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker("topic read #");
    let readings = numbers(0..200);
    let selection = "write = 'vitals'\npredicates = { crew = 2 }\nwhere = 'n >= 50'\nprefix = 'hq/'";
    let config = ConfigFile::new(&bridge(&broker, selection));
    let mut node = Provider::found_with("gateway", &[&config.flag()]);
    for (service, crew) in [("monitor", 2), ("other", 3)] {
        node.offer(service, Announcement::new("vitals").predicate("crew", crew));
        node.send(service, &readings[..100]);
    }
    broker.start();
    let session = "-c -i chart -q 1 -v -t hq/#";
    mosquitto.subscribe(broker.address, &format!("{session} -E"));
    node.wait_for_log("it refused a message (NotAuthorized)");
    assert_eq!(node.circuits().unwrap()[0].acked_offset, 0);
    wait_for("a warning", || node.status().unwrap().warnings.concat(), |all| all.contains("it refused a message"));

    node.node.kill();
    broker.stop();
    broker.set_acl(ANYTHING);
    broker.start();
    // Under an access list, Mosquitto queues nothing for a restored session until its client has been back.
    mosquitto.subscribe(broker.address, &format!("{session} -E"));
    let hcdl = r#"<circuit><consumer><producer endpoint="gateway/other"/></consumer></circuit>"#;
    config.write(&bridge(&broker, &format!("prefix = 'hq/'\nhcdl = '''\n{hcdl}\n'''")));
    node.node.restart().unwrap();
    node.send("other", &readings[100..]);
    let expected = Vec::from_iter(readings[50..].iter().map(|reading| format!("hq/vitals {reading}")));
    assert_eq!(mosquitto.subscribe(broker.address, &format!("{session} -C 150")), expected);
    let acked = || Vec::from_iter(node.circuits().unwrap().iter().map(|circuit| circuit.acked_offset));
    wait_for("one circuit, with nothing left", acked, |offsets| *offsets == [100]);
}

#[test]
fn nothing_goes_round_between_two_directions_or_two_nodes() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker(ANYTHING);
    broker.start();
    let session = "-c -i watcher -q 1 -t #";
    mosquitto.subscribe(broker.address, &format!("{session} -E"));
    let both = bridge(&broker, "read = '#'\nwrite = '#'");
    let reading = bridge(&broker, "read = 'ours'");
    let both = ConfigFile::new(&both);
    let reading = ConfigFile::new(&reading);
    let node = gateway(&[&both.flag()]);
    let edge = node.add_edge_with("edge", &[], &[&reading.flag()]);
    wait_until_up(&node, 2);
    wait_until_up(&edge, 1);

    // Each message is sent once the one before has gone as far as it should, so an echo would come between them.
    let mut watcher = mosquitto.subscriber(broker.address, session);
    for round in 0..3 {
        let [theirs, ours] = ["theirs", "ours"].map(|whose| format!("{whose} {round}"));
        mosquitto.publish(broker.address, "-q 1 -t theirs", &theirs);
        wait_for_payloads(&node, "theirs", &theirs);
        mosquitto.publish(node.mqtt(), "-q 1 -t ours", &ours);
        assert_eq!(watcher.take(2), [theirs, ours]);
    }
    mosquitto.publish(broker.address, "-q 1 -t theirs", "last");
    assert_eq!(wait_for_payloads(&node, "theirs", "last").len(), 4);
    assert_eq!(node.payloads("ours"), ["ours 0", "ours 1", "ours 2"]);
}

#[test]
fn what_was_read_is_written_under_a_prefix_past_a_message_that_is_too_large_for_the_broker() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker(ANYTHING);
    broker.add_config("message_size_limit 1000");
    broker.start();
    let session = "-c -i chart -q 1 -t alerts/#";
    mosquitto.subscribe(broker.address, &format!("{session} -E"));
    let config = ConfigFile::new(&bridge(&broker, "read = '#'\nwrite = 'vitals'\nprefix = 'alerts/'"));
    let node = gateway(&[&config.flag()]);
    wait_until_up(&node, 2);
    Connect::v3("device").to(&node).publish_all("vitals", &["1".into(), "2".repeat(2000), "3".into()]);
    node.wait_for_discarded("refused by the broker", 1);
    let refused = wait_for("its copy", || node.rejected(), |all| !all.is_empty()).remove(0);
    assert_eq!((&*refused.topic, refused.payload), ("alerts/vitals", vec![b'2'; 2000]));
    assert_eq!(mosquitto.subscribe(broker.address, &format!("{session} -C 2")), ["1", "3"]);
    let mut chart = mosquitto.subscriber(broker.address, session);
    mosquitto.publish(broker.address, "-q 1 -t vitals", "4");
    while chart.take(1) != ["4"] {}
    assert_eq!(node.node.log().matches("is down").count(), 0);
}

#[test]
fn a_brokers_own_bridge_may_be_a_client_of_the_node() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker(ANYTHING);
    let node = gateway(&[]);
    // Without `try_private false` it would be refused once, and take seconds to try again.
    broker.add_config(&format!(
        "connection up\naddress {}\ntry_private false\ntopic site/# out 1\ntopic orders in 1",
        node.mqtt()
    ));
    broker.start();
    node.wait_for_circuits(1);
    mosquitto.publish(broker.address, "-q 1 -t site/kiln", "900");
    assert_eq!(wait_for_payloads(&node, "#", "900"), ["900"]);
}

#[test]
fn a_wrong_password_is_said_once_and_never_shown() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker(ANYTHING);
    broker.start();
    let config = ConfigFile::new(&bridge(&broker, "read = '#'").replace(USER[1], "mistyped"));
    let node = Provider::found_with("gateway", &[&config.flag()]);
    node.wait_for_log("check `username` and `password`");
    broker.stop();
    node.wait_for_log("cannot connect");
    assert!(node.node.log().matches("check `username`").count() == 1 && !node.node.log().contains("mistyped"));
}

#[test]
fn an_old_broker_is_read_in_its_own_version_and_its_retained_message_is_taken_once() {
    let broker = TcpListener::bind("127.0.0.1:0").unwrap();
    let config =
        ConfigFile::new(&format!("[[mqtt.bridge]]\nbroker = '{}'\nread = 'kiln'", broker.local_addr().unwrap()));
    let node = Provider::found_with("gateway", &[&config.flag()]);
    for (has_session, payload) in [(0, "1"), (1, "2")] {
        let mut refused = Raw::over(broker.accept().unwrap().0);
        assert_eq!(refused.expect(0x10)[6], 5);
        refused.send(&packet(CONNACK, &[0, 1]));
        let mut bridge = Raw::over(broker.accept().unwrap().0);
        assert_eq!(bridge.expect(0x10)[6..8], [4, 0], "version 3.1.1, and a persistent session");
        bridge.send(&packet(CONNACK, &[has_session, 0]));
        assert_eq!(bridge.expect(0x82).last(), Some(&1));
        bridge.send(&packet(0x90, &[0, 1, 1]));
        let mut retained = bridge.message(1, 9, "kiln", "retained");
        retained[0] |= 1;
        bridge.send(&retained);
        bridge.answer(PUBACK, 9);
        bridge.publish_all("kiln", &[payload]);
    }
    assert_eq!(node.payloads("kiln"), ["retained", "1", "2"]);
}

#[test]
fn what_a_bridge_reads_and_can_never_accept_is_stored_and_a_lost_session_is_counted() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker(ANYTHING);
    broker.start();
    let config = ConfigFile::new(&bridge(&broker, "name = 'plant'\nclient_id = 'reader'\nread = '#'"));
    let mut node = Provider::found_with("gateway", &[&config.flag(), "--max-item-size=1000", "--max-mqtt-topics=1"]);
    wait_until_up(&node, 1);
    let oversized = "x".repeat(300_000);
    let deep = "[".repeat(70) + &"]".repeat(70);
    for (topic, payload) in [("kiln", "1"), ("kiln", &oversized), ("kiln", &deep), ("other", "2"), ("kiln", "3")] {
        mosquitto.publish_lines(broker.address, &format!("-q 1 -t {topic}"), &[payload.to_owned()]);
    }
    assert_eq!(wait_for_payloads(&node, "#", "3"), ["1", "3"]);
    let rejected = wait_for("all three", || node.rejected(), |all| all.len() == 3);
    let stored = rejected.iter().map(|it| (&*it.client, &*it.topic, str::from_utf8(&it.payload).unwrap()));
    let expected = [("plant", "kiln", &oversized[..1000]), ("plant", "kiln", &deep), ("plant", "other", "2")];
    assert_eq!(Vec::from_iter(stored), expected);

    node.node.terminate().unwrap();
    mosquitto.publish(broker.address, "-i reader -t kiln", "a clean session under the bridge's id");
    node.node.restart().unwrap();
    node.wait_for_discarded("lost its session", 1);
}

#[test]
fn a_bridge_writes_each_topic_as_it_was_published_unless_the_broker_would_hang_up_on_it() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker(ANYTHING);
    broker.start();
    let session = "-c -i chart -q 1 -F <%t> -t #";
    mosquitto.subscribe(broker.address, &format!("{session} -E"));
    let config = ConfigFile::new(&bridge(&broker, "write = '#'"));
    let node = gateway(&[&config.flag()]);
    let long = "x".repeat(5000);
    let mut device = Connect::v3("device").to(&node);
    let mut chart = mosquitto.subscriber(broker.address, session);
    for (topic, start) in
        [(&*"/".repeat(250), "<///~cut/"), ("a\tb", "<a%09b>"), (" a ", "< a >"), (&long, &format!("<{long}>"))]
    {
        device.publish_all(topic, &["1"]);
        assert!(chart.take(1)[0].starts_with(start), "{start}");
    }
}

#[test]
fn what_an_absent_edge_owed_a_bridge_is_still_written_after_its_selection_changes_and_a_gap_is_counted() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut broker = mosquitto.broker(ANYTHING);
    let readings = crate::support::noise(300, 1000);
    broker.start();
    let session = "-c -i chart -q 1 -t #";
    mosquitto.subscribe(broker.address, &format!("{session} -E"));
    let config = ConfigFile::new(&bridge(&broker, "write = 'vitals'"));
    let mut node = Provider::found_with("gateway", &[&config.flag()]);
    let edge = node.add_edge_with("edge", &[], &["--buffer-limit=100KB", "--when-full=drop-oldest"]);
    edge.offer("monitor", Announcement::new("vitals"));
    edge.send("monitor", &numbers(0..1));
    let mut chart = mosquitto.subscriber(broker.address, session);
    assert_eq!(chart.take(1), numbers(0..1));
    wait_for("its acknowledgement", || node.circuits().unwrap()[0].acked_offset, |offset| *offset == 1);
    edge.cut();
    for part in readings.chunks(10) {
        edge.send("monitor", part);
    }

    config.write(&bridge(&broker, "write = 'other'"));
    node.node.restart().unwrap();
    node.offer("local", Announcement::new("other"));
    node.send("local", &numbers(1..2));
    assert_eq!(chart.take(1), numbers(1..2));
    edge.heal();
    node.wait_for_circuits(1);
    let lost = node.status().unwrap().lost_items;
    node.wait_for_discarded("a gap", lost);
    assert_eq!(chart.take(300 - lost as usize), readings[lost as usize..]);
}
