//! A lock for each client id. The task of a connection holds the lock and the session, and keeps them while the client
//! is away. A newer connection asks that task for the session, and so begins only when the older one is done.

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

/// A session's remaining expiry is saved this often, so that restarts do not keep it alive for ever.
const COUNTDOWN_STEP: Duration = Duration::from_secs(60 * 60);

#[derive(Default)]
pub(super) struct SessionLocks(Mutex<Table>);

#[derive(Default)]
struct Table {
    holders: HashMap<String, Holder>,
    persistent: Shares<Origin>,
    last_number: u64,
}

struct Holder {
    /// Distinguishes this holder from earlier holders of the client id.
    number: u64,
    /// `None` unless its session is persistent.
    origin: Option<Origin>,
    protection: Protection,
    ask: oneshot::Sender<Takeover>,
}

/// What decides who may take a session over.
#[derive(Clone, Default)]
pub(super) struct Protection {
    pub(super) is_subscribed: bool,
    pub(super) reads_rejected: bool,
    pub(super) token: Option<String>,
}

/// A newer connection's request for the session. It is dropped unanswered if there is no session to resume.
struct Takeover {
    resumes: bool,
    session: oneshot::Sender<Session>,
}

/// The lock on one client id.
pub(super) struct SessionLock {
    session_locks: Arc<SessionLocks>,
    client: String,
    number: u64,
    asked: oneshot::Receiver<Takeover>,
    takeover: Option<Takeover>,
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
        if let Some(origin) = &holder.origin {
            self.persistent.remove(origin, 1);
        }
        Some(holder)
    }
}

impl SessionLocks {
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

    /// Takes the lock from its holder. Also returns the client's session if it `resumes` and has one; otherwise any old
    /// session has ended. With an `origin`, the lock counts as a persistent session.
    pub(super) async fn take(
        self: &Arc<Self>,
        client: &str,
        resumes: bool,
        origin: Option<Origin>,
    ) -> (SessionLock, Option<Session>) {
        let (ask, asked) = oneshot::channel();
        let (session, handed_over) = oneshot::channel();
        let (earlier, number) = {
            let mut table = self.table();
            table.last_number += 1;
            let earlier = table.remove(client);
            let number = table.last_number;
            let protection = earlier.as_ref().map(|earlier| earlier.protection.clone()).unwrap_or_default();
            if let Some(origin) = &origin {
                table.persistent.add(origin.clone(), 1);
            }
            table.holders.insert(client.to_owned(), Holder { number, origin, protection, ask });
            (earlier, number)
        };
        let session_lock =
            SessionLock { session_locks: self.clone(), client: client.to_owned(), number, asked, takeover: None };
        let takeover = Takeover { resumes, session };
        drop(earlier.map(move |earlier| earlier.ask.send(takeover)));
        (session_lock, handed_over.await.ok())
    }
}

impl SessionLock {
    pub(super) fn note(&self, session: &Session) {
        if let Some(holder) =
            self.session_locks.table().holders.get_mut(&self.client).filter(|it| it.number == self.number)
        {
            holder.protection = Protection::of(session);
        }
    }

    /// Waits until a newer connection has come. It is cancel safe.
    pub(super) async fn wanted(&mut self) {
        if self.takeover.is_none() {
            self.takeover = (&mut self.asked).await.ok();
        }
    }

    /// Keeps a session whose connection has ended, until it is resumed, expires, or is replaced by a clean one.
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
                () = self.wanted() => match self.takeover.take_if(|takeover| takeover.resumes) {
                    Some(takeover) => {
                        if let Some(will) = will {
                            will.on_client_back(shared).await;
                        }
                        return drop(takeover.session.send(session));
                    }
                    None => break,
                },
                () = sleep(step) => {}
            }
            session.expiry -= step.as_secs() as u32;
            if let Some(will) = &mut will {
                will.delay -= step;
            }
            if session.expiry == 0 {
                let count = session.undelivered(&shared.provider).await;
                let client = client_label(&session.client);
                let detail = format!("{client} did not come back for them");
                shared.discards.add(SERVER, "a persistent session expired", Some(count), detail);
            }
        }
        if let Some(due) = will.take() {
            will = due.try_publish(shared).await;
        }
        // A stored session that cannot be deleted would come back, with its packet ids, for the next client with this
        // id.
        while session.end(&shared.provider).await.is_err() {
            tokio::select! {
                () = shared.stopped() => return,
                () = sleep(crate::RETRY) => {}
            }
        }
        // The will is retried only after the session has ended, since the session's own circuits may be what fills the
        // buffer.
        if let Some(will) = will {
            will.keep_trying(shared, self.wanted()).await;
        }
    }
}

impl Drop for SessionLock {
    fn drop(&mut self) {
        let mut table = self.session_locks.table();
        if table.holders.get(&self.client).is_some_and(|holder| holder.number == self.number) {
            table.remove(&self.client);
        }
    }
}
