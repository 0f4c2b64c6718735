//! Routes the registry's events, and runs the requests that need the registry's answers: confirming a listing,
//! searching for services, and opening a circuit, whose SQL needs the list of views.

use hourglass_circuit_manager::Compiled;
use hourglass_expr::Condition;
use hourglass_hcdl::Circuit;
use hourglass_model::codec::Corrupt;
use hourglass_model::{CircuitId, ProviderName, ServiceName, Start, TopicFilter};
use hourglass_registry::{AskId, Event, Listing, Query, VIEW_TOPIC};
use hourglass_services::flow::Selection;
use hourglass_sql::Change;

use super::Node;
use crate::api::request::Listings;
use crate::api::{Answer, Caller, Problem, SqlRights};
use crate::driver::{Output, RequestId};
use crate::requests::{CircuitRequest, Outcome, services};
use crate::tokens::AuditEvent;
use crate::views::{self, View, Views};
use crate::waiting::{Lookup, Purpose};
use crate::wire::Control;
use crate::{members, rejected};

impl Node {
    /// Returns whether there were any events.
    pub(super) fn route_registry_events(&mut self) -> bool {
        self.registry.flush(self.now.time);
        let mut has_routed = false;
        while let Some(event) = self.registry.poll() {
            has_routed = true;
            self.on_registry_event(event);
        }
        has_routed
    }

    fn on_registry_event(&mut self, event: Event) {
        match event {
            Event::Send { to, message } => self.peers.send(&to, Control::Registry(message)),
            Event::Found { ask, found } if self.manager.is_asking(ask) => {
                self.circuits().with_manager(|manager, context| manager.on_found(ask, found, context));
            }
            Event::Found { ask, found } if self.rollbacks.is_watch(ask) => {
                for found in &found {
                    self.rollbacks.on_found(found, &mut self.layer, &mut self.manager, self.now.time);
                }
            }
            Event::Found { ask, found } => self.waiting.on_found(ask, found),
            Event::Settled { ask, whole } if self.manager.is_asking(ask) => self.manager.on_settled(ask, whole),
            Event::Settled { ask, whole } => self.finish_lookup(ask, whole),
            Event::Share { key, value } => self.outputs.push(Output::Share { key, value }),
            Event::HomeChanged(edge) => self.peers.on_edge_moved(edge),
            Event::Evict(edge) => self.evict(&edge),
        }
    }

    /// Closes the link to an edge that has moved to another core. The caller routes the registry's events that follow.
    fn evict(&mut self, edge: &ProviderName) {
        let Node { membership, peers, layer, registry, outputs, now, .. } = self;
        let Some(connection) = peers.get(edge).map(|peer| peer.connection) else { return };
        let lost = peers.close(connection, &"its home is another core", now.time, outputs).expect("it was linked");
        members::on_link_down(&lost, membership, peers, layer, registry, now.time);
        self.route_layer_events();
        self.registry.flush(self.now.time);
    }

    /// `is_complete` is false if some of the registry was out of reach.
    pub(super) fn finish_lookup(&mut self, ask: AskId, is_complete: bool) {
        let Some(Lookup { request, purpose, found }) = self.waiting.take_lookup(ask) else { return };
        let outcome = match purpose {
            Purpose::Confirm(answer) => Ok(Outcome::AfterSync(answer)),
            Purpose::ListServices => {
                let views = found.into_iter().map(|(endpoint, found)| {
                    services::listing_view(endpoint, found.listing.offer.clone(), found.reachable, found.listing.ended)
                });
                Ok(Outcome::Now(Answer::Services(Listings { listings: views.collect(), is_partial: !is_complete })))
            }
            // Another request may have created a circuit of this name in the meantime.
            Purpose::CompileSql(asked) => match self.circuits().find_existing(&asked) {
                Ok(Some(circuit)) => self.reopen_circuit(request, circuit),
                Ok(None) => {
                    self.views.on_listed(found.into_values().collect(), is_complete);
                    self.run_sql(request, *asked)
                }
                Err(problem) => Err(problem),
            },
        };
        self.reply(request, outcome);
    }

    /// Lists a service if its listing differs from `before`, and then answers once the registry has that listing.
    pub(super) fn confirm_listing(
        &mut self,
        request: RequestId,
        name: &ServiceName,
        before: Option<Listing>,
        answer: Answer,
    ) -> Outcome {
        let changed = self.listing(name).filter(|listing| Some(listing) != before.as_ref());
        let Some(listing) = changed else { return Outcome::AfterSync(answer) };
        let topic = listing.offer.description.topics.first().cloned().map(TopicFilter::from);
        self.registry.announce(listing);
        self.confirm(request, topic, answer)
    }

    /// Answers once the topic's roots have what was just announced.
    fn confirm(&mut self, request: RequestId, topic: Option<TopicFilter>, answer: Answer) -> Outcome {
        if !self.registry.is_connected() || self.stopping.is_some() {
            return Outcome::AfterSync(answer);
        }
        let ask = self.registry.confirm(topic);
        self.waiting.add_lookup(request, ask, Purpose::Confirm(answer), self.now.time);
        Outcome::Later
    }

    pub(super) fn find_services(
        &mut self,
        request: RequestId,
        topic: Option<TopicFilter>,
        conditions: Vec<Condition>,
    ) -> Outcome {
        if topic.as_ref().is_some_and(rejected::is_named_by) {
            return Outcome::Now(Answer::Services(Listings { listings: Vec::new(), is_partial: false }));
        }
        // The registry must first learn of the services that changed in this turn.
        self.route_layer_events();
        self.look_up(request, Selection { topic, conditions }, Purpose::ListServices)
    }

    fn look_up(&mut self, request: RequestId, selection: Selection, purpose: Purpose) -> Outcome {
        let ask = self.registry.ask(Query { selection, ..Query::default() }, false);
        self.waiting.add_lookup(request, ask, purpose, self.now.time);
        Outcome::Later
    }

    pub(super) fn open_circuit(&mut self, request: RequestId, asked: CircuitRequest) -> Result<Outcome, Problem> {
        if let Some(circuit) = self.circuits().find_existing(&asked)? {
            return self.reopen_circuit(request, circuit);
        }
        if asked.circuit.has_query() {
            let views = Selection { topic: VIEW_TOPIC.parse().ok(), conditions: Vec::new() };
            return Ok(self.look_up(request, views, Purpose::CompileSql(Box::new(asked))));
        }
        let circuit = self.create_circuit(asked.name, asked.circuit, Vec::new(), &asked.caller)?;
        self.waiting.add_setup(request, circuit);
        Ok(Outcome::Later)
    }

    fn reopen_circuit(&mut self, request: RequestId, circuit: CircuitId) -> Result<Outcome, Problem> {
        if self.waiting.awaits_setup(circuit) {
            self.waiting.add_setup(request, circuit);
            return Ok(Outcome::Later);
        }
        let circuit = self.circuits().renew_and_view(&circuit.to_string())?;
        Ok(Outcome::AfterSync(Answer::Opened { created: false, circuit }))
    }

    fn create_circuit(
        &mut self,
        name: Option<String>,
        circuit: Circuit,
        queries: Vec<Compiled>,
        maker: &Caller,
    ) -> Result<CircuitId, Problem> {
        if rejected::is_read_by(&circuit, &queries) {
            rejected::check_reader(&circuit, maker, self.membership.name())?;
            self.layer.open_rejected();
        }
        // The registry must first learn of the services that changed in this turn.
        self.route_layer_events();
        let id = CircuitId::from_random(self.random.bytes());
        self.circuits().create(id, name, circuit, queries, maker)?;
        Ok(id)
    }

    /// Applies the changes of views in a circuit's SQL, and then opens the circuit if it has anything to run.
    fn run_sql(&mut self, request: RequestId, asked: CircuitRequest) -> Result<Outcome, Problem> {
        let CircuitRequest { name, circuit, rights, caller } = asked;
        let script = self.views.compile(&circuit, self.settings.max_query_bytes)?;
        if let Some((change, problem)) = self.views.first_refusal(&script, rights) {
            AuditEvent::of_view(change).log(&caller, Some(&problem));
            return Err(problem);
        }
        let is_changed = !script.changes.is_empty();
        for (options, change) in script.changes {
            let event = AuditEvent::of_view(&change);
            let result = self.change_view(change, options, circuit.from);
            event.log(&caller, result.as_ref().err());
            result?;
        }
        let queries = script.queries;
        if queries.is_empty() && rights != SqlRights::InCircuit {
            let answer = Answer::Views { is_changed, views: self.views.listings() };
            return Ok(match is_changed {
                true => self.confirm(request, VIEW_TOPIC.parse().ok(), answer),
                false => Outcome::Now(answer),
            });
        }
        let circuit = self.create_circuit(name, circuit, queries, &caller)?;
        self.waiting.add_setup(request, circuit);
        Ok(Outcome::Later)
    }

    fn change_view(&mut self, change: Change, options: &hourglass_hcdl::Query, from: Start) -> Result<(), Problem> {
        if self.views.is_unchanged_by(&change, options, from) {
            return Ok(());
        }
        self.circuits().delete_export(&views::circuit_name(views::name_in(&change)));
        match change {
            Change::Drop { name } => self.views.remove(&name, self.layer.storage(), &mut self.registry),
            Change::Define { name, definition, plan } => {
                let view = self.views.define(name, definition, plan.map(|plan| *plan), options, from);
                self.start_export(&view, from)?;
                self.views.save(view, self.layer.storage(), &mut self.registry);
            }
        }
        self.layer.hide(self.views.hidden_topics());
        Ok(())
    }

    /// Creates the circuit of an exported view, unless it exists.
    fn start_export(&mut self, view: &View, from: Start) -> Result<(), Problem> {
        if let Some((name, circuit, query)) = view.export_circuit(from)
            && self.manager.find(&name).is_none()
        {
            self.create_circuit(Some(name), circuit, vec![query], &Caller::Node)?;
        }
        Ok(())
    }

    pub(super) fn load_views(&mut self) -> Result<(), Corrupt> {
        for view in Views::stored(self.layer.peek_storage())? {
            view.list(&mut self.registry);
            // A crash may have come between saving the view and saving its circuit.
            _ = self.start_export(&view, Start::Now);
            self.views.insert(view);
        }
        self.layer.hide(self.views.hidden_topics());
        Ok(())
    }
}
