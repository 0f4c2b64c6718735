//! The list with which a provider that leaves the network shows which flows have had everything.

use hourglass_model::FlowId;
use serde::{Deserialize, Serialize};

use super::{FlowSpec, Mark, Stop};

/// A provider that owes more flows than this gives no list, and each circuit that reads it gets a gap.
const MAX_OWED_FLOWS: usize = 1024;

/// The flows for which a provider has items that it does not know to be delivered, each with where those items end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OwedFlows(Vec<(FlowId, Mark)>);

impl OwedFlows {
    pub(crate) fn new(owed: Vec<(FlowId, Mark)>) -> Option<OwedFlows> {
        (owed.len() <= MAX_OWED_FLOWS).then_some(OwedFlows(owed))
    }

    /// Whether a flow from a producer has had everything. Its source may not have had the acknowledgement of that.
    pub(crate) fn is_whole(&self, spec: &FlowSpec, reached: Mark) -> bool {
        let has_reached = |end: &Mark| spec.scan.is_none() && reached.epoch == end.epoch && reached >= *end;
        // A range would end here, so nothing would make good what its source has forgotten.
        spec.is_from_producer()
            && spec.stop == Stop::Never
            && self.0.iter().all(|(flow, end)| *flow != spec.id || has_reached(end))
    }
}
