//! Tracked queries over links that fail, and sites that join, end and restart.

use hourglass_emulation::network::{Capacity, Shape};
use hourglass_provider::Role;

use super::*;

const SQL: &str = "SELECT count(*) AS n, median(v) AS median FROM t WITHIN 0.05";

impl City {
    fn give_values(&mut self, host: &str, values: std::ops::Range<i64>) {
        self.give(host, "s", values.map(|v| (0, json!({"v": v}))));
    }
}

impl Consumer {
    /// Each row's count, and who is missing.
    fn claims(&self) -> Vec<(u64, Vec<&str>)> {
        let rows = self.lines.iter().filter(|line| line["bound"] == 0.05);
        let missing = |line| Vec::from_iter(Value::as_array(line).unwrap().iter().filter_map(Value::as_str));
        rows.map(|line| (line["data"]["n"].as_u64().unwrap(), missing(&line["missing"]))).collect()
    }

    #[track_caller]
    fn assert_near(&self, count: u64, missing: &[&str]) {
        let (n, named) = self.claims().pop().unwrap();
        assert!(n.abs_diff(count) * 20 <= count && named == missing, "{n} without {named:?}");
    }
}

/// The edges `a` and `b` report to `region`, and `c` to the consumer. Each has a producer.
fn sites() -> City {
    let mut city = City::with_seed(5);
    city.core("region", "hospital");
    for edge in ["a", "b"] {
        city.join(edge, Role::Edge, "region", |settings| settings.parent = "region".parse().ok());
        city.announce(edge, "s", offer("t"));
    }
    city.sensor("c", "t");
    city
}

fn running(city: &mut City) -> Consumer {
    let mut consumer = city.query("hospital", "", SQL);
    ["a", "b", "c"].into_iter().for_each(|edge| city.give_values(edge, 0..1000));
    city.consume(&mut consumer, seconds(2));
    consumer.assert_near(3000, &[]);
    consumer
}

#[test]
fn a_site_runs_at_each_provider_and_parent_and_a_range_ends_with_exact_counts() {
    let mut city = sites();
    ["a", "b", "c"].into_iter().for_each(|edge| city.give_values(edge, 0..1001));
    let mut consumer = city.open("hospital", r#"from="start" until="now""#, &element("", SQL));
    let plan = city.plan(&consumer);
    assert_eq!(
        Vec::from_iter(plan.lines().filter_map(|it| Some(it.split_once("site at ")?.1))),
        ["region", "a", "b", "c"]
    );
    city.consume(&mut consumer, seconds(3));
    let last = consumer.lines.last().unwrap();
    assert!(consumer.complete && last["data"]["median"].as_i64().unwrap().abs_diff(500) <= 50, "{last}");
    assert_eq!((consumer.claims().pop(), &last["final"]), (Some((3003, vec![])), &Value::Null));
}

#[test]
fn a_site_that_is_cut_off_is_named_until_all_that_it_has_is_in_the_answer() {
    for (edge, cut, missing) in [("c", "c", &["c/s"][..]), ("a", "a", &["a/s"]), ("a", "region", &["a/s", "b/s"])] {
        let mut city = sites();
        let mut consumer = running(&mut city);
        // Edges would otherwise reach the others by another home.
        if cut == "region" {
            city.kill(cut)
        } else {
            city.cut(cut)
        }
        for batch in 0..40 {
            city.give_values(edge, batch * 500..(batch + 1) * 500);
            city.consume(&mut consumer, millis(200));
        }
        consumer.assert_near(3000, missing);
        let before = consumer.claims().len();
        city.shape(edge, Shape { capacity: Capacity::BitsPerSecond(40_000), ..nearby() });
        if cut == "region" {
            city.restart(cut)
        } else {
            city.heal(cut)
        }
        city.consume(&mut consumer, seconds(30));
        consumer.assert_near(23_000, &[]);
        let producer = format!("{edge}/s");
        let is_honest = |(n, missing): &(u64, Vec<&str>)| missing.contains(&&*producer) || *n >= 23_000 * 95 / 100;
        assert!(consumer.claims()[before..].iter().all(is_honest), "{:?}", consumer.claims());
    }
}

#[test]
fn a_relay_does_not_vouch_for_a_site_that_is_away() {
    let mut city = City::with_seed(6);
    city.core("county", "hospital");
    city.edge("far", "county");
    city.announce("far", "s", offer("t"));
    let mut consumer = city.query("hospital", "", SQL);
    city.give_values("far", 0..100);
    for (is_cut, count, missing) in [(false, 100, &[][..]), (true, 100, &["far/s"]), (false, 200, &[])] {
        if is_cut {
            city.cut("far");
            city.give_values("far", 0..100);
        } else {
            city.heal("far");
        }
        city.consume(&mut consumer, seconds(8));
        consumer.assert_near(count, missing);
    }
}

#[test]
fn nothing_is_counted_twice_or_left_out_through_power_cuts_and_moves() {
    let mut city = sites();
    let mut consumer = running(&mut city);
    for host in ["a", "region", "hospital", "c"] {
        ["a", "b", "c"].into_iter().for_each(|edge| city.give_values(edge, 0..100));
        city.run_for(millis(20));
        city.cut_power(host);
        city.restart(host);
        city.run_for(seconds(6));
    }
    city.drain("region", true);
    city.time_until(|city| city.drain("region", true).remaining == 0);
    city.give_values("b", 0..7);
    ["a", "b", "c"].into_iter().for_each(|edge| city.end(edge, "s"));
    city.consume(&mut consumer, seconds(5));
    assert_eq!((consumer.claims().pop(), consumer.notices()), (Some((4207, vec![])), vec![]));
    assert_eq!(consumer.lines.last().unwrap()["error"]["n"], 0.0);
}

#[test]
fn a_site_that_is_cut_off_is_named_though_its_producer_had_ended() {
    let mut city = sites();
    let mut consumer = running(&mut city);
    ["a", "c"].into_iter().for_each(|edge| city.end(edge, "s"));
    city.consume(&mut consumer, seconds(2));
    for edge in ["a", "c"] {
        city.cut(edge);
        city.announce(edge, "s", offer("t"));
        city.give_values(edge, 0..1000);
    }
    city.consume(&mut consumer, seconds(8));
    consumer.assert_near(3000, &["a/s", "c/s"]);
    ["a", "c"].into_iter().for_each(|edge| city.heal(edge));
    city.consume(&mut consumer, seconds(8));
    consumer.assert_near(5000, &[]);
}

#[test]
fn sites_that_join_keep_a_joins_bound_though_each_has_other_values() {
    let mut city = City::with_seed(8);
    let mut consumer = city.query("hospital", "", "SELECT count(*) AS n FROM t x JOIN t y USING (v) WITHIN 0.05");
    for site in 0..9 {
        city.sensor(&format!("e{site}"), "t");
        city.give(&format!("e{site}"), "s", (0..1000).map(|at| (0, json!({"v": site * 10 + at % 10}))));
        city.consume(&mut consumer, seconds(2));
        consumer.assert_near(100_000 * (site as u64 + 1), &[]);
    }
}

#[test]
fn a_stream_that_goes_on_as_it_began_costs_the_link_a_small_part_of_its_readings() {
    let bytes_for = |input: &str| {
        let mut city = City::with_seed(9);
        city.sensor("amb", "t");
        let (_consumer, mut random) = (city.open("hospital", "", input), fastrand::Rng::with_seed(1));
        for _ in 0..200 {
            city.give("amb", "s", (0..500).map(|_| (0, json!({"v": random.u32(..100_000)}))));
            city.run_for(millis(100));
        }
        city.sent_bytes("amb")
    };
    let (shipped, tracked) = (bytes_for(r#"<producer topic="t"/>"#), bytes_for(&element("", SQL)));
    assert!(tracked * 15 < shipped, "{tracked} of {shipped}");
}

#[test]
fn a_window_leaves_out_a_reading_from_far_ahead_but_none_by_a_clock_that_was_never_set() {
    const YEAR_MS: i64 = 365 * 86_400_000;
    let mut city = City::with_seed(5);
    city.announce("hospital", "s", offer("t"));
    let mut consumer = city.query("hospital", "", "SELECT count(*) AS n FROM t [RANGE 1h] WITHIN 0.05");
    city.give("hospital", "s", [(0, json!({})), (500 * YEAR_MS, json!({}))]);
    city.consume(&mut consumer, seconds(2));
    consumer.assert_near(1, &[]);
    assert!(city.warnings(&consumer)[0].ends_with("far ahead of the clock, and did not count"));

    city.host("hospital").wall_error -= 50 * YEAR_MS * 1000;
    city.give_values("hospital", 0..99);
    city.consume(&mut consumer, seconds(2));
    consumer.assert_near(100, &[]);
}

#[test]
fn a_window_that_reaches_a_reading_which_was_left_out_is_partial() {
    let mut city = city_of(&["amb"]);
    let mut consumer = city.query("hospital", "", "SELECT count(*) AS n FROM t [RANGE 1m] WITHIN 0.05");
    let start = city.begin_window(60);
    city.measure("amb", 600, json!({}));
    let mut is_partial_at = |second| {
        city.run_until(start + second);
        city.measure("amb", 0, json!({}));
        city.consume(&mut consumer, seconds(2));
        consumer.lines.last().unwrap()["partial"] == true
    };
    assert_eq!([10, 610, 670].map(&mut is_partial_at), [false, true, false]);
}

#[test]
fn an_empty_partial_row_says_that_every_reading_was_left_out() {
    for grouping in ["", "GROUP BY bed"] {
        let mut city = city_of(&["amb"]);
        let sql = format!("SELECT count(*) AS n FROM t [RANGE 1m] {grouping} WITHIN 0.05");
        let mut consumer = city.query("hospital", "", &sql);
        city.begin_window(60);
        city.measure("amb", 600, json!({"bed": 1}));
        city.consume(&mut consumer, seconds(2));
        let last = consumer.lines.last().unwrap();
        assert_eq!((&last["data"]["n"], &last["partial"]), (&json!(0), &json!(true)), "{last}");
        city.measure("amb", 0, json!({"bed": 1}));
        city.consume(&mut consumer, seconds(2));
        let last = consumer.lines.last().unwrap();
        assert_eq!((&last["data"]["n"], &last["partial"]), (&json!(1), &json!(null)), "{last}");
    }
}
