//! Saved logs and captures, bad arguments, and the timed items that a proxy posts.

use hourglass_client::Announcement;

use super::{count_frames, counters, frame};
use crate::support::{Provider, Reader, refusal, stderr_of};

/// From a public log of collect-view (Divya-Shoree/Contiki).
pub const REPORT: &str = "30 0 17 0 63034 2 2 0 22 21377 0 3650 49622 4 53267 58868 131 416 1 262 2351 0 107 81 6495 \
                          650 0 0 0 0";
const TIMED: &str = "application/vnd.hourglass.timed+ndjson";

#[test]
fn a_saved_log_keeps_its_times_and_a_long_capture_arrives_whole() {
    let node = Provider::found("gate");
    let directory = tempfile::tempdir().unwrap();
    let publish = |kind: &str, name: &str, bytes: &[u8]| {
        let mut reader = Reader::on_topic(&node, kind);
        let path = directory.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        let output = node.run(&["mote", &format!("{kind}@{}", path.display()), "--topic", kind]);
        assert!(output.status.success() && node.service(kind).unwrap().listing.ended, "{output:?}");
        reader.finish(&node, kind);
        reader
    };
    let log =
        publish("contiki", "sensordata.log", format!("1547861036148 {REPORT}\r\n1547861069551 {REPORT}").as_bytes());
    assert!(log.items().map(|item| &item.time).eq(["2019-01-19T01:23:56.148Z", "2019-01-19T01:24:29.551Z"]));
    assert_eq!(counters(&publish("serial", "capture", &count_frames(0..20_000))), Vec::from_iter(0..20_000));
}

#[test]
fn a_battery_is_converted_by_the_platform_that_is_named_and_otherwise_stays_raw() {
    let node = Provider::found("gate");
    let directory = tempfile::tempdir().unwrap();
    let capture = directory.path().join("capture");
    let header = [0, 0xff, 0xff, 0, 2, 4, 0x22, 7, 0, 0];
    std::fs::write(&capture, [417_u16, 569].map(|raw| frame(&[&header[..], &raw.to_be_bytes()].concat())).concat())
        .unwrap();
    let mica = [r#"417,"voltage":3.0032}"#, r#"569,"voltage":2.201}"#];
    let raw = ["417}", "569}"];
    for (topic, speed, flags, ends, warns) in [
        ("micaz", ":micaz", &[][..], mica, false),
        ("unnamed", "", &[], raw, true),
        ("speed", ":57600", &[], raw, true),
        ("behind-a-telosb", ":telosb", &["--platform=micaz"], mica, false),
        ("thermistor", ":mica2dot", &[], raw, false),
        ("dot", ":mica2dot", &["--sensor=voltage"], mica, false),
        ("no-sht11", ":micaz", &["--sensor=humidity"], raw, true),
    ] {
        let mut reader = Reader::on_topic(&node, topic);
        let source = format!("serial@{}{speed}", capture.display());
        let said = stderr_of(node.run(&[&["mote", &source, "--topic", topic], flags].concat()), 0);
        let items = ends.map(|end| format!(r#"{{"app":"radio-sense","mote":2,"raw":{end}"#));
        assert_eq!(reader.finish(&node, topic), items, "{topic}");
        assert_eq!(said.contains("raw value"), warns, "{topic}: {said}");
    }
}

#[test]
fn what_cannot_work_exits_2_with_its_cause_and_announces_nothing() {
    let node = Provider::found("gate");
    let directory = tempfile::tempdir().unwrap();
    let notes = directory.path().join("notes.txt").display().to_string();
    std::fs::write(&notes, "no reports here\n").unwrap();
    for (arguments, cause) in [
        (vec!["/dev/ttyUSB0"], "serial@/dev/ttyUSB0:telosb"),
        (vec![&format!("contiki@{notes}")], "holds no collect-view report"),
        (vec![&format!("serial@{notes}")], "holds no TinyOS frame"),
        (vec![&format!("contiki@{notes}.log")], "cannot open"),
        (vec![&format!("contiki@{notes}"), "--sensor=light"], "are for TinyOS"),
        (vec!["sim@1", "--packets", &notes], "notes.txt: line 1"),
        (vec!["sim@1", "--platform=micaz"], "are TelosB"),
        (vec!["sim@1", "--platform=mikaz"], "is not a platform"),
        (vec!["sim@1", "--interval=0s"], "at least 1ms"),
        (vec!["sim@1", "--interval=1s", "--min-interval=2s"], "is below"),
        (vec!["sim@1", "--forward=nine"], "--forward"),
        (vec!["sf@localhost:9", "--forward=9"], "own `forward` port"),
    ] {
        let said = stderr_of(node.run(&[&["mote", "--topic=motes"], &arguments[..]].concat()), 2);
        assert!(said.contains(cause), "{said}");
    }
    refusal(node.service("motes"), 404);
}

#[test]
fn a_sender_with_no_wall_clock_dates_its_items_by_its_uptime() {
    let node = Provider::found("gate");
    let mut reader = Reader::on_topic(&node, "taken");
    node.offer("taken", Announcement::new("taken"));
    let body = b"{\"uptime\":100,\"data\":{\"b\": 1.50}}\r\n\n{\"uptime\":3700,\"data\":2}\n{\"time\":1e9,\"data\":3}";
    for uptime in [3700, 9999] {
        assert_eq!(node.post_items("taken", &format!("{TIMED}; uptime={uptime}"), body, Some("key")).unwrap(), 3);
    }
    for (media_type, line, cause) in
        [(TIMED.into(), 1, "add `; uptime="), (format!("{TIMED};uptime=1e12"), 1, "century")]
    {
        let problem = refusal(node.post_items("taken", &media_type, body, None), 400);
        assert!(problem.line == Some(line) && problem.detail.contains(cause), "{problem:?}");
    }
    assert_eq!(reader.finish(&node, "taken"), [r#"{"b": 1.50}"#, "2", "3"]);
    let seconds = |item: &hourglass_client::Item| {
        item.time.parse::<hourglass_model::Timestamp>().unwrap().as_micros() / 1_000_000
    };
    let [first, second, third] = reader.items().map(seconds).collect::<Vec<_>>()[..] else { unreachable!() };
    assert_eq!((second - first, third), (3600, 1_000_000_000));
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(second as u64) < 600);
}
