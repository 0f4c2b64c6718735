//! Where each edge is at home, and whether it is there now. Every core knows this of every edge.
//!
//! An edge's presence is the one renewal that covers all of its leases: its listings last while it is there, and for
//! its maximum disconnection interval after.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_model::{ProviderName, codec};
use serde::{Deserialize, Serialize};

use crate::Event;
use crate::agent::Ward;
use crate::core::Core;
use crate::message::Body;
use crate::ring::Ring;
use crate::root::Kept;

/// How long a core's listings outlast it.
pub(crate) const CORE_ABSENCE: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Presence {
    edge: ProviderName,
    home: ProviderName,
    /// Rises with each arrival, so that the latest claim wins.
    term: u64,
    online: bool,
    /// Tells two running copies of one edge apart.
    instance: u64,
    max_disconnect: Duration,
    /// Its listings have expired, and may not be adopted back.
    pub(crate) expired: bool,
}

impl Presence {
    fn rank(&self) -> (u64, &ProviderName, bool, bool) {
        (self.term, &self.home, !self.online, self.expired)
    }
}

impl Core {
    /// The core that an edge is linked to, or last was.
    pub fn home_of(&self, edge: &ProviderName) -> Option<&ProviderName> {
        self.presences.get(edge).map(|presence| &presence.home)
    }

    pub fn max_disconnect_of(&self, edge: &ProviderName) -> Option<Duration> {
        self.presences.get(edge).map(|presence| presence.max_disconnect)
    }

    /// The core at which another running copy of this edge is at home right now.
    pub fn home_of_twin(&self, edge: &ProviderName, instance: u64) -> Option<&ProviderName> {
        let twin =
            self.presences.get(edge).filter(|presence| presence.instance != instance && presence.home != self.me);
        twin.filter(|_| self.reaches(edge)).map(|presence| &presence.home)
    }

    pub(crate) fn reaches(&self, owner: &ProviderName) -> bool {
        let at_home = |presence: &Presence| presence.online && self.ring.contains(&presence.home);
        self.ring.contains(owner) || self.presences.get(owner).is_some_and(at_home)
    }

    pub(crate) fn speaks_for(&self, core: &ProviderName, owner: &ProviderName) -> bool {
        core == owner || self.home_of(owner) == Some(core)
    }

    pub fn on_edge_up(&mut self, edge: &ProviderName, instance: u64, max_disconnect: Duration) {
        self.wards.insert(edge.clone(), Ward::default());
        let term = self.presences.get(edge).map_or(0, |presence| presence.term.saturating_add(1));
        let home = self.me.clone();
        self.claim(Presence { edge: edge.clone(), home, term, online: true, instance, max_disconnect, expired: false });
    }

    pub fn on_edge_down(&mut self, edge: &ProviderName) {
        self.release_ward(edge);
        if let Some(presence) = self.presences.get(edge).filter(|presence| presence.home == self.me) {
            self.claim(Presence { online: false, ..presence.clone() });
        }
    }

    fn claim(&mut self, presence: Presence) {
        for core in self.ring.cores().filter(|core| **core != self.me).cloned().collect::<Vec<_>>() {
            self.tell_core(&core, Body::Presence(vec![presence.clone()]));
        }
        self.record(presence);
    }

    /// Tells a core that has come within reach of every edge, since their own homes may be gone.
    pub(crate) fn introduce_edges(&mut self, core: &ProviderName) {
        self.tell_core(core, Body::Presence(self.presences.values().cloned().collect()));
    }

    /// A core that claims an edge may have missed a later claim, whose maker may be gone. So it is told of that one.
    pub(crate) fn on_presences(&mut self, from: &ProviderName, presences: Vec<Presence>) {
        let claims = presences.iter().filter(|heard| heard.online && heard.home == *from);
        let later = claims.filter_map(|heard| self.presences.get(&heard.edge).filter(|it| it.rank() > heard.rank()));
        let later = Vec::from_iter(later.cloned());
        if !later.is_empty() {
            self.tell_core(from, Body::Presence(later));
        }
        for heard in presences {
            // The edge's present home may never meet the sender, and must outbid it.
            let is_outbid = |known: &&Presence| known.online && !heard.online && known.rank() < heard.rank();
            let home = self.presences.get(&heard.edge).filter(is_outbid).map(|known| known.home.clone());
            if let Some(home) = home.filter(|home| home != from && *home != self.me && self.ring.contains(home)) {
                self.tell_core(&home, Body::Presence(vec![heard.clone()]));
            }
            self.on_presence(heard);
        }
    }

    pub(crate) fn on_presence(&mut self, heard: Presence) {
        let known = self.presences.get(&heard.edge);
        if known.is_some_and(|known| known.rank() >= heard.rank()) {
            return;
        }
        let linked_here = known.filter(|_| self.wards.contains_key(&heard.edge));
        let claimed_elsewhere = heard.online && heard.home != self.me && self.ring.contains(&heard.home);
        match linked_here {
            // We claimed it without knowing of an older claim with a higher term.
            Some(own) if !claimed_elsewhere => {
                self.claim(Presence { term: heard.term.saturating_add(1), ..own.clone() });
                self.move_listings_of(&heard.edge, &Ring::default());
            }
            Some(_) => {
                self.events.push(Event::Evict(heard.edge.clone()));
                self.record(heard);
            }
            // It is our own word, from before a restart.
            None if heard.online && heard.home == self.me => self.claim(Presence { online: false, ..heard }),
            None => self.record(heard),
        }
    }

    fn record(&mut self, presence: Presence) {
        let (edge, expired) = (presence.edge.clone(), presence.expired);
        let value = codec::encode(&Kept::Presence(presence.clone()));
        self.events
            .extend([Event::Share { key: edge.as_str().into(), value: Some(value) }, Event::HomeChanged(edge.clone())]);
        if presence.home != self.me {
            self.end_vigils(&edge);
        }
        self.presences.insert(edge.clone(), presence);
        self.absences.cancel(&edge);
        self.note_reach(&edge);
        self.note_attendance(&edge);
        if expired {
            self.keep_only(&edge, &BTreeSet::new());
        } else if self.reaches(&edge) {
            self.report_return(&edge);
        }
    }

    /// Starts or stops the clock on an owner's absence.
    pub(crate) fn note_reach(&mut self, owner: &ProviderName) {
        if self.reaches(owner) {
            self.absences.cancel(owner);
        } else {
            self.absences.ring_by(owner, self.now + self.max_disconnect_of(owner).unwrap_or(CORE_ABSENCE));
        }
    }

    pub(crate) fn expire(&mut self, owner: &ProviderName) {
        if self.reaches(owner) {
            return;
        }
        self.keep_only(owner, &BTreeSet::new());
        // An edge that is only out of our own reach may well be at home elsewhere.
        if let Some(presence) = self.presences.get(owner).filter(|presence| !presence.online && !presence.expired) {
            self.record(Presence { expired: true, ..presence.clone() });
        }
    }

    /// Drops all that is known of a provider that is no longer a member.
    pub fn forget(&mut self, provider: &ProviderName) {
        self.keep_only(provider, &BTreeSet::new());
        self.absences.cancel(provider);
        self.end_vigils(provider);
        if let Some(presence) = self.presences.get(provider).filter(|presence| !presence.expired) {
            self.record(Presence { online: false, expired: true, ..presence.clone() });
        }
    }
}
