//! Counts of the gaps that consumers here were given. The counts outlast the lines, which are freed once acknowledged.

use std::time::Duration;

use hourglass_model::entry::Gap;
use hourglass_model::{CircuitId, Endpoint, Timestamp};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

/// How long status warns of a loss.
pub const LOSS_MEMORY: Duration = Duration::from_secs(60 * 60);
const KEPT_LOSSES: usize = 10;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Losses {
    pub gaps: u64,
    /// The total of the gaps whose size is known.
    pub items: u64,
    /// The oldest first.
    pub latest: Vec<Loss>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Loss {
    pub circuit: CircuitId,
    pub reported: Timestamp,
    pub producer: Option<Endpoint>,
    pub gap: Gap,
}

impl Losses {
    /// The losses of one circuit, or with `None` the provider's total.
    pub(crate) fn load(storage: &Storage, circuit: Option<CircuitId>) -> Losses {
        Table::Losses.get(storage, key(circuit)).ok().flatten().unwrap_or_default()
    }

    pub(super) fn record(storage: &mut Storage, circuit: Option<CircuitId>, loss: Loss) {
        let mut losses = Losses::load(storage, circuit);
        losses.gaps += 1;
        losses.items = losses.items.saturating_add(loss.gap.lost.unwrap_or(0));
        losses.latest.drain(..losses.latest.len().saturating_sub(KEPT_LOSSES - 1));
        losses.latest.push(loss);
        Table::Losses.put(storage, key(circuit), &losses);
    }

    pub(super) fn delete(storage: &mut Storage, circuit: CircuitId) {
        if Losses::load(storage, Some(circuit)).gaps > 0 {
            Table::Losses.delete(storage, key(Some(circuit)));
        }
    }
}

/// The provider's total has the empty key.
fn key(circuit: Option<CircuitId>) -> Vec<u8> {
    circuit.map(|circuit| circuit.to_bytes().to_vec()).unwrap_or_default()
}
