//! What the commands promise a shell: their output, their exit codes, and what they leave on a real node.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Output, Stdio};

use rustix::process::Signal;

use crate::support::{Background, Provider, command, noise, output_of, stderr_of, stdout_of, wait_for};

const ALL_OF_IT: [&str; 6] = ["subscribe", "t", "--from", "start", "--until", "now"];

fn start(provider: &Provider, arguments: &[&str]) -> Background {
    let mut command = command(&[&["--api", &provider.node.api().to_string()], arguments].concat());
    Background::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))
}

fn type_in(process: &mut Background, text: &str) {
    process.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
}

fn publish(provider: &Provider, text: &str, arguments: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    provider.run(&[&["publish", "t", file.path().to_str().unwrap()], arguments].concat())
}

#[test]
fn a_file_with_a_bad_last_line_is_refused_before_anything_is_announced() {
    let node = Provider::found("solo");
    let said = stderr_of(publish(&node, &(noise(3000, 1000).join("\n") + "\n{oops"), &[]), 2);
    assert!(said.contains("line 3001"), "{said}");
    assert!(node.services(Some("t"), None).unwrap().is_empty());
}

#[test]
fn a_table_is_read_alike_from_a_file_with_or_without_a_header_and_over_http() {
    let node = Provider::found("solo");
    let said = stderr_of(publish(&node, "007,21.5\n", &["--format", "csv"]), 2);
    assert!(said.contains("line 1") && said.contains("--columns"), "{said}");
    stdout_of(publish(&node, "007,21.5\n", &["--columns", "id,temp"]));
    stdout_of(publish(&node, "id;temp\r\n007;21,5\r\n", &[]));
    node.post_items("t", "text/csv; charset=windows-1252", b"id,temp\n007,21.5", None).unwrap();
    stderr_of(publish(&node, "id,temp\n1,2\n3\n", &[]), 2);
    let all = stdout_of(node.run(&ALL_OF_IT));
    assert_eq!(all, "{\"id\":\"007\",\"temp\":21.5}\n".repeat(3));
}

#[test]
fn predicates_are_typed_and_choose_producers_while_where_chooses_items() {
    let node = Provider::found("solo");
    stdout_of(publish(&node, "{\"n\":1}\n{\"n\":2.50}\n", &["--name", "a/b", "-p", "zip=007", "-p", "crew=2"]));
    stdout_of(publish(&node, "{\"n\":3}\n", &["-p", "zip=7"]));
    let listed = stdout_of(node.run(&["services", "t", "--where", "crew >= 2", "--json"]));
    assert!(listed.contains(r#"{"crew":2,"zip":"007"}"#), "{listed}");
    let chosen = ["subscribe", "t", "-p", "zip=007", "--where", "n > 1", "--from", "start", "--until", "now"];
    assert_eq!(stdout_of(node.run(&chosen)), "{\"n\":2.50}\n");
}

#[test]
fn a_pipe_and_a_subscriber_carry_on_through_a_kill_of_their_node() {
    let mut node = Provider::found("solo");
    let mut subscriber = start(&node, &["subscribe", "t", "--from", "start", "--count", "3"]);
    let mut printed = BufReader::new(subscriber.stdout.take().unwrap());
    let mut publisher = start(&node, &["publish", "t"]);
    type_in(&mut publisher, "1\n");
    wait_for(
        "the first item to be acknowledged",
        || node.circuits().unwrap(),
        |all| all.iter().any(|one| one.acked_offset == 1),
    );
    node.node.kill();
    type_in(&mut publisher, "2\n3\n");
    node.node.restart().unwrap();

    assert_eq!((publisher.wait_for_exit().code(), subscriber.wait_for_exit().code()), (Some(0), Some(0)));
    let mut text = String::new();
    printed.read_to_string(&mut text).unwrap();
    assert_eq!(text, "1\n2\n3\n");
    assert!(node.service("t").unwrap().listing.ended);
}

#[test]
fn a_full_node_ends_publish_with_the_true_count() {
    let node = Provider::found_with("solo", &["--buffer-limit", "2MB"]);
    let readings = noise(4000, 1000);
    let said = stderr_of(publish(&node, &readings.join("\n"), &[]), 1);
    let mut subscriber = start(&node, &ALL_OF_IT);
    let kept = std::io::read_to_string(subscriber.stdout.take().unwrap()).unwrap();
    let count = kept.lines().count();
    assert!(count > 0 && kept.lines().eq(&readings[..count]));
    assert!(said.contains(&format!("\n{count} items accepted")), "{said}");
}

#[test]
fn a_named_circuit_resumes_at_the_item_after_the_count() {
    let node = Provider::found("solo");
    stdout_of(publish(&node, "1\n2\n3\n4\n", &[]));
    let take = |count| stdout_of(node.run(&["subscribe", "t", "--from", "5m", "--name", "mine", "--count", count]));
    assert_eq!([take("1"), take("2"), take("1")], ["1\n", "2\n3\n", "4\n"]);

    let forgotten = node.run(&["subscribe", "t", "--from", "5m", "--name", "for now", "--count", "1"]);
    let said = String::from_utf8(forgotten.stderr).unwrap();
    assert!(said.contains("keeps collecting for 7d") && said.contains("circuits 'for now' --delete"), "{said}");
    let said = stderr_of(node.run(&["subscribe", "other", "--name", "mine"]), 1);
    assert!(said.contains("hourglass circuits mine --delete"), "{said}");
    stdout_of(node.run(&["circuits", "mine", "--delete"]));
    assert_eq!(take("1"), "1\n");
}

#[test]
fn an_unnamed_circuit_is_deleted_on_a_signal_and_when_stdout_closes() {
    let node = Provider::found("solo");
    // More than a pipe holds, so that the subscriber is stuck in a write when its end comes.
    stdout_of(publish(&node, &noise(1000, 1000).join("\n"), &[]));
    for signal in [Some(Signal::INT), Some(Signal::TERM), None] {
        let mut subscriber = start(&node, &["subscribe", "t", "--from", "start"]);
        let mut printed = BufReader::new(subscriber.stdout.take().unwrap());
        printed.read_line(&mut String::new()).unwrap();
        match signal {
            Some(signal) => subscriber.signal(signal),
            None => drop(printed),
        }
        assert_eq!(subscriber.wait_for_exit().code(), Some(0), "{signal:?}");
        assert!(node.circuits().unwrap().is_empty(), "{signal:?}");
    }
}

#[test]
fn a_range_with_a_producer_out_of_reach_prints_the_rest_names_it_and_exits_1() {
    let hospital = Provider::found("hospital");
    let mut ambulance = hospital.add_edge("amb-7");
    stdout_of(publish(&hospital, "1\n", &[]));
    stdout_of(publish(&ambulance, "2\n", &[]));
    hospital.wait_to_find("t", &["amb-7/t", "hospital/t"]);
    ambulance.node.kill();

    let output = hospital.run(&ALL_OF_IT);
    assert_eq!(output.stdout, b"1\n");
    assert!(stderr_of(output, 1).lines().last().unwrap().contains("amb-7/t"));
}

#[test]
fn check_places_each_error_and_exits_2() {
    let file = tempfile::NamedTempFile::with_suffix(".xml").unwrap();
    let path = file.path().to_str().unwrap();
    std::fs::write(path, "<circuit leese=\"1m\">\n<consumer><producer/></consumer></circuit>").unwrap();
    let said = stderr_of(command(&["check", path]).output().unwrap(), 2);
    assert!(said.contains(&format!("\n{path}:1:10: ")) && said.contains(&format!("\n{path}:2:11: ")), "{said}");
}

#[test]
fn check_tells_a_scenario_from_a_config_and_finds_its_files_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ward.toml");
    let check = |text: &str| {
        std::fs::write(&path, text).unwrap();
        command(&["check", path.to_str().unwrap()]).output().unwrap()
    };
    std::fs::write(folder.path().join("pulse.jsonl"), "{\"hr\":70}\n").unwrap();
    let start = "duration = '1s'\n[[provider]]\nname = 'a'\n[[producer]]\nprovider = 'a'\ntopic = 't'\n";
    let said = String::from_utf8(check(&format!("{start}file = 'pulse.jsonl'")).stdout).unwrap();
    assert!(said.ends_with("ward.toml: a valid scenario: 1 provider, 1 service, 0 circuits\n"), "{said}");
    let said = stderr_of(check(&format!("{start}file = '.'")), 2);
    assert!(said.contains("ward.toml:7:1: `file`") && said.contains("name a regular file"), "{said}");
    assert!(stderr_of(check("retian = '1h'"), 2).contains("line 1: `retian`: there is no such key"));
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = stdout_of(output_of(&mut command(&["completions", "bash"])));
    let ask =
        r#"COMP_WORDS=(hourglass node --tls); COMP_CWORD=2; _hourglass hourglass --tls node; echo "${COMPREPLY[@]}""#;
    let said = stdout_of(output_of(Command::new("bash").arg("-c").arg(format!("{script}\n{ask}"))));
    assert_eq!(said.trim(), "--tls-cert --tls-key");
}
