//! A host's part in moving a stage.
//!
//! ```text
//! old host   Leaving ------------------> Frozen ---------------> Sealed ..................... evicted
//!            sends its image, and what   takes nothing in, and   adds its cursors to the image
//!            has changed meanwhile; then lets its output drain
//!            flushes its inputs' relays
//! new host   Arriving: reads the image -------------------------------> Arrived ------------> Staying
//! ```
//!
//! Only the manager ends a move, one way or the other, so a sealed stage waits for its word however long that takes.
//! The new copy then opens the same flows from the same cursors, in a generation that fences the old one off.

use std::time::Duration;

use hourglass_model::operator::Input;
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Endpoint, FlowId, ServiceName};
use serde::{Deserialize, Serialize};

use super::images::Piece;
use super::intake::IntakeProgress;
use super::stages::Tenant;
use super::{Event, FlowReport, Intake, ServiceLayer, Transit};
use crate::flow::{FlowSpec, Health, Refusal, Target};

/// A stage goes on running while more than this of its state has changed since it was last sent, for so many rounds.
const LAST_ROUND_BYTES: u64 = 256 << 10;
const MAX_ROUNDS: u8 = 4;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// Each names the move.
#[derive(Serialize, Deserialize)]
pub(super) enum Tenure {
    Staying,
    Leaving {
        number: u64,
        rounds: u8,
    },
    /// With where its input ends for this circuit and, once that is worked off, its output.
    Frozen {
        number: u64,
        input_end: u64,
        output_end: Option<u64>,
    },
    Sealed(u64),
    Arriving(u64),
    Arrived(Handoff),
}

/// The last piece of an image.
#[derive(Serialize, Deserialize)]
pub(super) struct Handoff {
    pub(super) number: u64,
    /// By the number of the flow.
    cursors: Vec<(u64, IntakeProgress)>,
    signature: Endpoint,
    numbered: u64,
    time: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageReport {
    pub service: ServiceName,
    pub state: StageState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StageState {
    /// A figure that changes for as long as the move gets on.
    Moving(u64),
    Arrived(u64),
    Failed(String),
    /// Its host is short of memory, and would be rid of it and of so many bytes.
    Crowded(u64),
}

impl Tenant {
    pub(super) fn is_arriving(&self) -> bool {
        matches!(self.record.tenure, Tenure::Arriving(_) | Tenure::Arrived(_))
    }

    /// Whether some of its state has yet to arrive, or could not be read. If its manager takes it to have arrived, this
    /// provider was restored or damaged since.
    pub(super) fn is_incomplete(&self) -> bool {
        match self.record.tenure {
            Tenure::Arriving(_) => true,
            Tenure::Arrived(_) => self.record.failure.is_some(),
            _ => false,
        }
    }

    fn leaves_by(&self) -> Option<u64> {
        match self.record.tenure {
            Tenure::Leaving { number, .. } | Tenure::Frozen { number, .. } | Tenure::Sealed(number) => Some(number),
            _ => None,
        }
    }
}

impl ServiceLayer {
    /// Checks a flow's spec against what is known here of that flow.
    pub(super) fn check_generation(&mut self, spec: &FlowSpec) -> Result<(), Refusal> {
        let flow = spec.id;
        let (feed, intake) = (self.feeds.get(&flow).map(|feed| &feed.spec), self.intakes.get(&flow));
        let known = || feed.into_iter().chain(intake.map(Intake::spec));
        let is_another = |known: &FlowSpec| known.generation == spec.generation && known.claim() != spec.claim();
        if !self.is_owner(flow.circuit, &spec.owner) {
            return Err(Refusal::NotAllowed);
        }
        // A manager that was restored has used one generation twice.
        let reused = known().find(|known| is_another(known)).map(|known| (known, spec.generation.saturating_add(1)));
        let latest = known().map(|known| (known, known.generation)).max_by_key(|(_, generation)| *generation);
        if let Some((later, generation)) = reused.or(latest.filter(|(_, generation)| *generation > spec.generation)) {
            self.events.push_back(Event::Superseded(Box::new(FlowSpec { generation, ..later.clone() })));
            return Err(Refusal::Moved(generation));
        }
        Ok(())
    }

    /// Clears away what an earlier generation of the flow left. Call it only for a spec that then takes its place.
    pub(super) fn clear_earlier_generation(&mut self, spec: &FlowSpec) {
        let flow = spec.id;
        let (feed, intake) = (self.feeds.get(&flow).map(|feed| &feed.spec), self.intakes.get(&flow));
        let is_outdated = |intake: &Intake| match intake.target() {
            Some(_) => spec.sink != self.me,
            // What a relay holds is as good for the new sink as for the old.
            None => intake.spec().source != spec.source || spec.sink == self.me,
        };
        let is_left = intake.filter(|intake| intake.spec().generation < spec.generation).is_some_and(is_outdated);
        if feed.is_some_and(|known| known.source != spec.source) {
            self.refuse_tap(flow, Refusal::Rerouted);
            self.remove_feed(flow);
        }
        if is_left {
            if !self.feeds.contains_key(&flow) {
                self.refuse_tap(flow, Refusal::Rerouted);
            }
            self.remove_intake(flow, false);
            self.events.push_back(Event::FlowChanged(flow));
        }
    }

    /// For a flow that now passes through here on its way to another sink. A manager that was restored may not know that.
    pub fn superseded_report(&self, flow: FlowId) -> Option<FlowReport> {
        let relayed = || self.intakes.get(&flow).map(Intake::spec);
        let spec = self.feeds.get(&flow).map(|feed| &feed.spec).or_else(relayed)?;
        Some(FlowReport { flow, health: Health::Refused(Refusal::Moved(spec.generation)), begun: true, backlog: 0 })
    }

    /// Whether a stage does nothing for a circuit, since its state is on its way out or in.
    pub(super) fn stands_still(&self, circuit: CircuitId, name: &ServiceName) -> bool {
        let is_still = |it: &Tenant| !matches!(it.record.tenure, Tenure::Staying | Tenure::Leaving { .. });
        !self.moving.is_empty() && self.tenant(circuit, name).is_some_and(is_still)
    }

    /// The old host freezes once its image is being read, so that begins only when the new one could run the stage.
    pub(super) fn is_held_back(&self, intake: &Intake) -> bool {
        let circuit = intake.spec().id.circuit;
        match (intake.target(), intake.service()) {
            (Some(Target::Image(image)), _) => self.stages_of(circuit).iter().any(|name| {
                self.tenant(circuit, name).is_some_and(|it| it.record.image == *image) && self.awaits_module(name)
            }),
            (_, service) => {
                service.is_some_and(|name| self.stands_still(circuit, name) || self.may_have_moved(circuit, name))
            }
        }
    }

    fn may_have_moved(&self, circuit: CircuitId, name: &ServiceName) -> bool {
        self.tenant(circuit, name).is_some_and(|tenant| tenant.record.is_unconfirmed)
            && self.services.get(name).is_some_and(|service| service.record.waypoint)
    }

    pub(super) fn is_sending_image(&self, spec: &FlowSpec) -> bool {
        let mut tenants = self.parts.get(&spec.id.circuit).into_iter().flat_map(|part| part.stages.values());
        tenants.any(|it| it.record.image == spec.source.service && it.leaves_by() == Some(spec.generation))
    }

    pub(super) fn intakes_into(&self, circuit: CircuitId, name: &ServiceName) -> Vec<FlowId> {
        self.services.get(name).into_iter().flat_map(|it| it.intakes.range(circuit.flows())).copied().collect()
    }

    /// Brings a stage in line with its manager's word. Gives the cursors of one that begins to run here by it.
    pub(super) fn follow_transit(
        &mut self,
        circuit: CircuitId,
        name: &ServiceName,
        transit: Option<Transit>,
    ) -> Vec<(u64, IntakeProgress)> {
        let Some(tenant) = self.tenant(circuit, name) else { return Vec::new() };
        let (image, leaves_by) = (tenant.record.image.clone(), tenant.leaves_by());
        let is_over = match transit {
            Some(Transit::Arriving(_)) => false,
            Some(Transit::Leaving(number)) if leaves_by == Some(number) => false,
            _ => !matches!(tenant.record.tenure, Tenure::Staying),
        };
        let cursors = if is_over { self.settle_down(circuit, name, &image) } else { Vec::new() };
        if let Some(Transit::Leaving(number)) = transit.filter(|it| Some(*it) != leaves_by.map(Transit::Leaving)) {
            self.create_image(circuit, &image);
            self.engines.entry(name.clone()).and_modify(|running| running.copied_to = 0);
            self.change_tenancy(circuit, name, |it| it.tenure = Tenure::Leaving { number, rounds: 0 });
            self.moving.insert((circuit, name.clone()));
        }
        cursors
    }

    fn settle_down(
        &mut self,
        circuit: CircuitId,
        name: &ServiceName,
        image: &ServiceName,
    ) -> Vec<(u64, IntakeProgress)> {
        let (mut was, mut cursors) = (Tenure::Staying, Vec::new());
        self.change_tenancy(circuit, name, |tenancy| std::mem::swap(&mut tenancy.tenure, &mut was));
        self.moving.remove(&(circuit, name.clone()));
        if self.keeps_image(name) {
            self.cut_loose(circuit, image, true)
        } else {
            self.remove_image(circuit, image)
        }
        if let Tenure::Arrived(handoff) = was {
            if let Some(service) = self.services.get_mut(name).filter(|service| !service.is_shared()) {
                let lead = handoff.time.as_micros().saturating_sub(self.now.time.as_micros());
                (service.record.moved, service.progress.numbered) = (Some((handoff.signature, lead)), handoff.numbered);
            }
            self.save_service(name);
            self.save_service_progress(name);
            cursors = handoff.cursors;
        }
        for flow in self.intakes_into(circuit, name) {
            // The engine did not hear of a producer that joined while it stood still.
            let intake = &self.intakes[&flow];
            if let Some(&Target::Engine { input, .. }) = intake.target().filter(|_| intake.spec().is_from_producer()) {
                let producers = vec![intake.spec().source.clone()];
                self.tell_engine(flow, Input::Expect { flow: flow.number, input, producers, is_merged: false });
            }
            self.resume_input(flow);
        }
        self.engine_timers.ring_by(name, self.now.time);
        self.machine_timers.ring_by(name, self.now.time);
        cursors
    }

    pub(super) fn tend_moves(&mut self) {
        let is_report_due = self.tend_moves_at <= self.now.time;
        if is_report_due || self.moving.is_empty() {
            self.tend_moves_at = Time::NEVER;
        }
        for (circuit, name) in Vec::from_iter(self.moving.iter().cloned()) {
            self.tend_moves_at = self.tend_moves_at.min(self.now.time + PROGRESS_INTERVAL);
            while !self.storage.is_failing() && self.advance_move(circuit, &name).is_some() {}
            let progress = self.progress_of(circuit, &name);
            let tenant = self.tenant_mut(circuit, &name).filter(|_| is_report_due);
            if tenant.is_some_and(|tenant| std::mem::replace(&mut tenant.reported, progress) != progress) {
                self.events.push_back(Event::StagesChanged(circuit));
            }
        }
    }

    /// Gives `None` if it must wait.
    fn advance_move(&mut self, circuit: CircuitId, name: &ServiceName) -> Option<()> {
        let tenancy = &self.tenant(circuit, name).filter(|tenant| tenant.record.failure.is_none())?.record;
        let (service, image) = (self.services.get(name)?, tenancy.image.clone());
        let head_of = |name| self.services.get(name).map_or(0, |service| self.storage.head(service.record.log));
        let next = match tenancy.tenure {
            // The new host may already have a later state than this copy's.
            Tenure::Leaving { .. } | Tenure::Frozen { .. } if tenancy.is_unconfirmed => return None,
            Tenure::Leaving { number, rounds } => {
                if !self.has_delivered(circuit, &image, head_of(&image)) || !self.has_delivered(circuit, name, 0) {
                    return None;
                }
                let input_end = service.record.input.map_or(0, |input| self.storage.head(input));
                let has_rounds = rounds < MAX_ROUNDS && self.flush_progress(circuit, name).is_none();
                if self.engines.contains_key(name) {
                    self.storage.trim(self.services.get(&image)?.record.log, u64::MAX);
                    if self.add_archive_to_image(name, &image, self.credit_window()) {
                        return None;
                    }
                }
                if has_rounds && self.save_machine(name)? > LAST_ROUND_BYTES {
                    Tenure::Leaving { number, rounds: rounds + 1 }
                } else if !self.flush_inputs(circuit, name) {
                    return None;
                } else {
                    self.intakes_into(circuit, name).into_iter().for_each(|flow| self.disconnect(flow, Some(false)));
                    self.wake_feeds(name);
                    Tenure::Frozen { number, input_end, output_end: None }
                }
            }
            Tenure::Frozen { number, input_end, output_end: None } if service.committed().0 >= input_end => {
                Tenure::Frozen { number, input_end, output_end: Some(head_of(name)) }
            }
            Tenure::Frozen { number, output_end: Some(end), .. } if self.has_delivered(circuit, name, end) => {
                self.save_machine(name)?;
                self.seal(circuit, name, &image, number)?;
                Tenure::Sealed(number)
            }
            Tenure::Arriving(_) => {
                // A module's own machine reads its image, when it gets its turn.
                match self.keeps_image(name) {
                    true => self.wake_for_image(circuit, name),
                    false if self.read_image(circuit, name) == Some(self.now.time) => {
                        self.tend_moves_at = self.now.time
                    }
                    false => {}
                }
                return None;
            }
            _ => return None,
        };
        self.change_tenancy(circuit, name, |tenancy| tenancy.tenure = next);
        Some(())
    }

    /// Whether the circuit's flow out of a service is open, and its sink has all before `end`.
    fn has_delivered(&self, circuit: CircuitId, name: &ServiceName, end: u64) -> bool {
        self.feeds_out_of(circuit, name).any(|feed| {
            self.taps.get(&feed.spec.id).is_some_and(|tap| tap.sent.is_some() && tap.queued.is_empty())
                && (self.is_at_rest(feed) || feed.progress.delivered.position >= end)
        })
    }

    fn seal(&mut self, circuit: CircuitId, name: &ServiceName, image: &ServiceName, number: u64) -> Option<()> {
        let service = self.services.get(name)?;
        let cursor = |flow: FlowId| {
            let progress = self.intakes.get(&flow)?.progress.clone();
            Some((flow.number, IntakeProgress { finished: progress.finished.map(|(how, _)| (how, 0)), ..progress }))
        };
        let snapshot = self.engines.get(name).map(|running| running.engine.snapshot());
        let handoff = Handoff {
            number,
            cursors: self.intakes_into(circuit, name).into_iter().filter_map(cursor).collect(),
            signature: service.signature(&self.me),
            numbered: service.progress.numbered
                + snapshot.as_ref().map_or(0, |_| self.storage.head(service.record.log)),
            time: self.time_of(name),
        };
        self.add_archive_to_image(name, image, u64::MAX);
        self.add_to_image(image, Piece::Engine, &snapshot.unwrap_or_default());
        self.add_to_image(image, Piece::Handoff, &hourglass_model::codec::encode(&handoff));
        Some(())
    }

    fn progress_of(&self, circuit: CircuitId, name: &ServiceName) -> u64 {
        let (Some(tenant), Some(service)) = (self.tenant(circuit, name), self.services.get(name)) else { return 0 };
        match tenant.record.tenure {
            Tenure::Frozen { input_end, output_end, .. } => {
                let delivered: u64 =
                    self.feeds_out_of(circuit, name).map(|feed| feed.progress.delivered.position).sum();
                service.committed().0.min(input_end) + delivered.min(output_end.unwrap_or(u64::MAX))
            }
            Tenure::Leaving { .. } => {
                self.flush_progress(circuit, name).unwrap_or(0) + self.engines.get(name).map_or(0, |it| it.copied_to)
            }
            Tenure::Arriving(_) => tenant.read_to + self.fetched_for(name),
            _ => 0,
        }
    }

    /// Of those that there is anything to say of.
    pub fn stage_reports(&self, circuit: CircuitId) -> Vec<StageReport> {
        let tenants = self.parts.get(&circuit).into_iter().flat_map(|part| &part.stages);
        let report = |(name, tenant): (&ServiceName, &Tenant)| {
            let state = match (&tenant.record.failure, &tenant.record.tenure) {
                (Some(why), _) => StageState::Failed(why.clone()),
                (_, Tenure::Arrived(handoff)) => StageState::Arrived(handoff.number),
                (_, Tenure::Staying) => StageState::Crowded(*self.crowding.unwanted.get(name)?),
                _ => StageState::Moving(tenant.reported),
            };
            Some(StageReport { service: name.clone(), state })
        };
        tenants.filter_map(report).collect()
    }
}
