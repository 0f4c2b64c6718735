//! Carries out what circuits ask of the registry, and remembers which circuit and need each lookup is for.

use std::collections::{BTreeMap, VecDeque};

use hourglass_model::CircuitId;
use hourglass_registry::{AskId, Registry};

use crate::circuit::RegistryAction;

#[derive(Default)]
pub(super) struct Lookups {
    needs: BTreeMap<AskId, (CircuitId, usize)>,
    /// The reverse of `needs`.
    asks: BTreeMap<(CircuitId, usize), AskId>,
    queued: VecDeque<(CircuitId, RegistryAction)>,
}

impl Lookups {
    /// The circuit and the need that a lookup is for. `None` if it was cancelled, or is not the manager's.
    pub(super) fn need_of(&self, ask: AskId) -> Option<(CircuitId, usize)> {
        self.needs.get(&ask).copied()
    }

    pub(super) fn queue(&mut self, circuit: CircuitId, action: RegistryAction) {
        self.queued.push_back((circuit, action));
    }

    pub(super) fn flush(&mut self, registry: &mut Registry) {
        while let Some((circuit, action)) = self.queued.pop_front() {
            match action {
                RegistryAction::Lookup { need, query, watch } => {
                    let ask = registry.ask(query, watch);
                    self.needs.insert(ask, (circuit, need));
                    let earlier = self.asks.insert((circuit, need), ask);
                    assert!(earlier.is_none(), "a need has two lookups");
                }
                RegistryAction::CancelLookup(need) => {
                    if let Some(ask) = self.asks.remove(&(circuit, need)) {
                        self.needs.remove(&ask);
                        registry.cancel(ask);
                    }
                }
                RegistryAction::Announce(listing) => registry.announce(*listing),
                RegistryAction::Withdraw(service) => registry.withdraw(&service),
            }
        }
    }

    pub(super) fn check_invariants(&self, is_live: impl Fn(CircuitId) -> bool) {
        assert!(self.queued.is_empty(), "a circuit asked for the registry in an input that was not lent it");
        assert_eq!(self.needs.len(), self.asks.len(), "the two maps of lookups disagree");
        assert!(self.asks.keys().all(|(circuit, _)| is_live(*circuit)), "a lookup has outlived its circuit");
    }
}

#[cfg(test)]
mod tests {
    use hourglass_model::time::Time;
    use hourglass_registry::Query;

    use super::*;
    use crate::testing::{circuit_id, manager};

    #[test]
    fn a_late_answer_to_a_replaced_lookup_belongs_to_no_need() {
        let mut registry = Registry::new(manager(), None, Time::ZERO);
        let mut lookups = Lookups::default();
        let [first, second] = [(); 2].map(|()| {
            lookups.queue(circuit_id(), RegistryAction::CancelLookup(3));
            lookups.queue(circuit_id(), RegistryAction::Lookup { need: 3, query: Query::default(), watch: true });
            lookups.flush(&mut registry);
            lookups.asks[&(circuit_id(), 3)]
        });
        assert_eq!(lookups.need_of(first), None);
        assert_eq!(lookups.need_of(second), Some((circuit_id(), 3)));
    }
}
