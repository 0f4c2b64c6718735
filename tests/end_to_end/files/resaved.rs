//! A followed file that is saved again: its old readings are not sent twice, and its new ones are sent.

use super::*;

const FLAGS: &[&str] = &["--follow"];

/// A row is `N` or `N:VALUE`.
fn table(rows: &str) -> String {
    let row = |row: &str| row.split_once(':').map_or(format!("{row},0\n"), |(n, value)| format!("{n},{value}\n"));
    format!("n,v\n{}", String::from_iter(rows.split_whitespace().map(row)))
}

fn numbers(desk: &Desk) -> String {
    let number = |payload: &String| serde_json::from_str::<Value>(payload).unwrap()["n"].to_string();
    Vec::from_iter(desk.payloads("a.csv").iter().map(number)).join(" ")
}

/// Each version of the file, and how many items there are in all once it has been read.
const VERSIONS: [(&str, u64); 5] =
    [("1 2:9 3 4 5", 5), ("3 4 5 6", 6), ("3 4 5 6 6 6", 8), ("4 5:9 6 6 6 7", 9), ("4 5:9 6 6 6 7:9 8", 10)];

fn follow_through(save: impl Fn(&Desk, &str), restarts: bool) {
    let desk = Desk::new();
    desk.save("a.csv", table("1 2 3 4"));
    let mut publish = desk.start("a.csv", FLAGS);
    desk.wait_for_items("a.csv", 4);
    for (rows, count) in VERSIONS {
        if restarts {
            publish.signal(Signal::TERM).exits(0);
        }
        save(&desk, &table(rows));
        if restarts {
            publish = desk.start("a.csv", FLAGS);
        }
        desk.wait_for_items("a.csv", count);
    }
    let said = publish.signal(Signal::TERM).exits(0);
    assert_eq!(numbers(&desk), "1 2 3 4 5 6 6 6 7 8", "{said}");
    assert!(said.contains("the change to 1 item sent before is not sent"), "{said}");
    assert_eq!(desk.discarded(), [""; 0]);
}

fn in_place(desk: &Desk, content: &str) {
    desk.save("a.csv", content);
}

#[test]
fn in_place_while_it_is_followed_or_not() {
    follow_through(in_place, false);
    follow_through(in_place, true);
}

#[test]
fn by_an_editor_that_renames_and_keeps_a_backup() {
    let save = |desk: &Desk, content: &str| {
        desk.save("new", content);
        fs::rename(desk.path("a.csv"), desk.path("a.csv~")).unwrap();
        fs::rename(desk.path("new"), desk.path("a.csv")).unwrap();
    };
    follow_through(save, false);
    follow_through(save, true);
}

#[test]
fn slowly_so_that_a_part_of_it_is_seen_first() {
    let desk = Desk::new();
    desk.save("a.csv", table("1 2 3 4 5 6"));
    let mut publish = desk.start("a.csv", FLAGS);
    desk.wait_for_items("a.csv", 6);
    desk.save("a.csv", table("2 3"));
    std::thread::sleep(std::time::Duration::from_millis(1500));
    desk.append("a.csv", "4,0\n5,0\n6,0\n7,0\n");
    desk.wait_for_items("a.csv", 7);
    publish.signal(Signal::TERM).exits(0);
    assert_eq!(numbers(&desk), "1 2 3 4 5 6 7");
}

#[test]
fn one_equal_line_or_a_rotation_is_not_the_same_file() {
    let desk = Desk::new();
    desk.save("a.csv", table("1 2 3"));
    let mut publish = desk.start("a.csv", FLAGS);
    desk.wait_for_items("a.csv", 3);
    desk.save("a.csv", table("3 4"));
    desk.wait_for_items("a.csv", 5);
    fs::rename(desk.path("a.csv"), desk.path("a.csv.1")).unwrap();
    desk.save("a.csv", table("3 4 5"));
    desk.wait_for_items("a.csv", 8);
    publish.signal(Signal::TERM).exits(0);
    assert_eq!(numbers(&desk), "1 2 3 3 4 3 4 5");
    assert_eq!(desk.discarded(), ["the file was truncated: 1"]);
}
