//! Runs a [`Service`] against a node.
//!
//! The node holds the only state that counts. The copy here is trusted only while every commit is known to have
//! been taken; on any doubt it is loaded again, with the offset that goes with it.

use std::fmt;
use std::time::Duration;

use crate::{Announcement, Client, Error, Line, Outputs, Payload, Position, Service, Stopper};

/// The most lines in one commit. They share one sync, and are few enough to consume again after a crash.
const BATCH_LINES: usize = 4096;
/// Outputs at which a batch is committed early: far below a node's default limit on a body.
const BATCH_BYTES: usize = 1 << 20;
/// The pause between tries. A restarted node is found again well within a second, at negligible cost.
const PAUSE: Duration = Duration::from_millis(250);
/// How many refusals in a row are answered by loading the state again. One is enough unless something else is wrong.
const MAX_RELOADS: u32 = 3;

/// Announces a [`Service`] as an operator and feeds it, so that each input takes effect exactly once.
///
/// Run one at a time under a name. On a node that asks for a token it needs the scopes `publish` and `read`.
pub struct Runner<S> {
    client: Client,
    stopper: Stopper,
    name: String,
    announcement: Announcement,
    service: S,
    on_retry: Box<dyn FnMut(&Error) + Send>,
    batch_lines: usize,
    reloads: u32,
    committed_offset: u64,
    /// The committed state as JSON, if it is known. A state that has not changed is not sent again.
    committed_state: String,
}

impl<S: Service> Runner<S> {
    /// Nothing is sent until [`run`](Self::run).
    pub fn new(client: &Client, name: impl Into<String>, announcement: Announcement, service: S) -> Self {
        let (client, stopper) = client.stoppable();
        Self {
            client,
            stopper,
            name: name.into(),
            announcement: announcement.operator(),
            service,
            on_retry: Box::new(|_| {}),
            batch_lines: BATCH_LINES,
            reloads: 0,
            committed_offset: 0,
            committed_state: String::new(),
        }
    }

    /// Sets a callback for each failure after which the runner retries, such as a node that is away or full.
    #[must_use]
    pub fn on_retry(self, report: impl FnMut(&Error) + Send + 'static) -> Self {
        Self { on_retry: Box::new(report), ..self }
    }

    /// Makes [`run`](Self::run) return, from another thread.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Runs until it is stopped, the service fails, or the node refuses for good. It waits for as long as the node
    /// is away or full. The operator stays announced until its lease lapses, so that a new run can carry on.
    pub fn run(mut self) -> Result<(), Error> {
        loop {
            let outcome = self.serve().or_else(|error| self.recover(error));
            match outcome.and_then(|()| self.stopper.sleep(PAUSE)) {
                Ok(()) => {}
                Err(Error::Stopped) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }

    /// Loads the state, and consumes until the input ends or the state is in doubt.
    fn serve(&mut self) -> Result<(), Error> {
        self.committed_state.clear();
        self.client.announce(&self.name, &self.announcement)?;
        let saved = self.client.service(&self.name)?;
        let mut state = match saved.state {
            None => S::State::default(),
            Some(json) => serde_json::from_str(json.get()).map_err(|error| {
                Error::Service(format!("its saved state does not fit ({error}); run it under a new name").into())
            })?,
        };
        self.committed_offset = saved.offset;
        let mut lines = self.client.input(&self.name, &Position::after(saved.offset))?;
        let mut batch = Batch::default();
        while let Some(line) = lines.next() {
            let produced = batch.outputs.as_slice().len();
            match &line? {
                Line::Item(item) => self.service.consume(&mut state, item, &mut batch.outputs),
                Line::Notice(notice) => self.service.notice(&mut state, notice, &mut batch.outputs),
            }
            .map_err(Error::Service)?;
            batch.lines += 1;
            batch.bytes +=
                batch.outputs.as_slice().iter().skip(produced).map(|output| size(&output.data)).sum::<usize>();
            let is_due = !lines.has_buffered() || batch.lines >= self.batch_lines || batch.bytes >= BATCH_BYTES;
            if is_due && !self.commit(lines.reached(), &std::mem::take(&mut batch), &state)? {
                break;
            }
        }
        Ok(())
    }

    /// Commits a batch. Returns whether the local state is still known to match the node's.
    fn commit(&mut self, through: &Position, batch: &Batch, state: &S::State) -> Result<bool, Error> {
        let state = serde_json::value::to_raw_value(state)?;
        let changed = Some(&*state).filter(|state| state.get() != self.committed_state);
        loop {
            match self.client.commit(&self.name, self.committed_offset, through, &batch.outputs, changed) {
                Ok(answer) => {
                    state.get().clone_into(&mut self.committed_state);
                    self.committed_offset = answer.offset;
                    self.reloads = 0;
                    self.batch_lines = (self.batch_lines * 2).min(BATCH_LINES);
                    return Ok(answer.committed);
                }
                // An unanswered commit may or may not have landed, and a repeat is safe either way.
                Err(error) if error.is_transient() => {
                    (self.on_retry)(&error);
                    self.stopper.sleep(PAUSE)?;
                }
                Err(error) if batch.lines > 1 && matches!(error.status(), Some(413 | 507)) => {
                    (self.on_retry)(&error);
                    self.batch_lines = batch.lines / 2;
                    return Ok(false);
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn recover(&mut self, error: Error) -> Result<(), Error> {
        match error.status() {
            // The node was wiped or restored, or has a later commit than the one that was loaded.
            Some(404 | 409 | 410) if self.reloads < MAX_RELOADS => self.reloads += 1,
            Some(507) => {}
            _ if error.is_transient() => {}
            _ => return Err(error),
        }
        (self.on_retry)(&error);
        Ok(())
    }
}

impl<S> fmt::Debug for Runner<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("client", &self.client).field("name", &self.name).finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Batch {
    outputs: Outputs,
    lines: usize,
    bytes: usize,
}

fn size(payload: &Payload) -> usize {
    match payload {
        Payload::Json(json) => json.get().len(),
        Payload::Xml(text) | Payload::Text(text) => text.len(),
        Payload::Bytes(bytes) => bytes.len(),
    }
}
