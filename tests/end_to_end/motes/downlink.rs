//! Commanding simulated motes: by flag, by circuit, and from TinyOS's own tools.

use std::io::{Read, Write};
use std::net::TcpStream;

use hourglass_model::Timestamp;
use rustix::process::Signal;

use super::{start_proxy, wait_for_qos};
use crate::support::{Logged, PATIENCE, Provider, Reader, circuit, command};

fn asking(interval: &str) -> String {
    circuit("", &format!(r#"<producer topic="motes" wait="true" interval="{interval}"/>"#))
}

#[test]
fn the_shortest_interval_that_any_circuit_asks_for_wins_while_that_circuit_lasts() {
    let ward = Provider::found("ward");
    let directory = tempfile::tempdir().unwrap();
    let gate = ward.add_edge("gate");
    let link = directory.path().join("telosb");
    let mut motes = Logged::start(command(&["simulate-motes", "--interval=125ms", "--loss=10%", "--link"]).arg(&link));
    let source = format!("serial@{}", motes.wait_to_say("serial@"));
    let _proxy = start_proxy(&gate, &[&source, "--min-interval=15ms"]);

    let slow = Reader::open(&ward, "slow", &asking("62ms"));
    assert!(ward.circuit(&slow.id).unwrap().hcdl.contains(r#"interval="62ms""#));
    wait_for_qos(&gate, "interval_ms", 62);
    let mut fast = Reader::open(&ward, "fast", &asking("1ms"));
    wait_for_qos(&gate, "interval_ms", 15);
    assert_eq!(gate.service("motes").unwrap().interval_ms, Some(1));

    fast.wait_for_items(200);
    let time = |item: &hourglass_client::Item| item.time.parse::<Timestamp>().unwrap().as_micros();
    let times: Vec<i64> = fast.items().map(time).collect();
    assert!(times.windows(2).any(|pair| (pair[1] - pair[0]).abs_diff(15_000_000 / 1024) <= 2), "{times:?}");

    ward.delete_circuit(&fast.id).unwrap();
    ward.delete_circuit(&slow.id).unwrap();
    wait_for_qos(&gate, "interval_ms", 125);
    motes.signal(Signal::TERM).exits(0);
    assert!(link.symlink_metadata().is_err());
}

#[test]
fn a_proxy_that_stops_puts_back_the_interval_that_a_circuit_changed() {
    let node = Provider::found("gate");
    let motes = Logged::start(&mut command(&["simulate-motes", "--interval=125ms"]));
    let source = format!("serial@{}", motes.wait_to_say("serial@"));
    let mut proxy = start_proxy(&node, &[&source]);
    let fast = Reader::open(&node, "fast", &asking("31ms"));
    wait_for_qos(&node, "interval_ms", 31);
    proxy.signal(Signal::TERM).exits(0);
    node.delete_circuit(&fast.id).unwrap();
    let _proxy = start_proxy(&node, &[&source]);
    wait_for_qos(&node, "interval_ms", 125);
}

#[test]
fn tinyos_tools_read_and_command_the_motes_through_the_forwarder_port() {
    let node = Provider::found("gate");
    let mut reader = Reader::on_topic(&node, "motes");
    let proxy = start_proxy(&node, &["sim@2", "--forward=0", "--sensor=temperature"]);
    let address = proxy.wait_to_say("sf@");
    assert!(address.starts_with("127.0.0.1:"));
    let connect = |greeting: &[u8]| {
        let mut socket = TcpStream::connect(&address).unwrap();
        let mut answer = [0; 2];
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(greeting).and_then(|()| socket.read_exact(&mut answer)).unwrap();
        assert_eq!(&answer, b"U ");
        socket
    };
    let mut old = connect(b"T!");
    let mut commander = connect(b"U!");
    let listener = connect(b"U ");
    assert!(matches!(old.read(&mut [0]), Ok(0) | Err(_)), "a TinyOS 1.x client is closed");

    let order = [&[36, 0, 0xff, 0xff, 0, 0, 28, 0, 0x93, 0, 5, 0, 32][..], &[0; 24]].concat();
    commander.write_all(&order).unwrap();
    for mut socket in [commander, listener] {
        let mut packet = [0; 37];
        while packet[9..13] != [0, 5, 0, 32] {
            socket.read_exact(&mut packet).unwrap();
            assert_eq!((packet[0], packet[8]), (36, 0x93));
        }
    }
    wait_for_qos(&node, "interval_ms", 31);
    reader.wait_for_items(10);
    assert!(reader.payloads().iter().all(|json| json.contains(r#""temperature":2"#)));
}

#[test]
fn the_owners_interval_is_set_at_the_start() {
    let node = Provider::found("gate");
    let proxy = start_proxy(&node, &["sim@5", "--interval=50ms"]);
    assert_eq!(proxy.wait_to_say("the motes now sample every "), "50ms (version 1)");
}
