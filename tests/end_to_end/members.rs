//! Only members get readings, and only those that a producer allows.

use hourglass_client::Announcement;
use hourglass_emulation::real::{Node, NodeError};

use crate::support::{Provider, Reader, binary, circuit, refusal, stdout_of, vitals, wait_for};

#[test]
fn a_provider_outside_allow_gets_nothing() {
    let readings = vitals(25);
    let hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    let insurer = hospital.add_edge("insurer");
    let mut waiting = Reader::on_topic(&insurer, "vitals");
    ambulance.offer("monitor", Announcement::new("vitals").allow(["hospital"]));
    let mut allowed = Reader::on_topic(&hospital, "vitals");
    ambulance.send("monitor", &readings);
    insurer.wait_to_find("vitals", &["amb/monitor"]);

    for producer in [r#"<producer topic="vitals"/>"#, r#"<producer endpoint="amb/monitor"/>"#] {
        // Nor does it help to have the items pass through a provider that is allowed.
        for inputs in [producer.to_owned(), format!(r#"<filter where="hr &gt; 0" at="hospital">{producer}</filter>"#)] {
            let problem = refusal(insurer.open_circuit(&circuit(r#"from="start""#, &inputs)), 403);
            assert!(problem.detail.contains("allow"), "{problem:?}");
        }
    }
    allowed.assert_whole(&ambulance, "monitor", &readings);

    // Its circuit does work, and a later reading that it may have is the only one to come.
    ambulance.offer("public", Announcement::new("vitals"));
    ambulance.send("public", &readings[..1]);
    waiting.assert_whole(&ambulance, "public", &readings[..1]);
    assert_eq!(waiting.items().count(), 1);
}

#[test]
fn an_invite_admits_one_node_and_the_second_exits_1() {
    let hospital = Provider::found("hospital");
    let invite = stdout_of(hospital.run(&["invite", "amb"]));
    let mut first = Node::edge(binary(), &["--join", invite.trim()]).unwrap();
    wait_for("its admission", || first.client().status().unwrap(), |status| status.member);

    let (status, log) = match Node::edge(binary(), &["--join", invite.trim()]) {
        Err(NodeError::Exited { status, log }) => (status, log),
        // On a slow machine it starts to serve before it hears.
        started => started.map(|mut node| (node.wait_for_exit().unwrap(), node.log())).unwrap(),
    };
    assert_eq!(status.code(), Some(1), "{log}");
    assert!(log.contains("invite") && log.contains("used"), "{log}");

    // The first keeps its place, and its own flag does not count as another use.
    first.restart().unwrap();
    first.client().announce("monitor", &Announcement::new("vitals")).unwrap();
    hospital.wait_to_find("vitals", &["amb/monitor"]);
}

#[test]
fn a_revoked_member_gets_nothing_more_through_any_core() {
    let readings = vitals(41);
    let hospital = Provider::found("hospital");
    let office = hospital.add_core("office");
    let mut stolen = hospital.add_edge("stolen");
    hospital.offer("monitor", Announcement::new("vitals"));
    let mut thief = Reader::on_topic(&stolen, "vitals");
    let mut ward = Reader::on_topic(&office, "vitals");
    hospital.send("monitor", &readings[..100]);
    thief.wait_for_items(100);
    refusal(stolen.invite_edge("accomplice"), 403);
    refusal(stolen.revoke_member("office"), 403);

    stdout_of(office.run(&["revoke", "stolen"]));
    hospital.wait_for_link(&stolen, false);
    hospital.send("monitor", &readings[100..]);
    ward.assert_whole(&hospital, "monitor", &readings);
    stolen.node.restart().unwrap();
    let is_told = |warnings: &Vec<String>| warnings.iter().any(|warning| warning.contains("revoked"));
    wait_for("it to be told why", || stolen.status().unwrap().warnings, is_told);
    thief.catch_up();
    assert_eq!(thief.payloads(), readings[..100]);
    assert!(stolen.status().unwrap().peers.iter().all(|peer| !peer.connected));
    hospital.wait_for_backlog(0);
}
