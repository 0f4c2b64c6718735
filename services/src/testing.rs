//! Builders for the unit tests of the owners.

use std::time::Duration;

use hourglass_model::items::{Items, ItemsBuilder};
use hourglass_model::operator::{Archive, Emission, Engine, Input, OperatorFactory, StepContext};
use hourglass_model::time::{Now, Time};
use hourglass_model::{
    CircuitId, Delivery, Endpoint, FlowId, LeaseTerm, PayloadKind, Priority, ProviderName, ServiceName, Timestamp,
    WhenFull,
};
use hourglass_storage::memory_disk::MemoryDisk;
use hourglass_storage::{LogId, Storage, StorageOptions};

use crate::catalog::{Catalog, Description, Offer};
use crate::context::Context;
use crate::flow::{Begin, Birth, Cursor, FlowSpec, IfFreed, Open, Owner, Selection, Stop};
use crate::policy::{DAY, Hosting, Policy};

pub(crate) fn provider(name: &str) -> ProviderName {
    name.parse().unwrap()
}

pub(crate) fn service(name: &str) -> ServiceName {
    name.parse().unwrap()
}

pub(crate) fn circuit(number: u8) -> CircuitId {
    CircuitId::from_bytes([number; 16])
}

pub(crate) fn owner(manager: &str) -> Owner {
    Owner { manager: provider(manager), name: None }
}

/// An engine that counts its partial results, and gives the count for each.
struct Counter(u8);

impl Engine for Counter {
    fn step(&mut self, _: StepContext, input: &Input, _: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        let counts = matches!(input, Input::PartialResult { .. });
        self.0 += u8::from(counts);
        out.extend(counts.then(|| Emission::PartialResult(vec![self.0])));
        counts
    }

    fn is_busy(&self) -> bool {
        false
    }

    fn deadline(&self, _: StepContext) -> Time {
        Time::NEVER
    }

    fn failure(&self) -> Option<&str> {
        None
    }

    fn bytes(&self) -> u64 {
        self.0.into()
    }

    fn snapshot(&self) -> Vec<u8> {
        vec![self.0]
    }
}

/// A context on a disk in memory.
pub(crate) struct Rig {
    pub(crate) cx: Context,
    disk: MemoryDisk,
    run: u64,
}

impl Rig {
    pub(crate) fn new(name: &str) -> Rig {
        Rig::open(provider(name), MemoryDisk::new(), 1)
    }

    fn open(me: ProviderName, disk: MemoryDisk, run: u64) -> Rig {
        let policy = Policy {
            retain: DAY,
            grace: DAY,
            buffer_limit: 1 << 20,
            when_full: WhenFull::Refuse,
            max_item_bytes: 64 << 10,
            max_idempotency_keys: 1000,
            max_query_bytes: 1 << 20,
            max_query_disk: 1 << 20,
            operator_factory: OperatorFactory {
                new_scanner: |_| unreachable!("no unit test scans a producer"),
                engine: |_, snapshot| Box::new(Counter(snapshot.map_or(0, |bytes| bytes[0]))),
            },
            hosting: Hosting::default(),
            relays: false,
        };
        let options = StorageOptions { segment_bytes: 16 << 10, checkpoint_bytes: 256 << 10, block_bytes: 512 };
        let (storage, _) = Storage::open(Box::new(disk.clone()), options, run).unwrap();
        let wall = Timestamp::from_micros(1_800_000_000_000_000);
        let now =
            Now { time: storage.clock() + Duration::from_secs(1), wall, wall_suspect: false, network_wall: Some(wall) };
        let mut rig = Rig { cx: Context::new(me, policy, storage, now), disk, run };
        rig.sync();
        rig
    }

    /// Starts again from what has been synced.
    pub(crate) fn restart(&self) -> Rig {
        Rig::open(self.cx.me.clone(), self.disk.clone(), self.run + 1)
    }

    /// Returns the logs that grew.
    pub(crate) fn sync(&mut self) -> Vec<LogId> {
        let mut grown = Vec::new();
        loop {
            self.cx.storage.flush(self.cx.now.time).unwrap();
            let Some(job) = self.cx.storage.poll_sync() else { return grown };
            grown.extend(self.cx.storage.on_synced(job.lane, self.disk.sync(&job)).unwrap());
        }
    }

    pub(crate) fn wait(&mut self, span: Duration) {
        self.cx.now.time = self.cx.now.time + span;
    }

    /// A catalog with one producer, `s`, on the topic `t`.
    pub(crate) fn catalog_with_producer(&mut self) -> Catalog {
        let mut catalog = Catalog::load(&mut self.cx).unwrap();
        catalog.announce(&mut self.cx, &service("s"), offer("t"), LeaseTerm::Forever, None);
        catalog.save(&mut self.cx, &service("s"));
        catalog
    }
}

pub(crate) fn context(name: &str) -> Context {
    Rig::new(name).cx
}

pub(crate) fn offer(topic: &str) -> Offer {
    Offer {
        description: Description { topics: vec![topic.parse().unwrap()], ..Description::default() },
        ..Offer::default()
    }
}

pub(crate) fn items(payloads: &[&str]) -> Vec<Items> {
    let mut builder = ItemsBuilder::default();
    for payload in payloads {
        builder.push(PayloadKind::Text, None, payload.as_bytes());
    }
    builder.finish()
}

/// A lossless flow of everything in the producer `s` at `source`, to its circuit's manager.
pub(crate) fn flow_spec(circuit: CircuitId, source: &str, sink: &str) -> FlowSpec {
    FlowSpec {
        id: FlowId { circuit, number: 1 },
        owner: owner(sink),
        source: Endpoint { provider: provider(source), service: service("s") },
        sink: provider(sink),
        selections: vec![Selection::default()],
        intervals: Vec::new(),
        filters: Vec::new(),
        scan: None,
        begin: Begin::Oldest,
        before: None,
        or_accepted_before: false,
        stop: Stop::Never,
        priority: Priority::Normal,
        delivery: Delivery::Lossless,
        buffer: None,
        notify: false,
        is_sole: false,
        fencing_token: 0,
        has_urgent_acks: false,
        reports_caught_up: false,
        flushes: false,
        ends_in_store: false,
        is_unread: false,
        has_short_lease: false,
        had_stale_plan: false,
        source_born: None,
        signature: None,
    }
}

/// The first opening of a flow.
pub(crate) fn opening(cx: &Context, spec: FlowSpec, credit: u64) -> Open {
    let birth = Birth::at(cx.now);
    Open {
        handle: 7,
        spec,
        birth,
        setting_up: false,
        attended: true,
        cursor: Cursor::default(),
        credit,
        freed: IfFreed::Gap,
    }
}
