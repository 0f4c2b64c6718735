//! Axes: their ranges, and round values to mark on them.

use super::words::{MAX_SECONDS, bytes, decimal, millis, number};

pub(super) struct Scale {
    low: f64,
    high: f64,
    is_log: bool,
    pub ticks: Vec<(f64, String)>,
}

impl Scale {
    /// From zero to a round value at or above `most`, which is taken to be at least `least_step`.
    fn linear(most: f64, least_step: f64, label: impl Fn(f64) -> String) -> Scale {
        let step = round_step(most / 5.0).max(least_step);
        let steps = (most / step).ceil().clamp(1.0, 6.0);
        let ticks = (0..=steps as u32).map(|n| f64::from(n) * step).map(|value| (value, label(value))).collect();
        Scale { low: 0.0, high: steps * step, is_log: false, ticks }
    }

    pub(super) fn count(most: f64) -> Scale {
        Scale::linear(most, 1.0, |value| match value {
            1e9.. => format!("{}G", decimal(value / 1e9)),
            1e6.. => format!("{}M", decimal(value / 1e6)),
            1e3.. if most > 50_000.0 => format!("{}k", decimal(value / 1e3)),
            _ => number(value as u64),
        })
    }

    /// An axis for a count out of `all`, with the last tick at exactly `all` and some room above it.
    pub(super) fn out_of(all: usize) -> Scale {
        let all = all.max(1) as f64;
        let mut scale = Scale::count(all);
        scale.ticks.retain(|(value, _)| *value < all * 0.85);
        scale.ticks.push((all, number(all as u64)));
        Scale { high: all * 1.08, ..scale }
    }

    pub(super) fn rate(most: f64) -> Scale {
        Scale::linear(most, 1.0, bytes)
    }

    /// An axis in milliseconds. It is logarithmic if a linear axis would flatten `least` against the floor.
    pub(super) fn delay(least: f64, most: f64) -> Scale {
        let least = least.max(0.1);
        if most <= least * 30.0 {
            return match most {
                ..=MAX_MILLIS => Scale::linear(most, if most > 0.0 { 0.01 } else { 1.0 }, millis),
                _ => Scale::linear(most, 1.0, |value| format!("{} s", number((value / 1000.0) as u64))),
            };
        }
        let marks = [0.1, 1.0, 10.0, 100.0, 1e3, 1e4, 6e4, 6e5, 36e5, 36e6, 36e7];
        let low = marks.into_iter().rfind(|mark| *mark <= least).unwrap_or(least);
        let high = marks.into_iter().find(|mark| *mark >= most).unwrap_or(most);
        let label = |mark: f64| if (6e4..36e5).contains(&mark) { format!("{} min", mark / 6e4) } else { millis(mark) };
        let ticks = marks.into_iter().filter(|mark| (low..=high).contains(mark)).map(|mark| (mark, label(mark)));
        Scale { low, high, is_log: true, ticks: ticks.collect() }
    }

    /// From zero to exactly `end` seconds, with seven ticks at most.
    pub(super) fn time(end: f64) -> Scale {
        let end = if end > 0.0 { end.max(0.1) } else { 1.0 };
        let (unit, name) = match end {
            ..=MAX_SECONDS => (1.0, "s"),
            ..=14_400.0 => (60.0, "min"),
            _ => (3600.0, "h"),
        };
        let step = round_step(end / unit / 6.9);
        let ticks = (0..7).map(|n| f64::from(n) * step).filter(|value| value * unit <= end);
        let ticks = ticks.map(|value| (value * unit, format!("{} {name}", decimal(value)))).collect();
        Scale { low: 0.0, high: end, is_log: false, ticks }
    }

    pub(super) fn is_log(&self) -> bool {
        self.is_log
    }

    /// How far along the axis a value lies, from 0 to 1.
    pub(super) fn share(&self, value: f64) -> f64 {
        let value = value.max(self.low).min(self.high);
        if self.is_log { (value / self.low).ln() / (self.high / self.low).ln() } else { value / self.high }
    }
}

const MAX_MILLIS: f64 = MAX_SECONDS * 1000.0;

/// The least of 1, 2 or 5 times a power of ten that is at least `rough`.
fn round_step(rough: f64) -> f64 {
    let power = 10f64.powf(rough.max(1e-6).log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power).find(|step| *step >= rough).unwrap_or(10.0 * power)
}

/// The greatest of the values that are finite, or zero.
pub(super) fn peak(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().filter(|value| value.is_finite()).fold(0.0, f64::max)
}
