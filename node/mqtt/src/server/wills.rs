//! Wills. Each is stored at the provider from its client's CONNECT until it is published or cancelled, so that a
//! restart loses none.
//!
//! ```text
//! "mqtt/w/" random name -> the will, as MessagePack with named fields
//! ```
//!
//! A stop or a crash of the node is not the client's failure. So a will that is found at the start is published only if
//! its client has not come back within the time that it may be silent.
//!
//! A will that finds no room waits for room, but only until its client is back. Published after that, it would follow
//! newer messages.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::shares::Shares;
use hourglass_model::{codec, excerpt};
use hourglass_provider::api::Checkpoint;
use hourglass_services::layer::Account;
use rmqtt_codec::v5::LastWill;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::sleep;

use super::random_name;
use crate::discards::SERVER;
use crate::inbound::{RefusalKind, Sender, publish_alone};
use crate::{RETRY, Shared, read_checkpoints, retry_until_ok, write_checkpoints};

const WILLS: &[u8] = b"mqtt/w/";
/// How long a client without a keep-alive has to come back after a restart.
const DEFAULT_MAX_SILENCE: Duration = Duration::from_secs(60);
/// How often a waiting will is tried again. Thousands may wait, and each try searches the buffer for room.
const WAITING_RETRY: Duration = Duration::from_secs(2);
/// The memory for waiting wills. A client that makes up a new id for each connection leaves one each time.
const WAITING_BYTES: usize = 64 << 20;
/// About what a waiting will takes beside its topic and payload.
const WILL_OVERHEAD: usize = 4 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct Will {
    name: String,
    client: String,
    /// The name of its client's token.
    #[serde(default)]
    token: Option<String>,
    account: Account,
    topic: String,
    payload: Bytes,
    pub(super) delay: Duration,
    /// How long its client may be silent.
    #[serde(rename = "patience")]
    max_silence: Duration,
    /// Set once the will was due and found no room.
    #[serde(skip)]
    place: Option<Place>,
}

/// The memory that waiting wills take, by origin.
#[derive(Clone, Default)]
pub(crate) struct WaitingWills(Arc<Mutex<Shares<String>>>);

/// One will's part of that memory, until this is dropped.
struct Place {
    all: WaitingWills,
    origin: String,
    bytes: usize,
}

/// Tells the wills that were loaded at startup when their clients reconnect. A client is recognised by its token
/// together with its id or an equal will, since many clients make up a new id for each connection.
#[derive(Default)]
pub(super) struct Reconnections(HashMap<u64, watch::Sender<bool>>);

impl Will {
    pub(super) fn new(
        client: &str,
        token: Option<String>,
        account: Account,
        will: LastWill,
        max_silence: Option<Duration>,
    ) -> Will {
        Will {
            name: random_name(),
            client: client.to_owned(),
            token,
            account,
            topic: will.topic.to_string(),
            payload: will.message,
            delay: Duration::from_secs(will.will_delay_interval_sec.unwrap_or(0).into()),
            max_silence: max_silence.unwrap_or(DEFAULT_MAX_SILENCE),
            place: None,
        }
    }

    pub(super) async fn load_all(shared: &Shared) -> Vec<Will> {
        let mut wills = Vec::new();
        for (key, value) in retry_until_ok(|| read_checkpoints(&shared.provider, WILLS.to_vec())).await {
            match codec::decode(&value) {
                Ok(will) => wills.push(will),
                Err(error) => {
                    shared.discards.add(SERVER, "will not published", Some(1), error);
                    let _ = write_checkpoints(&shared.provider, vec![Checkpoint { key, value: None }]).await;
                }
            }
        }
        wills
    }

    pub(super) fn note(&self) -> Checkpoint {
        Checkpoint { value: Some(codec::encode(self)), ..self.deletion() }
    }

    fn deletion(&self) -> Checkpoint {
        Checkpoint { key: [WILLS, self.name.as_bytes()].concat(), value: None }
    }

    pub(super) async fn cancel(self, shared: &Shared) {
        while write_checkpoints(&shared.provider, vec![self.deletion()]).await.is_err() && !*shared.stopping.borrow() {
            sleep(RETRY).await;
        }
    }

    pub(super) async fn give_up(self, shared: &Shared, cause: &str) {
        let detail = format!("of the client `{}` on `{}`: {cause}", excerpt(&self.client), excerpt(&self.topic));
        shared.discards.add(SERVER, "will not published", Some(1), detail);
        self.cancel(shared).await;
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.place.is_some()
    }

    /// The stored will is deleted in the commit that stores its message. A will that has to wait is returned, with the
    /// delay until its next try. If the node is stopping, the will stays stored for the next start.
    pub(super) async fn try_publish(mut self, shared: &Shared) -> Option<Will> {
        let topic = self.topic.as_str().into();
        let mut sender = Sender::client(&self.client, self.account.clone());
        if self.is_waiting() {
            sender.room_timeout = Duration::ZERO;
        }
        let refusal = publish_alone(shared, sender, topic, self.payload.clone(), self.deletion()).await.err()?;
        if !matches!(refusal.why, RefusalKind::Full | RefusalKind::Away) || *shared.stopping.borrow() {
            return None;
        }
        let bytes = self.topic.len() + self.payload.len() + WILL_OVERHEAD;
        self.place = self.place.take().or_else(|| shared.waiting_wills.admit(&self.account.origin, bytes));
        if !self.is_waiting() {
            self.give_up(shared, "too many wills are waiting for room").await;
            return None;
        }
        Some(Will { delay: WAITING_RETRY, ..self })
    }

    /// Tries until the will is published, the node stops, or `client_is_back` ends.
    pub(super) async fn keep_trying(mut self, shared: &Shared, client_is_back: impl Future<Output = ()>) {
        let mut client_is_back = std::pin::pin!(client_is_back);
        loop {
            tokio::select! {
                biased;
                () = shared.stopped() => return,
                () = &mut client_is_back => return self.on_client_back(shared).await,
                () = sleep(self.delay) => {}
            }
            let Some(waiting) = self.try_publish(shared).await else { return };
            self = waiting;
        }
    }

    /// Cancels a will that is not yet due. One that is waiting gets a last try.
    pub(super) async fn on_client_back(self, shared: &Shared) {
        if !self.is_waiting() {
            self.cancel(shared).await;
        } else if let Some(will) = self.try_publish(shared).await {
            will.give_up(shared, "its client came back before there was room").await;
        }
    }

    fn content_hash(&self) -> u64 {
        hash((&self.token, &self.topic, &self.payload))
    }
}

impl WaitingWills {
    fn admit(&self, origin: &str, bytes: usize) -> Option<Place> {
        let mut shares = self.shares();
        shares.has_room(origin, bytes, WAITING_BYTES).then(|| {
            shares.add(origin.to_owned(), bytes);
            Place { all: self.clone(), origin: origin.to_owned(), bytes }
        })
    }

    fn shares(&self) -> MutexGuard<'_, Shares<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.all.shares().remove(&self.origin, self.bytes);
    }
}

impl Reconnections {
    /// Returns the task that publishes or cancels a will of an earlier run.
    pub(super) fn await_client<S: AsRef<Shared>>(
        &mut self,
        shared: S,
        will: Will,
    ) -> impl Future<Output = ()> + use<S> {
        let [mut same_id, mut same_will] = [hash((will.token.as_deref(), &will.client)), will.content_hash()]
            .map(|key| self.0.entry(key).or_default().subscribe());
        async move {
            let client_is_back = async {
                tokio::select! {
                    _ = same_id.changed() => {}
                    _ = same_will.changed() => {}
                }
            };
            Will { delay: will.max_silence.max(will.delay), ..will }.keep_trying(shared.as_ref(), client_is_back).await;
        }
    }

    pub(super) fn on_connect(&self, client: &str, token: Option<&str>, will: Option<&Will>) {
        let keys = will.map(Will::content_hash).into_iter().chain([hash((token, client))]);
        for is_back in keys.filter_map(|key| self.0.get(&key)) {
            is_back.send_replace(true);
        }
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_waiting_wills_of_one_origin_leave_memory_for_others_and_give_it_back() {
        let waiting = WaitingWills::default();
        let places = Vec::from_iter(std::iter::from_fn(|| waiting.admit("flapping", 1 << 20)));
        assert!(places.len() == 56 && waiting.admit("other", 1 << 20).is_some());
        drop(places);
        assert_eq!(waiting.shares().total(), 0);
    }
}
