//! The state that a site's reports add up to. The site and its receiver each keep a mirror, and apply the same reports
//! to it.
//!
//! A prediction is for a logical *clock*: the number of updates that the site had taken when it last reported. It uses
//! neither end's time of day, and only arithmetic that rounds alike on every machine, so both ends always hold the same
//! prediction.

use serde::{Deserialize, Serialize};

use super::Model;
use super::methods::Method;
use super::updates::Updates;

/// Velocity is measured over at least the clock divided by this. Over less, the summaries' own errors would drown it.
const LEAST_LAG: u64 = 6;
const MILESTONE_SPACING: u64 = 3;

#[derive(Serialize, Deserialize)]
pub(super) enum ReportBody<C> {
    /// The model accounts for all the updates so far.
    None,
    /// Every update since the state was last sent.
    Raw(Updates),
    Summary(C),
}

/// In order: the clock, the model, the slack and the body.
#[derive(Serialize, Deserialize)]
pub(super) struct Report<C>(pub(super) u64, pub(super) Model, pub(super) f64, pub(super) ReportBody<C>);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Mirror<S> {
    /// A summary with its clock, and the raw updates since.
    base: (u64, S),
    #[serde(rename = "loose")]
    raw_updates: Updates,
    /// The clock of the last report that carried updates or a summary.
    pub(super) known_at: u64,
    /// Up to two earlier bases, the later first.
    milestones: Vec<(u64, S)>,
    pub(super) model: Model,
    clock: u64,
    pub(super) slack: f64,
}

impl<S: Clone + Default> Mirror<S> {
    /// The summary as of `known_at`.
    pub(super) fn known<M: Method<Summary = S>>(&self, method: &M) -> S {
        let mut known = self.base.1.clone();
        method.add(&mut known, &self.raw_updates);
        known
    }

    pub(super) fn prediction<M: Method<Summary = S>>(&self, method: &M) -> S {
        self.predict(method, self.model, self.clock)
    }

    /// Extrapolates by a polynomial through the known summaries: a constant, a line from the empty summary at clock 0,
    /// or a parabola.
    pub(super) fn predict<M: Method<Summary = S>>(&self, method: &M, model: Model, clock: u64) -> S {
        let known = self.known(method);
        let nothing = S::default();
        if model == Model::Static || self.known_at == 0 {
            return known;
        }
        let mut nodes = vec![(self.known_at, &known)];
        for (at, summary) in self.milestones.iter().filter(|_| model == Model::Acceleration) {
            let later = nodes.last().map_or(0, |(later, _)| *later);
            if *at > 0 && later.saturating_sub(*at) > later / LEAST_LAG {
                nodes.push((*at, summary));
            }
        }
        nodes.push((0, &nothing));
        nodes.truncate(3);
        let mut prediction = S::default();
        for (at, summary) in nodes.iter().filter(|(at, _)| *at > 0) {
            let others = nodes.iter().filter(|(other, _)| other != at).map(|(other, _)| *other as f64);
            let factor = others.map(|other| (clock as f64 - other) / (*at as f64 - other)).product();
            method.combine(&mut prediction, summary, factor);
        }
        prediction
    }

    /// Applies a report, or returns `None` if it is invalid. `models` are those that the query may use.
    pub(super) fn apply<M>(&mut self, method: &M, report: Report<M::Change>, models: &[Model]) -> Option<()>
    where
        M: Method<Summary = S>,
    {
        let Report(clock, model, slack, body) = report;
        if !(0.0..f64::INFINITY).contains(&slack) {
            return None;
        }
        self.known_at = if matches!(body, ReportBody::None) { self.known_at } else { clock };
        let base = match body {
            ReportBody::None => None,
            ReportBody::Raw(updates) => {
                self.raw_updates.append(&updates);
                (self.raw_updates.count() >= method.size()).then(|| self.known(method))
            }
            ReportBody::Summary(change) => Some(method.changed(self.known(method), change)?),
        };
        if let Some(base) = base {
            let (at, former) = std::mem::replace(&mut self.base, (clock, base));
            let last = self.milestones.first().map_or(0, |(at, _)| *at);
            if models.contains(&Model::Acceleration) && at.saturating_sub(last) > last / MILESTONE_SPACING {
                self.milestones.insert(0, (at, former));
                self.milestones.truncate(2);
            }
            self.raw_updates = Updates::default();
        }
        self.clock = clock;
        self.model = model;
        self.slack = slack;
        Some(())
    }

    pub(super) fn clock(&self) -> u64 {
        self.clock
    }

    /// Whether raw updates have made the summary too large. Only sending a new summary shrinks it.
    pub(super) fn is_bloated<M: Method<Summary = S>>(&self, method: &M) -> bool {
        method.extent(&self.base.1).0 / 4 > method.size()
    }

    pub(super) fn bytes<M: Method<Summary = S>>(&self, method: &M) -> u64 {
        let summaries = self.milestones.iter().chain([&self.base]).map(|(_, summary)| method.extent(summary).1);
        (size_of::<Self>() + self.raw_updates.bytes().len()) as u64 + summaries.sum::<u64>()
    }
}
