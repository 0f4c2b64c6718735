//! The source's end of a query: items are digested where they lie, and only the digests are sent.
//!
//! A digest is one step, which covers every position since the last. Flows that digest the same items in the same way
//! share one *holding*, and so share the work and the transmission.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::entry::{Entry, NoticeEvent, Run};
use hourglass_model::operator::{Digester, Horizon, Provenance, Urgency};
use hourglass_model::time::Time;
use hourglass_model::{Delivery, Endpoint, FlowId, ServiceName, Timestamp};

use super::select::{Tallies, Wanted, narrow};
use super::tap::Tap;
use super::{Service, ServiceLayer};
use crate::flow::{Change, Health, Mark, PROGRESS_TOPIC, Step};

/// A best-effort flow that is further behind than this many items looks at only a sample of them.
const OVERLOAD_ITEMS: u64 = 100_000;
/// What is held keeps its items in the buffer, and must be read again after a crash.
const MAX_HELD_BYTES: u64 = 4 << 20;
const HORIZON_CHECK: Duration = Duration::from_millis(500);
const SOON: Duration = Duration::from_secs(1);
pub(super) const DIGEST_TOPIC: &str = "$digest";

struct Holding {
    digester: Box<dyn Digester>,
    /// Where the items that it has taken end, if it has taken any.
    to: Option<Mark>,
    since: Time,
    bytes: u64,
    notices: Vec<Entry>,
}

type Shared = Rc<RefCell<Holding>>;

/// A tap's part in a holding.
#[derive(Default)]
pub(super) struct Digesting {
    holding: Option<Shared>,
    /// The first position that it has read and not yet accounted for.
    pub(super) from: Option<u64>,
    said_idle_at: Option<Time>,
    has_told_failure: bool,
}

fn empty_holding(digester: Box<dyn Digester>) -> Shared {
    Rc::new(RefCell::new(Holding { digester, to: None, since: Time::ZERO, bytes: 0, notices: Vec::new() }))
}

impl Tap {
    /// A tap that had no credit for a turn has been left behind by those that it shared with, and must read again.
    fn leave_if_overtaken(&mut self) {
        let reached = self.digesting.holding.as_ref().and_then(|holding| holding.borrow().to);
        if reached.is_some_and(|to| self.digesting.from.is_none() || to.position != self.next) {
            self.next = self.digesting.from.take().unwrap_or(self.next);
            self.digesting.holding = None;
        }
    }
}

impl ServiceLayer {
    pub(super) fn is_digested(&self, flow: FlowId) -> bool {
        self.feeds.get(&flow).is_some_and(|feed| feed.spec.digest.is_some())
    }

    /// Has the flows take `entries`, which lie from `from` up to `to` in the service's log.
    pub(super) fn digest_entries(
        &mut self,
        name: &ServiceName,
        entries: &[Entry],
        from: u64,
        to: Mark,
        flows: &[FlowId],
    ) {
        let mut classes: BTreeMap<(Bytes, Option<u64>), Vec<FlowId>> = BTreeMap::new();
        for flow in flows {
            let (Some(tap), Some(feed)) = (self.taps.get_mut(flow), self.feeds.get(flow)) else { continue };
            tap.leave_if_overtaken();
            if tap.next == from {
                classes.entry((feed.class.clone(), tap.digesting.from)).or_default().push(*flow);
            }
        }
        for flows in classes.into_values() {
            // A receiver must learn how far it has each epoch, or a restore here would have it count items twice.
            if self.holding_of(flows[0]).is_some_and(|it| it.borrow().to.is_some_and(|held| held.epoch != to.epoch)) {
                self.send_digest(&flows, None);
            }
            let Some(holding) = self.holding_of(flows[0]) else { continue };
            let mut tallies = Tallies::new();
            let mut is_due = self.fill(&mut holding.borrow_mut(), name, flows[0], entries, (from, to), &mut tallies);
            self.count_unjudged(&flows, &tallies, to.position);
            // A receiver that takes the source for idle or ended is not waiting for it.
            let is_written_off =
                |flow| self.taps.get(flow).is_some_and(|it| it.ended || it.digesting.said_idle_at.is_some());
            is_due |= holding.borrow().digester.urgency() > Urgency::None && flows.iter().any(is_written_off);
            for flow in &flows {
                let Some(tap) = self.taps.get_mut(flow) else { continue };
                let from = tap.digesting.from.or(Some(from));
                tap.next = to.position;
                tap.digesting = Digesting { holding: Some(holding.clone()), from, said_idle_at: None, ..tap.digesting };
            }
            let knows_epoch = |flow| self.taps.get(flow).is_some_and(|tap| tap.knows_epoch(to.epoch));
            if is_due || self.storage.is_failing() || !flows.iter().all(knows_epoch) {
                self.send_digest(&flows, None);
            } else if holding.borrow().digester.urgency() == Urgency::None {
                self.begin_holding(&flows, &holding);
                flows.iter().for_each(|flow| self.pass_over_quiet(*flow));
            }
        }
    }

    fn holding_of(&mut self, flow: FlowId) -> Option<Shared> {
        let (tap, spec) = (self.taps.get_mut(&flow)?, self.feeds.get(&flow)?.spec.digest.as_ref()?);
        let fresh = || empty_holding((self.policy.machinery.digester)(&spec.program));
        Some(tap.digesting.holding.get_or_insert_with(fresh).clone())
    }

    /// Gives whether the holding is now to be sent.
    fn fill(
        &self,
        holding: &mut Holding,
        name: &ServiceName,
        flow: FlowId,
        entries: &[Entry],
        (from, to): (u64, Mark),
        tallies: &mut Tallies,
    ) -> bool {
        let (Some(service), Some(feed)) = (self.services.get(name), self.feeds.get(&flow)) else { return false };
        let (era, source) = (service.era_at(from), Endpoint { provider: self.me.clone(), service: name.clone() });
        let end = self.storage.synced_head(service.record.log).min(feed.progress.end());
        let behind = end.saturating_sub(to.position);
        let provenance = Provenance {
            source: &source,
            topic: feed.spec.topic_among(&era.description.topics),
            predicates: &era.description.predicates,
            wall: self.network_wall(),
            is_wall_suspect: self.now.wall_suspect && self.now.network_wall.is_none(),
            clock_error: self.network_wall().as_micros().saturating_sub(self.now.wall.as_micros()),
            follows_query: self.horizon_for(flow).is_some(),
            stride: if feed.spec.delivery == Delivery::BestEffort { 1 + behind / OVERLOAD_ITEMS } else { 1 },
            vouches: service.intakes.range(flow.circuit.flows()).nth(1).is_none()
                || (behind == 0 && !self.waits_for_input(service, flow)),
        };
        // Runs are not joined, since each has its own time of acceptance.
        for entry in entries.chunks(1) {
            let mask = Wanted::new(entry, &source, &era, tallies).by(feed);
            for entry in narrow(entry.to_vec(), &mut [(flow, mask)]) {
                match (entry.run(), entry.revision()) {
                    (Some(run), _) => holding.digester.take(run, &provenance),
                    (_, Some(revision)) => {
                        let wanted = feed.spec.filter_revision(revision);
                        wanted.iter().for_each(|revision| holding.digester.take_revision(revision, &provenance));
                    }
                    (None, None) => holding.notices.push(entry),
                }
            }
        }
        if holding.to.replace(to).is_none() {
            holding.since = self.now.time;
        }
        holding.bytes += entries.iter().map(|entry| entry.item_bytes() as u64).sum::<u64>();
        let room = feed.spec.buffer.and_then(|buffer| buffer.limit).unwrap_or(u64::MAX).min(self.policy.buffer_limit);
        let least = match behind {
            _ if holding.bytes >= MAX_HELD_BYTES.min(room / 16) => Urgency::Later,
            0 => Urgency::WhenCaughtUp,
            _ => Urgency::Now,
        };
        holding.digester.urgency() >= least || !holding.notices.is_empty()
    }

    fn begin_holding(&mut self, flows: &[FlowId], after: &Shared) {
        let next = empty_holding(after.borrow().digester.successor());
        for flow in flows {
            if let Some(tap) = self.taps.get_mut(flow) {
                (tap.digesting.holding, tap.digesting.from) = (Some(next.clone()), None);
            }
        }
    }

    /// The flows share a holding.
    fn send_digest(&mut self, flows: &[FlowId], idle_at: Option<Timestamp>) {
        let Some((holding, tap)) = self.holding_of(flows[0]).zip(self.taps.get(&flows[0])) else { return };
        let Some(log) = self.services.get(&tap.source.service).map(|service| service.record.log) else { return };
        let (held, lane) = (holding.borrow(), tap.priority.into());
        let to = held.to.unwrap_or_else(|| self.mark_reached(tap, log));
        let digest = Run::opaque(&held.digester.digest(idle_at, self.policy.grace));
        let entries = held.notices.iter().cloned().chain([digest.into()]).collect();
        let topic = if held.to.is_none() && idle_at.is_some() { PROGRESS_TOPIC } else { DIGEST_TOPIC };
        let change = Change::Entries { topics: topic.parse().into_iter().collect(), entries };
        let behind = self.storage.synced_head(log).saturating_sub(to.position);
        self.begin_holding(flows, &holding);
        self.send_step(lane, Step { to, behind, change }, flows.iter().map(|flow| (*flow, None)).collect());
    }

    /// Call before any other step of the flow. Gives false if it must read again first, and so may not take that step.
    pub(super) fn send_held(&mut self, flow: FlowId) -> bool {
        let Some(tap) = self.taps.get_mut(&flow) else { return false };
        let before = tap.next;
        tap.leave_if_overtaken();
        let stands = tap.next == before;
        if tap.digesting.from.is_some() {
            self.send_digest(&[flow], None);
        }
        stands
    }

    /// Call when a service is refused room. Its items that wait for a digest to fill up cannot be freed, and no more come.
    pub(super) fn send_all_held(&mut self, name: &ServiceName) {
        let is_holding =
            |flow: &&FlowId| self.taps.get(flow).is_some_and(|it| it.can_send() && it.digesting.from.is_some());
        for flow in Vec::from_iter(self.services[name].awake.iter().filter(is_holding).copied()) {
            self.send_held(flow);
            self.wake(flow);
        }
    }

    /// Sends what has been held for long enough, and vouches for a source that is idle or has ended.
    pub(super) fn tend_digest(&mut self, flow: FlowId) {
        if self.speak_for_query(flow) {
            return self.wake(flow);
        }
        let (is_of_query, wall) = (self.horizon_for(flow).is_some(), self.network_wall());
        let knows_the_time = self.now.network_wall.is_some() || !self.now.wall_suspect;
        let is_leaving = self.taps.get(&flow).is_some_and(|tap| self.stands_still(flow.circuit, &tap.source.service));
        let (Some(tap), Some(feed)) = (self.taps.get_mut(&flow), self.feeds.get(&flow)) else { return };
        let (Some(spec), Some(service)) = (&feed.spec.digest, self.services.get(&tap.source.service)) else { return };
        tap.leave_if_overtaken();
        let held = tap.digesting.holding.as_ref().filter(|_| tap.digesting.from.is_some());
        let hold = match held.map(|held| held.borrow().digester.urgency()) {
            _ if is_leaving => Duration::ZERO,
            Some(Urgency::Soon) => spec.hold.min(SOON),
            _ => spec.hold,
        };
        let release_at = held.map_or(Time::NEVER, |held| held.borrow().since + hold);
        let (is_level, now) = (!is_leaving && tap.next >= self.storage.head(service.record.log), self.now.time);
        let idle_at = match (spec.idle.filter(|_| is_level && !is_of_query), tap.digesting.said_idle_at) {
            (None, _) => Time::NEVER,
            (Some(_), None) if service.has_ended() => now,
            (Some(idle), None) => service.grew_at + idle,
            (Some(_), Some(said)) => {
                let holding = tap.digesting.holding.as_ref().filter(|_| knows_the_time).map(|it| it.borrow());
                let interval = holding.and_then(|it| it.digester.vouch_interval(wall.saturating_sub(now.since(said))));
                said + interval.unwrap_or(Duration::MAX).min(spec.idle_repeat).max(Duration::from_millis(100))
            }
        };
        if release_at.min(idle_at) > now {
            return self.flow_timers.ring_by(&flow, release_at.min(idle_at));
        }
        // A stage that is waiting for a source of its own is not idle.
        let is_idle = idle_at <= now && knows_the_time && !self.waits_for_input(service, flow);
        if idle_at <= now {
            self.taps.entry(flow).and_modify(|tap| tap.digesting.said_idle_at = Some(now));
        }
        if is_idle || release_at <= now {
            self.send_digest(&[flow], is_idle.then_some(wall));
        }
        self.wake(flow);
    }

    fn waits_for_input(&self, stage: &Service, flow: FlowId) -> bool {
        let mut intakes = stage.intakes.range(flow.circuit.flows()).filter_map(|flow| self.intakes.get(flow));
        intakes.any(|it| matches!(it.health, Health::Connecting | Health::Disconnected) || it.behind > 0)
    }

    /// The query here whose rows are all that a flow's source holds, and whether the flow has read them all.
    fn query_behind(&self, flow: FlowId) -> Option<(&ServiceName, bool)> {
        let tap = self.taps.get(&flow).filter(|_| self.is_digested(flow))?;
        let (mut service, mut had) = (self.services.get(&tap.source.service)?, tap.next);
        let mut is_level = true;
        loop {
            is_level &= had >= self.storage.head(service.record.log);
            if self.engines.contains_key(&service.record.name) {
                return Some((&service.record.name, is_level));
            }
            let only =
                service.intakes.first().filter(|_| service.intakes.len() == 1 && service.record.input.is_none())?;
            service = self.services.get(&self.feeds.get(only)?.spec.source.service)?;
            had = self.feeds.get(only)?.progress.delivered.position;
        }
    }

    fn horizon_for(&self, flow: FlowId) -> Option<Horizon> {
        let (name, _) = self.query_behind(flow)?;
        self.engines.get(name)?.engine.horizon(self.moment(name))
    }

    /// A query is silent while its windows are open, which is not being idle. So a flow that reads its rows is told how
    /// far it has come, and if it has failed. Gives whether anything was sent.
    fn speak_for_query(&mut self, flow: FlowId) -> bool {
        let Some((name, is_level)) = self.query_behind(flow) else { return false };
        let failure = self.engines.get(name).and_then(|running| running.engine.failure()).map(str::to_owned);
        let (horizon, now) = (self.horizon_for(flow), self.now.time);
        self.flow_timers.ring_by(&flow, horizon.as_ref().map_or(Time::NEVER, |_| now + HORIZON_CHECK));
        self.taps.entry(flow).and_modify(Tap::leave_if_overtaken);
        let repeat = self.feeds.get(&flow).and_then(|feed| Some(feed.spec.digest.as_ref()?.idle_repeat));
        let (Some(holding), Some(tap)) = (self.holding_of(flow).filter(|_| is_level), self.taps.get_mut(&flow)) else {
            return false;
        };
        let mut held = holding.borrow_mut();
        if let Some(why) = failure.filter(|_| !std::mem::replace(&mut tap.digesting.has_told_failure, true)) {
            held.notices.push(Entry::notice(None, NoticeEvent::Failed(why)));
        }
        horizon.iter().for_each(|horizon| held.digester.pass(horizon));
        let is_stale = tap.digesting.said_idle_at.zip(repeat).is_none_or(|(said, repeat)| said + repeat <= now);
        let least = if is_stale && horizon.is_some() { Urgency::Later } else { Urgency::WhenCaughtUp };
        let is_due = held.digester.urgency() >= least || !held.notices.is_empty();
        drop(held);
        if is_due {
            tap.digesting.said_idle_at = Some(now);
            self.send_digest(&[flow], None);
        }
        is_due
    }
}
