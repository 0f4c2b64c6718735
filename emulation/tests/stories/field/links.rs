//! Links that are cut, slow or crowded, and consumers that stall.

use hourglass_emulation::network::Way;
use hourglass_provider::api::{Announcement, Request};

use super::*;

#[test]
fn what_was_posted_while_cut_off_arrives_with_nothing_to_nudge_it() {
    for (staging, restart) in stagings().flat_map(|it| ["never", "stop", "kill", "power"].map(|how| (it.clone(), how)))
    {
        let (mut city, mut doctor) = staging.set(NOTIFY);
        city.cut("amb");
        city.publish("amb", "oximeter", 0..10);
        city.run_for(seconds(10));
        match restart {
            "stop" => city.stop("amb"),
            "kill" => city.kill("amb"),
            "power" => city.cut_power("amb"),
            _ => {}
        }
        if restart != "never" {
            city.restart("amb");
        }
        city.run_for(seconds(10));
        assert_eq!(city.status("amb").backlog_items, 10, "{restart}");

        city.heal("amb");
        city.assert_drains_whole(&mut doctor, 10, seconds(3));
        assert_eq!(doctor.notices(), ["joined", "disconnected", "reconnected"], "{restart}");
        assert!(doctor.lines.iter().filter_map(|line| line["seq"].as_u64()).eq(1..=10));
    }
}

/// Gives the bytes that the ambulance sent.
fn drain_through_cuts(staging: &Staging, count: u64, cuts: u64) -> u64 {
    // With nothing retained, an item that is freed too soon is lost.
    let (mut city, mut doctor) = staging.set_with("", |settings| settings.retain = seconds(1));
    city.cut("amb");
    (0..count).step_by(1000).for_each(|n| city.publish("amb", "oximeter", n..n + 1000));
    let (up, down) = Way::of(city.id("amb"), None);
    for cut in 1..=cuts {
        city.heal("amb");
        city.time_until(|city| city.status("amb").backlog_items <= count - count * cut / (cuts + 2));
        [&[up, down][..], &[up], &[down]][cut as usize % 3].iter().for_each(|way| city.cut_way(*way));
        city.run_for(seconds(2 * cut + 2));
        let (kept, arrived) = (city.status("amb").backlog_items, city.status(staging.sink).unacked_items);
        assert!(kept > 0, "the drain was over before cut {cut}");
        assert!(kept + arrived >= count, "at cut {cut}, {kept} are kept and {arrived} have arrived");
    }
    city.heal("amb");
    city.assert_drains_whole(&mut doctor, count, seconds(60));
    city.sent_bytes("amb")
}

#[test]
fn a_drain_that_is_cut_five_times_resumes_where_it_stopped() {
    for staging in stagings_over(link(10, 1_000_000, 0.0)) {
        let count = if staging.sink == "hospital" { 100_000 } else { 20_000 };
        let (cut, uncut) = (drain_through_cuts(&staging, count, 5), drain_through_cuts(&staging, 20_000, 0));
        let repeated = cut.saturating_sub(uncut * count / 20_000);
        assert!(repeated < 5 * (32 << 10), "{repeated} of {cut} bytes were sent again");
    }
}

#[test]
fn an_item_that_takes_longer_than_the_link_ever_stays_up_still_arrives() {
    for staging in stagings_over(link(50, 256_000, 0.0)) {
        let (mut city, mut doctor) = staging.set("");
        city.must("amb", accept("oximeter", image(0, 1 << 20)));
        city.publish("amb", "oximeter", 1..10);
        for _ in 0..5 {
            city.run_for(seconds(8));
            city.cut("amb");
            city.run_for(seconds(10));
            city.heal("amb");
        }
        city.read(&mut doctor);
        doctor.assert_whole(0..10);
        assert!(city.sent_bytes("amb") < 1 << 20);
    }
}

#[test]
fn large_items_on_a_slow_link_drop_no_link_lapse_no_lease_and_hold_up_no_alert() {
    let lossy = stagings_over(link(150, 256_000, 0.01)).filter(|staging| staging.sink == "hospital");
    for staging in stagings_over(link(20, 256_000, 0.0)).chain(lossy) {
        let (mut city, mut doctor) = staging.set(r#"notify="true" lease="15s""#);
        city.announce("amb", "button", Announcement { lease: Some("15s".parse().unwrap()), ..offer("alerts") });
        let alerts = r#"<producer topic="alerts" wait="true"/>"#;
        let mut pager = city.open(staging.sink, r#"notify="true" lease="15s" priority="alert""#, alerts);
        (0..4).for_each(|n| drop(city.must("amb", accept("oximeter", image(n, 1 << 20)))));

        let mut sent = 0;
        while doctor.numbers().len() < 4 {
            city.run_for(seconds(3));
            city.publish("amb", "button", sent..sent + 1);
            sent += 1;
            city.receive(&mut pager, sent, seconds(if staging.link.loss > 0.0 { 3 } else { 1 }));
            for circuit in [doctor.id.clone(), pager.id.clone()] {
                city.must(staging.sink, Request::RenewCircuit { circuit });
            }
            city.read(&mut doctor);
            assert!(sent < 50, "the link was not kept busy");
        }
        assert!(sent > 20, "the link was not slow");
        doctor.assert_whole(0..4);
        pager.assert_whole(0..sent);
        assert_eq!([doctor.notices(), pager.notices()], [["joined"]; 2]);
    }
}

#[test]
fn a_cut_of_one_direction_shows_at_both_ends_once() {
    for staging in stagings() {
        let (mut city, mut doctor) = staging.set(NOTIFY);
        let (up, down) = Way::of(city.id("amb"), None);
        let mut notices = vec!["joined"];
        for (way, first) in [(up, 0), (down, 300)] {
            city.publish("amb", "oximeter", first..first + 100);
            let home = city.status("amb").home.unwrap();
            city.cut_way(way);
            city.publish("amb", "oximeter", first + 100..first + 200);
            city.run_for(seconds(6));
            for _ in 0..30 {
                assert!(!city.has_link("amb") && !city.is_connected(home.as_str(), "amb"), "{way:?}");
                city.run_for(seconds(1));
            }
            city.publish("amb", "oximeter", first + 200..first + 300);
            city.heal_way(way);
            city.assert_drains_whole(&mut doctor, first + 300, seconds(3));
            notices.extend(["disconnected", "reconnected"]);
            assert_eq!(doctor.notices(), notices);
        }
    }
}

#[test]
fn two_hundred_edges_return_to_a_restarted_core_and_not_all_at_once() {
    const EDGES: usize = 200;
    let (mut city, names) = (City::with_seed(5), Vec::from_iter((0..EDGES).map(|number| format!("amb-{number}"))));
    for name in &names {
        let settings = city.invite(name, Role::Edge, "hospital");
        city.add(name, settings);
        city.restart(name);
        city.announce(name, "oximeter", offer("vitals"));
    }
    city.time_until(|city| city.services("hospital", "vitals").len() == EDGES);
    let mut doctor = city.open("hospital", "", VITALS);

    // After a kill the edges are told at once and all together; after a power cut each finds out for itself. The last
    // time, their handshakes crowd the core's own link.
    for (first, has_power, is_crowded) in [(0, true, false), (20, false, false), (40, false, true)] {
        if has_power {
            city.kill("hospital")
        } else {
            city.cut_power("hospital")
        }
        let ids = Vec::from_iter(
            names.iter().map(|name| city.request(name, accept("oximeter", readings(first..first + 20)))),
        );
        city.run_for(if has_power { millis(5) } else { seconds(5) });
        assert!(ids.into_iter().all(|id| city.take_reply(id).unwrap().is_ok()));
        if is_crowded {
            city.shape("hospital", link(20, 500_000, 0.0));
        }
        city.restart("hospital");

        let (restarted, mut linked) = (city.now(), 0);
        while linked < EDGES {
            city.run_for(millis(if is_crowded { 200 } else { 10 }));
            let asked = city.now();
            let now_linked = city.status("hospital").peers.iter().filter(|peer| peer.connected).count();
            assert!(city.now() - asked < millis(10), "status took {:?}", city.now() - asked);
            assert!(now_linked <= linked + EDGES / 6, "from {linked} links to {now_linked}");
            assert!(
                city.now() - restarted < seconds(if is_crowded { 15 } else { 2 }),
                "only {now_linked} have returned"
            );
            linked = now_linked;
        }
        city.receive(&mut doctor, EDGES as u64 * (first + 20), seconds(if is_crowded { 30 } else { 3 }));
    }
    assert_eq!(
        (Vec::from_iter(doctor.numbers_by_producer().into_values()), doctor.gaps()),
        (vec![Vec::from_iter(0..60); EDGES], vec![])
    );
    city.time_until(|city| names.iter().all(|name| city.undelivered(name) == 0));
}

#[test]
fn a_consumer_that_only_renews_holds_no_other_back_and_later_resumes_whole() {
    const LIMIT: u64 = 512 << 10;
    for staging in stagings_over(nearby()) {
        // The backlog is several times what the providers on the way can hold, and below the ambulance's limit.
        let (mut city, mut quick) = staging.set_with("", |settings| {
            if settings.default_name.as_str() != "amb" {
                settings.buffer_limit = LIMIT;
            }
        });
        let mut stalled = city.open(staging.sink, r#"lease="10s""#, VITALS);
        for n in 0..100 {
            city.must("amb", accept("oximeter", image(n, 20_000)));
            city.receive(&mut quick, n + 1, millis(100));
            city.must(staging.sink, Request::RenewCircuit { circuit: stalled.id.clone() });
            assert!(city.status(staging.sink).buffer.used_bytes < LIMIT * 5 / 4);
            city.run_for(millis(200));
        }
        quick.assert_whole(0..100);
        assert!(city.undelivered("amb") > 50);
        city.assert_drains_whole(&mut stalled, 100, seconds(5));
    }
}
