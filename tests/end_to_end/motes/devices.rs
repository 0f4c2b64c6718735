//! Devices that come and go, and a node that does.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use hourglass_client::NoticeKind;
use hourglass_model::Timestamp;
use rustix::process::Signal;

use super::{
    Port, count_frames, count_packet, counters, frame, start_proxy, state_of, wait_for_discarded, wait_for_qos,
};
use crate::support::{Logged, Provider, Reader, command, output_of, stderr_of, wait_for};

/// In ticks of 10 ms.
fn processor_time(proxy: &Logged) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", proxy.process.id())).unwrap();
    stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[test]
fn unplugging_in_mid_frame_costs_that_frame_one_message_and_no_busy_loop() {
    let node = Provider::found("gate");
    let directory = tempfile::tempdir().unwrap();
    let mut reader = Reader::on_topic(&node, "motes");
    let name = directory.path().join("telosb");
    let port = Port::plug_in(&name);
    let mut proxy = start_proxy(&node, &[&format!("serial@{}:telosb", name.display()), "-p", "floor=2"]);
    let torn = count_frames(3..4);
    port.send(&[&count_frames(0..3), &torn[..8]].concat());
    reader.wait_for_items(3);
    assert_eq!(node.service("motes").unwrap().listing.predicates["floor"], 2);

    let said = proxy.said().lines().count();
    let worked = processor_time(&proxy);
    port.unplug(&name);
    wait_for_qos(&node, "connected", false);
    std::thread::sleep(Duration::from_secs(10));
    assert_eq!(proxy.said().lines().skip(said).count(), 1);
    assert!(processor_time(&proxy) - worked < 200, "a busy loop would have had all of the ten seconds");

    let port = Port::plug_in(&name);
    port.send(&[&torn[8..], &count_frames(4..6)].concat());
    reader.wait_for_items(5);
    wait_for_qos(&node, "bad_frames", 1);
    wait_for_discarded(&node, "damaged frames", 1);
    proxy.signal(Signal::TERM).exits(0);
    reader.wait_for_notice(NoticeKind::Ended, "gate/motes");
    assert_eq!(counters(&reader), [0, 1, 2, 4, 5]);
    proxy.wait_to_say("5 readings accepted as gate/motes, from 5 good frames and 1 bad");
}

#[test]
fn readings_taken_while_the_node_restarts_arrive_once_with_their_own_times() {
    let mut node = Provider::found("gate");
    let directory = tempfile::tempdir().unwrap();
    let mut reader = Reader::on_topic(&node, "motes");
    let name = directory.path().join("telosb");
    let mut proxy = start_proxy(&node, &[&format!("serial@{}", name.display())]);
    proxy.wait_to_say("cannot be opened");
    let port = Port::plug_in(&name);
    let mut restarts = Vec::new();
    for round in 0..4 {
        port.send(&count_frames(round * 200..round * 200 + 100));
        std::thread::sleep(Duration::from_millis(u64::from(round) * 70));
        node.node.kill();
        port.send(&count_frames(round * 200 + 100..round * 200 + 200));
        let outages = |log: &String| log.matches("keeping the readings").count() > usize::from(round);
        wait_for("the proxy to miss the node", || proxy.said(), outages);
        std::thread::sleep(Duration::from_millis(500));
        restarts.push(std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as i64);
        node.node.restart().unwrap();
        reader.wait_for_items(usize::from(round + 1) * 200);
    }
    proxy.signal(Signal::TERM).exits(0);
    reader.wait_for_notice(NoticeKind::Ended, "gate/motes");
    assert_eq!(counters(&reader), Vec::from_iter(0..800));
    for (item, restart) in reader.items().step_by(200).zip(restarts) {
        assert!(item.time.parse::<Timestamp>().unwrap().as_micros() < restart, "it is dated by its acceptance");
    }
}

#[test]
fn a_proxy_that_is_stopped_while_its_node_is_away_leaves_its_readings_and_its_counts_for_the_next() {
    let mut node = Provider::found("gate");
    let directory = tempfile::tempdir().unwrap();
    let name = directory.path().join("telosb");
    node.node.kill();
    let port = Port::plug_in(&name);
    let mut proxy = start_proxy(&node, &[&format!("serial@{}", name.display())]);
    port.send(&[count_frames(0..7), vec![0x7e, 1, 2, 3, 4, 0x7e]].concat());
    proxy.wait_to_say("1 of 8 frames so far were damaged");
    proxy.signal(Signal::TERM).exits(1);
    proxy.wait_to_say("7 readings were not accepted by the node, of which 7 wait in");

    let stopped = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as i64;
    node.node.restart().unwrap();
    let mut reader = Reader::on_topic(&node, "motes");
    let mut proxy = start_proxy(&node, &[&format!("serial@{}", name.display())]);
    port.send(&count_frames(7..9));
    reader.wait_for_items(9);
    wait_for_discarded(&node, "damaged frames", 1);
    proxy.signal(Signal::TERM).exits(0);
    assert_eq!(counters(&reader), Vec::from_iter(0..9));
    let age = stopped - reader.items().next().unwrap().time.parse::<Timestamp>().unwrap().as_micros();
    assert!((4_000_000..100_000_000).contains(&age), "it was taken before the proxy's last wait, not {age} µs before");
    assert_eq!(state_of(&node).join("hourglass/mote").read_dir().unwrap().count(), 0);
}

#[test]
fn a_proxy_that_is_killed_while_its_node_is_away_has_kept_its_readings() {
    let mut node = Provider::found("gate");
    let directory = tempfile::tempdir().unwrap();
    let mut reader = Reader::on_topic(&node, "motes");
    let name = directory.path().join("telosb");
    let port = Port::plug_in(&name);
    let source = format!("serial@{}", name.display());
    let proxy = start_proxy(&node, &[&source]);
    port.send(&count_frames(0..3));
    reader.wait_for_items(3);
    node.node.kill();
    port.send(&count_frames(3..500));
    let spooled = || {
        let folder = state_of(&node).join("hourglass/mote").read_dir().ok()?.next()?.ok()?.path();
        let files = folder.read_dir().ok()?.flatten();
        Some(files.filter_map(|file| std::fs::read_to_string(file.path()).ok()).any(|it| it.contains(":499}")))
    };
    wait_for("the last reading to be on disk", spooled, |found| *found == Some(true));
    drop(proxy);
    node.node.restart().unwrap();
    let mut proxy = start_proxy(&node, &[&source]);
    reader.wait_for_items(500);
    proxy.signal(Signal::TERM).exits(0);
    reader.wait_for_notice(NoticeKind::Ended, "gate/motes");
    assert_eq!(counters(&reader), Vec::from_iter(0..500));
}

#[test]
fn a_gateway_that_is_full_keeps_its_motes_readings_through_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let name = directory.path().join("telosb");
    let config = directory.path().join("node.toml");
    std::fs::write(&config, "[[mote]]\nsource = 'serial@telosb:telosb'\ntopic = 'motes'").unwrap();
    let port = Port::plug_in(&name);
    let mut node = Provider::found_with("gate", &["--config", config.to_str().unwrap(), "--buffer-limit=64KiB"]);
    let mut reader = Reader::on_topic(&node, "motes");
    port.send(&[count_frames(0..4000), vec![0x7e, 1, 2, 3, 4, 0x7e]].concat());
    wait_for_discarded(&node, "damaged frames", 1);
    assert!(node.node.terminate().unwrap().success());
    assert!(node.node.log().contains("for the next start"), "the buffer took them all");
    node.node.restart().unwrap();
    reader.wait_for_items(4000);
    assert_eq!((counters(&reader), node.status().unwrap().discarded_items), (Vec::from_iter(0..4000), 1));
}

#[test]
fn a_second_proxy_may_not_take_the_name_of_one_that_runs_but_the_first_may_come_back() {
    let node = Provider::found("gate");
    let roof = start_proxy(&node, &["sim@1", "-p", "site=roof"]);
    roof.wait_to_say("publishing on");
    let cellar = node.run(&["mote", "sim@1", "--topic=motes", "-p", "site=cellar"]);
    assert!(stderr_of(cellar, 2).contains("using the name"));
    assert_eq!(node.service("motes").unwrap().listing.predicates["site"], "roof");
    drop(roof);
    start_proxy(&node, &["sim@1", "-p", "site=roof"]).wait_to_say("publishing on");
}

#[test]
fn a_node_with_tight_limits_is_sent_smaller_bodies_and_costs_only_the_reading_that_cannot_fit() {
    let node = Provider::found_with("gate", &["--max-body-size=2KB", "--max-item-size=200B"]);
    let mut reader = Reader::on_topic(&node, "motes");
    let directory = tempfile::tempdir().unwrap();
    let name = directory.path().join("telosb");
    let port = Port::plug_in(&name);
    let mut proxy = start_proxy(&node, &[&format!("serial@{}", name.display())]);
    let long = frame(&[&[0, 0xff, 0xff, 0, 2, 100, 0x22, 0xee][..], &[7; 100]].concat());
    port.send(&[count_frames(0..100), long, count_frames(100..200)].concat());
    reader.wait_for_items(200);
    assert_eq!(counters(&reader), Vec::from_iter(0..200));
    proxy.signal(Signal::TERM).exits(1);
    proxy.wait_to_say("1 readings were not accepted");
    wait_for_discarded(&node, "too large for the node", 1);
}

#[test]
fn a_forwarder_or_a_gateway_that_motecom_names_is_dialed_again_when_it_hangs_up() {
    for kind in ["sf", "network"] {
        let node = Provider::found("gate");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut reader = Reader::on_topic(&node, "motes");
        let mut mote = command(&["mote", "--topic=motes", &format!("--api={}", node.node.api())]);
        let _proxy = Logged::start(
            mote.env("XDG_STATE_HOME", state_of(&node))
                .env("MOTECOM", format!("{kind}@{}", listener.local_addr().unwrap())),
        );
        for counter in 0..2 {
            let mut socket = listener.accept().unwrap().0;
            let packet = count_packet(counter);
            let bytes = if kind == "sf" { [&b"U \x0a"[..], &packet, b"\x0a\0"].concat() } else { frame(&packet) };
            socket.write_all(&bytes).unwrap();
            if kind == "sf" {
                let mut greeting = [0; 2];
                socket.read_exact(&mut greeting).unwrap();
                assert_eq!(&greeting, b"U ");
            }
        }
        reader.wait_for_items(2);
        assert_eq!(counters(&reader), [0, 1]);
    }
}

#[test]
fn a_contiki_sink_is_told_to_start_and_its_reports_are_published() {
    let node = Provider::found("gate");
    let directory = tempfile::tempdir().unwrap();
    let mut reader = Reader::on_topic(&node, "motes");
    let name = directory.path().join("sky");
    let port = Port::plug_in(&name);
    let _proxy = start_proxy(&node, &[&format!("contiki@{}", name.display())]);
    let lines = std::io::BufRead::lines(std::io::BufReader::new(&port.0));
    let typed: Vec<String> = lines.take(6).map(Result::unwrap).collect();
    assert_eq!(typed[..3], ["~K", "killall", "mac 0"]);
    assert!(typed[5].starts_with("netcmd { repeat 0 20 "));
    port.send(format!("1.1: Contiki> \r\n{} \r\n", super::recordings::REPORT).as_bytes());
    reader.wait_for_items(1);
    assert!(reader.payloads()[0].starts_with(r#"{"app":"collect-view","mote":"58.246","hops":2,"temperature":25.35,"#));
}

#[test]
fn a_gateway_is_one_process_and_keeps_its_producer_across_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let name = directory.path().join("telosb");
    let config = directory.path().join("node.toml");
    let packets = "[[packet]]\napp = 'tally'\ntype = 6\nfields = [{ name = 'counter', type = 'u16' }]";
    std::fs::write(directory.path().join("packets.toml"), packets).unwrap();
    let table = "[[mote]]\nsource = 'serial@telosb:telosb'\ntopic = 'motes'\npackets = 'packets.toml'\n\
                 predicates = { floor = 2 }\nallow = ['ward']\n";
    std::fs::write(&config, table).unwrap();
    assert!(output_of(command(&["check"]).arg(&config)).status.success());

    let port = Port::plug_in(&name);
    let mut node = Provider::found_with("gate", &["--config", config.to_str().unwrap()]);
    let mut reader = Reader::on_topic(&node, "motes");
    port.send(&count_frames(0..3));
    reader.wait_for_items(3);
    assert!(node.node.terminate().unwrap().success());
    node.node.restart().unwrap();
    port.send(&count_frames(3..5));
    reader.wait_for_items(5);
    assert_eq!(counters(&reader), [0, 1, 2, 3, 4]);
    assert_eq!(reader.payloads()[0], r#"{"app":"tally","mote":2,"counter":0}"#);
    assert!(!reader.notice_kinds().contains(&NoticeKind::Ended));
    let listing = node.service("motes").unwrap().listing;
    assert_eq!((&listing.predicates["floor"], listing.allow), (&2.into(), Some(vec!["ward".into()])));

    for (text, expected) in [
        (table.replace("topic", "topik"), "line 3: `topik`"),
        (table.replace(":telosb", ":fast"), "line 2: `source`"),
        (table.replace("packets.toml", "absent.toml"), "line 4: `packets`"),
        (table.repeat(2), "line 7: `name`"),
    ] {
        std::fs::write(&config, text).unwrap();
        let said = stderr_of(output_of(command(&["check"]).arg(&config)), 2);
        assert!(said.contains(expected), "{said}");
    }
}
