//! The latest summary of each other provider. That of a provider which has fallen silent is kept on disk too.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::codec::Corrupt;
use hourglass_model::time::{Now, Time};
use hourglass_model::{ProviderName, Timestamp};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use super::growth::TOLERANCE;
use super::summary::Summary;
use crate::api::WaitingView;

/// A summary on its way to a core.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct News {
    pub(crate) provider: ProviderName,
    pub(super) summary: Summary,
    /// How long ago the summary was made.
    pub(super) age: Duration,
    /// How long ago the provider was last heard, if its link has been lost.
    pub(super) silence: Option<Duration>,
}

impl News {
    pub(super) fn fresh(provider: ProviderName, summary: Summary) -> News {
        News { provider, summary, age: Duration::ZERO, silence: None }
    }
}

#[derive(Default)]
pub(super) struct LastHeard(BTreeMap<ProviderName, Heard>);

pub(super) struct Heard {
    summary: Summary,
    made: Time,
    silent_since: Option<Time>,
}

/// Has the wall time, so that the time for which this node was down counts towards the outage.
#[derive(Serialize, Deserialize)]
struct Record {
    news: News,
    saved: Timestamp,
}

impl LastHeard {
    pub(super) fn load(storage: &Storage, now: Now) -> Result<LastHeard, Corrupt> {
        let mut last_heard = LastHeard::default();
        for Record { news, saved } in Table::LastHeard.all(storage)? {
            last_heard.0.insert(news.provider.clone(), Heard::of(news, now.time_at(saved).min(now.time)));
        }
        Ok(last_heard)
    }

    pub(super) fn get(&self, provider: &ProviderName) -> Option<&Heard> {
        self.0.get(provider)
    }

    pub(super) fn insert(&mut self, news: News, storage: &mut Storage, now: Now) {
        let provider = news.provider.clone();
        let heard = Heard::of(news, now.time);
        let known = self.0.get(&provider);
        if heard.silent_since.is_some() {
            heard.save(&provider, storage, now);
        } else if known.is_some_and(|known| known.silent_since.is_some()) {
            Table::LastHeard.delete(storage, provider.as_str());
        }
        self.0.insert(provider, heard);
    }

    /// Marks the provider as silent, and returns the news to forward, if it has ever sent a summary.
    pub(super) fn note_silence(
        &mut self,
        provider: &ProviderName,
        since: Time,
        storage: &mut Storage,
        now: Now,
    ) -> Option<News> {
        let heard = self.0.get_mut(provider).filter(|heard| heard.made <= since)?;
        // A link that ended before a summary came over it says nothing of whether the backlog has drained.
        heard.silent_since.get_or_insert(since);
        heard.save(provider, storage, now);
        Some(heard.news(provider, now.time))
    }

    pub(super) fn note_silence_of_all(&mut self, storage: &mut Storage, now: Now) {
        for (provider, heard) in self.0.iter_mut().filter(|(_, heard)| heard.silent_since.is_none()) {
            heard.silent_since = Some(now.time);
            heard.save(provider, storage, now);
        }
    }

    pub(super) fn remove(&mut self, provider: &ProviderName, storage: &mut Storage) {
        if self.0.remove(provider).is_some() {
            Table::LastHeard.delete(storage, provider.as_str());
        }
    }

    pub(super) fn all_news(&self, now: Time) -> impl Iterator<Item = News> {
        self.0.iter().map(move |(provider, heard)| heard.news(provider, now))
    }
}

impl Heard {
    pub(super) fn of(news: News, now: Time) -> Heard {
        Heard { summary: news.summary, made: now - news.age, silent_since: news.silence.map(|silence| now - silence) }
    }

    fn news(&self, provider: &ProviderName, now: Time) -> News {
        let summary = self.summary.clone();
        News { provider: provider.clone(), summary, age: now.since(self.made), silence: self.silence(now) }
    }

    fn save(&self, provider: &ProviderName, storage: &mut Storage, now: Now) {
        let record = Record { news: self.news(provider, now.time), saved: now.wall };
        Table::LastHeard.put(storage, provider.as_str(), &record);
    }

    pub(super) fn summary(&self) -> &Summary {
        &self.summary
    }

    pub(super) fn silence(&self, now: Time) -> Option<Duration> {
        self.silent_since.map(|since| now.since(since))
    }

    /// The backlog as it was reported, with an estimate of what has come since if the provider is away.
    pub(super) fn waiting(&self, is_away: bool, now: Time) -> WaitingView {
        let Summary { backlog, backlog_age, is_draining, growth, .. } = self.summary;
        let backlog_age = (backlog > 0).then(|| backlog_age.saturating_add(now.since(self.made)));
        if !is_away {
            let oldest_s = backlog_age.map(|age| age.as_secs());
            return WaitingView { low: backlog, high: Some(backlog), is_estimate: false, oldest_s };
        }
        let margin = (backlog as f64 * TOLERANCE) as u64;
        let least_left = if is_draining { 0 } else { backlog - margin };
        let added = self.silence(now).zip(growth).map(|(silence, growth)| growth.after(silence));
        let low = least_left.saturating_add(added.map_or(0, |(low, _)| low));
        WaitingView {
            low,
            high: added.map(|(_, high)| high.saturating_add(backlog).saturating_add(margin)),
            is_estimate: true,
            oldest_s: backlog_age.or(self.silence(now)).filter(|_| low > 0).map(|age| age.as_secs()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{name, storage};

    fn at(running_s: i64, wall_s: i64) -> Now {
        let wall = Timestamp::from_micros(wall_s * 1_000_000);
        Now { time: Time::from_micros(running_s * 1_000_000), wall, wall_suspect: false, network_wall: None }
    }

    fn news(backlog: u64) -> News {
        News::fresh(name("amb"), Summary { backlog, ..Summary::default() })
    }

    #[test]
    fn a_silence_outlasts_a_restart_and_counts_the_time_between() {
        let mut storage = storage();
        let mut last_heard = LastHeard::default();
        last_heard.insert(news(100), &mut storage, at(1, 1001));
        last_heard.note_silence(&name("amb"), at(5, 0).time, &mut storage, at(10, 1010));

        let now = at(10, 1070);
        let mut last_heard = LastHeard::load(&storage, now).unwrap();
        let heard = last_heard.get(&name("amb")).unwrap();
        assert_eq!(heard.silence(now.time), Some(Duration::from_secs(65)));
        let waiting = heard.waiting(true, now.time);
        assert_eq!((waiting.low, waiting.high, waiting.oldest_s), (90, None, Some(69)));

        last_heard.insert(news(0), &mut storage, now);
        assert!(LastHeard::load(&storage, now).unwrap().get(&name("amb")).is_none());
    }
}
