//! Reads a connection's circuits. Each has at most one page in memory, and they take turns page by page.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use hourglass_provider::api::{Inbox, ProblemKind, request};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::lines::{Content, Destination, Line};
use crate::session::{Key, Subscription};
use crate::{Pattern, RETRY, Shared};

/// While this many bytes wait for a slow peer, further pages are dropped and read again later.
const QUEUED_BYTES: usize = 2 << 20;
/// How many dropped pages are read again at once. This many full pages fill the queue.
const READ_AGAIN_AT_ONCE: usize = 8;

pub(super) struct Cursors {
    shared: Arc<Shared>,
    destination: Arc<Destination>,
    cursors: HashMap<Key, Cursor>,
    reads: JoinSet<Fetched>,
    queue: VecDeque<Line>,
    queued_bytes: usize,
    /// The subscriptions whose pages were dropped. `is_reading_again` is set while some are being read again.
    deferred: VecDeque<Key>,
    is_reading_again: bool,
    /// The subscriptions whose last page has been returned.
    drained: Vec<Key>,
}

/// What one cursor reads.
struct Source {
    circuit: String,
    /// `None` for a bridge.
    filter: Option<Pattern>,
    end: Option<u64>,
}

struct Cursor {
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

impl Cursors {
    pub(super) fn new(shared: Arc<Shared>, destination: Arc<Destination>) -> Cursors {
        Cursors {
            shared,
            destination,
            cursors: HashMap::new(),
            reads: JoinSet::new(),
            queue: VecDeque::new(),
            queued_bytes: 0,
            deferred: VecDeque::new(),
            is_reading_again: false,
            drained: Vec::new(),
        }
    }

    pub(super) fn follow(&mut self, key: Key, subscription: &Subscription) {
        let Some(circuit) = subscription.circuit.clone() else { return };
        let source = Arc::new(Source { circuit, filter: subscription.filter.parse().ok(), end: subscription.end });
        self.cursors.insert(key, Cursor { source, after: None, is_on_last_page: false, read: None });
        self.read(key);
    }

    pub(super) fn leave(&mut self, key: Key) {
        if let Some(read) = self.cursors.remove(&key).and_then(|cursor| cursor.read) {
            read.abort();
        }
        self.deferred.retain(|other| *other != key);
        self.queue.retain(|line| line.subscription != key);
        self.queued_bytes = self.queue.iter().map(Line::weight).sum();
    }

    fn read(&mut self, key: Key) {
        if let Some(cursor) = self.cursors.get_mut(&key) {
            let read = fetch(self.shared.clone(), self.destination.clone(), key, cursor.source.clone(), cursor.after);
            cursor.read = Some(self.reads.spawn(read));
        }
    }

    /// `None` for a read that was aborted.
    pub(super) async fn fetched(&mut self) -> Option<Fetched> {
        match self.reads.join_next().await {
            Some(fetched) => fetched.ok(),
            None => std::future::pending().await,
        }
    }

    /// Returns the subscription, if its circuit turns out to be gone.
    pub(super) fn on_fetched(&mut self, fetched: Option<Fetched>) -> Option<Key> {
        self.is_reading_again = false;
        let Fetched { key, page } = fetched?;
        let cursor = self.cursors.get_mut(&key)?;
        match page {
            None => return Some(key),
            Some(_) if self.queued_bytes >= QUEUED_BYTES => self.deferred.push_back(key),
            Some((lines, is_last)) => {
                cursor.is_on_last_page = is_last;
                self.queued_bytes += lines.iter().map(Line::weight).sum::<usize>();
                self.queue.extend(lines);
            }
        }
        None
    }

    pub(super) fn next_line(&mut self) -> Option<Line> {
        let Some(line) = self.queue.pop_front() else {
            if !self.is_reading_again {
                let keys = Vec::from_iter(self.deferred.drain(..self.deferred.len().min(READ_AGAIN_AT_ONCE)));
                self.is_reading_again = !keys.is_empty();
                for key in keys {
                    self.read(key);
                }
            }
            return None;
        };
        self.queued_bytes -= line.weight();
        if matches!(line.content, Content::EndOfPage)
            && let Some(cursor) = self.cursors.get_mut(&line.subscription)
        {
            cursor.after = Some(line.offset);
            if cursor.is_on_last_page { self.drained.push(line.subscription) } else { self.read(line.subscription) }
        }
        Some(line)
    }

    pub(super) fn take_drained(&mut self, is_done: impl Fn(&Key) -> bool) -> Option<Key> {
        self.drained.pop_if(|key| is_done(key))
    }
}

async fn fetch(
    shared: Arc<Shared>,
    destination: Arc<Destination>,
    key: Key,
    source: Arc<Source>,
    mut after: Option<u64>,
) -> Fetched {
    let Source { circuit, filter, end } = &*source;
    loop {
        let read = request::Read { inbox: Inbox::Circuit(circuit.clone()), after, log: None, wait: end.is_none() };
        match shared.provider.ask(read).await {
            Ok(page) => {
                let is_last = page.last || end.is_some_and(|end| page.through >= end);
                return Fetched {
                    key,
                    page: Some((destination.lines(&shared, key, filter.as_ref(), page).await, is_last)),
                };
            }
            Err(problem) if problem.kind == ProblemKind::Unavailable => sleep(RETRY).await,
            // Another reader may have acknowledged these lines, so read from there. If the circuit itself is gone, that
            // read fails too.
            Err(problem) if problem.kind == ProblemKind::Gone && after.is_some() => after = None,
            _ => return Fetched { key, page: None },
        }
    }
}
