//! Counts the messages that MQTT discards, and reports them to the provider for the status and the metrics.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hourglass_provider::api::{Discard, ProxyRequest, Request};
use hourglass_runtime::handle::ProviderHandle;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::RETRY;

/// The source under which the server's discards are counted. Each bridge is a source of its own.
pub(super) const SERVER: &str = "mqtt";

#[derive(Default)]
pub(super) struct Discards {
    unreported: Mutex<Unreported>,
    added: Notify,
}

/// Keyed by source, by reason, and by whether the count is known.
type Unreported = BTreeMap<(String, String, bool), Discard>;

impl Discards {
    /// `count` is `None` if it is not known how many messages there were.
    pub(super) fn add(&self, source: &str, reason: &str, count: Option<u64>, detail: impl Display) {
        if count != Some(0) {
            self.merge(Discard { detail: Some(detail.to_string()), ..Discard::new(source, reason, count) });
        }
    }

    fn merge(&self, mut discard: Discard) {
        let key = (discard.source.clone(), discard.reason.clone(), discard.count.is_some());
        let mut unreported = self.unreported();
        let earlier = unreported.get(&key).and_then(|earlier| earlier.count).unwrap_or(0);
        discard.count = discard.count.map(|count| count.saturating_add(earlier));
        unreported.insert(key, discard);
        self.added.notify_one();
    }

    /// Sends reports until `end` completes, and then the last ones. Reports are spaced out, since each is a write to
    /// the disk.
    pub(super) async fn report_until(&self, provider: &ProviderHandle, end: impl Future<Output = ()>) {
        let mut end = pin!(end);
        let mut is_over = false;
        while !is_over {
            tokio::select! {
                () = &mut end => is_over = true,
                ((), ()) = futures::future::join(self.added.notified(), sleep(RETRY)) => {}
            }
            let reports = std::mem::take(&mut *self.unreported()).into_values().map(async |discard| {
                if provider.ask(Request::Proxy(ProxyRequest::Discard(discard.clone()))).await.is_err() {
                    self.merge(discard);
                }
            });
            futures::future::join_all(reports).await;
        }
    }

    fn unreported(&self) -> MutexGuard<'_, Unreported> {
        self.unreported.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_add_up_and_an_unknown_number_is_kept_apart() {
        let discards = Discards::default();
        for (count, detail) in [(Some(2), "first"), (None, "unknown"), (Some(3), "last"), (Some(0), "nothing")] {
            discards.add(SERVER, "gap", count, detail);
        }
        let reports = Vec::from_iter(discards.unreported().values().map(|it| (it.count, it.detail.clone().unwrap())));
        assert_eq!(reports, [(None, "unknown".to_owned()), (Some(5), "last".to_owned())]);
    }
}
