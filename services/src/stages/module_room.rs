//! Choosing the modules to drop, so that a new one fits.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hourglass_model::time::Time;

use super::modules::ModuleRecord;
use crate::policy::DAY;

/// Modules are kept in memory, and in every snapshot.
pub(super) const STORE_BYTES: u64 = 16 << 20;
/// What a module counts as at least, which bounds their number.
const LEAST_BYTES: u64 = 4096;

pub(super) struct Room<'a> {
    /// The hashes of the modules to drop.
    pub dropped: Vec<&'a str>,
    pub is_enough: bool,
}

/// Whoever holds the most gives up their oldest unused module first. A token that is not an admin's takes no recent
/// module from anyone who holds no more than it would, so its uploads cannot push out the few modules of others.
pub(super) fn room_for<'a>(
    wanted: u64,
    token: Option<&str>,
    modules: &'a [ModuleRecord],
    used: &BTreeSet<String>,
    now: Time,
) -> Room<'a> {
    let size = |module: &ModuleRecord| module.bytes.max(LEAST_BYTES);
    let mut oldest_first = Vec::from_iter(modules);
    oldest_first.sort_by_key(|module| module.added_at);
    let mut holders = BTreeMap::from([(token, (wanted, VecDeque::new()))]);
    for module in oldest_first {
        let (bytes, unused) = holders.entry(module.token.as_deref()).or_default();
        *bytes += size(module);
        unused.extend(Some(module).filter(|module| !used.contains(&module.hash)));
    }
    let (mut total, mut dropped) = (wanted + modules.iter().map(size).sum::<u64>(), Vec::new());
    while total > STORE_BYTES {
        let own_bytes = holders[&token].0;
        let may_take = |module: &ModuleRecord, holders_bytes: u64| {
            let is_abandoned = now.since(module.added_at) >= DAY;
            token.is_none() || module.token.as_deref() == token || holders_bytes > own_bytes || is_abandoned
        };
        let candidates = holders
            .values_mut()
            .filter(|(bytes, unused)| unused.front().is_some_and(|oldest| may_take(oldest, *bytes)));
        let Some((bytes, unused)) = candidates.max_by_key(|(bytes, _)| *bytes) else { break };
        let module = unused.pop_front().expect("a candidate has a module");
        *bytes -= size(module);
        total -= size(module);
        dropped.push(module.hash.as_str());
    }
    Room { dropped, is_enough: total <= STORE_BYTES }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// Oldest first. A module's hash is its index.
    fn stored(modules: &[(Option<&str>, u64)]) -> Vec<ModuleRecord> {
        let record = |(index, (token, mebibytes)): (u64, &(Option<&str>, u64))| ModuleRecord {
            hash: index.to_string(),
            bytes: mebibytes * MIB,
            is_stateless: false,
            least_memory: 0,
            added_at: Time::ZERO + Duration::from_secs(index),
            token: token.map(str::to_owned),
        };
        (0..).zip(modules).map(record).collect()
    }

    #[test]
    fn the_largest_holder_gives_up_its_oldest_whoever_uploads() {
        let (ward, visitor) = (Some("ward"), Some("visitor"));
        let modules = stored(&[(ward, 1), (None, 2), (visitor, 4), (visitor, 4), (visitor, 4)]);
        for token in [ward, visitor, None] {
            let room = room_for(4 * MIB, token, &modules, &BTreeSet::new(), Time::ZERO);
            assert_eq!((room.dropped, room.is_enough), (vec!["2"], true));
        }
    }

    #[test]
    fn only_an_admin_takes_from_a_smaller_holder_and_nobody_takes_what_is_used() {
        let modules = stored(&[(None, 4), (None, 4), (None, 4), (Some("ward"), 1)]);
        let used = BTreeSet::from(["0", "1", "2"].map(str::to_owned));
        assert!(!room_for(4 * MIB, Some("visitor"), &modules, &used, Time::ZERO).is_enough);
        let room = room_for(4 * MIB, None, &modules, &used, Time::ZERO);
        assert_eq!((room.dropped, room.is_enough), (vec!["3"], true));
    }

    #[test]
    fn modules_in_use_count_against_their_uploader_and_abandoned_ones_go_to_anybody() {
        let (ward, visitor) = (Some("ward"), Some("visitor"));
        let modules = stored(&[(ward, 4), (visitor, 4), (visitor, 4), (visitor, 4)]);
        let used = BTreeSet::from(["1", "2", "3"].map(str::to_owned));
        assert!(!room_for(MIB, visitor, &modules, &used, Time::ZERO).is_enough);
        assert_eq!(room_for(MIB, visitor, &modules, &used, Time::ZERO + DAY).dropped, ["0"]);
    }
}
