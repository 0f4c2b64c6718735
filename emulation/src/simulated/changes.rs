//! Starts a scenario's virtual machines, and applies its faults to them.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_provider::api::{Answer, Request, StatusView};
use hourglass_provider::{Input, Invite, Role, Settings, StartError};
use hourglass_storage::disk::Disk;
use hourglass_storage::memory_disk::MemoryDisk;
use hourglass_storage::salvage;

use super::STOP_PATIENCE;
use super::backend::{Simulation, mismatched};
use crate::backend::{Backend, Change};
use crate::scenario::{FaultKind, ProviderId};

const JOIN_PATIENCE: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(20);

pub(super) struct Backup {
    disk: MemoryDisk,
    share: BTreeMap<Vec<u8>, Vec<u8>>,
    secret_key: [u8; 32],
    settings: Settings,
}

impl Simulation<'_> {
    pub(super) async fn start_providers(&self) -> Result<(), String> {
        let providers = &self.scenario.providers;
        for (id, provider) in providers.iter().enumerate() {
            if let Some(home) = provider.home {
                self.wait_for(home, |status| status.member).await?;
            }
            self.install(id, provider.home).await?;
            self.make(Change::Start(id)).await?;
        }
        let cores = self.scenario.cores().count();
        for (id, provider) in providers.iter().enumerate() {
            let wanted = if provider.role == Role::Core { cores - 1 } else { 1 };
            let linked =
                |status: &StatusView| status.peers.iter().filter(|it| it.connected && it.role == Role::Core).count();
            self.wait_for(id, |status| status.member && linked(status) >= wanted).await?;
        }
        Ok(())
    }

    async fn wait_for(&self, id: ProviderId, is_ready: impl Fn(&StatusView) -> bool) -> Result<(), String> {
        let name = &self.scenario.providers[id].name;
        let end = self.now() + JOIN_PATIENCE;
        while !self.full_status(id).await.is_ok_and(|status| is_ready(&status)) {
            if self.now() > end {
                return Err(format!(
                    "{name} has not joined after {JOIN_PATIENCE:?}; a handshake must fit in 10 s, so give its link less latency or loss, or more bandwidth"
                ));
            }
            self.sleep_until(self.now() + POLL).await;
        }
        Ok(())
    }

    /// Gives a provider an empty disk, a new key and an invite.
    async fn install(&self, id: ProviderId, inviter: Option<ProviderId>) -> Result<(), String> {
        let provider = &self.scenario.providers[id];
        let defaults = Settings::new(provider.name.clone());
        let mut settings = Settings {
            max_disconnect: provider.max_disconnect,
            parent: provider.parent.clone(),
            retain: provider.retain.unwrap_or(defaults.retain),
            buffer_limit: provider.buffer_limit.unwrap_or(defaults.buffer_limit),
            when_full: provider.when_full.unwrap_or(defaults.when_full),
            max_item_bytes: provider.max_item_bytes.unwrap_or(defaults.max_item_bytes),
            ..defaults
        };
        settings.hosting.max_operators = provider.max_operators.unwrap_or(settings.hosting.max_operators);
        if let Some(inviter) = inviter {
            settings.join = Some(self.invite(id, inviter).await?);
        }
        let world = &mut *self.tasks.world.borrow_mut();
        let wall_error = world.hosts.get(id).map_or(0, |host| host.wall_error);
        let host = world.add(provider.name.as_str(), settings);
        host.sync_time = provider.sync_time;
        host.wall_error = wall_error;
        Ok(())
    }

    async fn invite(&self, id: ProviderId, inviter: ProviderId) -> Result<Invite, String> {
        let provider = &self.scenario.providers[id];
        let answer = self.ask(inviter, Request::Invite { name: provider.name.clone(), role: provider.role }).await;
        match answer.map_err(|refusal| refusal.detail)? {
            Answer::Secret(invite) => invite.parse().map_err(|_| "an invite cannot be read".to_owned()),
            _ => Err(mismatched().detail),
        }
    }

    pub(super) async fn make(&self, change: Change) -> Result<(), String> {
        match change {
            Change::Wipe(id, inviter) => return self.install(id, Some(inviter)).await,
            Change::Revoke(id, core) => {
                let name = self.scenario.providers[id].name.clone();
                self.ask(core, Request::Revoke { name }).await.map_err(|refusal| refusal.detail)?;
            }
            Change::InviteBack(id, core) => {
                let invite = self.invite(id, core).await?;
                self.tasks.world.borrow_mut().hosts[id].settings.join = Some(invite);
            }
            Change::Stop(id) => {
                let end = self.now() + STOP_PATIENCE;
                self.tasks.world.borrow_mut().give(id, Input::Stop);
                while self.tasks.world.borrow().hosts[id].is_running() && self.now() < end {
                    self.sleep_until(self.now() + POLL).await;
                }
            }
            _ => {}
        }
        let world = &mut *self.tasks.world.borrow_mut();
        let mut backups = self.backups.borrow_mut();
        let name = |id: ProviderId| self.scenario.providers[id].name.as_str();
        match change {
            Change::Cut(way) => world.network.cut(way),
            Change::Heal(way) => world.network.heal(way),
            Change::Throttle(way, limit) => world.network.throttle(way, limit),
            Change::Stop(id) | Change::Kill(id) | Change::Wipe(id, _) => world.end_run(id),
            Change::CutPower(id) => world.cut_power(name(id)),
            Change::Start(id) => {
                let own = Vec::from_iter(self.scenario.faults.iter().filter(|it| it.provider == id).map(|it| it.kind));
                let flips = own.iter().filter(|kind| **kind == FaultKind::BitFlip).count();
                let is_shortened = own.iter().any(|kind| matches!(kind, FaultKind::JournalLoss { keep: Some(_) }));
                let mut started = world.start(name(id));
                // Two flips, or a flip and a truncation, may corrupt both copies of a record. The node then asks to be
                // salvaged.
                if flips + usize::from(is_shortened) > 1 && matches!(started, Err(StartError::Storage(_))) {
                    let disk = world.hosts[id].disk.clone();
                    let run = world.random.u64(..);
                    salvage(Box::new(disk.clone()), run, &mut |job| disk.sync(job))
                        .map_err(|error| error.to_string())?;
                    started = world.start(name(id));
                }
                started.map_err(|error| error.to_string())?
            }
            Change::Backup(id, number) => {
                let host = &world.hosts[id];
                let disk = host.disk.backup();
                let share = host.share.clone();
                let settings = host.settings.clone();
                backups.insert(number, Backup { disk, share, secret_key: host.secret_key, settings });
            }
            Change::Restore(id, number) => {
                let Backup { disk, share, secret_key, settings } = backups.remove(&number).ok_or("it has no backup")?;
                let host = &mut world.hosts[id];
                host.disk = disk;
                host.share = share;
                host.secret_key = secret_key;
                host.settings = settings;
            }
            Change::FlipBit(id, pick) => {
                flip_bit(&mut world.hosts[id].disk, pick).map_err(|error| error.to_string())?
            }
            Change::LoseJournal(id, None) => _ = world.hosts[id].disk.delete_newest_journal(),
            Change::LoseJournal(id, Some(keep)) => {
                world.hosts[id].disk.shorten_newest_journal(|length| (length as f64 * keep) as u64);
            }
            Change::Revoke(..) | Change::InviteBack(..) => {}
            Change::FillDisk(id, full) => {
                let disk = &world.hosts[id].disk;
                disk.set_capacity(full.then(|| disk.used_bytes()));
            }
            Change::FailSyncs(id, fail) => world.hosts[id].disk.fail_syncs(fail),
            Change::StepClock(id, micros) => {
                world.hosts[id].wall_error = world.hosts[id].wall_error.saturating_add(micros)
            }
        }
        Ok(())
    }
}

/// Picks among the bytes that are not zero, since most of a journal is padding.
fn flip_bit(disk: &mut MemoryDisk, pick: u64) -> std::io::Result<()> {
    let mut random = fastrand::Rng::with_seed(pick);
    let mut files = disk.list()?;
    random.shuffle(&mut files);
    for (name, length) in files {
        let bytes = disk.read_at(&name, 0, length as usize)?;
        let written = || (0..).zip(&bytes).filter(|(_, byte)| **byte != 0);
        if let Some((offset, _)) = written().nth(random.usize(..written().count().max(1))) {
            disk.flip_bit(&name, offset);
            break;
        }
    }
    Ok(())
}
