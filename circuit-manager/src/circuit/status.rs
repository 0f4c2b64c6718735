//! Read-only questions about a circuit.

use hourglass_model::time::Time;
use hourglass_model::{Delivery, LeaseTerm, ProviderName, REGISTRY};
use hourglass_services::flow::Begin;
use hourglass_services::layer::DAY;
use hourglass_storage::Commit;

use super::ManagedCircuit;
use crate::need::Need;
use crate::placer::{CostModel, RoundTrips, Subject};
use crate::setup::Phase;
use crate::terms::Terms;
use crate::view::{self, Realized};
use crate::{CircuitReport, CircuitState, Network, Progress};

impl ManagedCircuit {
    pub(crate) fn terms(&self) -> &Terms {
        &self.terms
    }

    pub(crate) fn lease(&self) -> LeaseTerm {
        self.lease.term()
    }

    pub(crate) fn standing(&self) -> CircuitState {
        match self.setup.phase() {
            Phase::Resolving { .. } | Phase::Linking { .. } => CircuitState::SettingUp,
            Phase::Starting { .. } | Phase::Running if self.ending.is_complete() => CircuitState::Complete,
            Phase::Starting { .. } | Phase::Running => CircuitState::Running,
            Phase::Lapsed | Phase::Deleted => CircuitState::Lapsed,
        }
    }

    /// Whether the circuit's assignments wait for a later commit than `synced`.
    pub(crate) fn awaits_plan_sync(&self, synced: Commit) -> bool {
        self.hosts.awaits_plan_sync(synced)
    }

    pub(crate) fn has_stages(&self) -> bool {
        !self.layout.plan().stages.is_empty()
    }

    pub(crate) fn module_hashes(&self) -> Vec<String> {
        match self.setup.phase() {
            Phase::Resolving { request, .. } => request.module_hashes().cloned().collect(),
            _ => self.layout.plan().stages.iter().filter_map(|stage| Some(stage.module()?.hash.clone())).collect(),
        }
    }

    pub(crate) fn is_standing_from_now(&self) -> bool {
        self.terms.owner.name.is_some()
            && self.terms.begin == Begin::Creation
            && self.terms.delivery == Delivery::Lossless
            && self.ending.until().is_none()
            && self.lease.expires() == Time::NEVER
    }

    pub(crate) fn may_have_missed(&self, provider: &ProviderName, had_producers: bool) -> bool {
        self.open_needs().any(|(index, need)| {
            need.provider.as_ref().is_none_or(|wanted| wanted == provider)
                && (had_producers || !self.layout.branches().fills(index))
        })
    }

    pub(crate) fn takes_newcomers(&self) -> bool {
        self.setup.is_running() && !self.ending.is_closed() && self.open_needs().next().is_some()
    }

    pub(crate) fn reads_at(&self, provider: &ProviderName) -> bool {
        self.layout.producer_branches().any(|branch| branch.source.provider == *provider && !branch.is_unbegun)
    }

    /// The stages that the circuit has lost because their host was revoked, with that host.
    pub(crate) fn stranded_stages<'a>(
        &'a self,
        network: &'a dyn Network,
    ) -> impl Iterator<Item = (usize, &'a ProviderName)> {
        (self.standing() == CircuitState::Running).then(|| self.layout.stranded_stages(network)).into_iter().flatten()
    }

    pub(crate) fn report(&self, round_trips: &RoundTrips, network: &dyn Network) -> CircuitReport {
        let (hcdl, operators) = if self.setup.is_resolving() || self.setup.has_lapsed() {
            (self.terms.request.clone(), Vec::new())
        } else {
            Realized::new(&self.terms, &self.layout, network).into_hcdl(&self.terms, self.lease(), self.ending.until())
        };
        let is_running = self.setup.is_running();
        let mut unreachable = view::unreachable_sources(&self.layout);
        if (is_running && self.searches.is_cut_off()) || self.coverage.has_unanswered() {
            unreachable.push(REGISTRY.to_owned());
        }
        CircuitReport {
            owner: self.terms.owner.clone(),
            progress: self.progress(),
            lease: self.lease(),
            hcdl,
            operators,
            delay: if is_running { self.cost_model(round_trips, network).delay() } else { None },
            links: view::links(&self.layout),
            waiting_for: if is_running { view::waiting_for(&self.layout, &self.searches) } else { Vec::new() },
            unreachable,
            plan: view::draw(&self.layout, &self.terms.needs),
            group_columns: self.layout.plan().group_columns(),
            warnings: self.warnings(network),
        }
    }

    fn progress(&self) -> Progress {
        let awaits_registry = self.searches.is_cut_off() && !self.ending.is_closed();
        match self.standing() {
            CircuitState::SettingUp => Progress::Starting,
            CircuitState::Lapsed => Progress::Lapsed,
            CircuitState::Complete => Progress::Complete,
            CircuitState::Running if self.ending.is_sealed() && view::is_stalled(&self.layout, awaits_registry) => {
                Progress::Stalled
            }
            CircuitState::Running if self.hosts.has_failure() => Progress::Failed,
            CircuitState::Running => Progress::Running,
        }
    }

    fn warnings(&self, network: &dyn Network) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.hosts.warnings().chain(self.rebalancer.warning()).cloned());
        if self.setup.is_running() {
            warnings.extend(view::left_out_warnings(&self.layout, &self.searches));
        }
        warnings.extend(self.stranded_stages(network).map(|(stage, host)| {
            format!(
                "{} was at `{host}`, which was revoked, so nothing more comes through it; delete the circuit, and open \
                 it again without that provider",
                self.title_of(stage, network)
            )
        }));
        warnings.extend(self.recovery.warnings());
        warnings
    }

    /// Call after a rollback. Whether the circuit may have had a producer since the backup that will not tell it of
    /// the items that it has lost.
    pub(super) fn may_have_forgotten_producers(&self) -> bool {
        let has_remote_stage = self.layout.plan().stages.iter().any(|stage| stage.host() != self.terms.manager());
        // A provider is assumed to retain its items for a day.
        let may_have_expired = self.terms.birth.time_away() >= DAY;
        let may_pick_another = |need: &Need| has_remote_stage && need.wants_one() && need.service.is_none();
        !self.ending.is_closed() && self.open_needs().any(|(_, need)| may_have_expired || may_pick_another(need))
    }

    /// The needs that one more producer could fill, with their indices.
    fn open_needs(&self) -> impl Iterator<Item = (usize, &Need)> {
        let needs = self.terms.producer_needs().map(|index| (index, &self.terms.needs[index]));
        needs.filter(|(index, need)| {
            !self.layout.branches().fills(*index) || (!need.wants_one() && need.service.is_none())
        })
    }

    /// What messages call a stage: the id that the circuit's report shows, and that a move takes.
    pub(super) fn title_of(&self, stage: usize, network: &dyn Network) -> String {
        Realized::new(&self.terms, &self.layout, network).title_of(self.layout.plan(), stage)
    }

    /// The running circuit, as the placer sees it.
    pub(super) fn subject(&self) -> Subject<'_> {
        Subject::Running { layout: &self.layout, hosts: &self.hosts }
    }

    pub(super) fn cost_model<'a>(&'a self, round_trips: &'a RoundTrips, network: &'a dyn Network) -> CostModel<'a> {
        CostModel::new(self.subject(), self.surveys.replies(), round_trips, network)
    }
}
