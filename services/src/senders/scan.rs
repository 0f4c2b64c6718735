//! The source's end of a query: items are scanned where they lie, and only partial results are sent.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::entry::{Entry, NoticeEvent};
use hourglass_model::operator::{Provenance, Urgency, Watermark};
use hourglass_model::time::Time;
use hourglass_model::{Delivery, FlowId};

use super::Serving;
use super::partials::PendingResult;
use super::select::{Tallies, Wanted, narrow};
use crate::catalog::Service;
use crate::flow::Mark;

/// A best-effort flow that is more than this many items behind scans only a sample of them.
const OVERLOAD_ITEMS: u64 = 100_000;
/// The items in a pending result stay in the buffer, and must be scanned again after a crash.
const MAX_PENDING_BYTES: u64 = 4 << 20;
/// How often a flow that reads a query's rows looks at that query's watermark.
const WATERMARK_CHECK: Duration = Duration::from_millis(500);
/// The longest wait of a result whose urgency is [`Urgency::Soon`].
const SOON: Duration = Duration::from_secs(1);
const LEAST_IDLE_REPORT_INTERVAL: Duration = Duration::from_millis(100);

impl<'a> Serving<'a> {
    pub(super) fn is_scanned(&self, flow: FlowId) -> bool {
        self.senders.cursors.get(flow).is_some_and(|cursor| cursor.spec.scan.is_some())
    }

    /// Scans `entries`, which lie from the position `from` up to `to` in the service's log, for these flows.
    pub(super) fn scan_entries(&mut self, service: &Service, entries: &[Entry], from: u64, to: Mark, flows: &[FlowId]) {
        let mut alike: BTreeMap<(Bytes, Option<u64>), Vec<FlowId>> = BTreeMap::new();
        for flow in flows {
            let scan_key = self.senders.cursors[*flow].scan_key.clone();
            let sender = self.senders.existing_mut(*flow);
            sender.rewind_if_overtaken();
            if sender.next == from {
                alike.entry((scan_key, sender.scan.unsent_from)).or_default().push(*flow);
            }
        }
        for flows in alike.into_values() {
            self.scan_together(service, entries, from, to, &flows);
        }
    }

    fn scan_together(&mut self, service: &Service, entries: &[Entry], from: u64, to: Mark, flows: &[FlowId]) {
        // A receiver must learn how far it has each epoch. Otherwise a restore here would make it count items twice.
        let earlier_end = self.senders.pending_result(self.cx, flows[0]).borrow().to;
        if earlier_end.is_some_and(|end| end.epoch != to.epoch) {
            self.senders.send_result(self.cx, self.catalog, flows, None);
        }
        let pending = self.senders.pending_result(self.cx, flows[0]);
        let mut tallies = Tallies::new();
        let mut is_due = self.fill(&mut pending.borrow_mut(), service, flows[0], entries, (from, to), &mut tallies);
        self.count_unjudged(flows, &tallies, to.position);
        let has_news = pending.borrow().scanner.urgency() > Urgency::None;
        for flow in flows {
            let sender = self.senders.existing_mut(*flow);
            // A receiver that takes the source to be idle or ended is not waiting for it, so it is told at once.
            is_due |= has_news && (sender.has_sent_ended || sender.scan.reported_idle_at.is_some());
            is_due |= !sender.knows_epoch(to.epoch);
            sender.next = to.position;
            sender.scan.pending = Some(pending.clone());
            sender.scan.unsent_from.get_or_insert(from);
            sender.scan.reported_idle_at = None;
        }
        if is_due || self.cx.storage.is_failing() {
            self.senders.send_result(self.cx, self.catalog, flows, None);
        } else if !has_news {
            self.senders.begin_next_result(flows, &pending);
            for flow in flows {
                self.senders.count_skipped_as_delivered(self.cx, *flow);
            }
        }
    }

    /// Returns whether the result is now to be sent.
    fn fill(
        &self,
        result: &mut PendingResult,
        service: &Service,
        flow: FlowId,
        entries: &[Entry],
        (from, to): (u64, Mark),
        tallies: &mut Tallies,
    ) -> bool {
        let cx = &*self.cx;
        let cursor = &self.senders.cursors[flow];
        let era = service.era_at(from);
        let source = cx.endpoint_of(service.name());
        let behind = cx.storage.synced_head(service.log()).min(cursor.end()).saturating_sub(to.position);
        let provenance = Provenance {
            source: &source,
            topic: cursor.spec.topic_among(&era.description.topics),
            predicates: &era.description.predicates,
            wall: cx.network_wall(),
            is_wall_suspect: cx.now.wall_suspect && cx.now.network_wall.is_none(),
            clock_error: cx.network_wall().as_micros().saturating_sub(cx.now.wall.as_micros()),
            follows_query: self.watermark_for(flow).is_some(),
            stride: if cursor.spec.delivery == Delivery::BestEffort { 1 + behind / OVERLOAD_ITEMS } else { 1 },
            advances_watermark: !self.upstream.has_several_inputs(service.name(), flow.circuit)
                || (behind == 0 && !self.upstream.waits_for_input(service.name(), flow.circuit)),
        };
        // Runs are not joined, since each has its own time of acceptance.
        for entry in entries.chunks(1) {
            let mask = Wanted::new(entry, &source, &era, tallies).by(cursor);
            for entry in narrow(entry.to_vec(), &mut [(flow, mask)]) {
                match (entry.run(), entry.revision()) {
                    (Some(run), _) => result.scanner.take(run, &provenance),
                    (_, Some(revision)) => {
                        if let Some(revision) = cursor.spec.filter_revision(revision) {
                            result.scanner.take_revision(&revision, &provenance);
                        }
                    }
                    (None, None) => result.notices.push(entry),
                }
            }
        }
        if result.to.is_none() {
            result.since = cx.now.time;
        }
        result.to = Some(to);
        result.bytes += entries.iter().map(|entry| entry.item_bytes() as u64).sum::<u64>();
        let room = cursor.spec.buffer.and_then(|buffer| buffer.limit).unwrap_or(u64::MAX).min(cx.policy.buffer_limit);
        let least_urgency = match behind {
            _ if result.bytes >= MAX_PENDING_BYTES.min(room / 16) => Urgency::Later,
            0 => Urgency::WhenCaughtUp,
            _ => Urgency::Now,
        };
        result.scanner.urgency() >= least_urgency || !result.notices.is_empty()
    }

    /// Sends a result that has waited for long enough, and reports a source that is idle or has ended.
    pub(super) fn send_result_if_due(&mut self, service: &Service, flow: FlowId) {
        if !self.is_scanned(flow) {
            return;
        }
        if self.report_query_progress(flow) {
            return self.senders.wake(flow);
        }
        let now = self.cx.now.time;
        let is_paused_by_move = self.upstream.is_paused_by_move(service.name(), flow.circuit);
        let follows_query = self.watermark_for(flow).is_some();
        self.senders.existing_mut(flow).rewind_if_overtaken();
        let send_at = self.result_due_at(flow, is_paused_by_move);
        let idle_at =
            if is_paused_by_move || follows_query { Time::NEVER } else { self.idle_report_due_at(service, flow) };
        if send_at.min(idle_at) > now {
            return self.cx.schedule_flow(flow, send_at.min(idle_at));
        }
        // A stage that is waiting for a source of its own is not idle.
        let is_idle =
            idle_at <= now && self.knows_the_time() && !self.upstream.waits_for_input(service.name(), flow.circuit);
        if idle_at <= now {
            self.senders.existing_mut(flow).scan.reported_idle_at = Some(now);
        }
        if is_idle || send_at <= now {
            let idle_at = is_idle.then_some(self.cx.network_wall());
            self.senders.send_result(self.cx, self.catalog, &[flow], idle_at);
        }
        self.senders.wake(flow);
    }

    fn knows_the_time(&self) -> bool {
        self.cx.now.network_wall.is_some() || !self.cx.now.wall_suspect
    }

    /// The output of a stage that is frozen for a move is not held back at all.
    fn result_due_at(&self, flow: FlowId, is_paused_by_move: bool) -> Time {
        let scan = &self.senders.attached[&flow].scan;
        let Some(pending) = scan.pending.as_ref().filter(|_| scan.unsent_from.is_some()) else { return Time::NEVER };
        let result = pending.borrow();
        let longest_wait = self.senders.cursors[flow].spec.scan.as_ref().expect("the flow is scanned").hold;
        match result.scanner.urgency() {
            _ if is_paused_by_move => result.since,
            Urgency::Soon => result.since + longest_wait.min(SOON),
            _ => result.since + longest_wait,
        }
    }

    fn idle_report_due_at(&self, service: &Service, flow: FlowId) -> Time {
        let sender = &self.senders.attached[&flow];
        let spec = self.senders.cursors[flow].spec.scan.as_ref().expect("the flow is scanned");
        let is_caught_up = sender.next >= self.cx.storage.head(service.log());
        let Some(idle) = spec.idle.filter(|_| is_caught_up) else { return Time::NEVER };
        let now = self.cx.now.time;
        match sender.scan.reported_idle_at {
            None if service.has_ended() => now,
            None => service.grew_at() + idle,
            Some(reported_at) => {
                let reported_wall = self.cx.network_wall().saturating_sub(now.since(reported_at));
                let pending = sender.scan.pending.as_ref().filter(|_| self.knows_the_time());
                let interval = pending.and_then(|pending| pending.borrow().scanner.idle_report_interval(reported_wall));
                reported_at + interval.unwrap_or(Duration::MAX).min(spec.idle_repeat).max(LEAST_IDLE_REPORT_INTERVAL)
            }
        }
    }

    /// If the flow's source holds nothing but the rows of a query here, directly or through a chain of stages: that
    /// query's service, and whether the flow has read all of its rows.
    fn query_behind(&self, flow: FlowId) -> Option<(&'a Service, bool)> {
        let sender = &self.senders.attached[&flow];
        let mut service = self.catalog.get(&sender.source.service)?;
        let mut read_to = sender.next;
        let mut is_caught_up = true;
        loop {
            is_caught_up &= read_to >= self.cx.storage.head(service.log());
            if self.upstream.engine(service.name()).is_some() {
                return Some((service, is_caught_up));
            }
            let input = self.upstream.only_input(service.name()).filter(|_| service.input().is_none())?;
            let cursor = self.senders.cursors.get(input)?;
            service = self.catalog.get(&cursor.spec.source.service)?;
            read_to = cursor.delivered();
        }
    }

    fn watermark_for(&self, flow: FlowId) -> Option<Watermark> {
        let (query, _) = self.query_behind(flow)?;
        self.upstream.watermark(self.cx, query)
    }

    /// A query gives nothing while its windows are open, but it is not idle. So a flow that reads its rows is sent its
    /// watermark instead, and is told if it has failed. Returns whether anything was sent.
    fn report_query_progress(&mut self, flow: FlowId) -> bool {
        let Some((query, is_caught_up)) = self.query_behind(flow) else { return false };
        let now = self.cx.now.time;
        let watermark = self.upstream.watermark(self.cx, query);
        if watermark.is_some() {
            self.cx.schedule_flow(flow, now + WATERMARK_CHECK);
        }
        self.senders.existing_mut(flow).rewind_if_overtaken();
        let pending = self.senders.pending_result(self.cx, flow);
        if !is_caught_up {
            return false;
        }
        let repeat = self.senders.cursors[flow].spec.scan.as_ref().expect("the flow is scanned").idle_repeat;
        let scan = &mut self.senders.existing_mut(flow).scan;
        let mut result = pending.borrow_mut();
        let failure = self.upstream.engine(query.name()).and_then(|engine| engine.failure());
        if let Some(reason) = failure.filter(|_| !scan.has_reported_failure) {
            scan.has_reported_failure = true;
            result.notices.push(Entry::notice(None, NoticeEvent::Failed(reason.to_owned())));
        }
        if let Some(watermark) = &watermark {
            result.scanner.pass(watermark);
        }
        let is_report_stale = scan.reported_idle_at.is_none_or(|reported_at| reported_at + repeat <= now);
        let least_urgency = if is_report_stale && watermark.is_some() { Urgency::Later } else { Urgency::WhenCaughtUp };
        let is_due = result.scanner.urgency() >= least_urgency || !result.notices.is_empty();
        drop(result);
        if is_due {
            scan.reported_idle_at = Some(now);
            self.senders.send_result(self.cx, self.catalog, &[flow], None);
        }
        is_due
    }
}
