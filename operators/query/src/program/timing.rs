//! Which rows of a query's result depend on which times of its input. Each answer may be too wide, but is never too
//! narrow.

use super::{MAX_TIME, Node, Outlet, RootProgram, Trigger};

/// The first time and the last.
pub(crate) type Times = (i64, i64);
pub(crate) const ALL_TIMES: Times = (-MAX_TIME, MAX_TIME);

fn clamped((first, last): Times) -> Times {
    (first.clamp(-MAX_TIME, MAX_TIME), last.clamp(-MAX_TIME, MAX_TIME))
}

impl RootProgram {
    fn timed_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.is_timed())
    }

    /// How many timed nodes lie between a timed node and the result. `None` for a window of rows.
    pub(crate) fn depth_of(&self, at: usize) -> Option<usize> {
        let node = self.nodes.get(at).filter(|node| node.is_timed())?;
        Some(self.timed_nodes_after(node.outlet))
    }

    fn timed_nodes_after(&self, outlet: Outlet) -> usize {
        self.table_at(outlet).map_or(0, |(node, _)| usize::from(node.is_timed()) + self.timed_nodes_after(node.outlet))
    }

    /// Whether the history has records for a node at this depth. Rows that go straight to the result are at depth 0.
    pub(crate) fn has_input_at(&self, depth: usize) -> bool {
        self.inputs.iter().any(|input| self.timed_nodes_after(input.outlet).saturating_sub(1) == depth)
    }

    /// The times of the rows that depend on what goes into an outlet at these times.
    pub(crate) fn outputs_via(&self, outlet: Outlet, (first, last): Times) -> Times {
        let Some((node, table)) = self.table_at(outlet) else { return (first, last) };
        let times = match node.trigger {
            Trigger::Windows { slide, .. } => {
                let first_end = slide.next_boundary(first);
                let mut last_end = slide.floor(last + table.range.longest());
                while last_end > first_end && table.range.before(last_end) > last {
                    last_end = slide.floor(last_end - 1);
                }
                (first_end - 1, last_end.max(first_end) - 1)
            }
            Trigger::Events { behind, ahead, .. } => (first - ahead, last + behind),
            Trigger::Counts { .. } => (first, last),
        };
        self.outputs_via(node.outlet, clamped(times))
    }

    fn inputs_via(&self, outlet: Outlet, outputs: Times) -> Times {
        let Some((node, table)) = self.table_at(outlet) else { return outputs };
        let (first, last) = self.inputs_via(node.outlet, outputs);
        clamped(match node.trigger {
            Trigger::Windows { slide, .. } => {
                (table.range.before(slide.next_boundary(first)), slide.floor(last + 1) - 1)
            }
            Trigger::Events { behind, ahead, .. } => (first - behind, last + ahead),
            Trigger::Counts { .. } => (first, last),
        })
    }

    fn over_inputs(&self, times_via: impl Fn(Outlet) -> Times) -> Times {
        let each = self.inputs.iter().filter(|input| input.outlet.is_some()).map(|input| times_via(input.outlet));
        each.fold((MAX_TIME, -MAX_TIME), |all, times| (all.0.min(times.0), all.1.max(times.1)))
    }

    /// The times of the rows that depend on any input at these times.
    pub(crate) fn outputs_of(&self, inputs: Times) -> Times {
        self.over_inputs(|outlet| self.outputs_via(outlet, clamped(inputs)))
    }

    /// The times of the input that the rows at these times depend on.
    pub(crate) fn inputs_of(&self, outputs: Times) -> Times {
        self.over_inputs(|outlet| self.inputs_via(outlet, clamped(outputs)))
    }

    /// The most by which a row's time can precede the watermark that it waits for.
    pub(crate) fn longest_wait(&self) -> i64 {
        self.timed_nodes().map(|node| node.lag + node.reach_ahead()).max().unwrap_or(0) + 1
    }

    /// The earliest time of any row that is still to come once the watermark is `closed`.
    pub(crate) fn first_open_output(&self, closed: i64) -> i64 {
        (closed + 1 - self.longest_wait()).max(-MAX_TIME)
    }

    /// The earliest input that the rows which are still to come depend on.
    pub(crate) fn first_open_input(&self, closed: i64) -> i64 {
        self.inputs_of((self.first_open_output(closed), MAX_TIME)).0
    }

    /// The lowest watermark past `closed` at which a row could be due.
    pub(crate) fn next_possible_due(&self, closed: i64) -> i64 {
        let due = |node: &Node| match node.trigger {
            Trigger::Windows { slide, .. } => slide.next_boundary(closed - node.lag) + node.lag,
            _ => closed + 1,
        };
        self.timed_nodes().filter(|node| node.outlet.is_none()).map(due).min().unwrap_or(MAX_TIME)
    }
}
