//! Where a circuit's range begins and ends, whatever the clocks and links do.

use hourglass_model::PayloadKind;
use hourglass_model::items::ItemsBuilder;
use hourglass_provider::api::{ProxyRequest, Request};

use crate::city::*;
use crate::triage::{THROUGH_TRIAGE, pass_on, triage};

#[test]
fn until_takes_in_a_producer_that_arrived_while_the_manager_was_cut_off() {
    let mut city = City::with_ambulance(|_| {});
    city.edge("phone", "hospital");
    let mut report = city.open("phone", r#"until="2026-06-01T00:01:00Z""#, VITALS);
    city.publish("amb", "oximeter", 0..5);
    city.consume(&mut report, seconds(1));
    city.cut("phone");
    city.announce("hospital", "monitor", offer("vitals"));
    city.publish("hospital", "monitor", 5..10);
    city.run_for(seconds(90));
    city.heal("phone");
    city.consume(&mut report, seconds(10));
    assert!(report.complete);
    report.assert_whole(0..10);
}

#[test]
fn until_now_has_all_that_came_before_it_from_a_producer_whose_clock_is_a_minute_fast() {
    let mut city = City::with_ambulance(|_| {});
    city.host("amb").wall_error = 60 * 1_000_000;
    city.publish("amb", "oximeter", 0..10);
    city.stop("amb");
    city.run_for(seconds(5));
    let mut report = city.open("hospital", r#"from="start" until="now""#, ANY_VITALS);
    city.run_for(seconds(60));
    city.restart("amb");
    city.consume(&mut report, seconds(3));
    assert!(report.complete);
    report.assert_whole(0..10);
}

#[test]
fn until_now_has_all_that_came_before_it_though_the_managers_clock_is_stepped_and_it_restarts() {
    let mut city = City::with_ambulance(|_| {});
    city.publish("amb", "oximeter", 0..10);
    city.cut("amb");
    city.run_for(seconds(6));
    let mut report = city.open("hospital", r#"from="start" until="now""#, ANY_VITALS);
    city.host("hospital").wall_error = 3600 * 1_000_000;
    city.restart("hospital");
    city.heal("amb");
    city.consume(&mut report, seconds(5));
    assert!(report.complete);
    report.assert_whole(0..10);
}

#[test]
fn now_misses_nothing_that_was_accepted_under_a_slow_clock_before_a_restart() {
    let mut city = City::with_ambulance(|_| {});
    city.cut("amb");
    city.host("amb").wall_error = -3600 * 1_000_000;
    city.restart("amb");
    city.run_for(seconds(6));
    let mut doctor = city.open("hospital", "", ANY_VITALS);
    city.run_for(seconds(10));
    city.publish("amb", "oximeter", 0..5);
    city.host("amb").wall_error = 0;
    city.restart("amb");
    city.publish("amb", "oximeter", 5..10);
    city.heal("amb");
    city.consume(&mut doctor, seconds(5));
    doctor.assert_whole(0..10);
}

#[test]
fn until_through_an_operator_waits_for_input_from_a_producer_that_is_then_refused() {
    let mut city = City::with_ambulance(|_| {});
    city.announce("hospital", "triage", triage());
    let mut report = city.open("hospital", r#"until="2026-06-01T00:00:20Z""#, THROUGH_TRIAGE);
    city.publish("amb", "oximeter", 0..5);
    city.run_for(seconds(1));
    city.must("hospital", Request::Revoke { name: "amb".parse().unwrap() });
    city.run_for(seconds(30));
    pass_on(&mut city, "hospital").unwrap();
    city.consume(&mut report, seconds(2));
    assert_eq!(report.numbers(), Vec::from_iter(0..5));
}

#[test]
fn a_circuit_that_is_told_to_end_still_gets_what_was_accepted_before_however_that_is_dated() {
    let mut city = City::with_ambulance(|_| {});
    let mut bridge = city.open("hospital", "", VITALS);
    city.cut("amb");
    let mut dated_ahead = ItemsBuilder::default();
    dated_ahead.push(PayloadKind::Json, Some("2027-01-01T00:00:00Z".parse().unwrap()), reading(0).as_bytes());
    city.must("amb", accept("oximeter", dated_ahead.finish()));
    city.run_for(seconds(30));
    city.must("hospital", Request::Proxy(ProxyRequest::EndCircuit { circuit: bridge.id.clone() }));
    city.heal("amb");
    city.consume(&mut bridge, seconds(20));
    assert_eq!((bridge.numbers(), bridge.complete), (vec![0], true));
}

#[test]
fn a_range_over_one_producer_waits_for_it_while_it_is_out_of_reach() {
    let mut city = City::with_ambulance(|_| {});
    city.publish("amb", "oximeter", 0..10);
    city.cut("amb");
    city.run_for(seconds(10));
    let any_one = r#"<producer topic="vitals" match="one" wait="true"/>"#;
    let mut report = city.open("hospital", r#"from="start" until="now""#, any_one);
    city.consume(&mut report, seconds(5));
    assert!(!report.complete);

    city.heal("amb");
    city.consume(&mut report, seconds(10));
    assert!(report.complete);
    report.assert_whole(0..10);
}
