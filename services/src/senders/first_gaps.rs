//! The gaps that a flow begins with. No cursor shows those losses, so they are stored for a receiver that misses the steps.

use hourglass_model::entry::{Gap, GapReason};
use serde::{Deserialize, Serialize};

use crate::flow::{Change, Mark};

/// The order in which the gaps are sent. A reason's index is its bit on disk.
const REASONS: [GapReason; 8] = [
    GapReason::Diverged,
    GapReason::Expired,
    GapReason::Damaged,
    GapReason::BufferFull,
    GapReason::BestEffort,
    GapReason::TooLarge,
    GapReason::NotAllowed,
    GapReason::Revoked,
];

/// A set of reasons.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct FirstGaps(u16);

/// Set beside the bit of `Expired` if only items from before the circuit have expired.
const ONLY_HISTORY: u16 = 1 << REASONS.len();

impl FirstGaps {
    pub(super) fn is_empty(&self) -> bool {
        self.0 == 0
    }

    pub(super) fn with(self, reason: Option<GapReason>) -> FirstGaps {
        let kept = if reason == Some(GapReason::Expired) { self.0 & !ONLY_HISTORY } else { self.0 };
        FirstGaps(kept | reason.map_or(0, bit_of))
    }

    /// Adds a gap for items that had expired before the circuit was created, unless others have expired too.
    pub(super) fn with_expired_history(self, has_expired: bool) -> FirstGaps {
        let expired = bit_of(GapReason::Expired);
        if has_expired && self.0 & expired == 0 { FirstGaps(self.0 | expired | ONLY_HISTORY) } else { self }
    }

    /// The steps that a receiver lacks if it has `had` steps, counting the one that begins the flow.
    pub(super) fn steps_after(self, had: u64, mark: Mark) -> impl Iterator<Item = (Mark, Change)> {
        let reasons = REASONS.into_iter().filter(move |reason| self.0 & bit_of(*reason) != 0);
        let is_history = move |reason| reason == GapReason::Expired && self.0 & ONLY_HISTORY != 0;
        let gaps = reasons.map(move |reason| Change::Gap(Gap { lost: None, reason, is_history: is_history(reason) }));
        let steps = [Change::Began].into_iter().chain(gaps);
        steps.skip(usize::try_from(had).unwrap_or(usize::MAX)).map(move |change| (mark, change))
    }
}

fn bit_of(reason: GapReason) -> u16 {
    1 << REASONS.iter().position(|known| *known == reason).expect("every reason is listed")
}

#[cfg(test)]
mod tests {
    use super::*;
    use hourglass_model::Epoch;

    #[test]
    fn a_receiver_gets_each_gap_that_it_lacks_once() {
        let reasons = [Some(GapReason::Expired), None, Some(GapReason::Diverged), Some(GapReason::Expired)];
        let gaps = reasons.into_iter().fold(FirstGaps::default(), FirstGaps::with);
        let mark = Mark { epoch: Epoch(1), position: 7 };
        let after = |had| Vec::from_iter(gaps.steps_after(had, mark).map(|(_, change)| change));
        let gap = |reason| Change::Gap(Gap::new(None, reason));

        assert_eq!(after(0), [Change::Began, gap(GapReason::Diverged), gap(GapReason::Expired)]);
        assert_eq!(after(2), [gap(GapReason::Expired)]);
        assert_eq!(after(3), []);
    }

    #[test]
    fn expired_history_never_hides_a_loss() {
        let mark = Mark { epoch: Epoch(1), position: 7 };
        let is_history = |gaps: FirstGaps| match gaps.steps_after(1, mark).next() {
            Some((_, Change::Gap(gap))) => gap.is_history,
            other => panic!("{other:?}"),
        };
        let history = FirstGaps::default().with_expired_history(true);
        assert!(is_history(history));
        assert!(!is_history(history.with(Some(GapReason::Expired))));
        assert!(!is_history(FirstGaps::default().with(Some(GapReason::Expired)).with_expired_history(true)));
    }
}
