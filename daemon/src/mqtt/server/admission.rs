//! Reading a CONNECT, and deciding whether to let its sender in.
//!
//! A browser cannot send one: whatever a page asks for, the first byte is a letter of an HTTP method or starts TLS.

use std::fmt::Display;
use std::num::NonZeroU16;
use std::time::Duration;

use bytes::Bytes;
use bytestring::ByteString;
use hourglass_hcdl::excerpt;
use hourglass_provider::Scope;
use rmqtt_codec::error::DecodeError;
use rmqtt_codec::v5::{Connect, ConnectAckReason, Packet};
use tokio::time::timeout;

use super::{LONGEST_EXPIRY, Server, random_name};
use crate::mqtt::wire::{Fault, Frame, Wire};

const CONNECT_WAIT: Duration = Duration::from_secs(10);
const MAX_CLIENT_ID_BYTES: usize = 256;
/// How each token begins.
const TOKEN_START: &str = "hgt_";

/// A client that was let in.
pub(super) struct Guest {
    pub(super) client: String,
    /// It left its id to the server.
    pub(super) is_nameless: bool,
    pub(super) resumes: bool,
    pub(super) expiry: u32,
    pub(super) keep_alive: Option<Duration>,
    pub(super) receive_max: Option<NonZeroU16>,
    pub(super) token: Option<String>,
    pub(super) may_publish: bool,
    pub(super) may_read: bool,
    pub(super) will: Option<Will>,
}

pub(super) struct Will {
    pub(super) topic: ByteString,
    pub(super) payload: Bytes,
    pub(super) delay: Duration,
}

pub(super) enum Denial {
    Told(ConnectAckReason, String),
    /// It would not understand an answer.
    Silent(String),
    /// It went away by itself, as a check of the port does.
    Left,
}

impl Denial {
    pub(super) fn new(reason: ConnectAckReason, detail: impl Display) -> Denial {
        Denial::Told(reason, detail.to_string())
    }
}

impl Guest {
    pub(super) fn label(&self) -> String {
        label(&self.client)
    }
}

pub(super) fn label(client: &str) -> String {
    format!("the client `{}`", excerpt(client))
}

/// A Mosquitto broker that bridges to this node says here whether it is connected. That is no reading, and were it
/// refused, the broker would send it again for ever and nothing else.
pub(super) fn is_bridge_state(topic: &str) -> bool {
    topic.starts_with("$SYS/broker/connection/") && topic.ends_with("/state")
}

impl Server {
    pub(super) async fn greet(&self, wire: &mut Wire, has_room: bool) -> Result<Guest, Denial> {
        let connect = read_connect(wire).await?;
        wire.peer_max_bytes = connect.max_packet_size.map_or(usize::MAX, |size| size.get() as usize);
        if !has_room {
            let limit = self.max_connections;
            let mend = if limit < self.max_clients { "`ulimit -n`" } else { "--max-mqtt-clients" };
            let detail = format!("{limit} clients are connected, which is the limit; raise {mend}");
            return Err(Denial::new(ConnectAckReason::QuotaExceeded, detail));
        }
        if connect.auth_method.is_some() {
            let detail = "enhanced authentication is not supported; give a token as the password";
            return Err(Denial::new(ConnectAckReason::BadAuthenticationMethod, detail));
        }
        let guest = self.identify(connect)?;
        self.check_will(&guest)?;
        if !guest.may_read && self.seats.is_subscribed(&guest.client) {
            let detail = format!("{} has subscriptions, and this token lacks the scope `read`", guest.label());
            return Err(Denial::new(ConnectAckReason::NotAuthorized, detail));
        }
        if guest.expiry > 0 && !self.seats.has_room_for(&guest.client, self.max_clients) {
            let detail =
                format!("{} sessions are kept, which is the limit; raise --max-mqtt-clients", self.max_clients);
            return Err(Denial::new(ConnectAckReason::QuotaExceeded, detail));
        }
        Ok(guest)
    }

    fn identify(&self, connect: Connect) -> Result<Guest, Denial> {
        // On loopback, a device may well still send the password of the broker that it had before.
        let token = connect.password.map(|password| String::from_utf8_lossy(&password).trim().to_owned());
        let token = token.filter(|token| self.demands_token || token.starts_with(TOKEN_START));
        let [may_publish, may_read] = match &token {
            None if self.demands_token => {
                let detail = "this port is open to the network, so the password must be a token; make one with \
                              `hourglass token create`";
                return Err(Denial::new(ConnectAckReason::NotAuthorized, detail));
            }
            None => [true; 2],
            Some(token) => {
                let tokens = self.tokens.borrow();
                let detail =
                    "the password is no token of this node's, or was revoked; make one with `hourglass token create`";
                let scopes =
                    tokens.scopes(token).ok_or_else(|| Denial::new(ConnectAckReason::BadUserNameOrPassword, detail))?;
                [Scope::Publish, Scope::Read].map(|scope| scopes.contains(&scope) || scopes.contains(&Scope::Admin))
            }
        };
        let client = &*connect.client_id;
        if client.len() > MAX_CLIENT_ID_BYTES || client.contains(char::is_control) {
            let detail = format!("a client id is at most {MAX_CLIENT_ID_BYTES} bytes of printable text");
            return Err(Denial::new(ConnectAckReason::ClientIdentifierNotValid, detail));
        }
        Ok(Guest {
            client: if client.is_empty() { random_name() } else { client.to_owned() },
            is_nameless: client.is_empty(),
            resumes: !connect.clean_start,
            expiry: connect.session_expiry_interval_secs.min(LONGEST_EXPIRY.as_secs() as u32),
            keep_alive: (connect.keep_alive > 0).then(|| Duration::from_secs(connect.keep_alive.into())),
            receive_max: connect.receive_max,
            token,
            may_publish,
            may_read,
            will: connect.last_will.filter(|will| !is_bridge_state(&will.topic)).map(|will| Will {
                topic: will.topic,
                payload: will.message,
                delay: Duration::from_secs(will.will_delay_interval_sec.unwrap_or(0).into()),
            }),
        })
    }

    fn check_will(&self, guest: &Guest) -> Result<(), Denial> {
        match &guest.will {
            Some(_) if !guest.may_publish => Err(Denial::new(
                ConnectAckReason::NotAuthorized,
                "it has a will, and its token lacks the scope `publish`",
            )),
            Some(will) if will.topic.is_empty() || will.topic.contains(['+', '#']) => {
                Err(Denial::new(ConnectAckReason::TopicNameInvalid, "its will's topic is empty, or holds a wildcard"))
            }
            _ => Ok(()),
        }
    }
}

async fn read_connect(wire: &mut Wire) -> Result<Connect, Denial> {
    let Ok(received) = timeout(CONNECT_WAIT, wire.receive()).await else {
        return Err(Denial::Silent(format!("it sent no CONNECT within {CONNECT_WAIT:?}")));
    };
    Err(match received {
        Ok(Frame::Packet(Packet::Connect(connect))) => return Ok(*connect),
        Ok(_) | Err(Fault::Closed | Fault::Io(_)) => Denial::Left,
        Err(Fault::Malformed(DecodeError::UnsupportedProtocolLevel)) => Denial::new(
            ConnectAckReason::UnsupportedProtocolVersion,
            "it speaks none of MQTT 3.1, 3.1.1 and 5; if it is a Mosquitto bridge, give it `try_private false`",
        ),
        Err(Fault::Malformed(DecodeError::InvalidClientId)) => {
            Denial::new(ConnectAckReason::ClientIdentifierNotValid, "a session can only be resumed with a client id")
        }
        Err(fault @ Fault::Malformed(_)) => Denial::new(ConnectAckReason::MalformedPacket, fault),
        Err(Fault::TooLarge { size, limit }) => {
            Denial::Silent(format!("its CONNECT is {size} bytes long, and the limit is {limit}"))
        }
        Err(fault @ Fault::NotMqtt) => Denial::Silent(fault.to_string()),
    })
}
