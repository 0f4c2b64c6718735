//! The one task that turns every connection's messages into items. All waiting messages go to the provider in one
//! request, with one append for each producer, and so share one sync.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hourglass_formats::DecodeOptions;
use hourglass_model::ServiceName;
use hourglass_model::items::ItemsBuilder;
use hourglass_provider::api::{Checkpoint, ConnectorAppend, Problem, ProblemKind, request};
use hourglass_runtime::handle::ProviderHandle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval};

use super::message::{AckStep, Message, Refusal, RefusalKind, Verdict};
use super::producers::{Producer, Producers, Route};
use super::{Sender, payload, rejection};
use crate::{MqttConfig, write_checkpoints};

/// A round takes no more batches once it has this many bytes, so that decoding blocks the provider's thread only
/// briefly.
const ROUND_BYTES: usize = 2 << 20;
/// A third of a producer's lease.
const RENEWAL: Duration = Duration::from_secs(20);
/// The second try is for producers that were announced anew or lacked room, and the third for those with both problems.
/// Messages that the last try finds unacceptable need one more, to store them on `$rejected`.
const TRIES: usize = 3;

/// The queue needs no bound of its own, since each connection has at most one batch in it.
pub(crate) struct IngesterHandle(mpsc::UnboundedSender<Batch>);

pub(crate) struct Ingester {
    provider: ProviderHandle,
    producers: Producers,
    max_topics: usize,
    max_item_bytes: usize,
}

struct Batch {
    sender: Arc<Sender>,
    messages: Vec<Message>,
    reply: oneshot::Sender<Vec<Message>>,
}

/// The index of a batch in the round, and of a message in that batch.
type Place = (usize, usize);

/// What one try sends to the provider.
#[derive(Default)]
struct Attempt {
    appends: Vec<PendingAppend>,
    by_service: HashMap<ServiceName, usize>,
    releases: Vec<Place>,
    rejections: Vec<Place>,
}

/// The items for one producer, and the messages that they came from.
struct PendingAppend {
    producer: Arc<Producer>,
    items: ItemsBuilder,
    places: Vec<Place>,
}

impl IngesterHandle {
    /// The messages come back with their verdicts.
    pub(super) fn submit(&self, sender: Arc<Sender>, messages: Vec<Message>) -> oneshot::Receiver<Vec<Message>> {
        let (reply, verdicts) = oneshot::channel();
        let _ = self.0.send(Batch { sender, messages, reply });
        verdicts
    }
}

impl Ingester {
    pub(crate) async fn start(config: &MqttConfig, limits: &DecodeOptions, provider: ProviderHandle) -> IngesterHandle {
        let producers = Producers::new(config, limits, provider.clone());
        producers.apply_rules().await;
        let (handle, batches) = mpsc::unbounded_channel();
        let max_topics = config.max_topics;
        let max_item_bytes = limits.max_item_bytes;
        tokio::spawn(Ingester { provider, producers, max_topics, max_item_bytes }.run(batches));
        IngesterHandle(handle)
    }

    async fn run(mut self, mut batches: mpsc::UnboundedReceiver<Batch>) {
        let mut renewals = interval(RENEWAL);
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let mut next = tokio::select! {
                biased;
                _ = renewals.tick() => {
                    self.producers.renew();
                    continue;
                }
                batch = batches.recv() => batch,
            };
            let mut round = Vec::new();
            let mut bytes = 0;
            while let Some(batch) = next {
                bytes += batch.messages.iter().map(Message::weight).sum::<usize>();
                round.push(batch);
                next = if bytes < ROUND_BYTES { batches.try_recv().ok() } else { None };
            }
            if round.is_empty() {
                return;
            }
            self.producers.trim();
            for nth in 1..=TRIES + 1 {
                let attempt = self.pack(&mut round, nth > 1).await;
                if self.consign(attempt, &mut round, nth >= TRIES).await {
                    break;
                }
            }
            for batch in round {
                drop(batch.reply.send(batch.messages));
            }
        }
    }

    /// With `one_by_one`, each message is an append of its own, so that the provider takes as many as fit.
    async fn pack(&mut self, round: &mut [Batch], one_by_one: bool) -> Attempt {
        let mut attempt = Attempt::default();
        for (nth, Batch { sender, messages, .. }) in round.iter_mut().enumerate() {
            // Most messages have the topic of the one before.
            let mut last: Option<(usize, Arc<Route>)> = None;
            for (at, message) in messages.iter_mut().enumerate() {
                match message.step {
                    _ if message.verdict.is_some() => {}
                    _ if message.rejection.is_some() => {}
                    AckStep::Release(_) => attempt.releases.push((nth, at)),
                    _ => {
                        if one_by_one || last.as_ref().is_none_or(|(_, route)| message.topic != route.topic) {
                            let route = self.producers.route(sender, &message.topic).await;
                            let route = route.map_err(|refusal| message.judge(Err(refusal))).ok();
                            last = route.map(|route| (attempt.append_for(&route.producer, one_by_one), route));
                        }
                        if let Some((append, route)) = &last {
                            let PendingAppend { items, places, .. } = &mut attempt.appends[*append];
                            match payload::pack(&message.payload, route, items) {
                                Ok(()) => places.push((nth, at)),
                                Err(refusal) => message.judge(Err(refusal)),
                            }
                        }
                    }
                }
                if message.rejection.is_some() && message.verdict.is_none() {
                    attempt.rejections.push((nth, at));
                }
            }
        }
        attempt.appends.retain(|append| !append.places.is_empty());
        attempt
    }

    /// Returns whether every message that was tried has its verdict.
    async fn consign(&mut self, attempt: Attempt, round: &mut [Batch], is_last_try: bool) -> bool {
        let mut appends = Vec::new();
        let mut contents = Vec::new();
        for PendingAppend { producer, items, places } in attempt.appends {
            let name = producer.name.clone();
            let terms = producer.terms.clone();
            let sender = round[places[0].0].sender.account.clone();
            let checkpoints = checkpoints(round, &places);
            appends.push(ConnectorAppend { name, terms, sender, batches: items.finish(), checkpoints });
            contents.push((producer, places));
        }
        let (outcomes, rejected, released) = tokio::join!(
            self.ask(appends),
            self.reject(round, &attempt.rejections),
            write_checkpoints(&self.provider, checkpoints(round, &attempt.releases))
        );
        match rejected {
            Ok(()) => judge(round, &attempt.rejections, &Ok(())),
            Err(problem) => judge_in_doubt(round, &attempt.rejections, &problem),
        }
        judge(round, &attempt.releases, &released.map_err(|problem| RefusalKind::Away.because(problem)));
        let outcomes = match outcomes {
            Ok(outcomes) => outcomes,
            Err(problem) => {
                for (_, places) in contents.iter() {
                    judge_in_doubt(round, places, &problem);
                }
                return true;
            }
        };
        let mut is_done = true;
        for ((producer, places), outcome) in contents.into_iter().zip(outcomes) {
            let kind = outcome.as_ref().err().map(|problem| problem.kind);
            if kind == Some(ProblemKind::Conflict) {
                self.producers.forget(&producer.name);
            }
            match kind {
                Some(ProblemKind::Conflict) if !is_last_try => is_done = false,
                Some(_) if !is_last_try && places.len() > 1 => is_done = false,
                _ => {
                    let verdict = outcome.map_err(Refusal::from);
                    is_done &= !verdict.as_ref().is_err_and(|refusal| refusal.why == RefusalKind::Unacceptable);
                    judge(round, &places, &verdict);
                }
            }
        }
        is_done
    }

    /// Stores messages on `$rejected`, in one commit with their QoS 2 state.
    async fn reject(&self, round: &[Batch], places: &[Place]) -> Result<(), Problem> {
        if places.is_empty() {
            return Ok(());
        }
        let mut items = ItemsBuilder::default();
        for (nth, at) in places {
            let client = &round[*nth].sender.name;
            let Message { topic, payload, rejection, .. } = &round[*nth].messages[*at];
            let reason = rejection.as_deref().expect("only a message with a reason is rejected");
            rejection::pack(topic, client, reason, &payload[..payload.len().min(self.max_item_bytes)], &mut items);
        }
        let request = request::Reject { batches: items.finish(), checkpoints: checkpoints(round, places) };
        self.provider.ask(request).await
    }

    async fn ask(&self, appends: Vec<ConnectorAppend>) -> Result<Vec<Result<(), Problem>>, Problem> {
        if appends.is_empty() {
            return Ok(Vec::new());
        }
        let request = request::Append { appends, max_producers: self.max_topics };
        self.provider.ask(request).await
    }
}

impl Attempt {
    fn append_for(&mut self, producer: &Arc<Producer>, is_alone: bool) -> usize {
        let next = self.appends.len();
        let append = if is_alone { next } else { *self.by_service.entry(producer.name.clone()).or_insert(next) };
        if append == next {
            self.appends.push(PendingAppend {
                producer: producer.clone(),
                items: ItemsBuilder::default(),
                places: Vec::new(),
            });
        }
        append
    }
}

fn checkpoints(round: &[Batch], places: &[Place]) -> Vec<Checkpoint> {
    places.iter().filter_map(|(nth, at)| round[*nth].messages[*at].note.as_deref().cloned()).collect()
}

fn judge(round: &mut [Batch], places: &[Place], verdict: &Verdict) {
    for (nth, at) in places.iter() {
        round[*nth].messages[*at].judge(verdict.clone());
    }
}

/// Fails messages whose write may have reached the disk all the same. For a message with QoS 2 state, only reading that
/// state on a new connection can tell, so its verdict is `Away` and not a refusal.
fn judge_in_doubt(round: &mut [Batch], places: &[Place], problem: &Problem) {
    let doubtful = RefusalKind::Away.because(problem);
    let plain = if problem.kind == ProblemKind::Full { RefusalKind::Full.because(problem) } else { doubtful.clone() };
    for (nth, at) in places {
        let message = &mut round[*nth].messages[*at];
        message.verdict = Some(Err(if message.note.is_some() { doubtful.clone() } else { plain.clone() }));
    }
}
