//! What a `where` condition means, and what it refuses.

use hourglass_expr::*;
use hourglass_model::*;

use crate::{assert_refused, on_small_stack};

const PAYLOAD: &str = r#"{"spo2":88,"t":36.6,"name":"O'Né\u0069l","ok":true,"none":null,"Ward":3,"pos":{"x":{"y":-1}},
    "a.b":7,"big":9007199254740993,"max":18446744073709551615,"list":[1],"time":1,"value":2,"key":3,"user":4,
    "position":5,"interval":6,"count":7,"end":8,"from":9,"date":10,"\ud800":0,"pct":"5%"}"#;

fn matches_as(kind: PayloadKind, condition: &str) -> bool {
    let predicates = Predicates::from([("town".into(), Value::Text("Boston".into()))]);
    let time = "2026-12-25T08:00:00Z".parse().unwrap();
    let item =
        ItemView { kind, payload: PAYLOAD.as_bytes(), time, producer: "amb-7/oximeter", predicates: &predicates };
    Expr::parse(condition).unwrap_or_else(|error| panic!("{}: {error}", excerpt(condition))).matches_item(&item)
}

/// Tells NULL from FALSE by also asking for the opposite.
#[track_caller]
fn assert_all(truth: Option<bool>, conditions: &[&str]) {
    for condition in conditions {
        let found =
            [condition.to_string(), format!("NOT ({condition})")].map(|text| matches_as(PayloadKind::Json, &text));
        assert_eq!(found, [truth == Some(true), truth == Some(false)], "{condition}");
    }
}

#[test]
fn operators_and_functions_give_what_sql_users_expect() {
    assert_all(
        Some(true),
        &[
            "spo2<90 and t>=36.6",
            "spo2 = 88.0",
            "spo2 == 88",
            "spo2 != 1",
            "spo2 <> 1",
            "pos.x.y<-0.5",
            "pos.x.y>=-1",
            "spo2*-1<+1",
            "1 + 2 * 3 = 7",
            "10 - 3 - 2 = 5",
            "7 / 2 = 3.5",
            "div(7, 2) = 3",
            "spo2 = '88'",
            "7 / 2.0 = 3.5",
            "-7 % 3 = -1",
            "-spo2 = -88",
            "1e2 = 100",
            "t > .5",
            "ok",
            "NOT spo2 > 90",
            "ok OR ok AND false",
            "spo2 IN (1, 88)",
            "spo2 NOT IN (1, -2)",
            "spo2 BETWEEN 88 AND 89 AND ok",
            "t NOT BETWEEN 1 AND 2",
            "name = 'O''Néil'",
            "name LIKE 'O_N_%l'",
            "name ILIKE '%NÉ%'",
            "name NOT LIKE 'o%'",
            "pct LIKE '_\\%'",
            "pct LIKE '5!%' ESCAPE '!'",
            "'a' || 1 + 1 = 'a2'",
            "\"a.b\" = 7",
            "Ward = 3 /* typed so */",
            "CASE WHEN t > 40 THEN 'hot' WHEN t > 30 THEN 'warm' ELSE 'cold' END = 'warm'",
            "CASE spo2 WHEN 88 THEN ok END",
            "abs(pos.x.y) = 1",
            "ROUND(t) = 37",
            "round(1.256, 2) = 1.26",
            "floor(t) = 36",
            "ceil(t) = 37",
            "length(name) = 6",
            "upper(name) = 'O''NÉIL'",
            "lower(trim(' A ')) = 'a'",
            "coalesce(gone, none, 4) = 4",
            "greatest(1, gone, 3) = 3",
            "least(2, 1) = 1",
            "nullif(1, 1) IS NULL",
            "sqrt(power(3, 2)) = 3",
        ],
    );
    assert_all(Some(false), &["spo2 > 88", "name LIKE 'O'", "name LIKE '%i'", "spo2 IN (1, 2)", "name LIKE '_\\%'"]);
}

#[test]
fn what_is_missing_or_mistyped_is_null() {
    assert_all(
        None,
        &[
            "gone = 1",
            "ward = 3",
            "none = none",
            "name > 1",
            "spo2 = 'high'",
            "spo2 / 0 = 1",
            "t / 0 > 1",
            "list = 1",
            "spo2.x = 1",
            "spo2 NOT IN (1, NULL)",
            "gone AND ok",
            "gone OR false",
            "spo2 LIKE '8%'",
            "max * max * max > 0",
            "spo2",
        ],
    );
    assert_all(
        Some(true),
        &[
            "gone IS NULL",
            "none IS NULL",
            "list IS NOT NULL",
            "gone OR ok",
            "gone IS NOT TRUE",
            "ok IS TRUE",
            "ok IS NOT FALSE",
            "gone IS DISTINCT FROM 1",
            "gone IS NOT DISTINCT FROM none",
            "gone = 1 IS UNKNOWN",
        ],
    );
    assert_all(Some(false), &["gone AND false", "spo2 BETWEEN gone AND 1"]);
    assert!(matches_as(PayloadKind::Xml, "spo2 IS NULL AND _meta.town = 'Boston'"));
}

#[test]
fn large_integers_compare_exactly() {
    assert_all(
        Some(true),
        &["big = 9007199254740993", "big > 9007199254740992.0", "max = 18446744073709551615", "max - 1 < max"],
    );
    assert_all(Some(false), &["big = 9007199254740992", "max = 18446744073709551614"]);
}

#[test]
fn sql_keywords_serve_as_field_names() {
    assert_all(Some(true), &["time + value + key + user + position + interval + count + end + from + date = 55"]);
}

#[test]
fn an_item_has_its_time_producer_and_predicates() {
    assert_all(
        Some(true),
        &[
            "_time = '2026-12-25 09:00:00+01:00'",
            "'2026-12-25' < _time",
            "_time > TIMESTAMP '2026-01-01'",
            "_time = 1798185600",
            "_producer LIKE 'amb-%'",
            "_meta.town IN ('Cambridge', 'Boston')",
            "_meta.crew IS NULL",
        ],
    );
}

#[test]
fn what_is_not_supported_is_refused_by_name_and_place() {
    for (text, wanted) in [
        (" ", "empty"),
        ("a <", "character 4: a value is missing after `<`"),
        ("é = 1\nAND avg(b) > 1", "character 11: the function `avg`"),
        ("a = 1 b", "character 7"),
        ("(a = 1", "expected )"),
        ("a = 1)", "`)` follows"),
        ("a = 'x", "character 5"),
        ("a = ‘x’", "straight quotes"),
        ("a = 1 && b", "write AND"),
        ("a::int = 1", "casts"),
        ("a IN (SELECT 1)", "SELECT"),
        ("a SIMILAR TO 'x'", "SIMILAR"),
        ("a; DROP TABLE b", "`;`"),
        ("1 < a < 3", "BETWEEN"),
        ("CASE WHEN a THEN b", "expected END"),
        ("a.abs(b) = 1", "no dot"),
        ("a + 1", "never true"),
        ("abs(a, b) = 1", "one argument"),
        ("_time > 'noon'", "not a time"),
        ("a = 1 -- why", "comments"),
    ] {
        assert_refused(Expr::parse(text), wanted);
    }
}

#[test]
fn long_and_deep_conditions_are_answered_on_a_small_stack() {
    on_small_stack(|| {
        for link in [" AND ok", " + 1", " IS NULL", " || 'a'", ".a", " -1", " IN (1)"] {
            assert_refused(Expr::parse(&format!("ok{}", link.repeat(100_000))), "more than 2000");
        }
        assert_refused(Expr::parse(&format!("ok{}", " IS NULL".repeat(990))), "deep");
        for (open, close) in
            [("(", ")"), ("NOT ", ""), ("- ", ""), ("abs(", ")"), ("CASE WHEN ", " THEN 1 END"), ("1 IN (", ")")]
        {
            let nested = |depth| Expr::parse(&format!("{}ok{} = 1", open.repeat(depth), close.repeat(depth)));
            assert!(nested(64).is_ok(), "{open}");
            assert_refused(nested(400), "deep");
            assert!(nested(100_000).is_err(), "{open}");
            assert!(Expr::parse(&format!("{}(1", open.repeat(60))).is_err(), "{open}");
        }
        assert_refused(Expr::parse(&format!("{}ok{}", "(".repeat(65), ")".repeat(65))), "limit of 64");
        assert_all(Some(true), &[&format!("{}ok{}", "false OR ok AND (".repeat(63), ")".repeat(63))]);
        assert_all(Some(true), &[&format!("ok{}", " IS NOT NULL".repeat(250)), &format!("{}ok", "NOT ".repeat(250))]);
        let list: Vec<String> = (-20_000..100).map(|number| number.to_string()).collect();
        assert_all(
            Some(true),
            &[&format!("spo2 IN ({})", list.join(",")), &format!("0{} = 1990", " + 1".repeat(1990))],
        );
        assert_all(Some(false), &[&format!("'{}' LIKE '{}b'", "a".repeat(5000), "%a".repeat(200))]);
    });
}
