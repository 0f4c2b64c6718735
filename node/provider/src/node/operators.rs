//! The requests and letters about where operators run: surveys, moves, drains and modules.

use std::time::Duration;

use hourglass_circuit_manager::{Bearings, MoveError, Network, Sounding, Survey};
use hourglass_model::{CircuitId, ProviderName};
use hourglass_services::layer::{ModuleError, ModuleRecord};

use super::Node;
use super::requests::{Deferred, Outcome};
use crate::api::{Answer, Caller, DrainView, HostedView, ModuleView, Problem, ProblemKind};
use crate::seam::RequestId;
use crate::settings::Role;
use crate::wire::Text;

const DRAIN_PATIENCE: Duration = Duration::from_secs(10);
const LISTED_OPERATORS: usize = 100;
/// Taking them visits every link.
const BEARINGS_LIFE: Duration = Duration::from_secs(1);

fn module_view(ModuleRecord { hash, bytes, is_stateless, .. }: ModuleRecord) -> ModuleView {
    ModuleView { hash, bytes, stateless: is_stateless }
}

impl From<MoveError> for Problem {
    fn from(error: MoveError) -> Problem {
        let kind = match error {
            MoveError::NoOperator(_) => ProblemKind::NotFound,
            MoveError::NotAllowed(_) => ProblemKind::Forbidden,
            MoveError::Refused(_) => ProblemKind::Conflict,
            MoveError::Unavailable(_) => ProblemKind::Unavailable,
        };
        kind.because(error.to_string())
    }
}

impl Node {
    /// A core's edges may be thousands, and each can say for itself how far it is.
    fn bearings(&self, with_edges: bool) -> Bearings {
        let peers = self.links.linked().filter(|peer| with_edges || peer.role == Role::Core);
        let trips = peers.filter_map(|peer| {
            let trip = self.links.to(&peer.name)?.link.round_trip()?;
            Some((peer.name.clone(), u32::try_from(trip.as_micros()).unwrap_or(u32::MAX)))
        });
        Bearings { home: self.around.identity.home.clone(), round_trips: trips.collect() }
    }

    pub(super) fn locate(&mut self) {
        if self.located_at.is_none_or(|at| self.now.time.since(at) >= BEARINGS_LIFE) {
            self.located_at = Some(self.now.time);
            self.manager.locate(self.bearings(true));
        }
    }

    pub(super) fn answer_survey(&mut self, manager: &ProviderName, Survey { circuit, services }: Survey) {
        let gauges =
            services.into_iter().filter_map(|(name, kin)| Some((name.clone(), self.layer.gauge(&name, circuit, kin)?)));
        let gauges = gauges.collect();
        let place = Some((self.bearings(manager == self.me()), self.layer.vacancy(manager)));
        self.post(manager, Text::Sounding(Sounding { circuit, place, gauges }));
    }

    pub(super) fn move_operator(
        &mut self,
        request: RequestId,
        circuit: &str,
        operator: &str,
        to: ProviderName,
    ) -> Result<Outcome, Problem> {
        let id = self.live_circuit(circuit)?;
        if self.is_core() {
            self.check_is_member(&to)?;
        }
        self.with_manager(|manager, context| manager.move_operator(id, operator, to, context))?;
        self.movers.entry(id).or_default().push(request);
        Ok(Outcome::Later)
    }

    /// Moves end in the order in which they were asked for.
    pub(super) fn on_moved(&mut self, circuit: CircuitId, result: Result<(), MoveError>) {
        let Some(mut waiting) = self.movers.remove(&circuit) else { return };
        let view = result.map_err(Problem::from).and_then(|()| self.circuit_view(&circuit.to_string()));
        self.conclude(waiting.remove(0), view.map(|view| Outcome::Synced(Answer::Circuit(view))));
        self.movers.extend((!waiting.is_empty()).then_some((circuit, waiting)));
    }

    fn check_is_member(&self, name: &ProviderName) -> Result<(), Problem> {
        let member = self.around.directory.get(name).filter(|member| !member.is_revoked());
        member.map(drop).ok_or_else(|| {
            ProblemKind::NotFound
                .because(format!("`{name}` is no member of this network; `hourglass status` lists this core's peers"))
        })
    }

    pub(super) fn drain(
        &mut self,
        request: RequestId,
        provider: ProviderName,
        is_draining: bool,
    ) -> Result<Outcome, Problem> {
        if !self.is_core() {
            let detail = format!("`{}` is an edge, and only a core may drain; run this on a core", self.me());
            return Err(ProblemKind::Forbidden.because(detail));
        }
        self.check_is_member(&provider)?;
        self.drainers.push_back((self.now.time + DRAIN_PATIENCE, provider.clone(), is_draining, request));
        self.post(&provider, Text::Drain(is_draining));
        Ok(Outcome::Later)
    }

    pub(super) fn on_drain(&mut self, from: &ProviderName, draining: bool) {
        if !self.around.is_core(from) {
            return;
        }
        self.layer.set_draining(draining);
        let mut operators =
            Vec::from_iter(self.layer.hosted().into_iter().map(|(circuit, owner, kind, movable)| HostedView {
                circuit: circuit.to_string(),
                name: owner.name.clone(),
                manager: owner.manager.clone(),
                kind: kind.to_owned(),
                movable,
            }));
        operators.sort_by_key(|operator| !operator.movable);
        let remaining = operators.iter().filter(|operator| operator.movable).count() as u64;
        operators.truncate(LISTED_OPERATORS);
        let text = Text::Drained(Some(DrainView { provider: self.me().clone(), draining, remaining, operators }));
        self.deferred.push(Deferred::Letter { to: from.clone(), text });
    }

    /// A provider answers in the order in which it is asked.
    pub(super) fn on_drained(&mut self, from: &ProviderName, view: Option<DrainView>) {
        // A late answer may be to a request that has been given up.
        let answers = |asked: bool| view.as_ref().is_none_or(|view| view.draining == asked);
        let first = self.drainers.iter().position(|(_, provider, asked, _)| provider == from && answers(*asked));
        if let Some((.., request)) = first.and_then(|at| self.drainers.remove(at)) {
            let away =
                || ProblemKind::Unavailable.because(format!("`{from}` is out of reach; try again when it is back"));
            self.reply(request, view.map(Answer::Drain).ok_or_else(away));
        }
    }

    pub(super) fn expire_drainers(&mut self) {
        while let Some((_, provider, ..)) = self.drainers.front().filter(|(until, ..)| *until <= self.now.time) {
            self.on_drained(&provider.clone(), None);
        }
    }

    pub(super) fn add_module(&mut self, file: &[u8], caller: &Caller) -> Result<Outcome, Problem> {
        let token = match caller {
            Caller::Token { name, is_admin: false } => Some(&**name),
            _ => None,
        };
        let (record, created) = self.layer.add_module(file, token, self.manager.modules()).map_err(|error| {
            let kind = if matches!(error, ModuleError::Full) { ProblemKind::Full } else { ProblemKind::Invalid };
            kind.because(error.to_string())
        })?;
        Ok(Outcome::Synced(Answer::Module { created, module: module_view(record) }))
    }

    pub(super) fn module_views(&self) -> Vec<ModuleView> {
        self.layer.modules().into_iter().map(module_view).collect()
    }
}
