//! The page on emulation.

use super::json;
use super::machine::Machine;
use super::pages::Block;

pub fn a_scenario_balances_and_is_reported(machine: &Machine, [emulate]: [Block; 1]) {
    let [on_the_virtual_network, _real] = emulate.commands();
    assert!(machine.run(on_the_virtual_network).contains("Balanced."));
    assert_eq!(machine.run("ls out"), "figure.svg\nreport.html\nreport.json\n");
    let report = json(machine.read("out/report.json"));
    assert!(report["accepted"].as_u64() > Some(0) && report["delivered"] == report["accepted"], "{report}");
    // The page's largest example takes too long to play here.
    machine.run("hourglass check examples/boston.toml");
}
