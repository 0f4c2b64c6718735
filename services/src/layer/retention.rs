//! What time does to a service: its lease lapses, its items expire, and at last it is forgotten.
//!
//! All of it goes by running time, and none of it touches an item that a live circuit is still owed.

use std::ops::Range;
use std::time::Duration;

use hourglass_hcdl::ServiceName;

use super::parts::DORMANCY;
use super::room::Tier;
use super::{Event, Peer, Service, ServiceLayer};
use crate::time::Time;

/// For announcements to reach the roots, and for the circuits that watch there to open their flows.
const TIME_TO_BE_ASKED: Duration = Duration::from_secs(3);
const ROLL_INTERVALS: Range<Duration> = Duration::from_millis(500)..Duration::from_secs(600);

impl ServiceLayer {
    fn retain_of(&self, service: &Service) -> Duration {
        service.record.retain.unwrap_or(self.policy.retain)
    }

    /// Call after appending to a service's log.
    pub(super) fn note_growth(&mut self, name: &ServiceName) {
        if let Some(service) = self.services.get_mut(name) {
            service.grew_at = self.now.time;
            self.service_timers.ring_by(name, self.now.time + service.record.retain.unwrap_or(self.policy.retain));
        }
    }

    /// Call when a service's flows have had more of its log. Nobody can replay a waypoint, so it keeps nothing after that.
    pub(super) fn note_delivery(&mut self, name: &ServiceName) {
        if let Some(service) =
            self.services.get(name).filter(|service| service.record.waypoint && !service.record.is_image)
        {
            let feeds = service.feeds().filter_map(|flow| self.feeds.get(flow));
            let delivered = feeds.map(|feed| feed.progress.delivered.position.max(feed.progress.floor)).min();
            self.storage.trim(service.record.log, delivered.unwrap_or(0));
        }
    }

    pub(super) fn tend_service(&mut self, name: &ServiceName) {
        let now = self.now.time;
        if self.services.get(name).is_some_and(|service| !service.has_ended() && service.record.lease.expires() <= now)
        {
            tracing::info!(service = %name, "a service's lease lapsed");
            self.end_service(name);
        }
        let respite = self.respite();
        self.expire_items(name, respite);

        let Some(service) = self.services.get(name).filter(|service| !service.record.is_image) else { return };
        let (log, retain) = (service.record.log, self.retain_of(service));
        let is_empty = self.storage.base(log) == self.storage.head(log);
        let next = match service.record.ended {
            Some(ended) if ended + retain + respite <= now && is_empty && self.is_done_with(service) => {
                if self.storage.head(log) == 0 || self.heard_through >= Some(ended) || ended + retain + DORMANCY <= now
                {
                    return self.remove_service(name);
                }
                if self
                    .services
                    .get_mut(name)
                    .is_some_and(|service| !std::mem::replace(&mut service.record.is_overdue, true))
                {
                    self.save_service(name);
                    self.events.push_back(Event::ServiceChanged(name.clone()));
                }
                self.retire_feeds(name, |spec| spec.is_sole);
                // A member may stay away for days, and the link may be metered.
                let interval = (now.since(ended + retain) / 4).clamp(ROLL_INTERVALS.start, ROLL_INTERVALS.end);
                if self.roll_called + interval <= now {
                    self.roll_called = now;
                    self.events.push_back(Event::CallRoll);
                }
                ended
            }
            Some(ended) => ended + retain,
            None => service.record.lease.expires(),
        };
        // What is overdue is waiting for a circuit. Items expire in sweeps too, not each at its own moment.
        let sweep = now + (retain / 64).clamp(Duration::from_millis(250), Duration::from_secs(60));
        self.service_timers.ring_by(name, if next > now { next } else { sweep });
        if let Some(oldest) = self.storage.oldest(log) {
            self.service_timers.ring_by(name, (oldest.accepted + retain).max(sweep));
        }
    }

    /// This long ago, every member had heard of the services that there were.
    pub fn on_roll(&mut self, age: Duration) {
        if self.now.time.since(Time::ZERO) >= age {
            self.heard_through = self.heard_through.max(Some(self.now.time - age));
        }
    }

    /// An edge that is cut off cannot know which circuits have come meanwhile. It keeps everything for the grace period
    /// longer, unless it needs the room, until it has been linked for long enough to be asked.
    fn respite(&self) -> Duration {
        let has_been_asked =
            |(name, peer): (_, &Peer)| name != &self.me && self.now.time.since(peer.linked_since) >= TIME_TO_BE_ASKED;
        if self.policy.relays || self.peers.iter().any(has_been_asked) { Duration::ZERO } else { self.policy.grace }
    }

    pub(super) fn expire_items(&mut self, name: &ServiceName, respite: Duration) {
        // After a move, the next provider may be away for any time before it asks the new host for a stage's output.
        let is_unasked = |it: &Service| it.record.waypoint && it.feeds().next().is_none();
        let Some(service) = self.services.get(name).filter(|it| !it.record.is_image && !is_unasked(it)) else { return };
        let (log, cutoff) = (service.record.log, self.now.time - self.retain_of(service) - respite);
        let owed = self.first_owed(service, Tier::Delivered);
        let expired = self.storage.seek(log, &|stamp| stamp.accepted > cutoff).min(owed);
        if expired > self.storage.base(log) {
            self.catch_up(name);
            self.save_feeds();
            self.storage.trim(log, expired);
            self.receipts.room_was_made();
        }
        let base = self.storage.base(log);
        if self.services.get_mut(name).is_some_and(|service| service.forget_eras(base)) {
            self.save_service(name);
            self.events.push_back(Event::ServiceChanged(name.clone()));
        }
    }

    /// Every flow is here to be told, and has had all that it will get. One that is away would take a missing service
    /// for a wiped one. An operator stays for as long as it is on a circuit.
    fn is_done_with(&self, service: &Service) -> bool {
        let head = self.storage.head(service.record.log);
        let has_all = |flow| {
            self.taps.get(flow).is_some_and(|tap| tap.ended)
                && self
                    .feeds
                    .get(flow)
                    .is_some_and(|feed| feed.progress.delivered.position >= head && feed.spec.is_from_producer())
        };
        service.intakes.is_empty() && service.feeds().all(has_all)
    }
}
