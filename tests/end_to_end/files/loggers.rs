//! What real loggers write. Each folder in `fixtures/inputs` has a file, the flags for it, and the items that it must give.

use std::process::Stdio;

use hourglass_model::Timestamp;

use super::*;
use crate::support::output_of;

struct Case {
    name: String,
    file_name: String,
    content: Vec<u8>,
    flags: Vec<String>,
    expected: Vec<Value>,
}

fn cases() -> Vec<Case> {
    let paths = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let name_of = |path: &Path| path.file_name().unwrap().to_str().unwrap().to_owned();
    let case = |folder: PathBuf| {
        let args = fs::read_to_string(folder.join("args")).ok()?;
        let quoted = args.split('\'').enumerate();
        let flags =
            quoted.flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
        let file = paths(&folder).find(|path| !["args", "expected.jsonl"].contains(&&*name_of(path))).unwrap();
        let expected = fs::read_to_string(folder.join("expected.jsonl")).unwrap();
        Some(Case {
            name: name_of(&folder),
            file_name: name_of(&file),
            content: fs::read(file).unwrap(),
            flags: flags.map(str::to_owned).collect(),
            expected: expected.lines().map(|line| serde_json::from_str(line).unwrap()).collect(),
        })
    };
    let cases = Vec::from_iter(paths(&input("")).filter_map(case));
    assert_eq!(cases.len(), 11);
    cases
}

impl Case {
    fn flags(&self) -> Vec<&str> {
        self.flags.iter().map(String::as_str).collect()
    }

    /// An item may have more fields than are expected, and a time of null is that of acceptance.
    #[track_caller]
    fn check(&self, desk: &Desk, producer: &str) {
        let items = desk.items(producer);
        assert_eq!(items.len(), self.expected.len(), "{producer}: {items:?}");
        for ((time, payload), wanted) in items.iter().zip(&self.expected) {
            let data: Value = serde_json::from_str(payload).unwrap();
            let has = |(key, value): (&String, &Value)| {
                data[key] == *value || (value.is_number() && data[key].as_f64() == value.as_f64())
            };
            assert!(wanted["data"].as_object().unwrap().iter().all(has), "{producer}: {payload}, not {wanted}");
            if let Some(wanted) = wanted["time"].as_str() {
                assert_eq!(time.parse::<Timestamp>(), wanted.parse(), "{producer}");
            }
        }
    }
}

#[test]
fn each_logger_file_is_read_rightly_whole_gzipped_and_over_http() {
    let desk = Desk::new();
    for case in cases() {
        let plain = format!("{}-{}", case.name, case.file_name);
        stderr_of(desk.publish(&plain, &case.content, &case.flags()), 0);
        case.check(&desk, &plain);
        let packed = format!("{plain}.gz");
        stderr_of(desk.publish(&packed, gzip(&case.content), &case.flags()), 0);
        case.check(&desk, &packed);

        let parameters = case.flags.chunks(2).map(|pair| format!("&{}={}", &pair[0][2..], pair[1].replace(' ', "%20")));
        let path = format!("/v1/topics/{}?event=up{}", case.name, String::from_iter(parameters));
        let headers = [("Content-Type", "text/csv"), ("Content-Encoding", "gzip")];
        let (status, answer) = desk.post(&path, &headers, &gzip(&case.content));
        assert_eq!(status, 200, "{}: {answer}", case.name);
        case.check(&desk, &case.name);
    }
    for producer in ["toa5", "toa5-logger.dat"] {
        assert_eq!(desk.solo.service(producer).unwrap().listing.units["AirT_Avg"], "Deg C");
    }
    assert_eq!(desk.discarded(), ["skipped zero bytes: 1"; 3]);
}

#[test]
fn each_logger_file_is_read_rightly_as_it_grows() {
    let desk = Desk::new();
    let cases = cases();
    let name = |case: &Case| format!("{}-{}", case.name, case.file_name);
    let mut followers =
        Vec::from_iter(cases.iter().map(|case| desk.start(&name(case), &[&["--follow"], &case.flags()[..]].concat())));
    let line = |case: &Case, at: usize| case.content.split_inclusive(|byte| *byte == b'\n').nth(at).map(<[u8]>::to_vec);
    for follower in &followers {
        follower.wait_to_say("to appear");
    }
    for at in 0..20 {
        for (case, line) in cases.iter().filter_map(|case| Some((case, line(case, at)?))) {
            File::options().create(true).append(true).open(desk.path(&name(case))).unwrap().write_all(&line).unwrap();
        }
        // A follower polls ten times a second, so each line of a header is seen by itself.
        std::thread::sleep(std::time::Duration::from_millis(if at < 6 { 250 } else { 0 }));
    }
    for (case, follower) in cases.iter().zip(&mut followers) {
        desk.wait_for_items(&name(case), case.expected.len() as u64);
        follower.signal(Signal::TERM).exits(0);
        case.check(&desk, &name(case));
    }
    assert_eq!(desk.solo.service("toa5-logger.dat").unwrap().listing.units["RH"], "%");
    assert_eq!(desk.discarded(), ["skipped zero bytes: 1"]);
}

#[test]
fn a_time_that_would_be_wrong_is_refused_with_the_flag_that_is_right() {
    let desk = Desk::new();
    let refusals = [
        ("date-and-time-columns/cold.csv", "Date", "--time-field 'Date,Time'"),
        ("hour-stamp/hourly.txt", "STAMP", "--dates ymd"),
        ("windows-filetime/press.csv", "Timestamp", "--dates filetime"),
    ];
    for (file, field, flag) in refusals {
        let output = desk.solo.run(&["publish", "t", input(file).to_str().unwrap(), "--time-field", field]);
        assert_refused(output, &["line 2", flag, "0 items accepted"]);
    }
}

#[test]
fn a_workbook_is_read_from_a_file_a_pipe_and_a_request() {
    let desk = Desk::new();
    let workbook = fs::read(input("other/workbook.xlsx")).unwrap();
    stderr_of(desk.publish("file", &workbook, &["--time-field", "time"]), 0);
    let mut cat =
        std::process::Command::new("cat").arg(input("other/workbook.xlsx")).stdout(Stdio::piped()).spawn().unwrap();
    let mut publish =
        command(&["publish", "pipe", "--format=xlsx", "--time-field=time", &format!("--api={}", desk.solo.node.api())]);
    assert!(
        publish.stdin(cat.stdout.take().unwrap()).output().unwrap().status.success() && cat.wait().unwrap().success()
    );
    let headers = [("Content-Type", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet")];
    assert_eq!(desk.post("/v1/topics/request?time-field=time", &headers, &workbook).0, 200);
    for producer in ["file", "pipe", "request"] {
        let items = desk.items(producer);
        assert_eq!((items.len(), &*items[0].0), (2, "2026-12-25T08:00:00.000Z"));
        assert_eq!(items[1].1, r#"{"time":"2026-12-25 09:00:00","site":"Paris","temp":3.25}"#);
    }
    assert_refused(desk.publish("file", &workbook, &["--sheet", "March"]), &["no sheet `March`"]);
    let mut follow = command(&["publish", "t", "--follow", &format!("--api={}", desk.solo.node.api())]);
    assert_refused(output_of(follow.arg(desk.path("file")).env("XDG_STATE_HOME", desk.path("state"))), &["--follow"]);
}

#[test]
fn senml_as_devices_send_it_and_a_line_end_in_a_cell_are_accepted() {
    let desk = Desk::new();
    let cases = [
        ("lwm2m.senml", r#""n":"/3303/0/5700""#),
        ("secondary-units.senml", r#""v":1.5,"bver":26"#),
        ("content-format.senml", r#""vd":"aGkgCg","ct":"image/png""#),
        ("crlf-in-cell.csv", r#""note":"a\r\nb""#),
    ];
    for (name, wanted) in cases {
        stderr_of(desk.publish(name, fs::read(input("other").join(name)).unwrap(), &[]), 0);
        assert!(desk.payloads(name).concat().contains(wanted), "{:?}", desk.payloads(name));
    }
    assert_eq!(desk.post("/v1/modules", &[], &fs::read(input("other/small-functions.wat")).unwrap()).0, 201);
}

#[test]
fn gzip_that_expands_too_far_is_refused_before_anything_is_sent() {
    let desk = Desk::new();
    let bomb = gzip(&b"1\n".repeat(1 << 19)).repeat(1000);
    assert_refused(desk.publish("bomb.gz", &bomb, &[]), &["expands past the limit", "0 items accepted"]);
    let headers = [("Content-Type", "text/plain"), ("Content-Encoding", "gzip")];
    assert_eq!(desk.post("/v1/topics/bomb", &headers, &bomb[..bomb.len() / 10]).0, 413);
    assert_eq!(desk.post("/v1/topics/bomb", &headers, &bomb[..100]).0, 400);
    assert_eq!(desk.solo.service("bomb").unwrap().seq, 0);
}
