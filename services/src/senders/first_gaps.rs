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
pub(super) struct FirstGaps(u8);

impl FirstGaps {
    pub(super) fn is_empty(&self) -> bool {
        self.0 == 0
    }

    pub(super) fn with(self, reason: Option<GapReason>) -> FirstGaps {
        let index = |reason| REASONS.iter().position(|known| *known == reason).expect("every reason is listed");
        FirstGaps(self.0 | reason.map_or(0, |reason| 1 << index(reason)))
    }

    /// The steps that a receiver lacks if it has `had` steps, counting the one that begins the flow.
    pub(super) fn steps_after(self, had: u64, mark: Mark) -> impl Iterator<Item = (Mark, Change)> {
        let reasons = REASONS.into_iter().enumerate().filter(move |(index, _)| self.0 & (1 << index) != 0);
        let gaps = reasons.map(|(_, reason)| Change::Gap(Gap { lost: None, reason }));
        let steps = [Change::Began].into_iter().chain(gaps);
        steps.skip(usize::try_from(had).unwrap_or(usize::MAX)).map(move |change| (mark, change))
    }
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
        let gap = |reason| Change::Gap(Gap { lost: None, reason });

        assert_eq!(after(0), [Change::Began, gap(GapReason::Diverged), gap(GapReason::Expired)]);
        assert_eq!(after(2), [gap(GapReason::Expired)]);
        assert_eq!(after(3), []);
    }
}
