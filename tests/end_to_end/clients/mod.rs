//! The client examples, run as their readers would run them. Each test is written once, and run for every language.

mod example;
mod postgres;
mod proxy;

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use hourglass_client::Announcement;
use serde_json::{Value, json};

use self::example::{Example, Language};
use self::proxy::{Fault, Proxy};
use crate::support::{Provider, Reader, circuit, noise, payloads_in, vitals, wait_for};

macro_rules! in_every_language {
    ($($story:ident),* $(,)?) => {
        in_every_language!(curl: Curl, $($story),*);
        in_every_language!(python: Python, $($story),*);
        in_every_language!(rust: Rust, $($story),*);
    };
    ($module:ident: $language:ident, $($story:ident),*) => {
        mod $module {$(
            #[test]
            fn $story() {
                super::$story(super::Language::$language);
            }
        )*}
    };
}

in_every_language!(
    a_producer_publishes_once_through_a_lost_answer_and_a_restart,
    a_consumer_acknowledges_only_what_it_has_used_and_reports_a_gap,
    an_operator_keeps_its_state_when_it_or_its_node_is_killed,
    an_unknown_token_stops_each_with_the_reason,
);

/// Valid JSON that trips one or another of jq, Python and PostgreSQL.
fn awkward_readings() -> Vec<String> {
    vec![r#"{"note":"\u0000"}"#.into(), r#""\ud800""#.into(), "1E400000".into(), "9".repeat(5000), "null".into()]
}

/// A hospital, and an ambulance with an oximeter. The hospital takes [`too_large`] for a gap.
fn hospital_and_ambulance() -> (Provider, Provider) {
    let hospital = Provider::found_with("hospital", &["--max-item-size=16KiB"]);
    let ambulance = hospital.add_edge("ambulance");
    ambulance.offer("oximeter", Announcement::new("vitals"));
    (hospital, ambulance)
}

fn too_large() -> Vec<String> {
    noise(1, 20_000)
}

#[track_caller]
fn wait_for_ack(hospital: &Provider, offset: usize) {
    let look = || hospital.circuit("ward").map(|circuit| circuit.acked_offset as usize).ok();
    wait_for(&format!("line {offset} to be acknowledged"), look, |acked| *acked == Some(offset));
}

fn a_producer_publishes_once_through_a_lost_answer_and_a_restart(language: Language) {
    let Some(producer) = Example::or_skip(language, "producer") else { return };
    let mut hospital = Provider::found("hospital");
    let proxy = Proxy::to(&hospital);
    let token = hospital.create_token("oximeter", &["publish"]).unwrap();
    let mut reader = Reader::on_topic(&hospital, "vitals");
    let readings = &vitals(19)[..6];

    proxy.set(Fault::LoseOneAnswer);
    let mut running = producer.start_with(proxy.address, &token, |command| command.stdin(Stdio::piped()));
    let mut stdin = running.stdin();
    writeln!(stdin, "{}\n", readings[..2].join("\n")).unwrap();
    reader.wait_for_items(2);
    assert_eq!(proxy.faults(), 1);

    hospital.node.kill();
    write!(stdin, "{}", readings[2..4].join("\n")).unwrap();
    drop(stdin);
    wait_for("a try while the node is down", || proxy.faults(), |faults| *faults > 1);
    hospital.node.restart().unwrap();
    assert!(running.process.wait_for_exit().success());

    // A second run must not be taken for a repeat of the first.
    let mut running = producer.start_with(proxy.address, &token, |command| command.stdin(Stdio::piped()));
    writeln!(running.stdin(), "{}", readings[4..].join("\n")).unwrap();
    assert!(running.process.wait_for_exit().success());
    reader.assert_whole(&hospital, "oximeter", readings);
}

fn a_consumer_acknowledges_only_what_it_has_used_and_reports_a_gap(language: Language) {
    let Some(consumer) = Example::or_skip(language, "consumer") else { return };
    let (mut hospital, ambulance) = hospital_and_ambulance();
    let api = hospital.node.api();
    let token = hospital.create_token("ward", &["read"]).unwrap();
    let first = vitals(19)[..3].to_vec();
    let second = awkward_readings();
    ambulance.send("oximeter", &first);

    let full_disk = File::options().write(true).open("/dev/full").unwrap();
    assert!(!consumer.start_with(api, &token, |command| command.stdout(full_disk)).process.wait_for_exit().success());
    assert_eq!(hospital.circuit("ward").unwrap().acked_offset, 0);

    let running = consumer.start(api, &token);
    wait_for_ack(&hospital, first.len());
    hospital.node.restart().unwrap();
    ambulance.send("oximeter", &too_large());
    wait_for_ack(&hospital, first.len() + 1);
    assert!(running.stderr().contains("item too large"));
    let mut printed = running.stdout();
    drop(running);

    ambulance.send("oximeter", &second);
    let running = consumer.start(api, &token);
    wait_for_ack(&hospital, first.len() + 1 + second.len());
    printed += &running.stdout();
    assert_eq!(payloads_in(&printed), [first, second].concat());
}

fn an_operator_keeps_its_state_when_it_or_its_node_is_killed(language: Language) {
    let Some(alarm) = Example::or_skip(language, "alarm") else { return };
    let (mut hospital, ambulance) = hospital_and_ambulance();
    let proxy = Proxy::to(&hospital);
    let token = hospital.create_token("alarm", &["publish", "read"]).unwrap();
    let measure = |levels: &[u8]| {
        ambulance.publish("oximeter", &Vec::from_iter(levels.iter().map(|spo2| json!({"spo2": spo2})))).unwrap();
    };

    proxy.set(Fault::LoseOneAnswer);
    let running = alarm.start(proxy.address, &token);
    hospital.wait_to_find("alarms", &["hospital/alarm"]);
    hospital.wait_to_find("vitals", &["ambulance/oximeter"]);
    let hcdl = circuit(r#"from="start""#, r#"<operator topic="alarms"><producer topic="vitals"/></operator>"#);
    let mut reader = Reader::open(&hospital, "alarms", &hcdl);
    measure(&[89, 88, 97, 87]);
    reader.wait_for_items(2);

    // The patient is still low, which only the saved state can tell the next run.
    drop(running);
    let running = alarm.start(proxy.address, &token);
    measure(&[86, 90, 85]);
    reader.wait_for_items(3);

    hospital.node.restart().unwrap();
    ambulance.send("oximeter", &[awkward_readings(), too_large()].concat());
    measure(&[84, 95, 83]);
    reader.wait_for_items(4);
    let alarms: Vec<Value> = reader.items().map(|item| item.data.parse().unwrap()).collect();
    assert_eq!(Vec::from_iter(alarms.iter().map(|alarm| &alarm["spo2"])), [89.0, 87.0, 85.0, 83.0]);
    assert!(alarms.iter().all(|alarm| alarm["patient"] == "ambulance/oximeter"), "{alarms:?}");
    assert!(running.stderr().contains("item too large"));
}

fn an_unknown_token_stops_each_with_the_reason(language: Language) {
    let hospital = Provider::found("hospital");
    for name in ["producer", "consumer", "alarm"] {
        let Some(example) = Example::or_skip(language, name) else { return };
        let mut running = example.start(hospital.node.api(), "unknown");
        assert_eq!(running.process.wait_for_exit().code(), Some(1));
        assert!(running.stderr().contains("urn:hourglass:problem:unauthorized"));
    }
}
