//! The manual's commands and examples, taken from its pages as they stand.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{binary, command, example, has_programs, output_of, skip, stdout_of};

/// Waits as a reader would, and makes curl fail on a refusal.
const PRELUDE: &str = r#"
    set -e
    ip link set lo up
    until_true() { until "$@" > /dev/null 2>&1; do command sleep 0.1; done; }
    sleep() { command sleep "$1"; until_true command curl -s 127.0.0.1:16801; }
    curl() { command curl -fsS "$@"; }
"#;

fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let starts = text.split(&format!("```{language}\n")).skip(1).map(String::from).collect::<Vec<_>>();
    starts.iter().map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

fn pages() -> Vec<String> {
    let docs = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")).unwrap();
    let names = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    names.filter(|name| name.ends_with(".md")).chain(["README.md".into()]).collect()
}

/// Gives its stdout. It has the default ports to itself, and whatever it leaves running ends with it.
fn run_on_a_machine_of_its_own(script: &str) -> Option<String> {
    let unshare = || {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]);
        unshare
    };
    has_programs(&["unshare", "nsenter", "ip", "curl", "openssl"]).then_some(())?;
    if !output_of(unshare().arg("true")).status.success() {
        return skip("this system does not let `unshare` make a network");
    }
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(example(""), folder.path().join("examples")).unwrap();
    let path = format!("{}:{}:/usr/sbin", binary().with_file_name("").display(), std::env::var("PATH").unwrap());
    let mut bash = unshare();
    bash.args(["bash", "-c", &format!("{PRELUDE}{script}")]).current_dir(folder.path());
    Some(stdout_of(output_of(bash.env_clear().env("PATH", path).env("HOME", folder.path()))))
}

#[test]
fn the_walk_through_of_two_machines_delivers_both_runs() {
    let steps = blocks("README.md", "sh");
    let [_, _, found, join, read, publish_again, ..] = &steps[..] else { panic!("{steps:?}") };
    let low = fs::read_to_string(example("vitals.jsonl")).unwrap();
    let low = Vec::from_iter(
        low.lines().filter(|line| line.parse::<serde_json::Value>().unwrap()["spo2"].as_f64() < Some(90.0)),
    );
    let (join, once, twice) = (join.replace("hg1...", "$(cat ../invite)"), low.len(), 2 * low.len());
    let script = format!(
        r#"
        mkdir ambulance; ln -s ../examples ambulance/
        unshare --net bash -c 'touch made; exec sleep 600' & far=$!
        until_true test -e made
        ip link add near type veth peer name far netns $far
        ip address add 10.0.0.1/24 dev near; ip link set near up
        at_ambulance() {{ (cd ambulance; nsenter --target $far --net bash -ec "$(declare -f until_true sleep; cat)" >&2); }}
        at_ambulance <<< 'ip link set lo up; ip address add 10.0.0.2/24 dev far; ip link set far up'
        has_lines() {{ [ $(grep -c '^{{' doctor) -ge $1 ]; }}
        {{ {found} }} > invite
        at_ambulance <<'END'
{join}END
        {{ {read} }} > doctor &
        until_true has_lines {once}
        ip link set near down
        at_ambulance <<'END'
{publish_again}END
        has_lines {twice} && exit 1
        ip link set near up
        until_true has_lines {twice}
        grep '^{{' doctor
        "#
    );
    let Some(printed) = run_on_a_machine_of_its_own(&script) else { return };
    assert!(!low.is_empty() && printed.lines().eq(low.repeat(2)), "{printed}");
}

#[test]
fn the_http_page_runs_in_order() {
    let script = format!("hourglass node --name hospital & sleep 0\n{}", blocks("docs/http.md", "sh").concat());
    let Some(printed) = run_on_a_machine_of_its_own(&script) else { return };
    assert!(printed.contains(r#""data":{"spo2":88}"#), "{printed}");
}

#[test]
fn the_sessions_with_tokens_and_tls_run() {
    for (mark, wanted) in [("token create", "oximeter"), ("--tls-cert", "backlog")] {
        let block = blocks("docs/node.md", "sh").into_iter().find(|block| block.contains(mark)).unwrap();
        let Some(printed) = run_on_a_machine_of_its_own(&block) else { return };
        assert!(printed.contains(wanted), "{printed}");
    }
}

/// `--help` at the end stops a command once all before it has been read.
#[test]
fn every_command_has_arguments_that_exist() {
    let folder = tempfile::tempdir().unwrap();
    let blocks = Vec::from_iter(pages().iter().flat_map(|page| blocks(page, "sh")).map(|it| it.replace("\\\n", " ")));
    let lines = Vec::from_iter(blocks.iter().flat_map(|block| block.lines()).filter(|it| it.starts_with("hourglass ")));
    assert!(lines.len() > 40, "{lines:?}");
    for line in lines {
        let script = format!("hourglass() {{ \"$0\" \"$@\" --help > /dev/null; }}\n{}", line.trim_end_matches('&'));
        let output = output_of(Command::new("bash").args(["-c", &script]).arg(binary()).current_dir(folder.path()));
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn every_circuit_query_and_config_passes_check() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(example("wasm/average.wasm"), folder.path().join("average.wasm")).unwrap();
    let mut checked = 0;
    for (page, language) in pages().iter().flat_map(|page| ["xml", "sql", "toml"].map(|language| (page, language))) {
        let whole = |block: String| match language {
            "xml" if !block.contains("<circuit") => vec![format!("<circuit><consumer>{block}</consumer></circuit>")],
            // A list of queries, one a line.
            "sql" if block.lines().all(|line| line.starts_with("SELECT")) => block.lines().map(String::from).collect(),
            // Only a mote proxy reads these.
            "toml" if block.starts_with("[[packet]]") => Vec::new(),
            _ => vec![block],
        };
        for text in blocks(page, language).into_iter().flat_map(whole) {
            let file = folder.path().join(format!("example.{language}"));
            fs::write(&file, &text).unwrap();
            let output = output_of(command(&["check"]).arg(file));
            assert!(output.status.success(), "{page}: {}", String::from_utf8_lossy(&output.stderr));
            checked += 1;
        }
    }
    assert!(checked > 15, "{checked}");
}
