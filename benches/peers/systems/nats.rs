//! NATS JetStream: a file stream on a leaf node, mirrored on the hub, and read there by a push consumer without acks.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use super::wire::Wire;
use super::{Consumer, IN_FLIGHT, Producer, Running};
use crate::Outcome;
use crate::network::{CORE, Host, Network};
use crate::process::{Server, retry, scratch};
use crate::readings::Readings;

const PORT: u16 = 4222;

#[derive(Clone, Copy, PartialEq)]
pub enum Tuning {
    /// Its default: an acknowledgement does not mean "on disk".
    Speed,
    Synced,
    Bytes,
}

struct Nats {
    wire: Wire,
    inbox: &'static str,
    readings: Readings,
}

pub fn program() -> Outcome<PathBuf> {
    super::peer("nats-server", "NATS_SERVER", "Install 2.10 or later, from Debian 13 on or from nats.io")
}

pub fn start(network: Network, tuning: Tuning) -> Outcome<Running> {
    let files = scratch()?;
    let sync = if tuning == Tuning::Synced { "always" } else { "2m" };
    let compression = if tuning == Tuning::Bytes { "s2_best" } else { "off" };
    let server = |host: &Host, name: &str, more: String| {
        let path = files.path().join(name);
        let store = format!("jetstream {{ domain: {name}, store_dir: {path:?}, sync_interval: \"{sync}\" }}");
        let (config, log) = (path.with_extension("conf"), path.with_extension("log"));
        // Our clients answer pings only while they read.
        fs::write(&config, format!("server_name: {name}\nlisten: 127.0.0.1:{PORT}\nping_max: 9\n{store}\n{more}\n"))?;
        host.run(|| Server::start(Command::new(program()?).arg("-c").arg(config), &log))
    };
    let hub = format!("max_pending: 1GB\nleafnodes {{ port: 7422, compression: \"{compression}\" }}");
    let core = server(&network.core, "core", hub)?;
    let mut consumer = network.core.run(|| Nats::connect("c"))?;
    let leaf =
        format!("leafnodes {{ remotes: [{{ url: \"nats-leaf://{CORE}:7422\", compression: \"{compression}\" }}] }}");
    let edge = server(&network.edge, "edge", leaf)?;
    let mut producer = network.edge.run(|| Nats::connect("p"))?;

    producer.request("$JS.edge.API.STREAM.CREATE.R", r#"{"name":"R","subjects":["readings"],"storage":"file"}"#)?;
    // A mirror that cannot reach its source at once waits seconds before it tries again.
    retry(|| consumer.request("$JS.edge.API.STREAM.INFO.R", ""))?;
    let mirror = r#"{"name":"M","storage":"file","mirror":{"name":"R","external":{"api":"$JS.edge.API"}}}"#;
    consumer.request("$JS.core.API.STREAM.CREATE.M", mirror)?;
    consumer.wire.send(b"SUB out 2\r\n")?;
    let push = r#"{"stream_name":"M","config":{"deliver_subject":"out","deliver_policy":"all","ack_policy":"none"}}"#;
    consumer.request("$JS.core.API.CONSUMER.CREATE.M", push)?;

    let (producer, consumer) = (Box::new(producer), Box::new(consumer));
    let mut running = Running { producer, consumer, edge, core, network, files, next: 0 };
    running.carry(1).map(|()| running)
}

impl Nats {
    fn connect(inbox: &'static str) -> Outcome<Nats> {
        let mut wire = Wire::connect(PORT)?;
        wire.line()?;
        let options = r#"{"verbose":false,"headers":true,"no_responders":true}"#;
        wire.send(format!("CONNECT {options}\r\nSUB {inbox} 1\r\n").as_bytes())?;
        Ok(Nats { wire, inbox, readings: Readings::default() })
    }

    fn request(&mut self, subject: &str, body: &str) -> Outcome<()> {
        publish(&mut self.wire, subject, self.inbox, body.as_bytes());
        self.wire.flush()?;
        match String::from_utf8_lossy(message(&mut self.wire)?) {
            answer if answer.starts_with('{') && !answer.contains("\"error\"") => Ok(()),
            answer => Err(format!("{subject}: {answer}").into()),
        }
    }
}

fn publish(wire: &mut Wire, subject: &str, inbox: &str, payload: &[u8]) {
    for part in ["PUB ", subject, " ", inbox, " ", itoa::Buffer::new().format(payload.len()), "\r\n"] {
        wire.out.extend_from_slice(part.as_bytes());
    }
    wire.out.extend_from_slice(payload);
    wire.out.extend_from_slice(b"\r\n");
}

/// The next message's payload, without any headers.
fn message(wire: &mut Wire) -> Outcome<&[u8]> {
    loop {
        let line = wire.line()?;
        let mut numbers =
            line.rsplit(|byte| *byte == b' ').map(|word| -> Outcome<usize> { Ok(str::from_utf8(word)?.parse()?) });
        let mut number = || numbers.next().ok_or("a number is missing")?;
        let (length, headers) = match line.first() {
            Some(b'M') => (number()?, 0),
            Some(b'H') => (number()?, number()?),
            Some(b'-') => return Err(String::from_utf8_lossy(line).into()),
            _ if line == b"PING" => {
                wire.send(b"PONG\r\n")?;
                continue;
            }
            _ => continue,
        };
        return Ok(&wire.take(length + 2)?[headers..length]);
    }
}

impl Producer for Nats {
    fn publish(&mut self, numbers: Range<u64>) -> Outcome<()> {
        let mut sent = numbers.start;
        for awaited in numbers.clone() {
            if sent == awaited || !self.wire.has_input() {
                let end = numbers.end.min(awaited + IN_FLIGHT);
                for number in std::mem::replace(&mut sent, end)..end {
                    publish(&mut self.wire, "readings", self.inbox, self.readings.get(number));
                }
                self.wire.flush()?;
            }
            let answer = message(&mut self.wire)?;
            if !answer.starts_with(b"{\"stream\"") {
                return Err(format!("reading {awaited} was refused: {}", String::from_utf8_lossy(answer)).into());
            }
        }
        Ok(())
    }
}

impl Consumer for Nats {
    fn expect(&mut self, mut numbers: Range<u64>) -> Outcome<()> {
        numbers.try_for_each(|number| self.readings.check(number, message(&mut self.wire)?))
    }
}
