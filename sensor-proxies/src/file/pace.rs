//! `--pace`: holds each item back until it is due.

use std::str::FromStr;
use std::time::{Duration, Instant};

use hourglass_connector::{Batch, Failure, Producer};
use hourglass_model::{Timestamp, format_duration, parse_duration};

/// Each request costs a sync, and a key that the node keeps, so items that fall due faster than this go together.
const STEP: Duration = Duration::from_millis(100);
/// A wait of this length is reported, since it could be taken for a hang.
const LONG_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// This many times as fast as the event times went.
    Recorded(f64),
    /// This many items a second.
    Steady(f64),
}

impl FromStr for Pace {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let positive = |text: &str| text.trim().parse().ok().filter(|number: &f64| number.is_normal() && *number > 0.0);
        let pace = match text.split_once('/') {
            None => positive(text.trim_end_matches(['x', 'X', '×'])).map(Self::Recorded),
            Some((count, span)) => {
                let span = parse_duration(span).or_else(|_| parse_duration(&format!("1{span}")));
                let span = span.ok().filter(|span| !span.is_zero());
                positive(count).zip(span).map(|(count, span)| Self::Steady(count / span.as_secs_f64()))
            }
        };
        pace.ok_or("write a multiple of the recorded pace, such as 1, 10x or 0.5x, or a rate, such as 200/s or 1/5s")
    }
}

/// Says how long after the first item each is due.
struct Schedule {
    pace: Pace,
    count: u64,
    /// The time at which this run through the recording began, and the latest since.
    span: Option<(Timestamp, Timestamp)>,
    /// What earlier runs took, in recorded time.
    earlier_micros: i64,
}

impl Schedule {
    fn new(pace: Pace) -> Self {
        Self { pace, count: 0, span: None, earlier_micros: 0 }
    }

    fn next(&mut self, time: Timestamp) -> Duration {
        let length = |(first, latest): (Timestamp, Timestamp)| latest.as_micros().saturating_sub(first.as_micros());
        let seconds = match self.pace {
            Pace::Steady(rate) => self.count as f64 / rate,
            Pace::Recorded(speed) => {
                let span = match self.span {
                    Some((first, latest)) if time > first => (first, latest.max(time)),
                    // Another recording begins, as in a file that has one sensor after another.
                    ended => {
                        self.earlier_micros = self.earlier_micros.saturating_add(ended.map_or(0, length));
                        (time, time)
                    }
                };
                self.span = Some(span);
                self.earlier_micros.saturating_add(length(span)) as f64 / 1e6 / speed
            }
        };
        self.count += 1;
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }
}

/// Sends batches, at once or by a schedule. After a delay it catches up, so that delays do not accumulate.
pub(super) struct Pacer {
    schedule: Option<Schedule>,
    began: Option<Instant>,
    /// When the last request was made, since `began`.
    last_sent: Option<Duration>,
}

impl Pacer {
    pub fn new(pace: Option<Pace>) -> Self {
        Self { schedule: pace.map(Schedule::new), began: None, last_sent: None }
    }

    pub fn send(&mut self, batch: &Batch, producer: &mut Producer) -> Result<(), Failure> {
        let Some(schedule) = self.schedule.as_mut().filter(|_| !batch.is_empty()) else {
            return producer.send(batch, 0..batch.len());
        };
        let due: Vec<Duration> = (0..batch.len()).map(|item| schedule.next(batch.time(item))).collect();
        let began = *self.began.get_or_insert_with(Instant::now);
        let mut next = 0;
        while next < due.len() {
            let wait = due[next].saturating_sub(began.elapsed());
            if wait >= LONG_WAIT {
                let line = batch.line(next);
                let wait = format_duration(Duration::from_secs(wait.as_secs()));
                producer.reporter().info(format!("the item on line {line} is due in {wait}"));
            }
            let is_all_due = due.last().is_some_and(|last| *last <= began.elapsed());
            let earliest = self.last_sent.filter(|_| !is_all_due).map_or(Duration::ZERO, |last| last + STEP);
            while let Some(left) = due[next].max(earliest).checked_sub(began.elapsed()) {
                producer.idle(left)?;
            }
            let now = *self.last_sent.insert(began.elapsed());
            let end = due.partition_point(|due| *due <= now);
            producer.send(batch, next..end)?;
            next = end;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due_millis(pace: &str, seconds: &[i64]) -> Vec<u128> {
        let mut schedule = Schedule::new(pace.parse().unwrap());
        seconds.iter().map(|second| schedule.next(Timestamp::from_micros(second * 1_000_000)).as_millis()).collect()
    }

    #[test]
    fn items_are_due_as_they_were_recorded_or_at_a_rate() {
        assert_eq!(due_millis("1", &[100, 101, 101, 105]), [0, 1000, 1000, 5000]);
        assert_eq!(due_millis("10x", &[100, 101, 105]), [0, 100, 500]);
        assert_eq!(due_millis("0.5x", &[0, 1]), [0, 2000]);
        assert_eq!(due_millis("4/s", &[9, 0, 5]), [0, 250, 500]);
        assert_eq!(due_millis("1/5s", &[0, 0]), [0, 5000]);
        assert_eq!(due_millis("1e-300", &[0, 1])[1], Duration::MAX.as_millis());
    }

    #[test]
    fn a_late_item_is_due_at_once_and_a_recording_that_starts_over_is_played_in_full() {
        assert_eq!(due_millis("1", &[0, 5, 3, 6]), [0, 5000, 5000, 6000]);
        assert_eq!(due_millis("1", &[0, 5, 0, 5]), [0, 5000, 5000, 10_000]);
    }

    #[test]
    fn a_pace_is_above_zero() {
        for bad in ["0", "-1", "fast", "inf", "NaN", "0/s", "1/0s", "5s", "1/"] {
            assert!(bad.parse::<Pace>().is_err(), "{bad}");
        }
    }
}
