//! Moving an operator while a core holds its input.

use hourglass_emulation::network::Capacity;
use hourglass_model::WhenFull;

use super::*;

const BACKLOG: u64 = 8000;

/// The module is at `van`, which has been away for so long that `drop-oldest` has left the readings only at its
/// home, and is back on a slow link.
fn behind_a_relay(home: &str) -> (City, Consumer) {
    let mut city = City::with_three_cores(|_| {});
    city.reconfigure("amb", |settings| (settings.buffer_limit, settings.when_full) = (128 << 10, WhenFull::DropOldest));
    city.edge("van", home);
    let ward = city.run_module("west", TALLY, r#"at="van""#);
    city.cut("van");
    for first in (0..BACKLOG).step_by(100) {
        city.publish("amb", "oximeter", first..first + 100);
        city.run_for(millis(200));
    }
    city.shape("van", Shape { capacity: Capacity::BitsPerSecond(20_000), ..nearby() });
    city.heal("van");
    city.time_until(|city| city.is_connected("van", home));
    (city, ward)
}

#[test]
fn what_only_a_relay_has_is_not_lost_by_a_move_off_its_way() {
    for (home, to) in [("hospital", "hospital"), ("hospital", "amb"), ("east", "east"), ("east", "west")] {
        let (mut city, mut ward) = behind_a_relay(home);
        let asked = city.request("west", move_request(&ward, "op", to));
        city.receive(&mut ward, BACKLOG, seconds(300));
        city.time_until(|city| city.take_reply(asked).map(Result::unwrap).is_some());
        city.publish("amb", "oximeter", BACKLOG..BACKLOG + 10);
        city.consume(&mut ward, seconds(5));
        assert!(ward.notices().is_empty() && ward.outputs() == undisturbed(TALLY, "", 0..BACKLOG + 10), "{home} {to}");
        assert_eq!(city.host_of(&ward), to);
    }
}

#[test]
fn a_relay_takes_readings_again_when_the_move_is_called_off() {
    let (mut city, mut ward) = behind_a_relay("hospital");
    city.request("west", move_request(&ward, "op", "east"));
    city.run_for(seconds(5));
    city.kill("east");
    city.run_for(seconds(5));
    city.restart("west");
    city.publish("amb", "oximeter", BACKLOG..BACKLOG + 10);
    city.receive(&mut ward, BACKLOG + 10, seconds(300));
    assert_eq!((city.host_of(&ward).as_str(), ward.notices()), ("van", vec![]));
}

#[test]
fn a_manager_that_is_restored_to_before_a_filter_moved_gets_nothing_unfiltered_from_a_relay() {
    let mut city = City::with_three_cores(|_| {});
    city.edge("phone", "hospital");
    let mut phone = city.open("phone", "", &format!(r#"<filter id="op" where="n % 2 = 0">{VITALS}</filter>"#));
    city.run_for(seconds(2));
    let backup = city.host("phone").disk.backup();
    city.request("phone", move_request(&phone, "op", "west"));
    city.cut("west");
    city.run_for(seconds(1));
    city.kill("phone");
    city.publish("amb", "oximeter", 0..10);
    city.run_for(seconds(1));
    city.host("phone").disk = backup;
    city.restart("phone");
    city.consume(&mut phone, seconds(10));
    assert_eq!(phone.numbers(), [0, 2, 4, 6, 8]);
}

#[test]
fn a_relay_takes_readings_again_when_the_old_host_is_cut_off_in_mid_move() {
    let (mut city, ward) = behind_a_relay("hospital");
    city.request("west", move_request(&ward, "op", "east"));
    city.run_for(seconds(5));
    city.publish("amb", "oximeter", BACKLOG..BACKLOG + 10);
    city.run_for(seconds(1));
    assert_eq!(city.status("amb").backlog_items, 10);
    city.cut("van");
    city.run_for(seconds(60));
    assert_eq!(city.status("amb").backlog_items, 0);
}
