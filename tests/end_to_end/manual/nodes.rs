//! The page on running a node.

use super::machine::Machine;
use super::pages::{Block, shown_in};

pub fn an_edge_joins_by_the_advertised_name(hospital: &Machine, [block]: [Block; 1]) {
    let [found, invite, join] = block.commands();
    let ambulance = hospital.neighbour();
    let core = hospital.start(found);
    core.wait_for_remark(&shown_in("docs/reference/node.md#running-a-node", "text"));
    let invite = hospital.run(invite);
    assert_eq!(invite.lines().count(), 1);

    ambulance.substitute("hg1...", &invite);
    let edge = ambulance.start(join);
    edge.wait_for_remark("amb-7 is ready");
    ambulance.wait_until("hourglass status --json", |status| status.contains(r#""home":"hospital""#));
    edge.stop();
    core.stop();
}

pub fn tokens_are_made_listed_and_revoked(machine: &Machine, [session]: [Block; 1]) {
    let printed = machine.run(format!("{}echo; hourglass token list", session.text));
    let (before, after) = printed.split_once("\n\n").unwrap();
    assert!(before.contains("oximeter") && !after.contains("oximeter") && after.contains("admin"), "{printed}");
    assert_eq!(machine.run("command curl -so /dev/null -w '%{http_code}' 127.0.0.1:16801/v1/status"), "401");
}

pub fn the_api_speaks_tls(machine: &Machine, [session]: [Block; 1]) {
    assert!(machine.run(session).contains("backlog"));
}
