//! The work behind each request of the API. Each module borrows only the parts of the node that its requests need, and
//! returns a result: the node decides when the reply is sent.

mod circuit_views;
mod circuits;
pub(crate) mod permissions;
mod proxies;
mod reads;
pub(crate) mod services;

use hourglass_model::ProviderName;

pub(crate) use self::circuits::{CircuitRequest, Circuits};
pub(crate) use self::proxies::ProxyRequests;
pub(crate) use self::reads::{Read, ReadResult};
use crate::api::{Answer, Problem, ProblemKind};

/// When a request that succeeded gets its reply.
pub(crate) enum Outcome {
    Now(Answer),
    /// Once every change made so far is on disk.
    AfterSync(Answer),
    /// The reply has been arranged already, usually by adding the request to [`Waiting`](crate::waiting::Waiting).
    Later,
}

pub(crate) fn stopping() -> Problem {
    ProblemKind::Unavailable.because("the node is stopping or starting over; try again in a moment")
}

pub(crate) fn out_of_reach(provider: &ProviderName) -> Problem {
    ProblemKind::Unavailable.because(format!("`{provider}` is out of reach; try again when it is back"))
}
