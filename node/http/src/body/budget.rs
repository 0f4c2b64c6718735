//! The node's memory for what bodies decode into, from the start of decoding until the provider has synced it.
//!
//! A body asks for its memory once it has arrived whole, and asks for all of it at once. So a share is held only at
//! the node's own pace, and waiting cannot deadlock. Large shares come from a pool of their own, so that ordinary
//! posts never wait behind them.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::connections::{Connection, FairQueue};

/// The pools count in these, since a semaphore gives out fewer than 2^32 permits at once.
const UNIT_BYTES: usize = 1 << 10;
/// Half of the 512 MiB that a small board has.
const DEFAULT_BYTES: usize = 256 << 20;
/// With a tiny `--max-body-size`, circuits and modules must still fit.
const LEAST_BYTES: usize = 8 << 20;

pub(super) struct DecodeBudget {
    ordinary: Pool,
    large: Pool,
}

struct Pool {
    bytes: usize,
    units: Arc<Semaphore>,
    turns: FairQueue,
}

/// A body's share of the budget. Keep it for as long as what was made from the body is in memory.
pub(crate) struct Charge {
    units: OwnedSemaphorePermit,
    is_large: bool,
}

impl DecodeBudget {
    pub(super) fn new(max_body_bytes: usize) -> DecodeBudget {
        let bytes = max_body_bytes.saturating_mul(8).clamp(LEAST_BYTES, DEFAULT_BYTES);
        let bytes = bytes.max(max_body_bytes.saturating_mul(4));
        DecodeBudget { ordinary: Pool::new(bytes / 8), large: Pool::new(bytes) }
    }

    /// The most memory that one body may reserve.
    pub(super) fn limit(&self) -> usize {
        self.large.bytes
    }

    /// Waits for memory, taking turns with other clients. At most [`limit`](Self::limit) bytes are reserved.
    pub(super) async fn reserve(&self, bytes: usize, connection: &Connection) -> Charge {
        let is_large = bytes > self.ordinary.bytes / 2;
        let pool = if is_large { &self.large } else { &self.ordinary };
        let wanted = u32::try_from(bytes.min(pool.bytes).div_ceil(UNIT_BYTES)).expect("a pool is far under 4 TiB");
        let units = match pool.units.clone().try_acquire_many_owned(wanted) {
            Ok(units) => units,
            Err(_) => {
                let _turn = pool.turns.wait(connection.client()).await;
                pool.units.clone().acquire_many_owned(wanted).await.expect("a pool is never closed")
            }
        };
        Charge { units, is_large }
    }

    /// The bytes that are reserved, and the size of both pools.
    pub(super) fn usage(&self) -> (u64, u64) {
        let pools = [&self.ordinary, &self.large];
        let size: usize = pools.iter().map(|pool| pool.bytes).sum();
        let free: usize = pools.iter().map(|pool| pool.units.available_permits() * UNIT_BYTES).sum();
        (size.saturating_sub(free) as u64, size as u64)
    }
}

impl Pool {
    fn new(bytes: usize) -> Pool {
        Pool { bytes, units: Arc::new(Semaphore::new(bytes.div_ceil(UNIT_BYTES))), turns: FairQueue::default() }
    }
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.units.num_permits().saturating_mul(UNIT_BYTES)
    }

    pub(crate) fn is_large(&self) -> bool {
        self.is_large
    }

    pub(crate) fn shrink_to(&mut self, bytes: usize) {
        drop(self.units.split(self.units.num_permits().saturating_sub(bytes.div_ceil(UNIT_BYTES))));
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::connections::Connections;

    #[tokio::test]
    async fn one_clients_large_bodies_delay_no_ordinary_post_and_take_turns_with_another_clients() {
        let budget = DecodeBudget::new(64 << 20);
        let connections = Connections::new(64);
        let (greedy, _place) = connections.admit([127, 0, 0, 1].into()).await;
        let (modest, _place) = connections.admit([127, 0, 0, 2].into()).await;
        let first = budget.reserve(usize::MAX, &greedy).await;
        assert_eq!(first.bytes(), 256 << 20);
        let mut waiting = [&greedy, &greedy, &modest].map(|client| Box::pin(budget.reserve(usize::MAX, client)));
        assert!(waiting.iter_mut().all(|wait| wait.now_or_never().is_none()));
        assert!(budget.reserve(1 << 20, &greedy).now_or_never().is_some());

        drop(first);
        let [second, mut third, other] = waiting;
        drop(second.await);
        assert!((&mut third).now_or_never().is_none());
        assert!(other.now_or_never().is_some());
    }
}
