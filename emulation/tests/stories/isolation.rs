//! One producer, circuit or store that takes all the room it can get stops nobody else, and the status warns in time.

use std::sync::Arc;

use hourglass_provider::Role;
use hourglass_provider::api::{
    Answer, ConnectorAppend, IdempotencyKey, OwnerTag, ProblemKind, ProxyRequest, Request, Terms,
};
use hourglass_services::layer::{Account, Description, Offer};

use crate::city::*;

const LIMIT: u64 = 512 << 10;
const ALERTS: &str = r#"<producer topic="alerts" wait="true"/>"#;

/// Publishes in hundreds and then singly, each until that is refused for three seconds running, so that no room is left
/// over by chance. Returns how many were accepted.
fn fill(city: &mut City, host: &str, service: &str) -> u64 {
    let mut accepted = 0;
    for count in [100, 1] {
        let mut refusals = 0;
        while refusals < 30 {
            assert!(accepted < 100_000, "the buffer never filled");
            match city.try_publish(host, service, accepted..accepted + count) {
                Ok(_) => (accepted, refusals) = (accepted + count, 0),
                Err(problem) => {
                    assert_eq!(problem.kind, ProblemKind::Full);
                    refusals += 1;
                }
            }
            city.run_for(millis(100));
        }
    }
    accepted
}

#[track_caller]
fn assert_alerts_get_through(city: &mut City, host: &str) {
    city.announce(host, "button", offer("alerts"));
    let mut pager = city.open("hospital", "", &format!(r#"<producer endpoint="{host}/button"/>"#));
    for first in (0..2000).step_by(10) {
        city.publish(host, "button", first..first + 10);
        city.consume(&mut pager, millis(100));
    }
    city.receive(&mut pager, 2000, seconds(2));
    pager.assert_whole(0..2000);
}

#[track_caller]
fn assert_warns(city: &mut City, host: &str, words: &[&str]) {
    let warnings = city.status(host).warnings;
    assert!(
        warnings.iter().any(|warning| words.iter().all(|word| warning.contains(word))),
        "{words:?} in {warnings:?}"
    );
}

#[test]
fn a_topic_that_nobody_reads_gets_seven_eighths_of_the_buffer_and_stops_no_other() {
    let mut city = City::with_ambulance(|settings| settings.buffer_limit = LIMIT);
    let accepted = fill(&mut city, "amb", "oximeter");
    assert!(city.status("amb").buffer.used_bytes >= LIMIT / 8 * 7);
    assert_alerts_get_through(&mut city, "amb");
    let mut doctor = city.open("hospital", r#"from="start""#, VITALS);
    city.receive(&mut doctor, accepted, seconds(10));
    doctor.assert_whole(0..accepted);
}

#[test]
fn hundreds_of_producers_that_fill_up_one_after_another_stop_no_alert() {
    for is_owed_to_an_absent_consumer in [false, true] {
        let mut city = City::with_ambulance(|settings| settings.buffer_limit = LIMIT);
        if is_owed_to_an_absent_consumer {
            city.edge("phone", "hospital");
            city.open("phone", "", r#"<producer topic="video" wait="true"/>"#);
        }
        let cameras = Vec::from_iter((0..200).map(|index| format!("camera-{index}")));
        cameras.iter().for_each(|camera| city.announce("amb", camera, offer("video")));
        // No circuit takes this item, so the alerts behind it are freed only by whole segments.
        city.announce("amb", "door", offer("doors"));
        city.publish("amb", "door", 0..1);
        city.run_for(seconds(5));
        let mut guard = city.open("hospital", "", r#"<producer topic="doors"/>"#);
        if is_owed_to_an_absent_consumer {
            city.kill("phone");
        }
        for camera in &cameras {
            for count in [100, 1] {
                while city.try_publish("amb", camera, 0..count).is_ok() {}
            }
        }
        let most = if is_owed_to_an_absent_consumer { LIMIT + (2 << 20) } else { LIMIT + 1000 };
        assert!(city.status("amb").buffer.used_bytes <= most);
        assert_alerts_get_through(&mut city, "amb");
        for first in (0..5000).step_by(100) {
            city.publish("amb", "door", first..first + 100);
            city.consume(&mut guard, millis(500));
        }
        guard.assert_whole(0..5000);
    }
}

#[test]
fn the_status_warns_from_half_full_with_the_topic_and_the_time_left() {
    let mut city = City::with_ambulance(|settings| settings.buffer_limit = LIMIT);
    let mut accepted = 0;
    while city.status("amb").buffer.used_bytes < LIMIT / 2 {
        assert_eq!(city.status("amb").warnings, [""; 0]);
        city.publish("amb", "oximeter", accepted..accepted + 100);
        city.run_for(seconds(10));
        accepted += 100;
    }
    // Half took about five minutes, so three more eighths take under four.
    assert_warns(&mut city, "amb", &["% full", "`vitals`", "about 3m left"]);
    city.run_for(seconds(40));
    assert_warns(&mut city, "amb", &["% full", "`vitals`", "has not grown lately"]);
    assert_eq!(city.status("amb").buffer.full_in_s, None);

    // A logger that uploads every two minutes has not stopped in between.
    for _ in 0..2 {
        city.run_for(seconds(120));
        city.publish("amb", "oximeter", 0..100);
    }
    city.run_for(seconds(110));
    assert_warns(&mut city, "amb", &["% full", "left at the recent rate"]);
}

#[test]
fn circuits_that_were_forgotten_stop_only_their_own_producer_and_both_nodes_name_them() {
    for count in [1, 5] {
        let mut city = City::founded(1, |settings| settings.buffer_limit = LIMIT);
        city.join("amb", Role::Edge, "hospital", |settings| settings.buffer_limit = LIMIT);
        city.announce("amb", "oximeter", offer("vitals"));
        let open = |index| city.try_open("hospital", Some(&format!("forgotten-{index}")), &hcdl("", VITALS)).unwrap();
        let mut forgotten = Vec::from_iter((0..count).map(open));
        let accepted = fill(&mut city, "amb", "oximeter");
        for host in ["amb", "hospital"] {
            assert_warns(&mut city, host, &["buffer", "`forgotten-"]);
            assert_alerts_get_through(&mut city, host);
        }
        for _ in 0..30 {
            forgotten.iter_mut().for_each(|consumer| city.consume(consumer, millis(100)));
        }
        forgotten.iter().for_each(|consumer| consumer.assert_whole(0..accepted));
    }
}

#[test]
fn a_forgotten_circuit_on_the_producers_own_provider_stops_no_other_topic() {
    let mut city = City::founded(1, |settings| settings.buffer_limit = LIMIT);
    city.announce("hospital", "oximeter", offer("vitals"));
    let mut forgotten = city.open("hospital", "", VITALS);
    let accepted = fill(&mut city, "hospital", "oximeter");
    assert_alerts_get_through(&mut city, "hospital");
    city.receive(&mut forgotten, accepted, seconds(10));
    forgotten.assert_whole(0..accepted);
}

#[test]
fn a_store_needs_no_reader_and_one_that_comes_later_is_told_what_expired() {
    for consumer_host in ["hospital", "phone"] {
        let mut city = City::founded(1, |settings| settings.buffer_limit = LIMIT);
        for edge in ["amb", "phone"] {
            city.join(edge, Role::Edge, "hospital", |settings| settings.buffer_limit = LIMIT);
        }
        city.announce("amb", "oximeter", offer("vitals"));
        let store = format!(r#"<store topic="kept" retain="5s" at="hospital">{VITALS}</store>"#);
        let mut archive = city.open(consumer_host, "", &store);
        for first in (0..40_000).step_by(100) {
            city.publish("amb", "oximeter", first..first + 100);
            city.run_for(millis(300));
        }
        let mut replay = city.open("hospital", r#"from="2s" until="now""#, r#"<producer topic="kept"/>"#);
        city.consume(&mut replay, seconds(1));
        assert_eq!(replay.numbers().last(), Some(&39_999));

        city.consume(&mut archive, seconds(3));
        let expired: u64 = archive.gaps().iter().map(|(lost, _)| lost.unwrap()).sum();
        assert!(archive.gaps().iter().all(|(_, reason)| *reason == "expired"), "{:?}", archive.gaps());
        assert_eq!(expired + archive.numbers().len() as u64, 40_000);
    }
}

#[test]
fn a_producer_that_uses_up_its_idempotency_keys_stops_no_other() {
    let mut city = City::with_ambulance(|settings| settings.max_idempotency_keys = 80);
    city.announce("amb", "button", offer("alerts"));
    let post = |city: &mut City, service: &str, n: u64| {
        let key = Some(IdempotencyKey { key: format!("key {n}").into(), fingerprint: 0, is_numbered: false });
        city.ask("amb", Request::Accept { name: service.parse().unwrap(), batches: readings(n..n + 1), key }).is_ok()
    };
    assert_eq!((0..100).filter(|n| post(&mut city, "oximeter", *n)).count(), 70);
    city.restart("amb");
    assert!(!post(&mut city, "oximeter", 100));
    assert!((0..5).all(|n| post(&mut city, "button", n)));
    city.run_for(seconds(60));
    assert_warns(&mut city, "amb", &["idempotency keys", "is refused", "`oximeter`"]);
}

/// Gives items to the producer of an MQTT topic, as the MQTT proxy does.
fn publish_over_mqtt(city: &mut City, topic: &str, first: u64) -> bool {
    let description = Description { topics: vec![topic.parse().unwrap()], ..Description::default() };
    let owner_tag = Some(OwnerTag { proxy: "mqtt".into(), source: topic.into(), sender: None });
    let terms = Arc::new(Terms { offer: Offer { description, ..Offer::default() }, time_field: None, owner_tag });
    let append = ConnectorAppend {
        name: topic.parse().unwrap(),
        terms,
        sender: Account::named("device").into(),
        batches: readings(first..first + 100),
        checkpoints: Vec::new(),
    };
    let request = ProxyRequest::Append { appends: vec![append], max_producers: 10 };
    let Answer::Appended(outcomes) = city.must("amb", Request::Proxy(request)) else { panic!() };
    city.run_for(millis(100));
    outcomes[0].is_ok()
}

#[test]
fn an_unread_mqtt_topic_gives_up_its_oldest_items_only_while_its_node_is_connected() {
    let mut city = City::with_ambulance(|settings| settings.buffer_limit = LIMIT);
    let mut pager = city.open("hospital", "", ALERTS);
    for first in (0..20_000).step_by(100) {
        assert!(publish_over_mqtt(&mut city, "camera", first) && publish_over_mqtt(&mut city, "alerts", first));
    }
    city.receive(&mut pager, 20_000, seconds(5));
    pager.assert_whole(0..20_000);
    assert_warns(&mut city, "amb", &["MQTT topics that no circuit reads"]);

    city.cut("amb");
    city.run_for(seconds(10));
    let dropped = city.status("amb").dropped_items;
    let accepted = (20_000..30_000).step_by(100).find(|first| !publish_over_mqtt(&mut city, "camera", *first)).unwrap();
    assert_eq!(city.status("amb").dropped_items, dropped);
    city.heal("amb");
    city.run_for(seconds(2));
    let mut viewer = city.open("hospital", r#"from="start""#, r#"<producer topic="camera"/>"#);
    city.consume(&mut viewer, seconds(3));
    assert_eq!(
        (viewer.gaps(), viewer.numbers()),
        (vec![(Some(dropped), "buffer full")], Vec::from_iter(dropped..accepted))
    );
}
