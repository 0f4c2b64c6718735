//! A producer and a consumer on Hourglass's public HTTP routes.

use std::io::Write;
use std::ops::Range;

use super::wire::Wire;
use super::{Consumer, IN_FLIGHT, Producer};
use crate::Outcome;
use crate::readings::Readings;

const PORT: u16 = 16801;
const ACK_EVERY: u64 = 50_000;

/// One connection, which is kept open.
pub struct Http(Wire, u16);

pub struct HttpProducer {
    http: Http,
    route: String,
    body: Vec<u8>,
    readings: Readings,
}

pub struct HttpConsumer {
    lines: Wire,
    acks: Http,
    circuit: String,
    read: u64,
    readings: Readings,
}

impl Http {
    pub fn connect() -> Outcome<Http> {
        Http::connect_to(PORT)
    }

    pub fn connect_to(port: u16) -> Outcome<Http> {
        Ok(Http(Wire::connect(port)?, port))
    }

    /// `request` is a method and a path.
    pub fn call(&mut self, request: &str, media_type: &str, body: &[u8]) -> Outcome<String> {
        let (Http(wire, port), length) = (self, body.len());
        write!(wire.out, "{request} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n")?;
        write!(wire.out, "Content-Type: {media_type}\r\nContent-Length: {length}\r\n\r\n")?;
        wire.send(body)?;
        let (is_success, length) = read_head(wire)?;
        let answer = String::from_utf8_lossy(wire.take(length)?).into_owned();
        if is_success { Ok(answer) } else { Err(format!("{request}: {answer}").into()) }
    }

    pub fn json(&mut self, request: &str, body: &str) -> Outcome<serde_json::Value> {
        Ok(serde_json::from_str(&self.call(request, "application/json", body.as_bytes())?).unwrap_or_default())
    }

    pub fn invite(&mut self, edge: &str) -> Outcome<String> {
        let answer = self.json("POST /v1/invites", &format!(r#"{{"name":"{edge}"}}"#))?;
        Ok(answer["invite"].as_str().ok_or("there is no invite")?.into())
    }

    /// Announces a service on the topic of the same name.
    pub fn into_producer(mut self, name: &str) -> Outcome<HttpProducer> {
        self.json(&format!("PUT /v1/services/{name}"), &format!(r#"{{"topics":["{name}"],"lease":"forever"}}"#))?;
        let route = format!("POST /v1/services/{name}/items");
        Ok(HttpProducer { http: self, route, body: Vec::new(), readings: Readings::default() })
    }

    pub fn open_circuit(&mut self, name: &str, topic: &str, attributes: &str) -> Outcome<()> {
        let hcdl = format!(r#"<circuit {attributes}><consumer><producer topic="{topic}"/></consumer></circuit>"#);
        self.call(&format!("PUT /v1/circuits/{name}"), "application/xml", hcdl.as_bytes()).map(drop)
    }

    pub fn into_consumer(mut self, topic: &str, attributes: &str) -> Outcome<HttpConsumer> {
        self.open_circuit(topic, topic, attributes)?;
        let lines = Http::connect()?.into_lines(topic)?;
        Ok(HttpConsumer { lines, acks: self, circuit: topic.into(), read: 0, readings: Readings::default() })
    }

    pub fn first_line_of(self, circuit: &str) -> Outcome<String> {
        Ok(String::from_utf8_lossy(self.into_lines(circuit)?.line()?).into())
    }

    fn into_lines(self, circuit: &str) -> Outcome<Wire> {
        let Http(mut lines, port) = self;
        // Version 1.0, so that the answer is not cut into chunks.
        lines
            .send(format!("GET /v1/circuits/{circuit}/items HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n\r\n").as_bytes())?;
        if read_head(&mut lines)?.0 { Ok(lines) } else { Err("the read was refused".into()) }
    }
}

/// Whether it is a success, and how long its body is.
fn read_head(wire: &mut Wire) -> Outcome<(bool, usize)> {
    let (is_success, mut length) = (wire.line()?.get(9) == Some(&b'2'), 0);
    loop {
        match wire.line()? {
            [] => return Ok((is_success, length)),
            line => {
                if let Some(digits) = line.strip_prefix(b"content-length: ") {
                    length = str::from_utf8(digits)?.parse()?;
                }
            }
        }
    }
}

/// One body at a time, which holds all that may be in flight.
impl Producer for HttpProducer {
    fn publish(&mut self, numbers: Range<u64>) -> Outcome<()> {
        for first in numbers.clone().step_by(IN_FLIGHT as usize) {
            self.body.clear();
            for number in first..numbers.end.min(first + IN_FLIGHT) {
                self.body.extend_from_slice(self.readings.get(number));
                self.body.push(b'\n');
            }
            self.http.call(&self.route, "application/x-ndjson", &self.body)?;
        }
        Ok(())
    }
}

impl Consumer for HttpConsumer {
    fn expect(&mut self, numbers: Range<u64>) -> Outcome<()> {
        let data = memchr::memmem::Finder::new(b",\"data\":");
        for number in numbers {
            let line = self.lines.line()?;
            let payload = data.find(line).map_or(line, |at| &line[at + data.needle().len()..line.len() - 1]);
            self.readings.check(number, payload)?;
            self.read += 1;
            if self.read.is_multiple_of(ACK_EVERY) {
                let offset = format!(r#"{{"offset":{}}}"#, self.read);
                self.acks.json(&format!("POST /v1/circuits/{}/ack", self.circuit), &offset)?;
            }
        }
        Ok(())
    }
}
