//! Shares the API's connections, buffers and spool files among its clients.
//!
//! Nothing is closed while there is room. When a resource runs short, the connections that hold it and keep the node
//! waiting are closed, beginning with the client that holds the most. A request that the node is working on stays.

mod metered;
mod table;
mod turns;

use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::{Duration, Instant};

use hourglass_model::format_size;
use tokio::sync::{Mutex as AsyncMutex, Notify};
use tokio::time::timeout;

pub(super) use self::metered::{MAX_BUFFER_BYTES, MeteredBody, MeteredStream};
pub(super) use self::table::{Activity, Client, Resource};
use self::table::{Entry, RESOURCES, SEARCH_PAUSE, Table};
pub(super) use self::turns::FairQueue;

const MAX_CONNECTIONS: u64 = 16 << 10;
const MAX_SPOOL_FILES: u64 = 1 << 10;
/// For each of [`Resource::Buffers`] and [`Resource::Bodies`].
const MEMORY_BYTES: u64 = 32 << 20;

pub(super) struct Connections {
    table: Mutex<Table>,
    queues: [Queue; RESOURCES],
}

/// The requests that wait for one resource. Only the first of them looks for connections to close.
#[derive(Default)]
struct Queue {
    turns: FairQueue,
    first: AsyncMutex<()>,
    freed: Notify,
}

/// One client's connection. Each of its requests carries a clone.
#[derive(Clone)]
pub(super) struct Connection(Arc<Registration>);

struct Registration {
    all: Arc<Connections>,
    id: u64,
}

/// An amount of a resource, which is given back on drop.
pub(super) struct Share {
    connection: Connection,
    resource: Resource,
    amount: u64,
}

impl Connections {
    /// Of the process's `descriptors`, connections get half and spool files a sixteenth. MQTT, peers and the log
    /// have the rest. Streams leave a quarter of the connections for requests that end.
    pub(super) fn new(descriptors: u64) -> Arc<Connections> {
        let connections = (descriptors / 2).clamp(1, MAX_CONNECTIONS);
        let mut limits = [0; RESOURCES];
        limits[Resource::Connections as usize] = connections;
        limits[Resource::Streams as usize] = connections - connections / 4;
        limits[Resource::Buffers as usize] = MEMORY_BYTES;
        limits[Resource::Bodies as usize] = MEMORY_BYTES;
        limits[Resource::SpoolFiles as usize] = (descriptors / 16).clamp(1, MAX_SPOOL_FILES);
        limits[Resource::SpoolBytes as usize] = u64::MAX;
        limits[Resource::Overflow as usize] = 1;
        Arc::new(Connections { table: Mutex::new(Table::new(limits)), queues: Default::default() })
    }

    /// Waits until there is room for one more connection. The returned share counts the connection against the limit.
    pub(super) async fn admit(self: &Arc<Self>, address: IpAddr) -> (Connection, Share) {
        let id = self.table().insert(address, Instant::now());
        let connection = Connection(Arc::new(Registration { all: self.clone(), id }));
        let place = connection.wait_for(Resource::Connections, 1).await;
        connection.enter(Activity::Idle);
        (connection, place)
    }

    /// What is used, and the limit.
    pub(super) fn usage(&self, resource: Resource) -> (u64, u64) {
        let table = self.table();
        (table.used(resource), table.limit(resource))
    }

    /// How many connections were closed to make room.
    pub(super) fn closed_count(&self) -> u64 {
        self.table().closed_count()
    }

    /// Returns a warning for each resource that is at least half used.
    pub(super) fn warnings(&self) -> Vec<String> {
        let table = self.table();
        let count: fn(u64) -> String = |count| count.to_string();
        let watched = [
            (Resource::Connections, count, "connections", "; raise the limit on open files to allow more"),
            (Resource::Buffers, format_size, "of memory for headers and unread answers", ""),
            (Resource::Bodies, format_size, "of memory for bodies that are still arriving", ""),
            (Resource::SpoolFiles, count, "files for bodies that are still arriving", ""),
        ];
        let warning = |(resource, show, what, fix): (Resource, fn(u64) -> String, &str, &str)| {
            let used = table.used(resource);
            let limit = table.limit(resource);
            let (client, held) = (2 * used >= limit).then(|| table.largest_holder(resource))??;
            let used = show(used);
            let limit = show(limit);
            let held = show(held);
            Some(format!(
                "the API is using {used} of its {limit} {what}, and {client} holds {held}; at the limit, stalled \
                 clients are closed{fix}"
            ))
        };
        watched.into_iter().filter_map(warning).collect()
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Connection {
    pub(super) fn all(&self) -> &Connections {
        &self.0.all
    }

    fn with_entry<T>(&self, change: impl FnOnce(&mut Entry) -> T) -> T {
        change(self.all().table().entry(self.0.id))
    }

    pub(super) fn client(&self) -> Client {
        self.with_entry(|entry| entry.client.clone())
    }

    pub(super) fn set_token_name(&self, name: Option<Arc<str>>) {
        self.with_entry(|entry| entry.client.token = name);
    }

    pub(super) fn enter(&self, activity: Activity) {
        self.with_entry(|entry| entry.enter(activity, Instant::now()));
    }

    /// Records that a head or a body has arrived whole, so that the client is waiting for the node.
    pub(super) fn start_working(&self) {
        self.with_entry(|entry| {
            entry.keep_open();
            entry.enter(Activity::Working, Instant::now());
        });
    }

    /// Ends when the connection must close to make room. Only the connection's own task may wait for this.
    pub(super) async fn evicted(&self) {
        poll_fn(|context| match self.with_entry(|entry| entry.is_closing(context.waker())) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await;
    }

    pub(super) fn empty_share(&self, resource: Resource) -> Share {
        Share { connection: self.clone(), resource, amount: 0 }
    }

    /// Waits in turn with other clients, and closes stalled connections meanwhile.
    pub(super) async fn wait_for(&self, resource: Resource, amount: u64) -> Share {
        let queue = &self.all().queues[resource as usize];
        let mut share = self.empty_share(resource);
        if queue.first.try_lock().is_ok() && share.try_grow(amount) {
            return share;
        }
        let _turn = queue.turns.wait(self.client()).await;
        let _first = queue.first.lock().await;
        let asked = Instant::now();
        while !share.try_grow(amount) {
            self.all().table().close_stalled(resource, amount, asked.elapsed(), Instant::now());
            let _ = timeout(SEARCH_PAUSE, queue.freed.notified()).await;
        }
        share
    }

    /// `None` if streams are at their limit, and no other client or source has more of them.
    pub(super) fn open_stream(&self, source: String) -> Option<Share> {
        let is_admitted = self.all().table().admit_stream(self.0.id, source);
        is_admitted.then(|| {
            let mut share = self.empty_share(Resource::Streams);
            share.resize(1);
            share
        })
    }
}

impl Share {
    pub(super) fn amount(&self) -> u64 {
        self.amount
    }

    /// Returns false if there is no room. It then closes stalled holders, which makes room for later callers.
    pub(super) fn try_grow(&mut self, more: u64) -> bool {
        let mut table = self.connection.all().table();
        let has_room = table.has_room(self.resource, more);
        if has_room {
            table.take(self.connection.0.id, self.resource, more);
            self.amount += more;
        } else if self.resource == Resource::Bodies {
            table.close_stalled(self.resource, more, Duration::ZERO, Instant::now());
        }
        has_room
    }

    /// Records an amount that is in use already, and so may be over the limit. If it is, stalled holders are closed.
    pub(super) fn resize(&mut self, amount: u64) {
        let Registration { all, id } = &*self.connection.0;
        let resource = self.resource;
        let before = std::mem::replace(&mut self.amount, amount);
        if amount < before {
            all.table().give_back(*id, resource, before - amount);
            all.queues[resource as usize].freed.notify_waiters();
        } else if amount > before {
            let mut table = all.table();
            table.take(*id, resource, amount - before);
            if !table.has_room(resource, 0) {
                table.close_stalled(resource, 0, Duration::ZERO, Instant::now());
            }
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.all.table().remove(self.id);
    }
}
