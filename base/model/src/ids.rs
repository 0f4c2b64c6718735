//! The ids of circuits, flows and epochs.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CircuitId(Uuid);

/// Orders ids by their bytes, but as one integer, which avoids a call to `memcmp`. Every lookup of a flow compares ids.
impl Ord for CircuitId {
    #[inline]
    fn cmp(&self, other: &CircuitId) -> Ordering {
        self.0.as_u128().cmp(&other.0.as_u128())
    }
}

impl PartialOrd for CircuitId {
    #[inline]
    fn partial_cmp(&self, other: &CircuitId) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl CircuitId {
    pub fn from_random(bytes: [u8; 16]) -> CircuitId {
        CircuitId(uuid::Builder::from_random_bytes(bytes).into_uuid())
    }

    pub fn from_bytes(bytes: [u8; 16]) -> CircuitId {
        CircuitId(Uuid::from_bytes(bytes))
    }

    pub fn to_bytes(self) -> [u8; 16] {
        self.0.into_bytes()
    }

    /// Every id that a flow of this circuit can have.
    pub fn flows(self) -> std::ops::RangeInclusive<FlowId> {
        FlowId { circuit: self, number: 0 }..=FlowId { circuit: self, number: u64::MAX }
    }
}

impl fmt::Display for CircuitId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl FromStr for CircuitId {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<CircuitId, uuid::Error> {
        text.parse().map(CircuitId)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlowId {
    pub circuit: CircuitId,
    pub number: u64,
}

impl FlowId {
    pub fn to_bytes(self) -> Vec<u8> {
        [&self.circuit.to_bytes()[..], &self.number.to_be_bytes()].concat()
    }
}

/// Identifies the items that one run of a provider appended to one log, so that a position that is reused after a wipe
/// or a restore can be told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub u32);

impl fmt::Display for Epoch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:08x}", self.0)
    }
}
