//! MQTT, with Mosquitto's own programs, and with packets made by hand for what those cannot stage.

mod access;
mod bridges;
mod damage;
mod exactly_once;
mod isolation;
mod mosquitto;
mod publishing;
mod raw;
mod rejected;
mod rules;
mod sessions;
mod subscribing;
mod topics;

use std::fs;
use std::net::SocketAddr;

use tempfile::TempDir;

use self::mosquitto::Mosquitto;
use self::raw::{Connect, Raw};
use crate::support::{Provider, Reader, circuit, wait_for};

const ANY_PORT: [&str; 2] = ["--mqtt", "127.0.0.1:0"];

fn gateway(flags: &[&str]) -> Provider {
    Provider::found_with("gateway", &[&ANY_PORT, flags].concat())
}

/// Publishes a message on each topic, as one client.
pub(crate) fn publish_on(node: &Provider, topics: &[&str]) {
    let mut device = Connect::v3("device").to(node);
    for topic in topics.iter() {
        device.publish_all(topic, &["1"]);
    }
}

/// A config file, which a test may change before a restart.
struct ConfigFile(TempDir);

impl ConfigFile {
    fn new(text: &str) -> ConfigFile {
        let file = ConfigFile(tempfile::tempdir().unwrap());
        file.write(text);
        file
    }

    fn write(&self, text: &str) {
        fs::write(self.0.path().join("node.toml"), text).unwrap();
    }

    fn flag(&self) -> String {
        format!("--config={}", self.0.path().join("node.toml").display())
    }
}

impl Provider {
    /// As the ready line of its present run ends.
    fn mqtt(&self) -> SocketAddr {
        let log = self.node.log();
        let ready = log.lines().rfind(|line| line.contains(" is ready: ")).unwrap();
        SocketAddr::from((
            [127, 0, 0, 1],
            ready.rsplit_once(", mqtt ").unwrap().1.parse::<SocketAddr>().unwrap().port(),
        ))
    }

    #[track_caller]
    fn wait_for_log(&self, words: &str) {
        wait_for(&format!("`{words}` in the log"), || self.node.log().contains(words), |is_there| *is_there);
    }

    #[track_caller]
    fn wait_for_circuits(&self, count: usize) {
        let running = || {
            self.circuits()
                .unwrap()
                .into_iter()
                .filter(|it| it.state != hourglass_client::CircuitState::Starting)
                .count()
        };
        wait_for(&format!("{count} circuits"), running, |found| *found == count);
    }

    /// Waits until something was given up for a reason with these words, and returns how much.
    #[track_caller]
    fn discarded(&self, words: &str) -> u64 {
        let count = || {
            let all = self.status().unwrap().discarded;
            all.iter().filter(|it| it.reason.contains(words)).map(|it| it.items + it.uncounted).sum()
        };
        wait_for(&format!("a count for `{words}`"), count, |count: &u64| *count > 0)
    }

    #[track_caller]
    fn wait_for_discarded(&self, words: &str, count: u64) {
        wait_for(&format!("{count} for `{words}`"), || self.discarded(words), |found| *found == count);
    }

    /// Leaves no room for an item of 1 kB from any producer, in a buffer of 100 kB.
    fn fill_buffer(&self) {
        for producer in 0.. {
            let name = format!("filler-{producer}");
            let item = ["x".repeat(900)];
            self.offer(&name, hourglass_client::Announcement::new("filler"));
            if (0..).take_while(|_| self.publish(&name, &item).is_ok()).count() == 0 {
                return;
            }
        }
    }

    /// All that the producers on a topic hold by now.
    #[track_caller]
    fn holdings(&self, topic: &str) -> Vec<hourglass_client::Item> {
        let hcdl = circuit(r#"from="start" until="now""#, &format!(r#"<producer topic="{topic}" wait="true"/>"#));
        let id = self.open_circuit(&hcdl).unwrap().id;
        let lines = self.items(&id, &Default::default()).unwrap().map(Result::unwrap);
        let items =
            lines.filter_map(|line| if let hourglass_client::Line::Item(item) = line { Some(item) } else { None });
        let items = items.collect();
        self.delete_circuit(&id).unwrap();
        items
    }

    #[track_caller]
    fn payloads(&self, topic: &str) -> Vec<String> {
        self.holdings(topic).iter().map(|item| item.data.to_string()).collect()
    }
}

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|n| format!(r#"{{"n":{n}}}"#)).collect()
}
