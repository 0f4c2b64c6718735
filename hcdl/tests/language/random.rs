//! Seeded circuits survive printing, and damaged text makes nothing panic.

use std::time::Duration;

use fastrand::Rng;
use hourglass_expr::*;
use hourglass_hcdl::*;
use hourglass_model::*;

use crate::circuits::{ALERTS, DISPATCH};

fn pick<T: std::str::FromStr<Err: std::fmt::Debug>>(rng: &mut Rng, choices: &[&str]) -> T {
    rng.choice(choices).unwrap().parse().unwrap()
}

fn maybe<T>(rng: &mut Rng, make: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    rng.bool().then(|| make(rng))
}

fn awkward_text(rng: &mut Rng) -> String {
    (0..rng.usize(..6))
        .map(|_| pick::<String>(rng, &["a", "é", "<", ">", "&", "&lt;", "\"", "'", " ", "\n", "\r", "2", "\\"]))
        .collect()
}

fn duration(rng: &mut Rng) -> Duration {
    Duration::from_nanos(rng.u64(1..1 << 60) >> rng.u32(..50) | 1)
}

fn time(rng: &mut Rng) -> Timestamp {
    Timestamp::from_micros(rng.i64(-60_000_000_000_000_000..250_000_000_000_000_000))
}

fn selector(rng: &mut Rng) -> Selector {
    let endpoint = maybe(rng, |rng| pick(rng, &["a", "a/b c/<d>", "[::1]:1/x", "h.example:16800"]));
    let topic = (endpoint.is_none() || rng.bool()).then(|| pick(rng, &["t", "a/+/#", "é & \"b\""]));
    let conditions = (0..rng.usize(..3)).map(|_| match rng.bool() {
        true => Condition::Equals { key: awkward_text(rng), value: awkward_text(rng) },
        false => Condition::Where(pick(rng, &[" a < 1\n AND b = '&'", "\"x y\" IS NULL"])),
    });
    Selector { conditions: conditions.collect(), endpoint, topic }
}

fn node(rng: &mut Rng, depth: usize) -> Node {
    let kind = match rng.usize(..if depth < 4 { 6 } else { 1 }) {
        0 => NodeKind::Producer { selector: selector(rng), matching: pick(rng, &["all", "one"]), wait: rng.bool() },
        1 => NodeKind::Operator(selector(rng)),
        2 => NodeKind::Filter(Filter::Where(pick(rng, &["a <> 'it''s'", "b\t> 1"]))),
        3 => NodeKind::Filter(Filter::XPath(pick(rng, &["/a[@b=\"c\"] < 1"]))),
        4 => NodeKind::Buffer {
            limit: maybe(rng, |rng| rng.u64(1..5000) << rng.u32(..50)),
            when_full: maybe(rng, |rng| pick(rng, &["refuse", "drop-oldest"])),
        },
        _ => NodeKind::Store { topic: pick(rng, &["kept", "a/b"]), retain: maybe(rng, duration) },
    };
    let mut made = Node::new(kind, Vec::new());
    made.id = maybe(rng, |rng| format!("<{}>", rng.u64(..)));
    made.outschema = maybe(rng, |_| "s&1".into());
    if made.kind.name() != "producer" {
        made.at = maybe(rng, |rng| pick(rng, &["core", "10.0.0.1:16800"]));
        made.inputs = (0..rng.usize(1..3)).map(|_| node(rng, depth + 1)).collect();
        made.inschemas = (0..made.inputs.len()).filter(|_| rng.bool()).map(|index| (index, "s&1".into())).collect();
    } else {
        made.interval = maybe(rng, duration).filter(|interval| interval.as_millis() > 0);
    }
    made
}

#[test]
fn a_printed_circuit_parses_back_equal() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let from = [Start::Now, Start::Beginning, Start::At(time(rng)), Start::Ago(duration(rng))][rng.usize(..4)];
        let circuit = Circuit {
            lease: maybe(rng, |rng| maybe(rng, duration).map_or(LeaseTerm::Forever, LeaseTerm::For)),
            delivery: pick(rng, &["lossless", "best-effort"]),
            priority: pick(rng, &["alert", "normal", "bulk"]),
            from,
            until: maybe(rng, |rng| if matches!(from, Start::At(_)) { Until::Now } else { Until::At(time(rng)) }),
            notify: rng.bool(),
            consumer: Consumer { endpoint: selector(rng).endpoint, inputs: vec![node(rng, 0)], ..Consumer::default() },
        };
        assert_eq!(Circuit::parse(&circuit.to_string(), &HcdlLimits::default()), Ok(circuit), "seed {seed}");
    }
}

fn mutate(rng: &mut Rng, text: &str) -> String {
    let mut text: Vec<char> = text.chars().collect();
    for _ in 0..rng.usize(1..4) {
        let (at, from) = (rng.usize(..=text.len()), rng.usize(..=text.len()));
        let piece = match rng.usize(..3) {
            0 => vec![],
            1 => rng.choice("<>/&;\"'=()[]!?-.,*# \n\r\0é“\u{feff}".chars().collect::<Vec<_>>()).into_iter().collect(),
            _ => text[from..text.len().min(from + rng.usize(..30))].to_vec(),
        };
        text.splice(at..text.len().min(at + rng.usize(..4)), piece);
    }
    text.into_iter().collect()
}

#[test]
fn damaged_text_is_read_or_refused_with_a_place_inside_it() {
    for seed in 0..4000 {
        let outcome = std::panic::catch_unwind(|| {
            let rng = &mut Rng::with_seed(seed);
            let text = mutate(rng, [ALERTS, DISPATCH][seed as usize % 2]);
            match Circuit::parse(&text, &HcdlLimits::default()) {
                Ok(circuit) => assert_eq!(Circuit::parse(&circuit.to_string(), &HcdlLimits::default()), Ok(circuit)),
                Err(faults) => assert!(faults.render("f", &text).ends_with('^'), "{text}"),
            }
            let sql = mutate(
                rng,
                "CASE WHEN a.b IN (1, -2.5) THEN round(c, 1) END > 1 AND d NOT LIKE 'é%' OR _time < '2026-01-01'",
            );
            let path = mutate(rng, "//a[@b = 'é' and position() < last()]/../text() | /c[sum(*) div 2 > -1.5]");
            let inside = |error: ExprError, text: &str| {
                assert!((1..=text.chars().count() + 1).contains(&error.position), "{text}")
            };
            let predicates = Predicates::from([("c".into(), Value::Float(1.5)), ("d".into(), Value::Text("é".into()))]);
            Expr::parse(&sql).map_or_else(|error| inside(error, &sql), |expr| _ = expr.matches_predicates(&predicates));
            XPath::parse(&path).map_or_else(|error| inside(error, &path), |path| _ = path.matches(text.as_bytes()));
        });
        assert!(outcome.is_ok(), "seed {seed}");
    }
}
