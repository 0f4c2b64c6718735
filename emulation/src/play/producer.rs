//! An application that publishes on time. While its provider is away or full it keeps its readings, and tries again.

use std::time::Duration;

use super::motes::Motes;
use super::{Board, Run, pause};
use crate::scenario::{Feed, Offer, Producer};
use crate::stage::{RefusalKind, Stage};

/// What the observer's stamp and a generated reading's numbers take.
const GENERATED_BYTES: usize = 48;

impl Run<'_> {
    pub(super) async fn produce(&self, index: usize, stage: &impl Stage) {
        let producer @ Producer { offer, feed, every, from, until, .. } = &self.scenario.producers[index];
        let mut random = fastrand::Rng::with_seed(self.seed.rotate_left(32) ^ index as u64).fork();
        let mut motes =
            if let Feed::Motes(simulation) = feed { Some(Motes::new(*simulation, random.u64(..))) } else { None };
        let due = match feed {
            Feed::Generated { .. } | Feed::Replay { .. } | Feed::Motes(_) => producer.readings(),
            Feed::Beds(_) | Feed::Position(_) | Feed::Vitals(_) => 0,
        };
        self.board().unposted[index] = due;
        // Real producers do not start in step. A hospital does speak at once, since dispatch waits for it.
        let phase = if matches!(feed, Feed::Beds(_)) { Duration::ZERO } else { every.mul_f64(random.f64()) };
        // A crew's last word has its patient placed, whatever room there is.
        let last_word = matches!(feed, Feed::Position(_)).then_some(*until);
        let times =
            (0..producer.posts()).map(|post| (*from + phase + every.mul_f64(post as f64)).min(*until)).chain(last_word);

        if !from.is_zero() {
            stage.sleep_until(*from).await;
            // Should this fail, so does the first post, which then mends it.
            drop(stage.announce(offer, false).await);
        }
        let mut pause = producer.pause;
        for (key, time) in (0..).zip(times) {
            if let Some((ends, returns)) = pause.take_if(|(ends, _)| time >= *ends) {
                stage.sleep_until(ends).await;
                self.end(offer, stage).await;
                stage.sleep_until(returns).await;
                self.board().record.note_return(index, stage.now());
                self.announce_return(offer, stage).await;
            }
            stage.sleep_until(time).await;
            let now = stage.now();
            // The town is seen only as it is now, so what fell due while a post was stuck is not made up for.
            if due == 0 && now > time + *every && Some(time) != last_word {
                continue;
            }
            let readings = self.board().take_readings(index, producer, due, now, &mut random, &mut motes);
            if !readings.is_empty() && !self.post(index, &readings, key, stage).await {
                return;
            }
        }
        self.end(offer, stage).await;
    }

    async fn end(&self, offer: &Offer, stage: &impl Stage) {
        while stage.end(offer).await.is_err_and(|refusal| refusal.kind == RefusalKind::Away) {
            if self.board().record.is_dead(offer.provider) {
                return;
            }
            pause(stage).await;
        }
    }

    /// A post would revive it too, but only after its next interval.
    async fn announce_return(&self, offer: &Offer, stage: &impl Stage) {
        while stage.announce(offer, false).await.is_err_and(|refusal| refusal.kind == RefusalKind::Away)
            && !self.board().record.is_dead(offer.provider)
        {
            pause(stage).await;
        }
    }

    /// Whether it can go on.
    async fn post(&self, index: usize, readings: &[String], key: u64, stage: &impl Stage) -> bool {
        let offer = &self.scenario.producers[index].offer;
        while let Err(refusal) = stage.post(offer, readings, key).await {
            if refusal.kind == RefusalKind::Full {
                self.board().crowded.entry(index).or_insert((stage.now(), refusal.detail.clone()));
            }
            match refusal.kind {
                _ if self.board().record.is_dead(offer.provider) => return false,
                RefusalKind::NotFound if stage.announce(offer, false).await.is_ok() => {}
                RefusalKind::NotFound | RefusalKind::Away | RefusalKind::Full => pause(stage).await,
                _ => {
                    self.problem(format!("{} was refused: {refusal}", self.scenario.endpoint(offer)));
                    return false;
                }
            }
        }
        self.board().record.accept(index, readings.len(), stage.now());
        true
    }
}

impl Board<'_> {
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

/// Its filling is random digits, which compress to about half, as measurements do.
fn generate(n: usize, bytes: usize, random: &mut fastrand::Rng) -> String {
    let filling = String::from_iter((GENERATED_BYTES..bytes).map(|_| random.digit(10)));
    format!(r#"{{"n":{n},"value":{},"filling":"{filling}"}}"#, random.u8(..100))
}
