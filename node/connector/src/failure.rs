//! Why a connector or a command failed.

use std::fmt::Display;
use std::io;

use hourglass_runtime::error::NodeError;

use crate::{ApiError, ErrorKind};

/// A message for the user, and whether the user's input was the cause.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    message: String,
    is_bad_input: bool,
}

impl Failure {
    /// Bad arguments or bad input. A command exits with 2.
    pub fn bad_input(message: impl Display) -> Self {
        Self { message: message.to_string(), is_bad_input: true }
    }

    /// Anything else. A command exits with 1.
    pub fn other(message: impl Display) -> Self {
        Self { message: message.to_string(), is_bad_input: false }
    }

    /// A failed write to the output. It is no failure if the reader has had enough and closed the pipe, as `head` does.
    pub fn unless_closed(error: io::Error) -> Result<(), Self> {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Ok(()),
            _ => Err(Self::other(format!("cannot write the output: {error}"))),
        }
    }

    pub fn is_bad_input(&self) -> bool {
        self.is_bad_input
    }

    /// The same failure, with one more line for the user.
    pub fn with_note(self, note: impl Display) -> Self {
        Self { message: format!("{}\n{note}", self.message), ..self }
    }

    /// The same failure with an empty message, for when the message has been logged and only the exit code is needed.
    pub fn without_message(self) -> Self {
        Self { message: String::new(), ..self }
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

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        match error.kind {
            ErrorKind::Invalid | ErrorKind::Unusable | ErrorKind::TooLarge => Self::bad_input(error),
            _ => Self::other(error),
        }
    }
}

impl From<hourglass_client::Error> for Failure {
    fn from(error: hourglass_client::Error) -> Self {
        ApiError::from(error).into()
    }
}
