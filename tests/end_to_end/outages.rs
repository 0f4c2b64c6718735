//! Links die and nodes are killed, and the consumer still gets each accepted reading once, in order.

use hourglass_client::Announcement;
use hourglass_client::NoticeKind::{Disconnected, Ended, Joined, Reconnected};
use hourglass_emulation::real::{Direction, Node};

use crate::support::{Provider, Reader, circuit, vitals};

/// A hospital that has had the first hundred of an ambulance's readings.
fn under_way(readings: &[String]) -> (Provider, Provider, Reader) {
    let hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    ambulance.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&hospital, "vitals");
    ambulance.send("monitor", &readings[..100]);
    reader.wait_for_items(100);
    (hospital, ambulance, reader)
}

fn stop_and_start(node: &mut Node) {
    assert_eq!(node.terminate().unwrap().code(), Some(0));
    node.restart().unwrap();
}

#[test]
fn an_ambulance_killed_in_a_tunnel_loses_no_accepted_reading() {
    let readings = vitals(19);
    let (_hospital, mut ambulance, mut reader) = under_way(&readings);
    ambulance.wait_for_backlog(0);

    ambulance.cut();
    ambulance.send("monitor", &readings[100..250]);
    reader.wait_for_notice(Disconnected, "amb/monitor");
    ambulance.send("monitor", &readings[250..300]);
    ambulance.node.kill();
    ambulance.node.restart().unwrap();
    ambulance.send("monitor", &readings[300..]);
    // What was acknowledged just before the kill may be owed again.
    assert!(ambulance.status().unwrap().backlog_items >= 381);
    reader.catch_up();
    assert_eq!(reader.items().count(), 100);

    ambulance.heal();
    reader.assert_whole(&ambulance, "monitor", &readings);
    assert_eq!(reader.notice_kinds(), [Joined, Disconnected, Reconnected, Ended]);
    ambulance.wait_for_backlog(0);
}

fn a_one_way_cut_shows_at_both_ends(direction: Direction) {
    let readings = vitals(25);
    let (hospital, ambulance, mut reader) = under_way(&readings);
    ambulance.links[0].cut_one_way(direction);
    ambulance.send("monitor", &readings[100..]);
    hospital.wait_for_link(&ambulance, false);
    ambulance.wait_for_link(&hospital, false);
    reader.wait_for_notice(Disconnected, "amb/monitor");

    ambulance.heal();
    reader.assert_whole(&ambulance, "monitor", &readings);
    assert_eq!(reader.notice_kinds(), [Joined, Disconnected, Reconnected, Ended]);
}

#[test]
fn losing_only_the_readings_shows_at_both_ends() {
    a_one_way_cut_shows_at_both_ends(Direction::Up);
}

#[test]
fn losing_only_the_acknowledgements_shows_at_both_ends_and_repeats_nothing() {
    a_one_way_cut_shows_at_both_ends(Direction::Down);
}

/// Publishes in small requests while `restart` strikes twice, each time just as readings have begun to arrive.
fn stream_through(ambulance: &Provider, reader: &mut Reader, mut restart: impl FnMut(bool) + Send) {
    let readings = vitals(41);
    for (round, half) in readings.chunks(241).enumerate() {
        ambulance.send("monitor", &half[..20]);
        reader.wait_for_items(round * 241 + 20);
        std::thread::scope(|scope| {
            let mut requests = half[20..].chunks(5);
            for request in requests.by_ref().take(5) {
                ambulance.send("monitor", request);
            }
            scope.spawn(|| restart(round == 0));
            for request in requests {
                ambulance.send("monitor", request);
            }
        });
    }
    reader.assert_whole(ambulance, "monitor", &readings);
    ambulance.wait_for_backlog(0);
}

fn kill_or_stop(node: &mut Node) -> impl FnMut(bool) + Send {
    |kills| if kills { node.restart().unwrap() } else { stop_and_start(node) }
}

#[test]
fn a_circuit_survives_its_manager_being_killed_and_being_stopped() {
    let mut hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    ambulance.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&hospital, "vitals");
    stream_through(&ambulance, &mut reader, kill_or_stop(&mut hospital.node));
}

#[test]
fn a_circuit_survives_its_relay_being_killed_and_being_stopped() {
    let mut relay = Provider::found("relay");
    let ambulance = relay.add_edge("amb");
    let tablet = relay.add_edge("tablet");
    ambulance.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&tablet, "vitals");
    stream_through(&ambulance, &mut reader, kill_or_stop(&mut relay.node));
}

#[test]
fn a_best_effort_circuit_counts_what_it_skipped() {
    let readings = vitals(49);
    let hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    ambulance.offer("monitor", Announcement::new("vitals"));
    hospital.wait_to_find("vitals", &["amb/monitor"]);
    let mut reader =
        Reader::open(&hospital, "live", &circuit(r#"delivery="best-effort""#, r#"<producer topic="vitals"/>"#));
    ambulance.send("monitor", &readings[..100]);
    reader.wait_for_items(100);

    ambulance.cut();
    ambulance.wait_for_link(&hospital, false);
    reader.wait_for_notice(Disconnected, "amb/monitor");
    ambulance.send("monitor", &readings[100..400]);
    ambulance.heal();
    reader.wait_for_notice(Reconnected, "amb/monitor");
    ambulance.send("monitor", &readings[400..]);

    reader.finish(&ambulance, "monitor");
    assert_eq!(reader.assert_accounts_for(&readings), 300);
}

#[test]
fn a_cut_off_edge_runs_local_circuits_and_its_services_are_found_once_it_is_back() {
    let readings = vitals(25);
    let hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge("amb");
    ambulance.cut();
    ambulance.wait_for_link(&hospital, false);

    ambulance.offer("monitor", Announcement::new("vitals"));
    let mut screen = Reader::open(&ambulance, "screen", &circuit("", r#"<producer topic="vitals"/>"#));
    ambulance.send("monitor", &readings);
    screen.wait_for_items(readings.len());
    assert_eq!(screen.payloads(), readings);
    assert!(hospital.services(Some("vitals"), None).unwrap().is_empty());

    ambulance.heal();
    hospital.wait_to_find("vitals", &["amb/monitor"]);
    let mut ward = Reader::open(&hospital, "ward", &circuit(r#"from="start""#, r#"<producer topic="vitals"/>"#));
    ward.assert_whole(&ambulance, "monitor", &readings);
}
