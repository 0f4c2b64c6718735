//! Sessions, take-overs, keep-alive and wills.

use super::raw::{DISCONNECT, PUBACK};
use super::*;

#[test]
fn mosquitto_subs_persistent_session_collects_while_it_is_away_and_across_a_kill() {
    let Some(mosquitto) = Mosquitto::or_skip() else { return };
    let mut node = gateway(&[]);
    let readings = numbers(0..300);
    let sessions = ["-V 311 -c -i old -q 1 -t ward/#", "-V 5 -c -x 600 -i new -q 2 -t ward/+"];
    for flags in sessions.iter() {
        drop(mosquitto.subscribe(node.mqtt(), &format!("{flags} -E")));
    }
    mosquitto.publish_lines(node.mqtt(), "-q 1 -t ward/3", &readings[..100]);
    node.node.restart().unwrap();
    mosquitto.publish_lines(node.mqtt(), "-q 1 -t ward/3", &readings[100..]);
    for flags in sessions {
        assert_eq!(mosquitto.subscribe(node.mqtt(), &format!("{flags} -C 300")), readings);
    }

    mosquitto.subscribe(node.mqtt(), "-V 311 -i old -t other -E");
    node.wait_for_circuits(1);
    assert!(node.circuits().unwrap()[0].name.as_ref().unwrap().starts_with("mqtt/new/"));
}

#[test]
fn a_newer_connection_takes_the_session_over_with_what_was_in_flight() {
    let node = gateway(&[]);
    let connect = Connect::v5("chart").persistent();
    let mut first = connect.to(&node);
    assert!(!first.has_session());
    first.subscribe("vitals", 1);
    Connect::v3("device").to(&node).publish_all("vitals", &["1", "2", "3"]);
    let sent = [(); 3].map(|()| first.receive());
    first.step(PUBACK, sent[1].id);

    let mut second = connect.to(&node);
    assert!(second.has_session());
    assert_eq!(first.farewell(), 0x8e);
    for nth in [0, 2] {
        assert_eq!(second.receive(), raw::Message { is_again: true, ..sent[nth].clone() });
    }
    assert!(!Connect::v5("chart").to(&node).has_session());
    assert_eq!(node.circuits().unwrap().len(), 0);
}

#[test]
fn a_session_ends_when_it_expires_or_its_client_says_so_and_stays_ended() {
    let mut node = gateway(&[]);
    let brief = Connect { resumes: true, ..Connect::v5("brief").with(&[0x11, 0, 0, 0, 1]) };
    let done = Connect::v5("done").persistent();
    let restarted = Connect { client: "restarted", ..brief.clone() };
    let mut clients = [&brief, &done, &restarted].map(|connect| connect.to(&node));
    for client in clients.iter_mut() {
        assert_eq!(client.subscribe("vitals", 1), 1);
    }
    let [gone, mut leaving, _staying] = clients;
    gone.disconnect();
    leaving.send(&raw::packet(DISCONNECT, &[0, 5, 0x11, 0, 0, 0, 0]));
    node.wait_for_circuits(1);
    node.node.restart().unwrap();
    node.wait_for_circuits(0);
    assert_eq!([brief, done, restarted].map(|connect| connect.to(&node).has_session()), [false; 3]);
}

#[test]
fn a_will_is_published_when_its_client_vanishes_or_falls_silent_and_not_otherwise() {
    let node = gateway(&[]);
    let mut watcher = Connect::v3("watcher").to(&node);
    watcher.subscribe("status", 1);
    let with_will =
        |client, delay| Connect { will: Some((vec![0x18, 0, 0, 0, delay], "status", client)), ..Connect::v5(client) };

    with_will("polite", 0).to(&node).disconnect();
    drop(with_will("back in time", 200).persistent().to(&node));
    with_will("back in time", 200).persistent().to(&node).disconnect();
    drop(Connect { is_v5: false, ..with_will("vanished", 0) }.to(&node));
    assert_eq!(watcher.take(1), ["vanished"]);
    with_will("insistent", 0).to(&node).send(&[DISCONNECT, 1, 4]);
    assert_eq!(watcher.take(1), ["insistent"]);

    drop(with_will("delayed", 1).persistent().to(&node));
    let silent = Connect { keep_alive: 1, ..with_will("silent", 0) }.to(&node);
    assert_eq!(silent.farewell(), 0x8d);
    let mut last = watcher.take(2);
    last.sort();
    assert_eq!(last, ["delayed", "silent"]);
    assert_eq!(node.holdings("status").len(), 4);
}

#[test]
fn what_an_expired_session_had_collected_is_counted() {
    let node = gateway(&[]);
    let mut brief = Connect { resumes: true, ..Connect::v5("brief").with(&[0x11, 0, 0, 0, 1]) }.to(&node);
    brief.subscribe("vitals", 1);
    Connect::v3("device").to(&node).publish_all("vitals", &["1", "2", "3"]);
    brief.take(1);
    for _ in 0..2 {
        drop(brief.receive());
    }
    brief.disconnect();
    node.wait_for_discarded("session expired", 2);
}

#[test]
fn after_a_stop_or_a_kill_only_the_wills_of_clients_that_stay_away_are_published() {
    for is_killed in [false, true] {
        let mut node = gateway(&[]);
        let with_will = |client, payload, keep_alive| Connect {
            will: Some((Vec::new(), "status", payload)),
            keep_alive,
            ..Connect::v3(client)
        };
        with_will("polite", "polite", 3).to(&node).disconnect();
        let clients = [("back", "back", 3), ("old id", "renamed", 3), ("dead", "dead", 4)];
        let _clients = clients.map(|(client, payload, keep_alive)| with_will(client, payload, keep_alive).to(&node));
        if !is_killed {
            node.node.terminate().unwrap();
        }
        node.node.restart().unwrap();
        let _back = [Connect::v3("back"), with_will("new id", "renamed", 0)].map(|connect| connect.to(&node));
        assert_eq!(wait_for("a will", || node.payloads("status"), |wills| !wills.is_empty()), ["dead"]);
    }
}

#[test]
fn a_will_waits_for_room_until_its_client_is_back() {
    let mut node = gateway(&["--buffer-limit=100KB"]);
    node.fill_buffer();
    let with_will = |client: &'static str| Connect {
        will: Some((Vec::new(), "status", client.repeat(500).leak())),
        ..Connect::v3(client)
    };
    for connect in [with_will("clean"), with_will("stored").persistent(), with_will("back")] {
        drop(connect.to(&node));
    }
    // Longer than a message of a connected client waits.
    std::thread::sleep(std::time::Duration::from_secs(6));
    Connect::v3("back").to(&node).disconnect();
    node.wait_for_discarded("will not published", 1);

    let fillers = node.holdings("filler");
    assert!(!fillers.is_empty());
    let mut wills = wait_for("the wills", || node.payloads("status"), |wills| wills.len() == 2);
    wills.sort();
    assert_eq!(wills, ["clean".repeat(500), "stored".repeat(500)]);
    node.node.restart().unwrap();
    assert_eq!(node.discarded("will not published"), 1);
}
