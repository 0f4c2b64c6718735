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

#[test]
fn a_view_whose_window_is_open_is_not_idle_and_one_that_gives_no_rows_holds_nothing_back() {
    let mut city = City::with_seed(11);
    for clinic in ["busy", "slow", "mute"] {
        city.sensor(clinic, "visits");
        let view = "SELECT count(*) AS n FROM visits [RANGE 90s] HAVING min(_producer) <> 'mute/s'";
        city.run_sql(clinic, &format!("CREATE EXPORTED VIEW totals AS {view}")).unwrap();
    }
    let mut consumer = city.query("hospital", "", "SELECT sum(n) AS n FROM totals [RANGE 90s]");
    for round in 0..100 {
        let clinics = ["busy", "mute", "slow"].into_iter().take(if round % 3 == 0 { 3 } else { 2 });
        clinics.for_each(|clinic| city.publish(clinic, "s", round..round + 1));
        city.consume(&mut consumer, seconds(3));
    }
    assert_eq!((&consumer.data()[1..3], consumer.notices()), (&[json!({"n": 40}), json!({"n": 40})][..], vec![]));
}

#[test]
fn a_view_that_is_replaced_leaves_no_rows_and_one_whose_window_has_failed_says_so() {
    let mut city = City::founded(11, |settings| (settings.max_query_bytes, settings.max_query_disk) = (64 << 10, 1));
    city.announce("hospital", "s", offer("t"));
    let export = |city: &mut City, count: &str| {
        let sql = format!("CREATE OR REPLACE EXPORTED VIEW totals AS SELECT count({count}) AS n FROM t [RANGE 1h]");
        city.run_sql("hospital", &sql).unwrap();
        city.run_for(seconds(1));
    };
    export(&mut city, "DISTINCT v");
    let mut reader = city.query("hospital", "", "SELECT * FROM totals");
    city.give("hospital", "s", (0..37_000).map(|v| (v * 100, json!({"v": v}))));
    city.consume(&mut reader, seconds(3));
    assert!(
        reader.notices() == ["failed"] && ms_of(&reader.lines[0]["window"]["end"]) == 3_600_000,
        "{:?}",
        reader.lines
    );
    export(&mut city, "*");
    city.tick("hospital", "s", [7200, 11_000]);
    let mut reader = city.open("hospital", r#"from="start""#, &element("", "SELECT * FROM totals"));
    city.consume(&mut reader, seconds(2));
    assert_eq!((reader.data(), reader.notices()), (vec![json!({"n": 1})], vec![]));

    city.run_sql("hospital", "CREATE VIEW a AS SELECT * FROM t; CREATE VIEW b AS SELECT * FROM a").unwrap();
    let circle = city.run_sql("hospital", "CREATE OR REPLACE VIEW a AS SELECT * FROM b").unwrap_err();
    assert!(circle.detail.contains("which is built on it"), "{circle}");
}

#[test]
fn a_producer_that_a_query_may_not_read_stays_missing_across_a_restart() {
    let mut city = city_of(&["open", "clinic"]);
    city.run_sql("clinic", "CREATE EXPORTED VIEW totals AS SELECT count(*) AS n FROM t [RANGE 10s]").unwrap();
    city.edge("ward", "hospital");
    city.announce("ward", "s", offer("t"));
    city.run_for(seconds(2));
    let mut consumer = city.query("ward", "", "SELECT count(*) AS n FROM t [RANGE 10s]");
    city.tick("open", "s", [1, 40]);
    city.run_for(seconds(2));
    city.cut("ward");
    city.cut_power("ward");
    city.restart("ward");
    city.tick("ward", "s", [2, 40]);
    city.consume(&mut consumer, seconds(3));
    assert_eq!(consumer.counts(true), without("clinic/s", &[(10, 2)]));
}
