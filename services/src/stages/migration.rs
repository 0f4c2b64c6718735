//! A host's part in moving a stage.
//!
//! ```text
//! old host   Leaving -------------------> Frozen ---------------> Sealed ........................ evicted
//!            sends its snapshot and what  takes no input, and     adds its cursors to the snapshot
//!            has changed since, then      lets its output drain
//!            flushes its inputs' relays
//! new host   Arriving: reads the snapshot ------------------------------> Arrived -------------> Staying
//! ```
//!
//! Only the manager ends a move, by committing it or calling it off, so a sealed stage waits for the manager however long
//! that takes. The new copy then opens the same flows from the same cursors, with a higher fencing token. Each source and
//! relay that has seen that token refuses the old copy.

use std::time::Duration;

use hourglass_model::codec::COUNT_LIMIT;
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Endpoint, ServiceName};
use serde::{Deserialize, Serialize};

use super::install::create_snapshot_log;
use super::{Stage, Stages, Tenant};
use crate::catalog::Catalog;
use crate::context::{Context, Event};
use crate::flow::FlowSpec;
use crate::outputs::ServiceWriter;
use crate::receivers::{ReceiverProgress, Receivers};

/// A module goes on running while more than this much of its state has changed since it was last sent, for up to so many
/// rounds.
const LAST_ROUND_BYTES: u64 = 256 << 10;
const MAX_ROUNDS: u8 = 4;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// Each state but the first has the number of its move.
#[derive(Serialize, Deserialize)]
pub(crate) enum MoveState {
    Staying,
    Leaving {
        number: u64,
        rounds: u8,
    },
    /// `input_end` is where the stage's input ends for this circuit. `output_end` is known once that has been consumed.
    Frozen {
        number: u64,
        input_end: u64,
        output_end: Option<u64>,
    },
    Sealed(u64),
    Arriving(u64),
    Arrived(Handoff),
}

/// The last piece of a snapshot: what the new copy needs in order to go on exactly where the old one stopped.
#[derive(Serialize, Deserialize)]
pub(crate) struct Handoff {
    pub(super) number: u64,
    /// How far each input had come, by the number of its flow.
    cursors: Vec<(u64, ReceiverProgress)>,
    #[serde(rename = "signature")]
    output_endpoint: Endpoint,
    #[serde(rename = "numbered")]
    used_sequence_numbers: u64,
    #[serde(rename = "time")]
    running_time: Time,
}

impl Handoff {
    /// It comes from a peer, and its counts are added to.
    pub(super) fn is_sane(&self) -> bool {
        self.used_sequence_numbers < COUNT_LIMIT && self.cursors.iter().all(|(_, progress)| progress.is_sane())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageReport {
    pub service: ServiceName,
    pub state: StageState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StageState {
    /// A figure that keeps changing for as long as the move makes progress.
    Moving(u64),
    Arrived(u64),
    Failed(String),
    /// The host is short of memory, and moving this stage away would free so many bytes.
    Crowded(u64),
}

impl Stages {
    /// Creates the stage's snapshot if it has none, and begins to send it.
    pub(crate) fn begin_leaving(
        &mut self,
        out: &mut ServiceWriter<'_>,
        circuit: CircuitId,
        name: &ServiceName,
        number: u64,
    ) {
        create_snapshot_log(out, self.tenants.existing(circuit, name).snapshot());
        self.engines.restart_copy(name);
        self.tenants
            .update(out.cx, circuit, name, |record| record.move_state = MoveState::Leaving { number, rounds: 0 });
    }

    /// Makes a stage run here: one that has arrived, or one whose move was called off. Returns the cursors that have
    /// arrived with it, by the numbers of their flows.
    pub(crate) fn stay(
        &mut self,
        cx: &mut Context,
        catalog: &mut Catalog,
        circuit: CircuitId,
        name: &ServiceName,
    ) -> Vec<(u64, ReceiverProgress)> {
        let before = self
            .tenants
            .update(cx, circuit, name, |record| std::mem::replace(&mut record.move_state, MoveState::Staying));
        self.engines.schedule(name, cx.now.time);
        self.module_timers.schedule_by(name, cx.now.time);
        let MoveState::Arrived(handoff) = before else { return Vec::new() };
        if let Some(service) = catalog.get_mut(name).filter(|service| !service.is_shared()) {
            service.take_over(cx, handoff.output_endpoint, handoff.running_time, handoff.used_sequence_numbers);
        }
        handoff.cursors
    }

    /// Whether this flow reads the snapshot of a stage that is leaving, by the move that its fencing token names.
    pub(crate) fn is_sending_snapshot(&self, spec: &FlowSpec) -> bool {
        let mut tenants = self.tenants.of_circuit(spec.id.circuit);
        tenants
            .any(|tenant| *tenant.snapshot() == spec.source.service && tenant.leaves_by() == Some(spec.fencing_token))
    }

    /// Call before the moving stages are advanced in a turn. Returns whether their progress is due to be reported.
    pub(crate) fn begin_move_check(&mut self, now: Time) -> bool {
        let is_report_due = self.check_moves_at <= now;
        if self.tenants.moving().is_empty() {
            self.check_moves_at = Time::NEVER;
        } else if is_report_due {
            self.check_moves_at = now + PROGRESS_INTERVAL;
        } else {
            self.check_moves_at = self.check_moves_at.min(now + PROGRESS_INTERVAL);
        }
        is_report_due
    }

    /// Reports only the stages that there is something to say about.
    pub(crate) fn reports(&self, circuit: CircuitId) -> Vec<StageReport> {
        let report = |tenant: &Tenant| {
            let state = match (tenant.failure(), tenant.move_state()) {
                (Some(reason), _) => StageState::Failed(reason.to_owned()),
                (_, MoveState::Arrived(handoff)) => StageState::Arrived(handoff.number),
                (_, MoveState::Staying) => StageState::Crowded(self.load.excess_of(tenant.stage())?),
                _ => StageState::Moving(tenant.reported_progress),
            };
            Some(StageReport { service: tenant.stage().clone(), state })
        };
        self.tenants.of_circuit(circuit).filter_map(report).collect()
    }

    /// A Wasm module's bytes out for each byte in, and its fuel for each item.
    pub(crate) fn work_rates_of(&self, name: &ServiceName) -> Option<(f32, u64)> {
        self.modules.get(name)?.work_rates()
    }
}

/// How far [`Stage::advance_move`] has got.
#[derive(Debug, PartialEq)]
pub(crate) enum MoveProgress {
    /// The stage is in its next state, and may be able to go on at once.
    Advanced,
    Waiting,
    /// The snapshot has been sent. Flush the stage's inputs, close them, and then call [`Stage::freeze`].
    ReadyToFreeze,
}

impl Stage<'_> {
    pub(crate) fn advance_move(&mut self, circuit: CircuitId, receivers: &Receivers) -> MoveProgress {
        let tenant = self.stages.tenants.existing(circuit, self.name);
        if tenant.failure().is_some() {
            return MoveProgress::Waiting;
        }
        let next = match *tenant.move_state() {
            // The new host may already have a later state than this copy's.
            MoveState::Leaving { .. } | MoveState::Frozen { .. } if tenant.is_unconfirmed() => None,
            MoveState::Leaving { number, rounds } => return self.send_round(circuit, number, rounds, receivers),
            MoveState::Frozen { number, input_end, output_end: None }
                if self.service().committed_offset() >= input_end =>
            {
                Some(MoveState::Frozen {
                    number,
                    input_end,
                    output_end: Some(self.out.cx.storage.head(self.service().log())),
                })
            }
            MoveState::Frozen { number, output_end: Some(end), .. } if self.has_delivered(circuit, self.name, end) => {
                self.seal(circuit, number, receivers).then_some(MoveState::Sealed(number))
            }
            MoveState::Arriving(_) => {
                self.receive_snapshot(circuit);
                None
            }
            _ => None,
        };
        next.map_or(MoveProgress::Waiting, |next| self.enter(circuit, next))
    }

    fn enter(&mut self, circuit: CircuitId, state: MoveState) -> MoveProgress {
        self.stages.tenants.update(self.out.cx, circuit, self.name, |record| record.move_state = state);
        MoveProgress::Advanced
    }

    /// Adds the next part of a leaving stage's state to its snapshot, once the new host has all that came before.
    fn send_round(&mut self, circuit: CircuitId, number: u64, rounds: u8, receivers: &Receivers) -> MoveProgress {
        let Some(log) = self.snapshot_log(circuit) else { return MoveProgress::Waiting };
        let snapshot = self.stages.tenants.existing(circuit, self.name).snapshot();
        if !self.has_delivered(circuit, snapshot, self.out.cx.storage.head(log))
            || !self.has_delivered(circuit, self.name, 0)
        {
            return MoveProgress::Waiting;
        }
        if self.stages.engines.get(self.name).is_some() {
            self.out.cx.storage.trim(log, u64::MAX);
            if self.copy_archive(log, self.out.cx.policy.credit_window()) {
                return MoveProgress::Waiting;
            }
        }
        if rounds >= MAX_ROUNDS || receivers.inputs_in(circuit, self.name).any(|receiver| receiver.is_flushing()) {
            return MoveProgress::ReadyToFreeze;
        }
        match self.save_module() {
            None => MoveProgress::Waiting,
            Some(bytes) if bytes > LAST_ROUND_BYTES => {
                self.enter(circuit, MoveState::Leaving { number, rounds: rounds + 1 })
            }
            Some(_) => MoveProgress::ReadyToFreeze,
        }
    }

    /// The stage is leaving, and its inputs are closed.
    pub(crate) fn freeze(&mut self, circuit: CircuitId) {
        let number =
            self.stages.tenants.existing(circuit, self.name).leaves_by().expect("only a leaving stage freezes");
        let input_end = self.service().input().map_or(0, |input| self.out.cx.storage.head(input));
        // A frozen stage's partial results are no longer held back.
        self.out.senders.wake_readers_of(self.name);
        self.enter(circuit, MoveState::Frozen { number, input_end, output_end: None });
    }

    /// Whether the circuit's flow out of a service is open, and its sink has everything before `end`.
    fn has_delivered(&self, circuit: CircuitId, name: &ServiceName, end: u64) -> bool {
        let cursors = self.out.senders.cursors();
        cursors.of_circuit_in(circuit, name).any(|cursor| {
            self.out.senders.get(cursor.spec().id).is_some_and(|sender| sender.has_begun())
                && (cursors.is_parked(cursor) || cursor.delivered() >= end)
        })
    }

    /// Adds the last of the stage's state and its handoff to the snapshot. Returns false if it cannot yet.
    fn seal(&mut self, circuit: CircuitId, number: u64, receivers: &Receivers) -> bool {
        let (Some(_), Some(log)) = (self.save_module(), self.snapshot_log(circuit)) else { return false };
        let service = self.service();
        // An engine numbers its rows by their positions in its log.
        let is_engine = self.stages.engines.get(self.name).is_some();
        let numbered_by_position = if is_engine { self.out.cx.storage.head(service.log()) } else { 0 };
        let inputs = receivers.inputs_in(circuit, self.name);
        let handoff = Handoff {
            number,
            cursors: inputs.map(|receiver| (receiver.spec().id.number, receiver.progress_to_hand_over())).collect(),
            output_endpoint: service.output_endpoint(self.out.cx),
            used_sequence_numbers: service.used_sequence_numbers() + numbered_by_position,
            running_time: service.running_time(self.out.cx.now.time),
        };
        self.finish_snapshot(log, &handoff);
        true
    }

    fn receive_snapshot(&mut self, circuit: CircuitId) {
        let now = self.out.cx.now.time;
        if self.service().is_stateful_module() {
            // Such a module reads its snapshot in its own turns.
            let synced = self.snapshot_log(circuit).map(|log| self.out.cx.storage.synced_head(log));
            let has_more = synced > Some(self.stages.tenants.existing(circuit, self.name).snapshot_read_to);
            if has_more && !self.stages.awaits_code(self.name) {
                self.stages.schedule_module(self.name, now);
            }
        } else if self.read_snapshot(circuit) == Some(now) {
            self.stages.check_moves_at = now;
        }
    }

    /// Has the manager told of the move's progress, if there has been any. The manager calls off a move that stalls.
    pub(crate) fn report_move_progress(&mut self, circuit: CircuitId, receivers: &Receivers) {
        let tenant = self.stages.tenants.existing(circuit, self.name);
        let progress = match *tenant.move_state() {
            MoveState::Frozen { input_end, output_end, .. } => {
                let delivered: u64 =
                    self.out.senders.cursors().of_circuit_in(circuit, self.name).map(|it| it.delivered()).sum();
                self.service().committed_offset().min(input_end) + delivered.min(output_end.unwrap_or(u64::MAX))
            }
            MoveState::Leaving { .. } => {
                let flushing = receivers.inputs_in(circuit, self.name).filter(|receiver| receiver.is_flushing());
                flushing
                    .map(|it| it.steps_received())
                    .fold(self.stages.engines.copied_to(self.name), u64::saturating_add)
            }
            MoveState::Arriving(_) => tenant.snapshot_read_to + self.stages.fetched_bytes(self.name),
            _ => 0,
        };
        if tenant.reported_progress != progress {
            self.stages.tenants.existing_mut(circuit, self.name).reported_progress = progress;
            self.out.cx.emit(Event::StagesChanged(circuit));
        }
    }
}
