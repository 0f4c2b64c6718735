//! What a manager knows of one circuit, and which of that it writes down. Nothing is written until the circuit runs, so
//! a set-up that a crash cuts short leaves only parts, which find that their manager does not know them.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_hcdl::{Circuit, Delivery, Endpoint, Priority, ProviderName, Timestamp, Until};
use hourglass_services::codec::Garbled;
use hourglass_services::flow::{Begin, Birth, CircuitId, FlowId, FlowSpec, Health, Owner, Stop, Target, is_zero};
use hourglass_services::layer::{Attachment, ModuleRecord};
use hourglass_services::lease::Lease;
use hourglass_services::records::Table;
use hourglass_services::storage::{Commit, Storage};
use hourglass_services::time::Time;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::assign::HostState;
use crate::moving::{Move, Watch};
use crate::need::Need;
use crate::plan::{Plan, Sink, Source, Work};
use crate::query::Compiled;
use crate::review::Review;
use crate::search::Search;
use crate::survey::Canvass;
use crate::{Context, Network};

pub(crate) struct Managed {
    pub(crate) record: CircuitRecord,
    pub(crate) lease: Lease,
    pub(crate) phase: Phase,
    /// Its application has yet to hear how the set-up ended, and hears by this time at the latest.
    pub(crate) answer_by: Option<Time>,
    /// One for each need.
    pub(crate) searches: Vec<Search>,
    pub(crate) branches: BTreeMap<FlowId, Branch>,
    pub(crate) hosts: BTreeMap<ProviderName, HostState>,
    pub(crate) canvass: Option<Canvass>,
    pub(crate) review: Review,
    pub(crate) watch: Option<Watch>,
    /// No host hears of a new edition before that is on disk here.
    pub(crate) held_for: Option<Commit>,
}

pub(crate) enum Phase {
    /// Its queries have been given their inputs.
    Resolving {
        request: Box<Circuit>,
        queries: Vec<Compiled>,
        modules: BTreeMap<String, ModuleRecord>,
        since: Time,
    },
    Linking {
        since: Time,
    },
    Running,
    Lapsed,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CircuitRecord {
    pub(crate) id: CircuitId,
    pub(crate) owner: Owner,
    /// The HCDL that was asked for.
    pub(crate) request: String,
    pub(crate) birth: Birth,
    pub(crate) begin: Begin,
    pub(crate) until: Option<Until>,
    pub(crate) priority: Priority,
    pub(crate) delivery: Delivery,
    pub(crate) notify: bool,
    pub(crate) needs: Vec<Need>,
    pub(crate) plan: Plan,
    /// It rises with each step of a move.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) edition: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) moving: Option<Move>,
    /// Who may host each stage whose producers restrict that, or replay it if it is a store. It only ever narrows.
    pub(crate) readers: BTreeMap<usize, BTreeSet<ProviderName>>,
    /// `until` has passed.
    pub(crate) sealed: bool,
    /// No more producers will join.
    pub(crate) closed: bool,
    pub(crate) complete: bool,
    pub(crate) lapsed: bool,
}

/// One flow of the circuit: a leg, from one source.
#[derive(Serialize, Deserialize)]
pub(crate) struct Branch {
    pub(crate) flow: FlowId,
    pub(crate) leg: usize,
    pub(crate) source: Endpoint,
    pub(crate) source_is_edge: bool,
    /// The helper that it leads to, on its way to its leg's sink.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) helper: Option<Sink>,
    /// Its source is a stage, and all that will ever come into that stage has.
    pub(crate) drained: bool,
    /// The edition in which one of its ends last moved.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) generation: u64,
    #[serde(skip)]
    pub(crate) health: Option<Health>,
    #[serde(skip)]
    pub(crate) backlog: u64,
}

impl Branch {
    pub(crate) fn new(flow: FlowId, leg: usize, source: Endpoint, source_is_edge: bool) -> Branch {
        Branch {
            flow,
            leg,
            source,
            source_is_edge,
            helper: None,
            drained: false,
            generation: 0,
            health: None,
            backlog: 0,
        }
    }

    pub(crate) fn health(&self) -> Health {
        self.health.unwrap_or(Health::Connecting)
    }
}

impl Managed {
    pub(crate) fn load_all(context: &mut Context<'_>) -> Result<Vec<Managed>, Garbled> {
        let mut circuits = BTreeMap::new();
        for mut record in Table::Circuit.all::<CircuitRecord>(context.storage)? {
            let lease: Option<Lease> = Table::CircuitLease.get(context.storage, record.id.to_bytes())?;
            let mut lease = lease.ok_or_else(|| Garbled(format!("circuit {} has no lease", record.id)))?;
            lease.resume(context.now.time);
            record.birth.resume(context.now);
            let phase = if record.lapsed { Phase::Lapsed } else { Phase::Running };
            circuits.insert(record.id, Managed::new(record, lease, phase));
        }
        for branch in Table::CircuitBranch.all::<Branch>(context.storage)? {
            if let Some(circuit) = circuits.get_mut(&branch.flow.circuit) {
                circuit.insert_branch(branch);
            }
        }
        Ok(circuits.into_values().collect())
    }

    pub(crate) fn new(record: CircuitRecord, lease: Lease, phase: Phase) -> Managed {
        let searches = record.needs.iter().map(|_| Search::default()).collect();
        let answer_by = matches!(phase, Phase::Resolving { .. }).then_some(Time::NEVER);
        let (branches, hosts, canvass, review, watch, held_for) = Default::default();
        Managed { record, lease, phase, answer_by, searches, branches, hosts, canvass, review, watch, held_for }
    }

    pub(crate) fn id(&self) -> CircuitId {
        self.record.id
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    pub(crate) fn save(&self, storage: &mut Storage) {
        if matches!(self.phase, Phase::Running | Phase::Lapsed) {
            Table::Circuit.put(storage, self.id().to_bytes(), &self.record);
            self.save_lease(storage);
        }
    }

    pub(crate) fn save_lease(&self, storage: &mut Storage) {
        Table::CircuitLease.put(storage, self.id().to_bytes(), &self.lease);
    }

    pub(crate) fn save_branch(&self, flow: FlowId, storage: &mut Storage) {
        if let Some(branch) = self.branches.get(&flow).filter(|_| self.is_running()) {
            Table::CircuitBranch.put(storage, flow.to_bytes(), branch);
        }
    }

    pub(crate) fn erase(&self, storage: &mut Storage) {
        Table::Circuit.delete(storage, self.id().to_bytes());
        Table::CircuitLease.delete(storage, self.id().to_bytes());
    }

    /// The same on every try, so that a manager that was restored from a backup names a flow as it did before.
    pub(crate) fn flow_id(&self, leg: usize, source: &Endpoint) -> FlowId {
        let hash = Sha256::digest(format!("{leg} {source}"));
        FlowId { circuit: self.id(), number: u64::from_be_bytes(std::array::from_fn(|at| hash[at])) }
    }

    pub(crate) fn insert_branch(&mut self, branch: Branch) {
        let need = self.record.plan.legs.get(branch.leg).and_then(|leg| leg.need());
        if let Some(search) = need.and_then(|need| self.searches.get_mut(need)) {
            search.flows.insert(branch.flow);
        }
        self.branches.insert(branch.flow, branch);
    }

    pub(crate) fn remove_branch(&mut self, flow: FlowId, storage: &mut Storage) {
        self.branches.remove(&flow);
        for search in &mut self.searches {
            search.flows.remove(&flow);
        }
        Table::CircuitBranch.delete(storage, flow.to_bytes());
    }

    pub(crate) fn sink_of(&self, branch: &Branch) -> Option<Sink> {
        branch.helper.or(self.record.plan.legs.get(branch.leg).map(|leg| leg.sink))
    }

    /// The provider that receives a branch.
    pub(crate) fn host_of(&self, branch: &Branch) -> &ProviderName {
        let manager = &self.record.owner.manager;
        self.sink_of(branch).map_or(manager, |sink| self.record.plan.host(sink, manager))
    }

    pub(crate) fn is_from_producer(&self, branch: &Branch) -> bool {
        self.record.plan.legs.get(branch.leg).is_some_and(|leg| leg.need().is_some())
    }

    /// The range is applied where items enter the circuit. A stage's output is wanted whole, until the stage runs dry.
    pub(crate) fn attachment(&self, branch: &Branch, network: &dyn Network) -> Option<Attachment> {
        let record = &self.record;
        let leg = record.plan.legs.get(branch.leg)?;
        let helped = record.plan.helped_by(leg);
        let scan = record.plan.scan_for(helped.unwrap_or(leg.sink));
        let stage = if let Source::Stage(stage) = leg.source { record.plan.stages.get(stage) } else { None };
        let (needs, begin, (before, stop)): (Vec<&Need>, _, _) = match &leg.source {
            Source::Producers { .. } => {
                let needs = record.plan.legs_like(leg).filter_map(|(_, leg)| record.needs.get(leg.need()?));
                let ((early, late), (before, stop)) = (scan.map(|scan| scan.margins).unwrap_or_default(), self.end());
                let begin = match record.begin {
                    Begin::Creation if !early.is_zero() => Begin::Earlier(early),
                    Begin::EventTime(from) => Begin::EventTime(from.saturating_sub(early)),
                    begin => begin,
                };
                let needs = needs.filter(|need| need.could_be(&branch.source)).collect();
                (needs, begin, (before.map(|until| until.saturating_add(late)), stop))
            }
            Source::Stage(stage) => {
                let is_own = !matches!(record.plan.stages.get(*stage)?.work, Work::Operator { .. });
                let stop = if branch.drained { Stop::AtHead } else { Stop::Never };
                (Vec::new(), if is_own { Begin::Oldest } else { Begin::Creation }, (None, stop))
            }
        };
        let is_summary = scan.is_some_and(|scan| scan.digest.summarises) && record.priority == Priority::Normal;
        // What a query has worked out cannot be sampled, and stands for too much to be skipped.
        let is_worked_out =
            helped.is_some() || matches!(leg.source, Source::Stage(at) if record.plan.query_at(at).is_some());
        let mut spec = FlowSpec {
            id: branch.flow,
            owner: record.owner.clone(),
            source: branch.source.clone(),
            sink: self.host_of(branch).clone(),
            selections: needs.iter().map(|need| need.selection.clone()).collect(),
            intervals: needs.iter().filter_map(|need| Some((need.selection.clone(), need.interval?))).collect(),
            filters: leg.filters(),
            digest: scan.filter(|_| helped.is_none()).map(|scan| scan.digest.clone()),
            begin,
            before,
            stop,
            priority: if is_summary { Priority::Alert } else { record.priority },
            delivery: if is_worked_out { Delivery::Lossless } else { record.delivery },
            buffer: leg.buffer(),
            notify: record.notify,
            is_sole: helped.is_none()
                && record
                    .plan
                    .legs_like(leg)
                    .all(|(_, leg)| leg.need().and_then(|need| record.needs.get(need)).is_some_and(Need::wants_one)),
            generation: branch.generation,
            hurries: matches!((&leg.source, &record.moving), (Source::Stage(at), Some(it)) if it.is_leaving(*at)),
            says_level: record.plan.is_tracked(helped.unwrap_or(leg.sink)),
            warrant: None,
        };
        spec.warrant = spec.ends_away_from_manager().then(|| network.sign(&spec.claim()));
        let is_merged = helped.is_some() && scan.is_some_and(|scan| scan.merge.is_some());
        let target = match record.plan.target(self.sink_of(branch)?) {
            // A copy of the root gives finished rows.
            Target::Engine { service, .. } if helped.is_some() && !is_merged => Target::Stage(service),
            target => target,
        };
        // A query knows a stage below it by one name, wherever that goes.
        let first_name = stage.filter(|stage| stage.born > 0).map(|stage| vec![stage.first.clone()]);
        let speaks_for = is_merged.then(|| self.spoken_for_by(branch)).or(first_name);
        let sink = leg.sink.stage.and_then(|stage| record.plan.stages.get(stage));
        Some(Attachment { spec, target, speaks_for, kin: sink.filter(|it| !it.is_movable()).and_then(|it| it.kin) })
    }

    fn end(&self) -> (Option<Timestamp>, Stop) {
        match self.record.until {
            None => (None, Stop::Never),
            Some(Until::Now) => (None, Stop::AtCreation),
            Some(Until::At(time)) => (Some(time), if self.record.sealed { Stop::AtHead } else { Stop::Never }),
        }
    }
}
