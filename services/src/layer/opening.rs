//! Opening a flow at its source: where in the log it begins, resumes and stops.

use std::ops::Range;
use std::time::Duration;

use hourglass_link::Lane;
use hourglass_model::entry::{Gap, GapReason};
use hourglass_model::operator::Input;
use hourglass_model::{FlowId, ProviderName, ServiceName, Timestamp, WhenFull};
use hourglass_storage::{LogId, Stamp, Table};

use super::feed::{Feed, FeedProgress};
use super::first_gaps::FirstGaps;
use super::moves::Tenure;
use super::tap::Phase;
use super::{Service, ServiceLayer};
use crate::flow::{
    Begin, Birth, CLOCK_CORRECTION, Change, FlowSpec, Freed, Lineage, Mark, Open, Refusal, SETUP_LIMIT,
    STRAGGLER_LIMIT, Signal, Step, Stop,
};

/// A best-effort flow that comes back still gets what is this fresh, unless its link was down then.
const BEST_EFFORT_FRESHNESS: Duration = Duration::from_secs(1);
/// A disk that fails for longer may never work again, so its items are sent to whoever asks.
const FAILING_DISK_PATIENCE: Duration = Duration::from_secs(60);

/// Where a flow that is being opened goes on from, and what it must first be told.
struct Resumption {
    position: u64,
    steps: Vec<(Mark, Change)>,
    first_gaps: FirstGaps,
}

impl ServiceLayer {
    pub(super) fn open_feed(&mut self, peer: &ProviderName, mut open: Open) -> Result<(), Refusal> {
        let flow = open.spec.id;
        // The age of a birth may be overstated by a delayed heartbeat, and a range must rather end late than early.
        let ends_at_head = open.setting_up && self.now.time.since(open.birth.time) < SETUP_LIMIT;
        // A set-up goes on without a producer that is slow, but never without a stage.
        open.setting_up &= !open.spec.is_from_producer() || self.now.time.since(open.birth.time) < STRAGGLER_LIMIT;
        if !self.feeds.contains_key(&flow) {
            self.drop_replaced_namesake(flow.circuit, &open.spec.owner);
        }
        self.rouse(&open.spec.source.service, flow);
        if self.feeds.get(&flow).is_some_and(|feed| feed.progress.retired) {
            if let Some(to) = open.cursor.mark() {
                self.attach_tap(peer, &open, Phase::Open);
                // Its receiver has gone back since it had everything.
                if to.position < self.feeds[&flow].progress.former.quiet_from {
                    let change = Change::Gap(Gap { lost: None, reason: GapReason::Diverged });
                    self.send_step(open.spec.priority.into(), Step { to, behind: 0, change }, vec![(flow, None)]);
                }
                self.retiring.push_back((self.storage.pending_commit(), flow));
                return Ok(());
            }
            self.remove_feed(flow);
        }
        let service = self.services.get(&open.spec.source.service).ok_or(Refusal::Missing)?;
        if !self.may_read(service, &open.spec) {
            // For a circuit whose assignment is still on its way, a shared stage is not here yet.
            return Err(if service.is_shared() { Refusal::Missing } else { Refusal::NotAllowed });
        }
        if service.record.is_image && !self.is_sending_image(&open.spec) {
            return Err(Refusal::Rerouted);
        }
        let tenancy = self.tenant(flow.circuit, &open.spec.source.service).map(|tenant| &tenant.record);
        if let Some(arrival) = tenancy.and_then(|it| it.arrival).filter(|arrival| open.spec.generation <= *arrival) {
            return Err(Refusal::Moved(arrival + 1));
        }
        // Its receiver has had everything and closed the flow for the new copy's, and then lost the record of that in a crash.
        if tenancy.is_some_and(|it| matches!(it.tenure, Tenure::Sealed(_))) && !self.feeds.contains_key(&flow) {
            return Err(Refusal::Rerouted);
        }
        let is_first_reader = tenancy.is_some_and(|tenancy| tenancy.awaits_reader);
        // A crash would take the feed, and other circuits' outputs would then be freed from where the receiver stands.
        if is_first_reader && service.is_shared() && self.storage.is_failing() {
            return Err(Refusal::Rerouted);
        }
        let (log, born) = (service.record.log, service.record.born);
        let known = self.feeds.get(&flow).map(|feed| feed.progress);
        if open.freed == Freed::Refuse && known.is_some_and(|known| self.is_only_at_relay(service, &open, known)) {
            return Err(Refusal::OnlyAtRelay);
        }
        if open.spec.stop == Stop::AtHead {
            if known.is_none_or(|known| known.stop.is_none()) {
                self.report_rollback_before_end(&open)?;
            }
            self.step_engine(&open.spec.source.service, &Input::Finish);
        }
        let stop = match open.spec.stop {
            Stop::Never => None,
            _ if known.is_some_and(|known| known.stop.is_some()) => known.and_then(|known| known.stop),
            Stop::AtHead if self.is_engine_busy(&open.spec.source.service) => None,
            Stop::AtCreation if !ends_at_head => {
                let stop = self.first_surely_after(log, open.birth);
                // The items that a rollback lost may have come before the circuit, though its notice came after.
                Some(stop + u64::from(self.is_rollback_notice(&open.spec.source.service, stop)))
            }
            Stop::AtCreation | Stop::AtHead => Some(self.storage.head(log)),
        };
        let inherited = self.succeed_predecessor(&open.spec);
        let Resumption { position, mut steps, first_gaps } = match open.cursor.mark() {
            None => self.begin(log, born, peer, &open, known, inherited),
            Some(mark) => self.resume(log, born, &open, mark, known),
        };
        let next = steps.last().map_or(position, |(mark, _)| mark.position);
        let first_allowed = self.first_allowed(&open.spec).min(stop.unwrap_or(u64::MAX));
        if next < first_allowed {
            let mark = Lineage::of(&self.storage, log).mark(first_allowed);
            steps.push((mark, Change::Gap(Gap { lost: None, reason: GapReason::NotAllowed })));
        }
        // A summary of an outage costs the link next to nothing.
        let skips = !open.spec.is_buffered() && !open.spec.digest.as_ref().is_some_and(|digest| digest.summarises);
        if skips && open.cursor.mark().is_some() && !self.taps.contains_key(&flow) {
            steps.extend(self.skip_outage(
                &open.spec.source.service,
                peer,
                position.max(first_allowed)..stop.unwrap_or(u64::MAX),
            ));
        }
        // A relay's cursor says nothing of what its sink has.
        let is_relayed = known.is_none() && open.cursor.mark().is_some() && *peer != open.spec.sink;
        let start = match is_relayed {
            true => self.first_position(log, born, &open).0.max(self.storage.base(log)).min(position),
            false => position,
        };
        let mut progress =
            FeedProgress { stop, first_gaps, ..known.unwrap_or(FeedProgress::starting_at(start)).back_to(position) };
        if self.feeds.get(&flow).is_some_and(|feed| feed.spec.drops_oldest()) && !open.spec.drops_oldest() {
            progress.shed_before = self.services[&open.spec.source.service].progress.shed_before;
        }

        if known.is_none() && open.spec.is_buffered() {
            self.hand_to_successor(&open.spec.source.service, position);
        }
        let service = self.services.get_mut(&open.spec.source.service).expect("it was just read");
        if service.progress.vanished_flows.on_opened(flow) {
            self.save_service_progress(&open.spec.source.service);
        }
        if is_first_reader {
            self.change_tenancy(flow.circuit, &open.spec.source.service, |tenancy| tenancy.awaits_reader = false);
        }
        let tap = self.attach_tap(peer, &open, Phase::Gated);
        (tap.next, tap.queued) = (position, steps.into());
        Table::Feed.put(&mut self.storage, flow.to_bytes(), &open.spec);
        Table::FeedProgress.put(&mut self.storage, flow.to_bytes(), &progress);
        self.gates.begin_after(self.storage.pending_commit(), flow, open.handle);
        let first_written = match self.feeds.get(&flow) {
            Some(known) => known.first_written,
            None => Some((self.storage.pending_commit(), self.now.time)),
        };
        self.insert_feed(Feed { first_written, ..Feed::new(open.spec, progress) });
        Ok(())
    }

    /// Whether this provider frees none of the flow's items before they are delivered.
    fn keeps_items_of(&self, spec: &FlowSpec) -> bool {
        self.policy.when_full == WhenFull::Refuse && !spec.may_be_dropped()
    }

    /// Whether the opener's next item was freed here, undelivered, after a relay had acknowledged it.
    fn is_only_at_relay(&self, service: &Service, open: &Open, known: FeedProgress) -> bool {
        let log = service.record.log;
        let next = match open.cursor.mark() {
            Some(mark) if Lineage::of(&self.storage, log).holds(mark) => known.delivered.past_quiet(mark.position),
            Some(_) => return false,
            None => known.delivered.position,
        };
        let relayed_and_freed = known.delivered.position..known.held.quiet_from.min(service.progress.dropped_before);
        self.keeps_items_of(&open.spec) && relayed_and_freed.contains(&next)
    }

    /// Whether the flow's sink is a stage that may have passed its items on. An image is only ever read where it arrives.
    fn must_not_repeat(&self, spec: &FlowSpec) -> bool {
        // What went to a stage since a rollback, here or at the manager, may have gone to a copy that had moved.
        let has_moved = self.feeds.get(&spec.id).is_some_and(|feed| feed.spec.sink != spec.sink);
        if has_moved && (spec.had_stale_plan || self.has_lately_gone_back()) {
            return false;
        }
        // The stage may have lost its cursor at one host, and then moved.
        let was_away = self.feeds.get(&spec.id).is_some_and(|feed| feed.spec.ends_away_from_manager());
        (was_away || spec.ends_away_from_manager()) && !self.services[&spec.source.service].record.is_image
    }

    /// The gap that a flow begins with if its source is a stage that was made anew, or that a rollback may have brought back.
    fn loss_of_stage(&self, spec: &FlowSpec) -> Option<GapReason> {
        let tenancy = &self.tenant(spec.id.circuit, &spec.source.service)?.record;
        let may_be_stale = tenancy.is_unconfirmed && self.has_lately_gone_back();
        (tenancy.was_lost || may_be_stale).then_some(GapReason::Diverged)
    }

    /// A gap that reached a shared module before this circuit's flow out of it began.
    fn early_gap(&self, spec: &FlowSpec) -> Option<GapReason> {
        self.tenant(spec.id.circuit, &spec.source.service)?.record.early_gap
    }

    fn begin(
        &mut self,
        log: LogId,
        born: Stamp,
        peer: &ProviderName,
        open: &Open,
        known: Option<FeedProgress>,
        inherited: Option<u64>,
    ) -> Resumption {
        let (position, missed) = self.first_position(log, born, open);
        let position = inherited.map_or(position, |from| from.min(position));
        let loss = self.loss_of_stage(&open.spec).or(missed.then_some(GapReason::Expired));
        let loss = loss.or_else(|| self.loss_before_announcement(born.accepted, peer, open));
        // A rollback may have brought back a producer that the circuit had finished with, so items may come again.
        let rollback_notice = self.services[&open.spec.source.service].progress.rollback_notice;
        let is_older = self.setbacks.last_rollback().is_some_and(|rollback| open.birth.time <= rollback.at);
        let warning = (is_older && rollback_notice > Some(position)).then_some(GapReason::Diverged);
        // The producer that the manager found was forgotten before the flow came, and this one has only its name.
        let forgotten = open.spec.source_born.filter(|found| *found != born.accepted).map(|_| GapReason::Expired);
        let diverged = FirstGaps::default().with(Some(GapReason::Diverged));
        let (position, gaps) = match known {
            // A stage's provider has lost its cursor. What it had passed on must not come round again.
            Some(known) if self.must_not_repeat(&open.spec) && known.delivered.quiet_from > known.start => {
                (known.delivered.position, diverged)
            }
            // One of the two has gone back, so what follows may have come before.
            Some(known) if known.delivered.quiet_from > known.start => (known.start.min(position), diverged),
            // An earlier opening got this far, and its answer was lost. What the flow did not want since may be freed.
            Some(known) => (known.delivered.past_quiet(known.start.min(position)), known.first_gaps.with(loss)),
            None => match self.services[&open.spec.source.service].progress.vanished_flows.delivered(open.spec.id) {
                Some(delivered) if delivered > position => (delivered, diverged),
                _ => (position, FirstGaps::default().with(loss).with(forgotten)),
            },
        };
        let mark = Lineage::of(&self.storage, log).mark(position);
        let first_gaps = gaps.with(warning).with(self.early_gap(&open.spec));
        Resumption { position, steps: first_gaps.steps_after(0, mark).collect(), first_gaps }
    }

    fn resume(&mut self, log: LogId, born: Stamp, open: &Open, mark: Mark, known: Option<FeedProgress>) -> Resumption {
        let lineage = Lineage::of(&self.storage, log);
        let first_gaps = known.map(|known| known.first_gaps).unwrap_or_default();
        let diverged = |to: Mark, also: Option<GapReason>| {
            let reasons = [GapReason::Diverged].into_iter().chain(also);
            let steps = reasons.map(|reason| (to, Change::Gap(Gap { lost: None, reason }))).collect();
            Resumption { position: to.position, steps, first_gaps }
        };
        if lineage.holds(mark) {
            let position = match known {
                // A stage's provider was restored. What it had passed on since its backup must not come round again.
                Some(known) if self.must_not_repeat(&open.spec) && mark.position < known.delivered.quiet_from => {
                    return diverged(lineage.mark(known.delivered.position), None);
                }
                Some(known) => {
                    [known.former, known.delivered, known.held].iter().fold(mark.position, |at, it| it.past_quiet(at))
                }
                None => mark.position,
            };
            let owed = first_gaps.with(self.loss_of_stage(&open.spec).filter(|_| known.is_none()));
            let steps = owed.steps_after(open.cursor.steps.max(1), mark).collect();
            return Resumption { position, steps, first_gaps };
        }
        let fork = lineage.fork(&open.cursor.seen);
        // An earlier opening may have begun the flow in this log, with an answer that never arrived.
        let begun_at = known.map_or(u64::MAX, |known| known.start);
        let position = fork.unwrap_or_else(|| self.first_position(log, born, open).0.min(begun_at));
        // The mark names the epoch that goes on from the fork, so the receiver still knows how far it had the old one.
        let epoch = Lineage::of(&self.storage, log).epoch_from(position).epoch;
        // This gap stands for the same items as the notice of a rollback at the fork.
        let rollback = self.services[&open.spec.source.service].progress.rollback_notice;
        let to = Mark { epoch, position: position + u64::from(rollback == Some(position)) };
        diverged(to, self.early_gap(&open.spec))
    }

    /// Also gives whether items that the flow wants are gone, in a number that cannot be known.
    fn first_position(&mut self, log: LogId, born: Stamp, open: &Open) -> (u64, bool) {
        let discarded = self.storage.discarded(log);
        match open.spec.begin {
            Begin::Oldest => match self.services.get(&open.spec.source.service) {
                Some(service) if service.record.is_image => (self.storage.base(log), false),
                // It takes nothing in for a circuit until this flow has begun.
                Some(service) if service.is_shared() => (self.storage.head(log), false),
                _ => (0, false),
            },
            Begin::Earlier(by) => {
                let birth = open.birth.earlier_by(by);
                let spec = FlowSpec { begin: Begin::Creation, ..open.spec.clone() };
                self.first_position(log, born, &Open { spec, birth, setting_up: false, ..open.clone() })
            }
            Begin::Creation if open.setting_up => (self.storage.head(log), false),
            Begin::Creation if self.may_be_after_creation(open)(&born) => (0, false),
            Begin::Creation => {
                let wanted = self.may_be_after_creation(open);
                let (position, missed) = (self.storage.seek(log, &wanted), discarded.as_ref().is_some_and(wanted));
                if !open.birth.is_reckoned {
                    return (position, missed);
                }
                // The network's clock is a second witness, for the items that it dated.
                let (born, undated) = (open.birth.manager_wall, Timestamp::MAX);
                let dated = Some(self.storage.seek(log, &|stamp| stamp.wall >= born))
                    .filter(|dated| *dated < self.storage.seek(log, &|stamp| stamp.wall >= undated));
                let missed = missed || discarded.is_some_and(|stamp| (born..undated).contains(&stamp.wall));
                // For the others there is only our own clock.
                let (by_own_clock, started) = (open.birth.by_own_clock(self.now), self.started);
                let is_later =
                    |it: &Stamp| it.accepted >= by_own_clock && (it.accepted >= started || it.wall >= undated);
                match dated {
                    Some(dated) => (position.min(dated), missed),
                    None => (
                        position.min(self.storage.seek(log, &is_later)),
                        missed || discarded.as_ref().is_some_and(is_later),
                    ),
                }
            }
            Begin::EventTime(from) => {
                let wanted = |stamp: &Stamp| stamp.latest_event >= from;
                (self.storage.seek(log, &wanted), discarded.as_ref().is_some_and(wanted))
            }
        }
    }

    /// Running time decides for this run. It stood still between runs, so for an earlier one the wall clock may also
    /// say that an item came first, by the earlier of our own reckoning and the manager's.
    fn may_be_after_creation(&self, open: &Open) -> impl Fn(&Stamp) -> bool + use<> {
        let (birth, started) = (open.birth, self.started);
        move |stamp| {
            stamp.accepted >= birth.time
                && (stamp.accepted > started || stamp.wall >= birth.wall.min(birth.manager_wall))
        }
    }

    /// Where a range ends, doubt must count the other way: both clocks have to say that an item came too late.
    fn first_surely_after(&mut self, log: LogId, birth: Birth) -> u64 {
        let ((time, wall), started, present) = (birth.latest(), self.started, self.network_wall().max(self.now.wall));
        // Items are dated by the network's clock too, which may be ahead of ours and of the manager's.
        let wall = wall.max(present.saturating_sub(self.now.time.since(time)));
        let this_run = self.storage.seek(log, &|stamp| stamp.accepted > started);
        let first = self.storage.seek(log, &|stamp| stamp.accepted >= time && stamp.wall >= wall);
        // An item without a sound date has running time as its only witness.
        let (undated, latest) = (self.storage.seek(log, &|stamp| stamp.wall > present), birth.latest_by_running_time());
        let first =
            if first >= undated { first.max(self.storage.seek(log, &|stamp| stamp.accepted >= latest)) } else { first };
        // Both clocks may have been corrected alike while this provider was down.
        let beyond_doubt = wall.saturating_add(CLOCK_CORRECTION);
        let first = first.max(self.storage.seek(log, &|stamp| stamp.wall >= beyond_doubt).min(this_run));
        // Running time stood still between runs, so an earlier run's items can only be judged by dates that make sense,
        // on clocks that agree.
        if undated >= this_run && !birth.have_clocks_parted() { first } else { first.max(this_run) }
    }

    fn skip_outage(&mut self, name: &ServiceName, peer: &ProviderName, wanted: Range<u64>) -> Option<(Mark, Change)> {
        let service = self.services.get(name)?;
        let (log, linked) = (service.record.log, self.peers.get(peer)?.linked_since);
        let fresh = linked.max(self.now.time - BEST_EFFORT_FRESHNESS);
        let to = self.storage.seek(log, &|stamp| stamp.accepted >= fresh).min(self.storage.synced_head(log));
        let skipped = Some(wanted.start..to.min(wanted.end)).filter(|skipped| !skipped.is_empty())?;
        let mark = Lineage::of(&self.storage, log).mark(skipped.end);
        Some((mark, Change::Gap(Gap { lost: service.items_in(skipped), reason: GapReason::BestEffort })))
    }

    /// Whether a lossless flow to another provider waits for its feed to be on disk. A power cut would leave no trace of it,
    /// and the items after those that its consumer had read could then be freed for room.
    fn awaits_first_sync(&self, flow: FlowId) -> bool {
        let Some(Feed { spec, first_written: Some((commit, at)), .. }) = self.feeds.get(&flow) else { return false };
        *commit > self.storage.synced_commit()
            && self.now.time.since(*at) < FAILING_DISK_PATIENCE
            && spec.is_buffered()
            && spec.stop == Stop::Never
            && spec.sink != self.me
    }

    /// Starts the taps whose feeds are on disk. A failing disk must not stop a backlog from draining, so then only a new
    /// flow waits, and not for long.
    pub(super) fn open_gates(&mut self) {
        self.send_retirements();
        let (synced, failing) = (self.storage.synced_commit(), self.storage.is_failing());
        while let Some((flow, handle)) = self.gates.next_to_begin(synced, failing) {
            let gated = |tap: &&mut super::Tap| tap.handle == handle && tap.phase == Phase::Gated;
            let Some(tap) = self.taps.get_mut(&flow).filter(gated) else { continue };
            tap.phase = Phase::Begun;
            let peer = tap.peer.clone();
            // Set-up waits for this step, so it needs no credit and does not queue behind a backlog.
            if let Some((to, change)) = tap.queued.pop_front_if(|(_, change)| *change == Change::Began) {
                self.send_step(Lane::Control, Step { to, behind: 0, change }, vec![(flow, None)]);
            }
            // A crash would take the record of the first gaps, and no cursor shows them, so they do not wait either.
            while self.awaits_first_sync(flow)
                && let Some(tap) = self.taps.get_mut(&flow)
                && let Some((to, change)) = tap.queued.pop_front()
            {
                self.send_step(Lane::Control, Step { to, behind: 0, change }, vec![(flow, None)]);
            }
            let source_keeps = self.feeds.get(&flow).is_some_and(|feed| self.keeps_items_of(&feed.spec));
            self.signal(&peer, Signal::Reach { handle, reachable: true, source_keeps });
            self.gates.hold_begun(flow);
        }
        for flow in self.gates.take_begun() {
            let must_wait = self.awaits_first_sync(flow);
            match self.taps.get_mut(&flow).filter(|tap| tap.phase == Phase::Begun) {
                Some(_) if must_wait => self.gates.hold_begun(flow),
                Some(tap) => {
                    tap.phase = Phase::Open;
                    self.wake(flow);
                }
                None => {}
            }
        }
    }
}
