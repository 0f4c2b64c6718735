//! The first page: who is away, how much waits there, and the links.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hourglass_client::Announcement;
use serde_json::{Value, json};

use super::address;
use super::browser::Browser;
use crate::support::{NDJSON, Provider, Reader, noise, stdout_of, vitals, wait_for};

const WAITING: &str = "Readings waiting";

/// The edge publishes real vital signs, ten a second, for as long as the story lasts.
fn while_publishing(edge: &Provider, story: impl FnOnce()) {
    struct Over<'a>(&'a AtomicBool);
    impl Drop for Over<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = &AtomicBool::new(false);
    let client = edge.node.client();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for reading in vitals(19).iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed)) {
                client.post_items("monitor", NDJSON, reading.as_bytes(), None).unwrap();
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        let _over = Over(is_over);
        story();
    });
}

fn known_of(core: &Provider, name: &str) -> Value {
    let answer: Value = serde_json::from_str(&core.get_raw(&["providers"], &[]).unwrap()).unwrap();
    answer["providers"].as_array().unwrap().iter().find(|it| it["name"] == name).cloned().unwrap_or_default()
}

/// The lowest and the highest figure in a text.
fn figures_in(text: &str) -> (u64, u64) {
    let figures = Vec::from_iter(text.split(' ').filter_map(|word| word.replace(',', "").parse::<u64>().ok()));
    (figures.first().copied().unwrap_or(0), figures.last().copied().unwrap_or(0))
}

#[test]
fn the_backlog_of_a_steady_edge_is_estimated_for_a_page_that_opens_after_the_cut() {
    let Some(browser) = Browser::or_skip() else { return };
    let core = Provider::found("hospital");
    let edge = core.add_edge("amb-7");
    edge.offer("monitor", Announcement::new("vitals"));
    Reader::on_topic(&core, "vitals");
    while_publishing(&edge, || {
        wait_for("100 readings", || core.circuit("vitals").unwrap().last_offset, |lines| *lines > 100);
        edge.cut();
        wait_for("a backlog", || edge.status().unwrap().backlog_items, |backlog| *backlog > 100);
        browser.open(&address(&core));
        browser.wait_to_read(".tiles", "1 of 2 amb-7");
        // A busy machine makes the rate less steady. The emulator's stories check the estimate more closely.
        let is_near = |((low, high), truth): &((u64, u64), u64)| {
            *low <= truth * 3 / 2 && (truth * 2 / 3..truth * 3).contains(high)
        };
        wait_for(
            "an estimate",
            || (figures_in(&browser.tile(WAITING).0), edge.status().unwrap().backlog_items),
            is_near,
        );
        assert_eq!(browser.tile(WAITING).1, "warn");
        browser.check_looks("network-cut");
        edge.heal();
        browser.wait_for_tile(WAITING, "0", "good");
    });
    browser.click("nav a[href='#circuits']");
    browser.wait_to_read("tbody", "vitals running");
    browser.check_looks("circuits");
    browser.click("tbody a");
    browser.wait_to_read(".tree", "amb-7/monitor at amb-7 connected");
    browser.assert_no_errors();
}

#[test]
fn a_burst_that_has_drained_gives_a_range_from_zero() {
    let Some(browser) = Browser::or_skip() else { return };
    let core = Provider::found("hospital");
    let edge = core.add_edge("amb-7");
    edge.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&core, "vitals");
    browser.open(&address(&core));
    edge.send("monitor", &noise(10_000, 10));
    reader.wait_for_items(10_000);
    edge.cut();
    browser.wait_to_read(".tiles", "1 of 2 amb-7");
    // The edge was cut before it could tell a burst from a rate.
    let (figure, colour) = browser.tile(WAITING);
    assert!(["unknown", "probably 0", "0 to 11,000"].contains(&figure.as_str()) && colour == "warn", "{figure}");

    edge.heal();
    wait_for("the edge's summary", || known_of(&core, "amb-7"), |it| it["waiting"]["estimate"] == false);
    edge.cut();
    browser.wait_for_tile(WAITING, "0 to 11,000", "warn");
    browser.open("about:blank");
    browser.open(&address(&core));
    browser.wait_for_tile(WAITING, "0 to 11,000", "warn");
    browser.assert_no_errors();
}

#[test]
fn every_pair_of_cores_has_a_line_and_on_a_phone_the_table_comes_first() {
    let Some(browser) = Browser::or_skip() else { return };
    let first = Provider::found("north");
    let cores = ["east", "south", "west"].map(|name| first.add_core(name));
    let _edges = [first.add_edge("amb-1"), cores[0].add_edge("amb-2"), cores[0].add_edge("amb-3")];
    browser.open(&address(&cores[2]));
    wait_for("six links", || browser.count(".trunk.good"), |links| *links == 6);
    browser.wait_to_read(".tiles", "0 of 7");
    browser.wait_for_tile("Readings lost", "none", "good");
    browser.check_looks("network");
    browser.resize(380, 760);
    let top = browser.evaluate("document.querySelector('[aria-label=Providers]').getBoundingClientRect().top");
    assert!(top.as_f64().unwrap() < 600.0, "{top}");

    let [east, _south, _west] = cores;
    drop(east);
    wait_for("three broken links", || browser.count(".trunk.bad"), |links| *links == 3);
    browser.assert_no_errors();
}

#[test]
fn the_report_shows_what_the_crews_circuits_delivered() {
    let Some(browser) = Browser::or_skip() else { return };
    let folder = tempfile::tempdir().unwrap();
    let arguments = ["emulate", &crate::support::example("dispatch.toml"), "--report", folder.path().to_str().unwrap()];
    stdout_of(crate::support::command(&arguments).output().unwrap());
    browser.open(&format!("file://{}/report.html", folder.path().display()));
    let headings = browser.texts("[aria-label=Circuits] th");
    let column = |heading: &str| {
        let index = headings.iter().position(|it| it == heading).unwrap() + 1;
        browser.texts(&format!("[aria-label=Circuits] td:nth-child({index})"))
    };
    let rows = column("circuit").into_iter().zip(column("delivered").into_iter().zip(column("orders delivered")));
    let crews = Vec::from_iter(rows.filter(|(name, _)| name == "crew").map(|(_, figures)| figures));
    assert!(!crews.is_empty());
    for (readings, orders) in crews {
        assert!(readings != "0" && orders.parse::<u64>().unwrap() > 0, "{readings} and {orders}");
    }
}

#[test]
fn a_circuits_path_begins_with_the_source_that_is_cut_off() {
    let Some(browser) = Browser::or_skip() else { return };
    let core = Provider::found("hospital");
    let edges = ["amb-1", "amb-2"].map(|name| core.add_edge(name));
    edges.iter().for_each(|edge| edge.offer("monitor", Announcement::new("vitals")));
    let reader = Reader::on_topic(&core, "vitals");
    browser.open(&format!("{}#circuits?id={}", address(&core), reader.id));
    browser.wait_to_read(".tree", "amb-2/monitor at amb-2 connected");
    edges[1].cut();
    browser.wait_to_read(".tree > li > ul > li:first-child", "amb-2/monitor at amb-2 disconnected");
}

/// The emulator's stories check a core's answer for 500 providers. Here the page is given such an answer.
#[test]
fn of_500_providers_those_in_trouble_come_first_and_any_can_be_found() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("hospital");
    let own = known_of(&node, "hospital");
    let edge = |n: u64| {
        let is_away = n % 100 == 77;
        let waiting =
            json!({"low": if is_away { 900 } else { 0 }, "high": if is_away { 1100 } else { 0 }, "estimate": is_away});
        json!({"name": format!("amb-{n}"), "role": "edge", "home": "hospital", "reachable": !is_away, "away_s": 600,
            "rtt_ms": 40 + n, "waiting": waiting, "summary": own["summary"]})
    };
    let answer = json!({"whole_network": true, "providers": Vec::from_iter([own.clone()].into_iter().chain((0..499).map(edge)))});
    let script = format!(
        "const real = fetch; window.fetch = async (url, it) => url == 'v1/providers' ? Response.json({answer}) : real(url, it);"
    );
    browser.devtools("Page.addScriptToEvaluateOnNewDocument", json!({"source": script}));
    browser.open(&address(&node));
    browser.wait_to_read(".tiles", "5 of 500");
    browser.wait_for_tile(WAITING, "about 5,000", "warn");
    assert!(browser.text("tbody td:first-child").starts_with("amb-77 amb-177 amb-277 amb-377 amb-477 "));
    assert_eq!(browser.count(".dot"), 500);
    browser.check_looks("500");
    browser.fill("[type=search]", "AMB-498");
    wait_for("one provider", || browser.text("tbody td:first-child"), |found| found == "amb-498");
    browser.assert_no_errors();
}
