//! Finding the relay that holds the only copy of some items.
//!
//! A source under `refuse` keeps every item until it is delivered. But it may have run with `drop-oldest` before, or as
//! release 0.1.0, and freed items that a relay held. If the flow no longer passes through that relay, the core next to
//! the source asks every other core for those items before it accepts a gap.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;

pub(super) struct RelaySearch {
    /// The cores that do not have the items.
    answered: BTreeSet<ProviderName>,
    gives_up_at: Time,
}

#[derive(Debug, PartialEq)]
pub(super) enum SearchStep {
    Ask(ProviderName),
    /// Only cores that are out of reach are left.
    Wait,
    GiveUp,
}

impl RelaySearch {
    pub(super) fn new(source: ProviderName, now: Time, patience: Duration) -> RelaySearch {
        RelaySearch { answered: BTreeSet::from([source]), gives_up_at: now + patience }
    }

    pub(super) fn on_refused(&mut self, core: ProviderName) {
        self.answered.insert(core);
    }

    pub(super) fn next<'a>(
        &self,
        other_cores: impl Iterator<Item = &'a ProviderName> + Clone,
        is_linked: impl Fn(&ProviderName) -> bool,
        now: Time,
    ) -> SearchStep {
        let unasked = || other_cores.clone().filter(|core| !self.answered.contains(core));
        match unasked().find(|core| is_linked(core)) {
            Some(core) => SearchStep::Ask(core.clone()),
            None if unasked().next().is_some() && now < self.gives_up_at => SearchStep::Wait,
            None => SearchStep::GiveUp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_asks_each_linked_core_once_and_waits_for_the_others_until_its_patience_ends() {
        let [source, near, far] = ["source", "near", "far"].map(|name| name.parse::<ProviderName>().unwrap());
        let cores = [source.clone(), far.clone(), near.clone()];
        let patience = Duration::from_secs(60);
        let mut search = RelaySearch::new(source, Time::ZERO, patience);
        let is_linked = |core: &ProviderName| *core != far;
        assert_eq!(search.next(cores.iter(), is_linked, Time::ZERO), SearchStep::Ask(near.clone()));
        search.on_refused(near);
        assert_eq!(search.next(cores.iter(), is_linked, Time::ZERO), SearchStep::Wait);
        assert_eq!(search.next(cores.iter(), is_linked, Time::ZERO + patience), SearchStep::GiveUp);
        search.on_refused(far.clone());
        assert_eq!(search.next(cores.iter(), is_linked, Time::ZERO), SearchStep::GiveUp);
    }
}
