//! Checks an application's request to move an operator, and finds the stage that it means.

use hourglass_model::{ProviderName, excerpt, suggest};

use super::MoveError;
use crate::Placement;
use crate::layout::{CONSUMER, Layout};
use crate::plan::{InlineKind, InlineOperator, OperatorRef, Plan};

/// How many of a circuit's operators are searched for a name like a misspelt one.
const SUGGESTED_OPERATORS: usize = 40;

pub(crate) struct MoveRequest<'a> {
    operator: &'a Placement,
    to: &'a ProviderName,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    /// The operator has no stage, and runs at the provider already.
    AlreadyThere,
    /// Move this stage, or only pin it if it is at the provider already.
    Stage(usize),
    /// The operator is an inline filter. Give it a buffer stage, and move that.
    Lift { leg: usize, index: usize },
}

impl<'a> MoveRequest<'a> {
    pub(crate) fn new(
        operators: &'a [Placement],
        id: &str,
        to: &'a ProviderName,
    ) -> Result<MoveRequest<'a>, MoveError> {
        let operator = operators.iter().find(|operator| operator.id == id).ok_or_else(|| {
            let known = Vec::from_iter(operators.iter().take(SUGGESTED_OPERATORS).map(|operator| operator.id.as_str()));
            let fix = if known.is_empty() { "it has none".to_owned() } else { suggest(id, &known) };
            MoveError::NoOperator(format!("the circuit has no operator `{}`; {fix}", excerpt(id)))
        })?;
        Ok(MoveRequest { operator, to })
    }

    pub(crate) fn check(&self, layout: &Layout, is_sealed: bool) -> Result<Verdict, MoveError> {
        let plan = layout.plan();
        let stage = self.operator.in_plan.and_then(|operator| plan.stage_of(operator));
        match stage {
            None if self.operator.provider == *self.to => return Ok(Verdict::AlreadyThere),
            Some(stage) if plan.stages[stage].host() == self.to => return Ok(Verdict::Stage(stage)),
            _ if is_sealed => return self.refuse("the circuit's range has ended, so it finishes where it is"),
            _ => {}
        }
        match (stage, self.operator.in_plan) {
            (Some(stage), _) if plan.stages[stage].is_operator() => self.refuse(
                "it is an application's own program; announce one at the other provider, and make the circuit again",
            ),
            (Some(stage), _) if plan.stages[stage].is_store() => {
                self.refuse("a store's items are replayed from where they are")
            }
            (Some(stage), _) => {
                self.check_allowed(layout, stage)?;
                Ok(Verdict::Stage(stage))
            }
            (None, Some(OperatorRef::Inline { leg, index })) => {
                self.check_allowed(layout, plan.legs[leg].sink.stage.unwrap_or(CONSUMER))?;
                self.check_liftable(plan, leg, index)
            }
            (None, _) => self.refuse("it belongs to a link or a producer, and runs where that is"),
        }
    }

    fn check_allowed(&self, layout: &Layout, stage: usize) -> Result<(), MoveError> {
        if layout.may_host(stage, self.to) {
            return Ok(());
        }
        let why = format!("a producer below `{}` has an `allow` that does not list `{}`", self.operator.id, self.to);
        Err(MoveError::NotAllowed(why))
    }

    /// The inline operators between this one and the sink are lifted with it.
    fn check_liftable(&self, plan: &Plan, leg: usize, index: usize) -> Result<Verdict, MoveError> {
        let lifted = &plan.legs[leg].inline[..=index];
        if matches!(lifted[index].kind, InlineKind::Buffer(_)) {
            self.refuse("a buffer holds items where they are; to have one elsewhere, give it an `at`")
        } else if plan.scan_for(plan.legs[leg].sink).is_some() {
            self.refuse("a filter inside a query runs with its scan, at the producers")
        } else if lifted.iter().filter_map(InlineOperator::filter).any(|filter| filter.reads_predicates()) {
            self.refuse("a filter that reads `_meta` must run at the producer")
        } else {
            Ok(Verdict::Lift { leg, index })
        }
    }

    fn refuse(&self, why: &str) -> Result<Verdict, MoveError> {
        Err(MoveError::Refused(format!("`{}` cannot move: {why}", self.operator.id)))
    }
}
