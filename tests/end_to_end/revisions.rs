//! What the command line and a webhook show of windows that are late, cut short or revised.

use std::time::SystemTime;

use hourglass_client::Announcement;
use serde_json::{Value, json};

use crate::hook::Hook;
use crate::support::{Logged, Provider, command, stdout_of, wait_for};

const LOWEST: &str = "SELECT min(spo2) AS low FROM vitals [RANGE 1m] HAVING count(*) < 3";

/// At this second of 2020.
fn reading(second: u64, spo2: u8) -> String {
    json!({"at": 1_577_836_800 + second, "spo2": spo2}).to_string()
}

fn start_query(node: &Provider, arguments: &[&str]) -> Logged {
    Logged::start(command(&["query", "--from=start", "--api", &node.node.api().to_string()]).args(arguments))
}

fn rows_in(text: &str) -> Vec<Value> {
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

#[test]
fn a_revision_and_a_withdrawal_reach_stdout_and_a_webhook_through_a_kill_of_the_node() {
    let mut node = Provider::found("ward");
    let hook = Hook::answering(200);
    node.offer("bed", Announcement::new("vitals").time_field("at"));
    node.send("bed", &[reading(1, 98), reading(600, 99)]);
    let [printed, enveloped, _posting] = [&[LOWEST][..], &[LOWEST, "--envelope"], &[LOWEST, "--post", &hook.url]]
        .map(|arguments| start_query(&node, arguments));
    let wait_for_all = |count: usize| {
        let first_minute = |rows: Vec<Value>| Vec::from_iter(rows.into_iter().filter(|row| row["low"] != 99));
        let posted = || first_minute(rows_in(&hook.lines().join("\n")));
        let rows = wait_for("the rows", || first_minute(rows_in(&printed.said())), |rows| rows.len() >= count);
        wait_for("the same posts", posted, |posted| *posted == rows);
        rows
    };
    wait_for_all(1);
    enveloped.wait_to_say(r#""data":{"low":98}"#);
    node.node.kill();
    node.node.restart().unwrap();
    node.send("bed", &[reading(2, 70)]);
    wait_for_all(2);
    enveloped.wait_to_say(r#""revision":1,"#);
    node.send("bed", &[reading(3, 80)]);

    let start = "2020-01-01T00:00:00.000Z";
    let end = "2020-01-01T00:01:00.000Z";
    assert_eq!(
        wait_for_all(3),
        [
            json!({"low": 98}),
            json!({"low": 70, "_revision": 1, "_window_start": start, "_window_end": end}),
            json!({"_withdrawn": true, "_revision": 2, "_window_start": start, "_window_end": end}),
        ]
    );
    enveloped.wait_to_say(r#""revision":2,"#);
    let notices = rows_in(&enveloped.said()).into_iter().filter(|line| line["notice"] == "revised");
    assert_eq!(Vec::from_iter(notices.map(|notice| notice["rows"].clone())), [json!([{"low": 70}]), json!([])]);
}

#[test]
fn five_runs_of_publish_count_in_one_window() {
    let node = Provider::found("solo");
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let query = start_query(&node, &["SELECT count(*) AS n FROM t [RANGE 1s]", "--lateness=6s"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    for run in 0..5 {
        std::fs::write(&file, json!({"at": now, "run": run}).to_string()).unwrap();
        stdout_of(node.run(&["publish", "t", file.path().to_str().unwrap(), "--name=cron", "--time-field=at"]));
    }
    // On a slow machine the last runs may come as revisions.
    let rows = wait_for("all five", || rows_in(&query.said()), |rows| rows.last().is_some_and(|row| row["n"] == 5));
    assert!(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() >= now + 7, "it was final too soon: {rows:?}");
}

#[test]
fn a_range_says_which_window_it_cuts() {
    let node = Provider::found("ward");
    node.offer("bed", Announcement::new("vitals").time_field("at"));
    node.send("bed", &[reading(1, 98), reading(61, 97), reading(100, 70)]);
    let said = start_query(&node, &[LOWEST, "--until=2020-01-01T00:01:30Z", "--output=csv"]).exits(0);
    assert!(said.contains("the window that ends at 2020-01-01T00:02:00.000Z is partial"), "{said}");
    assert!(said.contains("_time,_producer,low,_partial\n") && said.contains(",98,\n"), "{said}");
    assert!(said.contains(",97,true\n"), "{said}");
}

#[test]
fn a_range_with_an_edge_out_of_reach_prints_what_there_is_and_fails() {
    let hospital = Provider::found("hospital");
    let mut edges = ["amb-7", "amb-8"].map(|name| hospital.add_edge(name));
    for (edge, spo2) in edges.iter().zip([98, 70]) {
        edge.offer("bed", Announcement::new("vitals").time_field("at"));
        edge.send("bed", &[reading(1, spo2)]);
    }
    hospital.wait_to_find("vitals", &["amb-7/bed", "amb-8/bed"]);
    edges[1].node.kill();
    let said = start_query(&hospital, &[LOWEST, "--until=now"]).exits(1);
    assert_eq!(rows_in(&said), [json!({"low": 98, "_final": false, "_missing": ["amb-8/bed"]})], "{said}");
}
