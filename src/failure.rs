//! Why a command failed, and the exit code that says so.

use std::fmt;
use std::process::ExitCode;

use hourglass_runtime::error::NodeError;

use crate::terminal::say;

/// What a command tells the user before it exits.
#[derive(Debug)]
pub(crate) struct Failure {
    message: String,
    code: u8,
}

impl Failure {
    /// Bad arguments or bad input: exit 2.
    pub(crate) fn bad_input(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), code: 2 }
    }

    /// Anything else: exit 1.
    pub(crate) fn other(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), code: 1 }
    }

    /// The same failure, with one more line for the user.
    pub(crate) fn with_note(self, note: impl fmt::Display) -> Self {
        Self { message: format!("{}\n{note}", self.message), ..self }
    }

    /// The user has heard of it by another way, so only its exit code is left.
    pub(crate) fn told(self) -> Self {
        Self { message: String::new(), ..self }
    }

    /// Tells the user, and gives the exit code.
    pub(crate) fn report(self) -> ExitCode {
        if !self.message.is_empty() {
            say(&self.message);
        }
        ExitCode::from(self.code)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<NodeError> for Failure {
    fn from(error: NodeError) -> Self {
        match error {
            NodeError::Settings(_) => Self::bad_input(error),
            NodeError::Failed(_) => Self::other(error),
        }
    }
}

impl From<hourglass_client::Error> for Failure {
    fn from(error: hourglass_client::Error) -> Self {
        use hourglass_client::Error;
        match (&error, error.status()) {
            (Error::Invalid(_), _) | (_, Some(400 | 413 | 415)) => Self::bad_input(error),
            _ => Self::other(error),
        }
    }
}
