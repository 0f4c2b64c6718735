//! Serving a link: whose turn it is, and the next step of the flows that read a local service.
//!
//! Flows at the same place in a log share one read and one transmission. Flows at different places take turns, so a long
//! replay holds no live flow back. A flow that is just behind another is allowed to catch up and join it.

use hourglass_link::Lane;
use hourglass_model::entry::{Entry, Gap, GapReason};
use hourglass_model::operator::{Engine, Watermark};
use hourglass_model::{CircuitId, Endpoint, FlowId, Priority, ProviderName, ServiceName};
use hourglass_storage::{Frame, LogId, Read};

use super::select::{Tallies, Wanted, clip, clip_each, narrow};
use super::{Sender, Senders};
use crate::catalog::{Catalog, Service};
use crate::context::{Context, READ_RETRY};
use crate::flow::{Change, Lineage, Mark, Signal, Step};

/// A flow waits for one that is fewer than this many positions behind it: a batch or two.
const CATCH_UP_POSITIONS: u64 = 2048;
/// A less urgent flow piggybacks on a more urgent one's transmission if that adds nothing, or no more than this.
const PIGGYBACK_BYTES: usize = 2048;

/// What a sender must know of whatever fills the log that it reads: a relay's receiver, or a stage and its inputs.
pub(crate) trait Upstream {
    fn relay(&self, flow: FlowId) -> Option<RelayState>;
    fn engine(&self, stage: &ServiceName) -> Option<&dyn Engine>;
    fn watermark(&self, cx: &Context, query: &Service) -> Option<Watermark>;
    /// Whether the stage has stopped for the circuit, because it is moving.
    fn is_paused_by_move(&self, stage: &ServiceName, circuit: CircuitId) -> bool;
    fn has_several_inputs(&self, stage: &ServiceName, circuit: CircuitId) -> bool;
    /// Whether one of the circuit's flows into the stage is out of reach, or has a backlog.
    fn waits_for_input(&self, stage: &ServiceName, circuit: CircuitId) -> bool;
    /// The flow into the stage, if there is just one among all circuits.
    fn only_input(&self, stage: &ServiceName) -> Option<FlowId>;
}

pub(crate) struct RelayState {
    pub(crate) log: LogId,
    pub(crate) steps_received: u64,
    /// The relay has all that its source had.
    pub(crate) is_caught_up: bool,
}

/// One source's turn on one link.
pub(crate) struct SendTurn {
    pub(super) peer: ProviderName,
    pub(super) source: Endpoint,
    pub(crate) priority: Priority,
    /// About how much the link will take.
    pub(crate) bytes: usize,
    /// The flows of this priority that stand at `position`. There is at least one.
    pub(crate) flows: Vec<FlowId>,
    /// Less urgent flows at that position, with nothing of theirs queued that this transmission could overtake.
    pub(crate) piggybacking: Vec<FlowId>,
    pub(crate) position: u64,
    /// Where the next flow ahead stands.
    limit: u64,
}

/// The senders, with what they need in order to read logs.
pub(crate) struct Serving<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) catalog: &'a Catalog,
    pub(crate) senders: &'a mut Senders,
    pub(crate) upstream: &'a dyn Upstream,
}

impl Serving<'_> {
    /// Takes the peer's next turn at this priority. If its source is on another provider, the turn is returned for a
    /// relay to serve. `is_idle` says whether the link has nothing queued in a lane.
    pub(crate) fn take_turn(
        &mut self,
        peer: &ProviderName,
        priority: Priority,
        bytes: usize,
        is_idle: &dyn Fn(Lane) -> bool,
    ) -> Option<SendTurn> {
        let source = self.senders.peers.get_mut(peer)?.dequeue(priority)?;
        let is_local = source.provider == self.cx.me;
        if is_local {
            for flow in self.ready_flows(peer, &source, |sender| sender.priority == priority) {
                self.send_status_steps(flow);
            }
        }
        for flow in self.ready_flows(peer, &source, |sender| sender.owes_caught_up) {
            self.send_caught_up_if_due(flow);
        }
        let mut turn = self.choose(peer, source, priority, bytes, is_idle)?;
        if !is_local {
            return Some(turn);
        }
        let catalog = self.catalog;
        if let Some(reached) = self.serve_log(&catalog[&turn.source.service], &mut turn) {
            self.senders.end_turn(&turn, reached);
        }
        None
    }

    /// The senders that read this source for this peer, and have credit.
    fn ready(&self, peer: &ProviderName, source: &Endpoint) -> impl Iterator<Item = (FlowId, &Sender)> {
        let senders = self.senders.peers[peer].group(source).map(|flow| (flow, &self.senders.attached[&flow]));
        senders.filter(|(_, sender)| sender.can_send())
    }

    fn ready_flows(&self, peer: &ProviderName, source: &Endpoint, is_wanted: impl Fn(&Sender) -> bool) -> Vec<FlowId> {
        self.ready(peer, source).filter(|(_, sender)| is_wanted(sender)).map(|(flow, _)| flow).collect()
    }

    fn choose(
        &self,
        peer: &ProviderName,
        source: Endpoint,
        priority: Priority,
        bytes: usize,
        is_idle: &dyn Fn(Lane) -> bool,
    ) -> Option<SendTurn> {
        let waiting =
            Vec::from_iter(self.ready(peer, &source).filter(|(flow, sender)| self.has_entries_for(*flow, sender)));
        let mut positions =
            Vec::from_iter(waiting.iter().filter(|(_, it)| it.priority == priority).map(|(_, it)| it.next));
        positions.sort_unstable();
        positions.dedup();
        let served_to = self.senders.peers[peer].served_to(&source);
        let stands_apart = |at: &usize| *at == 0 || positions[*at] - positions[at - 1] > CATCH_UP_POSITIONS;
        let chosen = (0..positions.len()).filter(stands_apart).find(|at| positions[*at] > served_to).unwrap_or(0);
        let position = *positions.get(chosen)?;
        let flows_here = |fits: &dyn Fn(Priority) -> bool| {
            waiting.iter().filter(|(_, it)| it.next == position && fits(it.priority)).map(|(flow, _)| *flow).collect()
        };
        // A piggybacking flow's last step may be waiting in any lane that it has used, and not only in its own.
        let is_clear = |lane: Priority| lane <= priority || is_idle(lane.into());
        Some(SendTurn {
            flows: flows_here(&|own| own == priority),
            piggybacking: flows_here(&|own| own > priority && [Priority::Normal, own].into_iter().all(is_clear)),
            peer: peer.clone(),
            source: source.clone(),
            priority,
            bytes,
            position,
            limit: positions.get(chosen + 1).copied().unwrap_or(u64::MAX),
        })
    }

    /// Whether the log has synced entries for the flow, and no other step must go before them.
    fn has_entries_for(&self, flow: FlowId, sender: &Sender) -> bool {
        match self.senders.cursors.get(flow) {
            Some(cursor) => self.catalog.get(&sender.source.service).is_some_and(|service| {
                let end = self.cx.storage.synced_head(service.log()).min(cursor.end());
                sender.queued.is_empty() && (cursor.floor()..end).contains(&sender.next)
            }),
            // A relay's log begins after the step that begins the flow, which may still be on its way here.
            None if sender.steps == 0 => false,
            None => {
                self.upstream.relay(flow).is_some_and(|relay| sender.steps < self.cx.storage.synced_head(relay.log))
            }
        }
    }

    /// Sends `CaughtUp` if nothing is unsent. That a link is back says nothing of what is still queued behind it.
    fn send_caught_up_if_due(&mut self, flow: FlowId) {
        let sender = &self.senders.attached[&flow];
        let has_sent_all = if self.senders.cursors.contains(flow) {
            let service = self.catalog.get(&sender.source.service);
            service.is_some_and(|service| sender.next >= self.cx.storage.synced_head(service.log()))
        } else {
            self.upstream.relay(flow).is_some_and(|relay| relay.is_caught_up && sender.steps >= relay.steps_received)
        };
        if has_sent_all && sender.queued.is_empty() && self.senders.flush_result(self.cx, self.catalog, flow) {
            let sender = self.senders.existing_mut(flow);
            sender.owes_caught_up = false;
            sender.signal_in_order(self.cx, Signal::CaughtUp { handle: sender.handle });
        }
    }

    /// Sends the steps that carry no entries: gaps, and the end of the producer or of the flow.
    fn send_status_steps(&mut self, flow: FlowId) {
        let sender = &self.senders.attached[&flow];
        // A retired flow that is opened anew loses its cursor first, and keeps its old sender if the opening is refused.
        let Some(cursor) = self.senders.cursors.get_mut(flow) else { return };
        cursor.send_unjudged_if_due(self.cx, sender);
        let catalog = self.catalog;
        let Some(service) = catalog.get(&sender.source.service).filter(|_| !cursor.is_retired()) else { return };
        let log = service.log();
        let lane = sender.priority.into();
        loop {
            let sender = &self.senders.attached[&flow];
            // No mark may name a place that a power cut could undo.
            let is_ahead_of_disk = sender.queued.is_empty() && sender.next > self.cx.storage.synced_head(log);
            if !sender.can_send() || is_ahead_of_disk {
                return;
            }
            let Some((to, change)) = self.next_status_step(service, flow) else {
                return self.send_result_if_due(service, flow);
            };
            if !self.senders.flush_result(self.cx, self.catalog, flow) {
                return;
            }
            self.senders.existing_mut(flow).queued.pop_front();
            let behind = self.cx.storage.synced_head(log).saturating_sub(to.position);
            self.senders.send_step_to(self.cx, lane, Step { to, behind, change }, flow);
        }
    }

    fn next_status_step(&self, service: &Service, flow: FlowId) -> Option<(Mark, Change)> {
        let storage = &self.cx.storage;
        let sender = &self.senders.attached[&flow];
        let cursor = &self.senders.cursors[flow];
        let floor = cursor.floor().min(cursor.end());
        if let Some(queued) = sender.queued.front() {
            Some(queued.clone())
        } else if sender.next < floor {
            let gap = Gap::new(service.items_in(sender.next..floor), GapReason::BufferFull);
            Some((Lineage::of(storage, service.log()).mark(floor), Change::Gap(gap)))
        } else if service.has_ended() && !sender.has_sent_ended && sender.next >= storage.head(service.log()) {
            Some((sender.present_mark(storage, service.log()), Change::Ended))
        } else {
            (sender.next >= cursor.end()).then(|| (sender.present_mark(storage, service.log()), Change::Complete))
        }
    }

    /// Returns the position that the turn's flows have reached. `None` if the log could not be read.
    fn serve_log(&mut self, service: &Service, turn: &mut SendTurn) -> Option<u64> {
        let log = service.log();
        let stops = turn.flows.iter().chain(&turn.piggybacking).filter_map(|flow| self.senders.cursors[*flow].stop());
        let limit = stops.fold(turn.limit, u64::min).min(service.era_at(turn.position).until);
        match self.cx.storage.read(log, turn.position, turn.bytes) {
            Ok(Read::Frames(frames)) => match decode(&frames) {
                Ok((first, entries)) => {
                    let epoch_end = Lineage::of(&self.cx.storage, log).epoch_from(turn.position);
                    let end = first + entries.iter().map(|entry| u64::from(entry.span())).sum::<u64>();
                    let to = Mark { position: end.min(limit).min(epoch_end.position), ..epoch_end };
                    self.send_entries(service, &entries, first, to, turn);
                    Some(to.position)
                }
                Err(until) => Some(self.send_gaps(service, turn, until, GapReason::Damaged)),
            },
            Ok(Read::Damaged { until }) => Some(self.send_gaps(service, turn, until, GapReason::Damaged)),
            Ok(Read::Freed { until }) => Some(self.send_gaps(service, turn, until, GapReason::Expired)),
            Ok(Read::End) => None,
            Err(error) => {
                tracing::warn!(service = %service.name(), %error, "cannot read a log; trying again");
                self.cx.schedule_flow(turn.flows[0], self.cx.now.time + READ_RETRY);
                None
            }
        }
    }

    /// Sends each of the turn's flows one whole gap, wherever other flows stand. Returns `until`.
    fn send_gaps(&mut self, service: &Service, turn: &SendTurn, until: u64, reason: GapReason) -> u64 {
        for flow in turn.flows.iter().copied() {
            if !self.senders.flush_result(self.cx, self.catalog, flow) {
                continue;
            }
            let cursor = &self.senders.cursors[flow];
            let shed_before =
                if cursor.spec.may_be_dropped() { service.shed_before() } else { cursor.progress.shed_before };
            let dropped_before = service.dropped_before().max(shed_before);
            let (end, reason) = match reason {
                GapReason::Expired if turn.position < dropped_before => {
                    (until.min(dropped_before), GapReason::BufferFull)
                }
                _ => (until, reason),
            };
            let history_end = match reason {
                GapReason::Expired => cursor.progress.history_end,
                GapReason::BufferFull => cursor.progress.history_end.min(cursor.progress.first_base),
                _ => 0,
            };
            let is_history = turn.position < history_end;
            let end = end.min(cursor.end()).min(if is_history { history_end } else { u64::MAX });
            let step = Step {
                to: Lineage::of(&self.cx.storage, service.log()).mark(end),
                behind: self.cx.storage.synced_head(service.log()).saturating_sub(end),
                change: Change::Gap(Gap { lost: service.items_in(turn.position..end), reason, is_history }),
            };
            self.senders.send_step_to(self.cx, turn.priority.into(), step, flow);
        }
        until
    }

    /// `stored` begins at the position `first`. Sends the part of it from the turn's position up to `to`.
    fn send_entries(&mut self, service: &Service, stored: &[Entry], first: u64, to: Mark, turn: &mut SendTurn) {
        let range = (turn.position - first) as usize..(to.position - first) as usize;
        let scanned = Vec::from_iter(turn.flows.extract_if(.., |flow| self.is_scanned(*flow)));
        if !scanned.is_empty() {
            self.scan_entries(service, &clip_each(stored, range.clone()), turn.position, to, &scanned);
        }
        if turn.flows.is_empty() {
            return;
        }
        turn.piggybacking.retain(|flow| !self.is_scanned(*flow));
        let era = service.era_at(turn.position);
        let entries = clip(stored, range);
        let mut tallies = Tallies::new();
        let mut wanted = Wanted::new(&entries, &turn.source, &era, &mut tallies);
        let cursors = &self.senders.cursors;
        let mut masks = Vec::from_iter(turn.flows.iter().map(|flow| (*flow, wanted.by(&cursors[*flow]))));
        let is_small = entries.iter().map(Entry::item_bytes).sum::<usize>() <= PIGGYBACK_BYTES;
        let sends_all = masks.iter().any(|(_, mask)| mask.is_none());
        for flow in &turn.piggybacking {
            let mask = wanted.by(&cursors[*flow]);
            if is_small || sends_all || masks[0].1 == mask {
                masks.push((*flow, mask));
            }
        }
        if !tallies.is_empty() {
            self.count_unjudged(&Vec::from_iter(masks.iter().map(|(flow, _)| *flow)), &tallies, to.position);
        }

        // A flow that wants none of these entries is not told of them. The exceptions are a receiver that would otherwise
        // not learn of a new epoch, and a failing disk, which could not record that the entries were skipped.
        let (skipping, mut masks): (Vec<_>, Vec<_>) = masks.into_iter().partition(|(flow, mask)| {
            let wants_none = mask.as_ref().is_some_and(|mask| mask.is_empty());
            wants_none && self.senders.attached[flow].knows_epoch(to.epoch) && !self.cx.storage.is_failing()
        });
        for (flow, _) in skipping {
            self.senders.skip_to(self.cx, flow, to.position);
            if entries.iter().all(|entry| entry.recipients.is_some()) {
                self.senders.park_if_idle(self.cx, service, flow);
            }
        }
        if !masks.is_empty() {
            let change =
                Change::Entries { topics: era.description.topics.clone(), entries: narrow(entries, &mut masks) };
            let behind = self.cx.storage.synced_head(service.log()).saturating_sub(to.position);
            self.senders.send_step(self.cx, turn.priority.into(), Step { to, behind, change }, masks);
        }
        // A piggybacking flow may now be at its end, and only a turn of its own would say so.
        for flow in &turn.piggybacking {
            self.senders.wake(*flow);
        }
    }

    /// The flows' filters have run on the items before `end`.
    pub(super) fn count_unjudged(&mut self, flows: &[FlowId], tallies: &Tallies, end: u64) {
        for flow in flows {
            let cursor = self.senders.cursors.existing_mut(*flow);
            cursor.count_unjudged(tallies, end);
            cursor.send_unjudged_if_due(self.cx, &self.senders.attached[flow]);
        }
    }
}

/// The first position and the entries of as many frames as can be decoded. If the first cannot be, where it ends.
fn decode(frames: &[Frame]) -> Result<(u64, Vec<Entry>), u64> {
    let entry = |frame: &Frame| Entry::from_bytes(&frame.body).ok().filter(|entry| entry.span() == frame.span);
    let entries: Vec<Entry> = frames.iter().map_while(entry).collect();
    if entries.is_empty() { Err(frames[0].end()) } else { Ok((frames[0].first, entries)) }
}
