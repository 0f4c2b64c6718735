//! Queries over a range that has ended.

use super::*;

#[test]
fn a_range_is_exact_though_its_file_has_one_device_after_another_and_outgrows_memory() {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = 256 << 10);
    city.sensor("amb", "t");
    for device in 0..20 {
        city.give("amb", "s", (0..3000).map(|second| (second * 1000, json!({"device": device, "v": second}))));
    }
    let sql = "SELECT device, count(*) AS n, sum(v) AS total FROM t [RANGE 10s] GROUP BY device";
    let mut consumer = city.open("hospital", RANGE, &element("", sql));
    city.consume(&mut consumer, seconds(10));
    let mut rows = consumer.revised_rows();
    rows.sort_by_key(|(end, row)| (*end, row["device"].as_u64()));
    let row =
        |window: i64, device: u8| (window * 10_000, json!({"device": device, "n": 10, "total": window * 100 - 55}));
    assert!(rows.into_iter().eq((1..=300).flat_map(|window| (0..20).map(move |device| row(window, device)))));
    assert_eq!((consumer.notices(), consumer.complete), (vec![], true));
}

#[test]
fn a_range_with_a_provider_out_of_reach_gives_what_there_is_and_names_it() {
    let mut city = city_of(&["here", "away"]);
    ["here", "away"].into_iter().for_each(|edge| city.tick(edge, "s", [1, 2, 11]));
    city.stop("away");
    let mut consumer = city.open("hospital", RANGE, &element("", "SELECT count(*) AS n FROM t [RANGE 10s]"));
    city.consume(&mut consumer, seconds(20));
    assert_eq!((consumer.counts(false), consumer.counts(true)), (without("away/s", &[(10, 2), (20, 1)]), vec![]));
    city.restart("away");
    city.consume(&mut consumer, seconds(10));
    assert_eq!((consumer.counts(true), consumer.complete), (whole(&[(10, 4), (20, 2)]), true));
}

#[test]
fn a_window_that_the_range_cuts_is_partial() {
    let mut city = city_of(&["amb"]);
    let start = city.begin_window(10);
    for second in start..start + 35 {
        city.run_until(second);
        city.tick("amb", "s", [second]);
    }
    let from = format!(r#"from="{}" until="now""#, time_of((start + 5) * 1000));
    let mut consumer = city.open("hospital", &from, &element("", "SELECT count(*) AS n FROM t [RANGE 10s]"));
    city.consume(&mut consumer, seconds(3));
    let rows =
        Vec::from_iter(consumer.rows(true).map(|row| (row["data"]["n"].as_u64().unwrap(), row["partial"] == true)));
    assert_eq!(rows, [(5, true), (10, false), (10, false), (5, true)]);
}

#[test]
fn an_absence_whose_bound_the_range_cuts_stays_provisional() {
    let mut city = city_of(&["amb"]);
    city.measure("amb", 0, json!({"id": "overdue"}));
    city.run_for(seconds(90));
    city.measure("amb", 0, json!({"id": "recent"}));
    let sql = "SELECT id FROM t a WHERE NOT EXISTS \
               (SELECT * FROM t b WHERE b.answers = a.id AND b._time BETWEEN a._time AND a._time + '1m')";
    let mut consumer = city.open("hospital", RANGE, &element("", sql));
    city.consume(&mut consumer, seconds(3));
    let ids = |is_final| Vec::from_iter(consumer.rows(is_final).map(|row| row["data"]["id"].as_str().unwrap()));
    assert_eq!((ids(true), ids(false), consumer.complete), (vec!["overdue"], vec!["recent"], true));
}

/// The rows of a range, in order, with so much memory for the query.
fn sorted_rows(memory: u64, sql: &str, readings: &[(i64, Value)]) -> Vec<String> {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = memory);
    city.sensor("amb", "t");
    readings.chunks(2000).for_each(|part| city.give("amb", "s", part.to_vec()));
    let mut consumer = city.open("hospital", RANGE, &element("", sql));
    city.consume(&mut consumer, seconds(20));
    assert_eq!((consumer.notices(), consumer.complete), (vec![], true), "{sql}");
    let mut rows = Vec::from_iter(consumer.revised_rows().into_iter().map(|(end, row)| format!("{end} {row}")));
    rows.sort();
    rows
}

#[test]
fn a_range_gives_the_same_rows_in_little_memory_as_in_much() {
    // Two crowded windows, each followed by a hundred small ones.
    let crowded = |start: i64| (0..2000).map(move |k| (start + k, k));
    let small = |start: i64| (0..300).map(move |k| (start + 10_000 + k * 3300, k % 7));
    let times = crowded(0).chain(small(0)).chain(crowded(2_000_000)).chain(small(2_000_000));
    let reading = |(ms, k)| (ms, json!({"k": k, "same": 1, "at": (ORIGIN + ms) as f64 / 1000.0}));
    let readings = Vec::from_iter(times.map(reading));
    for sql in [
        "SELECT k, count(*) AS n FROM t [RANGE 20s, SLIDE 10s] GROUP BY k",
        "SELECT k, count(*) AS n FROM t [RANGE 10s] GROUP BY k UNION ALL SELECT k, sum(k) FROM t [RANGE 1m] GROUP BY k",
        "SELECT a.k FROM t [RANGE 10s] a JOIN t [RANGE 10s] b ON a._time = b.at",
        "SELECT same FROM t [RANGE 10s]",
        "SELECT k FROM t a WHERE NOT EXISTS (SELECT * FROM t b WHERE b.k = a.k AND b._time > a._time AND b._time < a._time + '5s')",
        "WITH w AS (SELECT _producer, count(*) AS n FROM t [RANGE 10s] GROUP BY _producer, k) \
         SELECT sum(n) AS n FROM w [ROWS 20, SLIDE 20]",
    ] {
        let rows = sorted_rows(64 << 20, sql, &readings);
        assert!(rows.len() > 100 && rows == sorted_rows(256 << 10, sql, &readings), "{sql}");
    }
}

#[test]
fn a_window_from_before_the_query_was_made_is_partial() {
    let mut city = city_of(&["amb"]);
    let start = city.begin_window(10);
    city.tick("amb", "s", [start]);
    city.run_for(seconds(25));
    let mut consumer = city.query("hospital", "", "SELECT count(*) AS n FROM t [RANGE 10s]");
    city.tick("amb", "s", [start + 1]);
    city.end("amb", "s");
    city.consume(&mut consumer, seconds(60));
    assert_eq!((consumer.counts(true), &consumer.lines[0]["partial"]), (whole(&[(start + 10, 1)]), &json!(true)));
}

#[test]
fn a_query_that_is_made_while_cut_off_says_that_it_may_lack_producers() {
    let mut city = city_of(&["here", "there"]);
    city.cut("here");
    city.run_for(seconds(40));
    let unanswered = "SELECT v FROM t a WHERE NOT EXISTS \
                      (SELECT * FROM t b WHERE b.answers = a.v AND b._time BETWEEN a._time AND a._time + '5s') AND v > 0";
    let mut alarms = city.open("here", r#"from="start" lease="24h""#, &element("", unanswered));
    city.measure("here", 0, json!({"v": 1}));
    city.measure("there", 1, json!({"answers": 1}));
    city.end("here", "s");
    city.end("there", "s");
    city.consume(&mut alarms, seconds(600));
    let mut range = city.open("here", RANGE, &element("", "SELECT count(*) AS n FROM t [RANGE 1h]"));
    city.consume(&mut range, seconds(5));
    assert_eq!(range.counts(true)[0].2, "the registry");
    assert_eq!(
        Vec::from_iter(alarms.lines.iter().map(|row| (&row["final"], &row["missing"]))),
        [(&json!(false), &json!(["the registry"]))]
    );
    city.heal("here");
    city.run_for(seconds(60));
    city.announce("here", "s", offer("t"));
    city.measure("here", 0, json!({"v": 2}));
    city.consume(&mut alarms, seconds(120));
    assert_eq!(alarms.data(), [json!({"v": 2})]);
}
