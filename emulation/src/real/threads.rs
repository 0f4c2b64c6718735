//! Futures whose calls block, each on a thread of its own, and the means to stop them all wherever they are.
//!
//! Once it is over, clients are stopped and sleeps woken. Each future then stays pending, and its thread drops it.

use std::collections::HashMap;
use std::future::pending;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Waker};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use hourglass_client::{Client, Stopper};

use super::{POLL, lock};

pub(super) struct Threads {
    interrupted: Arc<AtomicBool>,
    pub(super) is_over: Arc<AtomicBool>,
    /// Time zero.
    origin: Mutex<Instant>,
    /// Told when time zero moves, and when it is over.
    changed: Condvar,
    /// A client keeps only a few connections, so threads that shared one would keep making new ones.
    clients: Mutex<HashMap<(ThreadId, SocketAddr), (Client, Stopper)>>,
    runners: Mutex<HashMap<ThreadId, Stopper>>,
}

impl Threads {
    pub(super) fn new(interrupted: Arc<AtomicBool>) -> Threads {
        let (is_over, changed, clients, runners) = Default::default();
        Threads { interrupted, is_over, origin: Mutex::new(Instant::now()), changed, clients, runners }
    }

    /// Runs each part until all have ended, one ends with `true`, one panics, or the user interrupts.
    pub(super) fn run(&self, parts: usize, play: impl AsyncFn(usize) -> bool + Sync) {
        let run_part = |part| {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.block_on(play(part))));
            if !matches!(outcome, Ok(false)) {
                self.stop();
            }
            outcome
        };
        let panic = thread::scope(|scope| {
            let spawn = |part| thread::Builder::new().spawn_scoped(scope, move || run_part(part));
            let threads: Result<Vec<_>, _> = (0..parts).map(spawn).collect();
            let threads = threads.inspect_err(|_| self.stop()).expect("a thread for each part; see `ulimit -u`");
            // Stopping goes on, since a part may have been about to make a new client.
            while !threads.iter().all(|thread| thread.is_finished()) {
                if self.is_over() {
                    self.stop();
                }
                thread::sleep(POLL);
            }
            threads.into_iter().filter_map(|thread| thread.join().flatten().err()).reduce(|first, _| first)
        });
        lock(&self.clients).clear();
        lock(&self.runners).clear();
        self.is_over.store(false, SeqCst);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    fn block_on(&self, part: impl Future<Output = bool>) -> bool {
        let mut part = pin!(part);
        while !self.is_over() {
            match part.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                std::task::Poll::Ready(ends_all) => return ends_all,
                std::task::Poll::Pending => thread::sleep(POLL),
            }
        }
        false
    }

    fn stop(&self) {
        self.is_over.store(true, SeqCst);
        lock(&self.clients).values().for_each(|(_, stopper)| stopper.stop());
        lock(&self.runners).values().for_each(Stopper::stop);
        // With the lock, no sleeper is between its look and its wait.
        let _origin = lock(&self.origin);
        self.changed.notify_all();
    }

    pub(super) fn is_over(&self) -> bool {
        self.is_over.load(SeqCst) || self.interrupted.load(SeqCst)
    }

    /// Never returns once it is over.
    pub(super) async fn go_on(&self) {
        if self.is_over() {
            pending().await
        }
    }

    /// This thread's own.
    pub(super) fn client(&self, api: SocketAddr) -> Client {
        let new = || Client::new(&api.to_string()).expect("a socket address is HOST:PORT").stoppable();
        lock(&self.clients).entry((thread::current().id(), api)).or_insert_with(new).0.clone()
    }

    /// Has the runner that this thread is about to run stopped with the rest.
    pub(super) fn watch(&self, runner: Stopper) {
        lock(&self.runners).insert(thread::current().id(), runner);
    }

    pub(super) fn begin(&self) {
        *lock(&self.origin) = Instant::now();
        self.changed.notify_all();
    }

    pub(super) fn now(&self) -> Duration {
        lock(&self.origin).elapsed()
    }

    pub(super) async fn sleep_until(&self, time: Duration) {
        self.wait(|origin| time.saturating_sub(origin.elapsed())).await;
    }

    /// For this long, even if time zero moves.
    pub(super) async fn sleep(&self, length: Duration) {
        let start = Instant::now();
        self.wait(|_| length.saturating_sub(start.elapsed())).await;
    }

    async fn wait(&self, left: impl Fn(Instant) -> Duration) {
        loop {
            self.go_on().await;
            let origin = lock(&self.origin);
            match left(*origin) {
                _ if self.is_over() => {}
                Duration::ZERO => return,
                left => drop(self.changed.wait_timeout(origin, left)),
            }
        }
    }
}
