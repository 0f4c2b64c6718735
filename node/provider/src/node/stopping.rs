//! The two ends of a node: a clean stop, and being taken apart when its journal has failed.

use std::collections::VecDeque;

use hourglass_storage::Storage;

use super::{Node, Outset};
use crate::seam::{Input, Output};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stopping {
    Answering,
    Writing,
    Done,
}

impl Node {
    pub(super) fn begin_stopping(&mut self) {
        if self.stopping.is_none() {
            self.stopping = Some(Stopping::Answering);
            self.turn_away_waiting();
        }
    }

    pub(super) fn go_on_stopping(&mut self) {
        let failing = self.layer.storage().is_failing();
        match self.stopping {
            Some(Stopping::Answering) if self.unsynced.is_empty() || failing => {
                self.stopping = Some(Stopping::Writing);
                self.close_all();
                self.layer.save_feeds();
                self.record_clock();
                self.layer.storage().checkpoint();
            }
            Some(Stopping::Writing) if self.layer.storage().is_settled() || failing => {
                self.stopping = Some(Stopping::Done);
                self.outputs.push_back(Output::Stopped);
            }
            _ => {}
        }
    }

    /// Gives up all that is not on disk. Reads that were waiting are asked again once there is a node to ask.
    pub(crate) fn dismantle(
        mut self,
        outset: &mut Outset,
        outputs: &mut VecDeque<Output>,
        again: &mut VecDeque<Input>,
    ) -> Storage {
        again.extend(self.reads.take_all().map(|(id, request)| Input::Request { id, request }));
        again.extend(self.stopping.map(|_| Input::Stop));
        self.fail_deferred();
        self.turn_away_waiting();
        self.close_all();
        outset.identity = self.around.identity.clone();
        outset.share = self.registry.core().map(|core| core.records()).unwrap_or_default();
        outputs.append(&mut self.outputs);
        self.layer.into_storage()
    }
}
