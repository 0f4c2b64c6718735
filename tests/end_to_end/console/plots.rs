//! The plot of a result.

use std::collections::BTreeSet;

use hourglass_client::Announcement;
use serde_json::json;

use super::browser::Browser;
use super::{NEW_YEAR, address, publish_dated};
use crate::support::{Provider, wait_for};

/// Each line's name, with how many unbroken pieces it has.
fn lines(browser: &Browser) -> Vec<(String, u64)> {
    let each = "it => [it.dataset.name, it.getAttribute('d').split('M').length - 1]";
    serde_json::from_value(browser.evaluate(&format!("[...document.querySelectorAll('.trace')].map({each})"))).unwrap()
}

#[track_caller]
fn wait_for_lines(browser: &Browser, expected: &[(&str, u64)]) {
    let is_expected = |lines: &Vec<(String, u64)>| {
        lines.iter().map(|(name, pieces)| (name.as_str(), *pieces)).eq(expected.iter().copied())
    };
    wait_for("the lines", || lines(browser), is_expected);
}

#[test]
fn a_tail_draws_every_producer_with_its_peaks_and_shows_the_value_under_the_pointer() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("lab");
    for (service, peak) in [("a", 500), ("b", -300)] {
        let reading = |n: u64| json!({"at": NEW_YEAR + n, "temp": if n == 1200 { peak } else { 20 + n as i64 % 3 }});
        publish_dated(&node, service, "air", (0..2400).map(reading));
    }
    browser.open(&format!("{}#tail?topic=air&from=start", address(&node)));
    browser.wait_to_read(".pager", "of 4,800");
    wait_for_lines(&browser, &[("lab/a", 1), ("lab/b", 1)]);
    assert!(browser.text(".key").starts_with("━ lab/a ━ lab/b"));
    browser.hover(".plot", 0.513, 0.1);
    browser.wait_to_read(".tip", "2020-01-01 00:20:00 ● lab/a 500");
    browser.check_looks("tail");

    // Readings with no time of their own, all sent at once.
    node.offer("c", Announcement::new("bulk"));
    node.send("c", &Vec::from_iter((0..2400).map(|n| json!({"v": n % 100}).to_string())));
    browser.open(&format!("{}#tail?topic=bulk&from=start", address(&node)));
    browser.wait_to_read(".key", "drawn by number");
    browser.assert_no_errors();
}

#[test]
fn axis_labels_are_right_and_distinct_and_a_line_breaks_at_an_outage() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("lab");
    let reading = |n: u64| {
        let lon = -71.058_912 + n as f64 * 1e-6;
        json!({"at": NEW_YEAR + n * 600, "lon": lon, "meter": 123_456_000 + n, "flat": 0.1, "huge": 1e300 * n as f64})
    };
    publish_dated(&node, "van", "van", (0..100).chain(160..300).map(reading));
    browser.open_editor(&node);
    let cases = [
        ("lon", -71.058_912, -71.058_613),
        ("meter", 123_456_000.0, 123_456_299.0),
        ("flat", 0.1, 0.1),
        ("huge", 0.0, 2.99e302),
    ];
    for (field, least, most) in cases {
        browser.run(&format!("SELECT {field} FROM van"), "start", "now");
        wait_for(field, || browser.text("[name=field]"), |offered| offered == field);
        browser.wait_to_read(".state", "Complete.");
        wait_for_lines(&browser, &[("lab/van", 2)]);
        let levels =
            Vec::from_iter(browser.texts("text.y").iter().map(|it| it.replace(',', "").parse::<f64>().unwrap()));
        assert!(levels.len() > 2 && levels.is_sorted_by(|one, next| one < next), "{levels:?}");
        let step = levels[1] - levels[0];
        assert!((least - 1.01 * step..=least).contains(&levels[0]), "{levels:?}");
        assert!((most..=most + 1.01 * step).contains(levels.last().unwrap()), "{levels:?}");
        let times = browser.texts("text.x");
        assert!(times.iter().all(|it| it.contains("2020-01-0")), "{times:?}");
        assert!(times.len() > 2 && BTreeSet::from_iter(&times).len() == times.len(), "{times:?}");
        if field == "lon" {
            browser.check_looks("longitude");
        }
    }
    browser.assert_no_errors();
}

#[test]
fn a_query_has_a_line_for_each_group_which_breaks_at_an_empty_window() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found("lab");
    let minutes = (0..60).flat_map(|minute| [(minute, 1), (minute, 2)]).filter(|it| *it != (30, 2));
    let reading = |(minute, mote): (u64, u64)| json!({"at": NEW_YEAR + 60 * minute, "mote": mote, "temp": 10 * mote + minute % 4});
    publish_dated(&node, "sink", "air", minutes.map(reading));
    browser.open_editor(&node);
    browser.run("SELECT mote AS m, avg(temp) AS t FROM air [RANGE 1m] GROUP BY mote", "start", "now");
    wait_for_lines(&browser, &[("m = 1", 1), ("m = 2", 2)]);
    assert_eq!(browser.evaluate("document.querySelector('.plot svg').ariaLabel"), "t, from 10 to 23");
    browser.check_looks("groups");
    browser.assert_no_errors();
}
