//! A standing query whose state outgrows its limits.

use super::*;
use crate::support::on_every_processor;

fn give_groups(city: &mut City, second: i64, groups: std::ops::Range<u32>) {
    let all = Vec::from_iter(groups.map(|k| (second * 1000, json!({"k": format!("group {k}")}))));
    all.chunks(2000).for_each(|part| city.give("amb", "s", part.to_vec()));
}

const GROUPS: &str = "SELECT k, count(*) AS n FROM t [RANGE 10s] GROUP BY k";

#[test]
fn a_window_of_too_many_groups_spills_to_disk_and_survives_a_power_cut_there() {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = 256 << 10);
    city.sensor("amb", "t");
    let mut consumer = city.query("hospital", "", GROUPS);
    give_groups(&mut city, 1, 0..20_000);
    city.run_for(seconds(2));
    city.cut_power("hospital");
    city.restart("hospital");
    give_groups(&mut city, 2, 10_000..20_000);
    give_groups(&mut city, 11, 0..2);
    give_groups(&mut city, 40, 0..1);
    city.consume(&mut consumer, seconds(15));
    let count = |row| consumer.revised_counts().into_iter().filter(|own| *own == row).count();
    assert_eq!(([(10, 1), (10, 2), (20, 1)].map(count), consumer.notices()), ([10_000, 10_000, 2], vec![]));
}

#[test]
fn a_window_that_outgrows_the_disk_too_fails_alone() {
    let mut city =
        City::founded(3, |settings| (settings.max_query_bytes, settings.max_query_disk) = (256 << 10, 128 << 10));
    city.sensor("amb", "t");
    let mut consumer = city.query("hospital", "", GROUPS);
    give_groups(&mut city, 1, 0..30_000);
    city.run_for(seconds(2));
    give_groups(&mut city, 11, 0..2);
    give_groups(&mut city, 40, 0..1);
    city.consume(&mut consumer, seconds(10));
    assert_eq!((consumer.notices(), consumer.counts(true)), (vec!["failed"], whole(&[(20, 1), (20, 1)])));
    let failure = &consumer.lines[0];
    assert!(
        ms_of(&failure["window"]["end"]) == 10_000 && failure["reason"].as_str().unwrap().contains("--max-query-disk")
    );
}

#[test]
fn producers_that_come_and_go_keep_their_windows_of_rows_on_disk() {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = 256 << 10);
    let mut consumer = city.query("hospital", "", "SELECT count(*) AS n, min(v) AS first FROM t [ROWS 100, SLIDE 100]");
    for seconds in [0..60, 60..120] {
        for name in (0..350).map(|number| format!("truck-{number}")) {
            city.announce("hospital", &name, offer("t"));
            city.tick("hospital", &name, seconds.clone());
            city.end("hospital", &name);
        }
    }
    city.consume(&mut consumer, seconds(5));
    assert_eq!((consumer.data(), consumer.notices()), (vec![json!({"n": 100, "first": 0}); 350], vec![]));
}

#[test]
fn readings_from_far_ahead_that_fill_the_disk_fail_no_present_window() {
    let mut city =
        City::founded(3, |settings| (settings.max_query_bytes, settings.max_query_disk) = (256 << 10, 256 << 10));
    city.sensor("amb", "t");
    let mut consumer = city.query("hospital", "", GROUPS);
    let start = city.begin_window(10);
    give_groups(&mut city, start + 1_000_000, 0..30_000);
    city.run_for(seconds(2));
    give_groups(&mut city, start + 2, 0..2);
    city.end("amb", "s");
    city.consume(&mut consumer, seconds(30));
    assert_eq!(consumer.counts(true), whole(&[(start + 10, 1), (start + 10, 1)]));
    let failed = Vec::from_iter(consumer.lines.iter().filter(|line| line["notice"] == "failed"));
    assert!(
        !failed.is_empty() && failed.iter().all(|line| ms_of(&line["window"]["start"]) / 1000 == start + 1_000_000)
    );
}

/// The rows of a query over two topics, in a fixed order. They come from a standing query, and again from a range.
fn rows_with_memory(bytes: u64, sql: &str) -> Vec<String> {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = bytes);
    let topics = [("a", 0..6_000), ("b", 3_000..8_000)];
    for (topic, _) in &topics {
        city.announce("hospital", topic, offer(topic));
    }
    let mut standing = city.query("hospital", "", sql);
    for (topic, ids) in topics {
        let reading = |id: i64| json!({"id": id, "name": format!("unit {id}"), "kind": id % 3, "v": id * 7919 % 1000});
        let readings = Vec::from_iter(ids.map(|id| (id * 2, reading(id))));
        for part in readings.chunks(2000) {
            city.give("hospital", topic, part.to_vec());
        }
        city.end("hospital", topic);
    }
    city.run_for(millis(300));
    city.cut_power("hospital");
    city.restart("hospital");
    city.consume(&mut standing, seconds(20));
    let mut range = city.try_open("hospital", None, &hcdl(r#"from="start" until="now""#, &element("", sql))).unwrap();
    city.consume(&mut range, seconds(10));
    let [standing, range] = [standing, range].map(|consumer| {
        assert!(consumer.notices().iter().all(|notice| *notice == "revised"), "{sql}: {:?}", consumer.notices());
        let mut rows = Vec::from_iter(consumer.revised_rows().iter().map(|(end, row)| format!("{end} {row}")));
        rows.sort();
        rows
    });
    assert!(standing == range, "{sql}: {} standing rows, and {} in the range", standing.len(), range.len());
    range
}

#[test]
fn every_kind_of_state_spills_and_gives_the_rows_that_it_gives_in_memory() {
    let queries = [
        "SELECT id FROM a [RANGE 10s] WHERE v > (SELECT avg(v) FROM b [RANGE 10s])",
        "SELECT id FROM a [RANGE 10s] WHERE name NOT IN (SELECT name FROM b [RANGE 10s] UNION ALL SELECT 'unit 5')",
        "SELECT id FROM a [RANGE 10s] WHERE id < ALL (SELECT max(id) FROM b [RANGE 10s] GROUP BY name)",
        "SELECT x.name, count(*) AS n FROM a [RANGE 10s] x JOIN b [RANGE 10s] y ON x.v = y.v GROUP BY x.name",
        "SELECT x.id, y.id AS other FROM a [RANGE 10s] x LEFT JOIN b [RANGE 10s] y ON x.v = y.v AND y.kind = 1",
        "SELECT x.v FROM a [RANGE 10s] x JOIN b [RANGE 10s] y ON x.v = y.v GROUP BY x.v \
         HAVING count(*) > 4 * (SELECT count(*) FROM a [RANGE 10s] z WHERE z.v = x.v) - 8",
        "SELECT count(DISTINCT name) AS names, count(DISTINCT v) AS vs, sum(v) AS total FROM a [RANGE 10s]",
        "SELECT DISTINCT v, kind FROM a [RANGE 10s] ORDER BY v DESC, kind LIMIT 900 OFFSET 5",
        "SELECT name, sum(n) AS n FROM (SELECT name, count(*) AS n FROM a [RANGE 4s, SLIDE 2s] GROUP BY name) \
         [RANGE 20s] GROUP BY name",
        "SELECT x.id FROM a x WHERE NOT EXISTS (SELECT * FROM b y WHERE y.name = x.name \
         AND y._time BETWEEN x._time - INTERVAL '9 sec' AND x._time + INTERVAL '9 sec')",
        "SELECT w.name, y.v FROM (SELECT name FROM a [RANGE 10s] GROUP BY name) w JOIN b y ON y.name = w.name \
         AND y._time BETWEEN w._time - INTERVAL '10 sec' AND w._time",
    ];
    on_every_processor(0..queries.len() as u64, |at| {
        let sql = queries[at as usize];
        let expected = rows_with_memory(64 << 20, sql);
        let spilled = rows_with_memory(128 << 10, sql);
        assert!(!expected.is_empty() && spilled == expected, "{sql}: {} rows, not {}", spilled.len(), expected.len());
    });
}

#[test]
fn a_window_whose_rows_alone_outgrow_memory_is_evaluated_on_disk() {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = 256 << 10);
    city.sensor("amb", "t");
    let mut consumer = city.query("hospital", "", "SELECT x.k, y.k AS other FROM t [RANGE 10s] x, t [RANGE 10s] y");
    give_groups(&mut city, 1, 0..100);
    give_groups(&mut city, 11, 0..1);
    give_groups(&mut city, 40, 0..1);
    city.consume(&mut consumer, seconds(15));
    let in_window = |end| consumer.revised_rows().iter().filter(|(own, _)| *own == end).count();
    assert_eq!(([10_000, 20_000].map(in_window), consumer.notices()), ([10_000, 1], vec![]));
}
