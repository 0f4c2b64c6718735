//! Fixtures for the unit tests.

use std::sync::Arc;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_services::layer::{Description, Offer};

use crate::message::{Body, Message};
use crate::outbox::Outbox;
use crate::ring::Ring;
use crate::{Event, Found, Listing};

pub(crate) fn name(text: &str) -> ProviderName {
    text.parse().unwrap()
}

pub(crate) fn key(name: &ProviderName) -> [u8; 32] {
    std::array::from_fn(|at| name.as_str().as_bytes()[at % name.as_str().len()])
}

pub(crate) fn second(second: i64) -> Time {
    Time::from_micros(second * 1_000_000)
}

pub(crate) fn ring(cores: &[&str]) -> Ring {
    let mut ring = Ring::default();
    for core in cores {
        ring.insert(name(core), key(&name(core)));
    }
    ring
}

pub(crate) fn listing(service: &str) -> Arc<Listing> {
    let description = Description { topics: vec!["vitals".parse().unwrap()], ..Description::default() };
    Arc::new(Listing::new(service.parse().unwrap(), Offer { description, ..Offer::default() }))
}

pub(crate) fn found(service: &str) -> Found {
    Found { provider: name("owner"), listing: listing(service), reachable: true, edge: false }
}

pub(crate) fn outbox() -> Outbox {
    Outbox::new(name("me"))
}

/// Takes the messages for other providers, each with its recipient.
pub(crate) fn sent(outbox: &mut Outbox) -> Vec<(String, Body)> {
    let message = |event| match event {
        Event::Send { to, message: Message(body) } => Some((to.to_string(), body)),
        _ => None,
    };
    outbox.take_events().filter_map(message).collect()
}
