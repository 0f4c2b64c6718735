//! Where the parts of a query run, and what they share.

use hourglass_provider::Role;

use super::*;

/// Doors `a1` and `a2` under warehouse `a`, and `b1` under `b`, both under `region`, under the consumer.
fn hierarchy(topics: [&str; 3]) -> City {
    let mut city = City::with_seed(9);
    for (name, parent) in
        [("region", "hospital"), ("a", "region"), ("b", "region"), ("a1", "a"), ("a2", "a"), ("b1", "b")]
    {
        let role = if name.len() == 2 { Role::Edge } else { Role::Core };
        city.join(name, role, parent, |settings| settings.parent = parent.parse().ok());
    }
    ["a1", "a2", "b1"].into_iter().zip(topics).for_each(|(door, topic)| city.announce(door, "s", offer(topic)));
    city
}

const COUNT: &str = "SELECT count(*) AS n FROM t [RANGE 10s]";

#[test]
fn each_level_merges_and_adds_only_a_hop() {
    let mut city = hierarchy(["t"; 3]);
    let mut consumer = city.query("hospital", r#"lateness="0s""#, COUNT);
    let plan = city.plan(&consumer);
    let merges = Vec::from_iter(
        plan.lines().filter_map(|line| line.split_once("merge at ")).map(|(lead, at)| (lead.chars().count() / 3, at)),
    );
    assert_eq!(merges, [(2, "region"), (3, "a"), (4, "a1"), (4, "a2"), (3, "b"), (4, "b1")], "{plan}");
    for window in 0..3 {
        ["a1", "a2", "b1"].into_iter().for_each(|door| city.tick(door, "s", window * 10 + 1..=window * 10 + 10));
        city.consume(&mut consumer, millis(200));
        assert_eq!(consumer.counts(true).len() as i64, window + 1);
    }
    assert_eq!(consumer.counts(true), whole(&[(10, 27), (20, 30), (30, 30)]));
}

#[test]
fn the_doors_behind_a_warehouse_that_is_down_are_the_ones_missing() {
    let mut city = hierarchy(["t"; 3]);
    city.kill("a");
    city.run_for(seconds(8));
    let mut consumer = city.open("hospital", r#"from="start""#, &element(r#"lateness="0s""#, COUNT));
    ["a1", "a2", "b1"].into_iter().for_each(|door| city.tick(door, "s", [1, 2, 10]));
    city.consume(&mut consumer, seconds(5));
    assert_eq!(consumer.counts(false), without("a1/s a2/s", &[(10, 2)]));
    assert_eq!(city.view(&consumer).managed.unwrap().unreachable, ["a1/s", "a2/s"]);
    city.restart("a");
    city.consume(&mut consumer, seconds(10));
    assert_eq!((consumer.counts(true), consumer.notices()), (whole(&[(10, 6)]), vec![]));
}

#[test]
fn a_range_that_has_ended_drains_every_level() {
    let mut city = hierarchy(["t"; 3]);
    ["a1", "a2", "b1"].into_iter().for_each(|door| city.tick(door, "s", [1, 2, 10]));
    let mut consumer = city.open("hospital", r#"from="start" until="now""#, &element("", COUNT));
    city.consume(&mut consumer, seconds(2));
    assert_eq!((consumer.counts(true), consumer.complete), (whole(&[(10, 6), (20, 3)]), true));
    city.must("hospital", Request::DeleteCircuit { circuit: consumer.id });
    city.run_for(seconds(2));
    assert!(["region", "a", "a1", "b1"].into_iter().all(|host| city.circuits(host).is_empty()));
}

#[test]
fn a_join_runs_at_the_lowest_parent_of_its_producers_and_a_window_of_rows_beside_them() {
    let mut city = hierarchy(["x", "y", "z"]);
    let join = |other| format!("SELECT x.v, o.nothing FROM x JOIN {other} o ON o._time = x._time");
    let mut consumers = [join("y"), join("z"), "SELECT sum(v) AS v FROM x [ROWS 2]".to_owned()]
        .map(|sql| city.query("hospital", "", &sql));
    ["a1", "a2", "b1"].into_iter().for_each(|door| city.tick(door, "s", [1, 2]));
    for (consumer, (place, values)) in
        consumers.iter_mut().zip([("query at a:", &[1, 2][..]), ("query at region:", &[1, 2]), ("query at a1:", &[3])])
    {
        city.consume(consumer, seconds(2));
        assert!(city.plan(consumer).contains(place), "{}", city.plan(consumer));
        assert_eq!(Vec::from_iter(consumer.data().iter().map(|row| row["v"].as_i64().unwrap())), values);
    }
    assert!(city.warnings(&consumers[0])[0].contains("`nothing`"));
}

#[test]
fn queries_that_differ_only_in_their_range_share_their_slices_on_the_link() {
    // More than compression could share by itself.
    let mut random = fastrand::Rng::with_seed(1);
    let mut reading =
        |k| json!({"k": format!("{k}{}", String::from_iter((0..4000).map(|_| random.alphanumeric()))), "v": 1});
    let halves = Vec::from_iter((0..40).map(|_| Vec::from_iter((0..40).map(&mut reading))));
    let bytes_for = |ranges: &[u32]| {
        let mut city = City::with_seed(9);
        city.sensor("amb", "t");
        let sql = |range| format!("SELECT k, sum(v) AS n FROM t [RANGE {range}s, SLIDE 1s] GROUP BY k");
        let (mut consumers, mut before) = (Vec::new(), 0);
        for (half, readings) in (0..).zip(&halves) {
            // They begin at different places in the log.
            consumers
                .extend(ranges.get(half as usize).map(|range| city.query("hospital", r#"lateness="0s""#, &sql(range))));
            before = if half == 12 { city.sent_bytes("amb") } else { before };
            city.give("amb", "s", readings.iter().map(|reading| (half * 500, reading.clone())));
            city.run_for(millis(200));
        }
        city.read(consumers.last_mut().unwrap());
        assert!(consumers.last().unwrap().data().len() > 500);
        city.sent_bytes("amb") - before
    };
    let (one, four) = (bytes_for(&[1]), bytes_for(&[2, 3, 4, 1]));
    assert!(four < one * 11 / 10, "{one} for one, {four} for four");
}

#[test]
fn a_query_and_its_merge_move_with_their_open_windows() {
    let mut city = City::with_seed(11);
    ["region", "spare"].into_iter().for_each(|core| city.core(core, "hospital"));
    for door in ["left", "right"] {
        city.join(door, Role::Edge, "region", |settings| settings.parent = "region".parse().ok());
        city.announce(door, "s", offer("t"));
    }
    let mut consumer =
        city.query("hospital", r#"id="q" lateness="0s""#, "SELECT count(*) AS n FROM t [RANGE 20s, SLIDE 10s]");
    let tick = |city: &mut City, seconds: std::ops::Range<i64>| {
        ["left", "right"].into_iter().for_each(|door| city.tick(door, "s", seconds.clone()));
        city.run_for(millis(300));
    };
    tick(&mut city, 0..15);
    city.move_to(&consumer, "q", "spare").unwrap();
    tick(&mut city, 15..25);
    assert!(city.drain("region", true).remaining > 0);
    city.time_until(|city| city.drain("region", true).remaining == 0);
    tick(&mut city, 25..41);
    city.consume(&mut consumer, seconds(1));
    assert_eq!(consumer.counts(true), whole(&[(10, 20), (20, 40), (30, 40), (40, 40)]));
    assert!(consumer.notices().is_empty() && city.plan(&consumer).contains("query at spare"));
}

#[test]
fn a_new_query_passes_over_a_parent_that_was_revoked() {
    let mut city = hierarchy(["t"; 3]);
    city.kill("a");
    city.must("hospital", Request::Revoke { name: "a".parse().unwrap() });
    city.run_for(seconds(20));
    let mut consumer = city.open("hospital", r#"from="start""#, &element(r#"lateness="0s""#, COUNT));
    ["a1", "a2", "b1"].into_iter().for_each(|door| city.tick(door, "s", [1, 2, 10]));
    city.consume(&mut consumer, seconds(10));
    assert_eq!((consumer.counts(true), consumer.notices()), (whole(&[(10, 6)]), vec![]));
}

#[test]
fn a_query_names_each_producer_that_it_may_not_read_until_that_is_fixed() {
    let mut city = hierarchy(["t"; 3]);
    let closed = || hourglass_provider::api::Announcement { allow: Some(["a".parse().unwrap()].into()), ..offer("t") };
    city.announce("a1", "s", closed());
    city.run_for(seconds(2));
    let consumer = city.query("hospital", "", COUNT);
    city.announce("a2", "s", closed());
    city.run_for(seconds(3));
    for door in ["a2", "a1"] {
        let warnings = city.view(&consumer).managed.unwrap().warnings;
        assert!(warnings.iter().any(|it| it.contains(&format!("left out: `{door}/s`"))), "{warnings:?}");
        city.announce(door, "s", offer("t"));
        city.run_for(seconds(3));
    }
    assert_eq!(city.view(&consumer).managed.unwrap().warnings, [].into());
}
