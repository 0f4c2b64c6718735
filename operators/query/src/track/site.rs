//! The part of a tracked query that runs at each producers' provider, and at each parent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::operator::{Allotment, Archive, Emission, Engine, Input, Moment};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, codec};
use serde::{Deserialize, Serialize};

use super::SiteProgram;
use super::holdings::Holdings;
use super::message::{CellId, Message, Presence};
use crate::engine::{Notes, has_seen_more, seen_by_either, widen};

/// A message waits until this long after the one before, so that a burst costs one.
const SPACING: Duration = Duration::from_millis(50);
/// What one step may send, and about how many entries it may go through.
const FULL_BYTES: usize = 512 << 10;
pub(super) const EFFORT: u64 = 2_000_000;

pub(crate) struct Site {
    holdings: Holdings,
    voice: Voice,
}

#[derive(Default, Serialize, Deserialize)]
struct Voice {
    serial: u64,
    /// Its receiver has, or will have, every message since the last that started afresh.
    is_in_step: bool,
    told: BTreeMap<Endpoint, Presence>,
    /// The fields that it has said were seen, and those that it has said were misfits.
    told_seen: Option<u64>,
    told_misfits: BTreeSet<String>,
    /// The times of the readings that it has said were left out.
    #[serde(default)]
    told_partial: Option<(i64, i64)>,
    has_said_all: bool,
    round: Option<Round>,
    quiet_until: Time,
}

/// The cells that are still to be looked at, and what then holds of the producers.
#[derive(Serialize, Deserialize)]
struct Round {
    cells: BTreeSet<(usize, CellId)>,
    words: Vec<(Endpoint, Presence)>,
    is_afresh: bool,
    is_last: bool,
}

impl Site {
    pub(crate) fn new(program: SiteProgram, snapshot: Option<&[u8]>) -> Option<Site> {
        let (mut holdings, voice) = Holdings::open(program, Vec::new(), snapshot)?;
        holdings.heard.allotment.get_or_insert(Allotment { depth: 1, levels: 1, sites: 1 });
        Some(Site { holdings, voice })
    }

    /// Counts in warnings go with whatever is sent next, but a new kind of warning is worth a message.
    fn has_notes(&self) -> bool {
        let is_news = |notes: &Notes| {
            let is_told =
                |(first, last): (i64, i64)| self.voice.told_partial.is_some_and(|it| it.0 <= first && last <= it.1);
            has_seen_more(notes.seen, self.voice.told_seen)
                || !notes.partial.is_none_or(is_told)
                || notes.misfits.keys().any(|field| !self.voice.told_misfits.contains(field))
        };
        self.holdings.heard.notes.values().any(is_news)
    }

    fn has_news(&self) -> bool {
        let (heard, voice) = (&self.holdings.heard, &self.voice);
        let is_stirred = !heard.stirred.is_empty() || heard.has_news_of_producers || self.has_notes();
        !voice.is_in_step || (heard.failure.is_none() && (is_stirred || (heard.is_finished && !voice.has_said_all)))
    }

    fn begin_round(&mut self) -> Round {
        let (holdings, voice) = (&mut self.holdings, &mut self.voice);
        let is_afresh = !std::mem::replace(&mut voice.is_in_step, true);
        if is_afresh {
            holdings.banks.iter_mut().for_each(|bank| bank.untell());
            (voice.told, voice.has_said_all) = Default::default();
        }
        let (mut words, mut has_grown) = (Vec::new(), false);
        if std::mem::take(&mut holdings.heard.has_news_of_producers) || is_afresh {
            let (now, sites) = (holdings.heard.inflows.presences(), holdings.heard.inflows.sites());
            has_grown = std::mem::replace(&mut holdings.heard.sites, sites) != sites;
            words.extend(voice.told.keys().filter(|it| !now.contains_key(it)).map(|it| (it.clone(), Presence::Ended)));
            words.extend(now.clone().into_iter().filter(|(name, word)| voice.told.get(name) != Some(word)));
            voice.told = now;
        }
        let is_over = holdings.heard.is_finished || voice.told.values().all(|word| *word == Presence::Ended);
        if (is_over && !voice.has_said_all) || is_afresh || (has_grown && !is_over) {
            holdings.stir_all();
        }
        voice.has_said_all = is_over;
        Round { cells: std::mem::take(&mut holdings.heard.stirred), words, is_afresh, is_last: is_over }
    }

    fn speak(&mut self, now: Time, out: &mut Vec<Emission>) {
        let mut round = self.voice.round.take().unwrap_or_else(|| self.begin_round());
        let mut message = Message { is_afresh: std::mem::take(&mut round.is_afresh), ..Message::default() };
        let (mut bytes, mut effort) = (0, 0);
        while bytes < FULL_BYTES
            && effort < EFFORT
            && let Some((measure, id)) = round.cells.pop_first()
        {
            let (report, own_effort) = self.holdings.report(measure, &id, round.is_last);
            (bytes, effort) = (bytes + report.as_ref().map_or(0, |it| it.len() + id.0.len()), effort + own_effort);
            message.items.extend(report.map(|report| (measure, id, report.into())));
        }
        if round.cells.is_empty() {
            message.words = round.words
        } else {
            self.voice.round = Some(round)
        }
        self.voice.quiet_until = now + SPACING;
        if message.items.is_empty() && message.words.is_empty() && !message.is_afresh && !self.has_notes() {
            return;
        }
        let voice = &mut self.voice;
        std::mem::take(&mut self.holdings.heard.notes).into_values().for_each(|notes| message.notes.absorb(notes));
        message.notes.seen = message.notes.seen.filter(|seen| has_seen_more(Some(*seen), voice.told_seen));
        voice.told_seen = seen_by_either(voice.told_seen, message.notes.seen);
        voice.told_misfits.extend(message.notes.misfits.keys().cloned());
        if let Some(times) = message.notes.partial {
            widen(&mut voice.told_partial, times);
        }
        if message.is_afresh {
            message.notes.partial = voice.told_partial;
        }
        message.notes.failure.clone_from(&self.holdings.heard.failure);
        (message.serial, voice.serial) = (Some(voice.serial), voice.serial.wrapping_add(1));
        out.push(Emission::Digest(codec::encode(&message)));
    }
}

impl Engine for Site {
    fn step(&mut self, moment: Moment, input: &Input, _: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        match input {
            Input::Tick if self.deadline(moment) > moment.time => return false,
            Input::Tick => self.speak(moment.time, out),
            Input::Resend => (self.voice.is_in_step, self.voice.round) = (false, None),
            _ if self.failure().is_some() => return false,
            Input::Allot(allotment) if self.holdings.heard.allotment.replace(*allotment) == Some(*allotment) => {
                return false;
            }
            Input::Allot(_) => self.holdings.stir_all(),
            _ if !self.holdings.take(input, moment.memory) => return false,
            _ if std::mem::take(&mut self.holdings.heard.has_forgotten) || self.failure().is_some() => {
                (self.voice.is_in_step, self.voice.round) = (false, None);
            }
            _ => {}
        }
        true
    }

    fn is_busy(&self) -> bool {
        self.voice.round.is_some() || (self.holdings.heard.is_finished && self.has_news())
    }

    fn deadline(&self, moment: Moment) -> Time {
        match () {
            () if self.is_busy() => moment.time,
            () if self.has_news() => self.voice.quiet_until,
            () => Time::NEVER,
        }
    }

    fn failure(&self) -> Option<&str> {
        self.holdings.heard.failure.as_deref()
    }

    fn bytes(&self) -> u64 {
        self.holdings.bytes()
    }

    fn snapshot(&self) -> Vec<u8> {
        self.holdings.snapshot(&self.voice)
    }
}
