//! Many tabs, outages between the browser and the node, and tokens.

use std::time::Duration;

use hourglass_client::Announcement;
use hourglass_emulation::real::Relay;
use serde_json::json;

use super::browser::{Browser, ENTER};
use super::{NEW_YEAR, address};
use crate::support::{Provider, Reader, wait_for};

fn ward() -> Provider {
    let node = Provider::found("ward");
    node.offer("bed", Announcement::new("vitals"));
    node
}

fn send(node: &Provider, n: u64) {
    node.send("bed", &[json!({"n": n}).to_string()]);
}

#[track_caller]
fn wait_for_rows(browser: &Browser, count: u64) {
    let expected = Vec::from_iter((1..=count).map(|n| n.to_string()));
    wait_for("each reading once", || browser.column("n"), |cells| *cells == expected);
}

#[test]
fn ten_tabs_tail_at_once() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = ward();
    let open = |_| {
        let tab = browser.new_tab(&format!("{}#tail?topic=vitals", address(&node)));
        browser.wait_to_read(".state", "Running.");
        tab
    };
    let tabs = Vec::from_iter((0..10).map(open));
    send(&node, 1);
    for tab in &tabs {
        browser.go_to_tab(tab);
        wait_for_rows(&browser, 1);
        browser.open("about:blank");
    }
    wait_for("no circuit to be left", || node.circuits().unwrap(), Vec::is_empty);
    browser.assert_no_errors();
}

#[test]
fn a_page_goes_on_after_an_outage_and_misses_nothing() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = ward();
    let network = Relay::to(node.node.api()).unwrap();
    browser.open(&format!("http://{}/#tail?topic=vitals", network.address()));
    browser.wait_to_read(".state", "Running.");
    send(&node, 1);
    wait_for_rows(&browser, 1);
    network.cut();
    send(&node, 2);
    // This is the length of the outage, and not a wait for something to happen.
    std::thread::sleep(Duration::from_secs(35));
    browser.wait_to_read("#away", "Out of date since");
    browser.wait_to_read(".state", "Not up to date");
    browser.check_looks("offline");
    network.heal();
    wait_for_rows(&browser, 2);
    wait_for("the banner to go", || browser.text("#away"), String::is_empty);
    browser.assert_no_errors();
}

fn set_offline(browser: &Browser, is_offline: bool) {
    browser.devtools("Network.enable", json!({}));
    let conditions = json!({"offline": is_offline, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1});
    browser.devtools("Network.emulateNetworkConditions", conditions);
}

#[test]
fn a_circuit_that_is_gone_after_an_outage_is_opened_again_and_none_is_left_behind() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = ward();
    // The readings are dated long ago, as from a sender whose clock is wrong.
    node.offer("bed", Announcement::new("vitals").time_field("at"));
    let send = |node: &Provider, n: u64| node.send("bed", &[json!({"n": n, "at": NEW_YEAR}).to_string()]);
    let mut sent = 0;
    for page in ["tail?topic=vitals", "editor"] {
        browser.open(&format!("{}#{page}", address(&node)));
        if page == "editor" {
            browser.run("SELECT n FROM vitals", "accepted 1h ago", "");
        }
        browser.wait_to_read(".state", "Running.");
        send(&node, sent + 1);
        wait_for_rows(&browser, sent + 1);
        set_offline(&browser, true);
        browser.wait_to_read(".state", "Not up to date");
        // As when its lease lapses.
        let circuits = wait_for("one circuit", || node.circuits().unwrap(), |circuits| circuits.len() == 1);
        node.delete_circuit(&circuits[0].id).unwrap();
        send(&node, sent + 2);
        sent += 2;
        set_offline(&browser, false);
        browser.wait_to_read(".remarks", "after an outage");
        wait_for_rows(&browser, sent);
    }

    set_offline(&browser, true);
    browser.click("nav a[href='#network']");
    browser.wait_to_read("#away", "Out of date");
    assert_eq!(node.circuits().unwrap().len(), 1);
    set_offline(&browser, false);
    browser.wait_to_read(".tiles", "0 of 1");
    wait_for("no circuit to be left", || node.circuits().unwrap(), Vec::is_empty);
    browser.assert_no_errors();
}

/// A request that came through a proxy needs a token, even on loopback.
fn seem_proxied(browser: &Browser) {
    browser.devtools("Network.enable", json!({}));
    browser.devtools("Network.setExtraHTTPHeaders", json!({"headers": {"Via": "1.1 proxy"}}));
}

#[test]
fn a_link_in_a_new_tab_needs_no_second_sign_in_and_signing_out_covers_every_tab() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = ward();
    let token = node.create_token("nurse", &["read"]).unwrap();
    seem_proxied(&browser);
    browser.open(&format!("{}#tail?topic=vitals", address(&node)));
    browser.wait_to_read("h1", "asks for a token");
    browser.check_looks("sign-in");
    browser.fill("#token", &format!("{token}{ENTER}"));
    browser.wait_to_read(".state", "Running.");
    let first = browser.current_tab();

    browser.new_tab("about:blank");
    seem_proxied(&browser);
    browser.open(&address(&node));
    browser.wait_to_read(".tiles", "0 of 1");
    browser.check_looks("signed-in");
    browser.click_button("Sign out");
    wait_for("the form", || browser.count("#sign-in:not([hidden])"), |forms| *forms == 1);
    browser.go_to_tab(&first);
    wait_for("the form", || browser.count("#sign-in:not([hidden])"), |forms| *forms == 1);
    assert_eq!(browser.evaluate("JSON.stringify([sessionStorage, localStorage]).includes('hgt_')"), false);
    wait_for("no circuit to be left", || node.circuits().unwrap(), Vec::is_empty);
    browser.assert_no_errors();
}

#[test]
fn an_event_source_reads_with_a_ticket_and_no_url_holds_the_token() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = ward();
    let token = node.create_token("screen", &["read"]).unwrap();
    let id = Reader::on_topic(&node, "vitals").id;
    let other = Reader::on_topic(&node, "beds").id;
    seem_proxied(&browser);
    browser.open(&address(&node));
    let url = browser.evaluate(&format!(
        "fetch('/v1/circuits/vitals/ticket', {{method: 'POST', headers: {{Authorization: 'Bearer {token}'}}}})
            .then(answer => answer.json()).then(answer => answer.url)"
    ));
    let url = url.as_str().unwrap();
    browser.evaluate(&format!("(window.source = new EventSource('{url}')).onmessage = it => document.title = it.data"));
    send(&node, 7);
    wait_for("the reading", || browser.evaluate("document.title").to_string(), |title| title.contains(r#"n\":7"#));
    assert!(!url.contains(&token[4..]) && !node.node.log().contains(&token[4..]));

    let status_of = |url: &str| browser.evaluate(&format!("fetch('{url}&follow=false').then(answer => answer.status)"));
    assert_eq!([url, &url.replace(&id, &other), &url.replace("/items", "")].map(status_of), [200, 401, 401]);
    node.revoke_token("screen").unwrap();
    wait_for("the stream to close", || browser.evaluate("source.readyState"), |state| state == 2);
}
