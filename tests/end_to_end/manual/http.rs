//! The page on HTTP, whose examples build on each other.

use serde_json::Value;

use super::json;
use super::machine::Machine;
use super::pages::{Block, shown_in};

pub fn the_routes_answer_in_order(machine: &Machine, blocks: [Block; 11]) {
    let [api, announce, publish, discard, find, open, query, read, ack, status, members] = blocks;
    let _node = machine.node("--name hospital");
    let ask = |block: &Block| machine.run(format!("{}{}", api.text, block.text));

    assert_eq!(json(ask(&announce))["endpoint"], "hospital/oximeter");
    assert_eq!(ask(&publish).trim(), r#"{"accepted":2}"#);
    assert_eq!(ask(&discard), "");
    assert_eq!(json(ask(&find))[0]["predicates"]["crew"], 2);
    assert_eq!(json(ask(&open))["name"], "low-oxygen");
    assert!(json(ask(&query))["plan"].is_string());

    machine.wait_until("hourglass circuits low-oxygen --json", |circuit| json(circuit)["last_offset"] == 1);
    let answer = ask(&read);
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.to_lowercase().contains("hourglass-log: "), "{head}");
    let (mut line, shown) = (json(body), json(shown_in("docs/reference/http.md#reading", "json")));
    for differs in ["epoch", "time"] {
        assert!(line[differs].is_string());
        line[differs] = shown[differs].clone();
    }
    assert_eq!(line, shown);

    assert_eq!(json(ask(&ack))["offset"], 1);
    let status = json(ask(&status));
    assert!(status["name"] == "hospital" && status["accepted_items"] == 2, "{status}");
    assert_eq!(status["discarded_items"], 3);

    let answers = ask(&members);
    let answers = Vec::from_iter(serde_json::Deserializer::from_str(&answers).into_iter::<Value>().map(Result::unwrap));
    let [invite, token, tokens] = &answers[..] else { panic!("{answers:?}") };
    assert!(invite["invite"].as_str().unwrap().starts_with("hg1") && token["token"].is_string());
    assert_eq!(*tokens, json(r#"[{"name":"ward","scopes":["publish","read"]}]"#));
    assert_eq!(machine.json("hourglass token list --json"), json("[]"));
}
