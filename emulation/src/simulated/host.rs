//! One virtual machine: its disk, its clocks, its access link, and the provider that runs on it.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_hcdl::Timestamp;
use hourglass_provider::{Addresses, Clocks, Provider, Resources, Role, Settings, StartError};
use hourglass_services::memory_disk::MemoryDisk;

/// The first of June 2026, in Unix microseconds.
const WALL_AT_ZERO: i64 = 1_780_272_000_000_000;

pub struct Host {
    /// Read at each start.
    pub settings: Settings,
    pub disk: MemoryDisk,
    pub secret_key: [u8; 32],
    /// How far its wall clock is ahead, in microseconds.
    pub wall_error: i64,
    /// The delay of its access link. A packet crosses the sender's and the receiver's.
    pub latency: Duration,
    pub sync_time: Duration,
    pub can_send: bool,
    pub can_receive: bool,
    /// Why its provider gave up, if it did.
    pub fatal: Option<String>,
    pub(super) provider: Option<Provider>,
    pub(super) share: BTreeMap<Vec<u8>, Vec<u8>>,
    pub(super) run: u64,
    started: Duration,
}

impl Host {
    pub(super) fn new(settings: Settings, secret_key: [u8; 32]) -> Host {
        Host {
            settings,
            disk: MemoryDisk::new(),
            secret_key,
            wall_error: 0,
            latency: Duration::from_millis(2),
            sync_time: Duration::from_millis(1),
            can_send: true,
            can_receive: true,
            fatal: None,
            provider: None,
            share: BTreeMap::new(),
            run: 0,
            started: Duration::ZERO,
        }
    }

    pub fn is_running(&self) -> bool {
        self.provider.is_some()
    }

    /// Cuts or heals its link, both ways.
    pub fn set_linked(&mut self, linked: bool) {
        (self.can_send, self.can_receive) = (linked, linked);
    }

    pub(super) fn start(&mut self, now: Duration, run: u64, seed: [u8; 32], address: String) -> Result<(), StartError> {
        (self.started, self.run, self.fatal) = (now, run, None);
        let resources = Resources { disk: Box::new(self.disk.clone()), secret_key: self.secret_key, seed };
        let mut provider = Provider::open(self.settings.clone(), resources, self.clocks(now))?;
        self.share.values().for_each(|value| provider.restore_share(value));
        let advertised = Vec::from_iter((provider.role() == Role::Core).then_some(address));
        provider.start(Addresses { advertised, aliases: Vec::new() });
        self.provider = Some(provider);
        Ok(())
    }

    pub(super) fn clocks(&self, now: Duration) -> Clocks {
        let wall = Timestamp::from_micros(WALL_AT_ZERO + now.as_micros() as i64 + self.wall_error);
        Clocks { uptime: now - self.started, wall }
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.provider.as_ref().map(|provider| self.started + provider.deadline())
    }
}
