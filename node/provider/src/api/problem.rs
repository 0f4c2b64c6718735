//! Why a request was refused.

use hourglass_circuit_manager::{MoveError, SetupError};
use hourglass_model::Diagnostics;
use hourglass_services::layer::{Full, OffsetError};

/// `detail` gives the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    pub kind: ProblemKind,
    pub detail: String,
    /// The positions of the errors, if the request held HCDL or SQL.
    pub diagnostics: Option<Diagnostics>,
}

impl From<Diagnostics> for Problem {
    fn from(diagnostics: Diagnostics) -> Problem {
        Problem { kind: ProblemKind::Invalid, detail: diagnostics.to_string(), diagnostics: Some(diagnostics) }
    }
}

impl From<Full> for Problem {
    fn from(full: Full) -> Problem {
        ProblemKind::Full.because(full.to_string())
    }
}

impl From<OffsetError> for Problem {
    fn from(error: OffsetError) -> Problem {
        let kind = match error {
            OffsetError::NoInbox => ProblemKind::NotFound,
            OffsetError::Freed(_) => ProblemKind::Gone,
            OffsetError::PastEnd { .. } | OffsetError::BadLogName => ProblemKind::Invalid,
            OffsetError::OtherLog(_) => ProblemKind::Conflict,
            OffsetError::Disk(_) => ProblemKind::Unavailable,
        };
        kind.because(error.to_string())
    }
}

impl From<SetupError> for Problem {
    fn from(error: SetupError) -> Problem {
        let kind = match error {
            SetupError::UnknownAddress(_)
            | SetupError::NoMatch { .. }
            | SetupError::Host { .. }
            | SetupError::NoModule(_)
            | SetupError::NoPlace(_) => ProblemKind::NoMatch,
            SetupError::ConsumerElsewhere { .. } | SetupError::Contradiction(_) | SetupError::TooManyNeeds(_) => {
                ProblemKind::Invalid
            }
            SetupError::NotAllowed { .. } => ProblemKind::Forbidden,
            SetupError::Unreachable(_) => ProblemKind::Unavailable,
            SetupError::Deleted => ProblemKind::Conflict,
        };
        kind.because(error.to_string())
    }
}

impl From<MoveError> for Problem {
    fn from(error: MoveError) -> Problem {
        let kind = match error {
            MoveError::NoOperator(_) => ProblemKind::NotFound,
            MoveError::NotAllowed(_) => ProblemKind::Forbidden,
            MoveError::Refused(_) => ProblemKind::Conflict,
            MoveError::Unavailable(_) => ProblemKind::Unavailable,
        };
        kind.because(error.to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemKind {
    Invalid,
    Forbidden,
    NotFound,
    Conflict,
    Gone,
    TooLarge,
    /// A circuit that is well formed, but that no announced service fits.
    NoMatch,
    /// An idempotency key that was already used for another body.
    KeyReused,
    /// Worth trying again: something that is needed is out of reach, or the provider is stopping.
    Unavailable,
    /// The buffer or the disk is full.
    Full,
}

impl ProblemKind {
    pub fn because(self, detail: impl Into<String>) -> Problem {
        Problem { kind: self, detail: detail.into(), diagnostics: None }
    }
}

/// Checks a name that an application chose for `what`, and that must also serve as one segment of a route.
pub(crate) fn check_chosen_name(what: &str, name: &str, max_bytes: usize) -> Result<(), Problem> {
    if name.trim().is_empty() || name.len() > max_bytes || name.contains(char::is_control) || matches!(name, "." | "..")
    {
        return Err(
            ProblemKind::Invalid.because(format!("a {what}'s name is 1 to {max_bytes} bytes of printable text"))
        );
    }
    Ok(())
}
