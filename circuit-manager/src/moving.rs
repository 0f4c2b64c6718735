//! The manager's part in moving a stage. `services/src/layer/moves.rs` has the hosts'.
//!
//! A move takes three editions of the plan, each on disk here before any host hears of it: it is *begun*; once the new
//! host has all the state it is *committed*, which is the one moment at which it happens; and once the new host and the
//! next one downstream have taken that up it is *over*, and the old copy goes. Before the commit, any trouble calls it off.

use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Delivery, Endpoint, FlowId, Priority, ProviderName};
use hourglass_services::flow::{Begin, FlowSpec, Stop, Target};
use hourglass_services::layer::{Attachment, StageState, Transit};
use serde::{Deserialize, Serialize};

use crate::circuit::{Branch, Managed};
use crate::plan::{Siting, Source};
use crate::{Context, Event, Manager, Network, Report};

/// A move that gets no further for this long is called off.
const STALL_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, thiserror::Error)]
pub enum MoveError {
    #[error("{0}")]
    NoOperator(String),
    #[error("{0}")]
    NotAllowed(String),
    /// Asking again would not help.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Move {
    pub(crate) stage: usize,
    /// The edition that began it.
    pub(crate) number: u64,
    /// The copy that is not the plan's: the new one, and after the commit the old.
    pub(crate) other: Endpoint,
    pub(crate) other_born: u64,
    is_committed: bool,
    pins: bool,
    reason: String,
}

/// What is known of a move only in memory.
pub(crate) struct Watch {
    /// An application waits to hear how it ends.
    is_asked: bool,
    stalls_at: Time,
    progress: [u64; 2],
}

impl Move {
    pub(crate) fn is_leaving(&self, stage: usize) -> bool {
        self.stage == stage && !self.is_committed
    }

    pub(crate) fn other_transit(&self) -> Transit {
        if self.is_committed { Transit::Leaving(self.number) } else { Transit::Arriving(self.number) }
    }
}

impl Managed {
    pub(crate) fn image_flow(&self) -> Option<FlowId> {
        self.record.moving.as_ref().map(|moving| self.flow_id(!(moving.number as usize), &moving.other))
    }

    pub(crate) fn image_attachment(&self, network: &dyn Network) -> Option<Attachment> {
        let moving = self.record.moving.as_ref().filter(|moving| !moving.is_committed)?;
        let stage = self.record.plan.stages.get(moving.stage)?;
        let (selections, intervals, filters, digest, before, buffer, notify, is_sole) = Default::default();
        let mut spec = FlowSpec {
            id: self.image_flow()?,
            owner: self.record.owner.clone(),
            source: Endpoint {
                provider: stage.endpoint.provider.clone(),
                service: self.image_of(moving.stage, stage.born),
            },
            sink: moving.other.provider.clone(),
            begin: Begin::Oldest,
            stop: Stop::Never,
            priority: Priority::Normal,
            delivery: Delivery::Lossless,
            generation: moving.number,
            or_accepted_before: false,
            hurries: true,
            says_level: false,
            flushes: false,
            ends_in_store: false,
            is_unread: false,
            has_short_lease: self.has_short_lease(),
            had_stale_plan: false,
            source_born: None,
            warrant: None,
            selections,
            intervals,
            filters,
            digest,
            before,
            buffer,
            notify,
            is_sole,
        };
        spec.warrant = spec.ends_away_from_manager().then(|| network.sign(&spec.claim()));
        let target = Target::Image(self.image_of(moving.stage, moving.other_born));
        Some(Attachment { spec, target, speaks_for: None, kin: None, readers: None })
    }

    pub(crate) fn publish_edition(&mut self, context: &mut Context<'_>) {
        self.record.edition += 1;
        self.assign_everywhere();
        self.hosts.values_mut().for_each(|host| host.stages.clear());
        self.save(context.storage);
        self.held_for = Some(context.storage.pending_commit());
    }

    /// Call on one that was read from disk, where its last edition may not have been synced.
    pub(crate) fn resume_moving(&mut self, context: &mut Context<'_>) {
        if self.record.edition > 0 {
            self.record.moving.take_if(|moving| !moving.is_committed);
            self.publish_edition(context);
        }
    }

    pub(crate) fn begin_move(
        &mut self,
        stage: usize,
        to: ProviderName,
        pins: bool,
        reason: String,
        context: &mut Context<'_>,
    ) {
        let (number, own) = (self.record.edition + 1, &self.record.plan.stages[stage]);
        let title = self.title_of(stage, context.network);
        tracing::info!(circuit = %self.id(), from = %own.endpoint.provider, %to, reason, "moving {title}");
        // A query's helpers are named by the root and the number of their input.
        let renamed = format!("{}/move-{number}", own.first.service).parse().ok().filter(|_| !own.is_shared());
        let other = Endpoint { provider: to, service: renamed.unwrap_or_else(|| own.first.service.clone()) };
        self.record.moving = Some(Move { stage, number, other, other_born: number, is_committed: false, pins, reason });
        self.watch = Some(Watch { is_asked: pins, stalls_at: context.now.time + STALL_LIMIT, progress: [0; 2] });
        self.publish_edition(context);
    }

    fn commit_move(&mut self, context: &mut Context<'_>) {
        let Some(moving) = &mut self.record.moving else { return };
        let (index, stage) = (moving.stage, &mut self.record.plan.stages[moving.stage]);
        std::mem::swap(&mut stage.endpoint, &mut moving.other);
        std::mem::swap(&mut stage.born, &mut moving.other_born);
        (moving.is_committed, stage.reason) = (true, moving.reason.clone());
        if moving.pins {
            stage.siting = Siting::Pinned(stage.endpoint.provider.clone());
        }
        let (source, generation) = (stage.endpoint.clone(), self.record.edition + 1);
        self.record.placed = generation;
        let is_output =
            |it: &Branch| matches!(self.record.plan.legs[it.leg].source, Source::Stage(from) if from == index);
        let is_input = |it: &Branch| self.sink_of(it).is_some_and(|sink| sink.stage == Some(index));
        let touched = self.branches.values().filter(|it| is_output(it) || is_input(it));
        for (flow, is_output) in Vec::from_iter(touched.map(|it| (it.flow, is_output(it)))) {
            self.branches.entry(flow).and_modify(|branch| {
                branch.generation = generation;
                if is_output {
                    (branch.source, branch.source_is_edge) =
                        (source.clone(), !context.network.is_core(&source.provider));
                }
            });
            self.save_branch(flow, context.storage);
        }
        self.publish_edition(context);
    }

    /// The provider that gets a stage's output.
    pub(crate) fn host_after(&self, stage: usize) -> &ProviderName {
        let (plan, manager) = (&self.record.plan, &self.record.owner.manager);
        plan.leg_from(stage).map_or(manager, |leg| plan.host(leg.sink, manager))
    }
}

impl Manager {
    pub(crate) fn tend_move(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        let Some(moving) = &circuit.record.moving else { return };
        let (now, stage) = (context.now.time, &circuit.record.plan.stages[moving.stage]);
        let said = [&stage.endpoint, &moving.other].map(|copy| {
            let report = circuit.hosts.get(&copy.provider)?.stages.iter().find(|it| it.service == copy.service)?;
            Some((copy.provider.clone(), report.state.clone()))
        });
        let is_settled = |host| circuit.hosts.get(host).is_none_or(|host| !host.is_awaited());
        if moving.is_committed && is_settled(&stage.endpoint.provider) && is_settled(circuit.host_after(moving.stage)) {
            return self.end_move(id, Ok(()), context);
        }
        let (is_committed, number, index) = (moving.is_committed, moving.number, moving.stage);
        let to = stage.endpoint.provider.clone();
        let watch =
            circuit.watch.get_or_insert(Watch { is_asked: false, stalls_at: now + STALL_LIMIT, progress: [0; 2] });
        for (known, (host, state)) in
            watch.progress.iter_mut().zip(said).filter_map(|(known, said)| Some((known, said?)))
        {
            match state {
                _ if is_committed => {}
                StageState::Moving(progress) if std::mem::replace(known, progress) != progress => {
                    watch.stalls_at = now + STALL_LIMIT
                }
                StageState::Failed(why) => {
                    return self.end_move(id, Err(MoveError::Refused(format!("at `{host}`, {why}"))), context);
                }
                StageState::Arrived(own) if own == number => {
                    self.timers.ring_by(&id, now + STALL_LIMIT);
                    watch.stalls_at = now + STALL_LIMIT;
                    return circuit.commit_move(context);
                }
                _ => {}
            }
        }
        if watch.stalls_at > now {
            self.timers.ring_by(&id, watch.stalls_at);
        } else if is_committed {
            let title = circuit.title_of(index, context.network);
            let late =
                format!("{title} now belongs to `{to}`, and goes on there once the providers on its way are in reach");
            self.answer_move(id, Err(MoveError::Unavailable(late)));
        } else {
            let why = "the move got no further for 15 s, since a provider is out of reach or a buffer is full";
            self.end_move(id, Err(MoveError::Unavailable(why.to_owned())), context);
        }
    }

    pub(crate) fn on_fault_in_move(
        &mut self,
        id: CircuitId,
        host: &ProviderName,
        fault: &str,
        context: &mut Context<'_>,
    ) {
        let Some(circuit) = self.circuits.get(&id).filter(|it| it.held_for <= Some(context.storage.synced_commit()))
        else {
            return;
        };
        let Some(moving) = circuit.record.moving.as_ref().filter(|moving| !moving.is_committed) else { return };
        let from = &circuit.record.plan.stages[moving.stage].endpoint.provider;
        if [from, &moving.other.provider, circuit.host_after(moving.stage)].contains(&host) {
            let error = if fault == Report::OUT_OF_REACH { MoveError::Unavailable } else { MoveError::Refused };
            self.end_move(id, Err(error(format!("`{host}` cannot take part in the move: {fault}"))), context);
        }
    }

    pub(crate) fn end_move(&mut self, id: CircuitId, mut result: Result<(), MoveError>, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        // The other copy's host is among those told, and finds nothing of that copy in what it is told.
        circuit.assign_everywhere();
        let Some(moving) = circuit.record.moving.take() else { return };
        circuit.publish_edition(context);
        let stage = &circuit.record.plan.stages[moving.stage];
        if let Err(MoveError::Refused(why) | MoveError::Unavailable(why)) = &mut result {
            *why = format!(
                "{why}; {} stays at `{}`",
                circuit.title_of(moving.stage, context.network),
                stage.endpoint.provider
            );
            tracing::warn!(circuit = %id, "a move was called off: {why}");
        }
        circuit.review.note_move(result.as_ref().err().filter(|_| !moving.pins), context.now.time);
        self.answer_move(id, result);
        self.stirred.insert(id);
    }

    pub(crate) fn answer_move(&mut self, id: CircuitId, result: Result<(), MoveError>) {
        let watch = self.circuits.get_mut(&id).and_then(|circuit| circuit.watch.as_mut());
        if watch.is_some_and(|watch| std::mem::take(&mut watch.is_asked)) {
            self.events.push_back(Event::Moved { circuit: id, result });
        }
    }
}
