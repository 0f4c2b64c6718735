//! What a core keeps for others.

use hourglass_model::WhenFull;
use hourglass_provider::Settings;

use crate::city::*;

/// Such a source frees what its relay holds.
fn drops_oldest(settings: &mut Settings) {
    (settings.buffer_limit, settings.when_full) = (512 << 10, WhenFull::DropOldest);
}

#[test]
fn a_producer_that_retires_behind_a_relay_gives_no_false_gap() {
    let mut city = City::with_ambulance(|settings| settings.retain = seconds(30));
    city.edge("phone", "hospital");
    let mut doctor = city.open("phone", "", VITALS);
    city.publish("amb", "oximeter", 0..5);
    city.end("amb", "oximeter");
    city.consume(&mut doctor, seconds(2));
    city.cut("phone");
    city.run_for(seconds(60));
    city.restart("amb");
    city.run_for(seconds(5));
    city.heal("phone");
    city.consume(&mut doctor, seconds(10));
    doctor.assert_whole(0..5);
}

#[test]
fn what_a_relay_holds_is_delivered_though_its_source_was_wiped() {
    let mut city = City::with_ambulance(|_| {});
    city.edge("phone", "hospital");
    let mut doctor = city.open("phone", "", VITALS);
    city.cut("phone");
    city.publish("amb", "oximeter", 0..5);
    city.run_for(seconds(6));
    assert_eq!(city.status("amb").backlog_items, 0);
    city.edge("amb", "hospital");
    city.announce("amb", "oximeter", offer("vitals"));
    city.publish("amb", "oximeter", 5..10);
    city.heal("phone");
    city.consume(&mut doctor, seconds(10));
    assert_eq!(doctor.numbers(), Vec::from_iter(0..10));
}

#[test]
fn what_a_filter_dropped_behind_a_relay_is_no_gap() {
    let mut city = City::with_ambulance(drops_oldest);
    city.edge("phone", "hospital");
    let mut doctor = city.open("phone", "", &format!(r#"<filter where="n &lt; 5">{VITALS}</filter>"#));
    city.cut("phone");
    for batch in 0..100 {
        city.publish("amb", "oximeter", batch * 100..batch * 100 + 100);
        city.run_for(millis(100));
    }
    city.cut("amb");
    city.run_for(seconds(6));
    city.heal("amb");
    city.run_for(seconds(3));
    city.heal("phone");
    city.consume(&mut doctor, seconds(5));
    doctor.assert_whole(0..5);
}

#[test]
fn a_relay_that_was_left_behind_does_not_take_the_flow_from_the_present_one() {
    let mut city = City::founded(1, drops_oldest);
    city.core("old", "hospital");
    city.edge("phone", "old");
    city.core("new", "hospital");
    city.announce("hospital", "oximeter", offer("vitals"));
    let mut doctor = city.open("phone", "", VITALS);
    city.publish("hospital", "oximeter", 0..100);
    city.consume(&mut doctor, seconds(1));
    city.kill("old");
    city.kill("hospital");
    city.run_for(seconds(6));
    city.restart("hospital");
    city.run_for(seconds(3));
    assert!(city.is_connected("phone", "new"));
    city.cut("phone");
    for batch in 1..100 {
        city.publish("hospital", "oximeter", batch * 100..batch * 100 + 100);
        city.run_for(millis(100));
    }
    city.restart("old");
    city.run_for(seconds(5));
    city.heal("phone");
    city.consume(&mut doctor, seconds(5));
    doctor.assert_whole(0..10_000);
}

#[test]
fn a_relays_copy_gives_way_to_the_cores_own_producer() {
    let mut city = City::founded(1, |settings| settings.buffer_limit = 512 << 10);
    city.edge("amb", "hospital");
    city.edge("phone", "hospital");
    city.announce("amb", "oximeter", offer("vitals"));
    city.announce("hospital", "door", offer("doors"));
    let (_away, mut guard) =
        (city.open("phone", "", VITALS), city.open("hospital", "", r#"<producer topic="doors"/>"#));
    city.cut("phone");
    city.publish("amb", "oximeter", 0..20_000);
    city.run_for(seconds(10));
    city.publish("hospital", "door", 0..10);
    city.consume(&mut guard, seconds(1));
    guard.assert_whole(0..10);
}

#[test]
fn a_restored_relay_and_a_restored_manager_lose_nothing() {
    for host in ["hospital", "phone"] {
        let mut city = City::with_ambulance(|_| {});
        city.edge("phone", "hospital");
        let mut doctor = city.open("phone", "", VITALS);
        city.publish("amb", "oximeter", 0..5);
        city.run_for(seconds(1));
        city.stop(host);
        let backup = city.host(host).disk.backup();
        city.restart(host);
        city.publish("amb", "oximeter", 5..10);
        city.run_for(seconds(3));
        city.host(host).disk = backup;
        city.restart(host);
        city.publish("amb", "oximeter", 10..15);
        city.consume(&mut doctor, seconds(5));
        // A restored edge may have had a producer of its own, of which no trace is left.
        let gaps = Vec::from_iter((host == "phone").then_some((None, "wiped or restored")));
        assert_eq!((doctor.numbers(), doctor.gaps()), (Vec::from_iter(0..15), gaps));
    }
}

#[test]
fn a_gap_that_swallows_an_earlier_gap_does_not_undercount() {
    let mut city = City::with_ambulance(|_| {});
    city.edge("phone", "hospital");
    let input = format!(r#"<store topic="kept" at="hospital">{VITALS}</store>"#);
    let mut doctor = city.open("phone", r#"delivery="best-effort""#, &input);
    city.cut("phone");
    city.cut("amb");
    city.publish("amb", "oximeter", 0..100);
    city.run_for(seconds(6));
    city.heal("amb");
    city.run_for(seconds(6));
    city.heal("phone");
    city.consume(&mut doctor, seconds(3));
    let lost: Option<u64> = doctor.gaps().iter().map(|(lost, _)| *lost).sum();
    assert!(lost.is_none_or(|lost| lost == 100), "{:?}", doctor.gaps());
}

#[test]
fn two_edges_that_are_never_on_at_once_still_exchange_items() {
    let mut city = City::with_ambulance(|_| {});
    city.edge("phone", "hospital");
    city.stop("amb");
    city.run_for(seconds(1));
    let mut doctor = city.open("phone", r#"notify="true""#, ANY_VITALS);
    for round in 0..3 {
        city.stop("phone");
        city.restart("amb");
        city.publish("amb", "oximeter", round * 10..round * 10 + 10);
        city.run_for(seconds(2));
        city.stop("amb");
        city.restart("phone");
        city.consume(&mut doctor, seconds(2));
        doctor.assert_whole(0..round * 10 + 10);
    }
    assert_eq!(doctor.notices(), ["joined", "disconnected"]);
}
