//! Reading a CONNECT, and deciding whether to let its sender in.
//!
//! A browser cannot send one: whatever a page asks for, the first byte is a letter of an HTTP method or starts TLS.

use std::fmt::Display;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::time::Duration;

use hourglass_provider::Scope;
use hourglass_provider::api::request;
use hourglass_services::layer::Account;
use rmqtt_codec::error::DecodeError;
use rmqtt_codec::v5::{Connect, ConnectAckReason, Packet};
use tokio::time::{Instant, timeout};

use super::session_locks::Protection;
use super::wills::Will;
use super::{LONGEST_EXPIRY, Server, random_name};
use crate::connections::Origin;
use crate::inbound::client_label;
use crate::wire::{Frame, Wire, WireError};

const CONNECT_WAIT: Duration = Duration::from_secs(10);
const MAX_CLIENT_ID_BYTES: usize = 256;
/// How each token begins.
const TOKEN_START: &str = "hgt_";

/// A client that was let in.
pub(super) struct Admitted {
    pub(super) client: String,
    /// The client sent an empty id, and the server chose one.
    pub(super) is_nameless: bool,
    pub(super) resumes: bool,
    pub(super) expiry: u32,
    /// How long the client may be silent.
    pub(super) max_silence: Option<Duration>,
    pub(super) origin: Origin,
    pub(super) account: Account,
    pub(super) receive_max: Option<NonZeroU16>,
    pub(super) token: Option<String>,
    pub(super) token_name: Option<String>,
    pub(super) is_admin: bool,
    pub(super) may_publish: bool,
    pub(super) may_read: bool,
    pub(super) will: Option<Will>,
}

pub(super) enum Denial {
    Told(ConnectAckReason, String),
    /// The peer would not understand a CONNACK.
    Silent(String),
    /// The peer closed the connection, as a port check does.
    Left,
}

impl Denial {
    pub(super) fn new(reason: ConnectAckReason, detail: impl Display) -> Denial {
        Denial::Told(reason, detail.to_string())
    }
}

impl Admitted {
    pub(super) fn label(&self) -> String {
        client_label(&self.client)
    }
}

/// Whether this is the topic on which a bridging Mosquitto broker says that it is connected. That message is not a
/// reading, and if it were refused, the broker would send it again for ever and nothing else.
pub(super) fn is_bridge_state(topic: &str) -> bool {
    topic.starts_with("$SYS/broker/connection/") && topic.ends_with("/state")
}

impl Server {
    pub(super) async fn handshake(&self, wire: &mut Wire, address: IpAddr) -> Result<Admitted, Denial> {
        let connect = read_connect(wire).await?;
        wire.peer_max_bytes = connect.max_packet_size.map_or(usize::MAX, |size| size.get() as usize);
        if connect.auth_method.is_some() {
            let detail = "enhanced authentication is not supported; give a token as the password";
            return Err(Denial::new(ConnectAckReason::BadAuthenticationMethod, detail));
        }
        let admitted = self.identify(connect, address)?;
        if admitted.will.is_some() && !admitted.may_publish {
            let detail = "it has a will, and its token lacks the scope `publish`";
            return Err(Denial::new(ConnectAckReason::NotAuthorized, detail));
        }
        self.check_takeover(&admitted, &self.session_locks.protection(&admitted.client)).await?;
        if admitted.expiry > 0 && !self.session_locks.has_room_for(&admitted.client, &admitted.origin, self.max_clients)
        {
            let detail = format!(
                "this address and token have their share of the {} persistent sessions; raise --max-mqtt-clients",
                self.max_clients
            );
            return Err(Denial::new(ConnectAckReason::QuotaExceeded, detail));
        }
        let slot = wire.slot.as_ref().expect("a client's connection has a slot");
        if !slot.admit(&admitted.client, admitted.origin.clone(), Instant::now()) {
            let limit = self.max_connections;
            let fix = if limit < self.max_clients { "`ulimit -n`" } else { "--max-mqtt-clients" };
            let detail = format!("{limit} clients are connected, which is the limit; raise {fix}");
            return Err(Denial::new(ConnectAckReason::QuotaExceeded, detail));
        }
        Ok(admitted)
    }

    /// Whoever takes a session over disconnects its client, can read what it has collected, and can end it.
    pub(super) async fn check_takeover(&self, admitted: &Admitted, session: &Protection) -> Result<(), Denial> {
        let others_token = session.token.as_ref().filter(|name| admitted.token_name.as_ref() != Some(name));
        let error = match others_token {
            _ if admitted.is_admin => return Ok(()),
            _ if session.is_subscribed && !admitted.may_read => {
                "has subscriptions, and this token lacks the scope `read`".to_owned()
            }
            _ if session.reads_rejected => "reads `$rejected`, and this token lacks the scope `admin`".to_owned(),
            Some(name) if !self.is_revoked(name).await => {
                format!("has a session under the token `{name}`; use that token or another client id, or revoke it")
            }
            _ => return Ok(()),
        };
        Err(Denial::new(ConnectAckReason::NotAuthorized, format!("{} {error}", admitted.label())))
    }

    async fn is_revoked(&self, token_name: &str) -> bool {
        let answer = self.shared.provider.ask(request::Tokens).await;
        matches!(answer, Ok(tokens) if tokens.iter().all(|token| token.name != token_name))
    }

    fn identify(&self, connect: Connect, address: IpAddr) -> Result<Admitted, Denial> {
        // On loopback, a device may well still send the password of the broker that it had before.
        let token = connect.password.map(|password| String::from_utf8_lossy(&password).trim().to_owned());
        let token = token.filter(|token| self.demands_token || token.starts_with(TOKEN_START));
        let [may_publish, may_read, is_admin] = match &token {
            None if self.demands_token => {
                let detail = "this port is open to the network, so the password must be a token; make one with \
                              `hourglass token create`";
                return Err(Denial::new(ConnectAckReason::NotAuthorized, detail));
            }
            None => [true; 3],
            Some(token) => {
                let tokens = self.tokens.borrow();
                let detail =
                    "the password is no token of this node's, or was revoked; make one with `hourglass token create`";
                let scopes =
                    tokens.scopes(token).ok_or_else(|| Denial::new(ConnectAckReason::BadUserNameOrPassword, detail))?;
                [Scope::Publish, Scope::Read, Scope::Admin]
                    .map(|scope| scopes.contains(&scope) || scopes.contains(&Scope::Admin))
            }
        };
        let client = &*connect.client_id;
        if client.len() > MAX_CLIENT_ID_BYTES || client.contains(char::is_control) {
            let detail = format!("a client id is at most {MAX_CLIENT_ID_BYTES} bytes of printable text");
            return Err(Denial::new(ConnectAckReason::ClientIdentifierNotValid, detail));
        }
        let is_nameless = client.is_empty();
        let client = if client.is_empty() { random_name() } else { client.into() };
        let max_silence = (connect.keep_alive > 0).then(|| Duration::from_secs(connect.keep_alive.into()) * 3 / 2);
        let token_name = token.as_ref().and_then(|token| self.tokens.borrow().name(token).map(str::to_owned));
        let will = connect.last_will.filter(|will| !is_bridge_state(&will.topic));
        let origin = token_name.as_ref().map_or_else(|| address.to_string(), |name| format!("{address} {name}"));
        // A client without an id gets a new one for each connection.
        let account = Account { client: if is_nameless { &origin } else { &client }.clone(), origin: origin.clone() };
        Ok(Admitted {
            will: will.map(|will| Will::new(&client, token_name.clone(), account.clone(), will, max_silence)),
            origin: origin.into(),
            account,
            client,
            is_nameless,
            resumes: !connect.clean_start,
            expiry: connect.session_expiry_interval_secs.min(LONGEST_EXPIRY.as_secs() as u32),
            max_silence,
            receive_max: connect.receive_max,
            token,
            token_name,
            is_admin,
            may_publish,
            may_read,
        })
    }
}

async fn read_connect(wire: &mut Wire) -> Result<Connect, Denial> {
    let Ok(received) = timeout(CONNECT_WAIT, wire.receive()).await else {
        return Err(Denial::Silent(format!("it sent no CONNECT within {CONNECT_WAIT:?}")));
    };
    Err(match received {
        Ok(Frame::Packet(Packet::Connect(connect))) => return Ok(*connect),
        Ok(_) | Err(WireError::Closed | WireError::Io(_)) => Denial::Left,
        Err(WireError::Malformed(DecodeError::UnsupportedProtocolLevel)) => Denial::new(
            ConnectAckReason::UnsupportedProtocolVersion,
            "it speaks none of MQTT 3.1, 3.1.1 and 5; if it is a Mosquitto bridge, give it `try_private false`",
        ),
        Err(WireError::Malformed(DecodeError::InvalidClientId)) => {
            Denial::new(ConnectAckReason::ClientIdentifierNotValid, "a session can only be resumed with a client id")
        }
        Err(error @ WireError::Malformed(_)) => Denial::new(ConnectAckReason::MalformedPacket, error),
        Err(WireError::TooLarge { size, limit }) => {
            Denial::Silent(format!("its CONNECT is {size} bytes long, and the limit is {limit}"))
        }
        Err(error @ (WireError::NotMqtt | WireError::Evicted)) => Denial::Silent(error.to_string()),
    })
}
