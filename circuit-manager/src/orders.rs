//! The messages between a manager and the providers that host its circuits' stages.

use std::collections::BTreeMap;

use hourglass_model::{CircuitId, FlowId, ProviderName, ServiceName};
use hourglass_services::layer::{FlowReport, FragmentSpec, Gauge, HostCapacity, PlanBackup, StageReport};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Assign(Box<Assignment>),
    /// This flow's source is gone for good.
    Detach(FlowId),
    /// Drop the relay of this flow with this fencing token, unless the receiving core is home to one of these providers.
    DropRelay(FlowId, u64, Vec<ProviderName>),
    /// This flow's sink has received everything that it will get.
    Finished(FlowId),
    Remove(CircuitId),
    Survey(Survey),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub serial: u64,
    /// If this lists the stages, it is the host's whole fragment, and the host reports on every flow.
    #[serde(rename = "share")]
    pub fragment: FragmentSpec,
}

/// A host's report on its fragment of a circuit. It is sent once what it reports is on disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub circuit: CircuitId,
    /// The assignments that this answers.
    pub serials: Vec<u64>,
    pub flows: Vec<FlowReport>,
    /// Why the assignment could not be carried out.
    #[serde(rename = "fault")]
    pub error: Option<HostError>,
    /// All current warnings of the circuit's queries at the host.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageReport>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_draining: bool,
    /// One of the circuit's modules or queries has stopped at the host.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
    /// The host has seen this plan version, which is later than the assignment's.
    #[serde(rename = "has_edition", default, skip_serializing_if = "Option::is_none")]
    pub later_version: Option<u64>,
    /// The host holds this plan, which is later than the assignment's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub later_plan: Option<PlanBackup>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_hosts: Vec<LaterHost>,
}

impl Report {
    pub fn new(circuit: CircuitId) -> Report {
        Report {
            circuit,
            serials: Vec::new(),
            flows: Vec::new(),
            error: None,
            warnings: Vec::new(),
            stages: Vec::new(),
            is_draining: false,
            has_failed: false,
            later_version: None,
            later_plan: None,
            later_hosts: Vec::new(),
        }
    }
}

/// Why a host did not carry out an assignment. It is displayed after the host's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum HostError {
    /// Sent on the host's behalf by a provider that has no route to it. The serialized name is part of the protocol.
    #[error("it is out of reach")]
    #[serde(rename = "it is out of reach")]
    Unreachable,
    /// Trying again soon would not help, for this reason.
    #[error("{0}")]
    #[serde(untagged)]
    Refused(String),
}

/// A provider has seen this flow opened with two fencing tokens. The later token, `generation`, leads to `host`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaterHost {
    pub flow: FlowId,
    #[serde(rename = "generation")]
    pub fencing_token: u64,
    pub host: ProviderName,
}

/// Asks a provider for its round trips, its spare capacity, and its measurements of some services.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    pub circuit: CircuitId,
    /// The services to measure, each with the fingerprint of the work that the circuit would share there.
    pub services: BTreeMap<ServiceName, Option<u64>>,
}

/// The reply to a [`Survey`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SurveyReply {
    pub circuit: CircuitId,
    /// `None` if the provider is unreachable, and another has replied on its behalf.
    pub place: Option<(PeerRoundTrips, HostCapacity)>,
    pub gauges: BTreeMap<ServiceName, Gauge>,
}

/// How far a provider is from its peers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PeerRoundTrips {
    /// The provider's home core, if the provider is an edge.
    pub home: Option<ProviderName>,
    /// In microseconds.
    pub round_trips: BTreeMap<ProviderName, u32>,
}

#[cfg(test)]
mod tests {
    use hourglass_model::codec::{decode, encode};

    use super::*;

    #[test]
    fn a_host_error_is_a_plain_string_on_the_wire() {
        let refused = HostError::Refused("its disk is full".to_owned());
        for (error, text) in [(HostError::Unreachable, "it is out of reach"), (refused, "its disk is full")] {
            assert_eq!(encode(&error), encode(text));
            assert_eq!(decode(&encode(text)), Ok(error));
        }
    }
}
