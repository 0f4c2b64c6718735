//! What the dialect means, what it refuses, and that no text can make it panic. Rows are also compared with SQLite's,
//! over a network, in the emulator's stories.

use hourglass_hcdl::Query;
use hourglass_model::entry::Run;
use hourglass_model::items::ItemsBuilder;
use hourglass_model::operator::Emission;
use hourglass_model::{Epoch, PayloadKind, Timestamp};
use hourglass_query::{Plan, Source};
use hourglass_sql::compile;

/// One a second on the topic `t`, from the start of 2020.
const READINGS: [&str; 4] = [
    r#"{"k":"a","v":1,"at":{"x":5},"end":7}"#,
    r#"{"k":"b","v":2.5}"#,
    r#"{"k":"a","v":4,"Odd name":true}"#,
    r#"{"v":null}"#,
];

fn plan(sql: &str) -> Result<Option<Plan>, String> {
    let compiled = compile(
        &Query { sql: sql.to_owned(), ..Query::default() },
        Some(&Default::default()),
        hourglass_query::DEFAULT_MEMORY,
    );
    compiled.map(|compiled| compiled.plan).map_err(|diagnostics| diagnostics.to_string())
}

fn rows_of(plan: &Plan) -> String {
    let mut items = ItemsBuilder::default();
    for (second, reading) in (1_577_836_800..).zip(READINGS) {
        items.push(PayloadKind::Json, Some(Timestamp::from_micros(second * 1_000_000)), reading.as_bytes());
    }
    let runs = items.finish().into_iter().map(|items| Run::new(Epoch(0), 1, Timestamp::default(), items)).collect();
    let predicates = [("town".to_owned(), hourglass_model::Value::Text("Boston".into()))].into_iter().collect();
    let source = Source { endpoint: "amb/s".parse().unwrap(), topic: "t".parse().unwrap(), predicates, runs };
    let rows = plan.evaluate(&[source]).into_iter().map(|emission| match emission {
        Emission::Row(row) => String::from_utf8(row.json).unwrap(),
        other => format!("{other:?}"),
    });
    Vec::from_iter(rows).join(" ")
}

const MEANINGS: &[(&str, &str)] = &[
    ("SELECT * FROM t WHERE v > 2 AND k = 'b'", r#"{"k":"b","v":2.5}"#),
    (
        "select at.x, end, _meta.town, _producer from t where v = 1",
        r#"{"x":5,"end":7,"town":"Boston","_producer":"amb/s"}"#,
    ),
    (r#"SELECT v FROM t WHERE "Odd name""#, r#"{"v":4}"#),
    ("SELECT _time + INTERVAL '90' minute AS later FROM t WHERE v = 1", r#"{"later":"2020-01-01T01:30:00.000Z"}"#),
    ("SELECT extract(year FROM _time) AS y, v::text || '!' AS s FROM t WHERE v = 4", r#"{"y":2020,"s":"4!"}"#),
    ("SELECT count(*), count(v), sum(v), min(k) FROM t [RANGE 1m]", r#"{"count":4,"count_2":3,"sum":7.5,"min":"a"}"#),
    ("SELECT stddev(v) AS s FROM t [Range By '1 min' Slide By '1 min']", r#"{"s":1.5}"#),
    ("SELECT k FROM t [RANGE 1m] GROUP BY k ORDER BY sum(v) DESC NULLS LAST LIMIT 1", r#"{"k":"a"}"#),
    ("SELECT TOP 1 v FROM t [RANGE 2s] ORDER BY v", r#"{"v":1} {"v":4}"#),
    ("SELECT sum(v) AS s FROM t [ROWS 2, SLIDE 1]", r#"{"s":1} {"s":3.5} {"s":6.5} {"s":4}"#),
    ("SELECT count(*) AS n FROM t [RANGE 1s] WHERE k = 'b'", r#"{"n":1}"#),
    ("SELECT _window_end AS e FROM t [RANGE 1d] GROUP BY k HAVING k = 'a'", r#"{"e":"2020-01-02T00:00:00.000Z"}"#),
    ("WITH a AS (SELECT v FROM t WHERE k = 'a') SELECT max(v) AS m FROM a [RANGE 1m]", r#"{"m":4}"#),
    ("SELECT n FROM t JOIN (VALUES ('b', 9)) AS s (k, n) USING (k)", r#"{"n":9}"#),
    ("SELECT v FROM t [RANGE 1m] WHERE v >= ALL (SELECT v FROM t [RANGE 1m] WHERE k = 'a')", r#"{"v":4}"#),
    ("SELECT v FROM t [RANGE 1m] WHERE v >= ALL (SELECT v FROM t [RANGE 1m])", ""),
    ("CREATE TEMP VIEW t AS SELECT v * 2 AS v FROM t; SELECT v FROM t WHERE v > 7;", r#"{"v":8}"#),
];

#[test]
fn queries_mean_what_the_manual_says() {
    for (sql, rows) in MEANINGS {
        assert_eq!(rows_of(&plan(sql).unwrap_or_else(|why| panic!("{sql}: {why}")).unwrap()), *rows, "{sql}");
    }
}

#[test]
fn a_mistake_has_its_place_and_its_cause_and_what_is_not_supported_is_named() {
    // `^` stands before the place.
    for (marked, cause) in [
        ("^SELEC v FROM t", "expected SELECT"),
        ("SELECT v FROM t WHERE v >^", "the end"),
        ("SELECT ^avgg(v) FROM t [RANGE 1m]", "avg"),
        ("SELECT ^k, max(v) FROM t [RANGE 1m]", "must be in GROUP BY"),
        ("SELECT count(*) FROM ^t", "needs a window"),
        ("SELECT v FROM ^t LIMIT 5", "--count"),
        ("SELECT v FROM t [RANGE BY ^'5 parsecs']", "parsecs"),
        ("SELECT v FROM t [RANGE BY ^‘5 min’]", "straight single quotes"),
        ("SELECT v FROM ward^/3", "quote an odd topic"),
        ("SELECT ^w FROM (SELECT v FROM t)", "no column `w`"),
        ("SELECT ^v FROM a [RANGE 1m], b [RANGE 1m]", "say which"),
        ("SELECT a.v FROM a JOIN ^b ON a.k = b.k", "kept for ever"),
        ("SELECT a.v FROM a [RANGE 1m], b ^[RANGE 2m]", "slide together"),
        ("SELECT v FROM t ^[NOW]", "[NOW] is not supported"),
        ("SELECT sum(v) ^OVER (ORDER BY _time) FROM t", "OVER is not supported"),
        ("SELECT v FROM a EXCEPT ^SELECT v FROM b", "EXCEPT is not supported"),
        ("SELECT a.v FROM a [RANGE 1m] FULL JOIN ^b [RANGE 1m] ON true", "FULL JOIN is not supported"),
        ("^DELETE FROM t", "DELETE is not supported"),
        ("SELECT v FROM t; ^SELECT k FROM t", "one SELECT"),
        ("DROP VIEW ^none", "does not exist"),
    ] {
        let message = plan(&marked.replace('^', "")).unwrap_err();
        let column = marked.find('^').unwrap() + 1;
        assert!(
            message.contains(&format!("line 1, column {column}:")) && message.contains(cause),
            "{marked}: {message}"
        );
    }
}

#[test]
fn a_query_that_is_too_deep_or_too_large_is_refused() {
    let nested = |open: &str, core: &str, close: &str| format!("{}{core}{}", open.repeat(5000), close.repeat(5000));
    let doubling =
        (0..40).map(|n| format!("CREATE TEMP VIEW v{} AS SELECT * FROM v{n} UNION ALL SELECT * FROM v{n};", n + 1));
    for sql in [
        format!("SELECT {} FROM t", nested("(", "v", ")")),
        format!("SELECT {} FROM t", nested("NOT ", "v", "")),
        format!("SELECT {} FROM t", nested("CASE WHEN v THEN ", "v", " END")),
        format!("SELECT {} FROM t", nested("", "v", " + v + v")),
        nested("SELECT * FROM (", "SELECT v FROM t", ")"),
        nested("SELECT v FROM t UNION ALL ", "SELECT v FROM t", ""),
        String::from_iter(doubling) + "SELECT * FROM v40",
    ] {
        assert!(plan(&sql).is_err(), "{}", &sql[..60]);
    }
}

#[test]
fn no_mixture_of_valid_queries_panics_in_planning_or_in_running() {
    let more = [
        "SELECT k , quantile( v , 0.5 ) , count( DISTINCT v ) , heavy_hitters( k , 0.5 ) FROM t [RANGE 2s] GROUP BY k WITHIN 0.5",
        "SELECT count( * ) FROM ( SELECT k FROM t INTERSECT SELECT k FROM t UNION SELECT v FROM t ) WITHIN 0.3 MODEL static",
        "SELECT a.k , sum( a.v * b.v ) FROM t a JOIN t b ON a.k = b.k GROUP BY a.k WITHIN 0.5 WEIGHT BY v",
        "SELECT a.v FROM t a LEFT JOIN t b ON a.k = b.k AND b._time BETWEEN a._time - '1s' AND a._time + '9000000h'",
        "SELECT k FROM t a WHERE NOT EXISTS ( SELECT * FROM t b WHERE abs( b._time - a._time ) < '2s' ) UNION ALL SELECT k FROM t",
        "SELECT DISTINCT substr( k , -9223372036854775808 , v ) , round( 1e308 * v , 400 ) , date_bin( '0s' , _time ) FROM t [RANGE 1s]",
        "SELECT ( SELECT max( v ) FROM t [RANGE 1m] ) , count( DISTINCT k ) FROM ( SELECT * FROM t [ROWS 2] ) [RANGE 1m] GROUP BY 1",
    ];
    let queries = MEANINGS.iter().map(|(sql, _)| *sql).chain(more);
    let queries = Vec::from_iter(queries.map(|sql| Vec::from_iter(sql.split(' '))));
    let rounds = std::env::var("HOURGLASS_SQL_MIXTURES").map_or(6000, |count| count.parse().unwrap());
    let mut planned = 0;
    for seed in 0..rounds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut words = queries[random.usize(..queries.len())].clone();
        for _ in 0..random.usize(1..3) {
            let other = &queries[random.usize(..queries.len())];
            let [own, theirs] = [words.len(), other.len()].map(|length| {
                let start = random.usize(..=length);
                start..length.min(start + random.usize(..6))
            });
            words.splice(own, other[theirs].iter().copied());
        }
        let sql = words.join(" ");
        let outcome = std::panic::catch_unwind(|| plan(&sql).ok().flatten().map(|plan| rows_of(&plan)));
        planned += u64::from(outcome.unwrap_or_else(|_| panic!("seed {seed}: {sql}")).is_some());
    }
    assert!(planned > rounds / 50, "{planned}");
}
