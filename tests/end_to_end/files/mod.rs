//! Files as people save them, through `publish` and over HTTP.

mod follow;
mod influx;
mod loggers;
mod recordings;
mod resaved;
mod spellings;
mod topics;
mod windows;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Output;

use hourglass_client::{Line, Position};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Logged, Provider, circuit, command, stderr_of, stdout_of, wait_for};

/// A node, and a folder for files and for what `publish` remembers.
struct Desk {
    solo: Provider,
    folder: TempDir,
}

impl Desk {
    fn new() -> Desk {
        Desk { solo: Provider::found("solo"), folder: tempfile::tempdir().unwrap() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn save(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), content).unwrap();
        self.path(name).display().to_string()
    }

    fn append(&self, name: &str, text: &str) {
        File::options().create(true).append(true).open(self.path(name)).unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Publishes on a topic that has the file's name.
    fn publish(&self, name: &str, content: impl AsRef<[u8]>, flags: &[&str]) -> Output {
        self.solo.run(&[&["publish", name, &self.save(name, content)], flags].concat())
    }

    fn start(&self, name: &str, flags: &[&str]) -> Logged {
        let mut publish = command(&["publish", name, &format!("--api={}", self.solo.node.api())]);
        Logged::start(publish.arg(self.path(name)).args(flags).env("XDG_STATE_HOME", self.path("state")))
    }

    /// Returns the status and the body of the answer.
    fn post(&self, path: &str, headers: &[(&str, &str)], body: &[u8]) -> (u16, String) {
        let agent: ureq::Agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let request = agent.post(format!("http://{}{path}", self.solo.node.api()));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let mut answer = request.send(body).unwrap();
        (answer.status().as_u16(), answer.body_mut().read_to_string().unwrap())
    }

    /// The event time and the payload of all that a producer has had.
    #[track_caller]
    fn items(&self, name: &str) -> Vec<(String, String)> {
        let count = self.solo.service(name).unwrap().seq as usize;
        let hcdl = circuit(r#"from="start""#, &format!(r#"<producer endpoint="solo/{name}"/>"#));
        let lines = self.solo.items(&self.solo.open_circuit(&hcdl).unwrap().id, &Position::default()).unwrap();
        let items = lines.filter_map(|line| if let Line::Item(item) = line.unwrap() { Some(item) } else { None });
        items.take(count).map(|item| (item.time, item.data.to_string())).collect()
    }

    #[track_caller]
    fn payloads(&self, name: &str) -> Vec<String> {
        self.items(name).into_iter().map(|(_, payload)| payload).collect()
    }

    /// Each reason with its count, where an event of unknown size counts as one.
    fn discarded(&self) -> Vec<String> {
        let all = self.solo.status().unwrap().discarded.into_iter();
        let mut all = Vec::from_iter(all.map(|it| format!("{}: {}", it.reason, it.items + it.uncounted)));
        all.sort();
        all
    }

    #[track_caller]
    fn wait_for_items(&self, name: &str, count: u64) {
        let accepted = || self.solo.service(name).map_or(0, |service| service.seq);
        wait_for(&format!("{count} items"), accepted, |accepted| *accepted >= count);
    }
}

/// It must exit 2, with all these words.
#[track_caller]
fn assert_refused(output: Output, words: &[&str]) {
    let said = stderr_of(output, 2);
    assert!(words.iter().all(|word| said.contains(word)), "{said}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

fn input(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/inputs").join(name)
}
