//! Choosing a host.

use hourglass_provider::api::{Announcement, ProblemKind};

use super::*;
use crate::triage::{THROUGH_TRIAGE, triage};

#[test]
fn of_several_announced_operators_the_nearest_is_taken_and_the_delay_is_as_predicted() {
    for (near, far) in [("east", "west"), ("west", "east")] {
        let mut city = City::with_three_cores(|_| {});
        [("amb", 40), (near, 10), (far, 50)].into_iter().for_each(|(host, latency)| city.delay(host, latency));
        [near, far].into_iter().for_each(|host| city.announce(host, "triage", triage()));
        city.run_for(seconds(90));
        let ward = city.open("hospital", "", THROUGH_TRIAGE);
        let operators = city.view(&ward).operators;
        assert_eq!(operators.iter().find(|it| it.kind == "operator").unwrap().provider.as_str(), near);
        let predicted = city.view(&ward).managed.unwrap().predicted_delay_ms.unwrap();
        let by_links = ((40 + 2) + 2 * (2 + 10)) as f64;
        assert!((predicted - by_links).abs() < 4.0, "{predicted}");
    }
}

#[test]
fn a_module_that_fuses_two_edges_goes_to_their_core_and_one_that_reads_one_edge_goes_there() {
    let mut city = City::with_three_cores(|_| {});
    for edge in ["left", "right"] {
        city.edge(edge, "east");
        city.announce(edge, "thermometer", offer(edge));
    }
    city.delay("west", 30);
    city.run_for(seconds(60));
    let [left, right] = ["left", "right"].map(|topic| format!(r#"<producer topic="{topic}"/>"#));
    for (input, host) in [(left.clone(), "left"), (left + &right, "east")] {
        let element = city.element("west", TALLY, "", &input);
        let consumer = city.open("west", "", &element);
        let (provider, reason) = city.place_of(&consumer, "op");
        assert!(provider == host && reason.contains("least delay"), "{provider}: {reason}");
    }
}

#[test]
fn capacity_and_allow_are_kept_and_when_nothing_fits_each_constraint_is_named() {
    let mut city = City::with_three_cores(|settings| settings.hosting.max_operators = 1);
    let allow = Some(["hospital", "east"].map(|name| name.parse().unwrap()).into());
    city.announce("amb", "oximeter", Announcement { allow, ..offer("vitals") });
    city.run_for(seconds(2));
    let consumers = [(); 3].map(|()| city.run_module("hospital", TALLY, ""));
    assert_eq!(city.copies(), ["amb", "hospital", "east"]);
    let refusal = city.try_module("hospital", TALLY, "").err().unwrap().detail;
    assert!(refusal.contains("`east` is at its --max-operators"), "{refusal}");
    assert!(refusal.contains("`west` is not in a producer's `allow`"), "{refusal}");
    assert_eq!(city.move_to(&consumers[0], "op", "west").unwrap_err().kind, ProblemKind::Forbidden);
    assert_eq!(city.copies(), ["amb", "hospital", "east"]);
}

#[test]
fn a_circuit_that_is_refused_near_its_consumer_costs_the_sensors_link_no_module() {
    let mut city = City::with_three_cores(|_| {});
    city.reconfigure("east", |settings| settings.hosting.max_operators = 0);
    let lower = city.element("hospital", TALLY, r#"at="amb""#, VITALS).replace(r#"id="op""#, "");
    let upper = city.element("hospital", TALLY, r#"at="east""#, &lower);
    let refusal = city.try_open("hospital", None, &hcdl("", &upper)).err().unwrap().detail;
    assert!(refusal.contains("east") && refusal.contains("--max-operators of 0"), "{refusal}");
    city.run_for(seconds(2));
    assert!(matches!(city.must("amb", Request::Modules), Answer::Modules(modules) if modules.is_empty()));
}

#[test]
fn a_module_leaves_an_edge_when_a_producer_elsewhere_joins_it() {
    let mut city = City::with_three_cores(|_| {});
    let mut ward = city.run_module("hospital", TALLY, "");
    assert_eq!(city.host_of(&ward), "amb");
    city.announce("east", "oximeter", offer("vitals"));
    assert!(city.time_until(|city| city.host_of(&ward) != "amb") < seconds(5));
    city.run_for(seconds(1));
    city.kill("amb");
    city.publish("east", "oximeter", 0..3);
    city.receive(&mut ward, 3, seconds(5));
}

#[test]
fn a_module_is_not_placed_where_it_could_not_start() {
    let mut city = City::with_three_cores(|_| {});
    city.reconfigure("amb", |settings| settings.hosting.wasm_memory = 1 << 15);
    let mut ward = city.run_module("hospital", TALLY, "");
    city.publish("amb", "oximeter", 0..3);
    city.receive(&mut ward, 3, seconds(5));
}
