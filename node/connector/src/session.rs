//! Runs a sink on an open circuit: acknowledges what the sink has done, reports the circuit's state, and cleans up.
//!
//! The sink has a thread of its own, so that acknowledging never stalls the stream, and so that a stop is obeyed even
//! while the sink is blocked.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use hourglass_client::{Circuit, CircuitState};
use hourglass_model::REGISTRY;
use tokio::sync::watch;

use crate::reader::{Ending, Reader};
use crate::{ApiError, Context, Cursor, ErrorKind, Failure, NodeApi, Sink, Stop};

/// Each acknowledgement costs the node a sync. A crash repeats about this much output.
const ACK_INTERVAL: Duration = Duration::from_millis(100);
/// How often the node is asked what the circuit is waiting for.
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// A link that is only being redialled is back within a second, so an incomplete range is abandoned after two.
const INCOMPLETE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the last acknowledgement waits for a node that is restarting.
const LAST_ACK_TIMEOUT: Duration = Duration::from_secs(10);

/// Feeds a circuit to a sink until the circuit ends, the sink is full, or a stop is requested.
///
/// `has_end` says whether the user asked for a count or an `until`, in which case a stop is a failure. A circuit without
/// a name is deleted afterwards.
pub fn consume(context: &Context, circuit: &Circuit, sink: impl Sink + 'static, has_end: bool) -> Result<(), Failure> {
    let (done_sender, done) = watch::channel(Cursor::default());
    let mut session = Session {
        context,
        circuit,
        interruptible: context.node.interruptible(&context.stop),
        stop_following: Stop::default(),
        done,
        acked: None,
        waiting_for: Vec::new(),
        unreachable: Vec::new(),
        incomplete_since: None,
        last_offset: 0,
        warnings: Vec::new(),
        warned_at: Instant::now(),
    };
    session.observe(circuit);

    let reader_context = Context { node: session.interruptible.clone(), ..context.clone() };
    let following = context.node.interruptible(&session.stop_following);
    let reader = Reader::new(circuit.id.clone(), reader_context, following, sink, done_sender);
    let (ending_sender, endings) = mpsc::sync_channel(1);
    let spawned = thread::Builder::new().name("sink".into()).spawn(move || ending_sender.send(reader.run()).is_ok());
    spawned.map_err(|error| Failure::other(format!("cannot start a thread: {error}")))?;

    let ending = session.ack_until_ended(&endings);
    if !matches!(ending, Ending::CircuitFailed(_))
        && let Ok(latest) = context.node.circuit(&circuit.id)
    {
        session.report_warnings(&latest, Duration::ZERO);
    }
    let cleaned = session.clean_up();
    session.remind_of_named_circuit(&ending);
    session.outcome(ending, has_end).and(cleaned)
}

struct Session<'a> {
    context: &'a Context,
    /// The circuit as it was when it was opened.
    circuit: &'a Circuit,
    /// The node, for calls that a stop may interrupt.
    interruptible: Arc<dyn NodeApi>,
    /// Ends the reader's open read.
    stop_following: Stop,
    /// The cursor through which the sink is done.
    done: watch::Receiver<Cursor>,
    acked: Option<u64>,
    waiting_for: Vec<String>,
    unreachable: Vec<String>,
    incomplete_since: Option<Instant>,
    last_offset: u64,
    /// The circuit's warnings that were last reported.
    warnings: Vec<String>,
    warned_at: Instant,
}

impl Session<'_> {
    fn ack_until_ended(&mut self, endings: &Receiver<Ending>) -> Ending {
        let mut observed_at = Instant::now();
        loop {
            // Checked before the wait, so that a stopped reader has one more wait in which to flush.
            let is_stopping = self.context.stop.is_requested();
            if is_stopping {
                self.stop_following.request();
            }
            match endings.recv_timeout(ACK_INTERVAL) {
                Ok(ending) => return ending,
                Err(RecvTimeoutError::Timeout) if !is_stopping => {}
                Err(RecvTimeoutError::Timeout) => return Ending::Node(ApiError::stopped()),
                Err(RecvTimeoutError::Disconnected) => return Ending::Output(io::Error::other("the sink panicked")),
            }
            // Whatever makes these calls fail also fails the read, which reports it. The last acknowledgement is checked.
            let _ = self.ack(&*self.interruptible.clone());
            if observed_at.elapsed() >= STATUS_INTERVAL {
                observed_at = Instant::now();
                match self.interruptible.circuit(&self.circuit.id) {
                    Ok(latest) => self.observe(&latest),
                    Err(_) => self.incomplete_since = None,
                }
            }
        }
    }

    fn ack(&mut self, node: &dyn NodeApi) -> Result<(), ApiError> {
        let done = self.done.borrow().clone();
        if done.offset != self.acked {
            node.ack(&self.circuit.id, &done)?;
            self.acked = done.offset;
        }
        Ok(())
    }

    /// Reports what has changed about the circuit, and stops following a range that stays incomplete.
    fn observe(&mut self, latest: &Circuit) {
        if self.stop_following.is_requested() {
            return;
        }
        // A crash on a failing disk can lose an acknowledgement that was answered.
        self.acked.take_if(|acked| latest.acked_offset < *acked);

        let reporter = &self.context.reporter;
        if latest.waiting_for != self.waiting_for && !latest.waiting_for.is_empty() {
            reporter.info(format!("waiting for {}", latest.waiting_for.join(" and ")));
        }
        match latest.unreachable.as_slice() {
            same if same == self.unreachable => {}
            [] => reporter.info(format!("in reach again: {}", self.unreachable.join(", "))),
            some => reporter.info(format!("waiting for what is out of reach: {}", some.join(", "))),
        }
        self.report_warnings(latest, WARNING_INTERVAL);
        self.waiting_for.clone_from(&latest.waiting_for);
        self.unreachable.clone_from(&latest.unreachable);

        // An incomplete range may still get rows, from a provider that is computing them from the readings that it has.
        let has_new_lines = latest.last_offset != self.last_offset;
        self.last_offset = latest.last_offset;
        if latest.state != CircuitState::Incomplete || has_new_lines {
            self.incomplete_since = None;
        } else if self.incomplete_since.get_or_insert_with(Instant::now).elapsed() >= INCOMPLETE_TIMEOUT {
            self.stop_following.request();
        }
    }

    /// A new warning is reported at once. One that has only changed, as when its count has risen, waits for `interval`.
    fn report_warnings(&mut self, latest: &Circuit, interval: Duration) {
        let has_changed = latest.warnings != self.warnings && self.warned_at.elapsed() >= interval;
        if latest.warnings.len() > self.warnings.len() || has_changed {
            for warning in latest.warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
                self.context.reporter.warn(warning);
            }
            self.warnings.clone_from(&latest.warnings);
            self.warned_at = Instant::now();
        }
    }

    fn clean_up(&mut self) -> Result<(), Failure> {
        let Context { node, stop, .. } = self.context;
        if self.circuit.name.is_none() {
            // If this fails, the circuit is deleted when its lease lapses.
            let _ = node.delete_circuit(&self.circuit.id);
            return Ok(());
        }
        let started = Instant::now();
        while let Err(error) = self.ack(&**node) {
            if !error.is_transient() || started.elapsed() > LAST_ACK_TIMEOUT || stop.sleep(ACK_INTERVAL).is_err() {
                return Err(
                    Failure::other(error).with_note("The last lines were not acknowledged, so they will come again.")
                );
            }
        }
        Ok(())
    }

    /// A named circuit outlives its consumer, and fills the buffer if it is forgotten.
    fn remind_of_named_circuit(&self, ending: &Ending) {
        let is_left_running = match ending {
            Ending::SinkFull | Ending::Output(_) => true,
            Ending::Node(error) => error.is_stopped(),
            _ => false,
        };
        let Some(name) = self.circuit.name.as_ref().filter(|_| is_left_running) else { return };
        let lasts = match self.circuit.lease.as_str() {
            "forever" => String::new(),
            lease => format!(" for {lease}"),
        };
        self.context.reporter.info(format!(
            "the circuit `{name}` keeps collecting{lasts}, and takes room until it is read; to end it, run \
             `hourglass circuits {} --delete`",
            shell_word(name)
        ));
    }

    fn outcome(&self, ending: Ending, has_end: bool) -> Result<(), Failure> {
        let reporter = &self.context.reporter;
        let is_query = self.circuit.plan.is_some();
        let is_cut_off = self.unreachable.iter().any(|name| name == REGISTRY);
        match ending {
            Ending::Complete { failed_windows: 1.. } => {
                Err(Failure::other("the result is incomplete, since some of its windows failed"))
            }
            Ending::Complete { .. } if is_cut_off && is_query => {
                Err(Failure::other("this node is cut off, so the result covers only the producers that it knows of"))
            }
            Ending::Complete { .. } if self.done.borrow().offset.is_none() && !self.waiting_for.is_empty() => {
                reporter.info("the range ended with no items");
                Ok(())
            }
            Ending::Complete { .. } if is_cut_off => {
                reporter.info("this node is cut off, so the range holds only the producers that it knows of");
                Ok(())
            }
            Ending::SinkFull | Ending::Complete { .. } => Ok(()),
            Ending::CircuitFailed(reason) => {
                Err(Failure::other(format!("the {} failed: {reason}", if is_query { "query" } else { "circuit" })))
            }
            Ending::Output(error) => Failure::unless_closed(error),
            Ending::Drained => Err(Failure::other(format!(
                "the range is incomplete, since this is out of reach: {}",
                self.unreachable.join(", ")
            ))),
            Ending::Node(error) => match error.kind {
                ErrorKind::Stopped if has_end => Err(Failure::other("interrupted before the end")),
                ErrorKind::Stopped => Ok(()),
                ErrorKind::NotFound => Err(Failure::other(format!(
                    "the circuit {} is gone: it was deleted, or its lease lapsed",
                    self.circuit.id
                ))),
                _ => Err(error.into()),
            },
        }
    }
}

/// A name as it must be typed in a shell.
pub fn shell_word(name: &str) -> String {
    if name.chars().all(|c| c.is_alphanumeric() || "-_./".contains(c)) {
        name.to_owned()
    } else {
        format!("'{}'", name.replace('\'', r"'\''"))
    }
}
