//! The summary of one group in one slice: the updates and reports that it has received, and when a site must report it.

use std::collections::BTreeMap;

use hourglass_model::codec;
use serde::{Deserialize, Serialize};

use super::Model;
use super::methods::Method;
use super::mirror::{Mirror, Report, ReportBody};
use super::updates::Updates;

/// The share of its slack that a site spends on compressing its own readings.
const OWN_PART: f64 = 0.15;
/// The share of the remaining slack that a reported summary may use. A model is chosen only if its error is within
/// `FITTING_PART` of that slack.
const SUMMARY_PART: f64 = 0.25;
const FITTING_PART: f64 = 0.6;
/// If less than this share of the slack is left, report at once, since the site would soon have to check again.
const LAST_PART: f64 = 0.1;
/// If there are fewer updates than the summary's size divided by this, they are sent raw without a pass over the
/// summary.
const FEW: usize = 64;
/// No summary takes more than this for an entry, so raw updates are dropped once they take more.
const ENTRY_BYTES: usize = 12;

/// The error and the models that one provider may use for a measure.
#[derive(Clone, Copy)]
pub(super) struct ErrorBudget<'a> {
    /// The slack that the provider may promise, for each unit of mass.
    pub(super) rate: f64,
    /// The number of levels of sites. It is zero at the coordinator, which reports to nobody.
    pub(super) levels: u8,
    pub(super) models: &'a [Model],
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Cell<O, S> {
    own: O,
    taken: u64,
    /// The cell's group has had a reading here, even if no reading counted.
    is_touched: bool,
    #[serde(rename = "has_told")]
    has_reported: bool,
    /// The mirrors of the sites below, by flow.
    below: BTreeMap<u64, Mirror<S>>,
    #[serde(rename = "told")]
    reported: Mirror<S>,
    /// An upper bound on the distance between the truth and the receiver's prediction, as of the last `settle`.
    gap: f64,
    /// The updates since the state was last sent, unless `is_raw_incomplete` says that some were dropped. `residue` is
    /// the distance between the truth and that state plus these updates.
    raw: Updates,
    #[serde(rename = "is_raw_short")]
    is_raw_incomplete: bool,
    residue: f64,
    /// How many summaries each model has recently saved from being sent.
    spared: [f32; 3],
}

impl<O: Default, S: Clone + Default> Cell<O, S> {
    pub(super) fn take<M: Method<Own = O, Summary = S>>(
        &mut self,
        method: &M,
        updates: &Updates,
        budget: ErrorBudget<'_>,
    ) {
        self.is_touched = true;
        self.is_raw_incomplete |= budget.levels == 0;
        for (key, weight) in updates.iter() {
            if method.take(&mut self.own, key, weight, OWN_PART * budget.rate) {
                self.taken += 1;
                if !self.is_raw_incomplete {
                    self.raw.push(key, weight);
                }
            }
        }
        if self.raw.bytes().len() > ENTRY_BYTES * method.size() {
            self.drop_raw();
        }
    }

    /// Whether the truth may have left the promised slack. It runs after all updates, and takes constant time.
    pub(super) fn has_drifted<M: Method<Own = O, Summary = S>>(&self, method: &M) -> bool {
        !self.has_reported || self.gap + method.moved(&self.own) > self.reported.slack
    }

    pub(super) fn receive<M>(&mut self, method: &M, flow: u64, report: &[u8], models: &[Model]) -> Option<()>
    where
        M: Method<Own = O, Summary = S>,
    {
        self.drop_raw();
        self.below.entry(flow).or_default().apply(method, codec::decode(report).ok()?, models)
    }

    /// Drops what a flow has reported, and returns whether there was anything.
    pub(super) fn forget(&mut self, flow: u64) -> bool {
        self.below.remove(&flow).is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.is_touched && self.below.is_empty()
    }

    /// The number of updates so far, here and at the sites below.
    pub(super) fn clock(&self) -> u64 {
        self.below.values().fold(self.taken, |sum, mirror| sum.saturating_add(mirror.clock()))
    }

    /// Call this when the receiver has lost everything that was reported to it.
    pub(super) fn reset_reported(&mut self) {
        self.reported = Default::default();
        self.has_reported = Default::default();
        self.drop_raw();
    }

    fn drop_raw(&mut self) {
        self.raw = Updates::default();
        self.is_raw_incomplete = true;
    }

    /// The summary of this site and all below it, and how far the truth may be from that summary.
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

    /// The report to send, if one is needed. With `is_last` no more input is expected, so whatever was held back is
    /// reported too, and no slack is kept for later.
    pub(super) fn report<M>(&mut self, method: &M, budget: ErrorBudget<'_>, is_last: bool) -> Option<Vec<u8>>
    where
        M: Method<Own = O, Summary = S>,
    {
        if self.is_empty() && !self.has_reported {
            return None;
        }
        let clock = self.clock();
        let slack = round_slack(method, budget.rate * method.own_mass(&self.own));
        let is_few = (1..=method.size() / FEW).contains(&self.raw.count());
        let mut report = if is_few && self.reported.model == Model::Static && self.may_send_raw(method, slack) {
            method.settle(&mut self.own, Some(&self.raw));
            Report(clock, Model::Static, slack, ReportBody::Raw(self.raw.condensed()))
        } else {
            method.settle(&mut self.own, None);
            let has_held_back = clock != self.reported.known_at || self.reported.slack > self.least_slack(method);
            if is_last && self.has_reported && !has_held_back && self.below.is_empty() {
                return None;
            }
            self.cheapest_report(method, budget, clock, is_last)?
        };
        if !matches!(report.3, ReportBody::None) {
            self.gap = self.residue;
            self.raw = Updates::default();
            self.is_raw_incomplete = !self.below.is_empty();
        }
        if is_last {
            report.2 = self.least_slack(method);
        }
        let bytes = codec::encode(&report);
        self.reported.apply(method, report, budget.models);
        self.has_reported = true;
        Some(bytes)
    }

    /// The smallest slack that is true right after the state was sent.
    fn least_slack<M: Method>(&self, method: &M) -> f64 {
        if method.is_whole() { self.residue.ceil() } else { self.residue }
    }

    fn may_send_raw<M: Method<Summary = S>>(&self, method: &M, slack: f64) -> bool {
        !self.is_raw_incomplete && self.residue <= FITTING_PART * slack && !self.reported.is_bloated(method)
    }

    /// The cheapest report that keeps the truth within the slack: none, a model, raw updates or a summary.
    fn cheapest_report<M>(
        &mut self,
        method: &M,
        budget: ErrorBudget<'_>,
        clock: u64,
        must_send_state: bool,
    ) -> Option<Report<M::Change>>
    where
        M: Method<Own = O, Summary = S>,
    {
        let (truth, inherited) = self.estimate(method);
        let allowance = budget.rate * method.mass(&truth);
        // The sites below may have promised more slack than their share, for now. Keep some room anyway, since this
        // site's promise must hold.
        let least_room = round_slack(method, allowance / f64::from(2 * u16::from(budget.levels.max(1))));
        let slack = round_slack(method, allowance).max(inherited + least_room);
        let room = slack - inherited;
        if !must_send_state {
            self.gap = inherited + method.distance(&truth, &self.reported.prediction(method));
            if self.has_reported
                && self.gap + LAST_PART * room <= self.reported.slack
                && self.reported.slack <= 1.04 * slack
            {
                return None;
            }
            let mut models = budget.models.to_vec();
            models.sort_by(|one, other| self.spared[*other as usize].total_cmp(&self.spared[*one as usize]));
            for model in models {
                let distance = method.distance(&truth, &self.reported.predict(method, model, clock));
                if distance <= FITTING_PART * room {
                    self.gap = inherited + distance;
                    self.spared[model as usize] += 1.0;
                    return Some(Report(clock, model, slack, ReportBody::None));
                }
            }
        }
        self.spared = self.spared.map(|spared| spared / 2.0);
        let known = self.reported.known(method);
        let change = || method.change(&known, &truth, SUMMARY_PART * room);
        let raw = self.raw.condensed();
        let summary = change();
        if self.may_send_raw(method, slack) && raw.bytes().len() <= codec::encode(&summary).len() {
            return Some(Report(clock, Model::Static, slack, ReportBody::Raw(raw)));
        }
        let sent = method.changed(known.clone(), change()).unwrap_or_default();
        self.residue = inherited + method.distance(&truth, &sent);
        Some(Report(clock, Model::Static, slack.max(self.least_slack(method)), ReportBody::Summary(summary)))
    }

    pub(super) fn bytes<M: Method<Own = O, Summary = S>>(&self, method: &M) -> u64 {
        let mirrors = self.below.values().chain([&self.reported]).map(|mirror| mirror.bytes(method));
        (size_of::<Self>() + self.raw.bytes().len()) as u64 + method.own_bytes(&self.own) + mirrors.sum::<u64>()
    }
}

/// Rounds a slack down to a few digits, so that it compresses well on a link.
fn round_slack<M: Method>(method: &M, slack: f64) -> f64 {
    let slack = f64::from_bits(slack.max(0.0).to_bits() >> 44 << 44);
    if method.is_whole() { slack.floor() } else { slack }
}
