//! Which positions of a service's log may be freed, and how sure the provider must be that nobody will miss them.

use std::ops::Range;

use crate::catalog::{Service, ServiceRole, union};
use crate::context::Context;
use crate::senders::{SendCursor, SendCursors};

/// Which items may be given up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    Delivered,
    /// Also those that are owed only to circuits that would rather lose them, or that nobody reads behind a store.
    Expendable,
    /// Those that are synced at the next provider on the way. Only `drop-oldest` frees these, since a relay may be lost.
    Relayed,
    /// Anything: the owner chose `--when-full drop-oldest`, or no circuit reads an MQTT topic.
    Oldest,
}

impl Tier {
    /// How far a flow counts as served at this tier.
    fn reached(self, cursor: &SendCursor) -> u64 {
        match self {
            Tier::Expendable if cursor.spec().may_be_dropped() => u64::MAX,
            Tier::Delivered | Tier::Expendable => cursor.delivered(),
            Tier::Relayed => cursor.held(),
            Tier::Oldest => u64::MAX,
        }
    }
}

/// The first position that a buffered flow is still owed at this tier, or else the synced head.
pub(crate) fn first_owed(cx: &Context, cursors: &SendCursors, service: &Service, tier: Tier) -> u64 {
    let buffered = cursors.active(service.name()).filter(|cursor| cursor.spec().is_buffered());
    buffered
        .filter_map(|cursor| cursor.owed_from(tier.reached(cursor)))
        .fold(cx.storage.synced_head(service.log()), u64::min)
}

/// The positions that some flow, present or former, counts as having had at this tier.
pub(crate) fn served(cursors: &SendCursors, service: &Service, tier: Tier) -> Vec<Range<u64>> {
    let present = cursors.of_service(service.name());
    let present = present.map(|cursor| cursor.start()..tier.reached(cursor).max(cursor.floor()).min(cursor.end()));
    union(present.chain(service.delivered_to_former_circuits().iter().cloned()))
}

/// The positions that this tier allows to be freed. Those that no circuit has had count as owed, and so does all that a
/// store keeps.
pub(super) fn freeable(cx: &Context, cursors: &SendCursors, service: &Service, tier: Tier) -> Vec<Range<u64>> {
    let base = cx.storage.base(service.log());
    let awaited = [service.first_awaited_by_successor(cx.now.time), service.first_held_for_revoked()];
    let awaited = awaited.into_iter().flatten().filter(|_| tier != Tier::Oldest);
    let end = awaited.fold(first_owed(cx, cursors, service, tier), u64::min);
    let candidates = match tier {
        _ if service.is_snapshot() => Vec::new(),
        Tier::Oldest => std::iter::once(0..u64::MAX).collect(),
        _ if service.offer().role == ServiceRole::Store && !service.kind().is_private() => Vec::new(),
        _ => served(cursors, service, tier),
    };
    union(candidates.into_iter().map(|range| range.start.max(base)..range.end.min(end)))
}
