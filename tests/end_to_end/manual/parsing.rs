//! What is not run is at least read: by the shell, by the command line's parser, or by `hourglass check`.

use std::fs;
use std::process::Command;

use super::coverage::owed;
use super::pages::{Block, blocks};
use crate::support::{binary, command, example, output_of, stdout_of};

/// `--help` at the end stops a command once all before it has been read.
#[test]
fn every_excepted_command_has_arguments_that_exist() {
    for block in blocks().filter(Block::is_typed) {
        for line in block.lines().filter(|line| !owed(&block).any(|owed| owed == *line)) {
            stdout_of(output_of(Command::new("bash").args(["-nc", line])));
            if line.starts_with("hourglass ") {
                let script = format!("hourglass() {{ \"$0\" \"$@\" --help > /dev/null; }}\n{line}");
                stdout_of(output_of(Command::new("bash").args(["-c", &script]).arg(binary())));
            }
        }
    }
}

/// The files that a block stands for.
fn documents(Block { language, text, .. }: &Block) -> Vec<String> {
    match language.as_str() {
        "xml" if !text.contains("<circuit") => vec![format!("<circuit><consumer>{text}</consumer></circuit>")],
        // A list of queries, one a line.
        "sql" if text.lines().all(|line| line.starts_with("SELECT")) => text.lines().map(String::from).collect(),
        // Only a mote proxy reads these, as it does in the story of `docs/reference/motes.md`.
        "toml" if text.starts_with("[[packet]]") => Vec::new(),
        // Telegraf's.
        "toml" if text.starts_with("[[outputs.") => Vec::new(),
        "xml" | "sql" | "toml" => vec![text.clone()],
        _ => Vec::new(),
    }
}

#[test]
fn every_circuit_query_and_config_passes_check() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(example("wasm/average.wasm"), folder.path().join("average.wasm")).unwrap();
    let mut checked = 0;
    for block in blocks() {
        for text in documents(&block) {
            let file = folder.path().join(format!("example.{}", block.language));
            fs::write(&file, &text).unwrap();
            let output = output_of(command(&["check"]).arg(file));
            assert!(output.status.success(), "{}: {}", block.place, String::from_utf8_lossy(&output.stderr));
            checked += 1;
        }
    }
    assert!(checked > 15, "{checked}");
}
