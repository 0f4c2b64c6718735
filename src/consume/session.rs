//! Looks after an open circuit while another thread prints it: acknowledges, reports, and cleans up.
//!
//! Printing has its own thread so that acknowledging never stalls the stream, and so that a signal is obeyed even
//! while stdout is blocked.

use std::io::Write;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use hourglass_client::{Circuit, CircuitState, Client, Error, Position, Stopper};
use hourglass_model::REGISTRY;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::output::Output;
use super::post::Poster;
use super::reader::{Ending, Flushed, Reader};
use super::shell_word;
use crate::failure::Failure;
use crate::terminal::{say, unless_closed};

/// Each acknowledgement costs the node a sync; a crash repeats about this much output.
const ACK_EVERY: Duration = Duration::from_millis(100);
/// How often the node is asked whom the circuit waits for.
const ASK_EVERY: Duration = Duration::from_millis(500);
const WARN_EVERY: Duration = Duration::from_secs(60);
/// A link that is only being redialled is back within a second, so a range is given up on after two.
const INCOMPLETE_FOR: Duration = Duration::from_secs(2);
/// How long the last acknowledgement waits for a node that is restarting.
const LAST_ACK_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Session {
    /// Not stopped by a signal, so that it can clean up afterwards.
    plain: Client,
    client: Client,
    stopper: Stopper,
    following: Client,
    stop_following: Stopper,
    flushed: Flushed,
    acked: Position,
    waiting_for: Vec<String>,
    unreachable: Vec<String>,
    incomplete_since: Option<Instant>,
    last_offset: u64,
    /// The warnings that were last printed, and when.
    warned: (Vec<String>, Instant),
}

impl Session {
    /// From here on, the first SIGINT or SIGTERM asks for a clean end, and a second ends the process at once.
    pub fn new(plain: &Client) -> Result<Self, Failure> {
        let (client, stopper) = plain.stoppable();
        let (following, stop_following) = plain.stoppable();
        let mut signals = Signals::new([SIGINT, SIGTERM])
            .map_err(|error| Failure::other(format!("cannot catch signals: {error}")))?;
        let stoppers = [stopper.clone(), stop_following.clone()];
        thread::spawn(move || {
            let mut signals = signals.forever();
            signals.next();
            stoppers.iter().for_each(Stopper::stop);
            signals.next();
            std::process::exit(1);
        });
        Ok(Self {
            plain: plain.clone(),
            client,
            stopper,
            following,
            stop_following,
            flushed: Flushed::default(),
            acked: Position::default(),
            waiting_for: Vec::new(),
            unreachable: Vec::new(),
            incomplete_since: None,
            last_offset: 0,
            warned: (Vec::new(), Instant::now()),
        })
    }

    /// `has_end` says whether `--count` or `until` was asked for, which makes an interruption a failure.
    pub(super) fn run<W: Write + Send + 'static>(
        mut self,
        circuit: &Circuit,
        output: Output<W>,
        poster: Option<Poster>,
        count: Option<u64>,
        has_end: bool,
    ) -> Result<(), Failure> {
        self.observe(circuit);
        let reader = Reader {
            circuit: circuit.id.clone(),
            following: self.following.clone(),
            client: self.client.clone(),
            stopper: self.stopper.clone(),
            output,
            poster: poster.clone(),
            wanted: count,
            flushed: self.flushed.clone(),
        };
        let (finish, finished) = mpsc::sync_channel(1);
        thread::spawn(move || finish.send(reader.run()).is_ok());
        let ending = self.attend(&circuit.id, &finished);
        if !matches!(ending, Ending::Failed(_))
            && let Ok(circuit) = self.plain.circuit(&circuit.id)
        {
            self.warn(&circuit, Duration::ZERO);
        }
        let cleaned = self.clean_up(circuit);
        let posted = poster.map_or(Ok(()), |poster| poster.finish(&self.plain));
        if let Some(name) = &circuit.name
            && matches!(ending, Ending::Counted | Ending::Output(_) | Ending::Node(Error::Stopped))
        {
            let lasts = match circuit.lease.as_str() {
                "forever" => String::new(),
                lease => format!(" for {lease}"),
            };
            say(format!(
                "the circuit `{name}` keeps collecting{lasts}, and takes room until it is read; to end it, run \
                 `hourglass circuits {} --delete`",
                shell_word(name)
            ));
        }
        self.verdict(ending, circuit, has_end).and(cleaned).and(posted)
    }

    fn attend(&mut self, id: &str, finished: &Receiver<Ending>) -> Ending {
        let mut asked = Instant::now();
        loop {
            // Read before the wait, so that a stopped reader has one more wait in which to flush.
            let is_stopped = self.stopper.is_stopped();
            match finished.recv_timeout(ACK_EVERY) {
                Ok(ending) => return ending,
                Err(RecvTimeoutError::Timeout) if !is_stopped => {}
                Err(RecvTimeoutError::Timeout) => return Ending::Node(Error::Stopped),
                Err(RecvTimeoutError::Disconnected) => return Ending::Output(std::io::Error::other("printing failed")),
            }
            // Whatever makes these fail also fails the read, which reports it; the last acknowledgement is checked.
            let _ = self.ack(&self.client.clone(), id);
            if asked.elapsed() >= ASK_EVERY {
                asked = Instant::now();
                match self.client.circuit(id) {
                    Ok(circuit) => self.observe(&circuit),
                    Err(_) => self.incomplete_since = None,
                }
            }
        }
    }

    fn ack(&mut self, client: &Client, id: &str) -> Result<(), Error> {
        let flushed = self.flushed.get();
        if flushed.offset() != self.acked.offset() {
            client.ack(id, &flushed)?;
            self.acked = flushed;
        }
        Ok(())
    }

    fn observe(&mut self, circuit: &Circuit) {
        if self.stop_following.is_stopped() {
            return;
        }
        // A crash on a failing disk can lose an acknowledgement that was answered.
        if self.acked.offset().is_some_and(|acked| circuit.acked_offset < acked) {
            self.acked = Position::default();
        }
        if circuit.waiting_for != self.waiting_for && !circuit.waiting_for.is_empty() {
            say(format!("waiting for {}", circuit.waiting_for.join(" and ")));
        }
        match circuit.unreachable.as_slice() {
            same if same == self.unreachable => {}
            [] => say(format!("in reach again: {}", self.unreachable.join(", "))),
            some => say(format!("waiting for what is out of reach: {}", some.join(", "))),
        }
        self.warn(circuit, WARN_EVERY);
        self.waiting_for.clone_from(&circuit.waiting_for);
        self.unreachable.clone_from(&circuit.unreachable);
        // Rows may still be coming from a provider that is working out what there is.
        let has_new_lines = std::mem::replace(&mut self.last_offset, circuit.last_offset) != circuit.last_offset;
        if circuit.state != CircuitState::Incomplete || has_new_lines {
            self.incomplete_since = None;
        } else if self.incomplete_since.get_or_insert_with(Instant::now).elapsed() >= INCOMPLETE_FOR {
            self.stop_following.stop();
        }
    }

    /// A warning whose count has only gone up is printed again after `pause`.
    fn warn(&mut self, circuit: &Circuit, pause: Duration) {
        let (known, at) = &self.warned;
        if circuit.warnings.len() > known.len() || (circuit.warnings != *known && at.elapsed() >= pause) {
            let new = circuit.warnings.iter().filter(|warning| !known.contains(warning));
            new.for_each(|warning| say(format!("warning: {warning}")));
            self.warned = (circuit.warnings.clone(), Instant::now());
        }
    }

    fn clean_up(&mut self, circuit: &Circuit) -> Result<(), Failure> {
        if circuit.name.is_none() {
            // If this fails, the circuit's lease does the same a little later.
            let _ = self.plain.delete_circuit(&circuit.id);
            return Ok(());
        }
        let started = Instant::now();
        loop {
            let Err(error) = self.ack(&self.plain.clone(), &circuit.id) else { return Ok(()) };
            if !error.is_transient() || started.elapsed() > LAST_ACK_PATIENCE || self.stopper.sleep(ACK_EVERY).is_err()
            {
                return Err(
                    Failure::other(error).with_note("The last lines were not acknowledged, so they will come again.")
                );
            }
        }
    }

    fn verdict(&self, ending: Ending, circuit: &Circuit, has_end: bool) -> Result<(), Failure> {
        let is_cut_off = self.unreachable.iter().any(|name| name == REGISTRY);
        match ending {
            Ending::Complete(1..) => Err(Failure::other("the result is incomplete, since some of its windows failed")),
            Ending::Complete(_) if is_cut_off && circuit.plan.is_some() => {
                Err(Failure::other("this node is cut off, so the result covers only the producers that it knows of"))
            }
            Ending::Complete(_) if self.flushed.get().offset().is_none() && !self.waiting_for.is_empty() => {
                say("the range ended with no items");
                Ok(())
            }
            Ending::Complete(_) if is_cut_off => {
                say("this node is cut off, so the range holds only the producers that it knows of");
                Ok(())
            }
            Ending::Counted | Ending::Complete(_) => Ok(()),
            Ending::Failed(reason) => {
                let subject = if circuit.plan.is_some() { "query" } else { "circuit" };
                Err(Failure::other(format!("the {subject} failed: {reason}")))
            }
            Ending::Output(error) => unless_closed(error),
            Ending::Drained => Err(Failure::other(format!(
                "the range is incomplete, since this is out of reach: {}",
                self.unreachable.join(", ")
            ))),
            Ending::Node(Error::Stopped) if has_end => Err(Failure::other("interrupted before the end")),
            Ending::Node(Error::Stopped) => Ok(()),
            Ending::Node(error) if error.status() == Some(404) => {
                Err(Failure::other(format!("the circuit {} is gone: it was deleted, or its lease lapsed", circuit.id)))
            }
            Ending::Node(error) => Err(error.into()),
        }
    }
}
