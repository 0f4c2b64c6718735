//! The readings that the node has not accepted yet, as the bodies that will carry them.
//!
//! Bodies wait in memory, and move to the spool if the node does not take them at once. So the spool's are always the
//! older. The oldest body stays in the backlog, unchanged, until the node has answered for it.

use std::collections::VecDeque;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use hourglass_connector::timed::{self, When};
use hourglass_connector::unreported::Unreported;
use hourglass_model::{Timestamp, format_size};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::body::Body;
use super::spool::Spool;

/// The memory limit is about 600,000 readings, or four hours of ten stock motes. It is reached only if there is no
/// spool.
const MAX_MEMORY_BYTES: usize = 64 << 20;
const MAX_SPOOL_BYTES: u64 = 1 << 30;
/// Small enough for a node with a tight `--buffer-limit`.
const BODY_BYTES: usize = 16 << 10;
/// A recording is read at most this many bodies ahead of the node.
const BODIES_AHEAD: usize = 16;
/// A body is spooled once it has waited this long. A healthy node is far faster, so a flash card is written to only in
/// an outage.
const SPOOL_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Backlog {
    state: Mutex<State>,
    grew: Notify,
    shrank: Notify,
}

#[derive(Default)]
struct State {
    run: String,
    /// The time at which this run's uptime was zero, by the node's clock once that is known.
    started: Timestamp,
    memory: VecDeque<Body>,
    /// Whether the newest body in memory has been handed out, and so must not grow.
    is_sealed: bool,
    spool: Option<Spool>,
    is_spool_failing: bool,
    /// The number of readings that this run has taken. `waiting` is how many of them the node has not accepted.
    taken: u64,
    waiting: u64,
    dropped: u64,
    unreported: Unreported,
    is_overflowing: bool,
    is_closed: bool,
}

impl Backlog {
    /// `run` must differ from every other run's. Without a `folder` there is no spool.
    pub(super) fn new(run: String, folder: Option<PathBuf>) -> Backlog {
        let open =
            |folder: PathBuf| Spool::open(folder.clone()).inspect_err(|error| warn_of_spool(&folder, error)).ok();
        let mut spool = folder.and_then(open);
        if let Some(spool) = spool.as_ref().filter(|spool| !spool.is_empty()) {
            tracing::info!("first sending the readings that the last run left in {}", spool.folder().display());
        }
        let unreported = spool.as_mut().map(Spool::take_unreported).unwrap_or_default();
        let state = State { run, started: SystemTime::now().into(), spool, unreported, ..State::default() };
        Backlog { state: Mutex::new(state), grew: Notify::new(), shrank: Notify::new() }
    }

    /// A mote cannot be asked to wait, so past the limit the oldest readings go, and are counted.
    pub(super) fn push(&self, when: When, json: &str) {
        let state = &mut *self.state();
        let mut line = Vec::new();
        let was_sealed = std::mem::take(&mut state.is_sealed);
        if was_sealed || state.memory.back().is_none_or(|it| it.lines.len() >= BODY_BYTES) {
            if let Some(body) = state.memory.back_mut() {
                body.lines.shrink_to_fit();
            }
            state.memory.push_back(Body { run: state.run.clone(), first: state.taken, ..Body::default() });
        }
        let body = state.memory.back_mut().expect("there is an open body");
        timed::write_line(&mut line, when, json);
        body.lines.push_str(&String::from_utf8_lossy(&line));
        body.readings += 1;
        state.taken += 1;
        state.waiting += 1;
        if state.memory.len() > MAX_MEMORY_BYTES / BODY_BYTES
            && let Some(oldest) = state.memory.remove(1)
        {
            state.overflow(&oldest, MAX_MEMORY_BYTES as u64);
        }
        self.grew.notify_one();
    }

    /// The oldest body, once there is one, or `None` once no more will come.
    pub(super) async fn oldest(&self) -> Option<Body> {
        loop {
            {
                let mut state = self.state();
                let body = state.oldest();
                state.is_overflowing &= body.is_some();
                if body.is_some() || state.is_closed {
                    return body;
                }
            }
            self.grew.notified().await;
        }
    }

    /// The node has accepted the oldest body, or this part of it. Parts must be acknowledged in order.
    pub(super) fn acknowledge(&self, part: &Body) {
        let state = &mut *self.state();
        state.count_off(part);
        if let Some(spool) = &mut state.spool
            && spool.front().is_some_and(|oldest| oldest.ends_as(part))
        {
            spool.pop();
        }
        state.memory.pop_front_if(|oldest| oldest.ends_as(part));
        self.shrank.notify_one();
    }

    /// Like [`acknowledge`](Self::acknowledge), for a part that the node will never take.
    pub(super) fn give_up(&self, part: &Body, reason: &str, detail: String) {
        self.acknowledge(part);
        self.state().discard(reason, part.readings, detail);
    }

    /// Moves to the spool whatever the node has left waiting. It never ends.
    pub(super) async fn keep_spooling(&self) {
        let mut oldest_before = None;
        loop {
            sleep(SPOOL_EVERY).await;
            let files = {
                let mut state = self.state();
                let oldest = state.memory.front().map(|body| body.first);
                let is_stuck = oldest_before == oldest;
                oldest_before = oldest;
                if oldest.is_none() || !(is_stuck || state.has_spooled()) {
                    continue;
                }
                state.spool_all()
            };
            sync(files).await;
        }
    }

    /// Ends a run. If `may_keep`, spools what is left for the next run. Whatever is not spooled is counted as lost.
    pub(super) async fn shut_down(&self, may_keep: bool) {
        let files = if may_keep { self.state().spool_all() } else { Vec::new() };
        sync(files).await;
        let mut state = self.state();
        for body in std::mem::take(&mut state.memory) {
            let readings = body.readings.min(state.waiting);
            state.waiting -= readings;
            state.discard("unsent at a stop", readings, "the node had not accepted them".into());
        }
    }

    /// Leaves for the next run the reports that the node could not be given.
    pub(super) fn keep_unreported(&self) {
        let State { spool, unreported, .. } = &mut *self.state();
        if let Some(spool) = spool.as_mut().filter(|_| !unreported.is_empty()) {
            spool.keep_unreported(unreported).unwrap_or_else(|error| warn_of_spool(spool.folder(), &error));
        }
    }

    pub(super) fn with_unreported<T>(&self, change: impl FnOnce(&mut Unreported) -> T) -> T {
        change(&mut self.state().unreported)
    }

    pub(super) fn set_started(&self, started: Timestamp) {
        self.state().started = started;
    }

    pub(super) fn is_from_this_run(&self, body: &Body) -> bool {
        body.run == self.state().run
    }

    pub(super) async fn wait_until_short(&self) {
        while self.state().memory.len() > BODIES_AHEAD {
            self.shrank.notified().await;
        }
    }

    /// Whether the next body should be sent at once, since waiting would not make it any fuller.
    pub(super) fn should_send_now(&self) -> bool {
        let state = self.state();
        state.memory.len() > 1 || state.has_spooled() || state.is_closed
    }

    pub(super) fn close(&self) {
        self.state().is_closed = true;
        self.grew.notify_one();
    }

    pub(super) fn dropped(&self) -> u64 {
        self.state().dropped
    }

    /// After [`shut_down`](Self::shut_down): how many of this run's readings are kept for the next, and where.
    pub(super) fn kept(&self) -> Option<(u64, PathBuf)> {
        let state = self.state();
        Some((state.waiting, state.spool.as_ref()?.folder().into())).filter(|_| state.waiting > 0)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn oldest(&mut self) -> Option<Body> {
        if let Some(spool) = &mut self.spool {
            let body = spool.front().cloned();
            for _ in 0..spool.take_damaged() {
                self.unreported.add(
                    "damaged spool",
                    None,
                    format!("a part of {} is unreadable", spool.folder().display()),
                );
            }
            if body.is_some() {
                return body;
            }
        }
        self.is_sealed |= self.memory.len() == 1;
        self.memory.front().cloned()
    }

    fn has_spooled(&self) -> bool {
        self.spool.as_ref().is_some_and(|spool| !spool.is_empty())
    }

    /// Returns the files to sync.
    fn spool_all(&mut self) -> Vec<File> {
        let Some(mut spool) = self.spool.take_if(|_| !self.memory.is_empty()) else { return Vec::new() };
        while let Some(body) = self.memory.front_mut() {
            body.started = self.started;
            let outcome = spool.push(body);
            let was_failing = std::mem::replace(&mut self.is_spool_failing, outcome.is_err());
            match outcome {
                Ok(()) => _ = self.memory.pop_front(),
                Err(_) if was_failing => break,
                Err(error) => {
                    warn_of_spool(spool.folder(), &error);
                    break;
                }
            }
        }
        while spool.bytes() > MAX_SPOOL_BYTES
            && let Some(bodies) = spool.drop_oldest()
        {
            for body in bodies.iter() {
                self.overflow(body, MAX_SPOOL_BYTES);
            }
        }
        self.spool.insert(spool).take_unsynced()
    }

    fn overflow(&mut self, body: &Body, limit: u64) {
        let cause = format!("{} of readings waited for the node, which is the limit", format_size(limit));
        if !self.is_overflowing {
            self.is_overflowing = true;
            tracing::error!("{cause}; the oldest are being dropped");
        }
        self.count_off(body);
        self.discard("backlog full", body.readings, cause);
    }

    fn count_off(&mut self, body: &Body) {
        if body.run == self.run {
            self.waiting = self.waiting.saturating_sub(body.readings);
        }
    }

    fn discard(&mut self, reason: &str, readings: u64, detail: String) {
        self.dropped += readings;
        self.unreported.add(reason, Some(readings), detail);
    }
}

async fn sync(files: Vec<File>) {
    if !files.is_empty() {
        // The readings are still there unless the power fails too, and some file systems cannot sync a folder.
        let _ = spawn_blocking(move || {
            for file in files {
                let _ = file.sync_all();
            }
        })
        .await;
    }
}

fn warn_of_spool(folder: &std::path::Path, error: &std::io::Error) {
    tracing::warn!("cannot keep readings in {} ({error}); they wait in memory only", folder.display());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reported(backlog: &Backlog) -> (String, Option<u64>) {
        let discard = backlog.with_unreported(Unreported::oldest).unwrap().into_discard("test");
        (discard.reason, discard.count)
    }

    #[tokio::test]
    async fn without_a_spool_the_oldest_readings_go_past_the_limit_and_the_rest_at_a_stop_and_all_are_counted() {
        let backlog = Backlog::new("run".into(), None);
        let total = 9000;
        let filling = "x".repeat(BODY_BYTES / 2);
        for n in 0..total {
            backlog.push(When::Uptime(0.0), &format!(r#"[{n},"{filling}"]"#));
        }
        assert_eq!(reported(&backlog), ("backlog full".into(), Some(total - 8192)));
        backlog.acknowledge(&backlog.oldest().await.unwrap());
        assert!(backlog.oldest().await.unwrap().lines.starts_with(r#"{"uptime":0.000000,"data":[810,"#));

        backlog.with_unreported(Unreported::remove_oldest);
        backlog.shut_down(true).await;
        assert_eq!((reported(&backlog), backlog.dropped()), (("unsent at a stop".into(), Some(8190)), total - 2));
    }

    #[tokio::test]
    async fn a_body_that_may_have_been_accepted_comes_back_in_the_next_run_with_its_key_and_its_lines() {
        let scratch = tempfile::tempdir().unwrap();
        let open = |run: &str| Backlog::new(run.into(), Some(scratch.path().join("spool")));
        let backlog = open("first");
        backlog.push(When::Uptime(0.0), "1");
        let in_doubt = backlog.oldest().await.unwrap();
        backlog.push(When::Uptime(0.0), "2");
        backlog.shut_down(true).await;
        assert_eq!(backlog.kept().unwrap().0, 2);
        drop(backlog);

        let backlog = open("second");
        let mut sent = Vec::new();
        backlog.push(When::Uptime(0.0), "3");
        backlog.close();
        while let Some(body) = backlog.oldest().await {
            backlog.acknowledge(&body);
            sent.push(body);
        }
        assert_eq!(Vec::from_iter(sent.iter().map(Body::key)), ["first-0", "first-1", "second-0"]);
        assert_eq!((&sent[0].lines, backlog.kept()), (&in_doubt.lines, None));
    }
}
