//! The loop around the provider: feed it the inputs that are ready, run one turn, carry out its outputs, and yield to
//! the other tasks.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hourglass_model::Timestamp;
use hourglass_provider::api::Request;
use hourglass_provider::{Clocks, Input, Output, Provider, RequestId, Role, TokenTable};
use hourglass_runtime::handle::{Call, ReplyTo};
use hourglass_transport::Network;
use tokio::sync::{mpsc, watch};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::storage::{ShareStore, Syncer};

/// The capacity of the input queue. With inputs of at most 64 KiB, it holds at most 8 MiB.
pub(crate) const QUEUED_INPUTS: usize = 128;
/// The most entries that one turn takes from each queue, so that a flood on one delays neither the other nor the
/// timers.
const TAKEN_PER_TURN: usize = 256;
/// A turn that is this late means that the process was stalled, not that its peers were silent.
const STALL: Duration = Duration::from_millis(250);
/// After a stall, how long to keep reading inputs from the sockets before the timers fire.
const CATCH_UP: Duration = Duration::from_millis(20);
/// Compressing this much takes longer than answering a producer.
const LARGE_BODY_BYTES: usize = 16 << 10;
/// No sleep is longer, so that a stall shows even when no timer is near.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) struct Driver {
    pub(crate) provider: Provider,
    pub(crate) clock: Clock,
    pub(crate) network: Network,
    pub(crate) syncer: Syncer,
    pub(crate) share: Option<ShareStore>,
    /// Inputs from the network, the syncer and the signal handler.
    pub(crate) inputs: mpsc::Receiver<Input>,
    pub(crate) calls: mpsc::Receiver<Call>,
    pub(crate) waiting: BTreeMap<RequestId, ReplyTo>,
    /// Whether a large body has arrived. Its producer is answered before the next turn compresses the body.
    pub(crate) has_large_body: bool,
    pub(crate) tokens: watch::Sender<TokenTable>,
    pub(crate) admitted: watch::Sender<bool>,
}

/// The real clocks, in the form that the provider is given them.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    started: Instant,
}

impl Driver {
    /// Runs until the provider has stopped, or has given the reason why it cannot go on.
    pub(crate) async fn run(&mut self) -> Result<(), String> {
        let mut due = self.clock.read().uptime;
        loop {
            let mut clocks = self.take_ready();
            if clocks.uptime > due + STALL {
                self.catch_up().await;
                clocks = self.take_ready();
            }
            // If a producer gets its answer first, it can prepare its next body while this turn compresses and sends
            // the last.
            let waiting = self.waiting.len();
            if let Some(end) = self.carry_out_all() {
                return end;
            }
            if self.waiting.len() < waiting && self.has_large_body {
                self.has_large_body = false;
                yield_now().await;
                clocks = self.take_ready();
            }
            self.provider.turn(clocks);
            if let Some(end) = self.carry_out_all() {
                return end;
            }
            due = self.provider.deadline().clamp(clocks.uptime, clocks.uptime + LONGEST_SLEEP);
            self.wait(due).await;
        }
    }

    /// Fails the pending requests, and gives the network and the registry's store a moment for their last writes.
    pub(crate) async fn finish(self) {
        drop((self.waiting, self.calls));
        self.network.finish().await;
        if let Some(share) = self.share {
            share.close();
        }
    }

    /// Waits for an input, a call or the deadline. It always yields to the other tasks, even if one of those is ready.
    async fn wait(&mut self, due: Duration) {
        // A timer that is already due would still cost a tick of a millisecond.
        if due <= self.clock.read().uptime || !self.inputs.is_empty() || !self.calls.is_empty() {
            return yield_now().await;
        }
        tokio::select! {
            biased;
            Some(input) = self.inputs.recv() => self.provider.handle(self.clock.read(), input),
            Some(call) = self.calls.recv() => self.take_call(self.clock.read(), call),
            () = sleep_until(self.clock.started + due) => {}
        }
    }

    fn take_ready(&mut self) -> Clocks {
        let clocks = self.clock.read();
        for _ in 0..TAKEN_PER_TURN {
            let Ok(input) = self.inputs.try_recv() else { break };
            self.provider.handle(clocks, input);
        }
        for _ in 0..TAKEN_PER_TURN {
            let Ok(call) = self.calls.try_recv() else { break };
            self.take_call(clocks, call);
        }
        self.clock.read()
    }

    async fn catch_up(&mut self) {
        let end = Instant::now() + CATCH_UP;
        while Instant::now() < end
            && let Ok(Some(input)) = timeout_at(end, self.inputs.recv()).await
        {
            self.provider.handle(self.clock.read(), input);
        }
    }

    fn take_call(&mut self, clocks: Clocks, call: Call) {
        match call {
            Call::Ask { id, request, reply } => {
                self.has_large_body |= matches!(&*request, Request::Accept { batches, .. }
                    if batches.iter().any(|items| items.packed_bytes() > LARGE_BODY_BYTES));
                self.waiting.insert(id, reply);
                self.provider.handle(clocks, Input::Request { id, request: *request });
            }
            Call::Abandon { id } => {
                if self.waiting.remove(&id).is_some() {
                    self.provider.handle(clocks, Input::Abandon { id });
                }
            }
        }
    }

    fn carry_out_all(&mut self) -> Option<Result<(), String>> {
        loop {
            let output = self.provider.poll()?;
            if let Some(end) = self.carry_out(output) {
                return Some(end);
            }
        }
    }

    /// Returns how the node ends, if this output ends it.
    fn carry_out(&mut self, output: Output) -> Option<Result<(), String>> {
        let mut refusal = None;
        match output {
            Output::Dial { key, address } => refusal = self.network.dial(key, address),
            Output::Send { connection, bytes } => self.network.send(connection, bytes),
            Output::Close { connection } => self.network.close(connection),
            Output::Sync(job) => refusal = self.syncer.submit(job),
            Output::Reply { id, result } => drop(self.waiting.remove(&id).map(|reply| reply.send(result))),
            Output::Share { key, value } => {
                if let Some(share) = &self.share {
                    share.change(key, value);
                }
            }
            Output::Cores(cores) if self.provider.role() == Role::Core => self.network.set_cores(cores),
            Output::Cores(_) => {}
            Output::Tokens(tokens) => drop(self.tokens.send_replace(tokens)),
            Output::Admitted => drop(self.admitted.send_replace(true)),
            Output::Fatal(reason) => return Some(Err(reason)),
            Output::Stopped => return Some(Ok(())),
        }
        if let Some(input) = refusal {
            self.provider.handle(self.clock.read(), input);
        }
        None
    }
}

impl Clock {
    pub(crate) fn start() -> Clock {
        Clock { started: Instant::now() }
    }

    pub(crate) fn read(self) -> Clocks {
        let micros = |span: Duration| i64::try_from(span.as_micros()).unwrap_or(i64::MAX);
        let wall =
            SystemTime::now().duration_since(UNIX_EPOCH).map_or_else(|before| -micros(before.duration()), micros);
        Clocks { uptime: self.started.elapsed(), wall: Timestamp::from_micros(wall) }
    }
}
