//! Copies a circuit's pages to a sink, across restarts of the node.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hourglass_client::{CircuitState, Line, Notice, NoticeKind};
use tokio::sync::watch;

use crate::{ApiError, Context, Cursor, NodeApi, Page, Pages, RangeEnd, Sink, SinkError};

/// With this delay, a restarted node is found again well within a second.
const RETRY_DELAY: Duration = Duration::from_millis(200);

pub(crate) struct Reader<S> {
    circuit: String,
    /// Its node is interrupted by its stop.
    context: Context,
    /// The node for the open read. Interrupting only this makes the reader finish with the lines that are there.
    following: Arc<dyn NodeApi>,
    sink: S,
    /// The cursor through which the sink is done. Another thread acknowledges it.
    done: watch::Sender<Cursor>,
    failed_windows: u64,
    is_node_away: bool,
}

/// Why the reader finished.
pub(crate) enum Ending {
    SinkFull,
    Complete {
        failed_windows: u64,
    },
    /// It was told to stop following, and has written the lines that were there.
    Drained,
    /// A query or a module has stopped, for this reason.
    CircuitFailed(String),
    Node(ApiError),
    Output(io::Error),
}

impl<S: Sink> Reader<S> {
    pub fn new(
        circuit: String,
        context: Context,
        following: Arc<dyn NodeApi>,
        sink: S,
        done: watch::Sender<Cursor>,
    ) -> Self {
        Reader { circuit, context, following, sink, done, failed_windows: 0, is_node_away: false }
    }

    pub fn run(mut self) -> Ending {
        if self.sink.is_full() {
            return Ending::SinkFull;
        }
        loop {
            match self.read_once() {
                Ok(()) => {}
                Err(Ending::Node(error)) if error.is_transient() => {
                    if !self.is_node_away {
                        self.context.reporter.info("the node is away; waiting for it to come back");
                    }
                    self.is_node_away = true;
                }
                Err(ending) => return ending,
            }
            if let Err(stopped) = self.context.stop.sleep(RETRY_DELAY) {
                return Ending::Node(stopped);
            }
        }
    }

    /// Opens one read, and copies it. Returns `Ok` if the read should be opened again, as after the node has stopped.
    fn read_once(&mut self) -> Result<(), Ending> {
        if self.cursor().offset.is_none() {
            self.done.send_replace(self.sink.resume()?);
        }
        let pages = self.following.read(&self.circuit, &self.cursor(), true);
        if pages.is_ok() && self.is_node_away {
            self.is_node_away = false;
            self.context.reporter.info("the node is back");
        }
        let end = match self.copy(pages) {
            Ok(()) if self.context.node.circuit(&self.circuit)?.state == CircuitState::Complete => RangeEnd::Complete,
            Err(Ending::Node(error)) if error.is_stopped() => RangeEnd::Abandoned,
            other => return other,
        };

        // Lines may have been delivered between the end of the read and the question about the state.
        self.copy(self.context.node.read(&self.circuit, &self.cursor(), false))?;
        if end == RangeEnd::Complete || !self.context.stop.is_requested() {
            self.sink.end_range(end)?;
        }
        Err(match end {
            RangeEnd::Complete => Ending::Complete { failed_windows: self.failed_windows },
            RangeEnd::Abandoned => Ending::Drained,
        })
    }

    fn copy(&mut self, pages: Result<Pages, ApiError>) -> Result<(), Ending> {
        for page in pages? {
            let mut page = page?;
            let failure = cut_at_failure(&mut page, self.cursor());
            self.done.send_replace(self.sink.write(&page)?);
            if self.sink.is_full() {
                return Err(Ending::SinkFull);
            }
            if let Some(reason) = failure {
                return Err(Ending::CircuitFailed(reason));
            }
            self.failed_windows += page.lines.iter().filter_map(as_failure).count() as u64;
        }
        Ok(())
    }

    fn cursor(&self) -> Cursor {
        self.done.borrow().clone()
    }
}

/// If the page says that the whole circuit has failed, ends the page with that notice and returns the reason.
///
/// The page's cursor is put before the notice. It is thus never acknowledged, and a named circuit reports it on every run.
fn cut_at_failure(page: &mut Page, start: Cursor) -> Option<String> {
    let (index, reason) = page.lines.iter().enumerate().find_map(|(index, line)| {
        let notice = as_failure(line).filter(|notice| notice.window.is_none())?;
        Some((index, notice.reason.clone().unwrap_or_default()))
    })?;
    page.lines.truncate(index + 1);
    page.through = page.lines[..index].last().map_or(start, |line| page.cursor_after(line));
    Some(reason)
}

fn as_failure(line: &Line) -> Option<&Notice> {
    match line {
        Line::Notice(notice) if notice.kind == NoticeKind::Failed => Some(notice),
        _ => None,
    }
}

impl From<ApiError> for Ending {
    fn from(error: ApiError) -> Ending {
        Ending::Node(error)
    }
}

impl From<SinkError> for Ending {
    fn from(error: SinkError) -> Ending {
        match error {
            SinkError::Node(error) => Ending::Node(error),
            SinkError::Output(error) => Ending::Output(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u64) -> Cursor {
        Cursor { offset: Some(offset), log: Some("log".into()) }
    }

    #[test]
    fn the_failure_of_a_circuit_is_written_but_never_acknowledged() {
        let lines = [
            r#"{"offset":5,"notice":"failed","reason":"one window","window":{"start":"a","end":"b"}}"#,
            r#"{"offset":6,"notice":"failed","reason":"out of fuel"}"#,
            r#"{"offset":7,"data":1}"#,
        ];
        for (first, expected_lines, expected_cursor) in [(0, 2, at(5)), (1, 1, at(4))] {
            let lines = lines[first..].iter().map(|line| Line::parse(*line).unwrap()).collect();
            let mut page = Page { lines, through: at(7) };
            assert_eq!(cut_at_failure(&mut page, at(4)).as_deref(), Some("out of fuel"));
            assert_eq!((page.lines.len(), page.through), (expected_lines, expected_cursor));
        }
    }
}
