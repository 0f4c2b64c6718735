//! What a manager and the providers that host its circuits' operators say to each other.

use hourglass_services::flow::{Birth, CircuitId, FlowId, Owner};
use hourglass_services::layer::{Attachment, FlowReport, StageSpec};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Assign(Box<Assignment>),
    /// This flow's source is gone for good.
    Detach(FlowId),
    Remove(CircuitId),
}

/// Adds to what a host runs for a circuit. Repeating one does no harm.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub circuit: CircuitId,
    pub owner: Owner,
    /// In the clock of the provider that holds this.
    pub birth: Birth,
    pub serial: u64,
    /// It is all of the host's part, and wants a report on all of it.
    pub whole: bool,
    pub stages: Vec<StageSpec>,
    pub flows: Vec<Attachment>,
    pub running: bool,
}

/// A host's word on its part, given once what it reports is on disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub circuit: CircuitId,
    /// The assignments that this answers.
    pub serials: Vec<u64>,
    pub flows: Vec<FlowReport>,
    /// Why the assignment could not be carried out, as said of the host.
    pub fault: Option<String>,
    /// All that its queries have to warn of.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Report {
    pub fn new(circuit: CircuitId) -> Report {
        Report { circuit, serials: Vec::new(), flows: Vec::new(), fault: None, warnings: Vec::new() }
    }
}
