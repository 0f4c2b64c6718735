//! The indexes find just what a scan would, and look at little else.

use fastrand::Rng;
use hourglass_expr::Condition;
use hourglass_model::Value;
use hourglass_services::flow::Selection;
use hourglass_services::layer::{Description, Offer};

use super::*;

const VALUES: [&str; 12] =
    ["0", "-0.0", "1", "1.0", "2.5", "-3", "9007199254740993", "9007199254740992", "true", "'1'", "'ab'", "'b'"];

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn description(topic: &str, predicates: &[(&str, &str)]) -> Description {
    let value = |text: &str| match text.strip_prefix('\'') {
        Some(quoted) => Value::Text(quoted.trim_end_matches('\'').into()),
        None => Value::from_text(text),
    };
    let predicates = predicates.iter().map(|(key, text)| (key.to_string(), value(text))).collect();
    Description { topics: vec![topic.parse().unwrap()], predicates }
}

fn listing(number: usize, description: Description) -> Listing {
    Listing::new(format!("s{number}").parse().unwrap(), Offer { description, ..Offer::default() })
}

fn query(topic: &str, conditions: Vec<Condition>) -> Query {
    Query { selection: Selection { topic: topic.parse().ok(), conditions }, ..Query::default() }
}

fn any_expression(random: &mut Rng, depth: u32) -> String {
    let key = pick(random, &["x", "y"]);
    let value = pick(random, &VALUES);
    let other = pick(random, &VALUES);
    let operator = pick(random, &["=", "<", "<=", ">", ">=", "<>"]);
    match random.u32(..if depth == 0 { 6 } else { 11 }) {
        0 => format!("{key} {operator} {value}"),
        1 => format!("{value} {operator} {key}"),
        2 => format!("{key} IN ({value}, {other})"),
        3 => format!("{key} BETWEEN {value} AND {other}"),
        4 => format!(
            "{key} {}",
            pick(random, &["LIKE 'a%'", "LIKE 'b'", "LIKE '_b'", "IS NULL", "IS TRUE", "IS NOT TRUE", ""])
        ),
        5 => format!("{key} + 1 = {value}"),
        6 => format!("NOT ({})", any_expression(random, depth - 1)),
        7 => format!("({})", any_expression(random, depth - 1)),
        8 => format!("{} OR {}", any_expression(random, depth - 1), any_expression(random, depth - 1)),
        _ => format!("{} AND {}", any_expression(random, depth - 1), any_expression(random, depth - 1)),
    }
}

#[test]
fn a_lookup_and_a_watch_find_what_a_scan_finds() {
    let owner: ProviderName = "edge".parse().unwrap();
    let mut matches = 0;
    for seed in 0..60 {
        let random = &mut Rng::with_seed(seed);
        let any_description = |random: &mut Rng| {
            let predicates = [("x", pick(random, &VALUES)), (pick(random, &["y", "z"]), pick(random, &VALUES))];
            description(pick(random, &["a", "a/b", "a/b/c", "ab", "/a"]), &predicates)
        };
        let mut index = Index::default();
        let mut watches = Watches::default();
        for _ in 0..120 {
            let mut new = listing(random.usize(..80), any_description(random));
            new.former.extend((random.u8(..4) == 0).then(|| any_description(random)));
            new.former_topics.extend((random.u8(..40) == 0).then(|| "a".parse().unwrap()));
            index.remove(&owner, &listing(random.usize(..400), Description::default()).service);
            index.put(&owner, Arc::new(new));
        }
        for key in 0..60 {
            let condition = match random.u8(..4) {
                0 => Condition::Equals { key: "x".into(), value: pick(random, &VALUES).replace('\'', "") },
                _ => Condition::Where(any_expression(random, 3).parse().unwrap()),
            };
            let topic = pick(random, &["", "#", "a", "a/#", "a/+", "+/b/#", "/+", "a/b"]);
            let query = Query { former: random.bool(), ..query(topic, vec![condition]) };
            let scanned = Vec::from_iter(index.services_of(&owner).filter(|listing| query.matches(&owner, listing)));
            assert_eq!(Vec::from_iter(index.find(&query).map(|(_, it)| it)), scanned, "seed {seed}: {query:?}");
            matches += scanned.len();
            watches.insert(key % 50, query);
        }
        for listing in index.services_of(&owner) {
            let scanned =
                watches.iter().filter(|(_, query)| query.matches(&owner, listing)).map(|(key, it)| (*key, it));
            assert_eq!(watches.matching(&owner, listing), Vec::from_iter(scanned), "seed {seed}: {listing:?}");
        }
    }
    assert!(matches > 10_000, "{matches}");
}

#[test]
fn among_thousands_on_one_topic_a_predicate_leads_straight_to_its_few() {
    let owner = "edge".parse().unwrap();
    let mut index = Index::default();
    let mut watches = Watches::default();
    let bed = |number: usize| {
        listing(
            number,
            description("vitals", &[("ward", "3"), ("bed", &number.to_string()), ("id", &format!("p{number}"))]),
        )
    };
    let wanting = |text: &str| query("vitals", vec![Condition::Where(text.parse().unwrap())]);
    for number in 0..3000 {
        index.put(&owner, Arc::new(bed(number)));
        watches.insert(number, wanting(&format!("ward = 3 AND bed = {number}")));
    }
    for text in ["ward = 3 AND bed = 77", "bed IN (1, 2) OR id = 'p9'", "bed >= 1500 AND bed < 1505", "id LIKE 'p123%'"]
    {
        let looked_at = index.candidates(&wanting(text)).len();
        assert!((1..=16).contains(&looked_at), "{text}: {looked_at}");
    }
    assert!(watches.candidates(&bed(77)).len() <= 3);
}
