//! The example scenarios, and what a run promises whatever the scenario.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use hourglass_emulation::play::play;
use hourglass_emulation::report::{Mode, Report};
use hourglass_emulation::scenario::Scenario;
use hourglass_emulation::simulated::Simulation;

fn example(name: &str, edit: impl Fn(String) -> String) -> Scenario {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples").join(name);
    let text = edit(fs::read_to_string(&file).unwrap());
    Scenario::parse(&text, &|name| fs::read(file.parent().unwrap().join(name))).unwrap()
}

fn balanced(scenario: &Scenario, seed: u64) -> Report {
    let report = play(scenario, seed, Mode::Virtual, &Simulation::start(scenario, seed).unwrap(), &()).unwrap();
    assert_eq!(report.problems, [""; 0], "with seed {seed}");
    assert!(report.ledger.accepted > 0 && report.ledger.delivered == report.ledger.accepted, "{:?}", report.ledger);
    report
}

/// `dispatch.toml`, and its runs with the seeds 1 to 3.
static DISPATCH: LazyLock<(Scenario, [Report; 3])> = LazyLock::new(|| {
    let scenario = example("dispatch.toml", |text| text);
    let reports = [1, 2, 3].map(|seed| unlabelled(&scenario, seed));
    (scenario, reports)
});

/// Without its seed, which alone would tell two reports apart.
fn unlabelled(scenario: &Scenario, seed: u64) -> Report {
    Report { seed: 0, ..balanced(scenario, seed) }
}

#[test]
fn each_patient_goes_to_a_hospital_that_treats_them_and_only_its_doctor_reads_their_signs() {
    let (scenario, reports) = &*DISPATCH;
    for report in reports {
        assert!(report.patients.len() >= 5);
        let mut placed = 0;
        for hospital in &scenario.town.hospitals {
            let name = scenario.providers[hospital.provider].name.as_str();
            let patients = || report.patients.iter().filter(|patient| patient.hospital.as_deref() == Some(name));
            assert!(patients().all(|patient| hospital.treats.contains(&patient.need)));
            assert!(patients().filter(|patient| !patient.over_capacity).count() <= hospital.beds as usize);
            let doctor = report.circuits.iter().find(|circuit| circuit.provider == name).unwrap();
            assert_eq!(doctor.ledger.deliveries, patients().map(|patient| patient.readings).sum::<u64>());
            placed += patients().count();
        }
        assert_eq!(placed, report.patients.len());
        let first = report.patients.iter().find(|patient| patient.ambulance == "amb-1").unwrap();
        assert!(first.picked_up_s < 5.0 && first.ordered_s > Some(9.0), "its order must wait for coverage: {first:?}");
    }
}

#[test]
fn one_seed_gives_the_same_bytes_and_another_does_not() {
    let (scenario, [first, other, _]) = &*DISPATCH;
    let [first, again, other] =
        [first, &unlabelled(scenario, 1), other].map(|report| serde_json::to_string(report).unwrap() + &report.html());
    assert!(first == again && first != other);
}

#[test]
fn the_papers_outages_fill_the_buffers_and_end_within_two_seconds() {
    for (name, circuits, last_return, peak) in [("figure-6.toml", 2, 108.0, 2 * 35), ("figure-7.toml", 6, 242.0, 110)] {
        let report = balanced(&example(name, |text| text), 1);
        let last = report.faults.iter().find(|outage| outage.until_s == Some(last_return)).unwrap();
        assert!(last.waiting >= 35 && last.recovered_s.unwrap() < 2.0, "{last:?}");
        let series = &report.series;
        let queued = |at: usize| series.providers.iter().filter_map(|provider| provider.backlog[at]).sum::<u64>();
        assert!((0..series.time_s.len()).map(queued).max() >= Some(peak));
        assert_eq!((queued(series.time_s.len() - 1), report.size.circuits), (0, circuits));
    }
}

#[test]
fn a_doctor_who_has_left_the_building_still_gets_her_alerts() {
    let report = balanced(&example("ward.toml", |text| text), 1);
    let away = report.faults.iter().find(|fault| fault.kind == "cut").unwrap();
    let alerts = |pda: &str| report.circuits.iter().find(|circuit| circuit.provider == pda).unwrap().ledger.delivered;
    assert!(away.waiting > 0 && alerts("pda-leaves") > away.waiting, "{away:?}");
    assert!(alerts("pda-stays") > 0 && alerts("pda-stays") + alerts("pda-leaves") < report.ledger.accepted / 2);
}

#[test]
fn boston_is_at_the_papers_scale_and_a_corner_of_it_balances() {
    let Scenario { town, producers, circuits, .. } = example("boston.toml", |text| text);
    assert_eq!((town.hospitals.len(), town.ambulances.len()), (26, 68));
    assert!(producers.len() >= 300 && circuits.len() >= 2000);
    let corner = example("boston.toml", |text| text.replace("count = 68", "count = 4").replace(r#""1h""#, r#""3m""#));
    assert!(balanced(&corner, 1).patients.len() >= 4);
}

#[test]
fn the_dispatch_service_keeps_its_place_through_power_cuts() {
    let cuts = "\n[[fault]]\nprovider = 'dispatch'\nkind = 'power-cut'\nat = '{at}'\nfor = '300ms'\n\
                each = [{ at = '2s' }, { at = '9400ms' }, { at = '22700ms' }]\n";
    let report = balanced(&example("dispatch.toml", |text| text + cuts), 1);
    assert!(report.patients.iter().all(|patient| patient.hospital.is_some()));
}

#[test]
fn every_reading_of_two_mote_networks_arrives_and_the_warm_ones_also_as_alerts() {
    let report = balanced(&example("greenhouse.toml", |text| text), 1);
    let read = |name: &str| report.circuits.iter().find(|circuit| circuit.name == name).unwrap().ledger.deliveries;
    assert_eq!(read("archive"), 2 * 8 * 180);
    assert!((1..read("archive") / 2).contains(&read("too-warm")));
}

#[test]
fn csava_counts_an_overheard_pallet_once_and_finds_the_warehouse_that_is_short_through_an_outage() {
    let report = balanced(&example("sql/csava.toml", |text| text), 1);
    let query = report.circuits[0].query.as_ref().unwrap();
    let window =
        [r#"{"warehouse":"shelbyville","seen":2,"short":1}"#, r#"{"warehouse":"springfield","seen":5,"short":0}"#];
    assert_eq!(query.last_rows[..12], window.repeat(6));
    assert!(query.is_checked && query.provisional_rows > 0 && query.late == 0);
}

fn hosts(report: &Report) -> Vec<(&str, &str)> {
    assert!(report.circuits.iter().flat_map(|circuit| &circuit.query).all(|it| it.is_checked && it.rows > 10));
    let modules = report.circuits[0].operators.iter().filter(|operator| operator.kind == "wasm");
    modules.map(|operator| (operator.id.as_str(), operator.provider.as_str())).collect()
}

#[test]
fn the_moving_average_gives_the_same_whether_it_moves_or_not() {
    let moved = balanced(&example("wasm/rdsp.toml", |text| text), 1);
    let still = balanced(&example("wasm/rdsp.toml", |text| text.split("[[move]]").next().unwrap().into()), 1);
    assert!(moved.moves[0].done_s.unwrap() < 11.0);
    assert!(hosts(&moved)[1].1 != "node-2" && hosts(&still)[1].1 == "node-1", "the drain moved it on");
    let [moved, still] = [moved, still].map(|mut report| report.circuits.remove(0).query.unwrap());
    assert_eq!((moved.rows, moved.last_rows), (still.rows, still.last_rows));
}

#[test]
fn two_queries_cost_no_more_than_one_up_to_where_they_fork() {
    let both = balanced(&example("wasm/merging.toml", |text| text), 1);
    let alone = |text: String| text.replace(r#", { client = "c3", last = "f9", node = "n2", window = 32 }"#, "");
    let one = balanced(&example("wasm/merging.toml", alone), 1);
    assert_eq!((both.circuits.len(), one.circuits.len(), hosts(&both)), (2, 1, hosts(&one)));
    for ends in [["s1", "n5"], ["n4", "n5"]] {
        let bytes = |report: &Report| {
            let link = report.links.iter().find(|it| ends.contains(&&*it.from) && ends.contains(&&*it.to)).unwrap();
            (link.sent_bytes + link.received_bytes) as f64
        };
        assert!(bytes(&both) < 1.1 * bytes(&one), "{ends:?}: {} for two, {} for one", bytes(&both), bytes(&one));
    }
}

#[test]
fn fusion_is_placed_along_the_slowest_input_within_each_nodes_room() {
    let report = balanced(&example("wasm/fusion.toml", |text| text), 1);
    let hosts = hosts(&report);
    assert_eq!(hosts[2..], [("f5", "nd"), ("f6", "nd")]);
    assert!(hosts[0].1 == hosts[1].1 && ["nb", "nc"].contains(&hosts[0].1), "{hosts:?}");
}
