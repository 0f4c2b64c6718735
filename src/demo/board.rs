//! What the demo's threads share: its clock, whether to go on, and all that has been seen so far.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::ambulance::FLEET;
use super::ledger::Account;
use super::{DemoError, OVERTIME};

pub(super) struct Board {
    /// How long a recording takes to publish.
    pub(super) replay: Duration,
    pub(super) interrupted: Arc<AtomicBool>,
    began: OnceLock<Instant>,
    sheet: Mutex<Sheet>,
}

#[derive(Default)]
pub(super) struct Sheet {
    /// In the order of the fleet.
    pub(super) rows: [Row; FLEET.len()],
    /// What has happened and is yet to be shown.
    pub(super) news: Vec<String>,
    failure: Option<DemoError>,
}

/// One ambulance.
#[derive(Default)]
pub(super) struct Row {
    pub(super) account: Account,
    pub(super) link: Link,
    /// As its own node last gave it.
    pub(super) backlog: u64,
    pub(super) peak_backlog: u64,
    /// As the hospital's application was last told.
    pub(super) is_disconnected: bool,
    pub(super) has_ended: bool,
    pub(super) noticed_after: Option<Duration>,
    pub(super) resumed_after: Option<Duration>,
}

/// What has been done to an ambulance, whether or not any node knows yet.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Link {
    #[default]
    Up,
    Cut,
    Killed,
}

impl Board {
    pub(super) fn new(replay: Duration) -> Board {
        Board { replay, interrupted: Arc::default(), began: OnceLock::new(), sheet: Mutex::default() }
    }

    pub(super) fn begin(&self) {
        self.began.get_or_init(Instant::now);
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.began.get().map_or(Duration::ZERO, Instant::elapsed)
    }

    pub(super) fn sheet(&self) -> MutexGuard<'_, Sheet> {
        self.sheet.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn with_row<T>(&self, index: usize, act: impl FnOnce(&mut Row) -> T) -> T {
        act(&mut self.sheet().rows[index])
    }

    pub(super) fn tell(&self, index: usize, news: impl std::fmt::Display) {
        self.sheet().news.push(format!("{:4.1} s  {}: {news}", self.elapsed().as_secs_f64(), FLEET[index].name));
    }

    /// Fails once everyone should stop.
    pub(super) fn check(&self) -> Result<(), DemoError> {
        if self.interrupted.load(Ordering::SeqCst) || self.sheet().failure.is_some() {
            return Err(DemoError::Interrupted);
        }
        if self.elapsed() > self.replay + OVERTIME { Err(DemoError::Overdue) } else { Ok(()) }
    }

    pub(super) fn pause(&self, duration: Duration) -> Result<(), DemoError> {
        std::thread::sleep(duration);
        self.check()
    }

    /// Runs one thread's part. The first to fail stops the others, and theirs are then only echoes of its error.
    pub(super) fn play(&self, part: impl FnOnce() -> Result<(), DemoError>) {
        if let Err(error) = part() {
            let cause = self.check().err().unwrap_or(error);
            self.sheet().failure.get_or_insert(cause);
        }
    }

    pub(super) fn outcome(&self) -> Result<(), DemoError> {
        self.sheet().failure.take().map_or(Ok(()), Err)
    }
}
