//! A socket that carries packets, with a buffer each way.
//!
//! The codec is shown only whole packets, so memory follows the bytes that have come and not those that are promised.
//! Of a message that is over the limit only the beginning is kept, and the rest is read and dropped.

use std::io;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use hourglass_runtime::sockets::KEEPALIVE;
use hourglass_runtime::tls::Stream;
use rmqtt_codec::error::DecodeError;
use rmqtt_codec::types::{MQTT_LEVEL_5, Publish, QoS};
use rmqtt_codec::v5::Packet;
use rmqtt_codec::{v3, v5};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::codec::{Decoder, Encoder};

use super::connections::Slot;
use super::leniency::{self, CONNECT, PUBLISH};
use super::{RETRY, version3};

/// Room for a will of the largest size, before anyone has shown a token.
const MAX_CONNECT_BYTES: usize = 256 << 10;
/// A quiet connection keeps only the smaller buffer.
const QUIET_READ: usize = 1 << 10;
const BUSY_READ: usize = 64 << 10;
/// No message is added while this much waits to be written.
const SENDING_BYTES: usize = 64 << 10;
/// While a peer leaves this much unread, beyond one packet, nothing is read from it, since each answer would add to the
/// backlog.
const BACKED_UP_BYTES: usize = 1 << 20;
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
    /// A message over the limit, and how much of it is still to be read past.
    oversized: Option<(Frame, usize)>,
    /// A client's connection shares the server's limits with the others.
    pub(super) slot: Option<Slot>,
    /// Writing has failed. What the peer sent before that is still read.
    has_write_failed: bool,
}

pub(super) enum Frame {
    Packet(Packet),
    /// A message that can be answered but never accepted, and why. Its payload may have been cut.
    Unacceptable(Box<Publish>, String),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum WireError {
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
    #[error("connections or memory ran short, and it had stalled or its address and token had the most connections")]
    Evicted,
}

impl Wire {
    pub(super) fn from_client(stream: Stream, slot: Slot, max_packet_bytes: usize) -> Wire {
        Wire { awaits_connect: true, slot: Some(slot), ..Wire::on(stream, Version::Three, max_packet_bytes) }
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
            oversized: None,
            slot: None,
            has_write_failed: false,
        }
    }

    /// The next frame among the bytes that have been read.
    pub(super) fn take(&mut self) -> Result<Option<Frame>, WireError> {
        let frame = self.decode()?;
        let is_incomplete = frame.is_none() && (self.oversized.is_some() || !self.input.is_empty());
        let limit = self.packet_limit();
        match &mut self.slot {
            Some(slot) if is_incomplete => {
                let size = measure(&self.input)?.map_or(0, |(_, size)| size.min(limit));
                slot.begin_packet(size, Instant::now());
            }
            Some(slot) => slot.end_packet(),
            None => {}
        }
        Ok(frame)
    }

    fn packet_limit(&self) -> usize {
        if self.awaits_connect { MAX_CONNECT_BYTES } else { self.max_packet_bytes }
    }

    /// While this is true, the socket is not read.
    pub(super) fn is_waiting_for_memory(&self) -> bool {
        self.slot.as_ref().is_some_and(Slot::is_waiting_for_memory)
    }

    fn decode(&mut self) -> Result<Option<Frame>, WireError> {
        if let Some((_, left)) = &mut self.oversized {
            let skipped = self.input.len().min(*left);
            self.input.advance(skipped);
            *left -= skipped;
            return Ok(self.oversized.take_if(|(_, left)| *left == 0).map(|(frame, _)| frame));
        }
        if self.awaits_connect && self.input.first().is_some_and(|first| *first != CONNECT) {
            return Err(WireError::NotMqtt);
        }
        let Some((header, size)) = measure(&self.input)? else { return Ok(None) };
        let first = self.input[0];
        let limit = self.packet_limit();
        let is_message = first & 0xf0 == PUBLISH;
        if size > limit && !is_message {
            return Err(WireError::TooLarge { size, limit });
        }
        if self.input.len() < size.min(limit) {
            return Ok(None);
        }
        if size > limit {
            let body = self.input.split_to(limit).freeze().slice(header..);
            let reason = format!("its packet of {size} bytes is over --max-item-size");
            self.oversized = Some((
                Frame::Unacceptable(leniency::read_unacceptable(first, &body, self.version)?, reason),
                size - limit,
            ));
            return self.decode();
        }
        if is_message && let Some(reason) = leniency::topic_error(&self.input[header..size]) {
            let body = self.input.split_to(size).freeze().slice(header..);
            return Ok(Some(Frame::Unacceptable(
                leniency::read_unacceptable(first, &body, self.version)?,
                reason.to_owned(),
            )));
        }
        let is_connect = std::mem::take(&mut self.awaits_connect);
        if is_connect && let [0, 4, b'M', b'Q', b'T', b'T', MQTT_LEVEL_5, ..] = self.input[header..size] {
            self.version = Version::Five;
        }
        let packet = match self.version {
            Version::Three => self.three.decode(&mut self.input)?.map(|(packet, _)| version3::upgrade(packet)),
            Version::Five => leniency::decode(&mut self.five, self.input.split_to(size), header)?,
        };
        Ok(packet.map(Frame::Packet))
    }

    /// Waits for one frame. This is for the handshake, when nothing else uses the connection.
    pub(super) async fn receive(&mut self) -> Result<Frame, WireError> {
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
        if !fits || self.has_write_failed {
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
        self.output.len() + held < SENDING_BYTES && !self.has_write_failed
    }

    pub(super) fn is_backed_up(&self) -> bool {
        self.output.len() > self.max_packet_bytes + BACKED_UP_BYTES
    }

    /// Writes or reads once, and returns whether it read. It is cancel safe.
    pub(super) async fn transfer(&mut self, may_read: bool) -> Result<bool, WireError> {
        self.input.reserve(self.read_bytes);
        for buffer in [&mut self.input, &mut self.output] {
            if buffer.is_empty() && buffer.try_reclaim(4 * BUSY_READ) {
                *buffer = BytesMut::with_capacity(BUSY_READ);
            }
        }
        let is_waiting = self.is_waiting_for_memory();
        let is_secured = matches!(self.stream, Stream::Right(_));
        let has_output = !self.output.is_empty();
        let (mut reader, mut writer) = tokio::io::split(&mut self.stream);
        let write = async {
            if has_output { writer.write_buf(&mut self.output).await.map(drop) } else { writer.flush().await }
        };
        tokio::select! {
            biased;
            () = evicted(&mut self.slot) => Err(WireError::Evicted),
            written = write, if has_output || self.is_unflushed => {
                self.is_unflushed = is_secured && has_output && written.is_ok();
                if written.is_err() {
                    self.has_write_failed = true;
                    self.output.clear();
                }
                Ok(false)
            }
            read = reader.read_buf(&mut self.input), if may_read && !is_waiting => {
                // Few clients send TLS's close_notify, so an unexpected end counts as a normal one.
                let read = read.or_else(|error| if error.kind() == io::ErrorKind::UnexpectedEof { Ok(0) } else { Err(error) });
                let read = read?;
                if let Some(slot) = &mut self.slot {
                    slot.on_read(read, Instant::now);
                }
                self.read_bytes = match read {
                    0 => return Err(WireError::Closed),
                    1..QUIET_READ => QUIET_READ,
                    _ => BUSY_READ,
                };
                Ok(true)
            }
            () = async { sleep(RETRY).await }, if is_waiting => Ok(false),
        }
    }

    /// Closing a socket with unread bytes resets it, and the peer would never see its last answers. So the rest is read,
    /// and this returns how many messages of QoS 0 were in it, which the peer does not send again.
    pub(super) async fn close(mut self) -> u64 {
        let mut slot = self.slot.take();
        let mut dropped = 0;
        if let Some(slot) = &mut slot {
            slot.leave();
        }
        let output = std::mem::take(&mut self.output);
        // Without its slot, the connection has no memory for whole packets.
        let mut left = self.oversized.take().map_or(0, |(_, left)| left);
        let drain = async {
            if self.stream.write_all(&output).await.is_ok() {
                let _ = self.stream.shutdown().await;
            }
            loop {
                while let Some(first) = skip_packet(&mut self.input, &mut left) {
                    dropped += u64::from(!self.awaits_connect && first & 0xf6 == PUBLISH);
                }
                self.input.reserve(self.read_bytes);
                if !matches!(self.stream.read_buf(&mut self.input).await, Ok(1..)) {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            _ = timeout(CLOSING_WAIT, drain) => {}
            () = evicted(&mut slot) => {}
        }
        dropped
    }
}

async fn evicted(slot: &mut Option<Slot>) {
    match slot {
        Some(slot) => slot.evicted().await,
        None => std::future::pending().await,
    }
}

/// Skips the `left` bytes of one packet. If the next header has arrived, returns its first byte and starts skipping
/// that packet.
fn skip_packet(input: &mut BytesMut, left: &mut usize) -> Option<u8> {
    let skipped = input.len().min(*left);
    input.advance(skipped);
    *left -= skipped;
    match measure(input) {
        Ok(next) => next.map(|(_, size)| {
            *left = size;
            input[0]
        }),
        Err(_) => {
            *left = usize::MAX;
            *input = BytesMut::new();
            None
        }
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
