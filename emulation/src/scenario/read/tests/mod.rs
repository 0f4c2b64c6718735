//! The scenarios that valid files are read as.

mod refusals;

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hourglass_model::{Diagnostics, Value};

use crate::network::Capacity;
use crate::scenario::*;

/// Eight lines, which leave the last provider's table open.
const START: &str = r#"duration = "40s"
[[provider]]
name = "hub"
[[provider]]
name = "amb-{n}{unit}"
count = 2
each = [{ unit = "a", crew = 2 }, { unit = "b", crew = 3 }]

"#;

fn file(path: &str) -> io::Result<Vec<u8>> {
    Ok(match path.trim_start_matches("./") {
        "drive.up" => "\u{feff}10\r\n\r\n10\r\n400\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect(),
        "unsorted.up" => "10\n5\n".into(),
        "zero.up" => "0\n".into(),
        "pulse.jsonl" => "{\"hr\":70}\n{\"hr\":71}\n".into(),
        "numbers.jsonl" => "{\"hr\":70}\n71\n".into(),
        "marked.jsonl" => "{\"a\":{\"_id\":1}}\n{\"_id\":2}\n".into(),
        "cut.jsonl" => "{\"hr\":70}\n{\"hr\":".into(),
        "empty.json" => "[]".into(),
        "slip.hcdl" => "<circuit>\n<consumer><producer topc=\"a\"/></consumer></circuit>".into(),
        _ => return Err(io::ErrorKind::NotFound.into()),
    })
}

fn parse(rest: &str) -> Result<Scenario, Diagnostics> {
    Scenario::parse(&format!("{START}{rest}"), &file)
}

fn valid(rest: &str) -> Scenario {
    parse(rest).unwrap_or_else(|faults| panic!("{faults}"))
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[test]
fn a_group_passes_its_variables_on_to_the_tables_that_name_its_providers() {
    let scenario = valid(
        r#"[[producer]]
        provider = ["amb-?b", "amb-2*"]
        topic = "t/{provider}/{{x}}"
        name = "{n}"
        each = [{ unit = "own-{crew}" }]
        predicates = { crew = "{crew}", unit = "{unit}" }
        batch = "{crew}""#,
    );
    let endpoints: Vec<_> = scenario.producers.iter().map(|producer| scenario.endpoint(&producer.offer)).collect();
    assert_eq!(endpoints, ["amb-1b/1", "amb-2b/2", "amb-2a/2"]);
    let Producer { offer, batch, every, until, .. } = &scenario.producers[0];
    assert_eq!((offer.topic.as_str(), *batch, *every, *until), ("t/amb-1b/{x}", 3, seconds(1), seconds(40)));
    assert_eq!(Vec::from_iter(offer.predicates.values()), [&Value::Int(3), &Value::Text("own-3".into())]);
    assert_eq!((&*scenario.title, scenario.seed, scenario.settle), ("", 1, seconds(120)));
}

#[test]
fn the_founder_comes_first_and_each_provider_after_its_home() {
    let text = r#"duration = "1s"
        provider = [
            { name = "e{n}", count = 3, role = "edge", home = "c*" },
            { name = "c2", role = "core", home = "c1" },
            { name = "c1", role = "core" },
            { name = "last" },
        ]
        fault = [{ provider = "c2", kind = "crash", at = 0 }]"#;
    let Scenario { providers, faults, .. } = Scenario::parse(text, &file).unwrap();
    let homes: Vec<_> = providers.iter().map(|provider| (provider.name.as_str(), provider.home)).collect();
    let expected = [("c2", 0), ("e1", 1), ("e2", 0), ("e3", 1), ("last", 0)].map(|(name, home)| (name, Some(home)));
    assert_eq!((homes[0], &homes[1..], faults[0].provider), (("c1", None), &expected[..], 1));
}

#[test]
fn a_file_is_loaded_once_and_a_group_is_spread_over_its_trace() {
    let loads = Cell::new(0);
    let text = format!(
        r#"{START}[[link]]
        provider = "amb-*"
        trace = "drive.up"
        bandwidth-down = "1.5 Mbps"
        loss = "2%"
        outages = [["1s", "2s"]]
        [[link]]
        provider = "*"
        to = "hub"
        bandwidth = "256kbit/s"
        trace_down = "./drive.up""#
    );
    let load = |path: &str| file(path).inspect(|_| loads.set(loads.get() + 1));
    let Scenario { links, faults, .. } = Scenario::parse(&text, &load).unwrap();
    let played = |capacity: &Capacity| match capacity {
        Capacity::Trace { trace, skip } => (trace.clone(), skip.as_millis()),
        other => panic!("{other:?}"),
    };
    assert_eq!(Vec::from_iter(links[..4].iter().map(|link| played(&link.up.capacity).1)), [0, 100, 200, 300]);
    let first = played(&links[0].up.capacity).0;
    let last = played(&links[7].down.capacity).0;
    assert!(Arc::ptr_eq(&first, &last) && *first == [10, 10, 400]);
    assert!(matches!(links[0].down.capacity, Capacity::BitsPerSecond(1_500_000)));
    assert!(matches!(links[7].up.capacity, Capacity::BitsPerSecond(256_000)));
    assert_eq!((loads.get(), links.len(), links[0].down.loss, faults.len()), (1, 8, 0.02, 4));
    assert_eq!((faults[3].provider, faults[3].until, faults[3].position.line), (4, seconds(2), 14));
}

#[test]
fn faults_end_as_their_kinds_do_and_come_in_the_order_of_time() {
    let fault = |rest| format!("[[fault]]\nprovider = 'amb-1a'\n{}\n", str::replace(rest, "; ", "\n"));
    let written = [
        "kind = 'clock-step'; at = '9s'; by = '-2s'",
        "kind = 'cut'; at = '1s'; to = 'hub'; direction = 'up'",
        "kind = 'power_cut'; at = '2s'; for = '3s'",
        "kind = 'restore'; at = '5s'; backup = '1s'",
    ];
    let faults = valid(&written.map(fault).concat()).faults;
    let expected = [
        (FaultKind::Cut { to: Some(0), direction: Direction::Up }, 1, 40),
        (FaultKind::PowerCut, 2, 5),
        (FaultKind::Restore { backup: seconds(1) }, 5, 5),
        (FaultKind::ClockStep { micros: -2_000_000 }, 9, 40),
    ];
    assert_eq!(Vec::from_iter(faults.iter().map(|one| (one.kind, one.at.as_secs(), one.until.as_secs()))), expected);
}

#[test]
fn hospitals_and_ambulances_become_producers() {
    let scenario = valid(
        r#"[[hospital]]
        provider = "hub"
        each = [{ at = [42, -71.5] }]
        position = "{at}"
        beds = 3
        treats = ["cardiac", "trauma"]
        [[ambulance]]
        provider = "amb-1?"
        vitals = "pulse.jsonl"
        batch = 4"#,
    );
    let said = |Producer { offer, feed, every, batch, .. }: &Producer| {
        format!("{} {} {feed:?} {every:?} {batch} {:?}", scenario.endpoint(offer), offer.topic, offer.predicates)
    };
    let expected = [
        r#"hub/beds beds Beds(0) 5s 1 {"hospital": Text("hub"), "treats": Text("cardiac,trauma")}"#,
        r#"amb-1b/gps position Position(1) 1s 1 {"ambulance": Text("amb-1b")}"#,
        r#"amb-1b/monitor vitals Vitals(1) 1s 4 {"ambulance": Text("amb-1b")}"#,
    ];
    assert_eq!([0, 3, 4].map(|index| said(&scenario.producers[index])), expected);
    assert_eq!(scenario.town.hospitals[0].position, [42.0, -71.5]);
    assert_eq!(*scenario.town.ambulances[1].recordings[0], [r#"{"hr":70}"#, r#"{"hr":71}"#]);
}

#[test]
fn a_variable_stays_text_in_hcdl_and_the_shorthand_is_the_same_circuit() {
    let circuits = valid(
        r#"[[producer]]
        provider = "hub"
        topic = "v"
        [[circuit]]
        provider = "hub"
        topic = "v"
        predicates = { ward = "A&E <1>" }
        where = "a._time = '_time'"
        [[circuit]]
        provider = "hub"
        name = "circuit-1"
        each = [{ ward = "A&E <1>" }]
        hcdl = '''<circuit><consumer><filter where="a._time = '_time'">
            <producer topic="v" wait="true"><predicate ward="{ward}"/></producer></filter></consumer></circuit>'''"#,
    )
    .circuits;
    assert_eq!(circuits[0].hcdl, circuits[1].hcdl);
    assert_eq!((&*circuits[0].name, circuits[0].position.line, circuits[1].position.line), ("circuit-2", 12, 17));
}

#[test]
fn a_city_of_thousands_of_circuits_is_within_the_limits() {
    let scenario = valid(
        r#"[[provider]]
        name = "e{n}"
        count = 250
        [[producer]]
        provider = "e*"
        each = [{ topic = "a" }, { topic = "b" }]
        topic = "{topic}"
        predicates = { id = "{n}" }
        [[circuit]]
        provider = "e*"
        count = 10
        hcdl = '''<circuit><consumer><producer topic="a"><predicate id="{n}"/></producer>
            <store topic="kept"><producer topic="b" endpoint="{provider}"/></store></consumer></circuit>'''"#,
    );
    assert_eq!((scenario.circuits.len(), &*scenario.circuits[2499].name), (2500, "circuit-10"));
}

#[test]
fn the_example_in_the_manual_is_valid_and_damage_to_it_gives_placed_errors() {
    let manual = include_str!("../../../../../docs/reference/scenarios.md");
    let example = manual.split("```").nth(1).unwrap().trim_start_matches("toml");
    let read = |text: &str| Scenario::parse(text, &file).map(|scenario| format!("{scenario:?}"));
    assert_eq!(read(&format!("\u{feff}{}", example.replace('\n', "\r\n"))).unwrap(), read(example).unwrap());
    let scraps = ["", "0", "-1", "{", "{n}", "é", "\"", "\n", "[", "*", "99999999999999999999", "nan", "\\n"];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut text = example.to_owned();
        let start = random.usize(..example.len() - 3);
        text.replace_range(start..start + random.usize(..3), scraps[random.usize(..scraps.len())]);
        let lines = 1..=text.split('\n').count() as u32;
        let is_placed =
            |faults: Diagnostics| faults.0.first().is_some_and(|fault| lines.contains(&fault.position.line));
        assert!(read(&text).err().is_none_or(is_placed), "{text}");
    }
}
