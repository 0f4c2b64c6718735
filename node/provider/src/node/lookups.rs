//! The requests that wait for the registry's answer.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_expr::Condition;
use hourglass_model::{Endpoint, TopicFilter};
use hourglass_registry::{AskId, Found, Query};
use hourglass_services::flow::Selection;

use super::Node;
use super::queries::Pending;
use super::requests::Outcome;
use super::services::listing_view;
use crate::api::Answer;
use crate::rejected;
use crate::seam::RequestId;

/// An announcement is good without the registry, so its answer waits no longer than this on a link that may be dead.
const REGISTRY_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Lookup {
    pub(super) request: RequestId,
    purpose: Purpose,
}

enum Purpose {
    List(BTreeMap<Endpoint, Found>),
    Views(BTreeMap<Endpoint, Found>, Box<Pending>),
    /// The lookup only shows that a change has reached the roots, so that whoever is told of it can find it there.
    Confirm(Answer),
}

impl Node {
    /// Answers once the topic's roots have what was just announced.
    pub(super) fn confirm(&mut self, id: RequestId, topic: Option<TopicFilter>, answer: Answer) -> Outcome {
        if !self.registry.is_connected() || self.stopping.is_some() {
            return Outcome::Synced(answer);
        }
        let ask = self.registry.confirm(topic);
        self.lookups.insert(ask, Lookup { request: id, purpose: Purpose::Confirm(answer) });
        self.lookup_timers.ring_by(&ask, self.now.time + REGISTRY_PATIENCE);
        Outcome::Later
    }

    pub(super) fn look_up_services(
        &mut self,
        id: RequestId,
        topic: Option<TopicFilter>,
        conditions: Vec<Condition>,
    ) -> Outcome {
        if topic.as_ref().is_some_and(rejected::is_named_by) {
            return Outcome::Now(Answer::Services(Vec::new()));
        }
        self.carry_layer_events();
        let ask = self.registry.ask(Query { selection: Selection { topic, conditions }, ..Query::default() }, false);
        self.lookups.insert(ask, Lookup { request: id, purpose: Purpose::List(BTreeMap::new()) });
        Outcome::Later
    }

    pub(super) fn await_views(&mut self, ask: AskId, request: RequestId, pending: Pending) {
        self.lookups.insert(ask, Lookup { request, purpose: Purpose::Views(BTreeMap::new(), Box::new(pending)) });
    }

    pub(super) fn on_lookup_found(&mut self, ask: AskId, more: Vec<Found>) {
        if let Some(Lookup { purpose: Purpose::List(found) | Purpose::Views(found, _), .. }) =
            self.lookups.get_mut(&ask)
        {
            found
                .extend(more.into_iter().filter(|found| !found.listing.overdue).map(|found| (found.endpoint(), found)));
        }
    }

    pub(super) fn finish_lookup(&mut self, ask: AskId, is_whole: bool) {
        self.lookup_timers.cancel(&ask);
        let Some(Lookup { request, purpose }) = self.lookups.remove(&ask) else { return };
        match purpose {
            Purpose::Confirm(answer) => self.reply_when_synced(request, answer),
            Purpose::Views(found, pending) => {
                let outcome = self.run_sql(request, *pending, found.into_values().collect(), is_whole);
                self.conclude(request, outcome);
            }
            Purpose::List(found) => {
                let view = |(endpoint, found): (Endpoint, Found)| {
                    listing_view(endpoint, found.listing.offer.clone(), found.reachable, found.listing.ended)
                };
                self.reply(request, Ok(Answer::Services(found.into_iter().map(view).collect())));
            }
        }
    }

    pub(super) fn expire_lookups(&mut self) {
        for ask in self.lookup_timers.take_due(self.now.time) {
            self.registry.cancel(ask);
            self.finish_lookup(ask, false);
        }
    }
}
