//! Makes a first-come, first-served queue fair, by letting each client have one request in it at a time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use super::Client;

#[derive(Default)]
pub(crate) struct FairQueue(Mutex<HashMap<Client, Weak<AsyncMutex<()>>>>);

impl FairQueue {
    /// Hold the guard while waiting in the shared queue.
    pub(crate) async fn wait(&self, client: Client) -> OwnedMutexGuard<()> {
        let own_queue = {
            let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            queues.get(&client).and_then(Weak::upgrade).unwrap_or_else(|| {
                if queues.len() == queues.capacity() {
                    queues.retain(|_, queue| queue.strong_count() > 0);
                }
                let queue = Arc::default();
                queues.insert(client, Arc::downgrade(&queue));
                queue
            })
        };
        own_queue.lock_owned().await
    }
}
