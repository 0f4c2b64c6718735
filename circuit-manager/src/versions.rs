//! The version of a circuit's plan. Hosts refuse an assignment with an older version than they have seen, and a flow's
//! fencing token is the version in which one of its ends last moved, or in which a restored manager fenced every flow.

use hourglass_model::codec::is_zero;
use serde::{Deserialize, Serialize};

/// A version from a peer is capped at this, which leaves room to count on without overflow.
const MAX_FROM_PEER: u64 = u64::MAX / 2;
/// The most versions that a restored manager skips. It skips a random number, since one backup may be restored twice.
const MAX_SKIPPED: u32 = 1 << 24;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Versions {
    /// Rises with each step of a move.
    #[serde(rename = "edition", default, skip_serializing_if = "is_zero")]
    current: u64,
    /// The version in which a stage last came to a new host.
    #[serde(default, skip_serializing_if = "is_zero")]
    placed: u64,
}

impl Versions {
    pub(crate) fn current(&self) -> u64 {
        self.current
    }

    pub(crate) fn next(&self) -> u64 {
        self.current + 1
    }

    pub(crate) fn placed(&self) -> u64 {
        self.placed
    }

    pub(crate) fn advance(&mut self) {
        self.current += 1;
    }

    /// Notes that a stage comes to a new host in the next version.
    pub(crate) fn place_in_next(&mut self) {
        self.placed = self.next();
    }

    /// Catches up with a version that a peer has seen.
    pub(crate) fn raise_to(&mut self, version: u64) {
        self.current = self.current.max(version.min(MAX_FROM_PEER));
    }

    /// Catches up with a placement that a host has seen.
    pub(crate) fn adopt_placed(&mut self, placed: u64) {
        self.placed = placed.min(MAX_FROM_PEER);
        self.raise_to(placed);
    }

    /// A host may still hold the snapshot that a forgotten move sent it, so no new move may reuse that move's version.
    pub(crate) fn skip_forgotten(&mut self, random: u32) {
        self.current += 1 + u64::from(random % MAX_SKIPPED);
    }

    pub(crate) fn check_invariants(&self) {
        assert!(self.placed <= self.current, "a stage was placed in a version that has not been published");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_can_neither_lower_the_version_nor_make_it_overflow() {
        let mut versions = Versions::default();
        versions.raise_to(7);
        versions.raise_to(3);
        assert_eq!(versions.current(), 7);

        versions.adopt_placed(u64::MAX);
        versions.skip_forgotten(u32::MAX);
        versions.advance();
        assert!(versions.current() > versions.placed());
    }
}
