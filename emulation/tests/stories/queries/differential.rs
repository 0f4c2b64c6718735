//! Seeded random queries give the same final rows as SQLite: on one node and on many, with and without faults.
//!
//! `HOURGLASS_SQL_SEEDS=FIRST..END` chooses other seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fastrand::Rng;
use hourglass_provider::Role;

use super::drawn::{self, Drawn, KINDS, Theirs};
use super::*;
use crate::support::{chosen_seeds, on_every_processor};

const CI_SEEDS: Range<u64> = 0..36;
const QUERIES_A_SEED: u64 = 8;
const SPAN: i64 = 60_000;
const READINGS: usize = 60;
/// Its service, its topic, and its provider when there are several.
const PRODUCERS: [(&str, &str, &str); 4] =
    [("a1", "a", "door"), ("a2", "a", "door"), ("a3", "a", "van"), ("b1", "b", "depot")];
const HOSTS: [&str; 5] = ["hospital", "region", "depot", "door", "van"];

/// A producer's readings in the order in which it gives them, each with its time.
type Readings = Vec<(i64, Value)>;

fn generated(random: &mut Rng) -> Value {
    let tag = ["alpha", "beta", "Gamma", "it's", ""][random.usize(..5)];
    let fields = [
        ("k", json!(random.u8(..5))),
        ("tag", json!(tag)),
        ("x", json!(f64::from(random.u8(..)) / 4.0)),
        ("y", json!(random.i8(-9..99))),
    ];
    let present = fields.into_iter().filter_map(|(key, value)| match random.u8(..20) {
        0 => None,
        1 => Some((key, Value::Null)),
        _ => Some((key, value)),
    });
    present.collect()
}

/// Real TelosB readings, or a real patient's vital signs.
fn real(seed: u64, producer: usize) -> Vec<Value> {
    let (text, [k, x, y]) = match producer {
        0 | 3 => (include_str!("../../../../benches/peers/telosb.csv"), ["mote_id", "temperature", "humidity"]),
        1 => (include_str!("../../../../examples/vitals/bidmc_19_Numerics.csv"), ["RESP", "HR", "SpO2"]),
        _ => (include_str!("../../../../examples/vitals/bidmc_41_Numerics.csv"), ["RESP", "PULSE", "SpO2"]),
    };
    let mut lines = text.lines().map(|line| Vec::from_iter(line.split(',').map(str::trim)));
    let header = lines.next().unwrap();
    let reading = |cells: Vec<&str>| {
        let cell = |name| {
            cells[header.iter().position(|it| *it == name).unwrap()].parse::<f64>().ok().filter(|it| it.is_finite())
        };
        json!({"k": cell(k).map(|k| k as i64 % 5), "tag": format!("area {}", cell(x).unwrap_or(0.0) as i64 % 3), "x": cell(x), "y": cell(y).map(|y| y as i64)})
    };
    lines.skip(seed as usize * 37 % 400).take(READINGS).map(reading).collect()
}

fn readings(seed: u64, producer: usize, random: &mut Rng) -> Readings {
    let values =
        if seed.is_multiple_of(2) { real(seed, producer) } else { (0..READINGS).map(|_| generated(random)).collect() };
    let time = |at: usize, random: &mut Rng| {
        let behind = if random.u8(..15) == 0 { random.i64(0..20_000) } else { random.i64(0..3) * 500 };
        (at as i64 * SPAN / READINGS as i64 - behind).max(0)
    };
    values.into_iter().enumerate().map(|(at, value)| (time(at, random), value)).collect()
}

fn city(seed: u64, is_spread: bool) -> City {
    let mut city = City::with_seed(seed);
    let members = [
        ("region", Role::Core, "hospital"),
        ("depot", Role::Core, "region"),
        ("door", Role::Edge, "depot"),
        ("van", Role::Edge, "hospital"),
    ];
    for (name, role, home) in members.into_iter().filter(|_| is_spread) {
        city.join(name, role, home, |settings| settings.parent = home.parse().ok().filter(|_| name != "van"));
    }
    city
}

fn strike(city: &mut City, random: &mut Rng, hosts: &[&str]) {
    let victim = hosts[random.usize(..hosts.len())];
    match random.u8(..5) {
        0 => city.cut(victim),
        1 => city.heal(victim),
        2 => hosts.iter().for_each(|host| city.heal(host)),
        kind => {
            if kind == 3 {
                city.kill(victim)
            } else {
                city.cut_power(victim)
            }
            city.run_for(millis(random.u64(..1500)));
            city.restart(victim);
        }
    }
}

/// Gives how many rows were compared, and how many readings were late.
fn examine(seed: u64) -> (usize, usize) {
    let (mut random, is_spread, has_faults) = (Rng::with_seed(seed), !(seed / 2).is_multiple_of(3), seed / 6 % 2 == 1);
    let (mut city, hosts) = (city(seed, is_spread), &HOSTS[..if is_spread { HOSTS.len() } else { 1 }]);
    let producers = PRODUCERS.map(|(service, topic, host)| (service, topic, if is_spread { host } else { "hospital" }));
    producers.iter().for_each(|(service, topic, host)| city.announce(host, service, offer(topic)));
    city.run_sql("hospital", &format!("CREATE TABLE kinds (k, label) AS {KINDS}")).unwrap();
    let open = |number| {
        let query = drawn::draw(seed * QUERIES_A_SEED + number);
        let attributes = if query.rereads { r#"lateness="1m" idle="1h""# } else { r#"lateness="2s" idle="20s""# };
        let consumer =
            city.try_open(hosts[random.usize(..hosts.len())], None, &hcdl("", &element(attributes, &query.ours)));
        (consumer.unwrap_or_else(|problem| panic!("seed {seed}: {}: {problem}", query.ours)), query)
    };
    let mut queries = Vec::from_iter((0..QUERIES_A_SEED).map(open));

    let all = Vec::from_iter((0..producers.len()).map(|producer| readings(seed, producer, &mut random)));
    for start in (0..READINGS).step_by(5) {
        for ((service, _, host), readings) in producers.iter().zip(&all) {
            city.give(host, service, readings[start..start + 5].to_vec());
            city.run_for(millis(random.u64(..200)));
            if has_faults && random.u8(..4) == 0 {
                strike(&mut city, &mut random, hosts);
            }
        }
    }
    hosts.iter().for_each(|host| city.heal(host));
    producers.iter().for_each(|(service, _, host)| city.end(host, service));
    city.run_for(seconds(if has_faults { 30 } else { 3 }));

    let (mut rows, mut lates) = (0, 0);
    for (consumer, query) in &mut queries {
        city.read(consumer);
        assert!(
            consumer.notices().iter().all(|notice| *notice == "late"),
            "seed {seed}: {}: {:?}",
            query.ours,
            consumer.notices()
        );
        let mut script = format!("CREATE TABLE kinds (k, label); INSERT INTO kinds {KINDS};\n");
        script.extend(["a", "b"].map(|topic| format!("CREATE TABLE {topic} (_time, _producer, seq, k, tag, x, y);\n")));
        for ((service, topic, host), readings) in producers.iter().zip(&all) {
            let producer = format!("{host}/{service}");
            let late = reported_late(consumer, &producer);
            for (seq, (ms, reading)) in (1..).zip(readings) {
                if late.iter().any(|(seqs, slice)| seqs.contains(&seq) && slice.contains(&time_of(*ms))) {
                    lates += 1;
                    continue;
                }
                let cells = ["k", "tag", "x", "y"].map(|key| sqlite::literal(&reading[key])).join(", ");
                script += &format!("INSERT INTO {topic} VALUES ({ms}, '{producer}', {seq}, {cells});\n");
            }
        }
        let names = BTreeSet::from_iter(producers.iter().map(|(service, _, host)| format!("{host}/{service}")));
        rows += compare(seed, query, consumer, sqlite::rows(&(script + &selects(&query.theirs, &names, ""))));
    }
    (rows, lates)
}

/// Of each `late` notice about a producer, the numbers that it spans and its slice.
fn reported_late(consumer: &Consumer, producer: &str) -> Vec<(Range<u64>, Range<Timestamp>)> {
    let notices = consumer.lines.iter().filter(|line| line["notice"] == "late" && line["producer"] == producer);
    let spans = notices.map(|late| {
        let [first, last] = ["first_seq", "last_seq"].map(|key| late[key].as_u64().unwrap());
        let [start, end] = ["start", "end"].map(|key| late["slice"][key].as_str().unwrap().parse().unwrap());
        (first..last + 1, start..end)
    });
    spans.collect()
}

/// Each row gets its window's end as `_end`. Each statement begins with `before`.
fn selects(theirs: &Theirs, producers: &BTreeSet<String>, before: &str) -> String {
    let within = |end: i64, range: i64| format!("_time >= {} AND _time < {end}", end - range);
    match theirs {
        Theirs::Whole(sql) => format!("SELECT 0 AS _end, * FROM ({sql});\n"),
        Theirs::Windows { sql, slide, ranges } => String::from_iter((1..=2 * SPAN / slide).map(|number| number * slide).map(|end| {
            let [a, b] = ranges.map(|range| within(end, range));
            format!("{before} WITH wa AS (SELECT * FROM a WHERE {a}), wb AS (SELECT * FROM b WHERE {b}) SELECT {end} AS _end, * FROM ({sql});\n")
        })),
        Theirs::Counts { sql, slide, range } => {
            let ends = producers.iter().flat_map(|producer| (1..=READINGS as i64 / slide).map(move |number| (producer, number * slide)));
            String::from_iter(ends.map(|(producer, end)| {
                let rows = format!("SELECT * FROM a WHERE _producer = '{producer}' AND seq > {} AND seq <= {end}", end - range);
                format!("WITH wa AS ({rows}) SELECT 0 AS _end, * FROM ({sql});\n")
            }))
        }
        Theirs::Stacked { inner, outer, slide } => {
            let outer = Theirs::Windows { sql: outer.clone(), slide: *slide, ranges: [*slide; 2] };
            let swap = "DROP TABLE a; CREATE TABLE a AS SELECT _end - 1 AS _time, * FROM given;\n";
            let given = "CREATE TABLE given (_end, k, tag, x, y, _producer);\n";
            [given, &selects(inner, producers, "INSERT INTO given"), swap, &selects(&outer, producers, "")].concat()
        }
    }
}

fn compare(seed: u64, query: &Drawn, consumer: &Consumer, theirs: Vec<Value>) -> usize {
    let mut expected: BTreeMap<i64, Vec<Value>> = BTreeMap::new();
    for mut row in theirs {
        let end = row.as_object_mut().unwrap().remove("_end").unwrap();
        expected.entry(end.as_i64().unwrap()).or_default().push(row);
    }
    let has_windows = matches!(query.theirs, Theirs::Windows { .. } | Theirs::Stacked { .. });
    for line in consumer.rows(true) {
        let rows = expected.entry(if has_windows { ms_of(&line["window"]["end"]) } else { 0 }).or_default();
        let found = rows.iter().position(|row| sqlite::are_alike(row, &line["data"]));
        let found = found
            .unwrap_or_else(|| panic!("seed {seed}: {}\ngave {line}\nand SQLite has left only {rows:?}", query.ours));
        rows.remove(found);
    }
    expected.retain(|_, rows| !rows.is_empty());
    assert!(expected.is_empty(), "seed {seed}: {}\nnever gave {expected:?}", query.ours);
    consumer.rows(true).count()
}

#[test]
fn random_queries_give_the_same_final_rows_as_sqlite() {
    if !sqlite::is_installed() {
        return;
    }
    let seeds = chosen_seeds("HOURGLASS_SQL_SEEDS", CI_SEEDS);
    let counts = on_every_processor(seeds.clone(), examine).into_iter();
    let (rows, late) = counts.fold((0, 0), |total, (_, (rows, late))| (total.0 + rows, total.1 + late));
    println!("{seeds:?}: {rows} rows compared, {late} readings late");
    assert!(seeds.count() < 10 || (rows > 1000 && late > 0));
}
