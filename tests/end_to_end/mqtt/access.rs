//! Tokens and limits.

use super::raw::PUBACK;
use super::*;
use crate::support::output_of;

#[test]
fn off_loopback_the_password_is_a_token_which_allows_only_its_scopes_until_it_is_revoked() {
    let node = Provider::found_with("gateway", &["--mqtt", "0.0.0.0:0"]);
    let [publish, read] = ["publish", "read"].map(|scope| node.create_token(scope, &[scope]).unwrap());
    let with = |connect: Connect, token: &str| Connect { password: Some(token.into()), ..connect };
    assert_eq!([Connect::v3("a"), Connect::v5("a")].map(|connect| connect.knock(&node).welcome[1]), [5, 0x87]);
    assert_eq!([Connect::v3("a"), Connect::v5("a")].map(|it| with(it, "guess").knock(&node).welcome[1]), [4, 0x86]);

    let will = Some((Vec::new(), "vitals", "will"));
    let mut device = with(Connect { will: will.clone(), ..Connect::v5("device") }, &publish).to(&node);
    let mut chart = with(Connect::v5("chart").persistent(), &read).to(&node);
    assert_eq!((device.subscribe("#", 1), chart.subscribe("#", 1)), (0x87, 1));
    chart.publish(1, 1, "vitals", "forged");
    assert_eq!(chart.answer(PUBACK, 1).0, 0x87);
    assert_eq!(with(Connect { will, ..Connect::v5("b") }, &read).knock(&node).welcome[1], 0x87);
    // Another token may neither read what the session has collected, nor end the session.
    for connect in [Connect::v5("chart").persistent(), Connect::v5("chart")] {
        assert_eq!(with(connect, &publish).knock(&node).welcome[1], 0x87);
    }
    device.publish_all("vitals", &["1"]);
    assert_eq!(chart.take(1), ["1"]);

    if let Some(mosquitto) = Mosquitto::or_skip() {
        mosquitto.publish(node.mqtt(), &format!("-q 1 -t other -u any -P {publish}"), "2");
        assert_eq!(chart.take(1), ["2"]);
        assert!(!output_of(&mut mosquitto.publisher(node.mqtt(), "-q 1 -t vitals -m 3")).status.success());
    }
    for (name, client) in [("publish", device), ("read", chart)] {
        node.revoke_token(name).unwrap();
        assert_eq!(client.farewell(), 0x87);
    }
    assert_eq!(with(Connect::v5("device"), &publish).knock(&node).welcome[1], 0x86);
    assert_eq!(node.payloads("vitals"), ["1"]);
    assert!(![&publish, &read, "guess"].iter().any(|secret| node.node.log().contains(secret)));
}

#[test]
fn on_loopback_any_password_will_do_but_a_token_is_checked() {
    let node = gateway(&[]);
    let code = |password: &str| Connect { password: Some(password.into()), ..Connect::v3("a") }.knock(&node).welcome[1];
    assert_eq!([code("of the old broker"), code("hgt_unknown")], [0, 4]);
}

#[test]
fn a_web_page_cannot_publish_by_hiding_packets_in_a_request() {
    let node = gateway(&[]);
    let mut page = Raw::open(node.mqtt());
    let body = [Connect::v3("page").bytes(), page.message(0, 0, "vitals", "forged")].concat();
    let head = format!("POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", body.len());
    page.send(&[head.as_bytes(), &body].concat());
    assert_eq!(page.next(), None);
    node.wait_for_log("what it sent is not MQTT");
    assert_eq!(node.services(None, None).unwrap().len(), 0);
}

#[test]
fn past_a_limit_a_client_is_refused_at_once_and_by_name() {
    let node = gateway(&["--max-mqtt-clients=2"]);
    let clients = ["a", "b"].map(|client| Connect::v5(client).persistent().to(&node));
    let refused = Connect::v5("c").knock(&node).welcome;
    assert!(refused[1] == 0x97 && String::from_utf8_lossy(&refused).contains("--max-mqtt-clients"), "{refused:?}");
    assert_eq!(Connect::v3("c").knock(&node).welcome[1], 3);

    clients.into_iter().for_each(Raw::disconnect);
    let has_room = |connect: Connect| wait_for("room", || connect.knock(&node).welcome[1], |code| *code == 0);
    has_room(Connect::v5("c"));
    has_room(Connect::v5("a").persistent());
    assert_eq!(Connect::v5("d").persistent().knock(&node).welcome[1], 0x97);

    // Only the header is sent, of a CONNECT of 200 MB.
    let mut huge = Raw::open(node.mqtt());
    huge.send(&[0x10, 0x80, 0x80, 0x80, 0x60]);
    assert_eq!(huge.next(), None);
    node.wait_for_log("and the limit is 262144");
}
