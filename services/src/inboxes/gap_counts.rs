//! Counts of the gaps that consumers here were given. The counts outlast the lines, which are freed once acknowledged.

use hourglass_model::entry::Gap;
use hourglass_model::{CircuitId, Endpoint, Timestamp};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

const KEPT_GAPS: usize = 10;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GapCounts {
    pub gaps: u64,
    /// How many of the gaps are [only history](Gap::is_history).
    pub history_gaps: u64,
    /// The total of the other gaps whose size is known.
    pub items: u64,
    /// The oldest first.
    pub latest: Vec<ReportedGap>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ReportedGap {
    pub circuit: CircuitId,
    pub reported: Timestamp,
    pub producer: Option<Endpoint>,
    pub gap: Gap,
}

impl GapCounts {
    /// The counts of one circuit, or with `None` the provider's total.
    pub(crate) fn load(storage: &Storage, circuit: Option<CircuitId>) -> GapCounts {
        Table::GapCounts.get(storage, key(circuit)).ok().flatten().unwrap_or_default()
    }

    pub(super) fn record(storage: &mut Storage, circuit: Option<CircuitId>, reported: ReportedGap) {
        let mut counts = GapCounts::load(storage, circuit);
        counts.gaps += 1;
        if reported.gap.is_history {
            counts.history_gaps += 1;
        } else {
            counts.items = counts.items.saturating_add(reported.gap.lost.unwrap_or(0));
        }
        counts.latest.drain(..counts.latest.len().saturating_sub(KEPT_GAPS - 1));
        counts.latest.push(reported);
        Table::GapCounts.put(storage, key(circuit), &counts);
    }

    pub(super) fn delete(storage: &mut Storage, circuit: CircuitId) {
        if GapCounts::load(storage, Some(circuit)).gaps > 0 {
            Table::GapCounts.delete(storage, key(Some(circuit)));
        }
    }
}

/// The provider's total has the empty key.
fn key(circuit: Option<CircuitId>) -> Vec<u8> {
    circuit.map(|circuit| circuit.to_bytes().to_vec()).unwrap_or_default()
}
