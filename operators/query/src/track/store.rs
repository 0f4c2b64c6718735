//! The state that a site and the coordinator have in common: the cells of each measure, and applying input to them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use hourglass_model::operator::{Input, SitePosition};
use hourglass_model::{codec, format_size};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cell::ErrorBudget;
use super::cell_map::{self, CellMap};
use super::inflows::Inflows;
use super::message::{CellId, Message};
use super::{SiteProgram, Span};
use crate::engine::{Diagnostics, UNREADABLE};
use crate::program::floor;

pub(super) struct SummaryStore {
    pub(super) program: SiteProgram,
    /// For each input, the number of its first measure. A site has one input.
    firsts: Vec<usize>,
    pub(super) cell_maps: Vec<Box<dyn CellMap>>,
    pub(super) received: Received,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Received {
    pub(super) inflows: Inflows,
    /// `None` at the coordinator. `sites` is the number of sites at or below this one.
    #[serde(rename = "allotment")]
    pub(super) site_position: Option<SitePosition>,
    pub(super) sites: usize,
    /// The latest slice that has had any input. The window is the one that contains it.
    newest: Option<i64>,
    /// The cells that must be checked, by measure.
    #[serde(rename = "stirred")]
    pub(super) dirty: BTreeSet<(usize, CellId)>,
    #[serde(rename = "has_news_of_producers")]
    pub(super) has_presence_changes: bool,
    /// A site below has reset. Not every summary can shrink by a report, so this site must reset too.
    #[serde(rename = "has_forgotten")]
    pub(super) has_child_reset: bool,
    /// Keyed by the number of the query's input.
    #[serde(rename = "notes")]
    pub(super) diagnostics: BTreeMap<u32, Diagnostics>,
    pub(super) is_finished: bool,
    pub(super) failure: Option<String>,
}

impl Span {
    /// The window whose last slide contains `slice`.
    fn window_at(self, slice: i64) -> Range<i64> {
        let end = floor(slice, self.slide) + self.slide;
        end - self.range..end
    }
}

fn budget<'a>(program: &'a SiteProgram, received: &Received, measure: usize) -> ErrorBudget<'a> {
    let SitePosition { depth, levels, sites } =
        received.site_position.unwrap_or(SitePosition { depth: 0, levels: 0, sites: 0 });
    // Each level gets an equal share of the drift, on top of the shares of the levels below it.
    let height = (f64::from(levels.saturating_sub(depth)) + 1.0) / f64::from(levels.max(1));
    let part = (received.sites.max(1) as f64 / f64::from(sites.max(1))).min(1.0) / f64::from(program.addends);
    let rate = program.measures.get(measure).map_or(0.0, |it| it.rate() * it.share_of(part) * height.min(1.0));
    ErrorBudget { rate, levels, models: &program.models }
}

impl SummaryStore {
    /// Restores the store, and the owner's state that was saved with it. Returns `None` if the snapshot cannot be read.
    pub(super) fn open<T: Default + DeserializeOwned>(
        program: SiteProgram,
        firsts: Vec<usize>,
        snapshot: Option<&[u8]>,
    ) -> Option<(SummaryStore, T)> {
        let (own, received, saved): (T, Received, Vec<Bytes>) =
            snapshot.map_or(Ok(Default::default()), codec::decode).ok()?;
        let cell_maps =
            program.measures.iter().enumerate().map(|(at, it)| cell_map::open(it, saved.get(at).map(|it| &it[..])));
        Some((SummaryStore { cell_maps: cell_maps.collect::<Option<_>>()?, program, firsts, received }, own))
    }

    pub(super) fn snapshot(&self, own: &impl Serialize) -> Vec<u8> {
        codec::encode(&(own, &self.received, Vec::from_iter(self.cell_maps.iter().map(|cell_map| cell_map.snapshot()))))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.cell_maps.iter().map(|cell_map| cell_map.bytes()).sum()
    }

    pub(super) fn window(&self) -> Option<Range<i64>> {
        Some(self.program.span?.window_at(self.received.newest?))
    }

    pub(super) fn mark_all_dirty(&mut self) {
        for (measure, cell_map) in self.cell_maps.iter().enumerate() {
            self.received.dirty.extend(cell_map.ids().into_iter().map(|id| (measure, id)));
        }
    }

    /// Returns the cell's report, if one is needed, and the effort spent.
    pub(super) fn report(&mut self, measure: usize, id: &CellId, is_last: bool) -> (Option<Vec<u8>>, u64) {
        let budget = budget(&self.program, &self.received, measure);
        self.cell_maps.get_mut(measure).map_or((None, 0), |cell_map| cell_map.report(id, budget, is_last))
    }

    /// Returns whether anything changed.
    pub(super) fn take(&mut self, input: &Input, memory: u64) -> bool {
        match input {
            Input::Finish if self.received.is_finished => false,
            Input::Finish => {
                self.received.is_finished = true;
                true
            }
            Input::PartialResult { flow, bytes } => {
                let outcome = Message::read(bytes).and_then(|message| self.take_message(*flow, message, memory));
                outcome.unwrap_or_else(|why| self.fail(why));
                true
            }
            _ => {
                let changed = self.received.inflows.update(input);
                self.received.has_presence_changes |= changed;
                changed
            }
        }
    }

    pub(super) fn fail(&mut self, why: String) {
        self.cell_maps.clear();
        self.received.dirty.clear();
        self.received.failure = Some(why);
    }

    fn take_message(&mut self, flow: u64, mut message: Message, memory: u64) -> Result<(), String> {
        if let Some(why) = message.diagnostics.failure.take() {
            return Err(why);
        }
        let (has_changed, input) = self.received.inflows.receive(flow, &mut message);
        self.received.has_presence_changes |= has_changed;
        let Some(input) = input else { return Ok(()) };
        self.received.has_presence_changes |= message.diagnostics.partial.is_some();
        self.received.diagnostics.entry(input).or_default().absorb(message.diagnostics);
        for (measure, cell_map) in self.cell_maps.iter_mut().enumerate().filter(|_| message.is_reset) {
            let changed = cell_map.forget(flow);
            self.received.has_child_reset |= !changed.is_empty();
            self.received.dirty.extend(changed.into_iter().map(|id| (measure, id)));
        }
        self.slide_to(message.items.iter().map(|(_, id, _)| id.1).max());
        let first = self.firsts.get(input as usize).map_or(0, |it| *it);
        let start = self.window().map(|it| it.start);
        for (measure, id, body) in message.items.into_iter().filter(|(_, id, _)| start.is_none_or(|it| id.1 >= it)) {
            let measure = measure.saturating_add(first);
            if self.bytes() + self.program.measures.get(measure).ok_or(UNREADABLE)?.bytes() > memory {
                let limit = format_size(memory);
                let fix = "widen the bound, group by fewer values, slide by more, or raise the limit";
                return Err(format!("the query's summaries outgrew --max-query-memory of {limit}; {fix}"));
            }
            let budget = budget(&self.program, &self.received, measure);
            let cell_map = &mut self.cell_maps[measure];
            let is_dirty = match message.serial {
                Some(_) => cell_map.receive(&id, flow, &body, budget.models).map(|()| true).ok_or(UNREADABLE)?,
                None => cell_map.take(&id, &body.try_into().map_err(|_| UNREADABLE)?, budget) || budget.levels == 0,
            };
            if is_dirty {
                self.received.dirty.insert((measure, id));
            }
        }
        Ok(())
    }

    fn slide_to(&mut self, slice: Option<i64>) {
        let before = self.window();
        self.received.newest = self.received.newest.max(slice);
        if let Some(window) = self.window().filter(|window| Some(window) != before.as_ref()) {
            for (measure, cell_map) in self.cell_maps.iter_mut().enumerate() {
                self.received.dirty.extend(cell_map.drop_before(window.start).into_iter().map(|id| (measure, id)));
            }
        }
    }
}
