//! Aggregate functions. Each keeps a state of a few values, and two states can be merged into the state of all their
//! rows.

use hourglass_expr::Scalar;

use crate::program::{Fold, Row};

impl Fold {
    pub(super) fn width(self) -> usize {
        match self {
            Fold::Count | Fold::Sum | Fold::Min | Fold::Max => 1,
            Fold::Avg => 2,
            Fold::Stddev | Fold::StddevPop | Fold::Variance | Fold::VariancePop => 3,
        }
    }

    /// Adds a value `weight` times. Returns false if its type is incompatible.
    #[inline]
    pub(super) fn add(self, state: &mut [Scalar<'static>], value: Scalar<'_>, weight: u64) -> bool {
        let count = Scalar::Int(weight.into());
        let weighed = |value: &Scalar<'_>| match *value {
            Scalar::Int(number) => Some(Scalar::Int(number.saturating_mul(weight.into()))),
            Scalar::Float(number) => Some(Scalar::Float(number * weight as f64)),
            Scalar::Interval(micros) => Some(Scalar::Interval(micros.saturating_mul(weight as i64))),
            _ => None,
        };
        match self {
            _ if value.is_null() => true,
            Fold::Sum | Fold::Avg | Fold::Stddev | Fold::StddevPop | Fold::Variance | Fold::VariancePop
                if matches!(value, Scalar::Text(_)) =>
            {
                value.number().is_some_and(|number| self.add(state, number, weight))
            }
            Fold::Count => self.merge(state, &[count]),
            Fold::Min | Fold::Max => !matches!(value, Scalar::Json(_)) && self.merge(state, &[value]),
            Fold::Sum => weighed(&value).is_some_and(|value| self.merge(state, &[value])),
            Fold::Avg => weighed(&value).is_some_and(|value| self.merge(state, &[count, value])),
            _ => value.float().is_some_and(|mean| self.merge(state, &[count, Scalar::Float(mean), Scalar::Float(0.0)])),
        }
    }

    #[inline]
    pub(super) fn merge(self, state: &mut [Scalar<'static>], other: &[Scalar<'_>]) -> bool {
        match (self, state, other) {
            (_, _, [Scalar::Null, ..]) => true,
            (Fold::Count | Fold::Sum, [sum], [more]) => add(sum, more),
            (Fold::Avg, [count, sum], [also, more]) => add(sum, more) && add(count, also),
            (Fold::Min | Fold::Max, [best], [value]) => self.keep_extreme(best, value),
            // The state is the count, the mean, and the sum of squared distances from the mean. Unlike a sum of
            // squares, this loses no digits when the mean is large.
            (_, [count, mean, squares], [also, other_mean, other_squares]) => {
                let [n, m, own, theirs] = [&*count, also, mean, other_mean].map(|it| it.float().unwrap_or(0.0));
                let distance = theirs - own;
                let share = m / (n + m);
                add(squares, other_squares);
                add(squares, &Scalar::Float(distance * (n * share) * distance));
                *mean = Scalar::Float(own + distance * share);
                add(count, also)
            }
            _ => true,
        }
    }

    /// The merge for `min` and `max`. Returns whether the two values have the same type.
    #[inline]
    fn keep_extreme(self, best: &mut Scalar<'static>, value: &Scalar<'_>) -> bool {
        if best.is_null() {
            *best = value.owned();
            return true;
        }
        let own = best.sort_key();
        let other = value.sort_key();
        let order = other.order(&own).then_with(|| value.order(best));
        let order = if self == Fold::Min { order } else { order.reverse() };
        // Numbers win either way, so that a stray "n/a" is not the greatest temperature.
        let is_better = other.rank().cmp(&own.rank()).then(order).is_lt();
        let is_one_type = own.rank() == other.rank();
        // The result stays text only while every number is quoted.
        if is_one_type && best.rank() != value.rank() {
            *best = if is_better { other.owned() } else { own.owned() };
        } else if is_better {
            *best = value.owned();
        }
        is_one_type
    }

    pub(super) fn result(self, state: &[Scalar<'static>]) -> Scalar<'static> {
        let count = state.first().and_then(Scalar::float).unwrap_or(0.0);
        match (self, state) {
            (Fold::Count, [Scalar::Null]) => Scalar::Int(0),
            (Fold::Sum, [Scalar::Float(sum)]) => Scalar::finite(*sum),
            (_, [value]) => value.clone(),
            (_, [_, Scalar::Interval(micros)]) => Scalar::Interval((*micros as f64 / count).round() as i64),
            (_, [_, sum]) => sum.float().map_or(Scalar::Null, |sum| Scalar::finite(sum / count)),
            (_, [_, _, Scalar::Float(squares)]) => Scalar::finite(match self {
                Fold::Stddev => (squares / (count - 1.0)).sqrt(),
                Fold::StddevPop => (squares / count).sqrt(),
                Fold::Variance => squares / (count - 1.0),
                _ => squares / count,
            }),
            _ => Scalar::Null,
        }
    }
}

#[inline]
fn add(sum: &mut Scalar<'static>, more: &Scalar<'_>) -> bool {
    match (&mut *sum, more) {
        (Scalar::Int(sum), Scalar::Int(more)) => *sum = sum.saturating_add(*more),
        (Scalar::Interval(sum), Scalar::Interval(more)) => *sum = sum.saturating_add(*more),
        (Scalar::Null, more) => *sum = more.owned(),
        _ => match (sum.float(), more.float()) {
            // A sum that has overflowed must stay so, and a NaN would not survive the disk.
            (Some(own), Some(more)) => {
                *sum = Scalar::Float(Some(own + more).filter(|it| !it.is_nan()).unwrap_or(f64::INFINITY))
            }
            _ => return false,
        },
    }
    true
}

/// An empty state for several aggregates, whose values lie side by side in one row.
pub(super) fn blank(folds: impl Iterator<Item = Fold>) -> Row {
    vec![Scalar::Null; folds.map(Fold::width).sum()]
}

pub(super) fn merge_all(folds: &[Fold], state: &mut [Scalar<'static>], other: &[Scalar<'static>]) {
    let mut at = 0;
    for fold in folds {
        let part = at..at + fold.width();
        at = part.end;
        if let (Some(state), Some(other)) = (state.get_mut(part.clone()), other.get(part)) {
            fold.merge(state, other);
        }
    }
}
