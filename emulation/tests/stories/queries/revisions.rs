//! What a late reading does to rows that were final.

use super::*;

const COUNT: &str = "SELECT count(*) AS n FROM t [RANGE 10s]";

fn revisions(consumer: &Consumer) -> Vec<(i64, u64, Value)> {
    let notices = consumer.lines.iter().filter(|line| line["notice"] == "revised");
    notices
        .map(|it| (ms_of(&it["window"]["end"]) / 1000, it["revision"].as_u64().unwrap(), it["rows"].clone()))
        .collect()
}

#[test]
fn a_burst_of_late_readings_revises_each_window_once_whenever_the_power_is_cut() {
    for cut_after in [0, 5, 400, 1010, 1100, 1400] {
        let mut city = city_of(&["amb"]);
        let mut consumer = city.query("hospital", "", COUNT);
        city.tick("amb", "s", [1, 11, 21, 40]);
        city.consume(&mut consumer, seconds(1));
        for second in [2, 3, 22] {
            city.tick("amb", "s", [second]);
            city.run_for(millis(50));
        }
        city.run_for(millis(cut_after));
        city.cut_power("hospital");
        city.restart("hospital");
        city.consume(&mut consumer, seconds(8));
        city.tick("amb", "s", [4]);
        city.consume(&mut consumer, seconds(2));
        let rows = |n: u8| json!([{"n": n}]);
        assert_eq!(revisions(&consumer), [(10, 1, rows(3)), (30, 1, rows(2)), (10, 2, rows(4))], "{cut_after}");
    }
}

#[test]
fn late_readings_are_not_held_back_by_a_source_that_has_restarted() {
    let mut city = city_of(&["amb"]);
    let mut consumer = city.query("hospital", "", COUNT);
    city.tick("amb", "s", [1, 40]);
    city.consume(&mut consumer, seconds(1));
    city.cut_power("amb");
    city.restart("amb");
    city.run_for(seconds(3));
    for (revision, second) in [(1, 2), (2, 3), (3, 4)] {
        city.tick("amb", "s", [second]);
        city.consume(&mut consumer, seconds(3));
        assert_eq!(revisions(&consumer).last(), Some(&(10, revision, json!([{"n": revision + 1}]))));
    }
}

#[test]
fn a_late_payment_withdraws_its_alarm() {
    let mut city = City::with_seed(5);
    city.sensor("door", "exits");
    city.sensor("till", "purchases");
    let mut guard = city.query("hospital", "", include_str!("../../../../examples/sql/shoplifting.sql"));
    city.give("door", "s", [(5000, json!({"tag_id": "paid"})), (6000, json!({"tag_id": "stolen"}))]);
    ["door", "till"].into_iter().for_each(|edge| city.end(edge, "s"));
    city.consume(&mut guard, seconds(2));
    assert_eq!(guard.data().len(), 2);
    city.announce("till", "s", offer("purchases"));
    city.give("till", "s", [(1000, json!({"tag_id": "paid"}))]);
    city.consume(&mut guard, seconds(3));
    assert_eq!(revisions(&guard), [(5, 1, json!([]))]);
    assert_eq!(Vec::from_iter(guard.revised_rows().iter().map(|(_, row)| &row["tag_id"])), ["stolen"]);
}

#[test]
fn a_revision_passes_through_views_stores_and_further_queries() {
    let mut city = city_of(&["clinic"]);
    city.run_sql("clinic", &format!("CREATE EXPORTED VIEW totals AS {COUNT}")).unwrap();
    city.run_for(seconds(2));
    let stored = r#"<query><sql>SELECT sum(n) AS n FROM kept [RANGE 20s]</sql>
        <store topic="kept"><query wait="true"><sql>SELECT * FROM totals</sql></query></store></query>"#;
    let mut sums =
        [city.query("hospital", "", "SELECT sum(n) AS n FROM totals [RANGE 20s]"), city.open("hospital", "", stored)];
    let mut rows = [
        city.query("hospital", "", "SELECT * FROM totals"),
        city.open("hospital", "", r#"<producer topic="totals"/>"#),
    ];
    let mut alarms = city.query("hospital", "", "SELECT n FROM totals WHERE n < 2");
    city.tick("clinic", "s", [1, 11, 12, 41, 61]);
    city.run_for(seconds(3));
    city.tick("clinic", "s", [2, 3]);
    city.run_for(seconds(6));
    sums.iter_mut().chain(&mut rows).chain([&mut alarms]).for_each(|consumer| city.read(consumer));
    for consumer in sums {
        assert_eq!((consumer.counts(true)[0].1, revisions(&consumer)), (3, vec![(20, 1, json!([{"n": 5}]))]));
    }
    for consumer in rows {
        assert_eq!(consumer.revised_counts(), [(10, 3), (20, 2), (50, 1)]);
    }
    assert_eq!(alarms.revised_counts(), [(50, 1)]);
}

#[test]
fn a_reading_is_late_only_past_the_period_and_that_pauses_while_a_missing_provider_is_away() {
    let mut city = city_of(&["here", "away"]);
    let mut consumer = city.query("hospital", r#"revise="20s" max-wait="5s""#, COUNT);
    let start = city.begin_window(10);
    city.cut("away");
    for edge in ["here", "away"] {
        city.tick(edge, "s", [start]);
        city.end(edge, "s");
    }
    city.consume(&mut consumer, seconds(200));
    assert_eq!(consumer.counts(true), without("away/s", &[(start + 10, 1)]));
    city.heal("away");
    city.consume(&mut consumer, seconds(60));
    assert_eq!(consumer.lines.last().unwrap()["missing"], json!([]));
    city.announce("here", "s", offer("t"));
    city.tick("here", "s", [start + 1]);
    city.consume(&mut consumer, seconds(3));
    assert_eq!((consumer.revised_counts(), consumer.notices()), (vec![(start + 10, 2)], vec!["revised", "late"]));
}

#[test]
fn withdrawing_an_alarm_keeps_the_other_rows_of_its_time() {
    let mut city = city_of(&["amb"]);
    let sql = "SELECT 'seen' AS what FROM t WHERE id > 0 UNION ALL SELECT 'alarm' FROM t a WHERE id > 0 AND NOT EXISTS \
               (SELECT * FROM t b WHERE b.answers = a.id AND b._time BETWEEN a._time AND a._time + '5s')";
    let mut consumer = city.query("hospital", "", sql);
    for reading in [(1000, json!({"id": 1})), (60_000, json!({})), (2000, json!({"answers": 1}))] {
        city.give("amb", "s", [reading]);
        city.consume(&mut consumer, seconds(3));
    }
    assert_eq!((consumer.data().len(), revisions(&consumer)), (2, vec![(1, 1, json!([{"what": "seen"}]))]));
}

#[test]
fn a_producer_that_returns_after_it_was_forgotten_gives_no_window_twice() {
    let mut city = City::founded(3, |settings| settings.retain = seconds(20));
    city.sensor("amb", "t");
    city.announce("amb", "other", offer("t"));
    let sql = "SELECT _producer, count(*) AS n FROM t [RANGE 10s] GROUP BY _producer";
    let mut consumer = city.query("hospital", r#"revise="10s""#, sql);
    city.tick("amb", "s", [1, 2]);
    city.end("amb", "s");
    city.consume(&mut consumer, seconds(300));
    city.announce("amb", "s", offer("t"));
    city.tick("amb", "s", [3, 21]);
    city.end("amb", "s");
    city.consume(&mut consumer, seconds(10));
    assert_eq!((consumer.counts(true), consumer.notices()), (whole(&[(10, 2), (30, 1)]), vec!["late"]));
}

#[test]
fn a_lone_quiet_producer_is_waited_for_no_longer_than_asked_and_is_not_missing_from_its_own_revision() {
    let mut city = city_of(&["amb"]);
    let mut consumer = city.query("hospital", r#"max-wait="5s""#, COUNT);
    let start = city.begin_window(10);
    city.tick("amb", "s", [start]);
    city.consume(&mut consumer, seconds(22));
    assert_eq!(consumer.counts(true), whole(&[(start + 10, 1)]));
    city.tick("amb", "s", [start + 1]);
    city.consume(&mut consumer, seconds(3));
    assert_eq!((revisions(&consumer).len(), &consumer.lines.last().unwrap()["missing"]), (1, &json!([])));
}
