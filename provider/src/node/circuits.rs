//! The requests that make, show, renew and delete circuits.

use std::collections::BTreeSet;

use bytes::Bytes;
use hourglass_circuit_manager::{Compiled, Context, Event, Network, Progress, SetupError, Standing, VIEW_CIRCUITS};
use hourglass_hcdl::{Circuit, Endpoint, ProviderName, excerpt};
use hourglass_registry::Registry;
use hourglass_services::flow::{CircuitId, Health};
use hourglass_services::layer::{InboxId, ServiceLayer};
use hourglass_services::time::Now;

use super::Node;
use super::queries::Pending;
use super::requests::Outcome;
use crate::api::{
    Answer, CircuitState, CircuitView, GapView, LinkView, ManagedView, OperatorView, Problem, ProblemKind, SqlRights,
    check_chosen_name,
};
use crate::membership::{Directory, Identity, Signer};
use crate::seam::RequestId;
use crate::settings::{Addresses, Role};
use crate::wire::Text;
use hourglass_services::layer::Loss;

const MAX_NAME_BYTES: usize = 255;

/// Who this provider is and whom it knows, apart from the rest so that its manager can be lent it.
pub(super) struct Surroundings {
    pub(super) identity: Identity,
    pub(super) signer: Signer,
    pub(super) addresses: Addresses,
    pub(super) directory: Directory,
}

impl Surroundings {
    pub(super) fn context<'a>(
        &'a self,
        now: Now,
        layer: &'a mut ServiceLayer,
        registry: &'a mut Registry,
    ) -> Context<'a> {
        Context { now, storage: layer.storage(), registry, network: self }
    }
}

impl Network for Surroundings {
    /// An advertised address wins over an alias, since every machine has a loopback address.
    fn provider_at(&self, address: &str) -> Option<ProviderName> {
        let among = |addresses: &[String]| addresses.iter().any(|known| known.eq_ignore_ascii_case(address));
        if among(&self.addresses.advertised) || among(&self.addresses.aliases) {
            return Some(self.identity.name.clone());
        }
        let advertiser = self.directory.cores().find(|core| among(&core.whereabouts.advertised));
        let core = advertiser.or_else(|| self.directory.cores().find(|core| among(&core.whereabouts.aliases)));
        core.map(|core| core.grant.name.clone())
    }

    fn is_core(&self, provider: &ProviderName) -> bool {
        self.directory.get(provider).is_some_and(|member| member.grant.role == Role::Core)
    }

    fn cores(&self) -> Vec<ProviderName> {
        self.directory.cores().map(|core| core.grant.name.clone()).collect()
    }

    fn parent_of(&self, core: &ProviderName) -> Option<ProviderName> {
        self.directory.get(core)?.whereabouts.parent.clone()
    }

    fn home(&self) -> Option<ProviderName> {
        self.identity.home.clone()
    }

    fn sign(&self, claim: &[u8]) -> Bytes {
        self.signer.sign(claim)
    }
}

impl Node {
    pub(super) fn open_circuit(
        &mut self,
        request: RequestId,
        name: Option<String>,
        circuit: Circuit,
        rights: SqlRights,
    ) -> Result<Outcome, Problem> {
        if let Some(name) = &name {
            check_is_no_export(name)?;
            if let Some(id) = self.manager.find(name) {
                return self.reopen_circuit(request, name, id, &circuit);
            }
            check_chosen_name("circuit", name, MAX_NAME_BYTES)?;
        }
        if circuit.has_query() {
            return Ok(self.ask_for_views(request, Pending { name, circuit, rights }));
        }
        let id = self.begin_circuit(name, circuit, Vec::new())?;
        self.openings.insert(id, vec![(request, true)]);
        Ok(Outcome::Later)
    }

    pub(super) fn begin_circuit(
        &mut self,
        name: Option<String>,
        circuit: Circuit,
        queries: Vec<Compiled>,
    ) -> Result<CircuitId, Problem> {
        // Services that were announced in this same turn must already be there to be found.
        self.carry_layer_events();
        self.locate();
        let id = CircuitId::from_random(self.random.bytes());
        self.manager.open(
            id,
            name,
            circuit,
            queries,
            &mut self.around.context(self.now, &mut self.layer, &mut self.registry),
        )?;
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
        self.manager.renew(id, &mut self.around.context(self.now, &mut self.layer, &mut self.registry));
        Ok(Outcome::Synced(Answer::Opened { created: false, circuit: self.circuit_view(name)? }))
    }

    pub(super) fn on_manager_event(&mut self, event: Event) {
        match event {
            Event::Order { to, order } => self.post(&to, Text::Order(order)),
            Event::Completed(circuit) => self.wake_readers(&InboxId::Circuit(circuit)),
            Event::Moved { circuit, result } => self.on_moved(circuit, result),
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
        self.manager.renew(id, &mut self.around.context(self.now, &mut self.layer, &mut self.registry));
        Ok(Outcome::Now(Answer::Circuit(self.circuit_view(circuit)?)))
    }

    pub(super) fn delete_circuit(&mut self, circuit: &str) -> Result<Outcome, Problem> {
        let id = self.managed_circuit(circuit)?;
        self.manager.owner(id).and_then(|owner| owner.name.as_deref()).map_or(Ok(()), check_is_no_export)?;
        self.manager.delete(id, &mut self.around.context(self.now, &mut self.layer, &mut self.registry));
        Ok(Outcome::Synced(Answer::Done))
    }

    pub(super) fn circuit_views(&mut self) -> Vec<CircuitView> {
        self.locate();
        let ids: BTreeSet<CircuitId> = self.manager.circuits().chain(self.layer.circuits()).collect();
        ids.into_iter().filter_map(|id| self.managed_view(id).or_else(|| self.part_view(id))).collect()
    }

    pub(super) fn circuit_view(&mut self, circuit: &str) -> Result<Box<CircuitView>, Problem> {
        self.locate();
        let view = match self.live_circuit(circuit) {
            Ok(id) => self.managed_view(id),
            Err(problem) => Some(circuit.parse().ok().and_then(|id| self.part_view(id)).ok_or(problem)?),
        };
        view.map(Box::new).ok_or_else(|| ProblemKind::NotFound.because("the circuit is gone"))
    }

    fn managed_view(&self, id: CircuitId) -> Option<CircuitView> {
        let report = self.manager.report(id, &self.around)?;
        let (acked_offset, last_offset, _) = self.layer.offsets(id);
        let link = |link: hourglass_circuit_manager::LinkReport| {
            let seen_here =
                self.layer.feed_backlog(link.flow).or_else(|| Some(self.layer.flow_report(link.flow)?.backlog));
            let view = link_view(link.source, link.sink, link.health, seen_here.unwrap_or(link.backlog));
            LinkView { passed: self.layer.position_of(link.flow), ..view }
        };
        let losses = self.layer.losses(Some(id));
        let (hcdl, lease, waiting_for, unreachable) =
            (report.hcdl, report.lease, report.waiting_for, report.unreachable);
        let (plan, warnings) =
            (report.plan, BTreeSet::from_iter(self.layer.warnings_of(id).into_iter().chain(report.warnings)));
        Some(CircuitView {
            id: id.to_string(),
            name: report.owner.name,
            manager: report.owner.manager,
            state: match report.progress {
                Progress::Starting => CircuitState::Starting,
                Progress::Running => CircuitState::Running,
                Progress::Stalled => CircuitState::Incomplete,
                Progress::Failed => CircuitState::Failed,
                Progress::Complete => CircuitState::Complete,
                Progress::Lapsed => CircuitState::Lapsed,
            },
            operators: report
                .operators
                .into_iter()
                .map(|it| OperatorView { id: it.id, kind: it.kind, provider: it.provider, reason: Some(it.reason) })
                .collect(),
            links: report.links.into_iter().map(link).collect(),
            managed: Some(ManagedView {
                hcdl,
                lease,
                waiting_for,
                unreachable,
                acked_offset,
                last_offset,
                predicted_delay_ms: report.delay.map(|delay| delay.as_micros() as f64 / 1000.0),
                plan,
                warnings,
                gaps: losses.gaps,
                lost_items: losses.items,
                last_gaps: losses.latest.into_iter().map(gap_view).collect(),
            }),
        })
    }

    /// What runs here of another provider's circuit.
    fn part_view(&self, id: CircuitId) -> Option<CircuitView> {
        let part = self.layer.part_report(id).filter(|part| part.owner.manager != *self.me())?;
        Some(CircuitView {
            id: id.to_string(),
            name: part.owner.name,
            manager: part.owner.manager,
            state: CircuitState::Running,
            operators: part
                .operators
                .into_iter()
                .map(|(id, kind)| OperatorView { id, kind, provider: self.me().clone(), reason: None })
                .collect(),
            links: part
                .flows
                .into_iter()
                .map(|(from, to, health, backlog)| link_view(from, to, health, backlog))
                .collect(),
            managed: None,
        })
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

fn link_view(from: Endpoint, to: ProviderName, health: Health, backlog: u64) -> LinkView {
    let (state, detail) = match health {
        Health::Connecting => ("connecting", None),
        Health::Connected => ("connected", None),
        Health::Disconnected => ("disconnected", None),
        Health::Complete | Health::Retired => ("complete", None),
        Health::Refused(refusal) => ("refused", Some(refusal.to_string())),
    };
    LinkView { from, to, state, backlog, passed: None, detail }
}

fn gap_view(Loss { reported, producer, gap, .. }: Loss) -> GapView {
    GapView { time: reported, producer, reason: gap.reason.as_str(), lost: gap.lost }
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
