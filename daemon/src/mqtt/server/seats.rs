//! Who holds each client id. A session has one holder at a time: the task of its connection, which stays on while the
//! client is away. A newer connection asks that task for it, and so begins only when the older one is done.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::sleep;

use super::admission::{Will, label};
use crate::mqtt::Shared;
use crate::mqtt::inbound::{SERVER_DOOR, Sender, publish_alone};
use crate::mqtt::session::Session;

/// What is left of a session's expiry is written down this often, so that restarts do not keep it for ever.
const COUNTDOWN_STEP: Duration = Duration::from_secs(60 * 60);

#[derive(Default)]
pub(super) struct Seats(Mutex<HashMap<String, Holder>>);

struct Holder {
    is_subscribed: Arc<AtomicBool>,
    ask: oneshot::Sender<Claimant>,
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
    is_subscribed: Arc<AtomicBool>,
    asked: oneshot::Receiver<Claimant>,
    claimant: Option<Claimant>,
}

impl Seats {
    fn holders(&self) -> MutexGuard<'_, HashMap<String, Holder>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn is_subscribed(&self, client: &str) -> bool {
        self.holders().get(client).is_some_and(|holder| holder.is_subscribed.load(Ordering::Relaxed))
    }

    pub(super) fn has_room_for(&self, client: &str, limit: usize) -> bool {
        let holders = self.holders();
        holders.len() < limit || holders.contains_key(client)
    }

    /// Gives the client's session too, if it `resumes` and there is one. Otherwise that has ended.
    pub(super) async fn take(self: &Arc<Self>, client: &str, resumes: bool) -> (Seat, Option<Session>) {
        let ((ask, asked), (session, handed_over)) = (oneshot::channel(), oneshot::channel());
        let is_subscribed = Arc::new(AtomicBool::new(self.is_subscribed(client)));
        let earlier = self.holders().insert(client.to_owned(), Holder { is_subscribed: is_subscribed.clone(), ask });
        let seat = Seat { seats: self.clone(), client: client.to_owned(), is_subscribed, asked, claimant: None };
        let claimant = Claimant { resumes, session };
        drop(earlier.map(move |earlier| earlier.ask.send(claimant)));
        (seat, handed_over.await.ok())
    }
}

impl Seat {
    pub(super) fn note(&self, session: &Session) {
        self.is_subscribed.store(!session.subscriptions.is_empty(), Ordering::Relaxed);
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
            publish_will(shared, &session, will.take_if(|will| will.delay.is_zero())).await;
            let _ = session.save(&shared.provider).await;
            let left = Duration::from_secs(session.expiry.into()).min(COUNTDOWN_STEP);
            let step = will.as_ref().map_or(left, |will| will.delay.min(left));
            tokio::select! {
                biased;
                () = shared.stopped() => return,
                () = self.wanted() => match self.claimant.take_if(|claimant| claimant.resumes) {
                    Some(claimant) => return drop(claimant.session.send(session)),
                    None => break,
                },
                () = sleep(step) => {}
            }
            session.expiry -= step.as_secs() as u32;
            will.iter_mut().for_each(|will| will.delay -= step);
            if session.expiry == 0 && !session.subscriptions.is_empty() {
                tracing::info!("MQTT: the session of {} expired, with what it had collected", label(&session.client));
            }
        }
        publish_will(shared, &session, will).await;
        // A stored session that cannot be deleted would come back, with its packet ids, under the next of its name.
        while session.end(&shared.provider).await.is_err() {
            tokio::select! {
                () = shared.stopped() => return,
                () = sleep(crate::mqtt::RETRY) => {}
            }
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut holders = self.seats.holders();
        if holders.get(&self.client).is_some_and(|holder| Arc::ptr_eq(&holder.is_subscribed, &self.is_subscribed)) {
            holders.remove(&self.client);
        }
    }
}

async fn publish_will(shared: &Shared, session: &Session, will: Option<Will>) {
    if let Some(Will { topic, payload, .. }) = will {
        let (label, door) = (label(&session.client), SERVER_DOOR.into());
        let sender = Sender { label, door, patience: Duration::ZERO, hears_refusals: true };
        publish_alone(shared, sender, topic, payload).await;
    }
}
