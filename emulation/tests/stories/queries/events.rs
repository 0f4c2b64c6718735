//! The example events, and where a join runs.

use super::*;

const SHOPLIFTING: &str = include_str!("../../../../examples/sql/shoplifting.sql");
const DANGER: &str = include_str!("../../../../examples/sql/person-in-danger.sql");

#[test]
fn a_till_that_is_out_of_reach_never_raises_a_false_alarm() {
    let mut city = City::with_seed(5);
    city.sensor("door", "exits");
    city.sensor("till", "purchases");
    let mut guard = city.query("hospital", r#"lateness="1s" idle="2s" max-wait="5s""#, SHOPLIFTING);
    city.run_for(seconds(1));
    city.cut("till");
    city.give("till", "s", [(1000, json!({"tag_id": "paid"}))]);
    city.give("door", "s", [(5000, json!({"tag_id": "paid"})), (6000, json!({"tag_id": "stolen"}))]);
    city.consume(&mut guard, seconds(60));
    let suspects = Vec::from_iter(guard.rows(false).map(|row| (row["data"]["tag_id"].clone(), row["missing"].clone())));
    assert_eq!(suspects, ["paid", "stolen"].map(|tag| (json!(tag), json!(["till/s"]))));
    assert_eq!(guard.data(), [] as [Value; 0]);
    city.heal("till");
    city.consume(&mut guard, seconds(5));
    assert_eq!(guard.data(), [json!({"tag_id": "stolen", "door": null, "left_at": time_of(6000).to_string()})]);
}

#[test]
fn a_person_in_danger_is_reported_at_once_though_another_sensor_is_out_of_reach() {
    let mut city = City::with_seed(5);
    [("smoke", "fires"), ("badges", "people"), ("annex", "people")]
        .into_iter()
        .for_each(|(edge, topic)| city.sensor(edge, topic));
    let mut warden = city.query("hospital", "", DANGER);
    city.cut("annex");
    let person = |second: i64, name: &str, room: u8| (second * 1000, json!({"person": name, "room": room}));
    city.give("badges", "s", [person(9, "left", 1), person(10, "early", 1), person(20, "elsewhere", 2)]);
    city.give("smoke", "s", [(20_000, json!({"room": 1}))]);
    city.give("badges", "s", [person(30, "late", 1), person(31, "after", 1)]);
    city.consume(&mut warden, millis(300));
    assert_eq!(warden.data(), ["early", "late"].map(|name| json!({"person": name, "room": 1})));
}

#[test]
fn a_static_table_is_joined_at_the_edge_so_that_strangers_never_cross_the_link() {
    let mut city = City::with_seed(5);
    city.sensor("amb", "vitals");
    city.run_sql("hospital", "CREATE TABLE watched (n, why) AS VALUES (7, 'seven'), (4000, 'later')").unwrap();
    let mut consumer =
        city.query("hospital", "", "SELECT w.why, v.trace > 0 AS has_trace FROM watched w JOIN vitals v USING (n)");
    let before = city.sent_bytes("amb");
    city.publish("amb", "s", 0..5000);
    city.consume(&mut consumer, seconds(1));
    assert_eq!(consumer.data(), ["seven", "later"].map(|why| json!({"why": why, "has_trace": true})));
    assert!(city.sent_bytes("amb") - before < 1000);
}

#[test]
fn a_purchase_from_before_the_query_began_is_no_theft() {
    let mut city = City::with_seed(5);
    city.sensor("door", "exits");
    city.sensor("till", "purchases");
    city.give("till", "s", [(1000, json!({"tag_id": "paid"}))]);
    city.give("door", "s", [(1000, json!({"tag_id": "long gone"}))]);
    city.run_for(seconds(600));
    let mut guard = city.query("hospital", r#"idle="2s""#, SHOPLIFTING);
    city.give("door", "s", [(5000, json!({"tag_id": "paid"})), (6000, json!({"tag_id": "stolen"}))]);
    city.consume(&mut guard, seconds(10));
    assert_eq!(Vec::from_iter(guard.data().iter().map(|row| &row["tag_id"])), ["stolen"]);
}
