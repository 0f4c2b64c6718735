//! Decides which cores to dial, and when.
//!
//! TCP takes as long to recover from a silent outage as the outage lasted, so the dialer never waits for an attempt.
//! It starts a new one after a short, jittered interval, and whichever connects first is used.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use hourglass_model::time::Time;

use crate::driver::PublicKey;

/// Short enough that data flows within a second of the network's return, handshake included.
const RETRY_MILLISECONDS: std::ops::Range<u64> = 250..450;
/// After a long outage the dialer slows down to spare a battery and a metered link, and data flows within five seconds.
const LONG_OUTAGE: Duration = Duration::from_secs(5 * 60 + 10);
const SLOW_RETRY_MILLISECONDS: std::ops::Range<u64> = 2000..3500;
/// The longest that a slow handshake delays further attempts.
const LONGEST_HOLD: Duration = Duration::from_secs(8);
/// Spreads out the edges of a core that has just restarted.
const FIRST_TRY_MILLISECONDS: std::ops::Range<u64> = 0..150;
/// An edge dials only its home for this long, before it also tries other cores.
const HOME_ONLY_PERIOD: Duration = Duration::from_millis(1500);
const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// Limits on what the DHT can make us remember: addresses for each core, and cores that are not known as members.
const MAX_HINTS: usize = 4;
const MAX_UNKNOWN_CORES: usize = 64;

pub(super) struct Dialer {
    targets: BTreeMap<PublicKey, Target>,
    /// The targets that have no link: since when, and when to dial each next.
    down: BTreeMap<PublicKey, (Time, Time)>,
    /// Set while an edge has no link. On one shared timer, it dials its home and one other core in turn.
    search: Option<HomeSearch>,
    is_edge: bool,
    random: fastrand::Rng,
}

struct HomeSearch {
    home: Option<PublicKey>,
    since: Time,
    next: Time,
    turn: usize,
}

#[derive(Default)]
struct Target {
    advertised: Vec<String>,
    hints: Vec<String>,
    /// The address at which the core was last reached.
    last_working: Option<String>,
    is_member: bool,
    turn: usize,
    backoff: Duration,
    barred_until: Time,
    last_error: Option<String>,
}

impl Target {
    /// The address that last worked and one other in turn; or, if none ever has, all of them.
    fn addresses(&mut self) -> Vec<String> {
        let others =
            self.advertised.iter().chain(&self.hints).filter(|address| Some(*address) != self.last_working.as_ref());
        // A core's loopback address works only on its own machine. If another address has worked, we are elsewhere.
        let is_loopback =
            |address: &String| address.parse().is_ok_and(|address: SocketAddr| address.ip().is_loopback());
        let is_remote = self.last_working.as_ref().is_some_and(|last_working| !is_loopback(last_working));
        let others: Vec<&String> = others.filter(|address| !(is_remote && is_loopback(address))).collect();
        self.turn += 1;
        match &self.last_working {
            Some(last_working) => std::iter::once(last_working)
                .chain(others.get(self.turn % others.len().max(1)).copied())
                .cloned()
                .collect(),
            None => others.into_iter().cloned().collect(),
        }
    }
}

impl Dialer {
    pub(super) fn new(is_edge: bool, seed: u64) -> Dialer {
        Dialer {
            targets: BTreeMap::new(),
            down: BTreeMap::new(),
            search: None,
            is_edge,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// The cores that may be dialed, with the addresses that they advertise.
    pub(super) fn set_cores(&mut self, now: Time, cores: &[(PublicKey, Vec<String>)]) {
        let kept = BTreeSet::from_iter(cores.iter().map(|(key, _)| key));
        self.targets.retain(|key, target| !target.is_member || kept.contains(key));
        self.down.retain(|key, _| self.targets.contains_key(key));
        for (key, addresses) in cores {
            let target = self.target(now, *key);
            target.advertised = addresses.clone();
            target.is_member = true;
        }
    }

    fn target(&mut self, now: Time, key: PublicKey) -> &mut Target {
        self.targets.entry(key).or_insert_with(|| {
            self.down.insert(key, (now, now));
            Target::default()
        })
    }

    /// Adds an address from the DHT. A core that is not known as a member is dialed for a while, so that it can prove
    /// its membership.
    pub(super) fn hint(&mut self, now: Time, key: PublicKey, address: String) {
        if !self.targets.contains_key(&key)
            && self.targets.values().filter(|target| !target.is_member).count() >= MAX_UNKNOWN_CORES
        {
            return;
        }
        let target = self.target(now, key);
        if !target.advertised.contains(&address) && !target.hints.contains(&address) {
            target.hints.insert(0, address);
            target.hints.truncate(MAX_HINTS);
        }
    }

    /// Starts the search of an edge that has no link. It prefers `home`.
    pub(super) fn seek(&mut self, now: Time, home: Option<PublicKey>) {
        let next = now + Duration::from_millis(self.random.u64(FIRST_TRY_MILLISECONDS));
        self.search = Some(HomeSearch { home, since: now, next, turn: self.random.u16(..).into() });
    }

    pub(super) fn on_link_up(&mut self, now: Time, key: PublicKey, dialed: Option<&String>) {
        self.search = None;
        let target = self.target(now, key);
        target.backoff = Duration::ZERO;
        target.last_error = None;
        target.last_working = dialed.cloned().or(target.last_working.take());
        self.down.remove(&key);
    }

    pub(super) fn on_link_down(&mut self, now: Time, key: PublicKey) {
        let next = now + Duration::from_millis(self.random.u64(FIRST_TRY_MILLISECONDS));
        if self.targets.contains_key(&key) {
            self.down.insert(key, (now, next));
        }
    }

    /// Delays the next attempt, because a core has answered. If the path is slow or congested, more handshakes on it
    /// would only keep each other from finishing in time.
    pub(super) fn on_answer(&mut self, now: Time, key: PublicKey, took: Duration) {
        let own = self.down.get_mut(&key).map(|(_, next)| next);
        if let Some(next) = self.search.as_mut().map(|search| &mut search.next).or(own) {
            *next = (now + LONGEST_HOLD.min(took * 4)).max(*next);
        }
    }

    /// Returns true for the first failure of an outage, which is worth a line in the log.
    pub(super) fn on_failure(&mut self, key: PublicKey, reason: String) -> bool {
        let down = self.targets.get_mut(&key).filter(|target| self.down.contains_key(&key) && target.is_member);
        down.is_some_and(|target| target.last_error.replace(reason).is_none())
    }

    /// Backs off from a core that refused us. Dialing at the usual rate would only fill its log.
    pub(super) fn on_refusal(&mut self, now: Time, key: PublicKey) {
        if let Some(target) = self.targets.get_mut(&key) {
            target.backoff = (target.backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
            target.barred_until = now + target.backoff;
        }
    }

    /// Why the last attempt to reach a core failed.
    pub(super) fn last_error(&self, key: PublicKey) -> Option<&str> {
        self.targets.get(&key)?.last_error.as_deref()
    }

    /// The attempts to start now. `is_greeting` says which cores already have a connection that is being tried.
    pub(super) fn due(&mut self, now: Time, is_greeting: impl Fn(PublicKey) -> bool) -> Vec<(PublicKey, String)> {
        if self.deadline() > now {
            return Vec::new();
        }
        let mut next_attempt = |since: Time| {
            let range = if now.since(since) > LONG_OUTAGE { SLOW_RETRY_MILLISECONDS } else { RETRY_MILLISECONDS };
            now + Duration::from_millis(self.random.u64(range))
        };
        let mut chosen = Vec::new();
        if let Some(search) = &mut self.search {
            let home = search.home.filter(|home| self.targets.contains_key(home));
            let others: Vec<PublicKey> = self.targets.keys().copied().filter(|key| Some(*key) != home).collect();
            let tries_others = home.is_none() || now.since(search.since) >= HOME_ONLY_PERIOD;
            search.next = next_attempt(search.since);
            search.turn += 1;
            chosen.extend(home);
            if tries_others {
                chosen.extend(others.get(search.turn % others.len().max(1)));
            }
        } else {
            self.targets.retain(|key, target| {
                target.is_member || self.down.get(key).is_some_and(|(since, _)| now.since(*since) < MAX_BACKOFF)
            });
            self.down.retain(|key, _| self.targets.contains_key(key));
            for (key, (since, next)) in self.down.iter_mut().filter(|(_, (_, next))| *next <= now) {
                *next = next_attempt(*since);
                chosen.push(*key);
            }
        }
        let mut attempts = Vec::new();
        for key in chosen.into_iter().filter(|key| !is_greeting(*key)) {
            if let Some(target) = self.targets.get_mut(&key).filter(|target| target.barred_until <= now) {
                attempts.extend(target.addresses().into_iter().map(|address| (key, address)));
            }
        }
        attempts
    }

    pub(super) fn deadline(&self) -> Time {
        let next = if self.is_edge {
            self.search.as_ref().map(|search| search.next)
        } else {
            self.down.values().map(|(_, next)| *next).min()
        };
        next.unwrap_or(Time::NEVER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::second;

    const HOME: PublicKey = PublicKey([1; 32]);
    const OTHER: PublicKey = PublicKey([2; 32]);

    fn dialer(is_edge: bool) -> Dialer {
        let mut dialer = Dialer::new(is_edge, 1);
        dialer.set_cores(Time::ZERO, &[(HOME, vec!["home:1".into()]), (OTHER, vec!["other:1".into()])]);
        dialer
    }

    fn dialed(dialer: &mut Dialer, now: Time) -> Vec<PublicKey> {
        dialer.due(now, |_| false).into_iter().map(|(key, _)| key).collect()
    }

    #[test]
    fn an_edge_dials_only_its_home_at_first_and_nobody_once_it_has_a_link() {
        let mut dialer = dialer(true);
        dialer.seek(Time::ZERO, Some(HOME));
        assert_eq!(dialed(&mut dialer, second(1)), [HOME]);
        assert_eq!(dialed(&mut dialer, second(2)), [HOME, OTHER]);
        dialer.on_link_up(second(2), OTHER, None);
        assert_eq!(dialer.deadline(), Time::NEVER);
    }

    #[test]
    fn a_core_that_refuses_us_is_left_alone_for_longer_each_time() {
        let mut dialer = dialer(false);
        for _ in 0..3 {
            dialer.on_refusal(Time::ZERO, HOME);
        }
        assert_eq!(dialed(&mut dialer, second(1)), [OTHER]);
        assert_eq!(dialed(&mut dialer, second(2)), [HOME, OTHER]);
    }
}
