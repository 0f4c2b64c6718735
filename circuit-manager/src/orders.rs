//! What a manager and the providers that host its circuits' operators say to each other.

use hourglass_model::{CircuitId, FlowId, ProviderName};
use hourglass_services::layer::{FlowReport, PlanBackup, Share, StageReport};
use serde::{Deserialize, Serialize};

use crate::Survey;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Assign(Box<Assignment>),
    /// This flow's source is gone for good.
    Detach(FlowId),
    /// What is relayed of this flow in this generation is wanted no more, unless the core is home to one of these.
    DropRelay(FlowId, u64, Vec<ProviderName>),
    /// This flow's sink has had all that it will get.
    Finished(FlowId),
    Remove(CircuitId),
    Survey(Survey),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub serial: u64,
    /// One that lists the stages is all of the host's part, and wants a report on all of it.
    pub share: Share,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageReport>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_draining: bool,
    /// A module or a query of the circuit's has stopped there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
    /// It has had this edition of the circuit, which is later than the assignment's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub has_edition: Option<u64>,
    /// It has had this plan of the circuit, which is later than the assignment's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub later_plan: Option<PlanBackup>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_hosts: Vec<LaterHost>,
}

/// Two generations of this flow have met at a provider, and the later one leads to `host`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaterHost {
    pub flow: FlowId,
    pub generation: u64,
    pub host: ProviderName,
}

impl Report {
    /// The fault with which a provider on the way answers for a host that it cannot reach.
    pub const OUT_OF_REACH: &str = "it is out of reach";

    pub fn new(circuit: CircuitId) -> Report {
        let (serials, flows, fault, warnings, stages, is_draining, has_failed, has_edition, later_plan, later_hosts) =
            Default::default();
        Report {
            circuit,
            serials,
            flows,
            fault,
            warnings,
            stages,
            is_draining,
            has_failed,
            has_edition,
            later_plan,
            later_hosts,
        }
    }
}
