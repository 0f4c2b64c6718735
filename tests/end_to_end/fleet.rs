//! The procedures of `docs/guide/running-a-fleet.md`, step by step, while readings flow.
//! SIGTERM stands for `systemctl stop`.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use hourglass_client::{Announcement, Client, Error, NoticeKind, Status};
use tempfile::NamedTempFile;

use crate::support::{
    Background, NDJSON, Provider, Reader, circuit, command, example, output_of, payloads_in, stdout_of, wait_for,
};

const SAMPLING_INTERVAL: Duration = Duration::from_millis(10);
const VITALS: &str = r#"<producer topic="vitals" wait="true"/>"#;

/// A producer of numbered readings, which sends each until its node accepts it.
struct Monitor {
    client: Client,
    accepted: Vec<String>,
}

impl Monitor {
    fn on(provider: &Provider) -> Monitor {
        provider.offer("monitor", Announcement::new("vitals"));
        Monitor { client: provider.node.client(), accepted: Vec::new() }
    }

    fn take(&mut self, count: usize) {
        for _ in 0..count {
            let n = self.accepted.len();
            let reading = format!(r#"{{"n":{n}}}"#);
            let key = format!("reading-{n}");
            let post = || self.client.post_items("monitor", NDJSON, reading.as_bytes(), Some(&key));
            wait_for("a reading to be accepted", post, |answer| !answer.as_ref().is_err_and(Error::is_transient))
                .unwrap();
            self.accepted.push(reading);
        }
    }

    /// Takes readings before the steps, all through them, and after them.
    fn during<T>(&mut self, steps: impl FnOnce() -> T) -> T {
        self.take(5);
        std::thread::scope(|scope| {
            // The sender is dropped when the steps end, even by a panic.
            let (_running, ended) = channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(SAMPLING_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    self.take(1);
                }
                self.take(5);
            });
            steps()
        })
    }
}

fn stop(provider: &mut Provider) {
    assert_eq!(provider.node.terminate().unwrap().code(), Some(0));
}

fn tar(action: &str, archive: &Path, directory: &Path, members: &[&str]) {
    stdout_of(output_of(Command::new("tar").arg(action).arg(archive).arg("-C").arg(directory).args(members)));
}

fn back_up(provider: &mut Provider) -> NamedTempFile {
    let backup = NamedTempFile::new().unwrap();
    stop(provider);
    tar("-czf", backup.path(), &provider.node.data_dir(), &["."]);
    provider.node.restart().unwrap();
    backup
}

fn restore(provider: &mut Provider, backup: &NamedTempFile) {
    let data = provider.node.data_dir();
    stop(provider);
    fs::rename(&data, data.with_extension("old")).unwrap();
    fs::create_dir(&data).unwrap();
    tar("-xzf", backup.path(), &data, &[]);
    provider.node.restart().unwrap();
}

/// The payloads that `subscribe` saves from a topic, by the page's command. There must be no notice among them.
fn save(provider: &Provider, topic: &str) -> Vec<String> {
    let file = NamedTempFile::new().unwrap();
    let mut subscribe = command(&["subscribe", topic, "--from", "start", "--until", "now"]);
    subscribe.arg("--envelope").arg(format!("--api={}", provider.node.api())).stdout(file.reopen().unwrap());
    assert!(Background::start(subscribe.stderr(Stdio::null())).wait_for_exit().success());
    payloads_in(&fs::read_to_string(file.path()).unwrap())
}

fn gap_reasons(reader: &Reader) -> Vec<&str> {
    reader.notices().filter(|notice| notice.kind == NoticeKind::Gap).map(|gap| gap.reason.as_deref().unwrap()).collect()
}

#[test]
fn a_restored_core_gets_its_readings_again_and_a_restored_edge_reports_what_it_lost() {
    let mut hospital = Provider::found("hospital");
    let mut amb = hospital.add_edge("amb");
    let mut monitor = Monitor::on(&amb);
    let mut reader = Reader::open(&hospital, "archive", &circuit(r#"from="start""#, VITALS));
    monitor.take(10);
    reader.wait_for_items(10);
    let (of_hospital, of_amb) = monitor.during(|| (back_up(&mut hospital), back_up(&mut amb)));
    reader.wait_for_items(monitor.accepted.len());
    assert_eq!(reader.payloads(), monitor.accepted);

    // The consumer is taken back to the ten readings that it had acknowledged at the backup.
    monitor.during(|| restore(&mut hospital, &of_hospital));
    let mut reader = Reader::of(&hospital, "archive".into());
    let delivered = monitor.accepted.len();
    reader.wait_for_items(delivered - 10);
    assert_eq!(reader.payloads(), monitor.accepted[10..]);
    assert_eq!(gap_reasons(&reader), [""; 0]);

    // These are in no backup, and never leave the edge.
    stop(&mut hospital);
    monitor.take(7);
    restore(&mut amb, &of_amb);
    monitor.during(|| hospital.node.restart().unwrap());
    let survivors = [&monitor.accepted[10..delivered], &monitor.accepted[delivered + 7..]].concat();
    assert_eq!(reader.finish(&amb, "monitor"), survivors);
    assert_eq!(gap_reasons(&reader), ["wiped or restored"]);
    let gap = reader.notices().find(|notice| notice.kind == NoticeKind::Gap).unwrap();
    assert_eq!(reader.items().filter(|item| item.offset < gap.offset).count(), delivered - 10, "it stands for them");
}

#[test]
fn nodes_are_upgraded_one_at_a_time_and_a_module_misses_no_reading() {
    let hospital = Provider::found("hospital");
    let office = hospital.add_core("office");
    let amb = hospital.add_edge_with("amb", &[&office], &[]);
    let mut monitor = Monitor::on(&amb);
    let mut archive = Reader::open(&office, "archive", &circuit(r#"from="start""#, VITALS));
    let hash = hospital.add_module(&fs::read(example("wasm/average.wasm")).unwrap()).unwrap();
    let element = format!(r#"<wasm module="{hash}" config="n 2" at="office">{VITALS}</wasm>"#);
    let mut smooth = Reader::open(&hospital, "smooth", &circuit(r#"from="start""#, &element));

    let mut fleet = [office, hospital, amb];
    for (turn, peer) in [(0, 1), (1, 0), (2, 1)] {
        let name = fleet[turn].name.clone();
        monitor.during(|| {
            stdout_of(fleet[peer].run(&["drain", &name]));
            back_up(&mut fleet[turn]);
            let is_linked = |status: &Status| status.peers.iter().any(|peer| peer.role == "core" && peer.connected);
            wait_for("it to reach a core", || fleet[turn].status().unwrap(), is_linked);
            stdout_of(fleet[peer].run(&["drain", &name, "--undo"]));
        });
        archive.wait_for_items(monitor.accepted.len());
    }

    archive.assert_whole(&fleet[2], "monitor", &monitor.accepted);
    smooth.wait_for_items(monitor.accepted.len());
    // Each is the mean of a number and the one before, so a module that had started afresh would show.
    let means = (1..monitor.accepted.len()).map(|n| format!(r#"{{"n":{}.500}}"#, n - 1));
    assert_eq!(smooth.payloads()[1..], Vec::from_iter(means));
    assert_eq!(gap_reasons(&smooth), [""; 0]);
}

#[test]
fn a_dead_founder_is_replaced_under_its_name_and_its_circuit_is_read_again_from_the_edge() {
    let hospital = Provider::found("hospital");
    let office = hospital.add_core("office");
    let amb = hospital.add_edge_with("amb", &[&office], &[]);
    let mut monitor = Monitor::on(&amb);
    let mut bystander = Reader::open(&office, "billing", &circuit(r#"from="start""#, VITALS));
    let mut archive = Reader::open(&hospital, "archive", &circuit(r#"from="start""#, VITALS));
    monitor.take(10);
    archive.wait_for_items(10);

    monitor.during(|| drop(hospital));
    let before_the_rescue = monitor.accepted.len();
    bystander.wait_for_items(before_the_rescue);
    let (rescued, hospital) = monitor.during(|| (save(&office, "vitals"), office.add_core("hospital")));
    assert!(rescued.len() >= before_the_rescue && monitor.accepted.starts_with(&rescued), "{rescued:?}");

    assert!(hospital.circuits().unwrap().is_empty());
    let mut archive = monitor.during(|| Reader::open(&hospital, "archive", &circuit(r#"from="start""#, VITALS)));
    archive.wait_for_items(monitor.accepted.len());
    bystander.assert_whole(&amb, "monitor", &monitor.accepted);
    assert_eq!(archive.payloads(), monitor.accepted);
    assert_eq!(gap_reasons(&archive), [""; 0]);
    // The edge holds nothing more for the dead core's circuit.
    amb.wait_for_backlog(0);
}

#[test]
fn a_retired_edge_has_passed_on_all_that_it_accepted() {
    let hospital = Provider::found("hospital");
    let [mut old, new, mut tablet] = ["old", "new", "tablet"].map(|name| hospital.add_edge(name));
    let mut retiring = Monitor::on(&old);
    let mut staying = Monitor::on(&new);
    let mut reader = Reader::open(&tablet, "archive", &circuit(r#"from="start""#, VITALS));
    let unclaimed = [r#"{"rpm":900}"#.to_owned()];
    old.offer("engine", Announcement::new("engine"));
    old.send("engine", &unclaimed);
    retiring.take(10);
    reader.wait_for_items(10);

    let saved = staying.during(|| {
        // With its consumer away, an empty backlog is not enough.
        retiring.during(|| stop(&mut tablet));
        for service in ["monitor", "engine"] {
            old.end_service(service).unwrap();
        }
        stdout_of(hospital.run(&["drain", "old"]));
        let counts = || old.status().map(|it| [it.backlog_items, it.relayed_items, it.unacked_items]).unwrap();
        wait_for("the core to hold the rest", counts, |&[backlog, relayed, _]| backlog == 0 && relayed > 0);
        tablet.node.restart().unwrap();
        wait_for("the edge to be empty", counts, |counts| *counts == [0; 3]);

        stdout_of(hospital.run(&["revoke", "old"]));
        let is_told = |status: &Status| status.warnings.iter().any(|warning| warning.contains("revoked"));
        assert_eq!(wait_for("it to be told", || old.status().unwrap(), is_told).unclaimed_items, 1);
        let saved = save(&old, "#");
        stop(&mut old);
        saved
    });

    let (engine, vitals): (Vec<_>, Vec<_>) = saved.into_iter().partition(|reading| reading.contains("rpm"));
    assert_eq!((&engine[..], &vitals), (&unclaimed[..], &retiring.accepted));
    assert_eq!(reader.finish(&new, "monitor"), staying.accepted);
    let from_old = reader.items().filter(|item| item.producer == "old/monitor").map(|item| item.data.to_string());
    assert_eq!(Vec::from_iter(from_old), retiring.accepted);
    assert!(gap_reasons(&reader).iter().all(|reason| *reason == "revoked"));
    hospital.wait_to_find("vitals", &["new/monitor"]);
}
