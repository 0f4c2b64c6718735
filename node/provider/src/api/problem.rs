//! Why a request was refused.

use hourglass_model::Faults;

/// `detail` names the cause and the mend.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    pub kind: ProblemKind,
    pub detail: String,
    /// Where in a text the cause lies, if it is in one.
    pub faults: Option<Faults>,
}

impl From<Faults> for Problem {
    fn from(faults: Faults) -> Problem {
        Problem { kind: ProblemKind::Invalid, detail: faults.to_string(), faults: Some(faults) }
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
    /// The buffer or the disk.
    Full,
}

impl ProblemKind {
    pub fn because(self, detail: impl Into<String>) -> Problem {
        Problem { kind: self, detail: detail.into(), faults: None }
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
