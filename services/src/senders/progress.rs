//! Moving send cursors on as acknowledgements come, and removing or retiring them.

use hourglass_model::entry::{Content, Entry, Gap, GapReason, Notice, NoticeEvent};
use hourglass_model::{FlowId, ServiceName};

use super::Senders;
use super::cursor::{Reached, SendProgress};
use crate::catalog::{Catalog, Service};
use crate::context::{Context, Effect};
use crate::flow::{Ack, Change, FlowSpec, Lineage, Point, Refusal, Step, Stop};

impl Senders {
    /// Takes an acknowledgement for a flow that has a cursor.
    pub(crate) fn on_ack(&mut self, cx: &mut Context, catalog: &Catalog, flow: FlowId, ack: Ack) {
        let cursor = self.cursors.existing_mut(flow);
        // A retired flow's service is gone.
        let Some(service) = catalog.get(&cursor.spec.source.service) else { return };
        let lineage = Lineage::of(&cx.storage, service.log());
        let position_of = |point: Option<Point>| point.filter(|it| lineage.holds(it.mark)).map(|it| it.mark.position);
        let progress = &mut cursor.progress;
        let before = *progress;
        for (reached, acknowledged) in [(&mut progress.held, ack.held), (&mut progress.delivered, ack.delivered)] {
            if let Some(position) = position_of(acknowledged).filter(|position| *position > reached.position) {
                *reached = Reached::exactly(position);
            }
        }
        if *progress != before {
            self.cursors.note_progress(cx, flow);
        }
        self.count_skipped_as_delivered(cx, flow);
    }

    /// Counts the items that a flow did not want as delivered, once all that it did want before them is.
    pub(super) fn count_skipped_as_delivered(&mut self, cx: &mut Context, flow: FlowId) {
        let (Some(sender), Some(cursor)) = (self.attached.get(&flow), self.cursors.get_mut(flow)) else { return };
        let skipped_to = sender.scan.unsent_from.unwrap_or(sender.next);
        let Some(sent) = sender.sent.filter(|sent| sent.position < skipped_to && sender.queued.is_empty()) else {
            return;
        };
        let before = cursor.progress;
        for reached in [&mut cursor.progress.held, &mut cursor.progress.delivered] {
            if reached.position >= sent.position {
                reached.position = skipped_to.max(reached.position);
            }
        }
        if cursor.progress != before {
            self.cursors.note_progress(cx, flow);
        }
    }

    /// A relay that closes a flow may have dropped its cache, so what it had counts as waiting here again.
    pub(crate) fn forget_relayed(&mut self, cx: &mut Context, catalog: &Catalog, flow: FlowId) {
        let cursor = self.cursors.existing_mut(flow);
        let has_kept_all = |service: &Service| service.dropped_before() <= cursor.delivered();
        if catalog.get(&cursor.spec.source.service).is_some_and(has_kept_all) && cursor.held() > cursor.delivered() {
            cursor.progress.held = cursor.progress.delivered;
            self.cursors.note_progress(cx, flow);
        }
    }

    /// Gives up the items before `floor` for each of these flows, to keep within its own buffer limit.
    pub(crate) fn raise_floors(&mut self, cx: &mut Context, catalog: &Catalog, floors: Vec<(FlowId, u64)>) {
        for (flow, floor) in floors {
            if !self.skip_others_outputs(cx, catalog, flow, floor) {
                let progress = &mut self.cursors.existing_mut(flow).progress;
                progress.floor = progress.floor.max(floor);
                self.cursors.note_progress(cx, flow);
            }
        }
    }

    /// Call before any trim that the cursors' progress allows. Otherwise a crash could leave a flow owed what is gone.
    pub(crate) fn save_cursors(&mut self, cx: &mut Context, catalog: &Catalog) {
        self.cursors.save(cx, catalog);
    }

    /// Call when a query engine has given its last rows. The flows that were waiting for those get their end.
    pub(crate) fn stop_at_head(&mut self, cx: &mut Context, service: &Service) {
        for flow in self.cursors.flows_of_service(service.name()) {
            let cursor = self.cursors.existing_mut(flow);
            if cursor.spec.stop == Stop::AtHead && cursor.stop().is_none() {
                cursor.progress.stop = Some(cx.storage.head(service.log()));
                cursor.save_progress(cx);
                self.wake(flow);
            }
        }
    }

    /// Call with each entry that is about to be appended to a service's log. If it warns that items are repeated, a gap
    /// that later takes its place must repeat the warning.
    pub(crate) fn note_repeat_warning(&mut self, cx: &mut Context, name: &ServiceName, entry: &Entry) {
        let Content::Notice(Notice { event: NoticeEvent::Gap(Gap { reason: GapReason::Diverged, .. }), .. }) =
            entry.content
        else {
            return;
        };
        let Some(log) = self.cursors.service_flows(name).map(|flows| flows.log) else { return };
        for flow in self.cursors.flows_of_service(name).into_iter().filter(|flow| entry.is_for(flow.circuit)) {
            let cursor = self.cursors.existing_mut(flow);
            cursor.progress.note_repeat_warning(cx.storage.head(log));
            cursor.save_progress(cx);
        }
    }

    /// Removes a cursor whose sink has had everything, though the last acknowledgement may not have come.
    pub(crate) fn finish_cursor(&mut self, cx: &mut Context, catalog: &mut Catalog, flow: FlowId) {
        let progress = &mut self.cursors.existing_mut(flow).progress;
        progress.delivered = Reached::exactly(progress.stop.unwrap_or(0).max(progress.delivered.position));
        self.remove_cursor(cx, catalog, flow);
    }

    /// The flow must have a cursor.
    pub(crate) fn remove_cursor(&mut self, cx: &mut Context, catalog: &mut Catalog, flow: FlowId) {
        let name = self.cursors[flow].spec.source.service.clone();
        self.resume(cx, &name, flow);
        let cursor = self.cursors.remove(cx, flow);
        catalog.note_flow_removed(cx, &name, cursor.start()..cursor.delivered());
        cx.note_room_freed();
        cx.add_effect(Effect::FlowEndRemoved(flow.circuit));
    }

    /// Removes a flow's sender and its cursor, and tells the receiver why.
    pub(crate) fn cut_off(&mut self, cx: &mut Context, catalog: &mut Catalog, flow: FlowId, refusal: Refusal) {
        self.refuse(cx, flow, refusal);
        self.remove_cursor(cx, catalog, flow);
    }

    /// Retires the chosen flows of a service that is, or is about to be, deleted.
    pub(crate) fn retire_flows(&mut self, cx: &mut Context, name: &ServiceName, is_chosen: fn(&FlowSpec) -> bool) {
        for flow in self.cursors.flows_of_service(name) {
            let cursor = self.cursors.existing_mut(flow);
            if !is_chosen(&cursor.spec) {
                continue;
            }
            let former = if cursor.is_retired() { cursor.progress.former } else { cursor.progress.delivered };
            cursor.progress = SendProgress { stop: Some(0), retired: true, former, ..SendProgress::default() };
            cursor.save_progress(cx);
            self.cursors.service_flows_mut(name).expect("the flow was listed under it").active.remove(&flow);
            self.retiring.push_back((cx.storage.pending_commit(), flow));
        }
    }

    /// Call before a service is deleted.
    pub(crate) fn forget_service(&mut self, cx: &mut Context, name: &ServiceName) {
        self.retire_flows(cx, name, |_| true);
        self.cursors.forget_service(name);
    }

    /// A retirement is sent only once it is on disk. Otherwise a crash could bring the service back, and the receiver
    /// would take it for a new one and report a gap.
    pub(super) fn send_retirements(&mut self, cx: &mut Context) {
        let synced = cx.storage.synced_commit();
        while let Some((_, flow)) = self.retiring.pop_front_if(|(commit, _)| *commit <= synced) {
            if self.cursors.get(flow).is_some_and(|cursor| cursor.is_retired())
                && let Some(sender) = self.get(flow)
                && let Some(to) = sender.sent
            {
                self.send_step_to(cx, sender.priority.into(), Step { to, behind: 0, change: Change::Retired }, flow);
            }
        }
    }
}
