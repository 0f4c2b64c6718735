//! Acknowledgements and credit. A receipt is made when a cursor is written, and is sent when that write is synced.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hourglass_link::Lane;
use hourglass_model::{FlowId, ProviderName};
use hourglass_storage::{Commit, Table};

use super::Receivers;
use crate::context::{Context, Event};
use crate::flow::{Ack, FlowMessage, Point};

#[derive(Default)]
pub(super) struct Receipts {
    /// The receivers that changed in this turn.
    changed: BTreeSet<FlowId>,
    /// The cost of the steps taken in this turn. A step that several flows share is in memory once, and counts once.
    turn_bytes: u64,
    unsynced: VecDeque<UnsyncedCommit>,
    /// The receivers that were denied credit, or owe a notice, for lack of room.
    blocked: BTreeSet<FlowId>,
}

struct UnsyncedCommit {
    commit: Commit,
    bytes: u64,
    receipts: Vec<PendingAck>,
}

struct PendingAck {
    flow: FlowId,
    handle: Option<u32>,
    point: Option<Point>,
    received: u64,
    is_finished: bool,
}

impl Receipts {
    /// Has the receiver's progress written at the end of the turn, and acknowledged once that is synced.
    pub(super) fn note_change(&mut self, flow: FlowId) {
        self.changed.insert(flow);
    }

    pub(super) fn wait_for_room(&mut self, cx: &mut Context, flow: FlowId) {
        self.blocked.insert(flow);
        cx.schedule_room_check();
    }
}

/// The flows whose latest progress has reached the disk.
#[derive(Default)]
pub(crate) struct Synced {
    pub(crate) to_acknowledge: BTreeSet<FlowId>,
    pub(crate) finished: Vec<FlowId>,
}

/// Acknowledgements that are being gathered, so that each peer is sent one message.
#[derive(Default)]
pub(crate) struct Acks {
    by_peer: BTreeMap<ProviderName, Vec<Ack>>,
    /// The peers that are, or soon will be, blocked until they get theirs.
    urgent: BTreeSet<ProviderName>,
}

impl Acks {
    pub(crate) fn send(self, cx: &mut Context) {
        for (peer, acks) in self.by_peer {
            let message = FlowMessage::of_acks(acks);
            if peer == cx.me || self.urgent.contains(&peer) {
                cx.send(&peer, Lane::Control, message);
            } else {
                cx.emit(Event::DelayableAcks { peer, message });
            }
        }
    }
}

impl Receivers {
    pub(crate) fn count_stored_step(&mut self, cost: u64) {
        self.receipts.turn_bytes += cost;
    }

    /// The size of the received steps that wait in memory for the disk.
    pub(crate) fn unsynced_bytes(&self) -> u64 {
        self.receipts.turn_bytes + self.receipts.unsynced.iter().map(|commit| commit.bytes).sum::<u64>()
    }

    pub(crate) fn has_unwritten_progress(&self) -> bool {
        !self.receipts.changed.is_empty()
    }

    /// Puts this turn's cursors into the open commit, which also has the items that they cover.
    pub(crate) fn write_progress(&mut self, cx: &mut Context) {
        let bytes = std::mem::take(&mut self.receipts.turn_bytes);
        let mut receipts = Vec::new();
        for flow in std::mem::take(&mut self.receipts.changed) {
            // The flow may have been removed later in the turn.
            let Some(receiver) = self.receivers.get(&flow) else { continue };
            Table::ReceiverProgress.put(&mut cx.storage, flow.to_bytes(), &receiver.progress);
            receipts.push(PendingAck {
                flow,
                handle: receiver.connection.as_ref().map(|connection| connection.handle),
                point: receiver.progress.cursor.point(),
                received: receiver.connection.as_ref().map_or(0, |connection| connection.received),
                is_finished: receiver.finished().is_some(),
            });
        }
        if receipts.is_empty() {
            return;
        }
        let commit = cx.storage.pending_commit();
        match self.receipts.unsynced.back_mut().filter(|last| last.commit == commit) {
            // One receipt for each flow and commit keeps the queue bounded, however long a sync takes.
            Some(last) => {
                last.bytes += bytes;
                last.receipts.retain(|old| receipts.binary_search_by_key(&old.flow, |new| new.flow).is_err());
                last.receipts.extend(receipts);
            }
            None => self.receipts.unsynced.push_back(UnsyncedCommit { commit, bytes, receipts }),
        }
    }

    pub(crate) fn take_synced(&mut self, cx: &Context) -> Synced {
        let mut synced = Synced::default();
        while let Some(commit) = self.receipts.unsynced.pop_front_if(|it| it.commit <= cx.storage.synced_commit()) {
            for receipt in commit.receipts {
                let connection = self.receivers.get_mut(&receipt.flow).and_then(|it| it.connection.as_mut());
                if let Some(connection) = connection.filter(|connection| Some(connection.handle) == receipt.handle) {
                    connection.synced = (receipt.point, receipt.received);
                    synced.to_acknowledge.insert(receipt.flow);
                }
                synced.finished.extend(receipt.is_finished.then_some(receipt.flow));
            }
        }
        synced
    }

    /// The flows that have been waiting for room. Some may have been removed since.
    pub(crate) fn take_blocked(&mut self) -> BTreeSet<FlowId> {
        std::mem::take(&mut self.receipts.blocked)
    }

    /// How many different sources of these flows are sending a backlog.
    pub(crate) fn count_sources_with_backlog(&self, flows: &BTreeSet<FlowId>) -> usize {
        let behind = flows.iter().filter_map(|flow| self.get(*flow)).filter(|receiver| receiver.behind > 0);
        BTreeSet::from_iter(behind.map(|receiver| &receiver.spec().source)).len()
    }

    /// Adds an acknowledgement of what the flow has synced, if the flow is open. `window` is its new credit beyond that,
    /// or `None` if there is no room. Without room, an acknowledgement is added only with `always`.
    pub(crate) fn acknowledge(
        &mut self,
        cx: &mut Context,
        acks: &mut Acks,
        flow: FlowId,
        window: Option<u64>,
        always: bool,
    ) {
        let Some(receiver) = self.receivers.get_mut(&flow) else { return };
        let is_relay = !receiver.is_sink();
        let Some(connection) = &mut receiver.connection else { return };
        let (held, synced_cost) = connection.synced;
        if let Some(window) = window {
            if connection.credit < connection.received + window / 2 || receiver.record.spec.has_urgent_acks {
                acks.urgent.insert(connection.peer.clone());
            }
            connection.credit = connection.credit.max(synced_cost + window);
        } else if is_relay || receiver.record.running {
            self.receipts.wait_for_room(cx, flow);
        }
        if window.is_some() || always {
            let delivered = if is_relay { receiver.progress.delivered } else { held };
            let ack = Ack { handle: connection.handle, credit: connection.credit, held, delivered };
            acks.by_peer.entry(connection.peer.clone()).or_default().push(ack);
        }
    }
}
