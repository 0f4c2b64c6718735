//! Fills a circuit's needs from the registry: at set-up, and with each producer that is announced later.

mod search;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Index;
use std::time::Duration;

use hourglass_model::Endpoint;
use hourglass_model::time::Time;
use hourglass_registry::Found;

pub(crate) use search::{Answer, Search, load_of, readers_of};

use crate::SetupError;
use crate::terms::Terms;

/// Long enough for the registry to have dropped a service that its own provider says is gone.
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// One search for each need, by the need's index.
pub(crate) struct Searches {
    searches: Vec<Search>,
    /// When to search again for a need that has lost a producer.
    retries: BTreeMap<usize, Time>,
}

impl Searches {
    pub(crate) fn new(terms: &Terms) -> Searches {
        let searches = terms.needs.iter().map(|need| Search::new(need.clone(), terms.manager().clone()));
        Searches { searches: searches.collect(), retries: BTreeMap::new() }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Search> {
        self.searches.iter()
    }

    /// The searches for producers, each with its need's index.
    pub(crate) fn for_producers(&self) -> impl Iterator<Item = (usize, &Search)> {
        self.iter().enumerate().filter(|(_, search)| !search.need().is_operator())
    }

    /// Begins a need's search anew. Returns whether the registry must be asked.
    pub(crate) fn restart(&mut self, need: usize, is_filled: bool, is_closed: bool) -> bool {
        self.searches[need].restart(is_filled, is_closed)
    }

    pub(crate) fn on_found(&mut self, need: usize, found: Vec<Found>, is_new_circuit: bool) {
        for found in found {
            self.searches[need].on_found(found, is_new_circuit);
        }
    }

    pub(crate) fn on_settled(&mut self, need: usize, is_full: bool) {
        self.searches[need].on_settled(is_full);
    }

    /// Takes the producers that were found for a need and are to join the circuit.
    pub(crate) fn take_joining(&mut self, need: usize, is_filled: bool, is_sealed: bool) -> Vec<Found> {
        self.searches[need].take_joining(is_filled, is_sealed)
    }

    /// Call when a producer is gone: it may have been announced again before we heard that. Returns when the retry is due.
    pub(crate) fn retry_soon(&mut self, need: usize, now: Time) -> Time {
        *self.retries.entry(need).or_insert(now + RETRY_DELAY)
    }

    /// Takes the needs whose retry is due.
    pub(crate) fn take_retries(&mut self, now: Time) -> Vec<usize> {
        self.retries.extract_if(.., |_, at| *at <= now).map(|(need, _)| need).collect()
    }

    pub(crate) fn next_retry(&self) -> Time {
        self.retries.values().copied().min().unwrap_or(Time::NEVER)
    }

    /// Whether the registry has answered, in full or in part, for every need.
    pub(crate) fn are_all_answered(&self) -> bool {
        self.iter().all(|search| search.answer() != Answer::Pending)
    }

    /// Whether the registry has answered, in full or in part, for every need for producers.
    pub(crate) fn are_producers_answered(&self) -> bool {
        self.for_producers().all(|(_, search)| search.answer() != Answer::Pending)
    }

    /// Whether a search for producers could not reach all of the registry.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.for_producers().any(|(_, search)| search.answer() == Answer::Partial)
    }

    /// Whether the circuit has every producer that it will get. A circuit that has always been cut off from the
    /// registry makes do with its local producers, if it has any.
    pub(crate) fn knows_all_producers(&self, is_filled_locally: impl Fn(usize) -> bool) -> bool {
        self.for_producers().all(|(need, search)| match search.answer() {
            Answer::Pending => false,
            Answer::Partial => !search.was_ever_full() && is_filled_locally(need),
            Answer::Full => true,
        })
    }

    /// Picks a service for each need for an operator. Fails if any need that does not wait has no usable match.
    pub(crate) fn pick_operators(&self) -> Result<BTreeMap<usize, Endpoint>, SetupError> {
        let mut operators = BTreeMap::new();
        for (need, search) in self.iter().enumerate().filter(|(_, search)| !search.need().waits()) {
            let taken = Vec::from_iter(operators.values());
            let picked = search.pick(&taken).ok_or_else(|| search.no_match(&taken))?;
            if search.need().is_operator() {
                operators.insert(need, picked.endpoint());
            }
        }
        Ok(operators)
    }
}

impl Index<usize> for Searches {
    type Output = Search;

    fn index(&self, need: usize) -> &Search {
        &self.searches[need]
    }
}
