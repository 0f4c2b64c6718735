//! The search for one need, and the choice among the services that it has found.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hourglass_model::{Endpoint, ProviderName, Value};
use hourglass_registry::Found;

use crate::SetupError;
use crate::need::{Need, Unfit};

/// How many rejected producers are remembered. Only the latest is shown, until its problem is fixed.
const MAX_REJECTED: usize = 64;
/// Of more matches than this for one operator, only those with the least stated load are considered.
const MAX_MATCHES: usize = 512;

pub(crate) struct Search {
    need: Need,
    manager: ProviderName,
    answer: Answer,
    was_ever_full: bool,
    /// The services that were found and have yet to be taken in or rejected.
    found: BTreeMap<Endpoint, Found>,
    /// The latest producers that match, but whose `allow` or schema keeps them out. Their owners could fix that.
    rejected: VecDeque<(Endpoint, Unfit)>,
}

/// How far the registry has answered the current lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Pending,
    /// Part of the registry was unreachable.
    Partial,
    Full,
}

impl Search {
    pub(super) fn new(need: Need, manager: ProviderName) -> Search {
        let answer = Answer::Pending;
        Search { need, manager, answer, was_ever_full: false, found: BTreeMap::new(), rejected: VecDeque::new() }
    }

    pub(crate) fn need(&self) -> &Need {
        &self.need
    }

    pub(crate) fn answer(&self) -> Answer {
        self.answer
    }

    /// Whether the registry has answered any lookup in full since the provider started.
    pub(crate) fn was_ever_full(&self) -> bool {
        self.was_ever_full
    }

    /// Like [`was_ever_full`](Self::was_ever_full), but also true if the need wants no more producers.
    pub(crate) fn has_had_full_answer(&self) -> bool {
        self.was_ever_full || self.answer == Answer::Full
    }

    /// Begins anew. Returns whether the registry must be asked.
    pub(super) fn restart(&mut self, is_filled: bool, is_closed: bool) -> bool {
        let is_satisfied = is_closed || (self.need.wants_one() && is_filled);
        self.answer = if is_satisfied { Answer::Full } else { Answer::Pending };
        !is_satisfied
    }

    pub(super) fn on_settled(&mut self, is_full: bool) {
        self.answer = if is_full { Answer::Full } else { Answer::Partial };
        self.was_ever_full |= is_full;
    }

    pub(super) fn on_found(&mut self, found: Found, is_new_circuit: bool) {
        let endpoint = found.endpoint();
        // An overdue producer is listed only for the circuits that missed it, and a new circuit has missed nothing.
        if !self.need.could_be(&endpoint) || (is_new_circuit && found.listing.overdue) {
            return;
        }
        // One of the registry's roots may be cut off from a provider that the other roots can reach.
        if found.reachable || !self.found.get(&endpoint).is_some_and(|known| known.reachable) {
            self.found.insert(endpoint, found);
        }
    }

    /// Empties the found services, and returns the producers among them that are to join the circuit.
    pub(super) fn take_joining(&mut self, is_filled: bool, is_sealed: bool) -> Vec<Found> {
        let joining: Vec<Found> = if !self.need.wants_one() {
            self.fitting().cloned().collect()
        } else if is_filled {
            Vec::new()
        } else {
            // A sealed circuit stops searching once the registry has answered, so it takes an offline producer too.
            let is_offline = |found: &&Found| is_sealed && self.check_usable(found, &[]) == Err(Unfit::Unreachable);
            self.pick(&[]).or_else(|| self.found.values().find(is_offline)).cloned().into_iter().collect()
        };
        for (producer, found) in std::mem::take(&mut self.found) {
            self.rejected.retain(|(known, _)| *known != producer);
            if let Err(unfit @ (Unfit::NotAllowed | Unfit::Schema(_))) = self.need.check_fit(&found, &self.manager) {
                if self.rejected.len() == MAX_REJECTED {
                    self.rejected.pop_front();
                }
                self.rejected.push_back((producer, unfit));
            }
        }
        if self.need.wants_one() && !joining.is_empty() {
            self.answer = Answer::Full;
        }
        joining
    }

    /// Names the last producer that was rejected, and says why. An earlier one may have gone without our hearing of it.
    pub(crate) fn last_rejection(&self) -> Option<String> {
        self.rejected.back().map(|(producer, why)| format!("`{producer}` {why}"))
    }

    pub(crate) fn rejected_producers(&self) -> impl Iterator<Item = &Endpoint> {
        self.rejected.iter().map(|(producer, _)| producer)
    }

    /// The found services that fit the need, reachable or not.
    pub(crate) fn fitting(&self) -> impl Iterator<Item = &Found> {
        self.found.values().filter(|found| self.need.check_fit(found, &self.manager).is_ok())
    }

    /// The found services that fit the need and can be used now.
    pub(crate) fn usable(&self) -> impl Iterator<Item = &Found> {
        self.found.values().filter(|found| self.check_usable(found, &[]).is_ok())
    }

    /// The usable services that the placer should consider, least loaded first.
    pub(crate) fn candidates(&self) -> Vec<&Found> {
        let mut matches = Vec::from_iter(self.usable());
        matches.sort_by(|one, other| load_of(one).total_cmp(&load_of(other)));
        matches.truncate(MAX_MATCHES);
        matches
    }

    /// Prefers a service that is still running, then the lower stated load, then a local service, then one on a core.
    pub(crate) fn pick(&self, taken: &[&Endpoint]) -> Option<&Found> {
        let rank = |found: &Found| (found.listing.ended, load_of(found), found.provider != self.manager, found.edge);
        let usable = self.found.values().filter(|found| self.check_usable(found, taken).is_ok());
        usable.min_by(|one, other| rank(one).partial_cmp(&rank(other)).unwrap_or(Ordering::Equal))
    }

    /// The error for when [`pick`](Self::pick) finds nothing. It names the nearest miss, and says what was wrong with it.
    pub(super) fn no_match(&self, taken: &[&Endpoint]) -> SetupError {
        let unfit = self.found.iter().filter_map(|(at, found)| Some((self.check_usable(found, taken).err()?, at)));
        let nearest = unfit.max();
        let why = match (&nearest, self.answer) {
            (Some((unfit, endpoint)), _) => format!("`{endpoint}` {unfit}"),
            (None, Answer::Full) => "none is announced; announce one, or relax the topic or the predicates".to_owned(),
            (None, _) => "none is announced here, and the rest of the network is out of reach".to_owned(),
        };
        if matches!(nearest, Some((Unfit::NotAllowed, _))) {
            return SetupError::NotAllowed { need: self.need.to_string(), why };
        }
        let fix = if self.need.is_operator() { "" } else { "; with wait=\"true\" the circuit waits for one" };
        SetupError::NoMatch { need: self.need.to_string(), why: why + fix }
    }

    fn check_usable(&self, found: &Found, taken: &[&Endpoint]) -> Result<(), Unfit> {
        self.need.check_fit(found, &self.manager)?;
        // An operator tells circuits apart, but not two uses in one circuit.
        if taken.contains(&&found.endpoint()) {
            return Err(Unfit::Taken);
        }
        if found.listing.overdue {
            return Err(Unfit::Ended);
        }
        if found.reachable { Ok(()) } else { Err(Unfit::Unreachable) }
    }
}

/// The `load` that a service states, or zero.
pub(crate) fn load_of(found: &Found) -> f64 {
    match found.listing.offer.qos.get("load") {
        Some(Value::Int(load)) => *load as f64,
        Some(Value::UInt(load)) => *load as f64,
        Some(Value::Float(load)) => *load,
        _ => 0.0,
    }
}

/// The providers that may see the items which a producer gives to this manager's circuits. `None` if all may.
pub(crate) fn readers_of(found: &Found, manager: &ProviderName) -> Option<BTreeSet<ProviderName>> {
    let gets_older_items = |allowed: &&BTreeSet<ProviderName>| found.provider == *manager || allowed.contains(manager);
    let allowed =
        found.listing.offer.allow.as_ref().or(found.listing.former_allow.as_ref().filter(gets_older_items))?;
    Some(allowed.iter().chain([&found.provider]).cloned().collect())
}
