//! Networks of several cores, which relay for edges and share the registry.

use hourglass_client::Announcement;

use crate::support::{Provider, Reader, vitals, wait_for};

#[test]
fn readings_go_from_edge_to_edge_across_two_cores_while_the_two_are_never_there_together() {
    let readings = vitals(25);
    let east = Provider::found("east");
    let west = east.add_core("west");
    let ambulance = east.add_edge_with("amb", &[&west], &[]);
    let tablet = west.add_edge_with("tablet", &[&east], &[]);
    // Neither may take the other's core for its home.
    ambulance.links[1].cut();
    tablet.links[1].cut();
    ambulance.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&tablet, "vitals");
    ambulance.send("monitor", &readings[..100]);
    reader.wait_for_items(100);

    tablet.cut();
    west.wait_for_link(&tablet, false);
    ambulance.send("monitor", &readings[100..]);
    ambulance.wait_for_backlog(0);
    ambulance.cut();
    tablet.links[0].heal();
    reader.wait_for_items(readings.len());

    ambulance.links[0].heal();
    reader.assert_whole(&ambulance, "monitor", &readings);
    wait_for("word of delivery to come back", || ambulance.status().unwrap(), |status| status.relayed_items == 0);
}

#[test]
fn no_announcement_is_lost_as_cores_come_and_go_the_founder_among_them() {
    // So many first levels that every core is all but sure to be a root of some, and not of others.
    let names: Vec<String> = (10..34).map(|n| format!("topic-{n}")).collect();
    let finds_all = |provider: &Provider| {
        for name in &names {
            provider.wait_to_find(name, &[&format!("absent/{name}"), &format!("present/{name}")]);
        }
    };
    let founder = Provider::found("founder");
    let absent = founder.add_edge("absent");
    let present = founder.add_edge("present");
    for name in &names {
        absent.offer(name, Announcement::new(name));
        present.offer(name, Announcement::new(name));
    }
    finds_all(&founder);
    drop(absent);

    let second = founder.add_core("second");
    let third = second.add_core("third");
    let fourth = third.add_core("fourth");
    [&second, &third, &fourth].into_iter().for_each(finds_all);

    drop(founder);
    [&second, &third, &fourth, &present].into_iter().for_each(finds_all);
    let fifth = fourth.add_core("fifth");
    finds_all(&fifth);
    drop(second);
    [&third, &fourth, &fifth, &present].into_iter().for_each(finds_all);
    wait_for(
        "only the absent edge to be out of reach",
        || fifth.services(Some("#"), None).unwrap(),
        |found| found.len() == 48 && found.iter().all(|it| it.reachable == it.endpoint.starts_with("present/")),
    );
}

#[test]
fn an_edge_whose_core_is_gone_takes_a_new_home_and_its_circuit_goes_on() {
    let readings = vitals(41);
    let founder = Provider::found("founder");
    let hospital = founder.add_core("hospital");
    let ambulance = founder.add_edge("amb");
    ambulance.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&hospital, "vitals");
    ambulance.send("monitor", &readings[..100]);
    reader.wait_for_items(100);
    assert_eq!(ambulance.status().unwrap().home.unwrap(), "founder");

    ambulance.send("monitor", &readings[100..300]);
    drop(founder);
    ambulance.send("monitor", &readings[300..]);
    reader.assert_whole(&ambulance, "monitor", &readings);
    assert_eq!(ambulance.status().unwrap().home.unwrap(), "hospital");
}
