//! An operator may be on thousands of circuits, and address each output to a few. The flows of the others *rest*: they
//! are neither woken nor served, so an output costs only as much as its audience.
//!
//! A resting flow is owed nothing up to the head of the log. Its feed is told so only now and then.

use hourglass_model::entry::{Audience, Entry};
use hourglass_model::{FlowId, ServiceName};
use hourglass_storage::Read;

use super::ServiceLayer;
use super::feed::Feed;
use super::room::Tier;

/// After a crash, a flow looks again at no more positions than this.
const POSITIONS_BETWEEN_CATCH_UPS: u64 = 16 << 10;

impl ServiceLayer {
    /// Call when a flow has passed over entries that were addressed to others.
    pub(super) fn let_rest(&mut self, flow: FlowId) {
        let (Some(tap), Some(feed)) = (self.taps.get(&flow), self.feeds.get(&flow)) else { return };
        let Some(service) = self.services.get_mut(&tap.source.service) else { return };
        let has_bounds = feed.progress.stop.is_some() || service.limited_feeds.contains(&flow) || service.has_ended();
        if has_bounds || feed.progress.delivered.position < self.storage.head(service.record.log) {
            return;
        }
        service.awake.remove(&flow);
        service.resting.insert(flow);
        if let Some(group) = self.peers.get_mut(&tap.peer).and_then(|peer| peer.groups.get_mut(&tap.source)) {
            group.flows.remove(&flow);
        }
    }

    /// Call before appending to a service's log. With no audience it is for every circuit.
    pub(super) fn rouse_audience(&mut self, name: &ServiceName, audience: Option<&Audience>) {
        let Some(service) = self.services.get(name).filter(|service| !service.resting.is_empty()) else { return };
        let roused: Vec<FlowId> = match audience {
            Some(to) => {
                to.circuits.iter().flat_map(|circuit| service.resting.range(circuit.flows())).copied().collect()
            }
            None => service.resting.iter().copied().collect(),
        };
        let is_due = self.storage.head(service.record.log) >= service.caught_up + POSITIONS_BETWEEN_CATCH_UPS;
        roused.into_iter().for_each(|flow| self.rouse(name, flow));
        if is_due {
            self.catch_up(name);
        }
    }

    pub(super) fn rouse(&mut self, name: &ServiceName, flow: FlowId) {
        let Some(service) = self.services.get_mut(name).filter(|service| service.resting.contains(&flow)) else {
            return;
        };
        service.resting.remove(&flow);
        service.awake.insert(flow);
        let head = self.storage.head(service.record.log);
        self.skip_to(flow, head);
        if let Some(tap) = self.taps.get(&flow)
            && let Some(peer) = self.peers.get_mut(&tap.peer)
        {
            peer.groups.entry(tap.source.clone()).or_default().flows.insert(flow);
        }
    }

    /// Brings the feeds of resting flows up to date. Call it before freeing anything of the log.
    pub(super) fn catch_up(&mut self, name: &ServiceName) {
        let Some(service) = self.services.get_mut(name) else { return };
        let head = self.storage.head(service.record.log);
        if std::mem::replace(&mut service.caught_up, head) != head {
            Vec::from_iter(service.resting.iter().copied()).into_iter().for_each(|flow| self.skip_to(flow, head));
        }
    }

    pub(super) fn skip_to(&mut self, flow: FlowId, position: u64) {
        self.taps.entry(flow).and_modify(|tap| tap.next = position);
        self.pass_over_quiet(flow);
    }

    /// Moves a flow that cannot be served just now towards `end`, past the outputs that are addressed to other circuits.
    /// Returns whether it got there.
    pub(super) fn pass_over_others_outputs(&mut self, flow: FlowId, end: u64) -> bool {
        let Feed { spec, progress, .. } = &self.feeds[&flow];
        let (record, start) = (&self.services[&spec.source.service].record, progress.delivered.position);
        let is_level = progress.held.position == start && progress.floor <= start && progress.stop.is_none();
        let is_idle = self
            .taps
            .get(&flow)
            .is_none_or(|tap| tap.queued.is_empty() && tap.sent.is_some_and(|it| it.position <= start));
        if record.input.is_none() || spec.digest.is_some() || !is_level || !is_idle {
            return false;
        }
        let mut position = start;
        while position < end
            && let Ok(Read::Frames(frames)) = self.storage.read(record.log, position, 0)
            && Entry::from_bytes(&frames[0].body).is_ok_and(|entry| !entry.is_for(flow.circuit))
        {
            position = frames[0].end();
        }
        if position == start {
            return false;
        }
        self.taps.entry(flow).and_modify(|tap| tap.next = tap.next.max(position));
        let progress = &mut self.feeds.get_mut(&flow).expect("it was just read").progress;
        (progress.held.position, progress.delivered.position) = (position, position);
        self.note_feed_progress(flow);
        position >= end
    }

    /// Call before `tier` gives up any of an operator's outputs, so that no flow gets a gap for other circuits' alone.
    pub(super) fn pass_over_before_freeing(&mut self, name: &ServiceName, tier: Tier) {
        let service = &self.services[name];
        let head = self.storage.synced_head(service.record.log);
        let may_lose = |flow: &&FlowId| tier == Tier::Oldest || self.feeds[*flow].spec.may_be_dropped();
        for flow in Vec::from_iter(service.awake.iter().filter(may_lose).copied()) {
            self.pass_over_others_outputs(flow, head);
        }
    }

    /// Whether nothing at all is owed to a feed, whatever its progress says.
    pub(super) fn is_at_rest(&self, feed: &Feed) -> bool {
        let flow = &feed.spec.id;
        self.services.get(&feed.spec.source.service).is_some_and(|service| service.resting.contains(flow))
    }
}
