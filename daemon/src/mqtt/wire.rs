//! A socket that carries packets, with a buffer each way.
//!
//! The codec is shown only whole packets, so memory follows the bytes that have come and not those that are promised.

use std::io;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rmqtt_codec::error::DecodeError;
use rmqtt_codec::types::{MQTT_LEVEL_5, Publish, QoS};
use rmqtt_codec::v5::Packet;
use rmqtt_codec::{v3, v5};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::codec::{Decoder, Encoder};

use super::leniency::{self, CONNECT, PUBLISH, start_of_publish};
use super::version3;
use crate::sockets::KEEPALIVE;
use crate::tls::Stream;

/// Room for a will of the largest size, before anyone has shown a token.
const MAX_CONNECT_BYTES: usize = 128 << 10;
/// A quiet connection keeps only the smaller buffer.
const QUIET_READ: usize = 1 << 10;
const BUSY_READ: usize = 64 << 10;
/// No message is added while this much waits to be written.
const SENDING_BYTES: usize = 64 << 10;
/// A peer that leaves this much unread, beside one packet, is not listened to, since each answer would add to it.
const CLOGGED_BYTES: usize = 1 << 20;
const CLOSING_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Version {
    /// 3.1 or 3.1.1.
    Three,
    Five,
}

pub(super) struct Wire {
    stream: Stream,
    /// TLS may hold back the end of what was written.
    is_unflushed: bool,
    pub(super) version: Version,
    /// A client's first packet says which version it speaks.
    awaits_connect: bool,
    three: v3::Codec,
    five: v5::Codec,
    input: BytesMut,
    output: BytesMut,
    read_bytes: usize,
    max_packet_bytes: usize,
    /// The largest packet that the peer takes.
    pub(super) peer_max_bytes: usize,
    /// Whether a message over the limit is read past, or is a fault.
    skips_oversized: bool,
    skipping: usize,
    /// Writing has failed. What the peer sent before that is still read.
    is_mute: bool,
}

pub(super) enum Frame {
    Packet(Packet),
    /// A message without its payload, and the size that it had.
    Oversized(Box<Publish>, usize),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("what it sent is not MQTT; this port takes neither HTTP nor WebSocket, and TLS only with --tls-cert")]
    NotMqtt,
    #[error("it sent a packet of {size} bytes, and the limit is {limit}, which follows --max-item-size")]
    TooLarge { size: usize, limit: usize },
    #[error("it sent a malformed packet ({0})")]
    Malformed(#[from] DecodeError),
    #[error("the connection failed: {0}")]
    Io(#[from] io::Error),
    #[error("it closed the connection")]
    Closed,
}

impl Wire {
    pub(super) fn from_client(stream: Stream, max_packet_bytes: usize) -> Wire {
        Wire { awaits_connect: true, skips_oversized: false, ..Wire::on(stream, Version::Three, max_packet_bytes) }
    }

    pub(super) fn to_broker(stream: TcpStream, version: Version, max_packet_bytes: usize) -> Wire {
        Wire::on(Stream::Left(stream), version, max_packet_bytes)
    }

    fn on(stream: Stream, version: Version, max_packet_bytes: usize) -> Wire {
        let socket = match &stream {
            Stream::Left(socket) => socket,
            Stream::Right(secured) => secured.get_ref().0,
        };
        // These fail only on a socket that is already dead, which the first read shows.
        let _ = (socket.set_nodelay(true), SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE));
        Wire {
            stream,
            is_unflushed: false,
            version,
            awaits_connect: false,
            three: v3::Codec::default(),
            five: v5::Codec::default(),
            input: BytesMut::new(),
            output: BytesMut::new(),
            read_bytes: QUIET_READ,
            max_packet_bytes,
            peer_max_bytes: usize::MAX,
            skips_oversized: true,
            skipping: 0,
            is_mute: false,
        }
    }

    /// The next frame among the bytes that have been read.
    pub(super) fn take(&mut self) -> Result<Option<Frame>, Fault> {
        let skipped = self.skipping.min(self.input.len());
        self.input.advance(skipped);
        self.skipping -= skipped;
        if self.awaits_connect && self.input.first().is_some_and(|first| *first != CONNECT) {
            return Err(Fault::NotMqtt);
        }
        let Some((header, size)) = measure(&self.input)? else { return Ok(None) };
        let limit = if self.awaits_connect { MAX_CONNECT_BYTES } else { self.max_packet_bytes };
        if size > limit {
            if !self.skips_oversized || self.input[0] & 0xf0 != PUBLISH {
                return Err(Fault::TooLarge { size, limit });
            }
            let publish = start_of_publish(self.input[0], &self.input[header..])?;
            self.skipping = if publish.is_some() { size } else { 0 };
            return Ok(publish.map(|publish| Frame::Oversized(publish, size)));
        }
        if self.input.len() < size {
            return Ok(None);
        }
        if std::mem::take(&mut self.awaits_connect)
            && let [0, 4, b'M', b'Q', b'T', b'T', MQTT_LEVEL_5, ..] = self.input[header..size]
        {
            self.version = Version::Five;
        }
        let packet = match self.version {
            Version::Three => self.three.decode(&mut self.input)?.map(|(packet, _)| version3::upgrade(packet)),
            Version::Five => leniency::decode(&mut self.five, self.input.split_to(size), header)?,
        };
        Ok(packet.map(Frame::Packet))
    }

    /// For a handshake, where nothing else goes on.
    pub(super) async fn receive(&mut self) -> Result<Frame, Fault> {
        loop {
            if let Some(frame) = self.take()? {
                return Ok(frame);
            }
            self.transfer(true).await?;
        }
    }

    /// Queues a packet. A reason that would make it too large for the peer is left out.
    pub(super) fn send(&mut self, mut packet: Packet) {
        let plain = reason_of(&mut packet).is_some().then(|| packet.clone());
        if !self.encode(packet)
            && let Some(mut plain) = plain
        {
            reason_of(&mut plain).map(Option::take);
            self.encode(plain);
        }
    }

    fn encode(&mut self, packet: Packet) -> bool {
        let start = self.output.len();
        let encoded = match self.version {
            Version::Three => version3::downgrade(packet).map(|packet| self.three.encode(packet, &mut self.output)),
            Version::Five => Some(self.five.encode(packet, &mut self.output)),
        };
        let fits = matches!(encoded, Some(Ok(()))) && self.output.len() - start <= self.peer_max_bytes;
        if !fits || self.is_mute {
            self.output.truncate(start);
        }
        fits
    }

    /// Whether the peer takes a message of this size. Only in MQTT 5 can it have a limit.
    pub(super) fn fits(&self, publish: &Publish) -> bool {
        let properties = publish.properties.as_ref().map_or(0, |properties| {
            let user = properties.user_properties.iter().map(|(name, value)| 5 + name.len() + value.len());
            let ids = properties.subscription_ids.iter().map(|id| 1 + varint_bytes(id.get() as usize));
            user.chain(ids).sum()
        });
        let id = if publish.qos == QoS::AtMostOnce { 0 } else { 2 };
        let body = 2 + publish.topic.len() + id + varint_bytes(properties) + properties + publish.payload.len();
        1 + varint_bytes(body) + body <= self.peer_max_bytes
    }

    /// `held` bytes of messages are waiting elsewhere.
    pub(super) fn wants_messages(&self, held: usize) -> bool {
        self.output.len() + held < SENDING_BYTES && !self.is_mute
    }

    pub(super) fn is_clogged(&self) -> bool {
        self.output.len() > self.max_packet_bytes + CLOGGED_BYTES
    }

    /// Writes or reads once, and gives whether it read. It may be cancelled.
    pub(super) async fn transfer(&mut self, may_read: bool) -> Result<bool, Fault> {
        self.input.reserve(self.read_bytes);
        for buffer in [&mut self.input, &mut self.output] {
            if buffer.is_empty() && buffer.try_reclaim(4 * BUSY_READ) {
                *buffer = BytesMut::with_capacity(BUSY_READ);
            }
        }
        let (is_secured, has_output) = (matches!(self.stream, Stream::Right(_)), !self.output.is_empty());
        let (mut reader, mut writer) = tokio::io::split(&mut self.stream);
        let write = async {
            if has_output { writer.write_buf(&mut self.output).await.map(drop) } else { writer.flush().await }
        };
        tokio::select! {
            biased;
            written = write, if has_output || self.is_unflushed => {
                self.is_unflushed = is_secured && has_output && written.is_ok();
                if written.is_err() {
                    self.is_mute = true;
                    self.output.clear();
                }
                Ok(false)
            }
            read = reader.read_buf(&mut self.input), if may_read => {
                // Few clients close TLS in due form.
                let read = read.or_else(|error| if error.kind() == io::ErrorKind::UnexpectedEof { Ok(0) } else { Err(error) });
                self.read_bytes = match read? {
                    0 => return Err(Fault::Closed),
                    1..QUIET_READ => QUIET_READ,
                    _ => BUSY_READ,
                };
                Ok(true)
            }
            else => std::future::pending().await,
        }
    }

    /// Closing a socket with unread bytes resets it, and the peer would never see its last answers.
    pub(super) async fn close(self) {
        let Wire { mut stream, output, .. } = self;
        let farewell = async {
            stream.write_all(&output).await?;
            stream.shutdown().await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        };
        let _ = timeout(CLOSING_WAIT, farewell).await;
    }
}

/// The sizes of the first packet's fixed header and of all of it, once the header has come.
fn measure(bytes: &[u8]) -> Result<Option<(usize, usize)>, DecodeError> {
    let mut length = 0;
    for (place, byte) in bytes.iter().skip(1).take(4).enumerate() {
        length |= usize::from(byte & 0x7f) << (7 * place);
        if byte & 0x80 == 0 {
            return Ok(Some((place + 2, place + 2 + length)));
        }
    }
    if bytes.len() > 4 { Err(DecodeError::InvalidLength) } else { Ok(None) }
}

fn varint_bytes(value: usize) -> usize {
    value.max(1).ilog2() as usize / 7 + 1
}

/// A packet's reason string, if it has one.
fn reason_of(packet: &mut Packet) -> Option<&mut Option<bytestring::ByteString>> {
    let reason = match packet {
        Packet::ConnectAck(ack) => &mut ack.reason_string,
        Packet::PublishAck(ack) | Packet::PublishReceived(ack) => &mut ack.reason_string,
        Packet::SubscribeAck(ack) => &mut ack.reason_string,
        Packet::Disconnect(disconnect) => &mut disconnect.reason_string,
        _ => return None,
    };
    reason.is_some().then_some(reason)
}
