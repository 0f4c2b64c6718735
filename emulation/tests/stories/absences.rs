//! Outages that outlast `--retain`, a lease or a grace period.

use hourglass_provider::api::Announcement;
use hourglass_provider::{Role, Settings};

use crate::city::*;
use crate::triage::{THROUGH_TRIAGE, pass_on, triage};

#[test]
fn an_operators_host_that_outlived_its_grace_loses_no_input_silently() {
    let mut city = City::with_ambulance(|_| {});
    city.join("lab", Role::Edge, "hospital", |settings| settings.max_disconnect = Some(seconds(30)));
    city.announce("lab", "triage", triage());
    let mut ward = city.open("hospital", "", THROUGH_TRIAGE);
    city.publish("amb", "oximeter", 0..5);
    city.run_for(seconds(2));
    city.cut("lab");
    city.run_for(seconds(90));
    city.heal("lab");
    city.publish("amb", "oximeter", 5..10);
    city.run_for(seconds(15));
    pass_on(&mut city, "lab").unwrap();
    city.consume(&mut ward, seconds(2));
    ward.assert_whole(0..10);
}

#[test]
fn a_manager_that_was_away_past_everyones_grace_gets_nothing_twice_through_an_operator() {
    let short = |settings: &mut Settings| settings.max_disconnect = Some(seconds(30));
    let mut city = City::with_ambulance(short);
    city.join("lab", Role::Edge, "hospital", short);
    city.join("phone", Role::Edge, "hospital", short);
    city.announce("lab", "triage", triage());
    city.host("hospital").settings.max_disconnect = Some(seconds(30));
    city.restart("hospital");
    city.run_for(seconds(3));
    let mut doctor = city.open("phone", "", THROUGH_TRIAGE);
    city.publish("amb", "oximeter", 0..5);
    city.run_for(seconds(2));
    pass_on(&mut city, "lab").unwrap();
    city.consume(&mut doctor, seconds(2));
    city.stop("phone");
    city.run_for(seconds(300));
    city.restart("phone");
    city.publish("amb", "oximeter", 5..10);
    city.run_for(seconds(15));
    pass_on(&mut city, "lab").unwrap();
    city.consume(&mut doctor, seconds(2));
    doctor.assert_whole(0..10);
}

#[test]
fn a_store_whose_host_outlived_its_grace_takes_up_its_circuit_again() {
    let mut city = City::with_ambulance(|_| {});
    city.join("archive", Role::Edge, "hospital", |settings| settings.max_disconnect = Some(seconds(30)));
    let mut ward = city.open("hospital", "", &format!(r#"<store topic="kept" at="archive">{VITALS}</store>"#));
    city.publish("amb", "oximeter", 0..5);
    city.consume(&mut ward, seconds(2));
    city.cut("archive");
    city.run_for(seconds(90));
    city.heal("archive");
    city.publish("amb", "oximeter", 5..10);
    city.consume(&mut ward, seconds(200));
    ward.assert_whole(0..10);
}

#[test]
fn an_operator_that_was_forgotten_and_comes_back_serves_its_circuit_again() {
    let mut city = City::founded(1, |settings| settings.retain = seconds(30));
    city.edge("amb", "hospital");
    city.announce("hospital", "triage", Announcement { lease: Some("5s".parse().unwrap()), ..triage() });
    let mut ward = city.open("hospital", "", THROUGH_TRIAGE);
    city.run_for(seconds(60));
    city.announce("hospital", "triage", triage());
    city.announce("amb", "oximeter", offer("vitals"));
    city.publish("amb", "oximeter", 0..5);
    city.run_for(seconds(100));
    pass_on(&mut city, "hospital").unwrap();
    city.consume(&mut ward, seconds(60));
    ward.assert_whole(0..5);
}

#[test]
fn a_known_producer_that_ends_and_expires_while_away_is_not_dropped_silently() {
    let mut city = City::with_ambulance(|settings| settings.retain = seconds(30));
    city.cut("amb");
    city.run_for(seconds(6));
    let mut doctor = city.open("hospital", "", ANY_VITALS);
    assert_eq!(city.view(&doctor).links.len(), 1);
    city.publish("amb", "oximeter", 0..5);
    city.end("amb", "oximeter");
    city.run_for(seconds(60));
    city.heal("amb");
    city.consume(&mut doctor, seconds(10));
    doctor.assert_whole(0..5);
}

#[test]
fn a_producer_that_came_and_went_during_an_outage_longer_than_retain_is_not_lost_silently() {
    let mut city = City::with_ambulance(|settings| settings.retain = seconds(30));
    let mut doctor = city.open("hospital", "", VITALS);
    city.cut("amb");
    city.announce("amb", "ecg", offer("vitals"));
    city.publish("amb", "ecg", 0..5);
    city.end("amb", "ecg");
    city.run_for(seconds(60));
    city.heal("amb");
    city.consume(&mut doctor, seconds(10));
    doctor.assert_whole(0..5);
}

#[test]
fn a_producer_that_retires_into_a_dead_link_gives_no_false_gap() {
    let mut city = City::with_ambulance(|settings| settings.retain = seconds(30));
    let mut doctor = city.open("hospital", "", VITALS);
    city.publish("amb", "oximeter", 0..5);
    city.end("amb", "oximeter");
    city.run_for(seconds(29));
    city.cut("amb");
    city.run_for(seconds(10));
    city.heal("amb");
    city.consume(&mut doctor, seconds(10));
    doctor.assert_whole(0..5);
}

#[test]
fn items_given_under_an_older_description_are_found_after_many_more() {
    let mut city = City::with_ambulance(|_| {});
    let mut doctor = city.open("hospital", "", r#"<producer topic="run/0" wait="true"/>"#);
    city.cut("amb");
    for run in 0..6 {
        city.announce("amb", "logger", offer(&format!("run/{run}")));
        city.publish("amb", "logger", run * 5..run * 5 + 5);
    }
    city.run_for(seconds(6));
    city.heal("amb");
    city.consume(&mut doctor, seconds(5));
    doctor.assert_whole(0..5);
}

#[test]
fn a_producer_that_came_and_was_forgotten_while_the_consumer_was_away_leaves_a_gap() {
    for was_off in [true, false] {
        let mut city = City::with_ambulance(|settings| settings.retain = seconds(30));
        city.edge("phone", "hospital");
        let mut doctor = city.open("phone", "", VITALS);
        if was_off {
            city.stop("phone")
        } else {
            city.cut("phone")
        }
        city.run_for(seconds(10));
        city.announce("amb", "ecg", offer("vitals"));
        city.publish("amb", "ecg", 0..5);
        city.end("amb", "ecg");
        city.run_for(seconds(60));
        if was_off {
            city.restart("phone")
        } else {
            city.heal("phone")
        }
        city.consume(&mut doctor, seconds(10));
        assert_eq!((doctor.gaps(), &doctor.lines[0]["producer"]), (vec![(Some(5), "expired")], &"amb/ecg".into()));
        city.time_until(|city| city.view(&doctor).links.len() == 1);
    }
}

#[test]
fn a_producer_that_came_and_went_while_a_core_was_off_is_unlisted_but_still_leaves_a_gap() {
    let mut city = City::with_ambulance(|settings| settings.retain = seconds(5));
    city.core("clinic", "hospital");
    let mut doctor = city.open("clinic", "", VITALS);
    city.stop("clinic");
    city.announce("amb", "ecg", offer("vitals"));
    city.publish("amb", "ecg", 0..5);
    city.end("amb", "ecg");
    city.run_for(seconds(60));
    city.restart("hospital");
    city.run_for(seconds(60));
    assert_eq!(city.services("hospital", "vitals"), [("amb/oximeter".to_owned(), true)]);
    city.restart("clinic");
    city.consume(&mut doctor, seconds(90));
    assert_eq!((doctor.gaps(), city.view(&doctor).links.len()), (vec![(Some(5), "expired")], 1));
}

#[test]
fn a_manager_that_restarts_with_its_clock_set_back_misses_nothing_of_a_producer_that_came_meanwhile() {
    for step in [-20_000 * 86_400, -3600, -30] {
        let mut city = City::with_ambulance(|_| {});
        city.edge("phone", "hospital");
        let mut doctor = city.open("phone", "", VITALS);
        city.kill("phone");
        city.announce("amb", "ecg", offer("vitals"));
        city.run_for(seconds(1));
        city.publish("amb", "ecg", 0..5);
        city.run_for(seconds(60));
        city.host("phone").wall_error = step * 1_000_000;
        city.restart("phone");
        city.consume(&mut doctor, seconds(5));
        doctor.assert_whole(0..5);
    }
}
