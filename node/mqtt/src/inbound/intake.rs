//! The one task that turns every connection's messages into items. Whatever waits goes to the provider as one request,
//! with one consignment for each producer, and so shares one sync.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hourglass_formats::DecodeOptions;
use hourglass_model::ServiceName;
use hourglass_model::items::ItemsBuilder;
use hourglass_provider::api::{Answer, Consignment, Note, Problem, ProblemKind, ProxyRequest, Request};
use hourglass_runtime::handle::ProviderHandle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval};

use super::message::{Message, Refusal, Step, Verdict, Why};
use super::producers::{Producer, Producers, Route};
use super::{Sender, payload, rejection};
use crate::{MqttConfig, mismatched, write_notes};

/// A round takes no more batches once it has this much, so that decoding holds the provider up only briefly.
const ROUND_BYTES: usize = 2 << 20;
/// A third of a producer's lease.
const RENEWAL: Duration = Duration::from_secs(20);
/// The second is for producers that were announced anew or lacked room, and the third for those that were both.
/// Messages that the last try finds unacceptable take one more, to `$rejected`.
const TRIES: usize = 3;

/// Its queue needs no bound of its own, since each connection has at most one batch in it.
pub(crate) struct IntakeHandle(mpsc::UnboundedSender<Batch>);

pub(crate) struct Intake {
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

/// A message's batch, and its place in that.
type Place = (usize, usize);

/// What one try gives to the provider.
#[derive(Default)]
struct Load {
    parcels: Vec<Parcel>,
    by_service: HashMap<ServiceName, usize>,
    releases: Vec<Place>,
    rejections: Vec<Place>,
}

/// The makings of a consignment.
struct Parcel {
    producer: Arc<Producer>,
    items: ItemsBuilder,
    places: Vec<Place>,
}

impl IntakeHandle {
    /// The messages come back with their verdicts.
    pub(super) fn submit(&self, sender: Arc<Sender>, messages: Vec<Message>) -> oneshot::Receiver<Vec<Message>> {
        let (reply, verdicts) = oneshot::channel();
        let _ = self.0.send(Batch { sender, messages, reply });
        verdicts
    }
}

impl Intake {
    pub(crate) async fn start(config: &MqttConfig, limits: &DecodeOptions, provider: ProviderHandle) -> IntakeHandle {
        let producers = Producers::new(config, limits, provider.clone());
        producers.apply_rules().await;
        let (handle, batches) = mpsc::unbounded_channel();
        let (max_topics, max_item_bytes) = (config.max_topics, limits.max_item_bytes);
        tokio::spawn(Intake { provider, producers, max_topics, max_item_bytes }.run(batches));
        IntakeHandle(handle)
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
            let (mut round, mut bytes) = (Vec::new(), 0);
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
                let load = self.pack(&mut round, nth > 1).await;
                if self.consign(load, &mut round, nth >= TRIES).await {
                    break;
                }
            }
            round.into_iter().for_each(|batch| drop(batch.reply.send(batch.messages)));
        }
    }

    /// With `one_by_one` each message is a consignment of its own, so that as many as fit are taken.
    async fn pack(&mut self, round: &mut [Batch], one_by_one: bool) -> Load {
        let mut load = Load::default();
        for (nth, Batch { sender, messages, .. }) in round.iter_mut().enumerate() {
            // Most messages have the topic of the one before.
            let mut last: Option<(usize, Arc<Route>)> = None;
            for (at, message) in messages.iter_mut().enumerate() {
                match message.step {
                    _ if message.verdict.is_some() => {}
                    _ if message.rejection.is_some() => {}
                    Step::Release(_) => load.releases.push((nth, at)),
                    _ => {
                        if one_by_one || last.as_ref().is_none_or(|(_, route)| message.topic != route.topic) {
                            let route = self.producers.route(sender, &message.topic).await;
                            let route = route.map_err(|refusal| message.judge(Err(refusal))).ok();
                            last = route.map(|route| (load.parcel_for(&route.producer, one_by_one), route));
                        }
                        if let Some((parcel, route)) = &last {
                            let Parcel { items, places, .. } = &mut load.parcels[*parcel];
                            match payload::pack(&message.payload, route, items) {
                                Ok(()) => places.push((nth, at)),
                                Err(refusal) => message.judge(Err(refusal)),
                            }
                        }
                    }
                }
                if message.rejection.is_some() && message.verdict.is_none() {
                    load.rejections.push((nth, at));
                }
            }
        }
        load.parcels.retain(|parcel| !parcel.places.is_empty());
        load
    }

    /// Gives whether each message that was tried now has its verdict.
    async fn consign(&mut self, load: Load, round: &mut [Batch], is_last_try: bool) -> bool {
        let (mut consignments, mut contents) = (Vec::new(), Vec::new());
        for Parcel { producer, items, places } in load.parcels {
            let (name, terms) = (producer.name.clone(), producer.terms.clone());
            let (sender, notes) = (round[places[0].0].sender.account.clone(), notes(round, &places));
            consignments.push(Consignment { name, terms, sender, batches: items.finish(), notes });
            contents.push((producer, places));
        }
        let (outcomes, rejected, released) = tokio::join!(
            self.ask(consignments),
            self.reject(round, &load.rejections),
            write_notes(&self.provider, notes(round, &load.releases))
        );
        match rejected {
            Ok(()) => judge(round, &load.rejections, &Ok(())),
            Err(problem) => judge_in_doubt(round, &load.rejections, &problem),
        }
        judge(round, &load.releases, &released.map_err(|problem| Why::Away.because(problem)));
        let outcomes = match outcomes {
            Ok(outcomes) => outcomes,
            Err(problem) => {
                contents.iter().for_each(|(_, places)| judge_in_doubt(round, places, &problem));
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
                    is_done &= !verdict.as_ref().is_err_and(|refusal| refusal.why == Why::Unacceptable);
                    judge(round, &places, &verdict);
                }
            }
        }
        is_done
    }

    /// Stores messages on `$rejected`, in one commit with their notes.
    async fn reject(&self, round: &[Batch], places: &[Place]) -> Result<(), Problem> {
        if places.is_empty() {
            return Ok(());
        }
        let mut items = ItemsBuilder::default();
        for (nth, at) in places {
            let (client, Message { topic, payload, rejection, .. }) =
                (&round[*nth].sender.name, &round[*nth].messages[*at]);
            let reason = rejection.as_deref().expect("only a message with a reason is rejected");
            rejection::pack(topic, client, reason, &payload[..payload.len().min(self.max_item_bytes)], &mut items);
        }
        let request = ProxyRequest::Reject { batches: items.finish(), notes: notes(round, places) };
        self.provider.ask(Request::Proxy(request)).await.map(drop)
    }

    async fn ask(&self, consignments: Vec<Consignment>) -> Result<Vec<Result<(), Problem>>, Problem> {
        if consignments.is_empty() {
            return Ok(Vec::new());
        }
        let request = ProxyRequest::Consign { consignments, max_claimed: self.max_topics };
        match self.provider.ask(Request::Proxy(request)).await? {
            Answer::Consigned(outcomes) => Ok(outcomes),
            _ => Err(mismatched()),
        }
    }
}

impl Load {
    fn parcel_for(&mut self, producer: &Arc<Producer>, is_alone: bool) -> usize {
        let next = self.parcels.len();
        let parcel = if is_alone { next } else { *self.by_service.entry(producer.name.clone()).or_insert(next) };
        if parcel == next {
            self.parcels.push(Parcel {
                producer: producer.clone(),
                items: ItemsBuilder::default(),
                places: Vec::new(),
            });
        }
        parcel
    }
}

fn notes(round: &[Batch], places: &[Place]) -> Vec<Note> {
    places.iter().filter_map(|(nth, at)| round[*nth].messages[*at].note.as_deref().cloned()).collect()
}

fn judge(round: &mut [Batch], places: &[Place], verdict: &Verdict) {
    places.iter().for_each(|(nth, at)| round[*nth].messages[*at].judge(verdict.clone()));
}

/// A write that failed may have reached the disk all the same. Only the notes that are read for a new connection can
/// tell, so a message with a note is not refused outright.
fn judge_in_doubt(round: &mut [Batch], places: &[Place], problem: &Problem) {
    let doubtful = Why::Away.because(problem);
    let plain = if problem.kind == ProblemKind::Full { Why::Full.because(problem) } else { doubtful.clone() };
    for (nth, at) in places {
        let message = &mut round[*nth].messages[*at];
        message.verdict = Some(Err(if message.note.is_some() { doubtful.clone() } else { plain.clone() }));
    }
}
