//! What a condition tells an index of predicates: where its matches must lie. The condition itself has the last word.

use std::cmp::Ordering;

use hourglass_model::Value;

use crate::Scalar;

/// A predicate's value, in the order of an index. Values that compare as equal have one rank, and some others share it.
/// So text that spells a number has that number's rank.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Bool(bool),
    Number(u64),
    Text(Box<str>),
}

/// Every service that meets the condition also meets this.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Probe {
    /// It has this predicate, with a rank between these two or equal to one. `None` is past every rank.
    Within {
        key: String,
        low: Rank,
        high: Option<Rank>,
    },
    /// With none, any service may.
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
        // The sum turns -0 into 0.
        let bits = (number + 0.0).to_bits();
        Rank::Number(if bits >> 63 == 0 { bits | 1 << 63 } else { !bits })
    }

    /// The least and the greatest that it can be compared with.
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

    /// For a predicate that must compare with `rank` in a way that `accepts` takes.
    pub(crate) fn comparing(key: &str, rank: Rank, accepts: impl Fn(Ordering) -> bool) -> Probe {
        let (least, greatest) = rank.ends();
        let low = if accepts(Ordering::Less) { least } else { rank.clone() };
        Probe::Within { key: key.into(), low, high: if accepts(Ordering::Greater) { greatest } else { Some(rank) } }
    }

    /// For a predicate whose text must lie in a range. Text that spells a number may, whatever its rank.
    pub(crate) fn or_any_number(self, key: &str) -> Probe {
        Probe::AnyOf(vec![self, Probe::comparing(key, Rank::Number(0), |_| true)])
    }

    /// Each predicate and rank, if a match must have one of a few. Of several such sets, the one that costs least.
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
