//! The README's walk-through, and the short sections after it.

use super::machine::Machine;
use super::pages::Block;
use super::{PUBLISH_VITALS, json, low_vitals};

pub fn two_machines_deliver_through_an_outage(hospital: &Machine, [found, join, read, publish_again]: [Block; 4]) {
    let ambulance = hospital.neighbour();
    ambulance.substitute("hg1...", &hospital.run(found));
    let joined = ambulance.start(join).finish();
    hospital.wait_until("hourglass services vitals", |listing| listing.contains("amb-7/oximeter"));
    let [services, subscribe] = read.commands();
    assert!(hospital.run(services).contains(r#"company="HMSAmbulance""#));
    let (doctor, low) = (hospital.start(subscribe), low_vitals());
    assert_eq!(doctor.wait_for_lines(low.len()), low);

    hospital.run("ip link set eth0 down");
    let status = ambulance.run(publish_again);
    let backlog = status.lines().find_map(|line| line.strip_prefix("backlog")).unwrap();
    assert!(!backlog.trim().starts_with('0'), "{status}");
    joined.kill();
    let _restarted = ambulance.node("");
    assert_eq!(doctor.wait_for_lines(low.len()), low);
    hospital.run("ip link set eth0 up");
    assert_eq!(doctor.wait_for_lines(2 * low.len()), [&low[..], &low].concat());

    doctor.stop();
    ambulance.run(r#"echo '{"spo2":70}' | hourglass publish vitals --name oximeter -p company=HMSAmbulance"#);
    assert_eq!(hospital.start(subscribe).wait_for_lines(1), [r#"{"spo2":70}"#]);
}

pub fn a_file_a_mote_and_a_device_get_readings_in(machine: &Machine, [ways]: [Block; 1]) {
    let [node, follow, mote] = ways.commands();
    let node = machine.start(node);
    node.wait_for_remark("mqtt 127.0.0.1:1883");
    machine.write("logger.csv", "room;temp\nhall;21,5\n");
    let follow = machine.start(follow);
    assert_eq!(machine.readings("climate", 1), [r#"{"room":"hall","temp":21.5}"#]);
    follow.stop();

    let _motes = super::sensors::plug_in_motes(machine);
    let mote = machine.start(mote);
    assert!(machine.readings("climate", 2).iter().any(|reading| json(reading)["app"] == "oscilloscope"));
    mote.stop();
    machine.run("mosquitto_pub -t door -q 1 -m open");
    assert_eq!(machine.readings("door", 1), ["open"]);
    node.stop();
}

pub fn a_window_and_a_median_are_answered(machine: &Machine, [windows, median]: [Block; 2]) {
    let _node = machine.node("--name hospital");
    machine.run(PUBLISH_VITALS);
    let minima = machine.run(&windows);
    assert_eq!(Vec::from_iter(minima.lines()), [r#"{"_producer":"hospital/oximeter","min":88}"#; 5]);
    let median = machine.start(median);
    median.wait_for_output(r#"{"median":92}"#);
    median.stop();
}

pub fn a_module_keeps_its_memory_through_a_move(hospital: &Machine, [block]: [Block; 1]) {
    let [subscribe, bring_home] = block.commands();
    let ambulance = hospital.neighbour();
    let _core = hospital.node("--name hospital");
    let _edge = ambulance.node(&format!("--join {}", hospital.run("hourglass invite amb-7")));
    ambulance.run("hourglass publish vitals --format jsonl < /dev/null");
    hospital.wait_until("hourglass services vitals", |listing| listing.contains("amb-7/vitals"));
    let smooth = hospital.listen(subscribe);
    // Where it starts depends on the round trips of the moment.
    hospital.run("hourglass move smooth average --to amb-7");
    ambulance.run(r#"echo '{"spo2":80}' | hourglass publish vitals"#);
    smooth.wait_for_lines(1);

    hospital.run(bring_home);
    assert_eq!(super::operators::host_of_smooth(hospital), "hospital");
    ambulance.run(r#"echo '{"spo2":90}' | hourglass publish vitals"#);
    assert_eq!(smooth.wait_for_lines(2), [r#"{"spo2":80.000}"#, r#"{"spo2":85.000}"#]);
    smooth.stop();
}
