//! The producer at the node. Each item is accepted once and in order, whatever has to be sent again.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hourglass_client::{Announcement, Client, Error, Listing};

use super::batch::Batch;
use crate::failure::Failure;
use crate::terminal::{counted, say};

/// A quarter of a service's default lease.
const RENEW_EVERY: Duration = Duration::from_secs(15);
/// Long enough for a node to be restarted, by a supervisor or by hand.
const AWAY_PATIENCE: Duration = Duration::from_secs(60);
/// A full node whose links are up frees some space well within this.
const FULL_PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Producer<'a> {
    client: &'a Client,
    name: &'a str,
    announcement: Announcement,
    /// Known once it is announced.
    endpoint: Option<String>,
    renewed: Instant,
    /// Random for this run. With a count of the bodies, it makes each body's `Idempotency-Key`.
    key_prefix: u128,
    bodies: u64,
    /// The most items in a body: halved when the node finds one too large, and grown again as it accepts them.
    window: usize,
    accepted: u64,
    /// The line of the input on which the last accepted item starts.
    last_line: u64,
    /// Items that were sent and never answered for.
    in_doubt: u64,
}

impl<'a> Producer<'a> {
    /// Nothing is announced yet.
    pub fn new(client: &'a Client, name: &'a str, announcement: Announcement) -> Result<Self, Failure> {
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|error| Failure::other(format!("cannot get random bytes: {error}")))?;
        Ok(Self {
            client,
            name,
            announcement,
            endpoint: None,
            renewed: Instant::now(),
            key_prefix: u128::from_le_bytes(random),
            bodies: 0,
            window: usize::MAX,
            accepted: 0,
            last_line: 0,
            in_doubt: 0,
        })
    }

    /// Announces it, or renews its lease if that is due.
    pub fn keep_alive(&mut self) -> Result<(), Failure> {
        if self.endpoint.is_some() && self.renewed.elapsed() < RENEW_EVERY {
            return Ok(());
        }
        let before = self.endpoint.is_none().then(|| self.client.service(self.name).ok()).flatten();
        match self.client.announce(self.name, &self.announcement) {
            Ok(service) => {
                before.inspect(|before| warn_of_changes(&before.listing, &service.listing));
                self.endpoint = Some(service.listing.endpoint);
            }
            // The next items revive a lease that lapses meanwhile.
            Err(error) if self.endpoint.is_some() && (error.is_transient() || error.status() == Some(507)) => {}
            Err(error) => return Err(error.into()),
        }
        self.renewed = Instant::now();
        Ok(())
    }

    /// Returns once the whole batch is accepted.
    pub fn send(&mut self, batch: &Batch) -> Result<(), Failure> {
        self.keep_alive()?;
        let (mut next, mut full_since) = (0, None);
        while next < batch.len() {
            let count = self.window.min(batch.len() - next);
            let body = batch.body(next..next + count);
            self.bodies += 1;
            let key = format!("{:032x}-{}", self.key_prefix, self.bodies);
            match patiently(|| self.client.post_items(self.name, batch.media_type(), &body, Some(&key))) {
                Ok(_) => {
                    next += count;
                    self.accepted += count as u64;
                    self.last_line = batch.line(next - 1);
                    self.window = self.window.saturating_add(self.window.div_ceil(4));
                    full_since = None;
                }
                Err(error) if count > 1 && matches!(error.status(), Some(413 | 507)) => self.window = count / 2,
                Err(error)
                    if error.status() == Some(507)
                        && full_since.get_or_insert_with(Instant::now).elapsed() < FULL_PATIENCE =>
                {
                    sleep(PAUSE)
                }
                Err(error) if error.is_transient() => {
                    self.in_doubt = count as u64;
                    return Err(error.into());
                }
                Err(Error::Problem(problem)) if matches!(problem.status, 400 | 413) => {
                    let line = batch.line(next);
                    return Err(Failure::bad_input(format!(
                        "the node refused what starts on line {line}: {}",
                        problem.detail
                    )));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    pub fn end(self) -> Result<(), Failure> {
        let endpoint = self.endpoint.as_deref().unwrap_or(self.name);
        say(format!("{} accepted as {endpoint}", counted(self.accepted, "item")));
        // Failing here would invite a second run, which would publish everything twice.
        if let Err(error) = patiently(|| self.client.end_service(self.name)) {
            say(format!("the producer will end only when its lease lapses: {error}"));
        }
        Ok(())
    }

    /// Adds how far the input got, so that the user knows where to carry on.
    pub fn account_for(self, failure: Failure) -> Failure {
        let failure = failure.with_note(match self.accepted {
            0 => "0 items accepted.".into(),
            accepted => format!("{} accepted, the last from line {}.", counted(accepted, "item"), self.last_line),
        });
        match self.in_doubt {
            0 => failure,
            count => failure.with_note(format!("The node did not say whether it accepted the next {count}.")),
        }
    }
}

/// Repeats a request that is safe to repeat, for as long as the node may only be restarting.
fn patiently<T>(request: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    let mut away_since = None;
    loop {
        match request() {
            Err(error) if error.is_transient() => {
                let since = away_since.get_or_insert_with(|| {
                    say(format!("the node is away; trying again for {} s", AWAY_PATIENCE.as_secs()));
                    Instant::now()
                });
                if since.elapsed() > AWAY_PATIENCE {
                    return Err(error);
                }
                sleep(PAUSE);
            }
            answer => return answer,
        }
    }
}

/// Publishing under a name again replaces its announcement, which is easily done by mistake.
fn warn_of_changes(before: &Listing, now: &Listing) {
    let endpoint = &now.endpoint;
    if before.allow.is_some() && now.allow.is_none() {
        say(format!("warning: {endpoint} had --allow; without it, every member may now read its earlier items too"));
    }
    if !before.ended && (&before.topics, &before.predicates) != (&now.topics, &now.predicates) {
        say(format!(
            "warning: {endpoint} was in use with another topic or other predicates, and now has these for all that \
             it is given; use --name to keep two producers apart"
        ));
    }
}
