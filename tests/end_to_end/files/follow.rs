//! `publish --follow`: every whole line arrives once, whatever becomes of the file, the node or the command.

use std::time::{Duration, SystemTime};

use flate2::write::GzEncoder;

use super::*;

const FOLLOW: &[&str] = &["--follow"];

fn rename(desk: &Desk, from: &str, to: &str) {
    fs::rename(desk.path(from), desk.path(to)).unwrap();
}

/// What was written last is only in the copy.
fn copy_and_truncate(desk: &Desk, name: &str, last_words: &str, new_content: &str) {
    desk.save(&format!("{name}.1"), fs::read_to_string(desk.path(name)).unwrap() + last_words);
    desk.save(name, new_content);
}

fn rows(numbers: std::ops::RangeInclusive<u32>) -> Vec<String> {
    numbers.map(|n| format!(r#"{{"n":{n},"v":0}}"#)).collect()
}

#[test]
fn a_table_is_followed_from_before_it_exists_through_each_kind_of_rotation() {
    let desk = Desk::new();
    let mut publish = desk.start("a.log", FOLLOW);
    publish.wait_to_say("to appear");
    desk.append("a.log", "n,v\n");
    publish.wait_to_say("may be a header");
    desk.append("a.log", "1,0\n2,");
    desk.wait_for_items("a.log", 1);
    desk.append("a.log", "0\n");

    rename(&desk, "a.log", "a.log.1");
    desk.append("a.log.1", "3,0\n");
    desk.save("a.log", "n;v\n4;0\n");
    desk.wait_for_items("a.log", 4);
    // It has grown back past where it was read to, and its writer knows of no need for a header.
    copy_and_truncate(&desk, "a.log", "5;0\n", "6;0\n7;0\n8;0\n");
    desk.wait_for_items("a.log", 8);
    fs::remove_file(desk.path("a.log.1")).unwrap();
    desk.save("a.log", "\0\0\0\0\09;0\n");
    desk.wait_for_items("a.log", 9);

    desk.append("a.log", "10;0\n11;");
    let said = publish.signal(Signal::TERM).exits(0);
    assert!(said.contains("was truncated") && said.contains("not whole yet") && said.contains("10 items"), "{said}");
    assert_eq!(desk.payloads("a.log"), rows(1..=10));
    assert!(desk.solo.service("a.log").unwrap().listing.ended);

    desk.append("a.log", "0\n");
    let mut publish = desk.start("a.log", FOLLOW);
    desk.wait_for_items("a.log", 11);
    publish.signal(Signal::INT).exits(0);
    assert_eq!(desk.payloads("a.log"), rows(1..=11));
}

#[test]
fn it_waits_for_its_node_and_a_restart_carries_on_in_the_files_that_were_rotated_meanwhile() {
    let mut desk = Desk::new();
    desk.save("a.csv", "n,v\n1,0\n");
    let publish = desk.start("a.csv", FOLLOW);
    desk.wait_for_items("a.csv", 1);
    assert!(desk.start("a.csv", FOLLOW).exits(1).contains("another publish is following"));
    desk.solo.node.kill();
    desk.append("a.csv", "2,0\n");
    publish.wait_to_say("waiting for the node");
    desk.solo.node.restart().unwrap();
    desk.wait_for_items("a.csv", 2);

    drop(publish);
    desk.append("a.csv", "3,0\n");
    rename(&desk, "a.csv", "yesterday");
    let later = [("a.csv.3.gz", "?"), ("a.csv.2", "n,v\n4,0\n"), ("a.csv.1", "5,0\n"), ("a.csv", "n,v\n6,0\n")];
    for (seconds, (name, content)) in (1..).zip(later) {
        let written = SystemTime::now() + Duration::from_secs(seconds);
        File::open(desk.save(name, content)).unwrap().set_modified(written).unwrap();
    }
    let mut publish = desk.start("a.csv", FOLLOW);
    publish.wait_to_say("carrying on");
    assert!(publish.signal(Signal::TERM).exits(0).contains("a.csv.3.gz may hold lines that were not sent"));
    assert_eq!(desk.payloads("a.csv"), rows(1..=6));

    desk.save("a.csv", "n,v\n7,0\n");
    let mut publish = desk.start("a.csv", FOLLOW);
    desk.wait_for_items("a.csv", 7);
    assert!(publish.signal(Signal::TERM).exits(0).contains("if it had more after line 2, that was not sent"));
    let discarded = desk.discarded();
    assert!(discarded[0].starts_with("a rotated file was not read") && discarded[1] == "the file is gone: 1");
}

#[test]
fn skipped_lines_are_counted_once_across_a_kill() {
    let mut desk = Desk::new();
    desk.save("a.jsonl", "1\n");
    let publish = desk.start("a.jsonl", FOLLOW);
    desk.wait_for_items("a.jsonl", 1);
    desk.solo.node.kill();
    desk.append("a.jsonl", "{oops\n{oops\n2\n{oops\n");
    publish.wait_to_say("waiting for the node");
    drop(publish);
    desk.solo.node.restart().unwrap();
    let publish = desk.start("a.jsonl", FOLLOW);
    wait_for("the count", || desk.discarded(), |it| *it == ["skipped bad lines: 3"]);
    drop(publish);

    let mut publish = desk.start("a.jsonl", FOLLOW);
    publish.wait_to_say("carrying on");
    publish.signal(Signal::TERM).exits(0);
    assert_eq!(desk.discarded(), ["skipped bad lines: 3"]);
}

#[test]
fn lines_that_a_writer_still_adds_to_the_rotated_file_are_sent_once_also_across_a_kill() {
    let desk = Desk::new();
    desk.save("a.csv", "n,v\n1,0\n");
    let publish = desk.start("a.csv", FOLLOW);
    desk.wait_for_items("a.csv", 1);
    rename(&desk, "a.csv", "a.csv.1");
    desk.save("a.csv", "n,v\n2,0\n");
    desk.wait_for_items("a.csv", 2);
    desk.append("a.csv.1", "3,0\n4,");
    desk.wait_for_items("a.csv", 3);
    desk.append("a.csv", "4,0\n");
    desk.wait_for_items("a.csv", 4);
    drop(publish);

    desk.append("a.csv.1", "1\n");
    rename(&desk, "a.csv.1", "a.csv.2");
    rename(&desk, "a.csv", "a.csv.1");
    desk.save("a.csv", "n,v\n5,0\n");
    let mut publish = desk.start("a.csv", FOLLOW);
    desk.wait_for_items("a.csv", 6);
    publish.signal(Signal::TERM).exits(0);
    let expected = [rows(1..=4), vec![r#"{"n":4,"v":1}"#.into()], rows(5..=5)].concat();
    assert_eq!((desk.payloads("a.csv"), desk.discarded()), (expected, vec![]));
}

/// As `logrotate` does with `compress`: the copy keeps the original's time, here to the second.
fn rotate_and_compress(desk: &Desk, name: &str, to: &str, new_content: &str) {
    let written = fs::metadata(desk.path(name)).unwrap().modified().unwrap();
    let seconds = written.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
    let mut packed = GzEncoder::new(File::create(desk.path(to)).unwrap(), Default::default());
    packed.write_all(&fs::read(desk.path(name)).unwrap()).unwrap();
    packed.finish().unwrap().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
    fs::remove_file(desk.path(name)).unwrap();
    File::open(desk.save(name, new_content)).unwrap().set_modified(written + Duration::from_secs(5)).unwrap();
}

#[test]
fn rotated_files_that_were_compressed_are_sent_once_whether_or_not_publish_was_running() {
    let mut desk = Desk::new();
    desk.save("a.csv", "n,v\n1,0\n");
    let publish = desk.start("a.csv", FOLLOW);
    desk.wait_for_items("a.csv", 1);
    drop(publish);
    desk.append("a.csv", "2,0\n");
    rotate_and_compress(&desk, "a.csv", "a.csv-01.gz", "n,v\n3,0\n");
    rotate_and_compress(&desk, "a.csv", "a.csv-02.gz", "n,v\n4,0\n");
    let mut publish = desk.start("a.csv", FOLLOW);
    desk.wait_for_items("a.csv", 4);

    desk.solo.node.kill();
    rotate_and_compress(&desk, "a.csv", "a.csv-03.gz", "n,v\n5,0\n");
    publish.wait_to_say("waiting for the node");
    for (to, content) in [("a.csv-04.gz", "n,v\n6,0\n"), ("a.csv-05.gz", "n,v\n7,0\n")] {
        rotate_and_compress(&desk, "a.csv", to, content);
        // Time for the new file to be opened, so that it is met both as itself and as its copy.
        std::thread::sleep(Duration::from_millis(300));
    }
    desk.solo.node.restart().unwrap();
    desk.wait_for_items("a.csv", 7);
    publish.signal(Signal::TERM).exits(0);
    assert_eq!((desk.payloads("a.csv"), desk.discarded()), (rows(1..=7), vec![]));
}

#[test]
fn a_file_that_is_replaced_before_any_of_it_was_accepted_is_counted_as_lost() {
    let mut desk = Desk::new();
    let publish = desk.start("a.jsonl", FOLLOW);
    publish.wait_to_say("to appear");
    desk.solo.node.kill();
    desk.append("a.jsonl", "1\n2\n");
    publish.wait_to_say("waiting for the node");
    drop(publish);
    desk.save("a.jsonl", "3\n");
    desk.solo.node.restart().unwrap();
    let mut publish = desk.start("a.jsonl", FOLLOW);
    desk.wait_for_items("a.jsonl", 1);
    publish.signal(Signal::TERM).exits(0);
    assert_eq!((desk.payloads("a.jsonl"), desk.discarded()), (vec!["3".into()], vec!["the file is gone: 1".into()]));
}

#[test]
fn a_pipe_that_meets_a_bad_line_sends_the_lines_before_it_and_tells_the_node() {
    let desk = Desk::new();
    let mut publish = command(&["publish", "t", "--format=jsonl", &format!("--api={}", desk.solo.node.api())]);
    let mut publish = Logged::start(publish.stdin(std::process::Stdio::piped()));
    publish.process.stdin.as_ref().unwrap().write_all(b"1\n").unwrap();
    desk.wait_for_items("t", 1);
    publish.process.stdin.as_ref().unwrap().write_all(b"2\n{oops\n3\n").unwrap();
    assert!(publish.exits(2).contains("2 items accepted, the last from line 2"));
    assert_eq!(desk.discarded(), ["gave up on its pipe: 1"]);
}

#[test]
fn a_request_whose_answer_was_lost_with_the_command_is_accepted_once() {
    let mut desk = Desk::new();
    desk.save("a.jsonl", "1\n");
    let publish = desk.start("a.jsonl", FOLLOW);
    desk.wait_for_items("a.jsonl", 1);
    desk.solo.node.kill();
    desk.append("a.jsonl", "2\n3\n");
    publish.wait_to_say("waiting for the node");
    let bookmark = desk.path("state/hourglass/follow").read_dir().unwrap().next().unwrap().unwrap().path();
    let while_asking = fs::read(&bookmark).unwrap();
    desk.solo.node.restart().unwrap();
    desk.wait_for_items("a.jsonl", 3);
    drop(publish);
    fs::write(bookmark, while_asking).unwrap();

    desk.append("a.jsonl", "4\n");
    let mut publish = desk.start("a.jsonl", FOLLOW);
    desk.wait_for_items("a.jsonl", 4);
    publish.signal(Signal::TERM).exits(0);
    assert_eq!(desk.payloads("a.jsonl"), ["1", "2", "3", "4"]);
}

#[test]
fn a_bad_line_is_refused_at_the_start_and_later_is_named_skipped_and_counted() {
    let desk = Desk::new();
    desk.save("a.jsonl", "1\n{oops\n");
    assert!(desk.start("a.jsonl", FOLLOW).exits(2).contains("line 2"));
    desk.save("a.jsonl", "1\n");
    let mut publish = desk.start("a.jsonl", FOLLOW);
    desk.wait_for_items("a.jsonl", 1);
    desk.append("a.jsonl", "{oops\n2\n34");
    rename(&desk, "a.jsonl", "a.jsonl.1");
    desk.save("a.jsonl", "5\n");
    desk.wait_for_items("a.jsonl", 3);
    let said = publish.signal(Signal::INT).exits(2);
    assert!(
        ["line 2, column 2", "line 4: the line has no end", "2 bad lines"].iter().all(|it| said.contains(it)),
        "{said}"
    );
    assert_eq!(desk.payloads("a.jsonl"), ["1", "2", "5"]);

    let mut misnamed = desk.start("b.jsonl", &["--follow", "--time-field", "tiem"]);
    misnamed.wait_to_say("to appear");
    desk.append("b.jsonl", "{\"time\":1}\n");
    assert!(misnamed.exits(2).contains("no time field `tiem`"));
}

#[test]
fn a_file_that_is_fixed_or_saved_again_repeats_nothing() {
    let desk = Desk::new();
    desk.save("a.csv", "n,v\r\n1,0\r\n");
    let mut publish = desk.start("a.csv", FOLLOW);
    desk.wait_for_items("a.csv", 1);
    desk.save("new", "n,v\r\n1,0\r\n2,0\r\n");
    rename(&desk, "new", "a.csv");
    desk.wait_for_items("a.csv", 2);
    desk.append("a.csv", "3,0\r\nv,n\r\n0,4\r\n");
    assert!(publish.exits(2).contains("line 5: this row is a new header"));

    desk.save("a.csv", "n,v\r\n1,0\r\n2,0\r\n3,0\r\n4,0\r\n");
    let mut publish = desk.start("a.csv", FOLLOW);
    desk.wait_for_items("a.csv", 4);
    publish.signal(Signal::TERM).exits(0);
    assert_eq!(desk.payloads("a.csv"), rows(1..=4));
}

#[test]
fn a_truncation_publishes_neither_the_rest_of_a_line_nor_another_sensors_file() {
    let desk = Desk::new();
    desk.save("a-north.csv", "n,v\n99,0\n");
    desk.save("a.csv", "n,v\n");
    let mut publish = desk.start("a.csv", &["--follow", "--format", "csv"]);
    // There is no way to see that the header has been read. If it has not, the test still passes, and only proves less.
    std::thread::sleep(Duration::from_millis(500));
    desk.save("a.csv", "v,n\n");
    std::thread::sleep(Duration::from_millis(300));
    desk.save("a.csv", "n,v\n1,0\n");
    desk.wait_for_items("a.csv", 1);
    copy_and_truncate(&desk, "a.csv", "7", "7,0\n2,0\n");
    desk.wait_for_items("a.csv", 2);
    assert!(publish.signal(Signal::TERM).exits(2).contains("the rest of the line that was cut"));
    assert_eq!(desk.payloads("a.csv"), rows(1..=2));
}
