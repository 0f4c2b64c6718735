//! What sites send, counted before compression.

use crate::streams::seeded;
use crate::tree::Tree;

/// In batches, to each of four sites in turn. Gives the bytes.
fn cost(sql: &str, values: &[i64], batch: usize) -> usize {
    let mut tree = Tree::new(sql, 4, 1);
    for (values, site) in values.chunks(batch).zip((0..4).cycle()) {
        tree.give_values(site, "a", values, 1);
    }
    tree.bytes
}

#[test]
fn a_stream_that_follows_its_prediction_costs_ever_fewer_messages_and_no_summary() {
    let mut tree = Tree::new("SELECT median(k) FROM a WITHIN 0.05", 1, 1);
    let values = seeded("uniform", 1, 200_000);
    let mut spent = |values: &[i64]| {
        let before = (tree.messages, tree.bytes);
        for values in values.chunks(100) {
            tree.give_values(0, "a", values, 1);
        }
        (tree.messages - before.0, tree.bytes - before.1)
    };
    let (early, _) = spent(&values[..100_000]);
    let (late, bytes) = spent(&values[100_000..]);
    assert!(late * 4 < early && late < 40 && bytes < 60 * late, "{early} messages, then {late} of {bytes} bytes");
}

#[test]
fn each_model_saves_on_the_stream_that_it_describes_and_the_choice_costs_little_more_than_the_best() {
    let costs = |values: &[i64]| {
        let models = ["MODEL static", "MODEL linear", "MODEL acceleration", ""];
        models.map(|model| cost(&format!("SELECT histogram(k, 10) FROM a WITHIN 0.05 {model}"), values, 100))
    };
    let steady = seeded("uniform", 2, 160_000);
    let shifted = Vec::from_iter(steady.iter().zip(0..).map(|(k, at)| k + if at < 8000 { 0 } else { 5000 }));
    let steady = costs(&steady);
    let shifted = costs(&shifted);
    println!("{steady:?} {shifted:?}");
    assert!(steady[1] * 3 < steady[0] * 2 && shifted[2] < shifted[1].min(shifted[0]));
    assert!([steady, shifted].iter().all(|it| it[3] * 4 < it[..3].iter().min().unwrap() * 5));
}

#[test]
fn a_site_sends_its_updates_while_they_are_smaller_than_its_summary() {
    let values = seeded("uniform", 3, 3000);
    for sql in [
        "SELECT median(k) FROM a WITHIN 0.0005",
        "SELECT heavy_hitters(k, 0.1) FROM a WITHIN 0.001",
        "SELECT count(DISTINCT k) FROM a WITHIN 0.02",
        "SELECT frequency(k, 1) FROM a WITHIN 0.03",
    ] {
        // A value takes three bytes and its length one, and a message 50 more.
        let bytes = cost(sql, &values, 100);
        assert!(bytes < 4 * values.len() + 30 * 60 + 500, "{sql}: {bytes}");
    }
}

#[test]
fn both_sides_of_a_self_join_are_sent_once() {
    let values = seeded("zipf", 4, 5000);
    let join =
        |condition: &str| cost(&format!("SELECT count(*) FROM a x, a y WHERE {condition} WITHIN 0.2"), &values, 50);
    assert!(join("x.k = y.k") * 3 < join("x.k = y.k + 1") * 2);
}
