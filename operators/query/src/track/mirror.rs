//! What a site's reports come to. The site and its receiver each keep one, and put the same reports into it.
//!
//! A prediction is for a *clock*: how many updates the site had taken when it last reported. Neither end's time of day
//! comes into it, and only arithmetic that rounds alike on every machine, so both always hold the same one.

use serde::{Deserialize, Serialize};

use super::Model;
use super::methods::Method;
use super::updates::Updates;

/// Velocity is measured over at least this part of the clock. Over less, the summaries' own errors would drown it.
const LEAST_LAG: u64 = 6;
const MILESTONE_SPACING: u64 = 3;

#[derive(Serialize, Deserialize)]
pub(super) enum News<C> {
    /// The model accounts for all that has come.
    None,
    /// Every update since the last news.
    Raw(Updates),
    Summary(C),
}

/// The clock, the model, the slack and the news.
#[derive(Serialize, Deserialize)]
pub(super) struct Report<C>(pub(super) u64, pub(super) Model, pub(super) f64, pub(super) News<C>);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Mirror<S> {
    /// A summary with its clock, and the raw updates since.
    base: (u64, S),
    loose: Updates,
    /// The clock of the last news.
    pub(super) known_at: u64,
    /// Up to two earlier bases, the later first.
    milestones: Vec<(u64, S)>,
    pub(super) model: Model,
    clock: u64,
    pub(super) slack: f64,
}

impl<S: Clone + Default> Mirror<S> {
    /// The summary as of the last news.
    pub(super) fn known<M: Method<Summary = S>>(&self, method: &M) -> S {
        let mut known = self.base.1.clone();
        method.add(&mut known, &self.loose);
        known
    }

    pub(super) fn prediction<M: Method<Summary = S>>(&self, method: &M) -> S {
        self.predict(method, self.model, self.clock)
    }

    /// A polynomial through what is known: flat, or a line from nothing at the start, or a parabola.
    pub(super) fn predict<M: Method<Summary = S>>(&self, method: &M, model: Model, clock: u64) -> S {
        let (known, nothing) = (self.known(method), S::default());
        if model == Model::Static || self.known_at == 0 {
            return known;
        }
        let mut nodes = vec![(self.known_at, &known)];
        for (at, summary) in self.milestones.iter().filter(|_| model == Model::Acceleration) {
            let later = nodes.last().map_or(0, |(later, _)| *later);
            nodes.extend((*at > 0 && later.saturating_sub(*at) > later / LEAST_LAG).then_some((*at, summary)));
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

    /// `None` if the report makes no sense. `models` are those that the query may use.
    pub(super) fn apply<M>(&mut self, method: &M, report: Report<M::Change>, models: &[Model]) -> Option<()>
    where
        M: Method<Summary = S>,
    {
        let Report(clock, model, slack, news) = report;
        if !(0.0..f64::INFINITY).contains(&slack) {
            return None;
        }
        self.known_at = if matches!(news, News::None) { self.known_at } else { clock };
        let base = match news {
            News::None => None,
            News::Raw(updates) => {
                self.loose.append(&updates);
                (self.loose.count() >= method.size()).then(|| self.known(method))
            }
            News::Summary(change) => Some(method.changed(self.known(method), change)?),
        };
        if let Some(base) = base {
            let (at, former) = std::mem::replace(&mut self.base, (clock, base));
            let last = self.milestones.first().map_or(0, |(at, _)| *at);
            if models.contains(&Model::Acceleration) && at.saturating_sub(last) > last / MILESTONE_SPACING {
                self.milestones.insert(0, (at, former));
                self.milestones.truncate(2);
            }
            self.loose = Updates::default();
        }
        (self.clock, self.model, self.slack) = (clock, model, slack);
        Some(())
    }

    pub(super) fn clock(&self) -> u64 {
        self.clock
    }

    /// Raw updates add entries to some summaries, which only a new summary takes away.
    pub(super) fn is_bloated<M: Method<Summary = S>>(&self, method: &M) -> bool {
        method.extent(&self.base.1).0 / 4 > method.size()
    }

    pub(super) fn bytes<M: Method<Summary = S>>(&self, method: &M) -> u64 {
        let summaries = self.milestones.iter().chain([&self.base]).map(|(_, summary)| method.extent(summary).1);
        (size_of::<Self>() + self.loose.bytes().len()) as u64 + summaries.sum::<u64>()
    }
}
