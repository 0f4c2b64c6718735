//! The roll call: up to what moment every member has been there to hear what the registry had to say.
//!
//! A provider asks before it forgets a producer that has ended. Otherwise one could come and go within another member's
//! absence, and that member's circuits would never know that they had missed it.

use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;

use crate::core::Core;
use crate::presence::CORE_ABSENCE;

/// From a link's coming up until the watches behind it have been answered, and their flows opened.
const TIME_TO_ASK: Duration = Duration::from_secs(3);
/// A member that seems to be there may have been cut off this long ago.
const TIME_TO_NOTICE: Duration = Duration::from_secs(6);
/// On a slow or lossy link it may be this much longer ago, and what was queued for the member is then lost too.
const SLOW_LINK_MARGIN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Attendance {
    here_since: Option<Time>,
    /// The last moment of an earlier stay at which it had surely heard everything.
    heard_through: Option<Time>,
}

impl Attendance {
    fn heard_through(&self, now: Time) -> Option<Time> {
        let is_settled = self.here_since.is_some_and(|since| since + TIME_TO_ASK + TIME_TO_NOTICE <= now);
        if is_settled { Some(now - TIME_TO_NOTICE) } else { self.heard_through }
    }
}

impl Core {
    pub(crate) fn note_attendance(&mut self, member: &ProviderName) {
        let (is_here, now) = (self.reaches(member), self.now);
        let attendance = self.attendances.entry(member.clone()).or_default();
        attendance.heard_through = attendance.heard_through(now);
        attendance.here_since = is_here.then(|| attendance.here_since.unwrap_or(now));
    }

    /// Counts a member as having been away for a moment, so that it must again be there for a while to have heard more.
    pub fn interrupt_attendance(&mut self, member: &ProviderName) {
        if let Some(attendance) = self.attendances.get_mut(member) {
            attendance.heard_through = attendance.heard_through(self.now);
            attendance.here_since = attendance.here_since.map(|_| self.now);
        }
    }

    /// How long ago all `members` had last heard what `asker` had announced, if they have in its present stay. One that
    /// has been away for longer than it said that it might, and than a day, is not waited for.
    pub fn call_roll<'a>(
        &self,
        asker: &ProviderName,
        members: impl Iterator<Item = &'a ProviderName>,
    ) -> Option<Duration> {
        let mut through = self.now;
        for member in members.filter(|member| **member != self.me && *member != asker) {
            let heard = self.attendances.get(member).and_then(|attendance| attendance.heard_through(self.now));
            let patience = self.max_disconnect_of(member).unwrap_or_default().max(CORE_ABSENCE);
            if self.now.since(heard.unwrap_or(self.started)) < patience {
                through = through.min(heard? - SLOW_LINK_MARGIN);
            }
        }
        let was_listed = |stay: &Attendance| stay.here_since.is_some_and(|since| since + TIME_TO_ASK <= through);
        (*asker == self.me || self.attendances.get(asker).is_some_and(was_listed)).then(|| self.now.since(through))
    }
}
