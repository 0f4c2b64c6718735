//! When a window is final, for senders that end, sleep and have wrong clocks.

use super::*;

const COUNT: &str = "SELECT count(*) AS n FROM t [RANGE 10m]";

#[test]
fn a_sender_that_ends_sleeps_or_restarts_closes_no_window_before_it_is_over() {
    let pauses: [fn(&mut City); 4] = [
        |city| {
            city.end("amb", "s");
            city.run_for(seconds(10));
        },
        |city| city.run_for(seconds(75)),
        |city| {
            let lease = hourglass_provider::api::Announcement { lease: Some("3s".parse().unwrap()), ..offer("t") };
            city.announce("amb", "s", lease);
            city.run_for(seconds(20));
        },
        |city| {
            city.end("amb", "s");
            city.stop("amb");
            city.run_for(seconds(10));
            city.restart("amb");
        },
    ];
    for pause in pauses {
        let mut city = city_of(&["amb"]);
        let mut consumer = city.query("hospital", "", COUNT);
        let start = city.begin_window(600);
        for _ in 0..5 {
            city.announce("amb", "s", offer("t"));
            city.measure("amb", 0, json!({}));
            pause(&mut city);
        }
        city.run_until(start + 604);
        city.read(&mut consumer);
        assert_eq!(consumer.counts(true), []);
        city.consume(&mut consumer, seconds(5));
        assert_eq!((consumer.counts(true), consumer.notices()), (whole(&[(start + 600, 5)]), vec![]));
    }
}

#[test]
fn a_producer_that_has_ended_is_missing_while_its_provider_is_out_of_reach() {
    let mut city = city_of(&["amb", "ward"]);
    let mut consumer = city.query("hospital", "", "SELECT min(spo2) AS n FROM t [RANGE 1m]");
    let end = city.begin_window(60) + 60;
    city.measure("amb", 0, json!({"spo2": 97}));
    city.end("amb", "s");
    city.run_for(seconds(2));
    city.cut("amb");
    city.announce("amb", "s", offer("t"));
    for (host, spo2) in [("amb", 70), ("ward", 98)] {
        city.measure(host, 0, json!({"spo2": spo2}));
        city.end(host, "s");
    }
    city.consume(&mut consumer, seconds(120));
    assert_eq!((consumer.counts(false), consumer.counts(true)), (without("amb/s", &[(end, 97)]), vec![]));
    city.heal("amb");
    city.consume(&mut consumer, seconds(10));
    assert_eq!((consumer.counts(true), consumer.notices()), (whole(&[(end, 70)]), vec![]));
}

#[test]
fn a_till_that_ended_and_took_a_payment_out_of_reach_raises_no_alarm() {
    let mut city = City::with_seed(5);
    city.sensor("door", "exits");
    city.sensor("till", "purchases");
    let mut guard = city.query("hospital", "", include_str!("../../../../examples/sql/shoplifting.sql"));
    city.measure("till", 0, json!({"tag_id": "earlier"}));
    city.end("till", "s");
    city.run_for(seconds(2));
    city.cut("till");
    city.announce("till", "s", offer("purchases"));
    city.measure("till", 0, json!({"tag_id": "paid"}));
    city.end("till", "s");
    city.run_for(seconds(5));
    ["paid", "stolen"].into_iter().for_each(|tag| city.measure("door", 0, json!({"tag_id": tag})));
    city.end("door", "s");
    city.run_for(seconds(900));
    city.read(&mut guard);
    assert!(guard.data().is_empty() && guard.rows(false).all(|row| row["missing"] == json!(["till/s"])));
    city.heal("till");
    city.consume(&mut guard, seconds(15));
    assert_eq!(
        (Vec::from_iter(guard.data().iter().map(|row| &row["tag_id"])), guard.notices()),
        (vec![&json!("stolen")], vec![])
    );
}

#[test]
fn a_logger_that_uploads_now_and_then_revises_the_first_windows_and_is_then_waited_for() {
    let mut city = city_of(&["steady", "logger"]);
    let mut consumer = city.query("hospital", "", "SELECT count(*) AS n FROM t [RANGE 10s]");
    let start = city.begin_window(10);
    let mut revisions = Vec::new();
    for upload in 0..4 {
        let taken = start + upload * 90..start + upload * 90 + 90;
        for second in taken.clone() {
            city.run_until(second);
            city.tick("steady", "s", [second]);
        }
        city.tick("logger", "s", taken);
        city.consume(&mut consumer, millis(900));
        revisions.push(consumer.notices().len());
    }
    city.consume(&mut consumer, seconds(200));
    assert_eq!(consumer.revised_counts(), Vec::from_iter((1..=36).map(|window| (start + window * 10, 20))));
    assert!(revisions[1] > 0 && revisions[1] == consumer.notices().len(), "{revisions:?}");
}

#[test]
fn a_reading_from_ahead_closes_nothing() {
    let mut city = city_of(&["amb"]);
    let mut consumer = city.query("hospital", r#"revise="0s""#, "SELECT count(*) AS n FROM t [RANGE 10s]");
    for index in 0..102 {
        city.measure("amb", if index == 1 { 240 } else { 0 }, json!({}));
        city.run_for(millis(500));
    }
    city.consume(&mut consumer, seconds(300));
    assert_eq!((consumer.counts(true).iter().map(|row| row.1).sum::<u64>(), consumer.notices()), (102, vec![]));
}

#[test]
fn a_fast_device_on_a_gateway_leaves_out_none_of_the_others() {
    let mut city = city_of(&["gateway"]);
    let mut consumer = city.query("hospital", r#"revise="0s""#, "SELECT count(*) AS n FROM t [RANGE 10s]");
    for ahead in [30, 0, 30, 0] {
        city.measure("gateway", ahead, json!({}));
        city.run_for(seconds(2));
    }
    city.consume(&mut consumer, seconds(120));
    assert_eq!((consumer.counts(true).iter().map(|row| row.1).sum::<u64>(), consumer.notices()), (4, vec![]));
}

#[test]
fn a_query_that_never_looks_across_producers_waits_for_each_alone() {
    let hot = "SELECT _producer, avg(temp) AS mean FROM t [RANGE 10s] GROUP BY _producer";
    let queries = [
        format!("SELECT _producer FROM ({hot}) WHERE mean > 8"),
        format!("SELECT h._producer FROM ({hot}) h JOIN t [RANGE 10s] r ON r._producer = h._producer WHERE r.temp > 8"),
        "SELECT _producer FROM t a WHERE NOT EXISTS (SELECT * FROM t b WHERE b._producer = a._producer AND b.temp < 8 \
         AND b._time BETWEEN a._time AND a._time + '5s')"
            .to_owned(),
    ];
    let mut city = city_of(&["here", "away"]);
    let consumers = queries.map(|sql| city.query("hospital", "", &sql));
    city.measure("away", 0, json!({"temp": 4}));
    city.run_for(seconds(1));
    city.cut("away");
    city.measure("here", 0, json!({"temp": 12}));
    city.end("here", "s");
    city.run_for(seconds(25));
    for mut consumer in consumers {
        city.read(&mut consumer);
        assert_eq!(consumer.data(), [json!({"_producer": "here/s"})], "{}", city.plan(&consumer));
    }
}

#[test]
fn a_provider_that_hides_a_topic_behind_a_view_is_named_in_the_row() {
    let mut city = city_of(&["open", "private"]);
    city.run_sql("private", "CREATE EXPORTED VIEW totals AS SELECT count(*) AS n FROM t [RANGE 10s]").unwrap();
    city.run_for(seconds(2));
    let mut consumer = city.query("hospital", "", "SELECT count(*) AS n FROM t [RANGE 10s]");
    ["open", "private"].into_iter().for_each(|edge| city.tick(edge, "s", [1, 2, 20]));
    city.consume(&mut consumer, seconds(2));
    assert_eq!(consumer.counts(true), without("private/s", &[(10, 2)]));
}
