//! Read-only questions about a manager's circuits.

use std::collections::BTreeSet;

use hourglass_hcdl::Circuit;
use hourglass_model::{CircuitId, LeaseTerm, ProviderName, TopicFilter};
use hourglass_registry::AskId;
use hourglass_services::flow::{Begin, Owner};

use super::Manager;
use crate::circuit::ManagedCircuit;
use crate::terms::canonical;
use crate::{CircuitReport, CircuitState, Network};

impl Manager {
    /// Finds a circuit by its id or its name.
    pub fn find(&self, id_or_name: &str) -> Option<CircuitId> {
        let id = id_or_name.parse().ok().filter(|id| self.circuits.contains_key(id));
        id.or_else(|| self.names.get(id_or_name).copied())
    }

    pub fn circuits(&self) -> impl Iterator<Item = CircuitId> {
        self.circuits.keys().copied()
    }

    /// The circuits that have an operator, a store or a query on the way to their consumer.
    pub fn circuits_with_stages(&self) -> Vec<CircuitId> {
        self.circuits.values().filter(|circuit| circuit.has_stages()).map(ManagedCircuit::id).collect()
    }

    pub fn standing(&self, id: CircuitId) -> Option<CircuitState> {
        self.circuits.get(&id).map(ManagedCircuit::standing)
    }

    /// Whether `request` is the same as the request that this named circuit was made from.
    pub fn was_asked_as(&self, id: CircuitId, request: &Circuit) -> bool {
        self.circuits.get(&id).is_some_and(|circuit| circuit.terms().request == canonical(request, true))
    }

    pub fn owner(&self, id: CircuitId) -> Option<&Owner> {
        self.circuits.get(&id).map(|circuit| &circuit.terms().owner)
    }

    pub fn lease(&self, id: CircuitId) -> Option<LeaseTerm> {
        self.circuits.get(&id).map(ManagedCircuit::lease)
    }

    pub fn begin_of(&self, id: CircuitId) -> Option<Begin> {
        self.circuits.get(&id).map(|circuit| circuit.terms().begin)
    }

    /// The topics that select a circuit's producers and operators, including those that its queries read.
    pub fn topics(&self, id: CircuitId) -> impl Iterator<Item = &TopicFilter> {
        let needs = self.circuits.get(&id).into_iter().flat_map(|circuit| &circuit.terms().needs);
        needs.filter_map(|need| need.selection.topic.as_ref())
    }

    /// The hashes of the modules that any circuit runs, or is about to.
    pub fn modules(&self) -> BTreeSet<String> {
        self.circuits.values().flat_map(ManagedCircuit::module_hashes).collect()
    }

    /// Whether the circuit is as a config file makes it by default: named, lossless, from now on and for ever.
    pub fn is_standing_from_now(&self, id: CircuitId) -> bool {
        self.circuits.get(&id).is_some_and(ManagedCircuit::is_standing_from_now)
    }

    /// Whether a circuit would have taken in a producer at `provider`. Unless the provider `had_producers`, that is
    /// assumed only for a need that has no producer at all.
    pub fn may_have_missed(&self, id: CircuitId, provider: &ProviderName, had_producers: bool) -> bool {
        self.circuits.get(&id).is_some_and(|circuit| circuit.may_have_missed(provider, had_producers))
    }

    /// Whether a running circuit would take in a producer that it has not heard of.
    pub fn takes_newcomers(&self, id: CircuitId) -> bool {
        self.circuits.get(&id).is_some_and(ManagedCircuit::takes_newcomers)
    }

    /// Whether a circuit may have begun to read a producer at `provider`.
    pub fn reads_at(&self, id: CircuitId, provider: &ProviderName) -> bool {
        self.circuits.get(&id).is_some_and(|circuit| circuit.reads_at(provider))
    }

    /// Whether a registry lookup is one of this manager's.
    pub fn is_asking(&self, ask: AskId) -> bool {
        self.lookups.need_of(ask).is_some()
    }

    pub fn report(&self, id: CircuitId, network: &dyn Network) -> Option<CircuitReport> {
        self.circuits.get(&id).map(|circuit| circuit.report(&self.round_trips, network))
    }

    /// The circuits that depend on an operator at a revoked provider, each with one such provider.
    pub fn stranded<'a>(&'a self, network: &'a dyn Network) -> impl Iterator<Item = (CircuitId, &'a ProviderName)> {
        self.circuits.iter().filter_map(move |(id, circuit)| Some((*id, circuit.stranded_stages(network).next()?.1)))
    }
}
