//! Copies a circuit's lines to the output, across restarts of the node.
//!
//! A position is offered for acknowledgement only once every line up to it has been flushed.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hourglass_client::{CircuitState, Client, Error, Line, Lines, NoticeKind, Position, Stopper};

use super::output::Output;
use super::post::Poster;
use crate::terminal::say;

/// Between tries: a restarted node is found again well within a second.
const PAUSE: Duration = Duration::from_millis(200);
/// Bounds what a crash repeats, and what rows hold in memory, when lines come faster than they are printed.
const FLUSH_BYTES: usize = 256 << 10;

pub(super) struct Reader<W> {
    pub circuit: String,
    /// For the open read. Stopping it makes the reader finish with the lines that are there.
    pub following: Client,
    /// For all else. Stopping both ends the reader at once.
    pub client: Client,
    pub stopper: Stopper,
    pub output: Output<W>,
    /// If there is one, the output goes to its tray.
    pub poster: Option<Poster>,
    /// Items still to print, under `--count`.
    pub wanted: Option<u64>,
    pub flushed: Flushed,
}

/// Why the reader finished.
pub(super) enum Ending {
    Counted,
    /// With how many of its windows failed.
    Complete(u64),
    /// It stopped following, and printed what was there.
    Drained,
    /// A query has stopped, for this reason.
    Failed(String),
    Node(Error),
    Output(io::Error),
}

/// The position through which the output has been flushed.
#[derive(Clone, Default)]
pub(super) struct Flushed(Arc<Mutex<Position>>);

impl Flushed {
    pub fn get(&self) -> Position {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn set(&self, position: &Position) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone_from(position);
    }
}

impl<W: Write> Reader<W> {
    pub fn run(mut self) -> Ending {
        if self.wanted == Some(0) {
            return Ending::Counted;
        }
        let mut is_away = false;
        loop {
            match self.read(&mut is_away) {
                Ok(()) => {}
                Err(Ending::Node(error)) if error.is_transient() => {
                    if !std::mem::replace(&mut is_away, true) {
                        say("the node is away; waiting for it to come back");
                    }
                }
                Err(ending) => return ending,
            }
            if let Err(stopped) = self.stopper.sleep(PAUSE) {
                return Ending::Node(stopped);
            }
        }
    }

    /// One open read. `Ok` if it ended for no lasting reason, as when the node stops.
    fn read(&mut self, is_away: &mut bool) -> Result<(), Ending> {
        if let Some(poster) = self.poster.as_mut().filter(|_| self.flushed.get().offset().is_none()) {
            self.flushed.set(&poster.resume(&self.client, &self.stopper).map_err(Ending::Node)?);
        }
        let lines = self.following.items(&self.circuit, &self.flushed.get());
        if lines.is_ok() && std::mem::take(is_away) {
            say("the node is back");
        }
        let ending = match self.copy(lines) {
            Ok(()) if self.client.circuit(&self.circuit).map_err(Ending::Node)?.state == CircuitState::Complete => {
                Ending::Complete(0)
            }
            Err(Ending::Node(Error::Stopped)) => Ending::Drained,
            other => return other,
        };
        // Lines may have been delivered between the end of the read and the question about the state.
        self.copy(self.client.items_so_far(&self.circuit, &self.flushed.get()))?;
        match ending {
            Ending::Complete(_) => Err(Ending::Complete(self.output.sum_up())),
            // A webhook has only lines that have an offset to resume from.
            _ if self.poster.is_some() || self.stopper.is_stopped() => Err(ending),
            _ => Err(self.output.write_stalled_rows().map_or_else(Ending::Output, |()| ending)),
        }
    }

    fn copy(&mut self, lines: Result<Lines, Error>) -> Result<(), Ending> {
        let mut lines = lines.map_err(Ending::Node)?;
        let mut unflushed = 0;
        let outcome = loop {
            let before = self.poster.is_some().then(|| lines.reached().clone());
            let line = match lines.next() {
                Some(Ok(line)) => line,
                Some(Err(error)) => break Err(Ending::Node(error)),
                None => break Ok(()),
            };
            let is_counted = self.output.write(&line).map_err(Ending::Output)?;
            if let Line::Notice(notice) = &line
                && notice.kind == NoticeKind::Failed
                && notice.window.is_none()
            {
                // It is not acknowledged, so a named circuit says so again next time.
                self.flush(&before.unwrap_or_else(|| self.flushed.get()))?;
                return Err(Ending::Failed(notice.reason.clone().unwrap_or_default()));
            }
            if let Some(wanted) = self.wanted.as_mut().filter(|_| is_counted) {
                *wanted -= 1;
                if *wanted == 0 {
                    break Err(Ending::Counted);
                }
            }
            unflushed += line.raw().len();
            if !lines.has_buffered() || unflushed >= FLUSH_BYTES {
                self.flush(lines.reached())?;
                unflushed = 0;
            }
        };
        self.flush(lines.reached())?;
        outcome
    }

    fn flush(&mut self, through: &Position) -> Result<(), Ending> {
        self.output.flush().map_err(Ending::Output)?;
        if let Some(poster) = &mut self.poster {
            poster.send(through, &self.client, &self.stopper).map_err(Ending::Node)?;
        }
        self.flushed.set(through);
        Ok(())
    }
}
