use hourglass_model::Epoch;
use hourglass_model::entry::{Gap, GapReason, NoticeEvent};

use super::*;
use crate::flow::{Ack, Body, Change, FlowMessage, Health, IfFreed, Mark, Refusal, Step};
use crate::testing::{Rig, circuit, flow_spec, provider};

/// The provider `hq`, with one flow open to `van`.
fn connected(rig: &mut Rig) -> (Receivers, FlowId) {
    let mut receivers = Receivers::load(&mut rig.cx).unwrap();
    let (van, spec) = (provider("van"), flow_spec(circuit(1), "van", "hq"));
    let flow = spec.id;
    receivers.add_sink(spec, Target::Consumer, Birth::at(rig.cx.now), true, None, ReceiverProgress::default());
    receivers[flow].save(&mut rig.cx);
    assert_eq!(receivers.next_hop(&mut rig.cx, flow), NextHop::NotNow);
    rig.cx.links.add(&van, rig.cx.now.time);
    receivers.add_peer(&van);
    receivers.set_hop(&van, Some(van.clone()));
    assert_eq!(receivers.next_hop(&mut rig.cx, flow), NextHop::Peer(van.clone(), IfFreed::Gap));
    receivers.open(
        &mut rig.cx,
        flow,
        van,
        IfFreed::Gap,
        OpenOptions { credit: 100, has_sender: false, is_reader_absent: false },
    );
    receivers.check_invariants(&rig.cx);
    (receivers, flow)
}

fn step_to(position: u64) -> Step {
    Step { to: Mark { epoch: Epoch(1), position }, behind: 0, change: Change::Began }
}

fn acknowledge_synced(rig: &mut Rig, receivers: &mut Receivers) -> Vec<Ack> {
    let mut acks = Acks::default();
    for flow in receivers.take_synced(&rig.cx).to_acknowledge {
        receivers.acknowledge(&mut rig.cx, &mut acks, flow, Some(100), true);
    }
    acks.send(&mut rig.cx);
    let acks_of = |event| match event {
        Event::Send { message: FlowMessage(Body::Acks(acks)), .. }
        | Event::DelayableAcks { message: FlowMessage(Body::Acks(acks)), .. } => acks,
        _ => Vec::new(),
    };
    std::iter::from_fn(|| rig.cx.next_event()).flat_map(acks_of).collect()
}

#[test]
fn only_what_is_synced_is_acknowledged_and_a_restart_goes_on_from_there() {
    let mut rig = Rig::new("hq");
    let (mut receivers, flow) = connected(&mut rig);
    receivers.take_step(flow, &step_to(5));
    receivers.write_progress(&mut rig.cx);
    assert_eq!(acknowledge_synced(&mut rig, &mut receivers), []);
    rig.sync();
    receivers.take_step(flow, &step_to(9));
    receivers.write_progress(&mut rig.cx);
    let acks = acknowledge_synced(&mut rig, &mut receivers);
    assert_eq!(Vec::from_iter(acks.iter().map(|ack| ack.delivered.unwrap().mark.position)), [5]);
    assert_eq!(Receivers::load(&mut rig.restart().cx).unwrap()[flow].mark().unwrap().position, 5);
}

#[test]
fn a_sync_acknowledges_nothing_on_an_opening_that_has_been_closed() {
    let mut rig = Rig::new("hq");
    let (mut receivers, flow) = connected(&mut rig);
    receivers.take_step(flow, &step_to(5));
    receivers.write_progress(&mut rig.cx);
    receivers.close(&mut rig.cx, flow, false);
    rig.sync();
    assert_eq!(
        (acknowledge_synced(&mut rig, &mut receivers), receivers.flow_at(&provider("van"), 0)),
        (Vec::new(), None)
    );
    receivers.remove(&mut rig.cx, flow, true);
    receivers.check_invariants(&rig.cx);
    assert!(receivers.routes().origins().is_empty());
}

#[test]
fn each_change_of_presence_and_each_refusal_is_reported_once() {
    let mut rig = Rig::new("hq");
    let (mut receivers, flow) = connected(&mut rig);
    receivers.take_step(flow, &step_to(0));
    let mut due_when = |health| {
        receivers.existing_mut(flow).set_health(health);
        receivers.next_due_notice(&mut rig.cx, flow)
    };
    let presence = |event| Some(DueNotice::Presence(Some(event)));
    assert_eq!([Health::Connected; 2].map(&mut due_when), [presence(NoticeEvent::Joined), None]);
    assert_eq!([Health::Disconnected; 2].map(&mut due_when), [presence(NoticeEvent::Disconnected), None]);
    assert_eq!(due_when(Health::Refused(Refusal::Missing)), Some(DueNotice::Gap(GapReason::Diverged)));
    let gap = Gap::new(None, GapReason::Diverged);
    assert!(receivers.note_gap(&mut rig.cx, flow, gap) && !receivers.note_gap(&mut rig.cx, flow, gap));
    assert_eq!(receivers.next_due_notice(&mut rig.cx, flow), None);
}
