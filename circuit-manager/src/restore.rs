//! A manager that was restored from a backup, and so has forgotten moves that it made.
//!
//! A stage that moved holds state and items that exist nowhere else. So its host keeps a signed copy of the plan, refuses
//! an earlier one, and hands its own back. A provider that refuses an outdated flow names that host, and the manager waits
//! for its answer for as long as it is a member. Only if no host has a later plan does the restored plan stand.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, ProviderName, codec};
use hourglass_services::flow::{Health, Refusal};
use hourglass_services::layer::PlanBackup;
use hourglass_storage::Storage;
use serde::{Deserialize, Serialize};

use crate::circuit::{Branch, Managed};
use crate::doubt::{PlanDoubt, Resolution};
use crate::plan::{Plan, Work};
use crate::{Context, Event, LaterHost, Manager, MoveError, Network};

/// Up to this many, at random, since the same backup may be restored again.
const SKIPPED_EDITIONS: u32 = 1 << 24;

/// The body of a [`PlanBackup`].
#[derive(Serialize, Deserialize)]
struct SavedPlan {
    edition: u64,
    plan: Plan,
    readers: BTreeMap<usize, BTreeSet<ProviderName>>,
    /// Those that lead out of stages. The registry gives the producers again.
    branches: Vec<Branch>,
}

fn claim(circuit: CircuitId, placed: u64, body: &[u8]) -> Vec<u8> {
    [format!("hourglass plan\0{circuit}\0{placed}\0").as_bytes(), body].concat()
}

impl Managed {
    /// Call on one that was read from disk. A rollback is reported at one start only, so it is noted in the record.
    pub(crate) fn resume_doubt(&mut self, context: &mut Context<'_>) {
        if context.storage.rollback().is_some() {
            self.record.is_provisional = true;
            self.save(context.storage);
        }
        if self.record.is_provisional {
            self.doubt = PlanDoubt::after_rollback(context.now.time);
        }
    }

    /// A host may still hold the state that a forgotten move sent it, so no new move may have that number.
    fn skip_forgotten_editions(&mut self, storage: &Storage) {
        self.record.edition += 1 + u64::from(storage.run_id() % SKIPPED_EDITIONS);
        self.record.is_provisional = false;
        // A host that is away may hold a later plan, which a new move would override.
        self.record.had_stale_plan = true;
    }

    /// A query may have a helper on each of thousands of edges, so only those that have moved get a copy.
    pub(crate) fn plan_backup_for(&self, host: &ProviderName, network: &dyn Network) -> Option<PlanBackup> {
        let record = &self.record;
        let mut hosted = record.plan.stages.iter().filter(|stage| stage.endpoint.provider == *host);
        let has_stage = hosted.any(|stage| stage.born > 0 || !matches!(stage.work, Work::Helper(_)));
        // The host that a stage is leaving would otherwise run its copy again for a manager that has forgotten the commit.
        let has_other_copy = record.moving.as_ref().is_some_and(|moving| moving.other.provider == *host);
        if record.placed == 0 || !(has_stage || has_other_copy) {
            return None;
        }
        let branches = self.branches.values().filter(|branch| !self.is_from_producer(branch)).cloned().collect();
        let saved =
            SavedPlan { edition: record.edition, plan: record.plan.clone(), readers: record.readers.clone(), branches };
        let body = codec::encode(&saved);
        let signature = network.sign(&claim(self.id(), record.placed, &body));
        Some(PlanBackup { placed: record.placed, body: body.into(), signature })
    }

    /// `None` unless this manager made the backup, and can go on from it: stages are known by their index.
    fn read_backup(&self, backup: &PlanBackup, network: &dyn Network) -> Option<SavedPlan> {
        let is_ours = network.sign(&claim(self.id(), backup.placed, &backup.body)) == backup.signature;
        let saved: SavedPlan = codec::decode(&backup.body).ok().filter(|_| is_ours)?;
        let (own, later) = (&self.record.plan.stages, &saved.plan.stages);
        let is_continued =
            own.len() <= later.len() && own.iter().zip(later).all(|(own, later)| own.first == later.first);
        is_continued.then_some(saved)
    }

    pub(crate) fn note_later_host(&mut self, LaterHost { flow, generation, host }: LaterHost, now: Time) {
        let is_forgotten = |branch: &Branch| generation > branch.generation && *self.host_of(branch) != host;
        if host != self.record.owner.manager && self.branches.get(&flow).is_some_and(is_forgotten) {
            self.doubt.note_later_host(host, now);
            self.record.edition = self.record.edition.max(generation.min(u64::MAX / 2));
        }
    }

    fn have_hosts_answered(&self) -> bool {
        self.hosts.iter().all(|(name, host)| !host.is_awaited() || self.only_helps(name))
    }

    fn have_sources_answered(&self) -> bool {
        let is_silent = |it: &Branch| {
            matches!(it.health(), Health::Connecting | Health::Disconnected | Health::Refused(Refusal::Moved(_)))
        };
        self.has_searched() && !self.branches.values().any(is_silent)
    }

    fn adopt(&mut self, saved: SavedPlan) {
        // The hosts of the restored plan are told too, so that they drop what they have made anew.
        self.assign_everywhere();
        (self.record.plan, self.record.edition) = (saved.plan, self.record.edition.max(saved.edition));
        self.record.had_stale_plan = true;
        for (stage, readers) in saved.readers {
            self.narrow_readers(stage, &readers);
        }
        for branch in saved.branches {
            let drained = self.branches.get(&branch.flow).is_some_and(|own| own.drained);
            self.insert_branch(Branch { drained, ..branch });
        }
    }
}

impl Manager {
    pub(crate) fn on_later_plan(&mut self, id: CircuitId, backup: &PlanBackup, context: &mut Context<'_>) {
        let is_news = |circuit: &&mut Managed| circuit.is_running() && backup.placed > circuit.record.placed;
        if self.circuits.get_mut(&id).filter(is_news).is_none() {
            return;
        }
        self.call_off_move(id, context);
        let circuit = self.circuits.get_mut(&id).expect("calling a move off ends no circuit");
        if let Some(saved) = circuit.read_backup(backup, context.network) {
            tracing::warn!(circuit = %id, "this provider had forgotten a move, and has learned of it from a host");
            circuit.adopt(saved);
        }
        circuit.record.placed = backup.placed.min(u64::MAX / 2);
        circuit.record.edition = circuit.record.edition.max(circuit.record.placed);
        self.events.extend(circuit.doubt.note_going_back().then_some(Event::WentBack(id)));
        self.fence_off_earlier_flows(id, context);
    }

    /// A host or a source has refused an order or a flow, since it knows of this edition.
    pub(crate) fn on_later_edition(&mut self, id: CircuitId, edition: u64, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id).filter(|circuit| circuit.is_running()) else { return };
        self.stirred.insert(id);
        if edition <= circuit.record.edition {
            circuit.doubt.note_refusal(context.now.time);
            if circuit.record.moving.as_ref().is_some_and(|moving| moving.is_leaving(moving.stage)) {
                self.call_off_move(id, context);
            }
            return;
        }
        circuit.record.edition = edition.min(u64::MAX / 2);
        circuit.publish_edition(context);
        self.events.extend(circuit.doubt.note_going_back().then_some(Event::WentBack(id)));
        self.call_off_move(id, context);
    }

    pub(crate) fn tend_restore(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let circuit = self.circuits.get_mut(&id).expect("only a running circuit is tended");
        if circuit.doubt.allows_moves() {
            return;
        }
        circuit.doubt.forget_revoked(|host| context.network.is_revoked(host));
        let (hosts_answered, sources_answered) = (circuit.have_hosts_answered(), circuit.have_sources_answered());
        while let Some(resolution) = circuit.doubt.poll(context.now.time, hosts_answered, sources_answered) {
            match resolution {
                Resolution::ConfirmPlan => circuit.assign_everywhere(),
                Resolution::AllowMoves => {
                    circuit.skip_forgotten_editions(context.storage);
                    circuit.save(context.storage);
                }
                // A host that was wiped has no part to ask after, so it is asked.
                Resolution::AskHosts(hosts) => {
                    for host in hosts {
                        circuit.hosts.entry(host.clone()).or_default();
                        circuit.assign_whole(&host);
                    }
                }
                Resolution::Fence => {
                    self.call_off_move(id, context);
                    return self.fence_off_earlier_flows(id, context);
                }
            }
        }
        self.timers.ring_by(&id, circuit.doubt.deadline());
    }

    fn call_off_move(&mut self, id: CircuitId, context: &mut Context<'_>) {
        self.end_move(id, Err(MoveError::Unavailable("this provider was restored".to_owned())), context);
    }

    /// Gives every flow a generation above all that are known, so that the present plan stands.
    fn fence_off_earlier_flows(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let circuit = self.circuits.get_mut(&id).expect("only a running circuit's flows are refused");
        for flow in Vec::from_iter(circuit.branches.keys().copied()) {
            circuit.branches.entry(flow).and_modify(|branch| branch.generation = circuit.record.edition + 1);
            circuit.save_branch(flow, context.storage);
        }
        circuit.doubt.note_fenced(context.now.time);
        circuit.publish_edition(context);
        self.stirred.insert(id);
    }
}
