//! Views in the registry, and views that a provider exports.

use hourglass_provider::api::ProblemKind;

use super::*;

#[test]
fn views_stack_are_known_everywhere_outlive_a_restart_and_are_dropped_where_they_were_made() {
    let mut city = City::with_seed(11);
    city.sensor("amb", "t");
    city.run_sql("hospital", "CREATE VIEW odd AS (SELECT * FROM t WHERE v % 2 = 1)").unwrap();
    assert_eq!(
        city.run_sql("amb", "CREATE VIEW sums AS SELECT sum(v) AS n FROM odd [RANGE 10s]").unwrap(),
        ["odd", "sums"]
    );
    for host in ["hospital", "amb"] {
        city.cut_power(host);
        city.restart(host);
    }
    city.run_for(seconds(5));
    let mut consumer = city.query("hospital", r#"lateness="0s""#, "SELECT n FROM sums WHERE n > 4");
    city.tick("amb", "s", [1, 2, 3, 11, 12, 20]);
    city.consume(&mut consumer, seconds(1));
    assert_eq!(consumer.counts(true), whole(&[(20, 11)]));

    let mut refusal = |host, sql| city.run_sql(host, sql).unwrap_err().detail;
    assert!(refusal("hospital", "DROP VIEW odd").contains("is used by the view `sums`"));
    assert!(refusal("hospital", "DROP VIEW sums").contains("was made at `amb`"));
    assert!(refusal("hospital", "CREATE VIEW odd AS SELECT v FROM t").contains("CREATE OR REPLACE"));
    assert_eq!(city.run_sql("amb", "DROP VIEW sums").unwrap(), ["odd"]);
    assert_eq!(city.run_sql("hospital", "DROP VIEW odd; DROP VIEW IF EXISTS sums").unwrap(), [""; 0]);
}

#[test]
fn an_exported_view_is_all_that_others_get_of_its_topic() {
    let mut city = City::with_seed(11);
    city.sensor("clinic", "raw");
    let mut earlier = city.open("hospital", "", r#"<producer topic="raw"/>"#);
    city.run_sql("clinic", "CREATE EXPORTED VIEW totals AS SELECT count(*) AS n FROM raw [RANGE 10s]").unwrap();
    city.run_for(seconds(1));
    city.cut_power("clinic");
    city.restart("clinic");
    city.run_for(seconds(5));

    let mut own = city.open("clinic", "", r#"<producer topic="raw"/>"#);
    let mut outside = city.query("hospital", "", "SELECT sum(n) AS n FROM totals [RANGE 20s]");
    for input in
        [r#"<producer topic="raw"/>"#, r#"<store topic="leak" at="clinic"><producer endpoint="clinic/s"/></store>"#]
    {
        assert_eq!(city.try_open("hospital", None, &hcdl("", input)).err().unwrap().kind, ProblemKind::Forbidden);
    }
    city.tick("clinic", "s", [1, 2, 11, 25]);
    [&mut earlier, &mut own, &mut outside].into_iter().for_each(|consumer| city.consume(consumer, millis(300)));
    // The second level closes its window with the first, and not a window or a lateness later.
    assert_eq!(outside.counts(true), whole(&[(20, 3)]));
    assert_eq!((earlier.gaps(), earlier.lines.len(), own.lines.len()), (vec![(None, "not allowed")], 1, 4));

    city.run_sql("clinic", "DROP VIEW totals").unwrap();
    city.run_for(seconds(1));
    city.open("hospital", "", r#"<producer topic="raw"/>"#);
}

#[test]
fn the_virtual_thermometer_offers_data_quality_and_lineage() {
    let mut city = City::with_seed(11);
    city.sensor("gateway", "motes");
    city.run_sql("gateway", include_str!("../../../../examples/sql/virtual-thermometer.sql")).unwrap();
    let mut streams = ["data", "quality", "lineage"]
        .map(|it| city.query("hospital", "", &format!("SELECT * FROM \"thermometer/{it}\"")));
    let reading = |ms, temperature: f64| (ms, json!({"mote_id": 2, "temperature": temperature, "humidity": 40}));
    city.give("gateway", "s", [reading(0, 20.0), reading(5000, 655.35), reading(10_000, 22.0), reading(40_000, 22.0)]);
    streams.iter_mut().for_each(|stream| city.consume(stream, seconds(1)));
    let [data, quality, lineage] = streams.map(|stream| stream.data());
    assert_eq!(data, [json!({"mote_id": 2, "celsius": 21.05})]);
    assert_eq!(quality, [json!({"mote_id": 2, "used": 2, "rejected": 1, "spread": 1.414, "suspect": true})]);
    assert_eq!((&lineage[0]["source"], ms_of(&lineage[0]["last_reading"])), (&json!("gateway/s"), 10_000));
}
