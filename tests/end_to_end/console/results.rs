//! The rows and notices of a query or a tail.

use hourglass_client::Announcement;
use serde_json::json;

use super::browser::{Browser, CONTROL, ENTER, TAB};
use super::{NEW_YEAR, ROWS, address, cramped_edge, figure, overfill, publish_dated};
use crate::support::{Provider, wait_for};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

fn numbers(range: impl IntoIterator<Item = u64>) -> Vec<String> {
    range.into_iter().map(|n| n.to_string()).collect()
}

#[test]
fn every_row_can_be_reached_and_saved_with_a_column_for_each_field() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("ward");
    publish_dated(&node, "bed", "vitals", (0..600).map(|n| json!({"at": NEW_YEAR + n, "n": n, "pos": {"lat": 42.5}})));
    node.send("bed", &[format!(r#"{{"at":{},"n":9007199254740993,"note":"=1+1, é"}}"#, NEW_YEAR + 600)]);
    browser.open_editor(&node);
    browser.run("SELECT n FROM vitals WHERE n < 240", "start", "");
    wait_for("240 rows", || browser.column("n"), |cells| *cells == numbers(0..240));

    browser.run("SELECT * FROM vitals", "start", "now");
    browser.wait_to_read(".state", "Complete.");
    browser.wait_to_read(".pager", "Rows 1–250 of 601");
    browser.click_button("Next");
    assert_eq!(browser.column("n"), numbers(250..500));
    assert_eq!(browser.column("Time (UTC)")[0], "2020-01-01 00:04:10");
    assert_eq!(browser.column("pos.lat")[0], "42.5");
    browser.click_button("Last");
    assert_eq!(browser.column("n").last().unwrap(), "9007199254740993");
    browser.check_looks("editor");

    let (name, text) = browser.download("Save as CSV");
    let lines = Vec::from_iter(text.lines());
    assert_eq!((name.as_str(), lines.len()), ("rows.csv", 602));
    assert_eq!(lines[0], "\u{feff}_time,_producer,at,n,pos.lat,note");
    assert_eq!(lines[601], r#"2020-01-01T00:10:00.000Z,ward/bed,1577837400,9007199254740993,,"'=1+1, é""#);
    wait_for("no circuit to be left", || node.circuits().unwrap(), Vec::is_empty);
    browser.assert_no_errors();
}

#[test]
fn a_gap_stays_in_view_however_many_rows_follow_it() {
    let Some(browser) = Browser::or_skip() else { return };
    let core = Provider::found("hospital");
    let (edge, _reader) = cramped_edge(&core);
    browser.open(&format!("{}#tail?topic=vitals&from=start", address(&core)));
    browser.wait_to_read(".pager", "1 row");
    let tail = browser.current_tab();
    browser.new_tab(&format!("{}#editor", address(&core)));
    browser.run("SELECT n FROM vitals", "start", "");
    browser.wait_to_read(".pager", "1 row");

    edge.wait_for_backlog(0);
    edge.cut();
    browser.wait_to_read(".remarks", "Out of reach, so readings may be missing: amb-7/monitor.");
    let dropped = overfill(&edge);
    edge.heal();
    browser.wait_to_read(".pager", &format!("of {}", figure(3001 - dropped)));
    assert_eq!(browser.text(".state span"), "Running, with readings missing.");
    let lost = format!("Lost: {} readings of amb-7/monitor (buffer full).", figure(dropped));
    wait_for("only the loss", || browser.text(".remarks"), |remarks| *remarks == lost);
    browser.check_looks("gap");
    assert_eq!(browser.download("Save as CSV").0, "rows-so-far-with-gaps.csv");

    browser.go_to_tab(&tail);
    browser.wait_to_read(".remarks", "Skipped by this view, which is best-effort: 3,000 readings of amb-7/monitor.");
    browser.assert_no_errors();
}

#[test]
fn rows_keep_the_querys_order_and_show_their_windows() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("lab");
    publish_dated(&node, "probe", "air", (0..8).map(|n| json!({"at": NEW_YEAR + n * 21_600, "temp": n * 5 % 8})));
    browser.open_editor(&node);
    browser.run("SELECT temp FROM air [RANGE '1 day'] ORDER BY temp DESC", "2020-01-01 03:00:00", "now");
    browser.wait_to_read(".state", "Complete.");
    assert_eq!(browser.column("temp"), numbers([7, 5, 2, 6, 4, 3, 1]));
    assert_eq!(browser.column("Window from (UTC)")[2..4], ["2020-01-01 00:00:00", "2020-01-02 00:00:00"]);
    assert_eq!(browser.column("To")[6], "2020-01-03 00:00:00");
    assert_eq!(browser.column("Note")[2..4], ["partial", ""]);
    browser.wait_to_read(".remarks", "Partial, because the window lacks some of its time: 3 rows.");

    browser.fill("textarea", &format!("SELECT nosuch(temp) FROM air{CONTROL}{ENTER}"));
    browser.wait_to_read("mark", "nosuch");
    browser.check_looks("fault");
    browser.fill(
        "textarea",
        &format!("<circuit lease='forever'\n  from='start'><consumer><producr/></consumer></circuit>{TAB}"),
    );
    browser.press(":focus", &ENTER.to_string());
    browser.wait_to_read("mark", "<producr");
    browser.assert_no_errors();
}

#[test]
fn pausing_loses_no_row() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("ward");
    node.offer("bed", Announcement::new("vitals"));
    let send =
        |range: std::ops::Range<u64>| node.send("bed", &Vec::from_iter(range.map(|n| json!({"n": n}).to_string())));
    send(0..10);
    browser.open(&format!("{}#tail?topic=vitals&from=start", address(&node)));
    browser.wait_to_read(".pager", "10 rows");
    browser.click_button("Pause");
    send(10..100);
    browser.wait_to_read(".remarks", "Paused. Arrived since, and kept: 90 rows.");
    assert_eq!(browser.column("n"), numbers(0..10));
    browser.click_button("Resume");
    assert_eq!(browser.column("n"), numbers(0..100));
    browser.assert_no_errors();
}

#[test]
fn a_revision_takes_the_place_of_its_windows_rows_and_a_late_reading_is_named() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("ward");
    publish_dated(&node, "bed", "vitals", []);
    let send = |second: u64, spo2: u8| node.send("bed", &[json!({"at": NEW_YEAR + second, "spo2": spo2}).to_string()]);
    browser.open_editor(&node);
    browser.run("SELECT min(spo2) AS low FROM vitals [RANGE 1m] HAVING low > 50", "start", "");
    browser.wait_to_read(".state", "Running.");
    [(1, 98), (130, 97), (190, 96), (600, 99)].into_iter().for_each(|(second, spo2)| send(second, spo2));
    wait_for("three windows", || browser.column("low"), |lows| lows.starts_with(&numbers([98, 97, 96])));
    [(2, 70), (61, 80), (131, 10)].into_iter().for_each(|(second, spo2)| send(second, spo2));
    wait_for("the revisions", || browser.column("low"), |lows| lows.starts_with(&numbers([70, 80, 96])));
    assert_eq!(browser.column("Note")[..3], ["revision 1", "revision 1", ""]);
    browser.wait_to_read(".remarks", "Late readings caused 3 revisions, of which 1 withdrew all rows.");

    let sql = "<sql>SELECT count(*) AS n FROM vitals [RANGE 1m]</sql>";
    browser.run(
        &format!("<circuit from='start'><consumer><query revise='0'>{sql}</query></consumer></circuit>"),
        "",
        "",
    );
    wait_for("a window", || browser.count(ROWS), |rows| *rows > 0);
    send(3, 90);
    browser.wait_to_read(".remarks", "Too late to be counted:");
    browser.assert_no_errors();
}

#[test]
fn a_provisional_alarm_is_withdrawn_and_an_absent_edge_is_named() {
    let Some(browser) = Browser::or_skip() else { return };
    let core = Provider::found("hq");
    let edge = core.add_edge("amb");
    let reading = |second: u64, v: u64| json!({"at": NEW_YEAR + second, "v": v});
    publish_dated(&core, "a", "t", [reading(0, 0)]);
    publish_dated(&edge, "b", "t", [reading(0, 0)]);
    browser.open_editor(&core);
    browser.run("SELECT sum(v) AS n FROM t [RANGE 1m] HAVING sum(v) = 1", "start", "");
    browser.wait_to_read(".state", "Running.");
    edge.cut();
    browser.wait_to_read(".remarks", "Out of reach");
    for (node, service, v) in [(&core, "a", 1), (&edge, "b", 5)] {
        node.send(service, &[reading(61, v).to_string(), reading(900, 0).to_string()]);
    }
    wait_for("a provisional row", || browser.column("Note"), |notes| *notes == ["provisional, may lack amb/b"]);
    browser.check_looks("provisional");
    edge.heal();
    browser.wait_to_read(".remarks", "withdrawn: 1 provisional row.");
    assert_eq!(browser.count(ROWS), 0);

    edge.cut();
    core.wait_for_link(&edge, false);
    publish_dated(&core, "c", "new", [reading(0, 1)]);
    browser.run("SELECT v FROM new", "start", "now");
    browser.wait_to_read(".state", "Complete for the producers that are known.");
    browser.wait_to_read(".remarks", "may have producers that are not known here: amb.");
    browser.assert_no_errors();
}

#[test]
fn a_tracked_query_lists_each_groups_latest_row() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("hq");
    node.offer("a", Announcement::new("t"));
    browser.open_editor(&node);
    browser.run("SELECT g, count(*) AS n FROM t GROUP BY g WITHIN 0.01", "start", "");
    for round in 1..=2 {
        node.send("a", &[r#"{"g":1}"#.into(), r#"{"g":2}"#.into()]);
        wait_for("the answer", || browser.column("n"), |counts| *counts == numbers([round, round]));
    }
    browser.click("[type=checkbox]");
    assert!(browser.count(ROWS) >= 4);
    browser.assert_no_errors();
}

#[test]
fn past_its_limit_a_result_says_so_and_the_plot_keeps_its_whole_range() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("ward");
    let reading = |n: u64| json!({"at": NEW_YEAR + n, "v": if n == 1234 { 900 } else { n % 7 }});
    publish_dated(&node, "bed", "vitals", (0..225_000).map(reading));
    browser.open_editor(&node);
    browser.run("SELECT v FROM vitals", "start", "now");
    browser.wait_to_read(".state", "Complete.");
    browser.wait_to_read(".remarks", "These are the last 200,000 of 225,000 rows.");
    browser.wait_to_read(".pager", "Rows 25,001–25,250 of 225,000");
    assert_eq!(browser.evaluate("document.querySelector('.plot svg').ariaLabel"), "v, from 0 to 900");
    assert_eq!(browser.evaluate("document.querySelector('.trace').getAttribute('d').split('M').length"), 2);
    // The page's size does not grow with the result's.
    assert!(browser.count("main *") < 2000);
    browser.fill(".pager input", &format!("100001{ENTER}"));
    assert_eq!(browser.column("Time (UTC)")[0], "2020-01-02 03:46:40");
    browser.check_looks("large");
    let (name, text) = browser.download("Save as CSV");
    assert_eq!((name.as_str(), text.lines().count()), ("rows-last-200000-of-225000.csv", 200_001));
    browser.assert_no_errors();
}

#[test]
fn users_text_stays_text() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("ward");
    node.offer(MARKUP, Announcement::new(MARKUP).predicate(MARKUP, MARKUP));
    node.send(MARKUP, &[json!({MARKUP: 1, "note": MARKUP.repeat(20), "__proto__": {"a": 1}}).to_string()]);
    node.put_circuit(MARKUP, r##"<circuit><consumer><producer topic="#"/></consumer></circuit>"##).unwrap();
    for page in ["services", "circuits", "tail?topic=%23&from=start"] {
        browser.open(&format!("{}#{page}", address(&node)));
        browser.wait_to_read("tbody", MARKUP);
        assert_eq!(browser.count("main img"), 0, "{page}");
        browser.check_looks(&format!("markup-{}", &page[..4]));
    }
    assert_eq!(browser.column("__proto__.a"), ["1"]);
    browser.assert_no_errors();
}
