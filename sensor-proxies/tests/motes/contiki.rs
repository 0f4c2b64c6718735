//! Collect-view's lines, and the commands that start them.

use std::time::Duration;

use hourglass_sensor_proxies::mote::{Counts, MoteSession, Protocol, Taken};

use super::{Heard, dialogue, hear, hear_in_chunks};

/// From a public log of collect-view (Divya-Shoree/Contiki), with the values that Contiki's own parser gives.
pub const REPORT: &str = "30 0 17 0 63034 2 2 0 22 21377 0 3650 49622 4 53267 58868 131 416 1 262 2351 0 107 81 6495 \
                          650 0 0 0 0";
const ITEM: &str = r#"{"app":"collect-view","mote":"58.246","hops":2,"temperature":25.35,"humidity":22.325,"voltage":2.8699,"light":152.857,"solar":372.6,"power":60.5206,"seq":2,"parent":"244.229","etx":16.375,"metric":416,"neighbors":1,"beacon_interval":262}"#;

#[test]
fn a_report_is_read_live_from_a_saved_log_and_from_cooja() {
    let now = Taken::Ago(Duration::ZERO);
    let saved = Taken::At("2019-01-19T01:23:56.148Z".parse().unwrap());
    let wide = format!("\u{feff}1547861036148 {REPORT}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, taken) in [
        (format!("1.1: Contiki> \r\n{REPORT} \r\n").into_bytes(), now),
        (format!("1.1: Contiki> {REPORT}\n").into_bytes(), now),
        (format!("123456789\tID:1\t{REPORT}\n").into_bytes(), now),
        (format!("01:02.345\tID:1\t{REPORT}\n").into_bytes(), now),
        (format!("\u{feff}1547861036148 {REPORT}").into_bytes(), saved),
        (wide, saved),
    ] {
        let mut dialogue = dialogue(Protocol::CollectView);
        let heard = hear_in_chunks(&mut dialogue, &bytes, &mut fastrand::Rng::with_seed(1));
        assert_eq!((heard.json(), heard.items[0].taken, dialogue.counts().bad), (vec![ITEM], taken, 0));
    }
}

#[test]
fn a_damaged_report_is_counted_and_one_that_an_unplugging_tore_is_not_finished_by_the_next() {
    let mut dialogue = dialogue(Protocol::CollectView);
    dialogue.opened(Duration::ZERO);
    let damaged = [REPORT.replace("6495", "64\u{0}95"), REPORT.replace("6495", "70000"), REPORT.replace(" 650", "")];
    assert_eq!(hear(&mut dialogue, format!("{}\n{}", damaged.join("\n"), &REPORT[..40]).as_bytes()).items, []);
    dialogue.closed(Duration::ZERO);
    dialogue.opened(Duration::ZERO);
    assert_eq!(hear(&mut dialogue, format!("{}\n{REPORT}\n", &REPORT[40..]).as_bytes()).json(), [ITEM]);
    assert_eq!(hear(&mut dialogue, format!("{REPORT} {REPORT}\n").as_bytes()).json(), [ITEM]);
    assert_eq!(dialogue.counts(), Counts { good: 2, bad: 6 });
}

#[test]
fn a_node_that_slept_for_no_time_has_no_power_figure() {
    let heard = hear(&mut dialogue(Protocol::CollectView), (REPORT.replace("3650 49622", "0 0") + "\n").as_bytes());
    assert!(heard.json()[0].contains(r#""power":null"#));
}

/// The lines that are typed until there are no more, each at least a second after the last.
fn typed(dialogue: &mut MoteSession, now: &mut Duration) -> Vec<String> {
    let mut lines = Vec::new();
    while let Some(due) = dialogue.deadline() {
        assert!(lines.is_empty() || due >= *now + Duration::from_secs(1));
        *now = due;
        dialogue.advance(due, 1_700_000_000);
        lines.push(String::from_utf8(Heard::from(dialogue).written).unwrap());
    }
    lines
}

#[test]
fn the_shell_is_started_again_after_its_restart_and_told_of_a_new_interval() {
    let report =
        |seconds| format!("netcmd {{ repeat 0 {seconds} {{ randwait {seconds} collect-view-data | send 31 }} }}\n");
    let start =
        ["~K\n", "killall\n", "mac 0\n", "time 1700000000 | null\n", "collect | timestamp | binprint &\n", &report(20)];
    let mut dialogue = dialogue(Protocol::CollectView);
    let mut now = Duration::ZERO;
    dialogue.opened(now);
    assert_eq!(typed(&mut dialogue, &mut now), start);

    dialogue.feed(now, b"Starting 'Contiki Collect View Shell'\n").unwrap();
    assert_eq!(typed(&mut dialogue, &mut now), start);

    for (wanted, seconds) in [(Some(Duration::from_secs(5)), 5), (None, 20)] {
        dialogue.want_interval(now, wanted);
        assert_eq!(typed(&mut dialogue, &mut now), ["netcmd killall\n", &report(seconds)]);
    }
}
