//! Who holds each client id. A session has one holder at a time: the task of its connection, which stays on while the
//! client is away. A newer connection asks that task for it, and so begins only when the older one is done.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hourglass_model::shares::Shares;
use hourglass_services::layer::REJECTED_TOPIC;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::wills::Will;
use crate::connections::Origin;
use crate::discards::SERVER;
use crate::inbound::client_label;
use crate::session::Session;
use crate::{MqttUsage, Shared};

/// What is left of a session's expiry is written down this often, so that restarts do not keep it for ever.
const COUNTDOWN_STEP: Duration = Duration::from_secs(60 * 60);

#[derive(Default)]
pub(super) struct Seats(Mutex<Table>);

#[derive(Default)]
struct Table {
    holders: HashMap<String, Holder>,
    persistent: Shares<Origin>,
    last_number: u64,
}

struct Holder {
    /// Tells it from earlier holders of the client id.
    number: u64,
    /// `None` unless its session is persistent.
    origin: Option<Origin>,
    protection: Protection,
    ask: oneshot::Sender<Claimant>,
}

/// What decides who may take a session over.
#[derive(Clone, Default)]
pub(super) struct Protection {
    pub(super) is_subscribed: bool,
    pub(super) reads_rejected: bool,
    pub(super) token: Option<String>,
}

/// A newer connection. It is dropped unanswered if there is no session for it.
struct Claimant {
    resumes: bool,
    session: oneshot::Sender<Session>,
}

/// The right to a client id.
pub(super) struct Seat {
    seats: Arc<Seats>,
    client: String,
    number: u64,
    asked: oneshot::Receiver<Claimant>,
    claimant: Option<Claimant>,
}

impl Protection {
    pub(super) fn of(session: &Session) -> Protection {
        let mut filters = session.subscriptions.values().map(|subscription| &subscription.filter);
        Protection {
            is_subscribed: !session.subscriptions.is_empty(),
            reads_rejected: filters.any(|filter| filter.starts_with(REJECTED_TOPIC)),
            token: session.token.clone(),
        }
    }
}

impl Table {
    fn remove(&mut self, client: &str) -> Option<Holder> {
        let holder = self.holders.remove(client)?;
        holder.origin.iter().for_each(|origin| self.persistent.remove(origin, 1));
        Some(holder)
    }
}

impl Seats {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn protection(&self, client: &str) -> Protection {
        self.table().holders.get(client).map(|holder| holder.protection.clone()).unwrap_or_default()
    }

    pub(super) fn usage(&self, limit: usize) -> MqttUsage {
        let fix = "have clients use clean sessions or a shorter expiry, or raise --max-mqtt-clients";
        MqttUsage::of("sessions", &self.table().persistent, limit, fix)
    }

    /// Whether the client may have a persistent session.
    pub(super) fn has_room_for(&self, client: &str, origin: &Origin, limit: usize) -> bool {
        let table = self.table();
        table.holders.get(client).is_some_and(|holder| holder.origin.is_some())
            || table.persistent.has_room(origin, 1, limit)
    }

    /// Gives the client's session too, if it `resumes` and there is one. Otherwise that has ended. With an `origin`, the
    /// seat counts as a persistent session.
    pub(super) async fn take(
        self: &Arc<Self>,
        client: &str,
        resumes: bool,
        origin: Option<Origin>,
    ) -> (Seat, Option<Session>) {
        let ((ask, asked), (session, handed_over)) = (oneshot::channel(), oneshot::channel());
        let (earlier, number) = {
            let mut table = self.table();
            table.last_number += 1;
            let (earlier, number) = (table.remove(client), table.last_number);
            let protection = earlier.as_ref().map(|earlier| earlier.protection.clone()).unwrap_or_default();
            origin.iter().for_each(|origin| table.persistent.add(origin.clone(), 1));
            table.holders.insert(client.to_owned(), Holder { number, origin, protection, ask });
            (earlier, number)
        };
        let seat = Seat { seats: self.clone(), client: client.to_owned(), number, asked, claimant: None };
        let claimant = Claimant { resumes, session };
        drop(earlier.map(move |earlier| earlier.ask.send(claimant)));
        (seat, handed_over.await.ok())
    }
}

impl Seat {
    pub(super) fn note(&self, session: &Session) {
        if let Some(holder) = self.seats.table().holders.get_mut(&self.client).filter(|it| it.number == self.number) {
            holder.protection = Protection::of(session);
        }
    }

    /// Waits until a newer connection has come. It may be cancelled.
    pub(super) async fn wanted(&mut self) {
        if self.claimant.is_none() {
            self.claimant = (&mut self.asked).await.ok();
        }
    }

    /// Keeps a session whose connection has ended, until it is resumed, expires, or is begun afresh.
    pub(super) async fn keep(mut self, shared: &Shared, mut session: Session, mut will: Option<Will>) {
        while session.expiry > 0 {
            let is_retry = will.as_ref().is_some_and(Will::is_waiting);
            if let Some(due) = will.take_if(|will| will.delay.is_zero()) {
                will = due.try_publish(shared).await;
            }
            if !is_retry {
                let _ = session.save(&shared.provider).await;
            }
            let left = Duration::from_secs(session.expiry.into()).min(COUNTDOWN_STEP);
            let step = will.as_ref().map_or(left, |will| will.delay.min(left));
            tokio::select! {
                biased;
                () = shared.stopped() => return,
                () = self.wanted() => match self.claimant.take_if(|claimant| claimant.resumes) {
                    Some(claimant) => {
                        if let Some(will) = will {
                            will.on_client_back(shared).await;
                        }
                        return drop(claimant.session.send(session));
                    }
                    None => break,
                },
                () = sleep(step) => {}
            }
            session.expiry -= step.as_secs() as u32;
            will.iter_mut().for_each(|will| will.delay -= step);
            if session.expiry == 0 {
                let (count, client) = (session.undelivered(&shared.provider).await, client_label(&session.client));
                let detail = format!("{client} did not come back for them");
                shared.discards.add(SERVER, "a persistent session expired", Some(count), detail);
            }
        }
        if let Some(due) = will.take() {
            will = due.try_publish(shared).await;
        }
        // A stored session that cannot be deleted would come back, with its packet ids, under the next of its name.
        while session.end(&shared.provider).await.is_err() {
            tokio::select! {
                () = shared.stopped() => return,
                () = sleep(crate::RETRY) => {}
            }
        }
        // Only now, since the session's own circuits may be what holds the room.
        if let Some(will) = will {
            will.keep_trying(shared, self.wanted()).await;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut table = self.seats.table();
        if table.holders.get(&self.client).is_some_and(|holder| holder.number == self.number) {
            table.remove(&self.client);
        }
    }
}
