//! Opening a flow at its source: where in the log it begins, resumes and stops.

use std::time::Duration;

use hourglass_hcdl::ProviderName;

use super::ServiceLayer;
use super::feed::{Feed, FeedProgress};
use super::tap::Phase;
use crate::entry::{Gap, GapReason};
use crate::flow::{Begin, Change, Lineage, Mark, Open, Refusal, Signal, Step, Stop};
use crate::link::Lane;
use crate::records::Table;
use crate::storage::{LogId, Stamp};
use crate::time::Time;

/// A best-effort flow that comes back still gets what is this fresh, unless its link was down then.
const BEST_EFFORT_FRESHNESS: Duration = Duration::from_secs(1);

/// Where a flow that is being opened goes on from, and what it must first be told.
struct Resumption {
    position: u64,
    steps: Vec<(Mark, Change)>,
}

impl ServiceLayer {
    pub(super) fn open_feed(&mut self, peer: &ProviderName, open: Open) -> Result<(), Refusal> {
        let flow = open.spec.id;
        let service = self.services.get(&open.spec.source.service).ok_or(Refusal::Missing)?;
        if !self.may_read(service, &open.spec) {
            return Err(Refusal::NotAllowed);
        }
        let (log, born) = (service.record.log, service.record.born);
        let known = self.feeds.get(&flow).map(|feed| feed.progress);
        let Resumption { position, mut steps } = match open.cursor.mark() {
            None => self.begin(log, born, &open, known),
            Some(mark) => self.resume(log, born, &open, mark, known),
        };
        if !open.spec.is_buffered() && open.cursor.mark().is_some() {
            steps.extend(self.skip_outage(log, peer, position));
        }

        let stop = match open.spec.stop {
            Stop::Never => None,
            _ if known.is_some_and(|known| known.stop.is_some()) => known.and_then(|known| known.stop),
            Stop::AtCreation => Some(self.creation_position(log, &open)),
            Stop::AtHead => Some(self.storage.head(log)),
        };
        // The receiver's cursor may be ahead of what it has synced, so only an acknowledgement moves these forward.
        let known = known.unwrap_or(FeedProgress::starting_at(position));
        let progress = FeedProgress {
            start: known.start.min(position),
            stop,
            held: known.held.min(position),
            delivered: known.delivered.min(position),
            quiet_from: known.quiet_from.min(position),
            floor: known.floor,
        };

        let tap = self.attach_tap(peer, &open, Phase::Gated);
        (tap.next, tap.queued) = (position, steps.into());
        Table::Feed.put(&mut self.storage, flow.to_bytes(), &open.spec);
        Table::FeedProgress.put(&mut self.storage, flow.to_bytes(), &progress);
        self.gated.push_back((self.storage.pending_commit(), flow, open.handle));
        self.insert_feed(Feed::new(open.spec, progress));
        Ok(())
    }

    fn begin(&mut self, log: LogId, born: Stamp, open: &Open, known: Option<FeedProgress>) -> Resumption {
        let (position, missed) = self.first_position(log, born, open);
        let position = match known {
            // An operator's provider was wiped. What it had passed on must not come round again.
            Some(known) if open.spec.sink != open.spec.owner.manager && known.quiet_from > known.start => {
                known.delivered
            }
            // An earlier opening got this far, and its answer was lost.
            Some(known) => known.start.min(position),
            None => position,
        };
        let mark = Lineage::of(&self.storage, log).mark(position);
        let gap = missed.then_some((mark, Change::Gap(Gap { lost: None, reason: GapReason::Expired })));
        Resumption { position, steps: [(mark, Change::Began)].into_iter().chain(gap).collect() }
    }

    fn resume(&mut self, log: LogId, born: Stamp, open: &Open, mark: Mark, known: Option<FeedProgress>) -> Resumption {
        let lineage = Lineage::of(&self.storage, log);
        if lineage.holds(mark) {
            let quiet = known.filter(|known| (known.quiet_from..known.delivered).contains(&mark.position));
            return Resumption { position: quiet.map_or(mark.position, |known| known.delivered), steps: Vec::new() };
        }
        let fork = lineage.fork(&open.cursor.seen);
        let position = fork.unwrap_or_else(|| self.first_position(log, born, open).0);
        // The mark names the epoch that goes on from the fork, so the receiver still knows how far it had the old one.
        let epoch = Lineage::of(&self.storage, log).epoch_from(position).epoch;
        let gap = Change::Gap(Gap { lost: None, reason: GapReason::Diverged });
        Resumption { position, steps: vec![(Mark { epoch, position }, gap)] }
    }

    /// Also gives whether items that the flow wants are gone, in a number that cannot be known.
    fn first_position(&mut self, log: LogId, born: Stamp, open: &Open) -> (u64, bool) {
        let discarded = self.storage.discarded(log);
        match open.spec.begin {
            Begin::Oldest => (0, false),
            Begin::Creation if open.setting_up => (self.storage.head(log), false),
            Begin::Creation if self.is_after_creation(open)(&born) => (0, false),
            Begin::Creation => {
                (self.creation_position(log, open), discarded.as_ref().is_some_and(self.is_after_creation(open)))
            }
            Begin::EventTime(from) => {
                let wanted = |stamp: &Stamp| stamp.latest_event >= from;
                (self.storage.seek(log, &wanted), discarded.as_ref().is_some_and(wanted))
            }
        }
    }

    fn creation_position(&mut self, log: LogId, open: &Open) -> u64 {
        if open.setting_up { self.storage.head(log) } else { self.storage.seek(log, &self.is_after_creation(open)) }
    }

    /// Running time decides for this run. It stood still between runs, so for an earlier one the wall clock may also
    /// say that an item came first, by the earlier of our own reckoning and the manager's.
    fn is_after_creation(&self, open: &Open) -> impl Fn(&Stamp) -> bool + use<> {
        let (birth, started) = (open.birth, self.started);
        move |stamp| {
            stamp.accepted >= birth.time
                && (stamp.accepted > started || stamp.wall >= birth.wall.min(birth.manager_wall))
        }
    }

    fn skip_outage(&mut self, log: LogId, peer: &ProviderName, position: u64) -> Option<(Mark, Change)> {
        let linked = self.peers.get(peer).map_or(Time::ZERO, |peer| peer.linked_since);
        let fresh = linked.max(self.now.time - BEST_EFFORT_FRESHNESS);
        let to = self.storage.seek(log, &|stamp| stamp.accepted >= fresh).min(self.storage.synced_head(log));
        let gap = Gap { lost: Some(to.checked_sub(position).filter(|lost| *lost > 0)?), reason: GapReason::BestEffort };
        Some((Lineage::of(&self.storage, log).mark(to), Change::Gap(gap)))
    }

    /// Starts the taps whose feeds are on disk. A failing disk must not stop a backlog from draining, so it waits for none.
    pub(super) fn open_gates(&mut self) {
        let (synced, failing) = (self.storage.synced_commit(), self.storage.is_failing());
        while let Some((_, flow, handle)) = self.gated.pop_front_if(|(commit, ..)| failing || *commit <= synced) {
            let gated = |tap: &&mut super::Tap| tap.handle == handle && tap.phase == Phase::Gated;
            let Some(tap) = self.taps.get_mut(&flow).filter(gated) else { continue };
            tap.phase = Phase::Open;
            let peer = tap.peer.clone();
            // Set-up waits for this step, so it needs no credit and does not queue behind a backlog.
            if let Some((to, change)) = tap.queued.pop_front_if(|(_, change)| *change == Change::Began) {
                self.send_step(Lane::Control, Step { to, behind: 0, change }, vec![(flow, None)]);
            }
            self.signal(&peer, Signal::Reach { handle, reachable: true });
            self.wake(flow);
        }
    }
}
