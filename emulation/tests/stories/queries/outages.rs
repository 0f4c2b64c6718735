//! When a row is final, and what becomes of windows when producers, links and memory fail.

use hourglass_emulation::network::{Capacity, Shape};

use super::*;

const COUNT: &str = "SELECT count(*) AS n FROM t [RANGE 10s]";

#[test]
fn a_silent_producer_stalls_nothing_and_one_that_is_cut_off_is_named() {
    let mut city = city_of(&["busy", "silent", "cut"]);
    let mut consumer = city.query("hospital", r#"lateness="1s" idle="8s""#, COUNT);
    city.tick("busy", "s", 0..12);
    city.tick("cut", "s", 0..12);
    city.consume(&mut consumer, seconds(4));
    assert_eq!((consumer.counts(true), consumer.counts(false)), (vec![], without("silent/s", &[(10, 20)])));
    for second in 12..17 {
        ["busy", "cut"].into_iter().for_each(|edge| city.tick(edge, "s", [second]));
        city.consume(&mut consumer, seconds(1));
    }
    assert_eq!(consumer.counts(true), whole(&[(10, 20)]));

    city.cut("cut");
    city.tick("cut", "s", 17..35);
    for second in 17..35 {
        city.tick("busy", "s", [second]);
        city.consume(&mut consumer, seconds(1));
    }
    assert_eq!(consumer.counts(false)[1..], without("cut/s", &[(20, 16), (30, 10)]));
    assert_eq!(consumer.counts(true).len(), 1);
    city.heal("cut");
    city.consume(&mut consumer, seconds(3));
    assert_eq!(consumer.counts(true), whole(&[(10, 20), (20, 20), (30, 20)]));
    ["busy", "silent", "cut"].into_iter().for_each(|edge| city.end(edge, "s"));
    city.consume(&mut consumer, seconds(1));
    assert_eq!((consumer.counts(true)[3..].to_vec(), consumer.notices()), (whole(&[(40, 10)]), vec![]));
}

#[test]
fn a_reading_from_next_year_closes_nothing_and_an_old_one_is_late_where_revisions_are_off() {
    let mut city = city_of(&["amb"]);
    let mut consumer = city.query("hospital", r#"lateness="1s" revise="0s""#, COUNT);
    city.tick("amb", "s", [1, 2, 50 * 365 * 86_400, 3]);
    city.consume(&mut consumer, seconds(1));
    city.tick("amb", "s", [4, 11, 12]);
    city.consume(&mut consumer, seconds(1));
    city.tick("amb", "s", [5, 13]);
    city.consume(&mut consumer, seconds(1));
    let late = consumer.lines.last().unwrap();
    assert_eq!(
        [&late["notice"], &late["producer"], &late["count"], &late["first_seq"]],
        [&json!("late"), &json!("amb/s"), &json!(1), &json!(8)]
    );
    city.tick("amb", "s", [21]);
    city.consume(&mut consumer, seconds(1));
    assert_eq!(consumer.counts(true), whole(&[(10, 4), (20, 3)]));
    assert!(city.warnings(&consumer)[0].contains("far ahead"));
}

#[test]
fn after_max_wait_a_row_is_final_and_keeps_who_was_missing() {
    for (attributes, grace) in
        [(r#"lateness="0s" max-wait="20s""#, None), (r#"lateness="0s" revise="0s""#, Some(seconds(20)))]
    {
        let mut city = city_of(&["busy"]);
        city.join("cut", hourglass_provider::Role::Edge, "hospital", |settings| settings.max_disconnect = grace);
        city.announce("cut", "s", offer("t"));
        let mut consumer = city.query("hospital", attributes, COUNT);
        city.tick("cut", "s", [1]);
        city.run_for(seconds(1));
        city.cut("cut");
        city.tick("cut", "s", [2]);
        city.tick("busy", "s", [3, 10]);
        city.consume(&mut consumer, seconds(18));
        assert_eq!(consumer.counts(true), []);
        city.consume(&mut consumer, seconds(3));
        assert_eq!(consumer.counts(true), without("cut/s", &[(10, 2)]));
        city.heal("cut");
        city.tick("cut", "s", [10]);
        city.consume(&mut consumer, seconds(5));
        let (notice, count) = if grace.is_some() { ("late", 2) } else { ("revised", 3) };
        assert_eq!((consumer.notices(), consumer.revised_counts()), (vec![notice], vec![(10, count)]));
    }
}

#[test]
fn a_group_keyed_by_its_producer_waits_for_that_one_alone() {
    let mut city = city_of(&["busy", "cut"]);
    let sql = "SELECT _producer, count(*) AS n FROM t [RANGE 10s] GROUP BY _producer";
    let mut consumer = city.query("hospital", r#"lateness="0s""#, sql);
    city.cut("cut");
    city.tick("cut", "s", [1, 10]);
    city.tick("busy", "s", [1, 2, 10]);
    city.consume(&mut consumer, seconds(10));
    assert_eq!(consumer.data(), [json!({"_producer": "busy/s", "n": 2})]);
    city.heal("cut");
    city.consume(&mut consumer, seconds(3));
    assert_eq!((consumer.counts(true), consumer.lines.len()), (whole(&[(10, 2), (10, 1)]), 2));
}

#[test]
fn windows_survive_a_power_cut_at_either_end_at_any_moment_and_no_row_comes_twice() {
    let mut city = city_of(&["amb", "slow"]);
    let mut consumer =
        city.query("hospital", r#"lateness="0s" idle="1h""#, "SELECT count(*) AS n FROM t [RANGE 6s, SLIDE 2s]");
    for second in 0..40 {
        city.tick("amb", "s", [second]);
        city.run_for(millis(second as u64 % 9));
        let victim = ["hospital", "amb"][second as usize % 2];
        city.cut_power(victim);
        city.restart(victim);
        city.consume(&mut consumer, millis(2500));
    }
    ["amb", "slow"].into_iter().for_each(|edge| city.end(edge, "s"));
    city.consume(&mut consumer, seconds(8));
    let expected = Vec::from_iter((1..=22).map(|slide| (2 * slide, (2 * slide).min(6).min(46 - 2 * slide) as u64)));
    assert_eq!(consumer.counts(true), whole(&expected));
    let previewed = Vec::from_iter(consumer.counts(false).into_iter().map(|(end, ..)| end));
    assert!(previewed.len() > 10 && previewed.is_sorted_by(|one, other| one < other), "{previewed:?}");
}

#[test]
fn windows_that_wait_for_a_producer_spill_and_hold_nobody_back() {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = 1 << 20);
    ["busy", "cut"].into_iter().for_each(|edge| city.sensor(edge, "t"));
    let sql = |range| format!("SELECT count(DISTINCT v) AS n FROM t [RANGE {range}]");
    let [mut narrow, mut wide] =
        ["100s", "1d"].map(|range| city.query("hospital", r#"lateness="0s" idle="1h""#, &sql(range)));
    city.cut("cut");
    (0..40).for_each(|part| city.tick("busy", "s", part * 1000..part * 1000 + 1000));
    city.consume(&mut narrow, seconds(10));
    assert!(narrow.notices().is_empty() && city.status("busy").backlog_items < 10_000);
    city.heal("cut");
    ["busy", "cut"].into_iter().for_each(|edge| city.end(edge, "s"));
    city.consume(&mut narrow, seconds(15));
    assert_eq!(narrow.counts(true), whole(&Vec::from_iter((1..=400).map(|window| (window * 100, 100)))));
    city.read(&mut wide);
    assert_eq!((wide.notices(), wide.data()), (vec![], vec![json!({"n": 40_000})]));
}

#[test]
fn a_best_effort_query_that_is_far_behind_gives_estimates_and_marks_them() {
    let mut city = city_of(&["amb"]);
    let query = element(r#"lateness="0s""#, "SELECT count(*) AS n FROM t [RANGE 1m]");
    let mut consumer = city.open("hospital", r#"delivery="best-effort""#, &query);
    city.cut("amb");
    (0..8).for_each(|part| city.give("amb", "s", (part * 30_000..part * 30_000 + 30_000).map(|ms| (ms, json!(0)))));
    city.run_for(seconds(10));
    city.heal("amb");
    city.end("amb", "s");
    city.consume(&mut consumer, seconds(5));
    let marks =
        Vec::from_iter(consumer.rows(true).map(|row| (row["approximate"] == true, row["data"]["n"].as_i64().unwrap())));
    assert!(matches!(marks[..], [(true, 58_000..62_000), (true, 58_000..62_000), _, (false, 60_000)]), "{marks:?}");
}

#[test]
fn a_summary_overtakes_the_detail_that_waited_with_it() {
    let mut city = city_of(&["amb"]);
    let mut detail = city.open("hospital", "", r#"<producer topic="t"/>"#);
    let mut summary = city.query("hospital", "", "SELECT count(*) AS n FROM t [RANGE 2s]");
    city.shape("amb", Shape { capacity: Capacity::BitsPerSecond(64_000), ..nearby() });
    city.cut("amb");
    city.publish("amb", "s", 0..20_000);
    city.end("amb", "s");
    city.run_for(seconds(10));
    city.heal("amb");
    city.receive(&mut summary, 1, seconds(4));
    city.read(&mut detail);
    assert!(summary.numbers() == [20_000] && detail.numbers().len() < 5000);
}

#[test]
fn a_query_above_a_store_waits_for_the_producers_below_it() {
    let mut city = city_of(&["busy", "cut"]);
    let input =
        format!(r#"<query lateness="0s"><sql>{COUNT}</sql><store topic="kept"><producer topic="t"/></store></query>"#);
    let mut consumer = city.open("hospital", "", &input);
    city.cut("cut");
    city.run_for(seconds(6));
    ["busy", "cut"].into_iter().for_each(|edge| city.tick(edge, "s", 0..25));
    city.consume(&mut consumer, seconds(5));
    city.heal("cut");
    city.consume(&mut consumer, seconds(5));
    assert_eq!((consumer.counts(true), consumer.notices()), (whole(&[(10, 20), (20, 20)]), vec![]));
}

#[test]
fn the_top_rows_of_a_window_take_little_memory_and_a_long_window_of_rows_is_worked_off_in_steps() {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = 1 << 20);
    city.sensor("amb", "t");
    let mut top = city.query("hospital", "", "SELECT v FROM t [RANGE 1d] ORDER BY v % 5000 DESC LIMIT 2 OFFSET 1");
    let mut rows = city.query("hospital", "", "SELECT sum(v) AS v FROM t [ROWS 1000, SLIDE 4] HAVING max(v) = 19999");
    (0..4).for_each(|part| city.tick("amb", "s", part * 5000..part * 5000 + 5000));
    city.end("amb", "s");
    [&mut top, &mut rows].into_iter().for_each(|consumer| city.consume(consumer, seconds(3)));
    assert_eq!(top.data(), [json!({"v": 9999}), json!({"v": 14_999})]);
    assert_eq!(rows.data(), [json!({"v": 19_499_500})]);
}
