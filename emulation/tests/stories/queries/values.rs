//! What values and names mean.

use super::*;

/// The rows of a query over the whole of the topic `t`.
#[track_caller]
fn rows_of(sql: &str, readings: impl IntoIterator<Item = (i64, Value)>) -> Consumer {
    let mut city = City::with_seed(1);
    city.announce("hospital", "s", offer("t"));
    city.give("hospital", "s", readings);
    let mut consumer = city.open("hospital", RANGE, &element("", sql));
    city.consume(&mut consumer, seconds(1));
    assert!(consumer.complete);
    consumer
}

fn column(sql: &str, readings: impl IntoIterator<Item = Value>) -> Value {
    let rows = rows_of(sql, (0..).step_by(1000).zip(readings)).data();
    rows.iter().map(|row| row["v"].clone()).collect()
}

#[test]
fn the_spelling_of_a_number_changes_no_result() {
    let spellings = [json!({"c": 21}), json!({"c": 21.0}), json!({"c": "21"})];
    assert_eq!(column("SELECT c*9/5+32 AS v FROM t", spellings.clone()), json!([69.8, 69.8, 69.8]));
    assert_eq!(column("SELECT div(c, 2) = 10 AS v FROM t", spellings), json!([true, true, true]));
}

#[test]
fn quoted_numbers_are_ordered_as_numbers() {
    let quoted = || ["98", "100", "9"].map(|x| json!({"x": x, "limit": "95"}));
    assert_eq!(column("SELECT max(x) || ' ' || min(x) AS v FROM t [RANGE 1m]", quoted()), json!(["100 9"]));
    assert_eq!(column("SELECT x AS v FROM t [RANGE 1m] ORDER BY x DESC LIMIT 2", quoted()), json!(["100", "98"]));
    assert_eq!(column("SELECT x AS v FROM t WHERE x > \"limit\"", quoted()), json!(["98", "100"]));
    assert_eq!(column("SELECT greatest(x, \"limit\") AS v FROM t", quoted()), json!(["98", "100", "95"]));
    let many = (1..=12).map(|x| json!({"x": x.to_string()}));
    let greatest = "SELECT x AS v FROM t [RANGE 1m] WHERE x >= ALL (SELECT x FROM t [RANGE 1m])";
    assert_eq!(column(greatest, many), json!(["12"]));
    let mixed = [json!("9"), json!("n/a"), json!("10"), json!(2)].map(|x| json!({"x": x}));
    assert_eq!(column("SELECT max(x) AS v FROM t [RANGE 1m]", mixed), json!([10]));
}

#[test]
fn a_number_joins_text_that_spells_it_and_two_texts_stay_apart() {
    let ids = [json!({"side": "a", "id": 7}), json!({"side": "b", "id": "7"}), json!({"side": "b", "id": "8"})];
    let on = "a.id = b.id AND a.side = 'a' AND b.side = 'b'";
    for sql in [
        format!("SELECT b.id AS v FROM t [RANGE 1m] a JOIN t [RANGE 1m] b ON {on}"),
        format!("SELECT b.id AS v FROM t a JOIN t b ON {on} AND abs(a._time - b._time) < '1m'"),
    ] {
        assert_eq!(column(&sql, ids.clone()), json!(["7"]), "{sql}");
    }
    let texts = ["007", "7"].map(|id| json!({"id": id}));
    assert_eq!(column("SELECT count(DISTINCT id) AS v FROM t [RANGE 1m]", texts), json!([2]));
}

#[test]
fn a_reading_keeps_its_own_time_through_a_window_that_does_not_group_it() {
    let sql = "WITH w AS (SELECT * FROM t [RANGE 1m]) SELECT v FROM w ORDER BY _time DESC LIMIT 1";
    assert_eq!(column(sql, [1, 2, 3].map(|v| json!({"v": v}))), json!([3]));
}

#[test]
fn weeks_months_and_years_follow_the_calendar() {
    // Wednesday, 4 March 2020.
    let reading = (63 * 86_400_000, json!({}));
    for (range, start, end) in [
        ("1 year", "2020-01-01", "2021-01-01"),
        ("1 month", "2020-03-01", "2020-04-01"),
        ("1 week", "2020-03-02", "2020-03-09"),
        ("7d", "2020-02-27", "2020-03-05"),
    ] {
        let consumer = rows_of(&format!("SELECT count(*) FROM t [RANGE BY '{range}']"), [reading.clone()]);
        assert_eq!(["start", "end"].map(|key| &consumer.lines[0]["window"][key].as_str().unwrap()[..10]), [start, end]);
    }
}

#[test]
fn rounding_goes_by_the_digits_as_written() {
    assert_eq!(column("SELECT trunc(x, 2) AS v FROM t", [json!({"x": 4.35})]), json!([4.35]));
    assert_eq!(column("SELECT round(x, 2) AS v FROM t", [json!({"x": 1.005})]), json!([1.01]));
}

#[test]
fn group_by_takes_a_field_before_an_alias_of_its_name() {
    let readings = [1, 2, 3].map(|x| json!({"x": x}));
    assert_eq!(
        column("SELECT x % 2 AS x, count(*) AS v FROM t [RANGE 1m] GROUP BY x", readings.clone()),
        json!([1, 1, 1])
    );
    assert_eq!(column("SELECT x % 2 AS odd, count(*) AS v FROM t [RANGE 1m] GROUP BY odd", readings), json!([1, 2]));
}

#[test]
fn a_tracked_count_of_a_range_holds_its_bound_for_fractions() {
    let temps = Vec::from_iter((0..20_000).map(|index| 22.0 + f64::from(index % 1000) / 100.0));
    let exact = temps.iter().filter(|temp| (25.0..=30.0).contains(*temp)).count() as f64;
    let consumer = rows_of(
        "SELECT range_count(temp, 25, 30) AS n FROM t WITHIN 0.05",
        temps.iter().map(|temp| (0, json!({"temp": temp}))),
    );
    let last = consumer.lines.last().unwrap();
    assert!((last["data"]["n"].as_f64().unwrap() - exact).abs() <= last["error"]["n"].as_f64().unwrap(), "{last}");
}

#[test]
fn a_filter_and_a_query_read_a_payload_alike_and_the_filter_counts_what_it_cannot_judge() {
    let mut city = city_of(&["amb"]);
    let mut filter =
        city.open("hospital", "", r#"<filter where="spo2 &lt; 90 OR value &gt; 8"><producer topic="t"/></filter>"#);
    let mut query =
        city.query("hospital", "", "SELECT coalesce(spo2, value) + 0 AS v FROM t WHERE spo2 < 90 OR value > 8");
    let mut items = ItemsBuilder::default();
    items.push(PayloadKind::Json, None, br#"{"spo2":"80"}"#);
    items.push(PayloadKind::Text, None, b"{\"spo2\":81}\0");
    items.push(PayloadKind::Text, None, br#"{"spo2":82,"pulse":nan}"#);
    items.push(PayloadKind::Json, None, b"21.5");
    items.push(PayloadKind::Json, None, br#"{"spo2":"low"}"#);
    city.must("amb", accept("s", items.finish()));
    [&mut filter, &mut query].into_iter().for_each(|consumer| city.consume(consumer, seconds(8)));
    assert_eq!(Vec::from_iter(query.data().iter().map(|row| row["v"].as_f64().unwrap())), [80.0, 81.0, 82.0, 21.5]);
    assert_eq!(Vec::from_iter(filter.lines.iter().map(|line| &line["seq"])), [1, 2, 3, 4]);
    assert_eq!(filter.lines[1]["data"], "{\"spo2\":81}\0");
    for consumer in [filter, query] {
        let warnings = city.warnings(&consumer);
        assert!(warnings.iter().any(|it| it.contains("1 reading") && it.contains("`spo2`")), "{warnings:?}");
    }
}
