//! The server's connections, and the memory for the packets that they have sent only part of. Both are limited, and no
//! one client can use up either:
//!
//! - A connection that has not been admitted takes no client's place, and is closed to make room for a newer one.
//! - When every place is taken, a stalled connection is closed, or else one of the origin that has the most.
//! - A large packet is read only once there is memory for all of it. When that runs short, stalled connections are closed.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hourglass_model::shares::Shares;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{MqttUsage, RETRY};

/// Connections beyond the limit on clients, so that there is always room to read a CONNECT and answer it.
const SPARE_CONNECTIONS: usize = 64;
/// A packet up to this size needs no share of the memory.
const SMALL_PACKET_BYTES: usize = 16 << 10;
const MEMORY_BYTES: usize = 64 << 20;
/// The memory limit is raised if it would hold fewer than this many packets of the largest size.
const MIN_LARGE_PACKETS: usize = 16;
/// A connection is stalled if a packet that it has begun has not grown by this much in this long.
const PROGRESS_BYTES: usize = 1 << 10;
const STALLED_AFTER: Duration = Duration::from_secs(2);

/// Where a client comes from: its address, and its token once it has shown one.
pub(super) type Origin = Arc<str>;

pub(super) struct Connections(Arc<Mutex<Table>>);

/// One connection's entry, until this is dropped or the entry is evicted.
pub(super) struct Slot {
    table: Arc<Mutex<Table>>,
    id: u64,
    /// `None` once the connection has been evicted.
    eviction: Option<oneshot::Receiver<()>>,
    /// Set while a packet is incomplete: whether more of it may be read, and the bytes read since progress was last
    /// recorded.
    partial: Option<(bool, usize)>,
}

struct Table {
    max_clients: usize,
    max_bytes: usize,
    /// Ids rise with time.
    entries: BTreeMap<u64, Entry>,
    last_id: u64,
    admitted: Shares<Origin>,
    unadmitted: Shares<Origin>,
    memory: Shares<Origin>,
    next_sweep: Instant,
}

struct Entry {
    origin: Origin,
    /// The client id. `None` before the connection is admitted, and while it is being closed.
    client: Option<String>,
    partial: Option<Partial>,
    /// Dropping this tells the connection to close.
    _keep_open: oneshot::Sender<()>,
}

struct Partial {
    /// The memory that the packet needs. `reserved` is either zero or all of it.
    needed: usize,
    reserved: usize,
    progress_at: Instant,
}

impl Connections {
    pub(super) fn new(max_clients: usize, max_packet_bytes: usize) -> Connections {
        let max_bytes = MEMORY_BYTES.max(max_packet_bytes.saturating_mul(MIN_LARGE_PACKETS));
        let table = Table {
            max_clients,
            max_bytes,
            entries: BTreeMap::new(),
            last_id: 0,
            admitted: Shares::default(),
            unadmitted: Shares::default(),
            memory: Shares::default(),
            next_sweep: Instant::now(),
        };
        Connections(Arc::new(Mutex::new(table)))
    }

    pub(super) fn usage(&self, fix: &'static str) -> MqttUsage {
        let table = lock(&self.0);
        MqttUsage::of("connections", &table.admitted, table.max_clients, fix)
    }

    pub(super) fn open(&self, origin: Origin) -> Slot {
        let mut table = lock(&self.0);
        if table.entries.len() >= table.max_clients.saturating_add(SPARE_CONNECTIONS) {
            let busiest = table.unadmitted.largest().map(|(origin, _)| origin);
            let mut entries = table.entries.iter();
            let oldest = entries.find(|(_, entry)| entry.client.is_none() && Some(&entry.origin) == busiest);
            let oldest = *oldest.expect("no more than `max_clients` are admitted").0;
            table.remove(oldest);
        }
        table.last_id += 1;
        let id = table.last_id;
        let (keep_open, eviction) = oneshot::channel();
        table.insert(id, Entry { origin, client: None, partial: None, _keep_open: keep_open });
        Slot { table: self.0.clone(), id, eviction: Some(eviction), partial: None }
    }
}

impl Slot {
    /// Counts the connection as a client, and returns whether there was room, if need be by evicting another.
    pub(super) fn admit(&self, client: &str, origin: Origin, now: Instant) -> bool {
        let mut table = lock(&self.table);
        let has_room = table.entries.contains_key(&self.id) && table.make_room_for(client, &origin, now);
        if has_room {
            table.change(self.id, |entry| {
                entry.client = Some(client.to_owned());
                entry.origin = origin;
            });
        }
        has_room
    }

    /// Stops counting the connection as a client, though its socket is still open.
    pub(super) fn leave(&mut self) {
        lock(&self.table).change(self.id, |entry| {
            entry.client = None;
            entry.partial = None;
        });
        self.partial = None;
    }

    /// Waits until the connection is evicted to make room for others. It is cancel safe.
    pub(super) async fn evicted(&mut self) {
        if let Some(eviction) = &mut self.eviction {
            let _ = eviction.await;
            self.eviction = None;
        }
    }

    /// Records that a packet which takes `size` bytes of memory is incomplete. Call again while it [is
    /// waiting](Self::is_waiting_for_memory).
    pub(super) fn begin_packet(&mut self, size: usize, now: Instant) {
        let needed = if size > SMALL_PACKET_BYTES { size } else { 0 };
        if needed > 0 || self.partial.is_none() {
            let may_read = lock(&self.table).reserve(self.id, needed, now);
            self.partial.get_or_insert((may_read, 0)).0 = may_read;
        }
    }

    pub(super) fn end_packet(&mut self) {
        if self.partial.take().is_some() {
            lock(&self.table).change(self.id, |entry| entry.partial = None);
        }
    }

    pub(super) fn is_waiting_for_memory(&self) -> bool {
        self.partial.is_some_and(|(may_read, _)| !may_read)
    }

    pub(super) fn on_read(&mut self, bytes: usize, now: impl FnOnce() -> Instant) {
        let Some((_, unnoted)) = &mut self.partial else { return };
        *unnoted += bytes;
        if *unnoted >= PROGRESS_BYTES {
            *unnoted = 0;
            if let Some(partial) = lock(&self.table).entries.get_mut(&self.id).and_then(|it| it.partial.as_mut()) {
                partial.progress_at = now();
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.table).remove(self.id);
    }
}

impl Table {
    fn insert(&mut self, id: u64, entry: Entry) {
        let class = if entry.client.is_some() { &mut self.admitted } else { &mut self.unadmitted };
        class.add(entry.origin.clone(), 1);
        self.memory.add(entry.origin.clone(), entry.reserved());
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: u64) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        let class = if entry.client.is_some() { &mut self.admitted } else { &mut self.unadmitted };
        class.remove(&entry.origin, 1);
        self.memory.remove(&entry.origin, entry.reserved());
        Some(entry)
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut Entry)) {
        if let Some(mut entry) = self.remove(id) {
            change(&mut entry);
            self.insert(id, entry);
        }
    }

    fn make_room_for(&mut self, client: &str, origin: &Origin, now: Instant) -> bool {
        if self.admitted.total() < self.max_clients {
            return true;
        }
        let admitted = || self.entries.iter().filter(|(_, entry)| entry.client.is_some());
        // The client's earlier connection is about to be taken over, and may have been dead for long.
        if let Some((&earlier, _)) = admitted().find(|(_, entry)| entry.client.as_deref() == Some(client)) {
            self.change(earlier, |entry| entry.client = None);
            return true;
        }
        let of_the_largest = || {
            let (largest, _) = self.admitted.largest().filter(|(_, held)| *held > self.admitted.held_by(origin) + 1)?;
            admitted().rfind(|(_, entry)| entry.origin == *largest)
        };
        let victim = admitted().find(|(_, entry)| entry.is_stalled(now)).or_else(of_the_largest).map(|(id, _)| *id);
        victim.and_then(|id| self.remove(id)).is_some()
    }

    /// Tries to reserve memory for a packet, and returns whether the connection has it.
    fn reserve(&mut self, id: u64, needed: usize, now: Instant) -> bool {
        let Some(entry) = self.entries.get_mut(&id) else { return false };
        // A packet's size is known only once its header has come.
        if entry.partial.as_ref().is_none_or(|partial| partial.needed < needed) {
            entry.partial = Some(Partial { needed, reserved: 0, progress_at: now });
            self.grant(id, now);
        }
        let has_memory = |table: &Table| table.entries.get(&id).is_some_and(|entry| entry.reserved() >= needed);
        if !has_memory(self) && self.next_sweep <= now {
            self.sweep(now);
        }
        has_memory(self)
    }

    fn grant(&mut self, id: u64, now: Instant) {
        if let Some(Entry { origin, partial: Some(partial), .. }) = self.entries.get_mut(&id)
            && partial.needed > partial.reserved
            && self.memory.has_room(origin, partial.needed, self.max_bytes)
        {
            self.memory.add(origin.clone(), partial.needed);
            partial.reserved = partial.needed;
            partial.progress_at = now;
        }
    }

    /// Evicts the stalled connections that have memory. The newest packets get it, since a connection that has waited
    /// long is more likely to turn out stalled as well.
    fn sweep(&mut self, now: Instant) {
        self.next_sweep = now + RETRY / 2;
        let stalled = self.entries.iter().filter(|(_, entry)| entry.reserved() > 0 && entry.is_stalled(now));
        for id in Vec::from_iter(stalled.map(|(id, _)| *id)) {
            self.remove(id);
        }
        let partials = self.entries.iter().filter_map(|(id, entry)| Some((*id, entry.partial.as_ref()?)));
        let waiting = partials.filter(|(_, partial)| partial.needed > partial.reserved);
        let mut waiting = Vec::from_iter(waiting.map(|(id, partial)| Reverse((partial.progress_at, id))));
        waiting.sort();
        for Reverse((_, id)) in waiting {
            self.grant(id, now);
        }
    }
}

impl Entry {
    fn reserved(&self) -> usize {
        self.partial.as_ref().map_or(0, |partial| partial.reserved)
    }

    fn is_stalled(&self, now: Instant) -> bool {
        self.partial.as_ref().is_some_and(|partial| now.duration_since(partial.progress_at) >= STALLED_AFTER)
    }
}

fn lock(table: &Mutex<Table>) -> MutexGuard<'_, Table> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const MEGABYTE: usize = 1 << 20;

    fn evicted(slots: &mut [Slot]) -> Vec<usize> {
        (0..slots.len()).filter(|at| slots[*at].evicted().now_or_never().is_some()).collect()
    }

    #[test]
    fn the_oldest_unadmitted_connection_of_the_busiest_origin_makes_room_for_a_new_one() {
        let connections = Connections::new(1, MEGABYTE);
        let mut slots = vec![connections.open("a".into()), connections.open("b".into())];
        assert!(slots[0].admit("device", "a".into(), Instant::now()));
        slots.extend((0..SPARE_CONNECTIONS + 1).map(|_| connections.open("a".into())));
        assert_eq!(evicted(&mut slots), [2, 3]);
    }

    #[test]
    fn a_client_takes_the_place_of_itself_or_of_a_stalled_one_or_of_the_origin_with_the_most() {
        let connections = Connections::new(3, MEGABYTE);
        let start = Instant::now();
        let mut slots = Vec::from_iter((0..8).map(|_| connections.open("address".into())));
        let admit = |slot: &Slot, client, origin: &str, after| slot.admit(client, origin.into(), start + after);
        assert!(["0", "1", "2"].iter().zip(&slots).all(|(client, slot)| admit(slot, *client, "a", Duration::ZERO)));
        slots[1].begin_packet(100, start);
        assert!(!admit(&slots[3], "3", "a", Duration::ZERO));
        assert!(admit(&slots[3], "0", "a", Duration::ZERO));
        assert!(evicted(&mut slots).is_empty());
        assert!(admit(&slots[4], "4", "a", STALLED_AFTER));
        assert!(admit(&slots[5], "5", "b", STALLED_AFTER));
        assert!(!admit(&slots[6], "6", "b", STALLED_AFTER));
        assert_eq!(evicted(&mut slots), [1, 4]);
    }

    #[test]
    fn memory_goes_from_stalled_packets_to_the_newest_and_one_origin_never_has_all_of_it() {
        let connections = Connections::new(1000, MEGABYTE);
        let start = Instant::now();
        let mut slots = Vec::from_iter((0..200).map(|_| connections.open("a".into())));
        for slot in slots.iter_mut() {
            slot.begin_packet(MEGABYTE, start);
        }
        assert_eq!(slots.iter().position(Slot::is_waiting_for_memory), Some(56));
        let mut small = connections.open("a".into());
        let mut other = connections.open("b".into());
        small.begin_packet(SMALL_PACKET_BYTES, start);
        other.begin_packet(MEGABYTE, start);
        assert!(!small.is_waiting_for_memory() && !other.is_waiting_for_memory());
        other.end_packet();

        slots[0].on_read(PROGRESS_BYTES, || start + STALLED_AFTER);
        slots[199].begin_packet(MEGABYTE, start + STALLED_AFTER);
        assert!(!slots[199].is_waiting_for_memory());
        assert_eq!(evicted(&mut slots), Vec::from_iter(1..56));
        drop((slots, small, other));
        assert_eq!(lock(&connections.0).memory.total(), 0);
    }
}
