use super::*;
use crate::testing::{VITALS, allowing, operator, producer, seconds, terms};

const ONE_PRODUCER: &str = r#"<producer topic="vitals" match="one"/>"#;

fn offline(provider: &str) -> Found {
    Found { reachable: false, ..producer(provider) }
}

#[test]
fn every_match_joins_even_if_offline_and_a_forbidden_one_is_named() {
    let mut searches = Searches::new(&terms(VITALS));
    searches.on_found(0, vec![producer("edge-1"), offline("edge-2"), allowing(producer("edge-3"), &["core-2"])], false);
    assert_eq!(searches.take_joining(0, false, false), [producer("edge-1"), offline("edge-2")]);
    assert!(searches[0].last_rejection().unwrap().starts_with("`edge-3/pulse` has an `allow`"));

    searches.on_found(0, vec![producer("edge-3")], false);
    assert_eq!(searches.take_joining(0, true, false), [producer("edge-3")]);
    assert_eq!(searches[0].last_rejection(), None);
}

#[test]
fn a_need_for_one_producer_takes_an_offline_one_only_when_sealed() {
    let mut searches = Searches::new(&terms(ONE_PRODUCER));
    for (is_sealed, expected) in [(false, vec![]), (true, vec![offline("edge-1")])] {
        searches.on_found(0, vec![offline("edge-1")], false);
        assert_eq!(searches.take_joining(0, false, is_sealed), expected);
    }
    assert!(!searches.restart(0, true, false));
    assert!(searches.restart(0, false, false));
}

#[test]
fn one_operator_cannot_fill_two_needs() {
    let triage = format!(r#"<operator topic="triage">{VITALS}</operator>"#);
    let mut searches = Searches::new(&terms(&triage.repeat(2)));
    for need in [0, 2] {
        searches.on_found(need, vec![operator("core-1")], true);
    }
    assert!(matches!(searches.pick_operators(), Err(SetupError::NoMatch { .. })));

    searches.on_found(2, vec![operator("core-2")], true);
    let picked = searches.pick_operators().unwrap();
    assert_eq!(picked, [(0, operator("core-1").endpoint()), (2, operator("core-2").endpoint())].into());
}

#[test]
fn local_producers_suffice_only_if_the_registry_was_never_reached() {
    let mut searches = Searches::new(&terms(VITALS));
    searches.on_settled(0, false);
    assert!(searches.knows_all_producers(|_| true) && !searches.knows_all_producers(|_| false));
    searches.on_settled(0, true);
    searches.on_settled(0, false);
    assert!(!searches.knows_all_producers(|_| true));
}

#[test]
fn a_second_loss_does_not_postpone_the_retry() {
    let mut searches = Searches::new(&terms(VITALS));
    assert_eq!(searches.retry_soon(0, seconds(0)), seconds(2));
    assert_eq!(searches.retry_soon(0, seconds(1)), seconds(2));
    assert!(searches.take_retries(seconds(1)).is_empty());
    assert_eq!(searches.take_retries(seconds(2)), [0]);
    assert_eq!(searches.next_retry(), Time::NEVER);
}
