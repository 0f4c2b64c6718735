//! A message that can never be accepted is acknowledged, and stored on `$rejected`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::raw::{PUBACK, PUBCOMP, PUBREC, PUBREL, packet};
use super::*;
use crate::support::{noise, refusal, stdout_of};

const TIMED: &str = "[[mqtt.topic]]\nmatch = 'timed'\ntime_field = 'ts'";

#[derive(Debug)]
pub struct Rejected {
    pub topic: String,
    pub client: String,
    pub reason: String,
    pub payload: Vec<u8>,
}

impl Rejected {
    fn read(json: &str) -> Rejected {
        let item: Value = serde_json::from_str(json).unwrap();
        assert_eq!(item.as_object().unwrap().len(), 4);
        let text = |key: &str| item[key].as_str().unwrap().to_owned();
        let payload = STANDARD.decode(text("payload")).unwrap();
        Rejected { topic: text("topic"), client: text("client"), reason: text("reason"), payload }
    }
}

impl Provider {
    #[track_caller]
    pub(super) fn rejected(&self) -> Vec<Rejected> {
        self.payloads("$rejected").iter().map(|json| Rejected::read(json)).collect()
    }
}

#[test]
fn a_device_of_mqtt_3_goes_on_after_a_message_with_no_time() {
    let config = ConfigFile::new(TIMED);
    let mut node = gateway(&[&config.flag()]);
    let good = Vec::from_iter((0..10).map(|n| format!(r#"{{"ts":170000000{n}}}"#)));
    Connect::v3("meter").to(&node).publish_all("timed", &[&[r#"{"ts":null}"#.to_owned()], &good[..]].concat());

    node.node.restart().unwrap();
    assert_eq!(node.payloads("timed"), good);
    let lines = stdout_of(node.run(&["subscribe", "$rejected", "--from", "start", "--count", "1"]));
    assert!(lines.contains(r#"{"topic":"timed","client":"meter","reason":"#), "{lines}");
    assert_eq!(node.rejected()[0].payload, br#"{"ts":null}"#);
    let status = node.status().unwrap();
    assert_eq!((status.rejected_items, status.discarded_items), (1, 0));
    assert!(status.warnings.iter().any(|warning| warning.contains("subscribe '$rejected'")), "{status:?}");
    assert!(node.http_text("GET /metrics", &[], "").2.contains("\nhourglass_rejected_items_total 1\n"));
}

#[test]
fn each_kind_of_unacceptable_message_is_stored_in_every_version_and_at_every_qos() {
    let config = ConfigFile::new(&format!(
        "{TIMED}\n[[mqtt.topic]]\nmatch = 'rows'\nformat = 'csv'\n[[mqtt.topic]]\nmatch = 'x'\nservice = 'taken'"
    ));
    let node = gateway(&[&config.flag(), "--max-item-size=1000", "--max-depth=4", "--max-mqtt-topics=1"]);
    node.offer("taken", hourglass_client::Announcement::new("other"));
    let large = noise(1, 2000).remove(0);
    let huge = noise(1, 400_000).remove(0);
    let cases = [
        ("timed", r#"{"ts":"soon"}"#, "the time field `ts` is unreadable"),
        ("timed", "ON", "is not JSON"),
        ("rows", "front,open", "`columns`"),
        ("fine", &large, "--max-item-size"),
        ("fine", &huge, "--max-item-size"),
        ("fine", "[[[[[1]]]]]", "nesting limit of 4"),
        ("x", "1", "which an application has announced otherwise"),
        ("$rejected", "1", "begins with `$`"),
        ("a/+", "1", "`+` or `#`"),
        ("a\0", "1", "U+0000"),
        ("", "1", "is empty"),
        ("second", "1", "--max-mqtt-topics"),
    ];
    let mut watcher = Connect::v3("watcher").to(&node);
    assert_eq!(watcher.subscribe("$rejected", 1), 1);
    for connect in [Connect::v3("old"), Connect::v5("new")] {
        let mut device = connect.to(&node);
        device.publish_all("fine", &["before"]);
        for (qos, (topic, payload, words)) in (0..3).flat_map(|qos| cases.map(|case| (qos, case))) {
            device.publish(qos, 9, topic, payload);
            if qos > 0 {
                let (code, said) = device.answer(if qos == 1 { PUBACK } else { PUBREC }, 9);
                assert!(code == 0 && said.contains(words) == connect.is_v5, "{topic} gave {code} {said}");
            }
            if qos == 2 {
                device.step(PUBREL, 9);
                device.answer(PUBCOMP, 9);
            }
            let stored = Rejected::read(&watcher.take(1)[0]);
            assert_eq!((&*stored.topic, &*stored.client), (topic, connect.client));
            assert!(stored.reason.contains(words), "{stored:?}");
            assert_eq!(stored.payload, payload.as_bytes()[..payload.len().min(1000)]);
        }
        let no_properties = vec![0; connect.is_v5.into()];
        device.send(&packet(0x32, &[b"\0\x03K\xfch\0\x09", &no_properties[..], b"4"].concat()));
        assert_eq!(device.answer(PUBACK, 9).0, 0);
        assert_eq!(Rejected::read(&watcher.take(1)[0]).reason, "the topic is not UTF-8");
        device.publish_all("fine", &["after"]);
    }
    assert_eq!(node.payloads("#"), ["before", "after", "before", "after"]);
    assert_eq!(node.status().unwrap().rejected_items as usize, 2 * (3 * cases.len() + 1));

    // A client may ask for no reasons, or take only small packets.
    for property in [&[0x17, 0][..], &[0x27, 0, 0, 0, 30]] {
        let mut terse = Connect::v5("terse").with(property).to(&node);
        terse.publish(1, 1, "timed", "ON");
        assert!(matches!(terse.expect(PUBACK)[..], [0, 1] | [0, 1, 0] | [0, 1, 0, 0]));
    }
}

#[test]
fn a_message_of_qos_2_and_a_will_are_each_stored_once_across_a_kill() {
    let config = ConfigFile::new(TIMED);
    let mut node = gateway(&[&config.flag()]);
    let connect = Connect::v3("pump").persistent();
    for _ in 0..2 {
        let mut pump = connect.to(&node);
        pump.publish(2, 1, "timed", "dose");
        pump.answer(PUBREC, 1);
        node.node.restart().unwrap();
    }
    drop(Connect { will: Some((Vec::new(), "timed", "gone")), ..connect.clone() }.to(&node));
    connect.to(&node);
    node.node.restart().unwrap();
    assert_eq!(Vec::from_iter(node.rejected().into_iter().map(|it| it.payload)), [b"dose", b"gone"]);
}

#[test]
fn a_packet_of_100_mb_is_read_past_without_being_held() {
    let node = gateway(&["--max-item-size=1000"]);
    let mut device = Connect::v3("camera").to(&node);
    let before = node.node.peak_memory().unwrap();
    device.publish_all("frames", &[vec![7; 100 << 20], vec![8]]);
    assert!(node.node.peak_memory().unwrap() < before + (40 << 20));
    assert_eq!((node.rejected().remove(0).payload, node.holdings("frames").len()), (vec![7; 1000], 1));
}

#[test]
fn the_topic_has_a_cap_of_its_own_which_a_full_buffer_does_not_touch() {
    let config = ConfigFile::new(TIMED);
    let node = gateway(&[&config.flag(), "--buffer-limit=100KB", "--max-item-size=2000"]);
    node.fill_buffer();
    let used = node.status().unwrap().buffer.used_bytes;
    let bad = noise(600, 1000);
    let mut device = Connect::v3("device").to(&node);
    for part in bad.chunks(20) {
        device.publish_all("timed", part);
    }

    let status = node.status().unwrap();
    assert_eq!((status.rejected_items, status.buffer.used_bytes), (600, used));
    let dropped = node.discarded("the oldest were dropped") as usize;
    assert!((300..550).contains(&dropped), "{dropped}");
    let mut reader = Reader::open(&node, "all", &circuit(r#"from="start""#, r#"<producer topic="$rejected"/>"#));
    reader.wait_for_items(600 - dropped);
    let kept = reader.payloads().into_iter().map(|json| Rejected::read(&json).payload);
    assert!(kept.eq(bad[dropped..].iter().map(String::as_bytes)));
    assert_eq!(reader.notices().filter_map(|notice| notice.lost).sum::<u64>(), dropped as u64);
    let status = node.status().unwrap();
    assert_eq!((status.gaps, status.lost_items), (0, 0), "reading it is no new loss");
}

#[test]
fn only_an_admin_of_this_node_can_read_it() {
    let node = gateway(&[]);
    let edge = node.add_edge_with("edge", &[], &ANY_PORT);
    let [read, admin] = ["read", "admin"].map(|scope| node.create_token(scope, &[scope]).unwrap());
    let with = |token: &str| Connect { password: Some(token.into()), ..Connect::v5("chart").persistent() };
    Connect::v3("device").to(&node).publish_all("$secret", &["1"]);
    Connect::v3("device").to(&edge).publish_all("$secret", &["2"]);
    // Its answer comes once the registry has all that the edge announced before.
    edge.offer("marker", hourglass_client::Announcement::new("marker"));

    // A publish without permission is not stored, whatever else is wrong with it.
    let mut reader = Connect { client: "reader", ..with(&read) }.to(&node);
    reader.publish(1, 1, "$secret", vec![b'x'; 2 << 20]);
    assert_eq!(reader.answer(PUBACK, 1).0, 0x87);
    assert_eq!(["$rejected", "$rejected/#"].map(|filter| reader.subscribe(filter, 1)), [0x87; 2]);
    let mut chart = with(&admin).to(&node);
    assert_eq!(chart.subscribe("$rejected", 1), 1);
    assert_eq!(with(&read).knock(&node).welcome[1], 0x87);

    for (provider, other, own) in [(&node, "edge", b"1"), (&edge, "gateway", b"2")] {
        assert_eq!(Vec::from_iter(provider.rejected().into_iter().map(|it| it.payload)), [own]);
        assert!(provider.services(Some("$rejected"), None).unwrap().is_empty() && provider.payloads("#").is_empty());
        let others = format!(r#"<producer topic="$rejected" endpoint="{other}/$rejected"/>"#);
        refusal(provider.open_circuit(&circuit("", &others)), 422);
    }

    let producer = r#"<producer topic="$rejected"/>"#;
    let reader = node.node.client().with_token(&read);
    let admin = node.node.client().with_token(&admin);
    let query = r#"<query><sql>SELECT * FROM "$rejected"</sql></query>"#;
    for inputs in [producer, query, r#"<producer topic="$rejected/#" endpoint="gateway/$rejected"/>"#] {
        refusal(reader.open_circuit(&circuit("", inputs)), 403);
        let id = admin.open_circuit(&circuit(r#"from="start""#, inputs)).unwrap().id;
        let bearer = format!("Bearer {read}");
        let (status, ..) = node.http_text(&format!("GET /v1/circuits/{id}/items"), &[("Authorization", &bearer)], "");
        assert_eq!(status, 403);
    }
    refusal(reader.open_circuit(&circuit("", r#"<producer endpoint="gateway/$rejected"/>"#)), 422);
    stdout_of(node.run(&["query", r#"CREATE VIEW bad AS SELECT * FROM "$rejected""#]));
    refusal(reader.open_circuit(&circuit("", "<query><sql>SELECT * FROM bad</sql></query>")), 403);

    // Not even an admin can have it copied to where others could read it.
    for inputs in [
        format!(r#"<store topic="copy">{producer}</store>"#),
        format!(r#"<filter where="true" at="edge">{producer}</filter>"#),
    ] {
        refusal(admin.open_circuit(&circuit("", &inputs)), 403);
    }
    assert!(!node.run(&["query", "CREATE EXPORTED VIEW public AS SELECT * FROM bad"]).status.success());
}
