//! A flow at its source: what the service's log still owes to it.
//!
//! A buffer is no more than this: the log, and how much of it a flow has had. An outage runs no code of its own.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::codec::{Garbled, is_zero};
use hourglass_model::entry::{Content, Entry, Gap, GapReason, Notice, NoticeEvent};
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, FlowId, ServiceName, codec};
use hourglass_storage::{Commit, LogId, Table};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::first_gaps::FirstGaps;
use super::unjudged::Unjudged;
use super::{LogOwner, ServiceLayer};
use crate::flow::{Ack, Begin, Change, FlowSpec, Lineage, Point, Step};

/// How stale the record of what a feed has delivered may get. Losing it only keeps items a little longer.
const LAZY_WRITE: Duration = Duration::from_secs(1);

pub(super) struct Feed {
    pub(super) spec: FlowSpec,
    /// Equal for flows that want the same items, so that each item is judged once for all of them.
    pub(super) sieve: Bytes,
    /// Equal for flows that make the same digests of them, whatever their circuits.
    pub(super) class: Bytes,
    pub(super) progress: FeedProgress,
    /// The commit that first puts it on disk, and when that was asked for. `None` if it was loaded from there.
    pub(super) first_written: Option<(Commit, Time)>,
    pub(super) unjudged: Unjudged,
}

/// Positions in the service's log.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct FeedProgress {
    pub(super) start: u64,
    pub(super) stop: Option<u64>,
    /// Synced at the next provider on the way.
    pub(super) held: Reached,
    /// Synced at the sink.
    pub(super) delivered: Reached,
    /// How far it had been delivered before an opening moved it back. A relay that was restored does that, and the
    /// sink's own cursor may then still stand at the start of this quiet stretch. In a retired feed, how far it had come.
    pub(super) former: Reached,
    /// What lies before this was given up to the flow's own buffer limit.
    pub(super) floor: u64,
    /// Items before this may have been given up by a `drop-oldest` buffer that a move has since taken downstream.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) shed_before: u64,
    /// Its service is forgotten, and its sink had all of it. The feed stays only until the sink has heard so.
    pub(super) retired: bool,
    #[serde(default, skip_serializing_if = "FirstGaps::is_empty")]
    pub(super) first_gaps: FirstGaps,
    /// The first and the last position of the notices that warn this flow's circuit that items may come again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) repeat_warnings: Option<(u64, u64)>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Reached {
    pub(super) position: u64,
    /// From here to `position` the flow wanted nothing. Its receiver was never told so, which spares the link.
    pub(super) quiet_from: u64,
}

impl Reached {
    fn exactly(position: u64) -> Reached {
        Reached { position, quiet_from: position }
    }

    fn back_to(self, position: u64) -> Reached {
        Reached { position: self.position.min(position), quiet_from: self.quiet_from.min(position) }
    }

    /// Where a receiver whose cursor says `position` really stands.
    pub(super) fn past_quiet(self, position: u64) -> u64 {
        if (self.quiet_from..self.position).contains(&position) { self.position } else { position }
    }
}

impl FeedProgress {
    pub(super) fn starting_at(start: u64) -> FeedProgress {
        FeedProgress {
            start,
            held: Reached::exactly(start),
            delivered: Reached::exactly(start),
            ..FeedProgress::default()
        }
    }

    /// The position before which the flow stops, which is out of reach if it never does.
    pub(super) fn end(&self) -> u64 {
        self.stop.unwrap_or(u64::MAX)
    }

    fn note_repeat_warning(&mut self, position: u64) {
        let undelivered = self.repeat_warnings.filter(|(_, last)| *last >= self.delivered.position);
        self.repeat_warnings = Some((undelivered.map_or(position, |(first, _)| first), position));
    }

    /// Whether skipping these positions may skip a warning that items come again.
    pub(super) fn may_skip_repeat_warning(&self, skipped: Range<u64>) -> bool {
        self.repeat_warnings.is_some_and(|(first, last)| skipped.start.max(first) < skipped.end.min(last + 1))
    }

    /// A receiver's cursor may be ahead of what it has synced, so an opening moves these back, and never forward.
    pub(super) fn back_to(self, position: u64) -> FeedProgress {
        let (held, delivered) = (self.held.back_to(position), self.delivered.back_to(position));
        let loses_quiet = delivered.position.max(self.delivered.quiet_from) < self.delivered.position;
        let former = if loses_quiet { self.delivered } else { self.former };
        FeedProgress { start: self.start.min(position), held, delivered, former, ..self }
    }
}

impl Feed {
    pub(super) fn new(spec: FlowSpec, progress: FeedProgress) -> Feed {
        let event_time = matches!(spec.begin, Begin::EventTime(_)).then_some(spec.begin);
        let sieve: Bytes = codec::encode(&(&spec.filters, event_time, spec.before, spec.or_accepted_before)).into();
        // An operator's outputs are addressed to circuits.
        let addressee = (!spec.is_from_producer()).then_some(spec.id);
        let class = spec.digest.as_ref().map_or_else(Bytes::new, |digest| {
            let terms = (&sieve, &digest.program, &spec.selections, spec.priority, spec.delivery, addressee);
            Sha256::digest(codec::encode(&terms)).to_vec().into()
        });
        Feed { spec, sieve, class, progress, first_written: None, unjudged: Unjudged::default() }
    }

    /// The first position that is still owed once all before `reached` is not, unless that is past the flow's end.
    pub(super) fn owed_from(&self, reached: u64) -> Option<u64> {
        Some(reached.max(self.progress.floor)).filter(|from| self.progress.stop.is_none_or(|stop| *from < stop))
    }
}

impl ServiceLayer {
    pub(super) fn load_feeds(&mut self) -> Result<(), Garbled> {
        for spec in Table::Feed.all::<FlowSpec>(&self.storage)? {
            let progress = Table::FeedProgress.get(&self.storage, spec.id.to_bytes())?.unwrap_or_default();
            self.insert_feed(Feed::new(spec, progress));
        }
        Ok(())
    }

    pub(super) fn insert_feed(&mut self, feed: Feed) {
        let flow = feed.spec.id;
        if let Some(service) = self.services.get_mut(&feed.spec.source.service).filter(|_| !feed.progress.retired) {
            service.awake.insert(flow);
            if feed.spec.buffer.is_some_and(|buffer| buffer.limit.is_some()) {
                service.limited_feeds.insert(flow);
            }
        }
        self.join_part(flow.circuit, &feed.spec.owner);
        self.feeds.insert(flow, feed);
        self.receipts.room_was_made();
    }

    pub(super) fn on_feed_ack(&mut self, flow: FlowId, ack: Ack) {
        let Some(feed) = self.feeds.get_mut(&flow) else { return };
        let Some(service) = self.services.get(&feed.spec.source.service) else { return };
        let lineage = Lineage::of(&self.storage, service.record.log);
        let position =
            |point: Option<Point>| point.filter(|point| lineage.holds(point.mark)).map(|at| at.mark.position);
        let progress = &mut feed.progress;
        let before = *progress;
        for (reached, acknowledged) in [(&mut progress.held, ack.held), (&mut progress.delivered, ack.delivered)] {
            if let Some(position) = position(acknowledged).filter(|position| *position > reached.position) {
                *reached = Reached::exactly(position);
            }
        }
        if *progress != before {
            self.note_feed_progress(flow);
        }
        self.pass_over_quiet(flow);
    }

    /// Counts what a flow did not want as delivered, once all that it did want before that is.
    pub(super) fn pass_over_quiet(&mut self, flow: FlowId) {
        let (Some(tap), Some(feed)) = (self.taps.get(&flow), self.feeds.get_mut(&flow)) else { return };
        let passed = tap.digesting.from.unwrap_or(tap.next);
        let Some(sent) = tap.sent.filter(|sent| sent.position < passed && tap.queued.is_empty()) else { return };
        let before = feed.progress;
        for reached in [&mut feed.progress.held, &mut feed.progress.delivered] {
            if reached.position >= sent.position {
                reached.position = passed.max(reached.position);
            }
        }
        if feed.progress != before {
            self.note_feed_progress(flow);
        }
    }

    /// A relay that closes a flow may have dropped its cache, so what it had counts as waiting here again.
    pub(super) fn forget_relayed(&mut self, flow: FlowId) {
        let feed = self.feeds.get_mut(&flow).expect("only a flow that has a feed is closed at its source");
        let Some(service) = self.services.get(&feed.spec.source.service) else { return };
        let has_freed_undelivered = service.progress.dropped_before > feed.progress.delivered.position;
        if !has_freed_undelivered && feed.progress.held.position > feed.progress.delivered.position {
            feed.progress.held = feed.progress.delivered;
            self.note_feed_progress(flow);
        }
    }

    pub(super) fn note_feed_progress(&mut self, flow: FlowId) {
        self.unsaved_feeds.insert(flow);
        self.save_feeds_at = self.save_feeds_at.min(self.now.time + LAZY_WRITE);
        self.receipts.room_was_made();
    }

    /// Must come before any trim that this progress allowed, or a crash would leave a feed owed what is gone.
    pub fn save_feeds(&mut self) {
        self.save_feeds_at = Time::NEVER;
        for flow in std::mem::take(&mut self.unsaved_feeds) {
            let Some(feed) = self.feeds.get(&flow) else { continue };
            Table::FeedProgress.put(&mut self.storage, flow.to_bytes(), &feed.progress);
            let name = feed.spec.source.service.clone();
            self.note_delivery(&name);
        }
    }

    /// Removes a feed whose sink has had all of it, though the last acknowledgement may not have come.
    pub(super) fn finish_feed(&mut self, flow: FlowId) {
        if let Some(progress) = self.feeds.get_mut(&flow).map(|feed| &mut feed.progress) {
            progress.delivered = Reached::exactly(progress.stop.unwrap_or(0).max(progress.delivered.position));
        }
        self.remove_feed(flow);
    }

    pub(super) fn remove_feed(&mut self, flow: FlowId) {
        let Some(name) = &self.feeds.get(&flow).map(|feed| feed.spec.source.service.clone()) else { return };
        self.rouse(name, flow);
        let Some(feed) = self.feeds.remove(&flow) else { return };
        if let Some(service) = self.services.get_mut(name) {
            service.awake.remove(&flow);
            service.limited_feeds.remove(&flow);
            service.note_taken(
                feed.progress.start..feed.progress.delivered.position,
                self.storage.base(service.record.log),
            );
            self.save_service_progress(name);
            self.service_timers.ring_by(name, self.now.time);
        }
        Table::Feed.delete(&mut self.storage, flow.to_bytes());
        Table::FeedProgress.delete(&mut self.storage, flow.to_bytes());
        self.receipts.room_was_made();
        self.doubt(flow.circuit);
    }

    pub(super) fn feeds_of(&self, name: &ServiceName) -> Vec<FlowId> {
        self.services.get(name).map(|service| service.feeds().copied().collect()).unwrap_or_default()
    }

    /// Call with each entry that is about to be appended to a log. A gap that later takes its place must not hide a warning.
    pub(super) fn note_repeat_warning(&mut self, log: LogId, entry: &Entry) {
        let Content::Notice(Notice { event: NoticeEvent::Gap(Gap { reason: GapReason::Diverged, .. }), .. }) =
            entry.content
        else {
            return;
        };
        let Some(LogOwner::Service(name)) = self.owners.get(&log) else { return };
        for flow in self.services[name].feeds().filter(|flow| entry.is_for(flow.circuit)) {
            let feed = self.feeds.get_mut(flow).expect("a service lists only feeds that exist");
            feed.progress.note_repeat_warning(self.storage.head(log));
            Table::FeedProgress.put(&mut self.storage, flow.to_bytes(), &feed.progress);
        }
    }

    /// A circuit's feeds out of one service.
    pub(super) fn feeds_out_of(&self, circuit: CircuitId, name: &ServiceName) -> impl Iterator<Item = &Feed> {
        self.feeds.range(circuit.flows()).map(|(_, feed)| feed).filter(move |feed| feed.spec.source.service == *name)
    }

    pub(super) fn wake_feeds(&mut self, name: &ServiceName) {
        let awake = Vec::from_iter(self.services.get(name).into_iter().flat_map(|service| &service.awake).copied());
        awake.into_iter().for_each(|flow| self.wake(flow));
    }

    /// Tells these of its flows that the service is as good as forgotten.
    pub(super) fn retire_feeds(&mut self, name: &ServiceName, is_due: fn(&FlowSpec) -> bool) {
        for flow in self.feeds_of(name) {
            if !self.feeds.get(&flow).is_some_and(|feed| is_due(&feed.spec)) {
                continue;
            }
            self.services.get_mut(name).map(|service| service.awake.remove(&flow));
            let known = self.feeds[&flow].progress;
            let former = if known.retired { known.former } else { known.delivered };
            let progress = FeedProgress { stop: Some(0), retired: true, former, ..FeedProgress::default() };
            Table::FeedProgress.put(&mut self.storage, flow.to_bytes(), &progress);
            self.feeds.entry(flow).and_modify(|feed| feed.progress = progress);
            self.retiring.push_back((self.storage.pending_commit(), flow));
        }
    }

    /// Only once it is on disk: a service that a crash brought back would be taken for a new one, with a gap.
    pub(super) fn send_retirements(&mut self) {
        let synced = self.storage.synced_commit();
        while let Some((_, flow)) = self.retiring.pop_front_if(|(commit, _)| *commit <= synced) {
            let tap = self.taps.get(&flow).filter(|_| self.feeds.get(&flow).is_some_and(|feed| feed.progress.retired));
            if let Some((to, priority)) = tap.and_then(|tap| Some((tap.sent?, tap.priority))) {
                self.send_step(priority.into(), Step { to, behind: 0, change: Change::Retired }, vec![(flow, None)]);
            }
        }
    }
}
