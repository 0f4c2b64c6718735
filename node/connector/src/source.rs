//! The interface of a source, and the loop that runs one.

use std::time::{Duration, Instant};

use crate::unreported::Report;
use crate::{ApiError, Append, Batch, Failure, Producer};

/// How often an idle source is polled.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After a stop is requested, what the source already has is still sent for this long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// The time between reports of discarded readings, since each report costs the node a sync.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// An input that has no end, and that can be resumed from a checkpoint. It reports its health to its `Reporter`.
pub trait Source {
    /// Does a bounded amount of work. With `is_stopping`, the source must not wait for input that has yet to arrive.
    fn poll(&mut self, is_stopping: bool) -> Result<Polled<'_>, Failure>;

    /// Sends the reports of what the source has skipped or lost. A report for which `send` fails must be kept.
    fn report_discards(&mut self, send: SendReport<'_>);
}

pub type SendReport<'a> = &'a mut dyn FnMut(Report) -> Result<(), ApiError>;

pub enum Polled<'a> {
    /// Items, with the checkpoint that advances as they are accepted. All are committed before the next poll.
    Items(Batch, &'a mut dyn Checkpoint),
    /// There is nothing to send yet, but there is more to read.
    Busy,
    /// Everything that the input holds has been sent.
    Idle,
}

/// A source's position in its input, which is committed together with the items.
///
/// The position and the items are in different files, and perhaps on different machines, so the commit has two phases.
/// `prepare` durably records an append with its idempotency key, the node accepts the append, and `commit` advances the
/// position. After a crash in between, the same append is repeated under the same key, and the node takes it only once.
pub trait Checkpoint {
    /// The append that an earlier run prepared and did not commit. It covers the first items of the batch.
    fn in_doubt(&self) -> Option<Append>;

    /// Called before each append. It must be durable when this returns.
    fn prepare(&mut self, append: &Append);

    /// The node has synced the first `accepted` items of the batch.
    fn commit(&mut self, accepted: usize);
}

/// Sends what a source yields until a stop is requested, and then what the source still has.
pub fn run_source(source: &mut impl Source, producer: &mut Producer) -> Result<(), Failure> {
    let outcome = poll_until_stopped(source, producer);
    source.report_discards(&mut |report| producer.report(report));
    outcome
}

fn poll_until_stopped(source: &mut impl Source, producer: &mut Producer) -> Result<(), Failure> {
    let mut stopping_since = None;
    let mut next_report = Instant::now();
    loop {
        // Checked before the poll, so that whatever was written before the stop is seen.
        let is_stopping = producer.is_stopping();
        match source.poll(is_stopping)? {
            Polled::Items(batch, checkpoint) => producer.send_with_checkpoint(&batch, checkpoint)?,
            Polled::Busy => {}
            Polled::Idle if is_stopping => return Ok(()),
            Polled::Idle => std::thread::sleep(POLL_INTERVAL),
        }
        if next_report <= Instant::now() {
            source.report_discards(&mut |report| {
                next_report = Instant::now() + REPORT_INTERVAL;
                producer.report(report)
            });
        }
        producer.keep_alive()?;
        if is_stopping && stopping_since.get_or_insert_with(Instant::now).elapsed() > DRAIN_TIMEOUT {
            return Err(Failure::other("stopped by a signal before the end of the file; run it again to carry on"));
        }
    }
}
