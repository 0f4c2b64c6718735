//! Metrics, probes, the log, and what `status` says of losses and absences.

use std::process::Command;

use hourglass_client::{Announcement, Discard};
use serde_json::Value;

use crate::support::{NDJSON, Provider, Reader, command, has_programs, noise, output_of, stdout_of, wait_for};

fn metric(node: &Provider, series: &str) -> Option<f64> {
    let text = node.http_text("GET /metrics", &[], "").2;
    text.lines().find_map(|line| line.strip_prefix(&format!("hourglass_{series} "))?.parse().ok())
}

#[test]
fn metrics_and_status_follow_an_outage_and_count_its_gap_across_a_restart() {
    let mut core = Provider::found("core");
    let edge = core.add_edge_with("edge", &[], &["--buffer-limit=256KiB", "--when-full=drop-oldest"]);
    edge.offer("s", Announcement::new("t"));
    let mut reader = Reader::on_topic(&core, "t");
    let readings = noise(600, 1000);
    edge.send("s", &readings[..1]);
    reader.wait_for_items(1);
    assert_eq!((metric(&core, r#"link_up{peer="edge"}"#), metric(&core, "gaps_total")), (Some(1.0), Some(0.0)));
    assert!(metric(&edge, "sync_duration_seconds_count") >= Some(1.0));

    edge.cut();
    for batch in readings[1..].chunks(20) {
        edge.send("s", batch);
    }
    wait_for("the link to be down", || metric(&core, r#"link_up{peer="edge"}"#), |up| *up == Some(0.0));
    wait_for("an aged backlog", || metric(&edge, "backlog_age_seconds"), |age| *age > Some(1.0));
    assert_eq!(metric(&edge, "accepted_items_total"), Some(600.0));
    assert_eq!(metric(&edge, "backlog_items"), Some(edge.status().unwrap().backlog_items as f64));
    assert!(stdout_of(core.run(&["status"])).contains("warning: out of reach: `edge`"));

    assert!(stdout_of(core.run(&["status"])).contains("disconnected for "));
    let dropped = edge.status().unwrap().dropped_items;
    assert!(stdout_of(edge.run(&["status"])).contains(&format!("warning: {dropped} readings have been dropped")));
    assert_eq!(edge.node.log().matches("are being dropped").count(), 1);

    edge.heal();
    reader.finish(&edge, "s");
    let lost = reader.notices().filter_map(|notice| notice.lost).sum::<u64>();
    core.node.restart().unwrap();
    assert!(lost > 0 && lost + reader.items().count() as u64 == 600);
    assert_eq!(metric(&core, "lost_items_total"), Some(lost as f64));
    assert_eq!(metric(&edge, "dropped_items_total"), Some(lost as f64));
    assert!(stdout_of(core.run(&["status"])).contains("readings were lost from `edge/s`"));
    assert!(stdout_of(core.run(&["circuits", "t"])).contains("buffer full"));
    wait_for("no backlog", || metric(&edge, "backlog_age_seconds"), |age| *age == Some(0.0));
}

#[test]
fn discarded_readings_are_counted_once_and_survive_a_crash() {
    let mut node = Provider::found("node");
    let bad_frames = Discard::new("oximeter", "bad checksum", Some(3)).detail("check the cable").key("first");
    node.report_discard(&bad_frames).unwrap();
    node.report_discard(&Discard::new("ward.log", "truncated", None)).unwrap();
    node.node.restart().unwrap();
    node.report_discard(&bad_frames).unwrap();

    assert_eq!(metric(&node, "discarded_items_total"), Some(4.0));
    let counts = Vec::from_iter(node.status().unwrap().discarded.into_iter().map(|it| (it.items, it.uncounted)));
    assert_eq!(counts, [(0, 1), (3, 0)]);
    let status = stdout_of(node.run(&["status"]));
    assert!(status.contains("warning: oximeter: bad checksum; discarded 3 readings"), "{status}");
    assert!(status.contains("warning: ward.log: truncated; discarded an unknown number of readings"), "{status}");
}

#[test]
fn promtool_takes_the_metrics_and_the_example_rules_use_only_those() {
    let flags = ["--buffer-limit=256KiB", "--max-idempotency-keys=16", "--mqtt=127.0.0.1:0", "--max-mqtt-topics=4"];
    let core = Provider::found_with("core", &flags);
    let _edge = core.add_edge("edge");
    let folder = tempfile::tempdir().unwrap();
    // The estimates of the time left appear once a limit is half used.
    core.offer("s", Announcement::new("t"));
    let body = noise(15, 1000).join("\n");
    for key in 0..12 {
        core.post_items("s", NDJSON, body.as_bytes(), Some(&format!("key-{key}"))).unwrap();
    }
    crate::mqtt::publish_on(&core, &["a", "b"]);
    let scrape = || core.http_text("GET /metrics", &[], "").2;
    wait_for("the time left", scrape, |metrics| metrics.contains("hourglass_buffer_full_in_seconds{"));
    let metrics = scrape();
    let rules = "packaging/alerts.yml";
    let text = std::fs::read_to_string(rules).unwrap();
    for name in text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("hourglass_")) {
        assert!(metrics.lines().any(|line| line.split([' ', '{']).next() == Some(name)), "{name}");
    }
    if has_programs(&["promtool"]) {
        std::fs::write(folder.path().join("metrics"), metrics).unwrap();
        let scrape = std::fs::File::open(folder.path().join("metrics")).unwrap();
        stdout_of(output_of(Command::new("promtool").args(["check", "metrics"]).stdin(scrape)));
        stdout_of(output_of(Command::new("promtool").args(["check", "rules", rules])));
    }
}

#[test]
fn a_full_node_is_healthy_but_not_ready() {
    let node = Provider::found_with("node", &["--buffer-limit=64KiB"]);
    let probes =
        || ["GET /healthz", "GET /readyz"].map(|route| node.http_text(route, &[("Host", "balancer.test")], "").0);
    assert_eq!(probes(), [200, 200]);
    node.offer("s", Announcement::new("t"));
    Reader::on_topic(&node, "t");
    let body = noise(10, 1000).join("\n");
    wait_for("a refusal", || node.post_items("s", NDJSON, body.as_bytes(), None), Result::is_err).unwrap_err();
    assert_eq!(probes(), [200, 503]);
}

#[test]
fn a_json_log_has_one_object_a_line_and_no_secret() {
    let mut core = Provider::found_with("core", &["--log-format=json"]);
    let edge = core.add_edge("edge");
    let invite = core.invite_edge("other").unwrap();
    let token = stdout_of(core.run(&["token", "create", "me", "--scope=read"]));
    drop(edge);
    core.node.terminate().unwrap();
    let log = core.node.log();
    let lines = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).expect(line)));
    assert!(lines.iter().all(|line| ["timestamp", "level", "message"].iter().all(|key| line[key].is_string())));
    assert!(log.contains("edge") && !log.contains(token.trim()) && !log.contains(&invite), "{log}");
}

#[test]
fn a_node_that_cannot_start_says_why_in_its_json_log() {
    let output = output_of(&mut command(&["node", "--log-format=json", "--tls-cert=only.pem", "--api=127.0.0.1:0"]));
    let line: Value = serde_json::from_slice(&output.stderr).unwrap();
    assert!(line["level"] == "ERROR" && line["message"].as_str().unwrap().contains("--tls-key"), "{line}");
    assert_eq!(output.status.code(), Some(2));
}
