//! A token cannot destroy what it did not make, and the log says who did what.

use hourglass_client::{Announcement, Client, Position};

use crate::support::{Provider, circuit, refusal, wait_for};

fn client_of(node: &Provider, name: &str, scopes: &[&str]) -> Client {
    node.node.client().with_token(&node.create_token(name, scopes).unwrap())
}

fn readings() -> String {
    let filter = r#"<filter id="f" where="true"><producer topic="vitals"/></filter>"#;
    format!(r#"<circuit from="start"><consumer>{filter}</consumer></circuit>"#)
}

#[track_caller]
fn assert_logged(node: &Provider, words: &[&str]) {
    let has_line = |log: &String| log.lines().any(|line| words.iter().all(|word| line.contains(word)));
    wait_for(&format!("a line with {words:?}"), || node.node.log(), has_line);
}

#[test]
fn only_its_maker_or_an_admin_deletes_moves_or_acknowledges_a_circuit() {
    let mut hospital = Provider::found("hospital");
    let [ward, visitor] = ["ward", "visitor"].map(|name| client_of(&hospital, name, &["read"]));
    let admin = client_of(&hospital, "root", &["admin"]);
    hospital.offer("monitor", Announcement::new("vitals"));
    hospital.publish("monitor", &[1, 2]).unwrap();
    let id = ward.put_circuit("beds", &readings()).unwrap().id;
    ward.run_sql(Some("counts"), "SELECT count(*) FROM vitals [RANGE BY '1 min']", &[]).unwrap();
    hospital.put_circuit("local", &readings()).unwrap();
    wait_for("its lines", || ward.circuit("beds").unwrap().last_offset, |last| *last == 2);
    hospital.ack("local", &Position::after(0)).unwrap();
    hospital.node.restart().unwrap();

    visitor.put_circuit("beds", &readings()).unwrap();
    for theirs in ["beds", &id, "counts", "local"] {
        refusal(visitor.delete_circuit(theirs), 403);
        refusal(visitor.ack(theirs, &Position::after(1)), 403);
        refusal(visitor.move_operator(theirs, "f", "hospital"), 403);
    }
    assert_eq!(visitor.items_so_far("beds", &Position::after(0)).unwrap().count(), 2);
    assert_logged(&hospital, &["refused to delete a circuit", "beds", "`visitor`"]);

    admin.revoke_token("ward").unwrap();
    let rotated = client_of(&hospital, "ward", &["read"]);
    assert_eq!(rotated.ack("beds", &Position::after(2)).unwrap(), 2);
    rotated.delete_circuit("beds").unwrap();
    admin.delete_circuit("counts").unwrap();
    assert_logged(&hospital, &["accepted a request to delete a circuit", "counts", "`root`"]);

    visitor.put_circuit("beds", &readings()).unwrap();
    refusal(rotated.delete_circuit("beds"), 403);
}

#[test]
fn another_token_may_post_to_a_service_but_not_end_it_open_it_up_or_commit_for_it() {
    let mut hospital = Provider::found("hospital");
    let owner = client_of(&hospital, "owner", &["publish"]);
    let secret = hospital.create_token("other", &["publish"]).unwrap();
    let other = hospital.node.client().with_token(&secret);
    let bearer = format!("Bearer {secret}");
    let private = Announcement::new("vitals").allow(["hospital"]);
    owner.announce("monitor", &private).unwrap();
    let operator = r#"{"topics":["alarms"],"role":"operator"}"#;
    let of_third = format!("Bearer {}", hospital.create_token("third", &["publish"]).unwrap());
    assert_eq!(hospital.http("PUT /v1/services/alarm", &[("Authorization", &of_third)], operator).0, 201);
    hospital.node.restart().unwrap();

    other.announce("monitor", &private).unwrap();
    other.publish("monitor", &[1]).unwrap();
    refusal(other.end_service("monitor"), 403);
    refusal(other.announce("monitor", &Announcement::new("other").allow(["hospital"])), 403);
    assert_eq!(
        hospital.http("POST /v1/services/alarm/commit", &[("Authorization", &bearer)], r#"{"offset":0}"#).0,
        403
    );
    owner.end_service("monitor").unwrap();
    refusal(other.announce("monitor", &Announcement::new("vitals")), 403);

    other.announce("monitor", &private).unwrap();
    other.end_service("monitor").unwrap();
    owner.announce("monitor", &Announcement::new("vitals")).unwrap();
}

#[test]
fn the_first_token_to_acknowledge_a_circuit_that_no_token_made_is_its_reader() {
    let scratch = tempfile::tempdir().unwrap();
    let config = scratch.path().join("node.toml");
    std::fs::write(&config, "[[circuit]]\nname = \"archive\"\ntopic = \"vitals\"\n").unwrap();
    let hospital = Provider::found_with("hospital", &["--config", config.to_str().unwrap()]);
    let [reader, visitor] = ["reader", "visitor"].map(|name| client_of(&hospital, name, &["read"]));
    hospital.put_circuit("local", &circuit("", r#"<producer topic="vitals" wait="true"/>"#)).unwrap();
    for name in ["archive", "local"] {
        wait_for("the circuit", || reader.ack(name, &Position::after(0)), Result::is_ok).unwrap();
        refusal(visitor.ack(name, &Position::after(0)), 403);
        refusal(reader.delete_circuit(name), 403);
    }
}

#[test]
fn a_read_token_can_neither_open_nor_read_a_circuit_on_rejected_messages() {
    let hospital = Provider::found("hospital");
    let admin = client_of(&hospital, "root", &["admin"]);
    let visitor = client_of(&hospital, "visitor", &["read"]);
    let hcdl = circuit("", r#"<producer topic="$rejected"/>"#);
    let sql = r#"SELECT * FROM "$rejected""#;
    refusal(visitor.open_circuit(&hcdl), 403);
    refusal(visitor.run_sql(None, sql, &[]), 403);
    admin.put_circuit("plain", &hcdl).unwrap();
    admin.run_sql(Some("query"), sql, &[]).unwrap();
    for name in ["plain", "query"] {
        refusal(visitor.items_so_far(name, &Position::after(0)).map(drop), 403);
        admin.items_so_far(name, &Position::after(0)).unwrap();
    }
}

#[test]
fn administrative_acts_and_refusals_are_logged_with_who_made_them() {
    let hospital = Provider::found("hospital");
    let admin = client_of(&hospital, "root", &["admin"]);
    let visitor = client_of(&hospital, "visitor", &["read"]);
    let view = "CREATE VIEW low AS SELECT spo2 FROM vitals WHERE spo2 < 90";
    admin.invite_edge("amb").unwrap();
    admin.revoke_member("amb").unwrap();
    admin.drain("hospital").unwrap();
    refusal(visitor.run_sql(None, view, &[]), 403);
    admin.run_sql(None, view, &[]).unwrap();
    refusal(visitor.revoke_token("root"), 403);
    refusal(hospital.node.client().with_token("guess").invite_edge("amb"), 401);
    refusal(admin.revoke_token("x\nforged line"), 404);
    for words in [
        &["create a token", "root", "loopback"][..],
        &["invite an edge", "amb", "`root`"],
        &["revoke a member", "amb", "`root`"],
        &["drain a provider", "`root`"],
        &["refused to define a view", "low", "`visitor`"],
        &["accepted a request to define a view", "low", "`root`"],
        &["refused", "DELETE /v1/tokens/root", "`visitor`"],
        &["refused", "POST /v1/invites", "127.0.0.1"],
        &["refused to revoke a token", r"x\nforged line"],
    ] {
        assert_logged(&hospital, words);
    }
    assert!(!hospital.node.log().contains("\nforged"));
}
