//! Aggregates, and the terms around them.

use hourglass_expr::{Lowering, Scalar, SqlError, Term, undotted};
use hourglass_model::excerpt;
use sqlparser::ast::{DuplicateTreatment, Function, FunctionArg, FunctionArgExpr, FunctionArguments};

use super::shape::TIME;
use super::{Planner, column, index_in};
use hourglass_query::program::{Aggregate, Fold, Grouping};

pub(super) const NAMES: &[&str] =
    &["count", "sum", "avg", "min", "max", "stddev", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop"];
const FOLDS: [Fold; NAMES.len()] = {
    use Fold::*;
    [Count, Sum, Avg, Min, Max, Stddev, Stddev, StddevPop, Variance, Variance, VariancePop]
};

impl Planner<'_> {
    /// Lowers a call of an aggregate. Returns `None` if the function is not an aggregate.
    pub(super) fn aggregate(&mut self, call: &Function) -> Result<Option<Term>, SqlError> {
        let name = undotted(&call.name);
        if let Some(term) = name.map(|name| self.tracked_call(name, call)).transpose()?.flatten() {
            return Ok(Some(term));
        }
        let Some((name, at)) =
            name.and_then(|name| Some((name, NAMES.iter().position(|it| name.value.eq_ignore_ascii_case(it))?)))
        else {
            return Ok(None);
        };
        let fold = FOLDS[at];
        let misused = |why: &str| SqlError(name.span.start, format!("`{}` {why}", name.value));
        self.place.location = name.span.start;
        let Some(mut grouping) = self.scope().grouping.take() else {
            return Err(misused("is an aggregate, which goes in SELECT, HAVING or ORDER BY, and not inside another"));
        };
        let aliases = std::mem::take(&mut self.scope().aliases);
        let FunctionArguments::List(list) = &call.args else { return Err(misused("takes one argument")) };
        let is_distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
        let mut argument = match &list.args[..] {
            _ if !list.clauses.is_empty() => return Err(misused("takes no ORDER BY or LIMIT")),
            [FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))] => self.term(argument)?,
            [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] if fold == Fold::Count && !is_distinct => {
                Term::Literal(Scalar::Bool(true))
            }
            _ => return Err(misused("takes one argument")),
        };
        if let Some(filter) = &call.filter {
            let arms = vec![(self.term(filter)?, argument)];
            let otherwise = Term::Literal(Scalar::Null).into();
            argument = Term::Case { subject: None, arms, otherwise };
        }
        let aggregate =
            Aggregate { fold, argument, is_distinct: is_distinct && !matches!(fold, Fold::Min | Fold::Max) };
        let index = index_in(&mut grouping.aggregates, aggregate);
        let term = column(grouping.slot, grouping.keys.len() + index);
        self.scope().grouping = Some(grouping);
        self.scope().aliases = aliases;
        Ok(Some(term))
    }

    /// Rewrites a term that is evaluated after grouping to read the group's keys. Fails if it reads any other column of
    /// `slots`.
    pub(super) fn read_from_group(
        &mut self,
        term: &mut Term,
        grouping: &Grouping,
        slots: &[usize],
    ) -> Result<(), SqlError> {
        let mut stray = None;
        self.rewrite(term, &mut |term| {
            if let Some(index) = grouping.keys.iter().position(|key| key == term) {
                *term = column(grouping.slot, index);
                return true;
            }
            match term {
                Term::Column(column) if slots.contains(&column.row) => stray = stray.or(Some(*column)),
                // `a + b + 1` begins with the key `a + b`.
                Term::Chain(first, rest) => {
                    let prefix = grouping.keys.iter().enumerate().find_map(|(index, key)| match key {
                        Term::Chain(own, steps) if own == first && rest.starts_with(steps) => {
                            Some((index, steps.len()))
                        }
                        _ => None,
                    });
                    if let Some((index, length)) = prefix {
                        **first = column(grouping.slot, index);
                        rest.drain(..length);
                    }
                }
                _ => {}
            }
            false
        });
        let Some(stray) = stray else { return Ok(()) };
        let (at, name) = self.mentions.get(&stray).cloned().unwrap_or((self.place.location, "*".to_owned()));
        let fix =
            if name.ends_with(TIME) { "; the window's own times are `_window_start` and `_window_end`" } else { "" };
        Err(SqlError(at, format!("`{}` must be in GROUP BY, or inside an aggregate{fix}", excerpt(&name))))
    }
}
