//! Wall clocks that step, or that are wrong at the start.

use hourglass_provider::api::{Announcement, CircuitState, ProblemKind, Request};

use super::*;

const DAY: i64 = 86_400_000_000;

#[test]
fn steps_of_the_wall_clock_drop_no_link_lapse_no_lease_expire_nothing_and_stall_no_timer() {
    let victims = |it: Staging| [vec!["amb"], vec![it.sink], vec!["amb", "hospital"]].map(|hosts| (it.clone(), hosts));
    for (staging, hosts) in stagings_over(nearby()).flat_map(victims) {
        let (mut city, mut doctor) = staging.set(r#"lease="1h" notify="true""#);
        city.announce("amb", "ecg", Announcement { lease: Some("1h".parse().unwrap()), ..offer("hearts") });
        for (first, step) in [(0, 365 * DAY), (20, -730 * DAY)] {
            let brief = city.try_open(staging.sink, Some(&format!("brief-{first}")), &hcdl(r#"lease="20s""#, VITALS));
            let brief = brief.unwrap();
            city.publish("amb", "ecg", first..first + 20);
            city.publish("amb", "oximeter", first..first + 10);
            hosts.iter().for_each(|host| city.host(host).wall_error += step);
            city.publish("amb", "oximeter", first + 10..first + 20);
            city.receive(&mut doctor, first + 20, seconds(1));

            city.run_for(seconds(18));
            assert_eq!(city.view(&brief).state, CircuitState::Running, "{hosts:?}");
            city.run_for(seconds(3));
            let lapsed = city.ask(staging.sink, Request::Circuit { circuit: brief.id }).unwrap_err();
            assert_eq!(lapsed.kind, ProblemKind::Gone, "{hosts:?}");
            city.run_for(seconds(60));
        }
        // No circuit had these, so only `--retain` and the producer's lease kept them.
        let mut replay = city.open(staging.sink, r#"from="start" notify="true""#, r#"<producer topic="hearts"/>"#);
        city.consume(&mut replay, seconds(1));
        replay.assert_whole(0..40);
        city.read(&mut doctor);
        assert_eq!([doctor.notices(), replay.notices()], [["joined"]; 2], "{hosts:?}");

        // The same steps in an outage: it is still noticed, what is owed is kept, and the edge still redials.
        city.cut("amb");
        city.publish("amb", "oximeter", 40..50);
        for step in [365 * DAY, -730 * DAY] {
            hosts.iter().for_each(|host| city.host(host).wall_error += step);
            city.run_for(seconds(5));
            assert!(!city.has_link("amb") && !city.is_connected("hospital", "amb"));
        }
        city.heal("amb");
        city.assert_drains_whole(&mut doctor, 50, seconds(2));
    }
}

#[test]
fn a_cut_off_edge_starts_accepts_and_rejoins_with_its_clock_decades_behind_or_months_ahead() {
    // From the first of June 2026, when the virtual clock begins.
    const TO_1970: i64 = -20_605 * DAY;
    let orders = |it: Staging| [[TO_1970, 90 * DAY], [90 * DAY, TO_1970]].map(|errors| (it.clone(), errors));
    for (staging, errors) in stagings().flat_map(orders) {
        let (mut city, mut doctor) = staging.set("");
        city.cut("amb");
        city.publish("amb", "oximeter", 0..10);
        city.host("amb").settings.join = None;
        for (first, error) in [10, 20].into_iter().zip(errors) {
            city.cut_power("amb");
            city.host("amb").wall_error = error;
            city.restart("amb");
            city.publish("amb", "oximeter", first..first + 10);
            city.run_for(seconds(30));
        }
        city.heal("amb");
        city.assert_drains_whole(&mut doctor, 30, seconds(3));
        let early =
            Vec::from_iter(doctor.lines.iter().filter(|line| line["time"].as_str().unwrap().starts_with("1970")));
        assert!(early.len() == 10 && early.iter().all(|line| line["time_suspect"] == true), "{early:?}");
        city.assert_warns("amb", &["clock"]);
    }
}
