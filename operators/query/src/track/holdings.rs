//! What a site and the coordinator have in common: their banks, and taking input into them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use hourglass_model::operator::{Allotment, Input};
use hourglass_model::{codec, format_size};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::bank::{self, Bank};
use super::cell::Terms;
use super::inflows::Inflows;
use super::message::{CellId, Message};
use super::{SiteProgram, Span};
use crate::engine::{Notes, UNREADABLE};
use crate::program::floor;

pub(super) struct Holdings {
    pub(super) program: SiteProgram,
    /// For each input, the number of its first measure. A site has one input.
    firsts: Vec<usize>,
    pub(super) banks: Vec<Box<dyn Bank>>,
    pub(super) heard: Heard,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Heard {
    pub(super) inflows: Inflows,
    /// `None` at the coordinator. With it goes the number of sites at or below this one.
    pub(super) allotment: Option<Allotment>,
    pub(super) sites: usize,
    /// The latest slice that anything has come for, which is in the window.
    newest: Option<i64>,
    /// The cells that must be looked at, by measure, and whether the producers must.
    pub(super) stirred: BTreeSet<(usize, CellId)>,
    pub(super) has_news_of_producers: bool,
    /// A site below has started afresh. Not every summary can shrink by a report, so a parent must do the same.
    pub(super) has_forgotten: bool,
    /// By input.
    pub(super) notes: BTreeMap<u32, Notes>,
    pub(super) is_finished: bool,
    pub(super) failure: Option<String>,
}

impl Span {
    /// The window that has a slice in its last slide.
    fn window_at(self, slice: i64) -> Range<i64> {
        let end = floor(slice, self.slide) + self.slide;
        end - self.range..end
    }
}

fn terms<'a>(program: &'a SiteProgram, heard: &Heard, measure: usize) -> Terms<'a> {
    let Allotment { depth, levels, sites } = heard.allotment.unwrap_or(Allotment { depth: 0, levels: 0, sites: 0 });
    // Each level has an equal part of the drift for itself, beside the parts of those below it.
    let height = (f64::from(levels.saturating_sub(depth)) + 1.0) / f64::from(levels.max(1));
    let part = (heard.sites.max(1) as f64 / f64::from(sites.max(1))).min(1.0) / f64::from(program.addends);
    let rate = program.measures.get(measure).map_or(0.0, |it| it.rate() * it.share_of(part) * height.min(1.0));
    Terms { rate, levels, models: &program.models }
}

impl Holdings {
    /// Also gives what its owner saved with it. `None` if the snapshot cannot be read.
    pub(super) fn open<T: Default + DeserializeOwned>(
        program: SiteProgram,
        firsts: Vec<usize>,
        snapshot: Option<&[u8]>,
    ) -> Option<(Holdings, T)> {
        let (own, heard, saved): (T, Heard, Vec<Bytes>) =
            snapshot.map_or(Ok(Default::default()), codec::decode).ok()?;
        let banks = program.measures.iter().enumerate().map(|(at, it)| bank::open(it, saved.get(at).map(|it| &it[..])));
        Some((Holdings { banks: banks.collect::<Option<_>>()?, program, firsts, heard }, own))
    }

    pub(super) fn snapshot(&self, own: &impl Serialize) -> Vec<u8> {
        codec::encode(&(own, &self.heard, Vec::from_iter(self.banks.iter().map(|bank| bank.snapshot()))))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.banks.iter().map(|bank| bank.bytes()).sum()
    }

    pub(super) fn window(&self) -> Option<Range<i64>> {
        Some(self.program.span?.window_at(self.heard.newest?))
    }

    pub(super) fn stir_all(&mut self) {
        for (measure, bank) in self.banks.iter().enumerate() {
            self.heard.stirred.extend(bank.ids().into_iter().map(|id| (measure, id)));
        }
    }

    /// Also gives the effort.
    pub(super) fn report(&mut self, measure: usize, id: &CellId, is_last: bool) -> (Option<Vec<u8>>, u64) {
        let terms = terms(&self.program, &self.heard, measure);
        self.banks.get_mut(measure).map_or((None, 0), |bank| bank.report(id, terms, is_last))
    }

    /// Gives whether anything changed.
    pub(super) fn take(&mut self, input: &Input, memory: u64) -> bool {
        match input {
            Input::Finish => !std::mem::replace(&mut self.heard.is_finished, true),
            Input::Digest { flow, bytes } => {
                let outcome = Message::read(bytes).and_then(|message| self.take_message(*flow, message, memory));
                outcome.unwrap_or_else(|why| self.fail(why));
                true
            }
            _ => {
                let changed = self.heard.inflows.update(input);
                self.heard.has_news_of_producers |= changed;
                changed
            }
        }
    }

    pub(super) fn fail(&mut self, why: String) {
        self.banks.clear();
        self.heard.stirred.clear();
        self.heard.failure = Some(why);
    }

    fn take_message(&mut self, flow: u64, mut message: Message, memory: u64) -> Result<(), String> {
        if let Some(why) = message.notes.failure.take() {
            return Err(why);
        }
        let (has_changed, input) = self.heard.inflows.hear(flow, &mut message);
        self.heard.has_news_of_producers |= has_changed;
        let Some(input) = input else { return Ok(()) };
        self.heard.has_news_of_producers |= message.notes.partial.is_some();
        self.heard.notes.entry(input).or_default().absorb(message.notes);
        for (measure, bank) in self.banks.iter_mut().enumerate().filter(|_| message.is_afresh) {
            let changed = bank.forget(flow);
            self.heard.has_forgotten |= !changed.is_empty();
            self.heard.stirred.extend(changed.into_iter().map(|id| (measure, id)));
        }
        self.slide_to(message.items.iter().map(|(_, id, _)| id.1).max());
        let (first, start) = (self.firsts.get(input as usize).map_or(0, |it| *it), self.window().map(|it| it.start));
        for (measure, id, body) in message.items.into_iter().filter(|(_, id, _)| start.is_none_or(|it| id.1 >= it)) {
            let measure = measure.saturating_add(first);
            if self.bytes() + self.program.measures.get(measure).ok_or(UNREADABLE)?.bytes() > memory {
                let limit = format_size(memory);
                let mend = "widen the bound, group by fewer values, slide by more, or raise the limit";
                return Err(format!("the query's summaries outgrew --max-query-memory of {limit}; {mend}"));
            }
            let (terms, bank) = (terms(&self.program, &self.heard, measure), &mut self.banks[measure]);
            let is_stirred = match message.serial {
                Some(_) => bank.hear(&id, flow, &body, terms.models).map(|()| true).ok_or(UNREADABLE)?,
                None => bank.take(&id, &body.try_into().map_err(|_| UNREADABLE)?, terms) || terms.levels == 0,
            };
            self.heard.stirred.extend(is_stirred.then_some((measure, id)));
        }
        Ok(())
    }

    fn slide_to(&mut self, slice: Option<i64>) {
        let before = self.window();
        self.heard.newest = self.heard.newest.max(slice);
        if let Some(window) = self.window().filter(|window| Some(window) != before.as_ref()) {
            for (measure, bank) in self.banks.iter_mut().enumerate() {
                self.heard.stirred.extend(bank.drop_before(window.start).into_iter().map(|id| (measure, id)));
            }
        }
    }
}
