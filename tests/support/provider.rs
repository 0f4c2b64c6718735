//! A running node with its client and, on an edge, the relays that its links go through.

use std::ops::Deref;
use std::path::Path;
use std::process::Output;

use hourglass_client::{Announcement, Client, Listing};
use hourglass_emulation::real::{Node, Relay};

use super::{binary, command, output_of, wait_for};

pub const NDJSON: &str = "application/x-ndjson";

/// It is also its own [`Client`], and prints its log if the test fails.
pub struct Provider {
    pub name: String,
    pub node: Node,
    /// One for each core that an edge was told of, beginning with the one that invited it.
    pub links: Vec<Relay>,
    client: Client,
}

impl Provider {
    pub fn found(name: &str) -> Provider {
        Provider::found_with(name, &[])
    }

    pub fn found_with(name: &str, flags: &[&str]) -> Provider {
        Provider::new(name, Node::core(binary(), &[&["--name", name], flags].concat()).unwrap(), Vec::new())
    }

    pub fn add_core(&self, name: &str) -> Provider {
        let node = Node::core(binary(), &["--join", &self.invite_core(name).unwrap()]).unwrap();
        Provider::new(name, node, Vec::new()).linked_to(self)
    }

    pub fn add_edge(&self, name: &str) -> Provider {
        self.add_edge_with(name, &[], &[])
    }

    /// It would dial a core that is not among `other_cores` directly, where no cut can stop it.
    pub fn add_edge_with(&self, name: &str, other_cores: &[&Provider], flags: &[&str]) -> Provider {
        self.add_edge_by(binary(), name, other_cores, flags)
    }

    /// Its node is run by another program, which is given `node`, its `--join` and the rest.
    pub fn add_edge_by(&self, program: &Path, name: &str, other_cores: &[&Provider], flags: &[&str]) -> Provider {
        let cores = [self].into_iter().chain(other_cores.iter().copied());
        let links: Vec<Relay> = cores.map(|core| Relay::to(core.node.listen().unwrap()).unwrap()).collect();
        let mut own = vec![format!("--join={}", self.invite_edge(name).unwrap())];
        own.extend(links.iter().map(Relay::flag));
        let flags: Vec<&str> = own.iter().map(String::as_str).chain(flags.iter().copied()).collect();
        Provider::new(name, Node::edge(program, &flags).unwrap(), links).linked_to(self)
    }

    fn new(name: &str, node: Node, links: Vec<Relay>) -> Provider {
        Provider { name: name.into(), client: node.client(), node, links }
    }

    fn linked_to(self, core: &Provider) -> Provider {
        self.wait_for_link(core, true);
        self
    }

    pub fn cut(&self) {
        self.links.iter().for_each(Relay::cut);
    }

    pub fn heal(&self) {
        self.links.iter().for_each(Relay::heal);
    }

    /// Announces a producer that never lapses.
    #[track_caller]
    pub fn offer(&self, service: &str, announcement: Announcement) {
        self.announce(service, &announcement.lease_forever()).unwrap();
    }

    /// Publishes JSON readings, which must all be accepted.
    #[track_caller]
    pub fn send(&self, service: &str, readings: &[String]) {
        let accepted = self.post_items(service, NDJSON, readings.join("\n").as_bytes(), None).unwrap();
        assert_eq!(accepted, readings.len() as u64);
    }

    /// Runs a command of the binary against this node.
    pub fn run(&self, arguments: &[&str]) -> Output {
        output_of(command(arguments).arg(format!("--api={}", self.node.api())))
    }

    #[track_caller]
    pub fn wait_for_link(&self, other: &Provider, connected: bool) {
        wait_for(
            &format!("{} to show {} as connected: {connected}", self.name, other.name),
            || self.status().unwrap().peers,
            |peers| peers.iter().any(|peer| peer.name == other.name && peer.connected) == connected,
        );
    }

    #[track_caller]
    pub fn wait_for_backlog(&self, items: u64) {
        let what = format!("a backlog of {items} on {}", self.name);
        wait_for(&what, || self.status().unwrap(), |status| status.backlog_items == items);
    }

    /// Waits until this node finds just these endpoints on a topic. They must be given in order.
    #[track_caller]
    pub fn wait_to_find(&self, topic: &str, endpoints: &[&str]) -> Vec<Listing> {
        let look = || {
            let mut found = self.services(Some(topic), None)?;
            found.sort_by(|one, other| one.endpoint.cmp(&other.endpoint));
            Ok::<_, hourglass_client::Error>(found)
        };
        let what = format!("{} to find {endpoints:?} on {topic}", self.name);
        let is_all = |found: &Vec<Listing>| found.iter().map(|listing| &listing.endpoint).eq(endpoints);
        wait_for(&what, look, |found| found.as_ref().is_ok_and(is_all)).unwrap()
    }
}

impl Deref for Provider {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the log of {} ----\n{}", self.name, self.node.log());
        }
    }
}
