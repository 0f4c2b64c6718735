//! The interface of a sink.

use std::io;

use hourglass_client::Line;
use serde::{Deserialize, Serialize};

use crate::ApiError;

/// A destination for a circuit's lines. It reports its health to its `Reporter`.
///
/// A line is acknowledged, and so freed at the node, only after the sink has returned a cursor at or past it.
pub trait Sink: Send {
    /// Finishes the page that an earlier run left half written, if there is one, and returns the cursor after it.
    fn resume(&mut self) -> Result<Cursor, SinkError> {
        Ok(Cursor::default())
    }

    /// Writes a page, and returns the cursor through which the lines are done. That is the end of the page, unless the
    /// sink has become [full](Self::is_full). It may block for as long as it retries, but must give up on a stop.
    fn write(&mut self, page: &Page) -> Result<Cursor, SinkError>;

    /// Whether it has all the items that it wants, as with `--count`.
    fn is_full(&self) -> bool;

    /// Called once, if the circuit has an end and no more pages will come.
    fn end_range(&mut self, end: RangeEnd) -> Result<(), SinkError>;
}

/// Consecutive lines of a circuit.
pub struct Page {
    pub lines: Vec<Line>,
    /// What may be acknowledged once all the lines are written.
    pub through: Cursor,
}

/// A position in a circuit's lines. The default is wherever the last acknowledgement left off.
///
/// Sinks store it, and its JSON is that of the client's `Position`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The offset of the line before the position.
    pub offset: Option<u64>,
    /// Identifies the log that the line was read from, so that a node restored from a backup can refuse the cursor.
    pub log: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RangeEnd {
    Complete,
    /// A producer is out of reach, and the consumer has stopped waiting for it.
    Abandoned,
}

#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    #[error(transparent)]
    Node(#[from] ApiError),
    #[error(transparent)]
    Output(#[from] io::Error),
}

impl Page {
    /// The cursor just after one of its lines.
    pub fn cursor_after(&self, line: &Line) -> Cursor {
        Cursor { offset: Some(line.offset()), log: self.through.log.clone() }
    }
}
