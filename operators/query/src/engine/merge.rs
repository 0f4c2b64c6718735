//! The part of a query that runs at a parent: it adds up the slices of those below it, and passes their words on.
//!
//! It closes no window. It holds what it has only until its slowest producer has caught up with the others, or for a
//! moment if that one is slow, so a level costs a hop and not a window.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::operator::{Archive, Emission, Engine, Input, Moment};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, codec};
use serde::{Deserialize, Serialize};

use super::digest::{Digest, Section, Slice, State, Word};
use super::roster::Roster;
use crate::program::{Fold, Rhythm};

const PATIENCE: Duration = Duration::from_millis(500);
const FULL_BYTES: u64 = 512 << 10;

pub(super) struct Merge {
    folds: Vec<Fold>,
    rhythm: Rhythm,
    held: Held,
}

#[derive(Default, Serialize, Deserialize)]
struct Held {
    roster: Roster,
    digest: Digest,
    words: BTreeMap<Endpoint, Word>,
    bytes: u64,
    /// When the next tick is to send it, and whether to see at once if it should go sooner.
    send_at: Option<Time>,
    is_stirred: bool,
    /// How far the slowest had come when it last sent.
    phase: Option<(i64, i64)>,
}

impl Merge {
    pub(super) fn new(folds: Vec<Fold>, rhythm: Rhythm, snapshot: Option<&[u8]>) -> Option<Merge> {
        let mut held: Held = snapshot.map_or(Ok(Held::default()), codec::decode).ok()?;
        held.roster.build_index();
        Some(Merge { folds, rhythm, held })
    }

    fn absorb(&mut self, flow: u64, digest: Digest, moment: Moment) {
        let (source, held) = (self.held.roster.source_of(flow).cloned(), &mut self.held);
        for (start, Slice(cells, parts)) in digest.slices {
            let slice = held.digest.slices.entry(start).or_default();
            held.bytes += slice.0.merge(&self.folds, cells) + 64 * parts.len() as u64;
            for part in parts {
                slice.credit(part.producer.as_ref().or(source.as_ref()), part.epoch, part.seqs, part.count);
            }
        }
        let weigh = |section: &Section| 512 + 128 * (section.seqs.1.saturating_sub(section.seqs.0)).min(FULL_BYTES);
        held.bytes += digest.sections.iter().map(weigh).sum::<u64>();
        held.digest.sections.extend(digest.sections);
        held.digest.notes.absorb(digest.notes);
        let heard = Vec::from_iter(digest.words.into_iter().filter_map(|word| held.roster.hear(flow, word, moment)));
        self.pass_on(flow, heard, moment);
    }

    /// A change of state goes up at once, since the root may be waiting for just that, or counting on its absence.
    fn pass_on(&mut self, flow: u64, producers: Vec<Endpoint>, moment: Moment) {
        let held = &mut self.held;
        for name in producers {
            let gone = || Word { producer: Some(name.clone()), state: State::Complete, ..Word::default() };
            let mut word = held.roster.member(flow, &name).map_or_else(gone, |member| member.word(name.clone()));
            word.latest = word.latest.max(held.words.get(&name).and_then(|word| word.latest));
            held.words.insert(name, word);
        }
        held.send_at.get_or_insert(moment.time + PATIENCE);
        held.is_stirred = true;
    }

    fn send(&mut self, out: &mut Vec<Emission>) {
        let held = &mut self.held;
        if held.send_at.take().is_some() {
            let words = std::mem::take(&mut held.words).into_values().collect();
            out.push(Emission::Digest(codec::encode(&Digest { words, ..std::mem::take(&mut held.digest) })));
        }
        (held.bytes, held.is_stirred) = (0, false);
    }

    fn resting_count(&self, flow: u64) -> usize {
        self.held.roster.members_of(flow).filter(|member| member.state != State::Active).count()
    }
}

impl Engine for Merge {
    fn step(&mut self, moment: Moment, input: &Input, _: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        match input {
            Input::Tick if self.deadline(moment) > moment.time => return false,
            Input::Tick => {
                let active = self.held.roster.members().filter(|(.., member)| member.state == State::Active);
                let phase =
                    active.map(|(.., member)| member.latest).min().flatten().and_then(|it| self.rhythm.phase(it));
                let has_passed = std::mem::replace(&mut self.held.phase, phase) != phase;
                self.held.is_stirred = false;
                if has_passed || self.held.send_at.is_some_and(|at| at <= moment.time) {
                    self.send(out);
                }
            }
            Input::Finish => self.send(out),
            Input::Digest { flow, bytes } => {
                let resting = self.resting_count(*flow);
                self.absorb(*flow, Digest::read(bytes), moment);
                if self.held.bytes >= FULL_BYTES || self.resting_count(*flow) != resting {
                    self.send(out);
                }
            }
            Input::Level { .. } | Input::Allot(_) | Input::Resend | Input::Scope(_) => return false,
            // The root has its own list of whom to expect.
            Input::Expect { .. } => return self.held.roster.update(input, moment).is_some(),
            Input::Reach { flow, .. } | Input::Ended { flow } | Input::Complete { flow } | Input::Gone { flow } => {
                let Some(changed) = self.held.roster.update(input, moment) else { return false };
                if !changed.is_empty() {
                    self.pass_on(*flow, changed, moment);
                    self.send(out);
                }
            }
        }
        true
    }

    fn is_busy(&self) -> bool {
        false
    }

    fn deadline(&self, moment: Moment) -> Time {
        if self.held.is_stirred { moment.time } else { self.held.send_at.unwrap_or(Time::NEVER) }
    }

    fn failure(&self) -> Option<&str> {
        None
    }

    fn bytes(&self) -> u64 {
        self.held.bytes
    }

    fn snapshot(&self) -> Vec<u8> {
        codec::encode(&self.held)
    }
}
