//! The signal that tells a connector to stop.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hourglass_client::Stopper;
use hourglass_runtime::shutdown::stopped;
use tokio::sync::watch;

use crate::ApiError;

/// A flag that is set once. Threads can sleep on it, and tasks can await it. Clones share the flag.
#[derive(Clone, Default)]
pub struct Stop(Arc<Shared>);

#[derive(Default)]
struct Shared {
    is_requested: watch::Sender<bool>,
    /// The HTTP clients to interrupt. The flag is set only under this lock, so that no sleeper misses it.
    clients: Mutex<Vec<Stopper>>,
    changed: Condvar,
}

impl Stop {
    pub fn request(&self) {
        let clients = self.clients();
        self.0.is_requested.send_replace(true);
        self.0.changed.notify_all();
        for client in clients.iter() {
            client.stop();
        }
    }

    pub fn is_requested(&self) -> bool {
        *self.0.is_requested.borrow()
    }

    /// Waits until a stop is requested.
    pub async fn requested(&self) {
        stopped(self.0.is_requested.subscribe()).await;
    }

    /// Blocks for `duration`, but fails as soon as a stop is requested.
    pub fn sleep(&self, duration: Duration) -> Result<(), ApiError> {
        drop(self.0.changed.wait_timeout_while(self.clients(), duration, |_| !self.is_requested()));
        if self.is_requested() { Err(ApiError::stopped()) } else { Ok(()) }
    }

    /// Makes a stop interrupt this client's requests.
    pub(crate) fn interrupt(&self, client: Stopper) {
        let mut clients = self.clients();
        if self.is_requested() {
            client.stop();
        }
        clients.push(client);
    }

    fn clients(&self) -> MutexGuard<'_, Vec<Stopper>> {
        self.0.clients.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_wakes_a_sleeping_thread() {
        let stop = Stop::default();
        assert!(stop.sleep(Duration::from_millis(1)).is_ok());
        std::thread::scope(|scope| {
            let sleeper = scope.spawn(|| stop.sleep(Duration::from_secs(60)));
            stop.request();
            assert!(sleeper.join().unwrap().is_err());
        });
    }
}
