//! Warnings that a device could cause without end. Each kind is counted, and takes one line of the log in a while.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_secs(10);

/// By what happened and a code for why, so that a flood with one cause hides no other.
#[derive(Default)]
pub(super) struct Complaints(Mutex<BTreeMap<(&'static str, u8), Tally>>);

#[derive(Default)]
struct Tally {
    count: u64,
    was_aired_lately: bool,
    unaired: Option<String>,
}

impl Complaints {
    pub(super) fn add(&self, what: &'static str, why: u8, detail: impl Display) {
        let mut tallies = self.tallies();
        let tally = tallies.entry((what, why)).or_default();
        tally.count += 1;
        tally.unaired.get_or_insert_with(|| detail.to_string());
        if !tally.was_aired_lately {
            tally.air(what);
        }
    }

    /// Logs what was held back, at intervals and at the end.
    pub(super) async fn air_until(&self, end: impl Future<Output = ()>) {
        let (mut end, mut is_over) = (pin!(end), false);
        while !is_over {
            tokio::select! {
                () = &mut end => is_over = true,
                () = sleep(INTERVAL) => {}
            }
            self.tallies().iter_mut().for_each(|((what, _), tally)| tally.air(what));
        }
    }

    fn tallies(&self) -> MutexGuard<'_, BTreeMap<(&'static str, u8), Tally>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Tally {
    fn air(&mut self, what: &str) {
        self.was_aired_lately = self.unaired.is_some();
        if let Some(detail) = self.unaired.take() {
            tracing::warn!("MQTT: {what} ({} of this kind so far): {detail}", self.count);
        }
    }
}
