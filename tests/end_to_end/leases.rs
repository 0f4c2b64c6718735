//! A circuit that lapses, or is never set up, leaves nothing behind.

use std::time::Duration;

use hourglass_client::{Announcement, Position};

use crate::support::{Provider, circuit, refusal, vitals, wait_for};

/// A producer and a consumer on two edges, and the core between them.
fn three_providers() -> [Provider; 3] {
    let relay = Provider::found("relay");
    let ambulance = relay.add_edge("amb");
    let tablet = relay.add_edge("tablet");
    ambulance.offer("monitor", Announcement::new("vitals"));
    tablet.wait_to_find("vitals", &["amb/monitor"]);
    [ambulance, relay, tablet]
}

#[track_caller]
fn wait_until_nothing_is_left(providers: &[Provider]) {
    for provider in providers {
        wait_for(&format!("no circuit on {}", provider.name), || provider.circuits().unwrap(), Vec::is_empty);
        provider.wait_to_find("$circuits", &[]);
        wait_for(
            &format!("nothing to be held on {}", provider.name),
            || provider.status().unwrap(),
            |it| it.backlog_items + it.relayed_items + it.unacked_items == 0 && it.buffer.held_by.is_empty(),
        );
    }
}

#[test]
fn a_lapsed_lease_leaves_nothing_behind_on_any_provider() {
    let readings = vitals(25);
    let providers = three_providers();
    let [ambulance, relay, tablet] = &providers;
    let filtered = r#"<filter where="hr &gt; 0"><producer topic="vitals"/></filter>"#;
    let id = tablet.open_circuit(&circuit(r#"lease="2s""#, filtered)).unwrap().id;
    let renewing = tablet.items(&id, &Position::default()).unwrap();
    ambulance.send("monitor", &readings[..100]);
    wait_for("readings to arrive", || tablet.status().unwrap(), |status| status.unacked_items >= 100);
    relay.wait_to_find("$circuits", &[&format!("tablet/$circuit/{id}")]);

    // The ambulance misses the lapse, and is left holding a backlog for the circuit.
    ambulance.cut();
    ambulance.send("monitor", &readings[100..]);
    relay.wait_for_link(ambulance, false);
    assert_eq!(tablet.circuits().unwrap().len(), 1, "an open read renews the lease");
    drop(renewing);
    wait_for("the lease to lapse", || tablet.circuits().unwrap(), Vec::is_empty);
    assert_eq!(ambulance.circuits().unwrap().len(), 1);
    assert!(ambulance.status().unwrap().backlog_items >= 381);

    ambulance.heal();
    wait_until_nothing_is_left(&providers);
    refusal(tablet.circuit(&id), 404);
}

#[test]
fn a_named_circuit_that_lapsed_answers_410_until_it_is_deleted() {
    let mut hospital = Provider::found("hospital");
    let hcdl = circuit(r#"lease="1s""#, r#"<producer topic="vitals" wait="true"/>"#);
    hospital.put_circuit("ward", &hcdl).unwrap();
    refusal(wait_for("the lapse", || hospital.circuit("ward"), Result::is_err), 410);
    refusal(hospital.items_so_far("ward", &Position::default()), 410);
    refusal(hospital.renew_circuit("ward"), 410);
    assert!(hospital.node.terminate().unwrap().success());
    hospital.node.restart().unwrap();
    assert!(refusal(hospital.put_circuit("ward", &hcdl), 410).detail.contains("lapsed"));

    hospital.delete_circuit("ward").unwrap();
    refusal(hospital.circuit("ward"), 404);
    hospital.put_circuit("ward", &hcdl).unwrap();
}

#[test]
fn a_producer_whose_lease_lapses_is_ended_and_posting_revives_it() {
    let hospital = Provider::found("hospital");
    hospital.announce("monitor", &Announcement::new("vitals").lease(Duration::from_secs(2))).unwrap();
    wait_for("the lapse", || hospital.service("monitor").unwrap(), |service| service.listing.ended);
    hospital.send("monitor", &vitals(25));
    assert!(!hospital.service("monitor").unwrap().listing.ended);
}

#[test]
fn a_set_up_that_fails_part_way_is_undone_everywhere() {
    let providers = three_providers();
    let [ambulance, relay, tablet] = &providers;
    let silent = relay.add_edge("silent");
    silent.offer("triage", Announcement::new("triage").operator());
    tablet.wait_to_find("triage", &["silent/triage"]);
    ambulance.send("monitor", &vitals(25));

    // The registry has yet to notice, so the operator is picked and the other branch is built.
    silent.cut();
    let inputs = r#"<filter where="hr &gt; 0" at="relay"><producer topic="vitals"/></filter>
                    <operator topic="triage"><producer topic="vitals"/></operator>"#;
    let error = tablet.put_circuit("ward", &circuit(r#"from="start""#, inputs)).unwrap_err();
    assert!(matches!(error.status(), Some(422 | 503)) && error.to_string().contains("out of reach"), "{error:?}");

    silent.heal();
    silent.wait_for_link(relay, true);
    wait_until_nothing_is_left(&providers);
    wait_until_nothing_is_left(&[silent]);
    refusal(tablet.circuit("ward"), 404);
}
