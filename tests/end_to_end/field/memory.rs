//! Backlogs that are far larger than memory. Only Linux tells what a process uses.

#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::ops::Range;

use hourglass_client::Position;

use super::*;
use crate::support::{PATIENCE, circuit};

const MEBIBYTE: usize = 1 << 20;

fn post_large(ambulance: &Provider, numbers: Range<usize>) {
    ambulance.send("monitor", &Vec::from_iter(numbers.map(|n| reading_of(MEBIBYTE, n))));
}

/// An open read of a circuit. It parses nothing, which in a debug build would take longer than all the rest.
struct Tap<'a> {
    provider: &'a Provider,
    circuit: &'a str,
    stream: BufReader<TcpStream>,
}

impl<'a> Tap<'a> {
    fn open(provider: &'a Provider, circuit: &'a str) -> Tap<'a> {
        let api = provider.node.api();
        let mut socket = TcpStream::connect(provider.node.api()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(socket, "GET /v1/circuits/{circuit}/items HTTP/1.0\r\nHost: {api}\r\n\r\n").unwrap();
        Tap { provider, circuit, stream: BufReader::with_capacity(MEBIBYTE, socket) }
    }

    /// These must be the next items, with no gap among them. They are acknowledged.
    fn expect(&mut self, numbers: Range<usize>) {
        let mut offset = 0;
        for n in numbers {
            let mut lines = self.stream.by_ref().lines().map(Result::unwrap);
            let line = lines.find(|line| line.len() > MEBIBYTE || line.contains(r#""gap""#)).unwrap();
            assert!(line.ends_with(&format!(r#""data":{}}}"#, reading_of(MEBIBYTE, n))), "not {n}: {line:.200}");
            offset = line.split([':', ',']).nth(1).unwrap().parse().unwrap();
        }
        self.provider.ack(self.circuit, &Position::after(offset)).unwrap();
    }
}

#[test]
fn memory_stays_flat_behind_an_open_read_that_has_stalled() {
    let Scene { hospital, ambulance, reader, .. } = &Scene::new(&[]);
    hospital.put_circuit("stalled", &circuit(r#"lease="5s""#, r#"<producer topic="vitals"/>"#)).unwrap();
    let mut quick = Tap::open(hospital, &reader.id);
    let mut stalled = Tap::open(hospital, "stalled");
    let mut keep_pace = |numbers: Range<usize>| {
        for n in numbers {
            post_large(ambulance, n..n + 1);
            quick.expect(n..n + 1);
        }
        [hospital, ambulance].map(|provider| provider.node.peak_memory().unwrap() >> 20)
    };
    let early = keep_pace(0..20);
    let late = keep_pace(20..70);
    assert!(early.iter().zip(late).all(|(early, late)| late < early + 20), "from {early:?} MiB to {late:?}");
    stalled.expect(0..70);
}

#[test]
fn a_backlog_of_850_mib_drains_whole_within_128_mib_of_memory_and_256_descriptors() {
    let mut scene = Scene::new(&[]);
    scene.ambulance.cut();
    for n in (0..850).step_by(10) {
        post_large(&scene.ambulance, n..n + 10);
    }

    // The limit is on address space, which is stricter than one on what is resident.
    scene.restart_after("ulimit -v 131072; ulimit -n 256").unwrap();
    let Scene { hospital, ambulance, reader, scratch } = &scene;
    post_large(ambulance, 850..851);
    assert_eq!(ambulance.status().unwrap().backlog_items, 851);

    let process = format!("/proc/{}", fs::read_to_string(scratch.path().join("setup.pid")).unwrap().trim());
    let mut tap = Tap::open(hospital, &reader.id);
    ambulance.heal();
    for first in (0..851).step_by(23) {
        tap.expect(first..first + 23);
        let files = fs::read_dir(format!("{process}/fd")).unwrap().count();
        let memory = ambulance.node.peak_memory();
        assert!(files < 100 && memory.unwrap() < 64 << 20, "{files} descriptors and {memory:?} bytes");
    }
    ambulance.wait_for_backlog(0);
    assert!(!ambulance.node.log().contains("panicked"));
}
