//! InfluxDB's write routes and its line protocol.

use std::process::Command;

use super::*;
use crate::support::{output_of, skip};

const CLIENT: &str = r#"
import sys
from influxdb_client import InfluxDBClient, Point, WritePrecision
from influxdb_client.client.write_api import SYNCHRONOUS
from influxdb_client.rest import ApiException

url, token = sys.argv[1:]
for second, gzip in enumerate([False, True]):
    with InfluxDBClient(url=url, token=token, org="any", enable_gzip=gzip) as client:
        assert client.ping()
        point = Point("pump").tag("site", "a b").field("bar", 2.5).field("note", 'two\n"lines"').field("n", 3)
        points = [point.time(1798185600 + second, WritePrecision.S), Point("valve").field("open", gzip)]
        client.write_api(SYNCHRONOUS).write("any", record=points)
try:
    InfluxDBClient(url=url, token="wrong", org="any").write_api(SYNCHRONOUS).write("any", record="pump bar=1")
except ApiException as error:
    print(error.status, error.message)
"#;

#[test]
fn the_real_client_writes_with_and_without_gzip() {
    let has_client = |python: &&str| {
        Command::new(python).args(["-c", "import influxdb_client"]).output().is_ok_and(|it| it.status.success())
    };
    let pythons = [concat!(env!("CARGO_MANIFEST_DIR"), "/target/venv/bin/python"), "python3"];
    let Some(python) = pythons.into_iter().find(has_client).or_else(|| skip("influxdb-client is not installed")) else {
        return;
    };
    let desk = Desk::new();
    let token = desk.solo.create_token("telegraf", &["publish"]).unwrap();
    let said = stdout_of(output_of(Command::new(python).args([
        "-c",
        CLIENT,
        &format!("http://{}", desk.solo.node.api()),
        &token,
    ])));
    assert!(said.starts_with("401 this node did not issue that token"), "{said}");
    let item = r#"{"site":"a b","bar":2.5,"n":3,"note":"two\n\"lines\""}"#;
    assert_eq!(desk.items("pump"), [0, 1].map(|second| (format!("2026-12-25T08:00:0{second}.000Z"), item.to_owned())));
    assert_eq!(desk.payloads("valve"), [r#"{"open":false}"#, r#"{"open":true}"#]);
}

#[test]
fn each_version_answers_as_influxdb_does() {
    let desk = Desk::new();
    assert_eq!(
        desk.post("/api/v2/write?org=a&bucket=b", &[("Authorization", "Token any")], b"m v=1\n"),
        (204, String::new())
    );
    let mixed = b"m v=2 1798185600\nm v=\nm v=3";
    let (status, answer) = desk.post("/api/v2/write?precision=s", &[], mixed);
    assert!(status == 400 && answer.starts_with(r#"{"code":"invalid","message":"unable to parse line 2"#), "{answer}");
    let (status, answer) = desk.post("/write?db=a&precision=s", &[], mixed);
    assert!(status == 400 && answer.starts_with(r#"{"error":"partial write: unable to parse line 2"#), "{answer}");
    assert_eq!(desk.discarded(), ["its batch had bad lines: 4"]);

    let token = desk.solo.create_token("writer", &["publish"]).unwrap();
    let reader = desk.solo.create_token("reader", &["read"]).unwrap();
    let basic = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, format!("any:{token}"));
    assert_eq!(desk.post("/write", &[("Authorization", &format!("Basic {basic}"))], b"m v=4").0, 204);
    assert_eq!(desk.post(&format!("/write?u=any&p={token}"), &[], b"m v=5").0, 204);
    assert_eq!(desk.post("/write?p=wrong", &[], b"m v=0").0, 401);
    assert_eq!(desk.post("/write", &[("Authorization", &format!("Token {reader}"))], b"m v=0").0, 403);
    assert_eq!(desk.post("/write", &[("Via", "a proxy")], b"m v=0").0, 401);
    assert_eq!(desk.payloads("m"), Vec::from_iter((1..=5).map(|value| format!(r#"{{"v":{value}}}"#))));
}

#[test]
fn a_batch_that_does_not_fit_is_refused_whole_so_that_a_retry_repeats_nothing() {
    let desk =
        Desk { solo: Provider::found_with("solo", &["--buffer-limit=1MiB"]), folder: tempfile::tempdir().unwrap() };
    let hcdl = circuit(r#"from="start""#, r#"<producer topic="large" wait="true"/>"#);
    desk.solo.open_circuit(&hcdl).unwrap();
    let batch = format!("a v=1\nlarge v=\"{}\"\n", "x".repeat(100_000));
    let statuses = Vec::from_iter((0..40).map(|_| desk.post("/api/v2/write", &[], batch.as_bytes()).0));
    let accepted = statuses.iter().filter(|status| **status == 204).count() as u64;
    assert_eq!(statuses.last(), Some(&503));
    assert_eq!(["a", "large"].map(|name| desk.solo.service(name).unwrap().seq), [accepted; 2]);
    assert_eq!(desk.post("/api/v2/write", &[], batch.repeat(15).as_bytes()).0, 413);
}

#[test]
fn a_file_of_line_protocol_keeps_its_times_and_other_measurements() {
    let desk = Desk::new();
    let points = "cpu,host=a idle=9 1798185600\nmem free=2i 1798185601\ncpu idle=8\n";
    assert_refused(desk.publish("cpu", points, &["--format", "influx"]), &["line 1", "--precision s"]);
    stderr_of(desk.publish("cpu", points, &["--precision", "s"]), 0);
    assert_eq!(
        desk.payloads("cpu"),
        [r#"{"host":"a","idle":9}"#, r#"{"_measurement":"mem","free":2}"#, r#"{"idle":8}"#]
    );
    assert_eq!(desk.items("cpu")[1].0, "2026-12-25T08:00:01.000Z");
}

#[test]
fn lines_after_an_open_quote_are_counted() {
    let desk = Desk::new();
    let (status, answer) = desk.post("/write", &[], b"m v=1\nm v=\"open\nm v=2\nm v=3");
    assert!(status == 400 && answer.contains("dropped=3"), "{answer}");
}
