//! Futures whose calls block, each on a thread of its own, and the means to stop them all wherever they are.
//!
//! Once the run is over, clients are stopped and sleepers are woken. Each future then stays pending, and its thread
//! drops it.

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
    /// Notified when time zero moves, and when the run is over.
    changed: Condvar,
    /// A client keeps only a few connections, so threads that shared one would keep making new ones.
    clients: Mutex<HashMap<(ThreadId, SocketAddr), (Client, Stopper)>>,
    runners: Mutex<HashMap<ThreadId, Stopper>>,
}

impl Threads {
    pub(super) fn new(interrupted: Arc<AtomicBool>) -> Threads {
        Threads {
            interrupted,
            is_over: Arc::default(),
            origin: Mutex::new(Instant::now()),
            changed: Condvar::new(),
            clients: Mutex::default(),
            runners: Mutex::default(),
        }
    }

    /// Runs the tasks until all have ended, one returns `true`, one panics, or the user interrupts.
    pub(super) fn run(&self, tasks: usize, play: impl AsyncFn(usize) -> bool + Sync) {
        let run_task = |task| {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.block_on(play(task))));
            if !matches!(outcome, Ok(false)) {
                self.stop();
            }
            outcome
        };
        let panic = thread::scope(|scope| {
            let spawn = |task| thread::Builder::new().spawn_scoped(scope, move || run_task(task));
            let threads: Result<Vec<_>, _> = (0..tasks).map(spawn).collect();
            let threads = threads.inspect_err(|_| self.stop()).expect("a thread for each task; see `ulimit -u`");
            // Keep stopping, since a task may have been about to make a new client.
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

    fn block_on(&self, task: impl Future<Output = bool>) -> bool {
        let mut task = pin!(task);
        while !self.is_over() {
            match task.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                std::task::Poll::Ready(ends_all) => return ends_all,
                std::task::Poll::Pending => thread::sleep(POLL),
            }
        }
        false
    }

    fn stop(&self) {
        self.is_over.store(true, SeqCst);
        for (_, stopper) in lock(&self.clients).values() {
            stopper.stop();
        }
        for runner in lock(&self.runners).values() {
            runner.stop();
        }
        // Holding the lock ensures that no sleeper is between its check and its wait.
        let _origin = lock(&self.origin);
        self.changed.notify_all();
    }

    pub(super) fn is_over(&self) -> bool {
        self.is_over.load(SeqCst) || self.interrupted.load(SeqCst)
    }

    /// Returns at once, unless the run is over, in which case it never returns.
    pub(super) async fn halt_if_over(&self) {
        if self.is_over() {
            pending().await
        }
    }

    /// This thread's own client for an API address.
    pub(super) fn client(&self, api: SocketAddr) -> Client {
        let new = || Client::new(&api.to_string()).expect("a socket address is HOST:PORT").stoppable();
        lock(&self.clients).entry((thread::current().id(), api)).or_insert_with(new).0.clone()
    }

    /// Registers the runner that this thread is about to run, so that it is stopped with everything else.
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

    /// Sleeps for this long, even if time zero moves.
    pub(super) async fn sleep(&self, length: Duration) {
        let start = Instant::now();
        self.wait(|_| length.saturating_sub(start.elapsed())).await;
    }

    async fn wait(&self, left: impl Fn(Instant) -> Duration) {
        loop {
            self.halt_if_over().await;
            let origin = lock(&self.origin);
            match left(*origin) {
                _ if self.is_over() => {}
                Duration::ZERO => return,
                left => drop(self.changed.wait_timeout(origin, left)),
            }
        }
    }
}
