//! When this provider last heard from the cores, and so how old its knowledge of the members may be.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;

/// How long news of a member may take to get from one core to a provider that is linked to another.
const NEWS_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Contact {
    last_heard: Time,
    /// Kept only on an edge: when it last heard from a home that was itself hearing from every core, and from when its
    /// present home counts as one.
    last_informed: Time,
    home_informed_from: Time,
    /// Kept only on a core, which hears of a member from the core that admits it.
    other_cores: Option<BTreeMap<ProviderName, Time>>,
}

impl Contact {
    pub(crate) fn set_other_cores(&mut self, cores: &[ProviderName]) {
        let known = self.other_cores.take().unwrap_or_default();
        let last_heard = |core| known.get(core).copied().unwrap_or(Time::ZERO);
        self.other_cores = Some(cores.iter().map(|core| (core.clone(), last_heard(core))).collect());
    }

    /// On an edge there are none.
    pub(crate) fn other_cores(&self) -> impl Iterator<Item = &ProviderName> + Clone {
        self.other_cores.iter().flat_map(BTreeMap::keys)
    }

    pub(crate) fn on_message(&mut self, peer: &ProviderName, now: Time) {
        self.last_heard = now;
        if self.home_informed_from <= now {
            self.last_informed = now;
        }
        if let Some(last_heard) = self.other_cores.as_mut().and_then(|cores| cores.get_mut(peer)) {
            *last_heard = now;
        }
    }

    /// An edge has a new home, or its home has found or lost another core.
    pub(crate) fn set_home_informed(&mut self, reaches_every_core: bool, now: Time) {
        self.home_informed_from = match reaches_every_core {
            true => self.home_informed_from.min(now + NEWS_DELAY),
            false => Time::NEVER,
        };
    }

    /// An edge's home has told it all that it knew of the members before this time.
    pub(crate) fn in_touch_until(&self) -> Time {
        self.last_heard - NEWS_DELAY
    }

    /// This provider has heard of every revocation and readmission before this time.
    pub(crate) fn informed_until(&self, now: Time) -> Time {
        let of_cores = |cores: &BTreeMap<_, Time>| cores.values().copied().min().unwrap_or(now);
        self.other_cores.as_ref().map_or(self.last_informed, of_cores) - NEWS_DELAY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edge_needs_one_core_and_a_core_needs_all() {
        let [one, other, edge] = ["one", "other", "edge"].map(|name| name.parse::<ProviderName>().unwrap());
        let at = |seconds| Time::ZERO + Duration::from_secs(seconds);
        let mut contact = Contact::default();
        contact.on_message(&one, at(20));
        assert_eq!(contact.informed_until(at(100)), at(15));

        contact.set_other_cores(&[]);
        assert_eq!(contact.informed_until(at(100)), at(95));
        contact.set_other_cores(&[one.clone(), other.clone()]);
        [(&one, 30), (&other, 40), (&edge, 50)].into_iter().for_each(|(peer, time)| contact.on_message(peer, at(time)));
        assert_eq!(contact.informed_until(at(100)), at(25));
    }

    #[test]
    fn an_edge_knows_no_more_than_its_home() {
        let (home, at) = ("home".parse().unwrap(), |seconds| Time::ZERO + Duration::from_secs(seconds));
        let mut contact = Contact::default();
        contact.on_message(&home, at(20));
        contact.set_home_informed(false, at(21));
        contact.on_message(&home, at(40));
        assert_eq!((contact.informed_until(at(40)), contact.in_touch_until()), (at(15), at(35)));

        contact.set_home_informed(true, at(41));
        contact.on_message(&home, at(42));
        assert_eq!(contact.informed_until(at(42)), at(15));
        contact.on_message(&home, at(50));
        assert_eq!(contact.informed_until(at(50)), at(45));
    }
}
