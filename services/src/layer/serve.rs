//! Sending: whose turn it is, and the next step of the flows that read a local service.
//!
//! Flows at the same place in a log share one read and one transmission. Those at other places take turns, so a long
//! replay holds no live flow back, and a flow that is nearly level with another is let catch up and join it.

use std::time::Duration;

use hourglass_link::{Lane, Link};
use hourglass_model::entry::{Entry, Gap, GapReason};
use hourglass_model::{Endpoint, FlowId, Priority, ProviderName, ServiceName};
use hourglass_storage::{Frame, LogId, Read};

use super::ServiceLayer;
use super::select::{Tallies, Wanted, clip, clip_each, narrow};
use super::tap::Tap;
use crate::flow::{Change, Lineage, Mark, Step};

/// A flow waits for one that is fewer positions than this behind it: a batch or two.
const CATCH_UP_POSITIONS: u64 = 2048;
/// A less urgent flow rides in a more urgent one's transmission if that adds nothing, or no more than this.
const FREE_RIDE_BYTES: usize = 2048;
/// Keeps one turn to a few milliseconds, so that heartbeats and requests are never kept waiting.
const LOCAL_STEPS_A_TURN: usize = 16;
const LOCAL_STEP_BYTES: usize = 256 << 10;
pub(super) const READ_RETRY: Duration = Duration::from_millis(200);

/// One source's turn on one link.
pub(super) struct Turn {
    pub(super) priority: Priority,
    pub(super) bytes: usize,
    /// The flows of this priority at the position whose turn it is.
    pub(super) members: Vec<FlowId>,
    /// Less urgent flows at that position, with nothing of theirs queued that this could overtake.
    pub(super) riders: Vec<FlowId>,
    pub(super) position: u64,
    /// Where the next flow ahead stands.
    limit: u64,
}

impl ServiceLayer {
    /// The linked peers that may have something to be sent.
    pub fn busy_peers(&self) -> impl Iterator<Item = &ProviderName> {
        self.busy_peers.iter().filter(|peer| **peer != self.me)
    }

    /// Whether [`serve`](Self::serve) would do anything.
    pub fn can_serve(&self, peer: &ProviderName, link: &Link) -> bool {
        self.most_urgent(peer).is_some_and(|priority| link.appetite(priority.into()).is_some())
    }

    /// Takes one turn for `peer`, if its link has room. What it gives to send must go to the link before the next.
    pub fn serve(&mut self, peer: &ProviderName, link: &Link) -> bool {
        let Some(priority) = self.most_urgent(peer) else {
            self.busy_peers.remove(peer);
            return false;
        };
        let Some(bytes) = link.appetite(priority.into()) else { return false };
        self.take_turn(peer, priority, bytes, &|lane| link.is_idle(lane));
        true
    }

    /// Moves the flows that begin and end on this provider.
    pub fn serve_locally(&mut self) {
        let me = self.me.clone();
        for _ in 0..LOCAL_STEPS_A_TURN {
            while let Some(message) = self.loopback.pop_front() {
                self.on_message(&me, message);
            }
            let Some(priority) = self.most_urgent(&me) else {
                self.busy_peers.remove(&me);
                return;
            };
            self.take_turn(&me, priority, LOCAL_STEP_BYTES, &|_| true);
        }
    }

    fn most_urgent(&self, peer: &ProviderName) -> Option<Priority> {
        self.peers.get(peer)?.most_urgent()
    }

    fn take_turn(&mut self, peer: &ProviderName, priority: Priority, bytes: usize, is_idle: &dyn Fn(Lane) -> bool) {
        let Some(source) = self.peers.get_mut(peer).and_then(|peer| peer.take_turn(priority)) else { return };
        let local = source.provider == self.me;
        if local {
            for flow in self
                .senders(peer, &source)
                .filter(|(_, own)| *own == priority)
                .map(|(flow, _)| flow)
                .collect::<Vec<_>>()
            {
                self.send_news(flow);
            }
        }
        let owed = self.senders(peer, &source).filter(|(flow, _)| self.taps.get(flow).is_some_and(|it| it.owes_level));
        Vec::from_iter(owed).into_iter().for_each(|(flow, _)| self.say_level(flow));
        let Some(turn) = self.choose(peer, &source, priority, bytes, is_idle) else { return };
        let served_to = if local { self.serve_log(&source.service, turn) } else { self.serve_relayed(turn) };
        if let (Some(served_to), Some(state)) = (served_to, self.peers.get_mut(peer)) {
            state.groups.entry(source.clone()).and_modify(|group| group.served_to = served_to);
            state.queue(priority, &source);
        }
    }

    fn senders(&self, peer: &ProviderName, source: &Endpoint) -> impl Iterator<Item = (FlowId, Priority)> {
        let flows =
            self.peers.get(peer).and_then(|peer| peer.groups.get(source)).into_iter().flat_map(|group| &group.flows);
        flows.filter_map(|flow| self.taps.get(flow).filter(|tap| tap.can_send()).map(|tap| (*flow, tap.priority)))
    }

    fn choose(
        &self,
        peer: &ProviderName,
        source: &Endpoint,
        priority: Priority,
        bytes: usize,
        is_idle: &dyn Fn(Lane) -> bool,
    ) -> Option<Turn> {
        let waiting: Vec<(u64, Priority, FlowId)> =
            self.senders(peer, source).filter_map(|(flow, own)| Some((self.unsent_from(flow)?, own, flow))).collect();
        let mut positions: Vec<u64> =
            waiting.iter().filter(|(_, own, _)| *own == priority).map(|(at, ..)| *at).collect();
        positions.sort_unstable();
        positions.dedup();
        let served_to = self.peers.get(peer)?.groups.get(source)?.served_to;
        let stands_apart = |at: &usize| *at == 0 || positions[*at] - positions[at - 1] > CATCH_UP_POSITIONS;
        let chosen = (0..positions.len()).filter(stands_apart).find(|at| positions[*at] > served_to).unwrap_or(0);
        let position = *positions.get(chosen)?;
        let here = |fits: &dyn Fn(Priority) -> bool| {
            waiting.iter().filter(|(at, own, _)| *at == position && fits(*own)).map(|(.., flow)| *flow).collect()
        };
        // A rider's last step may be waiting in any lane that it rides in, and not only in its own.
        let is_clear = |lane: Priority| lane <= priority || is_idle(lane.into());
        Some(Turn {
            priority,
            bytes,
            members: here(&|own| own == priority),
            riders: here(&|own| own > priority && [Priority::Normal, own].into_iter().all(is_clear)),
            position,
            limit: positions.get(chosen + 1).copied().unwrap_or(u64::MAX),
        })
    }

    /// Where a flow's next entries begin, if there are any and nothing must go before them.
    fn unsent_from(&self, flow: FlowId) -> Option<u64> {
        let tap = self.taps.get(&flow)?;
        let more = match self.feeds.get(&flow) {
            Some(feed) => {
                let head = self.storage.synced_head(self.services.get(&tap.source.service)?.record.log);
                let end = head.min(feed.progress.end());
                tap.queued.is_empty() && (feed.progress.floor..end).contains(&tap.next)
            }
            // A relay's log begins after the step that begins the flow, which may still be on its way here.
            None if tap.steps == 0 => false,
            None => tap.steps < self.storage.synced_head(self.intakes.get(&flow)?.relay_log()?),
        };
        more.then_some(tap.next)
    }

    /// Sends the steps that carry no entries: gaps, and word that the producer or the flow has ended.
    fn send_news(&mut self, flow: FlowId) {
        self.send_unjudged(flow);
        loop {
            let (Some(tap), Some(feed)) = (self.taps.get(&flow), self.feeds.get(&flow)) else { return };
            let Some(service) = self.services.get(&tap.source.service).filter(|_| tap.can_send()) else { return };
            // A retired flow has only that to hear, and no mark may name a place that a power cut could undo.
            if feed.progress.retired || tap.queued.is_empty() && tap.next > self.storage.synced_head(service.record.log)
            {
                return;
            }
            let (log, lane) = (service.record.log, tap.priority.into());
            let mark = |position| Lineage::of(&self.storage, log).mark(position);
            let here = self.mark_reached(tap, log);
            let stop = feed.progress.end();
            let floor = feed.progress.floor.min(stop);
            let (to, change) = match tap.queued.front().cloned() {
                Some(queued) => queued,
                None if tap.next < floor => (
                    mark(floor),
                    Change::Gap(Gap { lost: service.items_in(tap.next..floor), reason: GapReason::BufferFull }),
                ),
                None if service.has_ended() && !tap.ended && tap.next >= self.storage.head(log) => {
                    (here, Change::Ended)
                }
                None if tap.next >= stop => (here, Change::Complete),
                None => return self.tend_digest(flow),
            };
            if !self.send_held(flow) {
                return;
            }
            self.taps.get_mut(&flow).map(|tap| tap.queued.pop_front());
            let behind = self.storage.synced_head(log).saturating_sub(to.position);
            self.send_step(lane, Step { to, behind, change }, vec![(flow, None)]);
        }
    }

    pub(super) fn mark_reached(&self, tap: &Tap, log: LogId) -> Mark {
        // After a fork the last mark names a newer epoch than the lineage would, and must stand.
        let sent = tap.sent.filter(|sent| sent.position == tap.next);
        sent.unwrap_or_else(|| Lineage::of(&self.storage, log).mark(tap.next))
    }

    /// Gives the position that the turn's flows have reached, unless the disk failed them.
    fn serve_log(&mut self, name: &ServiceName, mut turn: Turn) -> Option<u64> {
        let service = self.services.get(name)?;
        let log = service.record.log;
        let stops = turn.members.iter().chain(&turn.riders).filter_map(|flow| self.feeds.get(flow)?.progress.stop);
        turn.limit = stops.fold(turn.limit, u64::min);
        let era_end = service.era_at(turn.position).until;
        let (until, reason) = match self.storage.read(log, turn.position, turn.bytes) {
            Ok(Read::Frames(frames)) => match decode(&frames) {
                Ok((first, entries)) => {
                    let epoch = Lineage::of(&self.storage, log).epoch_from(turn.position);
                    let end = first + entries.iter().map(|entry| u64::from(entry.span())).sum::<u64>();
                    let to = Mark { position: end.min(turn.limit).min(era_end).min(epoch.position), ..epoch };
                    self.send_entries(name, log, &entries, first, to, turn);
                    return Some(to.position);
                }
                Err(until) => (until, GapReason::Damaged),
            },
            Ok(Read::Damaged { until }) => (until, GapReason::Damaged),
            Ok(Read::Freed { until }) => (until, GapReason::Expired),
            Ok(Read::End) => return None,
            Err(error) => {
                tracing::warn!(service = %name, %error, "cannot read a log; trying again");
                self.flow_timers.ring_by(turn.members.first()?, self.now.time + READ_RETRY);
                return None;
            }
        };
        // Each flow is told of one whole gap, wherever the others stand.
        for flow in turn.members {
            if !self.send_held(flow) {
                continue;
            }
            let (feed, service) = (self.feeds.get(&flow)?, self.services.get(name)?);
            let shed_before =
                if feed.spec.may_be_dropped() { service.progress.shed_before } else { feed.progress.shed_before };
            let dropped_before = service.progress.dropped_before.max(shed_before);
            let (until, reason) = match reason {
                GapReason::Expired if turn.position < dropped_before => {
                    (until.min(dropped_before), GapReason::BufferFull)
                }
                _ => (until, reason),
            };
            let until = until.min(feed.progress.end());
            let change = Change::Gap(Gap { lost: service.items_in(turn.position..until), reason });
            let (to, behind) =
                (Lineage::of(&self.storage, log).mark(until), self.storage.synced_head(log).saturating_sub(until));
            self.send_step(turn.priority.into(), Step { to, behind, change }, vec![(flow, None)]);
        }
        Some(until)
    }

    fn send_entries(&mut self, name: &ServiceName, log: LogId, stored: &[Entry], first: u64, to: Mark, mut turn: Turn) {
        let range = (turn.position - first) as usize..(to.position - first) as usize;
        let digested = Vec::from_iter(turn.members.extract_if(.., |flow| self.is_digested(*flow)));
        if !digested.is_empty() {
            self.digest_entries(name, &clip_each(stored, range.clone()), turn.position, to, &digested);
        }
        turn.riders.retain(|flow| !self.is_digested(*flow));
        let Some(service) = self.services.get(name).filter(|_| !turn.members.is_empty()) else { return };
        let (era, entries, mut tallies) = (service.era_at(turn.position), clip(stored, range), Tallies::new());
        let small = entries.iter().map(Entry::item_bytes).sum::<usize>() <= FREE_RIDE_BYTES;
        let source = Endpoint { provider: self.me.clone(), service: name.clone() };
        let mut wanted = Wanted::new(&entries, &source, &era, &mut tallies);

        let mut masks: Vec<_> =
            turn.members.iter().filter_map(|flow| Some((*flow, wanted.by(self.feeds.get(flow)?)))).collect();
        let takes_all = masks.iter().any(|(_, mask)| mask.is_none());
        for (flow, feed) in turn.riders.iter().filter_map(|flow| Some((*flow, self.feeds.get(flow)?))) {
            let mask = wanted.by(feed);
            if small || takes_all || masks.first().is_some_and(|(_, leading)| *leading == mask) {
                masks.push((flow, mask));
            }
        }
        let topics = era.description.topics.clone();
        if !tallies.is_empty() {
            self.count_unjudged(&Vec::from_iter(masks.iter().map(|(flow, _)| *flow)), &tallies, to.position);
        }

        // A flow that wants none of this is not told, unless its receiver would otherwise not learn of a new epoch,
        // or a failing disk could not record that it was passed over.
        let (quiet, mut masks): (Vec<_>, Vec<_>) = masks.into_iter().partition(|(flow, mask)| {
            let knows_epoch = self.taps.get(flow).is_some_and(|tap| tap.knows_epoch(to.epoch));
            knows_epoch && !self.storage.is_failing() && mask.as_ref().is_some_and(|mask| mask.is_empty())
        });
        for (flow, _) in quiet {
            self.skip_to(flow, to.position);
            if entries.iter().all(|entry| entry.audience.is_some()) {
                self.let_rest(flow);
            }
        }
        if !masks.is_empty() {
            let change = Change::Entries { topics, entries: narrow(entries, &mut masks) };
            let behind = self.storage.synced_head(log).saturating_sub(to.position);
            self.send_step(turn.priority.into(), Step { to, behind, change }, masks);
        }
        // A rider may now be at its end, and only its own turn would say so.
        turn.riders.into_iter().for_each(|flow| self.wake(flow));
    }
}

/// The first position and the entries of as many frames as can be read; or, if the first cannot, where it ends.
fn decode(frames: &[Frame]) -> Result<(u64, Vec<Entry>), u64> {
    let entry = |frame: &Frame| Entry::from_bytes(&frame.body).ok().filter(|entry| entry.span() == frame.span);
    let entries: Vec<Entry> = frames.iter().map_while(entry).collect();
    let (first, end) = frames.first().map_or((0, 0), |frame| (frame.first, frame.end()));
    if entries.is_empty() { Err(end) } else { Ok((first, entries)) }
}
