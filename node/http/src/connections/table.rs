//! What each API connection holds, how long the node has been waiting for its client, and which connections to close
//! when a resource runs short. It is told the time, and does no IO.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

/// A client counts as stalled when it has kept the node waiting this long.
const STALL: Duration = Duration::from_secs(1);
/// Replaces `STALL` just after stalled connections were closed, since the listen backlog may be full of more.
const STALL_IN_A_FLOOD: Duration = Duration::from_millis(100);
/// Replaces `STALL` where a shortage only sends uploads to disk, or where one upload holds all that there is.
const LONG_STALL: Duration = Duration::from_secs(3);
/// Each byte makes up for this much waiting, so a client that moves under 100 bytes a second falls behind.
const CREDIT_PER_BYTE: Duration = Duration::from_millis(10);
/// After a search that finds nothing to close, the next one waits this long.
pub(super) const SEARCH_PAUSE: Duration = Duration::from_millis(25);
/// One search closes up to this fraction of the connections, so that a flood does not cost a search for each.
const BATCH_DIVISOR: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Connections,
    /// Connections with an open read that follows its circuit.
    Streams,
    /// Bytes of memory for socket reads and for answers that are being written.
    Buffers,
    /// Bytes of memory for bodies that are arriving.
    Bodies,
    SpoolFiles,
    SpoolBytes,
    /// The right to hold a whole body in memory because the disk has no room for it.
    Overflow,
}

pub(super) const RESOURCES: usize = Resource::Overflow as usize + 1;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Client {
    pub(super) address: IpAddr,
    /// The name of the token in its latest request.
    pub(super) token: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// Waiting for a TLS handshake or for the head of a request.
    Idle,
    Receiving,
    /// An upload that waits for room.
    Queued,
    /// The client is waiting for the node.
    Working,
}

pub(super) struct Table {
    limits: [u64; RESOURCES],
    used: [u64; RESOURCES],
    entries: HashMap<u64, Entry>,
    next_id: u64,
    next_search: [Option<Instant>; RESOURCES],
    last_closed: [Option<Instant>; RESOURCES],
    closed_count: u64,
}

pub(super) struct Entry {
    pub(super) client: Client,
    activity: Activity,
    is_write_blocked: bool,
    /// When the client last kept up.
    since: Instant,
    held: [u64; RESOURCES],
    /// The circuit or operator input that its open read follows.
    source: Option<String>,
    is_closing: bool,
    waker: Option<Waker>,
}

impl Table {
    pub(super) fn new(limits: [u64; RESOURCES]) -> Table {
        Table {
            limits,
            used: [0; RESOURCES],
            entries: HashMap::new(),
            next_id: 0,
            next_search: [None; RESOURCES],
            last_closed: [None; RESOURCES],
            closed_count: 0,
        }
    }

    pub(super) fn insert(&mut self, address: IpAddr, now: Instant) -> u64 {
        self.next_id += 1;
        let entry = Entry {
            client: Client { address, token: None },
            activity: Activity::Idle,
            is_write_blocked: false,
            since: now,
            held: [0; RESOURCES],
            source: None,
            is_closing: false,
            waker: None,
        };
        self.entries.insert(self.next_id, entry);
        self.next_id
    }

    pub(super) fn remove(&mut self, id: u64) {
        let entry = self.entries.remove(&id).expect("a connection is removed once");
        assert_eq!(entry.held, [0; RESOURCES], "a connection gives back all that it held");
    }

    pub(super) fn entry(&mut self, id: u64) -> &mut Entry {
        self.entries.get_mut(&id).expect("an entry lives as long as its connection")
    }

    pub(super) fn used(&self, resource: Resource) -> u64 {
        self.used[resource as usize]
    }

    pub(super) fn limit(&self, resource: Resource) -> u64 {
        self.limits[resource as usize]
    }

    pub(super) fn closed_count(&self) -> u64 {
        self.closed_count
    }

    pub(super) fn has_room(&self, resource: Resource, amount: u64) -> bool {
        self.used(resource) + amount <= self.limit(resource)
    }

    /// Takes the amount even if that goes over the limit.
    pub(super) fn take(&mut self, id: u64, resource: Resource, amount: u64) {
        self.entry(id).held[resource as usize] += amount;
        self.used[resource as usize] += amount;
    }

    pub(super) fn give_back(&mut self, id: u64, resource: Resource, amount: u64) {
        self.entry(id).held[resource as usize] -= amount;
        self.used[resource as usize] -= amount;
    }

    pub(super) fn largest_holder(&self, resource: Resource) -> Option<(Client, u64)> {
        let largest = self.by_client(resource).into_iter().max_by_key(|(_, held)| *held);
        largest.map(|(client, held)| (client.clone(), held))
    }

    fn holders(&self, resource: Resource) -> impl Iterator<Item = (u64, &Entry)> {
        let holds = move |entry: &Entry| entry.held[resource as usize] > 0 && !entry.is_closing;
        self.entries.iter().filter(move |(_, entry)| holds(entry)).map(|(id, entry)| (*id, entry))
    }

    fn by_client(&self, resource: Resource) -> HashMap<&Client, u64> {
        let mut totals = HashMap::new();
        for (_, entry) in self.holders(resource) {
            *totals.entry(&entry.client).or_default() += entry.held[resource as usize];
        }
        totals
    }

    /// Marks stalled holders of a resource for closing, unless enough are closing already to make room for `wanted`.
    ///
    /// They are ranked by how long they have stalled, times how much their client holds. `short_for` is how long the
    /// caller has waited: after a while, a client that holds over half loses connections even if they are moving.
    pub(super) fn close_stalled(&mut self, resource: Resource, wanted: u64, short_for: Duration, now: Instant) {
        let index = resource as usize;
        let limit = self.limit(resource);
        if self.next_search[index].is_some_and(|next| now < next) {
            return;
        }
        let totals = self.by_client(resource);
        let staying: u64 = totals.values().sum();
        let is_flooded = self.last_closed[index].is_some_and(|last| now < last + STALL);
        let patience = |client_holds: u64| match resource {
            Resource::Bodies | Resource::Overflow => LONG_STALL,
            Resource::Buffers if staying > 2 * limit => Duration::ZERO,
            Resource::Connections | Resource::SpoolFiles if short_for > 2 * STALL && client_holds > limit / 2 => {
                Duration::ZERO
            }
            _ if is_flooded => STALL_IN_A_FLOOD,
            _ => STALL,
        };
        let mut ranked = Vec::new();
        for (id, entry) in self.holders(resource).filter(|_| staying + wanted > limit) {
            if let Some(stall) = entry.stall(resource, now) {
                let client_holds = totals[&entry.client];
                ranked.push((stall.as_micros() * u128::from(client_holds), id, stall >= patience(client_holds)));
            }
        }
        ranked.sort_unstable_by(|one, other| other.cmp(one));
        ranked.truncate(ranked.len().div_ceil(BATCH_DIVISOR));
        ranked.retain(|(.., is_stalled)| *is_stalled);
        match ranked.is_empty() {
            true => self.next_search[index] = Some(now + SEARCH_PAUSE),
            false => self.last_closed[index] = Some(now),
        }
        for (_, id, _) in ranked {
            self.close(id);
        }
    }

    /// Returns whether a connection may open a stream of `source`. At the limit, it takes the place of the newest stream
    /// of a client that has more, or else of a source that its own client has opened more often.
    pub(super) fn admit_stream(&mut self, id: u64, source: String) -> bool {
        self.entry(id).source = Some(source);
        if self.has_room(Resource::Streams, 1) {
            return true;
        }
        let clients = self.by_client(Resource::Streams);
        let mut sources: HashMap<_, u64> = HashMap::new();
        for (_, entry) in self.holders(Resource::Streams) {
            *sources.entry((&entry.client, &entry.source)).or_default() += 1;
        }
        let counts = |entry: &Entry| {
            let of_source = sources.get(&(&entry.client, &entry.source));
            (clients.get(&entry.client).copied().unwrap_or(0), of_source.copied().unwrap_or(0))
        };
        let newcomer = &self.entries[&id];
        let (of_client, of_source) = counts(newcomer);
        let has_more = |entry: &Entry| match entry.client == newcomer.client {
            true => counts(entry).1 > of_source + 1,
            false => counts(entry).0 > of_client + 1,
        };
        let rivals = self.holders(Resource::Streams).filter(|(_, entry)| has_more(entry));
        let rival = rivals.map(|(id, entry)| (counts(entry), id)).max();
        rival.map(|(_, rival)| self.close(rival)).is_some()
    }

    fn close(&mut self, id: u64) {
        self.closed_count += 1;
        let entry = self.entry(id);
        entry.is_closing = true;
        if let Some(waker) = entry.waker.take() {
            waker.wake();
        }
    }
}

impl Entry {
    pub(super) fn activity(&self) -> Activity {
        self.activity
    }

    pub(super) fn enter(&mut self, activity: Activity, now: Instant) {
        self.activity = activity;
        self.since = now;
    }

    /// Cancels an eviction. The client turns out to have sent everything, and the node was only too busy to read it.
    pub(super) fn keep_open(&mut self) {
        self.is_closing = false;
    }

    pub(super) fn note_progress(&mut self, bytes: usize, now: Instant) {
        let credit = CREDIT_PER_BYTE.saturating_mul(u32::try_from(bytes).unwrap_or(u32::MAX));
        self.since += credit.min(now.saturating_duration_since(self.since));
        if self.activity == Activity::Receiving && self.since >= now {
            self.keep_open();
        }
    }

    pub(super) fn set_write_blocked(&mut self, is_blocked: bool, now: Instant) {
        if is_blocked && !self.is_write_blocked {
            self.since = now;
        }
        self.is_write_blocked = is_blocked;
    }

    /// Whether the connection must close. If not, `waker` is woken when it must.
    pub(super) fn is_closing(&mut self, waker: &Waker) -> bool {
        if !self.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            self.waker = Some(waker.clone());
        }
        self.is_closing
    }

    /// `None` if the node is not waiting for the client. A queued upload gives way only to new connections.
    fn stall(&self, resource: Resource, now: Instant) -> Option<Duration> {
        let is_waiting = match self.activity {
            Activity::Idle | Activity::Receiving => true,
            Activity::Queued => resource == Resource::Connections,
            Activity::Working => self.is_write_blocked,
        };
        is_waiting.then(|| now.saturating_duration_since(self.since))
    }
}

impl fmt::Display for Client {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.token {
            Some(token) => write!(out, "the token `{token}` at {}", self.address),
            None => write!(out, "{}", self.address),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect(table: &mut Table, host: u8, activity: Activity, now: Instant) -> u64 {
        let id = table.insert([127, 0, 0, host].into(), now);
        table.take(id, Resource::Connections, 1);
        table.entry(id).enter(activity, now);
        id
    }

    fn closing(table: &Table) -> Vec<u64> {
        table.entries.iter().filter(|(_, entry)| entry.is_closing).map(|(id, _)| *id).collect()
    }

    fn stream(table: &mut Table, host: u8, source: &str) -> Option<u64> {
        let id = connect(table, host, Activity::Working, Instant::now());
        table.admit_stream(id, source.into()).then(|| table.take(id, Resource::Streams, 1)).map(|()| id)
    }

    #[test]
    fn nothing_is_closed_while_there_is_room() {
        let mut table = Table::new([2; RESOURCES]);
        let start = Instant::now();
        connect(&mut table, 1, Activity::Idle, start);
        table.close_stalled(Resource::Connections, 1, Duration::ZERO, start + 60 * STALL);
        assert!(closing(&table).is_empty());
    }

    #[test]
    fn a_trickling_sender_is_closed_before_a_slow_one_and_one_that_waits_for_the_node() {
        let mut table = Table::new([3; RESOURCES]);
        let start = Instant::now();
        let [_, slow, trickling] = [Activity::Working, Activity::Receiving, Activity::Receiving]
            .map(|activity| connect(&mut table, 1, activity, start));
        for second in 1..=3 {
            table.entry(slow).note_progress(200, start + second * STALL);
            table.entry(trickling).note_progress(1, start + second * STALL);
        }
        for _ in 0..2 {
            table.close_stalled(Resource::Connections, 1, Duration::ZERO, start + 3 * STALL);
            assert_eq!(closing(&table), [trickling]);
        }
    }

    #[test]
    fn the_client_that_holds_the_most_is_closed_first_even_if_another_has_stalled_longer() {
        let mut table = Table::new([9; RESOURCES]);
        let start = Instant::now();
        let modest = connect(&mut table, 1, Activity::Idle, start);
        for _ in 0..8 {
            connect(&mut table, 2, Activity::Idle, start + STALL);
        }
        table.close_stalled(Resource::Connections, 1, Duration::ZERO, start + STALL * 3 / 2);
        assert!(closing(&table).is_empty());
        table.close_stalled(Resource::Connections, 1, Duration::ZERO, start + 2 * STALL);
        assert!(matches!(closing(&table)[..], [id] if id != modest));
    }

    #[test]
    fn a_stream_at_the_limit_displaces_only_a_larger_user() {
        let mut table = Table::new([4; RESOURCES]);
        let ids = [(); 4].map(|()| stream(&mut table, 1, "a").unwrap());
        assert_eq!(stream(&mut table, 1, "a"), None);
        assert!(stream(&mut table, 2, "a").is_some());
        assert_eq!(closing(&table), [ids[3]]);
        assert!(stream(&mut table, 1, "b").is_some());
        assert!(table.entry(ids[2]).is_closing);
    }
}
