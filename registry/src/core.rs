//! What a core does for the whole registry. Its jobs are in `agent`, `root`, `presence`, `roll` and `vigil`.

use std::collections::{BTreeMap, VecDeque};

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_model::timers::Timers;

use crate::Event;
use crate::agent::{Ask, Ward};
use crate::message::{AskKey, Body, Message};
use crate::presence::Presence;
use crate::ring::Ring;
use crate::roll::Attendance;
use crate::shelf::Shelf;
use crate::watches::Watches;

pub struct Core {
    pub(crate) me: ProviderName,
    pub(crate) now: Time,
    pub(crate) started: Time,
    pub(crate) ring: Ring,
    /// How many cores are members, within reach or not.
    pub(crate) core_count: usize,

    /// The providers that this core is agent for: itself, and the edges that are linked to it.
    pub(crate) wards: BTreeMap<ProviderName, Ward>,
    pub(crate) asks: BTreeMap<AskKey, Ask>,

    pub(crate) share: Shelf,
    /// By the agent that left each.
    pub(crate) watches: Watches<(ProviderName, AskKey)>,

    pub(crate) presences: BTreeMap<ProviderName, Presence>,
    /// When the listings of each owner that is out of reach expire.
    pub(crate) absences: Timers<ProviderName>,
    pub(crate) attendances: BTreeMap<ProviderName, Attendance>,

    loopback: VecDeque<Body>,
    own_answers: VecDeque<Body>,
    pub(crate) events: Vec<Event>,
}

impl Core {
    pub(crate) fn new(me: ProviderName, key: [u8; 32], now: Time) -> Core {
        let mut ring = Ring::default();
        ring.insert(me.clone(), key);
        Core {
            wards: BTreeMap::from([(me.clone(), Ward::default())]),
            me,
            now,
            started: now,
            ring,
            core_count: 1,
            asks: BTreeMap::new(),
            share: Shelf::default(),
            watches: Watches::default(),
            presences: BTreeMap::new(),
            absences: Timers::default(),
            attendances: BTreeMap::new(),
            loopback: VecDeque::new(),
            own_answers: VecDeque::new(),
            events: Vec::new(),
        }
    }

    pub fn set_clock(&mut self, now: Time) {
        self.now = now;
    }

    /// How many cores the network has, this one included.
    pub fn set_core_count(&mut self, count: usize) {
        self.core_count = count;
    }

    pub fn reaches_every_core(&self) -> bool {
        self.ring.cores().len() >= self.core_count
    }

    pub fn on_core_up(&mut self, core: &ProviderName, key: [u8; 32]) {
        let before = self.ring.clone();
        self.ring.insert(core.clone(), key);
        self.introduce_edges(core);
        self.on_ring_changed(&before);
        self.report_return(core);
        let edges = self.presences.keys().filter(|edge| self.home_of(edge) == Some(core) && self.reaches(edge));
        Vec::from_iter(edges.cloned()).iter().for_each(|edge| self.report_return(edge));
    }

    pub fn on_core_down(&mut self, core: &ProviderName) {
        let before = self.ring.clone();
        self.ring.remove(core);
        self.forget_watches_from(core);
        self.on_ring_changed(&before);
    }

    fn on_ring_changed(&mut self, before: &Ring) {
        self.move_listings(before);
        self.move_asks();
        for member in self.attendances.keys().chain(self.ring.cores()).cloned().collect::<Vec<_>>() {
            self.note_attendance(&member);
        }
        for owner in self.share.owners().cloned().collect::<Vec<_>>() {
            self.note_reach(&owner);
            self.hand_over(&owner);
        }
    }

    pub(crate) fn on_message(&mut self, from: &ProviderName, body: Body) {
        if self.ring.contains(from) { self.on_core_message(from, body) } else { self.on_ward_message(from, body) }
    }

    fn on_core_message(&mut self, from: &ProviderName, body: Body) {
        match body {
            Body::Publish { owner, put, remove } if self.speaks_for(from, &owner) => {
                self.on_publish(&owner, put, &remove)
            }
            Body::Keep { owner, services } if self.speaks_for(from, &owner) => self.keep_only(&owner, &services),
            Body::Publish { .. } | Body::Keep { .. } => {}
            Body::Adopt { owner, listings } => self.on_adopt(&owner, listings),
            Body::Presence(presences) => self.on_presences(from, presences),
            Body::Ask { key, query, watch } => self.answer(from, key, query, watch),
            Body::Cancel { key } => {
                self.watches.remove(&(from.clone(), key));
            }
            Body::Answer { key, found, whole } => self.on_root_answer(from, key, found, whole.is_some()),
        }
    }

    pub(crate) fn tell_core(&mut self, core: &ProviderName, body: Body) {
        if *core == self.me { self.loopback.push_back(body) } else { self.send(core, body) }
    }

    pub(crate) fn tell_ward(&mut self, ward: &ProviderName, body: Body) {
        if *ward == self.me { self.own_answers.push_back(body) } else { self.send(ward, body) }
    }

    fn send(&mut self, to: &ProviderName, body: Body) {
        self.events.push(Event::Send { to: to.clone(), message: Message(body) });
    }

    pub(crate) fn run(&mut self, now: Time, events: &mut VecDeque<Event>) {
        self.now = now;
        for owner in self.absences.take_due(now) {
            self.expire(&owner);
        }
        let me = self.me.clone();
        while let Some(body) = self.loopback.pop_front() {
            self.on_core_message(&me, body);
        }
        events.extend(self.events.drain(..));
    }

    pub(crate) fn take_own_answer(&mut self) -> Option<Body> {
        self.own_answers.pop_front()
    }

    pub(crate) fn deadline(&self) -> Time {
        let idle = self.loopback.is_empty() && self.own_answers.is_empty() && self.events.is_empty();
        if idle { self.absences.deadline() } else { Time::ZERO }
    }
}
