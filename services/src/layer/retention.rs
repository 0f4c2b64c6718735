//! What time does to a service: its lease lapses, its items expire, and at last it is forgotten.
//!
//! All of it goes by running time, and none of it touches an item that a live circuit is still owed.

use std::ops::Range;
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, FlowId, ProviderName, ServiceName};

use super::parts::{DORMANCY, ManagerSetback};
use super::room::Tier;
use super::service::Orphaned;
use super::{Event, Peer, Service, ServiceLayer};
use crate::flow::{Begin, FlowSpec, Stop};

/// For announcements to reach the roots, and for the circuits that watch there to open their flows.
const TIME_TO_BE_ASKED: Duration = Duration::from_secs(3);
/// For a restored manager to make sure of its plans, and for the circuits in its backup to open their flows.
const TIME_TO_RECOVER: Duration = Duration::from_secs(120);
const ROLL_INTERVALS: Range<Duration> = Duration::from_millis(500)..Duration::from_secs(600);

impl ServiceLayer {
    pub(super) fn retain_of(&self, service: &Service) -> Duration {
        service.record.retain.unwrap_or(self.policy.retain)
    }

    /// Call after appending to a service's log.
    pub(super) fn note_growth(&mut self, name: &ServiceName) {
        if let Some(service) = self.services.get_mut(name) {
            service.grew_at = self.now.time;
            self.service_timers.ring_by(name, self.now.time + service.record.retain.unwrap_or(self.policy.retain));
        }
    }

    /// Call when a service's flows have had more of its log, and their feeds are saved. Nobody can replay a waypoint, so it keeps nothing after that.
    pub(super) fn note_delivery(&mut self, name: &ServiceName) {
        // The stage that took the items may be a copy that has since moved, and the real one may yet ask for them.
        if self.has_lately_gone_back() {
            return;
        }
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
        if self.services.contains_key(name) {
            self.release_revoked_holds(name);
        }
        self.expire_items(name, false);

        let Some(service) = self.services.get(name).filter(|service| !service.record.is_image) else { return };
        let (log, retain) = (service.record.log, self.retain_of(service));
        let is_empty = self.storage.base(log) == self.storage.head(log);
        let next = match service.record.ended {
            Some(ended) if ended + retain + respite <= now && is_empty && self.is_done_with(service) => {
                // Until its items expired, a member that was cut off could make a circuit that is owed them.
                let is_heard_of = self.heard_through >= Some(ended + retain);
                // A crash may have taken the feed of a flow that had begun, which would then find its source missing.
                let is_unused = self.storage.head(log) == 0 && service.born() >= self.started;
                if is_unused || is_heard_of || ended + retain + DORMANCY <= now {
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

    /// Call if this provider's name had an earlier grant.
    pub fn note_replacing_member(&mut self) {
        self.setbacks.note_replacing_member();
    }

    /// Whether this provider took an earlier member's name within the grace period.
    pub fn has_lately_replaced_member(&self) -> bool {
        self.setbacks.has_replaced_within(self.policy.grace, self.now.time)
    }

    /// This long ago, every member had heard of the services that there were.
    pub fn on_roll(&mut self, age: Duration) {
        if self.now.time.since(Time::ZERO) >= age {
            self.heard_through = self.heard_through.max(Some(self.now.time - age));
        }
    }

    /// An edge that is cut off cannot know which circuits have come meanwhile. It keeps everything for the grace period
    /// longer, unless it needs the room, until it has been linked for long enough to be asked. So does a provider that
    /// has gone back or taken a member's place, since circuits that it does not know may be owed its items.
    fn respite(&self) -> Duration {
        let is_cut_off = !self.policy.relays && self.linked_peers().next().is_none();
        let has_had_setback = self.setbacks.has_any_within(self.policy.grace, self.now.time);
        if is_cut_off || has_had_setback { self.policy.grace } else { Duration::ZERO }
    }

    pub fn has_lately_gone_back(&self) -> bool {
        self.setbacks.has_gone_back_within(self.policy.grace, self.now.time)
    }

    /// Those that have been linked for long enough to have opened their flows.
    fn linked_peers(&self) -> impl Iterator<Item = &ProviderName> {
        let has_asked = |peer: &Peer| self.now.time.since(peer.linked_since) >= TIME_TO_BE_ASKED;
        self.peers.iter().filter(move |(name, peer)| **name != self.me && has_asked(peer)).map(|(name, _)| name)
    }

    /// Whether no circuit reads the service, though this provider has been in touch with the network for long enough to know.
    pub(super) fn is_known_to_be_unread(&self, service: &Service) -> bool {
        let listed_since = service.record.born.accepted.max(self.started);
        let is_in_touch = || match self.policy.relays {
            true => self.contact.other_cores().all(|core| self.linked_peers().any(|peer| peer == core)),
            false => self.linked_peers().next().is_some(),
        };
        service.feeds().next().is_none()
            && service.awaited_by_successor(self.now.time).is_none()
            && !service.progress.vanished_flows.awaits_return()
            && self.now.time.since(listed_since) >= TIME_TO_BE_ASKED
            && is_in_touch()
    }

    /// Keeps what a feed has not had delivered for the grace period, since its circuit has vanished and may be made again.
    pub(super) fn keep_for_successor(&mut self, flow: FlowId, setback: Option<ManagerSetback>) {
        let feed = &self.feeds[&flow];
        let name = feed.spec.source.service.clone();
        let is_lossless = feed.spec.is_from_producer() && feed.spec.is_buffered();
        let Some(service) = self.services.get_mut(&name).filter(|_| is_lossless) else { return };
        let (log, now, until) = (service.record.log, self.now.time, self.now.time + self.policy.grace);
        let undelivered =
            feed.owed_from(feed.progress.delivered.position).filter(|from| *from < self.storage.head(log));
        let (from, awaited_until) = match setback {
            None => (undelivered, None),
            Some(ManagerSetback::Replaced) => (undelivered, Some(until)),
            // The latest that were delivered have gone too, with the circuit's stages or its consumer's lines.
            Some(ManagerSetback::WentBack) => {
                let latest = self.storage.position_keeping(log, self.policy.buffer_limit / 4);
                let from = feed.progress.delivered.position.min(latest).max(feed.progress.start);
                (feed.owed_from(from), Some(now + TIME_TO_RECOVER))
            }
        };
        let (Some(from), earlier) = (from, service.orphaned(now)) else { return };
        service.progress.orphaned = Some(Orphaned {
            from: earlier.map_or(from, |earlier| earlier.from.min(from)),
            until,
            awaited_until: awaited_until.max(earlier.and_then(|earlier| earlier.awaited_until)),
        });
        self.save_service_progress(&name);
    }

    /// Notes how far a named circuit got, whose manager was replaced or revoked.
    pub(super) fn remember_predecessor(&mut self, flow: FlowId) {
        let (feed, now) = (&self.feeds[&flow], self.now.time);
        let (name, from) = (feed.spec.source.service.clone(), feed.owed_from(feed.progress.delivered.position));
        if let Some((service, from)) = self.services.get_mut(&name).zip(from).filter(|_| is_standing(&feed.spec)) {
            service.progress.predecessors.add(&feed.spec.owner, from, now + self.policy.grace, now);
            self.save_service_progress(&name);
        }
    }

    /// Call when a flow opens. If it takes the place of an earlier circuit of the same manager and name, gives the first
    /// position that was still owed to that. A query takes none over, since its windows begin when it is made.
    pub(super) fn succeed_predecessor(&mut self, spec: &FlowSpec) -> Option<u64> {
        if !is_standing(spec) {
            return None;
        }
        let predecessors = &mut self.services.get_mut(&spec.source.service)?.progress.predecessors;
        let from = predecessors.hand_to(spec.id.circuit, &spec.owner, self.now.time)?;
        self.save_service_progress(&spec.source.service);
        Some(from).filter(|_| spec.begin == Begin::Creation && spec.digest.is_none())
    }

    /// Call when a new lossless flow begins at `position`. If it is owed the orphaned items, it keeps them from now on.
    pub(super) fn hand_to_successor(&mut self, name: &ServiceName, position: u64) {
        let service = self.services.get_mut(name).expect("a flow is opened only on a service that exists");
        if let Some(orphaned) = service.progress.orphaned.as_mut().filter(|orphaned| position <= orphaned.from) {
            orphaned.awaited_until = None;
            self.save_service_progress(name);
        }
    }

    /// With `needs_room`, items that are kept past their retention only as a precaution go too.
    pub(super) fn expire_items(&mut self, name: &ServiceName, needs_room: bool) {
        // The next provider may be away for any time before it asks for the output of a stage that is new here.
        let awaits_reader = |circuit: &CircuitId| self.tenant(*circuit, name).is_some_and(|it| it.record.awaits_reader);
        let is_unasked = |it: &Service| match it.record.waypoint {
            true => it.feeds().next().is_none(),
            false => it.tenants.iter().any(awaits_reader),
        };
        if self.services.get(name).is_none_or(|it| it.record.is_image || is_unasked(it)) {
            return;
        }
        let service = &self.services[name];
        let now = self.now.time;
        let (respite, tier, orphaned) = match needs_room {
            true => (Duration::ZERO, Tier::Expendable, service.awaited_by_successor(now)),
            false => (self.respite(), Tier::Delivered, service.orphaned(now).map(|orphaned| orphaned.from)),
        };
        let (log, cutoff) = (service.record.log, now - self.retain_of(service) - respite);
        let held = orphaned.into_iter().chain(service.progress.vanished_flows.first_held());
        let owed = held.fold(self.first_owed(service, tier), u64::min);
        let delivered = if needs_room { self.first_owed(service, Tier::Delivered) } else { owed };
        let expired = self.storage.seek(log, &|stamp| stamp.accepted > cutoff).min(owed);
        if expired > self.storage.base(log) {
            self.catch_up(name);
            self.save_feeds();
            self.storage.trim(log, expired);
            if expired > delivered {
                self.note_shed(name, expired);
            }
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

/// Whether the flow brings a producer's items, without loss or end, to a circuit that has a name.
fn is_standing(spec: &FlowSpec) -> bool {
    spec.owner.name.is_some() && spec.is_from_producer() && spec.is_buffered() && spec.stop == Stop::Never
}
