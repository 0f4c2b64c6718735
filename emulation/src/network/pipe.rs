//! One direction of one link: a queue in front of a bottleneck, and then a delay.

use std::sync::Arc;
use std::time::Duration;

/// The size of the packets that a recorded trace counts.
const TRACE_PACKET_BYTES: u64 = 1500;

/// The default takes no time and loses nothing.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    pub latency: Duration,
    pub capacity: Capacity,
    /// The share of packets that vanish, from 0 to below 1.
    pub loss: f64,
}

#[derive(Clone, Debug, Default)]
pub enum Capacity {
    #[default]
    Unlimited,
    /// Never zero.
    BitsPerSecond(u64),
    /// The trace is played in a loop, starting `skip` into it.
    Trace { trace: Trace, skip: Duration },
}

/// The milliseconds at which a link could carry one packet, as Mahimahi records them: in order, and the last above 0.
pub type Trace = Arc<[u32]>;

#[derive(Default)]
pub(super) struct Pipe {
    pub(super) shape: Shape,
    /// How many cuts are in force.
    pub(super) cuts: u32,
    pub(super) throttle: Option<u64>,
    busy_until: Duration,
    /// How much of the trace has been used or has gone by, over all of its loops.
    trace_bytes: u64,
}

impl Pipe {
    /// Whether one packet can hold up another, so that packets must enter in time order.
    pub(super) fn has_queue(&self) -> bool {
        self.throttle.is_some() || !matches!(self.shape.capacity, Capacity::Unlimited)
    }

    /// Returns when bytes that enter now leave the far end. A trace is played from `origin`, and limits nothing before
    /// it.
    pub(super) fn pass(&mut self, now: Duration, bytes: u64, origin: Option<Duration>) -> Duration {
        if !self.has_queue() {
            return now + self.shape.latency;
        }
        let start = now.max(self.busy_until);
        let at_rate = |bits_per_second: u64| start + Duration::from_nanos(bytes * 8_000_000_000 / bits_per_second);
        let sent = match (&self.shape.capacity, origin) {
            (Capacity::BitsPerSecond(rate), _) => at_rate(*rate),
            (Capacity::Trace { trace, skip }, Some(origin)) => {
                let gone_by = chances_before(trace, start.saturating_sub(origin) + *skip);
                self.trace_bytes = self.trace_bytes.max(gone_by * TRACE_PACKET_BYTES) + bytes;
                let last = time_of_chance(trace, (self.trace_bytes - 1) / TRACE_PACKET_BYTES);
                start.max((origin + last).saturating_sub(*skip))
            }
            (Capacity::Unlimited | Capacity::Trace { .. }, _) => start,
        };
        self.busy_until = self.throttle.map_or(sent, |rate| sent.max(at_rate(rate)));
        self.busy_until + self.shape.latency
    }

    /// How long bytes that enter now must wait for their turn.
    pub(super) fn wait(&self, now: Duration) -> Duration {
        self.busy_until.saturating_sub(now)
    }
}

fn period(trace: &[u32]) -> u64 {
    trace.last().map_or(1, |last| u64::from(*last))
}

fn chances_before(trace: &[u32], time: Duration) -> u64 {
    let Some(last_gone) = (time.as_nanos().div_ceil(1_000_000) as u64).checked_sub(1) else { return 0 };
    let loops = last_gone / period(trace);
    let rest = last_gone % period(trace);
    loops * trace.len() as u64 + trace.partition_point(|at| u64::from(*at) <= rest) as u64
}

fn time_of_chance(trace: &[u32], chance: u64) -> Duration {
    let loops = chance / trace.len() as u64;
    let index = chance % trace.len() as u64;
    Duration::from_millis(loops * period(trace) + u64::from(trace[index as usize]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(capacity: Capacity, entries: &[(u64, u64)]) -> Vec<u128> {
        let shape = Shape { latency: Duration::from_millis(5), capacity, loss: 0.0 };
        let mut pipe = Pipe { shape, ..Pipe::default() };
        let pass = |(at, bytes): &(u64, u64)| pipe.pass(Duration::from_millis(*at), *bytes, Some(Duration::ZERO));
        entries.iter().map(pass).map(|time| time.as_millis()).collect()
    }

    #[test]
    fn packets_queue_for_a_rate_and_an_idle_link_saves_nothing_up() {
        assert_eq!(passes(Capacity::BitsPerSecond(80_000), &[(0, 1000), (0, 500), (900, 100)]), [105, 155, 915]);
    }

    #[test]
    fn a_trace_gives_each_chance_once_and_loops() {
        let trace = |skip| Capacity::Trace { trace: [10, 10, 100].into(), skip: Duration::from_millis(skip) };
        let entries = [(0, 1000), (0, 2000), (0, 1), (100, 1499), (100, 1), (111, 3000)];
        assert_eq!(passes(trace(0), &entries), [15, 15, 105, 105, 115, 215]);
        assert_eq!(passes(trace(50), &[(0, 100)]), [55]);
    }
}
