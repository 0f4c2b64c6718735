//! A source keeps every item until it is delivered, whatever becomes of the relays and however long that takes.

use hourglass_emulation::network::Way;
use hourglass_model::WhenFull;
use hourglass_provider::{Role, Settings};

use crate::city::*;

const LIMIT: u64 = 512 << 10;

/// The consumer's core `clinic` is off, and `amb` has offered 20,000 readings by way of its home `hospital`. Also returns
/// how many of them were accepted.
fn behind_a_relay(when_full: WhenFull) -> (City, Consumer, u64) {
    let mut city = City::with_ambulance(|settings| (settings.buffer_limit, settings.when_full) = (LIMIT, when_full));
    city.core("clinic", "hospital");
    let doctor = city.open("clinic", "", VITALS);
    city.stop("clinic");
    let mut accepted = 0;
    while accepted < 20_000 && city.try_publish("amb", "oximeter", accepted..accepted + 100).is_ok() {
        accepted += 100;
        city.run_for(millis(100));
    }
    city.run_for(seconds(2));
    (city, doctor, accepted)
}

fn move_edge_to_the_clinic(city: &mut City) {
    let (up, down) = Way::of(city.id("amb"), Some(city.id("hospital")));
    city.cut_way(up);
    city.cut_way(down);
    city.restart("clinic");
    city.time_until(|city| city.is_connected("amb", "clinic"));
}

#[test]
fn a_full_edge_that_loses_sight_of_its_relay_loses_nothing() {
    let (mut city, mut doctor, accepted) = behind_a_relay(WhenFull::Refuse);
    city.kill("hospital");
    move_edge_to_the_clinic(&mut city);
    city.consume(&mut doctor, seconds(10));
    doctor.assert_whole(0..accepted);
    assert!(accepted > 4000);
}

/// Release 0.1.0 freed what a relay held under `refuse` too, and left the same records as `drop-oldest` does.
#[test]
fn what_only_a_relay_has_is_fetched_from_it_though_the_flow_now_goes_another_way() {
    for is_relay_away in [false, true] {
        let (mut city, mut doctor, accepted) = behind_a_relay(WhenFull::DropOldest);
        assert_eq!(accepted, 20_000);
        city.host("amb").settings.when_full = WhenFull::Refuse;
        city.restart("amb");
        city.restart("hospital");
        city.run_for(seconds(5));
        if is_relay_away {
            city.stop("hospital");
        }
        move_edge_to_the_clinic(&mut city);
        if is_relay_away {
            city.consume(&mut doctor, seconds(60));
            city.restart("hospital");
        }
        city.consume(&mut doctor, seconds(20));
        city.publish("amb", "oximeter", accepted..accepted + 1);
        city.consume(&mut doctor, seconds(1));
        doctor.assert_whole(0..accepted + 1);
        city.time_until(|city| city.status("hospital").buffer.used_bytes == 0);
    }
}

#[test]
fn a_relays_cache_gives_way_to_a_lone_producer_of_the_core_itself() {
    let mut city = City::founded(1, |settings| settings.buffer_limit = LIMIT);
    city.edge("amb", "hospital");
    city.edge("phone", "hospital");
    city.announce("amb", "oximeter", offer("vitals"));
    city.announce("hospital", "door", offer("doors"));
    let mut doctor = city.open("phone", "", VITALS);
    city.cut("phone");
    for first in (0..10_000).step_by(100) {
        city.publish("amb", "oximeter", first..first + 100);
        city.run_for(millis(100));
    }
    assert!(city.status("hospital").buffer.used_bytes > LIMIT / 3);
    (0..4000).step_by(100).for_each(|first| city.publish("hospital", "door", first..first + 100));
    city.heal("phone");
    city.receive(&mut doctor, 10_000, seconds(60));
    doctor.assert_whole(0..10_000);
}

#[test]
fn an_outage_longer_than_retention_and_grace_together_loses_nothing() {
    let brief = |settings: &mut Settings| (settings.retain, settings.max_disconnect) = (seconds(5), Some(seconds(10)));
    for away in ["amb", "phone"] {
        let mut city = City::founded(1, brief);
        city.join("amb", Role::Edge, "hospital", brief);
        city.join("phone", Role::Edge, "hospital", brief);
        city.announce("amb", "oximeter", offer("vitals"));
        let mut doctor = city.open("phone", "", VITALS);
        city.cut(away);
        city.publish("amb", "oximeter", 0..10);
        city.run_for(seconds(300));
        city.heal(away);
        city.consume(&mut doctor, seconds(10));
        doctor.assert_whole(0..10);
    }
}

#[test]
fn what_was_owed_to_a_dead_core_is_kept_for_its_replacement() {
    let mut city = City::with_ambulance(|settings| (settings.retain, settings.buffer_limit) = (seconds(5), LIMIT));
    city.core("clinic", "hospital");
    city.open("clinic", "", VITALS);
    city.kill("clinic");
    let is_refused = |city: &mut City, first: u64| city.try_publish("amb", "oximeter", first..first + 100).is_err();
    let accepted = (0..).step_by(100).find(|first| is_refused(&mut city, *first)).unwrap();
    city.run_for(seconds(60));
    city.core("clinic", "hospital");
    city.run_for(seconds(60));
    assert!(is_refused(&mut city, accepted), "not even the need for room frees them");
    let mut doctor = city.open("clinic", r#"from="start""#, VITALS);
    city.consume(&mut doctor, seconds(5));
    city.publish("amb", "oximeter", accepted..accepted + 100);
    city.consume(&mut doctor, seconds(2));
    doctor.assert_whole(0..accepted + 100);
}

#[test]
fn a_standing_circuit_of_a_replaced_core_goes_on_where_the_old_one_was_after_a_gap() {
    // Before the edge has heard that the old circuit is gone, and after.
    for pause in [0, 120] {
        let mut city = City::with_ambulance(|settings| settings.retain = seconds(5));
        city.core("clinic", "hospital");
        let open = |city: &mut City, name| {
            city.try_open("clinic", Some(name), &hcdl("", r#"<producer topic="vitals" wait="true"/>"#)).unwrap()
        };
        let mut old = open(&mut city, "pager");
        city.publish("amb", "oximeter", 0..10);
        city.consume(&mut old, seconds(5));
        city.kill("clinic");
        city.publish("amb", "oximeter", 10..20);
        city.run_for(seconds(60));
        city.core("clinic", "hospital");
        city.run_for(seconds(pause));
        let (mut pager, mut other) = (open(&mut city, "pager"), open(&mut city, "other"));
        city.publish("amb", "oximeter", 20..30);
        city.consume(&mut pager, seconds(5));
        city.consume(&mut other, seconds(1));
        assert_eq!((pager.gaps(), pager.numbers()), (vec![(None, "wiped or restored")], Vec::from_iter(10..30)));
        assert_eq!(other.numbers(), Vec::from_iter(20..30));
    }
}
