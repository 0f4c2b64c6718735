//! Random circuits survive printing, and damaged text makes nothing panic.

use std::fmt::Debug;
use std::str::FromStr;
use std::time::Duration;

use hourglass_expr::{Condition, Expr, ExprError, Filter, XPath};
use hourglass_hcdl::*;
use hourglass_model::*;
use proptest::collection::vec;
use proptest::option::of as maybe;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::circuits::{ALERTS, DISPATCH};

const CONDITION: &str =
    "CASE WHEN a.b IN (1, -2.5) THEN round(c, 1) END > 1 AND d NOT LIKE 'é%' OR _time < '2026-01-01'";
const PATH: &str = "//a[@b = 'é' and position() < last()]/../text() | /c[sum(*) div 2 > -1.5]";
const SCHEMA: &str = "s&1";

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

fn one_of<T: FromStr<Err: Debug> + Debug>(texts: &'static [&'static str]) -> impl Strategy<Value = T> {
    select(texts).prop_map(|text| text.parse().unwrap())
}

fn awkward_text() -> impl Strategy<Value = String> {
    let piece = one_of::<String>(&["a", "é", "<", ">", "&", "&lt;", "\"", "'", " ", "\n", "\r", "2", "\\"]);
    vec(piece, 0..6).prop_map(|pieces| pieces.concat())
}

fn duration() -> impl Strategy<Value = Duration> {
    (1..1u64 << 60, 0..50u32).prop_map(|(nanos, shift)| Duration::from_nanos(nanos >> shift | 1))
}

fn time() -> impl Strategy<Value = Timestamp> {
    (-60_000_000_000_000_000..250_000_000_000_000_000i64).prop_map(Timestamp::from_micros)
}

fn endpoint() -> impl Strategy<Value = EndpointRef> {
    one_of(&["a", "a/b c/<d>", "[::1]:1/x", "h.example:16800"])
}

fn selector() -> impl Strategy<Value = Selector> {
    let condition = prop_oneof![
        (awkward_text(), awkward_text()).prop_map(|(key, value)| Condition::Equals { key, value }),
        one_of(&[" a < 1\n AND b = '&'", "\"x y\" IS NULL"]).prop_map(Condition::Where),
    ];
    let topic = one_of(&["t", "a/+/#", "é & \"b\""]);
    (maybe(endpoint()), topic, any::<bool>(), vec(condition, 0..3)).prop_map(
        |(endpoint, topic, has_both, conditions)| Selector {
            topic: (endpoint.is_none() || has_both).then_some(topic),
            endpoint,
            conditions,
        },
    )
}

/// A node of this kind, with the attributes that every kind may have.
fn labelled(kind: impl Strategy<Value = NodeKind>) -> impl Strategy<Value = Node> {
    (kind, maybe(any::<u64>().no_shrink()), any::<bool>()).prop_map(|(kind, id, has_schema)| Node {
        id: id.map(|id| format!("<{id}>")),
        outschema: has_schema.then(|| SCHEMA.into()),
        ..Node::new(kind, Vec::new())
    })
}

fn producer() -> impl Strategy<Value = Node> {
    let kind = (selector(), one_of(&["all", "one"]), any::<bool>())
        .prop_map(|(selector, matching, wait)| NodeKind::Producer { selector, matching, wait });
    (labelled(kind), maybe(duration()))
        .prop_map(|(node, interval)| Node { interval: interval.filter(|interval| interval.as_millis() > 0), ..node })
}

fn operator(input: impl Strategy<Value = Node>) -> impl Strategy<Value = Node> {
    let limit = (1..5000u64, 0..50u32).prop_map(|(count, shift)| count << shift);
    let kind = prop_oneof![
        selector().prop_map(NodeKind::Operator),
        one_of(&["a <> 'it''s'", "b\t> 1"]).prop_map(|condition| NodeKind::Filter(Filter::Where(condition))),
        one_of(&["/a[@b=\"c\"] < 1"]).prop_map(|path| NodeKind::Filter(Filter::XPath(path))),
        (maybe(limit), maybe(one_of(&["refuse", "drop-oldest"])))
            .prop_map(|(limit, when_full)| NodeKind::Buffer { limit, when_full }),
        (one_of(&["kept", "a/b"]), maybe(duration())).prop_map(|(topic, retain)| NodeKind::Store { topic, retain }),
    ];
    let place = maybe(one_of(&["core", "10.0.0.1:16800"]));
    (labelled(kind), place, vec((input, any::<bool>()), 1..3)).prop_map(|(node, at, inputs)| {
        let (inputs, has_schema): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
        let inschemas = (0..inputs.len()).filter(|index| has_schema[*index]).map(|index| (index, SCHEMA.into()));
        Node { at, inschemas: inschemas.collect(), inputs, ..node }
    })
}

prop_compose! {
    fn circuit()(
        lease in maybe(maybe(duration())),
        delivery in one_of(&["lossless", "best-effort"]),
        priority in one_of(&["alert", "normal", "bulk"]),
        from in prop_oneof![
            Just(Start::Now),
            Just(Start::Beginning),
            time().prop_map(Start::At),
            duration().prop_map(Start::Ago),
        ],
        until in maybe(time()),
        notify in any::<bool>(),
        endpoint in maybe(endpoint()),
        input in producer().prop_recursive(4, 32, 2, operator),
    ) -> Circuit {
        Circuit {
            lease: lease.map(|term| term.map_or(LeaseTerm::Forever, LeaseTerm::For)),
            delivery,
            priority,
            from,
            until: until.map(|time| if matches!(from, Start::At(_)) { Until::Now } else { Until::At(time) }),
            notify,
            consumer: Consumer { endpoint, inputs: vec![input], ..Consumer::default() },
        }
    }
}

/// The text after one to three edits. Each removes a few characters, and may insert a sign or a copy of another part.
fn damaged(text: &'static str) -> impl Strategy<Value = String> {
    let signs = Vec::from_iter("<>/&;\"'=()[]!?-.,*# \n\r\0é“\u{feff}".chars());
    let insertion = prop_oneof![
        Just(Vec::new()),
        select(signs).prop_map(|sign| vec![sign]),
        (0..text.len(), 0..30usize).prop_map(|(start, length)| text.chars().skip(start).take(length).collect()),
    ];
    vec((any::<Index>(), 0..4usize, insertion), 1..4).prop_map(|edits| {
        let mut text = Vec::from_iter(text.chars());
        for (place, removed, insertion) in edits {
            let start = place.index(text.len() + 1);
            text.splice(start..text.len().min(start + removed), insertion);
        }
        text.into_iter().collect()
    })
}

fn parse(text: &str) -> Result<Circuit, Diagnostics> {
    Circuit::parse(text, &HcdlLimits::default())
}

fn is_inside(error: &ExprError, text: &str) -> bool {
    (1..=text.chars().count() + 1).contains(&error.position)
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn a_printed_circuit_parses_back_equal(circuit in circuit()) {
        prop_assert_eq!(parse(&circuit.to_string()), Ok(circuit));
    }
}

proptest! {
    #![proptest_config(config(4000))]

    #[test]
    fn damaged_hcdl_is_read_or_refused_with_a_place_inside_it(text in prop_oneof![damaged(ALERTS), damaged(DISPATCH)]) {
        match parse(&text) {
            Ok(circuit) => prop_assert_eq!(parse(&circuit.to_string()), Ok(circuit)),
            Err(errors) => prop_assert!(errors.render("f", &text).ends_with('^')),
        }
    }

    #[test]
    fn a_damaged_condition_is_evaluated_or_refused_with_a_place_inside_it(text in damaged(CONDITION)) {
        let predicates = Predicates::from([("c".into(), Value::Float(1.5)), ("d".into(), Value::Text("é".into()))]);
        match Expr::parse(&text) {
            Ok(condition) => _ = condition.matches_predicates(&predicates),
            Err(error) => prop_assert!(is_inside(&error, &text)),
        }
    }

    #[test]
    fn a_damaged_path_is_evaluated_or_refused_with_a_place_inside_it(text in damaged(PATH), item in damaged(ALERTS)) {
        match XPath::parse(&text) {
            Ok(path) => _ = path.matches(item.as_bytes()),
            Err(error) => prop_assert!(is_inside(&error, &text)),
        }
    }
}
