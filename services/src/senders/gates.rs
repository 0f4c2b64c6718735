//! The senders that may not send items yet, because their cursors are not on disk.

use std::collections::VecDeque;

use hourglass_model::FlowId;
use hourglass_storage::Commit;

#[derive(Default)]
pub(super) struct Gates {
    /// Those that have yet to begin, each with the commit that writes its cursor and with its handle, the oldest first.
    unbegun: VecDeque<(Commit, FlowId, u32)>,
    /// Those that have begun. While the disk is failing, they may have to wait before their first items.
    begun: Vec<FlowId>,
}

impl Gates {
    pub(super) fn begin_after(&mut self, commit: Commit, flow: FlowId, handle: u32) {
        self.unbegun.push_back((commit, flow, handle));
    }

    /// The next sender that may begin, with its handle. On a failing disk none waits for that.
    pub(super) fn next_to_begin(&mut self, synced: Commit, is_disk_failing: bool) -> Option<(FlowId, u32)> {
        let (_, flow, handle) = self.unbegun.pop_front_if(|(commit, ..)| is_disk_failing || *commit <= synced)?;
        Some((flow, handle))
    }

    pub(super) fn hold_begun(&mut self, flow: FlowId) {
        self.begun.push(flow);
    }

    pub(super) fn take_begun(&mut self) -> Vec<FlowId> {
        std::mem::take(&mut self.begun)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use hourglass_model::CircuitId;

    #[test]
    fn a_sender_begins_once_its_cursor_is_synced_or_the_disk_fails() {
        let flow = FlowId { circuit: CircuitId::from_bytes([1; 16]), number: 1 };
        let mut gates = Gates::default();
        gates.begin_after(Commit(2), flow, 7);
        gates.begin_after(Commit(3), flow, 8);
        assert_eq!(gates.next_to_begin(Commit(1), false), None);
        assert_eq!(gates.next_to_begin(Commit(2), false), Some((flow, 7)));
        assert_eq!(gates.next_to_begin(Commit(2), false), None);
        assert_eq!(gates.next_to_begin(Commit(2), true), Some((flow, 8)));
    }
}
