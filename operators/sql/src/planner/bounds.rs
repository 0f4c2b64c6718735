//! Derives from a join's conditions how far apart in time its rows can be.

use hourglass_expr::{Arithmetic, Comparison, Function, Operator, Term};

use super::terms::sides;
use super::{Lowered, Planner};
use hourglass_query::program::{MAX_LENGTH, Source};

/// The time of `later`'s row is at most `most` after that of `earlier`'s.
pub(super) struct Constraint {
    later: usize,
    earlier: usize,
    most: i64,
    /// The tables whose rows the constraint excludes. A subquery's condition excludes no rows of the outer query.
    narrows: Vec<usize>,
}

/// A sum of row times, each added or subtracted, plus a constant length of time.
#[derive(Clone, Default)]
struct Sum {
    added: Vec<usize>,
    taken: Vec<usize>,
    length: i64,
}

impl Sum {
    fn plus(mut self, other: Sum) -> Sum {
        self.added.extend(other.added);
        self.taken.extend(other.taken);
        Sum { length: self.length.saturating_add(other.length), ..self }
    }

    fn negated(self) -> Sum {
        Sum { added: self.taken, taken: self.added, length: self.length.saturating_neg() }
    }
}

impl Planner<'_> {
    pub(super) fn note_time_bounds(&mut self, lowered: &Lowered) {
        if self.context.tables.len() < 2 {
            return;
        }
        // `times` lists each table's row time, and then each table's reading time, which may lie anywhere in the row's
        // window.
        let count = self.context.tables.len();
        let mut times = Vec::from_iter((0..count).map(|table| self.time_of(table)));
        times.extend((0..count).map(|table| self.reading_time_of(table)));
        let inner = Vec::from_iter(lowered.tables().filter(|(_, join)| !join.is_outer).map(|(table, _)| table));
        let outer = lowered.joins.iter().filter_map(|join| match join.source {
            Source::Table(table) => Some((&join.on, vec![table])),
            Source::Block(_) => None,
        });
        for (conditions, narrows) in outer.chain([(&lowered.conditions, inner)]) {
            for (lesser, greater) in conditions.iter().flat_map(inequalities) {
                for excess in excesses(&lesser, &greater, &times) {
                    if let ([later], [earlier], true) =
                        (&excess.added[..], &excess.taken[..], excess.length.unsigned_abs() <= MAX_LENGTH as u64)
                    {
                        let span =
                            later.checked_sub(count).and_then(|table| self.context.tables[table].stream.source_window);
                        let most = span.map_or(0, |(_, span)| span.longest()) - excess.length;
                        let later = later % count;
                        let earlier = earlier % count;
                        self.context.constraints.push(Constraint { later, earlier, most, narrows: narrows.clone() });
                    }
                }
            }
        }
    }

    fn reading_time_of(&mut self, table: usize) -> Option<Term> {
        let shape = self.context.tables[table].shape;
        let source_window = self.context.tables[table].stream.source_window;
        self.hidden_time(shape).filter(|_| source_window.is_some())
    }

    /// For each table, the least and the most by which its rows' times can exceed the driver's. The error is a table
    /// that has no bound.
    pub(super) fn bounds_from(&self, driver: usize) -> Result<Vec<(i64, i64)>, usize> {
        let mut bounds: Vec<(Option<i64>, Option<i64>)> = vec![(None, None); self.context.tables.len()];
        bounds[driver] = (Some(0), Some(0));
        for Constraint { later, earlier, most, narrows } in (0..bounds.len()).flat_map(|_| &self.context.constraints) {
            let may_narrow = |table: &usize| *table != driver && narrows.contains(table);
            let clamped = |bound: i64| bound.clamp(-2 * MAX_LENGTH, 2 * MAX_LENGTH);
            if let Some(high) = bounds[*earlier].1.filter(|_| may_narrow(later)).map(|high| clamped(high + most)) {
                bounds[*later].1 = Some(bounds[*later].1.map_or(high, |known| known.min(high)));
            }
            if may_narrow(earlier) {
                bounds[*earlier].0 = bounds[*earlier].0.max(bounds[*later].0.map(|low| clamped(low - most)));
            }
        }
        bounds.into_iter().enumerate().map(|(table, (low, high))| low.zip(high).ok_or(table)).collect()
    }
}

/// The pairs `(a, b)` for which the condition implies `a <= b`.
fn inequalities(condition: &Term) -> Vec<(Term, Term)> {
    match (condition, sides(condition)) {
        (Term::Between(terms), _) => vec![(terms[1].clone(), terms[0].clone()), (terms[0].clone(), terms[2].clone())],
        (_, Some((left, Operator::Compare(comparison), right))) => match comparison {
            Comparison::Less | Comparison::AtMost => vec![(left, right.clone())],
            Comparison::Greater | Comparison::AtLeast => vec![(right.clone(), left)],
            Comparison::Equal => vec![(left.clone(), right.clone()), (right.clone(), left)],
            Comparison::NotEqual => Vec::new(),
        },
        _ => Vec::new(),
    }
}

/// Sums that are at most zero where `lesser` is at most `greater`.
fn excesses(lesser: &Term, greater: &Term, times: &[Option<Term>]) -> Vec<Sum> {
    let lessers = match lesser {
        Term::Call(Function::Abs, inner) => {
            inner.iter().filter_map(|it| sum(it, times)).flat_map(|it| [it.clone().negated(), it]).collect()
        }
        _ => Vec::from_iter(sum(lesser, times)),
    };
    let greater = sum(greater, times);
    lessers.into_iter().filter_map(|lesser| Some(lesser.plus(greater.clone()?.negated()))).collect()
}

fn sum(term: &Term, times: &[Option<Term>]) -> Option<Sum> {
    match term {
        Term::Literal(value) => Some(Sum { length: value.interval()?, ..Sum::default() }),
        Term::Chain(first, rest) => {
            rest.iter().try_fold(sum(first, times)?, |total, (operator, next)| match operator {
                Operator::Arithmetic(Arithmetic::Add) => Some(total.plus(sum(next, times)?)),
                Operator::Arithmetic(Arithmetic::Subtract) => Some(total.plus(sum(next, times)?.negated())),
                _ => None,
            })
        }
        _ => Some(Sum { added: vec![times.iter().position(|time| time.as_ref() == Some(term))?], ..Sum::default() }),
    }
}
