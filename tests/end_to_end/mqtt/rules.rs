//! `[[mqtt.topic]]` rules, and the producers that topics get.

use hourglass_client::Announcement;
use serde_json::json;

use super::raw::PUBACK;
use super::*;
use crate::support::refusal;

const RULES: &str = r#"
[[mqtt.topic]]
match = "ward/+/bed/+"
topic = "vitals/{1}"
service = "bed-{1}-{2}"
predicates = { ward = "{1}", bed = "{2}", floor = 3 }
time-field = "at"

[[mqtt.topic]]
match = "batch/#"
topic = "batches"
service = "batcher"
format = "json"

[[mqtt.topic]]
match = "senml"
format = "senml"
"#;

#[test]
fn a_row_without_a_header_needs_its_rules_columns() {
    let rules = "[[mqtt.topic]]\nmatch = 'a'\nformat = 'csv'\n[[mqtt.topic]]\nmatch = 'b'\ncolumns = ['door', 'is']";
    let config = ConfigFile::new(rules);
    let node = gateway(&[&config.flag()]);
    let mut device = Connect::v5("device").to(&node);
    device.publish(1, 1, "a", "front,open");
    assert!(device.answer(PUBACK, 1).1.contains("`columns`"));
    device.publish_all("b", &["front,open"]);
    assert_eq!(node.payloads("b"), [r#"{"door":"front","is":"open"}"#]);
}

#[test]
fn a_rule_gives_a_topic_its_names_predicates_time_and_format() {
    let config = ConfigFile::new(RULES);
    let node = gateway(&[&config.flag()]);
    let mut device = Connect::v5("device").to(&node);
    device.publish_all("ward/007/bed/{1}\" OR 1", &[r#"{"at":"2026-01-02T03:04:05Z"}"#]);
    let service = node.service("bed-007-{1}\" OR 1").unwrap().listing;
    assert_eq!(json!(service.predicates), json!({"ward": "007", "bed": "{1}\" OR 1", "floor": 3}));
    assert!(node.holdings("vitals/007")[0].time.starts_with("2026-01-02T03:04:05"));

    device.publish_all("batch/a", &["[1,2]", ""]);
    device.publish(1, 1, "batch/b", "[7,8,");
    assert!(device.answer(PUBACK, 1).1.contains("`$rejected`"));
    device.publish_all("batch/b", &["[3]"]);
    let items = node.holdings("batches");
    assert!(items.iter().all(|item| item.producer == "gateway/batcher"));
    assert_eq!(Vec::from_iter(items.iter().map(|item| item.data.to_string())), ["1", "2", "3"]);

    device.publish_all("senml", &[r#"[{"bn":"kiln/","n":"heat","v":900,"t":-60},{"n":"heat","v":901}]"#]);
    let records = node.holdings("senml");
    assert!(records.len() == 2 && records[0].time < records[1].time, "{records:?}");
}

#[test]
fn an_applications_service_is_never_replaced_and_two_topics_are_never_mixed() {
    let config = ConfigFile::new(
        "[[mqtt.topic]]\nmatch = 'room/+'\nservice = 'rooms'\n[[mqtt.topic]]\nmatch = 'x'\nservice = 'pulse'",
    );
    let node = gateway(&[&config.flag()]);
    node.offer("secret", Announcement::new("secret").predicate("crew", 2).allow(["nobody"]));
    node.offer("pulse", Announcement::new("vitals").allow(["nobody"]));
    let mut device = Connect::v5("device").to(&node);
    for topic in ["secret", "pulse", "room/1", "room/2"] {
        device.publish_all(topic, &[topic]);
    }
    device.publish(1, 1, "x", "x");
    assert!(device.answer(PUBACK, 1).1.contains("which an application has announced otherwise"));
    // An application takes the name of a producer that is in use.
    node.offer("rooms", Announcement::new("bookings").allow(["nobody"]));
    device.publish_all("room/2", &["room/2"]);

    for (name, topic) in [("secret", "secret"), ("pulse", "vitals"), ("rooms", "bookings")] {
        let listing = node.service(name).unwrap().listing;
        assert_eq!((listing.topics, listing.allow), (vec![topic.to_owned()], Some(vec!["nobody".to_owned()])));
    }
    let mut held =
        Vec::from_iter(node.holdings("#").into_iter().map(|it| format!("{} {} {}", it.producer, it.topic, it.data)));
    held.sort();
    let expected = [
        "gateway/mqtt/pulse pulse pulse",
        "gateway/mqtt/room/2 room/2 room/2",
        "gateway/mqtt/room/2 room/2 room/2",
        "gateway/rooms room/1 room/1",
        "gateway/secret secret secret",
    ];
    assert_eq!(held, expected);
    node.wait_for_log(
        "the service `rooms` is announced otherwise, so the topic `room/2` has the service `mqtt/room/2`",
    );

    // And of one that it had shared.
    node.offer("secret", Announcement::new("other"));
    device.publish_all("secret", &["again"]);
    assert_eq!(node.service("mqtt/secret").unwrap().seq, 1);
}

#[test]
fn changed_rules_hold_from_the_restart_also_for_what_is_already_there() {
    let config = ConfigFile::new("");
    let mut node = gateway(&[&config.flag()]);
    let edge = node.add_edge("lab");
    let may_read =
        |topic: &str| edge.open_circuit(&circuit(r#"from="start""#, &format!(r#"<producer topic="{topic}"/>"#)));
    let mut device = Connect::v3("device").to(&node);
    device.publish_all("kept", &["1"]);
    device.publish_all("moved", &["1"]);
    edge.wait_to_find("+", &["gateway/kept", "gateway/moved"]);
    may_read("kept").unwrap();

    config.write(
        "[[mqtt.topic]]\nmatch = 'kept'\nallow = []\npredicates.ward = 3\n\
         [[mqtt.topic]]\nmatch = 'moved'\nallow = 'icu'\nservice = 'elsewhere'",
    );
    node.node.restart().unwrap();
    assert_eq!(node.service("kept").unwrap().listing.predicates["ward"], 3);
    assert_eq!(node.service("moved").unwrap().listing.allow.unwrap(), ["icu"]);
    let is_closed = |found: &Vec<hourglass_client::Listing>| found.iter().filter(|it| it.allow.is_some()).count() == 2;
    wait_for("the lab to hear", || edge.services(Some("+"), None).unwrap_or_default(), is_closed);
    refusal(may_read("kept"), 403);
    refusal(may_read("moved"), 403);
    Connect::v3("device").to(&node).publish_all("moved", &["2"]);
    assert_eq!(node.service("elsewhere").unwrap().seq, 1);

    // With no rule any more, nothing is opened up until the topic is used again.
    config.write("");
    node.node.restart().unwrap();
    assert!(node.service("kept").unwrap().listing.allow.is_some());
    Connect::v3("device").to(&node).publish_all("kept", &["2"]);
    let kept = node.service("kept").unwrap();
    assert_eq!((kept.listing.allow, kept.seq), (None, 2));
}

#[test]
fn a_rule_gives_the_zone_of_local_times_and_their_order_settles_the_repeated_hour() {
    let rule = |name: &str, zone: &str| {
        format!("[[mqtt.topic]]\nmatch = '{name}'\ntime_field = 'Time'\nutc_offset = '{zone}'\n")
    };
    let config = ConfigFile::new(&(rule("plug", "-07:00") + &rule("meter", "Europe/Berlin")));
    let node = gateway(&[&config.flag()]);
    let mut device = Connect::v5("device").to(&node);
    device.publish_all("plug", &[r#"{"Time":"2026-08-24T07:15:00"}"#]);
    let messages = ["01:40", "02:20", "02:00"].map(|clock| format!(r#"{{"Time":"2025-10-26T{clock}:00"}}"#));
    device.publish_all("meter", &messages.each_ref().map(String::as_str));
    let times = |topic| {
        let lines =
            crate::support::stdout_of(node.run(&["subscribe", topic, "--from=start", "--until=now", "--envelope"]));
        let lines = lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        Vec::from_iter(
            lines.filter(|line| line["data"].is_object()).map(|line| line["time"].as_str().unwrap()[..16].to_owned()),
        )
    };
    assert_eq!(times("plug"), ["2026-08-24T14:15"]);
    assert_eq!(times("meter"), ["2025-10-25T23:40", "2025-10-26T00:20", "2025-10-26T01:00"]);
}
