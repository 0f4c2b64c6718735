//! Upgrades and rollbacks. There is only one wire format so far, so a provider poses as a release with others.

use super::*;

fn install(city: &mut City, host: &str, formats: Option<std::ops::RangeInclusive<u8>>) {
    city.stop(host);
    city.host(host).poses_as = formats;
    city.restart(host);
}

#[test]
fn releases_that_share_a_wire_format_just_work() {
    for staging in stagings() {
        let (mut city, mut doctor) = staging.set("");
        for (round, (host, formats)) in (0..).zip([("hospital", Some(1..=2)), ("amb", Some(1..=2)), ("amb", None)]) {
            city.cut("amb");
            city.publish("amb", "oximeter", round * 100..round * 100 + 100);
            install(&mut city, host, formats);
            city.run_for(seconds(1));
            city.heal("amb");
            city.assert_drains_whole(&mut doctor, round * 100 + 100, seconds(5));
            assert_eq!([city.status("amb").warnings, city.status("hospital").warnings], [[""; 0]; 2]);
        }
    }
}

#[test]
fn releases_that_share_none_refuse_each_other_at_once_by_name_and_keep_the_backlog() {
    // The core is upgraded, then the edge; the edge is rolled back, then the core. Then the edge alone is older.
    let steps = [
        ("hospital", Some(2..=3), Some(("amb", "hospital", "2 to 3"))),
        ("amb", Some(2..=3), None),
        ("amb", None, Some(("amb", "hospital", "2 to 3"))),
        ("hospital", None, None),
        ("amb", Some(0..=0), Some(("hospital", "amb", "0 to 0"))),
        ("amb", None, None),
    ];
    for staging in stagings().filter(|staging| staging.sink == "hospital") {
        let (mut city, mut doctor) = staging.set("");
        for (round, (host, formats, refusal)) in (0..).zip(steps.clone()) {
            city.cut("amb");
            city.publish("amb", "oximeter", round * 100..round * 100 + 100);
            install(&mut city, host, formats);
            city.run_for(seconds(6));
            city.heal("amb");
            let Some((witness, other, formats)) = refusal else {
                city.assert_drains_whole(&mut doctor, round * 100 + 100, seconds(17));
                assert_eq!([city.status("amb").warnings, city.status("hospital").warnings], [[""; 0]; 2]);
                continue;
            };
            for wait in [2, 120] {
                city.consume(&mut doctor, seconds(wait));
                city.assert_warns(witness, &[other, formats, "speaks 1"]);
                assert!(!city.is_connected(witness, other));
                assert_eq!((city.status("amb").backlog_items, doctor.numbers().len() as u64), (100, round * 100));
            }
        }
    }
}
