//! Accepts packets that real clients and brokers send, but that the codec would refuse or that are too large to give to
//! it.
//!
//! A peer sends such a packet again on each connection, so refusing it would stop that peer for good.

use std::num::NonZeroU16;

use bytes::{Buf, Bytes, BytesMut};
use rmqtt_codec::error::DecodeError;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{Codec, Packet, PublishAckReason};
use tokio_util::codec::Decoder;

use super::wire::Version;

pub(super) const CONNECT: u8 = 0x10;
pub(super) const PUBLISH: u8 = 0x30;
const PUBACK: u8 = 0x40;
/// Offsets in the body of a CONNECT.
const FLAGS_AT: usize = 7;
const PROPERTIES_AT: usize = 10;
const CLEAN_START: u8 = 2;
/// Mosquitto's answer to a message over its `message_size_limit`, though the standard has it only in DISCONNECT.
const PACKET_TOO_LARGE: u8 = 0x95;

/// Decodes one whole packet of MQTT 5, whose fixed header is `header` bytes long.
pub(super) fn decode(codec: &mut Codec, mut packet: BytesMut, header: usize) -> Result<Option<Packet>, DecodeError> {
    let first = packet[0];
    let body = &mut packet[header..];
    let mut plain = None;
    match first & 0xf0 {
        // Paho reconnects with no id and without Clean Start, which MQTT 5 allows.
        CONNECT if body.get(PROPERTIES_AT..).and_then(after_properties).is_some_and(|id| id.starts_with(&[0, 0])) => {
            body[FLAGS_AT] |= CLEAN_START;
        }
        PUBACK if body.get(2).is_some_and(|code| PublishAckReason::try_from(*code).is_err()) => {
            let is_too_large = body[2] == PACKET_TOO_LARGE;
            body[2] =
                if is_too_large { PublishAckReason::PayloadFormatInvalid } else { PublishAckReason::UnspecifiedError }
                    .into();
        }
        PUBLISH => plain = without_properties(first, body),
        _ => {}
    }
    match (codec.decode(&mut packet), plain) {
        (Err(_), Some(plain)) => {
            *codec = Codec::default();
            Ok(Some(Packet::Publish(plain)))
        }
        (decoded, _) => Ok(decoded?.map(|(packet, _)| packet)),
    }
}

/// The message without its properties, for when those are malformed. Properties are not passed on anyway.
fn without_properties(flags: u8, body: &[u8]) -> Option<Box<Publish>> {
    let (publish, properties) = start_of_publish(flags, body).ok()?;
    let payload = after_properties(properties).filter(|_| properties.first() != Some(&0))?;
    Some(Box::new(Publish { payload: Bytes::copy_from_slice(payload), ..publish }))
}

/// Why the codec would refuse a message's topic, if it would.
pub(super) fn topic_error(body: &[u8]) -> Option<&'static str> {
    match split_topic(body)?.0 {
        [] => Some("the topic is empty"),
        topic => str::from_utf8(topic).is_err().then_some("the topic is not UTF-8"),
    }
}

/// Reads a message that is to be rejected. `body` may be only its beginning, and its topic may be anything.
pub(super) fn read_unacceptable(flags: u8, body: &Bytes, version: Version) -> Result<Box<Publish>, DecodeError> {
    let (publish, rest) = start_of_publish(flags, body)?;
    let payload = if version == Version::Five { after_properties(rest).unwrap_or_default() } else { rest };
    Ok(Box::new(Publish { payload: body.slice_ref(payload), ..publish }))
}

fn after_properties(bytes: &[u8]) -> Option<&[u8]> {
    let digits = bytes.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1;
    let length = bytes[..digits].iter().rfold(0, |length, byte| length << 7 | usize::from(byte & 0x7f));
    bytes.get(digits + length..)
}

fn split_topic(mut body: &[u8]) -> Option<(&[u8], &[u8])> {
    body.try_get_u16().ok().and_then(|length| body.split_at_checked(length.into()))
}

/// A message without its properties and payload, and the bytes that hold those.
fn start_of_publish(flags: u8, body: &[u8]) -> Result<(Publish, &[u8]), DecodeError> {
    let qos = QoS::try_from(flags >> 1 & 3)?;
    let (topic, mut rest) = split_topic(body).ok_or(DecodeError::InvalidLength)?;
    let mut packet_id = None;
    if qos != QoS::AtMostOnce {
        packet_id = Some(rest.try_get_u16().ok().and_then(NonZeroU16::new).ok_or(DecodeError::MalformedPacket)?);
    }
    let topic = String::from_utf8_lossy(topic).into_owned().into();
    let payload = Bytes::new();
    Ok((Publish { dup: false, retain: false, qos, topic, packet_id, payload, properties: None }, rest))
}
