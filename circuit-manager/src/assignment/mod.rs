//! Builds the assignment that tells a host what to run of a circuit.

mod flows;
mod leftovers;

use std::collections::BTreeSet;

use hourglass_model::operator::Scope;
use hourglass_model::{Endpoint, LeaseTerm, ProviderName, Until};
use hourglass_services::flow::Begin;
use hourglass_services::layer::{FragmentSpec, StageKind, StageSpec, Transit};

pub(crate) use leftovers::Leftovers;

use crate::coverage::Coverage;
use crate::ending::Ending;
use crate::hosts::Due;
use crate::layout::{Branch, Layout};
use crate::migration::Migration;
use crate::plan::Work;
use crate::recovery::{Recovery, backup};
use crate::terms::Terms;
use crate::versions::Versions;
use crate::{Assignment, Network};

/// Everything that an assignment depends on. If any of it changes, the hosts that it concerns must be assigned again.
pub(crate) struct AssignmentBuilder<'a> {
    pub(crate) terms: &'a Terms,
    pub(crate) lease: LeaseTerm,
    pub(crate) is_running: bool,
    pub(crate) layout: &'a Layout,
    pub(crate) versions: &'a Versions,
    pub(crate) coverage: &'a Coverage,
    pub(crate) ending: &'a Ending,
    pub(crate) migration: &'a Migration,
    pub(crate) recovery: &'a Recovery,
    pub(crate) network: &'a dyn Network,
}

/// One copy of a stage. A stage has two copies while it moves.
pub(crate) struct StageCopy<'a> {
    stage: usize,
    endpoint: &'a Endpoint,
    /// As in `Stage::copy`.
    number: u64,
    transit: Option<Transit>,
}

impl AssignmentBuilder<'_> {
    pub(crate) fn build(&self, Due { host, serial, flows }: &Due) -> Assignment {
        let layout = self.layout;
        let is_whole = flows.is_none();
        let branches: Vec<&Branch> = match flows {
            // A flow may have been removed since it was marked.
            Some(flows) => flows.iter().filter_map(|flow| layout.branches().get(*flow)).collect(),
            None => layout.branches().iter().collect(),
        };
        // A host that lost its fragment must not take in again what no stage will pass on.
        let is_finished = |branch: &Branch| self.ending.is_complete() && layout.sink_of(branch).stage.is_some();
        let inputs = branches.into_iter().filter(|branch| layout.host_of(branch) == host && !is_finished(branch));
        let arriving = self.migration.uncommitted().filter(|moving| is_whole && moving.other().provider == *host);
        let snapshot = arriving.map(|moving| self.snapshot_attachment(moving));
        let keeps_backup = is_whole && backup::is_kept_by(host, layout, self.migration, self.versions);
        let fragment = FragmentSpec {
            circuit: self.terms.id,
            owner: self.terms.owner.clone(),
            birth: self.terms.birth,
            plan_version: self.versions.current(),
            stages: is_whole
                .then(|| copies_at(host, layout, self.migration).map(|copy| self.stage_spec(copy)).collect()),
            flows: inputs.map(|branch| self.attachment(branch)).chain(snapshot).collect(),
            running: self.is_running,
            is_complete: self.ending.is_complete(),
            is_provisional: self.recovery.is_provisional() && !layout.hosts_only_helpers(host),
            placed: Some(self.versions.placed()),
            plan: keeps_backup.then(|| backup::write(self.terms.id, layout, self.versions, self.network)),
        };
        Assignment { serial: *serial, fragment }
    }

    fn stage_spec(&self, StageCopy { stage, endpoint, number, transit }: StageCopy<'_>) -> StageSpec {
        let plan = self.layout.plan();
        StageSpec {
            service: endpoint.service.clone(),
            kind: match &plan.stages[stage].work {
                Work::BuiltIn(kind) => kind.clone(),
                Work::Query(_) | Work::Helper(_) => StageKind::Engine(plan.program_of(stage)),
                Work::Operator { .. } => unreachable!("a host does not run an application's operator"),
            },
            allow: self.layout.readers().get(&stage).cloned(),
            snapshot: self.layout.snapshot_service(stage, number),
            transit,
            has_moved: number > 0,
            site_position: plan.allotment_of(stage),
            scope: plan.stages[stage].is_query().then(|| self.scope_of(stage)),
        }
    }

    /// The range of time and the producers that a query's root answers for.
    fn scope_of(&self, root: usize) -> Scope {
        let created = self.terms.birth.manager_wall();
        let from = match self.terms.begin {
            Begin::Creation => Some(created),
            Begin::Earlier(ago) => Some(created.saturating_sub(ago)),
            Begin::EventTime(from) => Some(from),
            Begin::Oldest => None,
        };
        let until = self.ending.until().map(|until| if let Until::At(time) = until { time } else { created });
        let ended_at =
            until.filter(|until| self.ending.is_sealed() || *until <= created).map(|until| until.max(created));
        let needs = Vec::from_iter(self.layout.plan().needs_below(root));
        let left_out = BTreeSet::from_iter(needs.iter().flat_map(|need| self.coverage.left_out(*need)).cloned());
        let is_cut_off = needs.iter().any(|need| self.coverage.is_unanswered(*need));
        Scope { from, until, ended_at, left_out: left_out.into_iter().collect(), is_cut_off }
    }
}

/// The copies of stages that a host runs. An application runs its own operators, so those are left out.
pub(crate) fn copies_at<'a>(
    host: &'a ProviderName,
    layout: &'a Layout,
    migration: &'a Migration,
) -> impl Iterator<Item = StageCopy<'a>> {
    let stages = &layout.plan().stages;
    let planned = stages.iter().enumerate().map(|(index, stage)| StageCopy {
        stage: index,
        endpoint: &stage.endpoint,
        number: stage.copy,
        transit: migration.leaving(index).map(Transit::Leaving),
    });
    let other = migration.current().map(|moving| StageCopy {
        stage: moving.stage(),
        endpoint: moving.other(),
        number: moving.other_copy(),
        transit: Some(moving.other_transit()),
    });
    planned.chain(other).filter(move |copy| copy.endpoint.provider == *host && !stages[copy.stage].is_operator())
}
