//! Creating, finding, renewing, moving and deleting the circuits that this provider manages.

use std::collections::BTreeSet;

use hourglass_circuit_manager::{CircuitState, Compiled, Context, Manager, PeerRoundTrips, VIEW_CIRCUITS};
use hourglass_hcdl::Circuit;
use hourglass_model::time::Now;
use hourglass_model::{CircuitId, ProviderName, excerpt};
use hourglass_registry::Registry;
use hourglass_services::layer::{Holdings, ServiceLayer};

use super::permissions::record_ownership;
use crate::api::{Caller, Problem, ProblemKind, SqlRights, check_chosen_name};
use crate::membership::Membership;
use crate::peers::Peers;
use crate::tokens::{Ownership, Resource};
use crate::wire::Body;

const MAX_NAME_BYTES: usize = 255;

/// The circuit manager with all that it must be lent.
pub(crate) struct Circuits<'a> {
    pub(crate) manager: &'a mut Manager,
    pub(crate) layer: &'a mut ServiceLayer,
    pub(crate) registry: &'a mut Registry,
    pub(crate) membership: &'a Membership,
    /// Only for the round trips.
    pub(crate) peers: &'a mut Peers,
    pub(crate) now: Now,
}

/// A request to open a circuit.
pub(crate) struct CircuitRequest {
    pub(crate) name: Option<String>,
    pub(crate) circuit: Circuit,
    pub(crate) rights: SqlRights,
    pub(crate) caller: Caller,
}

impl Circuits<'_> {
    pub(crate) fn with_manager<T>(&mut self, call: impl FnOnce(&mut Manager, &mut Context<'_>) -> T) -> T {
        let storage = self.layer.storage();
        call(self.manager, &mut Context { now: self.now, storage, registry: self.registry, network: self.membership })
    }

    /// Gives the manager this provider's round trips, which it needs to place operators and to predict delays.
    pub(super) fn update_round_trips(&mut self) {
        if let Some(round_trips) = self.peers.take_fresh_round_trips(self.now.time) {
            self.manager
                .set_own_round_trips(PeerRoundTrips { home: self.membership.home_name().cloned(), round_trips });
        }
    }

    /// Finds a circuit that is managed here, by its id or its name.
    fn find(&self, circuit: &str) -> Result<CircuitId, Problem> {
        self.manager.find(circuit).ok_or_else(|| {
            let manager = circuit.parse().ok().and_then(|id| self.layer.owner_of(id)).map(|owner| &owner.manager);
            ProblemKind::NotFound.because(match manager.filter(|manager| *manager != self.membership.name()) {
                Some(manager) => {
                    format!("circuit {circuit} only passes through this provider; ask its manager, `{manager}`")
                }
                None => format!(
                    "this provider has no circuit `{}`; it may have been deleted, or its lease may have lapsed",
                    excerpt(circuit)
                ),
            })
        })
    }

    /// Like [`find`](Self::find), but refuses a circuit whose lease has lapsed.
    pub(super) fn find_live(&self, circuit: &str) -> Result<CircuitId, Problem> {
        let id = self.find(circuit)?;
        if self.manager.standing(id) == Some(CircuitState::Lapsed) {
            return Err(ProblemKind::Gone.because(format!(
                "the lease of circuit `{circuit}` lapsed, so it has missed items; delete it, and make it again with \
                 `from` set to catch up"
            )));
        }
        Ok(id)
    }

    /// The circuit that already has the requested name, if any. It is an error if that circuit differs from the
    /// request, or if a new circuit may not have the name.
    pub(crate) fn find_existing(&self, request: &CircuitRequest) -> Result<Option<CircuitId>, Problem> {
        let Some(name) = &request.name else { return Ok(None) };
        check_is_no_export(name)?;
        if self.manager.find(name).is_none() {
            return check_chosen_name("circuit", name, MAX_NAME_BYTES).map(|()| None);
        }
        let id = self.find_live(name)?;
        if !self.manager.was_asked_as(id, &request.circuit) {
            return Err(ProblemKind::Conflict.because(format!(
                "the circuit `{name}` exists and was asked for differently; delete it first, or use another name"
            )));
        }
        Ok(Some(id))
    }

    /// Starts the setup of a new circuit. The manager reports how it ends.
    pub(crate) fn create(
        &mut self,
        id: CircuitId,
        name: Option<String>,
        circuit: Circuit,
        queries: Vec<Compiled>,
        maker: &Caller,
    ) -> Result<(), Problem> {
        self.update_round_trips();
        self.with_manager(|manager, context| manager.open(id, name, circuit, queries, context))?;
        record_ownership(&Ownership::new(Resource::Circuit(id), maker), self.layer, self.manager);
        self.layer.open_inbox(id);
        Ok(())
    }

    pub(super) fn renew(&mut self, circuit: &str) -> Result<CircuitId, Problem> {
        let id = self.find_live(circuit)?;
        self.with_manager(|manager, context| manager.renew(id, context));
        Ok(id)
    }

    /// From now on, the circuit takes only items from before this moment.
    pub(crate) fn end_now(&mut self, circuit: &str) -> Result<(), Problem> {
        let id = self.find_live(circuit)?;
        self.with_manager(|manager, context| manager.end_now(id, context));
        Ok(())
    }

    pub(crate) fn delete(&mut self, circuit: &str) -> Result<(), Problem> {
        let id = self.find(circuit)?;
        if let Some(name) = self.manager.owner(id).and_then(|owner| owner.name.as_deref()) {
            check_is_no_export(name)?;
        }
        self.with_manager(|manager, context| manager.delete(id, context));
        Ok(())
    }

    /// Deletes the circuit of an exported view with its store, if there is one.
    pub(crate) fn delete_export(&mut self, name: &str) {
        if let Some(id) = self.manager.find(name) {
            self.layer.withdraw_stores(id);
            self.with_manager(|manager, context| manager.delete(id, context));
        }
    }

    /// Starts a move. The manager reports how it ends.
    pub(crate) fn move_operator(
        &mut self,
        circuit: &str,
        operator: &str,
        to: ProviderName,
    ) -> Result<CircuitId, Problem> {
        let id = self.find_live(circuit)?;
        // An edge does not know all the members.
        if self.membership.is_core() {
            self.membership.check_is_member(&to)?;
        }
        self.with_manager(|manager, context| manager.move_operator(id, operator, to, context))?;
        Ok(id)
    }

    /// Tells a host which of its circuits still exist.
    pub(crate) fn answer_liveness_check(&mut self, host: &ProviderName, circuits: Vec<(CircuitId, Holdings)>) -> Body {
        let mut alive = Vec::new();
        let mut gone = Vec::new();
        for (circuit, holdings) in circuits {
            match self.manager.on_liveness_check(host, circuit, holdings, self.now.time) {
                true => alive.push(circuit),
                false => gone.push(circuit),
            }
        }
        Body::LivenessReply { alive, gone }
    }

    /// At the start, makes the service layer's inboxes match the manager's circuits.
    pub(crate) fn reconcile_inboxes(&mut self) {
        // A crash in the middle of a setup leaves an inbox whose circuit was never recorded.
        let orphans = Vec::from_iter(self.layer.inboxes().filter(|circuit| self.manager.standing(*circuit).is_none()));
        for circuit in orphans {
            self.layer.drop_circuit(circuit, self.membership.name());
        }
        // Salvage can keep a circuit and lose its inbox, with the lines that had been delivered to it.
        let inboxes = BTreeSet::from_iter(self.layer.inboxes());
        for circuit in self.manager.circuits().filter(|circuit| !inboxes.contains(circuit)) {
            if self.manager.standing(circuit) != Some(CircuitState::Lapsed) {
                self.layer.open_inbox(circuit);
                self.layer.report_setback(circuit);
            }
        }
    }
}

fn check_is_no_export(name: &str) -> Result<(), Problem> {
    if name.starts_with(VIEW_CIRCUITS) {
        return Err(ProblemKind::Invalid.because(format!(
            "a circuit named `{VIEW_CIRCUITS}..` runs an exported view; use CREATE EXPORTED VIEW and DROP VIEW"
        )));
    }
    Ok(())
}
