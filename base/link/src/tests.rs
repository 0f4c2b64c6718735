//! Two links joined by a wire with a delay and a speed, on a clock of whole milliseconds.

use super::*;

struct Wire {
    ends: [Link; 2],
    /// What is on its way to each end, and when it arrives.
    travelling: [VecDeque<(Time, Vec<u8>)>; 2],
    free_at: [Time; 2],
    dead_towards: [bool; 2],
    arrived: [Vec<(Time, Bytes)>; 2],
    failed: [Option<Time>; 2],
    bytes: usize,
    packets: [usize; 2],
    delay: Duration,
    bytes_a_second: u64,
    now: Time,
}

impl Wire {
    fn new(delay_ms: u64, bytes_a_second: u64) -> Wire {
        let link = |is_dialer| {
            let mut link = Link::new(Time::ZERO, LinkStart { is_dialer, failed_recently: false });
            link.admit(Vec::new());
            link
        };
        Wire {
            ends: [link(true), link(false)],
            travelling: Default::default(),
            free_at: Default::default(),
            dead_towards: [false; 2],
            arrived: Default::default(),
            failed: [None; 2],
            bytes: 0,
            packets: [0; 2],
            delay: Duration::from_millis(delay_ms),
            bytes_a_second,
            now: Time::ZERO,
        }
    }

    fn run(&mut self, milliseconds: u64) {
        for _ in 0..milliseconds {
            self.now = self.now + Duration::from_millis(1);
            for end in 0..2 {
                self.step(end);
            }
        }
    }

    /// `from` sends a reading at each `gap`, and the other end a receipt for each.
    fn trickle(&mut self, from: usize, gap_ms: u64, for_ms: u64) {
        for elapsed in 0..for_ms {
            if elapsed % gap_ms == 0 {
                self.ends[from].send(Lane::Normal, Bytes::from_static(b"a reading"));
            }
            let before = self.arrived[1 - from].len();
            self.run(1);
            for _ in before..self.arrived[1 - from].len() {
                self.ends[1 - from].send_receipt(Lane::Control, Bytes::from_static(b"receipt"));
            }
        }
    }

    fn step(&mut self, end: usize) {
        if self.failed[end].is_some() {
            return;
        }
        while self.travelling[end].front().is_some_and(|(arrival, _)| *arrival <= self.now) {
            self.ends[end].receive(&self.travelling[end].pop_front().unwrap().1);
            while let Some(message) = self.ends[end].next_message(self.now).unwrap() {
                self.arrived[end].push((self.now, message));
            }
        }
        let outcome = self.ends[end].transmit(self.now);
        let other = 1 - end;
        self.failed[end] = outcome.is_err().then_some(self.now);
        // As with an encrypted record, none of a piece can be read until all of it has arrived.
        let pieces = outcome.unwrap_or_default();
        self.bytes += pieces.concat().len();
        self.packets[end] += pieces.len();
        for packet in pieces.iter().filter(|_| !self.dead_towards[other]) {
            let sending = Duration::from_micros(packet.len() as u64 * 1_000_000 / self.bytes_a_second);
            self.free_at[other] = self.free_at[other].max(self.now) + sending;
            self.travelling[other].push_back((self.free_at[other] + self.delay, packet.to_vec()));
        }
    }
}

fn noise(length: usize, seed: u64) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

#[test]
fn a_cut_in_one_direction_shows_at_both_ends_within_five_seconds() {
    for (towards, idle_ms) in (0..2).flat_map(|end| (0..2500).step_by(250).map(move |ms| (end, 5000 + ms))) {
        let mut wire = Wire::new(1, 100_000_000);
        wire.run(idle_ms);
        assert_eq!(wire.failed, [None; 2]);
        wire.dead_towards[towards] = true;
        wire.run(5000);
        assert!(wire.failed.iter().all(Option::is_some), "cut towards {towards} after {idle_ms} ms");
    }
}

#[test]
fn a_cut_shows_as_soon_whatever_trickles_whichever_way() {
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut wire = Wire::new(1, 100_000_000);
        let from = random.usize(..2);
        let towards = random.usize(..2);
        let gap = random.u64(20..4000);
        wire.trickle(from, gap, random.u64(4000..9000));
        assert_eq!(wire.failed, [None; 2], "seed {seed}");
        wire.dead_towards[towards] = true;
        wire.run(random.u64(..200));
        wire.trickle(from, gap, 4800);
        assert!(wire.failed.iter().all(Option::is_some), "seed {seed}");
    }
}

#[test]
fn an_idle_link_has_one_exchange_an_interval_and_a_trickle_shares_its_receipts() {
    for delay_ms in [1, 150] {
        let mut wire = Wire::new(delay_ms, 100_000_000);
        wire.run(10_000);
        wire.packets = [0; 2];
        wire.run(60_000);
        assert!(wire.packets.iter().all(|packets| (20..=27).contains(packets)), "{:?}", wire.packets);

        wire.packets = [0; 2];
        wire.trickle(0, 250, 25_000);
        assert!(wire.packets[0] <= 103 && wire.packets[1] <= 37, "{:?}", wire.packets);
        wire.run(1000);
        assert_eq!((wire.arrived[0].len(), wire.failed), (100, [None; 2]));
    }
}

#[test]
fn an_alert_passes_a_backlog_on_a_slow_link_that_stays_up() {
    let mut wire = Wire::new(150, 32_000);
    wire.ends[0].send(Lane::Bulk, noise(1 << 20, 1));
    wire.run(10_000);
    let sent = wire.now;
    wire.ends[0].send(Lane::Alert, Bytes::from_static(b"spo2 81"));
    wire.run(27_000);

    assert_eq!(wire.failed, [None; 2]);
    let [(alert_at, alert), (_, backlog)] = &wire.arrived[1][..] else { panic!("the link was not kept busy") };
    assert_eq!((&alert[..], backlog), (&b"spo2 81"[..], &noise(1 << 20, 1)));
    assert!(alert_at.since(sent) < Duration::from_secs(1), "the alert took {:?}", alert_at.since(sent));
}

#[test]
fn a_link_stays_up_under_a_backlog_when_it_is_very_slow_or_suddenly_slows() {
    for (delay_ms, first, then) in [(300, 1200, 1200), (10, 1200, 1200), (10, 2_000_000, 32_000)] {
        let mut wire = Wire::new(delay_ms, first);
        wire.ends[0].send(Lane::Control, noise(400, 1));
        wire.ends[1].send(Lane::Control, noise(400, 2));
        wire.run(2000);
        for seed in 0..100 {
            wire.ends[0].send(Lane::Normal, noise(60_000, seed));
        }
        wire.run(1000);
        wire.bytes_a_second = then;
        wire.run(60_000);
        assert_eq!(wire.failed, [None; 2], "{first} and then {then} bytes a second");
        assert!(wire.arrived[1].len() > 1);
    }
}

#[test]
fn a_cut_towards_the_sender_of_a_backlog_still_shows_at_both_ends_within_five_seconds() {
    let mut wire = Wire::new(1, 2_000_000);
    for seed in 0..200 {
        wire.ends[0].send(Lane::Normal, noise(60_000, seed));
    }
    wire.run(2000);
    wire.dead_towards[0] = true;
    wire.run(5000);
    assert!(wire.failed.iter().all(Option::is_some));
}

#[test]
fn a_link_that_keeps_stalling_is_given_longer_and_one_that_was_only_cut_briefly_is_not() {
    for (stalls, survives) in [(3, false), (10, true)] {
        let mut wire = Wire::new(10, 32_000);
        wire.ends[0].send(Lane::Normal, noise(1 << 20, 1));
        for milliseconds in std::iter::repeat_n(1000, stalls).chain([4000]) {
            wire.run(1000);
            let stall = Duration::from_millis(milliseconds);
            for (arrival, _) in wire.travelling[1].iter_mut() {
                *arrival = *arrival + stall;
            }
            wire.free_at[1] = wire.free_at[1] + stall;
            wire.run(milliseconds);
        }
        wire.run(1000);
        assert_eq!(wire.failed[0].is_none(), survives, "after {stalls} stalls");
    }
}

#[test]
fn a_message_resumes_where_the_last_link_left_it_only_if_its_bytes_are_the_same() {
    let first = noise(100_000, 1);
    let renumbered = Bytes::from([b"a longer head", &first[11..], b"and a tail"].concat());
    let mut altered = first.to_vec();
    altered[40_000] ^= 1;
    for (again, most_bytes) in [(first.clone(), 40_000), (renumbered, 40_000), (altered.into(), 110_000)] {
        let mut dead = Wire::new(1, 100_000);
        dead.ends[0].send(Lane::Normal, first.clone());
        dead.run(700);
        let mut wire = Wire::new(1, 100_000);
        wire.ends[1].admit(dead.ends[1].take_partial_messages());
        wire.ends[1].send(Lane::Control, Bytes::from_static(b"open"));
        wire.run(10);
        wire.ends[0].send(Lane::Normal, again.clone());
        wire.run(1500);
        assert!(wire.arrived[1][0].1 == again && wire.bytes < most_bytes, "{} bytes", wire.bytes);
    }
}

#[test]
fn small_messages_share_a_compression_context() {
    let mut wire = Wire::new(1, 100_000_000);
    let reading = |n| format!(r#"{{"reading":{n},"mote_id":1,"indoor":0,"humidity":43.82,"temperature":30.21}}"#);
    for n in 0..100 {
        wire.ends[0].send(Lane::Normal, reading(n).into());
        wire.run(250);
    }
    assert_eq!(wire.arrived[1].len(), 100);
    assert!(wire.bytes < 100 * reading(0).len() / 2, "{} bytes", wire.bytes);
}

#[test]
fn heartbeats_are_closer_after_a_failure_and_relax_while_the_link_holds() {
    let Link { heartbeats, pacer, .. } = Link::new(Time::ZERO, LinkStart { is_dialer: true, failed_recently: true });
    assert_eq!(heartbeats.interval(Time::ZERO, &pacer), heartbeats::INTERVAL_AFTER_FAILURE);
    assert_eq!(heartbeats.interval(Time::ZERO + Duration::from_secs(60), &pacer), heartbeats::STEADY_INTERVAL);
}

#[test]
fn the_first_bytes_are_as_documented_and_another_version_is_named() {
    let mut link = Link::new(Time::ZERO, LinkStart::default());
    link.send(Lane::Alert, Bytes::from_static(b"hi"));
    let out = link.transmit(Time::from_micros(3)).unwrap().concat();
    assert_eq!(out, [1, 1, b'H', b'G', 4, 1, 0, 0, 6, 7, 2, 0, 0, 9, 2, b'h', b'i']);

    link.receive(&[3, 2, b'H', b'G']);
    assert_eq!(link.next_message(Time::ZERO), Err(LinkError::Version { oldest: 2, newest: 3, ours: 1 }));
}

#[test]
fn corrupt_bytes_give_an_error_or_a_wait_and_never_a_panic() {
    let mut sender = Link::new(Time::ZERO, LinkStart::default());
    sender.send(Lane::Normal, "pulse 72 ".repeat(300).into());
    sender.send(Lane::Bulk, noise(300, 2));
    let good = sender.transmit(Time::ZERO).unwrap().concat();

    let mut refused = 0;
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = good.clone();
        bytes[random.usize(..60)] = random.u8(..);
        let mut link = Link::new(Time::ZERO, LinkStart::default());
        link.receive(&bytes);
        let outcome =
            std::iter::repeat_with(|| link.next_message(Time::ZERO)).find(|next| !matches!(next, Ok(Some(_))));
        refused += usize::from(outcome.is_some_and(|outcome| outcome.is_err()));
    }
    assert!(refused > 500, "only {refused} were refused");
}

/// One direction of a real link, before encryption.
#[test]
fn frames_of_the_first_format_give_the_messages_that_were_sent() {
    let mut reader = FrameReader::default();
    let mut inbound = Inbound::new(MEMBER_MESSAGE_BYTES);
    let mut remnants = Remnants::default();
    reader.push(include_bytes!("../fixtures/link-1.bin"));
    while let Some((frame, _)) = reader.next().unwrap() {
        if let Payload::Fragments(fragments) = frame.payload {
            inbound.push(fragments, &mut remnants).unwrap();
        }
    }
    let messages = Vec::from_iter(std::iter::from_fn(|| inbound.pop()));
    assert_eq!((messages.len(), crc32fast::hash(&messages.concat())), (24, 0x9a13_6452));
}
