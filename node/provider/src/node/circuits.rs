//! The requests that make, renew and delete circuits.

use std::collections::BTreeSet;

use hourglass_circuit_manager::{Compiled, Event, SetupError, Standing, VIEW_CIRCUITS};
use hourglass_hcdl::Circuit;
use hourglass_model::entry::GapReason;
use hourglass_model::{CircuitId, excerpt};
use hourglass_services::layer::InboxId;

use super::Node;
use super::queries::Pending;
use super::requests::{Outcome, needs_admin};
use crate::api::{Answer, Caller, Problem, ProblemKind, check_chosen_name};
use crate::rejected;
use crate::seam::RequestId;
use crate::tokens::{Ownership, Thing};
use crate::wire::Text;

const MAX_NAME_BYTES: usize = 255;

impl Node {
    pub(super) fn open_circuit(&mut self, request: RequestId, asked: Pending) -> Result<Outcome, Problem> {
        if let Some(name) = &asked.name {
            check_is_no_export(name)?;
            if let Some(id) = self.manager.find(name) {
                return self.reopen_circuit(request, name, id, &asked.circuit);
            }
            check_chosen_name("circuit", name, MAX_NAME_BYTES)?;
        }
        if asked.circuit.has_query() {
            return Ok(self.ask_for_views(request, asked));
        }
        let id = self.begin_circuit(asked.name, asked.circuit, Vec::new(), &asked.caller)?;
        self.openings.insert(id, vec![(request, true)]);
        Ok(Outcome::Later)
    }

    pub(super) fn begin_circuit(
        &mut self,
        name: Option<String>,
        circuit: Circuit,
        queries: Vec<Compiled>,
        maker: &Caller,
    ) -> Result<CircuitId, Problem> {
        if rejected::is_read_by(&circuit, &queries) {
            if !maker.is_admin() {
                return Err(needs_admin());
            }
            rejected::check_confined(&circuit, self.me())?;
            self.layer.open_rejected();
        }
        // Services that were announced in this same turn must already be there to be found.
        self.carry_layer_events();
        self.locate();
        let id = CircuitId::from_random(self.random.bytes());
        self.with_manager(|manager, context| manager.open(id, name, circuit, queries, context))?;
        self.record_ownership(&Ownership::new(Thing::Circuit(id), maker));
        self.layer.open_inbox(id);
        Ok(id)
    }

    pub(super) fn reopen_circuit(
        &mut self,
        request: RequestId,
        name: &str,
        id: CircuitId,
        circuit: &Circuit,
    ) -> Result<Outcome, Problem> {
        self.live_circuit(name)?;
        if !self.manager.was_asked_as(id, circuit) {
            let detail = format!(
                "the circuit `{name}` exists and was asked for differently; delete it first, or use another name"
            );
            return Err(ProblemKind::Conflict.because(detail));
        }
        if let Some(waiting) = self.openings.get_mut(&id) {
            waiting.push((request, false));
            return Ok(Outcome::Later);
        }
        self.with_manager(|manager, context| manager.renew(id, context));
        Ok(Outcome::Synced(Answer::Opened { created: false, circuit: self.circuit_view(name)? }))
    }

    pub(super) fn on_manager_event(&mut self, event: Event) {
        match event {
            Event::Order { to, order } => self.post(&to, Text::Order(order)),
            Event::AwaitsDisk => self.note_failing_disk(&self.me().clone(), true),
            Event::Completed(circuit) => self.wake_readers(&InboxId::Circuit(circuit)),
            // It belongs to no flow, since the flows that it concerns may be the forgotten ones.
            Event::WentBack(circuit) => self.layer.report_circuit_gap(circuit, None, GapReason::Diverged),
            Event::Moved { circuit, result } => self.on_moved(circuit, result),
            Event::Recorded(circuit) => {
                self.rollbacks.on_new_circuit(circuit, &mut self.layer, &self.manager, self.now);
                // Its sources send what they kept, but the lost disk held unread lines, and new producers kept nothing.
                if self.layer.has_lately_replaced_member() && self.manager.is_standing_from_now(circuit) {
                    self.layer.report_circuit_gap(circuit, None, GapReason::Diverged);
                }
            }
            Event::SetUp { circuit, result } => {
                let view = result.map_err(Problem::from).and_then(|()| self.circuit_view(&circuit.to_string()));
                for (request, created) in self.openings.remove(&circuit).unwrap_or_default() {
                    match view.clone() {
                        Ok(circuit) => self.reply_when_synced(request, Answer::Opened { created, circuit }),
                        Err(problem) => self.reply(request, Err(problem)),
                    }
                }
            }
        }
    }

    /// A crash in the middle of a set-up leaves an inbox that no circuit was ever recorded for.
    pub(super) fn drop_unmanaged_inboxes(&mut self) {
        let me = self.me().clone();
        for circuit in
            self.layer.inboxes().filter(|circuit| self.manager.standing(*circuit).is_none()).collect::<Vec<_>>()
        {
            self.layer.drop_circuit(circuit, &me);
        }
        // Salvage can keep a circuit and lose its inbox, with the lines that had been delivered to it.
        let inboxes = BTreeSet::from_iter(self.layer.inboxes());
        for circuit in self.manager.circuits().filter(|circuit| !inboxes.contains(circuit)) {
            if !matches!(self.manager.standing(circuit), Some(Standing::Lapsed)) {
                self.layer.open_inbox(circuit);
                self.layer.report_setback(circuit);
            }
        }
    }

    fn managed_circuit(&self, circuit: &str) -> Result<CircuitId, Problem> {
        self.manager.find(circuit).ok_or_else(|| {
            let manager = circuit.parse().ok().and_then(|id| self.layer.owner_of(id)).map(|owner| &owner.manager);
            ProblemKind::NotFound.because(match manager.filter(|manager| *manager != self.me()) {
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

    pub(super) fn live_circuit(&self, circuit: &str) -> Result<CircuitId, Problem> {
        Some(self.managed_circuit(circuit)?).filter(|id| self.manager.standing(*id) != Some(Standing::Lapsed)).ok_or_else(|| {
            ProblemKind::Gone.because(format!(
                "the lease of circuit `{circuit}` lapsed, so it has missed items; delete it, and make it again with `from` set to catch up"
            ))
        })
    }

    pub(super) fn renew_circuit(&mut self, circuit: &str) -> Result<Outcome, Problem> {
        let id = self.live_circuit(circuit)?;
        self.with_manager(|manager, context| manager.renew(id, context));
        Ok(Outcome::Now(Answer::Circuit(self.circuit_view(circuit)?)))
    }

    pub(super) fn delete_circuit(&mut self, circuit: &str) -> Result<Outcome, Problem> {
        let id = self.managed_circuit(circuit)?;
        self.manager.owner(id).and_then(|owner| owner.name.as_deref()).map_or(Ok(()), check_is_no_export)?;
        self.with_manager(|manager, context| manager.delete(id, context));
        Ok(Outcome::Synced(Answer::Done))
    }
}

fn check_is_no_export(name: &str) -> Result<(), Problem> {
    match name.starts_with(VIEW_CIRCUITS) {
        true => Err(ProblemKind::Invalid.because(format!(
            "a circuit named `{VIEW_CIRCUITS}..` runs an exported view; use CREATE EXPORTED VIEW and DROP VIEW"
        ))),
        false => Ok(()),
    }
}

impl From<SetupError> for Problem {
    fn from(error: SetupError) -> Problem {
        let kind = match error {
            SetupError::UnknownAddress(_)
            | SetupError::NoMatch { .. }
            | SetupError::Host { .. }
            | SetupError::NoModule(_)
            | SetupError::NoPlace(_) => ProblemKind::NoMatch,
            SetupError::ConsumerElsewhere { .. } | SetupError::Contradiction(_) | SetupError::TooManyNeeds(_) => {
                ProblemKind::Invalid
            }
            SetupError::NotAllowed { .. } => ProblemKind::Forbidden,
            SetupError::Unreachable(_) => ProblemKind::Unavailable,
            SetupError::Deleted => ProblemKind::Conflict,
        };
        kind.because(error.to_string())
    }
}
