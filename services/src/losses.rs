//! The list of this provider's losses, which stay unseen until an operator marks them.
//!
//! Losses of one circuit, producer and reason share an entry while it is unseen, so a long run of them stays one line.

use std::time::Duration;

use hourglass_model::{CircuitId, Endpoint, Timestamp, codec};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

/// How long status warns of readings that were dropped or rejected.
pub const LOSS_MEMORY: Duration = Duration::from_secs(60 * 60);
/// Further losses share one entry, which names no circuit or producer.
const MAX_UNSEEN: u64 = 1000;
const KEPT_SEEN: usize = 100;
/// The first byte of a record's name. An unseen entry's name goes on with its subject, and a seen entry's with its id.
const COUNTS: [u8; 1] = [0];
const UNSEEN: [u8; 1] = [1];
const SEEN: [u8; 1] = [2];

/// What was lost, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossSubject {
    /// The circuit that had a gap, with its name. `None` for readings that this provider dropped from its buffer.
    pub circuit: Option<(CircuitId, Option<String>)>,
    pub producer: Option<Endpoint>,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    pub id: u64,
    pub subject: LossSubject,
    /// When this provider first and last learned of it.
    pub first: Timestamp,
    pub last: Timestamp,
    /// The readings that are known to be lost.
    pub items: u64,
    /// An unknown number more may be lost.
    pub has_uncounted: bool,
}

/// A loss as an operator saw it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SeenLoss {
    pub id: u64,
    pub items: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Counts {
    last_id: u64,
    unseen: u64,
}

fn counts(storage: &Storage) -> Counts {
    Table::Loss.get(storage, COUNTS).ok().flatten().unwrap_or_default()
}

fn unseen_name(subject: &LossSubject) -> Vec<u8> {
    [&UNSEEN[..], &codec::encode(subject)].concat()
}

fn entries(storage: &Storage, kind: [u8; 1]) -> Vec<Loss> {
    let mut entries: Vec<Loss> =
        Table::Loss.bytes_under(storage, &kind).iter().filter_map(|(_, value)| codec::decode(value).ok()).collect();
    entries.sort_unstable_by_key(|loss| std::cmp::Reverse((loss.last, loss.id)));
    entries
}

/// `items` is `None` if the number is unknown.
pub(crate) fn record(storage: &mut Storage, now: Timestamp, mut subject: LossSubject, items: Option<u64>) {
    let mut counts = counts(storage);
    if counts.unseen >= MAX_UNSEEN && Table::Loss.get_bytes(storage, unseen_name(&subject)).is_none() {
        subject = LossSubject { circuit: None, producer: None, reason: "too many to list".to_owned() };
    }
    let name = unseen_name(&subject);
    let mut loss = Table::Loss.get(storage, &name).ok().flatten().unwrap_or_else(|| {
        counts.last_id += 1;
        counts.unseen += 1;
        Table::Loss.put(storage, COUNTS, &counts);
        Loss { id: counts.last_id, subject, first: now, last: now, items: 0, has_uncounted: false }
    });
    loss.last = now;
    loss.items = loss.items.saturating_add(items.unwrap_or(0));
    loss.has_uncounted |= items.is_none();
    Table::Loss.put(storage, name, &loss);
}

/// The latest first.
pub fn unseen(storage: &Storage) -> Vec<Loss> {
    entries(storage, UNSEEN)
}

/// The latest first.
pub fn seen(storage: &Storage) -> Vec<Loss> {
    entries(storage, SEEN)
}

/// Marks these losses, or with `None` all of them. Unknown ids are ignored. If a loss has grown since the operator saw
/// it, the rest stays unseen, under a new id.
pub fn mark_seen(storage: &mut Storage, shown: Option<&[SeenLoss]>) {
    let seen_name = |loss: &Loss| [&SEEN[..], &loss.id.to_be_bytes()].concat();
    let mut counts = counts(storage);
    for loss in unseen(storage) {
        let items = match shown.map(|shown| shown.iter().find(|it| it.id == loss.id)) {
            None => loss.items,
            Some(Some(shown)) => shown.items.min(loss.items),
            Some(None) => continue,
        };
        if items < loss.items {
            counts.last_id += 1;
            let rest = Loss { id: counts.last_id, items: loss.items - items, ..loss.clone() };
            Table::Loss.put(storage, unseen_name(&loss.subject), &rest);
        } else {
            counts.unseen = counts.unseen.saturating_sub(1);
            Table::Loss.delete(storage, unseen_name(&loss.subject));
        }
        Table::Loss.put(storage, seen_name(&loss), &Loss { items, ..loss });
    }
    for loss in seen(storage).iter().skip(KEPT_SEEN) {
        Table::Loss.delete(storage, seen_name(loss));
    }
    Table::Loss.put(storage, COUNTS, &counts);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Rig, circuit};

    fn lose(rig: &mut Rig, producer: u64, items: Option<u64>) {
        let producer = Some(format!("amb/p{producer}").parse().unwrap());
        let subject = LossSubject { circuit: Some((circuit(1), None)), producer, reason: "buffer full".into() };
        record(&mut rig.cx.storage, rig.cx.now.wall, subject, items);
    }

    fn sizes(losses: Vec<Loss>) -> Vec<(u64, u64, bool)> {
        losses.iter().map(|loss| (loss.id, loss.items, loss.has_uncounted)).collect()
    }

    #[test]
    fn a_loss_grows_until_it_is_seen_and_then_the_next_is_unseen_again() {
        let mut rig = Rig::new("hq");
        for (producer, items) in [(1, Some(5)), (2, None), (1, Some(7))] {
            lose(&mut rig, producer, items);
        }
        mark_seen(&mut rig.cx.storage, Some(&[SeenLoss { id: 1, items: 12 }, SeenLoss { id: 99, items: 1 }]));
        lose(&mut rig, 1, Some(3));
        rig.sync();

        let rig = rig.restart();
        assert_eq!(sizes(unseen(&rig.cx.storage)), [(3, 3, false), (2, 0, true)]);
        assert_eq!(sizes(seen(&rig.cx.storage)), [(1, 12, false)]);
    }

    #[test]
    fn what_was_lost_after_the_operator_looked_stays_unseen() {
        let mut rig = Rig::new("hq");
        lose(&mut rig, 1, Some(12));
        lose(&mut rig, 1, Some(5000));
        for _ in 0..2 {
            mark_seen(&mut rig.cx.storage, Some(&[SeenLoss { id: 1, items: 12 }]));
        }
        assert_eq!(sizes(unseen(&rig.cx.storage)), [(2, 5000, false)]);
        assert_eq!(sizes(seen(&rig.cx.storage)), [(1, 12, false)]);
    }

    #[test]
    fn the_list_is_bounded_and_still_counts_every_reading() {
        let mut rig = Rig::new("hq");
        (0..3 * MAX_UNSEEN).for_each(|producer| lose(&mut rig, producer, Some(2)));
        let losses = unseen(&rig.cx.storage);
        assert_eq!(losses.len() as u64, MAX_UNSEEN + 1);
        assert_eq!(losses.iter().map(|loss| loss.items).sum::<u64>(), 6 * MAX_UNSEEN);

        mark_seen(&mut rig.cx.storage, None);
        assert_eq!((unseen(&rig.cx.storage).len(), seen(&rig.cx.storage).len()), (0, KEPT_SEEN));
        lose(&mut rig, 1, Some(2));
        assert!(unseen(&rig.cx.storage)[0].subject.producer.is_some());
    }
}
