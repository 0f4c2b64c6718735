//! What a run showed. As JSON, a [`Report`] is what `--json` prints and what `report.json` holds.
//!
//! Two virtual runs with one seed give identical reports. Times are in seconds from the scenario's start.

mod charts;
mod findings;
mod page;
mod plot;
mod scale;
mod tables;
#[cfg(test)]
mod tests;
mod text;
mod words;

use std::time::Duration;

use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub ledger: Ledger,
    /// Nothing is lost, duplicated, reordered, altered or misdirected, and there is no problem.
    pub balanced: bool,
    /// What went wrong, one sentence each: an unbalanced ledger, a node that gave up, circuit state left behind.
    pub problems: Vec<String>,
    /// What a planner should know, though no promise was broken: a buffer that filled, a patient with nowhere to go.
    pub warnings: Vec<String>,
    pub title: String,
    pub description: String,
    pub mode: Mode,
    pub seed: u64,
    /// How long producers published.
    pub duration_s: f64,
    /// When the last reading had arrived, or the wait for it ended.
    pub settled_s: f64,
    pub size: Size,
    /// From a reading's being posted to its being read, over all circuits. `None` if nothing arrived.
    pub delay: Option<Delay>,
    pub reference: Option<Reference>,
    pub producers: Vec<ProducerReport>,
    pub circuits: Vec<CircuitReport>,
    /// Each pair of providers that exchanged anything.
    pub links: Vec<LinkReport>,
    /// In the order of their starts, lapses of coverage included.
    pub faults: Vec<FaultReport>,
    /// The moves that the scenario asked for, in the order in which they were due.
    pub moves: Vec<MoveReport>,
    /// In the order in which they were picked up. Empty without ambulances.
    pub patients: Vec<PatientReport>,
    pub series: Series,
}

/// `accepted` is the sum of `delivered`, `unwanted`, `reported`, `erased` and `lost`. A reading counts once, under its
/// worst fate on any circuit. The other figures count lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Ledger {
    /// Readings that a provider acknowledged to their producer.
    pub accepted: u64,
    /// Reached every circuit that they were owed to.
    pub delivered: u64,
    /// Missing, with no gap to tell the consumer, or with a gap that nothing in the scenario explains.
    pub lost: u64,
    pub duplicated: u64,
    pub reordered: u64,
    /// Not what the producer posted.
    pub altered: u64,
    /// Reached a circuit that did not ask for them, such as the wrong hospital's.
    pub misdirected: u64,
    /// Owed to no circuit: filtered out, or from before any was opened.
    pub unwanted: u64,
    /// Missing, and the consumer was told by a gap.
    pub reported: u64,
    /// An unsent tail that a wipe, a restore, a death or damage removed without trace.
    pub erased: u64,
    /// Delivered again after the consumer was told that a provider had been wiped or restored.
    pub repeated: u64,
    /// All the readings that consumers read. One that two circuits got counts twice.
    pub deliveries: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Virtual,
    Real,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Size {
    pub cores: usize,
    pub edges: usize,
    pub services: usize,
    pub circuits: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Delay {
    pub median_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

/// A published recovery time, to be shown beside that of the outage which ended last.
#[derive(Debug, Serialize)]
pub struct Reference {
    /// Such as "the Hourglass paper".
    pub source: String,
    pub recovery_s: f64,
}

#[derive(Debug, Serialize)]
pub struct ProducerReport {
    pub endpoint: String,
    #[serde(flatten)]
    pub ledger: Ledger,
    /// Readings that were due, and that its provider had not accepted by the end.
    pub unaccepted: u64,
}

#[derive(Debug, Serialize)]
pub struct CircuitReport {
    pub provider: String,
    pub name: String,
    /// For this circuit alone: `accepted` is what it was owed, and nothing is `unwanted`.
    #[serde(flatten)]
    pub ledger: Ledger,
    pub gaps: u64,
    /// The dispatch service's orders that it read. They are not readings, so the ledger leaves them out.
    pub orders: u64,
    /// For a query's rows, the delay is measured from the end of the window.
    pub delay: Option<Delay>,
    /// Also set for a circuit with modules, whose outputs then count as rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query: Option<QueryReport>,
    /// Where the operators ran at the end.
    pub operators: Vec<Placed>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Placed {
    pub id: String,
    pub kind: String,
    pub provider: String,
}

#[derive(Debug, Serialize)]
pub struct MoveReport {
    pub circuit: String,
    pub operator: String,
    pub to: String,
    pub at_s: f64,
    /// `None` if it was refused, or was still being tried when the scenario's duration ended.
    pub done_s: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct QueryReport {
    /// The final rows, once the revisions are applied.
    pub rows: u64,
    pub provisional_rows: u64,
    pub revisions: u64,
    /// The readings that came too late to be counted.
    pub late: u64,
    /// False where a gap or a loss of data leaves open which readings the query had.
    #[serde(rename = "checked")]
    pub is_checked: bool,
    pub last_rows: Vec<String>,
}

/// Bytes that arrived, with encryption and TCP/IP headers, but not TCP's own acknowledgements.
#[derive(Debug, Serialize)]
pub struct LinkReport {
    /// The edge, if one of the two providers is an edge.
    pub from: String,
    pub to: String,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// Both ways together, in the interval that ends at each of [`Series::time_s`].
    pub bytes: Vec<u64>,
}

#[derive(Debug, Serialize)]
pub struct FaultReport {
    pub provider: String,
    /// A fault's `kind`, or `coverage`.
    pub kind: &'static str,
    /// What else there is to say, such as "up only" or "from the backup at 10s". Mostly empty.
    pub detail: String,
    pub from_s: f64,
    /// Equal to `from_s` for a fault that takes no time, and `None` for a death.
    pub until_s: Option<f64>,
    /// Deliveries from or to this provider that were outstanding at its end.
    pub waiting: u64,
    /// From the fault's end to the first of those deliveries, and to the last. `None` if there were none, or it never
    /// came.
    pub resumed_s: Option<f64>,
    pub recovered_s: Option<f64>,
}

#[derive(Debug, Default, Serialize)]
pub struct PatientReport {
    pub ambulance: String,
    /// Counts from 1 in each ambulance.
    pub patient: u32,
    pub need: String,
    pub picked_up_s: f64,
    /// When the crew heard where to go.
    pub ordered_s: Option<f64>,
    pub arrived_s: Option<f64>,
    pub hospital: Option<String>,
    pub distance_km: Option<f64>,
    /// The crew could wait no longer, and no hospital that treats this need had room.
    pub over_capacity: bool,
    pub readings: u64,
}

/// Samples at even intervals. Every list has one value for each of `time_s`.
#[derive(Debug, Default, Serialize)]
pub struct Series {
    pub time_s: Vec<f64>,
    pub providers: Vec<ProviderSeries>,
    /// Of the readings that were read in the interval which ends at each time. `None` if there were none.
    pub delay_median_ms: Vec<Option<f64>>,
    pub delay_max_ms: Vec<Option<f64>>,
}

/// One provider's samples, from its own `status`.
#[derive(Debug, Serialize)]
pub struct ProviderSeries {
    pub name: String,
    pub is_core: bool,
    /// `None` while it was not running.
    pub backlog: Vec<Option<u64>>,
    /// Whether it had a link to any peer. False while it was not running.
    pub connected: Vec<bool>,
}

/// Rounded down to a millisecond.
pub(crate) fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1e3
}
