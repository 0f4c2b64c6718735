//! The guide's pages on first steps, two machines, asking questions and getting readings out.

use super::machine::Machine;
use super::pages::Block;
use super::{PUBLISH_VITALS, low_vitals, vitals};

pub fn one_node_publishes_and_filters(machine: &Machine, [start, publish, subscribe]: [Block; 3]) {
    let _node = machine.start(start).finish();
    assert_eq!(publish.text.trim(), PUBLISH_VITALS, "later pages of the guide build on this command");
    machine.run(publish);
    assert_eq!(machine.run(&subscribe), subscribe.shown);
}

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

pub fn a_named_circuit_resumes_an_archive(machine: &Machine, [first_five, the_rest, delete]: [Block; 3]) {
    let _node = machine.node("--name hospital");
    machine.run(PUBLISH_VITALS);
    machine.run(first_five);
    assert_eq!(Vec::from_iter(machine.read("archive.jsonl").lines()), vitals()[..5]);
    machine.run(the_rest);
    assert_eq!(Vec::from_iter(machine.read("archive.jsonl").lines()), vitals());
    machine.run(delete);
    assert!(!machine.run("hourglass circuits").contains("archive"));
}
