//! The pages on SQL and on tracking.

use super::machine::Machine;
use super::pages::Block;

fn publish(machine: &Machine, temperatures: &[u8]) {
    let rows = String::from_iter(temperatures.iter().map(|temp| format!("7,{temp}\n")));
    machine.write("readings.csv", &format!("mote,temp\n{rows}"));
    machine.run("hourglass publish readings readings.csv");
}

pub fn a_sliding_average_has_a_row_for_each_slide(machine: &Machine, [query]: [Block; 1]) {
    let _node = machine.node("");
    let query = machine.listen(query);
    machine.write("old.csv", "at,mote,temp\n2020-01-01T00:00:00Z,7,20\n2020-01-01T00:00:01Z,7,23\n");
    machine.run("hourglass publish readings old.csv --time-field at");
    assert_eq!(query.wait_for_lines(5), [r#"{"mote":7,"t":21.5}"#; 5]);
    query.stop();
}

pub fn a_tracked_median_follows_the_readings(machine: &Machine, [query]: [Block; 1]) {
    let _node = machine.node("");
    let query = machine.listen(query);
    publish(machine, &[19, 21, 40]);
    query.wait_for_output(r#"{"median":21}"#);
    publish(machine, &[30; 4]);
    query.wait_for_output(r#"{"median":30}"#);
    query.stop();
}
