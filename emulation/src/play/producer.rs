//! An application that publishes on schedule. While its provider is unavailable or full, it keeps its readings and
//! retries.

use std::time::Duration;

use super::motes::Motes;
use super::{Run, Shared, pause};
use crate::backend::{Backend, RefusalKind};
use crate::scenario::{Feed, Offer, Producer};

/// The bytes that the ledger's stamp and a generated reading's numbers take.
const GENERATED_BYTES: usize = 48;

impl Run<'_> {
    pub(super) async fn produce(&self, index: usize, backend: &impl Backend) {
        let producer @ Producer { offer, feed, every, from, until, .. } = &self.scenario.producers[index];
        let mut random = fastrand::Rng::with_seed(self.seed.rotate_left(32) ^ index as u64).fork();
        let mut motes =
            if let Feed::Motes(simulation) = feed { Some(Motes::new(*simulation, random.u64(..))) } else { None };
        let due = match feed {
            Feed::Generated { .. } | Feed::Replay { .. } | Feed::Motes(_) => producer.readings(),
            Feed::Beds(_) | Feed::Position(_) | Feed::Vitals(_) => 0,
        };
        self.shared().unposted[index] = due;
        // Real producers do not start in step. But a hospital posts at once, since dispatch waits for its beds.
        let phase = if matches!(feed, Feed::Beds(_)) { Duration::ZERO } else { every.mul_f64(random.f64()) };
        // A crew's final report has its patient placed, whether or not there is room.
        let final_report = matches!(feed, Feed::Position(_)).then_some(*until);
        let times = (0..producer.posts())
            .map(|post| (*from + phase + every.mul_f64(post as f64)).min(*until))
            .chain(final_report);

        if !from.is_zero() {
            backend.sleep_until(*from).await;
            // If this fails, the first post fails too, and announces the service again.
            drop(backend.announce(offer, false).await);
        }
        let mut pause = producer.pause;
        for (key, time) in (0..).zip(times) {
            if let Some((ends, returns)) = pause.take_if(|(ends, _)| time >= *ends) {
                backend.sleep_until(ends).await;
                self.end(offer, backend).await;
                backend.sleep_until(returns).await;
                self.shared().record.note_return(index, backend.now());
                self.announce_return(offer, backend).await;
            }
            backend.sleep_until(time).await;
            let now = backend.now();
            // The town has only its present state, so posts that fell due while an earlier post was stuck are skipped.
            if due == 0 && now > time + *every && Some(time) != final_report {
                continue;
            }
            let readings = self.shared().take_readings(index, producer, due, now, &mut random, &mut motes);
            if !readings.is_empty() && !self.post(index, &readings, key, backend).await {
                return;
            }
        }
        self.end(offer, backend).await;
    }

    async fn end(&self, offer: &Offer, backend: &impl Backend) {
        while backend.end(offer).await.is_err_and(|refusal| refusal.kind == RefusalKind::Away) {
            if self.shared().record.is_dead(offer.provider) {
                return;
            }
            pause(backend).await;
        }
    }

    /// Announces a producer again after its pause. A post would do that too, but only after the next interval.
    async fn announce_return(&self, offer: &Offer, backend: &impl Backend) {
        while backend.announce(offer, false).await.is_err_and(|refusal| refusal.kind == RefusalKind::Away)
            && !self.shared().record.is_dead(offer.provider)
        {
            pause(backend).await;
        }
    }

    /// Posts until the readings are accepted. Returns false if the producer must give up.
    async fn post(&self, index: usize, readings: &[String], key: u64, backend: &impl Backend) -> bool {
        let offer = &self.scenario.producers[index].offer;
        while let Err(refusal) = backend.post(offer, readings, key).await {
            if refusal.kind == RefusalKind::Full {
                self.shared().first_full_refusals.entry(index).or_insert((backend.now(), refusal.detail.clone()));
            }
            match refusal.kind {
                _ if self.shared().record.is_dead(offer.provider) => return false,
                RefusalKind::NotFound if backend.announce(offer, false).await.is_ok() => {}
                RefusalKind::NotFound | RefusalKind::Away | RefusalKind::Full => pause(backend).await,
                _ => {
                    self.problem(format!("{} was refused: {refusal}", self.scenario.endpoint(offer)));
                    return false;
                }
            }
        }
        self.shared().record.accept(index, readings.len(), backend.now());
        true
    }
}

impl Shared<'_> {
    fn take_readings(
        &mut self,
        index: usize,
        producer: &Producer,
        due: u64,
        now: Duration,
        random: &mut fastrand::Rng,
        motes: &mut Option<Motes>,
    ) -> Vec<String> {
        let next = |_| {
            let (reading, patient) = match &producer.feed {
                Feed::Beds(hospital) => (self.town.beds(*hospital, now), None),
                Feed::Position(ambulance) => (self.town.position(*ambulance, now), None),
                Feed::Vitals(ambulance) => self.town.vitals(*ambulance, now).map(|(text, who)| (text, Some(who)))?,
                Feed::Generated { bytes } => (generate(self.next_of(index, due)?, *bytes, random), None),
                Feed::Motes(_) => (self.next_of(index, due).and(motes.as_mut())?.next_reading()?, None),
                Feed::Replay { recording, .. } => {
                    (recording[self.next_of(index, due)? % recording.len()].clone(), None)
                }
            };
            Some(self.record.stamp(index, &reading, patient, now))
        };
        (0..producer.batch).map_while(next).collect()
    }

    fn next_of(&mut self, producer: usize, due: u64) -> Option<usize> {
        self.unposted[producer] = self.unposted[producer].checked_sub(1)?;
        Some((due - self.unposted[producer] - 1) as usize)
    }
}

/// The reading is padded with random digits, which compress to about half, as measurements do.
fn generate(n: usize, bytes: usize, random: &mut fastrand::Rng) -> String {
    let filling = String::from_iter((GENERATED_BYTES..bytes).map(|_| random.digit(10)));
    format!(r#"{{"n":{n},"value":{},"filling":"{filling}"}}"#, random.u8(..100))
}
