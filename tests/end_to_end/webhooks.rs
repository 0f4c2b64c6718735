//! `--post`, and the standing producers and circuits of a config, against a real HTTP server.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use hourglass_client::Announcement;
use rustix::process::{Pid, Signal, kill_process};

use crate::hook::Hook;
use crate::support::{Background, Provider, command, noise, output_of, stderr_of, stdout_of, vitals, wait_for};

#[test]
fn a_batch_is_sent_until_it_gets_a_2xx_and_keeps_its_key_through_a_kill() {
    let node = Provider::found("node");
    let hook = Hook::answering(500);
    let state = tempfile::tempdir().unwrap();
    let readings = vitals(19);
    node.offer("s", Announcement::new("t"));
    node.send("s", &readings[..10]);
    let subscribe = || {
        let mut command = command(&["subscribe", "t", "--from=start", "--name=pager", "--post", &hook.url]);
        command.arg(format!("--api={}", node.node.api())).env("XDG_STATE_HOME", state.path());
        Background::start(command.stderr(Stdio::null()))
    };
    let first = subscribe();
    wait_for("a second try", || hook.count(), |count| *count >= 2);
    hook.status.store(302, Ordering::SeqCst);
    wait_for("a try after a redirect", || hook.count(), |count| *count >= 4);
    drop(first);
    assert_eq!(node.circuit("pager").unwrap().acked_offset, 0);
    // A batch that was made afresh would now be a longer one.
    node.send("s", &readings[10..]);
    hook.status.store(204, Ordering::SeqCst);
    let _second = subscribe();
    hook.wait_for(&readings);
    wait_for("the last ack", || node.circuit("pager").unwrap().acked_offset, |offset| *offset == readings.len() as u64);
}

#[test]
fn a_backlog_is_split_to_fit_the_receiver_and_each_part_keeps_its_key_through_a_kill() {
    let node = Provider::found("node");
    let hook = Hook::answering(200);
    let state = tempfile::tempdir().unwrap();
    let readings = noise(600, 1000);
    node.offer("s", Announcement::new("t"));
    node.send("s", &readings);
    hook.max_bytes.store(10_000, Ordering::SeqCst);
    hook.max_posts.store(3, Ordering::SeqCst);
    let subscribe = || {
        let mut command = command(&["subscribe", "t", "--from=start", "--name=pager", "--post", &hook.url]);
        command.arg(format!("--api={}", node.node.api())).env("XDG_STATE_HOME", state.path());
        Background::start(command.stderr(Stdio::null()))
    };
    let first = subscribe();
    wait_for("a second try of the fourth part", || hook.count(), |count| *count >= 5);
    drop(first);
    // The next run must not start afresh, though the whole batch would fit now.
    hook.max_bytes.store(usize::MAX, Ordering::SeqCst);
    hook.max_posts.store(usize::MAX, Ordering::SeqCst);
    let _second = subscribe();
    hook.wait_for(&readings);
    assert_eq!(node.status().unwrap().discarded_items, 0);
}

#[test]
fn a_line_that_is_too_large_alone_is_set_aside_and_counted_and_the_rest_go_on() {
    let node = Provider::found("node");
    let hook = Hook::answering(200);
    let state = tempfile::tempdir().unwrap();
    let small = noise(6, 100);
    let large = noise(1, 900_000);
    node.offer("s", Announcement::new("t"));
    node.send("s", &[&small[..3], &large, &small[3..]].concat());
    hook.max_bytes.store(100_000, Ordering::SeqCst);
    let mut subscribe = command(&["subscribe", "t", "--from=start", "--until=now", "--post", &hook.url]);
    subscribe.arg(format!("--api={}", node.node.api())).env("XDG_STATE_HOME", state.path());
    let said = stderr_of(output_of(&mut subscribe), 1);
    assert_eq!(hook.lines(), small);
    let file = said.trim().split_once("refused 1 line as too large; see ").expect(&said).1;
    assert!(fs::read_to_string(file).unwrap().lines().eq(&large));
    let status = node.status().unwrap();
    assert!(status.discarded_items == 1 && status.warnings.iter().any(|it| it.contains(file)), "{status:?}");
    assert!(!format!("{status:?} {said}").contains("secret"));
}

#[test]
fn retry_after_may_be_a_date() {
    let node = Provider::found("node");
    let hook = Hook::answering(503);
    node.offer("s", Announcement::new("t"));
    node.send("s", &["1".into()]);
    let now = SystemTime::now();
    let [now, later] = [now, now + Duration::from_secs(3)].map(httpdate::fmt_http_date);
    *hook.headers.lock().unwrap() = format!("Date: {now}\r\nRetry-After: {later}\r\n");
    let started = Instant::now();
    let api = format!("--api={}", node.node.api());
    let mut subscribe = command(&["subscribe", "t", "--from=start", "--post", &hook.url, &api]);
    let _subscribe = Background::start(subscribe.stderr(Stdio::null()));
    wait_for("a second try", || hook.count(), |count| *count >= 2);
    assert!(started.elapsed() >= Duration::from_secs(3));
}

#[test]
fn a_query_posts_its_rows_and_a_bad_url_is_refused_unrepeated() {
    let node = Provider::found("node");
    let hook = Hook::answering(200);
    node.offer("s", Announcement::new("t"));
    node.send("s", &[r#"{"x":1}"#.into(), r#"{"x":2}"#.into()]);
    let query = |url| node.run(&["query", "SELECT x * 2 AS y FROM t", "--from=start", "--until=now", "--post", url]);
    assert_eq!(stdout_of(query(&hook.url)), "");
    assert_eq!(hook.lines(), [r#"{"y":2}"#, r#"{"y":4}"#]);
    assert!(!stderr_of(query("example.org/secret"), 2).contains("secret"));
}

/// The process of the node that was started with this config. A node runs its connectors itself, so there is only one
/// process that names anything in the config's folder.
fn process_of(config: &Path) -> Pid {
    let folder = config.parent().unwrap().to_str().unwrap();
    let names_folder = |process: &fs::DirEntry| {
        fs::read_to_string(process.path().join("cmdline")).is_ok_and(|line| line.contains(folder))
    };
    let processes = Vec::from_iter(fs::read_dir("/proc").unwrap().flatten().filter(names_folder));
    assert_eq!(processes.len(), 1);
    Pid::from_raw(processes[0].file_name().to_str().unwrap().parse().unwrap()).unwrap()
}

#[test]
fn a_config_follows_a_file_and_pages_through_restarts_and_status_names_what_fails() {
    let hook = Hook::answering(503);
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("node.toml");
    let log = folder.path().join("oximeter.csv");
    let text = format!(
        r#"
        [[producer]]
        topic = "vitals"
        file = "oximeter.csv"
        predicates = {{ ward = 3 }}

        [[circuit]]
        name = "pager"
        topic = "vitals"
        predicates = {{ ward = 3 }}
        where = "spo2 < 90"
        from = "start"
        post = "{}"

        [[circuit]]
        name = "archive"
        sql = "SELECT spo2 FROM vitals"
        from = "start"

        [[circuit]]
        name = "broken"
        sql = "SELEC 1"

        [[producer]]
        topic = "other"
        file = "typo.csv"
        "#,
        hook.url
    );
    fs::write(&config, text).unwrap();
    fs::write(&log, "n,spo2\n1,97\n2,88\n").unwrap();
    let mut node = Provider::found_with("node", &["--config", config.to_str().unwrap()]);
    let has = |warnings: &[String], words: &str| warnings.iter().any(|warning| warning.contains(words));
    let refused = format!("`pager`: cannot post to {}: it answered 503", hook.url.split('/').nth(2).unwrap());
    let is_told = |it: &Vec<String>| has(it, &refused) && has(it, "`broken`") && has(it, "typo.csv");
    wait_for("three warnings", || node.status().unwrap().warnings, is_told);

    node.node.restart().unwrap();
    fs::File::options().append(true).open(&log).unwrap().write_all(b"3,85\n4,99\n5,1,torn\n").unwrap();
    hook.status.store(200, Ordering::SeqCst);
    hook.wait_for(&[r#"{"n":2,"spo2":88}"#.into(), r#"{"n":3,"spo2":85}"#.into()]);
    wait_for(
        "the pager to be well",
        || node.status().unwrap().warnings,
        |it| !has(it, "pager") && has(it, "`vitals`: skipped"),
    );
    // After a kill, what the producer had skipped is still reported, and is not counted again.
    node.node.restart().unwrap();
    wait_for("the skipped line", || node.status().unwrap().warnings, |it| has(it, "`vitals`: skipped"));
    assert_eq!(node.status().unwrap().discarded_items, 1);

    wait_for("the archive", || node.circuit("archive"), Result::is_ok).unwrap();
    for pair in [[97, 88], [85, 99]] {
        let rows = stdout_of(node.run(&["subscribe", "--name=archive", "--count=2"]));
        assert!(rows.lines().eq(pair.map(|spo2| format!(r#"{{"spo2":{spo2}}}"#))), "{rows}");
    }
    assert_eq!(node.run(&["subscribe", "--name=archive", "--where=spo2 < 90"]).status.code(), Some(2));
    assert_eq!(node.run(&["subscribe", "--name=absent"]).status.code(), Some(1));
    assert!(node.node.terminate().unwrap().success() && !node.node.log().contains("secret"));
}

#[test]
fn status_warns_when_a_standing_producers_file_is_truncated_with_unread_lines() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("node.toml");
    let log = folder.path().join("pump.jsonl");
    fs::write(&config, "[[producer]]\ntopic = 'pump'\nfile = 'pump.jsonl'").unwrap();
    fs::write(&log, "1\n").unwrap();
    let node = Provider::found_with("node", &["--config", config.to_str().unwrap()]);
    wait_for("the first line", || node.service("pump").map_or(0, |it| it.seq), |seq| *seq == 1);
    let process = process_of(&config);
    kill_process(process, Signal::STOP).unwrap();
    fs::File::options().append(true).open(&log).unwrap().write_all(b"2\n3\n").unwrap();
    fs::write(&log, "").unwrap();
    kill_process(process, Signal::CONT).unwrap();
    let is_told = |it: &String| it.contains("`pump`: the file was truncated") && it.contains("pump.jsonl");
    wait_for("the warning", || node.status().unwrap().warnings, |warnings| warnings.iter().any(is_told));
    assert_eq!(node.status().unwrap().discarded_items, 1);
}

#[test]
fn a_producer_that_fails_is_shown_in_the_status_and_started_again() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("node.toml");
    let log = folder.path().join("pump.jsonl");
    fs::write(&config, "[[producer]]\ntopic = 'pump'\nfile = 'pump.jsonl'\nformat = 'jsonl'").unwrap();
    fs::write(&log, "{oops\n").unwrap();
    let node = Provider::found_with("node", &["--config", config.to_str().unwrap()]);
    let has_failed =
        |warnings: &Vec<String>| warnings.iter().any(|it| it.contains("[[producer]] `pump`") && it.contains("line 1"));
    wait_for("the warning", || node.status().unwrap().warnings, has_failed);

    fs::write(&log, "1\n2\n").unwrap();
    wait_for("the lines", || node.service("pump").unwrap().seq, |seq| *seq == 2);
    wait_for("the warning to go", || node.status().unwrap().warnings, |warnings| !has_failed(warnings));
}

#[test]
fn a_webhook_that_never_answers_does_not_hold_up_a_stop() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("node.toml");
    let url = format!("http://{}/", silent.local_addr().unwrap());
    fs::write(&config, format!("[[circuit]]\nname = 'pager'\ntopic = 't'\nfrom = 'start'\npost = '{url}'")).unwrap();
    let mut node = Provider::found_with("node", &["--config", config.to_str().unwrap()]);
    node.offer("s", Announcement::new("t"));
    node.send("s", &["1".into()]);
    silent.set_nonblocking(true).unwrap();
    let _request = wait_for("the post", || silent.accept(), Result::is_ok);

    let asked = Instant::now();
    assert!(node.node.terminate().unwrap().success());
    // The post itself would time out after 30 s.
    assert!(asked.elapsed() < Duration::from_secs(15));
}

#[test]
fn an_error_in_a_standing_circuit_is_named_with_its_line() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("bad.sql"), "SELECT x\nFROM t WHERE").unwrap();
    fs::write(folder.path().join("bad.hcdl"), "<circuit>\n<consumr/></circuit>").unwrap();
    for (keys, words) in [
        ("sql = 'SELEC 1'", "[[circuit]] `c`:1:1"),
        ("sql-file = 'bad.sql'", "bad.sql:2:"),
        ("hcdl = 'bad.hcdl'", "bad.hcdl:2:1"),
        ("topic = 't'\npost = 'http://example.org/a b'", "line 4: `post`"),
        ("topic = 't'\nsql = 'SELECT 1'", "exactly one of"),
        ("sql = 'SELECT 1'\nwhere = 'x > 1'", "line 4: `where`: it does not go with `sql`"),
        ("hcdl = 'absent.hcdl'", "line 3: `hcdl`: there is no file"),
        ("topic = 't'\npost = 'example.org'", "line 4: `post`"),
        ("topic = 't'\n[[circuit]]\nname = 'c'\ntopic = 'u'", "line 5: `name`: there is an earlier"),
    ] {
        fs::write(folder.path().join("node.toml"), format!("[[circuit]]\nname = 'c'\n{keys}")).unwrap();
        let said = stderr_of(output_of(command(&["check"]).arg(folder.path().join("node.toml"))), 2);
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn a_standing_query_that_may_read_a_table_of_the_network_passes_the_check_with_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    let config = "[[circuit]]\nname = 'c'\nsql = 'SELECT w.name FROM vitals v JOIN wards w ON v.ward = w.id'";
    fs::write(folder.path().join("node.toml"), config).unwrap();
    let said = stderr_of(output_of(command(&["check"]).arg(folder.path().join("node.toml"))), 0);
    assert!(said.contains("unless the network's views fix it") && said.contains("[[circuit]] `c`:1:"), "{said}");
}
