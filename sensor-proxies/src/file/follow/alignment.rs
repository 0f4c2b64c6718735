//! Lines up the items of a file that was saved again with those of its earlier version.
//!
//! Two readings may be identical, so one equal line shows nothing. The versions are matched by runs of lines that are too
//! long to be equal by chance. What lies between the runs was then corrected, added or removed.

use std::collections::HashMap;
use std::ops::Range;

use super::item_hashes::{ItemHash, TIMED};

/// A run is believed if chance would give one like it less often than this. A long file needs more.
const CHANCE: f64 = 0.02;
/// The lengths of the stretches that are tried for finding a place. Readings with few values need long ones.
const ANCHOR_LENGTHS: [usize; 6] = [1, 2, 4, 8, 16, 64];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Alignment {
    /// The positions in the new version of the items that the old one had.
    pub known: Vec<Range<u64>>,
    /// How many of those differ from what was sent.
    pub corrected: u64,
    /// How many items the old version has after the last that was matched.
    pub missing_at_end: usize,
    /// Whether the items have times, which makes it unlikely that a new file matches an old one.
    is_timed: bool,
}

/// Items that are equal, but for single corrected ones, from these positions on.
#[derive(Clone, Copy)]
struct Run {
    old: usize,
    new: usize,
    length: usize,
}

struct Versions<'a> {
    old: &'a [ItemHash],
    new: &'a [ItemHash],
    /// How often each content occurs in the old version.
    counts: HashMap<u32, u32>,
    /// How often a content that occurs once would be expected.
    rarest: f64,
}

fn counts(values: impl Iterator<Item = u32>) -> HashMap<u32, u32> {
    let mut counts = HashMap::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    counts
}

fn hash_of(stretch: &[ItemHash]) -> u64 {
    stretch.iter().fold(0, |hash: u64, item| hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(item.content.into()))
}

impl Alignment {
    /// `None` if the versions have no run in common.
    pub fn of(old: &[ItemHash], new: &[ItemHash]) -> Option<Alignment> {
        let versions = Versions::new(old, new);
        let mut runs = versions.runs();
        let is_timed = old.iter().any(|item| item.key & TIMED != 0);
        if runs.is_empty() {
            runs.extend(versions.run_in_place());
        }
        // With no run, only times can still pair the items.
        if runs.is_empty() && !is_timed {
            return None;
        }
        let keys = counts(old.iter().map(|item| item.key));
        let mut alignment = Alignment { is_timed, ..Alignment::default() };
        let mut next = (0, 0);
        for run in runs.into_iter().map(Some).chain([None]) {
            let end = run.map_or((old.len(), new.len()), |run| (run.old, run.new));
            if run.is_some() && end.0 - next.0 == end.1 - next.1 {
                alignment.pair_in_order(&versions, Run { old: next.0, new: next.1, length: end.0 - next.0 });
            } else {
                alignment.pair_unique(&versions, &keys, next.0..end.0, next.1..end.1);
            }
            if let Some(run) = run {
                alignment.pair_in_order(&versions, run);
                next = (run.old + run.length, run.new + run.length);
            }
        }
        (alignment.known_count() - alignment.corrected > 1).then_some(alignment)
    }

    pub fn known_count(&self) -> u64 {
        self.known.iter().map(|range| range.end - range.start).sum()
    }

    /// Each run of a logger may start with the same few lines, so most of the old file's end must be there too. It may also
    /// count from 1 again, so that many lines are equal and the others seem to be corrected.
    pub fn is_of_one_file(&self) -> bool {
        self.missing_at_end as u64 <= self.known_count()
            && self.corrected <= (self.known_count() / if self.is_timed { 2 } else { 4 }).max(1)
    }

    fn pair_in_order(&mut self, versions: &Versions<'_>, run: Run) {
        for offset in 0..run.length {
            self.pair(versions, run.old + offset, run.new + offset);
        }
    }

    /// Pairs the items of two stretches whose content or key occurs once in the old version.
    fn pair_unique(&mut self, versions: &Versions<'_>, keys: &HashMap<u32, u32>, old: Range<usize>, new: Range<usize>) {
        if new.is_empty() {
            return;
        }
        let mut first_unpaired = old.start;
        let items = old.map(|at| (versions.old[at], at));
        let by_content = items.clone().filter(|(item, _)| versions.counts[&item.content] == 1);
        let by_content = HashMap::<_, _>::from_iter(by_content.map(|(item, at)| (item.content, at)));
        let by_key =
            HashMap::<_, _>::from_iter(items.filter(|(item, _)| keys[&item.key] == 1).map(|(item, at)| (item.key, at)));
        for at in new {
            let item = versions.new[at];
            if let Some(&found) =
                by_content.get(&item.content).or(by_key.get(&item.key)).filter(|it| **it >= first_unpaired)
            {
                self.pair(versions, found, at);
                first_unpaired = found + 1;
            }
        }
    }

    fn pair(&mut self, versions: &Versions<'_>, old: usize, new: usize) {
        self.missing_at_end = versions.old.len() - old - 1;
        let is_changed = versions.old[old] != versions.new[new];
        // An item with another key is a new reading in an old one's place, or mends a bad line that gave no item.
        if versions.old[old].key != versions.new[new].key {
            return;
        }
        self.corrected += u64::from(is_changed);
        let new = new as u64;
        match self.known.last_mut().filter(|last| last.end == new) {
            Some(last) => last.end += 1,
            None => self.known.push(new..new + 1),
        }
    }
}

/// How far two sequences agree. One item may differ if the next two, or all that the first has left, are equal again.
fn agreement<'a>(mut pairs: impl Iterator<Item = (&'a ItemHash, &'a ItemHash)> + Clone, old_left: usize) -> usize {
    let mut length = 0;
    while let Some((old, new)) = pairs.next() {
        let wanted = (old_left - length - 1).clamp(1, 2);
        if old != new && pairs.clone().take(wanted).filter(|(old, new)| old == new).count() < wanted {
            break;
        }
        length += 1;
    }
    length
}

impl<'a> Versions<'a> {
    fn new(old: &'a [ItemHash], new: &'a [ItemHash]) -> Self {
        let counts = counts(old.iter().map(|item| item.content));
        let total = old.len() as f64;
        // If nearly all items occur once, they have a time or a counter, and each is far rarer than one in `total`.
        let repeated = 1.0 - counts.values().filter(|count| **count == 1).count() as f64 / total;
        let rarest = if old.len() < 16 { 0.0 } else { repeated.min(1.0 / total) };
        Versions { old, new, counts, rarest: rarest.max(1.0 / (total * total)) }
    }

    /// The length of the stretches that best tell places apart, and where each that occurs only once is.
    fn anchors(&self) -> (usize, HashMap<u64, usize>) {
        let mut best = (1, HashMap::new());
        for length in ANCHOR_LENGTHS {
            let mut places = HashMap::new();
            for (at, stretch) in self.old.windows(length).enumerate() {
                places.entry(hash_of(stretch)).and_modify(|place| *place = usize::MAX).or_insert(at);
            }
            places.retain(|_, place| *place != usize::MAX);
            if places.len() > best.1.len() {
                best = (length, places);
            }
            if 2 * best.1.len() >= self.old.len() {
                break;
            }
        }
        best
    }

    /// The runs that are in the same order in both versions.
    fn runs(&self) -> Vec<Run> {
        let (length, anchors) = self.anchors();
        let mut runs = Vec::new();
        let mut next = (0, 0);
        for (at, stretch) in self.new.windows(length).enumerate() {
            let Some(&found) = anchors.get(&hash_of(stretch)).filter(|found| **found >= next.0 && at >= next.1) else {
                continue;
            };
            let earlier = self.old[next.0..found].iter().rev().zip(self.new[next.1..at].iter().rev());
            let before = agreement(earlier, found - next.0);
            let after = agreement(self.old[found..].iter().zip(&self.new[at..]), self.old.len() - found);
            let run = Run { old: found - before, new: at - before, length: before + after };
            if self.is_beyond_chance(run) {
                runs.push(run);
                next = (found + after, at + after);
            }
        }
        runs
    }

    fn is_beyond_chance(&self, run: Run) -> bool {
        let total = self.old.len() as f64;
        let frequency = |(old, new): (&ItemHash, &ItemHash)| match self.counts[&old.content] {
            _ if old != new => {
                if old.key == new.key {
                    2.0
                } else {
                    4.0 * total
                }
            }
            1 => self.rarest,
            count => f64::from(count) / total,
        };
        let places = |start: usize, all: usize| if start == 0 || start + run.length == all { 1.0 } else { all as f64 };
        let pairs = self.old[run.old..][..run.length].iter().zip(&self.new[run.new..]);
        let anywhere = [places(run.old, self.old.len()), places(run.new, self.new.len())];
        // In logarithms, since the product of many frequencies is too small for a float.
        let chance: f64 = pairs.map(frequency).chain(anywhere).map(f64::ln).sum();
        run.length > 1 && chance < CHANCE.min(1.0 / (total * total)).ln()
    }

    /// For a file that is too short or too uniform to have runs: whether nearly all old items are still where they were.
    fn run_in_place(&self) -> Option<Run> {
        let is_equal = |(old, new): (&ItemHash, &ItemHash)| old == new;
        let pairs = self.old.iter().zip(self.new.get(..self.old.len())?);
        let equal = pairs.clone().filter(|pair| is_equal(*pair)).count();
        let length = pairs.clone().rposition(is_equal)? + 1;
        (equal > 1 && self.old.len() - equal <= (self.old.len() / 10).max(1)).then_some(Run { old: 0, new: 0, length })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is an item. A capital is a corrected form of its small letter.
    fn items(letters: &str) -> Vec<ItemHash> {
        let item = |letter: char| match letter {
            '!' => ItemHash::SKIPPED,
            _ => ItemHash { content: letter.into(), key: letter.to_ascii_lowercase().into() },
        };
        letters.chars().map(item).collect()
    }

    fn unsent<T: Copy>(alignment: &Alignment, new: &[T]) -> Vec<T> {
        let is_known = |at: &u64| alignment.known.iter().any(|range| range.contains(at));
        (0..).zip(new).filter(|(at, _)| !is_known(at)).map(|(_, item)| *item).collect()
    }

    #[test]
    fn only_the_lines_that_were_added_are_sent() {
        let cases = [
            ("abcd", "abcdef", Some("ef")),
            ("abcd", "abcddd", Some("dd")),
            ("abcd", "cdd", Some("d")),
            ("abcd", "cdab", Some("ab")),
            ("abcd", "aBcde", Some("e")),
            ("abc", "aBcd", Some("d")),
            ("abcd", "abcDe", Some("e")),
            ("abcde", "abcxy", Some("xy")),
            ("abcde", "abdef", Some("f")),
            ("abcdef", "abcxdefg", Some("xg")),
            ("abcde", "xyabc", Some("xy")),
            ("ab!cd", "abxcd", Some("x")),
            ("abxx", "bxxx", Some("x")),
            ("abcxxx", "bCxxxy", Some("y")),
            ("abcdefgh", "abcxefgh", Some("x")),
            ("abcdefgh", "xbcdefgh", Some("x")),
            ("xxxx", "xxxxx", Some("x")),
            ("abcd", "d", None),
            ("abcd", "dxyz", None),
            ("abcd", "xbyd", None),
            ("xxxx", "xx", None),
            ("xyxyxyxy", "xyxy", None),
        ];
        for (old, new, wanted) in cases {
            let letters = Vec::from_iter(new.chars());
            let found = Alignment::of(&items(old), &items(new)).map(|it| String::from_iter(unsent(&it, &letters)));
            assert_eq!(found.as_deref(), wanted, "{old} to {new}");
        }
    }

    #[test]
    fn items_with_times_are_paired_even_if_half_of_them_are_corrected() {
        let timed =
            |letters| Vec::from_iter(items(letters).into_iter().map(|it| ItemHash { key: it.key | TIMED, ..it }));
        let known = |new| {
            Alignment::of(&timed("abcdefgh"), &timed(new)).filter(Alignment::is_of_one_file).map(|it| it.known_count())
        };
        assert_eq!(["AbCdEfGhi", "abcdEFGHi", "ABCDEFghi"].map(known), [Some(8), Some(8), None]);
    }

    #[test]
    fn readings_with_few_values_are_told_from_a_new_file_of_the_same_values() {
        for seed in 0..200 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let values = random.choice([2, 5, 40, 1000]).unwrap();
            let mut draw = |count| {
                Vec::from_iter((0..count).map(|_| random.u32(1..=values)).map(|content| ItemHash { content, key: 1 }))
            };
            let (old, added, unrelated) = (draw(400), draw(30), draw(60));
            let mut new = [&old[random.usize(..200)..], &added].concat();
            new[random.usize(60..100)].content = 5000;
            assert_eq!(unsent(&Alignment::of(&old, &new).unwrap(), &new), added, "seed {seed}");
            let by_chance = Alignment::of(&old, &unrelated).filter(Alignment::is_of_one_file);
            assert_eq!(by_chance, None, "seed {seed}");
        }
    }
}
