//! Acknowledgements and credits. A receipt is made when a cursor is written, and sent when that write is synced.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_link::Lane;
use hourglass_model::time::Time;
use hourglass_model::{FlowId, ProviderName};
use hourglass_storage::{Commit, Table};

use super::{Event, ServiceLayer};
use crate::flow::{Ack, FlowMessage, Point};

/// Room can also appear from outside, when somebody frees the disk.
const ROOM_CHECK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Receipts {
    /// Intakes that changed in this turn.
    owed: BTreeSet<FlowId>,
    /// The cost of the steps taken in this turn. One that several flows share is in memory once, and counts once.
    owed_bytes: u64,
    unsynced: VecDeque<Unsynced>,
    /// Intakes that are denied credit, or owe a notice, for want of room.
    starved: BTreeSet<FlowId>,
    check_at: Option<Time>,
}

struct Unsynced {
    commit: Commit,
    bytes: u64,
    receipts: Vec<Receipt>,
}

struct Receipt {
    flow: FlowId,
    handle: Option<u32>,
    point: Option<Point>,
    received: u64,
    finished: bool,
}

impl Receipts {
    pub(super) fn owe(&mut self, flow: FlowId) {
        self.owed.insert(flow);
    }

    pub(super) fn count_step(&mut self, cost: u64) {
        self.owed_bytes += cost;
    }

    pub(super) fn unsynced_bytes(&self) -> u64 {
        self.owed_bytes + self.unsynced.iter().map(|group| group.bytes).sum::<u64>()
    }

    pub(super) fn tell_later(&mut self, flow: FlowId, now: Time) {
        self.starved.insert(flow);
        self.check_at.get_or_insert(now + ROOM_CHECK);
    }

    pub(super) fn room_was_made(&mut self) {
        self.check_at = self.check_at.map(|_| Time::ZERO);
    }

    pub(super) fn deadline(&self) -> Time {
        if self.owed.is_empty() { self.check_at.unwrap_or(Time::NEVER) } else { Time::ZERO }
    }
}

impl ServiceLayer {
    pub(super) fn queue_receipts(&mut self) {
        let (mut receipts, bytes) = (Vec::new(), std::mem::take(&mut self.receipts.owed_bytes));
        for flow in std::mem::take(&mut self.receipts.owed) {
            let Some(intake) = self.intakes.get(&flow) else { continue };
            Table::IntakeProgress.put(&mut self.storage, flow.to_bytes(), &intake.progress);
            receipts.push(Receipt {
                flow,
                handle: intake.upstream.as_ref().map(|upstream| upstream.handle),
                point: intake.progress.cursor.point(),
                received: intake.upstream.as_ref().map_or(0, |upstream| upstream.received),
                finished: intake.progress.finished.is_some(),
            });
        }
        if receipts.is_empty() {
            return;
        }
        let commit = self.storage.pending_commit();
        match self.receipts.unsynced.back_mut().filter(|last| last.commit == commit) {
            // One receipt for each flow and commit keeps this bounded however long a sync takes.
            Some(last) => {
                last.bytes += bytes;
                last.receipts.retain(|old| receipts.binary_search_by_key(&old.flow, |new| new.flow).is_err());
                last.receipts.extend(receipts);
            }
            None => self.receipts.unsynced.push_back(Unsynced { commit, bytes, receipts }),
        }
    }

    pub(super) fn send_receipts(&mut self) {
        let synced = self.storage.synced_commit();
        let (mut acknowledged, mut finished) = (BTreeSet::new(), Vec::new());
        while let Some(group) = self.receipts.unsynced.pop_front_if(|group| group.commit <= synced) {
            for receipt in group.receipts {
                let upstream = self.intakes.get_mut(&receipt.flow).and_then(|intake| intake.upstream.as_mut());
                if let Some(upstream) = upstream.filter(|upstream| Some(upstream.handle) == receipt.handle) {
                    upstream.synced = (receipt.point, receipt.received);
                    acknowledged.insert(receipt.flow);
                }
                finished.extend(receipt.finished.then_some(receipt.flow));
            }
        }
        self.acknowledge_flows(acknowledged, true);
        finished.into_iter().for_each(|flow| self.finish_intake(flow));
    }

    pub(super) fn feed_the_starved(&mut self) {
        if self.receipts.check_at.take_if(|at| *at <= self.now.time).is_some() {
            let starved = std::mem::take(&mut self.receipts.starved);
            for flow in &starved {
                let is_refused = self.intakes.get(flow).is_some_and(|intake| intake.untold_refusal().is_some());
                self.events.extend((is_refused && !self.storage.is_failing()).then_some(Event::FlowChanged(*flow)));
                self.tell(*flow);
                self.check_reader(*flow);
            }
            self.acknowledge_flows(starved, false);
        }
    }

    /// Sends each peer one message. Unless `always`, only flows that get new credit are in it.
    fn acknowledge_flows(&mut self, flows: BTreeSet<FlowId>, always: bool) {
        let mut acks: BTreeMap<ProviderName, Vec<Ack>> = BTreeMap::new();
        let mut short_of_credit = BTreeSet::new();
        let draining = flows.iter().filter_map(|flow| self.intakes.get(flow)).filter(|intake| intake.behind > 0);
        let draining = draining.map(|intake| &intake.spec().source).collect::<BTreeSet<_>>().len();
        for flow in flows {
            let is_draining = self.intakes.get(&flow).is_some_and(|intake| intake.behind > 0);
            let (room, window) =
                (self.has_room_to_receive(flow), self.credit_among(if is_draining { draining } else { 0 }));
            let Some(intake) = self.intakes.get_mut(&flow) else { continue };
            let is_relay = intake.relay_log().is_some();
            let Some(upstream) = &mut intake.upstream else { continue };
            let (held, received) = upstream.synced;
            if room {
                if upstream.credit < upstream.received + window / 2 || intake.record.spec.hurries {
                    short_of_credit.insert(upstream.peer.clone());
                }
                upstream.credit = upstream.credit.max(received + window);
            } else if is_relay || intake.record.running {
                self.receipts.tell_later(flow, self.now.time);
            }
            if room || always {
                let delivered = if is_relay { intake.progress.delivered } else { held };
                let ack = Ack { handle: upstream.handle, credit: upstream.credit, held, delivered };
                acks.entry(upstream.peer.clone()).or_default().push(ack);
            }
        }
        for (peer, acks) in acks {
            let message = FlowMessage::of_acks(acks);
            if peer == self.me || short_of_credit.contains(&peer) {
                self.send(&peer, Lane::Control, message);
            } else {
                self.events.push_back(Event::Receipt { peer, message });
            }
        }
    }
}
