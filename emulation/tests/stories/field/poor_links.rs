//! Links that lose packets, come in bursts, crawl or suddenly slow down.

use std::time::Duration;

use super::*;

/// An ambulance with a backlog of so many items of 60 kB, and a circuit for its alerts.
fn with_backlog(link: Shape, seed: u64, items: usize) -> (City, Consumer) {
    let (mut city, _doctor) = Staging { sink: "hospital", link, seed }.set("");
    city.announce("amb", "button", offer("alerts"));
    let pager = city.open("hospital", r#"notify="true" priority="alert""#, r#"<producer topic="alerts" wait="true"/>"#);
    city.time_until(|city| city.circuits("amb").len() == 2);
    city.start_traces();
    // Four of them are more than the link's compression remembers.
    let images = [0, 1, 2, 3].map(|n| image(n, 60_000));
    images.iter().cycle().take(items).for_each(|image| drop(city.must("amb", accept("oximeter", image.clone()))));
    (city, pager)
}

/// Raises an alert every second or so. Each must arrive within `limit`, past the backlog.
#[track_caller]
fn raise_alerts(city: &mut City, pager: &mut Consumer, count: u64, limit: Duration) {
    for n in 0..count {
        city.publish("amb", "button", n..n + 1);
        city.receive(pager, n + 1, limit);
        city.run_for(seconds(1));
    }
    assert!(city.status("amb").backlog_items > 0, "the backlog was gone too soon");
}

/// About 500 kbit/s, as a mobile link gives it: in bursts, and now and then not at all for over a second.
fn bursts(seed: u64) -> Shape {
    let (mut random, mut trace, mut time) = (fastrand::Rng::with_seed(seed), Vec::new(), 0);
    while time < 60_000 {
        time += if random.u8(..100) == 0 { random.u32(300..1500) } else { random.u32(5..80) };
        trace.extend(std::iter::repeat_n(time, random.usize(1..4)));
    }
    Shape { capacity: Capacity::Trace { trace: trace.into(), skip: Duration::ZERO }, ..link(40, 1, 0.0) }
}

#[test]
fn a_link_that_is_lossy_bursty_or_very_slow_stays_up_and_busy_under_a_backlog() {
    for seed in seeds() {
        for (link, least_bits_a_second, slowest_alert) in [
            (link(20, 256_000, 0.05), 128_000, 8),
            (link(150, 256_000, 0.05), 64_000, 10),
            (bursts(seed), 160_000, 4),
            (link(300, 9600, 0.0), 7000, 12),
        ] {
            // TCP can lose one packet so often in a row that dialing again is quicker.
            let most_notices = if link.loss > 0.0 { 3 } else { 1 };
            let (mut city, mut pager) = with_backlog(link, seed, least_bits_a_second as usize / 1500 + 5);
            let (start, before) = (city.now(), city.sent_bytes("amb"));
            raise_alerts(&mut city, &mut pager, 40, seconds(slowest_alert));
            let rate = (city.sent_bytes("amb") - before) * 8 / (city.now() - start).as_secs();
            assert!(rate > least_bits_a_second, "{rate} bit/s");
            assert!(pager.notices().len() <= most_notices, "{:?}", pager.notices());
        }
    }
}

#[test]
fn when_the_rate_falls_eightyfold_an_alert_waits_for_seconds_and_the_link_stays_up() {
    for seed in seeds() {
        let (mut city, mut pager) = with_backlog(link(10, 20_000_000, 0.0), seed, 150);
        city.run_for(seconds(1));
        city.shape("amb", link(10, 256_000, 0.0));
        city.run_for(millis(200));
        raise_alerts(&mut city, &mut pager, 10, seconds(7));
        assert_eq!(pager.notices(), ["joined"]);
    }
}

#[test]
fn a_link_that_returns_very_slow_is_not_choked_by_redials() {
    for staging in stagings_over(nearby()) {
        let (mut city, mut doctor) = staging.set("");
        city.cut("amb");
        city.publish("amb", "oximeter", 0..10);
        city.run_for(seconds(30));
        city.shape("amb", link(10, 9600, 0.0));
        city.heal("amb");
        city.assert_drains_whole(&mut doctor, 10, seconds(30));
    }
}
