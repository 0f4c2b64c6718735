//! A standing query whose state outgrows its limits.

use super::*;

fn give_groups(city: &mut City, second: i64, groups: std::ops::Range<u32>) {
    let all = Vec::from_iter(groups.map(|k| (second * 1000, json!({"k": format!("group {k}")}))));
    all.chunks(2000).for_each(|part| city.give("amb", "s", part.to_vec()));
}

const GROUPS: &str = "SELECT k, count(*) AS n FROM t [RANGE 10s] GROUP BY k";

#[test]
fn a_window_of_too_many_groups_spills_to_disk_and_survives_a_power_cut_there() {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = 256 << 10);
    city.sensor("amb", "t");
    let mut consumer = city.query("hospital", "", GROUPS);
    give_groups(&mut city, 1, 0..20_000);
    city.run_for(seconds(2));
    city.cut_power("hospital");
    city.restart("hospital");
    give_groups(&mut city, 2, 10_000..20_000);
    give_groups(&mut city, 11, 0..2);
    give_groups(&mut city, 40, 0..1);
    city.consume(&mut consumer, seconds(15));
    let count = |row| consumer.revised_counts().into_iter().filter(|own| *own == row).count();
    assert_eq!(([(10, 1), (10, 2), (20, 1)].map(count), consumer.notices()), ([10_000, 10_000, 2], vec![]));
}

#[test]
fn a_window_that_outgrows_the_disk_too_fails_alone() {
    let mut city =
        City::founded(3, |settings| (settings.max_query_bytes, settings.max_query_disk) = (256 << 10, 128 << 10));
    city.sensor("amb", "t");
    let mut consumer = city.query("hospital", "", GROUPS);
    give_groups(&mut city, 1, 0..30_000);
    city.run_for(seconds(2));
    give_groups(&mut city, 11, 0..2);
    give_groups(&mut city, 40, 0..1);
    city.consume(&mut consumer, seconds(10));
    assert_eq!((consumer.notices(), consumer.counts(true)), (vec!["failed"], whole(&[(20, 1), (20, 1)])));
    let failure = &consumer.lines[0];
    assert!(
        ms_of(&failure["window"]["end"]) == 10_000 && failure["reason"].as_str().unwrap().contains("--max-query-disk")
    );
}

#[test]
fn producers_that_come_and_go_keep_their_windows_of_rows_on_disk() {
    let mut city = City::founded(3, |settings| settings.max_query_bytes = 256 << 10);
    let mut consumer = city.query("hospital", "", "SELECT count(*) AS n, min(v) AS first FROM t [ROWS 100, SLIDE 100]");
    for seconds in [0..60, 60..120] {
        for name in (0..350).map(|number| format!("truck-{number}")) {
            city.announce("hospital", &name, offer("t"));
            city.tick("hospital", &name, seconds.clone());
            city.end("hospital", &name);
        }
    }
    city.consume(&mut consumer, seconds(5));
    assert_eq!((consumer.data(), consumer.notices()), (vec![json!({"n": 100, "first": 0}); 350], vec![]));
}

#[test]
fn readings_from_far_ahead_that_fill_the_disk_fail_no_present_window() {
    let mut city =
        City::founded(3, |settings| (settings.max_query_bytes, settings.max_query_disk) = (256 << 10, 256 << 10));
    city.sensor("amb", "t");
    let mut consumer = city.query("hospital", "", GROUPS);
    let start = city.begin_window(10);
    give_groups(&mut city, start + 1_000_000, 0..30_000);
    city.run_for(seconds(2));
    give_groups(&mut city, start + 2, 0..2);
    city.end("amb", "s");
    city.consume(&mut consumer, seconds(30));
    assert_eq!(consumer.counts(true), whole(&[(start + 10, 1), (start + 10, 1)]));
    let failed = Vec::from_iter(consumer.lines.iter().filter(|line| line["notice"] == "failed"));
    assert!(
        !failed.is_empty() && failed.iter().all(|line| ms_of(&line["window"]["start"]) / 1000 == start + 1_000_000)
    );
}
