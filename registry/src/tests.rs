//! Registries joined by links that deliver at once.

use hourglass_expr::Condition;
use hourglass_model::{Value, codec};
use hourglass_services::flow::Selection;
use hourglass_services::layer::{Description, Offer};

use super::*;
use crate::root::Record;
use crate::testing::{key, name};

#[derive(Default)]
struct Network {
    registries: BTreeMap<ProviderName, Registry>,
    links: BTreeSet<(ProviderName, ProviderName)>,
    found: BTreeMap<(ProviderName, AskId), BTreeMap<String, bool>>,
    now: Time,
}

fn on_topic(topic: &str) -> Query {
    Query { selection: Selection { topic: Some(topic.parse().unwrap()), conditions: Vec::new() }, ..Query::default() }
}

impl Network {
    fn add_core(&mut self, core: &str) {
        let core = name(core);
        let mut registry = Registry::new(core.clone(), Some(key(&core)), self.now);
        for (other, theirs) in self.registries.iter_mut().filter_map(|(name, it)| Some((name, it.core_mut()?))) {
            theirs.on_core_up(&core, key(&core));
            registry.core_mut().unwrap().on_core_up(other, key(other));
            self.links.extend([(core.clone(), other.clone()), (other.clone(), core.clone())]);
        }
        self.registries.insert(core, registry);
        self.settle();
    }

    fn link_edge(&mut self, edge: &str, home: &str) {
        let edge = name(edge);
        let home = name(home);
        let core = self.registries.get_mut(&home).unwrap().core_mut().unwrap();
        core.on_edge_up(&edge, 1, Duration::from_secs(60));
        let registry =
            self.registries.entry(edge.clone()).or_insert_with(|| Registry::new(edge.clone(), None, self.now));
        registry.set_home(Some(home.clone()));
        self.links.extend([(edge.clone(), home.clone()), (home, edge)]);
        self.settle();
    }

    fn cut(&mut self, provider: &str) {
        let provider = name(provider);
        let is_core = self.registries[&provider].core().is_some();
        for (from, other) in self.links.extract_if(.., |(from, to)| *from == provider || *to == provider) {
            let registry = self.registries.get_mut(&other).unwrap();
            match registry.core_mut() {
                Some(core) if is_core && from == provider => core.on_core_down(&provider),
                Some(core) if from == provider => core.on_edge_down(&provider),
                Some(_) => {}
                None => registry.set_home(None),
            }
        }
        if is_core {
            self.registries.remove(&provider);
        }
        self.settle();
    }

    fn settle(&mut self) {
        while let Some((from, event)) = self.registries.iter_mut().find_map(|(name, registry)| {
            registry.flush(self.now);
            registry.check_invariants();
            Some((name.clone(), registry.poll()?))
        }) {
            match event {
                Event::Send { to, message } if self.links.contains(&(from.clone(), to.clone())) => {
                    self.registries.get_mut(&to).unwrap().on_message(&from, message);
                }
                Event::Found { ask, found } => {
                    let found = found.iter().map(|found| (found.endpoint().to_string(), found.reachable));
                    self.found.entry((from, ask)).or_default().extend(found);
                }
                _ => {}
            }
        }
    }

    fn announce(&mut self, provider: &str, service: &str, topic: &str, crew: i64) {
        let description = Description {
            topics: vec![topic.parse().unwrap()],
            predicates: [("crew".into(), Value::Int(crew))].into(),
        };
        let offer = Offer { description, ..Offer::default() };
        let listing = Listing::new(service.parse().unwrap(), offer);
        self.registries.get_mut(&name(provider)).unwrap().announce(listing);
        self.settle();
    }

    fn ask(&mut self, provider: &str, query: Query, watch: bool) -> (ProviderName, AskId) {
        let ask = self.registries.get_mut(&name(provider)).unwrap().ask(query, watch);
        self.settle();
        (name(provider), ask)
    }

    fn look_up(&mut self, provider: &str, query: Query) -> Vec<(String, bool)> {
        let ask = self.ask(provider, query, false);
        self.found.remove(&ask).unwrap().into_iter().collect()
    }

    fn holders_of(&self, owner: &str, service: &str) -> usize {
        let is_wanted = |record: &Vec<u8>| match codec::decode(record).unwrap() {
            Record::Listing(of, listing) => of == name(owner) && listing.service.as_str() == service,
            Record::Presence(_) => false,
        };
        let holds = |core: &&Core| core.records().iter().any(is_wanted);
        self.registries.values().filter_map(Registry::core).filter(holds).count()
    }
}

fn cores(count: usize) -> Network {
    let mut network = Network::default();
    for number in 0..count {
        network.add_core(&format!("core-{number}"));
    }
    network
}

#[test]
fn each_topic_has_three_roots_as_cores_come_and_go() {
    let mut network = cores(2);
    network.link_edge("amb", "core-0");
    for n in 0..20 {
        network.announce("amb", &format!("s{n}"), &format!("topic-{n}/x"), n);
    }
    for number in 2..7 {
        network.add_core(&format!("core-{number}"));
    }
    for gone in [None, Some("core-1"), Some("core-4"), Some("core-6")] {
        if let Some(core) = gone {
            network.cut(core);
        }
        for n in 0..20 {
            assert_eq!(network.holders_of("amb", &format!("s{n}")), 3, "s{n} without {gone:?}");
        }
    }
}

#[test]
fn an_absent_edges_listings_outlive_every_core_that_first_held_them() {
    let mut network = cores(3);
    network.link_edge("amb", "core-0");
    network.announce("amb", "oximeter", "vitals", 2);
    network.cut("amb");
    for number in 0..3 {
        network.add_core(&format!("new-{number}"));
        network.cut(&format!("core-{number}"));
    }
    assert_eq!(network.look_up("new-1", on_topic("vitals")), [("amb/oximeter".into(), false)]);

    network.now = network.now + Duration::from_secs(61);
    network.settle();
    assert_eq!(network.look_up("new-1", on_topic("vitals")), []);
}

#[test]
fn what_changed_while_cut_off_is_known_locally_and_reconciled_on_return() {
    let mut network = cores(4);
    network.link_edge("amb", "core-0");
    network.announce("amb", "old", "vitals", 2);
    network.cut("amb");
    network.registries.get_mut(&name("amb")).unwrap().withdraw(&"old".parse().unwrap());
    network.announce("amb", "new", "vitals", 2);
    assert_eq!(network.look_up("amb", on_topic("vitals")), [("amb/new".into(), true)]);

    network.link_edge("amb", "core-3");
    assert_eq!(network.look_up("core-1", on_topic("vitals")), [("amb/new".into(), true)]);
}

#[test]
fn wildcards_and_conditions_choose_among_listings() {
    let mut network = cores(5);
    for (service, topic, crew) in
        [("a", "ward/1/pulse", 1), ("b", "ward/2/pulse", 3), ("c", "ward", 3), ("d", "wards/1/pulse", 3)]
    {
        network.announce("core-2", service, topic, crew);
    }
    let mut found = |query| network.look_up("core-0", query).iter().map(|(at, _)| &at[7..]).collect::<String>();
    assert_eq!(found(on_topic("ward/+/pulse")), "ab");
    assert_eq!(found(on_topic("ward/#")), "abc");
    assert_eq!(found(on_topic("+/1/pulse")), "ad");
    let mut crewed = on_topic("#");
    crewed.selection.conditions.push(Condition::Where(hourglass_expr::Expr::parse("crew >= 2").unwrap()));
    assert_eq!(found(crewed), "bcd");
}

#[test]
fn a_watch_follows_its_topic_to_new_roots() {
    let mut network = cores(3);
    network.add_core("home");
    network.link_edge("doctor", "home");
    let watch = network.ask("doctor", on_topic("vitals"), true);
    for number in 0..3 {
        network.add_core(&format!("new-{number}"));
        network.cut(&format!("core-{number}"));
    }
    network.announce("new-2", "late", "vitals", 1);
    assert_eq!(network.found[&watch].keys().collect::<Vec<_>>(), ["new-2/late"]);
}
