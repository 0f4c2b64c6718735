//! A query's lanes, and the memory that they take together.

use std::collections::BTreeMap;

use hourglass_model::Endpoint;
use serde::{Deserialize, Serialize};

use super::lane::Lane;
use crate::program::RootProgram;

/// The producer that a lane is for, or `None` for the lane that all producers share.
pub(crate) type LaneId = Option<Endpoint>;

#[derive(Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Lanes {
    lanes: BTreeMap<LaneId, Lane>,
    #[serde(skip)]
    bytes: u64,
}

impl Lanes {
    /// Call this after reading the lanes from a snapshot.
    pub(super) fn count_bytes(&mut self) {
        self.bytes = self.lanes.values().map(|lane| lane.pipeline().bytes()).sum();
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn get(&self, id: &LaneId) -> Option<&Lane> {
        self.lanes.get(id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&LaneId, &Lane)> {
        self.lanes.iter()
    }

    /// Changes a lane, and creates it with `new` first if it does not exist.
    pub(super) fn change<T>(
        &mut self,
        id: &LaneId,
        new: impl FnOnce() -> Lane,
        change: impl FnOnce(&mut Lane) -> T,
    ) -> T {
        if !self.lanes.contains_key(id) {
            self.lanes.insert(id.clone(), new());
        }
        let lane = self.lanes.get_mut(id).expect("the lane was just inserted");
        self.bytes -= lane.pipeline().bytes();
        let outcome = change(lane);
        self.bytes += lane.pipeline().bytes();
        outcome
    }

    pub(super) fn change_known<T>(&mut self, id: &LaneId, change: impl FnOnce(&mut Lane) -> T) -> T {
        self.change(id, || unreachable!("a lane stays while it is dirty, watched or replayed"), change)
    }

    /// Changes each lane, and keeps those for which `keep` returns true.
    pub(super) fn retain(&mut self, keep: impl FnMut(&LaneId, &mut Lane) -> bool) {
        self.lanes.retain(keep);
        self.count_bytes();
    }

    /// The ids of the lanes, largest first.
    pub(super) fn by_size(&self) -> Vec<LaneId> {
        let mut sizes = Vec::from_iter(self.lanes.iter().map(|(id, lane)| (lane.pipeline().bytes(), id)));
        sizes.sort_unstable_by(|one, other| other.cmp(one));
        sizes.into_iter().map(|(_, id)| id.clone()).collect()
    }

    pub(super) fn fit(&self, program: &RootProgram) -> bool {
        self.lanes.values().all(|lane| lane.fits(program))
    }
}

/// Past this many entries, the older half are merged into one time that applies to every producer.
const MAX_FORGOTTEN: usize = 16 << 10;

/// The latest input time of each lane that was dropped, so that no final row is repeated if its producer returns.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ForgottenLanes {
    last_inputs: BTreeMap<Endpoint, i64>,
    merged: Option<i64>,
}

impl ForgottenLanes {
    pub(super) fn add(&mut self, producer: Endpoint, last_input: i64) {
        self.last_inputs.entry(producer).and_modify(|known| *known = last_input.max(*known)).or_insert(last_input);
        if self.last_inputs.len() > MAX_FORGOTTEN {
            let mut times = Vec::from_iter(self.last_inputs.values().copied());
            let middle = *times.select_nth_unstable(MAX_FORGOTTEN / 2).1;
            self.last_inputs.retain(|_, time| *time > middle);
            self.merged = self.merged.max(Some(middle));
        }
    }

    pub(super) fn last_input_of(&self, producer: &Endpoint) -> Option<i64> {
        self.last_inputs.get(producer).copied().max(self.merged)
    }
}
