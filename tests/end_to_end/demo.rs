//! `hourglass demo` balances, and cleans up however it ends.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind};
use std::net::TcpStream;
use std::process::Stdio;

use hourglass_client::Client;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Background, command, wait_for};

#[test]
fn the_demos_ledger_balances_after_real_outages_while_somebody_watches() {
    let files = tempfile::tempdir().unwrap();
    let mut demo = command(&["demo", "--headless", "--json"]);
    let mut demo = Background::start(demo.env("TMPDIR", files.path()).stdout(Stdio::piped()).stderr(Stdio::piped()));
    let mut progress = BufReader::new(demo.stderr.take().unwrap()).lines().map(Result::unwrap);
    let console = progress.find_map(|line| Some(line.split_once("the console is at ")?.1.to_owned())).unwrap();
    let watching =
        r#"<circuit lease="1h" delivery="best-effort"><consumer><producer topic="$health"/></consumer></circuit>"#;
    Client::new(&console).unwrap().open_circuit(watching).unwrap();
    let ledger: Value = serde_json::from_reader(demo.stdout.take().unwrap()).unwrap();
    assert!(demo.wait_for_exit().success(), "{ledger}\n{:#?}", Vec::from_iter(progress));
    assert!(ledger["accepted"].as_u64() > Some(500) && ledger["delivered"] == ledger["accepted"], "{ledger}");
    assert_eq!(["lost", "duplicated", "reordered", "misdirected"].map(|key| &ledger[key]), [0; 4]);
    assert_eq!(ledger["mode"], "real");
    let outages = ledger["faults"].as_array().unwrap();
    assert_eq!(outages.len(), 5);
    assert!(
        outages.iter().all(|outage| outage["kind"] != "cut" || outage["waiting"].as_u64() > Some(5)),
        "{outages:?}"
    );
    assert_eq!(fs::read_dir(&files).unwrap().count(), 0);
}

/// Signals a demo at its first cut, and waits for its eight nodes to go. Returns the demo, and the folder of its files.
fn signal_a_running_demo(signal: Signal) -> (Background, TempDir) {
    let files = tempfile::tempdir().unwrap();
    let mut demo = command(&["demo", "--headless"]);
    let mut demo = Background::start(demo.env("TMPDIR", files.path()).stdout(Stdio::null()).stderr(Stdio::piped()));
    let mut progress = BufReader::new(demo.stderr.as_mut().unwrap()).lines();
    assert!(progress.any(|line| line.unwrap().contains("link cut")));

    let connect = |node: fs::DirEntry| {
        let log = fs::read_to_string(node.path().join("stderr.log")).unwrap();
        let api = log.split_once("api http://").unwrap().1.split([',', '\n']).next().unwrap();
        TcpStream::connect(api).unwrap()
    };
    let nodes: Vec<TcpStream> = fs::read_dir(&files).unwrap().map(Result::unwrap).map(connect).collect();
    assert_eq!(nodes.len(), 8);
    demo.signal(signal);
    for node in nodes {
        node.set_nonblocking(true).unwrap();
        let is_open = || node.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        wait_for("a node to go", is_open, |is_open| !is_open);
    }
    (demo, files)
}

#[test]
fn ctrl_c_stops_the_demos_nodes_and_removes_their_files() {
    let (mut demo, files) = signal_a_running_demo(Signal::INT);
    assert_eq!(demo.wait_for_exit().code(), Some(1));
    assert_eq!(fs::read_dir(&files).unwrap().count(), 0);
}

#[test]
fn no_node_outlives_a_demo_that_is_killed() {
    let (mut demo, _files) = signal_a_running_demo(Signal::KILL);
    assert_eq!(demo.wait_for_exit().code(), None);
}
