//! What a scenario may ask for. Each limit is far above a city's needs, and is listed in `docs/scenarios.md`.

use std::ops::RangeInclusive;
use std::time::Duration;

pub const MAX_SCENARIO_BYTES: usize = 8 << 20;
/// Of one trace, recording or circuit that a scenario names.
pub const MAX_FILE_BYTES: usize = 64 << 20;

const MILLISECOND: Duration = Duration::from_millis(1);
const YEAR: Duration = Duration::from_secs(366 * 24 * 60 * 60);

pub(super) const PERIOD: RangeInclusive<Duration> = MILLISECOND..=YEAR;
pub(super) const LATENCY: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_secs(60);
pub(super) const SYNC_TIME: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_secs(60);
/// Shorter spells are packet loss, which `loss` describes.
pub(super) const COVERAGE: RangeInclusive<Duration> = Duration::from_millis(100)..=YEAR;
pub(super) const CLOCK_STEP: RangeInclusive<Duration> = Duration::from_micros(1)..=YEAR.saturating_mul(100);
pub(super) const CLOCK_ERROR: RangeInclusive<Duration> = Duration::ZERO..=YEAR;
/// Below the first, a handshake alone takes longer than a peer waits.
pub(super) const BITS_PER_SECOND: RangeInclusive<f64> = 1e3..=1e12;
pub(super) const PACE: RangeInclusive<f64> = 0.01..=1000.0;
pub(super) const BATCH: RangeInclusive<u64> = 1..=100_000;
pub(super) const BEDS: RangeInclusive<u64> = 0..=100_000;
/// A node's default limit on a request's body, halved to leave room for what is added to each reading.
pub(super) const POST_BYTES: u64 = 32 << 20;
/// A node's defaults.
pub(super) const ITEM_BYTES: usize = 1 << 20;
pub(super) const PREDICATES: usize = 256;

/// Something that is counted over the whole scenario.
#[derive(Clone, Copy)]
pub(super) enum Total {
    Providers,
    Links,
    Services,
    Circuits,
    Faults,
    Moves,
    Readings,
    ReadingBytes,
    CoverageGaps,
    FileBytes,
    ExpandedBytes,
    Comparisons,
}

impl Total {
    pub(super) const KINDS: usize = Total::Comparisons as usize + 1;

    /// The limit, and the words that follow it in a message.
    pub(super) fn limit(self) -> (u64, &'static str) {
        match self {
            Total::Providers => (2_000, "providers; use fewer"),
            Total::Links => (20_000, "links; use fewer"),
            Total::Services => (20_000, "services; use fewer"),
            Total::Circuits => (20_000, "circuits; use fewer"),
            Total::Faults => (50_000, "faults and outages; use fewer"),
            Total::Moves => (1_000, "moves and drains; use fewer"),
            Total::Readings => (10_000_000, "readings; publish less often, or shorten the `duration`"),
            Total::ReadingBytes => (2_000_000_000, "bytes of readings; publish less, or shorten the `duration`"),
            Total::CoverageGaps => (1_000_000, "gaps in coverage; lengthen `on` and `off`, or shorten the `duration`"),
            Total::FileBytes => (256 << 20, "bytes in the files that it names; use fewer or shorter files"),
            Total::ExpandedBytes => (64 << 20, "bytes once its groups are written out; use smaller groups"),
            Total::Comparisons => (50_000_000, "comparisons to match its globs and circuits; make them narrower"),
        }
    }
}
