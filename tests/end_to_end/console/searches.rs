//! Finding services and circuits, and going on to a tail.

use hourglass_client::Announcement;

use super::address;
use super::browser::{Browser, ENTER};
use crate::support::{Provider, Reader, wait_for};

#[track_caller]
fn search(browser: &Browser, topic: &str, condition: &str, expected: &str) {
    browser.fill("[name=topic]", topic);
    browser.fill("[name=where]", condition);
    browser.evaluate("document.querySelector('tbody')?.replaceChildren()");
    browser.press("[name=where]", &ENTER.to_string());
    wait_for(condition, || browser.text("tbody td:first-child"), |found| found == expected);
}

#[test]
fn a_service_is_found_however_its_predicates_are_typed() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("hq");
    node.offer("a", Announcement::new("Vitals/ecg").predicate("company", "HMSAmbulance").predicate("crew", 2));
    node.offer("b", Announcement::new("position").predicate("company", "O'Neil = Co").predicate("crew", 3));
    Reader::on_topic(&node, "position");
    browser.open(&format!("{}#services", address(&node)));
    browser.wait_to_read("tbody", "hq/b");
    browser.check_looks("services");
    let printed = browser.texts("tbody td:last-child");
    let for_a = [
        printed[0].as_str(),
        r#"company = "HMSAmbulance""#,
        "company=HMSAmbulance",
        "COMPANY=hmsambulance",
        r#"company="HMSAmbulance" crew=2"#,
        "company = “HMSAmbulance”",
        "crew >= 2 AND (company = HMSAmbulance OR company = other)",
        "company LIKE 'HMS%'",
        "hmsamb",
    ];
    for_a.into_iter().for_each(|condition| search(&browser, "", condition, "hq/a"));
    [printed[1].as_str(), "crew > 2", "company != hmsambulance"]
        .into_iter()
        .for_each(|it| search(&browser, "", it, "hq/b"));
    ["vitals/#", "+/ECG", "vital"].into_iter().for_each(|topic| search(&browser, topic, "", "hq/a"));

    browser.click("nav a[href='#circuits']");
    browser.wait_to_read("tbody", "position");
    browser.fill("[type=search]", "nothing");
    browser.wait_to_read("main", "No circuit here matches.");
    browser.fill("[type=search]", "POSITION");
    browser.wait_to_read("tbody", "position");
    browser.assert_no_errors();
}

#[test]
fn a_topic_that_is_typed_after_a_service_was_clicked_is_tailed() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("hq");
    for (service, topic) in [("a", "vitals"), ("b", "position")] {
        node.offer(service, Announcement::new(topic));
        node.send(service, &["1".into()]);
    }
    browser.open(&format!("{}#services", address(&node)));
    browser.click("tbody a");
    browser.wait_to_read(".state", "Running.");
    browser.fill("[name=from]", "start");
    browser.fill("[name=topic]", &format!("position{ENTER}"));
    wait_for("the topic's reading", || browser.column("Producer"), |producers| *producers == ["hq/b"]);
    browser.assert_no_errors();
}

#[test]
fn an_edge_that_is_cut_off_says_that_it_lists_only_its_own_services() {
    let Some(browser) = Browser::or_skip() else { return };
    let core = Provider::found("hq");
    let edge = core.add_edge("amb");
    core.offer("beds", Announcement::new("beds"));
    edge.offer("monitor", Announcement::new("vitals"));
    browser.open(&format!("{}#services", address(&edge)));
    browser.wait_to_read("tbody", "hq/beds");
    assert_eq!(browser.text("[role=status]"), "");
    edge.cut();
    browser.wait_to_read("[role=status]", "cannot reach all of the network");
    assert!(String::from_utf8(edge.run(&["services"]).stderr).unwrap().contains("services may be missing"));
    browser.assert_no_errors();
}
