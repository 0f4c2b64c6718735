//! Which core is each edge's home, and whether the edge is connected. Every core knows this of every edge.
//!
//! An edge's presence is the one renewal that covers all of its leases: its listings last while it is connected, and
//! for its maximum disconnection interval afterwards.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_model::timers::Timers;
use serde::{Deserialize, Serialize};

use crate::ring::Ring;

/// How long a core's listings last after it becomes unreachable.
pub(crate) const CORE_ABSENCE: Duration = Duration::from_secs(24 * 60 * 60);

/// A core's statement about an edge. Of two statements, the one with the higher [`rank`](Presence::rank) wins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Presence {
    edge: ProviderName,
    home: ProviderName,
    /// Rises each time that the edge connects, so that the latest home wins.
    term: u64,
    online: bool,
    /// Tells two running copies of one edge apart.
    instance: u64,
    max_disconnect: Duration,
    /// The edge's listings have expired, and a root may not adopt them from another root.
    expired: bool,
}

impl Presence {
    fn rank(&self) -> (u64, &ProviderName, bool, bool) {
        (self.term, &self.home, !self.online, self.expired)
    }

    pub(crate) fn edge(&self) -> &ProviderName {
        &self.edge
    }

    pub(crate) fn home(&self) -> &ProviderName {
        &self.home
    }

    pub(crate) fn is_expired(&self) -> bool {
        self.expired
    }
}

/// What to do about a presence that came from another core, or from the disk.
#[derive(Debug)]
pub(crate) enum Reaction {
    /// We know a later one.
    Ignore,
    Record(Presence),
    /// The edge is linked here, but has since connected to another core. Close our link, and record this.
    Evict(Presence),
    /// The edge is linked here, and we had announced that without knowing of an older statement with a higher term.
    /// Announce this one, and publish the edge's listings again.
    Reassert(Presence),
    /// The statement is our own from before a restart, and the edge is not linked here. Announce this one.
    Retract(Presence),
}

/// A method that returns a [`Presence`] does not store it. The caller does, with [`insert`](Presences::insert).
pub(crate) struct Presences {
    me: ProviderName,
    by_edge: BTreeMap<ProviderName, Presence>,
    /// When the listings of each unreachable owner expire. An owner may be a core too.
    expiry: Timers<ProviderName>,
}

impl Presences {
    pub(crate) fn new(me: ProviderName) -> Presences {
        Presences { me, by_edge: BTreeMap::new(), expiry: Timers::default() }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Presence> {
        self.by_edge.values()
    }

    pub(crate) fn get(&self, edge: &ProviderName) -> Option<&Presence> {
        self.by_edge.get(edge)
    }

    pub(crate) fn max_disconnect_of(&self, edge: &ProviderName) -> Option<Duration> {
        self.get(edge).map(|presence| presence.max_disconnect)
    }

    pub(crate) fn home_of_duplicate(&self, edge: &ProviderName, instance: u64, ring: &Ring) -> Option<&ProviderName> {
        let other = self.get(edge).filter(|presence| presence.instance != instance && presence.home != self.me)?;
        self.reaches(edge, ring).then_some(&other.home)
    }

    /// Whether `owner` is a reachable core, or an edge that is connected to one.
    pub(crate) fn reaches(&self, owner: &ProviderName, ring: &Ring) -> bool {
        ring.contains(owner) || self.get(owner).is_some_and(|presence| presence.online && ring.contains(&presence.home))
    }

    /// The presence of an edge that has just connected here.
    pub(crate) fn connected(&self, edge: &ProviderName, instance: u64, max_disconnect: Duration) -> Presence {
        let term = self.get(edge).map_or(0, |presence| presence.term.saturating_add(1));
        let home = self.me.clone();
        Presence { edge: edge.clone(), home, term, online: true, instance, max_disconnect, expired: false }
    }

    /// The presence of an edge whose link to us is lost, unless it has another home already.
    pub(crate) fn disconnected(&self, edge: &ProviderName) -> Option<Presence> {
        let own = self.get(edge).filter(|presence| presence.home == self.me)?;
        Some(Presence { online: false, ..own.clone() })
    }

    /// The presence of an edge whose time is up. An edge that is online, and only unreachable from here, keeps its own.
    pub(crate) fn timed_out(&self, edge: &ProviderName) -> Option<Presence> {
        self.revoked(edge).filter(|_| self.get(edge).is_some_and(|presence| !presence.online))
    }

    /// The presence of an edge that is no longer a member, unless it has expired already.
    pub(crate) fn revoked(&self, edge: &ProviderName) -> Option<Presence> {
        let known = self.get(edge).filter(|presence| !presence.expired)?;
        Some(Presence { online: false, expired: true, ..known.clone() })
    }

    /// The statements that beat those in which `sender` says that it is an edge's home. The sender may have missed
    /// them, and the core that made them may be gone.
    pub(crate) fn corrections(&self, sender: &ProviderName, received: &[Presence]) -> Vec<Presence> {
        let own = received.iter().filter(|presence| presence.online && presence.home == *sender);
        own.filter_map(|theirs| self.get(&theirs.edge).filter(|ours| ours.rank() > theirs.rank())).cloned().collect()
    }

    /// The third core that must see `received`, because that statement wrongly beats its own that the edge is connected
    /// there. That core may never be linked to the sender, and has to reassert its statement.
    pub(crate) fn overruled_home(
        &self,
        sender: &ProviderName,
        received: &Presence,
        ring: &Ring,
    ) -> Option<&ProviderName> {
        let known = self.get(&received.edge)?;
        let is_overruled = known.online && !received.online && known.rank() < received.rank();
        let is_third_core = known.home != *sender && known.home != self.me && ring.contains(&known.home);
        (is_overruled && is_third_core).then_some(&known.home)
    }

    pub(crate) fn react(&self, received: Presence, is_linked_here: bool, ring: &Ring) -> Reaction {
        let known = self.get(&received.edge);
        if known.is_some_and(|known| known.rank() >= received.rank()) {
            return Reaction::Ignore;
        }
        let is_online_elsewhere = received.online && received.home != self.me && ring.contains(&received.home);
        match known.filter(|_| is_linked_here) {
            Some(_) if is_online_elsewhere => Reaction::Evict(received),
            Some(own) => Reaction::Reassert(Presence { term: received.term.saturating_add(1), ..own.clone() }),
            None if received.online && received.home == self.me => {
                Reaction::Retract(Presence { online: false, ..received })
            }
            None => Reaction::Record(received),
        }
    }

    /// Stores a presence, and restarts the edge's expiry timer.
    pub(crate) fn insert(&mut self, presence: Presence, ring: &Ring, now: Time) {
        let edge = presence.edge.clone();
        self.by_edge.insert(edge.clone(), presence);
        self.expiry.cancel(&edge);
        self.update_expiry(&edge, ring, now);
    }

    /// Starts the expiry timer of an owner that is unreachable, unless it is running. Stops it otherwise.
    pub(crate) fn update_expiry(&mut self, owner: &ProviderName, ring: &Ring, now: Time) {
        if self.reaches(owner, ring) {
            self.expiry.cancel(owner);
        } else {
            self.expiry.schedule_by(owner, now + self.max_disconnect_of(owner).unwrap_or(CORE_ABSENCE));
        }
    }

    pub(crate) fn cancel_expiry(&mut self, owner: &ProviderName) {
        self.expiry.cancel(owner);
    }

    pub(crate) fn take_expired(&mut self, now: Time) -> Vec<ProviderName> {
        self.expiry.take_due(now)
    }

    pub(crate) fn deadline(&self) -> Time {
        self.expiry.deadline()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{name, ring, second};

    const MINUTE: Duration = Duration::from_secs(60);

    fn with_edge(ring: &Ring) -> Presences {
        let mut presences = Presences::new(name("a"));
        presences.insert(presences.connected(&name("edge"), 1, MINUTE), ring, Time::ZERO);
        presences
    }

    #[test]
    fn a_linked_edge_is_given_up_only_to_a_reachable_core_with_a_later_statement() {
        let presences = with_edge(&ring(&["a"]));
        let at_b = Presence { home: name("b"), ..presences.connected(&name("edge"), 1, MINUTE) };

        assert!(matches!(presences.react(at_b.clone(), true, &ring(&["a", "b"])), Reaction::Evict(_)));
        let Reaction::Reassert(own) = presences.react(at_b.clone(), true, &ring(&["a"])) else { panic!("not kept") };
        assert!(own.home == name("a") && own.rank() > at_b.rank());
    }

    #[test]
    fn an_edge_expires_once_it_has_been_away_for_as_long_as_it_said() {
        let ring = ring(&["a"]);
        let mut presences = with_edge(&ring);
        assert_eq!(presences.deadline(), Time::NEVER);
        assert!(presences.timed_out(&name("edge")).is_none());

        presences.insert(presences.disconnected(&name("edge")).unwrap(), &ring, second(10));
        assert!(presences.take_expired(second(69)).is_empty());
        assert_eq!(presences.take_expired(second(70)), [name("edge")]);
        assert!(presences.timed_out(&name("edge")).unwrap().is_expired());
    }
}
