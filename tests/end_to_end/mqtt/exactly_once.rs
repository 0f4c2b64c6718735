//! QoS 2, both ways, with the node killed between its steps.

use super::raw::{PUBCOMP, PUBREC, PUBREL};
use super::*;

fn offer(device: &mut Raw, id: u16, payload: &str) {
    device.publish(2, id, "doses", payload);
    assert_eq!(device.answer(PUBREC, id).0, 0);
}

fn release(device: &mut Raw, id: u16) {
    device.step(PUBREL, id);
    device.answer(PUBCOMP, id);
}

#[test]
fn a_message_is_accepted_once_and_its_packet_id_serves_again_wherever_the_node_is_killed() {
    for connect in [Connect::v3("pump").persistent(), Connect::v5("pump").persistent()] {
        let mut node = gateway(&[]);
        let mut crash = || {
            node.node.restart().unwrap();
            connect.to(&node)
        };
        // Every dose reads the same and has the same id, so only the state of the session tells them apart.
        let mut pump = crash();
        offer(&mut pump, 1, "5");
        offer(&mut pump, 1, "5");
        pump = crash();
        assert!(pump.has_session());
        offer(&mut pump, 1, "5");
        release(&mut pump, 1);
        pump = crash();
        release(&mut pump, 1);
        offer(&mut pump, 1, "5");
        pump = crash();
        release(&mut pump, 1);
        offer(&mut pump, 1, "5");
        pump = connect.to(&node);
        offer(&mut pump, 1, "5");
        assert_eq!(node.payloads("doses"), ["5"; 3]);

        // A device that has forgotten its half of the session, and one that begins afresh.
        offer(&mut pump, 1, "6");
        offer(&mut Connect { resumes: false, ..connect.clone() }.to(&node), 1, "6");
        assert_eq!(node.payloads("doses"), ["5", "5", "5", "6", "6"]);
    }
}

#[test]
fn steps_that_are_sent_without_waiting_are_taken_in_order() {
    let node = gateway(&[]);
    let mut pump = Connect::v3("pump").persistent().to(&node);
    let dose = pump.message(2, 1, "doses", "5");
    let release = raw::packet(PUBREL, &[0, 1]);
    pump.send(&[&dose, &dose, &release, &dose, &release].map(Vec::as_slice).concat());
    for kind in [PUBREC, PUBREC, PUBCOMP, PUBREC, PUBCOMP] {
        drop(pump.answer(kind, 1));
    }
    assert_eq!(node.payloads("doses"), ["5"; 2]);
}

#[test]
fn a_subscriber_gets_a_message_under_one_id_and_never_again_once_it_is_released() {
    let mut node = gateway(&[]);
    let connect = Connect::v3("chart").persistent();
    let mut chart = connect.to(&node);
    assert_eq!(chart.subscribe("doses", 2), 2);
    Connect::v3("pump").to(&node).publish_all("doses", &["1", "2", "3"]);
    let [first, second, third] = [(); 3].map(|()| chart.receive());
    for id in [second.id, third.id] {
        chart.step(PUBREC, id);
        chart.answer(PUBREL, id);
    }
    chart.step(PUBCOMP, second.id);

    node.node.restart().unwrap();
    chart = connect.to(&node);
    chart.answer(PUBREL, second.id);
    chart.answer(PUBREL, third.id);
    assert_eq!(chart.receive(), raw::Message { is_again: true, ..first.clone() });
    chart.step(PUBREC, first.id);
    chart.answer(PUBREL, first.id);
    for id in [first.id, second.id, third.id] {
        chart.step(PUBCOMP, id);
    }
    Connect::v3("pump").to(&node).publish_all("doses", &["4"]);
    assert_eq!(chart.receive().text(), "4");
    wait_for("the circuit's acknowledgement", || node.circuits().unwrap()[0].acked_offset, |offset| *offset == 3);
}
