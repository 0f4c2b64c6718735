//! What goes into a pipeline, the limits that it runs with, and what comes out.

use super::{Cause, Cells, Library};
use crate::program::{Node, Outlet, Row};

/// The work that one step may do: about 10 ms, or a megabyte of rows.
pub(crate) const EFFORT: u64 = 128 << 10;
pub(crate) const TOO_MUCH_STATE: &str =
    "it needs more at once than --max-query-memory holds; shorten the range, or raise the limit";

/// A row of the query's result.
pub(crate) struct Output {
    pub(crate) row: Row,
    pub(crate) time: i64,
    pub(crate) window: Option<(i64, i64)>,
    /// The watermark that every producer had to reach for this row.
    pub(crate) needed_watermark: i64,
}

/// A window, or a span of events, whose rows could not be computed.
pub(crate) struct Failure {
    pub(crate) window: (i64, i64),
    pub(crate) reason: &'static str,
}

/// The input to a table for one time.
#[derive(Clone)]
pub(crate) enum Content {
    Row(Row),
    Cells(Cells),
}

/// Input for a timed node that comes from no other timed node, and so may be late.
pub(crate) struct Arrival {
    pub(crate) outlet: Outlet,
    pub(crate) time: i64,
    pub(crate) content: Content,
}

/// The program and limits that a pipeline runs with, and the results that it collects.
pub(crate) struct Work<'a> {
    pub(crate) nodes: &'a [Node],
    pub(crate) library: &'a Library,
    pub(crate) memory: u64,
    /// Set when a replay evaluates nodes as a batch. Eager nodes then wait until their rows are complete, the other nodes
    /// stop at this watermark, and rows that are bound for a timed node are left in `arrivals`.
    pub(crate) batch_limit: Option<i64>,
    /// Whether the caller can evaluate a window on disk. If so, a window whose evaluation outgrows memory does not
    /// fail. It sets `must_spill`, and the caller must then discard the pipeline's timed nodes.
    pub(crate) can_spill: bool,
    pub(crate) must_spill: bool,
    pub(crate) outputs: Vec<Output>,
    pub(crate) failures: Vec<Failure>,
    /// The output of windows of rows that is bound for timed nodes. It may be late, so the caller must admit it.
    pub(crate) arrivals: Vec<Arrival>,
    /// A measure of time spent: rows made, triggers fired and rows examined.
    pub(crate) effort: u64,
    pub(crate) type_mismatches: u64,
}

impl<'a> Work<'a> {
    pub(crate) fn new(nodes: &'a [Node], library: &'a Library, memory: u64) -> Work<'a> {
        Work {
            nodes,
            library,
            memory,
            batch_limit: None,
            can_spill: false,
            must_spill: false,
            outputs: Vec::new(),
            failures: Vec::new(),
            arrivals: Vec::new(),
            effort: 0,
            type_mismatches: 0,
        }
    }

    /// Calls `run` with a separate `Work`, and returns its outputs. Its failures are dropped, and only its effort is
    /// added to this one.
    pub(crate) fn run_isolated(&mut self, run: impl FnOnce(&mut Work<'a>)) -> Vec<Output> {
        let mut own = Work { effort: self.effort, ..Work::new(self.nodes, self.library, self.memory) };
        run(&mut own);
        self.effort = own.effort;
        own.outputs
    }

    /// The numbers of outputs, failures and arrivals so far.
    pub(super) fn count_results(&self) -> [usize; 3] {
        [self.outputs.len(), self.failures.len(), self.arrivals.len()]
    }

    /// Drops what was added since [`Work::count_results`] was called.
    pub(super) fn withdraw_results(&mut self, [outputs, failures, arrivals]: [usize; 3]) {
        self.outputs.truncate(outputs);
        self.failures.truncate(failures);
        self.arrivals.truncate(arrivals);
    }

    pub(crate) fn fail(&mut self, window: (i64, i64), cause: Cause) {
        self.failures.push(Failure { window, reason: cause.reason() });
    }
}
