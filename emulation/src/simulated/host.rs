//! One virtual machine: its disk, its clocks, and the provider that runs on it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use hourglass_model::Timestamp;
use hourglass_provider::{
    Addresses, Clocks, Input, Provider, PublicKey, RequestId, Resources, Role, Settings, StartError, public_key,
};
use hourglass_storage::memory_disk::MemoryDisk;

use super::connections::address_of;

/// The first of June 2026, in Unix microseconds.
pub(super) const WALL_AT_ZERO: i64 = 1_780_272_000_000_000;

pub struct Host {
    /// Read at each start.
    pub settings: Settings,
    pub disk: MemoryDisk,
    pub secret_key: [u8; 32],
    /// How far its wall clock is ahead, in microseconds.
    pub wall_error: i64,
    /// Each sync takes between half of this and one and a half times this.
    pub(super) sync_time: Duration,
    /// The wire formats of another release that this host pretends to run. It still writes our format, so a link works
    /// only if ours is among them, or the peer pretends to run the same release.
    pub poses_as: Option<RangeInclusive<u8>>,
    /// Why its provider gave up, if it did.
    pub fatal: Option<String>,
    pub(super) name: String,
    pub(super) has_power: bool,
    pub(super) provider: Option<Provider>,
    pub(super) share: BTreeMap<Vec<u8>, Vec<u8>>,
    pub(super) run: u64,
    /// The inputs for the provider's next turn.
    pub(super) inputs: Vec<Input>,
    pub(super) next_turn: Option<Duration>,
    /// When the provider last took a turn, and how many turns it has taken at that same instant.
    pub(super) turns: (Duration, u32),
    pub(super) unanswered: BTreeSet<RequestId>,
    started: Duration,
    /// The cached public key. Deriving it costs as much as a dozen turns.
    derived: Cell<Option<([u8; 32], PublicKey)>>,
}

impl Host {
    pub(super) fn new(name: &str, settings: Settings, secret_key: [u8; 32]) -> Host {
        Host {
            settings,
            disk: MemoryDisk::new(),
            secret_key,
            wall_error: 0,
            sync_time: Duration::from_millis(1),
            poses_as: None,
            fatal: None,
            name: name.to_owned(),
            has_power: true,
            provider: None,
            share: BTreeMap::new(),
            run: 0,
            inputs: Vec::new(),
            next_turn: None,
            turns: Default::default(),
            unanswered: BTreeSet::new(),
            started: Duration::ZERO,
            derived: Cell::new(None),
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.provider.is_some()
    }

    /// How many listings its share of the registry has.
    pub fn listings(&self) -> usize {
        self.share.keys().filter(|key| key.contains(&b'/')).count()
    }

    pub(super) fn public_key(&self) -> PublicKey {
        let known = self.derived.get().filter(|(secret, _)| *secret == self.secret_key);
        let (secret, key) = known.unwrap_or_else(|| (self.secret_key, public_key(&self.secret_key)));
        self.derived.set(Some((secret, key)));
        key
    }

    pub(super) fn start(&mut self, now: Duration, run: u64, seed: [u8; 32]) -> Result<(), StartError> {
        self.started = now;
        self.run = run;
        self.fatal = None;
        self.has_power = true;
        let resources = Resources { disk: Box::new(self.disk.clone()), secret_key: self.secret_key, seed };
        let mut provider = Provider::open(self.settings.clone(), resources, self.clocks(now))?;
        for value in self.share.values() {
            provider.restore_share(value);
        }
        let advertised = Vec::from_iter((provider.role() == Role::Core).then(|| address_of(&self.name)));
        provider.start(Addresses { advertised, aliases: Vec::new() });
        self.provider = Some(provider);
        Ok(())
    }

    pub(super) fn clocks(&self, now: Duration) -> Clocks {
        let wall = Timestamp::from_micros((WALL_AT_ZERO + now.as_micros() as i64).saturating_add(self.wall_error));
        Clocks { uptime: now - self.started, wall }
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.provider.as_ref().map(|provider| self.started + provider.deadline())
    }
}
