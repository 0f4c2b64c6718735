//! A producer at the node. Each item is accepted once and in order, however often a request has to be repeated.

use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hourglass_client::Listing;
use hourglass_runtime::random;
use serde::{Deserialize, Serialize};

use crate::unreported::Report;
use crate::{Announcement, ApiError, Batch, Checkpoint, Context, ErrorKind, Failure, Progress, Reporter, counted};

/// A quarter of a service's default lease.
const RENEW_INTERVAL: Duration = Duration::from_secs(15);
/// Long enough for a node to be restarted, by a supervisor or by hand.
const AWAY_TIMEOUT: Duration = Duration::from_secs(60);
/// A full node whose links are up frees some space well within this.
const FULL_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct Producer {
    context: Context,
    name: String,
    announcement: Announcement,
    /// Whether it waits without a timeout for a node that is away or full.
    waits_until_stopped: bool,
    /// Whether the time field that the input's format defines has been announced.
    has_format_time_field: bool,
    /// Known once the producer is announced.
    endpoint: Option<String>,
    renew_at: Instant,
    /// Random for each run. An append's idempotency key is this prefix and the append's number.
    key_prefix: String,
    appends: u64,
    /// The most items in one append. It is halved when the node refuses the size, and grows as appends are accepted.
    window: usize,
    accepted: u64,
    /// The line of the input on which the last accepted item starts.
    last_line: u64,
    /// The number of items that were sent and got no answer.
    in_doubt: u64,
}

/// One request to append items. Checkpoints store it, so its fields are part of their format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Append {
    key: String,
    pub items: usize,
}

impl Producer {
    /// Nothing is announced until the first items are sent, or [`keep_alive`](Self::keep_alive) is called.
    pub fn new(context: Context, name: &str, announcement: Announcement) -> Result<Self, Failure> {
        Ok(Self {
            context,
            name: name.into(),
            announcement,
            waits_until_stopped: false,
            has_format_time_field: false,
            endpoint: None,
            renew_at: Instant::now(),
            key_prefix: random::hex_id()?,
            appends: 0,
            window: usize::MAX,
            accepted: 0,
            last_line: 0,
            in_doubt: 0,
        })
    }

    /// Makes it wait for a node that is away or full until a stop is requested, with no timeout.
    pub fn waiting_until_stopped(self) -> Self {
        Self { waits_until_stopped: true, ..self }
    }

    pub fn reporter(&self) -> &Reporter {
        &self.context.reporter
    }

    pub fn is_stopping(&self) -> bool {
        self.context.stop.is_requested()
    }

    /// Fails if a stop was requested. This is for an input that has an end, and has not been sent up to it.
    pub fn check_stop(&self) -> Result<(), Failure> {
        if self.is_stopping() { Err(Failure::other("stopped by a signal")) } else { Ok(()) }
    }

    /// Until the producer is announced, this is only its name.
    pub fn endpoint(&self) -> &str {
        self.endpoint.as_deref().unwrap_or(&self.name)
    }

    pub fn is_announced(&self) -> bool {
        self.endpoint.is_some()
    }

    /// Announces the producer, or renews its lease if that is due.
    pub fn keep_alive(&mut self) -> Result<(), Failure> {
        if !self.is_announced() {
            return self.announce();
        }
        if Instant::now() >= self.renew_at {
            self.renew_at = Instant::now() + RENEW_INTERVAL;
            match self.context.node.announce(&self.name, &self.announcement) {
                // If the lease lapses meanwhile, the next items revive it.
                Err(error) if !error.is_transient() && error.kind != ErrorKind::Full => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    fn announce(&mut self) -> Result<(), Failure> {
        let node = &self.context.node;
        let announce = || {
            let before = if self.is_announced() { None } else { node.service(&self.name).ok() };
            Ok((before, node.announce(&self.name, &self.announcement)?))
        };
        let retries = self.is_announced() || self.waits_until_stopped;
        let (before, listing) = if retries { self.retry_while_away(announce) } else { announce() }?;
        if let Some(before) = before {
            warn_of_changes(&before.listing, &listing, self.reporter());
        }
        self.endpoint = Some(listing.endpoint);
        self.renew_at = Instant::now() + RENEW_INTERVAL;
        Ok(())
    }

    /// Checks for a stop, renews the lease, and then sleeps briefly, for no longer than `longest`.
    pub fn idle(&mut self, longest: Duration) -> Result<(), Failure> {
        self.check_stop()?;
        self.keep_alive()?;
        sleep(longest.min(RETRY_DELAY));
        Ok(())
    }

    /// Returns once these items of the batch are accepted. This is for an input that a later run cannot resume.
    pub fn send(&mut self, batch: &Batch, items: Range<usize>) -> Result<(), Failure> {
        self.check_stop()?;
        self.append_all(batch, items, None)
    }

    pub(crate) fn send_with_checkpoint(
        &mut self,
        batch: &Batch,
        checkpoint: &mut dyn Checkpoint,
    ) -> Result<(), Failure> {
        self.append_all(batch, 0..batch.len(), Some(checkpoint))
    }

    fn append_all(
        &mut self,
        batch: &Batch,
        mut items: Range<usize>,
        mut checkpoint: Option<&mut dyn Checkpoint>,
    ) -> Result<(), Failure> {
        if let Some(field) = batch.time_field().filter(|_| !self.has_format_time_field) {
            self.announcement.time_field = Some(field.into());
            self.has_format_time_field = true;
            self.announce()?;
        }
        if !batch.units().is_empty() && *batch.units() != self.announcement.units {
            self.announcement.units = batch.units().clone();
            self.announce()?;
        }
        self.keep_alive()?;

        let mut in_doubt = checkpoint.as_ref().and_then(|checkpoint| checkpoint.in_doubt());
        let mut full_since = None;
        let mut has_announced_again = false;
        while !items.is_empty() {
            let is_repeat = in_doubt.is_some();
            let append = in_doubt.take().unwrap_or_else(|| self.next_append(items.len()));
            let range = items.start..items.start + append.items;
            if let Some(checkpoint) = &mut checkpoint {
                checkpoint.prepare(&append);
            }
            match self.retry_while_away(|| self.context.node.append(&self.name, batch, range.clone(), &append.key)) {
                // A repeat whose key is taken was accepted. Its bytes differ because other flags or another "now" applied.
                Err(error) if !(is_repeat && error.kind == ErrorKind::KeyReused) => match error.kind {
                    ErrorKind::TooLarge | ErrorKind::Full if append.items > 1 => self.window = append.items / 2,
                    ErrorKind::Full if self.waits_for_room(&mut full_since, &error) => self.idle(RETRY_DELAY)?,
                    // The node has lost its data, or has forgotten a producer that was silent for long.
                    ErrorKind::NotFound if !has_announced_again => {
                        has_announced_again = true;
                        self.announce()?;
                    }
                    _ => return Err(self.failure(error, batch.line(range.start), append.items)),
                },
                _ => {
                    items.start = range.end;
                    full_since = None;
                    self.accepted += append.items as u64;
                    self.last_line = batch.line(range.end - 1);
                    self.window = self.window.saturating_add(self.window.div_ceil(4));
                    self.reporter().progress(Progress::Advanced(append.items));
                    if let Some(checkpoint) = &mut checkpoint {
                        checkpoint.commit(range.end);
                    }
                }
            }
        }
        Ok(())
    }

    /// Tells the node of discarded readings. It fails only if trying again later may help.
    pub fn report(&self, report: Report) -> Result<(), ApiError> {
        match self.context.node.report_discard(report.into_discard(&format!("producer `{}`", self.name))) {
            Err(error) if error.is_transient() || error.kind == ErrorKind::Full => Err(error),
            // An older node does not have the route, so the warnings on stderr are all that the user gets.
            _ => Ok(()),
        }
    }

    fn next_append(&mut self, items: usize) -> Append {
        self.appends += 1;
        Append { key: format!("{}-{}", self.key_prefix, self.appends), items: items.min(self.window) }
    }

    fn waits_for_room(&self, full_since: &mut Option<Instant>, error: &ApiError) -> bool {
        if self.waits_until_stopped && full_since.is_none() {
            self.reporter().info(format!("waiting for room: {error}"));
        }
        full_since.get_or_insert_with(Instant::now).elapsed() < FULL_TIMEOUT || self.waits_until_stopped
    }

    fn failure(&mut self, error: ApiError, line: u64, items: usize) -> Failure {
        if error.is_transient() {
            self.in_doubt = items as u64;
        }
        match error.kind {
            ErrorKind::Invalid | ErrorKind::TooLarge => {
                Failure::bad_input(format!("the node refused what starts on line {line}: {error}"))
            }
            _ => error.into(),
        }
    }

    /// Repeats an idempotent request for as long as the node may only be restarting.
    fn retry_while_away<T>(&self, request: impl Fn() -> Result<T, ApiError>) -> Result<T, ApiError> {
        let mut away_since = None;
        loop {
            match request() {
                Err(error) if error.is_transient() && !self.is_stopping() => {
                    let since = away_since.get_or_insert_with(|| {
                        self.reporter().info(match self.waits_until_stopped {
                            true => format!("waiting for the node: {error}"),
                            false => format!("the node is away; trying again for {} s", AWAY_TIMEOUT.as_secs()),
                        });
                        Instant::now()
                    });
                    if since.elapsed() > AWAY_TIMEOUT && !self.waits_until_stopped {
                        return Err(error);
                    }
                    sleep(RETRY_DELAY);
                }
                answer => return answer,
            }
        }
    }

    /// Ends the producer, and says how many items were accepted. A failure is returned with a note of how far the input
    /// got, so that the user knows where to carry on.
    pub fn finish<T>(self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        self.reporter().progress(Progress::Finished);
        if outcome.is_ok() {
            self.reporter().info(format!("{} accepted as {}", counted(self.accepted, "item"), self.endpoint()));
        }
        if outcome.is_ok() || (self.is_stopping() && self.is_announced()) {
            self.end_service();
        }
        outcome.map_err(|failure| {
            let failure = failure.with_note(match self.accepted {
                0 => "0 items accepted.".into(),
                accepted => format!("{} accepted, the last from line {}.", counted(accepted, "item"), self.last_line),
            });
            match self.in_doubt {
                0 => failure,
                count => failure.with_note(format!("The node did not say whether it accepted the next {count}.")),
            }
        })
    }

    /// This never fails, since a failure would invite a second run, which would publish everything twice.
    fn end_service(&self) {
        if let Err(error) = self.retry_while_away(|| self.context.node.end_service(&self.name)) {
            self.reporter().info(format!("the producer will end only when its lease lapses: {error}"));
        }
    }
}

/// Publishing under a name again replaces its announcement, which is easily done by mistake.
fn warn_of_changes(before: &Listing, now: &Listing, reporter: &Reporter) {
    let endpoint = &now.endpoint;
    if before.allow.is_some() && now.allow.is_none() {
        reporter
            .warn(format!("{endpoint} had --allow; without it, every member may read what is published from now on"));
    }
    if !before.ended && (&before.topics, &before.predicates) != (&now.topics, &now.predicates) {
        reporter.warn(format!(
            "{endpoint} was in use with another topic or other predicates, and now has these for all that it is given; \
             use --name to keep two producers apart"
        ));
    }
}
