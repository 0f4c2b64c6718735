//! SQL views: the ones defined at this provider, and the last known ones of other providers.
//!
//! A view belongs to the provider at which it was defined, and that provider lists it in the registry. An exported
//! view also runs there, as a circuit from the provider's own producers through the query into a store.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_circuit_manager::{Compiled, Manager, VIEW_CIRCUITS};
use hourglass_expr::{Expr, Filter};
use hourglass_hcdl::{Circuit, Consumer, Node, NodeKind, Query};
use hourglass_model::codec::Corrupt;
use hourglass_model::{EndpointRef, Host, LeaseTerm, ProviderName, ServiceName, Start, TopicFilter, Value};
use hourglass_query::Plan;
use hourglass_registry::{Found, Listing, Registry, VIEW_TOPIC};
use hourglass_services::ServiceRole;
use hourglass_services::layer::{Description, Offer, ServiceLayer};
use hourglass_sql::{Change, Definition, compile};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use crate::api::{Problem, ProblemKind, SqlRights, ViewListing};

/// A view is copied to three cores, and to every provider that is asked a query.
const MAX_VIEW_BYTES: usize = 256 << 10;
const MAX_VIEWS: usize = 1000;

pub(crate) struct Views {
    me: ProviderName,
    own: BTreeMap<String, View>,
    /// Other providers' views, as the registry last listed them.
    others: Vec<Found>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct View {
    name: String,
    definition: Definition,
    /// The query that an exported view runs.
    export: Option<Compiled>,
    /// Where that query was asked to start.
    from: String,
}

/// The SQL of a circuit, compiled.
#[derive(Default)]
pub(crate) struct Script<'a> {
    pub(crate) queries: Vec<Compiled>,
    /// The views to define or drop, each with the `query` element that says so.
    pub(crate) changes: Vec<(&'a Query, Change)>,
}

/// The views by name, each with the providers that define one of that name. The first definition found is used.
type Known = BTreeMap<String, (Definition, BTreeSet<ProviderName>)>;

impl Views {
    pub(crate) fn new(me: ProviderName) -> Views {
        Views { me, own: BTreeMap::new(), others: Vec::new() }
    }

    /// The views on disk. The caller starts each one's export, and passes it to [`insert`](Self::insert).
    pub(crate) fn stored(storage: &Storage) -> Result<Vec<View>, Corrupt> {
        Table::View.all(storage)
    }

    pub(crate) fn insert(&mut self, view: View) {
        self.own.insert(view.name.clone(), view);
    }

    pub(crate) fn save(&mut self, view: View, storage: &mut Storage, registry: &mut Registry) {
        view.list(registry);
        Table::View.put(storage, &view.name, &view);
        self.insert(view);
    }

    pub(crate) fn remove(&mut self, name: &str, storage: &mut Storage, registry: &mut Registry) {
        self.own.remove(name);
        Table::View.delete(storage, name);
        if let Some(service) = service_name(name) {
            registry.withdraw(&service);
        }
    }

    /// Takes the registry's list of views. If it is empty and not `is_complete`, the registry was out of reach, and the
    /// previous list stays.
    pub(crate) fn on_listed(&mut self, mut found: Vec<Found>, is_complete: bool) {
        found.retain(|found| found.provider != self.me);
        if is_complete || !found.is_empty() {
            self.others = found;
        }
    }

    fn known(&self) -> Known {
        let own = self.own.values().map(|view| ((view.name.clone(), view.definition.clone()), &self.me));
        let others = self.others.iter().filter_map(|found| Some((read_listing(&found.listing)?, &found.provider)));
        let mut known = Known::new();
        for ((name, definition), provider) in own.chain(others) {
            let (_, providers) = known.entry(name).or_insert((definition, BTreeSet::new()));
            providers.insert(provider.clone());
        }
        known
    }

    pub(crate) fn listings(&self) -> Vec<ViewListing> {
        let listing = |(name, (definition, providers)): (String, (Definition, _))| ViewListing {
            name,
            providers,
            exported: definition.is_exported,
            sql: definition.sql,
        };
        self.known().into_iter().map(listing).collect()
    }

    pub(crate) fn compile<'a>(&self, circuit: &'a Circuit, max_query_bytes: u64) -> Result<Script<'a>, Problem> {
        let views = self.known().into_iter().map(|(name, (definition, _))| (name, definition)).collect();
        let mut script = Script::default();
        for node in circuit.nodes() {
            let NodeKind::Query(element) = &node.kind else { continue };
            let compiled = compile(element, Some(&views), max_query_bytes)?;
            script.changes.extend(compiled.changes.into_iter().map(|change| (element, change)));
            script.queries.extend(compiled.plan.map(|plan| Compiled { element: element.clone(), plan }));
        }
        Ok(script)
    }

    /// Returns the first change that is not allowed, and why not.
    pub(crate) fn first_refusal<'a>(&self, script: &'a Script<'_>, rights: SqlRights) -> Option<(&'a Change, Problem)> {
        if script.changes.is_empty() {
            return None;
        }
        let known = self.known();
        script.changes.iter().find_map(|(_, change)| Some((change, self.refusal(change, &known, rights)?)))
    }

    fn refusal(&self, change: &Change, known: &Known, rights: SqlRights) -> Option<Problem> {
        let name = name_in(change);
        let definition = if let Change::Define { definition, .. } = change { Some(definition) } else { None };
        // Several providers may each export a view of the same name.
        let other_owner = known.get(name).and_then(|(existing, owners)| {
            let are_both_exported = existing.is_exported && definition.is_some_and(|new| new.is_exported);
            owners.first().filter(|_| !are_both_exported && !owners.contains(&self.me))
        });
        Some(match (rights, other_owner) {
            (SqlRights::InCircuit, _) => {
                ProblemKind::Invalid.because("a `query` element makes only TEMP views; send others as application/sql")
            }
            (SqlRights::Read, _) => ProblemKind::Forbidden
                .because("making or dropping a view needs a token with the scope `admin`; a TEMP view does not"),
            (_, Some(owner)) => ProblemKind::Conflict
                .because(format!("the view `{name}` was made at `{owner}`; change or drop it there")),
            _ if definition.is_some_and(|definition| definition.sql.len() > MAX_VIEW_BYTES) => ProblemKind::TooLarge
                .because(format!("the view `{name}` is longer than the limit of 256 KiB; make it a TEMP view")),
            _ if definition.is_some() && self.own.len() >= MAX_VIEWS && !self.own.contains_key(name) => {
                ProblemKind::Full.because(format!("this provider has {MAX_VIEWS} views, its limit; drop some"))
            }
            _ => return None,
        })
    }

    /// Whether a change defines a view exactly as it already is, with the same options if it is exported.
    pub(crate) fn is_unchanged_by(&self, change: &Change, options: &Query, from: Start) -> bool {
        let Change::Define { name, definition, .. } = change else { return false };
        let Some(view) = self.own.get(name) else { return false };
        let timing = |query: &Query| (query.lateness, query.idle, query.max_wait, query.revise);
        let has_same_options = |export: &Compiled| {
            timing(&export.element) == timing(options) && (from == Start::Now || from.to_string() == view.from)
        };
        view.definition == *definition && view.export.as_ref().is_none_or(has_same_options)
    }

    /// Makes a view without saving it. An exported view has a `plan`, which is limited to this provider's producers.
    pub(crate) fn define(
        &self,
        name: String,
        definition: Definition,
        plan: Option<Plan>,
        options: &Query,
        from: Start,
    ) -> View {
        let export = plan.map(|mut plan| {
            for scan in &mut plan.scans {
                let service = scan.selector.endpoint.take().and_then(|endpoint| endpoint.service);
                scan.selector.endpoint = Some(EndpointRef { host: Host::Name(self.me.clone()), service });
            }
            Compiled { element: Query { sql: definition.sql.clone(), wait: true, ..options.clone() }, plan }
        });
        View { name, definition, export, from: from.to_string() }
    }

    /// The topics that exported views read. Other providers see those only through the views.
    pub(crate) fn hidden_topics(&self) -> Vec<TopicFilter> {
        let exports = self.own.values().filter_map(|view| view.export.as_ref());
        exports.flat_map(|export| export.plan.topics()).cloned().collect()
    }

    pub(crate) fn warnings(&self, layer: &ServiceLayer, manager: &Manager) -> Vec<String> {
        let warning = |name: &String| {
            let why = layer.failure_of(manager.find(&circuit_name(name))?)?;
            Some(format!("the exported view `{name}` has stopped: {why}; drop it, and make it again"))
        };
        self.own.keys().filter_map(warning).collect()
    }

    /// The names under which this provider's views are in the registry.
    pub(crate) fn listed_names(&self) -> impl Iterator<Item = ServiceName> {
        self.own.keys().filter_map(|name| service_name(name))
    }
}

impl View {
    /// Lists the view in the registry. The definition goes in `qos`, because the registry would index predicates.
    pub(crate) fn list(&self, registry: &mut Registry) {
        let Some(service) = service_name(&self.name) else { return };
        let uses = Vec::from_iter(self.definition.uses.iter().cloned()).join("\n");
        let fields = [
            ("name", Value::Text(self.name.clone())),
            ("sql", Value::Text(self.definition.sql.clone())),
            ("uses", Value::Text(uses)),
            ("exported", Value::Bool(self.definition.is_exported)),
        ];
        let qos = fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let topics = vec![VIEW_TOPIC.parse().expect("it is a valid topic")];
        let description = Description { topics, ..Description::default() };
        registry
            .announce(Listing::new(service, Offer { role: ServiceRole::View, description, qos, ..Offer::default() }));
    }

    /// The name, the circuit and the query that run this view, if it is exported.
    pub(crate) fn export_circuit(&self, from: Start) -> Option<(String, Circuit, Compiled)> {
        let export = self.export.as_ref()?;
        let query = Node::new(NodeKind::Query(export.element.clone()), Vec::new());
        let store = Node::new(NodeKind::Store { topic: self.name.parse().ok()?, retain: None }, vec![query]);
        let never = Expr::parse("false").expect("it is a valid expression");
        let drop_all = Node::new(NodeKind::Filter(Filter::Where(never)), vec![store]);
        let consumer = Consumer { inputs: vec![drop_all], ..Consumer::default() };
        let circuit = Circuit { lease: Some(LeaseTerm::Forever), from, consumer, ..Circuit::default() };
        Some((circuit_name(&self.name), circuit, export.clone()))
    }
}

pub(crate) fn name_in(change: &Change) -> &str {
    let (Change::Define { name, .. } | Change::Drop { name }) = change;
    name
}

/// The name of the circuit that runs a view if it is exported.
pub(crate) fn circuit_name(view: &str) -> String {
    format!("{VIEW_CIRCUITS}{view}")
}

fn service_name(view: &str) -> Option<ServiceName> {
    circuit_name(view).parse().ok()
}

fn read_listing(listing: &Listing) -> Option<(String, Definition)> {
    let text = |key: &str| match listing.offer.qos.get(key) {
        Some(Value::Text(text)) => Some(text.clone()),
        _ => None,
    };
    let is_exported = listing.offer.qos.get("exported") == Some(&Value::Bool(true));
    let uses = text("uses")?.lines().map(str::to_owned).collect();
    Some((text("name")?, Definition { sql: text("sql")?, is_exported, uses }))
}

#[cfg(test)]
mod tests {
    use hourglass_model::time::Time;
    use hourglass_registry::Event;

    use super::*;
    use crate::testing::{name, storage};

    const CREATE: &str = "CREATE VIEW hot AS SELECT * FROM readings WHERE temp > 30";

    fn sql(text: &str) -> Circuit {
        Circuit::of_query(Query { sql: text.into(), ..Query::default() })
    }

    /// The views of a provider that has run `CREATE`, and their listings in its registry.
    fn with_view(provider: &str) -> (Views, Vec<Found>) {
        let mut views = Views::new(name(provider));
        let mut registry = Registry::new(name(provider), None, Time::ZERO);
        let circuit = sql(CREATE);
        let (options, change) = views.compile(&circuit, 1 << 20).unwrap().changes.remove(0);
        let Change::Define { name, definition, plan } = change else { panic!("it defines a view") };
        views.save(
            views.define(name, definition, plan.map(|plan| *plan), options, Start::Now),
            &mut storage(),
            &mut registry,
        );

        let mut query = hourglass_registry::Query::default();
        query.selection.topic = VIEW_TOPIC.parse().ok();
        registry.ask(query, false);
        let Some(Event::Found { found, .. }) = registry.poll() else { panic!("local listings are found at once") };
        (views, found)
    }

    fn refusal(views: &Views, text: &str, rights: SqlRights) -> Option<ProblemKind> {
        let circuit = sql(text);
        let script = views.compile(&circuit, 1 << 20).unwrap();
        views.first_refusal(&script, rights).map(|(_, problem)| problem.kind)
    }

    #[test]
    fn only_an_admin_at_the_owning_provider_may_drop_a_view() {
        let (owner, listed) = with_view("owner");
        let mut other = Views::new(name("other"));
        other.on_listed(listed, true);

        assert_eq!(refusal(&owner, "DROP VIEW hot", SqlRights::ChangeViews), None);
        assert_eq!(refusal(&owner, "DROP VIEW hot", SqlRights::Read), Some(ProblemKind::Forbidden));
        assert_eq!(refusal(&other, "DROP VIEW hot", SqlRights::ChangeViews), Some(ProblemKind::Conflict));
    }

    #[test]
    fn the_views_of_others_stay_known_while_the_registry_is_out_of_reach() {
        let mut views = Views::new(name("other"));
        views.on_listed(with_view("owner").1, true);
        views.on_listed(Vec::new(), false);
        assert_eq!(views.listings()[0].providers, [name("owner")].into());
        views.on_listed(Vec::new(), true);
        assert!(views.listings().is_empty());
    }
}
