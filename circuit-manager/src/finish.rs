//! How a circuit with `until` comes to its end: its producers' flows stop, and then each stage's in turn, towards the
//! consumer.

use std::time::Duration;

use hourglass_model::{CircuitId, Until};
use hourglass_services::flow::{Health, Refusal};

use crate::assign::HostState;
use crate::circuit::{Branch, Managed};
use crate::need::NeedKind;
use crate::plan::Source;
use crate::search::Search;
use crate::{Context, Event, Manager};

/// `until` is a wall time, and the wall clock may be stepped towards it.
const CLOCK_CHECK: Duration = Duration::from_secs(10);

impl Manager {
    /// Gives a running circuit that has no `until` the present moment for one. It is still owed all that came before.
    pub fn end_now(&mut self, id: CircuitId, context: &mut Context<'_>) {
        if let Some(circuit) = self.circuits.get_mut(&id).filter(|it| it.is_running() && it.record.until.is_none()) {
            (circuit.record.until, circuit.record.was_ended) = (Some(Until::At(context.now.wall)), true);
            circuit.save(context.storage);
            self.approach_the_end(id, context);
        }
    }

    pub(crate) fn approach_the_end(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id).filter(|circuit| !circuit.record.complete) else { return };
        match circuit.record.until {
            None => return,
            Some(Until::At(time)) if !circuit.record.sealed && time > context.now.wall => {
                return self.timers.ring_by(&id, context.now.time_at(time).min(context.now.time + CLOCK_CHECK));
            }
            Some(_) if !circuit.record.sealed => {
                // A stage that is half-way between two hosts could not be told that its input has ended.
                if circuit.record.moving.is_some() {
                    return self.timers.ring_by(&id, context.now.time + CLOCK_CHECK);
                }
                circuit.record.sealed = true;
                circuit.assign_everywhere();
                circuit.save(context.storage);
                // What the registry said before an outage may lack producers that have come since.
                self.stirred.insert(id);
                return self.search_for_producers(id, context);
            }
            Some(_) => {}
        }
        if !circuit.record.closed {
            if !circuit.knows_its_producers() {
                return;
            }
            circuit.record.closed = true;
            circuit.save(context.storage);
            self.stop_searches(id, context);
        }
        // What a host said of its flows before it knew that they end may no longer hold.
        let is_current = |circuit: &&mut Managed| !circuit.hosts.values().any(HostState::is_awaited);
        let Some(circuit) = self.circuits.get_mut(&id).filter(is_current) else { return };
        circuit.drain_stages(context);
        if circuit.is_done_into(None) {
            circuit.record.complete = true;
            // One that was wiped may have opened its inputs again, with nobody left to read what it makes of them.
            circuit.assign_everywhere();
            circuit.save(context.storage);
            self.events.push_back(Event::Completed(id));
        }
    }
}

impl Managed {
    /// A circuit that has been cut off all its life goes by the local producers, if there are any.
    fn knows_its_producers(&self) -> bool {
        let producers =
            self.record.needs.iter().zip(&self.searches).filter(|(need, _)| need.kind != NeedKind::Operator);
        let is_local = |search: &Search| {
            let is_here =
                |flow| self.branches.get(flow).is_some_and(|it| it.source.provider == self.record.owner.manager);
            !search.was_ever_whole && !search.flows.is_empty() && search.flows.iter().all(is_here)
        };
        producers.into_iter().all(|(_, search)| search.settled.is_some_and(|whole| whole || is_local(search)))
    }

    fn drain_stages(&mut self, context: &mut Context<'_>) {
        let runs_dry = |branch: &&Branch| match self.record.plan.legs.get(branch.leg).map(|leg| &leg.source) {
            Some(Source::Stage(stage)) => !branch.drained && self.is_done_into(Some(*stage)),
            _ => false,
        };
        for flow in self.branches.values().filter(runs_dry).map(|branch| branch.flow).collect::<Vec<_>>() {
            self.branches.entry(flow).and_modify(|branch| branch.drained = true);
            self.save_branch(flow, context.storage);
            // A stage here says that it has run dry before its last outputs are on disk.
            self.held_for = Some(context.storage.pending_commit());
            self.assign_branch(flow);
        }
    }

    /// Whether all has arrived that ever will, at a stage or else at the consumer.
    fn is_done_into(&self, stage: Option<usize>) -> bool {
        let leads_there = |branch: &&Branch| self.sink_of(branch).is_some_and(|sink| sink.stage == stage);
        self.branches.values().filter(leads_there).all(|branch| self.is_done(branch))
    }

    /// A producer that refuses will give no more, and has left a gap if it had begun.
    pub(crate) fn is_done(&self, branch: &Branch) -> bool {
        match branch.health() {
            Health::Complete | Health::Retired | Health::Refused(Refusal::Revoked | Refusal::NotAllowed) => true,
            Health::Refused(Refusal::Moved(_)) => false,
            Health::Refused(_) => self.is_from_producer(branch),
            Health::Connecting | Health::Connected | Health::Disconnected => false,
        }
    }
}
