//! The page on the command line.

use super::machine::Machine;
use super::pages::Block;
use super::{PUBLISH_VITALS, json, low_vitals, vitals};

pub fn the_commands_publish_subscribe_query_and_check(machine: &Machine, blocks: [Block; 4]) {
    let [publish, subscribe, query, check] = blocks;
    let _node = machine.node("--name hospital");
    subscribing(machine, subscribe.commands());
    publishing(machine, publish.commands());
    querying(machine, query.commands());
    assert_eq!(machine.run(&check), check.shown);
}

fn subscribing(machine: &Machine, [filtered, to_csv, archive, hcdl]: [&str; 4]) {
    let (filtered, archiver, hcdl) = (machine.listen(filtered), machine.listen(archive), machine.listen(hcdl));
    machine.run(PUBLISH_VITALS);
    assert_eq!(filtered.wait_for_lines(low_vitals().len()), low_vitals());
    hcdl.wait_for_output(r#""notice":"ended""#);
    let items = hcdl.wait_for_lines(1).into_iter().map(json).filter_map(|line| line.get("data").cloned());
    assert_eq!(Vec::from_iter(items), Vec::from_iter(low_vitals().iter().map(json)));
    machine.wait_until("cat vitals.jsonl", |archived| archived.lines().eq(vitals()));
    for terminal in [filtered, archiver, hcdl] {
        terminal.stop();
    }

    machine.run(PUBLISH_VITALS);
    let resumed = machine.start(archive);
    machine.wait_until("cat vitals.jsonl", |archived| archived.lines().eq([vitals(), vitals()].concat()));
    resumed.stop();

    machine.run(r#"echo '{"t":"2026-01-02","bpm":72}' | hourglass publish ward/3 --time-field t"#);
    machine.run(to_csv);
    let table = "_time,_producer,t,bpm\n2026-01-02T00:00:00.000Z,hospital/ward/3,2026-01-02,72\n";
    assert_eq!(machine.read("ward.csv"), table);
}

fn publishing(machine: &Machine, [timed, follow]: [&str; 2]) {
    machine.write("readings.jsonl", "{\"taken\":\"2001-02-03T04:05:06Z\",\"spo2\":97}\n");
    machine.run(timed);
    let line = machine.json("hourglass subscribe vitals --from start --until 2002-01-01 --envelope");
    assert_eq!([&line["producer"], &line["data"]["taken"]], ["hospital/oximeter", "2001-02-03T04:05:06Z"]);

    machine.write("sensor.log", "the door is open\n");
    let follow = machine.start(follow);
    assert_eq!(machine.readings("logs", 1), ["the door is open"]);
    follow.stop();
}

fn querying(machine: &Machine, [live, report]: [&str; 2]) {
    let live = machine.listen(live);
    machine.write("old.csv", "at,mote,temp\n2020-01-01T00:00:00Z,1,20\n2020-01-01T00:00:01Z,1,23\n");
    machine.run("hourglass publish readings old.csv --time-field at");
    live.wait_for_output(r#"{"mote":1,"max":23}"#);
    live.stop();

    machine.write("rooms.csv", "mote,room\n1,hall\n");
    machine.write("report.sql", "SELECT room, temp FROM readings JOIN rooms USING (mote)");
    let report = machine.run(report);
    let ends = report.lines().zip(["room,temp", "hall,20", "hall,23"]).filter(|(row, end)| row.ends_with(end));
    assert_eq!(ends.count(), 3, "{report}");
}
