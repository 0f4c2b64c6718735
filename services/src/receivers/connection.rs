//! Opening a flow towards its source, closing it, and what to do when it is refused.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::{FlowId, ProviderName};

use super::Receivers;
use super::receiver::{Connection, FIRST_RETRY, LAST_RETRY, Purpose, ReceiverRecord};
use super::relay_search::{RelaySearch, SearchStep};
use crate::context::Context;
use crate::flow::{FlowSpec, Health, IfFreed, Open, Refusal, Signal};
use crate::policy::DAY;

/// After a restart, links get this long to come back before a consumer is told of a disconnection.
const RESTART_PATIENCE: Duration = Duration::from_secs(5);
/// A flow that was refused only because the network is changing is tried again at least this often.
const LAST_REROUTE_RETRY: Duration = Duration::from_millis(400);
const RELAY_RETRY: Duration = Duration::from_secs(2);

/// Where a closed flow is to be opened.
#[derive(Debug, PartialEq)]
pub(crate) enum NextHop {
    Peer(ProviderName, IfFreed),
    /// It is open, finished or revoked, or it waits for a route or a link.
    NotNow,
    Unreachable,
    /// This relay would have to pass the flow on to another core, which only the sink's own core may do. That rule keeps
    /// flows from going round in a circle.
    WouldLoop,
}

/// What the other owners contribute to an opening.
pub(crate) struct OpenOptions {
    pub(crate) credit: u64,
    /// At a relay: the next provider downstream has the flow open.
    pub(crate) has_sender: bool,
    pub(crate) is_reader_absent: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum AfterRefusal {
    Nothing,
    SetHealth(Health),
    /// Drop the relay, and pass the refusal on.
    AbandonRelay,
}

impl Receivers {
    /// `None` for a stale handle.
    pub(crate) fn flow_at(&self, peer: &ProviderName, handle: u32) -> Option<FlowId> {
        self.handles.get(peer)?.get(&handle).copied()
    }

    pub(crate) fn add_peer(&mut self, peer: &ProviderName) {
        self.handles.insert(peer.clone(), BTreeMap::new());
    }

    /// Returns the flows that were open through the peer. The caller must forget their connections.
    pub(crate) fn remove_peer(&mut self, peer: &ProviderName) -> Vec<FlowId> {
        self.handles.remove(peer).into_iter().flat_map(BTreeMap::into_values).collect()
    }

    pub(crate) fn forget_hop(&mut self, peer: &ProviderName) {
        self.routes.forget_hop(peer);
    }

    /// Returns the flows from `origin` that must be opened again.
    pub(crate) fn set_hop(&mut self, origin: &ProviderName, hop: Option<ProviderName>) -> BTreeSet<FlowId> {
        self.routes.set_hop(origin, hop.filter(|hop| self.handles.contains_key(hop)))
    }

    pub(crate) fn next_hop(&self, cx: &mut Context, flow: FlowId) -> NextHop {
        let receiver = &self[flow];
        let origin = &receiver.spec().source.provider;
        let stays_revoked = receiver.health == Health::Refused(Refusal::Revoked)
            && (receiver.is_source_revoked || receiver.ends_with_revocation());
        if receiver.connection.is_some()
            || receiver.finished().is_some()
            || stays_revoked
            || self.routes.is_unrouted(origin)
        {
            return NextHop::NotNow;
        }
        let Some(hop) = self.routes.hop_towards(origin) else {
            let patience_ends = cx.started + RESTART_PATIENCE;
            let has_just_restarted = receiver.health == Health::Connecting && cx.now.time < patience_ends;
            if has_just_restarted && receiver.progress.reported_presence.is_some() {
                cx.schedule_flow(flow, patience_ends);
                return NextHop::NotNow;
            }
            return NextHop::Unreachable;
        };
        if matches!(receiver.record.purpose, Purpose::Relay { for_sink: false, .. }) && hop != origin {
            return NextHop::WouldLoop;
        }
        let is_linked = |core: &ProviderName| cx.links.contains(core);
        match receiver.search.as_ref().map(|search| search.next(cx.contact.other_cores(), is_linked, cx.now.time)) {
            None if cx.policy.relays && hop == origin && *hop != cx.me => NextHop::Peer(hop.clone(), IfFreed::Refuse),
            None | Some(SearchStep::GiveUp) => NextHop::Peer(hop.clone(), IfFreed::Gap),
            Some(SearchStep::Ask(core)) => NextHop::Peer(core, IfFreed::Seek),
            Some(SearchStep::Wait) => {
                cx.schedule_flow(flow, cx.now.time + RELAY_RETRY);
                NextHop::Unreachable
            }
        }
    }

    /// Opens the flow from its cursor, at the peer that [`next_hop`](Self::next_hop) has chosen.
    pub(crate) fn open(
        &mut self,
        cx: &mut Context,
        flow: FlowId,
        peer: ProviderName,
        freed: IfFreed,
        options: OpenOptions,
    ) {
        // Making room for the credit may have dropped this relay. The link may be the one that is going down.
        let (Some(receiver), Some(handles)) = (self.receivers.get_mut(&flow), self.handles.get_mut(&peer)) else {
            return;
        };
        let handle = self.next_handle;
        self.next_handle = handle.wrapping_add(1);
        handles.insert(handle, flow);
        let is_through_relay = peer != receiver.spec().source.provider;
        receiver.is_flushing |= receiver.spec().flushes && is_through_relay;

        let ReceiverRecord { spec, birth, running, .. } = &receiver.record;
        // A set-up goes on without a producer that is out of reach, and the news that it has may be lost.
        let may_be_late = spec.is_from_producer() && (receiver.health == Health::Disconnected || birth.is_reckoned);
        let open = Open {
            handle,
            spec: FlowSpec {
                flushes: spec.flushes || (receiver.is_flushing && is_through_relay),
                is_unread: spec.is_unread || (spec.ends_in_store && options.is_reader_absent),
                ..spec.clone()
            },
            birth: *birth,
            setting_up: !running && receiver.mark().is_none() && !may_be_late,
            attended: receiver.is_sink() || options.has_sender,
            cursor: receiver.progress.cursor.clone(),
            credit: options.credit,
            freed,
        };
        cx.signal(&peer, Signal::Open(Box::new(open)));
        receiver.connection = Some(Connection {
            peer,
            handle,
            received: 0,
            synced: (None, 0),
            credit: options.credit,
            is_flushed: false,
        });
        self.receipts.note_change(flow);
    }

    /// The peer at which the flow is open.
    pub(crate) fn peer_of(&self, flow: FlowId) -> Option<&ProviderName> {
        Some(&self.get(flow)?.connection.as_ref()?.peer)
    }

    /// Forgets the flow's opening, if it has one, without telling the sender. Returns the peer and the handle.
    pub(crate) fn forget_connection(&mut self, flow: FlowId) -> Option<(ProviderName, u32)> {
        let connection = self.receivers.get_mut(&flow)?.connection.take()?;
        if let Some(handles) = self.handles.get_mut(&connection.peer) {
            handles.remove(&connection.handle);
        }
        Some((connection.peer, connection.handle))
    }

    /// Closes the flow, if it is open. With `is_finished`, the sender is told that nothing more is owed.
    pub(crate) fn close(&mut self, cx: &mut Context, flow: FlowId, is_finished: bool) {
        if let Some((peer, handle)) = self.forget_connection(flow).filter(|(peer, _)| cx.links.contains(peer)) {
            cx.signal(&peer, Signal::Close { handle, finished: is_finished });
        }
    }

    /// Returns true if the refusal begins or continues a search for the relay that holds the flow's next items. The flow
    /// is then to be opened again at once.
    pub(crate) fn continue_search(
        &mut self,
        cx: &Context,
        flow: FlowId,
        peer: &ProviderName,
        refusal: Refusal,
    ) -> bool {
        let receiver = self.existing_mut(flow);
        let is_from_source = *peer == receiver.spec().source.provider;
        match &mut receiver.search {
            None if refusal == Refusal::OnlyAtRelay && is_from_source => {
                receiver.search = Some(RelaySearch::new(peer.clone(), cx.now.time, cx.policy.grace.max(DAY)));
            }
            Some(search) if !is_from_source => search.on_refused(peer.clone()),
            _ => return false,
        }
        true
    }

    /// Schedules the next opening of a flow that was refused. A sink keeps its cursor and retries with a backoff, since
    /// most refusals can be fixed at the source.
    pub(crate) fn back_off(&mut self, cx: &mut Context, flow: FlowId, refusal: Refusal) -> AfterRefusal {
        let receiver = self.existing_mut(flow);
        if receiver.finished().is_some() {
            return AfterRefusal::Nothing;
        }
        if !receiver.is_sink() {
            // If the source was wiped, the relay has the only copy of what it has yet to pass on, so the refusal waits.
            let has_more = receiver.progress.held.map_or(1, |held| held.steps) < receiver.steps_received();
            if !has_more || matches!(refusal, Refusal::NotAllowed | Refusal::Revoked | Refusal::Moved(_)) {
                return AfterRefusal::AbandonRelay;
            }
            cx.schedule_flow(flow, cx.now.time + RELAY_RETRY);
            return AfterRefusal::SetHealth(Health::Disconnected);
        }
        let longest = if refusal == Refusal::Rerouted { LAST_REROUTE_RETRY } else { LAST_RETRY };
        let delay = receiver.retry.next_delay();
        cx.schedule_flow(flow, cx.now.time + delay.min(longest));
        match refusal {
            Refusal::Rerouted if delay > FIRST_RETRY * 16 => AfterRefusal::SetHealth(Health::Disconnected),
            Refusal::Rerouted => AfterRefusal::Nothing,
            refusal => AfterRefusal::SetHealth(Health::Refused(refusal)),
        }
    }

    /// Whether a relay upstream may hold items that have yet to come here. A relay that has been out of reach since
    /// before the flush began is not waited for. Otherwise a dead core would hold up every move.
    pub(crate) fn awaits_relay(&self, flow: FlowId) -> bool {
        let receiver = &self[flow];
        let origin = &receiver.spec().source.provider;
        match &receiver.connection {
            _ if !receiver.spec().is_buffered() => false,
            Some(connection) => connection.peer != *origin && !connection.is_flushed,
            None if receiver.finished().is_some() || matches!(receiver.health, Health::Refused(_)) => false,
            None => {
                receiver.is_flushing
                    || (receiver.health == Health::Connecting && self.routes.is_unrouted(origin))
                    || (receiver.wanted_room > 0 && self.routes.hop_towards(origin).is_some_and(|hop| hop != origin))
            }
        }
    }

    /// Whether this is the relay next to the source of a flow that is being flushed. It gives the source no credit, but
    /// stays connected, so that it hears when the flow has taken another way.
    pub(crate) fn is_closed_for_flush(&self, flow: FlowId) -> bool {
        let spec = self[flow].spec();
        spec.flushes && self.routes.hop_towards(&spec.source.provider) == Some(&spec.source.provider)
    }
}
