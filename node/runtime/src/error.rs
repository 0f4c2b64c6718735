//! The error that ends a node or a mote proxy.

use std::fmt::Display;

/// Why a node did not start, or did not stop cleanly.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    /// A flag or a config key is wrong.
    #[error("{0}")]
    Settings(String),
    #[error("{0}")]
    Failed(String),
}

pub fn cannot_start(error: impl Display) -> NodeError {
    NodeError::Failed(format!("cannot start: {error}"))
}
