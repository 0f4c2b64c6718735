//! Bad input gets an error that names its cause. Nothing of it is stored, nothing else is lost, and the node goes on.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use hourglass_client::Announcement;
use hourglass_emulation::real::Direction;

use crate::support::{NDJSON, PATIENCE, Provider, Reader, circuit, refusal, vitals, wait_for};

#[test]
fn broken_and_over_deep_hcdl_is_refused_with_its_place() {
    let hospital = Provider::found("hospital");
    let closed_twice = "<circuit>\n<consumer>\n<producer topic=\"vitals\"/>\n</producer>\n</consumer>\n</circuit>";
    let problem = refusal(hospital.open_circuit(closed_twice), 400);
    assert!(problem.faults.iter().any(|fault| fault.line == 4 && fault.message.contains("producer")), "{problem:?}");

    let two_faults =
        "<circuit lease=\"soon\">\n<consumer>\n<producer topik=\"vitals\" topic=\"a\"/></consumer></circuit>";
    let problem = refusal(hospital.open_circuit(two_faults), 400);
    assert_eq!(Vec::from_iter(problem.faults.iter().map(|fault| fault.line)), [1, 3], "{problem:?}");

    let producer = r#"<producer topic="vitals" wait="true"/>"#;
    let deep_elements = format!("{}{producer}{}", "<buffer>".repeat(20_000), "</buffer>".repeat(20_000));
    let deep_condition =
        format!(r#"<filter where="{}a{}">{producer}</filter>"#, "(".repeat(20_000), ")".repeat(20_000));
    for inputs in [deep_elements, deep_condition] {
        let problem = refusal(hospital.open_circuit(&circuit("", &inputs)), 400);
        assert!(problem.detail.contains("64"), "{problem:?}");
    }
    assert!(hospital.circuits().unwrap().is_empty());
    hospital.open_circuit(&circuit("", producer)).unwrap();
}

#[test]
fn a_body_with_one_bad_item_is_refused_whole_and_those_around_it_arrive() {
    const MEBIBYTE: usize = 1 << 20;
    let hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    ambulance.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&hospital, "vitals");
    let text_of = |bytes: usize| format!("\"{}\"", "x".repeat(bytes - 2));
    let good = [r#"{"id":18446744073709551615,"a":1.50}"#.to_owned(), text_of(MEBIBYTE), "null".to_owned()];
    ambulance.send("monitor", &good[..2]);

    let too_large = text_of(MEBIBYTE + 1);
    let too_deep = "[".repeat(100_000) + &"]".repeat(100_000);
    for (bad, status, cause) in [
        (&br#"{"spo2":}"#[..], 400, "line 2"),
        (b"\"\xff\xfe\"", 400, "UTF-8"),
        (too_large.as_bytes(), 413, "1 MiB"),
        (too_deep.as_bytes(), 400, "64"),
    ] {
        let problem = refusal(ambulance.post_items("monitor", NDJSON, &[b"1\n", bad, b"\n3\n"].concat(), None), status);
        assert!(problem.detail.contains(cause) && problem.line == Some(2), "{problem:?}");
    }
    refusal(ambulance.post_items("monitor", "application/xml", b"<a/><b>", None), 400);
    refusal(ambulance.post_items("unannounced", NDJSON, b"1", None), 404);

    ambulance.send("monitor", &good[2..]);
    reader.assert_whole(&ambulance, "monitor", &good);
}

#[test]
fn garbage_on_the_peer_port_and_on_a_live_link_costs_no_reading() {
    let readings = vitals(49);
    let hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    ambulance.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&hospital, "vitals");

    let mut random = fastrand::Rng::with_seed(7);
    for garbage in [b"GET / HTTP/1.1\r\n\r\n".repeat(100), (0..20_000).map(|_| random.u8(..)).collect()] {
        let mut stranger = TcpStream::connect(hospital.node.listen().unwrap()).unwrap();
        stranger.set_read_timeout(Some(PATIENCE)).unwrap();
        let ending = stranger.write_all(&garbage).and_then(|()| stranger.read_to_end(&mut Vec::new()));
        assert!(!ending.is_err_and(|error| error.kind() == ErrorKind::WouldBlock), "the node should hang up");
    }

    let link = &ambulance.links[0];
    let mut sent = 0;
    for (request, direction) in readings.chunks(121).zip([Direction::Up, Direction::Down].repeat(2)) {
        link.garble(direction);
        ambulance.send("monitor", request);
        wait_for("bytes to garble", || link.has_pending_corruption(), |has_pending_corruption| !has_pending_corruption);
        sent += request.len();
        reader.wait_for_items(sent);
        ambulance.wait_for_backlog(0);
    }
    reader.assert_whole(&ambulance, "monitor", &readings);
}
