//! The guards and the body limits, on a real node in this process, spoken to over loopback.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::node::Node;
use crate::{Config, NodeOptions};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);
const LINES: &str = "Content-Type: text/plain";

#[derive(Clone, Copy)]
struct Client(SocketAddr);

struct Reply {
    status: u16,
    head: String,
    body: Value,
}

async fn with_node(flags: &[(&str, &str)], story: impl AsyncFnOnce(Client)) {
    let root = tempfile::tempdir().unwrap();

    let usual = [("data-dir", root.path().to_str().unwrap()), ("api", "127.0.0.1:0"), ("listen", "127.0.0.1:0")];
    let flags = Vec::from_iter(usual.iter().chain(flags).map(|(flag, value)| format!("--{flag}={value}")));
    let options = NodeOptions::from_flags(&Vec::from_iter(flags.iter().map(String::as_str)));
    let config = Config::load(None, &options).unwrap();
    let node = Node::start(&config).unwrap();
    let client = Client(SocketAddr::from(([127, 0, 0, 1], node.servers.api.local_addr().unwrap().port())));
    node.run_until(async { timeout(PATIENCE, story(client)).await.unwrap() }).await.unwrap();
}

impl Client {
    /// Sends the head of a request, and gives the connection.
    async fn begin(self, route: &str, headers: &[&str]) -> TcpStream {
        let host = if headers.iter().any(|header| header.starts_with("Host")) { "" } else { "Host: localhost\r\n" };
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let mut stream = TcpStream::connect(self.0).await.unwrap();
        let head = format!("{route} HTTP/1.1\r\n{host}Connection: close\r\n{headers}\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
        stream
    }

    /// Sends the whole body before it reads anything, as simple clients do.
    async fn send(self, route: &str, headers: &[&str], body: &str) -> Reply {
        let length = format!("Content-Length: {}", body.len());
        let mut stream = self.begin(route, &[headers, &[&length]].concat()).await;
        stream.write_all(body.as_bytes()).await.unwrap();
        Reply::read(stream).await
    }

    async fn status(self, headers: &[&str]) -> u16 {
        self.send("GET /v1/status", headers, "").await.status
    }

    async fn announce(self) {
        assert_eq!(self.send("PUT /v1/services/s", &[], r#"{"topics":["t"]}"#).await.status, 201);
    }

    /// Returns the header that presents the new token.
    async fn token(self, scope: &str, headers: &[&str]) -> String {
        let reply = self.send("POST /v1/tokens", headers, &json!({"name": scope, "scopes": [scope]}).to_string()).await;
        format!("Authorization: Bearer {}", reply.body["token"].as_str().expect("a token"))
    }
}

impl Reply {
    async fn read(mut stream: TcpStream) -> Reply {
        let mut text = String::new();
        stream.read_to_string(&mut text).await.unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        let status = head[9..12].parse().unwrap();
        Reply { status, head: head.to_ascii_lowercase(), body: serde_json::from_str(body).unwrap_or_default() }
    }

    #[track_caller]
    fn assert_refusal(&self, status: u16, words: &str) {
        assert_eq!((self.status, &self.body["status"]), (status, &json!(status)), "{}", self.body);
        assert!(self.head.contains("content-type: application/problem+json"), "{}", self.head);
        assert!(self.body["detail"].as_str().unwrap().contains(words), "{}", self.body);
    }
}

#[tokio::test]
async fn only_the_nodes_own_hosts_are_answered() {
    with_node(&[("allow-host", "gateway.test"), ("advertise", "core.test:1")], async |client| {
        for own in ["localhost:9", "LOCALHOST.", "127.0.0.9", "[::1]:9", "Gateway.test:8080", "core.test"] {
            assert_eq!(client.status(&[&format!("Host: {own}")]).await, 200, "{own}");
        }
        for foreign in ["other.test", "localhost.other.test", "127.0.0.1.other.test", "192.0.2.1", "a@localhost", ""] {
            let reply = client.send("GET /v1/status", &[&format!("Host: {foreign}")], "").await;
            reply.assert_refusal(403, "--allow-host");
        }
    })
    .await;
}

#[tokio::test]
async fn a_web_page_reaches_the_api_only_from_its_own_or_an_allowed_origin() {
    with_node(&[("allow-origin", "https://console.test")], async |client| {
        assert_eq!(client.status(&["Host: localhost:9", "Origin: http://localhost:9"]).await, 200);
        assert_eq!(client.status(&["Sec-Fetch-Site: none"]).await, 200);
        for foreign in [
            "Origin: http://localhost:3000",
            "Origin: http://console.test",
            "Origin: null",
            "Sec-Fetch-Site: cross-site",
            "Sec-Fetch-Site: same-site",
        ] {
            let reply = client.send("POST /v1/invites", &[foreign], r#"{"name":"x"}"#).await;
            reply.assert_refusal(403, "--allow-origin");
            assert!(!reply.head.contains("access-control"));
        }
        let allowed =
            ["Origin: https://console.test", "Sec-Fetch-Site: cross-site", "Access-Control-Request-Headers: x"];
        let reply = client.send("GET /v1/status", &allowed, "").await;
        assert!(reply.status == 200 && reply.head.contains("access-control-allow-origin: https://console.test"));
        let preflight = client.send("OPTIONS /v1/circuits", &allowed, "").await;
        assert!(preflight.status == 204 && preflight.head.contains("access-control-allow-headers: x"));
    })
    .await;
}

#[tokio::test]
async fn off_loopback_every_request_needs_a_token_once_there_is_an_admin() {
    with_node(&[("api", "0.0.0.0:0")], async |client| {
        client.send("GET /v1/status", &[], "").await.assert_refusal(401, "--scope admin");
        client.send("GET /v1/tokens", &[], "").await.assert_refusal(401, "Bearer");
        client.send("GET /nowhere", &[], "").await.assert_refusal(401, "Bearer");
        let admin = client.token("admin", &[]).await;
        client.send("POST /v1/tokens", &[], r#"{"name":"y","scopes":["admin"]}"#).await.assert_refusal(401, "Bearer");
        assert_eq!(client.status(&[&admin]).await, 200);
    })
    .await;
}

#[tokio::test]
async fn a_request_through_a_proxy_needs_a_token_even_on_loopback_and_cannot_make_the_first() {
    for api in ["127.0.0.1:0", "0.0.0.0:0"] {
        with_node(&[("api", api)], async |client| {
            let proxied = "X-Forwarded-For: 192.0.2.7";
            let first = r#"{"name":"y","scopes":["admin"]}"#;
            client.send("GET /v1/status", &[proxied], "").await.assert_refusal(401, "proxy");
            client.send("POST /v1/tokens", &[proxied], first).await.assert_refusal(401, "proxy");
            assert_eq!(client.status(&[proxied, &client.token("read", &[]).await]).await, 200);
        })
        .await;
    }
}

#[tokio::test]
async fn a_token_opens_the_routes_of_its_scope_and_no_others() {
    let publish = "PUT services/s,GET services/s,DELETE services/s,POST services/s/items,POST services/s/commit";
    let read = "GET services,GET services/s/input,GET status,GET circuits,POST circuits,PUT circuits/c,GET circuits/c,\
                DELETE circuits/c,GET circuits/c/items,POST circuits/c/ack,POST circuits/c/renew";
    let admin = "POST invites,DELETE members/m,GET tokens,POST tokens,DELETE tokens/t";
    with_node(&[], async |client| {
        for held in ["publish", "read", "admin"] {
            let token = client.token(held, &[]).await;
            for (needed, routes) in [("publish", publish), ("read", read), ("admin", admin)] {
                for route in routes.split(',') {
                    let status = client.send(&route.replace(' ', " /v1/"), &[&token], "").await.status;
                    assert_eq!(status == 403, held != needed && held != "admin", "{held} got {status} for {route}");
                }
            }
        }
    })
    .await;
}

#[tokio::test]
async fn a_revoked_token_is_refused_at_once_and_its_open_read_ends() {
    with_node(&[], async |client| {
        let token = client.token("read", &[]).await;
        let hcdl = r#"<circuit><consumer><producer topic="t" wait="true"/></consumer></circuit>"#;
        assert_eq!(client.send("PUT /v1/circuits/c", &[&token], hcdl).await.status, 201);
        let read = client.begin("GET /v1/circuits/c/items", &[&token]).await;
        read.peek(&mut [0]).await.unwrap();
        assert_eq!(client.send("DELETE /v1/tokens/read", &[], "").await.status, 204);
        client.send("GET /v1/status", &[&token], "").await.assert_refusal(401, "revoked");
        assert_eq!(Reply::read(read).await.status, 200);
    })
    .await;
}

#[tokio::test]
async fn every_refusal_is_a_problem_document_that_names_the_cause() {
    with_node(&[], async |client| {
        client.announce().await;
        for (route, header, body, status, words) in [
            ("GET /v2", "X: y", "", 404, "/v1/services"),
            ("GET /console/other.js", "X: y", "", 404, "no such file"),
            ("PATCH /v1/status", "X: y", "", 405, "PATCH"),
            ("GET /v1/services/%FF", "X: y", "", 400, "UTF-8"),
            ("GET /v1/services?topics=t", "X: y", "", 400, "`topics`"),
            ("GET /v1/circuits/c/items?after=-1", "X: y", "", 400, "`after`"),
            ("PUT /v1/services/s", "X: y", r#"{"topics":["t"],"leese":1}"#, 400, "`leese`"),
            ("PUT /v1/services/s", "X: y", r#"{"topics":"t"}"#, 400, "topics: invalid type"),
            ("POST /v1/services/s/items", "X: y", "1", 415, "application/x-ndjson"),
            ("POST /v1/services/s/items", "Content-Type: application/x-ndjson", "1\n{", 400, "line 2"),
            ("POST /v1/services/s/commit", "X: y", r#"{"offset":1,"outputs":[{"data":1,"type":"text"}]}"#, 400, "[0]"),
            (
                "POST /v1/circuits",
                "Content-Type: application/sql",
                "SELECT 1",
                400,
                "line 1, column 1: this reads no topic",
            ),
            ("POST /v1/circuits?lease=1h", "X: y", "<circuit/>", 400, "attributes"),
            ("POST /v1/circuits", "X: y", "<circuit>\n<consumr/></circuit>", 400, "line 2"),
        ] {
            client.send(route, &[header], body).await.assert_refusal(status, words);
        }
    })
    .await;
}

#[tokio::test]
async fn a_client_that_is_still_sending_hears_that_its_body_is_too_large() {
    with_node(&[("max-body-size", "1KiB")], async |client| {
        client.announce().await;
        let route = "POST /v1/services/s/items";
        assert_eq!(client.send(route, &[LINES], &"x\n".repeat(512)).await.body, json!({"accepted": 512}));
        let more_than_sockets_hold = "x\n".repeat(16 << 20);
        client.send(route, &[LINES], &more_than_sockets_hold).await.assert_refusal(413, "1 KiB");

        let mut chunked = client.begin(route, &[LINES, "Transfer-Encoding: chunked"]).await;
        chunked.write_all(format!("401\r\n{}\r\n", "x".repeat(1025)).as_bytes()).await.unwrap();
        Reply::read(chunked).await.assert_refusal(413, "--max-body-size");
    })
    .await;
}

#[tokio::test]
async fn a_commit_of_many_small_runs_is_refused_before_it_outgrows_the_memory_for_bodies() {
    with_node(&[("max-body-size", "1MiB")], async |client| {
        client.send("PUT /v1/services/op", &[], r#"{"topics":["t"],"role":"operator"}"#).await;
        let outputs = r#"{"data":1,"circuits":[]},{"data":1},"#.repeat(25_000);
        let route = "POST /v1/services/op/commit";
        let body = format!(r#"{{"offset":0,"outputs":[{outputs}{{"data":1}}]}}"#);
        client.send(route, &[], &body).await.assert_refusal(413, "commit less at once");
        let reply = client.send(route, &[], "{\"offset\":0,\n\"outputs\":[{\"data\":1},\n{\"date\":1}]}").await;
        reply.assert_refusal(400, "outputs[1]: unknown field `date`");
        assert_eq!(reply.body["line"], 3);
    })
    .await;
}

#[tokio::test]
async fn an_operator_that_ends_itself_is_not_revived_by_closing_its_read() {
    with_node(&[], async |client| {
        client.send("PUT /v1/services/op", &[], r#"{"topics":["t"],"role":"operator"}"#).await;
        let read = client.begin("GET /v1/services/op/input", &[]).await;
        read.peek(&mut [0]).await.unwrap();
        assert_eq!(client.send("DELETE /v1/services/op", &[], "").await.status, 204);
        drop(read);
        sleep(Duration::from_millis(200)).await;
        assert_eq!(client.send("GET /v1/services/op", &[], "").await.body["ended"], true);
    })
    .await;
}
