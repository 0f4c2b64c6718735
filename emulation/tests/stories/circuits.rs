//! Setting circuits up, what they select, and how they end.

use hourglass_emulation::network::{Capacity, Shape};
use hourglass_hcdl::{Circuit, HcdlLimits, Realization};
use hourglass_model::Value;
use hourglass_provider::api::{Announcement, CircuitState, ProblemKind, Request};

use crate::city::*;

const HYPOXIA: &str = r#"<filter id="low" where="spo2 &lt; 82"><producer topic="vitals"/></filter>"#;

fn placements(city: &mut City, consumer: &Consumer) -> Vec<String> {
    city.view(consumer).operators.iter().map(|operator| format!("{}@{}", operator.kind, operator.provider)).collect()
}

#[test]
fn a_filter_runs_at_the_producer_and_what_it_drops_costs_the_link_nothing() {
    let mut city = City::with_ambulance(|_| {});
    let mut doctor = city.open("hospital", "", HYPOXIA);
    assert_eq!(placements(&mut city, &doctor), ["buffer@amb", "filter@amb"]);
    city.publish("amb", "oximeter", 0..42);
    city.consume(&mut doctor, millis(200));
    assert_eq!(doctor.numbers(), [0, 1, 20, 21, 40, 41]);

    let before = city.sent_bytes("amb");
    (42..60).for_each(|n| city.publish("amb", "oximeter", n..n + 1));
    assert!(city.sent_bytes("amb") - before < 20);
    city.run_for(millis(600));
    assert_eq!(city.status("amb").backlog_items, 0);
}

#[test]
fn the_realized_circuit_is_full_and_can_be_posted_again() {
    let mut city = City::with_ambulance(|_| {});
    city.edge("amb-2", "hospital");
    city.edge("phone", "hospital");
    city.announce("amb-2", "oximeter", offer("vitals"));
    let first = city.open("phone", "", HYPOXIA);
    let realized = city.view(&first).managed.unwrap().hcdl;
    assert_eq!(Circuit::parse(&realized, &HcdlLimits::default()).unwrap().realization(), Realization::Full);

    let mut second = city.try_open("phone", None, &realized).unwrap();
    assert_eq!(placements(&mut city, &second), placements(&mut city, &first));
    city.publish("amb", "oximeter", 0..20);
    city.publish("amb-2", "oximeter", 20..40);
    city.consume(&mut second, millis(300));
    assert_eq!(Vec::from_iter(second.numbers_by_producer().into_values()), [[20, 21], [0, 1]]);
}

#[test]
fn an_item_crosses_each_link_once_however_many_circuits_want_it() {
    let bytes_for = |inputs: &[(&str, &str)]| {
        let mut city = City::with_ambulance(|_| {});
        city.edge("phone", "hospital");
        let mut doctors: Vec<_> =
            inputs.iter().map(|(attributes, input)| city.open("phone", attributes, input)).collect();
        let before = [city.sent_bytes("amb"), city.sent_bytes("hospital")];
        city.publish("amb", "oximeter", 0..3000);
        city.cut("amb");
        (3..10).for_each(|batch| city.publish("amb", "oximeter", batch * 1000..batch * 1000 + 1000));
        city.run_for(seconds(5));
        city.heal("amb");
        city.consume(&mut doctors[0], seconds(3));
        doctors[0].assert_whole(0..10_000);
        let last = doctors.last_mut().unwrap();
        city.read(last);
        assert_eq!(last.numbers().len(), if inputs.last().unwrap().1 == HYPOXIA { 1000 } else { 10_000 });
        [city.sent_bytes("amb") - before[0], city.sent_bytes("hospital") - before[1]]
    };
    let one = bytes_for(&[("", VITALS)]);
    let ten = bytes_for(&[[("", VITALS); 8].as_slice(), &[(r#"priority="bulk""#, VITALS), ("", HYPOXIA)]].concat());
    assert!(ten[0] < one[0] * 11 / 10 && ten[1] < one[1] * 11 / 10, "{ten:?} against {one:?}");
}

#[test]
fn later_producers_join_a_circuit_that_matches_all_but_not_one_that_matches_one() {
    let mut city = City::with_ambulance(|_| {});
    let mut all = city.open("hospital", "", r##"<producer topic="vitals/#"/>"##);
    let mut one = city.open("hospital", "", r##"<producer topic="vitals/#" match="one"/>"##);
    city.restart("hospital");
    city.edge("late", "hospital");
    city.announce("late", "oximeter", offer("vitals/child"));
    city.publish("late", "oximeter", 0..3);
    city.consume(&mut all, seconds(1));
    city.read(&mut one);
    all.assert_whole(0..3);
    assert_eq!(all.lines[0]["topic"], "vitals/child");
    assert!(one.lines.is_empty());
}

#[test]
fn an_item_belongs_to_the_topic_and_predicates_that_it_was_given_under() {
    let mut city = City::with_ambulance(|_| {});
    let town =
        |name: &str| Announcement { predicates: [("town".into(), Value::Text(name.into()))].into(), ..offer("vitals") };
    for (announcement, numbers) in [(town("Boston"), 0..2), (town("Salem"), 2..4), (offer("position"), 4..6)] {
        city.announce("amb", "oximeter", announcement);
        city.publish("amb", "oximeter", numbers);
    }
    let boston = r#"<producer topic="vitals"><predicate town="Boston"/></producer>"#;
    for (input, numbers) in [(VITALS, 0..4), (boston, 0..2), (r#"<producer topic="position"/>"#, 4..6)] {
        let mut reader = city.open("hospital", r#"from="start""#, input);
        city.consume(&mut reader, millis(100));
        reader.assert_whole(numbers);
    }
}

#[test]
fn a_lapsed_lease_leaves_nothing_on_any_provider_not_even_one_that_was_away() {
    let mut city = City::with_ambulance(|_| {});
    city.core("clinic", "hospital");
    city.edge("phone", "clinic");
    let circuit = hcdl(r#"lease="20s""#, &format!(r#"<buffer at="hospital" limit="1MB">{VITALS}</buffer>"#));
    city.try_open("phone", Some("rounds"), &circuit).unwrap();
    city.cut("amb");
    city.publish("amb", "oximeter", 0..100);
    assert_eq!(city.services("hospital", "$circuits").len(), 1);
    city.run_for(seconds(25));
    city.heal("amb");
    city.run_for(seconds(2));

    for host in ["amb", "hospital", "clinic"] {
        assert_eq!((city.circuits(host).len(), city.status(host).backlog_items), (0, 0), "{host}");
    }
    assert_eq!(city.status("hospital").buffer.used_bytes + city.status("phone").buffer.used_bytes, 0);
    assert_eq!(city.services("hospital", "$circuits"), []);
    city.restart("phone");
    assert_eq!(city.try_open("phone", Some("rounds"), &circuit).err().unwrap().kind, ProblemKind::Gone);
    city.must("phone", Request::DeleteCircuit { circuit: "rounds".into() });
    city.run_for(seconds(1));
    city.try_open("phone", Some("rounds"), &circuit).unwrap();
}

#[test]
fn a_set_up_that_fails_is_undone_everywhere() {
    let mut city = City::with_ambulance(|_| {});
    city.core("clinic", "hospital");
    city.edge("ward", "clinic");
    city.announce("ward", "beds", offer("beds"));
    city.cut("ward");
    let both = format!(r#"<store topic="kept" at="clinic">{VITALS}<producer topic="beds"/></store>"#);
    let nowhere =
        format!(r#"<store topic="kept" at="clinic"><filter at="nowhere" where="n > 1">{VITALS}</filter></store>"#);
    for (input, named) in [(both, "ward/beds"), (nowhere, "not a member")] {
        let refusal = city.try_open("hospital", None, &hcdl("", &input)).err().unwrap();
        assert!(refusal.detail.contains(named), "{refusal}");
        city.run_for(seconds(1));
        for host in ["amb", "hospital", "clinic"] {
            assert!(city.circuits(host).is_empty(), "{host}");
        }
        assert_eq!(city.services("hospital", "kept"), []);
    }
}

#[test]
fn until_completes_once_every_producer_is_heard_and_names_those_that_are_not() {
    let mut city = City::with_ambulance(|_| {});
    city.announce("hospital", "monitor", offer("vitals"));
    city.publish("hospital", "monitor", 0..5);
    city.cut("amb");
    city.publish("amb", "oximeter", 5..10);
    city.run_for(seconds(6));
    let mut report =
        city.open("hospital", r#"from="start" until="now""#, &format!(r#"<store topic="kept">{VITALS}</store>"#));
    city.consume(&mut report, seconds(1));
    let view = city.view(&report);
    assert_eq!(
        (view.state, view.managed.unwrap().unreachable),
        (CircuitState::Incomplete, vec!["amb/oximeter".to_owned()])
    );

    city.publish("amb", "oximeter", 10..15);
    city.heal("amb");
    city.consume(&mut report, seconds(2));
    report.assert_whole(0..10);
    assert!(report.complete);
}

#[test]
fn a_store_replays_what_passed_after_its_circuit_and_its_producer_are_gone() {
    let mut city = City::with_ambulance(|_| {});
    city.core("archive", "hospital");
    let mut live =
        city.open("hospital", "", &format!(r#"<store topic="history" retain="1h" at="archive">{HYPOXIA}</store>"#));
    city.publish("amb", "oximeter", 0..40);
    city.consume(&mut live, millis(300));
    city.must("hospital", Request::DeleteCircuit { circuit: live.id.clone() });
    city.kill("amb");
    city.run_for(seconds(1800));

    let mut replay = city.open("hospital", r#"from="start""#, r#"<producer topic="history"/>"#);
    city.consume(&mut replay, millis(300));
    assert_eq!((live.numbers(), replay.numbers()), (vec![0, 1, 20, 21], vec![0, 1, 20, 21]));
    for field in ["producer", "epoch", "seq", "time"] {
        assert_eq!(replay.lines[2][field], live.lines[2][field]);
    }
    assert_eq!((live.lines[0]["topic"].as_str(), replay.lines[0]["topic"].as_str()), (Some("vitals"), Some("history")));
    city.run_for(seconds(2000));
    assert_eq!(city.services("hospital", "history"), []);
}

#[test]
fn a_producer_that_ended_is_forgotten_after_retain_and_its_name_can_be_used_again() {
    let mut city = City::with_ambulance(|settings| settings.retain = seconds(30));
    let mut doctor = city.open("hospital", r#"notify="true""#, VITALS);
    city.announce("amb", "oximeter", Announcement { lease: Some("5s".parse().unwrap()), ..offer("vitals") });
    city.publish("amb", "oximeter", 0..5);
    city.run_for(seconds(20));
    assert_eq!(city.services("hospital", "vitals").len(), 1);
    city.run_for(seconds(20));
    assert_eq!((city.services("hospital", "vitals").len(), city.view(&doctor).links.len()), (0, 0));

    city.announce("amb", "oximeter", offer("vitals"));
    city.publish("amb", "oximeter", 5..10);
    city.consume(&mut doctor, seconds(1));
    doctor.assert_whole(0..10);
    assert_eq!(doctor.notices(), ["joined", "ended", "joined"]);
}

#[test]
fn asking_for_what_has_expired_gives_a_gap() {
    let mut city = City::with_ambulance(|settings| settings.retain = seconds(30));
    city.publish("amb", "oximeter", 0..5);
    city.run_for(seconds(40));
    city.publish("amb", "oximeter", 5..10);
    for (from, gaps) in [("start", vec![(Some(5), "expired")]), ("1h", vec![(None, "expired")]), ("10s", vec![])] {
        let mut reader = city.open("hospital", &format!(r#"from="{from}""#), VITALS);
        city.consume(&mut reader, millis(100));
        assert_eq!((reader.numbers(), reader.gaps()), (Vec::from_iter(5..10), gaps), "from {from}");
    }
}

#[test]
fn a_producer_that_moves_between_two_topics_of_one_circuit_is_still_delivered() {
    let mut city = City::with_ambulance(|_| {});
    let mut doctor = city.open("hospital", "", &format!(r#"{VITALS}<producer topic="alarms" wait="true"/>"#));
    city.publish("amb", "oximeter", 0..5);
    city.announce("amb", "oximeter", offer("alarms"));
    city.publish("amb", "oximeter", 5..10);
    city.consume(&mut doctor, seconds(5));
    doctor.assert_whole(0..10);
}

#[test]
fn a_filter_on_predicates_is_refused_where_it_could_not_see_them() {
    let mut city = City::with_ambulance(|_| {});
    let pinned = hcdl("", &format!(r#"<filter at="hospital" where="_meta.crew = 2">{VITALS}</filter>"#));
    assert!(city.try_open("hospital", None, &pinned).err().unwrap().detail.contains("must run at the producer"));
}

#[test]
fn a_bulk_circuit_that_rides_with_normal_and_alert_ones_stays_in_order() {
    for seed in 0..6 {
        let mut city = City::with_ambulance(|_| {});
        let rare = r#"<filter where="n % 100 &gt; 90"><producer topic="vitals"/></filter>"#;
        let inputs = [("bulk", VITALS), ("normal", VITALS), ("alert", rare)];
        let [mut bulk, ..] =
            inputs.map(|(priority, input)| city.open("hospital", &format!(r#"priority="{priority}""#), input));
        let way = Capacity::BitsPerSecond(20_000);
        city.shape("amb", Shape { capacity: way, ..nearby() });
        let (mut random, mut count) = (fastrand::Rng::with_seed(seed), 0);
        for _ in 0..60 {
            let batch = if random.bool() { 200 } else { 3 };
            city.publish("amb", "oximeter", count..count + batch);
            count += batch;
            city.run_for(millis(random.u64(..600)));
        }
        city.receive(&mut bulk, count, seconds(120));
        bulk.assert_whole(0..count);
    }
}
