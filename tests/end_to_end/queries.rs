//! Stream SQL from the command line and over HTTP.

use std::fs;

use hourglass_client::{Announcement, Line, Position, SqlAnswer};
use serde_json::{Value, json};

use crate::support::{Provider, Reader, stderr_of, stdout_of, wait_for};

const ALL: [&str; 4] = ["--from", "start", "--until", "now"];
const MEANS: &str = "SELECT mote, avg(temp) AS t FROM readings [RANGE BY '1 min'] WHERE temp < 60 GROUP BY mote";

/// Mote 0 reads 20 and mote 1 reads 21, in turn, each second.
fn readings(seconds: std::ops::Range<u64>) -> Vec<String> {
    seconds
        .map(|second| json!({"at": 1_577_836_800 + second, "mote": second % 2, "temp": 20 + second % 2}).to_string())
        .collect()
}

fn with_gateway() -> (Provider, Provider) {
    let hq = Provider::found("hq");
    let gateway = hq.add_edge("gateway");
    gateway.offer("motes", Announcement::new("readings").time_field("at"));
    hq.wait_to_find("readings", &["gateway/motes"]);
    (hq, gateway)
}

fn rows(provider: &Provider, arguments: &[&str]) -> String {
    stdout_of(provider.run(&[&["query"], arguments, &ALL].concat()))
}

#[test]
fn a_query_prints_rows_as_json_csv_or_a_table_and_draws_its_plan() {
    let (hq, gateway) = with_gateway();
    gateway.send("motes", &readings(0..60));
    assert_eq!(rows(&hq, &[MEANS]), "{\"mote\":0,\"t\":20.0}\n{\"mote\":1,\"t\":21.0}\n");
    let csv = rows(&hq, &[MEANS, "--output", "csv"]);
    assert!(
        csv.starts_with("_time,_producer,mote,t\n2020-01-01T00:00:59.999999Z,") && csv.ends_with(",1,21.0\n"),
        "{csv}"
    );
    let table = rows(&hq, &[MEANS, "--output", "table"]);
    assert!(table.ends_with("2020-01-01T00:00:00.000Z  2020-01-01T00:01:00.000Z  1     21.0\n"), "{table}");
    let plan = rows(&hq, &[MEANS, "--explain"]);
    assert!(
        plan.contains("query at hq:") && plan.contains("scan at gateway: filter, partial aggregate by 1m"),
        "{plan}"
    );
    wait_for("every circuit to be gone", || hq.circuits().unwrap().len(), |count| *count == 0);
}

#[test]
fn sql_and_tables_that_were_saved_on_windows_give_the_same_rows() {
    let (hq, gateway) = with_gateway();
    gateway.send("motes", &readings(0..2));
    let folder = tempfile::tempdir().unwrap();
    let [script, rooms] = ["report.sql", "rooms.csv"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&rooms, b"mote;room\r\n0;K\xfcche\r\n1;\"'); DROP VIEW x; --\"\r\n").unwrap();
    let sql = "-- Où?\r\nSELECT room\r\nFROM readings JOIN rooms USING (mote); -- the end";
    let utf16 = Vec::from_iter(format!("\u{feff}{sql}").encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [format!("\u{feff}{sql}").into_bytes(), utf16, sql.chars().map(|char| char as u8).collect()] {
        fs::write(&script, bytes).unwrap();
        let found = rows(&hq, &["--file", &script, "--table", &format!("rooms={rooms}")]);
        assert_eq!(found, "{\"room\":\"Küche\"}\n{\"room\":\"'); DROP VIEW x; --\"}\n");
    }
}

#[test]
fn a_mistake_is_shown_in_place_and_a_doubtful_field_is_warned_of() {
    let (hq, gateway) = with_gateway();
    let message = stderr_of(hq.run(&["query", "SELECT mote\nFROM readings\nWHERE avg(temp) > 1"]), 2);
    assert!(message.contains("query:3:7: `avg` is an aggregate"), "{message}");
    assert!(hq.circuits().unwrap().is_empty());

    gateway.send("motes", &[readings(0..1), vec![r#"{"at":1577836801,"mote":0,"temp":"n/a"}"#.into()]].concat());
    let output =
        hq.run(&[&["query", "SELECT avg(temp) AS t, max(tmep) AS m FROM readings [RANGE 1m]"][..], &ALL].concat());
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(message.contains("1 reading of `readings` had a value of the wrong type in `temp`"), "{message}");
    assert!(message.contains("a field `tmep`"), "{message}");
    assert_eq!(stdout_of(output), "{\"t\":20.0,\"m\":null}\n");
}

#[test]
fn a_view_that_is_made_at_one_node_is_listed_and_read_at_another() {
    let (hq, gateway) = with_gateway();
    gateway.send("motes", &readings(0..2));
    stdout_of(gateway.run(&["query", "CREATE VIEW warm AS SELECT mote FROM readings WHERE temp > 20"]));
    let (status, views) = hq.http("GET /v1/views", &[], "");
    assert_eq!((status, &views[0][0]["name"], &views[0][0]["providers"]), (200, &json!("warm"), &json!(["gateway"])));
    assert_eq!(rows(&hq, &["SELECT * FROM warm"]), "{\"mote\":1}\n");
    stdout_of(gateway.run(&["query", "DROP VIEW warm"]));
    assert_eq!(stdout_of(hq.run(&["query", "SHOW VIEWS"])), "");
}

#[test]
fn windows_outlive_kill_9_at_both_ends_and_each_final_row_comes_once() {
    let (mut hq, mut gateway) = with_gateway();
    let sql = "SELECT count(*) AS n FROM readings [RANGE BY '1 min', SLIDE BY '30 sec']";
    let answer = hq.run_sql(Some("counts"), sql, &[("lateness", "0s")]).unwrap();
    let SqlAnswer::Circuit(circuit) = answer else { panic!("{answer:?}") };
    let mut reader = Reader::of(&hq, circuit.id);
    for round in 0..6 {
        gateway.send("motes", &readings(round * 20..round * 20 + 20));
        reader.wait_for_items((round * 20 + 19) as usize / 30);
        let victim = if round % 2 == 0 { &mut hq.node } else { &mut gateway.node };
        victim.kill();
        victim.restart().unwrap();
    }
    gateway.end_service("motes").unwrap();
    reader.wait_for_items(5);
    assert!(reader.items().all(|row| row.is_final) && reader.notice_kinds().is_empty());
    assert_eq!(reader.payloads(), [30, 60, 60, 60, 30].map(|n| json!({"n": n}).to_string()));
}

#[test]
fn a_tracked_answer_carries_its_bound_and_goes_on_through_a_kill() {
    let (hq, mut gateway) = with_gateway();
    let sql = "SELECT quantile(temp, 0.25) AS low, count(*) AS n FROM readings WITHIN 0.02";
    gateway.send("motes", &readings(0..1000));
    assert!(rows(&hq, &[sql]).ends_with("{\"low\":20,\"n\":1000}\n"));
    let csv = rows(&hq, &[sql, "--output", "csv"]);
    assert!(
        csv.starts_with("_time,_producer,_bound,_missing,low,n,_error.n\n") && csv.contains(",0.02,,20,1000,"),
        "{csv}"
    );

    let SqlAnswer::Circuit(circuit) = hq.run_sql(None, sql, &[("from", "start")]).unwrap() else { panic!() };
    let last = || {
        let lines = hq.items_so_far(&circuit.id, &Position::default()).unwrap();
        let Some(Ok(Line::Item(row))) = lines.last() else { return None };
        Some((serde_json::from_str::<Value>(&row.data.to_string()).unwrap()["n"].as_u64()?, row.bound?, row.missing))
    };
    wait_for("the first answer", last, |row| *row == Some((1000, 0.02, vec![])));
    gateway.node.kill();
    wait_for("the gateway to be missed", last, |row| *row == Some((1000, 0.02, vec!["gateway/motes".to_owned()])));
    gateway.node.restart().unwrap();
    gateway.send("motes", &readings(0..500));
    wait_for("the next answer", last, |row| *row == Some((1500, 0.02, vec![])));
}
