//! Webhooks and binary items.

use hourglass_client::Announcement;
use hourglass_model::Timestamp;

use super::*;

const JSON: &[(&str, &str)] = &[("Content-Type", "application/json")];
const IMAGE: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\xff\n";

fn envelopes(desk: &Desk, topic: &str) -> Vec<Value> {
    let lines = stdout_of(desk.solo.run(&["subscribe", topic, "--from=start", "--until=now", "--envelope"]));
    lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|line| line["data"] != Value::Null)
        .collect()
}

#[test]
fn a_webhook_needs_no_announcement_and_leaves_one_that_exists_alone() {
    let desk = Desk::new();
    assert_eq!(
        desk.post("/v1/topics/lora/up?event=up&event=x", JSON, br#"{"rssi":-80}"#),
        (200, r#"{"accepted":1}"#.into())
    );
    assert_eq!(desk.post("/v1/topics/lora%2Fup", &[], br#"{"rssi":-81}"#).0, 200);
    assert_eq!(
        desk.post("/v1/topics/lora/up", &[("Content-Type", "text/plain; charset=ISO-8859-1")], b"21 \xb0C").0,
        200
    );
    let data = Vec::from_iter(envelopes(&desk, "lora/up").iter().map(|line| line["data"].to_string()));
    assert_eq!(data, [r#"{"rssi":-80}"#, r#"{"rssi":-81}"#, r#""21 °C""#]);

    desk.solo.offer("ward", Announcement::default().topic("ward").allow(["hospital"]));
    desk.solo.offer("taken", Announcement::default().topic("other"));
    for topic in ["ward", "taken"] {
        assert_eq!(desk.post(&format!("/v1/topics/{topic}"), JSON, b"1").0, 200);
    }
    assert!(desk.solo.service("ward").unwrap().listing.allow.is_some());
    assert_eq!(["ward", "taken", "http/taken"].map(|name| desk.solo.service(name).unwrap().seq), [1, 0, 1]);
    assert_eq!(desk.post("/v1/topics/$health", JSON, b"1").0, 400);
    assert_eq!(desk.post("/v1/topics/t", &[("Content-Type", "text/csv; charset=klingon")], b"1").0, 415);
}

#[test]
fn an_image_is_named_as_one_and_is_sent_whole_when_that_is_asked_for() {
    let desk = Desk::new();
    let (status, answer) =
        desk.post("/v1/topics/mislabelled", &[("Content-Type", "text/csv")], b"\x89PNG\r\n\x1a\n\0\0");
    assert!(status == 400 && answer.contains("an image (png)"), "{answer}");
    assert_refused(desk.publish("cam", IMAGE, &[]), &["an image (png)", "--format binary"]);
    stderr_of(desk.publish("cam", IMAGE, &["--format", "binary"]), 0);
    assert_eq!(desk.post("/v1/topics/cam", &[("Content-Type", "image/png")], IMAGE).0, 200);
    assert_eq!(desk.post("/v1/services/cam/items", &[("Content-Type", "image/png")], IMAGE).0, 200);
    let data = Vec::from_iter(envelopes(&desk, "cam").iter().map(|line| line["data"].clone()));
    assert_eq!(data, ["iVBORw0KGgoAAAANSUhEUv8K"; 3]);
}

#[test]
fn a_live_device_that_sends_local_time_as_utc_is_warned_of() {
    let desk = Desk::new();
    for _ in 0..3 {
        let ahead = Timestamp::from(std::time::SystemTime::now() + std::time::Duration::from_secs(5 * 3600 + 1800));
        assert_eq!(desk.post("/v1/topics/plug?time-field=t", JSON, format!(r#"{{"t":"{ahead}"}}"#).as_bytes()).0, 200);
    }
    let warnings = desk.solo.status().unwrap().warnings.concat();
    assert!(warnings.contains("producer `plug`: its times are steadily 5:30 hours ahead"), "{warnings}");
}
