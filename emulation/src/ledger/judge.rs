//! The verdict on a run: what became of every reading.

use std::collections::BTreeMap;
use std::time::Duration;

use super::audit::Audit;
use super::{Event, Record};
use crate::report::{Ledger, QueryReport};

/// What became of an accepted reading, from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    Unwanted,
    Delivered,
    Reported,
    Erased,
    Lost,
}

#[derive(Default)]
pub(crate) struct Verdict {
    pub(super) circuits: Vec<Ledger>,
    /// By producer. Only the figures that count lines are filled in.
    pub(super) producers: Vec<Ledger>,
    /// By producer and reading, its worst fate on any circuit.
    pub(super) fates: Vec<Vec<Fate>>,
    pub(super) deliveries: Vec<Delivery>,
    /// The lost readings, as if they were read at the end of time.
    pub(super) missing: Vec<Delivery>,
    pub(super) problems: Vec<String>,
    pub(super) queries: BTreeMap<usize, QueryReport>,
}

/// The first time that a circuit read a reading.
pub(super) struct Delivery {
    pub(super) circuit: usize,
    pub(super) producer: usize,
    pub(super) posted: Duration,
    pub(super) read: Duration,
}

impl Verdict {
    pub(crate) fn has(&self, count: impl Fn(&Ledger) -> u64) -> bool {
        self.circuits.iter().any(|ledger| count(ledger) > 0)
    }
}

impl Record<'_> {
    /// `destinations` has the hospital that each patient's crew was told.
    pub(crate) fn judge(&self, destinations: &[Option<usize>]) -> Verdict {
        let mut verdict = Verdict {
            circuits: vec![Ledger::default(); self.events.len()],
            producers: vec![Ledger::default(); self.readings.len()],
            fates: self.readings.iter().map(|readings| vec![Fate::Unwanted; readings.len()]).collect(),
            ..Verdict::default()
        };
        let destinations = self.complete(destinations);
        for index in 0..self.events.len() {
            Audit::new(self, index, &destinations).run(&mut verdict);
        }
        verdict
    }

    /// If a crew has no order, the first hospital to get the patient's readings counts as the destination.
    fn complete(&self, destinations: &[Option<usize>]) -> Vec<Option<usize>> {
        let mut destinations = destinations.to_vec();
        for (routes, events) in self.routes.iter().zip(&self.events) {
            let Some(hospital) = routes.iter().find_map(|route| route.hospitals.as_ref()?.first()) else { continue };
            for (_, event) in events {
                if let Event::Reading { producer, index, .. } = event
                    && let Some(patient) = self.readings[*producer][*index].patient
                {
                    destinations[patient as usize].get_or_insert(*hospital);
                }
            }
        }
        destinations
    }
}

impl Ledger {
    pub(super) fn count(&mut self, fate: Fate) {
        self.accepted += 1;
        *match fate {
            Fate::Unwanted => &mut self.unwanted,
            Fate::Delivered => &mut self.delivered,
            Fate::Reported => &mut self.reported,
            Fate::Erased => &mut self.erased,
            Fate::Lost => &mut self.lost,
        } += 1;
    }
}
