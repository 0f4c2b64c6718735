//! What the unit tests share: a network whose cores are named `core-N`, and circuits managed by `core-0`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hourglass_hcdl::{Circuit, HcdlLimits, NodeKind};
use hourglass_model::time::{Now, Time};
use hourglass_model::{CircuitId, FlowId, ProviderName, Timestamp};
use hourglass_registry::{Found, Listing};
use hourglass_services::ServiceRole;
use hourglass_services::flow::Owner;
use hourglass_services::layer::{HostCapacity, Offer};
use sha2::{Digest, Sha256};

use crate::layout::Layout;
use crate::plan::{PlanInputs, expand, make_plan};
use crate::setup::Request;
use crate::surveys::Questions;
use crate::terms::Terms;
use crate::{Compiled, Network, Report};

pub(crate) const VITALS: &str = r#"<producer topic="vitals" match="all" wait="true"/>"#;
/// Plans as one buffer stage on `core-1`. Leg 0 is its output, and leg 1 its input.
pub(crate) const PINNED_FILTER: &str =
    r#"<filter id="op" where="n > 0" at="core-1"><producer topic="vitals" match="all" wait="true"/></filter>"#;

pub(crate) const ROOMY: HostCapacity = HostCapacity {
    operators: 10,
    memory: 1 << 30,
    runs_modules: true,
    module_memory: 1 << 30,
    is_draining: false,
    megafuel: Duration::from_millis(1),
};

pub(crate) struct FakeNetwork;

impl Network for FakeNetwork {
    fn provider_at(&self, _: &str) -> Option<ProviderName> {
        None
    }

    fn is_core(&self, provider: &ProviderName) -> bool {
        self.cores().contains(provider)
    }

    fn is_revoked(&self, _: &ProviderName) -> bool {
        false
    }

    fn cores(&self) -> Vec<ProviderName> {
        ["core-0", "core-1", "core-2"].map(name).into()
    }

    fn parent_of(&self, _: &ProviderName) -> Option<ProviderName> {
        None
    }

    fn home(&self) -> Option<ProviderName> {
        None
    }

    fn sign(&self, bytes: &[u8]) -> Bytes {
        Bytes::copy_from_slice(&Sha256::digest(bytes))
    }
}

pub(crate) fn name(name: &str) -> ProviderName {
    name.parse().unwrap()
}

pub(crate) fn manager() -> ProviderName {
    name("core-0")
}

pub(crate) fn circuit_id() -> CircuitId {
    CircuitId::from_bytes([7; 16])
}

pub(crate) fn flow(number: u64) -> FlowId {
    FlowId { circuit: circuit_id(), number }
}

pub(crate) fn seconds(seconds: i64) -> Time {
    Time::from_micros(seconds * 1_000_000)
}

pub(crate) fn now_at(time: i64) -> Now {
    Now { time: seconds(time), wall: Timestamp::from_micros((1_800_000_000 + time) * 1_000_000), ..Now::default() }
}

/// A host's report that it has carried out an assignment.
pub(crate) fn answer(serial: u64) -> Report {
    Report { serials: vec![serial], ..Report::new(circuit_id()) }
}

pub(crate) fn questions_for(providers: &[&str]) -> Questions {
    Questions { services: providers.iter().map(|provider| (name(provider), BTreeMap::new())).collect(), is_wide: true }
}

fn service(provider: &str, service: &str, role: ServiceRole) -> Found {
    let listing = Arc::new(Listing::new(service.parse().unwrap(), Offer { role, ..Offer::default() }));
    Found { provider: name(provider), listing, reachable: true, edge: !FakeNetwork.is_core(&name(provider)) }
}

pub(crate) fn producer(provider: &str) -> Found {
    service(provider, "pulse", ServiceRole::Producer)
}

pub(crate) fn operator(provider: &str) -> Found {
    service(provider, "triage", ServiceRole::Operator)
}

pub(crate) fn allowing(mut found: Found, readers: &[&str]) -> Found {
    Arc::make_mut(&mut found.listing).offer.allow = Some(readers.iter().copied().map(name).collect());
    found
}

pub(crate) fn with_parent(mut found: Found, parent: &str) -> Found {
    Arc::make_mut(&mut found.listing).parent = Some(name(parent));
    found
}

/// A circuit whose consumer has these inputs.
pub(crate) fn request(inputs: &str) -> Circuit {
    Circuit::parse(&format!("<circuit><consumer>{inputs}</consumer></circuit>"), &HcdlLimits::default()).unwrap()
}

fn queries_of(request: &Circuit) -> Vec<Compiled> {
    let compile = |element| hourglass_sql::compile(element, None, hourglass_query::DEFAULT_MEMORY).unwrap().plan;
    let queries = request.nodes().filter_map(|node| match &node.kind {
        NodeKind::Query(element) => Some(Compiled { element: element.clone(), plan: compile(element).unwrap() }),
        _ => None,
    });
    queries.collect()
}

pub(crate) fn checked(inputs: &str) -> (Terms, Request) {
    let request = request(inputs);
    let (checked, needs) = Request::check(&request, queries_of(&request), &manager(), &FakeNetwork, |_| None).unwrap();
    (Terms::new(circuit_id(), Owner { manager: manager(), name: None }, &request, needs, now_at(0)), checked)
}

pub(crate) fn terms(inputs: &str) -> Terms {
    checked(inputs).0
}

/// A realized circuit with no producers yet, and every stage at its default host.
pub(crate) fn planned(inputs: &str) -> (Terms, Layout) {
    let terms = terms(inputs);
    let request = request(inputs);
    let queries = queries_of(&request);
    let inputs = PlanInputs {
        operators: &BTreeMap::new(),
        queries: &queries,
        hosts: &BTreeMap::new(),
        modules: &BTreeMap::new(),
        ancestries: &vec![Vec::new(); terms.needs.len()],
    };
    let plan = make_plan(&expand(&request, &queries).unwrap(), &terms, inputs, &FakeNetwork).unwrap();
    let mut layout = Layout::new(&terms);
    layout.realize(plan, &FakeNetwork);
    (terms, layout)
}
