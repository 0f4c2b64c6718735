//! Opening a flow at its source: making its cursor and its sender, and starting the sender once the cursor is on disk.

use std::time::Duration;

use hourglass_link::Lane;
use hourglass_model::entry::GapReason;
use hourglass_model::{FlowId, ProviderName, WhenFull};
use hourglass_storage::Table;

use super::cursor::SendProgress;
use super::start::{Opening, Start};
use super::{Phase, SendCursor, Senders, SourceState};
use crate::catalog::Service;
use crate::context::Context;
use crate::flow::{Change, FlowSpec, Lineage, Mark, Open, Signal, Step, Stop};

/// A disk that fails for longer than this may never work again, so its items are then sent to whoever asks.
const FAILING_DISK_PATIENCE: Duration = Duration::from_secs(60);

/// Whether this provider frees none of the flow's items before they are delivered.
fn keeps_items_of(cx: &Context, spec: &FlowSpec) -> bool {
    cx.policy.when_full == WhenFull::Refuse && !spec.may_be_dropped()
}

impl Senders {
    /// Takes an opening that the layer has found to be allowed. The flow must not be parked.
    pub(crate) fn open(
        &mut self,
        cx: &mut Context,
        service: &mut Service,
        source: SourceState,
        peer: &ProviderName,
        open: Open,
    ) {
        let flow = open.spec.id;
        let inherited = service.take_over_from_predecessor(cx, &open.spec);
        let known = self.cursors.get(flow);
        let mut opening = Opening { cx, service, source, peer, open: &open, known };
        let stop = opening.stop();
        let end = stop.unwrap_or(u64::MAX);
        // Items that were owed to this flow or to its predecessor are never mere history.
        let history_end = match known {
            Some(known) => known.progress.history_end,
            None if inherited.is_none() && open.cursor.mark().is_none() => opening.end_of_freed_history(),
            None => 0,
        };
        let Start { position, mut steps, first_gaps } = match open.cursor.mark() {
            None => opening.begin(inherited, history_end),
            Some(mark) => opening.resume(mark),
        };
        let first_allowed = service.first_allowed_to(&open.spec.owner.manager, &opening.cx.me).min(end);
        if steps.last().map_or(position, |(mark, _)| mark.position) < first_allowed {
            steps.push((opening.mark(first_allowed), Change::gap(GapReason::NotAllowed)));
        }
        // A best-effort flow skips an outage, unless it is sent only a summary, which costs the link next to nothing.
        let skips_outage = !open.spec.is_buffered() && !open.spec.scan.as_ref().is_some_and(|scan| scan.summarises);
        if skips_outage && open.cursor.mark().is_some() && !self.is_attached(flow) {
            steps.extend(opening.skip_outage(position.max(first_allowed)..end));
        }
        // A relay's cursor says nothing of what its sink has.
        let is_resumed_by_relay = known.is_none() && open.cursor.mark().is_some() && *peer != open.spec.sink;
        let start = match is_resumed_by_relay {
            true => opening.first_position().0.max(cx.storage.base(service.log())).min(position),
            false => position,
        };

        let earlier = known.map_or(SendProgress::starting_at(start), |known| known.progress);
        let mut progress = SendProgress { stop, first_gaps, history_end, ..earlier.back_to(position) };
        if known.is_some_and(|known| known.spec.drops_oldest()) && !open.spec.drops_oldest() {
            progress.shed_before = service.shed_before();
        }
        if known.is_none() && history_end > 0 {
            progress.first_base = cx.storage.base(service.log());
        }
        if known.is_none() && open.spec.is_buffered() {
            service.hand_orphans_to_flow(cx, position);
        }
        service.note_flow_opened(cx, flow);
        Table::SendCursor.put(&mut cx.storage, flow.to_bytes(), &open.spec);
        Table::SendProgress.put(&mut cx.storage, flow.to_bytes(), &progress);
        let commit = cx.storage.pending_commit();
        let first_written = known.map_or(Some((commit, cx.now.time)), |known| known.first_written);

        let sender = self.attach(cx, peer, &open, Phase::Gated);
        sender.next = position;
        sender.queued = steps.into();
        self.gates.begin_after(commit, flow, open.handle);
        self.cursors.insert(SendCursor::new(open.spec, progress, first_written), Some(service));
        cx.note_room_freed();
    }

    /// Tells a receiver, which has everything before `mark`, that its flow is retired.
    pub(crate) fn open_retired(&mut self, cx: &mut Context, peer: &ProviderName, open: &Open, mark: Mark) {
        let flow = open.spec.id;
        self.attach(cx, peer, open, Phase::Open);
        // The receiver had everything once, and has been rolled back since.
        if mark.position < self.cursors[flow].progress.former.skipped_from {
            let step = Step { to: mark, behind: 0, change: Change::gap(GapReason::Diverged) };
            self.send_step_to(cx, open.spec.priority.into(), step, flow);
        }
        self.retiring.push_back((cx.storage.pending_commit(), flow));
    }

    /// Whether the opener's next item was freed here, undelivered, after a relay had acknowledged it.
    pub(crate) fn is_next_item_only_at_relay(&self, cx: &Context, service: &Service, open: &Open) -> bool {
        let Some(known) = self.cursors.get(open.spec.id).map(|cursor| cursor.progress) else { return false };
        let next = match open.cursor.mark() {
            Some(mark) if Lineage::of(&cx.storage, service.log()).holds(mark) => {
                known.delivered.past_skipped(mark.position)
            }
            Some(_) => return false,
            None => known.delivered.position,
        };
        let relayed_and_freed = known.delivered.position..known.held.skipped_from.min(service.dropped_before());
        keeps_items_of(cx, &open.spec) && relayed_and_freed.contains(&next)
    }

    /// Whether a lossless flow to another provider must wait for its cursor to be on disk. A power cut would leave no
    /// trace of the flow, and the items after those that its consumer had read could then be freed for room.
    fn awaits_first_sync(&self, cx: &Context, flow: FlowId) -> bool {
        let Some(SendCursor { spec, first_written: Some((commit, at)), .. }) = self.cursors.get(flow) else {
            return false;
        };
        *commit > cx.storage.synced_commit()
            && cx.now.time.since(*at) < FAILING_DISK_PATIENCE
            && spec.is_buffered()
            && spec.stop == Stop::Never
            && spec.sink != cx.me
    }

    /// Starts the senders whose cursors are on disk, and sends the retirements that are. A failing disk must not stop a
    /// backlog from draining, so then only a new flow waits, and not for long.
    pub(crate) fn start_synced(&mut self, cx: &mut Context) {
        self.send_retirements(cx);
        while let Some((flow, handle)) = self.gates.next_to_begin(cx.storage.synced_commit(), cx.storage.is_failing()) {
            // The flow may have been closed, or opened again, while it waited.
            if self.get(flow).is_some_and(|sender| sender.handle == handle && sender.phase == Phase::Gated) {
                self.begin(cx, flow);
            }
        }
        for flow in self.gates.take_begun() {
            if !self.get(flow).is_some_and(|sender| sender.phase == Phase::Begun) {
                continue;
            }
            if self.awaits_first_sync(cx, flow) {
                self.gates.hold_begun(flow);
            } else {
                self.existing_mut(flow).phase = Phase::Open;
                self.wake(flow);
            }
        }
    }

    fn begin(&mut self, cx: &mut Context, flow: FlowId) {
        self.existing_mut(flow).phase = Phase::Begun;
        // Set-up waits for the step that begins the flow, so that step needs no credit and does not queue behind a
        // backlog. Nor do the first gaps wait for a failing disk, since a crash would lose the only record of them.
        let sends_gaps_too = self.awaits_first_sync(cx, flow);
        let is_urgent = |(_, change): &mut (Mark, Change)| sends_gaps_too || *change == Change::Began;
        while let Some((to, change)) = self.existing_mut(flow).queued.pop_front_if(is_urgent) {
            self.send_step_to(cx, Lane::Control, Step { to, behind: 0, change }, flow);
        }
        let source_keeps = self.cursors.get(flow).is_some_and(|cursor| keeps_items_of(cx, &cursor.spec));
        self.attached[&flow].signal(cx, |handle| Signal::Reachability { handle, reachable: true, source_keeps });
        self.gates.hold_begun(flow);
    }
}
