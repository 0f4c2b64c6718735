//! What every owner is lent: the clock, the storage, the links, and the queues that carry effects out of an owner.

mod contact;
mod event;
mod links;
mod setbacks;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use hourglass_link::Lane;
use hourglass_model::entry::{Entry, Run};
use hourglass_model::time::{Now, Time};
use hourglass_model::timers::Timers;
use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, ServiceName, Timestamp};
use hourglass_storage::{LogId, Stamp, Storage};

use self::contact::Contact;
pub use self::event::{Event, InboxId};
use self::links::Links;
pub(crate) use self::links::TIME_TO_BE_ASKED;
pub use self::setbacks::RecentRollback;
use self::setbacks::Setbacks;
use crate::flow::{FlowMessage, Signal};
use crate::policy::Policy;

/// How soon a failed read of a log is tried again.
pub(crate) const READ_RETRY: Duration = Duration::from_millis(200);
/// How often blocked receivers look for room. Room can also appear from outside, when somebody frees the disk.
const ROOM_CHECK: Duration = Duration::from_millis(500);

pub(crate) struct Context {
    pub(crate) me: ProviderName,
    pub(crate) policy: Policy,
    pub(crate) now: Now,
    /// The running time at which this run began.
    pub(crate) started: Time,
    pub(crate) storage: Storage,
    pub(crate) links: Links,
    pub(crate) contact: Contact,
    pub(crate) setbacks: Setbacks,
    log_owners: BTreeMap<LogId, LogOwner>,
    /// When to look at both ends of a flow again: to reopen a receiver, or to wake a sender.
    flow_timers: Timers<FlowId>,
    /// `None` unless some receiver is waiting for room.
    room_check_at: Option<Time>,
    local_messages: VecDeque<FlowMessage>,
    effects: Vec<Effect>,
    events: VecDeque<Event>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LogOwner {
    Service(ServiceName),
    Inbox(InboxId),
    Relay(FlowId),
}

/// News from one owner for another. The layer passes it on later in the same turn.
#[derive(Debug, PartialEq)]
pub(crate) enum Effect {
    /// A send cursor, a sender or a receiver of the circuit is gone, so its fragment may be empty or unattended.
    FlowEndRemoved(CircuitId),
    /// A reader of this service was sent a gap. If a query engine fills the service, it must send its state again.
    GapSent(ServiceName),
}

impl Context {
    pub(crate) fn new(me: ProviderName, policy: Policy, storage: Storage, now: Now) -> Context {
        Context {
            links: Links::new(me.clone(), now.time),
            me,
            policy,
            now,
            started: now.time,
            storage,
            contact: Contact::default(),
            setbacks: Setbacks::default(),
            log_owners: BTreeMap::new(),
            flow_timers: Timers::default(),
            room_check_at: None,
            local_messages: VecDeque::new(),
            effects: Vec::new(),
            events: VecDeque::new(),
        }
    }

    pub(crate) fn endpoint_of(&self, service: &ServiceName) -> Endpoint {
        Endpoint { provider: self.me.clone(), service: service.clone() }
    }

    /// The wall time by a core's clock, or by this provider's own if no core has been heard from.
    pub(crate) fn network_wall(&self) -> Timestamp {
        self.now.network_wall.unwrap_or(self.now.wall)
    }

    /// Whether this provider's storage was rolled back within the grace period.
    pub(crate) fn was_rolled_back_recently(&self) -> bool {
        self.setbacks.has_gone_back_within(self.policy.grace, self.now.time)
    }

    pub(crate) fn emit(&mut self, event: Event) {
        self.events.push_back(event);
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub(crate) fn add_effect(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub(crate) fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub(crate) fn send(&mut self, peer: &ProviderName, lane: Lane, message: FlowMessage) {
        if *peer == self.me {
            self.local_messages.push_back(message);
        } else {
            self.emit(Event::Send { peer: peer.clone(), lane, message });
        }
    }

    /// Sends a signal in the control lane, ahead of any items.
    pub(crate) fn signal(&mut self, peer: &ProviderName, signal: Signal) {
        match &signal {
            Signal::Open(open) => {
                let circuit = open.spec.id.circuit;
                let cursor = open.cursor.point();
                tracing::debug!(%peer, open.handle, %circuit, %open.spec.source, ?cursor, open.setting_up, "opening a flow");
            }
            signal => tracing::debug!(%peer, ?signal),
        }
        self.send(peer, Lane::Control, signal.into());
    }

    /// The next message that this provider has sent to itself.
    pub(crate) fn next_local_message(&mut self) -> Option<FlowMessage> {
        self.local_messages.pop_front()
    }

    pub(crate) fn create_log(&mut self, first: u64, owner: LogOwner) -> LogId {
        let log = self.storage.create_log(first);
        self.set_log_owner(log, owner);
        log
    }

    pub(crate) fn set_log_owner(&mut self, log: LogId, owner: LogOwner) {
        self.log_owners.insert(log, owner);
    }

    pub(crate) fn log_owner(&self, log: LogId) -> Option<&LogOwner> {
        self.log_owners.get(&log)
    }

    pub(crate) fn owned_logs(&self) -> impl Iterator<Item = (LogId, &LogOwner)> {
        self.log_owners.iter().map(|(log, owner)| (*log, owner))
    }

    pub(crate) fn remove_log(&mut self, log: LogId) {
        self.log_owners.remove(&log);
        self.storage.remove_log(log);
        self.note_room_freed();
    }

    pub(crate) fn append(&mut self, log: LogId, entry: &Entry) {
        self.storage.append(log, entry.span(), self.stamp_for(entry), entry.to_bytes());
    }

    pub(crate) fn stamp_for(&self, entry: &Entry) -> Stamp {
        self.stamp(entry.run().map_or(self.now.wall, Run::latest_event))
    }

    /// A wall clock must never be the reason to skip an item. So a clock that no core has confirmed is stamped as the
    /// end of time, and of two clocks that disagree the later one counts.
    pub(crate) fn stamp(&self, latest_event: Timestamp) -> Stamp {
        let wall = self.now.network_wall.map_or(Timestamp::MAX, |wall| wall.max(self.now.wall));
        Stamp { accepted: self.now.time, wall, latest_event }
    }

    pub(crate) fn schedule_flow(&mut self, flow: FlowId, at: Time) {
        self.flow_timers.schedule_by(&flow, at);
    }

    pub(crate) fn cancel_flow_timer(&mut self, flow: FlowId) {
        self.flow_timers.cancel(&flow);
    }

    pub(crate) fn take_due_flows(&mut self) -> Vec<FlowId> {
        self.flow_timers.take_due(self.now.time)
    }

    pub(crate) fn schedule_room_check(&mut self) {
        self.room_check_at.get_or_insert(self.now.time + ROOM_CHECK);
    }

    /// Brings the next room check forward, if any receiver is waiting for one.
    pub(crate) fn note_room_freed(&mut self) {
        self.room_check_at = self.room_check_at.map(|_| Time::ZERO);
    }

    /// Returns true once for each room check that is due.
    pub(crate) fn take_room_check(&mut self) -> bool {
        self.room_check_at.take_if(|at| *at <= self.now.time).is_some()
    }

    pub(crate) fn has_local_work(&self) -> bool {
        !self.local_messages.is_empty() || !self.effects.is_empty()
    }

    pub(crate) fn deadline(&self) -> Time {
        self.flow_timers.deadline().min(self.room_check_at.unwrap_or(Time::NEVER))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{context, provider};

    #[test]
    fn a_message_to_this_provider_stays_inside_it() {
        let mut cx = context("here");
        cx.signal(&provider("here"), Signal::Flushed { handle: 1 });
        cx.signal(&provider("there"), Signal::Flushed { handle: 2 });
        assert_eq!(cx.next_local_message(), Some(Signal::Flushed { handle: 1 }.into()));
        assert!(matches!(cx.next_event(), Some(Event::Send { peer, .. }) if peer == provider("there")));
        assert!(cx.next_event().is_none() && !cx.has_local_work());
    }

    #[test]
    fn freeing_room_brings_a_check_forward_only_if_one_is_scheduled() {
        let mut cx = context("here");
        cx.note_room_freed();
        cx.schedule_room_check();
        assert!(!cx.take_room_check());
        cx.note_room_freed();
        assert!(cx.take_room_check() && !cx.take_room_check());
    }
}
