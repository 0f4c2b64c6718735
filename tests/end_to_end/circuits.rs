//! Which producers a circuit includes, where its operators run, and what it costs a link.

use hourglass_client::Announcement;
use hourglass_emulation::real::Direction;
use serde_json::Value;

use crate::support::{Provider, Reader, circuit, example, noise, refusal, stdout_of, vitals};

#[test]
fn a_producer_that_comes_later_joins_and_one_that_was_there_gives_only_what_is_new() {
    let early = vitals(25);
    let late = vitals(41);
    let hospital = Provider::found("hospital");
    hospital.offer("bed-1", Announcement::new("vitals"));
    hospital.send("bed-1", &early[..100]);
    let mut reader = Reader::open(&hospital, "all", &circuit("", r#"<producer topic="vitals"/>"#));
    hospital.send("bed-1", &early[100..]);

    let ambulance = hospital.add_edge("amb");
    ambulance.offer("monitor", Announcement::new("vitals"));
    ambulance.send("monitor", &late);
    reader.assert_whole(&ambulance, "monitor", &late);
    reader.assert_whole(&hospital, "bed-1", &early[100..]);
}

#[test]
fn wildcards_and_predicates_choose_the_producers() {
    let readings = vitals(25);
    let hospital = Provider::found("hospital");
    let fleet = hospital.add_edge("fleet");
    let services = [
        ("a", "boston/vitals", 2, "HMS"),
        ("b", "cambridge/vitals", 10, "HMS"),
        ("c", "boston/vitals", 1, "HMS"),
        ("d", "boston/vitals", 3, "Rival"),
        ("e", "boston/north/vitals", 3, "HMS"),
    ];
    for (name, topic, crew, company) in services {
        fleet.offer(name, Announcement::new(topic).predicate("crew", crew).predicate("company", company));
    }
    hospital.wait_to_find("boston/#", &["fleet/a", "fleet/c", "fleet/d", "fleet/e"]);
    hospital.wait_to_find("+/vitals", &["fleet/a", "fleet/b", "fleet/c", "fleet/d"]);
    let large = hospital.services(Some("#"), Some("crew > 9")).unwrap();
    assert_eq!(Vec::from_iter(large.iter().map(|listing| &listing.endpoint)), ["fleet/b"]);

    let producers = |condition| {
        let predicates = format!(r#"<predicate company="HMS"/><predicate where="{condition}"/>"#);
        circuit("", &format!(r#"<producer topic="+/vitals">{predicates}</producer>"#))
    };
    refusal(hospital.open_circuit(&producers("crew &gt; 10")), 422);
    let mut reader = Reader::open(&hospital, "crewed", &producers("crew &gt;= 2"));
    for (name, ..) in services.iter().rev() {
        fleet.send(name, &readings);
    }
    reader.assert_whole(&fleet, "a", &readings);
    reader.assert_whole(&fleet, "b", &readings);
    assert_eq!(reader.items().count(), 2 * readings.len());
    assert_eq!(hospital.circuit("crewed").unwrap().links.len(), 2);
}

/// A circuit that filters an ambulance's items, on the ambulance.
fn filtered_at_the_producer(filter: &str) -> (Provider, Provider, Reader) {
    let hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    ambulance.offer("monitor", Announcement::new("vitals"));
    hospital.wait_to_find("vitals", &["amb/monitor"]);
    let hcdl = circuit("", &format!(r#"<filter {filter}><producer topic="vitals"/></filter>"#));
    let reader = Reader::open(&hospital, "low", &hcdl);
    let operators = hospital.circuit("low").unwrap().operators;
    let placed = |kind| Vec::from_iter(operators.iter().filter(|it| it.kind == kind).map(|it| it.provider.as_str()));
    assert_eq!(placed("filter"), ["amb"]);
    assert!(placed("buffer").contains(&"amb"), "{operators:?}");
    (hospital, ambulance, reader)
}

#[test]
fn a_json_filter_runs_at_the_producer_and_spares_the_link() {
    let (_hospital, ambulance, mut reader) = filtered_at_the_producer(r#"where="spo2 &lt; 86""#);
    let readings = vitals(49);
    let is_low = |reading: &&String| serde_json::from_str::<Value>(reading).unwrap()["spo2"].as_u64().unwrap() < 86;
    let low: Vec<String> = readings.iter().filter(is_low).cloned().collect();
    assert!((1..readings.len()).contains(&low.len()));

    ambulance.send("monitor", &noise(1000, 1000));
    ambulance.send("monitor", &readings);
    reader.assert_whole(&ambulance, "monitor", &low);
    let carried = ambulance.links[0].carried(Direction::Up);
    assert!(carried < 100_000, "{carried} bytes crossed, so the megabyte that does not pass did too");
}

#[test]
fn an_xpath_filter_runs_at_the_producer() {
    let (_hospital, ambulance, mut reader) = filtered_at_the_producer(r#"xpath="/vitals[@ward = 3]/spo2 &lt; 90""#);
    let items = [(3, 88), (3, 97), (4, 85), (3, 89)]
        .map(|(ward, spo2)| format!(r#"<vitals ward="{ward}"><spo2>{spo2}</spo2></vitals>"#));
    assert_eq!(ambulance.post_items("monitor", "application/xml", items.join("\n").as_bytes(), None).unwrap(), 4);
    reader.assert_whole(&ambulance, "monitor", &[items[0].clone(), items[3].clone()]);
}

#[test]
fn a_store_replays_what_passed_after_the_producer_is_gone_and_the_store_was_killed() {
    let readings = vitals(19);
    let mut hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    ambulance.offer("monitor", Announcement::new("vitals"));
    let store = r#"<store topic="archive" at="hospital"><producer topic="vitals" wait="true"/></store>"#;
    let mut live = Reader::open(&hospital, "live", &circuit("", store));
    ambulance.send("monitor", &readings);
    live.wait_for_items(readings.len());
    assert_eq!(live.payloads(), readings);

    drop(ambulance);
    hospital.node.restart().unwrap();
    let auditor = hospital.add_edge("auditor");
    let mut replay =
        Reader::open(&auditor, "replay", &circuit(r#"from="start""#, r#"<producer topic="archive" wait="true"/>"#));
    replay.wait_for_items(readings.len());
    assert_eq!(replay.payloads(), readings);
    assert!(replay.items().map(|item| &item.time).eq(live.items().map(|item| &item.time)));
}

#[test]
fn ten_circuits_cost_the_link_about_as_much_as_one() {
    let readings = noise(1000, 500);
    let hospital = Provider::found("hospital");
    let [one, ten] = [1, 10].map(|circuits| {
        let name = format!("read-by-{circuits}");
        let ambulance = hospital.add_edge(&name);
        ambulance.offer("monitor", Announcement::new(&name));
        hospital.wait_to_find(&name, &[&format!("{name}/monitor")]);
        let hcdl = circuit("", &format!(r#"<producer topic="{name}"/>"#));
        let mut readers = Vec::from_iter((0..circuits).map(|n| Reader::open(&hospital, &format!("{name}-{n}"), &hcdl)));

        let before = ambulance.links[0].carried(Direction::Up);
        for request in readings.chunks(100) {
            ambulance.send("monitor", request);
        }
        for reader in &mut readers {
            reader.wait_for_items(readings.len());
            assert_eq!(reader.payloads(), readings);
        }
        ambulance.links[0].carried(Direction::Up) - before
    });
    assert!(one > 250_000 && ten < one * 5 / 4, "one circuit took {one} bytes, and ten took {ten}");
}

#[test]
fn the_example_alert_picks_the_low_readings_from_the_example_file() {
    let hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    stdout_of(ambulance.run(&["publish", "vitals", &example("vitals.jsonl")]));
    hospital.wait_to_find("vitals", &["amb/vitals"]);
    let alerts = stdout_of(hospital.run(&["subscribe", "--hcdl", &example("alert.hcdl"), "--until", "now"]));
    let spo2 = |line| serde_json::from_str::<Value>(line).unwrap()["spo2"].clone();
    assert_eq!(Vec::from_iter(alerts.lines().map(spo2)), [89, 88]);
}
