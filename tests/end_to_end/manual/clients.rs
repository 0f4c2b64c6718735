//! The page on clients. `crate::clients` puts the same programs through faults.

use super::machine::Machine;
use super::pages::Block;
use super::{json, vitals};
use crate::support::binary;

/// Where `cargo test` has put an example in Rust.
pub fn built(example: &str) -> String {
    format!("{}/{example}", binary().with_file_name("examples").display())
}

pub fn the_examples_work_in_each_language(machine: &Machine, [programs, through_operator, archive]: [Block; 3]) {
    machine.substitute("cargo run --example ", &built(""));
    let programs: [&str; 9] = programs.commands();
    for language in 0..3 {
        let [producer, consumer, operator] = [0, 3, 6].map(|group| programs[group + language]);
        let node = machine.node(&format!("--data-dir node-{language}"));
        machine.run(producer);
        let (consumer, operator) = (machine.start(consumer), machine.start(operator));
        let payloads = consumer.wait_for_lines(vitals().len()).into_iter().map(|line| json(line)["data"].clone());
        assert_eq!(Vec::from_iter(payloads), Vec::from_iter(vitals().iter().map(json)));

        machine.wait_until("hourglass services alarms", |listing| listing.contains("operator"));
        let alarms = machine.start(&through_operator);
        assert_eq!(json(&alarms.wait_for_lines(1)[0])["spo2"], 89.0);
        for terminal in [alarms, consumer, operator, node] {
            terminal.kill();
        }
    }

    let _node = machine.node("");
    let [put, hcdl, _copier] = archive.commands();
    assert_eq!(machine.json(format!("{put}\n{hcdl}"))["name"], "archive");
}
