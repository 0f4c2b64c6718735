//! What a client's session remembers, and how a persistent one is stored at the provider.
//!
//! ```text
//! "mqtt/s/" client id              -> the session, as MessagePack with named fields
//! "mqtt/q/" client id, 0, packet id -> a checksum of the unreleased QoS 2 message that came under that id
//! ```
//!
//! It is safe to resume from any earlier copy of a session, since that can only repeat a QoS 0 or 1 message. So a
//! session is saved only when its subscriptions change, and before each step of QoS 2.

use std::collections::{BTreeMap, HashMap};
use std::num::{NonZeroU16, NonZeroU32};

use hourglass_model::codec;
use hourglass_provider::api::{Checkpoint, Problem, request};
use hourglass_runtime::handle::ProviderHandle;
use serde::{Deserialize, Serialize};

use super::discards::SERVER;
use super::{Shared, read_checkpoints, retry_until_ok, write_checkpoints};

const SESSIONS: &[u8] = b"mqtt/s/";
const UNRELEASED: &[u8] = b"mqtt/q/";

/// Names a subscription within its session, and is never used again.
pub(super) type Key = u64;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Session {
    pub(super) client: String,
    /// How many more seconds it may last without a connection.
    pub(super) expiry: u32,
    pub(super) is_stored: bool,
    /// Where its client last came from, for sharing the limit on sessions.
    #[serde(default)]
    pub(super) origin: String,
    /// The name of the token that its client last used.
    #[serde(default)]
    pub(super) token: Option<String>,
    pub(super) subscriptions: BTreeMap<Key, Subscription>,
    /// The messages that were sent, and that the client is not done with.
    pub(super) flights: BTreeMap<NonZeroU16, Flight>,
    last_key: Key,
    last_id: u16,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Subscription {
    pub(super) filter: String,
    pub(super) qos: u8,
    pub(super) identifier: Option<NonZeroU32>,
    /// The circuit's name or id. A subscription to gap notices has no circuit.
    pub(super) circuit: Option<String>,
    /// Each line through this offset is in flight, or is done with.
    pub(super) sent: u64,
    #[serde(skip)]
    pub(super) acknowledged: u64,
    /// The circuit is read only up to this offset.
    #[serde(skip)]
    pub(super) end: Option<u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Flight {
    pub(super) subscription: Key,
    pub(super) offset: u64,
    pub(super) stage: Awaited,
    /// The message was sent on the current connection.
    #[serde(skip)]
    pub(super) is_on_wire: bool,
}

/// The packet that a message in flight waits for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Awaited {
    Puback,
    Pubrec,
    Pubcomp,
}

/// The packet ids of a client's QoS 2 messages that are accepted and not yet released, each with its checksum.
#[derive(Default)]
pub(super) struct Unreleased {
    pub(super) ids: HashMap<NonZeroU16, u32>,
    /// The prefix of the keys under which the ids are stored, if the session is persistent.
    prefix: Option<Vec<u8>>,
}

impl Session {
    pub(super) fn new(client: String, expiry: u32) -> Session {
        Session { client, expiry, is_stored: expiry > 0, ..Session::default() }
    }

    pub(super) async fn load_all(shared: &Shared) -> Vec<Session> {
        let mut sessions = Vec::new();
        for (key, value) in retry_until_ok(|| read_checkpoints(&shared.provider, SESSIONS.to_vec())).await {
            match codec::decode(&value) {
                Ok(session) => sessions.push(session),
                Err(error) => {
                    shared.discards.add(SERVER, "a stored session could not be read", None, error);
                    let _ = write_checkpoints(&shared.provider, vec![Checkpoint { key, value: None }]).await;
                }
            }
        }
        sessions
    }

    /// How many messages its circuits hold or are owed, as far as this node knows.
    pub(super) async fn undelivered(&self, provider: &ProviderHandle) -> u64 {
        let mut count = 0;
        for circuit in self.subscriptions.values().filter_map(|subscription| subscription.circuit.clone()) {
            if let Ok(view) = provider.ask(request::Circuit { circuit }).await {
                count += view.managed.map_or(0, |it| it.last_offset.saturating_sub(it.acked_offset));
                count += view.links.iter().map(|link| link.backlog).sum::<u64>();
            }
        }
        count
    }

    pub(super) fn checkpoints(&self) -> Vec<Checkpoint> {
        Vec::from_iter(self.is_stored.then(|| Checkpoint { key: self.key(), value: Some(codec::encode(self)) }))
    }

    fn key(&self) -> Vec<u8> {
        [SESSIONS, self.client.as_bytes()].concat()
    }

    pub(super) async fn save(&self, provider: &ProviderHandle) -> Result<(), Problem> {
        write_checkpoints(provider, self.checkpoints()).await
    }

    pub(super) async fn unreleased(&self, provider: &ProviderHandle) -> Result<Unreleased, Problem> {
        if !self.is_stored {
            return Ok(Unreleased::default());
        }
        // No client id holds a control character.
        let prefix = [UNRELEASED, self.client.as_bytes(), &[0]].concat();
        let read = |(key, value): &(Vec<u8>, Vec<u8>)| {
            Some((NonZeroU16::new(u16::from_be_bytes(*key.last_chunk()?))?, u32::from_be_bytes(*value.first_chunk()?)))
        };
        let ids = read_checkpoints(provider, prefix.clone()).await?.iter().filter_map(read).collect();
        Ok(Unreleased { ids, prefix: Some(prefix) })
    }

    /// The circuits go first, so that a crash leaves none that no session knows of.
    pub(super) async fn end(&self, provider: &ProviderHandle) -> Result<(), Problem> {
        let circuits = self.subscriptions.values().filter_map(|subscription| subscription.circuit.clone());
        futures::future::join_all(circuits.map(|circuit| provider.ask(request::DeleteCircuit { circuit }))).await;
        let unreleased = self.unreleased(provider).await?;
        let ids = unreleased.ids.keys().filter_map(|id| unreleased.note(*id, None)).map(|note| *note);
        write_checkpoints(
            provider,
            ids.chain(self.is_stored.then(|| Checkpoint { key: self.key(), value: None })).collect(),
        )
        .await
    }

    pub(super) fn add(&mut self, subscription: Subscription) -> Key {
        self.last_key += 1;
        self.subscriptions.insert(self.last_key, subscription);
        self.last_key
    }

    pub(super) fn find(&self, filter: &str) -> Option<Key> {
        self.subscriptions.iter().find(|(_, subscription)| subscription.filter == filter).map(|(key, _)| *key)
    }

    /// The limits on subscriptions and on messages in flight leave ids to spare.
    pub(super) fn free_id(&mut self) -> NonZeroU16 {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if let Some(id) = NonZeroU16::new(self.last_id).filter(|id| !self.flights.contains_key(id)) {
                return id;
            }
        }
    }

    /// The offset to acknowledge for each circuit on which the client has made progress, or with `all` for every
    /// circuit.
    pub(super) fn take_acknowledgements(&mut self, all: bool) -> Vec<(String, u64)> {
        let mut first_in_flight = HashMap::new();
        for Flight { subscription, offset, .. } in self.flights.values() {
            first_in_flight.entry(*subscription).and_modify(|first| *first = *offset.min(first)).or_insert(*offset);
        }
        let due = self.subscriptions.iter_mut().filter_map(|(key, subscription)| {
            let done = first_in_flight.get(key).map_or(subscription.sent, |first| first.saturating_sub(1));
            let is_due = subscription.acknowledged < done || all;
            subscription.acknowledged = done;
            Some((subscription.circuit.as_ref().filter(|_| is_due)?.clone(), done))
        });
        due.collect()
    }
}

impl Unreleased {
    /// The record that stores an unreleased id or, without a checksum, deletes it.
    pub(super) fn note(&self, id: NonZeroU16, checksum: Option<u32>) -> Option<Box<Checkpoint>> {
        let key = [self.prefix.as_deref()?, &id.get().to_be_bytes()].concat();
        Some(Box::new(Checkpoint { key, value: checksum.map(|checksum| checksum.to_be_bytes().to_vec()) }))
    }
}
