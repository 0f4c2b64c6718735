//! Fixtures for the unit tests.

use hourglass_model::time::{Now, Time};
use hourglass_model::{CircuitId, ProviderName, Timestamp};
use hourglass_services::layer::ServiceLayer;
use hourglass_storage::memory_disk::MemoryDisk;
use hourglass_storage::{Storage, StorageOptions};

use crate::membership::{Identity, Invite, Membership, Profile, Signer};
use crate::random::digest;
use crate::settings::{Addresses, Role, Settings};

/// The start of 2026.
pub(crate) const WALL: Timestamp = Timestamp::from_micros(1_767_225_600_000_000);

pub(crate) fn name(text: &str) -> ProviderName {
    text.parse().unwrap()
}

pub(crate) fn circuit(byte: u8) -> CircuitId {
    CircuitId::from_random([byte; 16])
}

pub(crate) fn second(second: i64) -> Time {
    Time::from_micros(second * 1_000_000)
}

pub(crate) fn now_at(time: Time) -> Now {
    Now { time, wall: WALL, ..Now::default() }
}

pub(crate) fn storage() -> Storage {
    let options = StorageOptions { segment_bytes: 1 << 16, checkpoint_bytes: 1 << 20, block_bytes: 4096 };
    let (mut storage, _) = Storage::open(Box::new(MemoryDisk::new()), options, 1).unwrap();
    sync(&mut storage);
    storage
}

pub(crate) fn layer(provider: &str) -> ServiceLayer {
    let policy = Settings::new(name(provider)).policy(Role::Core);
    ServiceLayer::load(name(provider), policy, storage(), now_at(Time::ZERO)).unwrap()
}

/// Commits every change made so far.
pub(crate) fn sync(storage: &mut Storage) {
    loop {
        while let Some(job) = storage.poll_sync() {
            storage.on_synced(job.lane, Ok(())).unwrap();
        }
        if storage.is_settled() {
            return;
        }
        storage.flush(storage.deadline().unwrap_or(Time::ZERO)).unwrap();
    }
}

/// A provider's key follows from its name.
fn membership(settings: &Settings, storage: &Storage) -> Membership {
    let name = &settings.default_name;
    let signer = Signer::new(&digest(name.as_str().as_bytes()));
    let identity = Identity::establish(storage, settings, &signer).unwrap();
    let addresses = Addresses { advertised: vec![format!("{name}:16800")], aliases: Vec::new() };
    Membership::load(Profile { identity, signer, addresses, parent: None, instance: 1 }, storage).unwrap()
}

/// The first core of a new network.
pub(crate) fn founder(core: &str, storage: &mut Storage) -> Membership {
    let mut membership = membership(&Settings::new(name(core)), storage);
    membership.save_identity(storage);
    membership.publish_location(storage);
    membership
}

/// A provider that has yet to redeem its invite.
pub(crate) fn invited(invite: &Invite, storage: &Storage) -> Membership {
    membership(&Settings { join: Some(invite.clone()), ..Settings::new(invite.name.clone()) }, storage)
}

/// Has `core` admit a new member, and returns that member with its storage.
pub(crate) fn admit(
    core: &mut Membership,
    member: &str,
    role: Role,
    core_storage: &mut Storage,
) -> (Membership, Storage) {
    let invite = core.issue_invite(name(member), role, [1; 16], core_storage);
    let mut storage = storage();
    let mut member = invited(&invite, &storage);
    let grant = core.redeem(&invite.name, &invite.secret, member.key(), WALL, core_storage).unwrap();
    member.join(core.key(), core.identity().chain(), grant, false, &mut storage).unwrap();
    (member, storage)
}
