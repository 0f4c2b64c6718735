//! `hourglass emulate`: its output, its exit codes, and one file played both ways.

use std::fs;
use std::process::Output;

use serde_json::Value;

use crate::support::{command, stderr_of, stdout_of};

const WARD: &str = r#"
title = "<b>Ward</b>"
duration = "3s"
provider = [{ name = "hospital" }, { name = "bed" }]
producer = [{ provider = "bed", topic = "vitals", every = "100ms" }]
circuit = [{ provider = "hospital", topic = "vitals" }]

[[link]]
provider = "bed"
latency = "30ms"
outages = [["1s", "2s"]]
"#;

fn emulate(scenario: &str, flags: &[&str]) -> (Output, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("ward.toml"), scenario).unwrap();
    (command(&["emulate", "ward.toml"]).args(flags).current_dir(&folder).output().unwrap(), folder)
}

#[test]
fn one_file_balances_on_the_virtual_network_and_on_real_nodes() {
    for (mode, flags) in [("virtual", &[][..]), ("real", &["--real"])] {
        let (output, folder) = emulate(WARD, &[flags, &["--json", "--report", "out/ward"]].concat());
        let json = stdout_of(output);
        let report: Value = serde_json::from_str(&json).unwrap();
        assert_eq!(
            ["accepted", "delivered", "lost", "duplicated", "reordered"].map(|key| &report[key]),
            [30, 30, 0, 0, 0]
        );
        assert_eq!(report["mode"], mode);
        assert!(
            report["delay"]["median_ms"].as_f64() >= Some(30.0) && report["delay"]["max_ms"].as_f64() > Some(500.0)
        );
        let written = |name| fs::read_to_string(folder.path().join("out/ward").join(name)).unwrap();
        assert_eq!(written("report.json").trim(), json.trim());
        assert!(written("report.html").contains("&lt;b&gt;Ward"));
    }
}

#[test]
fn a_seed_fixes_every_byte() {
    let [first, again, other] = ["7", "7", "8"].map(|seed| stdout_of(emulate(WARD, &["--json", "--seed", seed]).0));
    assert!(first == again && first.replace(r#""seed":7"#, r#""seed":8"#) != other);
}

#[test]
fn a_link_that_cannot_keep_up_unbalances_the_ledger() {
    let choked = WARD.replace(r#""100ms""#, r#""100ms", size = "9kB""#).replace("\"3s\"", "\"3s\"\nsettle = \"2s\"");
    let (output, _) = emulate(&(choked + "bandwidth = '64kbit/s'"), &["--json"]);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &report["balanced"]), (Some(1), &false.into()));
    assert!(report["lost"].as_u64() > Some(10) && report["problems"].to_string().contains("still wait at bed"));
}

#[test]
fn an_invalid_file_gets_its_line_key_and_cause() {
    let power_cut = format!("{WARD}[[fault]]\nprovider = 'bed'\nkind = 'power-cut'\nat = '1s'");
    let cases = [
        (WARD.replace("latency", "latenzy"), &[][..], "ward.toml:10:1", "`latency`"),
        (power_cut, &["--real"], "ward.toml:12:", "without --real"),
    ];
    for (scenario, flags, place, cause) in cases {
        let said = stderr_of(emulate(&scenario, flags).0, 2);
        assert!(said.contains(place) && said.contains(cause), "{said}");
    }
}
