//! Single frames. Those named H were posted to the tinyos-help list, E are from real firmware on an emulated TelosB,
//! U are from TinyOS's own host tools, and N must be rejected.

use std::time::Duration;

use hourglass_sensor_proxies::mote::{Counts, ForwarderError, Layouts, MoteSession, Protocol, Sensor, Source, Taken};
use serde_json::Value;

use super::{Heard, dialogue, frame, hear, hex, message};

const H1: &str = "00 ff ff 00 01 1c 00 93 00 00 01 00 00 01 00 58 0f c6 0f c8 0f c8 0f c8 0f ca 0f c8 0f c9 \
                  0f c9 0f c9 0f ca";
const E1: &str = "7e 45 00 ff ff 00 7d 5e 1c 22 93 00 01 00 64 00 7d 5e 00 0a 0e 7d 5e 0e 7c 0e 84 0e 83 0e \
                  7c 0e 7a 0e 84 0e 7d 5d 0e 85 0e 7b 92 33 7e";
const E4: &str = "7e 45 00 ff ff 00 00 12 00 93 00 00 04 00 00 02 00 00 0e 81 0e 7f 0e 76 0e 80 0e 84 c5 e6 \
                  7e";
const E5: &str = "7e 45 00 01 f4 00 04 1a 22 71 00 00 00 0a 00 04 02 93 00 00 04 00 00 04 00 02 0e 78 0e 80 \
                  0e 83 0e 7c 0e 76 b3 2e 7e";
const E6: &str = "7e 45 00 ff ff 00 00 1c 00 64 32 3a 20 31 32 33 34 35 36 37 38 39 30 0a 00 00 00 00 00 00 \
                  00 00 00 00 00 00 00 00 f3 cc 7e";
pub const U1: &str = "7e 44 26 00 ff ff 00 00 1c 00 93 00 01 00 64 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 \
                      00 00 00 00 00 00 00 00 00 b7 af 7e";
const U2: &str = "55 20 24 00 ff ff 00 01 1c 22 93 00 00 01 00 00 01 00 00 0e 7e 0e 73 0e 82 0e 7e 0e 79 0e \
                  80 0e 76 0e 7f 0e 78 0e 7a";

fn framed(text: &str) -> (Heard, Counts) {
    let mut dialogue = dialogue(Protocol::Frames);
    (hear(&mut dialogue, &hex(text)), dialogue.counts())
}

#[track_caller]
fn assert_readings(heard: &Heard, mote: u64, count: u64, interval: u64, raws: &[u64]) {
    assert_eq!(heard.items.len(), raws.len());
    for ((item, raw), age) in heard.items.iter().zip(raws).zip((1..=raws.len() as u64).rev()) {
        let json: Value = serde_json::from_str(&item.json).unwrap();
        assert_eq!(["mote", "count", "raw"].map(|key| json[key].as_u64().unwrap()), [mote, count, *raw]);
        assert_eq!(item.taken, Taken::Ago(Duration::from_secs(age * interval) / 1024));
    }
}

#[test]
fn each_oscilloscope_reading_is_an_item_dated_back_by_the_interval() {
    let h1 = hear(&mut dialogue(Protocol::Frames), &frame(&hex(&format!("45 {H1}"))));
    assert_eq!(h1.json()[0], r#"{"app":"oscilloscope","mote":1,"count":88,"raw":4038,"voltage":2.9575}"#);
    assert_readings(&h1, 1, 88, 256, &[4038, 4040, 4040, 4040, 4042, 4040, 4041, 4041, 4041, 4042]);
    assert_readings(&framed(E1).0, 126, 10, 100, &[3710, 3708, 3716, 3715, 3708, 3706, 3716, 3709, 3717, 3707]);
    assert_readings(&framed(E4).0, 2, 0, 1024, &[3713, 3711, 3702, 3712, 3716]);
    let u2 = hear(&mut dialogue(Protocol::Forwarder), &hex(U2));
    assert_readings(&u2, 1, 0, 256, &[3710, 3699, 3714, 3710, 3705, 3712, 3702, 3711, 3704, 3706]);
}

#[test]
fn an_overheard_reading_counts_once_however_many_hops_repeat_it() {
    let mut dialogue = dialogue(Protocol::Frames);
    let first = hear(&mut dialogue, &hex(E5));
    assert_readings(&first, 4, 2, 1024, &[3704, 3712, 3715, 3708, 3702]);
    let mut relayed = first.packets[0][8..].to_vec();
    relayed[1] = 1;
    relayed[3] = 20;
    assert_eq!(hear(&mut dialogue, &[hex(E5), message(0x71, &relayed)].concat()).items, []);

    *relayed.last_mut().unwrap() ^= 1;
    assert_eq!(hear(&mut dialogue, &message(0x71, &relayed)).items.len(), 5, "a restarted mote reuses its numbers");
    let other = hear(&mut dialogue, &message(0x71, &hex("00 02 00 0a 00 04 07 ee be ef")));
    assert_eq!(other.json(), [r#"{"app":"ctp","mote":4,"seq":7,"hops":2,"collection":238,"payload":"beef"}"#]);
}

#[test]
fn a_steady_sensor_is_not_taken_to_repeat_itself_when_its_numbers_wrap_or_restart() {
    let mut dialogue = dialogue(Protocol::Frames);
    let mut random = fastrand::Rng::with_seed(1);
    let closed = |sequence: u32| message(0x71, &[0, 0, 0, 10, 0, 4, sequence as u8, 0xee, 1]);
    for sequence in (0..1124).chain(0..100).filter(|_| random.u8(..10) > 0) {
        assert_eq!(hear(&mut dialogue, &closed(sequence).repeat(2)).items.len(), 1, "{sequence}");
    }
    dialogue.feed(Duration::from_secs(60), &(90..100).flat_map(closed).collect::<Vec<_>>()).unwrap();
    assert_eq!(Heard::from(&mut dialogue).items.len(), 10);
}

#[test]
fn the_other_stock_applications_and_tinyos_1_are_read() {
    let old = |to, kind, payload| {
        format!(
            r#"{{"app":"unknown","mote":null,"destination":{to},"source":null,"group":125,"type":{kind},"payload":"{payload}"}}"#
        )
    };
    for (vector, item) in [
        ("7e 45 00 ff ff 00 02 02 22 06 00 01 cd 62 7e", r#"{"app":"radio-count","mote":2,"counter":1}"#),
        (
            "7e 45 00 ff ff 00 03 04 22 07 00 00 0e 81 98 bc 7e",
            r#"{"app":"radio-sense","mote":3,"raw":3713,"voltage":2.7195}"#,
        ),
        (E6, r#"{"app":"printf","mote":0,"text":"2: 1234567890"}"#),
        ("7e 42 ff ff 04 7d 5d 04 01 00 0a 00 82 6e 7e", &old(65535, 4, "01000a00")),
        ("7e 42 7d 5e 00 00 7d 5d 04 01 00 96 00 1c 32 7e", &old(126, 0, "01009600")),
        ("7e 42 06 01 08 14 ff ff 7d 5e 00 14 7d 5d 03 00 00 80 0a 00 ba eb 7e", &old(126, 20, "030000800a00")),
    ] {
        let (heard, counts) = framed(vector);
        assert_eq!((heard.json(), counts), (vec![item], Counts { good: 1, bad: 0 }));
    }
}

#[test]
fn a_wrong_crc_or_length_is_counted_and_gives_nothing() {
    let n1 = "7e 40 09 00 be ef 05 7d 5d 06 01 02 03 04 05 7e";
    let n2 = "7e 45 00 ff ff 00 02 02 22 06 00 01 62 cd 7e";
    let h2 = "7e 44 00 00 ff ff 00 00 02 06 00 00 64 7b 7e";
    for vector in [n1, n2, h2] {
        let (heard, counts) = framed(vector);
        assert_eq!((heard.items, counts), (vec![], Counts { good: 0, bad: 1 }), "{vector}");
        assert_eq!(heard.written, if vector == h2 { frame(&[0x43, 0]) } else { vec![] }, "an ack is for a good CRC");
    }
    let acks_and_scraps = "00 11 7e 43 26 3b 1c 7e 7e 43 7d 5e c6 c7 7e 01 02 7e";
    assert_eq!(framed(acks_and_scraps), (Heard::default(), Counts::default()));
}

#[test]
fn a_packet_that_wants_an_ack_gets_one_each_time_and_counts_once() {
    let u1 = framed(U1).0;
    let e7 = hex("7e 43 26 3b 1c 7e");
    assert_eq!(u1.written, e7);
    assert!(u1.json()[0].starts_with(r#"{"app":"oscilloscope-order","#) && u1.items.len() == 1, "it holds no readings");

    let count = frame(&hex("44 7e 00 ff ff 00 02 02 22 06 00 01"));
    let twice = hear(&mut dialogue(Protocol::Frames), &count.repeat(2));
    assert_eq!((twice.items.len(), twice.written), (1, hex("7e 43 7d 5e c6 c7 7e").repeat(2)));
    let old = hear(&mut dialogue(Protocol::Frames), &frame(&hex("41 05 ff ff 04 7d 01 2a")));
    assert_eq!((old.items.len(), old.written), (1, frame(&[0x40, 5])));
}

#[test]
fn raw_values_become_the_chosen_sensors_units_and_a_failed_read_is_null() {
    for (sensor, raw, fields) in [
        ("temperature", 6495, r#""raw":6495,"temperature":25.35}"#),
        ("Humidity", 650, r#""raw":650,"humidity":21.142}"#),
        ("humidity", 10, r#""raw":10,"humidity":0.0}"#),
        ("light", 100, r#""raw":100,"light":228.88}"#),
        ("solar", 100, r#""raw":100,"solar":28.162}"#),
        ("raw", 100, r#""count":3,"raw":100}"#),
        ("voltage", 0xffff_u16, r#""raw":null,"voltage":null}"#),
    ] {
        let mut dialogue =
            MoteSession::new(Protocol::Frames, crate::TELOSB, sensor.parse().unwrap(), Layouts::default());
        let heard =
            hear(&mut dialogue, &message(0x93, &[&hex("00 00 01 00 00 07 00 03")[..], &raw.to_be_bytes()].concat()));
        assert!(heard.json()[0].ends_with(fields), "{heard:?}");
    }
    assert!("pressure".parse::<Sensor>().unwrap_err().contains("temperature"));
    let failed = hear(&mut dialogue(Protocol::Frames), &message(7, &hex("00 05 0e 81")));
    assert_eq!(failed.json(), [r#"{"app":"radio-sense","mote":9,"raw":null,"voltage":null,"error":5}"#]);
}

#[test]
fn what_is_not_understood_is_kept_in_hex() {
    let bytes = [message(0x93, &[1, 2, 3]), frame(&hex("45 02 aa bb"))].concat();
    let expected = [
        r#"{"app":"unknown","mote":9,"destination":65535,"source":9,"group":34,"type":147,"payload":"010203"}"#,
        r#"{"app":"unknown","mote":null,"dispatch":2,"payload":"aabb"}"#,
    ];
    assert_eq!(hear(&mut dialogue(Protocol::Frames), &bytes).json(), expected);
}

#[test]
fn a_printed_line_spans_packets_but_never_a_lost_one() {
    let mut dialogue = dialogue(Protocol::Frames);
    dialogue.opened(Duration::ZERO);
    let damaged = hex("7e 45 00 00 00 00 7e");
    let bytes =
        [message(0x64, b"a \"b\0\0"), message(0x64, b"\xff\r\nt=1"), damaged, message(0x64, b"5\nend")].concat();
    let texts = |heard: Heard| heard.json().iter().map(|json| json[32..].to_owned()).collect::<Vec<_>>();
    assert_eq!(texts(hear(&mut dialogue, &bytes)), ["\"a \\\"b\u{fffd}\"}", r#""t=1"}"#, r#""5"}"#]);
    dialogue.advance(dialogue.deadline().unwrap(), 0);
    assert_eq!(texts(Heard::from(&mut dialogue)), [r#""end"}"#]);
}

#[test]
fn a_forwarder_is_greeted_and_a_stranger_is_named() {
    for (greeting, outcome) in [
        (&b"U!"[..], Ok(())),
        (b"T!", Err(ForwarderError::Old)),
        (b"HTTP", Err(ForwarderError::Stranger)),
        (b"U \0", Err(ForwarderError::Empty)),
    ] {
        let mut dialogue = dialogue(Protocol::Forwarder);
        dialogue.opened(Duration::ZERO);
        assert_eq!(Heard::from(&mut dialogue).written, b"U ");
        assert_eq!(dialogue.feed(Duration::ZERO, greeting), outcome);
    }
}

#[test]
fn sources_read_as_motecom_does() {
    let serial = |path: &str, baud, platform: &str| Source::Path {
        protocol: Protocol::Frames,
        path: path.into(),
        baud,
        platform: platform.parse().ok(),
    };
    let tcp = |protocol, host: &str, port| Source::Tcp { protocol, host: host.into(), port };
    let by_path = "/dev/serial/by-path/pci-0000:00:14.0-usb-0:2:1.0-port0";
    for (text, source) in [
        ("serial@/dev/ttyUSB0:telosb", serial("/dev/ttyUSB0", 115_200, "telosb")),
        (" serial@COM1:eyesIFX\r", serial("COM1", 57_600, "eyesifx")),
        ("serial@/dev/ttyS0:19200", serial("/dev/ttyS0", 19_200, "")),
        (&format!("serial@{by_path}"), serial(by_path, 115_200, "")),
        (&format!("serial@{by_path}:micaz"), serial(by_path, 57_600, "micaz")),
        ("sf@localhost", Source::default()),
        ("sf@[::1]:9", tcp(Protocol::Forwarder, "::1", 9)),
        ("network@mib600.local", tcp(Protocol::Frames, "mib600.local", 10_002)),
        ("sim@4", Source::Simulated(4)),
    ] {
        assert_eq!(text.parse(), Ok(source));
    }
    for (text, fix) in [
        ("/dev/ttyUSB0", "serial@/dev/ttyUSB0:telosb"),
        ("serial@/dev/ttyUSB0:telsob", "`telsob` is no speed"),
        ("serial@/dev/ttyUSB0:0", "no speed"),
        ("serial@", "name a device"),
        ("sf@localhost:70000", "HOST:PORT"),
        ("sim@0", "1 to 1000"),
    ] {
        assert!(text.parse::<Source>().unwrap_err().to_string().contains(fix), "{text}");
    }
}
