//! The seen-by-all watermark: the latest moment up to which every member has been online to see the registry's
//! listings.
//!
//! A provider checks it before it deletes a producer that has ended. Otherwise a producer could come and go while some
//! member was away, and that member's circuits would never know that they had missed it.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;

/// The time from a link coming up until the watches behind it have been answered, and their flows opened.
const TIME_TO_ASK: Duration = Duration::from_secs(3);
/// A member that seems to be online may have been cut off this long ago.
const TIME_TO_NOTICE: Duration = Duration::from_secs(6);
/// On a slow or lossy link the cut may be this much older still, and what was queued for the member is then lost too.
const SLOW_LINK_MARGIN: Duration = Duration::from_secs(30);

pub(crate) struct Watermark {
    /// A member that was never online is counted as away since this core started.
    started: Time,
    members: BTreeMap<ProviderName, Progress>,
}

#[derive(Default)]
struct Progress {
    online_since: Option<Time>,
    /// The last moment up to which the member had surely seen everything, as of its last change of state.
    seen_through: Option<Time>,
}

impl Progress {
    fn seen_through(&self, now: Time) -> Option<Time> {
        let has_caught_up = self.online_since.is_some_and(|since| since + TIME_TO_ASK + TIME_TO_NOTICE <= now);
        if has_caught_up { Some(now - TIME_TO_NOTICE) } else { self.seen_through }
    }
}

impl Watermark {
    pub(crate) fn new(now: Time) -> Watermark {
        Watermark { started: now, members: BTreeMap::new() }
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = &ProviderName> {
        self.members.keys()
    }

    pub(crate) fn set_online(&mut self, member: &ProviderName, is_online: bool, now: Time) {
        let progress = self.members.entry(member.clone()).or_default();
        progress.seen_through = progress.seen_through(now);
        progress.online_since = is_online.then(|| progress.online_since.unwrap_or(now));
    }

    /// Counts a member as having been away for a moment, so that it must be online for a while to advance again.
    pub(crate) fn hold(&mut self, member: &ProviderName, now: Time) {
        if let Some(progress) = self.members.get_mut(member) {
            progress.seen_through = progress.seen_through(now);
            progress.online_since = progress.online_since.map(|_| now);
        }
    }

    /// The watermark over `members`, or `None` if one of them has seen nothing yet. Each comes with the time after
    /// which its absence is no longer waited for.
    pub(crate) fn over<'a>(
        &self,
        members: impl Iterator<Item = (&'a ProviderName, Duration)>,
        now: Time,
    ) -> Option<Time> {
        let mut watermark = now;
        for (member, longest_wait) in members {
            let seen = self.members.get(member).and_then(|progress| progress.seen_through(now));
            if now.since(seen.unwrap_or(self.started)) < longest_wait {
                watermark = watermark.min(seen? - SLOW_LINK_MARGIN);
            }
        }
        Some(watermark)
    }

    /// Whether a member has been online from long enough before `time` that its listings had reached the roots by then.
    pub(crate) fn was_listed_by(&self, member: &ProviderName, time: Time) -> bool {
        let online_since = self.members.get(member).and_then(|progress| progress.online_since);
        online_since.is_some_and(|since| since + TIME_TO_ASK <= time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{name, second};

    fn at(watermark: &Watermark, now: i64) -> Option<Time> {
        watermark.over([(&name("edge"), Duration::from_secs(1000))].into_iter(), second(now))
    }

    #[test]
    fn the_watermark_stops_while_a_member_is_away_until_it_is_no_longer_waited_for() {
        let mut watermark = Watermark::new(Time::ZERO);
        assert_eq!(at(&watermark, 1), None);
        watermark.set_online(&name("edge"), true, second(1));
        assert_eq!(at(&watermark, 100), Some(second(64)));
        watermark.set_online(&name("edge"), false, second(100));
        assert_eq!(at(&watermark, 900), Some(second(64)));
        assert_eq!(at(&watermark, 1100), Some(second(1100)));
    }

    #[test]
    fn a_held_member_must_catch_up_again() {
        let mut watermark = Watermark::new(Time::ZERO);
        watermark.set_online(&name("edge"), true, second(0));
        watermark.hold(&name("edge"), second(100));
        assert_eq!(at(&watermark, 108), Some(second(64)));
        assert_eq!(at(&watermark, 109), Some(second(73)));
    }
}
