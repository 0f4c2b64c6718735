//! What a command needs after a power cut is on disk before it sends. A kill cannot show that, so strace does.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use hourglass_client::Announcement;

use crate::support::{Logged, Provider, binary, skip, wait_for};

fn can_trace() -> bool {
    let works = Command::new("strace").arg("true").output().is_ok_and(|output| output.status.success());
    works || skip::<()>("strace is not installed, or may not trace here").is_some()
}

/// Runs a command, and gives the paths that it synced before it first sent these words.
fn synced_before(words: &str, node: &Provider, folder: &Path, arguments: &[&str]) -> Vec<String> {
    let trace = folder.join("trace");
    let mut strace = Command::new("strace");
    // With -D the command itself is the child, so that it ends with the test.
    strace.args(["-Dfy", "-s100", "--trace=fsync,fdatasync,write,writev,sendto", "-o"]).arg(&trace);
    strace.arg(binary()).args(arguments).arg(format!("--api={}", node.node.api()));
    let _command =
        Logged::start(strace.env("XDG_STATE_HOME", folder).env_remove("HOURGLASS_TOKEN").current_dir(folder));
    let calls = wait_for(words, || fs::read_to_string(&trace).unwrap_or_default(), |calls| calls.contains(words));
    let syncs = calls.split_once(words).unwrap().0.lines().filter(|call| call.contains("sync("));
    syncs.map(|call| call.split(['<', '>']).nth(1).unwrap().to_owned()).collect()
}

#[test]
fn a_followed_file_is_synced_and_then_the_place_in_it_before_its_lines_are_sent() {
    if !can_trace() {
        return;
    }
    let node = Provider::found("node");
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.csv"), "n,v\n1,0\n").unwrap();
    let synced = synced_before("/items", &node, folder.path(), &["publish", "t", "a.csv", "--follow"]);
    let [.., places, file, place] = &synced[..] else { panic!("{synced:?}") };
    assert!(places.ends_with("/follow") && file.ends_with("/a.csv") && place.ends_with(".json"), "{synced:?}");
}

#[test]
fn a_batch_is_synced_and_then_its_name_before_it_is_posted() {
    if !can_trace() {
        return;
    }
    let node = Provider::found("node");
    let folder = tempfile::tempdir().unwrap();
    node.offer("s", Announcement::new("t"));
    node.send("s", &["1".into()]);
    let hook = TcpListener::bind("127.0.0.1:0").unwrap();
    let post = format!("--post=http://{}/hook", hook.local_addr().unwrap());
    let synced =
        synced_before("POST /hook", &node, folder.path(), &["subscribe", "t", "--from=start", "--name=c", &post]);
    let [batch, batches] = &synced[..] else { panic!("{synced:?}") };
    assert!(batch.ends_with(".new") && batches.ends_with("/post"), "{synced:?}");
}
