//! The pages on modules and on placement.

use serde_json::Value;

use super::machine::Machine;
use super::pages::Block;
use super::{PUBLISH_VITALS, vitals};

/// The mean of the last eight of [`vitals`].
const LAST_AVERAGE: &str = r#"{"spo2":91.625}"#;

pub fn host_of_smooth(manager: &Machine) -> Value {
    manager.json("hourglass circuits smooth --json")["operators"][0]["provider"].clone()
}

pub fn a_module_is_built_and_run(machine: &Machine, [subscribe, build]: [Block; 2]) {
    machine.run("rm examples/wasm/average.wasm");
    machine.run(build);
    let _node = machine.node("");
    machine.run(PUBLISH_VITALS);
    let averages = machine.start(subscribe);
    assert_eq!(averages.wait_for_lines(vitals().len()).last().unwrap(), LAST_AVERAGE);
    averages.stop();
}

pub fn a_module_is_moved_and_its_host_drained(machine: &Machine, [send_away, drain]: [Block; 2]) {
    let _manager = machine.node("--name hospital");
    let invite = machine.run("hourglass invite core-2 --core");
    let _host = machine.node(&format!("--data-dir core-2 --listen 127.0.0.1:0 --api 127.0.0.1:0 --join {invite}"));
    machine.wait_until("hourglass status --json", |status| status.contains(r#""connected":true"#));
    let smooth = machine.listen("hourglass subscribe --hcdl examples/wasm/average.hcdl --name smooth");
    machine.run(send_away);
    assert_eq!(host_of_smooth(machine), "core-2");
    machine.run(PUBLISH_VITALS);
    assert_eq!(smooth.wait_for_lines(vitals().len()).last().unwrap(), LAST_AVERAGE);

    let [drain, undo] = drain.commands();
    machine.run(drain);
    assert_eq!(host_of_smooth(machine), "hospital");
    machine.run(undo);
}
