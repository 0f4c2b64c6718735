//! Circuits with SQL in them, and the views that it may make, drop and use.
//!
//! A view belongs to the provider that it was made at, which lists it in the registry. So SQL is compiled only once the
//! registry has said which views there are.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_circuit_manager::{Compiled, VIEW_CIRCUITS};
use hourglass_expr::{Expr, Filter};
use hourglass_hcdl::{Circuit, Consumer, Node as Element, NodeKind, Query};
use hourglass_model::codec::Garbled;
use hourglass_model::{CircuitId, EndpointRef, Host, LeaseTerm, ProviderName, ServiceName, Start, Value};
use hourglass_query::{Change, Definition, Plan, compile};
use hourglass_registry::{Found, Listing, Query as Question, VIEW_TOPIC};
use hourglass_services::ServiceRole;
use hourglass_services::flow::Selection;
use hourglass_services::layer::{Description, Offer};
use hourglass_storage::Table;
use serde::{Deserialize, Serialize};

use super::Node;
use super::requests::Outcome;
use crate::api::{Answer, Caller, Problem, ProblemKind, SqlRights, ViewListing};
use crate::seam::RequestId;
use crate::tokens::Act;

/// A view is copied to three cores, and to every provider that is asked a query.
const MAX_VIEW_BYTES: usize = 256 << 10;
const MAX_VIEWS: usize = 1000;

#[derive(Serialize, Deserialize)]
pub(super) struct View {
    name: String,
    definition: Definition,
    /// What an exported view runs.
    export: Option<Compiled>,
    /// Where that was asked to begin.
    from: String,
}

/// A request for a circuit, which waits for the views if it has SQL.
pub(super) struct Pending {
    pub(super) name: Option<String>,
    pub(super) circuit: Circuit,
    pub(super) rights: SqlRights,
    pub(super) caller: Caller,
}

/// The views by name, each with the providers that have one of that name. The first of those counts.
type Known = BTreeMap<String, (Definition, BTreeSet<ProviderName>)>;

/// The name of the circuit that runs a view if it is exported.
fn circuit_name(view: &str) -> String {
    format!("{VIEW_CIRCUITS}{view}")
}

fn listed_name(view: &str) -> Option<ServiceName> {
    circuit_name(view).parse().ok()
}

fn act_of(change: &Change) -> Act {
    match change {
        Change::Define { name, .. } => Act::new("define a view", name),
        Change::Drop { name } => Act::new("drop a view", name),
    }
}

fn read_listing(found: &Found) -> Option<(String, Definition)> {
    let text = |key: &str| match found.listing.offer.qos.get(key) {
        Some(Value::Text(text)) => Some(text.clone()),
        _ => None,
    };
    let is_exported = found.listing.offer.qos.get("exported") == Some(&Value::Bool(true));
    let uses = text("uses")?.lines().map(str::to_owned).collect();
    Some((text("name")?, Definition { sql: text("sql")?, is_exported, uses }))
}

impl Node {
    pub(super) fn load_views(&mut self) -> Result<(), Garbled> {
        for view in Table::View.all::<View>(self.layer.peek_storage())? {
            self.list_view(&view);
            // A crash may have come between the view and its circuit.
            _ = self.run_export(&view, Start::Now);
            self.views.insert(view.name.clone(), view);
        }
        self.hide_raw_topics();
        Ok(())
    }

    /// The definition is no predicate, which the registry would index.
    fn list_view(&mut self, View { name, definition, .. }: &View) {
        let (Some(service), Ok(topic)) = (listed_name(name), VIEW_TOPIC.parse()) else { return };
        let uses = Vec::from_iter(definition.uses.iter().cloned()).join("\n");
        let texts = [("name", name.clone()), ("sql", definition.sql.clone()), ("uses", uses)]
            .map(|(key, it)| (key, Value::Text(it)));
        let facts = texts.into_iter().chain([("exported", Value::Bool(definition.is_exported))]);
        let description = Description { topics: vec![topic], ..Description::default() };
        let qos = facts.map(|(key, value)| (key.to_owned(), value)).collect();
        self.registry
            .announce(Listing::new(service, Offer { role: ServiceRole::View, description, qos, ..Offer::default() }));
    }

    fn hide_raw_topics(&mut self) {
        let exports = self.views.values().filter_map(|view| view.export.as_ref());
        self.layer.hide(exports.flat_map(|export| export.plan.topics()).cloned().collect());
    }

    /// An exported view is a circuit of this provider's own, from its producers through the query into a store.
    fn run_export(&mut self, view: &View, from: Start) -> Result<(), Problem> {
        let name = circuit_name(&view.name);
        let (Some(export), None, Ok(topic), Ok(never)) =
            (&view.export, self.manager.find(&name), view.name.parse(), Expr::parse("false"))
        else {
            return Ok(());
        };
        let kinds = [
            NodeKind::Query(export.element.clone()),
            NodeKind::Store { topic, retain: None },
            NodeKind::Filter(Filter::Where(never)),
        ];
        let inputs = kinds.into_iter().fold(Vec::new(), |inputs, kind| vec![Element::new(kind, inputs)]);
        let circuit = Circuit {
            lease: Some(LeaseTerm::Forever),
            from,
            consumer: Consumer { inputs, ..Consumer::default() },
            ..Circuit::default()
        };
        self.begin_circuit(Some(name), circuit, vec![export.clone()], &Caller::Node).map(|_| ())
    }

    pub(super) fn view_warnings(&self) -> impl Iterator<Item = String> {
        self.views.keys().filter_map(|name| {
            let why = self.layer.failure_of(self.manager.find(&circuit_name(name))?)?;
            Some(format!("the exported view `{name}` has stopped: {why}; drop it, and make it again"))
        })
    }

    /// Nobody reads such a circuit, and its notices are in its store too.
    pub(super) fn discard_lines_of_export(&mut self, circuit: CircuitId) {
        if self
            .manager
            .owner(circuit)
            .and_then(|owner| owner.name.as_ref())
            .is_some_and(|name| name.starts_with(VIEW_CIRCUITS))
        {
            _ = self.layer.acknowledge(circuit, self.layer.offsets(circuit).1, None);
        }
    }

    pub(super) fn ask_for_views(&mut self, request: RequestId, pending: Pending) -> Outcome {
        let selection = Selection { topic: VIEW_TOPIC.parse().ok(), conditions: Vec::new() };
        let ask = self.registry.ask(Question { selection, ..Question::default() }, false);
        self.await_views(ask, request, pending);
        Outcome::Later
    }

    /// Unless the registry's answer `is_whole`, the views that it last gave stand in for those out of reach.
    pub(super) fn run_sql(
        &mut self,
        request: RequestId,
        pending: Pending,
        mut found: Vec<Found>,
        is_whole: bool,
    ) -> Result<Outcome, Problem> {
        let Pending { name, circuit, rights, caller } = pending;
        if let Some((name, id)) = name.as_ref().and_then(|name| Some((name, self.manager.find(name)?))) {
            return self.reopen_circuit(request, name, id, &circuit);
        }
        found.retain(|found| found.provider != *self.me());
        if is_whole || !found.is_empty() {
            self.others_views = found;
        }
        let known = self.known_views();
        let views = known.iter().map(|(name, (definition, _))| (name.clone(), definition.clone())).collect();
        let (mut queries, mut changes): (Vec<Compiled>, _) = (Vec::new(), Vec::new());
        for element in
            circuit.nodes().filter_map(|node| if let NodeKind::Query(query) = &node.kind { Some(query) } else { None })
        {
            let compiled = compile(element, Some(&views), self.settings.max_query_bytes).map_err(Problem::from)?;
            changes.extend(compiled.changes.into_iter().map(|change| (element, change)));
            queries.extend(compiled.plan.map(|plan| Compiled { element: element.clone(), plan }));
        }
        for (_, change) in &changes {
            self.check_change(change, &known, rights)
                .inspect_err(|problem| act_of(change).log(&caller, Some(problem)))?;
        }
        let is_changed = !changes.is_empty();
        for (element, change) in changes {
            let (act, outcome) = (act_of(&change), self.apply(change, element, circuit.from));
            act.log(&caller, outcome.as_ref().err());
            outcome?;
        }
        if queries.is_empty() && rights != SqlRights::InCircuit {
            let answer = Answer::Views { is_changed, views: self.view_listings() };
            return Ok(if is_changed {
                self.confirm(request, VIEW_TOPIC.parse().ok(), answer)
            } else {
                Outcome::Now(answer)
            });
        }
        let id = self.begin_circuit(name, circuit, queries, &caller)?;
        self.openings.insert(id, vec![(request, true)]);
        Ok(Outcome::Later)
    }

    fn known_views(&self) -> Known {
        let own = self.views.values().map(|view| (view.name.clone(), view.definition.clone(), self.me()));
        let others = self
            .others_views
            .iter()
            .filter_map(|found| read_listing(found).map(|(name, it)| (name, it, &found.provider)));
        let mut known = Known::new();
        for (name, definition, provider) in own.chain(others) {
            known.entry(name).or_insert((definition, BTreeSet::new())).1.insert(provider.clone());
        }
        known
    }

    fn view_listings(&self) -> Vec<ViewListing> {
        let listing = |(name, (definition, providers)): (String, (Definition, _))| ViewListing {
            name,
            providers,
            exported: definition.is_exported,
            sql: definition.sql,
        };
        self.known_views().into_iter().map(listing).collect()
    }

    fn check_change(&self, change: &Change, known: &Known, rights: SqlRights) -> Result<(), Problem> {
        let (Change::Define { name, .. } | Change::Drop { name }) = change;
        let definition = if let Change::Define { definition, .. } = change { Some(definition) } else { None };
        let owner =
            known.get(name).filter(|(known, _)| !(known.is_exported && definition.is_some_and(|it| it.is_exported)));
        let owner = owner.filter(|(_, owners)| !owners.contains(self.me())).and_then(|(_, owners)| owners.first());
        Err(match (rights, owner) {
            (SqlRights::InCircuit, _) => {
                ProblemKind::Invalid.because("a `query` element makes only TEMP views; send others as application/sql")
            }
            (SqlRights::Read, _) => ProblemKind::Forbidden
                .because("making or dropping a view needs a token with the scope `admin`; a TEMP view does not"),
            (_, Some(owner)) => ProblemKind::Conflict
                .because(format!("the view `{name}` was made at `{owner}`; change or drop it there")),
            _ if definition.is_some_and(|definition| definition.sql.len() > MAX_VIEW_BYTES) => ProblemKind::TooLarge
                .because(format!("the view `{name}` is longer than the limit of 256 KiB; make it a TEMP view")),
            _ if definition.is_some() && self.views.len() >= MAX_VIEWS && !self.views.contains_key(name) => {
                ProblemKind::Full.because(format!("this provider has {MAX_VIEWS} views, its limit; drop some"))
            }
            _ => return Ok(()),
        })
    }

    fn apply(&mut self, change: Change, options: &Query, from: Start) -> Result<(), Problem> {
        let (Change::Define { name, .. } | Change::Drop { name }) = &change;
        let is_as_asked = |view: &View| {
            let terms = |query: &Query| (query.lateness, query.idle, query.max_wait, query.revise);
            let runs_so = |export: &Compiled| {
                terms(&export.element) == terms(options) && (from == Start::Now || from.to_string() == view.from)
            };
            matches!(&change, Change::Define { definition, .. } if view.definition == *definition)
                && view.export.as_ref().is_none_or(runs_so)
        };
        if self.views.get(name).is_some_and(is_as_asked) {
            return Ok(());
        }
        if let Some(circuit) = self.manager.find(&circuit_name(name)) {
            self.layer.withdraw_stores(circuit);
            self.with_manager(|manager, context| manager.delete(circuit, context));
        }
        match change {
            Change::Drop { name } => {
                self.views.remove(&name);
                Table::View.delete(self.layer.storage(), &name);
                listed_name(&name).inspect(|service| self.registry.withdraw(service));
            }
            Change::Define { name, definition, plan } => {
                let element = Query { sql: definition.sql.clone(), wait: true, ..options.clone() };
                let export = plan.map(|plan| Compiled { element, plan: self.confined(plan) });
                let view = View { name, definition, export, from: from.to_string() };
                self.run_export(&view, from)?;
                self.list_view(&view);
                Table::View.put(self.layer.storage(), &view.name, &view);
                self.views.insert(view.name.clone(), view);
            }
        }
        self.hide_raw_topics();
        Ok(())
    }

    /// A provider exports a view of its own producers.
    fn confined(&self, mut plan: Plan) -> Plan {
        for scan in &mut plan.scans {
            let service = scan.selector.endpoint.take().and_then(|endpoint| endpoint.service);
            scan.selector.endpoint = Some(EndpointRef { host: Host::Name(self.me().clone()), service });
        }
        plan
    }
}
