//! Hourglass, with its defaults: synced before each acknowledgement, and encrypted.

use std::path::Path;
use std::process::Command;

use super::mqtt::{self, Mqtt};
use super::{Consumer, Http, Producer, Running};
use crate::Outcome;
use crate::network::{CORE, Host, Network};
use crate::process::{Server, scratch};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_hourglass");

#[derive(Clone, Copy, Default)]
pub struct Setup<'a> {
    pub is_over_mqtt: bool,
    /// The circuit's attributes.
    pub circuit: &'a str,
    /// A command that runs each node.
    pub wrapper: &'a [&'a str],
}

pub fn start(network: Network, setup: Setup<'_>) -> Outcome<Running> {
    let files = scratch()?;
    let core = node(&network.core, files.path(), "core", setup, &format!("--listen={CORE}:16800"))?;
    let invite = network.core.run(|| Http::connect()?.json("POST /v1/invites", r#"{"name":"edge"}"#))?;
    let join = format!("--join={}", invite["invite"].as_str().ok_or("there is no invite")?);
    let edge = node(&network.edge, files.path(), "edge", setup, &join)?;
    let (producer, consumer): (Box<dyn Producer>, Box<dyn Consumer>) = if setup.is_over_mqtt {
        (Box::new(network.edge.run(Mqtt::connect)?), Box::new(network.core.run(Mqtt::subscribe)?))
    } else {
        (producer(&network, "readings")?, consumer(&network, "readings", setup.circuit)?)
    };
    let mut running = Running { producer, consumer, edge, core, network, files, next: 0 };
    running.carry(1).map(|()| running)
}

pub fn producer(network: &Network, topic: &str) -> Outcome<Box<dyn Producer>> {
    Ok(Box::new(network.edge.run(|| Http::connect()?.into_producer(topic))?))
}

pub fn consumer(network: &Network, topic: &str, attributes: &str) -> Outcome<Box<dyn Consumer>> {
    Ok(Box::new(network.core.run(|| crate::process::retry(|| Http::connect()?.into_consumer(topic, attributes)))?))
}

/// After a `kill -9`.
pub fn restart_edge(running: &mut Running) -> Outcome<()> {
    running.edge.kill();
    running.edge = node(&running.network.edge, running.files.path(), "edge", Setup::default(), "--name=edge")?;
    running.producer = producer(&running.network, "readings")?;
    Ok(())
}

pub fn status(host: &Host) -> Outcome<serde_json::Value> {
    host.run(|| Http::connect()?.json("GET /v1/status", ""))
}

fn node(host: &Host, files: &Path, name: &str, setup: Setup<'_>, flag: &str) -> Outcome<Server> {
    let words: Vec<&str> = setup.wrapper.iter().copied().chain([PROGRAM, "node", flag]).collect();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).arg("--data-dir").arg(files.join(name)).args((name == "core").then_some("--name=core"));
    command.args(setup.is_over_mqtt.then(|| format!("--mqtt=127.0.0.1:{}", mqtt::PORT)));
    host.run(|| Server::start(&mut command, &files.join(name).with_extension("log")))
}
