//! What tracked queries mean, and what they refuse.

use hourglass_model::operator::SitePosition;
use serde_json::{Value, json};

use crate::tree::{Tree, plan};

/// At two sites, which have ended.
fn answers(sql: &str) -> Vec<Value> {
    let mut tree = Tree::new(sql, 2, 1);
    tree.give(0, "a", &[json!({"k": 1, "g": "x", "v": 2}), json!({"k": 2.0, "g": "x", "v": 0.5}), json!({"g": "y"})]);
    tree.give(1, "a", &[json!({"k": 2, "g": "y", "v": 4}), json!({"k": 7, "g": "y", "v": 1, "w": -1})]);
    tree.give(1, "b", &[json!({"k": 2, "v": 10}), json!({"k": 3, "v": 1}), json!({})]);
    tree.end();
    let mut latest = std::collections::BTreeMap::new();
    latest.extend(tree.rows.into_iter().map(|(row, _)| (row["g"].to_string(), row)));
    latest.into_values().collect()
}

#[test]
fn small_streams_give_exact_answers() {
    for (sql, rows) in [
        (
            "SELECT count(*) AS n, count(k), sum(v), median(k) FROM a",
            json!([{"n": 5, "count": 4, "sum": 7.5, "median": 2}]),
        ),
        (
            "SELECT g, count(DISTINCT k) AS n FROM a WHERE k < 7 GROUP BY g",
            json!([{"g": "x", "n": 2}, {"g": "y", "n": 1}]),
        ),
        (
            "SELECT sum(v) / count(v) AS mean, count(*) FILTER (WHERE k = 2) AS n FROM a",
            json!([{"mean": 1.875, "n": 2}]),
        ),
        ("SELECT heavy_hitters(g, 0.5) AS top FROM a", json!([{"top": [{"value": "y", "count": 3}]}])),
        (
            "SELECT histogram(k, 2) AS h FROM a",
            json!([{"h": [{"from": 1, "to": 2, "count": 3}, {"from": 2, "to": 7, "count": 1}]}]),
        ),
        ("SELECT count(*) AS n FROM (SELECT k FROM a UNION ALL SELECT k FROM b)", json!([{"n": 8}])),
        ("SELECT count(*) AS n FROM (SELECT k FROM a INTERSECT SELECT k FROM b) s", json!([{"n": 2}])),
        ("SELECT count(*) AS n FROM (SELECT k FROM a EXCEPT (SELECT k FROM b)) WHERE k > 1", json!([{"n": 1}])),
        (
            "SELECT g, count(*) AS n FROM (SELECT DISTINCT g, k FROM a) GROUP BY g",
            json!([{"g": "x", "n": 2}, {"g": "y", "n": 3}]),
        ),
        ("SELECT count(*) AS n, sum(a.v * b.v) AS s FROM a JOIN b USING (k)", json!([{"n": 2, "s": 45}])),
        (
            "SELECT a.g, sum(b.v) AS s FROM a JOIN b ON a.k = b.k AND a.v > 1 GROUP BY 1",
            json!([{"g": "x", "s": 0}, {"g": "y", "s": 10}]),
        ),
        (
            "SELECT name AS g, count(*) AS n FROM a JOIN (VALUES (2, 'two')) t (k, name) USING (k) GROUP BY name",
            json!([{"g": "two", "n": 2}]),
        ),
        ("SELECT frequency(g, 'y') AS f, range_count(k, -5, 2) AS r FROM a", json!([{"f": 3, "r": 3}])),
        ("SELECT histogram2d(k, 0, 4, 2, v, 0, 6, 2) AS h FROM a", json!([{"h": [[1, 0], [1, 1]]}])),
        ("SELECT wavelets(k, 0, 3, 1) AS w FROM a", json!([{"w": [{"level": 0, "from": 0, "to": 3, "value": 1.5}]}])),
    ] {
        assert_eq!(json!(answers(&format!("{sql} WITHIN 0.1"))), rows, "{sql}");
    }
    assert_eq!(answers("select count(*) n, sum(v) s from a within 10% weight by w;"), [json!({"n": 3, "s": 5.5})]);
    assert_eq!(
        answers("SELECT count(within) AS n, count(*) AS m FROM a AS within WITHIN 0.1 WHERE k = 2"),
        [json!({"n": 0, "m": 2})]
    );
}

#[test]
fn a_group_in_which_nothing_counts_has_a_row_all_the_same() {
    let sql =
        "((SELECT g, sum(v) FILTER (WHERE k = 1) AS s, median(w) AS m FROM a WHERE g > '' GROUP BY g WITHIN 0.1))";
    assert_eq!(answers(sql), [json!({"g": "x", "s": 2, "m": null}), json!({"g": "y", "s": null, "m": -1})]);
    for levels in [1, 2] {
        let mut tree = Tree::new("SELECT g, count(k) AS n, sum(k) AS s FROM a GROUP BY g WITHIN 0.1", 1, levels);
        tree.give(0, "a", &[json!({"g": "x"})]);
        assert_eq!(tree.last(), &json!({"g": "x", "n": 0, "s": null}));
        let mut tree = Tree::new("SELECT count(*) AS n FROM a WHERE k < 0 WITHIN 0.1", 1, levels);
        tree.give(0, "a", &[json!({"k": 1})]);
        assert_eq!(tree.last(), &json!({"n": 0}));
    }
}

#[test]
fn what_a_wiped_site_had_leaves_the_answer_through_a_parent_too() {
    let mut tree = Tree::new("SELECT count(DISTINCT k) AS d, count(*) AS n, median(k) AS m FROM a WITHIN 0.1", 2, 2);
    for (site, values) in [(0, 0..101), (1, 1000..9000)] {
        tree.give(site, "a", &Vec::from_iter(values.map(|k| json!({"k": k}))));
    }
    tree.wipe(1, SitePosition { depth: 2, levels: 2, sites: 2 });
    let is_near = |column: &str, truth: f64| (tree.last()[column].as_f64().unwrap() - truth).abs() <= 10.0;
    assert!(is_near("d", 101.0) && is_near("n", 101.0) && is_near("m", 50.0), "{}", tree.last());
}

#[test]
fn a_window_follows_the_latest_reading_and_a_group_that_leaves_it_gets_a_last_row() {
    let sql =
        "SELECT g, count(*) AS n, count(DISTINCT k) AS d, median(k) AS m FROM a [RANGE 20s, SLIDE 10s] GROUP BY g";
    let mut tree = Tree::new(&format!("{sql} WITHIN 0.1"), 2, 2);
    let mut give = |site, at: i64, g: &str, k: i64| {
        tree.give(site, "a", &[json!({"at": at, "g": g, "k": k})]);
        let row = |(row, marks): (Value, hourglass_model::entry::RowMarks)| {
            format!(
                "{} {} {} {} to {}",
                row["g"],
                row["n"],
                row["d"],
                row["m"],
                marks.window.unwrap().1.as_micros() / 1_000_000
            )
        };
        Vec::from_iter(tree.rows.drain(..).map(row)).join(", ").replace('"', "")
    };
    assert_eq!(give(0, 1, "x", 5), "x 1 1 5 to 10");
    assert_eq!(give(1, 12, "y", 6), "x 1 1 5 to 20, y 1 1 6 to 20");
    assert_eq!(give(0, 9, "y", 6), "y 2 1 6 to 20");
    assert_eq!(give(1, 25, "y", 2), "x 0 0 null to 30, y 2 2 2 to 30");
    assert_eq!(give(0, 3, "x", 1), "");
}

#[test]
fn deletions_that_cancel_another_sites_readings_widen_the_bound_and_keep_the_absolute_figure() {
    let mut tree = Tree::new("SELECT count(*) AS n FROM a WITHIN 0.05 WEIGHT BY w", 2, 1);
    tree.give(0, "a", &[json!({"w": 1000})]);
    tree.give(1, "a", &[json!({"w": -800})]);
    tree.give(1, "a", &[json!({"w": -30})]);
    let bound = tree.rows.last().unwrap().1.bound.clone().unwrap();
    let error = tree.last()["n"].as_f64().unwrap() - 170.0;
    assert!(error > 0.05 * 170.0 && error <= bound.relative * 170.0 && error <= bound.absolute[0].1, "{bound:?}");
    tree.end();
    let bound = tree.rows.last().unwrap().1.bound.clone().unwrap();
    assert_eq!((tree.last(), bound.relative, bound.absolute[0].1), (&json!({"n": 170}), 0.05, 0.0));
}

#[test]
fn wrong_types_and_absent_fields_are_warned_of_and_too_many_groups_fail_by_name() {
    let mut tree = Tree::new("SELECT median(k) AS m, sum(typo) FROM a GROUP BY g WITHIN 0.1", 1, 2);
    tree.give(0, "a", &[json!({"k": "n/a", "g": 1}), json!({"k": 3, "g": 1}), json!({"k": 1e300, "g": 1})]);
    assert_eq!(tree.last(), &json!({"m": 3, "sum": null}));
    let warnings = tree.warnings();
    assert!(matches!(&warnings[..], [wrong, unseen] if wrong.starts_with("2 readings") && unseen.contains("`typo`")));
    tree.memory = 100_000;
    tree.give(0, "a", &Vec::from_iter((0..1000).map(|g| json!({"k": 1, "g": g}))));
    assert!(matches!(&tree.notices[..], [only] if only.contains("--max-query-memory")), "{:?}", tree.notices);
}

#[test]
fn what_cannot_be_tracked_is_refused_at_its_place() {
    for (marked, cause) in [
        ("SELECT median(k) FROM a WITHIN ^2", "2% is 0.02; the nearest that works is WITHIN 0.99"),
        ("SELECT heavy_hitters(k, 0.01) FROM a WITHIN ^0.05", "the nearest that works is WITHIN 0.01"),
        ("SELECT median(k) FROM a WITHIN ^0,02", "with a point"),
        ("SELECT median(k) FROM a WITHIN ^GROUP BY g", "a bound after WITHIN"),
        ("SELECT median(k) FROM a WITHIN 0.1 MODEL ^cubic", "static, linear or acceleration"),
        ("SELECT ^median(k) FROM a [RANGE 1m]", "WITHIN 0.02"),
        ("SELECT ^quantile(k, 50) FROM a WITHIN 0.1", "a share from 0 to 1"),
        ("SELECT ^range_count(k, 0, 100000) FROM a WITHIN 0.1", "65536 values"),
        ("SELECT ^avg(k) FROM a WITHIN 0.1", "sum(x) / count(x)"),
        ("^SELECT k FROM a WITHIN 0.1", "tracks aggregates"),
        ("^SELECT count(*) FROM a GROUP BY g HAVING count(*) > 1 WITHIN 0.1", "HAVING"),
        ("SELECT ^median(k) FROM a WITHIN 0.1 WEIGHT BY w", "deletions"),
        ("SELECT ^count(DISTINCT k) FROM a WITHIN 0.1 WEIGHT BY w", "deletions"),
        ("SELECT count(DISTINCT k) FROM a WITHIN 0.1 MODEL ^linear", "is static"),
        ("SELECT count(*) FROM a ^[ROWS 10] WITHIN 0.1", "window of rows"),
        ("SELECT count(*) FROM a ^[RANGE 1h, SLIDE 1s] WITHIN 0.1", "100 slices"),
        ("SELECT count(*) FROM a ^[RANGE 1h] JOIN b USING (k) WITHIN 0.1", "the same window"),
        ("^SELECT count(*) FROM a JOIN b ON a.k < b.k WITHIN 0.1", "joined by `=`"),
        ("^SELECT count(*) FROM a, b WITHIN 0.1", "joined to another"),
        ("^SELECT count(*) FROM a, b, c WHERE a.k = b.k AND b.j = c.j AND c.i = a.i WITHIN 0.1", "ring"),
        ("SELECT ^sum(a.v + b.v) FROM a JOIN b USING (k) WITHIN 0.1", "sum(a.x * b.y)"),
        ("SELECT ^median(k) FROM (SELECT k FROM a UNION SELECT k FROM b) WITHIN 0.1", "only count(*)"),
        ("^SELECT sum(n) FROM (SELECT count(*) AS n FROM a [RANGE 1m]) WITHIN 0.1", "export those"),
        ("SELECT * FROM (SELECT count(*) FROM a ^WITHIN 0.1)", "outside any parentheses"),
        ("CREATE VIEW v AS SELECT count(*) FROM a WITHIN ^0.1", "EXPORTED"),
    ] {
        let message = plan(&marked.replace('^', "")).unwrap_err();
        let column = marked.find('^').unwrap() + 1;
        assert!(message.contains(&format!("column {column}:")) && message.contains(cause), "{marked}: {message}");
    }
}

#[test]
fn the_nearest_bound_that_a_refusal_names_works_and_a_tighter_one_does_not() {
    let selects = [
        "median(k) FROM a",
        "count(DISTINCT k) FROM a",
        "count(*) FROM a [RANGE 9m, SLIDE 1m] JOIN b [RANGE 9m, SLIDE 1m] USING (k)",
    ];
    for (select, bound) in selects.into_iter().flat_map(|select| ["0", "-1", "1e-9"].map(|bound| (select, bound))) {
        let within = |bound: &str| plan(&format!("SELECT {select} WITHIN {bound}"));
        let nearest: f64 = within(bound).unwrap_err().rsplit(' ').next().unwrap().parse().unwrap();
        assert!(within(&nearest.to_string()).is_ok() && within(&(nearest * 0.9).to_string()).is_err(), "{select}");
    }
}

#[test]
fn no_damaged_report_makes_the_coordinator_panic() {
    let sql = "SELECT count(*), histogram(k, 3), heavy_hitters(k, 0.5), count(DISTINCT k), wavelets(k, 0, 7, 2) FROM a";
    let plan = plan(&format!("{sql} [RANGE 1m] GROUP BY k % 2 WITHIN 0.5")).unwrap();
    let fresh = || Tree::of(plan.clone(), 1, 1);
    let mut tree = fresh();
    tree.give(0, "a", &Vec::from_iter((0..60).map(|k| json!({"k": k % 9}))));
    let message = tree.whole_message();
    let mut failed = 0;
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = message.clone();
        let mut tree = fresh();
        for _ in 0..random.usize(1..3) {
            bytes[random.usize(..message.len())] = random.u8(..);
        }
        tree.forge(bytes);
        failed += tree.notices.len();
    }
    assert!((100..2900).contains(&failed), "{failed}");
}
