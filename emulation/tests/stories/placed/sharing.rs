//! Sharing between identical circuits, whichever providers manage them.

use hourglass_provider::api::Announcement;

use super::*;

/// The bytes both ways on the ambulance's link while it publishes, for so many circuits on `east` and `west`.
fn edge_bytes(circuits: usize, batch: u64, input: impl Fn(&mut City, &str) -> String) -> u64 {
    let mut city = City::with_three_cores(|_| {});
    let open = |host: &str| {
        let input = input(&mut city, host);
        city.open(host, "", &input)
    };
    let mut consumers = Vec::from_iter(["east", "west"].into_iter().cycle().take(circuits).map(open));
    city.run_for(seconds(2));
    let total =
        |city: &mut City| city.status("amb").peers.iter().map(|it| it.sent_bytes + it.received_bytes).sum::<u64>();
    let before = total(&mut city);
    for post in 0..200 {
        city.publish("amb", "oximeter", post * batch..(post + 1) * batch);
        city.run_for(millis(250));
    }
    city.run_for(seconds(5));
    consumers.iter_mut().for_each(|consumer| city.read(consumer));
    let first = consumers[0].outputs();
    assert!(!first.is_empty() && consumers[1..].iter().all(|it| it.outputs() == first));
    total(&mut city) - before
}

#[test]
fn ten_like_circuits_on_two_cores_cost_the_edges_link_little_more_than_one() {
    type Input = fn(&mut City, &str) -> String;
    let inputs: [(&str, Input); 5] = [
        ("plain", |_, _| VITALS.to_owned()),
        ("filter", |_, _| format!(r#"<filter where="spo2 &lt; 90">{VITALS}</filter>"#)),
        ("stateless module", |city, host| city.element(host, &stateless(), "", VITALS)),
        ("module", |city, host| city.element(host, TALLY, "", VITALS)),
        ("query", |_, _| "<query><sql>SELECT avg(spo2) FROM vitals [RANGE 5s]</sql></query>".to_owned()),
    ];
    for ((name, input), batch) in inputs.into_iter().flat_map(|input| [(input, 1), (input, 20)]) {
        let [one, ten] = [1, 10].map(|circuits| edge_bytes(circuits, batch, input));
        println!("{name}, {batch} a post: {one} bytes for one, {:.3} times that for ten", ten as f64 / one as f64);
        // Each of those has a state of its own. A few run at the edge, and the others share the raw readings.
        assert!(ten as f64 <= one as f64 * if name == "module" { 3.0 } else { 1.2 });
    }
}

#[test]
fn a_stateless_module_runs_once_for_all_and_lives_as_long_as_any_needs_it() {
    let mut city = City::with_three_cores(|_| {});
    let mut first = city.run_module("east", &stateless(), "");
    city.publish("amb", "oximeter", 0..10);
    let mut second = city.run_module("west", &stateless(), "");
    assert_eq!(
        city.place_of(&second, "op"),
        (city.host_of(&first), "it already runs there for another circuit".into())
    );
    city.publish("amb", "oximeter", 10..20);
    city.receive(&mut first, 20, seconds(5));
    city.must("east", Request::DeleteCircuit { circuit: first.id.clone() });
    city.publish("amb", "oximeter", 20..30);
    city.receive(&mut second, 20, seconds(5));
    assert_eq!(first.outputs(), undisturbed(&stateless(), "", 0..20));
    assert_eq!(second.outputs(), undisturbed(&stateless(), "", 10..30), "nothing from before it was made");
    city.must("west", Request::DeleteCircuit { circuit: second.id });
    city.time_until(|city| city.copies().is_empty());
}

#[test]
fn sharing_takes_no_more_room_and_a_consumer_that_is_away_or_moves_holds_no_other_back() {
    let mut city = City::with_three_cores(|settings| settings.hosting.max_operators = 1);
    let [mut east, mut west] = ["east", "west"].map(|host| city.run_module(host, &stateless(), r#"at="amb""#));
    city.cut("west");
    city.publish("amb", "oximeter", 0..20_000);
    city.receive(&mut east, 20_000, seconds(10));
    city.move_to(&east, "op", "hospital").unwrap();
    city.publish("amb", "oximeter", 20_000..20_010);
    city.receive(&mut east, 20_010, seconds(5));
    city.heal("west");
    city.receive(&mut west, 20_010, seconds(30));
    assert!(west.outputs() == undisturbed(&stateless(), "", 0..20_010) && east.outputs() == west.outputs());
    assert_eq!([city.host_of(&east), city.host_of(&west)], ["hospital", "amb"]);
}

#[test]
fn sharing_shows_nobody_what_allow_hides() {
    let mut city = City::with_three_cores(|_| {});
    let allow = Some(["hospital", "east"].map(|name| name.parse().unwrap()).into());
    city.announce("amb", "private", Announcement { allow, ..offer("vitals") });
    city.run_for(seconds(2));
    let [mut east, mut west] = ["east", "west"].map(|host| city.run_module(host, &stateless(), r#"at="amb""#));
    city.publish("amb", "private", 100..110);
    city.publish("amb", "oximeter", 0..10);
    city.receive(&mut east, 20, seconds(5));
    city.consume(&mut west, seconds(2));
    west.assert_whole(0..10);
}
