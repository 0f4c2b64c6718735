//! The producer at the node. Each item is accepted once and in order, whatever has to be sent again.

use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hourglass_client::{Announcement, Client, Error, Listing};
use hourglass_connector::unreported::Report;
use serde::{Deserialize, Serialize};

use super::batch::Batch;
use super::progress::Progress;
use super::stop::Stop;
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
    /// Whether it waits for a node that is away or full until a signal comes.
    is_tireless: bool,
    stop: Stop,
    progress: Progress,
    /// The time field that the format brings with it, once it has been announced.
    own_time_field: Option<&'static str>,
    /// Known once it is announced.
    endpoint: Option<String>,
    renew_at: Instant,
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

/// One body of items.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Request {
    key: String,
    pub items: usize,
}

pub(super) enum Step<'a> {
    Asking(&'a Request),
    /// Up to this item of the batch.
    Accepted {
        last: usize,
    },
}

impl<'a> Producer<'a> {
    /// Nothing is announced yet.
    pub fn new(
        client: &'a Client,
        name: &'a str,
        announcement: Announcement,
        is_tireless: bool,
    ) -> Result<Self, Failure> {
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|error| Failure::other(format!("cannot get random bytes: {error}")))?;
        Ok(Self {
            client,
            name,
            announcement,
            is_tireless,
            stop: Stop::default(),
            progress: Progress::new(),
            own_time_field: None,
            endpoint: None,
            renew_at: Instant::now(),
            key_prefix: u128::from_le_bytes(random),
            bodies: 0,
            window: usize::MAX,
            accepted: 0,
            last_line: 0,
            in_doubt: 0,
        })
    }

    pub fn stop(&self) -> &Stop {
        &self.stop
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Only its name, until it is announced.
    pub fn endpoint(&self) -> &str {
        self.endpoint.as_deref().unwrap_or(self.name)
    }

    /// Announces it, or renews its lease if that is due.
    pub fn keep_alive(&mut self) -> Result<(), Failure> {
        if self.endpoint.is_none() {
            return self.announce();
        }
        if Instant::now() >= self.renew_at {
            self.renew_at = Instant::now() + RENEW_EVERY;
            match self.client.announce(self.name, &self.announcement) {
                // The next items revive a lease that lapses meanwhile.
                Err(error) if !error.is_transient() && error.status() != Some(507) => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    fn announce(&mut self) -> Result<(), Failure> {
        let announce = || {
            let before = self.endpoint.is_none().then(|| self.client.service(self.name).ok()).flatten();
            Ok((before, self.client.announce(self.name, &self.announcement)?))
        };
        let (before, service) =
            if self.endpoint.is_some() || self.is_tireless { self.patiently(announce) } else { announce() }?;
        before.inspect(|before| warn_of_changes(&before.listing, &service.listing, &self.progress));
        (self.endpoint, self.renew_at) = (Some(service.listing.endpoint), Instant::now() + RENEW_EVERY);
        Ok(())
    }

    /// Lets at most this long pass, while it sees to the lease and to signals.
    pub fn idle(&mut self, most: Duration) -> Result<(), Failure> {
        self.stop.check()?;
        self.keep_alive()?;
        sleep(most.min(PAUSE));
        Ok(())
    }

    /// Returns once these items of the batch are accepted.
    pub fn send(&mut self, batch: &Batch, items: Range<usize>) -> Result<(), Failure> {
        self.stop.check()?;
        self.send_noting(batch, items, None, &mut |_| {})
    }

    /// Tells of each request and each acceptance. It begins by repeating a request that an earlier run left unanswered.
    pub fn send_noting(
        &mut self,
        batch: &Batch,
        mut items: Range<usize>,
        mut unanswered: Option<Request>,
        note: &mut dyn FnMut(Step<'_>),
    ) -> Result<(), Failure> {
        if let Some(field) = batch.time_field().filter(|_| self.own_time_field.is_none()) {
            (self.announcement, self.own_time_field) = (self.announcement.clone().time_field(field), Some(field));
            self.announce()?;
        }
        self.keep_alive()?;
        let query = batch.query();
        let query: Vec<_> =
            query.iter().map(|(key, value)| (*key, value.as_str())).chain([("numbered", "true")]).collect();
        let (mut full_since, mut was_unknown) = (None, false);
        while !items.is_empty() {
            let is_repeat = unanswered.is_some();
            let request = unanswered.take().unwrap_or_else(|| self.next_request(items.len()));
            let (next, count, key) = (items.start, request.items, Some(request.key.as_str()));
            let body = batch.body(next..next + count);
            note(Step::Asking(&request));
            let post = || self.client.post_items_with(self.name, batch.media_type(), &query, &body, key);
            match self.patiently(post).err() {
                Some(error) if !(is_repeat && error.status() == Some(422)) => match error.status() {
                    Some(413 | 507) if count > 1 => self.window = count / 2,
                    Some(507) if self.bears_with_full_node(&mut full_since, &error) => self.idle(PAUSE)?,
                    // The node has lost its data, or has forgotten a producer that was silent for long.
                    Some(404) if !std::mem::replace(&mut was_unknown, true) => self.announce()?,
                    _ => return Err(self.failure(error, batch.line(next), count)),
                },
                // If the key is taken, the items were accepted, though other flags or another "now" spelled them.
                _ => {
                    items.start += count;
                    self.accepted += count as u64;
                    self.last_line = batch.line(items.start - 1);
                    self.window = self.window.saturating_add(self.window.div_ceil(4));
                    full_since = None;
                    self.progress.advance(count);
                    note(Step::Accepted { last: items.start - 1 });
                }
            }
        }
        Ok(())
    }

    /// Tells the node of discarded readings. It fails only if trying again later may help.
    pub fn report(&self, report: &Report) -> Result<(), Error> {
        let discard = report.for_client(&format!("producer `{}`", self.name));
        match self.client.report_discard(&discard) {
            Err(error) if error.is_transient() || error.status() == Some(507) => Err(error),
            // An older node does not have the route, and the warnings on stderr are all that can be given.
            _ => Ok(()),
        }
    }

    pub fn has_begun(&self) -> bool {
        self.endpoint.is_some()
    }

    fn next_request(&mut self, items: usize) -> Request {
        self.bodies += 1;
        Request { key: format!("{:032x}-{}", self.key_prefix, self.bodies), items: items.min(self.window) }
    }

    fn bears_with_full_node(&self, full_since: &mut Option<Instant>, error: &Error) -> bool {
        if self.is_tireless && full_since.is_none() {
            self.progress.say(format!("waiting for room: {error}"));
        }
        full_since.get_or_insert_with(Instant::now).elapsed() < FULL_PATIENCE || self.is_tireless
    }

    fn failure(&mut self, error: Error, line: u64, items: usize) -> Failure {
        if error.is_transient() {
            self.in_doubt = items as u64;
        }
        match error.status() {
            Some(400 | 413) => Failure::bad_input(format!("the node refused what starts on line {line}: {error}")),
            _ => error.into(),
        }
    }

    /// Repeats a request that is safe to repeat, for as long as the node may only be restarting.
    fn patiently<T>(&self, request: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        let mut away_since = None;
        loop {
            match request() {
                Err(error) if error.is_transient() && !self.stop.is_asked() => {
                    let since = away_since.get_or_insert_with(|| {
                        self.progress.say(match self.is_tireless {
                            true => format!("waiting for the node: {error}"),
                            false => format!("the node is away; trying again for {} s", AWAY_PATIENCE.as_secs()),
                        });
                        Instant::now()
                    });
                    if since.elapsed() > AWAY_PATIENCE && !self.is_tireless {
                        return Err(error);
                    }
                    sleep(PAUSE);
                }
                answer => return answer,
            }
        }
    }

    pub fn end(self) {
        self.progress.end();
        say(format!("{} accepted as {}", counted(self.accepted, "item"), self.endpoint()));
        self.withdraw();
    }

    /// Failing here would invite a second run, which would publish everything twice.
    fn withdraw(&self) {
        if let Err(error) = self.patiently(|| self.client.end_service(self.name)) {
            say(format!("the producer will end only when its lease lapses: {error}"));
        }
    }

    /// Adds how far the input got, so that the user knows where to carry on.
    pub fn account_for(self, failure: Failure) -> Failure {
        self.progress.end();
        if self.stop.is_asked() && self.endpoint.is_some() {
            self.withdraw();
        }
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

/// Publishing under a name again replaces its announcement, which is easily done by mistake.
fn warn_of_changes(before: &Listing, now: &Listing, progress: &Progress) {
    let endpoint = &now.endpoint;
    if before.allow.is_some() && now.allow.is_none() {
        progress.say(format!(
            "warning: {endpoint} had --allow; without it, every member may read what is published from now on"
        ));
    }
    if !before.ended && (&before.topics, &before.predicates) != (&now.topics, &now.predicates) {
        progress.say(format!(
            "warning: {endpoint} was in use with another topic or other predicates, and now has these for all that \
             it is given; use --name to keep two producers apart"
        ));
    }
}
