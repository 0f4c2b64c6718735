//! The console, in a real browser.

mod browser;
mod losses;
mod network;
mod plots;
mod recovery;
mod results;
mod searches;

use hourglass_client::Announcement;
use serde_json::{Value, json};

use self::browser::{Browser, CONTROL, ENTER};
use crate::support::{Provider, Reader, noise};

/// 2020-01-01, in seconds.
const NEW_YEAR: u64 = 1_577_836_800;
const ROWS: &str = "[aria-label=Rows] tbody tr";

fn address(node: &Provider) -> String {
    format!("http://{}/", node.node.api())
}

/// Announces a producer whose readings have their time in `at`, and publishes them.
fn publish_dated(node: &Provider, service: &str, topic: &str, readings: impl IntoIterator<Item = Value>) {
    node.offer(service, Announcement::new(topic).time_field("at"));
    let readings = Vec::from_iter(readings.into_iter().map(|reading| reading.to_string()));
    readings.chunks(20_000).for_each(|chunk| node.send(service, chunk));
}

/// An edge with a small buffer that drops its oldest readings, and a circuit that reads its `monitor` on `vitals`.
fn cramped_edge(core: &Provider) -> (Provider, Reader) {
    let edge = core.add_edge_with("amb-7", &[], &["--buffer-limit=1MiB", "--when-full=drop-oldest"]);
    edge.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(core, "vitals");
    edge.send("monitor", &noise(1, 10));
    reader.wait_for_items(1);
    (edge, reader)
}

/// Returns how many readings the edge has dropped.
fn overfill(edge: &Provider) -> u64 {
    noise(3000, 1000).chunks(100).for_each(|chunk| edge.send("monitor", chunk));
    edge.status().unwrap().dropped_items
}

/// As the console writes a count.
fn figure(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", figure(count / 1000), count % 1000) }
}

impl Browser {
    /// Runs a query or a circuit in the editor, which must be open.
    fn run(&self, text: &str, from: &str, until: &str) {
        self.fill("textarea", text);
        if !text.starts_with('<') {
            self.fill("[name=from]", from);
            self.fill("[name=until]", until);
        }
        self.press("textarea", &format!("{CONTROL}{ENTER}"));
    }

    fn open_editor(&self, node: &Provider) {
        self.open(&format!("{}#editor", address(node)));
    }

    /// The cells of the result's column that has this heading, on the page that is shown.
    fn column(&self, heading: &str) -> Vec<String> {
        let headings = self.texts("[aria-label=Rows] th");
        let Some(index) = headings.iter().position(|it| it == heading) else { return Vec::new() };
        self.texts(&format!("{ROWS} td:nth-child({})", index + 1))
    }

    /// The figure of the tile whose title begins with this, and the class that gives its colour.
    fn tile(&self, title: &str) -> (String, String) {
        let tiles = "[...document.querySelectorAll('.tile')]";
        let found =
            format!("{tiles}.filter(it => it.textContent.startsWith({})).map(it => it.children[1])", json!(title));
        let pair = self.evaluate(&format!("{found}.map(it => [it.textContent, it.className])[0] ?? ['', '']"));
        serde_json::from_value(pair).unwrap()
    }

    #[track_caller]
    fn wait_for_tile(&self, title: &str, figure: &str, colour: &str) {
        crate::support::wait_for(title, || self.tile(title), |(text, class)| text == figure && class == colour);
    }
}
