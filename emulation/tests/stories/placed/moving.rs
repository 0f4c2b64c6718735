//! Moving operators while they run.

use hourglass_provider::api::{ProblemKind, Request};
use hourglass_storage::memory_disk::MemoryDisk;

use super::*;

#[test]
fn a_module_tours_the_network_under_load_and_its_output_does_not_show_it() {
    for (module, config) in [(TALLY.to_owned(), "512"), (stateless(), "")] {
        let mut city = City::with_three_cores(|_| {});
        city.edge("phone", "west");
        let mut phone = city.run_module("phone", &module, &format!(r#"config="{config}" at="amb""#));
        let mut count = 0;
        for to in ["east", "hospital", "phone", "amb", "west", "east"] {
            let asked = city.request("phone", move_request(&phone, "op", to));
            city.time_until(|city| {
                city.publish("amb", "oximeter", count..count + 5);
                count += 5;
                city.take_reply(asked).map(Result::unwrap).is_some()
            });
            assert_eq!(city.place_of(&phone, "op"), (to.to_owned(), "it was moved there, and is pinned".to_owned()));
        }
        city.receive(&mut phone, count, seconds(5));
        assert!(phone.outputs() == undisturbed(&module, config, 0..count) && phone.notices().is_empty());
        assert!(phone.lines.iter().map(|line| line["seq"].as_u64().unwrap()).eq(1..=count));
        assert!(phone.lines.iter().all(|line| line["producer"] == phone.lines[0]["producer"]));
        assert_eq!(city.copies(), ["east"]);
    }
}

#[test]
fn a_crash_or_a_partition_of_anyone_at_any_step_leaves_one_copy_and_the_same_output() {
    let (expected, mut outcomes) = (undisturbed(TALLY, "64", 0..400), std::collections::BTreeSet::new());
    for (victim, is_crash) in ["hospital", "east", "west", "amb"].into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let mut city = City::with_three_cores(|_| {});
        let (mut ward, mut count) = (city.run_module("hospital", TALLY, r#"config="64" at="east""#), 0);
        for after in (0..100).step_by(5) {
            let to = if city.host_of(&ward) == "east" { "west" } else { "east" };
            city.request("hospital", move_request(&ward, "op", to));
            city.request("amb", accept("oximeter", readings(count..count + 10)));
            city.run_for(millis(after.max(3)));
            if is_crash {
                city.cut_power(victim)
            } else {
                city.cut(victim)
            }
            city.run_for(seconds(if after % 10 == 0 { 1 } else { 20 }));
            if is_crash {
                city.restart(victim)
            } else {
                city.heal(victim)
            }
            city.publish("amb", "oximeter", count + 10..count + 20);
            count += 20;
            city.receive(&mut ward, count, seconds(60));
            city.run_for(seconds(20));
            city.time_until(|city| city.copies() == [city.host_of(&ward)]);
            outcomes.insert(city.host_of(&ward) == to);
            assert!(ward.outputs() == expected[..count as usize], "{victim} {is_crash} after {after} ms");
        }
        assert_eq!(ward.notices(), [""; 0]);
    }
    assert_eq!(outcomes.len(), 2, "some moves are made, and some called off");
}

#[test]
fn an_old_host_that_comes_back_from_a_backup_does_not_count() {
    let mut city = City::with_three_cores(|_| {});
    let mut ward = city.run_module("hospital", TALLY, r#"at="east""#);
    city.publish("amb", "oximeter", 0..10);
    city.receive(&mut ward, 10, seconds(5));
    let backup = city.host("east").disk.backup();
    city.move_to(&ward, "op", "west").unwrap();
    city.publish("amb", "oximeter", 10..20);
    city.kill("east");
    city.host("east").disk = backup;
    city.restart("east");
    city.run_for(seconds(10));
    city.time_until(|city| city.copies() == ["west"]);
    city.publish("amb", "oximeter", 20..30);
    city.consume(&mut ward, seconds(5));
    assert_eq!((ward.outputs(), ward.notices()), (undisturbed(TALLY, "", 0..30), vec![]));
}

/// The module moves from `east` to `west` after the backup, and works on while its manager is down.
fn move_after_a_backup() -> (City, Consumer, MemoryDisk) {
    let mut city = City::with_three_cores(|_| {});
    let mut ward = city.run_module("hospital", TALLY, r#"at="east""#);
    city.publish("amb", "oximeter", 0..10);
    city.receive(&mut ward, 10, seconds(5));
    let backup = city.host("hospital").disk.backup();
    city.move_to(&ward, "op", "west").unwrap();
    city.kill("hospital");
    city.publish("amb", "oximeter", 10..20);
    city.run_for(seconds(20));
    (city, ward, backup)
}

#[test]
fn a_manager_that_is_restored_to_before_a_move_finds_the_module_with_its_state() {
    let (mut city, mut ward, backup) = move_after_a_backup();
    city.host("hospital").disk = backup;
    city.restart("hospital");
    city.run_for(seconds(10));
    city.publish("amb", "oximeter", 20..30);
    city.consume(&mut ward, seconds(5));
    assert_eq!(ward.outputs(), undisturbed(TALLY, "", 0..30));
}

/// `west` is switched off for ten minutes while the manager is restored.
fn restore_while_the_new_host_is_off() -> (City, Consumer) {
    let (mut city, mut ward, backup) = move_after_a_backup();
    city.kill("west");
    city.host("hospital").disk = backup;
    city.restart("hospital");
    city.publish("amb", "oximeter", 20..30);
    city.consume(&mut ward, seconds(600));
    let warnings = city.view(&ward).managed.unwrap().warnings;
    assert!(warnings.iter().any(|it| it.contains("had moved to `west`")), "{warnings:?}");
    (city, ward)
}

#[test]
fn a_restored_manager_waits_for_the_host_of_a_move_that_it_has_forgotten() {
    let (mut city, mut ward) = restore_while_the_new_host_is_off();
    city.restart("west");
    city.consume(&mut ward, seconds(30));
    assert_eq!(ward.outputs(), undisturbed(TALLY, "", 0..30));
}

#[test]
fn a_restored_manager_starts_the_module_afresh_once_that_host_is_revoked() {
    let (mut city, mut ward) = restore_while_the_new_host_is_off();
    city.must("hospital", Request::Revoke { name: "west".parse().unwrap() });
    city.consume(&mut ward, seconds(30));
    assert!(ward.outputs().len() >= 20 && ward.gaps().contains(&(None, "wiped or restored")), "{:?}", ward.lines);
}

#[test]
fn a_manager_that_is_restored_to_before_a_filter_moved_has_its_lines_again_or_a_gap_of_unknown_size() {
    for published_after_the_move in [0, 5] {
        let mut city = City::with_three_cores(|_| {});
        let mut ward = city.open("hospital", "", &format!(r#"<filter id="op" where="n >= 0">{VITALS}</filter>"#));
        city.publish("amb", "oximeter", 0..10);
        city.consume(&mut ward, seconds(2));
        let backup = city.host("hospital").disk.backup();
        city.publish("amb", "oximeter", 10..110);
        city.run_for(seconds(3));
        city.move_to(&ward, "op", "west").unwrap();
        let restored_at = 110 + published_after_the_move;
        (110..restored_at).for_each(|n| city.publish("amb", "oximeter", n..n + 1));
        city.run_for(seconds(3));
        city.stop("hospital");
        city.host("hospital").disk = backup;
        city.restart("hospital");
        city.run_for(seconds(2));
        city.publish("amb", "oximeter", restored_at..130);
        city.consume(&mut ward, seconds(70));
        assert!(ward.numbers().ends_with(&Vec::from_iter(restored_at..130)), "{:?}", ward.numbers());
        assert!(ward.numbers().len() == 130 || ward.gaps().contains(&(None, "wiped or restored")), "{:?}", ward.gaps());
    }
}

#[test]
fn a_filter_moves_from_its_producers_and_on() {
    let mut city = City::with_three_cores(|_| {});
    let mut ward = city.open("hospital", "", &format!(r#"<filter id="op" where="n % 2 = 0">{VITALS}</filter>"#));
    for (round, to) in (0..).zip(["east", "west", "amb", "hospital"]) {
        city.publish("amb", "oximeter", round * 10..round * 10 + 10);
        city.move_to(&ward, "op", to).unwrap();
        assert_eq!(city.host_of(&ward), to);
    }
    city.publish("amb", "oximeter", 40..50);
    city.consume(&mut ward, seconds(2));
    assert_eq!((ward.numbers(), ward.notices()), (Vec::from_iter((0..50).step_by(2)), vec![]));
    assert!(ward.lines.iter().all(|line| line["producer"] == "amb/oximeter"));
}

#[test]
fn a_move_that_cannot_be_made_says_why_and_harms_nothing() {
    let mut city = City::with_three_cores(|_| {});
    city.reconfigure("west", |settings| settings.hosting.wasm_memory = 128 << 10);
    let element = city.element("hospital", TALLY, r#"config="256" at="amb""#, VITALS);
    let mut ward = city.open("hospital", "", &format!(r#"<store id="kept" topic="kept">{element}</store>"#));
    city.publish("amb", "oximeter", 0..10);
    city.receive(&mut ward, 10, seconds(5));
    city.kill("east");
    for (operator, to, kind, cause) in [
        ("po", "west", ProblemKind::NotFound, "no operator `po`"),
        ("op", "north", ProblemKind::NotFound, "no member"),
        ("kept", "west", ProblemKind::Conflict, "a store"),
        ("op", "west", ProblemKind::Conflict, "--max-wasm-memory"),
        ("op", "east", ProblemKind::Unavailable, "stays at `amb`"),
    ] {
        let refusal = city.move_to(&ward, operator, to).unwrap_err();
        assert!(refusal.kind == kind && refusal.detail.contains(cause), "{refusal:?}");
    }
    city.publish("amb", "oximeter", 10..20);
    city.receive(&mut ward, 20, seconds(5));
    assert_eq!(ward.outputs(), undisturbed(TALLY, "256", 0..20));
}

#[test]
fn a_drained_provider_is_emptied_takes_nothing_new_and_gets_its_pins_back() {
    let mut city = City::with_three_cores(|_| {});
    let mut consumers = ["hospital", "west"].map(|host| city.run_module(host, TALLY, r#"at="east""#));
    city.publish("amb", "oximeter", 0..10);
    city.time_until(|city| city.drain("east", true).remaining == 0);
    assert_eq!(city.place_of(&consumers[0], "op").1, "`east` is drained");
    city.stop("east");
    city.publish("amb", "oximeter", 10..20);
    consumers.iter_mut().for_each(|consumer| city.receive(consumer, 20, seconds(5)));

    city.restart("east");
    city.run_for(seconds(5));
    assert!(city.status("east").warnings.iter().any(|warning| warning.contains("--undo")));
    assert!(city.try_module("hospital", TALLY, r#"at="east""#).err().unwrap().detail.contains("drained"));
    city.drain("east", false);
    city.time_until(|city| city.copies() == ["east", "east"]);
    city.publish("amb", "oximeter", 20..30);
    for consumer in &mut consumers {
        city.receive(consumer, 30, seconds(5));
        assert_eq!(consumer.outputs(), undisturbed(TALLY, "", 0..30));
    }
}

#[test]
fn a_host_that_is_short_of_memory_sheds_its_largest_operator_for_good() {
    let mut city = City::with_three_cores(|_| {});
    city.reconfigure("amb", |settings| settings.hosting.operator_memory = 512 << 10);
    let (mut large, small) = (city.run_module("east", TALLY, r#"config="640""#), city.run_module("east", TALLY, ""));
    assert_eq!([city.host_of(&large), city.host_of(&small)], ["amb", "amb"]);
    city.publish("amb", "oximeter", 0..20);
    city.time_until(|city| city.host_of(&large) != "amb");
    let refuge = city.place_of(&large, "op");
    assert_eq!((refuge.1.as_str(), city.host_of(&small).as_str()), ("`amb` is short of memory", "amb"));
    city.run_for(seconds(3600));
    city.publish("amb", "oximeter", 20..30);
    city.receive(&mut large, 30, seconds(5));
    assert_eq!((large.outputs(), city.place_of(&large, "op")), (undisturbed(TALLY, "640", 0..30), refuge));
}

#[test]
fn an_operator_moves_to_a_place_that_stays_better_and_does_not_follow_every_change() {
    let mut city = City::with_three_cores(|_| {});
    ["amb", "hospital"].into_iter().for_each(|host| city.reconfigure(host, |it| it.hosting.max_operators = 0));
    let favour = |city: &mut City, near: &str, minutes: u64| {
        ["east", "west"].into_iter().for_each(|host| city.delay(host, if host == near { 2 } else { 60 }));
        city.run_for(seconds(60 * minutes));
    };
    favour(&mut city, "east", 1);
    let mut ward = city.run_module("hospital", TALLY, "");
    city.publish("amb", "oximeter", 0..10);
    for _ in 0..4 {
        for (near, minutes) in [("west", 1), ("east", 2)] {
            favour(&mut city, near, minutes);
            assert_eq!(city.host_of(&ward), "east");
        }
    }
    favour(&mut city, "west", 5);
    assert_eq!(city.host_of(&ward), "west");
    favour(&mut city, "east", 6);
    assert_eq!(city.host_of(&ward), "west", "it has only just moved");
    favour(&mut city, "east", 6);
    assert_eq!(city.host_of(&ward), "east");

    city.cut("east");
    city.publish("amb", "oximeter", 10..20);
    city.run_for(seconds(3600));
    assert_eq!(city.host_of(&ward), "east", "an outage is met by buffering");
    city.heal("east");
    city.receive(&mut ward, 20, seconds(60));
    assert_eq!(ward.outputs(), undisturbed(TALLY, "", 0..20));
}

#[test]
fn what_a_module_gives_at_its_new_host_is_kept_until_the_next_provider_asks() {
    for after in (30..70).step_by(4) {
        let mut city = City::with_three_cores(|settings| settings.retain = seconds(1));
        let element = city.element("hospital", TALLY, r#"at="amb""#, VITALS);
        let mut ward = city.open("hospital", "", &format!(r#"<filter where="n &gt;= 0" at="west">{element}</filter>"#));
        city.request("hospital", move_request(&ward, "op", "east"));
        city.run_for(millis(after));
        city.kill("west");
        city.publish("amb", "oximeter", 0..10);
        city.run_for(seconds(10));
        city.restart("west");
        city.consume(&mut ward, seconds(5));
        assert_eq!((ward.outputs(), ward.notices()), (undisturbed(TALLY, "", 0..10), vec![]), "after {after} ms");
    }
}

#[test]
fn a_move_that_fails_names_its_operator_by_the_id_that_was_asked_for() {
    let mut city = City::with_three_cores(|_| {});
    let module = city.element("hospital", TALLY, r#"at="amb""#, VITALS).replace(r#"id="op""#, "");
    let ward =
        city.open("hospital", "", &format!(r#"<filter id="even" where="n % 2 = 0" at="west">{module}</filter>"#));
    city.kill("east");
    for (operator, stays) in [("wasm-1", "`wasm-1` stays at `amb`"), ("even", "the `filter` `even` stays at `west`")] {
        let refusal = city.move_to(&ward, operator, "east").unwrap_err();
        assert!(refusal.detail.contains(stays), "{refusal:?}");
    }
}

#[test]
fn a_circuit_whose_operator_was_at_a_revoked_provider_says_so_for_as_long_as_it_lasts() {
    let mut city = City::with_three_cores(|_| {});
    let ward = city.run_module("hospital", TALLY, r#"at="east""#);
    let is_stranded = |warning: &String| warning.contains("at `east`, which was revoked");
    city.kill("east");
    city.run_for(seconds(10));
    assert!(!city.status("hospital").warnings.iter().any(is_stranded), "it may yet come back");

    city.must("hospital", Request::Revoke { name: "east".parse().unwrap() });
    city.run_for(seconds(10));
    let warnings = city.view(&ward).managed.unwrap().warnings;
    assert!(warnings.iter().any(|it| is_stranded(it) && it.contains("`op`")), "{warnings:?}");
    assert!(city.status("hospital").warnings.iter().any(|it| is_stranded(it) && it.contains(&ward.id)));

    city.must("hospital", Request::DeleteCircuit { circuit: ward.id });
    assert!(!city.status("hospital").warnings.iter().any(is_stranded));
}
