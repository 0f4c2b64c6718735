//! Why circuits that this provider does not know may be owed its items: it was rolled back, or took a member's name.

use std::time::Duration;

use hourglass_model::entry::GapReason;
use hourglass_model::time::Time;

#[derive(Clone, Copy)]
pub struct RecentRollback {
    /// When the first was found, of several that were less than a day apart.
    pub first_at: Time,
    pub at: Time,
    pub reason: GapReason,
}

#[derive(Default)]
pub(crate) struct Setbacks {
    last_rollback: Option<RecentRollback>,
    replaces_member: bool,
}

impl Setbacks {
    pub(crate) fn note_rollback(&mut self, rollback: RecentRollback) {
        self.last_rollback = Some(rollback);
    }

    pub(crate) fn note_replacing_member(&mut self) {
        self.replaces_member = true;
    }

    pub(crate) fn last_rollback(&self) -> Option<RecentRollback> {
        self.last_rollback
    }

    pub(crate) fn has_gone_back_within(&self, span: Duration, now: Time) -> bool {
        self.last_rollback.is_some_and(|last| now.since(last.at) < span)
    }

    /// A replacement's running time begins at zero.
    pub(crate) fn has_replaced_within(&self, span: Duration, now: Time) -> bool {
        self.replaces_member && now < Time::ZERO + span
    }

    pub(crate) fn has_any_within(&self, span: Duration, now: Time) -> bool {
        self.has_gone_back_within(span, now) || self.has_replaced_within(span, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replacement_counts_from_the_first_start_and_a_rollback_from_when_it_was_found() {
        let (span, at) = (Duration::from_secs(10), |seconds| Time::ZERO + Duration::from_secs(seconds));
        let mut setbacks = Setbacks::default();
        assert!(!setbacks.has_any_within(span, at(9)));
        setbacks.note_replacing_member();
        assert!(setbacks.has_any_within(span, at(9)) && !setbacks.has_gone_back_within(span, at(9)));
        assert!(!setbacks.has_any_within(span, at(10)));
        setbacks.note_rollback(RecentRollback { first_at: at(20), at: at(20), reason: GapReason::Damaged });
        assert!(setbacks.has_gone_back_within(span, at(29)) && setbacks.has_any_within(span, at(29)));
        assert!(!setbacks.has_any_within(span, at(30)));
    }
}
