//! One summary of one group and slice: what has come into it, and deciding what a site must say of it.

use std::collections::BTreeMap;

use hourglass_model::codec;
use serde::{Deserialize, Serialize};

use super::Model;
use super::methods::Method;
use super::mirror::{Mirror, News, Report};
use super::updates::Updates;

/// Of its slack, a site spends this much on keeping its own readings small.
const OWN_PART: f64 = 0.15;
/// Of the room that is left, a summary may take this much, and a prediction is worth making if it takes this much.
const SUMMARY_PART: f64 = 0.25;
const FITTING_PART: f64 = 0.6;
/// With less room left than this, it would soon have to look again.
const LAST_PART: f64 = 0.1;
/// Updates that are fewer than the summary's entries over this are sent without a pass over it.
const FEW: usize = 64;
/// No summary takes more than this for an entry, so raw updates that do are dropped.
const ENTRY_BYTES: usize = 12;

/// What a provider may do with a measure.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    /// The slack that it may promise, for each unit of mass.
    pub(super) rate: f64,
    /// How many levels of sites there are, or none at the coordinator, which reports to nobody.
    pub(super) levels: u8,
    pub(super) models: &'a [Model],
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Cell<O, S> {
    own: O,
    taken: u64,
    /// Its group has had a reading here, even if none counted.
    is_touched: bool,
    has_told: bool,
    /// By flow.
    below: BTreeMap<u64, Mirror<S>>,
    told: Mirror<S>,
    /// At most how far the truth was from what is told, when its own readings were last settled.
    gap: f64,
    /// The updates since the last news, unless `is_raw_short`, and how far the truth is from that news with them.
    raw: Updates,
    is_raw_short: bool,
    residue: f64,
    /// How many summaries each model has spared lately.
    spared: [f32; 3],
}

impl<O: Default, S: Clone + Default> Cell<O, S> {
    pub(super) fn take<M: Method<Own = O, Summary = S>>(&mut self, method: &M, updates: &Updates, terms: Terms<'_>) {
        self.is_touched = true;
        self.is_raw_short |= terms.levels == 0;
        for (key, weight) in updates.iter() {
            if method.take(&mut self.own, key, weight, OWN_PART * terms.rate) {
                self.taken += 1;
                if !self.is_raw_short {
                    self.raw.push(key, weight);
                }
            }
        }
        if self.raw.bytes().len() > ENTRY_BYTES * method.size() {
            self.drop_raw();
        }
    }

    /// The check that follows updates. It takes constant time.
    pub(super) fn has_drifted<M: Method<Own = O, Summary = S>>(&self, method: &M) -> bool {
        !self.has_told || self.gap + method.moved(&self.own) > self.told.slack
    }

    pub(super) fn hear<M>(&mut self, method: &M, flow: u64, report: &[u8], models: &[Model]) -> Option<()>
    where
        M: Method<Own = O, Summary = S>,
    {
        self.drop_raw();
        self.below.entry(flow).or_default().apply(method, codec::decode(report).ok()?, models)
    }

    /// Gives whether the flow had said anything.
    pub(super) fn forget(&mut self, flow: u64) -> bool {
        self.below.remove(&flow).is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.is_touched && self.below.is_empty()
    }

    /// How many updates there have been, here and below.
    pub(super) fn clock(&self) -> u64 {
        self.below.values().fold(self.taken, |sum, mirror| sum.saturating_add(mirror.clock()))
    }

    /// Its receiver has forgotten all that it was told.
    pub(super) fn untell(&mut self) {
        (self.told, self.has_told) = Default::default();
        self.drop_raw();
    }

    fn drop_raw(&mut self) {
        (self.raw, self.is_raw_short) = (Updates::default(), true);
    }

    /// All that lies below, and how far the truth may be from that.
    pub(super) fn estimate<M: Method<Own = O, Summary = S>>(&self, method: &M) -> (S, f64) {
        let (mut summary, mut slack) = method.summarise(&self.own);
        for mirror in self.below.values() {
            method.combine(&mut summary, &mirror.prediction(method), 1.0);
            slack += mirror.slack;
        }
        (summary, slack)
    }

    pub(super) fn sources(&self) -> usize {
        1 + self.below.len()
    }

    /// What must be said, if anything. Where `is_last`, no more is expected, so whatever was held back is said too,
    /// and no slack is kept for later.
    pub(super) fn report<M>(&mut self, method: &M, terms: Terms<'_>, is_last: bool) -> Option<Vec<u8>>
    where
        M: Method<Own = O, Summary = S>,
    {
        if self.is_empty() && !self.has_told {
            return None;
        }
        let (clock, slack) = (self.clock(), neat(method, terms.rate * method.own_mass(&self.own)));
        let is_few = (1..=method.size() / FEW).contains(&self.raw.count());
        let mut report = if is_few && self.told.model == Model::Static && self.may_send_raw(method, slack) {
            method.settle(&mut self.own, Some(&self.raw));
            Report(clock, Model::Static, slack, News::Raw(self.raw.condensed()))
        } else {
            method.settle(&mut self.own, None);
            let has_held_back = clock != self.told.known_at || self.told.slack > self.least_slack(method);
            if is_last && self.has_told && !has_held_back && self.below.is_empty() {
                return None;
            }
            self.consider(method, terms, clock, is_last)?
        };
        if !matches!(report.3, News::None) {
            (self.gap, self.raw, self.is_raw_short) = (self.residue, Updates::default(), !self.below.is_empty());
        }
        if is_last {
            report.2 = self.least_slack(method);
        }
        let bytes = codec::encode(&report);
        self.told.apply(method, report, terms.models);
        self.has_told = true;
        Some(bytes)
    }

    /// What holds just after news.
    fn least_slack<M: Method>(&self, method: &M) -> f64 {
        if method.is_whole() { self.residue.ceil() } else { self.residue }
    }

    fn may_send_raw<M: Method<Summary = S>>(&self, method: &M, slack: f64) -> bool {
        !self.is_raw_short && self.residue <= FITTING_PART * slack && !self.told.is_bloated(method)
    }

    /// The cheapest report that keeps the truth within the slack: none, a model, raw updates or a summary.
    fn consider<M>(&mut self, method: &M, terms: Terms<'_>, clock: u64, wants_news: bool) -> Option<Report<M::Change>>
    where
        M: Method<Own = O, Summary = S>,
    {
        let (truth, inherited) = self.estimate(method);
        let allowance = terms.rate * method.mass(&truth);
        // Those below may have promised less than they should, for now. A promise that can be kept matters more.
        let least_room = neat(method, allowance / f64::from(2 * u16::from(terms.levels.max(1))));
        let slack = neat(method, allowance).max(inherited + least_room);
        let room = slack - inherited;
        if !wants_news {
            self.gap = inherited + method.distance(&truth, &self.told.prediction(method));
            if self.has_told && self.gap + LAST_PART * room <= self.told.slack && self.told.slack <= 1.04 * slack {
                return None;
            }
            let mut models = terms.models.to_vec();
            models.sort_by(|one, other| self.spared[*other as usize].total_cmp(&self.spared[*one as usize]));
            for model in models {
                let distance = method.distance(&truth, &self.told.predict(method, model, clock));
                if distance <= FITTING_PART * room {
                    self.gap = inherited + distance;
                    self.spared[model as usize] += 1.0;
                    return Some(Report(clock, model, slack, News::None));
                }
            }
        }
        self.spared = self.spared.map(|spared| spared / 2.0);
        let known = self.told.known(method);
        let change = || method.change(&known, &truth, SUMMARY_PART * room);
        let (raw, summary) = (self.raw.condensed(), change());
        if self.may_send_raw(method, slack) && raw.bytes().len() <= codec::encode(&summary).len() {
            return Some(Report(clock, Model::Static, slack, News::Raw(raw)));
        }
        let sent = method.changed(known.clone(), change()).unwrap_or_default();
        self.residue = inherited + method.distance(&truth, &sent);
        Some(Report(clock, Model::Static, slack.max(self.least_slack(method)), News::Summary(summary)))
    }

    pub(super) fn bytes<M: Method<Own = O, Summary = S>>(&self, method: &M) -> u64 {
        let mirrors = self.below.values().chain([&self.told]).map(|mirror| mirror.bytes(method));
        (size_of::<Self>() + self.raw.bytes().len()) as u64 + method.own_bytes(&self.own) + mirrors.sum::<u64>()
    }
}

/// A slack, rounded down to few digits so that it takes little on a link.
fn neat<M: Method>(method: &M, slack: f64) -> f64 {
    let slack = f64::from_bits(slack.max(0.0).to_bits() >> 44 << 44);
    if method.is_whole() { slack.floor() } else { slack }
}
