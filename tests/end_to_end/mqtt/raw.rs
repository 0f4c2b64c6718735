//! A client that makes and reads packets by hand, and so shares no code with the node.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::support::{PATIENCE, Provider};

pub const CONNACK: u8 = 0x20;
pub const PUBACK: u8 = 0x40;
pub const PUBREC: u8 = 0x50;
pub const PUBREL: u8 = 0x62;
pub const PUBCOMP: u8 = 0x70;
pub const PINGREQ: u8 = 0xc0;
pub const DISCONNECT: u8 = 0xe0;

#[derive(Clone, Default)]
pub struct Connect {
    pub is_v5: bool,
    pub client: &'static str,
    pub resumes: bool,
    pub keep_alive: u16,
    pub properties: Vec<u8>,
    /// Its properties, its topic and its payload.
    pub will: Option<(Vec<u8>, &'static str, &'static str)>,
    pub password: Option<String>,
}

pub struct Raw {
    pub socket: TcpStream,
    is_v5: bool,
    /// The body of its CONNACK.
    pub welcome: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub is_again: bool,
    pub qos: u8,
    pub id: u16,
    pub topic: String,
    pub properties: Vec<u8>,
    pub payload: Vec<u8>,
}

impl Message {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.payload).unwrap()
    }
}

impl Connect {
    pub fn v3(client: &'static str) -> Connect {
        Connect { client, ..Connect::default() }
    }

    pub fn v5(client: &'static str) -> Connect {
        Connect { is_v5: true, ..Connect::v3(client) }
    }

    /// In MQTT 5, for an hour.
    pub fn persistent(self) -> Connect {
        Connect { resumes: true, ..self.with(&[0x11, 0, 0, 0x0e, 0x10]) }
    }

    pub fn with(mut self, property: &[u8]) -> Connect {
        self.properties.extend(property);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let properties = |bytes: &[u8]| if self.is_v5 { counted(bytes) } else { Vec::new() };
        let flags = u8::from(!self.resumes) << 1
            | u8::from(self.will.is_some()) << 2
            | (0xc0 * u8::from(self.password.is_some()));
        let mut body =
            [text("MQTT"), vec![4 + u8::from(self.is_v5), flags], self.keep_alive.to_be_bytes().into()].concat();
        body.extend([properties(&self.properties), text(self.client)].concat());
        body.extend(
            self.will.iter().flat_map(|(own, topic, payload)| [properties(own), text(topic), text(payload)].concat()),
        );
        body.extend(self.password.iter().flat_map(|password| [text("device"), text(password)].concat()));
        packet(0x10, &body)
    }

    /// Whatever the answer is.
    #[track_caller]
    pub fn knock(&self, node: &Provider) -> Raw {
        let mut raw = Raw { is_v5: self.is_v5, ..Raw::open(node.mqtt()) };
        raw.send(&self.bytes());
        raw.welcome = raw.expect(CONNACK);
        raw
    }

    #[track_caller]
    pub fn to(&self, node: &Provider) -> Raw {
        let raw = self.knock(node);
        assert_eq!(raw.welcome[1], 0, "{}", String::from_utf8_lossy(&raw.welcome));
        raw
    }
}

impl Raw {
    pub fn open(address: SocketAddr) -> Raw {
        Raw::over(TcpStream::connect(address).unwrap())
    }

    pub fn over(socket: TcpStream) -> Raw {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Raw { socket, is_v5: false, welcome: Vec::new() }
    }

    pub fn has_session(&self) -> bool {
        self.welcome[0] == 1
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    /// A packet's first byte and its body, or `None` once the connection is closed.
    #[track_caller]
    pub fn next(&mut self) -> Option<(u8, Vec<u8>)> {
        let mut byte = [0];
        match self.socket.read_exact(&mut byte) {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => return None,
            other => other.unwrap(),
        }
        let mut body = vec![0; read_count(&mut self.socket)];
        self.socket.read_exact(&mut body).unwrap();
        Some((byte[0], body))
    }

    #[track_caller]
    pub fn expect(&mut self, kind: u8) -> Vec<u8> {
        let (first, body) = self.next().expect("the connection is closed");
        assert_eq!(first, kind, "{}", String::from_utf8_lossy(&body));
        body
    }

    /// Returns the reason code and the rest as text, of an answer under this packet id.
    #[track_caller]
    pub fn answer(&mut self, kind: u8, id: u16) -> (u8, String) {
        let body = self.expect(kind);
        assert_eq!(body[..2], id.to_be_bytes());
        (body.get(2).copied().unwrap_or(0), String::from_utf8_lossy(&body).into())
    }

    pub fn step(&mut self, kind: u8, id: u16) {
        self.send(&packet(kind, &id.to_be_bytes()));
    }

    fn no_properties(&self) -> Vec<u8> {
        vec![0; self.is_v5.into()]
    }

    pub fn message(&self, qos: u8, id: u16, topic: &str, payload: impl AsRef<[u8]>) -> Vec<u8> {
        let id = if qos == 0 { Vec::new() } else { id.to_be_bytes().into() };
        packet(0x30 | qos << 1, &[text(topic), id, self.no_properties(), payload.as_ref().into()].concat())
    }

    pub fn publish(&mut self, qos: u8, id: u16, topic: &str, payload: impl AsRef<[u8]>) {
        self.send(&self.message(qos, id, topic, payload));
    }

    /// At QoS 1, and all in flight at once. Each must be accepted, and they must be acknowledged in order.
    #[track_caller]
    pub fn publish_all(&mut self, topic: &str, payloads: &[impl AsRef<[u8]>]) {
        self.send(&Vec::from_iter((1..).zip(payloads).flat_map(|(id, payload)| self.message(1, id, topic, payload))));
        for id in 1..=payloads.len() as u16 {
            let (code, words) = self.answer(PUBACK, id);
            assert_eq!(code, 0, "{words}");
        }
    }

    pub fn subscription(&self, filter: &str, options: u8) -> Vec<u8> {
        packet(0x82, &[vec![0, 7], self.no_properties(), text(filter), vec![options]].concat())
    }

    /// Returns the SUBACK's code.
    #[track_caller]
    pub fn subscribe(&mut self, filter: &str, options: u8) -> u8 {
        self.send(&self.subscription(filter, options));
        *self.expect(0x90).last().unwrap()
    }

    #[track_caller]
    pub fn unsubscribe(&mut self, filter: &str) {
        self.send(&packet(0xa2, &[vec![0, 7], self.no_properties(), text(filter)].concat()));
        self.expect(0xb0);
    }

    #[track_caller]
    pub fn receive(&mut self) -> Message {
        let (first, body) = self.next().expect("the connection is closed");
        assert_eq!(first >> 4, 3, "{body:?}");
        let qos = first >> 1 & 3;
        let (topic, rest) = body[2..].split_at(u16::from_be_bytes([body[0], body[1]]).into());
        let (id, mut rest) = if qos == 0 { (0, rest) } else { (u16::from_be_bytes([rest[0], rest[1]]), &rest[2..]) };
        let count = if self.is_v5 { read_count(&mut rest) } else { 0 };
        let topic = str::from_utf8(topic).unwrap().into();
        let properties = rest[..count].into();
        let payload = rest[count..].into();
        Message { is_again: first & 8 != 0, qos, id, topic, properties, payload }
    }

    /// Receives messages at QoS 1, and acknowledges them.
    #[track_caller]
    pub fn take(&mut self, count: usize) -> Vec<String> {
        let take_one = |_| {
            let message = self.receive();
            self.step(PUBACK, message.id);
            message.text().to_owned()
        };
        (0..count).map(take_one).collect()
    }

    /// The node has read all that was sent before, and has had nothing else to say.
    #[track_caller]
    pub fn ping(&mut self) {
        self.send(&[PINGREQ, 0]);
        self.expect(0xd0);
    }

    pub fn disconnect(mut self) {
        self.send(&[DISCONNECT, 0]);
        while self.next().is_some() {}
    }

    /// Returns the reason code of the node's DISCONNECT.
    #[track_caller]
    pub fn farewell(mut self) -> u8 {
        let code = self.expect(DISCONNECT)[0];
        assert_eq!(self.next(), None);
        code
    }
}

pub fn packet(first: u8, body: &[u8]) -> Vec<u8> {
    [vec![first], counted(body)].concat()
}

pub fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    let mut count = bytes.len();
    while count > 0x7f {
        out.push(count as u8 | 0x80);
        count >>= 7;
    }
    [&out, &[count as u8][..], bytes].concat()
}

fn read_count(from: &mut impl Read) -> usize {
    let mut byte = [0];
    from.read_exact(&mut byte).unwrap();
    usize::from(byte[0] & 0x7f) + if byte[0] > 0x7f { read_count(from) << 7 } else { 0 }
}
