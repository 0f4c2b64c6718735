//! This provider's fragment of each circuit, and whether the circuit's manager still answers for it.
//!
//! Only a circuit's manager ends it. Closing a flow removes its fragments hop by hop. A fragment that missed the close
//! finds itself unattended, and asks the manager. With no answer for the grace period it becomes dormant. Its send
//! cursors stay even then, since the circuit may still exist. They go only after a much longer silence, during which
//! the manager could have answered.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::backoff::Backoff;
use hourglass_model::time::Time;
use hourglass_model::timers::Timers;
use hourglass_model::{CircuitId, ProviderName};

use crate::context::Context;
use crate::flow::{FlowReport, Owner};
use crate::policy::DAY;

/// Long enough for a receiver that is merely reconnecting to open its flows again.
const FIRST_INQUIRY: Duration = Duration::from_millis(500);
const LAST_INQUIRY: Duration = Duration::from_secs(30);
/// How long after the grace period a fragment's cursors and unread input are kept, in case its manager returns.
pub const DORMANCY: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// A report may be lost on the way, so an unchanged one is sent this often before the link is spared it.
const REPORT_REPEATS: u8 = 2;

/// How a manager may have lost a circuit without deleting it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ManagerSetback {
    /// It was restored from a backup, or its disk was damaged.
    RolledBack,
    /// It has a new key.
    Replaced,
}

#[derive(Default)]
pub(crate) struct Fragments {
    fragments: BTreeMap<CircuitId, Fragment>,
    timers: Timers<CircuitId>,
}

pub(crate) struct Fragment {
    owner: Owner,
    /// Since when the fragment has needed an answer from its manager and had none.
    silent_since: Option<Time>,
    /// How much of that silence this provider was linked for, and when that was last added up.
    unanswered_for: Duration,
    checked_at: Time,
    /// What has befallen the manager since it last confirmed the circuit.
    manager_setback: Option<ManagerSetback>,
    manager_revoked_at: Option<Time>,
    inquiry_backoff: Backoff,
    /// The grace period has passed. The fragment receives nothing, and its relays keep no cache.
    is_dormant: bool,
    /// How long the manager said that it may be away.
    manager_absence: Duration,
    /// The flow reports that were last repeated to the manager, and how many times in a row.
    repeated_reports: Vec<FlowReport>,
    repeats: u8,
}

/// What the other owners hold of a circuit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occupancy {
    Empty,
    /// All of it would be removed when a receiver closes its flow.
    Attended,
    /// Some of it can be removed only when the manager says so.
    Unattended,
}

/// What the layer is to do about a fragment that was checked.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Nothing,
    /// Ask the manager whether the circuit exists.
    Inquire,
    /// Ask, and put the fragment to sleep. After a day, circuits with a short lease or no buffer are owed nothing more.
    InquireAndSleep {
        has_waited_a_day: bool,
    },
    /// Ask one last time, and remove the fragment.
    InquireAndDrop,
    /// The manager was revoked. Remove the fragment.
    Drop,
}

impl Fragment {
    pub(crate) fn owner(&self) -> &Owner {
        &self.owner
    }

    pub(crate) fn is_dormant(&self) -> bool {
        self.is_dormant
    }

    pub(crate) fn manager_setback(&self) -> Option<ManagerSetback> {
        self.manager_setback
    }

    pub(crate) fn is_manager_revoked(&self) -> bool {
        self.manager_revoked_at.is_some()
    }
}

impl Fragments {
    pub(crate) fn get(&self, circuit: CircuitId) -> Option<&Fragment> {
        self.fragments.get(&circuit)
    }

    pub(crate) fn circuits(&self) -> impl Iterator<Item = CircuitId> {
        self.fragments.keys().copied()
    }

    pub(crate) fn managed_by(&self, manager: &ProviderName) -> Vec<CircuitId> {
        self.circuits().filter(|circuit| self.is_managed_by(*circuit, manager)).collect()
    }

    pub(crate) fn is_managed_by(&self, circuit: CircuitId, manager: &ProviderName) -> bool {
        self.get(circuit).is_some_and(|fragment| fragment.owner.manager == *manager)
    }

    /// Nobody may add to a circuit in another manager's name.
    pub(crate) fn may_join(&self, circuit: CircuitId, owner: &Owner) -> bool {
        self.get(circuit).is_none_or(|fragment| fragment.owner.manager == owner.manager)
    }

    /// Call whenever a cursor, a receiver or a stage of the circuit is added here.
    pub(crate) fn join(&mut self, circuit: CircuitId, owner: &Owner, now: Time) {
        self.timers.schedule_by(&circuit, now + FIRST_INQUIRY);
        self.fragments.entry(circuit).or_insert_with(|| Fragment {
            owner: owner.clone(),
            silent_since: None,
            unanswered_for: Duration::ZERO,
            checked_at: now,
            manager_setback: None,
            manager_revoked_at: None,
            inquiry_backoff: Backoff::new(2 * FIRST_INQUIRY, LAST_INQUIRY),
            is_dormant: false,
            manager_absence: Duration::ZERO,
            repeated_reports: Vec::new(),
            repeats: 0,
        });
    }

    pub(crate) fn remove(&mut self, circuit: CircuitId) {
        self.timers.cancel(&circuit);
        self.fragments.remove(&circuit);
    }

    /// Call when something has left the fragment, which may now be unattended or empty.
    pub(crate) fn check_soon(&mut self, circuit: CircuitId, now: Time) {
        if self.fragments.contains_key(&circuit) {
            self.timers.schedule_by(&circuit, now + FIRST_INQUIRY);
        }
    }

    /// Resets the backoff of the fragments whose manager may be in reach again.
    pub(crate) fn ask_again_soon(&mut self, may_be_back: impl Fn(&ProviderName) -> bool, now: Time) {
        for (circuit, fragment) in &mut self.fragments {
            if !fragment.inquiry_backoff.current().is_zero() && may_be_back(&fragment.owner.manager) {
                fragment.inquiry_backoff.reset();
                fragment.repeats = 0;
                self.timers.schedule_by(circuit, now + FIRST_INQUIRY);
            }
        }
    }

    /// The manager says that the circuit exists. Returns whether that woke a dormant fragment.
    pub(crate) fn confirm(&mut self, circuit: CircuitId, manager: &ProviderName) -> bool {
        let Some(fragment) = self.fragments.get_mut(&circuit).filter(|it| it.owner.manager == *manager) else {
            return false;
        };
        fragment.silent_since = None;
        fragment.manager_setback = None;
        std::mem::take(&mut fragment.is_dormant)
    }

    /// Returns the reports, unless the manager has been sent the same ones often enough.
    pub(crate) fn reports_to_repeat(&mut self, circuit: CircuitId, reports: Vec<FlowReport>) -> Vec<FlowReport> {
        let Some(fragment) = self.fragments.get_mut(&circuit) else { return reports };
        fragment.repeats = if fragment.repeated_reports == reports { fragment.repeats.saturating_add(1) } else { 1 };
        fragment.repeated_reports = reports;
        if fragment.repeats <= REPORT_REPEATS { fragment.repeated_reports.clone() } else { Vec::new() }
    }

    pub(crate) fn reset_report_repeats(&mut self, circuit: CircuitId) {
        self.fragments.entry(circuit).and_modify(|fragment| fragment.repeats = 0);
    }

    pub(crate) fn expect_absence(&mut self, circuit: CircuitId, absence: Duration) {
        self.fragments.entry(circuit).and_modify(|fragment| fragment.manager_absence = absence);
    }

    pub(crate) fn note_setback_of(&mut self, manager: &ProviderName, setback: ManagerSetback) {
        for fragment in self.fragments.values_mut().filter(|fragment| fragment.owner.manager == *manager) {
            fragment.manager_setback = fragment.manager_setback.max(Some(setback));
        }
    }

    /// The fragment goes dormant at once, and is dropped a little later.
    pub(crate) fn note_manager_revoked(&mut self, circuit: CircuitId, now: Time) {
        let fragment = self.fragments.get_mut(&circuit).expect("the caller has just listed the fragment");
        fragment.manager_revoked_at = Some(now);
        fragment.is_dormant = true;
        self.timers.schedule_by(&circuit, now + FIRST_INQUIRY);
    }

    /// Returns the circuits that were about to be dropped because that manager was revoked.
    pub(crate) fn note_manager_readmitted(&mut self, manager: &ProviderName) -> Vec<CircuitId> {
        let theirs = self.fragments.iter_mut().filter(|(_, fragment)| fragment.owner.manager == *manager);
        theirs.filter_map(|(circuit, fragment)| fragment.manager_revoked_at.take().map(|_| *circuit)).collect()
    }

    /// An earlier circuit of the same name, whose manager has since been replaced.
    pub(crate) fn replaced_namesake(&self, circuit: CircuitId, owner: &Owner) -> Option<CircuitId> {
        owner.name.as_ref()?;
        let namesake = self.fragments.iter().find(|(id, fragment)| {
            fragment.manager_setback == Some(ManagerSetback::Replaced) && fragment.owner == *owner && **id != circuit
        });
        namesake.map(|(id, _)| *id)
    }

    pub(crate) fn take_due(&mut self, now: Time) -> Vec<CircuitId> {
        self.timers.take_due(now)
    }

    pub(crate) fn deadline(&self) -> Time {
        self.timers.deadline()
    }

    /// Checks a fragment that is due, and schedules its next check.
    pub(crate) fn check(&mut self, cx: &Context, circuit: CircuitId, occupancy: Occupancy) -> Verdict {
        let now = cx.now.time;
        let fragment = self.fragments.get_mut(&circuit).expect("only a fragment that exists has a timer");
        if occupancy == Occupancy::Empty {
            self.fragments.remove(&circuit);
            return Verdict::Nothing;
        }
        if let Some(revoked_at) = fragment.manager_revoked_at {
            // A provider that is cut off from a core would not hear that the manager was invited back, so it waits. The
            // wait is bounded, since that core may be dead.
            let in_touch_until = if cx.policy.relays { now } else { cx.contact.in_touch_until() };
            let has_waited = revoked_at + cx.policy.grace.max(DAY) <= in_touch_until;
            if revoked_at <= cx.contact.informed_until(now) || has_waited {
                return Verdict::Drop;
            }
            self.timers.schedule_by(&circuit, now + FIRST_INQUIRY);
            return Verdict::Nothing;
        }
        if occupancy == Occupancy::Attended {
            fragment.silent_since = None;
            fragment.inquiry_backoff.reset();
            fragment.is_dormant = false;
            return Verdict::Nothing;
        }

        if fragment.silent_since.is_none() {
            fragment.unanswered_for = Duration::ZERO;
        } else if cx.policy.relays || cx.links.has_other_peer() {
            fragment.unanswered_for += now.since(fragment.checked_at);
        }
        fragment.checked_at = now;
        let interval = fragment.inquiry_backoff.next_delay();
        // Align the timer, so that the inquiries to one manager are batched into one message.
        let misalignment = now.as_micros().rem_euclid(interval.as_micros() as i64) as u64;
        self.timers.schedule_by(&circuit, now + interval - Duration::from_micros(misalignment));

        let grace = cx.policy.grace.max(fragment.manager_absence);
        let grace_ends = *fragment.silent_since.get_or_insert(now) + grace;
        if now < grace_ends {
            self.timers.schedule_by(&circuit, grace_ends);
            return Verdict::Inquire;
        }
        if fragment.unanswered_for >= grace.saturating_add(DORMANCY) {
            return Verdict::InquireAndDrop;
        }
        if !fragment.is_dormant {
            tracing::warn!(%circuit, manager = %fragment.owner.manager, "a circuit has been silent for the grace period");
            fragment.is_dormant = true;
        }
        Verdict::InquireAndSleep { has_waited_a_day: fragment.unanswered_for >= grace.max(DAY) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Rig, circuit, owner, provider};

    fn joined(rig: &Rig) -> Fragments {
        let mut fragments = Fragments::default();
        fragments.join(circuit(1), &owner("hq"), rig.cx.now.time);
        fragments
    }

    #[test]
    fn only_silence_while_linked_counts_towards_dropping_a_fragment() {
        let mut rig = Rig::new("van");
        let mut fragments = joined(&rig);
        let mut check_after = |rig: &mut Rig, span| {
            rig.wait(span);
            fragments.check(&rig.cx, circuit(1), Occupancy::Unattended)
        };
        assert_eq!(check_after(&mut rig, FIRST_INQUIRY), Verdict::Inquire);
        assert_eq!(check_after(&mut rig, 2 * DORMANCY), Verdict::InquireAndSleep { has_waited_a_day: false });
        rig.cx.links.add(&provider("core"), rig.cx.now.time);
        assert_eq!(check_after(&mut rig, DAY), Verdict::InquireAndSleep { has_waited_a_day: true });
        assert_eq!(check_after(&mut rig, DORMANCY), Verdict::InquireAndDrop);
    }

    #[test]
    fn only_its_own_manager_wakes_a_fragment_or_adds_to_it() {
        let rig = Rig::new("van");
        let mut fragments = joined(&rig);
        fragments.note_manager_revoked(circuit(1), rig.cx.now.time);
        assert!(!fragments.may_join(circuit(1), &owner("other")) && !fragments.confirm(circuit(1), &provider("other")));
        assert_eq!(fragments.note_manager_readmitted(&provider("hq")), [circuit(1)]);
        assert!(fragments.confirm(circuit(1), &provider("hq")) && !fragments.confirm(circuit(1), &provider("hq")));
    }
}
