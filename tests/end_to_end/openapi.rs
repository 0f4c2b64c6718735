//! The OpenAPI description, against a running node: every operation is called, and every body is checked.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{NDJSON, Provider};

const JSON: &str = "application/json";
const SINK: &str = r#"(module (memory (export "memory") 1) (func (export "on_item") (param i32 i32 i64)))"#;

struct Checker {
    document: Value,
    untried: BTreeSet<(String, String)>,
}

impl Checker {
    fn of(node: &Provider) -> Checker {
        let document = node.http("GET /v1/openapi.json", &[], "").1.remove(0);
        let paths = document["paths"].as_object().unwrap().iter();
        let operations =
            paths.flat_map(|(path, it)| it.as_object().unwrap().keys().map(|key| (key.clone(), path.clone())));
        Checker { untried: operations.collect(), document }
    }

    #[track_caller]
    fn validate(&self, place: &[&str], text: &str) {
        let escape = |part: &&str| part.replace('/', "~1").replace('{', "%7B").replace('}', "%7D").replace('+', "%2B");
        let location =
            format!("http://node/api.json#/paths/{}/schema", Vec::from_iter(place.iter().map(escape)).join("/"));
        let mut compiler = boon::Compiler::new();
        let mut schemas = boon::Schemas::new();
        compiler.add_resource("http://node/api.json", self.document.clone()).unwrap();
        let schema = compiler.compile(&location, &mut schemas).unwrap_or_else(|error| panic!("{error:#}"));
        let is_json = place.last().is_some_and(|media_type| media_type.ends_with("json") && *media_type != NDJSON);
        let value = if is_json { serde_json::from_str(text).unwrap() } else { json!(text) };
        schemas.validate(&value, schema).unwrap_or_else(|error| panic!("{place:?}: {error:#}\n{text}"));
    }

    /// `route` is as the description has it, with `=VALUE` in each pair of braces.
    #[track_caller]
    fn call(&mut self, node: &Provider, route: &str, (media_type, body): (&str, &str), expected: u16) -> Value {
        let (method, path) = route.split_once(' ').unwrap();
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let (templates, values): (Vec<_>, Vec<_>) = (path.split('/'))
            .map(|part| {
                part.split_once('=').map_or((part.into(), part), |(key, it)| (format!("{key}}}"), &it[..it.len() - 1]))
            })
            .unzip();
        let template = templates.join("/");
        let key = method.to_lowercase();
        let request = format!("{method} {}?{query}", values.join("/"));
        let (status, head, text) = node.http_text(&request, &[("Content-Type", media_type)], body);
        assert_eq!(status, expected, "{route}: {text}");

        let operation = &self.document["paths"][&template][&key];
        for (name, _) in query.split('&').filter_map(|pair| pair.split_once('=')) {
            assert!(operation["parameters"].as_array().unwrap().iter().any(|it| it["name"] == name), "{route}: {name}");
        }
        if !body.is_empty() {
            self.validate(&[&template, &key, "requestBody", "content", media_type], body);
        }
        let response = if status < 400 { status.to_string() } else { "default".into() };
        match head.lines().find_map(|line| line.strip_prefix("content-type: ")?.split(';').next()) {
            Some(media_type) => self.validate(&[&template, &key, "responses", &response, "content", media_type], &text),
            None => assert!(operation["responses"][&response].is_object(), "{route}: {status}"),
        }
        self.untried.remove(&(key, template));
        serde_json::from_str(&text).unwrap_or_default()
    }
}

#[test]
fn every_described_operation_answers_as_described() {
    let node = Provider::found("core");
    let edge = node.add_edge("edge");
    let mut checker = Checker::of(&node);
    let none = (JSON, "");
    let announcement = (JSON, r#"{"topics":["t"],"predicates":{"crew":2},"lease":"1h","allow":["core"]}"#);
    checker.call(&edge, "PUT /v1/services/{name=s}", announcement, 201);
    checker.call(&edge, "POST /v1/services/{name=s}/items?dates=dmy", (NDJSON, "{}"), 200);
    node.wait_to_find("t", &["edge/s"]);
    let hash = checker.call(&node, "POST /v1/modules", ("text/plain", SINK), 201)["hash"].take();
    let source = format!(r#"<wasm id="w" module={hash}><producer topic="t"/></wasm>"#);
    let hcdl = format!(r#"<circuit from="start"><consumer>{source}</consumer></circuit>"#);
    for (route, body, status) in [
        ("PUT /v1/services/{name=op}", (JSON, r#"{"topics":["o"],"role":"operator"}"#), 201),
        ("GET /v1/services/{name=op}", none, 200),
        ("GET /v1/services/{name=op}/input?follow=false", none, 200),
        ("POST /v1/services/{name=op}/commit", (JSON, r#"{"offset":0,"outputs":[],"state":null}"#), 200),
        ("POST /v1/topics/{topic=hook}", ("text/plain", "open"), 200),
        ("POST /api/v2/write?precision=s", ("text/plain", "air temp=21.5 1798185600"), 204),
        ("POST /write", ("text/plain", "air temp=21.5"), 204),
        ("GET /ping", none, 204),
        ("POST /v1/discards", (JSON, r#"{"source":"s","reason":"bad line","count":2}"#), 204),
        ("POST /v1/discards", (JSON, r#"{"source":"s","reason":" "}"#), 400),
        ("GET /v1/services?topic=t&where=crew%3E1", none, 200),
        ("PUT /v1/circuits/{id=c}", ("application/xml", &hcdl), 201),
        ("POST /v1/circuits?from=start", ("application/sql", "SELECT count(*) FROM t [RANGE 1s]"), 201),
        ("POST /v1/circuits", ("application/sql", "CREATE VIEW v AS SELECT x FROM t"), 201),
        ("POST /v1/circuits", ("application/sql", "SELECT FROM"), 400),
        ("POST /v1/circuits/{id=c}/operators/{operator=w}/move", (JSON, r#"{"to":"core"}"#), 200),
        ("GET /v1/circuits/{id=c}/items?after=0&follow=false", none, 200),
        ("POST /v1/circuits/{id=c}/ack", (JSON, r#"{"offset":0}"#), 200),
        ("POST /v1/circuits/{id=c}/renew", none, 200),
        ("POST /v1/circuits/{id=c}/ticket", none, 200),
        ("POST /v1/losses/seen", (JSON, r#"{"provider":"edge","losses":[{"id":1,"lost":5}]}"#), 204),
        ("GET /v1/circuits/{id=c}", none, 200),
        ("GET /v1/circuits/{id=other}", none, 404),
        ("POST /v1/members/{name=edge}/drain", none, 200),
        ("DELETE /v1/members/{name=edge}/drain", none, 200),
        ("POST /v1/invites", (JSON, r#"{"name":"third"}"#), 201),
        ("DELETE /v1/members/{name=third}", none, 204),
        ("POST /v1/tokens", (JSON, r#"{"name":"me","scopes":["read"]}"#), 201),
    ] {
        checker.call(&node, route, body, status);
    }
    for path in ["circuits", "modules", "views", "status", "providers", "losses", "tokens", "openapi.json"] {
        for node in [&node, &edge] {
            let _ = checker.call(node, &format!("GET /v1/{path}"), none, 200);
        }
    }
    for path in ["metrics", "healthz", "readyz"] {
        checker.call(&node, &format!("GET /{path}"), none, 200);
    }
    for path in ["tokens/{name=me}", "circuits/{id=c}", "services/{name=op}"] {
        checker.call(&node, &format!("DELETE /v1/{path}"), none, 204);
    }
    assert_eq!(checker.untried, BTreeSet::new());
}
