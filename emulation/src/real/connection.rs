//! One relayed connection: two sockets on loopback, and the packets that pass between them through a [`Network`].
//!
//! A close is treated as a close of both directions, since nodes never half-close.

use std::collections::VecDeque;
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use crate::network::{HostId, Network, StreamId};

/// The payload of one packet. A slow link then delivers a long write piece by piece, as TCP does.
const PACKET_BYTES: usize = 1448;
/// Linux's largest send buffer. With this much in flight, the sender's socket is not read, which applies backpressure.
const WINDOW_BYTES: usize = 4 << 20;
const DIALER: usize = 0;
const TARGET: usize = 1;

/// From one host to the address at which another listens.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) from: HostId,
    pub(super) to: HostId,
    pub(super) target: SocketAddr,
}

pub(super) struct Packet {
    pub(super) connection: Token,
    sender: usize,
    content: Content,
}

enum Content {
    Syn,
    SynAck,
    Ack,
    Data(Vec<u8>),
    Close,
}

pub(super) struct Connection {
    token: Token,
    route: Route,
    /// Whether the dialer has had its SYN-ACK. Until then, what it has written waits in its socket.
    is_answered: bool,
    ends: [End; 2],
}

struct End {
    /// The target has none until the handshake is over, nor if it refuses.
    socket: Option<TcpStream>,
    /// The stream that carries this end's packets.
    stream: StreamId,
    /// The bytes that were read from this end's socket, and have not yet arrived.
    in_flight: usize,
    has_closed: bool,
    /// The bytes that have arrived for this end, and do not yet fit its socket.
    inbox: VecDeque<u8>,
    is_owed_close: bool,
}

/// The network at one moment.
pub(super) struct Wire<'a> {
    pub(super) network: &'a mut Network<Packet>,
    pub(super) registry: &'a Registry,
    pub(super) now: Duration,
}

impl Connection {
    pub(super) fn dial(dialer: TcpStream, token: Token, route: Route, wire: &mut Wire) -> io::Result<Connection> {
        let dialer = watch(dialer, token, wire)?;
        let ends = [(Some(dialer), route.from, route.to), (None, route.to, route.from)].map(|(socket, from, to)| {
            let stream = wire.network.open(from, to);
            End { socket, stream, in_flight: 0, has_closed: false, inbox: VecDeque::new(), is_owed_close: false }
        });
        let mut connection = Connection { token, route, is_answered: false, ends };
        connection.send(DIALER, Content::Syn, wire);
        Ok(connection)
    }

    pub(super) fn is_answered(&self) -> bool {
        self.is_answered
    }

    /// Whether both ends have closed.
    pub(super) fn is_over(&self) -> bool {
        self.ends.iter().all(|end| end.has_closed)
    }

    pub(super) fn end(self, network: &mut Network<Packet>) {
        for end in &self.ends {
            network.close(end.stream);
        }
    }

    /// Passes the last byte of any data to `corrupt`, with the host that sent it. Call [`pump`](Self::pump) afterwards.
    pub(super) fn receive(&mut self, packet: Packet, wire: &mut Wire, corrupt: impl FnOnce(HostId, &mut u8)) {
        let sender = packet.sender;
        let receiver = 1 - packet.sender;
        match packet.content {
            Content::Syn => self.send(TARGET, Content::SynAck, wire),
            Content::SynAck => {
                self.is_answered = true;
                self.send(DIALER, Content::Ack, wire);
            }
            // A real listener would hear of the connection only at this point.
            Content::Ack => match TcpStream::connect(self.route.target).and_then(|to| watch(to, self.token, wire)) {
                Ok(socket) => self.ends[TARGET].socket = Some(socket),
                Err(_) => self.send(TARGET, Content::Close, wire),
            },
            Content::Data(mut bytes) => {
                if let Some(last) = bytes.last_mut() {
                    corrupt([self.route.from, self.route.to][sender], last);
                }
                self.ends[sender].in_flight -= bytes.len();
                self.ends[receiver].inbox.extend(bytes);
            }
            Content::Close => self.ends[receiver].is_owed_close = true,
        }
    }

    /// Writes and reads as much as is possible without blocking.
    pub(super) fn pump(&mut self, buffer: &mut [u8], wire: &mut Wire) {
        if self.is_answered {
            for end in &mut self.ends {
                end.flush();
            }
            for sender in [DIALER, TARGET] {
                self.read(sender, buffer, wire);
            }
        }
    }

    fn read(&mut self, sender: usize, buffer: &mut [u8], wire: &mut Wire) {
        while self.ends[sender].in_flight + self.ends[1 - sender].inbox.len() < WINDOW_BYTES {
            let End { socket: Some(socket), has_closed: false, .. } = &mut self.ends[sender] else { return };
            match socket.read(buffer) {
                Err(error) if error.kind() == WouldBlock => return,
                Err(error) if error.kind() == Interrupted => {}
                Ok(0) | Err(_) => self.send(sender, Content::Close, wire),
                Ok(length) => {
                    for bytes in buffer[..length].chunks(PACKET_BYTES) {
                        self.send(sender, Content::Data(bytes.to_vec()), wire);
                    }
                }
            }
        }
    }

    fn send(&mut self, sender: usize, content: Content, wire: &mut Wire) {
        let end = &mut self.ends[sender];
        let length = if let Content::Data(bytes) = &content { bytes.len() } else { 0 };
        end.in_flight += length;
        end.has_closed |= matches!(content, Content::Close);
        wire.network.send(wire.now, end.stream, length, Packet { connection: self.token, sender, content });
    }
}

impl End {
    fn flush(&mut self) {
        let Some(socket) = &mut self.socket else { return self.inbox.clear() };
        while !self.inbox.is_empty() {
            match socket.write(self.inbox.as_slices().0) {
                Err(error) if error.kind() == WouldBlock => return,
                Err(error) if error.kind() == Interrupted => {}
                // The peer is gone, which the next read will show.
                Ok(0) | Err(_) => self.inbox.clear(),
                Ok(length) => drop(self.inbox.drain(..length)),
            }
        }
        if std::mem::take(&mut self.is_owed_close) {
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}

fn watch(mut socket: TcpStream, token: Token, wire: &Wire) -> io::Result<TcpStream> {
    socket.set_nodelay(true)?;
    wire.registry.register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
    Ok(socket)
}
