//! What a core has to send. A message to the core itself is queued, so that no part of it calls back into another.

use std::collections::VecDeque;

use hourglass_model::ProviderName;

use crate::Event;
use crate::message::{Body, Message};

pub(crate) struct Outbox {
    me: ProviderName,
    /// Messages between this core as an agent and this core as a root.
    loopback: VecDeque<Body>,
    /// Answers to this provider's own queries.
    own_answers: VecDeque<Body>,
    events: Vec<Event>,
}

impl Outbox {
    pub(crate) fn new(me: ProviderName) -> Outbox {
        Outbox { me, loopback: VecDeque::new(), own_answers: VecDeque::new(), events: Vec::new() }
    }

    pub(crate) fn send_to_core(&mut self, core: &ProviderName, body: Body) {
        if *core == self.me { self.loopback.push_back(body) } else { self.send(core, body) }
    }

    pub(crate) fn send_to_client(&mut self, client: &ProviderName, body: Body) {
        if *client == self.me { self.own_answers.push_back(body) } else { self.send(client, body) }
    }

    fn send(&mut self, to: &ProviderName, body: Body) {
        self.events.push(Event::Send { to: to.clone(), message: Message(body) });
    }

    pub(crate) fn push(&mut self, event: Event) {
        self.events.push(event);
    }

    pub(crate) fn pop_loopback(&mut self) -> Option<Body> {
        self.loopback.pop_front()
    }

    pub(crate) fn pop_own_answer(&mut self) -> Option<Body> {
        self.own_answers.pop_front()
    }

    pub(crate) fn take_events(&mut self) -> impl Iterator<Item = Event> {
        self.events.drain(..)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.loopback.is_empty() && self.own_answers.is_empty() && self.events.is_empty()
    }
}
