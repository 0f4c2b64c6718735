//! Rate-limits the warnings that a device could cause without end. Each kind is counted, and logged once in an
//! interval.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_secs(10);

/// Keyed by the event and its reason code, so that a flood with one cause hides no other.
#[derive(Default)]
pub(super) struct ThrottledLog(Mutex<BTreeMap<(&'static str, u8), Tally>>);

#[derive(Default)]
struct Tally {
    count: u64,
    was_logged_lately: bool,
    unlogged: Option<String>,
}

impl ThrottledLog {
    pub(super) fn add(&self, what: &'static str, why: u8, detail: impl Display) {
        let mut tallies = self.tallies();
        let tally = tallies.entry((what, why)).or_default();
        tally.count += 1;
        tally.unlogged.get_or_insert_with(|| detail.to_string());
        if !tally.was_logged_lately {
            tally.log(what);
        }
    }

    /// Logs the warnings that were held back, at each interval and when `end` completes.
    pub(super) async fn flush_until(&self, end: impl Future<Output = ()>) {
        let mut end = pin!(end);
        let mut is_over = false;
        while !is_over {
            tokio::select! {
                () = &mut end => is_over = true,
                () = sleep(INTERVAL) => {}
            }
            for ((what, _), tally) in self.tallies().iter_mut() {
                tally.log(what);
            }
        }
    }

    fn tallies(&self) -> MutexGuard<'_, BTreeMap<(&'static str, u8), Tally>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Tally {
    fn log(&mut self, what: &str) {
        self.was_logged_lately = self.unlogged.is_some();
        if let Some(detail) = self.unlogged.take() {
            tracing::warn!("MQTT: {what} ({} of this kind so far): {detail}", self.count);
        }
    }
}
