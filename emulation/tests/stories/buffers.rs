//! What happens at the buffer limit.

use hourglass_model::items::ItemsBuilder;
use hourglass_model::{PayloadKind, WhenFull};
use hourglass_provider::Role;
use hourglass_provider::api::ProblemKind;

use crate::city::*;
use crate::triage::{THROUGH_TRIAGE, pass_on, triage};

const LIMIT: u64 = 512 << 10;

/// Publishes in hundreds from `start`, and gives the number at which it was refused.
fn fill(city: &mut City, host: &str, start: u64) -> u64 {
    let is_refused = |n: &u64| {
        city.try_publish(host, "oximeter", *n..n + 100).is_err_and(|problem| problem.kind == ProblemKind::Full)
    };
    (start..100_000).step_by(100).find(is_refused).expect("the buffer never filled")
}

#[test]
fn a_full_edge_refuses_names_the_circuit_and_still_restarts_and_drains() {
    let mut city = City::with_ambulance(|settings| settings.buffer_limit = LIMIT);
    let mut doctor = city.open("hospital", "", VITALS);
    city.cut("amb");
    let accepted = fill(&mut city, "amb", 0);
    let status = city.status("amb");
    assert!((LIMIT / 8 * 7..=LIMIT / 16 * 15).contains(&status.buffer.used_bytes));
    assert!(status.warnings.iter().any(|warning| warning.contains(&doctor.id)), "{:?}", status.warnings);

    city.host("amb").settings.buffer_limit = LIMIT / 2;
    city.restart("amb");
    assert_eq!(fill(&mut city, "amb", accepted), accepted);
    city.heal("amb");
    city.consume(&mut doctor, seconds(6));
    city.publish("amb", "oximeter", accepted..accepted + 100);
    city.consume(&mut doctor, seconds(1));
    doctor.assert_whole(0..accepted + 100);
}

#[test]
fn drop_oldest_keeps_the_newest_and_counts_the_rest() {
    let mut city =
        City::with_ambulance(|settings| (settings.buffer_limit, settings.when_full) = (LIMIT, WhenFull::DropOldest));
    let mut doctor = city.open("hospital", "", VITALS);
    city.cut("amb");
    (0..200).for_each(|batch| city.publish("amb", "oximeter", batch * 100..batch * 100 + 100));
    city.run_for(seconds(5));
    city.restart("amb");
    city.heal("amb");
    city.consume(&mut doctor, seconds(3));
    let kept = doctor.numbers().len() as u64;
    assert!(kept > 4000);
    assert_eq!(
        (doctor.numbers(), doctor.gaps()),
        (Vec::from_iter(20_000 - kept..20_000), vec![(Some(20_000 - kept), "buffer full")])
    );
}

#[test]
fn delivered_items_are_freed_first_even_behind_some_that_no_circuit_has_taken() {
    let mut city = City::with_ambulance(|settings| settings.buffer_limit = LIMIT);
    city.publish("amb", "oximeter", 0..10);
    let mut doctor = city.open("hospital", "", VITALS);
    for batch in 0..200 {
        city.publish("amb", "oximeter", 10 + batch * 100..110 + batch * 100);
        city.run_for(millis(20));
    }
    city.read(&mut doctor);
    doctor.assert_whole(10..20_010);

    let mut replay = city.open("hospital", r#"from="start""#, VITALS);
    city.consume(&mut replay, seconds(1));
    assert_eq!(replay.numbers()[..10], Vec::from_iter(0..10));
    assert_eq!(
        replay.gaps().iter().map(|(lost, _)| lost.unwrap()).sum::<u64>() + replay.numbers().len() as u64,
        20_010
    );
}

#[test]
fn a_full_provider_still_delivers_to_its_own_consumer() {
    let mut city = City::founded(1, |settings| settings.buffer_limit = LIMIT);
    city.announce("hospital", "oximeter", offer("vitals"));
    let accepted = fill(&mut city, "hospital", 0);
    let mut doctor = city.open("hospital", r#"from="start""#, VITALS);
    city.run_for(seconds(2));
    city.read(&mut doctor);
    doctor.assert_whole(0..accepted);
    city.acknowledge(&doctor).unwrap();
    city.publish("hospital", "oximeter", accepted..accepted + 100);
}

#[test]
fn a_buffer_element_has_a_limit_of_its_own() {
    let mut city = City::with_ambulance(|_| {});
    let mut recent =
        city.open("hospital", "", &format!(r#"<buffer limit="64KiB" when-full="drop-oldest">{VITALS}</buffer>"#));
    let mut all = city.open("hospital", "", &format!(r#"<buffer limit="256KiB">{VITALS}</buffer>"#));
    city.cut("amb");
    let accepted = fill(&mut city, "amb", 0);
    assert!((2000..3000).contains(&accepted));
    assert!(city.status("amb").warnings.iter().any(|warning| warning.contains(&all.id)));
    city.run_for(seconds(5));
    city.heal("amb");
    city.consume(&mut all, seconds(2));
    city.read(&mut recent);
    all.assert_whole(0..accepted);
    let kept = recent.numbers().len() as u64;
    assert!((500..800).contains(&kept));
    assert_eq!(recent.gaps(), [(Some(accepted - kept), "buffer full")]);
}

#[test]
fn an_item_that_the_consumers_provider_cannot_take_is_a_gap_and_blocks_nothing() {
    let mut city = City::with_ambulance(|_| {});
    city.join("phone", Role::Edge, "hospital", |settings| settings.max_item_bytes = 1000);
    let mut doctor = city.open("phone", "", VITALS);
    let mut builder = ItemsBuilder::default();
    for payload in [r#"{"n":0}"#, &format!(r#"{{"n":1,"image":"{}"}}"#, "x".repeat(1000)), r#"{"n":2}"#] {
        builder.push(PayloadKind::Json, None, payload.as_bytes());
    }
    city.must("amb", accept("oximeter", builder.finish()));
    city.consume(&mut doctor, seconds(1));
    assert_eq!((doctor.numbers(), doctor.gaps()), (vec![0, 2], vec![(Some(1), "item too large")]));
}

#[test]
fn a_pinned_buffer_that_drops_the_oldest_drops_nothing_while_it_is_far_from_full() {
    let mut city = City::with_ambulance(|_| {});
    city.edge("phone", "hospital");
    let input = format!(r#"<buffer at="hospital" limit="1MiB" when-full="drop-oldest">{VITALS}</buffer>"#);
    let mut doctor = city.open("phone", "", &input);
    for n in 0..10 {
        city.publish("amb", "oximeter", n..n + 1);
        city.consume(&mut doctor, millis(500));
    }
    doctor.assert_whole(0..10);
}

#[test]
fn a_full_provider_drains_through_a_stage_of_its_own() {
    for stage in [r#"<filter at="hospital" where="n >= 0">@</filter>"#, THROUGH_TRIAGE] {
        let mut city = City::founded(1, |settings| settings.buffer_limit = 512 << 10);
        city.announce("hospital", "oximeter", offer("vitals"));
        city.announce("hospital", "triage", triage());
        let full = (0..).step_by(100).find(|n| city.try_publish("hospital", "oximeter", *n..n + 100).is_err()).unwrap();
        let mut doctor = city.open("hospital", r#"from="start""#, &stage.replace('@', VITALS));
        for _ in 0..50 {
            pass_on(&mut city, "hospital").unwrap();
            city.consume(&mut doctor, millis(300));
        }
        assert_eq!((doctor.numbers().len() as u64, doctor.gaps()), (full, vec![]), "{stage}");
    }
}
