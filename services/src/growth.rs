//! Estimating whether a log is still growing, and how soon a limit will be reached.

use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_storage::{LogId, Storage};

/// Rates are averaged over this span, which covers a few posts of a logger that uploads in batches.
pub(crate) const RATE_SPAN: Duration = Duration::from_secs(10 * 60);
/// Items that come within this long of each other count as one upload.
pub(crate) const UPLOAD_SPAN: Duration = Duration::from_secs(10);

/// Dating a log may take a read of the disk, so no report dates more than this many.
pub(crate) const MAX_DATED_LOGS: usize = 1000;

/// A log has stopped growing once it has been silent for twice the pause between its last two uploads.
pub(crate) fn is_growing(storage: &mut Storage, log: LogId, now: Time) -> bool {
    let Some(last) = storage.head(log).checked_sub(1).and_then(|last| storage.stamp_at(log, last)) else {
        return false;
    };
    let last_upload = storage.seek(log, &|stamp| stamp.accepted + UPLOAD_SPAN >= last.accepted);
    let before = last_upload.checked_sub(1).and_then(|position| storage.stamp_at(log, position));
    let pause = before.map_or(UPLOAD_SPAN, |before| last.accepted.since(before.accepted));
    now.since(last.accepted) <= 2 * pause
}

/// With no room left the answer is zero, even though refusals have brought the rate to zero too.
pub(crate) fn time_to_fill(room: u64, per_second: f64) -> Option<Duration> {
    if room == 0 { Some(Duration::ZERO) } else { Duration::try_from_secs_f64(room as f64 / per_second).ok() }
}
