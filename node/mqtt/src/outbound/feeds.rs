//! Reading a connection's circuits. Each has one page in hand at most, and they take turns by the page.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use hourglass_provider::api::{Answer, Inbox, ProblemKind, Request};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::lines::{Content, Line, Outlet};
use crate::session::{Key, Subscription};
use crate::{Pattern, RETRY, Shared};

/// While this much waits for a slow peer, a further page is let go and is read again later.
const QUEUED_BYTES: usize = 2 << 20;
/// As many full pages as fill the queue.
const READ_AGAIN_AT_ONCE: usize = 8;

pub(super) struct Feeds {
    shared: Arc<Shared>,
    outlet: Arc<Outlet>,
    feeds: HashMap<Key, Feed>,
    reads: JoinSet<Fetched>,
    queue: VecDeque<Line>,
    queued_bytes: usize,
    /// Those whose pages were let go, and whether some have just been asked for again.
    put_off: VecDeque<Key>,
    is_reading_again: bool,
    /// Those whose last page has been handed out.
    drained: Vec<Key>,
}

/// What a feed reads.
struct Source {
    circuit: String,
    /// A bridge has none.
    filter: Option<Pattern>,
    end: Option<u64>,
}

struct Feed {
    source: Arc<Source>,
    /// `None` before the first page, which begins where the circuit was last acknowledged.
    after: Option<u64>,
    is_on_last_page: bool,
    read: Option<AbortHandle>,
}

pub(crate) struct Fetched {
    key: Key,
    /// The lines, and whether they are the last. `None` if the circuit is gone.
    page: Option<(Vec<Line>, bool)>,
}

impl Feeds {
    pub(super) fn new(shared: Arc<Shared>, outlet: Arc<Outlet>) -> Feeds {
        let (feeds, reads, queue, put_off, drained) = Default::default();
        Feeds { shared, outlet, feeds, reads, queue, queued_bytes: 0, put_off, is_reading_again: false, drained }
    }

    pub(super) fn follow(&mut self, key: Key, subscription: &Subscription) {
        let Some(circuit) = subscription.circuit.clone() else { return };
        let source = Arc::new(Source { circuit, filter: subscription.filter.parse().ok(), end: subscription.end });
        self.feeds.insert(key, Feed { source, after: None, is_on_last_page: false, read: None });
        self.read(key);
    }

    pub(super) fn leave(&mut self, key: Key) {
        self.feeds.remove(&key).and_then(|feed| feed.read).inspect(|read| read.abort());
        self.put_off.retain(|other| *other != key);
        self.queue.retain(|line| line.subscription != key);
        self.queued_bytes = self.queue.iter().map(Line::weight).sum();
    }

    fn read(&mut self, key: Key) {
        if let Some(feed) = self.feeds.get_mut(&key) {
            let read = fetch(self.shared.clone(), self.outlet.clone(), key, feed.source.clone(), feed.after);
            feed.read = Some(self.reads.spawn(read));
        }
    }

    /// `None` for a read that was called off.
    pub(super) async fn fetched(&mut self) -> Option<Fetched> {
        match self.reads.join_next().await {
            Some(fetched) => fetched.ok(),
            None => std::future::pending().await,
        }
    }

    /// Gives a subscription whose circuit is gone.
    pub(super) fn on_fetched(&mut self, fetched: Option<Fetched>) -> Option<Key> {
        self.is_reading_again = false;
        let Fetched { key, page } = fetched?;
        let feed = self.feeds.get_mut(&key)?;
        match page {
            None => return Some(key),
            Some(_) if self.queued_bytes >= QUEUED_BYTES => self.put_off.push_back(key),
            Some((lines, is_last)) => {
                feed.is_on_last_page = is_last;
                self.queued_bytes += lines.iter().map(Line::weight).sum::<usize>();
                self.queue.extend(lines);
            }
        }
        None
    }

    pub(super) fn next_line(&mut self) -> Option<Line> {
        let Some(line) = self.queue.pop_front() else {
            if !self.is_reading_again {
                let keys = Vec::from_iter(self.put_off.drain(..self.put_off.len().min(READ_AGAIN_AT_ONCE)));
                self.is_reading_again = !keys.is_empty();
                keys.into_iter().for_each(|key| self.read(key));
            }
            return None;
        };
        self.queued_bytes -= line.weight();
        if matches!(line.content, Content::EndOfPage)
            && let Some(feed) = self.feeds.get_mut(&line.subscription)
        {
            feed.after = Some(line.offset);
            if feed.is_on_last_page { self.drained.push(line.subscription) } else { self.read(line.subscription) }
        }
        Some(line)
    }

    pub(super) fn take_drained(&mut self, is_done: impl Fn(&Key) -> bool) -> Option<Key> {
        self.drained.pop_if(|key| is_done(key))
    }
}

async fn fetch(
    shared: Arc<Shared>,
    outlet: Arc<Outlet>,
    key: Key,
    source: Arc<Source>,
    mut after: Option<u64>,
) -> Fetched {
    let Source { circuit, filter, end } = &*source;
    loop {
        let read = Request::Read { inbox: Inbox::Circuit(circuit.clone()), after, log: None, wait: end.is_none() };
        match shared.provider.ask(read).await {
            Ok(Answer::Page(page)) => {
                let is_last = page.last || end.is_some_and(|end| page.through >= end);
                return Fetched { key, page: Some((outlet.lines(&shared, key, filter.as_ref(), page).await, is_last)) };
            }
            Err(problem) if problem.kind == ProblemKind::Unavailable => sleep(RETRY).await,
            // Someone else has acknowledged these lines, or else the next answer is the same.
            Err(problem) if problem.kind == ProblemKind::Gone && after.is_some() => after = None,
            _ => return Fetched { key, page: None },
        }
    }
}
