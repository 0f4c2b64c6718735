//! What a node has revoked stays revoked when it is restored from an earlier backup.

use std::fs;
use std::process::Command;

use hourglass_emulation::real::{Node, NodeError};
use tempfile::TempDir;

use crate::support::{Provider, binary, refusal, wait_for};

struct Backup(TempDir);

impl Backup {
    fn take(provider: &mut Provider) -> Backup {
        let backup = Backup(tempfile::tempdir().unwrap());
        provider.node.terminate().unwrap();
        let copy =
            Command::new("cp").arg("-R").arg(provider.node.data_dir()).arg(backup.0.path().join("data")).status();
        assert!(copy.unwrap().success());
        provider.node.restart().unwrap();
        backup
    }

    fn restore(self, provider: &mut Provider) {
        provider.node.kill();
        fs::remove_dir_all(provider.node.data_dir()).unwrap();
        fs::rename(self.0.path().join("data"), provider.node.data_dir()).unwrap();
        provider.node.restart().unwrap();
    }
}

/// Once a peer has linked and its listing has arrived, it has all that was sent to it before.
fn wait_until_told(teller: &Provider, peer: &Provider) {
    teller.wait_for_link(peer, true);
    teller.offer("marker", hourglass_client::Announcement::new("marker"));
    peer.wait_to_find("marker", &[&format!("{}/marker", teller.name)]);
    peer.offer("synced", hourglass_client::Announcement::new("synced"));
}

#[track_caller]
fn wait_to_be_refused(provider: &Provider, words: &str) {
    let is_refused = |warnings: &Vec<String>| warnings.iter().any(|warning| warning.contains(words));
    wait_for("a refusal", || provider.status().unwrap().warnings, is_refused);
}

#[track_caller]
fn assert_invite_is_refused(invite: &str) {
    let (status, log) = match Node::edge(binary(), &["--join", invite]) {
        Err(NodeError::Exited { status, log }) => (status, log),
        started => started.map(|mut node| (node.wait_for_exit().unwrap(), node.log())).unwrap(),
    };
    assert!(status.code() == Some(1) && log.contains("the invite was refused"), "{log}");
}

#[test]
fn a_restored_only_core_learns_its_revocations_back_from_an_edge() {
    let mut hospital = Provider::found("hospital");
    let [mut witness, stolen, wiped] = ["witness", "stolen", "wiped"].map(|name| hospital.add_edge(name));
    let [leaked, kept] = ["leaked", "kept"].map(|name| hospital.create_token(name, &["admin"]).unwrap());
    let [leaked, kept] = [leaked, kept].map(|token| hospital.node.client().with_token(&token));
    let [cancelled, used] = ["cancelled", "used"].map(|name| hospital.invite_edge(name).unwrap());
    for edge in [&stolen, &wiped].iter() {
        edge.cut();
    }
    let backup = Backup::take(&mut hospital);

    hospital.revoke_member("stolen").unwrap();
    hospital.revoke_member("cancelled").unwrap();
    hospital.revoke_token("leaked").unwrap();
    drop(hospital.add_edge("wiped"));
    let _user = Node::edge(binary(), &["--join", &used]).unwrap();
    let has_user = |status: &hourglass_client::Status| status.peers.iter().any(|it| it.name == "used" && it.connected);
    wait_for("the invite's use", || hospital.status().unwrap(), has_user);
    wait_until_told(&hospital, &witness);
    witness.cut();
    witness.node.restart().unwrap();
    backup.restore(&mut hospital);

    // A revoked edge that never heard of it may get there first.
    stolen.heal();
    witness.heal();
    wait_for("the token's revocation", || hospital.tokens().unwrap().len(), |tokens| *tokens == 1);
    refusal(leaked.status(), 401);
    kept.status().unwrap();
    wait_to_be_refused(&stolen, "was revoked");
    hospital.wait_for_link(&stolen, false);
    wiped.heal();
    wait_to_be_refused(&wiped, "another key");
    assert_invite_is_refused(&cancelled);
    wait_for("the invite's user", || hospital.status().unwrap(), has_user);
    assert_invite_is_refused(&used);
}

#[test]
fn a_restored_edge_learns_its_revoked_tokens_back_from_its_core() {
    let hospital = Provider::found("hospital");
    let mut ambulance = hospital.add_edge("amb");
    let leaked = ambulance.node.client().with_token(&ambulance.create_token("leaked", &["admin"]).unwrap());
    let backup = Backup::take(&mut ambulance);
    ambulance.revoke_token("leaked").unwrap();
    wait_until_told(&ambulance, &hospital);
    backup.restore(&mut ambulance);
    wait_for("the token's revocation", || ambulance.tokens().unwrap(), Vec::is_empty);
    refusal(leaked.status(), 401);
}

#[test]
fn an_edge_that_knows_that_it_is_revoked_says_so_to_a_restored_core() {
    let mut hospital = Provider::found("hospital");
    let mut ambulance = hospital.add_edge("amb");
    let backup = Backup::take(&mut hospital);
    hospital.wait_for_link(&ambulance, true);
    hospital.revoke_member("amb").unwrap();
    wait_to_be_refused(&ambulance, "was revoked");
    ambulance.node.terminate().unwrap();
    backup.restore(&mut hospital);
    ambulance.node.restart().unwrap();
    wait_to_be_refused(&ambulance, "was revoked");
}
