//! The console, in a real browser.

mod browser;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hourglass_client::Announcement;
use serde_json::json;

use self::browser::{Browser, CONTROL, ENTER, TAB};
use crate::support::{NDJSON, Provider, Reader, vitals, wait_for};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

fn address(node: &Provider) -> String {
    format!("http://{}/", node.node.api())
}

/// The figure in the tile of readings that wait.
fn waiting(browser: &Browser) -> u64 {
    browser.text(".tile:nth-child(2) strong").replace(|c: char| !c.is_ascii_digit(), "").parse().unwrap_or(0)
}

/// Each edge publishes real vital signs for as long as the story lasts.
fn while_publishing(edges: &[Provider], story: impl FnOnce()) {
    struct Over<'a>(&'a AtomicBool);
    impl Drop for Over<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        for (client, patient) in edges.iter().map(|edge| edge.node.client()).zip([19, 25, 41, 49]) {
            scope.spawn(move || {
                for reading in vitals(patient).iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    client.post_items("monitor", NDJSON, reading.as_bytes(), None).unwrap();
                    std::thread::sleep(Duration::from_millis(100));
                }
            });
        }
        let _over = Over(is_over);
        story();
    });
}

#[test]
fn an_edge_is_cut_and_heals_and_a_query_runs_from_the_editor() {
    let Some(browser) = Browser::or_skip() else { return };
    let hospital = Provider::found("hospital");
    let edges = ["amb-7", "amb-8"].map(|name| hospital.add_edge(name));
    for (crew, edge) in (2..).zip(&edges) {
        edge.offer("monitor", Announcement::new("vitals").predicate("crew", crew));
    }
    Reader::on_topic(&hospital, "vitals");
    while_publishing(&edges, || {
        browser.open(&address(&hospital));
        browser.wait_to_read(".tiles", "0 of 3");
        // The estimate for an absent edge rests on its last rate.
        browser.wait_to_read("[aria-label=Providers] tbody tr:first-child", "/s");
        edges[0].cut();
        browser.wait_to_read(".tiles", "1 of 3 amb-7");
        let first = wait_for("a backlog", || waiting(&browser), |count| *count > 0);
        wait_for("the backlog to rise", || waiting(&browser), |count| *count > first);
        browser.screenshot("network");

        // The edge's own console has the exact figure.
        browser.open(&address(&edges[0]));
        let first = wait_for("the edge's backlog", || waiting(&browser), |count| *count > 0);
        assert!(first <= edges[0].status().unwrap().backlog_items);
        browser.open(&address(&hospital));
        browser.wait_to_read(".tiles", "? not known at amb-7");
        browser.wait_to_read("tbody", "amb-7 out of reach for");
        edges[0].heal();
        browser.wait_to_read(".tiles", "no backlog anywhere");

        browser.click("nav a[href='#circuits']");
        browser.wait_to_read("tbody", "vitals running");
        browser.click("tbody a");
        browser.wait_to_read(".tree", "amb-7/monitor at amb-7 connected");
        browser.wait_to_read(".tree", "/s");
        browser.screenshot("circuit");

        browser.click("nav a[href='#services']");
        browser.fill("[name=where]", &format!("crew > 2{ENTER}"));
        wait_for("one service", || browser.text("tbody td:first-child"), |found| found == "amb-8/monitor");
        browser.click("tbody a");
        browser.wait_to_read("select", "spo2");
        wait_for("a plot", || browser.evaluate("document.querySelectorAll('svg path').length"), |paths| paths != 0);
        browser.screenshot("tail");

        browser.click("nav a[href='#editor']");
        browser.fill("textarea", &format!("SELECT nosuch(spo2) FROM vitals{CONTROL}{ENTER}"));
        browser.wait_to_read("mark", "nosuch");
        browser.screenshot("fault");
        let sql = "SELECT _producer AS who, count(*) AS n FROM vitals [RANGE BY '1 sec'] GROUP BY _producer";
        browser.fill("textarea", &format!("{sql}{TAB}"));
        assert_eq!(browser.evaluate("document.activeElement.textContent"), "Run");
        browser.press(":focus", &ENTER.to_string());
        browser.wait_to_read("tbody", r#"{"who":"amb-7/monitor","n":"#);
        browser.wait_to_read(".key", "amb-7/monitor ━ amb-8/monitor");
        browser.screenshot("editor");
    });
    browser.assert_no_errors();
}

#[test]
fn a_revision_takes_the_place_of_its_windows_rows() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("ward");
    node.offer("bed", Announcement::new("vitals").time_field("at"));
    browser.open(&format!("{}#editor", address(&node)));
    browser.fill("textarea", &format!("SELECT min(spo2) AS low FROM vitals [RANGE 1m]{CONTROL}{ENTER}"));
    browser.wait_to_read("main", "Running.");
    let reading = |second: u64, spo2: u8| json!({"at": 1_577_836_800 + second, "spo2": spo2}).to_string();
    node.send("bed", &[reading(1, 98), reading(600, 99)]);
    browser.wait_to_read("tbody", r#"{"low":98}"#);
    node.send("bed", &[reading(2, 70)]);
    browser.wait_to_read("tbody", r#"[{"low":70}] revision 1"#);
    assert!(!browser.text("tbody").contains(r#"{"low":98}"#));
    browser.assert_no_errors();
}

#[test]
fn users_text_stays_text_and_no_page_is_wider_than_a_phone() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("ward");
    node.offer(MARKUP, Announcement::new(MARKUP).predicate(MARKUP, MARKUP));
    node.send(MARKUP, &[json!({MARKUP: 1, "note": MARKUP.repeat(20)}).to_string()]);
    node.put_circuit(MARKUP, r##"<circuit><consumer><producer topic="#"/></consumer></circuit>"##).unwrap();
    browser.resize(380, 760);
    let pages =
        [("network", "ward"), ("services", MARKUP), ("circuits", MARKUP), ("tail?topic=%23&from=start", MARKUP)];
    for (page, words) in pages {
        browser.open(&format!("{}#{page}", address(&node)));
        browser.wait_to_read("tbody", words);
        assert_eq!(browser.evaluate("document.querySelectorAll('main img').length"), 0, "{page}");
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth"), 380, "{page}");
        let is_cut_off = "[...document.querySelectorAll('.scroll')].some(it => it.scrollWidth > it.clientWidth)";
        assert_eq!(browser.evaluate(is_cut_off), false, "{page}");
        browser.screenshot(&format!("phone-{}", &page[..4]));
    }
    browser.assert_no_errors();
}

/// One machine cannot run that many nodes, so the page is given their answers.
#[test]
fn of_500_providers_those_in_trouble_come_first_and_any_can_be_found() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("hospital");
    let script = r#"
        const real = fetch;
        const peers = Array.from({ length: 499 }, (_, n) => ({ name: `amb-${n}`, role: "edge", connected: n % 100 != 77, rtt_ms: 40 + n }));
        window.fetch = async (url, request) => {
            const answer = await real(url, request);
            return url == "v1/status" ? Response.json({ ...(await answer.json()), peers }) : answer;
        };"#;
    browser.devtools("Page.addScriptToEvaluateOnNewDocument", json!({"source": script}));
    browser.open(&address(&node));
    browser.wait_to_read(".tiles", "5 of 500");
    assert!(browser.text("tbody td:first-child").starts_with("amb-77 amb-177 amb-277 amb-377 amb-477 "));
    assert_eq!(browser.evaluate("document.querySelectorAll('.dot').length"), 500);
    browser.screenshot("500");
    browser.wait_to_read(".tiles", "? not known at amb-77");
    browser.fill("[type=search]", "amb-498");
    wait_for("one provider", || browser.text("tbody td:first-child"), |found| found == "amb-498");
    browser.assert_no_errors();
}
