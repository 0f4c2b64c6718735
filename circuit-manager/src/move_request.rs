//! An application's request to move an operator: whether it can be made, and of which stage.

use hourglass_model::{CircuitId, Endpoint, ProviderName, excerpt, suggest};
use hourglass_services::layer::StageKind;

use crate::circuit::{Branch, CONSUMER, Managed};
use crate::plan::{Labels, PassKind, Sink, Siting, Stage, Work, stage_name};
use crate::planner::PINNED;
use crate::realized::{Part, realize};
use crate::{Context, Event, Manager, MoveError};

impl Manager {
    /// Moves an operator, and pins it there. Unless this fails, [`Event::Moved`] tells how that ends.
    pub fn move_operator(
        &mut self,
        id: CircuitId,
        operator: &str,
        to: ProviderName,
        context: &mut Context<'_>,
    ) -> Result<(), MoveError> {
        let starting = || MoveError::Unavailable("the circuit is still being set up; try again in a moment".to_owned());
        let circuit =
            self.circuits.get_mut(&id).filter(|it| it.is_running() && it.answer_by.is_none()).ok_or_else(starting)?;
        let placements = realize(circuit, context.network).1;
        let placement = placements.iter().find(|placement| placement.id == operator).ok_or_else(|| {
            let known = Vec::from_iter(placements.iter().take(40).map(|placement| placement.id.as_str()));
            let mend = if known.is_empty() { "it has none".to_owned() } else { suggest(operator, &known) };
            MoveError::NoOperator(format!("the circuit has no operator `{}`; {mend}", excerpt(operator)))
        })?;
        let refusal = |why: &str| MoveError::Refused(format!("`{operator}` cannot move: {why}"));
        let (plan, refuse) = (&circuit.record.plan, |why| Err(refusal(why)));
        let stage = placement.part.and_then(|part| plan.stage_of(part));
        let next = if let Some(Part::Pass { leg, .. }) = placement.part { plan.legs[leg].sink.stage } else { None };
        match (stage.map(|stage| &plan.stages[stage]), placement.part) {
            _ if circuit.record.moving.is_some() => {
                return Err(MoveError::Unavailable(
                    "an operator of this circuit is moving already; try again when it is done".into(),
                ));
            }
            _ if !circuit.doubt.allows_moves() => {
                return Err(MoveError::Unavailable(
                    "this provider was restored, and has yet to hear where the operators are; try again soon".into(),
                ));
            }
            (None, _) if placement.provider == to => {
                self.events.push_back(Event::Moved { circuit: id, result: Ok(()) });
                return Ok(());
            }
            (Some(stage), _) if stage.endpoint.provider == to => {}
            _ if circuit.record.sealed => return refuse("the circuit's range has ended, so it finishes where it is"),
            (_, None) => return refuse("it belongs to a link or a producer, and runs where that is"),
            (Some(Stage { work: Work::Operator { .. }, .. }), _) => {
                return refuse(
                    "it is an application's own program; announce one at the other provider, and make the circuit again",
                );
            }
            (Some(stage), _) if !stage.is_movable() => {
                return refuse("a store's items are replayed from where they are");
            }
            _ if !circuit.may_host(plan, stage.or(next).unwrap_or(CONSUMER), &to) => {
                return Err(MoveError::NotAllowed(format!(
                    "a producer below `{operator}` has an `allow` that does not list `{to}`"
                )));
            }
            _ => {}
        }
        let index = match (stage, placement.part) {
            (None, Some(Part::Pass { leg, index })) => circuit.lift(leg, index, context).map_err(refusal)?,
            _ => stage.ok_or_else(starting)?,
        };
        let stage = &mut circuit.record.plan.stages[index];
        if stage.endpoint.provider == to {
            (stage.siting, stage.reason) = (Siting::Pinned(to), PINNED.to_owned());
            circuit.publish_edition(context);
            self.events.push_back(Event::Moved { circuit: id, result: Ok(()) });
        } else {
            circuit.begin_move(index, to, true, "it was moved there, and is pinned".to_owned(), context);
        }
        self.stirred.insert(id);
        Ok(())
    }
}

impl Managed {
    /// Gives a filter that runs at its sources a stage of its own, on the provider that its items go to. They are all in
    /// one log there already, so that takes no more than pointing their flows at another.
    fn lift(&mut self, leg: usize, index: usize, context: &mut Context<'_>) -> Result<usize, &'static str> {
        let (id, plan, manager) = (self.id(), &mut self.record.plan, &self.record.owner.manager);
        let (sink, passes) = (plan.legs[leg].sink, plan.legs[leg].passes[..=index].to_vec());
        let filters =
            || passes.iter().filter_map(|pass| if let PassKind::Filter(it) = &pass.kind { Some(it) } else { None });
        let refusal = match passes[index].kind {
            PassKind::Buffer(_) => Some("a buffer holds items where they are; to have one elsewhere, give it an `at`"),
            _ if plan.scan_for(sink).is_some() => Some("a filter inside a query runs with its scan, at the producers"),
            _ => filters()
                .any(|it| it.reads_predicates())
                .then_some("a filter that reads `_meta` must run at the producer"),
        };
        refusal.map_or(Ok(()), Err)?;
        let (provider, target) = (plan.host(sink, manager).clone(), plan.target(sink));
        let endpoint = Endpoint { provider, service: stage_name("waypoint", id, plan.stages.len()) };
        let is_below =
            |at: &usize| plan.legs[*at].passes.starts_with(&passes) && plan.target(plan.legs[*at].sink) == target;
        let below = Vec::from_iter((0..plan.legs.len()).filter(is_below));
        let reason = "a move from its producers got that far";
        let waypoint = Stage::new(
            endpoint.clone(),
            Work::BuiltIn(StageKind::Waypoint),
            Labels::default(),
            Siting::Settled,
            reason,
        );
        let (output, stage) = (plan.legs.len(), plan.add_stage(waypoint, passes, sink));
        for leg in below {
            plan.legs[leg].passes.drain(..=index);
            plan.legs[leg].sink = Sink { stage: Some(stage), input: 0 };
        }
        let readers = sink.stage.and_then(|next| self.record.readers.get(&next)).or(self.record.readers.get(&CONSUMER));
        self.record.readers.extend(readers.cloned().map(|readers| (stage, readers)));
        let (flow, is_edge) = (self.flow_id(output, &endpoint), !context.network.is_core(&endpoint.provider));
        self.insert_branch(Branch::new(flow, output, endpoint, is_edge));
        self.save_branch(flow, context.storage);
        self.record.placed = self.record.edition + 1;
        Ok(stage)
    }
}
