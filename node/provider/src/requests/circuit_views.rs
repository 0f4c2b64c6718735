//! Describes circuits for the API: in full if they are managed here, and otherwise the fragment that runs here.

use std::collections::BTreeSet;

use hourglass_circuit_manager::{LinkReport, Progress};
use hourglass_model::{CircuitId, Endpoint, ProviderName};
use hourglass_services::flow::Health;
use hourglass_services::layer::ReportedGap;

use super::Circuits;
use crate::api::{CircuitState, CircuitView, GapView, LinkView, ManagedView, OperatorView, Problem, ProblemKind};

impl Circuits<'_> {
    pub(crate) fn views(&mut self) -> Vec<CircuitView> {
        self.update_round_trips();
        let ids: BTreeSet<CircuitId> = self.manager.circuits().chain(self.layer.circuits()).collect();
        ids.into_iter().filter_map(|id| self.managed_view(id).or_else(|| self.fragment_view(id))).collect()
    }

    pub(crate) fn renew_and_view(&mut self, circuit: &str) -> Result<Box<CircuitView>, Problem> {
        self.renew(circuit)?;
        self.view(circuit)
    }

    pub(crate) fn view(&mut self, circuit: &str) -> Result<Box<CircuitView>, Problem> {
        self.update_round_trips();
        let view = match self.find_live(circuit) {
            Ok(id) => self.managed_view(id),
            Err(problem) => Some(circuit.parse().ok().and_then(|id| self.fragment_view(id)).ok_or(problem)?),
        };
        view.map(Box::new).ok_or_else(|| ProblemKind::NotFound.because("the circuit is gone"))
    }

    fn managed_view(&self, id: CircuitId) -> Option<CircuitView> {
        let report = self.manager.report(id, self.membership)?;
        let (acked_offset, last_offset, _) = self.layer.offsets(id);
        let link = |link: LinkReport| {
            let seen_here =
                self.layer.source_backlog(link.flow).or_else(|| Some(self.layer.flow_report(link.flow)?.backlog));
            let view = link_view(link.source, link.sink, link.health, seen_here.unwrap_or(link.backlog));
            LinkView { passed: self.layer.position_of(link.flow), ..view }
        };
        let counts = self.layer.gap_counts(Some(id));
        let warnings = BTreeSet::from_iter(self.layer.warnings_of(id).into_iter().chain(report.warnings));
        Some(CircuitView {
            id: id.to_string(),
            name: report.owner.name,
            manager: report.owner.manager,
            state: match report.progress {
                Progress::Starting => CircuitState::Starting,
                Progress::Running => CircuitState::Running,
                Progress::Stalled if self.layer.is_working_on(id) => CircuitState::Running,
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
                hcdl: report.hcdl,
                lease: report.lease,
                waiting_for: report.waiting_for,
                unreachable: report.unreachable,
                acked_offset,
                last_offset,
                predicted_delay_ms: report.delay.map(|delay| delay.as_micros() as f64 / 1000.0),
                plan: report.plan,
                group_columns: report.group_columns,
                warnings,
                gaps: counts.gaps,
                history_gaps: counts.history_gaps,
                lost_items: counts.items,
                last_gaps: counts.latest.into_iter().map(gap_view).collect(),
            }),
        })
    }

    /// The fragment of another provider's circuit that runs here.
    fn fragment_view(&self, id: CircuitId) -> Option<CircuitView> {
        let fragment =
            self.layer.fragment_report(id).filter(|fragment| fragment.owner.manager != *self.membership.name())?;
        Some(CircuitView {
            id: id.to_string(),
            name: fragment.owner.name,
            manager: fragment.owner.manager,
            state: CircuitState::Running,
            operators: fragment
                .operators
                .into_iter()
                .map(|(id, kind)| OperatorView { id, kind, provider: self.membership.name().clone(), reason: None })
                .collect(),
            links: fragment
                .flows
                .into_iter()
                .map(|(from, to, health, backlog)| link_view(from, to, health, backlog))
                .collect(),
            managed: None,
        })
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

fn gap_view(ReportedGap { reported, producer, gap, .. }: ReportedGap) -> GapView {
    GapView { time: reported, producer, reason: gap.reason.as_str(), lost: gap.lost, history: gap.is_history }
}
