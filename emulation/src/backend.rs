//! The environment that a scenario runs in: virtual providers, or real processes.
//!
//! The applications and the faults are written once, as async tasks over a [`Backend`]. The virtual backend polls all tasks
//! on one thread, in an order that the seed fixes. The real backend gives each task a thread, on which every call blocks.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_client::{Line, Service};
use hourglass_model::{ProviderName, Timestamp};

use crate::network::{HostId, Way};
use crate::report::Placed;
use crate::scenario::{Circuit, Offer, ProviderId};

/// A new backend has every provider running and joined, and every link shaped. A provider's [`HostId`] is its id.
pub trait Backend: Sized {
    /// A consumer's read position in a circuit. The default is just after the last acknowledgement.
    type Reader: Default;

    /// Runs all of the tasks at once, until task 0 has ended. The other tasks are then stopped wherever they are:
    /// their calls may fail, and their sleeps never return.
    fn run_tasks(&self, tasks: &impl TaskSet);

    /// Makes this moment the scenario's time zero, and starts the links' traces. Returns the true wall time.
    fn begin(&self) -> Timestamp;
    /// The time since time zero. Before [`begin`](Self::begin), the time since some earlier moment.
    fn now(&self) -> Duration;
    async fn sleep_until(&self, time: Duration);

    /// Announces a service whose lease never lapses.
    async fn announce(&self, offer: &Offer, is_operator: bool) -> Result<(), Refusal>;
    /// Each reading is a JSON object. All are accepted or none. `key` is an idempotency key.
    async fn post(&self, offer: &Offer, readings: &[String], key: u64) -> Result<(), Refusal>;
    async fn end(&self, offer: &Offer) -> Result<(), Refusal>;
    /// Announces an operator and runs it, through any fault. Returns only if the service itself fails, with the reason.
    async fn operate(&self, offer: &Offer, service: impl Service + Clone) -> String;

    /// Uploads the circuit's modules, and opens the circuit under its name.
    async fn open(&self, circuit: &Circuit) -> Result<(), Refusal>;
    /// Waits for lines after the reader's position, renewing the lease meanwhile, and advances the reader past them.
    /// Returns no lines once the circuit is complete.
    async fn read(&self, circuit: &Circuit, reader: &mut Self::Reader) -> Result<Vec<Line>, Refusal>;
    async fn acknowledge(&self, circuit: &Circuit, reader: &Self::Reader) -> Result<(), Refusal>;
    async fn delete(&self, circuit: &Circuit) -> Result<(), Refusal>;
    /// Where the circuit's operators run, according to its manager.
    async fn placement(&self, circuit: &Circuit) -> Result<Vec<Placed>, Refusal>;
    async fn move_operator(&self, circuit: &Circuit, operator: &str, to: &ProviderName) -> Result<(), Refusal>;
    /// Drains `provider`, or undoes that, by a request to `core`. Returns the modules that `provider` still runs.
    async fn drain(&self, core: ProviderId, provider: &ProviderName, is_draining: bool) -> Result<Copies, Refusal>;

    async fn status(&self, provider: ProviderId) -> Result<Status, Refusal>;
    /// Returns how many of the scenario's circuits the provider manages or has a fragment of, and how many the registry
    /// lists when it is asked at that provider.
    async fn circuit_state(&self, provider: ProviderId) -> Result<(usize, usize), Refusal>;

    /// The error says why the change could not be made, such as a provider that refuses to start.
    async fn change(&self, change: Change) -> Result<(), String>;
    /// The bytes of each of a provider's files, if the backend can read them all at one moment.
    fn files(&self, _: ProviderId) -> Option<Vec<Vec<u8>>> {
        None
    }
    /// The providers that have exited by themselves since the last call, each with the reason.
    fn take_failures(&self) -> Vec<(ProviderId, String)>;
    /// The bytes that have arrived from one provider at another, with their TCP/IP headers.
    fn carried(&self) -> BTreeMap<(HostId, HostId), u64>;
}

/// The modules that run on a provider, each given by its circuit's manager and name.
pub type Copies = Vec<(String, Option<String>)>;

/// A set of numbered tasks that run at once.
pub trait TaskSet: Sync {
    /// How many tasks there are.
    fn count(&self) -> usize;
    async fn run_task(&self, task: usize, backend: &impl Backend);
}

#[derive(Debug)]
pub struct Status {
    pub backlog_items: u64,
    pub relayed_items: u64,
    /// The age in seconds of the oldest item in the backlog or a relay.
    pub longest_wait: f64,
    pub unclaimed_items: u64,
    /// Whether the provider has a link to any peer.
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

/// One step of a fault. For one provider, only one step that stops it, starts it or touches its files runs at a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Cut(Way),
    Heal(Way),
    Throttle(Way, Option<u64>),
    /// SIGTERM. This and the next two do nothing to a provider that is not running.
    Stop(ProviderId),
    Kill(ProviderId),
    CutPower(ProviderId),
    /// The provider must not be running.
    Start(ProviderId),
    /// Takes a snapshot of the provider's files, whether it runs or not. The caller chooses the backup's number.
    Backup(ProviderId, usize),
    /// Replaces a stopped provider's files and key with those of the numbered backup.
    Restore(ProviderId, usize),
    /// Deletes a stopped provider's files and key. The second provider invites it anew.
    Wipe(ProviderId, ProviderId),
    /// The number picks the byte, among all of the provider's journals, snapshots and segments.
    FlipBit(ProviderId, u64),
    /// Truncates a stopped provider's newest journal to this fraction of its length, or with `None` deletes it.
    LoseJournal(ProviderId, Option<f64>),
    /// Revokes the first provider, by a request to the second.
    Revoke(ProviderId, ProviderId),
    /// The provider keeps its files and its key, and next starts with a new invite from the second provider.
    InviteBack(ProviderId, ProviderId),
    FillDisk(ProviderId, bool),
    FailSyncs(ProviderId, bool),
    StepClock(ProviderId, i64),
}
