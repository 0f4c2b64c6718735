//! Once their revisions are applied, seeded random queries give the rows that SQLite gives over all the readings: on one
//! node and on many, with and without faults, in ample memory and in little, standing and over a closed range.
//!
//! `HOURGLASS_SQL_SEEDS=FIRST..END` chooses other seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fastrand::Rng;
use hourglass_provider::{Role, Settings};

use super::drawn::{self, Drawn, KINDS, Theirs};
use super::senders::{self, EARLIEST, LATEST};
use super::*;
use crate::support::{chosen_seeds, on_every_processor};

const CI_SEEDS: Range<u64> = 0..36;
const QUERIES_A_SEED: u64 = 8;
/// A multiple of every slide.
const LONGEST_SLIDE: i64 = 40_000;
/// Some windows spill with the first, and most do with the second.
const LITTLE_MEMORY: [u64; 2] = [24 << 10, 8 << 10];
const READINGS: usize = 60;
/// Its service, its topic, and its provider when there are several.
const PRODUCERS: [(&str, &str, &str); 4] =
    [("a1", "a", "door"), ("a2", "a", "door"), ("a3", "a", "van"), ("b1", "b", "depot")];
const HOSTS: [&str; 5] = ["hospital", "region", "depot", "door", "van"];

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

fn values(seed: u64, producer: usize, random: &mut Rng) -> Vec<Value> {
    if seed.is_multiple_of(2) { real(seed, producer) } else { (0..READINGS).map(|_| generated(random)).collect() }
}

fn city(seed: u64, is_spread: bool, memory: Option<u64>) -> City {
    let limit = |settings: &mut Settings| settings.max_query_bytes = memory.unwrap_or(settings.max_query_bytes);
    let mut city = City::founded(seed, limit);
    let members = [
        ("region", Role::Core, "hospital"),
        ("depot", Role::Core, "region"),
        ("door", Role::Edge, "depot"),
        ("van", Role::Edge, "hospital"),
    ];
    for (name, role, home) in members.into_iter().filter(|_| is_spread) {
        city.join(name, role, home, |settings| {
            settings.parent = home.parse().ok().filter(|_| name != "van");
            limit(settings);
        });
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

/// Gives how many rows were compared, and how many revisions came.
fn examine(seed: u64) -> (usize, usize) {
    let (mut random, is_spread, has_faults) = (Rng::with_seed(seed), !(seed / 2).is_multiple_of(3), seed / 6 % 2 == 1);
    let (is_live, memory) = (!seed.is_multiple_of(5), [0, 0, 1].get(seed as usize % 7).map(|at| LITTLE_MEMORY[*at]));
    let (mut city, hosts) = (city(seed, is_spread, memory), &HOSTS[..if is_spread { HOSTS.len() } else { 1 }]);
    let producers = PRODUCERS.map(|(service, topic, host)| (service, topic, if is_spread { host } else { "hospital" }));
    producers.iter().for_each(|(service, topic, host)| city.announce(host, service, offer(topic)));
    city.run_sql("hospital", &format!("CREATE TABLE kinds (k, label) AS {KINDS}")).unwrap();

    let queries = Vec::from_iter((0..QUERIES_A_SEED).map(|number| drawn::draw(seed * QUERIES_A_SEED + number)));
    let open = |city: &mut City, random: &mut Rng, range: &str, query: &Drawn| {
        let attributes = random.choice(["", r#"lateness="2s" idle="20s""#, r#"idle="2s" max-wait="3s""#]).unwrap();
        let consumer =
            city.try_open(hosts[random.usize(..hosts.len())], None, &hcdl(range, &element(attributes, &query.ours)));
        consumer.unwrap_or_else(|problem| panic!("seed {seed}: {}: {problem}", query.ours))
    };
    let mut standing = Vec::from_iter(queries.iter().map(|query| open(&mut city, &mut random, r#"lease="1h""#, query)));

    let began = city.wall_ms();
    let first_date = if is_live { began } else { -EARLIEST };
    let origin = (first_date + EARLIEST).div_euclid(LONGEST_SLIDE) * LONGEST_SLIDE;
    let mut script = format!("CREATE TABLE kinds (k, label); INSERT INTO kinds {KINDS};\n");
    script.extend(["a", "b"].map(|topic| format!("CREATE TABLE {topic} (_time, _producer, seq, k, tag, x, y);\n")));
    let mut posts = Vec::new();
    for (index, (service, topic, host)) in producers.into_iter().enumerate() {
        let own = senders::posts(values(seed, index, &mut random), &mut random);
        for (seq, (ms, reading)) in (1..).zip(own.iter().flat_map(|post| &post.readings)) {
            let cells = ["k", "tag", "x", "y"].map(|key| sqlite::literal(&reading[key])).join(", ");
            let time = first_date + ms - origin;
            script += &format!("INSERT INTO {topic} VALUES ({time}, '{host}/{service}', {seq}, {cells});\n");
        }
        posts.extend(own.into_iter().map(|post| (post, producers[index])));
    }
    posts.sort_by_key(|(post, _)| post.at);

    for (post, (service, topic, host)) in posts {
        let wait = began + post.at / if is_live { 1 } else { 5 } - city.wall_ms();
        city.run_for(millis(wait.max(0) as u64 + random.u64(..20)));
        city.announce(host, service, offer(topic));
        city.give(host, service, post.readings.into_iter().map(|(ms, reading)| (first_date + ms, reading)));
        if post.ends {
            city.end(host, service);
        }
        if has_faults && random.u8(..8) == 0 {
            strike(&mut city, &mut random, hosts);
        }
    }
    hosts.iter().for_each(|host| city.heal(host));
    for (service, topic, host) in producers {
        city.announce(host, service, offer(topic));
        city.end(host, service);
    }
    city.run_for(seconds(if is_live { 240 } else { 30 }));
    let mut ranges =
        Vec::from_iter(queries.iter().map(|it| open(&mut city, &mut random, r#"from="start" until="now""#, it)));
    city.run_for(seconds(5));

    let names = BTreeSet::from_iter(producers.iter().map(|(service, _, host)| format!("{host}/{service}")));
    let (mut rows, mut revisions) = (0, 0);
    for ((query, standing), range) in queries.iter().zip(&mut standing).zip(&mut ranges) {
        let theirs = sqlite::rows(&(script.clone() + &selects(&query.theirs, &names, "")));
        for (kind, consumer) in [("standing", standing), ("range", range)] {
            city.read(consumer);
            let case = format!("seed {seed}, {kind}: {}", query.ours);
            assert!(consumer.notices().iter().all(|notice| *notice == "revised"), "{case}: {:?}", consumer.lines);
            assert_eq!(consumer.complete, kind == "range", "{case}");
            rows += compare(&case, query, (consumer, origin), theirs.clone());
            revisions += consumer.notices().len();
        }
    }
    (rows, revisions)
}

/// Each row gets its window's end as `_end`. Each statement begins with `before`.
fn selects(theirs: &Theirs, producers: &BTreeSet<String>, before: &str) -> String {
    let within = |end: i64, range: i64| format!("_time >= {} AND _time < {end}", end - range);
    match theirs {
        Theirs::Whole(sql) => format!("SELECT 0 AS _end, * FROM ({sql});\n"),
        Theirs::Windows { sql, slide, ranges } => String::from_iter((1..=(LATEST - EARLIEST + 3 * LONGEST_SLIDE) / slide).map(|number| number * slide).map(|end| {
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

fn compare(case: &str, query: &Drawn, (consumer, origin): (&Consumer, i64), theirs: Vec<Value>) -> usize {
    let mut expected: BTreeMap<i64, Vec<Value>> = BTreeMap::new();
    for mut row in theirs {
        let end = row.as_object_mut().unwrap().remove("_end").unwrap();
        expected.entry(end.as_i64().unwrap()).or_default().push(row);
    }
    let has_windows = matches!(query.theirs, Theirs::Windows { .. } | Theirs::Stacked { .. });
    let ours = consumer.revised_rows();
    for (end, row) in &ours {
        let rows = expected.entry(if has_windows { end - origin } else { 0 }).or_default();
        let found = rows.iter().position(|theirs| sqlite::are_alike(theirs, row));
        let end = time_of(*end);
        rows.remove(found.unwrap_or_else(|| panic!("{case}\ngave {row} for {end}\nand SQLite has left only {rows:?}")));
    }
    expected.retain(|_, rows| !rows.is_empty());
    assert!(expected.is_empty(), "{case}\nnever gave {expected:?}, counting from {}", time_of(origin));
    ours.len()
}

#[test]
fn random_queries_give_the_same_final_rows_as_sqlite() {
    if !sqlite::is_installed() {
        return;
    }
    let seeds = chosen_seeds("HOURGLASS_SQL_SEEDS", CI_SEEDS);
    let counts = on_every_processor(seeds.clone(), examine).into_iter();
    let (rows, revisions) = counts.fold((0, 0), |total, (_, own)| (total.0 + own.0, total.1 + own.1));
    println!("{seeds:?}: {rows} rows compared, {revisions} revisions");
    assert!(seeds.count() < 10 || (rows > 1000 && revisions > 0));
}
