//! Checks the indices of a plan that comes from the disk or from a peer.

use super::{Plan, Source, Work};
use crate::need::Need;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum PlanError {
    #[error("there is no stage {0}")]
    NoStage(usize),
    #[error("there is no leg {0}")]
    NoLeg(usize),
    #[error("need {0} is missing, or is not used exactly once in its role")]
    BadNeed(usize),
    #[error("stage {0} does not have exactly one output")]
    BadOutput(usize),
    #[error("the output of stage {0} never reaches the consumer")]
    Cycle(usize),
    #[error("stage {0} is a helper for something that is not a query's input")]
    BadHelper(usize),
}

impl Plan {
    /// Checks that every index is in range, and that the legs form a tree whose root is the consumer.
    pub(crate) fn validate(&self, needs: &[Need]) -> Result<(), PlanError> {
        self.validate_tree()?;
        self.validate_needs(needs)?;
        for (index, stage) in self.stages.iter().enumerate() {
            if let Work::Helper(root) = stage.work {
                root.stage.map_or(Ok(()), |root| self.validate_stage(root))?;
                self.scan_for(root).ok_or(PlanError::BadHelper(index))?;
            }
        }
        Ok(())
    }

    pub(crate) fn validate_stage(&self, stage: usize) -> Result<(), PlanError> {
        if stage < self.stages.len() { Ok(()) } else { Err(PlanError::NoStage(stage)) }
    }

    fn validate_tree(&self) -> Result<(), PlanError> {
        let mut outputs = vec![0; self.stages.len()];
        let mut next = vec![None; self.stages.len()];
        for leg in &self.legs {
            leg.sink.stage.map_or(Ok(()), |stage| self.validate_stage(stage))?;
            if let Source::Stage(stage) = leg.source {
                self.validate_stage(stage)?;
                outputs[stage] += 1;
                next[stage] = leg.sink.stage;
            }
        }
        for (stage, outputs) in outputs.into_iter().enumerate() {
            if outputs != 1 {
                return Err(PlanError::BadOutput(stage));
            }
            if std::iter::successors(Some(stage), |stage| next[*stage]).nth(self.stages.len()).is_some() {
                return Err(PlanError::Cycle(stage));
            }
        }
        Ok(())
    }

    fn validate_needs(&self, needs: &[Need]) -> Result<(), PlanError> {
        let for_producers = self.legs.iter().filter_map(|leg| Some((leg.need()?, false)));
        let for_operators = self.stages.iter().filter_map(|stage| match stage.work {
            Work::Operator { need } => Some((need, true)),
            _ => None,
        });
        let mut uses = vec![0; needs.len()];
        for (need, is_operator) in for_producers.chain(for_operators) {
            if needs.get(need).map(Need::is_operator) != Some(is_operator) {
                return Err(PlanError::BadNeed(need));
            }
            uses[need] += 1;
        }
        uses.iter().position(|uses| *uses != 1).map_or(Ok(()), |need| Err(PlanError::BadNeed(need)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Sink;
    use crate::testing::{PINNED_FILTER, planned};

    #[test]
    fn each_kind_of_bad_index_is_an_error() {
        // Leg 0 leads from stage 0 to the consumer, and leg 1 from the producers to stage 0.
        let (terms, layout) = planned(PINNED_FILTER);
        let after = |damage: fn(&mut Plan)| {
            let mut plan = layout.plan().clone();
            damage(&mut plan);
            plan.validate(&terms.needs)
        };
        assert_eq!(after(|_| {}), Ok(()));
        assert_eq!(after(|plan| plan.legs[1].sink.stage = Some(1)), Err(PlanError::NoStage(1)));
        assert_eq!(after(|plan| plan.legs[0].source = Source::Stage(9)), Err(PlanError::NoStage(9)));
        assert_eq!(after(|plan| plan.legs[0].sink.stage = Some(0)), Err(PlanError::Cycle(0)));
        assert_eq!(after(|plan| _ = plan.legs.remove(0)), Err(PlanError::BadOutput(0)));
        assert_eq!(after(|plan| _ = plan.legs.remove(1)), Err(PlanError::BadNeed(0)));
        assert_eq!(after(|plan| plan.stages[0].work = Work::Operator { need: 4 }), Err(PlanError::BadNeed(4)));
        let helps_the_consumer = |plan: &mut Plan| plan.stages[0].work = Work::Helper(Sink { stage: None, input: 0 });
        assert_eq!(after(helps_the_consumer), Err(PlanError::BadHelper(0)));
    }
}
