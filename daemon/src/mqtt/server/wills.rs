//! Wills. Each is a note from its client's CONNECT until it is published or cancelled, so that a restart loses none.
//!
//! ```text
//! "mqtt/w/" random name -> the will, as MessagePack with named fields
//! ```
//!
//! A stop or a crash of the node is not the client's failure. So a will that is found at the start is published only if
//! its client has not come back within the time that it may be silent.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bytes::Bytes;
use hourglass_hcdl::excerpt;
use hourglass_provider::api::Note;
use hourglass_services::codec;
use hourglass_services::layer::Account;
use rmqtt_codec::v5::LastWill;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::sleep;

use super::random_name;
use crate::mqtt::discards::SERVER;
use crate::mqtt::inbound::{Sender, Why, publish_alone};
use crate::mqtt::{RETRY, Shared, insist, read_notes, write_notes};

const WILLS: &[u8] = b"mqtt/w/";
/// How long a client without a keep-alive has to come back after a restart.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);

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
    patience: Duration,
}

/// Tells the wills that were found at the start when their clients are back. A client is known by its token, and by
/// its id or an equal will, since many make up a new id for each connection.
#[derive(Default)]
pub(super) struct Returns(HashMap<u64, watch::Sender<bool>>);

impl Will {
    pub(super) fn new(
        client: &str,
        token: Option<String>,
        account: Account,
        will: LastWill,
        patience: Option<Duration>,
    ) -> Will {
        Will {
            name: random_name(),
            client: client.to_owned(),
            token,
            account,
            topic: will.topic.to_string(),
            payload: will.message,
            delay: Duration::from_secs(will.will_delay_interval_sec.unwrap_or(0).into()),
            patience: patience.unwrap_or(DEFAULT_PATIENCE),
        }
    }

    pub(super) async fn load_all(shared: &Shared) -> Vec<Will> {
        let mut wills = Vec::new();
        for (key, value) in insist(|| read_notes(&shared.provider, WILLS.to_vec())).await {
            match codec::decode(&value) {
                Ok(will) => wills.push(will),
                Err(error) => {
                    shared.discards.add(SERVER, "will not published", Some(1), error);
                    let _ = write_notes(&shared.provider, vec![Note { key, value: None }]).await;
                }
            }
        }
        wills
    }

    pub(super) fn note(&self) -> Note {
        Note { value: Some(codec::encode(self)), ..self.deletion() }
    }

    fn deletion(&self) -> Note {
        Note { key: [WILLS, self.name.as_bytes()].concat(), value: None }
    }

    pub(super) async fn cancel(self, shared: &Shared) {
        while write_notes(&shared.provider, vec![self.deletion()]).await.is_err() && !*shared.stopping.borrow() {
            sleep(RETRY).await;
        }
    }

    pub(super) async fn give_up(self, shared: &Shared, cause: &str) {
        let detail = format!("of the client `{}` on `{}`: {cause}", excerpt(&self.client), excerpt(&self.topic));
        shared.discards.add(SERVER, "will not published", Some(1), detail);
        self.cancel(shared).await;
    }

    /// The note is deleted in the commit that stores the message. If the provider is away, the next start finds it.
    pub(super) async fn publish(self, shared: &Shared) {
        let (topic, sender) = (self.topic.as_str().into(), Sender::client(&self.client, self.account.clone()));
        match publish_alone(shared, sender, topic, self.payload.clone(), self.deletion()).await {
            Err(refusal) if refusal.why == Why::Full => self.give_up(shared, &refusal.detail).await,
            _ => {}
        }
    }

    fn content_hash(&self) -> u64 {
        hash((&self.token, &self.topic, &self.payload))
    }
}

impl Returns {
    /// Gives the task that publishes or cancels a will of an earlier run.
    pub(super) fn await_client<S: AsRef<Shared>>(
        &mut self,
        shared: S,
        will: Will,
    ) -> impl Future<Output = ()> + use<S> {
        let [mut same_id, mut same_will] = [hash((will.token.as_deref(), &will.client)), will.content_hash()]
            .map(|key| self.0.entry(key).or_default().subscribe());
        async move {
            let shared = shared.as_ref();
            tokio::select! {
                biased;
                _ = same_id.changed() => will.cancel(shared).await,
                _ = same_will.changed() => will.cancel(shared).await,
                () = shared.stopped() => {}
                () = sleep(will.patience.max(will.delay)) => will.publish(shared).await,
            }
        }
    }

    pub(super) fn on_connect(&self, client: &str, token: Option<&str>, will: Option<&Will>) {
        let keys = will.map(Will::content_hash).into_iter().chain([hash((token, client))]);
        keys.filter_map(|key| self.0.get(&key)).for_each(|is_back| _ = is_back.send_replace(true));
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
