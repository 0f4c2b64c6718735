//! What a node knows of every provider: who is in reach, how much waits there, and what was lost.
//!
//! Each provider sends a [`Summary`] of itself to its cores when that has changed, and a core passes its edges'
//! summaries on to the other cores. A summary says how fast a backlog would grow, so it stays useful during an outage,
//! and a provider whose readings come steadily has nothing to send.

mod growth;
mod last_heard;
mod reporter;
mod summary;
mod views;

use hourglass_model::ProviderName;
use hourglass_model::codec::Corrupt;
use hourglass_model::time::{Now, Time};
use hourglass_registry::Core;
use hourglass_services::layer::ServiceLayer;
use hourglass_storage::Storage;

use self::last_heard::LastHeard;
pub(crate) use self::last_heard::News;
use self::reporter::Reporter;
use self::summary::Summary;
pub(crate) use self::views::FleetViews;
use crate::api::StatusView;
use crate::peers::{Peer, Peers};
use crate::settings::Role;
use crate::wire::Control;

pub(crate) struct Fleet {
    reporter: Reporter,
    last_heard: LastHeard,
}

impl Fleet {
    pub(crate) fn load(storage: &Storage, now: Now) -> Result<Fleet, Corrupt> {
        Ok(Fleet { reporter: Reporter::new(now.time), last_heard: LastHeard::load(storage, now)? })
    }

    pub(crate) fn deadline(&self, layer: &ServiceLayer) -> Time {
        self.reporter.deadline(layer)
    }

    /// Call in each turn. Returns whether to call [`report`](Self::report).
    pub(crate) fn measure(&mut self, layer: &ServiceLayer, peers: &Peers, now: Time) -> bool {
        self.reporter.measure(layer, now) && peers.all().any(takes_summaries)
    }

    /// Sends this provider's summary to its cores, if they lack it.
    pub(crate) fn report(&mut self, status: &StatusView, layer: &ServiceLayer, peers: &mut Peers, now: Time) {
        if let Some(summary) = self.reporter.take_if_changed(status, layer, now) {
            tell_cores(peers, &News::fresh(status.name.clone(), summary));
        }
    }

    /// Has the summary sent in this turn, whether or not it has changed.
    pub(crate) fn report_soon(&mut self) {
        self.reporter.send_again();
    }

    /// A core that has just linked gets this provider's summary, and those of the edges whose home this is.
    pub(crate) fn on_link_up(
        &mut self,
        peer: &Peer,
        is_own_edge: impl Fn(&ProviderName) -> bool,
        peers: &mut Peers,
        now: Time,
    ) {
        if takes_summaries(peer) {
            self.report_soon();
            for news in self.last_heard.all_news(now).filter(|news| is_own_edge(&news.provider)) {
                peers.send(&peer.name, Control::Summary(Box::new(news)));
            }
        }
    }

    pub(crate) fn on_link_down(&mut self, peer: &Peer, peers: &mut Peers, storage: &mut Storage, now: Now) {
        let last_received = peers.last_received(peer.key).expect("a link that has closed is remembered");
        let news = self.last_heard.note_silence(&peer.name, last_received, storage, now);
        if let Some(news) = news.filter(|_| peer.role == Role::Edge) {
            tell_cores(peers, &news);
        }
    }

    /// An edge may speak only of itself. Only an edge's home may say that it is silent, since its old home may notice
    /// the end of their link after it has moved.
    pub(crate) fn on_news(
        &mut self,
        from: &Peer,
        news: News,
        registry: &Core,
        peers: &mut Peers,
        storage: &mut Storage,
        now: Now,
    ) {
        let news = if news.provider == from.name {
            News::fresh(news.provider, news.summary)
        } else {
            let has_other_home = registry.home_of(&news.provider).is_some_and(|home| *home != from.name);
            let is_stale = peers.get(&news.provider).is_some() || (news.silence.is_some() && has_other_home);
            if from.role == Role::Edge || is_stale {
                return;
            }
            news
        };
        let news = News { summary: news.summary.bounded(), ..news };
        if from.role == Role::Edge {
            tell_cores(peers, &news);
        }
        self.last_heard.insert(news, storage, now);
    }

    /// Saves what was last heard from the providers that are still in reach, since they may not be after a restart.
    pub(crate) fn on_stopping(&mut self, storage: &mut Storage, now: Now) {
        self.last_heard.note_silence_of_all(storage, now);
    }

    pub(crate) fn has_unseen_losses(&self, provider: &ProviderName) -> bool {
        self.last_heard.get(provider).is_some_and(|heard| heard.summary().unseen_losses > 0)
    }

    pub(crate) fn forget(&mut self, provider: &ProviderName, storage: &mut Storage) {
        self.last_heard.remove(provider, storage);
    }

    fn own_summary(&self, status: &StatusView, layer: &ServiceLayer) -> Summary {
        self.reporter.summary(status, layer)
    }
}

fn takes_summaries(peer: &Peer) -> bool {
    peer.role == Role::Core && peer.knows_summaries
}

fn tell_cores(peers: &mut Peers, news: &News) {
    peers.broadcast(|peer| takes_summaries(peer).then(|| Control::Summary(Box::new(news.clone()))));
}
