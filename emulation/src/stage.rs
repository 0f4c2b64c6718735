//! What a scenario is played on: virtual providers, or real processes.
//!
//! The applications and the faults are written once, as futures over a [`Stage`]. The virtual stage polls them all on
//! one thread, in an order that the seed fixes. The real one gives each a thread, on which every call simply blocks.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_client::{Line, Service};
use hourglass_model::{ProviderName, Timestamp};

use crate::network::{HostId, Way};
use crate::report::Placed;
use crate::scenario::{Circuit, Offer, ProviderId};

/// It comes with every provider running and a member, and every link shaped. A provider's [`HostId`] is its id.
pub trait Stage: Sized {
    /// A consumer's place in a circuit. The default is just after its last acknowledgement.
    type Reader: Default;

    /// Plays all of a cast's parts at once, until part 0 has ended. The others are then stopped wherever they are:
    /// their calls may fail, but no sleep of theirs returns.
    fn perform(&self, cast: &impl Cast);

    /// Makes this moment the scenario's time zero, and starts the links' traces. Gives the time by a clock that is right.
    fn begin(&self) -> Timestamp;
    /// From time zero; before that, from any earlier moment.
    fn now(&self) -> Duration;
    async fn sleep_until(&self, time: Duration);

    /// It lasts until it is ended.
    async fn announce(&self, offer: &Offer, is_operator: bool) -> Result<(), Refusal>;
    /// Each reading is a JSON object. All are accepted or none, and under one key only once.
    async fn post(&self, offer: &Offer, readings: &[String], key: u64) -> Result<(), Refusal>;
    async fn end(&self, offer: &Offer) -> Result<(), Refusal>;
    /// Announces an operator and feeds it, through any fault. It returns only if the service itself fails, with why.
    async fn operate(&self, offer: &Offer, service: impl Service + Clone) -> String;

    /// Uploads its modules, and puts it under its name.
    async fn open(&self, circuit: &Circuit) -> Result<(), Refusal>;
    /// Waits until there are lines after the reader's place, keeping the lease meanwhile, and moves it past them.
    /// Returns none once the circuit is complete.
    async fn read(&self, circuit: &Circuit, reader: &mut Self::Reader) -> Result<Vec<Line>, Refusal>;
    async fn acknowledge(&self, circuit: &Circuit, reader: &Self::Reader) -> Result<(), Refusal>;
    async fn delete(&self, circuit: &Circuit) -> Result<(), Refusal>;
    /// Where its manager says that its operators run.
    async fn placement(&self, circuit: &Circuit) -> Result<Vec<Placed>, Refusal>;
    async fn move_operator(&self, circuit: &Circuit, operator: &str, to: &ProviderName) -> Result<(), Refusal>;
    /// Asked at `core`. Gives the manager and the name of the circuit of each module that `provider` still has.
    async fn drain(&self, core: ProviderId, provider: &ProviderName, is_draining: bool) -> Result<Copies, Refusal>;

    async fn status(&self, provider: ProviderId) -> Result<Status, Refusal>;
    /// How many of the scenario's circuits it manages or has a part in, and how many the registry lists when asked there.
    async fn circuit_state(&self, provider: ProviderId) -> Result<(usize, usize), Refusal>;

    /// The error says why the change could not be made, such as a provider that refuses to start.
    async fn change(&self, change: Change) -> Result<(), String>;
    /// The bytes of each of a provider's files, if the stage can read them all at one moment.
    fn files(&self, _: ProviderId) -> Option<Vec<Vec<u8>>> {
        None
    }
    /// Why providers have ended by themselves since this was last asked.
    fn take_failures(&self) -> Vec<(ProviderId, String)>;
    /// The bytes that have arrived from one provider at another, with their TCP/IP headers.
    fn carried(&self) -> BTreeMap<(HostId, HostId), u64>;
}

pub type Copies = Vec<(String, Option<String>)>;

pub trait Cast: Sync {
    fn parts(&self) -> usize;
    async fn play(&self, part: usize, stage: &impl Stage);
}

#[derive(Debug)]
pub struct Status {
    pub backlog_items: u64,
    pub relayed_items: u64,
    /// In seconds, of the oldest among those two.
    pub longest_wait: f64,
    pub unclaimed_items: u64,
    /// To any peer.
    pub is_connected: bool,
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// No answer came, or 503. The request may or may not have taken effect.
    Away,
    /// 507.
    Full,
    /// 404.
    NotFound,
    /// 409.
    Conflict,
    /// 410.
    Gone,
    /// Trying again will not help, unless the network changes.
    Other,
}

/// One step of a fault. No two that stop, start or touch the files of one provider are under way at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Cut(Way),
    Heal(Way),
    Throttle(Way, Option<u64>),
    /// SIGTERM. This and the next two do nothing to a provider that is not running.
    Stop(ProviderId),
    Kill(ProviderId),
    CutPower(ProviderId),
    /// It is not running.
    Start(ProviderId),
    /// Copies its files as they are at one moment, whether it runs or not, under a number of the caller's.
    Backup(ProviderId, usize),
    /// It is not running. Its files and its key become those of that backup.
    Restore(ProviderId, usize),
    /// It is not running. It loses its files and its key, and is invited anew by the second provider.
    Wipe(ProviderId, ProviderId),
    /// The number picks the byte, among all of its journals, snapshots and segments.
    FlipBit(ProviderId, u64),
    /// It is not running. Its newest journal is cut to this fraction, or deleted.
    LoseJournal(ProviderId, Option<f64>),
    /// At the second provider.
    Revoke(ProviderId, ProviderId),
    /// It keeps its files and its key, and starts next with a new invite from the second provider.
    InviteBack(ProviderId, ProviderId),
    FillDisk(ProviderId, bool),
    FailSyncs(ProviderId, bool),
    StepClock(ProviderId, i64),
}
