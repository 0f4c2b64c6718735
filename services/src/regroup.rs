//! Choosing among entries' items, and packing the chosen ones again.

use hourglass_model::entry::{Content, Entry, Item, Run};
use hourglass_model::items::{PackedItem, Packer};

/// A run at least this long is worth passing on as it is. Shorter ones are joined, so that a backlog that was accepted
/// one item at a time still travels, and is stored downstream, in batches.
const WORTH_KEEPING_BYTES: usize = 4096;

/// One flag for each position of some entries.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mask(pub(crate) Vec<u8>);

impl Mask {
    pub(crate) fn get(&self, index: usize) -> bool {
        self.0.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|byte| *byte == 0)
    }

    pub(crate) fn add(&mut self, other: &Mask) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own |= other);
    }
}

impl FromIterator<bool> for Mask {
    fn from_iter<I: IntoIterator<Item = bool>>(flags: I) -> Mask {
        let mut bytes = Vec::new();
        for (index, _) in flags.into_iter().enumerate().filter(|(_, set)| *set) {
            bytes.resize(index / 8 + 1, 0);
            bytes[index / 8] |= 1 << (index % 8);
        }
        Mask(bytes)
    }
}

/// Keeps the positions to which `class` gives a class, in order, in entries that each hold one class. `class` gets the
/// position's index among all of `entries`, and its item unless it is a notice. Audiences are dropped.
pub(crate) fn regroup<K: PartialEq + Clone>(
    entries: &[Entry],
    class: impl Fn(usize, Option<&Item<'_>>) -> Option<K>,
) -> Vec<(K, Entry)> {
    let mut groups = Groups { done: Vec::new(), open: None };
    let mut first = 0;
    for entry in entries {
        match &entry.content {
            Content::Notice(_) => groups.keep_whole(class(first, None), entry),
            Content::Run(run) => {
                let classes = || run.items().enumerate().map(|(at, item)| (class(first + at, Some(&item)), item));
                let leading = classes().next().and_then(|(class, _)| class);
                let stands_alone = entries.len() == 1 || run.items.packed_bytes() >= WORTH_KEEPING_BYTES;
                if stands_alone && classes().all(|(class, _)| class == leading) {
                    groups.keep_whole(leading, entry);
                } else {
                    classes().for_each(|(class, item)| groups.keep_item(class, run, item));
                }
            }
        }
        first += entry.span() as usize;
    }
    groups.close();
    groups.done
}

struct Groups<'a, K> {
    done: Vec<(K, Entry)>,
    open: Option<OpenRun<'a, K>>,
}

struct OpenRun<'a, K> {
    class: K,
    /// The run that its first item came from.
    model: &'a Run,
    first_seq: u64,
    next_seq: u64,
    packer: Packer,
}

impl<'a, K: PartialEq> Groups<'a, K> {
    fn keep_whole(&mut self, class: Option<K>, entry: &Entry) {
        if let Some(class) = class {
            self.close();
            self.done.push((class, Entry { recipients: None, content: entry.content.clone() }));
        }
    }

    fn keep_item(&mut self, class: Option<K>, run: &'a Run, item: Item<'_>) {
        let Some(class) = class else { return };
        let continues = self.open.as_ref().is_some_and(|open| {
            open.class == class
                && (std::ptr::eq(open.model, run)
                    || (open.model.epoch, &open.model.origin, &open.model.marks)
                        == (run.epoch, &run.origin, &run.marks))
                && item.seq >= open.next_seq
                && open.packer.has_room_for(item.payload)
        });
        if !continues {
            self.close();
        }
        let open = self.open.get_or_insert_with(|| OpenRun {
            class,
            model: run,
            first_seq: item.seq,
            next_seq: item.seq,
            packer: Packer::default(),
        });
        let own_time = (item.time, item.time_suspect) != (open.model.accepted, open.model.suspect);
        open.packer.push(PackedItem {
            skipped: item.seq - open.next_seq,
            kind: item.kind,
            time: own_time.then_some(item.time),
            suspect: own_time && item.time_suspect,
            payload: item.payload,
        });
        open.next_seq = item.seq.saturating_add(1);
    }

    fn close(&mut self) {
        let Some(OpenRun { class, model, first_seq, packer, .. }) = self.open.take() else { return };
        let Some(items) = packer.finish() else { return };
        let run = Run { origin: model.origin.clone(), marks: model.marks.clone(), first_seq, items, ..*model };
        self.done.push((class, run.into()));
    }
}

#[cfg(test)]
mod tests {
    use hourglass_model::{PayloadKind, Timestamp};

    use super::*;
    use hourglass_model::Epoch;
    use hourglass_model::entry::NoticeEvent;
    use hourglass_model::items::ItemsBuilder;

    fn random_entries(random: &mut fastrand::Rng) -> Vec<Entry> {
        let mut seq = 1;
        let mut entry = |random: &mut fastrand::Rng| {
            if random.u8(..8) == 0 {
                return Entry::notice(None, NoticeEvent::Joined);
            }
            let mut builder = ItemsBuilder::default();
            for _ in 0..random.usize(1..40) {
                let time = random.bool().then(|| Timestamp::from_micros(random.i64(..)));
                builder.push(PayloadKind::Bytes, time, &vec![random.u8(..); random.usize(..400)]);
            }
            let items = builder.finish().remove(0);
            let first_seq = seq;
            seq += u64::from(items.count());
            let (epoch, accepted) = (Epoch(random.u32(..2)), Timestamp::from_micros(random.i64(..100)));
            let run = Run { origin: None, marks: None, epoch, first_seq, accepted, suspect: random.bool(), items };
            run.into()
        };
        (0..random.usize(1..8)).map(|_| entry(random)).collect()
    }

    fn flattened(entry: &Entry) -> Vec<Option<(Epoch, Item<'_>)>> {
        entry.run().map_or(vec![None], |run| run.items().map(|item| Some((run.epoch, item))).collect())
    }

    #[test]
    fn chosen_items_keep_their_identity_time_and_order() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let entries = random_entries(&mut random);
            let stride = random.usize(1..200);
            let class = |index: usize| Some(index / stride % 3).filter(|class| *class != 2);
            let groups = regroup(&entries, |index, _| class(index));
            let stored: Vec<_> =
                groups.iter().map(|(class, entry)| (*class, Entry::from_bytes(&entry.to_bytes()).unwrap())).collect();

            let all = entries.iter().flat_map(flattened).enumerate();
            let expected: Vec<_> = all.filter_map(|(index, item)| Some((class(index)?, item))).collect();
            let got: Vec<_> =
                stored.iter().flat_map(|(class, entry)| flattened(entry).into_iter().map(|it| (*class, it))).collect();
            assert_eq!(got, expected, "seed {seed}");
        }
    }
}
