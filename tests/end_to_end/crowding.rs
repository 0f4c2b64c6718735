//! One client's large bodies, stalled connections and open reads must leave the API usable for the others.

#![cfg(target_os = "linux")]

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{fs, thread};

use hourglass_client::Announcement;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use crate::support::{PATIENCE, Provider, circuit, wait_for};

/// A stalled client used to hold its connection for one or two minutes.
const PROMPTLY: Duration = Duration::from_secs(15);
const POST: &str = "POST /v1/services/meter/items HTTP/1.1\r\nHost: localhost\r\nContent-Type: text/plain\r\n";

/// An edge with the producer `meter`, started after a line of shell.
struct Limited {
    node: Provider,
    idle_bytes: u64,
    _core: Provider,
    _scratch: TempDir,
}

impl Limited {
    fn start(shell: &str) -> Limited {
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let core = Provider::found("hospital");
        let scratch = tempfile::tempdir().unwrap();
        let setup = scratch.path().join("setup");
        fs::write(&setup, format!("hourglass='{}'\n{shell}\n", crate::support::binary().display())).unwrap();
        let launcher = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/end_to_end/field/launch.sh");
        let node = core.add_edge_by(launcher.as_ref(), "amb", &[], &[&format!("--setup={}", setup.display())]);
        node.offer("meter", Announcement::new("meter"));
        Limited { idle_bytes: node.node.peak_memory().unwrap(), node, _core: core, _scratch: scratch }
    }

    fn connect(&self, text: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.node.node.api()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        // The node may already have closed it.
        let _ = socket.write_all(text.as_bytes());
        socket
    }

    #[track_caller]
    fn assert_prompt_post(&self, lines: usize) {
        let started = Instant::now();
        let body = "reading\n".repeat(lines);
        let answer = self.node.http("POST /v1/services/meter/items", &[("Content-Type", "text/plain")], &body);
        assert_eq!((answer.0, answer.1[0]["accepted"].as_u64()), (200, Some(lines as u64)), "{answer:?}");
        assert!(started.elapsed() < PROMPTLY, "it took {:?}", started.elapsed());
    }

    /// The memory beyond what the node used when it was idle.
    fn peak_mib(&self) -> u64 {
        (self.node.node.peak_memory().unwrap() - self.idle_bytes) >> 20
    }
}

fn status_of(socket: &mut TcpStream) -> u16 {
    let mut line = [0; 12];
    socket.read_exact(&mut line).unwrap();
    str::from_utf8(&line[9..]).unwrap().parse().unwrap()
}

/// A table of this many bytes whose rows become items about `growth` times their size, and its number of rows.
fn table(bytes: usize, growth: usize) -> (String, usize) {
    let name = |column| format!("{}_{column}", "n".repeat(growth * 50 - 57));
    let row = format!("{0},{0}\n", "v".repeat(49));
    (format!("{},{}\n{}", name(1), name(2), row.repeat(bytes / row.len())), bytes / row.len())
}

#[test]
fn tables_that_grow_as_items_are_taken_or_refused_within_one_budget() {
    let limited = Limited::start(r#"set -- "$@" --max-body-size=40MiB"#);
    let post = |body: &str| limited.node.http("POST /v1/services/meter/items", &[("Content-Type", "text/csv")], body);
    let (too_wide, _) = table(40_000_000, 7);
    let (ordinary, rows) = table(30_000_000, 3);
    let answers = thread::scope(|scope| {
        [&too_wide, &ordinary, &too_wide, &ordinary].map(|body| scope.spawn(|| post(body))).map(|it| it.join().unwrap())
    });
    assert!(limited.peak_mib() < 220, "{} MiB", limited.peak_mib());
    assert_eq!(answers.each_ref().map(|answer| answer.0), [413, 200, 413, 200], "{answers:?}");
    assert!(answers[0].1[0]["detail"].as_str().unwrap().contains("256 MiB"), "{answers:?}");
    assert_eq!(limited.node.service("meter").unwrap().seq, 2 * rows as u64);
}

#[test]
fn a_small_table_may_grow_more_than_was_first_reserved_for_it() {
    let limited = Limited::start("");
    let (body, rows) = table(2_000_000, 20);
    assert_eq!(limited.node.post_items("meter", "text/csv", body.as_bytes(), None).unwrap(), rows as u64);
}

#[test]
fn stalled_connections_of_every_kind_give_way_to_a_healthy_post() {
    let limited = Limited::start("ulimit -n 256");
    let idle = "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n".to_owned();
    let half_body = |sent| format!("{POST}Content-Length: 20000000\r\n\r\n{}", "x".repeat(sent));
    for stalled in [String::new(), POST.to_owned(), idle, half_body(10), half_body(20_000)] {
        let _sockets = Vec::from_iter((0..200).map(|_| limited.connect(&stalled)));
        limited.assert_prompt_post(1);
        limited.assert_prompt_post(1_100_000);
    }
}

#[test]
fn a_slow_sender_is_not_cut_while_there_is_room_and_the_status_warns_from_half_full() {
    let limited = Limited::start("ulimit -n 256");
    let mut slow = limited.connect(&format!("{POST}Content-Length: 8\r\n\r\nread"));
    let _stalled = Vec::from_iter((0..70).map(|_| limited.connect(POST)));
    let warns = |warnings: &Vec<String>| warnings.iter().any(|it| it.contains("of its 128 connections"));
    wait_for("a warning", || limited.node.status().unwrap().warnings, warns);
    assert!(limited.node.http_text("GET /metrics", &[], "").2.contains("\nhourglass_api_connections_limit 128\n"));

    slow.set_read_timeout(Some(Duration::from_millis(1500))).unwrap();
    assert_eq!(slow.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    slow.set_read_timeout(Some(PATIENCE)).unwrap();
    slow.write_all(b"ing\n").unwrap();
    assert_eq!(status_of(&mut slow), 200);
}

#[test]
fn half_sent_bodies_take_little_memory() {
    let limited = Limited::start("");
    let half_sent = format!("{POST}Content-Length: 65000\r\n\r\n{}", "x".repeat(60_000));
    let _sockets = Vec::from_iter((0..2000).map(|_| limited.connect(&half_sent)));
    limited.assert_prompt_post(10_000);
    assert!(limited.peak_mib() < 130, "{} MiB", limited.peak_mib());
}

#[test]
fn readers_that_do_not_read_take_little_memory() {
    let limited = Limited::start("");
    limited.node.put_circuit("all", &circuit("", r#"<producer topic="meter"/>"#)).unwrap();
    limited.assert_prompt_post(100_000);
    wait_for("the lines", || limited.node.circuit("all").unwrap().last_offset, |last| *last >= 100_000);
    let read = "GET /v1/circuits/all/items HTTP/1.1\r\nHost: localhost\r\n\r\n";
    let mut sockets = Vec::from_iter((0..40).map(|_| limited.connect(read)));
    for socket in sockets.iter_mut() {
        assert_eq!(status_of(socket), 200);
    }
    limited.assert_prompt_post(1);
    assert!(limited.peak_mib() < 80, "{} MiB", limited.peak_mib());
}

#[test]
fn one_clients_open_reads_leave_room_for_posts_and_for_other_reads() {
    let limited = Limited::start("ulimit -n 256");
    for name in ["greedy", "modest"] {
        limited.node.put_circuit(name, &circuit("", r#"<producer topic="meter"/>"#)).unwrap();
    }
    let read = |name| limited.connect(&format!("GET /v1/circuits/{name}/items HTTP/1.1\r\nHost: localhost\r\n\r\n"));
    let mut greedy = Vec::from_iter((0..140).map(|_| read("greedy")));
    limited.assert_prompt_post(1);
    assert_eq!(status_of(&mut read("modest")), 200);
    assert_eq!(greedy[..100].iter_mut().map(status_of).min(), Some(200));
}
