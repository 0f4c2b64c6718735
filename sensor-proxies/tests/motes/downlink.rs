//! Changing the sampling interval, against frames written out here and against the simulated network.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_sensor_proxies::mote::{MoteSession, Protocol, SimulatedNetwork, Simulation};

use super::vectors::U1;
use super::{Heard, dialogue, frame, hear, hex, message};

const HUNDRED_TICKS: Duration = Duration::from_micros(97_656);

fn data(version: u16, interval: u16) -> Vec<u8> {
    message(
        0x93,
        &[version, interval, 9, 1].iter().chain(&[3700; 10]).flat_map(|word| word.to_be_bytes()).collect::<Vec<_>>(),
    )
}

fn wanting(interval: Duration) -> MoteSession {
    let mut dialogue = dialogue(Protocol::Frames);
    dialogue.opened(Duration::ZERO);
    dialogue.want_interval(Duration::ZERO, Some(interval));
    dialogue
}

/// The version and interval of the order that is sent next, which is then acknowledged.
fn next_order(dialogue: &mut MoteSession) -> Option<(u16, u16)> {
    loop {
        dialogue.advance(dialogue.deadline()?, 0);
        let written = Heard::from(dialogue).written;
        if let Some(packet) = hear(&mut super::dialogue(Protocol::Frames), &written).packets.pop() {
            hear(dialogue, &frame(&[0x43, written[2]]));
            return Some((u16::from_be_bytes([packet[8], packet[9]]), u16::from_be_bytes([packet[10], packet[11]])));
        }
    }
}

#[test]
fn the_order_is_the_frame_that_tinyos_sends_and_waits_for_a_version_to_exceed() {
    let mut dialogue = wanting(HUNDRED_TICKS);
    assert_eq!(dialogue.deadline(), None);
    hear(&mut dialogue, &data(0, 256));
    dialogue.advance(Duration::ZERO, 0);
    assert_eq!(Heard::from(&mut dialogue).written, hex(U1));
}

#[test]
fn an_order_is_repeated_until_it_shows_and_again_for_a_mote_that_restarts() {
    let mut dialogue = wanting(HUNDRED_TICKS);
    hear(&mut dialogue, &[data(7, 256), data(3, 512)].concat());
    assert_eq!([(); 3].map(|()| next_order(&mut dialogue)), [Some((8, 100)); 3], "an ack is not obedience");
    hear(&mut dialogue, &data(8, 100));
    assert_eq!(next_order(&mut dialogue), None);

    hear(&mut dialogue, &data(0, 256));
    assert_eq!([(); 2].map(|()| next_order(&mut dialogue)), [Some((8, 100)), None]);
    hear(&mut dialogue, &data(8, 300));
    assert_eq!(next_order(&mut dialogue), Some((9, 100)), "another host used that version too");
}

#[test]
fn motes_go_back_to_their_own_interval_and_are_then_left_alone() {
    let mut dialogue = wanting(HUNDRED_TICKS);
    hear(&mut dialogue, &[data(0, 256), data(1, 100)].concat());
    dialogue.want_interval(Duration::ZERO, None);
    assert_eq!(next_order(&mut dialogue), Some((2, 256)));
    hear(&mut dialogue, &[data(2, 256), data(3, 50)].concat());
    assert_eq!(next_order(&mut dialogue), None);
}

#[test]
fn motes_that_have_all_restarted_are_taken_as_they_are_now() {
    let mut dialogue = wanting(HUNDRED_TICKS);
    hear(&mut dialogue, &[data(3, 1024), data(4, 100)].concat());
    dialogue.want_interval(Duration::ZERO, None);
    hear(&mut dialogue, &data(5, 1024));
    dialogue.feed(Duration::from_secs(60), &data(0, 256)).unwrap();
    assert_eq!((next_order(&mut dialogue), dialogue.interval()), (None, Some(Duration::from_millis(250))));
}

#[test]
fn of_two_hosts_that_insist_the_one_with_the_longer_interval_gives_way() {
    for (theirs, last_order) in [(50, None), (200, Some((13, 100)))] {
        let mut dialogue = wanting(HUNDRED_TICKS);
        let heard =
            hear(&mut dialogue, &(0..=12).step_by(2).flat_map(|version| data(version, theirs)).collect::<Vec<_>>());
        assert_eq!((heard.items.len(), next_order(&mut dialogue)), (70, last_order));
    }
}

#[test]
fn the_owner_hears_once_why_the_interval_does_not_change() {
    let remarks = |version, acknowledges: bool| {
        let mut dialogue = wanting(HUNDRED_TICKS);
        let mut remarks = Vec::new();
        for second in 0..200 {
            dialogue.feed(Duration::from_secs(second), &data(version, 256)).unwrap();
            dialogue.advance(Duration::from_secs(second), 0);
            let heard = Heard::from(&mut dialogue);
            remarks.extend(heard.remarks.into_iter().filter(|remark| !remark.starts_with("telling")));
            if let Some(sequence) = heard.written.get(2).filter(|_| acknowledges) {
                hear(&mut dialogue, &frame(&[0x43, *sequence]));
            }
        }
        remarks
    };
    assert!(matches!(&remarks(0, true)[..], [root] if root.contains("MultihopOscilloscope root")));
    assert!(matches!(&remarks(0, false)[..], [deaf, _] if deaf.contains("does not acknowledge")));
    assert!(matches!(&remarks(u16::MAX, true)[..], [stuck] if stuck.contains("version 65535")));
}

#[test]
fn every_mote_of_a_lossy_network_comes_to_the_interval_with_one_new_version() {
    for seed in 0..40 {
        let mut network = SimulatedNetwork::new(Simulation { loss: 0.5, seed, ..Simulation::of(8) });
        let mut dialogue = wanting(HUNDRED_TICKS);
        let mut shown = BTreeMap::new();
        let mut now = Duration::ZERO;
        while now < Duration::from_secs(90) {
            now = dialogue.deadline().unwrap_or(Duration::MAX).clamp(now, network.deadline());
            if now == network.deadline() {
                dialogue.feed(now, &network.step()).unwrap();
            }
            dialogue.advance(now, 0);
            let heard = Heard::from(&mut dialogue);
            shown.extend(heard.packets.iter().map(|packet| (packet[4], packet[8..12].to_vec())));
            dialogue.feed(now, &network.feed(now, &heard.written)).unwrap();
        }
        assert!(shown.values().eq([&[0, 1, 0, 100]; 8]), "seed {seed}: {shown:?}");
        assert_eq!((dialogue.deadline(), dialogue.counts().bad), (None, 0));
    }
}
