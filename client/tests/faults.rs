//! Faults that a real node cannot be made to show on cue, staged by a server that follows a script.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use hourglass_client::{Announcement, Client, Error, Item, Outputs, Payload, Position, Runner, Service, ServiceError};

/// Gives each answer to one request and hangs up, except after the last. Reports each request, in lower case.
fn scripted(answers: Vec<String>) -> (Client, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Client::new(&listener.local_addr().unwrap().to_string()).unwrap();
    let (report, requests) = channel();
    thread::spawn(move || {
        let last = answers.len() - 1;
        for (index, answer) in answers.into_iter().enumerate() {
            let mut socket = BufReader::new(listener.accept().unwrap().0);
            let mut request = String::new();
            while socket.read_line(&mut request).unwrap() > 2 {}
            request.make_ascii_lowercase();
            let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            socket.by_ref().take(length.unwrap_or(0)).read_to_string(&mut request).unwrap();
            socket.get_mut().write_all(answer.as_bytes()).unwrap();
            let _ = report.send(request);
            if index == last {
                let _ = socket.read(&mut [0]);
            }
        }
    });
    (client, requests)
}

fn answer(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn stream(lines: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nConnection: close\r\nHourglass-Log: log7\r\n\r\n{lines}")
}

fn numbers(offsets: std::ops::RangeInclusive<u64>) -> String {
    stream(&offsets.map(|n| format!("{{\"offset\":{n},\"data\":{n}}}\n")).collect::<String>())
}

fn saved(offset: u64, state: &str) -> String {
    let listing = r#""name":"sum","endpoint":"p/sum","topics":[],"predicates":{},"reachable":true,"ended":false"#;
    answer(200, &format!(r#"{{{listing},"lease":"1m","seq":0,"backlog_items":0,"offset":{offset},"state":{state}}}"#))
}

fn committed(offset: u64, committed: bool) -> String {
    answer(200, &format!(r#"{{"offset":{offset},"committed":{committed}}}"#))
}

struct Sum;

impl Service for Sum {
    type State = u64;

    fn consume(&self, sum: &mut u64, item: &Item, outputs: &mut Outputs) -> Result<(), ServiceError> {
        *sum += item.data.parse::<u64>()?;
        outputs.produce(Payload::json(sum)?);
        Ok(())
    }
}

/// Runs `Sum` through a script, stops it, and returns the bodies of its commits.
fn commits(script: Vec<String>) -> Vec<String> {
    let count = script.len();
    let (client, requests) = scripted(script);
    let runner = Runner::new(&client, "sum", Announcement::new("sums"), Sum);
    let stopper = runner.stopper();
    let running = thread::spawn(|| runner.run());
    let requests: Vec<_> = (0..count).map(|_| requests.recv_timeout(Duration::from_secs(30)).unwrap()).collect();
    stopper.stop();
    running.join().unwrap().unwrap();
    let commits = requests.iter().filter(|request| request.contains("/commit"));
    commits.map(|request| request.lines().last().unwrap().to_owned()).collect()
}

#[test]
fn half_a_line_is_never_yielded_and_the_read_resumes_before_it() {
    let broken = stream("{\"offset\":1,\"data\":1}\n\n{\"offset\":2,\"data\":2}");
    let (client, requests) = scripted(vec![broken, numbers(2..=2)]);
    let mut lines = client.items("c", &Position::default()).unwrap();
    assert_eq!(lines.next().unwrap().unwrap().offset(), 1);
    assert!(!lines.has_buffered());
    assert!(matches!(lines.next(), Some(Err(Error::Unreachable { .. }))));
    assert!(lines.next().is_none());

    client.items("c", lines.reached()).unwrap();
    let resumed = requests.iter().nth(1).unwrap();
    assert!(resumed.contains("items?after=1 ") && resumed.contains("hourglass-log: log7"), "{resumed}");
}

#[test]
fn a_commit_whose_answer_is_lost_counts_once() {
    let lost = [saved(0, "null"), saved(0, "null"), numbers(1..=2), String::new(), committed(2, false)];
    let reloaded = [saved(2, "3"), saved(2, "3"), numbers(3..=3), committed(3, true)];
    let first = r#"{"after":0,"offset":2,"outputs":[{"data":1},{"data":3}],"state":3}"#;
    let second = r#"{"after":2,"offset":3,"outputs":[{"data":6}],"state":6}"#;
    assert_eq!(commits([&lost[..], &reloaded].concat()), [first, first, second]);
}

#[test]
fn a_refused_commit_is_undone_and_tried_in_smaller_parts() {
    let start = [saved(0, "null"), saved(0, "null"), numbers(1..=2)];
    let script =
        [&start[..], &[answer(507, r#"{"detail":"full"}"#)], &start, &[committed(1, true), committed(2, true)]];
    assert_eq!(
        commits(script.concat())[1..],
        [
            r#"{"after":0,"offset":1,"outputs":[{"data":1}],"state":1}"#,
            r#"{"after":1,"offset":2,"outputs":[{"data":3}],"state":3}"#
        ]
    );
}

#[test]
fn a_runner_that_waits_for_input_can_be_stopped() {
    assert!(commits(vec![saved(0, "null"), saved(0, "null"), stream("")]).is_empty());
}

#[test]
fn an_answer_from_some_other_server_says_so() {
    let (client, _requests) = scripted(vec![answer(404, "<html>"), answer(200, "<html>")]);
    assert!(client.status().unwrap_err().to_string().contains("check that it is a node's API"));
    assert!(matches!(client.status(), Err(Error::Unexpected(_))));
}
