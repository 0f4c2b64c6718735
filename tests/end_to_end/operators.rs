//! Applications' own operators: in Rust on the client library, and by hand on the input and commit routes.

use std::thread;

use hourglass_client::{Announcement, Item, Outputs, Payload, Runner, Service, ServiceError};
use serde_json::{Value, json};

use crate::support::{Provider, Reader, circuit, command, example, stdout_of, wait_for};

/// Numbers its decisions, so that an input that took effect twice, or not at all, would show.
struct Dispatch;

impl Service for Dispatch {
    type State = u64;

    fn consume(&self, decisions: &mut u64, item: &Item, outputs: &mut Outputs) -> Result<(), ServiceError> {
        *decisions += 1;
        let has_room = item.data.parse::<Value>()?["free"] != 0;
        outputs.produce(Payload::json(&json!([decisions, if has_room { "send" } else { "divert" }]))?);
        Ok(())
    }
}

#[test]
fn figure_2_is_realized_through_an_applications_own_operator() {
    let verdict = stdout_of(command(&["check", &example("figure-2.hcdl")]).output().unwrap());
    assert!(verdict.contains("partially realized"), "{verdict}");

    let centre = Provider::found("centre");
    let hospital = centre.add_core("hospital");
    let mut company = centre.add_edge("company");
    hospital.offer("beds", Announcement::new("beds").schema("free-beds-1"));
    // Each of these fits in all but one thing: the address, and the predicate.
    centre.offer("beds", Announcement::new("beds").schema("free-beds-1"));
    let dispatch = |company| Announcement::new("dispatch").predicate("company", company).schema("dispatch-decision-1");
    centre.offer("rival", dispatch("Rival").operator());
    let runner = Runner::new(&company, "dispatch", dispatch("CityAmbulance"), Dispatch);
    let stopper = runner.stopper();
    let running = thread::spawn(|| runner.run());
    centre.wait_to_find("dispatch", &["centre/rival", "company/dispatch"]);
    centre.wait_to_find("beds", &["centre/beds", "hospital/beds"]);

    let hcdl = include_str!("../../examples/figure-2.hcdl")
        .replace("192.0.2.1:16800", &centre.node.listen().unwrap().to_string())
        .replace("192.0.2.2:16800", &hospital.node.listen().unwrap().to_string());
    let mut reader = Reader::open(&centre, "figure-2", &hcdl);
    let realized = centre.circuit("figure-2").unwrap().hcdl;
    assert!(realized.contains(r#"endpoint="company/dispatch""#), "{realized}");
    assert!(realized.contains(r#"endpoint="hospital/beds""#), "{realized}");

    centre.publish("beds", &[json!({"free": 0})]).unwrap();
    hospital.publish("beds", &[json!({"free": 2}), json!({"free": 0})]).unwrap();
    reader.wait_for_items(2);
    company.node.restart().unwrap();
    hospital.publish("beds", &[json!({"free": 1})]).unwrap();
    reader.wait_for_items(3);
    assert_eq!(reader.payloads(), [r#"[1,"send"]"#, r#"[2,"divert"]"#, r#"[3,"send"]"#]);

    stopper.stop();
    running.join().unwrap().unwrap();
}

#[test]
fn an_operator_on_plain_http_addresses_one_of_two_circuits_and_may_repeat_a_commit() {
    let hospital = Provider::found("hospital");
    let mut gateway = hospital.add_edge("gateway");
    let announcement = r#"{"topics":["triage"],"role":"operator","lease":"forever"}"#;
    assert_eq!(gateway.http("PUT /v1/services/triage", &[], announcement).0, 201);
    hospital.offer("monitor", Announcement::new("vitals"));
    hospital.wait_to_find("triage", &["gateway/triage"]);
    let hcdl = circuit("", r#"<operator topic="triage"><producer topic="vitals"/></operator>"#);
    let [mut chosen, mut other] = ["chosen", "other"].map(|name| Reader::open(&hospital, name, &hcdl));

    hospital.publish("monitor", &[json!({"spo2": 85})]).unwrap();
    let input = wait_for(
        "the reading to come in on both circuits",
        || gateway.http("GET /v1/services/triage/input?follow=false", &[], "").1,
        |lines| {
            let readings = lines.iter().filter(|line| line["data"] == json!({"spo2": 85}) && line["input"] == 0);
            let circuits: Vec<&Value> = readings.flat_map(|line| line["circuits"].as_array().unwrap()).collect();
            circuits.len() == 2 && [&chosen.id, &other.id].iter().all(|id| circuits.contains(&&json!(id)))
        },
    );
    let offset = &input.last().unwrap()["offset"];
    let outputs = json!([{"data": "for one", "circuits": [chosen.id]}, {"data": "for both"}]);
    let commit = json!({"offset": offset, "outputs": outputs, "state": {"seen": 1}}).to_string();
    let answer = |committed| (200, vec![json!({"offset": offset, "committed": committed})]);
    assert_eq!(gateway.http("POST /v1/services/triage/commit", &[], &commit), answer(true));
    assert_eq!(gateway.http("POST /v1/services/triage/commit", &[], &commit), answer(false));
    gateway.node.restart().unwrap();
    assert_eq!(gateway.http("POST /v1/services/triage/commit", &[], &commit), answer(false));
    let (_, saved) = gateway.http("GET /v1/services/triage", &[], "");
    assert_eq!((&saved[0]["offset"], &saved[0]["state"]), (offset, &json!({"seen": 1})));

    // A repeat would arrive before this last output does.
    hospital.publish("monitor", &[json!({"spo2": 97})]).unwrap();
    let input = wait_for(
        "the second reading",
        || gateway.http(&format!("GET /v1/services/triage/input?follow=false&after={offset}"), &[], "").1,
        |lines| lines.iter().any(|line| line["data"]["spo2"] == 97),
    );
    // A run that loaded its offset before a killed run's last commit arrived would give the first outputs again.
    let through = &input.last().unwrap()["offset"];
    let overlapping = json!({"after": 0, "offset": through, "outputs": outputs}).to_string();
    assert_eq!(gateway.http("POST /v1/services/triage/commit", &[], &overlapping), answer(false));
    let last = json!({"after": offset, "offset": through, "outputs": [{"data": "last"}]}).to_string();
    assert_eq!(gateway.http("POST /v1/services/triage/commit", &[], &last).0, 200);
    chosen.wait_for_items(3);
    other.wait_for_items(2);
    assert_eq!(chosen.payloads(), [r#""for one""#, r#""for both""#, r#""last""#]);
    assert_eq!(other.payloads(), [r#""for both""#, r#""last""#]);
}
