//! Made-up runs, and what the page, the figure and the summary show of them.

use super::*;

/// Ambulances that queue ten readings a second while they are cut off. Edge `n` is cut off from 50 s + `n` to 150 s +
/// `n`.
fn run(edges: usize, samples: usize) -> Report {
    let time_s: Vec<_> = (0..samples).map(|at| at as f64 * 300.0 / (samples - 1).max(1) as f64).collect();
    let ledger = Ledger { accepted: 3000, delivered: 3000, deliveries: 3000, ..Ledger::default() };
    let delay = Some(Delay { median_ms: 42.0, p90_ms: 70_000.0, p99_ms: 97_000.0, max_ms: 100_000.0 });
    let mut report = Report {
        ledger,
        balanced: true,
        title: "Ambulances out of range".into(),
        description: "Each loses coverage once.".into(),
        duration_s: 300.0,
        settled_s: 300.0,
        size: Size { cores: 1, edges, services: edges, circuits: edges },
        delay,
        reference: Some(Reference { source: "the paper".into(), recovery_s: 25.0 }),
        ..Report::default()
    };
    let backlog = vec![Some(0); samples];
    let connected = vec![true; samples];
    report.series.providers.push(ProviderSeries { name: "core".into(), is_core: true, backlog, connected });
    for edge in 0..edges {
        let name = format!("amb-{edge}");
        let from_s = 50.0 + (edge % 100) as f64;
        let connected: Vec<_> = time_s.iter().map(|time| !(from_s..=from_s + 100.0).contains(time)).collect();
        let queued = |(time, is_up): (&f64, &bool)| Some(if *is_up { 0 } else { ((time - from_s) * 10.0) as u64 });
        let backlog = time_s.iter().zip(&connected).map(queued).collect();
        let bytes = connected.iter().map(|is_up| if *is_up { 2000 } else { 0 }).collect();
        let from = name.clone();
        let to = "core".into();
        report.links.push(LinkReport { from, to, sent_bytes: 390_000, received_bytes: 10_000, bytes });
        report.faults.push(fault(&name, "cut", from_s, from_s + 100.0, 0.5));
        report.producers.push(ProducerReport { endpoint: format!("{name}/pulse"), ledger, unaccepted: 0 });
        report.circuits.push(CircuitReport {
            orders: 0,
            provider: "core".into(),
            name: name.clone(),
            ledger,
            gaps: 0,
            delay,
            query: None,
            operators: Vec::new(),
        });
        report.patients.push(PatientReport {
            ambulance: name.clone(),
            patient: 1,
            need: "cardiac".into(),
            picked_up_s: 10.0,
            ordered_s: Some(10.25),
            arrived_s: Some(280.0),
            hospital: Some("General".into()),
            distance_km: Some(3.2),
            over_capacity: false,
            readings: 2700,
        });
        report.series.providers.push(ProviderSeries { name, is_core: false, backlog, connected });
    }
    report.series.delay_median_ms = vec![Some(42.0); samples];
    report.series.delay_max_ms = vec![Some(80.0); samples];
    report.series.time_s = time_s;
    report
}

fn fault(provider: &str, kind: &'static str, from_s: f64, until_s: f64, recovered_s: f64) -> FaultReport {
    let provider = provider.into();
    let detail = String::new();
    let until_s = Some(until_s);
    let resumed_s = Some(0.1);
    let recovered_s = Some(recovered_s);
    FaultReport { provider, kind, detail, from_s, until_s, waiting: 1000, resumed_s, recovered_s }
}

/// The largest run that the page is meant for, with noise in every series.
fn city(samples: usize) -> Report {
    let mut random = fastrand::Rng::with_seed(1);
    let mut report = run(200, samples);
    let many = run(2500, 1);
    report.links = run(500, samples).links;
    report.circuits = many.circuits;
    report.patients = many.patients;
    for provider in &mut report.series.providers {
        provider.connected.fill_with(|| random.u8(..10) > 0);
        provider.backlog.fill_with(|| Some(random.u64(..9000)));
    }
    for link in &mut report.links {
        link.bytes.fill_with(|| random.u64(..90_000));
    }
    report.series.delay_max_ms.fill_with(|| random.bool().then(|| random.f64() * 1e5));
    report.faults.extend((0..5000).map(|n| {
        let from_s = random.f64() * 299.0;
        fault("amb-7", "coverage", from_s, from_s + f64::from(n % 2) * 0.1, random.f64())
    }));
    report.problems = vec!["amb-7 gave up. ".repeat(100); 1000];
    report.balanced = false;
    report
}

fn renderings(report: &Report) -> [String; 3] {
    [report.html(), report.figure(), report.text()]
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let rest = text.split_once(start).unwrap_or_else(|| panic!("no {start}")).1;
    rest.split_once(end).unwrap().0
}

/// The data of the first path of a class.
fn path<'a>(svg: &'a str, class: &str) -> &'a str {
    between(between(svg, &format!("<path class=\"{class}\""), "/>"), " d=\"", "\"")
}

#[test]
fn the_figure_draws_the_backlog_the_edges_and_the_outage_where_they_were() {
    // The plot is 800 wide for 300 s, and 240 high for 1,000 items.
    let figure = run(1, 7).figure();
    assert_eq!(path(&figure, "line total"), "M0 240H133.3L266.7 120L400 0L533.3 240H800");
    assert_eq!(path(&figure, "line edges"), "M0 18H133V240H533V18H800");
    assert_eq!(path(&figure, "shade"), "M0 120m134 0h266");
    assert!(figure.contains(">1,000</text>") && figure.contains(">300 s</text>"));
}

#[test]
fn the_page_plots_strips_rates_and_delays() {
    let mut report = run(1, 7);
    report.series.providers[1].backlog[3] = None;
    let html = report.html();
    assert_eq!((path(&html, "cut"), path(&html, "off")), ("M133 19h267", "M400 19h133"));
    // 2,000 bytes in each 50 s.
    let links = between(&html, "id=\"links\"", "</section>");
    assert!(links.contains(">40 B</text>"));
    assert_eq!(path(links, "line c0"), "M133.3 220H400L533.3 0H800");
    assert!(!html.contains("log scale"));

    report.series.delay_max_ms = vec![None, Some(100.0), None, Some(10.0), Some(10_000.0), None, None];
    let html = report.html();
    let delay = between(&html, "id=\"delay\"", "</section>");
    assert!(delay.contains("log scale"));
    assert_eq!((path(delay, "line c1 dots"), path(delay, "line c1")), ("M133.3 146.7h0", "M400 220L533.3 0"));
}

#[test]
fn a_brief_peak_shows_among_many_samples() {
    let mut report = run(1, 20_001);
    report.series.providers[0].backlog[15_000] = Some(5000);
    assert!(path(&report.figure(), "line total").contains("L600 0L"));
}

#[test]
fn the_reference_is_set_beside_the_slowest_of_the_outages_that_ended_last() {
    let mut report = run(1, 7);
    report.faults = vec![
        fault("a", "cut", 1.0, 20.0, 9.0),
        fault("b", "cut", 2.0, 242.0, 1.75),
        fault("c", "coverage", 3.0, 242.0, 0.5),
        fault("d", "slow", 4.0, 250.0, 7.0),
    ];
    for shown in renderings(&report).iter() {
        assert!(shown.contains("1.75 s, against 25 s in the paper"));
    }
    report.faults[2].recovered_s = None;
    for shown in renderings(&report).iter() {
        assert!(shown.contains("never, against 25 s"));
    }
}

#[test]
fn the_verdict_owns_up_to_what_did_not_arrive() {
    let mut report = run(1, 7);
    assert!(!report.html().contains("erased"));
    report.ledger.erased = 12;
    report.producers[0].unaccepted = 3;
    for shown in [report.html(), report.text()] {
        assert!(
            ["erased", "But 12 of 3,000 readings did not", "3 readings fell due"].iter().all(|s| shown.contains(s))
        );
    }
    report.ledger.lost = 2;
    report.balanced = false;
    assert!(report.text().ends_with("\nNot balanced. 2 lost."));
    assert!(report.html().contains("Not balanced</strong> 2 lost."));
}

#[test]
fn users_text_stays_text() {
    let odd = || "<i a=\"b\">&\u{1b}[2J\u{202e}\u{ffff}\u{85}\n.".to_string();
    let mut report = run(1, 7);
    report.title = odd();
    report.description = odd();
    report.problems = vec![odd()];
    report.reference.as_mut().unwrap().source = odd();
    report.series.providers[1].name = odd();
    report.producers[0].endpoint = odd();
    report.links[0].from = odd();
    report.links[0].to = odd();
    report.faults[0].provider = odd();
    report.faults[0].detail = odd();
    report.circuits[0].provider = odd();
    report.circuits[0].name = odd();
    let patient = &mut report.patients[0];
    patient.ambulance = odd();
    patient.need = odd();
    patient.hospital = Some(odd());
    let [html, figure, text] = renderings(&report);
    for markup in [&html, &figure] {
        assert!(markup.contains("&lt;i a=&quot;b&quot;&gt;&amp;\\u{1b}"));
        assert!(!markup.contains("<i ") && !markup.contains("\"b\"") && !markup.contains("&amp;lt;"));
    }
    assert!(text.contains("<i a=\"b\">&\\u{1b}"));
    for shown in [html, figure, text] {
        assert!(!shown.contains(['\u{1b}', '\u{202e}', '\u{ffff}', '\u{85}']) && !shown.contains("\n.\n"));
    }
}

#[test]
fn degenerate_reports_show_no_nonsense() {
    let mut reports = vec![Report::default(), run(0, 5), run(2, 0), run(2, 1)];
    for value in [0.0, -1.0, 1e-9, 1e300, f64::NAN, f64::INFINITY] {
        let mut report = run(30, 3);
        report.duration_s = value;
        report.settled_s = value;
        report.delay = None;
        report.series.time_s.fill(value);
        report.series.delay_max_ms.fill(Some(value));
        report.series.delay_median_ms.clear();
        report.series.providers[1].backlog.clear();
        report.links[0].bytes.clear();
        report.faults[0] = fault("a", "cut", value, value + 1.0, value);
        reports.push(report);
    }
    for shown in reports.iter().flat_map(renderings) {
        assert!(!shown.contains("NaN") && !shown.contains("inf"), "{shown}");
    }
    assert!(reports[0].html().contains("nothing to plot"));
    assert_eq!(path(&reports[3].figure(), "line total dots"), "M0 240h0");
}

#[test]
fn a_city_stays_small_and_shows_what_is_out_of_balance_first() {
    for samples in [300, 400, 1000] {
        let mut report = city(samples);
        report.circuits[2400].ledger.misdirected = 1;
        report.producers[150].ledger.lost = 1;
        report.patients.truncate(if samples == 300 { 1000 } else { 6 });
        report.producers[0].unaccepted = 1;
        let [html, figure, text] = renderings(&report);
        assert!(html.len() < 300_000 && figure.len() < 15_000, "{} and {} bytes", html.len(), figure.len());
        assert!(text.lines().count() <= 25, "{text}");
        for (section, name) in [("id=\"circuits\"", "amb-2400"), ("id=\"producers\"", "amb-150/pulse")] {
            let first = between(between(&html, section, "</section>"), "<tbody>\n", "</tr>");
            assert!(first.starts_with("<tr class=\"wrong\">") && first.contains(name), "{first}");
        }
        assert!(html.contains("Left out: 2,475; report.json has them all"));
    }
}

#[test]
fn the_figure_stays_small_when_everything_changes_at_every_sample() {
    let mut report = run(2, 400);
    for at in (0..400).step_by(2) {
        let time = at as f64 * 0.75;
        report.faults.extend([fault("a", "cut", time, time + 0.75, 1.0), fault("a", "crash", time, time, 1.0)]);
        report.series.providers[0].backlog[at] = Some(2123);
        report.series.providers[1].connected[at] ^= true;
    }
    assert!(report.figure().len() < 15_000, "{} bytes", report.figure().len());
}

#[test]
fn numbers_read_well() {
    let times = [0.0, 0.00042, 0.9999, 10.0, 242.0, 601.0, 3900.0].map(words::time);
    assert_eq!(times, ["0 s", "0.42 ms", "1 s", "10 s", "242 s", "10 min 1 s", "1 h 5 min"]);
    assert_eq!([0.0, 999.0, 999_999.0, 1.5e9].map(words::bytes), ["0 B", "999 B", "1 MB", "1.5 GB"]);
    assert_eq!(words::number(1_002_030), "1,002,030");
}
