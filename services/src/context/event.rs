//! What the service layer asks of the provider around it.

use hourglass_link::Lane;
use hourglass_model::{CircuitId, FlowId, ProviderName, ServiceName};

use crate::flow::{FlowMessage, FlowSpec};

/// A log that an application reads: a consumer's lines, or an operator's input.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InboxId {
    Circuit(CircuitId),
    Operator(ServiceName),
}

#[derive(Debug)]
pub enum Event {
    Send {
        peer: ProviderName,
        lane: Lane,
        message: FlowMessage,
    },
    /// Acknowledgements that no sender is blocked on, so the link may delay and batch them.
    DelayableAcks {
        peer: ProviderName,
        message: FlowMessage,
    },
    /// The service's registry listing has changed, or the service is gone.
    ServiceChanged(ServiceName),
    /// The health of a flow whose sink is here has changed.
    FlowChanged(FlowId),
    /// The warnings of the circuit's queries or filters have changed.
    WarningsChanged(CircuitId),
    /// The reports of the circuit's stages have changed.
    StagesChanged(CircuitId),
    /// Ask a manager for the next piece of a Wasm module.
    Fetch {
        from: ProviderName,
        hash: String,
        offset: u64,
    },
    /// There may be more to read, or the inbox is gone.
    Readable(InboxId),
    /// An ended producer is due to be deleted. Find out up to when every member has seen this provider's listings.
    RequestSeenByAll,
    /// Ask a manager whether these circuits still exist, since nothing else would tell their fragments here.
    Inquire {
        manager: ProviderName,
        circuits: Vec<CircuitId>,
    },
    /// Two specs of a flow conflict. This one has the higher fencing token, which the manager may have forgotten.
    Superseded(Box<FlowSpec>),
}
