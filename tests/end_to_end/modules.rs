//! WebAssembly operators, `move` and `drain`, from the command line and over HTTP.

use std::fs;
use std::process::Command;

use hourglass_client::Announcement;

use crate::support::{
    Provider, Reader, circuit, command, example, has_programs, output_of, refusal, stderr_of, stdout_of, wait_for,
};

fn readings(values: impl IntoIterator<Item = u64>) -> Vec<String> {
    values.into_iter().map(|value| format!(r#"{{"note":"spo2","spo2":{value}}}"#)).collect()
}

/// Computed without the module: the mean of each value and the seven before it.
pub fn means(values: &[u64]) -> Vec<String> {
    let mean = |end: usize| {
        let window = &values[end.saturating_sub(8)..end];
        window.iter().sum::<u64>() * 1000 / window.len() as u64
    };
    (1..=values.len()).map(mean).map(|mean| format!(r#"{{"spo2":{}.{:03}}}"#, mean / 1000, mean % 1000)).collect()
}

fn with_ambulance(flags: &[&str]) -> (Provider, Provider) {
    let hospital = Provider::found("hospital");
    let amb = hospital.add_edge_with("amb", &[], flags);
    amb.offer("oximeter", Announcement::new("vitals"));
    hospital.wait_to_find("vitals", &["amb/oximeter"]);
    (hospital, amb)
}

#[test]
fn a_moving_average_is_moved_drained_and_killed_in_mid_stream_and_keeps_its_window() {
    let (hospital, amb) = with_ambulance(&[]);
    let mut spare = hospital.add_core("spare");
    let hash = hospital.add_module(&fs::read(example("wasm/average.wasm")).unwrap()).unwrap();
    let element = format!(r#"<wasm id="average" module="{hash}" config="spo2 8"><producer topic="vitals"/></wasm>"#);
    let mut reader = Reader::open(&hospital, "smooth", &circuit("", &element));
    let values = Vec::from_iter((0..52).map(|n| 80 + n * n % 19));
    let mut quarters = values.chunks(13).map(|values| readings(values.iter().copied()));

    amb.send("oximeter", &quarters.next().unwrap());
    let shown = stdout_of(hospital.run(&["circuits", "smooth"]));
    assert!(shown.contains("as predicted") && shown.contains("amb") && shown.contains("the least delay"), "{shown}");
    let said = stderr_of(hospital.run(&["move", "smooth", "average", "--to", "spare"]), 0);
    assert!(said.contains("average now runs at spare"), "{said}");
    amb.send("oximeter", &quarters.next().unwrap());
    reader.wait_for_items(26);
    spare.node.kill();
    amb.send("oximeter", &quarters.next().unwrap());
    spare.node.restart().unwrap();
    hospital.wait_for_link(&spare, true);

    assert!(stderr_of(amb.run(&["drain", "spare"]), 1).contains("only a core"));
    assert!(stderr_of(hospital.run(&["drain", "spare"]), 0).contains("spare is drained"));
    spare.node.kill();
    amb.send("oximeter", &quarters.next().unwrap());
    reader.wait_for_items(52);
    assert_eq!(reader.payloads(), means(&values));
    assert!(refusal(hospital.move_operator("smooth", "avrage", "amb"), 404).detail.contains("`average`"));
}

#[test]
fn a_drain_that_has_nowhere_to_go_says_so() {
    let hospital = Provider::found("hospital");
    let hash = hospital.add_module(&fs::read(example("wasm/average.wasm")).unwrap()).unwrap();
    let element = format!(r#"<wasm module="{hash}" config="spo2 8"><producer topic="vitals" wait="true"/></wasm>"#);
    hospital.put_circuit("smooth", &circuit("", &element)).unwrap();
    let said = stderr_of(hospital.run(&["drain", "hospital", "--patience", "300ms"]), 1);
    assert!(said.contains("still has 1 operator") && said.contains("smooth"), "{said}");
    let warnings = || hospital.circuit("smooth").unwrap().warnings.join("\n");
    wait_for("the reason", warnings, |warnings| warnings.contains("`hospital` is drained"));
    stderr_of(hospital.run(&["drain", "hospital", "--undo"]), 0);
    wait_for("the warning to go", warnings, String::is_empty);
}

#[test]
fn subscribe_uploads_the_modules_beside_its_file_and_fails_with_a_modules_own_words() {
    let (hospital, amb) = with_ambulance(&["--wasm-from", "none"]);
    amb.send("oximeter", &readings([90, 91, 95]));
    let subscribe = |file: &str| hospital.run(&["subscribe", "--hcdl", file, "--from", "start", "--until", "now"]);
    assert_eq!(stdout_of(subscribe(&example("wasm/average.hcdl"))), means(&[90, 91, 95]).join("\n") + "\n");

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("circuit.xml").display().to_string();
    fs::copy(example("wasm/average.wasm"), folder.path().join("mean.wasm")).unwrap();
    fs::write(folder.path().join("cut.wat"), "(module\n  (func (i32.nonsense)))").unwrap();
    for (attributes, code, cause) in [
        (r#"module="mean.wasm" config="spo2 0""#, 1, "with a window of 1 to 4096"),
        (r#"module="mean.wasm" config="spo2 8" at="amb""#, 1, "--wasm-from"),
        (r#"module="gone.wasm""#, 2, "circuit.xml:1:"),
        (r#"module="cut.wat""#, 2, "`cut.wat`: line 2"),
    ] {
        fs::write(&file, circuit("", &format!(r#"<wasm {attributes}><producer topic="vitals"/></wasm>"#))).unwrap();
        assert!(stderr_of(subscribe(&file), code).contains(cause), "{attributes}");
        assert_eq!(output_of(&mut command(&["check", &file])).status.success(), code == 1, "{attributes}");
    }
    assert!(refusal(hospital.add_module(b"\0asm\x01\0\0\0\xff"), 400).detail.contains("not valid"));
}

#[test]
fn the_example_modules_are_built_from_their_sources() {
    if !has_programs(&["clang", "wasm-ld"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    stdout_of(output_of(Command::new("sh").arg(example("wasm/build")).arg(folder.path())));
    let node = Provider::found("node");
    for (topic, values) in [("first", [90, 80, 97]), ("second", [85, 99, 96])] {
        node.offer(topic, Announcement::new(topic));
        node.send(topic, &readings(values));
    }
    for (name, config, inputs, expected) in [
        ("average", "spo2 2", 1, &["90.000", "85.000", "88.500"][..]),
        ("scale", "spo2 -0.5 44.75", 1, &["-0.250", "4.750", "-3.750"]),
        ("fuse", "spo2 min", 2, &["85.000", "80.000", "96.000"]),
        ("fuse", "spo2 below", 2, &["85.000", "96.000"]),
    ] {
        // Compilers differ, so the two are compared by what they do.
        for file in [folder.path().join(format!("{name}.wasm")), example(&format!("wasm/{name}.wasm")).into()] {
            let hash = node.add_module(&fs::read(file).unwrap()).unwrap();
            let inputs = [r#"<producer topic="first"/>"#, r#"<producer topic="second"/>"#][..inputs].concat();
            let element = format!(r#"<wasm module="{hash}" config="{config}">{inputs}</wasm>"#);
            let id = node.open_circuit(&circuit(r#"from="start""#, &element)).unwrap().id;
            let mut reader = Reader::of(&node, id);
            reader.wait_for_items(expected.len());
            assert_eq!(reader.payloads(), Vec::from_iter(expected.iter().map(|it| format!(r#"{{"spo2":{it}}}"#))));
        }
    }
}
