//! Who gets in, and who gets what.

use hourglass_provider::Role;
use hourglass_provider::api::{Announcement, ProblemKind, Request};

use crate::city::*;

fn only_for(provider: &str) -> Announcement {
    Announcement { allow: Some([provider.parse().unwrap()].into()), ..offer("vitals") }
}

#[test]
fn an_invite_admits_one_key_and_a_fresh_one_replaces_it() {
    let mut city = City::with_seed(1);
    let invited = city.invite("amb", Role::Edge, "hospital");
    for host in ["amb", "thief"] {
        city.add(host, invited.clone());
        city.restart(host);
        city.run_for(seconds(1));
        city.cut_power("hospital");
        city.restart("hospital");
    }
    assert!(city.host("thief").fatal.as_ref().unwrap().contains("already been used"));
    city.time_until(|city| city.is_connected("amb", "hospital"));

    let again = city.invite("amb", Role::Edge, "hospital");
    city.add("spare", again);
    city.restart("spare");
    city.run_for(seconds(3));
    assert!(city.is_connected("spare", "hospital") && !city.is_connected("amb", "hospital"));
    assert!(city.status("amb").warnings[0].contains("another key"));
}

#[test]
fn a_revoked_member_gets_nothing_through_any_core_until_it_is_invited_back() {
    let mut city = City::with_ambulance(|_| {});
    city.core("clinic", "hospital");
    city.edge("phone", "hospital");
    let mut doctor = city.open("phone", "", VITALS);
    city.must("clinic", Request::Revoke { name: "phone".parse().unwrap() });
    city.run_for(millis(100));
    city.publish("amb", "oximeter", 0..10);
    city.consume(&mut doctor, seconds(20));
    assert!(doctor.numbers().is_empty() && city.circuits("amb").is_empty());
    assert!(city.status("phone").warnings[0].contains("revoked"));

    city.host("phone").settings = city.invite("phone", Role::Edge, "hospital");
    city.restart("phone");
    city.consume(&mut doctor, seconds(2));
    // A producer may have come and gone meanwhile.
    assert_eq!((doctor.numbers(), doctor.gaps()), (Vec::from_iter(0..10), vec![(None, "revoked")]));
}

#[test]
fn a_circuit_that_came_back_with_its_manager_leaves_no_backlog_to_the_next_of_its_name() {
    let mut city = City::with_ambulance(|_| {});
    city.edge("phone", "hospital");
    let open = |city: &mut City| city.try_open("phone", Some("pager"), &hcdl("", VITALS)).unwrap();
    let mut first = open(&mut city);
    city.must("hospital", Request::Revoke { name: "phone".parse().unwrap() });
    city.run_for(seconds(20));
    city.host("phone").settings = city.invite("phone", Role::Edge, "hospital");
    city.restart("phone");
    city.publish("amb", "oximeter", 0..10);
    city.receive(&mut first, 10, seconds(10));

    city.must("phone", Request::DeleteCircuit { circuit: "pager".into() });
    city.run_for(seconds(2));
    let mut second = open(&mut city);
    city.publish("amb", "oximeter", 10..20);
    city.consume(&mut second, seconds(2));
    second.assert_whole(10..20);
}

#[test]
fn revoking_an_edge_gives_a_gap_only_if_it_may_still_owe_something() {
    for (is_cut_off, gaps) in [(false, vec![]), (true, vec![(None, "revoked")])] {
        let mut city = City::with_ambulance(|_| {});
        city.core("clinic", "hospital");
        city.edge("phone", "clinic");
        let mut doctors = ["hospital", "clinic", "phone"].map(|host| city.open(host, "", VITALS));
        city.publish("amb", "oximeter", 0..10);
        doctors.iter_mut().for_each(|doctor| city.receive(doctor, 10, seconds(5)));
        if is_cut_off {
            city.cut("amb");
            city.publish("amb", "oximeter", 10..20);
        }
        city.must("clinic", Request::Revoke { name: "amb".parse().unwrap() });
        city.run_for(seconds(1));
        city.restart("hospital");
        for doctor in &mut doctors {
            city.consume(doctor, seconds(5));
            assert_eq!((doctor.numbers(), doctor.gaps()), (Vec::from_iter(0..10), gaps.clone()));
        }
    }
}

#[test]
fn revoking_a_connected_edge_gives_a_gap_to_the_circuit_that_is_behind() {
    let mut city = City::with_ambulance(|_| {});
    city.edge("phone", "hospital");
    let (mut present, mut away) = (city.open("hospital", "", VITALS), city.open("phone", "", VITALS));
    city.cut("phone");
    city.publish("amb", "oximeter", 0..10);
    city.receive(&mut present, 10, seconds(5));
    city.must("hospital", Request::Revoke { name: "amb".parse().unwrap() });
    city.heal("phone");
    city.consume(&mut away, seconds(20));
    city.read(&mut present);
    present.assert_whole(0..10);
    assert_eq!(away.gaps(), [(None, "revoked")]);
}

#[test]
fn the_producers_own_provider_enforces_allow_and_a_store_does_not_get_round_it() {
    let mut city = City::with_ambulance(|_| {});
    city.core("insurer", "hospital");
    let mut snooper = city.open("insurer", "", VITALS);
    city.announce("amb", "oximeter", only_for("hospital"));
    let mut doctor = city.open("hospital", "", &format!(r#"<store topic="history">{VITALS}</store>"#));
    city.publish("amb", "oximeter", 0..10);
    city.consume(&mut snooper, seconds(5));
    city.read(&mut doctor);
    doctor.assert_whole(0..10);
    assert_eq!((snooper.numbers(), snooper.gaps()), (vec![], vec![(None, "not allowed")]));

    let waiting = city.open("insurer", "", ANY_VITALS);
    assert!(city.view(&waiting).managed.unwrap().waiting_for[0].contains("`allow`"));
    for input in [VITALS, r#"<producer topic="history"/>"#] {
        assert_eq!(city.try_open("insurer", None, &hcdl("", input)).err().unwrap().kind, ProblemKind::Forbidden);
    }
}

#[test]
fn an_announcement_that_leaves_allow_out_opens_only_later_items() {
    let mut city = City::with_ambulance(|_| {});
    city.core("insurer", "hospital");
    city.announce("amb", "oximeter", only_for("hospital"));
    city.publish("amb", "oximeter", 0..10);
    city.announce("amb", "oximeter", offer("vitals"));
    city.publish("amb", "oximeter", 10..20);
    city.restart("amb");
    city.run_for(seconds(2));

    let mut snooper = city.open("insurer", r#"from="start""#, VITALS);
    let mut doctor = city.open("hospital", r#"from="start""#, &format!(r#"<store topic="history">{VITALS}</store>"#));
    city.consume(&mut snooper, seconds(5));
    city.read(&mut doctor);
    doctor.assert_whole(0..20);
    assert_eq!((snooper.numbers(), snooper.gaps()), (Vec::from_iter(10..20), vec![(None, "not allowed")]));
    let replay = hcdl(r#"from="start""#, r#"<producer topic="history"/>"#);
    assert_eq!(city.try_open("insurer", None, &replay).err().unwrap().kind, ProblemKind::Forbidden);

    city.announce("amb", "oximeter", only_for("insurer"));
    let mut invited = city.open("insurer", r#"from="start""#, VITALS);
    city.consume(&mut invited, seconds(5));
    invited.assert_whole(0..20);
}

#[test]
fn of_two_running_copies_one_is_refused_and_keeps_its_items_for_later() {
    let mut city = City::with_ambulance(|_| {});
    city.core("clinic", "hospital");
    let mut doctor = city.open("hospital", "", VITALS);
    city.publish("amb", "oximeter", 0..10);
    let original = city.host("amb");
    let (settings, disk, secret_key) = (original.settings.clone(), original.disk.backup(), original.secret_key);
    let copy = city.add("copy", settings);
    (copy.disk, copy.secret_key) = (disk, secret_key);
    city.restart("copy");
    city.publish("copy", "oximeter", 20..30);
    city.publish("amb", "oximeter", 10..20);
    city.consume(&mut doctor, seconds(20));
    doctor.assert_whole(0..20);
    assert!(city.status("copy").warnings[0].contains("another running copy"));

    city.kill("amb");
    city.consume(&mut doctor, seconds(20));
    assert_eq!(doctor.numbers(), Vec::from_iter(0..30));
}

#[test]
fn the_network_outlives_its_founder_and_every_core_that_a_member_ever_met() {
    let mut city = City::with_ambulance(|_| {});
    city.core("clinic", "hospital");
    city.cut("amb");
    city.stop("hospital");
    city.core("archive", "clinic");
    city.run_for(seconds(5));
    assert_eq!(city.services("archive", "vitals"), [("amb/oximeter".to_owned(), false)]);

    // The founder returns to find only a core that was admitted while it was away.
    city.kill("clinic");
    city.restart("hospital");
    city.time_until(|city| city.is_connected("hospital", "archive"));
    city.heal("amb");
    city.run_for(seconds(3));
    city.cut_power("hospital");
    city.time_until(|city| city.is_connected("amb", "archive"));
    city.run_for(seconds(1));
    assert_eq!(city.services("archive", "vitals"), [("amb/oximeter".to_owned(), true)]);
}

#[test]
fn the_edges_of_a_revoked_core_leave_it_and_lose_nothing() {
    let mut city = City::with_ambulance(|_| {});
    city.core("clinic", "hospital");
    let mut doctor = city.open("clinic", "", VITALS);
    city.must("clinic", Request::Revoke { name: "hospital".parse().unwrap() });
    city.publish("amb", "oximeter", 0..10);
    city.consume(&mut doctor, seconds(3));
    doctor.assert_whole(0..10);
    assert!(city.is_connected("amb", "clinic") && !city.is_connected("hospital", "amb"));
}

#[test]
fn only_a_core_may_invite_or_revoke() {
    let mut city = City::with_ambulance(|_| {});
    let name = || "hospital".parse().unwrap();
    for request in [Request::Invite { name: name(), role: Role::Edge }, Request::Revoke { name: name() }] {
        assert_eq!(city.ask("amb", request).unwrap_err().kind, ProblemKind::Forbidden);
    }
}

#[test]
fn a_member_whose_disk_fails_at_any_moment_of_its_joining_still_finds_its_core() {
    for delay in (0..60).step_by(2) {
        let mut city = City::with_seed(delay);
        let invited = city.invite("amb", Role::Edge, "hospital");
        city.add("amb", invited);
        city.restart("amb");
        city.run_for(millis(delay));
        city.host("amb").disk.fail_syncs(true);
        city.run_for(seconds(1));
        city.host("amb").disk.fail_syncs(false);
        city.time_until(|city| city.is_connected("amb", "hospital"));
    }
}
