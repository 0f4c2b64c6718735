//! Turns local times into UTC. When daylight saving ends, an hour occurs twice, and the order of the times tells which
//! pass each belongs to.

use hourglass_model::{Timestamp, excerpt};
use jiff::civil::{DateTime, Weekday};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use serde::{Deserialize, Serialize};

use super::written::{DateParts, Zone};
use super::zone_in_name::{NamedZone, zone_in_name};
use super::{DateError, SECOND};
use crate::{DecodeOptions, UtcOffset};

const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;
/// The rows of several sensors may be this far out of order.
const JITTER: i64 = MINUTE;
/// A time this close to the present is from a live device.
const LIVE: i64 = 5 * MINUTE;

pub(super) struct LocalTimes {
    /// From the user, or else from the time field's name.
    offset: Option<UtcOffset>,
    /// What the time field's name has in place of a plain zone.
    unclear_zone: Option<String>,
    now: Option<i64>,
    recent: RecentTimes,
    /// The first line on which times without a zone went back as if daylight saving had ended.
    went_back: Option<u64>,
}

/// What the times so far tell about which pass of a repeated hour comes next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecentTimes {
    /// The first time of the current input.
    first: Option<i64>,
    latest: Option<i64>,
    /// The last change from one time to the next, other than 0.
    step: i64,
    /// How many items have had the latest time, and how many had the time before it.
    repeats: u64,
    earlier_repeats: u64,
}

impl RecentTimes {
    #[inline]
    pub fn note(&mut self, time: Timestamp) {
        let at = time.as_micros();
        self.first.get_or_insert(at);
        let step = at.saturating_sub(self.latest.replace(at).unwrap_or(at));
        if step != 0 {
            self.step = step;
            self.earlier_repeats = std::mem::take(&mut self.repeats);
        }
        self.repeats += 1;
    }

    /// For reading the same input again, perhaps without its first items.
    pub(crate) fn rewound(self) -> Self {
        Self { first: self.first, latest: self.first, ..Self::default() }
    }
}

fn civil(local: i64) -> Option<DateTime> {
    jiff::Timestamp::from_microsecond(local).ok().map(|it| Offset::UTC.to_datetime(it))
}

impl LocalTimes {
    pub(super) fn new(options: &DecodeOptions) -> Self {
        let mut times = Self {
            offset: options.spelling.utc_offset,
            unclear_zone: None,
            now: options.now.map(Timestamp::as_micros),
            recent: RecentTimes { first: None, ..options.recent_times },
            went_back: None,
        };
        times.take_zone_from(options.time_field.as_deref().unwrap_or_default());
        times
    }

    /// Uses the zone that a field's name has, unless one is known already.
    pub(super) fn take_zone_from(&mut self, name: &str) {
        match zone_in_name(name).filter(|_| self.is_utc()) {
            Some(NamedZone::Known(offset)) => self.offset = Some(offset),
            Some(NamedZone::Unclear(word)) => self.unclear_zone = Some(word),
            None => {}
        }
    }

    pub(super) fn set_now(&mut self, now: Timestamp) {
        self.now = Some(now.as_micros());
    }

    /// Whether a time without a zone is simply UTC.
    pub(super) fn is_utc(&self) -> bool {
        self.offset.is_none() && self.unclear_zone.is_none()
    }

    pub(super) fn has_named_zone(&self) -> bool {
        matches!(self.offset, Some(UtcOffset::Zone(_)))
    }

    pub(super) fn recent(&self) -> RecentTimes {
        self.recent
    }

    pub(super) fn remark(&self) -> Option<String> {
        self.went_back.map(|line| {
            format!(
                "on line {line} the time goes back, as when daylight saving ends; if these are local times, name their zone \
                 with --utc-offset AREA/CITY"
            )
        })
    }

    /// `local` is in microseconds, and `zone` is the one that the text itself has.
    pub(super) fn to_utc(&self, text: &str, local: i64, zone: Option<Zone>) -> Result<i64, DateError> {
        let minutes = match (zone, self.offset, &self.unclear_zone) {
            (Some(Zone::Minutes(minutes)), ..) | (_, Some(UtcOffset::Minutes(minutes)), _) => minutes,
            (_, Some(UtcOffset::Zone(zone)), _) => return self.in_zone(text, local, zone),
            (Some(Zone::Unknown), None, _) => return Err(DateError::Zone(excerpt(text))),
            (None, None, Some(word)) => return Err(DateError::Zone(excerpt(word))),
            (None, None, None) => 0,
        };
        Ok(local.saturating_sub(i64::from(minutes) * MINUTE))
    }

    fn in_zone(&self, text: &str, local: i64, zone: &'static TimeZone) -> Result<i64, DateError> {
        let offsets_at = |local| civil(local).map(|it| zone.to_ambiguous_timestamp(it).offset());
        let with = |offset: Offset| local - i64::from(offset.seconds()) * SECOND;
        match offsets_at(local).ok_or_else(|| DateError::OutOfRange(excerpt(text), "year"))? {
            AmbiguousOffset::Unambiguous { offset } => Ok(with(offset)),
            // The moment at which the clock is put forward may be written either way.
            AmbiguousOffset::Gap { before, .. }
                if matches!(offsets_at(local - 1), Some(AmbiguousOffset::Unambiguous { .. })) =>
            {
                Ok(with(before))
            }
            AmbiguousOffset::Gap { .. } => Err(DateError::Skipped(excerpt(text), UtcOffset::Zone(zone))),
            AmbiguousOffset::Fold { before, after } => self
                .choose(with(before), with(after))
                .ok_or_else(|| DateError::Repeated(excerpt(text), UtcOffset::Zone(zone))),
        }
    }

    /// Chooses between the two moments at which the clock showed a time.
    fn choose(&self, first: i64, second: i64) -> Option<i64> {
        if self.now.is_some_and(|now| (first - LIVE..second - LIVE).contains(&now)) {
            return Some(first);
        }
        let is_second_live = self.now.is_some_and(|now| (now - second).abs() <= LIVE);
        let RecentTimes { latest, step, repeats, earlier_repeats, .. } = self.recent;
        let Some(latest) = latest else { return is_second_live.then_some(second) };
        if is_second_live && !(1..=HOUR / 2).contains(&(first - latest)) {
            return Some(second);
        }
        // In a file with its newest row first, the second pass comes before the first.
        let (direction, near, far) = if step < -JITTER { (-1, second, first) } else { (1, first, second) };
        let is_next_hourly_row = near == latest && step.abs() >= second - first && repeats >= earlier_repeats;
        Some(if direction * (near - latest) < -JITTER || is_next_hourly_row { far } else { near })
    }

    /// Call with each time that has been read.
    #[inline]
    pub(super) fn note(&mut self, time: Timestamp, text: &str, line: u64) {
        let was_rising = self.recent.step > 0;
        self.recent.note(time);
        if was_rising
            && (-HOUR..-JITTER).contains(&self.recent.step)
            && self.went_back.is_none()
            && self.may_end_summer(time.as_micros(), text)
        {
            self.went_back = Some(line);
        }
    }

    /// Nearly everywhere, daylight saving ends early on a Sunday in spring or autumn.
    fn may_end_summer(&self, at: i64, text: &str) -> bool {
        let local = match self.offset {
            Some(UtcOffset::Zone(_)) => return false,
            Some(UtcOffset::Minutes(minutes)) => at + i64::from(minutes) * MINUTE,
            None => at,
        };
        DateParts::parse(text).is_some_and(|written| written.zone.is_none() && written.clock.is_some())
            && civil(local).is_some_and(|it| {
                it.weekday() == Weekday::Sunday && it.hour() < 4 && matches!(it.month(), 3 | 4 | 10 | 11)
            })
    }
}
