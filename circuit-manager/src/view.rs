//! What a manager can say of a circuit.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_model::{CircuitId, Endpoint, FlowId, LeaseTerm, ProviderName, REGISTRY};
use hourglass_services::flow::{Health, Owner};

use crate::circuit::{Branch, Managed, Phase};
use crate::drawing::draw;
use crate::need::NeedKind;
use crate::plan::Work;
use crate::realized::{Placement, realize};
use crate::{Manager, Network};

pub struct CircuitReport {
    pub owner: Owner,
    pub progress: Progress,
    pub lease: LeaseTerm,
    pub hcdl: String,
    pub operators: Vec<Placement>,
    /// From the farthest producer to the consumer, if the links on the way have been measured.
    pub delay: Option<Duration>,
    pub links: Vec<LinkReport>,
    pub waiting_for: Vec<String>,
    pub unreachable: Vec<String>,
    /// Where a query's operators run, drawn as a tree.
    pub plan: Option<String>,
    /// All but what this provider's own queries and modules warn of, which its service layer knows.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Starting,
    Running,
    /// Its range has ended, and all that it still waits for is out of reach.
    Stalled,
    /// A module or a query of it has stopped.
    Failed,
    Complete,
    Lapsed,
}

pub struct LinkReport {
    pub flow: FlowId,
    pub source: Endpoint,
    pub sink: ProviderName,
    pub health: Health,
    pub backlog: u64,
}

impl Manager {
    pub fn report(&self, id: CircuitId, network: &dyn Network) -> Option<CircuitReport> {
        let circuit = self.circuits.get(&id)?;
        let (hcdl, operators) = match circuit.phase {
            Phase::Resolving { .. } | Phase::Lapsed => (circuit.record.request.clone(), Vec::new()),
            Phase::Linking { .. } | Phase::Running => {
                let (realized, operators) = realize(circuit, network);
                (realized.to_string(), operators)
            }
        };
        let link = |branch: &Branch| LinkReport {
            flow: branch.flow,
            source: branch.source.clone(),
            sink: circuit.host_of(branch).clone(),
            health: circuit.health_from_here(branch),
            backlog: branch.backlog,
        };
        let mut links: Vec<LinkReport> = circuit.branches.values().map(link).collect();
        links.sort_by(|one, other| one.source.cmp(&other.source));

        let searches = circuit.record.needs.iter().zip(&circuit.searches);
        let searches: Vec<_> =
            searches.filter(|(need, _)| need.kind != NeedKind::Operator && circuit.is_running()).collect();
        let waiting_for = searches.iter().filter(|(_, search)| search.flows.is_empty()).map(|(need, search)| {
            match search.passed_over() {
                Some(why) => format!("a {need} ({why})"),
                None => format!("a {need}"),
            }
        });
        let is_away =
            |it: &&Branch| circuit.health_from_here(it) == Health::Disconnected && !circuit.is_from_helper(it);
        let away = BTreeSet::from_iter(circuit.branches.values().filter(is_away).map(|branch| &branch.source));
        let away = away.into_iter().map(Endpoint::to_string);
        let others = circuit.hosts.iter().filter(|(name, _)| **name != self.me);
        let left_out = searches.iter().filter(|(_, search)| !search.flows.is_empty() && circuit.has_query());
        let left_out =
            left_out.filter_map(|(_, search)| Some(format!("a producer is left out: {}", search.passed_over()?)));
        let own = circuit.hosts.get(&self.me).filter(|host| host.is_awaited());
        let warnings =
            others.map(|(_, host)| host).chain(own).flat_map(|host| &host.warnings).chain(&circuit.review.trouble);
        let stranded = circuit.stranded_stages(network).map(|(stage, host)| {
            format!(
                "{} was at `{host}`, which was revoked, so nothing more comes through it; delete the circuit, and open \
                 it again without that provider",
                circuit.title_of(stage, network)
            )
        });
        let cut_off = searches.iter().any(|(_, search)| search.settled == Some(false));
        Some(CircuitReport {
            owner: circuit.record.owner.clone(),
            progress: circuit.progress(cut_off),
            lease: circuit.lease.term(),
            hcdl,
            operators,
            waiting_for: waiting_for.collect(),
            unreachable: away
                .chain((cut_off || circuit.record.coverage.has_unanswered()).then(|| REGISTRY.to_owned()))
                .collect(),
            links,
            plan: draw(circuit),
            delay: circuit
                .is_running()
                .then(|| circuit.ground(&circuit.record.plan, &self.atlas, network).delay())
                .flatten(),
            warnings: warnings.cloned().chain(left_out).chain(stranded).chain(circuit.doubt.warnings()).collect(),
        })
    }

    /// The circuits that depend on an operator at a revoked provider, each with one such provider.
    pub fn stranded<'a>(&'a self, network: &'a dyn Network) -> impl Iterator<Item = (CircuitId, &'a ProviderName)> {
        self.circuits.iter().filter_map(move |(id, circuit)| Some((*id, circuit.stranded_stages(network).next()?.1)))
    }
}

impl Managed {
    /// The stages whose host was revoked, with that host. Their state is there, so they cannot move. An edge's helper
    /// is left out, since it served only the producers that have gone with it.
    fn stranded_stages<'a>(&'a self, network: &'a dyn Network) -> impl Iterator<Item = (usize, &'a ProviderName)> {
        let (plan, is_live) = (&self.record.plan, self.is_running() && !self.record.complete);
        plan.stages.iter().enumerate().filter_map(move |(index, stage)| {
            let host = &stage.endpoint.provider;
            let is_lost = is_live && *host != self.record.owner.manager && network.is_revoked(host);
            (is_lost && (network.is_core(host) || !matches!(stage.work, Work::Helper(_)))).then_some((index, host))
        })
    }

    pub(crate) fn has_query(&self) -> bool {
        self.record.plan.stages.iter().any(|stage| stage.kind() == "query")
    }

    /// What a helper last said of a branch means nothing while that helper is itself out of reach.
    fn health_from_here(&self, branch: &Branch) -> Health {
        let is_cut_off = self.helpers_after(branch).any(|helper| helper.health() == Health::Disconnected);
        if is_cut_off { Health::Disconnected } else { branch.health() }
    }

    fn progress(&self, cut_off: bool) -> Progress {
        let is_away = |branch: &Branch| self.health_from_here(branch) == Health::Disconnected;
        let is_idle = |branch: &Branch| {
            !self.is_from_producer(branch) && branch.health() == Health::Connected && branch.backlog == 0
        };
        let is_stalled = || {
            (cut_off && !self.record.closed || self.branches.values().any(is_away))
                && self.branches.values().all(|branch| self.is_done(branch) || is_away(branch) || is_idle(branch))
        };
        match self.phase {
            Phase::Resolving { .. } | Phase::Linking { .. } => Progress::Starting,
            Phase::Lapsed => Progress::Lapsed,
            Phase::Running if self.record.complete => Progress::Complete,
            Phase::Running if self.record.sealed && is_stalled() => Progress::Stalled,
            Phase::Running if self.has_failed() => Progress::Failed,
            Phase::Running => Progress::Running,
        }
    }
}
