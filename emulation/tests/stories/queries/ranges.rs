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
