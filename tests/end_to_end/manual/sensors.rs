//! The pages on the ways in: sensors, files, motes and MQTT.

use super::json;
use super::machine::Machine;
use super::pages::{Block, shown_in};
use super::terminal::Terminal;

/// Puts simulated motes where the pages have `/dev/ttyUSB0`.
fn plug_in_motes(machine: &Machine) -> Terminal<'_> {
    let motes = machine.start("hourglass simulate-motes --interval 20ms --link ttyUSB0");
    motes.wait_for_lines(1);
    machine.substitute("/dev/ttyUSB0", "./ttyUSB0");
    motes
}

pub fn each_way_in_reaches_one_subscriber(
    machine: &Machine,
    [watch, logger, motes, device, webhook, influx, program]: [Block; 7],
) {
    let watch = machine.start(watch);
    watch.wait_for_remark("mqtt 127.0.0.1:1883");
    let (logger, motes) = (machine.start(logger), machine.start(motes));
    for block in [device, webhook, influx] {
        machine.run(block);
    }
    for reading in [r#"{"rssi":-80}"#, r#"{"site":"north","bar":2.5}"#] {
        watch.wait_for_output(reading);
    }
    for _ in 0..2 {
        assert!(machine.run(&program).trim().ends_with(r#"{"accepted":1}"#));
    }
    for reading in [r#"{"time":"2026-12-25 08:00:00","temp":21.5}"#, "temperature", r#"{"bpm":72}"#, r#"{"kg":71.4}"#] {
        watch.wait_for_output(reading);
    }
    assert_eq!(machine.readings("weight", 1).len(), 1);
    logger.stop();
    motes.stop();
    watch.stop();
}

pub fn files_are_resolved_followed_and_replayed(machine: &Machine, [senml, follow, replay]: [Block; 3]) {
    let _node = machine.node("");
    assert_eq!(machine.run(&senml), senml.shown);

    machine.write("logger.csv", "time,temp\n25.12.2026 08:00,21.5\n");
    let follow = machine.start(follow);
    machine.readings("climate", 1);
    machine.run("echo '25.12.2026 08:01,22' >> logger.csv");
    let rows = [r#"{"time":"2026-12-25T08:00:00Z","temp":21.5}"#, r#"{"time":"2026-12-25T08:01:00Z","temp":22}"#];
    assert_eq!(machine.readings("climate", 2), rows);
    follow.stop();

    // The whole recording would take 48 s.
    machine.run("sed -i '6,$d' examples/vitals/bidmc_25_Numerics.csv");
    machine.run(replay);
    let seconds = machine.readings("vitals", 4).into_iter().map(|reading| json(reading)["Time [s]"].clone());
    assert_eq!(Vec::from_iter(seconds), [0, 1, 2, 3]);
}

pub fn motes_are_read_and_told_their_interval(machine: &Machine, [proxies, subscribe, simulate]: [Block; 3]) {
    let _node = machine.node("");
    let [real, simulated] = proxies.commands();
    let _motes = plug_in_motes(machine);
    let (real, simulated) = (machine.start(real), machine.start(simulated));

    machine.substitute("/tmp/telosb", "$HOME/telosb");
    let simulator = machine.start(&simulate);
    let source = simulator.wait_for_lines(1).concat();
    assert_eq!(source.replace(machine.run("pwd").trim(), "/tmp"), simulate.shown.trim());
    machine.write("packets.toml", &shown_in("docs/reference/motes.md#your-own-packets", "toml"));
    let with_packets = machine.start(format!("hourglass mote {source} --topic roof --packets packets.toml"));

    assert!(json(&machine.readings("greenhouse", 1)[0])["temperature"].is_number());
    let subscribe = machine.listen(subscribe);
    let asked = |service: &str| json(service)["interval_ms"] == 500;
    machine.wait_until("curl 127.0.0.1:16801/v1/services/greenhouse", asked);
    assert_eq!(machine.json("hourglass services greenhouse --json")[0]["predicates"]["site"], "roof");

    let keys = |item: &str| Vec::from_iter(json(item).as_object().unwrap().keys().cloned());
    assert_eq!(keys(&machine.readings("demo", 1)[0]), keys(&shown_in("docs/reference/motes.md#items", "json")));
    machine.readings("roof", 1);
    for terminal in [subscribe, real, simulated, with_packets, simulator] {
        terminal.stop();
    }
}

pub fn mosquittos_clients_publish_and_subscribe(machine: &Machine, [listen, publish, reject]: [Block; 3]) {
    let subscriber = machine.start(listen);
    subscriber.wait_for_remark("is ready");
    machine.wait_until("hourglass circuits", |listing| listing.contains("running"));
    assert_eq!(machine.run(publish), "{\"bpm\":72}\n");
    assert_eq!(subscriber.wait_for_lines(1), [r#"ward/3/pulse {"bpm":72}"#]);
    assert!(include_str!("../../../docs/reference/mqtt.md").contains(&format!("```json\n{}```", machine.run(reject))));
}
