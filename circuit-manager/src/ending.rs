//! How a circuit with `until` comes to its end. Its producers' flows stop first, and then each stage's output in turn,
//! towards the consumer.

use std::time::Duration;

use hourglass_model::time::{Now, Time};
use hourglass_model::{Timestamp, Until};
use hourglass_services::flow::Stop;
use serde::{Deserialize, Serialize};

/// How often to look at the wall clock again, since it may be stepped towards `until`.
const CLOCK_CHECK: Duration = Duration::from_secs(10);

pub(crate) struct Ending {
    until: Option<Until>,
    /// The request had no `until`. It is the moment at which the circuit was told to end.
    was_ended: bool,
    phase: EndPhase,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum EndPhase {
    Open,
    /// `until` has passed.
    Sealed,
    /// No more producers will join.
    Closed,
    /// The consumer has received everything.
    Complete,
}

/// The phase as it is stored. Each flag implies the one before it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct EndFlags {
    sealed: bool,
    closed: bool,
    complete: bool,
}

/// What the circuit must do next.
#[derive(Debug, PartialEq)]
pub(crate) enum EndStep {
    WakeBy(Time),
    /// The circuit has just been sealed. Tell the hosts, and search for producers one last time.
    Sealed,
    /// The circuit has just been closed. Stop the searches, and then drain.
    Closed,
    /// End the output of each stage whose inputs have ended.
    Drain,
}

impl Ending {
    pub(crate) fn new(until: Option<Until>, now: Timestamp) -> Ending {
        let has_passed = until.is_some_and(|until| !matches!(until, Until::At(time) if time > now));
        Ending { until, was_ended: false, phase: if has_passed { EndPhase::Sealed } else { EndPhase::Open } }
    }

    pub(crate) fn load(until: Option<Until>, was_ended: bool, flags: EndFlags) -> Ending {
        let phase = match flags {
            EndFlags { complete: true, .. } => EndPhase::Complete,
            EndFlags { closed: true, .. } => EndPhase::Closed,
            EndFlags { sealed: true, .. } => EndPhase::Sealed,
            _ => EndPhase::Open,
        };
        Ending { until, was_ended, phase }
    }

    pub(crate) fn flags(&self) -> EndFlags {
        EndFlags { sealed: self.is_sealed(), closed: self.is_closed(), complete: self.is_complete() }
    }

    pub(crate) fn until(&self) -> Option<Until> {
        self.until
    }

    pub(crate) fn was_ended(&self) -> bool {
        self.was_ended
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.phase >= EndPhase::Sealed
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.phase >= EndPhase::Closed
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.phase == EndPhase::Complete
    }

    /// The event time before which a producer's items are wanted, and where its flow stops.
    pub(crate) fn producer_limits(&self) -> (Option<Timestamp>, Stop) {
        match self.until {
            None => (None, Stop::Never),
            Some(Until::Now) => (None, Stop::AtCreation),
            Some(Until::At(time)) => (Some(time), if self.is_sealed() { Stop::AtHead } else { Stop::Never }),
        }
    }

    /// Sets `until` to `now`. Returns false, and changes nothing, if the circuit has an `until` already.
    pub(crate) fn end_at(&mut self, now: Timestamp) -> bool {
        if self.until.is_some() {
            return false;
        }
        self.until = Some(Until::At(now));
        self.was_ended = true;
        true
    }

    /// `knows_producers` says whether the registry has given every producer that the circuit will get.
    pub(crate) fn poll(
        &mut self,
        now: Now,
        is_moving: bool,
        knows_producers: impl FnOnce() -> bool,
    ) -> Option<EndStep> {
        match (self.phase, self.until?) {
            (EndPhase::Open, Until::At(time)) if time > now.wall => {
                Some(EndStep::WakeBy(now.time_at(time).min(now.time + CLOCK_CHECK)))
            }
            // A stage that is half-way between two hosts could not be told that its input has ended.
            (EndPhase::Open, _) if is_moving => Some(EndStep::WakeBy(now.time + CLOCK_CHECK)),
            (EndPhase::Open, _) => {
                self.phase = EndPhase::Sealed;
                Some(EndStep::Sealed)
            }
            (EndPhase::Sealed, _) if knows_producers() => {
                self.phase = EndPhase::Closed;
                Some(EndStep::Closed)
            }
            (EndPhase::Closed, _) => Some(EndStep::Drain),
            (EndPhase::Sealed | EndPhase::Complete, _) => None,
        }
    }

    pub(crate) fn complete(&mut self) {
        assert!(self.phase == EndPhase::Closed, "only a closed circuit can complete");
        self.phase = EndPhase::Complete;
    }

    pub(crate) fn check_invariants(&self) {
        assert!(self.until.is_some() || !(self.is_sealed() || self.was_ended), "a circuit is ending without `until`");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{now_at, seconds};

    #[test]
    fn sealing_waits_for_until_and_for_a_move() {
        let mut ending = Ending::new(Some(Until::At(now_at(15).wall)), now_at(0).wall);
        assert_eq!(ending.poll(now_at(0), false, || true), Some(EndStep::WakeBy(seconds(10))));
        assert_eq!(ending.poll(now_at(10), false, || true), Some(EndStep::WakeBy(seconds(15))));
        assert_eq!(ending.poll(now_at(15), true, || true), Some(EndStep::WakeBy(seconds(25))));
        assert_eq!(ending.producer_limits().1, Stop::Never);
        assert_eq!(ending.poll(now_at(25), false, || true), Some(EndStep::Sealed));
        assert_eq!(ending.producer_limits(), (Some(now_at(15).wall), Stop::AtHead));
    }

    #[test]
    fn closing_waits_for_the_registry_and_survives_a_restart() {
        let mut ending = Ending::new(Some(Until::Now), now_at(0).wall);
        assert_eq!(ending.poll(now_at(0), false, || false), None);
        assert_eq!(ending.poll(now_at(1), false, || true), Some(EndStep::Closed));

        let mut loaded = Ending::load(ending.until(), ending.was_ended(), ending.flags());
        assert_eq!(loaded.poll(now_at(2), false, || false), Some(EndStep::Drain));
        loaded.complete();
        assert_eq!(loaded.poll(now_at(3), false, || true), None);
    }

    #[test]
    fn only_an_endless_circuit_can_be_told_to_end() {
        let mut ending = Ending::new(None, now_at(0).wall);
        assert_eq!(ending.poll(now_at(1), false, || true), None);
        assert!(ending.end_at(now_at(2).wall));
        assert!(!ending.end_at(now_at(3).wall));
        assert_eq!(ending.until(), Some(Until::At(now_at(2).wall)));
    }
}
