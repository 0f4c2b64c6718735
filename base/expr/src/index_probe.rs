//! The ranges of a predicate index in which a condition's matches must lie. A probe only narrows the search: each
//! candidate is still tested against the condition.

use std::cmp::Ordering;

use hourglass_model::Value;

use crate::Scalar;

/// The sort key of a predicate's value in an index. Values that compare as equal always have the same rank, so text
/// that spells a number has that number's rank. Unequal values may share a rank too.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Bool(bool),
    Number(u64),
    Text(Box<str>),
}

/// A necessary test: every service that meets the condition also meets its probe.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Probe {
    /// The service has the predicate `key`, with a rank from `low` to `high` inclusive. `None` is no upper limit.
    Within {
        key: String,
        low: Rank,
        high: Option<Rank>,
    },
    /// An empty list matches every service.
    AllOf(Vec<Probe>),
    AnyOf(Vec<Probe>),
}

impl Rank {
    pub fn of(value: &Value) -> Rank {
        Rank::of_scalar(&Scalar::from(value)).unwrap_or(Rank::Bool(false))
    }

    pub(crate) fn of_scalar(scalar: &Scalar<'_>) -> Option<Rank> {
        match scalar {
            Scalar::Bool(truth) => Some(Rank::Bool(*truth)),
            Scalar::Text(_) if let Some(number) = scalar.number() => Rank::of_scalar(&number),
            Scalar::Text(text) => Some(Rank::Text(text.as_ref().into())),
            Scalar::Int(number) => Some(Rank::of_number(*number as f64)),
            Scalar::Float(number) => Some(Rank::of_number(*number)),
            Scalar::Null | Scalar::Time(_) | Scalar::Interval(_) | Scalar::Json(_) => None,
        }
    }

    fn of_number(number: f64) -> Rank {
        // Adding zero turns -0 into 0.
        let bits = (number + 0.0).to_bits();
        Rank::Number(if bits >> 63 == 0 { bits | 1 << 63 } else { !bits })
    }

    /// The least and the greatest rank of the same type.
    fn ends(&self) -> (Rank, Option<Rank>) {
        match self {
            Rank::Bool(_) => (Rank::Bool(false), Some(Rank::Bool(true))),
            Rank::Number(_) => (Rank::Number(0), Some(Rank::Number(u64::MAX))),
            Rank::Text(_) => (Rank::Text("".into()), None),
        }
    }
}

impl Probe {
    pub(crate) const ANY: Probe = Probe::AllOf(Vec::new());

    /// A probe for a predicate whose ordering against `rank` must be one that `accepts` allows.
    pub(crate) fn comparing(key: &str, rank: Rank, accepts: impl Fn(Ordering) -> bool) -> Probe {
        let (least, greatest) = rank.ends();
        let low = if accepts(Ordering::Less) { least } else { rank.clone() };
        Probe::Within { key: key.into(), low, high: if accepts(Ordering::Greater) { greatest } else { Some(rank) } }
    }

    /// Widens a probe on a range of text to all numbers, because text that spells a number is ranked as a number.
    pub(crate) fn or_any_number(self, key: &str) -> Probe {
        Probe::AnyOf(vec![self, Probe::comparing(key, Rank::Number(0), |_| true)])
    }

    /// If every match must have one of a few exact values, returns each predicate key and rank. Where several such sets
    /// exist, returns the one with the lowest `cost`.
    pub fn points(&self, cost: &impl Fn(&str, &Rank) -> usize) -> Option<Vec<(&str, &Rank)>> {
        match self {
            Probe::Within { key, low, high } => (high.as_ref() == Some(low)).then(|| vec![(&**key, low)]),
            Probe::AllOf(all) => {
                let sets = all.iter().filter_map(|probe| probe.points(cost));
                sets.min_by_key(|set| set.iter().map(|(key, rank)| cost(key, rank)).sum::<usize>())
            }
            Probe::AnyOf(any) => Some(any.iter().map(|probe| probe.points(cost)).collect::<Option<Vec<_>>>()?.concat()),
        }
    }
}
