//! A few values that stand for a subquery's whole column in `ANY` and `ALL`.
//!
//! A comparison reads a value as it is, or as a number, a time or an interval. Values of one type that allow the same
//! readings form a class. If `<`, `>` or `<>` holds or is unknown for any member of a class, the same is true for the least
//! or the greatest member under one of those readings.

use std::collections::BTreeMap;

use hourglass_expr::Scalar;
use serde::{Deserialize, Serialize};

use crate::program::Row;

/// A reading of a value, and the value.
type Extreme = (Scalar<'static>, Scalar<'static>);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Representatives {
    count: u64,
    /// Keyed by the type's rank, the readings that the class allows, and one of those readings.
    extremes: BTreeMap<(u8, [bool; 4], usize), [Extreme; 2]>,
}

impl Representatives {
    pub(super) fn add(&mut self, value: &Scalar<'static>) {
        self.count += 1;
        let readings = [
            Some(value.clone()),
            value.number(),
            value.time().map(Scalar::Time),
            value.interval().map(Scalar::Interval),
        ];
        let class = readings.each_ref().map(Option::is_some);
        for (kind, reading) in readings.into_iter().enumerate() {
            let Some(reading) = reading else { continue };
            let own = || (reading.clone(), value.clone());
            let [least, greatest] = self.extremes.entry((value.rank(), class, kind)).or_insert_with(|| [own(), own()]);
            if reading.order(&least.0).is_lt() {
                *least = own();
            } else if reading.order(&greatest.0).is_gt() {
                *greatest = own();
            }
        }
    }

    /// There is no row, one row or several rows, just as in the whole column.
    pub(super) fn into_rows(self) -> Vec<Row> {
        let mut rows = Vec::from_iter(self.extremes.into_values().flatten().map(|(_, value)| vec![value]));
        if self.count == 1 {
            rows.truncate(1);
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use hourglass_expr::Comparison::{AtLeast, AtMost, Greater, Less, NotEqual};
    use hourglass_model::Timestamp;

    use super::*;

    fn any_value(random: &mut fastrand::Rng) -> Scalar<'static> {
        let number = random.i64(-20..120);
        match random.u8(..9) {
            0 => Scalar::Null,
            1 => Scalar::Int(number.into()),
            2 => Scalar::Float(number as f64 / 4.0),
            3 => Scalar::Text(number.to_string().into()),
            4 => Scalar::Text(format!("{number}s").into()),
            5 => Scalar::Text(format!("bed {number}").into()),
            6 => Scalar::Interval(number * 1_000_000),
            7 => Scalar::Time(Timestamp::from_micros(number * 1_000_000)),
            _ => Scalar::Bool(number > 50),
        }
    }

    #[test]
    fn they_answer_as_the_whole_column_does() {
        for seed in 0..300 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let column = Vec::from_iter((0..random.usize(..30)).map(|_| any_value(random)));
            let mut representatives = Representatives::default();
            for value in &column {
                representatives.add(value);
            }
            let few = representatives.into_rows().concat();
            assert_eq!(few.len().min(2), column.len().min(2), "seed {seed}");
            for comparison in [Less, AtMost, Greater, AtLeast, NotEqual] {
                let value = any_value(random);
                let has =
                    |values: &[Scalar<'_>], outcome| values.iter().any(|it| comparison.test(&value, it) == outcome);
                for outcome in [Some(true), None] {
                    assert_eq!(has(&few, outcome), has(&column, outcome), "seed {seed}: {value:?} {comparison:?}");
                }
            }
        }
    }
}
