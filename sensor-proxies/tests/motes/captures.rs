//! All that real firmware sent on its serial line, beside what TinyOS's `seriallisten` printed for it.

use hourglass_sensor_proxies::mote::{Counts, Protocol};

use super::{dialogue, hear_in_chunks, hex, shared};

#[test]
fn each_capture_gives_the_packets_that_tinyos_printed_however_it_is_chunked() {
    for (name, apps) in [
        ("oscilloscope-interval-change", &[("oscilloscope", 930)][..]),
        ("radiocount-radiosense", &[("radio-", 125)]),
        ("multihoposcilloscope-root", &[("oscilloscope", 320), ("ctp-debug", 94)]),
        ("multihoposcilloscope-overheard-ctp", &[("oscilloscope", 60), ("ctp-beacon", 35)]),
        ("printf", &[("printf", 24)]),
    ] {
        let Some(bytes) = shared(&format!("tinyos-emulated/{name}.bin")) else { return };
        let printed = String::from_utf8(shared(&format!("tinyos-emulated/{name}.packets.txt")).unwrap()).unwrap();
        let packets: Vec<Vec<u8>> = printed.lines().map(hex).collect();
        for seed in 0..30 {
            let mut dialogue = dialogue(Protocol::Frames);
            let heard = hear_in_chunks(&mut dialogue, &bytes, &mut fastrand::Rng::with_seed(seed));
            assert_eq!(heard.packets, packets, "{name}, seed {seed}");
            assert_eq!(dialogue.counts(), Counts { good: packets.len() as u64, bad: 0 });
            let of = |app| heard.json().iter().filter(|json| json.starts_with(&format!("{{\"app\":\"{app}"))).count();
            assert_eq!(apps.iter().map(|(app, _)| (*app, of(app))).collect::<Vec<_>>(), apps);
            assert_eq!(heard.items.len(), apps.iter().map(|(_, count)| count).sum::<usize>());
        }
    }
}

#[test]
fn each_collect_view_log_gives_the_reports_that_contiki_found() {
    for (name, reports) in [("emulated-4-node-chain.log", 41), ("hardware-sensordata.log", 5)] {
        let Some(bytes) = shared(&format!("collect-view/{name}")) else { return };
        for seed in 0..10 {
            let mut dialogue = dialogue(Protocol::CollectView);
            let heard = hear_in_chunks(&mut dialogue, &bytes, &mut fastrand::Rng::with_seed(seed));
            assert_eq!((heard.items.len() as u64, dialogue.counts()), (reports, Counts { good: reports, bad: 0 }));
            let failed = heard.json().iter().all(|json| json.contains(r#""temperature":null,"humidity":null"#));
            assert_eq!(failed, name.starts_with("emulated"));
        }
    }
}
