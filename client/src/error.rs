//! Errors, grouped by what the caller can do about them.

use serde::Deserialize;

use crate::ServiceError;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The node answered, and refused.
    #[error("{}", .0.detail)]
    Problem(Box<Problem>),
    /// No whole answer came. The request may or may not have taken effect.
    #[error(
        "cannot reach a node at {api}: {cause}; start one with `hourglass node`, \
         or give its address with --api or HOURGLASS_API"
    )]
    #[non_exhaustive]
    Unreachable {
        /// The URL that was tried.
        api: String,
        /// What the system said.
        cause: String,
    },
    /// Something answered, but not as a node does.
    #[error("the answer is not a Hourglass node's ({0}); check that the address is a node's API")]
    Unexpected(String),
    /// An argument cannot be used. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// A value does not go into JSON, or JSON does not go into the type that was asked for.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    /// A [`Service`](crate::Service) failed, or its saved state no longer fits its type.
    #[error("the service failed: {0}")]
    Service(ServiceError),
    /// The client's [`Stopper`](crate::Stopper) was used. A request under way may or may not have taken effect.
    #[error("stopped")]
    Stopped,
}

impl Error {
    /// The HTTP status, if the node refused.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Problem(problem) => Some(problem.status),
            _ => None,
        }
    }

    /// Whether the node is away or not ready, so that the same request is worth making again.
    pub fn is_transient(&self) -> bool {
        // 502 and 504 are how a reverse proxy says that the node behind it is away.
        matches!(self, Self::Unreachable { .. }) || matches!(self.status(), Some(502..=504))
    }
}

/// An RFC 9457 problem document.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Problem {
    /// The HTTP status.
    pub status: u16,
    /// The document's `type`, such as `urn:hourglass:problem:not-found`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The kind, in words.
    pub title: String,
    /// The cause and the fix.
    pub detail: String,
    /// The bad line of a body of items, from 1.
    pub line: Option<u64>,
    /// Every error in a text of HCDL or SQL.
    pub faults: Vec<Fault>,
}

/// One error in a text of HCDL or SQL.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Fault {
    /// From 1.
    pub line: u64,
    /// From 1.
    pub column: u64,
    /// The cause and the fix.
    pub message: String,
}
