//! Stream SQL.

mod cascades;
mod differential;
mod drawn;
mod events;
mod finality;
mod memory;
mod outages;
mod ranges;
mod revisions;
mod senders;
mod sqlite;
mod tracking;
mod values;
mod views;

use hourglass_hcdl::{Circuit, HcdlLimits, Query};
use hourglass_model::items::ItemsBuilder;
use hourglass_model::{PayloadKind, Timestamp};
use hourglass_provider::api::{Answer, Problem, Request, SqlRights};
use serde_json::{Value, json};

use crate::city::*;

/// Event times count from here, in milliseconds: long before any provider's clock, and a multiple of every slide.
const ORIGIN: i64 = 1_577_836_800_000;

fn time_of(ms: i64) -> Timestamp {
    Timestamp::from_micros((ORIGIN + ms) * 1000)
}

fn ms_of(time: &Value) -> i64 {
    time.as_str().unwrap().parse::<Timestamp>().unwrap().as_micros().div_euclid(1000) - ORIGIN
}

/// A `query` element that waits for its producers.
fn element(attributes: &str, sql: &str) -> String {
    format!(r#"<query wait="true" {attributes}><sql><![CDATA[{sql}]]></sql></query>"#)
}

/// Edges with one producer each, `s`, on the topic `t`.
fn city_of(edges: &[&str]) -> City {
    let mut city = City::with_seed(3);
    edges.iter().for_each(|edge| city.sensor(edge, "t"));
    city
}

const RANGE: &str = r#"from="start" until="now""#;

impl City {
    #[track_caller]
    fn query(&mut self, host: &str, attributes: &str, sql: &str) -> Consumer {
        self.open(host, r#"lease="24h""#, &element(attributes, sql))
    }

    /// A script with no SELECT.
    fn run_sql(&mut self, host: &str, sql: &str) -> Result<Vec<String>, Problem> {
        let circuit = Circuit::of_query(Query { sql: sql.to_owned(), ..Query::default() }).into();
        let Answer::Views { views, .. } =
            self.ask(host, Request::RunSql { name: None, circuit, rights: SqlRights::ChangeViews })?
        else {
            panic!("{sql} opened a circuit")
        };
        Ok(views.into_iter().map(|view| view.name).collect())
    }

    /// Readings, each at so many milliseconds.
    #[track_caller]
    fn give(&mut self, host: &str, service: &str, readings: impl IntoIterator<Item = (i64, Value)>) {
        let mut items = ItemsBuilder::default();
        for (ms, reading) in readings {
            items.push(PayloadKind::Json, Some(time_of(ms)), reading.to_string().as_bytes());
        }
        self.must(host, accept(service, items.finish()));
    }

    /// A reading with nothing in it at each of these seconds.
    #[track_caller]
    fn tick(&mut self, host: &str, service: &str, seconds: impl IntoIterator<Item = i64>) {
        self.give(host, service, seconds.into_iter().map(|second| (second * 1000, json!({"v": second}))));
    }

    /// A reading at a producer named `s`, by a clock that is so many seconds ahead.
    #[track_caller]
    fn measure(&mut self, host: &str, ahead: i64, reading: Value) {
        self.give(host, "s", [(self.wall_ms() + ahead * 1000, reading)]);
    }

    /// Runs until a window of so many seconds has just begun, and gives that second.
    fn begin_window(&mut self, length: i64) -> i64 {
        let start = (self.wall_ms() / 1000 / length + 1) * length;
        self.run_until(start);
        start
    }

    fn run_until(&mut self, second: i64) {
        let wait = second * 1000 - self.wall_ms();
        self.run_for(millis(wait.max(0) as u64));
    }

    /// The true wall time.
    fn wall_ms(&self) -> i64 {
        self.wall().as_micros() / 1000 - ORIGIN
    }

    /// An edge with one producer, `s`.
    fn sensor(&mut self, edge: &str, topic: &str) {
        self.edge(edge, "hospital");
        self.announce(edge, "s", offer(topic));
    }

    fn plan(&mut self, consumer: &Consumer) -> String {
        self.view(consumer).managed.unwrap().plan.unwrap()
    }

    fn warnings(&mut self, consumer: &Consumer) -> Vec<String> {
        self.view(consumer).managed.unwrap().warnings.into_iter().collect()
    }
}

impl Consumer {
    fn rows(&self, is_final: bool) -> impl Iterator<Item = &Value> {
        self.lines.iter().filter(move |line| line["final"] == is_final)
    }

    fn data(&self) -> Vec<Value> {
        self.rows(true).map(|line| line["data"].clone()).collect()
    }

    /// The final rows once the revisions are applied, each with the first millisecond after its time.
    fn revised_rows(&self) -> Vec<(i64, Value)> {
        let mut rows: Vec<(i64, &Value, &Value)> = Vec::new();
        for line in &self.lines {
            if line["final"] == true {
                rows.push((ms_of(&line["time"]) + 1, &line["producer"], &line["data"]));
            } else if line["notice"] == "revised" {
                let (end, producer) = (&line["window"]["end"], &line["producer"]);
                let end =
                    (end.as_str().unwrap().parse::<Timestamp>().unwrap().as_micros() - 1).div_euclid(1000) - ORIGIN + 1;
                rows.retain(|(time, own, _)| *time != end || !(producer.is_null() || *own == producer));
                rows.extend(line["rows"].as_array().unwrap().iter().map(|row| (end, producer, row)));
            }
        }
        rows.sort_by_key(|(end, ..)| *end);
        rows.into_iter().map(|(end, _, row)| (end, row.clone())).collect()
    }

    /// Each window's end in seconds and its `n`, once the revisions are applied.
    fn revised_counts(&self) -> Vec<(i64, u64)> {
        self.revised_rows().into_iter().map(|(end, row)| (end / 1000, row["n"].as_u64().unwrap())).collect()
    }

    /// Each row's window's end in seconds, its `n`, and who is missing.
    fn counts(&self, is_final: bool) -> Vec<(i64, u64, String)> {
        let missing = |line: &Value| {
            Vec::from_iter(line["missing"].as_array().unwrap().iter().map(|it| it.as_str().unwrap())).join(" ")
        };
        self.rows(is_final)
            .map(|line| (ms_of(&line["window"]["end"]) / 1000, line["data"]["n"].as_u64().unwrap(), missing(line)))
            .collect()
    }
}

fn whole(counts: &[(i64, u64)]) -> Vec<(i64, u64, String)> {
    without("", counts)
}

fn without(missing: &str, counts: &[(i64, u64)]) -> Vec<(i64, u64, String)> {
    counts.iter().map(|(end, count)| (*end, *count, missing.to_owned())).collect()
}

#[test]
fn a_query_takes_the_elements_in_it_as_its_tables_and_its_realized_hcdl_can_be_posted_again() {
    let mut city = City::with_seed(1);
    city.sensor("amb", "vitals");
    let input = r#"<filter where="n &gt; 1"><query id="q" lateness="0s"><sql>SELECT count(*) AS n FROM odd [RANGE 10s]</sql>
        <filter id="odd" where="v % 2 = 1"><producer topic="vitals"/></filter></query></filter>"#;
    let mut first = city.open("hospital", "", input);
    let realized = city.view(&first).managed.unwrap().hcdl;
    assert_eq!(Circuit::parse(&realized, &HcdlLimits::default()).unwrap().realization().to_string(), "fully realized");
    let mut second = city.try_open("hospital", None, &realized).unwrap();
    city.tick("amb", "s", [1, 2, 3, 11, 12, 21]);
    for consumer in [&mut first, &mut second] {
        city.consume(consumer, seconds(1));
        assert_eq!(consumer.counts(true), whole(&[(10, 2)]));
    }
}

#[test]
fn ids_beyond_a_float_stay_apart_in_a_group() {
    let mut city = City::with_seed(1);
    city.sensor("amb", "tags");
    let mut consumer = city.query("hospital", "", "SELECT id, count(*) AS n FROM tags [RANGE 1m] GROUP BY id");
    let ids = [9_007_199_254_740_992, 9_007_199_254_740_993, u64::MAX];
    city.give("amb", "s", ids.iter().chain(&ids[1..2]).map(|id| (0, json!({"id": id}))));
    city.end("amb", "s");
    city.consume(&mut consumer, seconds(1));
    assert_eq!(
        consumer.data(),
        [json!({"id": ids[0], "n": 1}), json!({"id": ids[1], "n": 2}), json!({"id": ids[2], "n": 1})]
    );
}

#[test]
fn a_wrong_type_is_counted_and_a_field_that_nobody_has_is_named() {
    let mut city = City::with_seed(1);
    city.sensor("amb", "t");
    let mut consumer =
        city.query("hospital", "", "SELECT avg(temp) AS mean, max(temp) AS top, max(tmep) AS none FROM t [RANGE 1m]");
    city.give(
        "amb",
        "s",
        [json!(20), json!("n/a"), json!(22.5), json!(null), json!([1])].map(|temp| (0, json!({"temp": temp}))),
    );
    city.end("amb", "s");
    city.consume(&mut consumer, seconds(1));
    assert_eq!(consumer.data(), [json!({"mean": 21.25, "top": 22.5, "none": null})]);
    let warnings = city.warnings(&consumer);
    assert!(
        matches!(&warnings[..], [wrong, unseen] if wrong.starts_with("2 readings") && wrong.contains("`temp`") && unseen.contains("`tmep`")),
        "{warnings:?}"
    );
}

#[test]
fn every_provider_reports_its_health_while_it_is_asked_and_not_before() {
    let mut city = City::with_seed(1);
    city.sensor("amb", "vitals");
    city.core("county", "hospital");
    city.run_for(seconds(30));
    assert_eq!((city.status("amb").unclaimed_items, city.services("hospital", "#").len()), (0, 1));
    let sql = "SELECT provider, role, max(connected_peers) AS peers FROM $health [RANGE 10s] GROUP BY provider, role";
    let mut consumer = city.query("amb", "", sql);
    city.receive(&mut consumer, 3, seconds(30));
    let peers = [("amb", "edge", 1), ("county", "core", 1), ("hospital", "core", 2)];
    city.consume(&mut consumer, seconds(20));
    assert_eq!(
        consumer.data()[..3],
        peers.map(|(provider, role, peers)| json!({"provider": provider, "role": role, "peers": peers}))
    );
}
