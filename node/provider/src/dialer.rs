//! When to dial whom.
//!
//! TCP takes as long to recover from a silent outage as the outage lasted, so no attempt is waited for: a new one starts
//! on a short, jittered beat, and whichever gets through first is used.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use hourglass_model::time::Time;

use crate::seam::PublicKey;

/// With a handshake, data flows within a second of a link's return.
const BEAT_MILLISECONDS: std::ops::Range<u64> = 250..450;
/// After a long outage the beat slows to spare a battery and a metered link, and data flows within five seconds.
const LONG_OUTAGE: Duration = Duration::from_secs(5 * 60 + 10);
const SLOW_BEAT_MILLISECONDS: std::ops::Range<u64> = 2000..3500;
/// The longest that a slow answer holds further dials back.
const LONGEST_HOLD: Duration = Duration::from_secs(8);
/// Spreads out the edges of a core that has just restarted.
const FIRST_TRY_MILLISECONDS: std::ops::Range<u64> = 0..150;
/// An edge gives its home this long before it also tries other cores.
const LOYALTY: Duration = Duration::from_millis(1500);
const FIRST_PENALTY: Duration = Duration::from_millis(500);
const LAST_PENALTY: Duration = Duration::from_secs(15);
/// The most addresses, and cores that are not known as members, that are kept on the DHT's word.
const MAX_HINTS: usize = 4;
const MAX_RUMOURS: usize = 64;

pub(crate) struct Dialer {
    targets: BTreeMap<PublicKey, Target>,
    /// The targets that are unlinked: since when, and when to dial each next.
    down: BTreeMap<PublicKey, (Time, Time)>,
    /// An edge wants one link. It dials its home, and one other core in turn, on a single beat.
    seeking: Option<Seeking>,
    is_edge: bool,
    random: fastrand::Rng,
}

struct Seeking {
    home: Option<PublicKey>,
    since: Time,
    next: Time,
    turn: usize,
}

#[derive(Default)]
struct Target {
    advertised: Vec<String>,
    hints: Vec<String>,
    /// The address that last led to it.
    proven: Option<String>,
    is_member: bool,
    turn: usize,
    penalty: Duration,
    barred_until: Time,
    trouble: Option<String>,
}

impl Target {
    /// The address that last worked and one other in turn; or, if none ever has, all of them.
    fn addresses(&mut self) -> Vec<String> {
        let others = self.advertised.iter().chain(&self.hints).filter(|address| Some(*address) != self.proven.as_ref());
        // A core's loopback address is only good on its own machine, which this is not if another address has worked.
        let is_loopback =
            |address: &String| address.parse().is_ok_and(|address: SocketAddr| address.ip().is_loopback());
        let is_remote = self.proven.as_ref().is_some_and(|proven| !is_loopback(proven));
        let others: Vec<&String> = others.filter(|address| !(is_remote && is_loopback(address))).collect();
        self.turn += 1;
        match &self.proven {
            Some(proven) => {
                std::iter::once(proven).chain(others.get(self.turn % others.len().max(1)).copied()).cloned().collect()
            }
            None => others.into_iter().cloned().collect(),
        }
    }
}

impl Dialer {
    pub(crate) fn new(is_edge: bool, seed: u64) -> Dialer {
        Dialer {
            targets: BTreeMap::new(),
            down: BTreeMap::new(),
            seeking: None,
            is_edge,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// The cores that may be dialed, with the addresses that they advertise.
    pub(crate) fn set_cores(&mut self, now: Time, cores: &[(PublicKey, Vec<String>)]) {
        let kept = BTreeSet::from_iter(cores.iter().map(|(key, _)| key));
        self.targets.retain(|key, target| !target.is_member || kept.contains(key));
        self.down.retain(|key, _| self.targets.contains_key(key));
        for (key, addresses) in cores {
            let target = self.target(now, *key);
            (target.advertised, target.is_member) = (addresses.clone(), true);
        }
    }

    fn target(&mut self, now: Time, key: PublicKey) -> &mut Target {
        self.targets.entry(key).or_insert_with(|| {
            self.down.insert(key, (now, now));
            Target::default()
        })
    }

    /// A core that is not known as a member is dialed for a while, and may then prove that it is one.
    pub(crate) fn hint(&mut self, now: Time, key: PublicKey, address: String) {
        if !self.targets.contains_key(&key)
            && self.targets.values().filter(|target| !target.is_member).count() >= MAX_RUMOURS
        {
            return;
        }
        let target = self.target(now, key);
        if !target.advertised.contains(&address) && !target.hints.contains(&address) {
            target.hints.insert(0, address);
            target.hints.truncate(MAX_HINTS);
        }
    }

    /// An edge has no link, and would rather have one to `home`.
    pub(crate) fn seek(&mut self, now: Time, home: Option<PublicKey>) {
        let next = now + Duration::from_millis(self.random.u64(FIRST_TRY_MILLISECONDS));
        self.seeking = Some(Seeking { home, since: now, next, turn: self.random.u16(..).into() });
    }

    pub(crate) fn on_link_up(&mut self, now: Time, key: PublicKey, dialed: Option<&String>) {
        self.seeking = None;
        let target = self.target(now, key);
        (target.penalty, target.trouble) = (Duration::ZERO, None);
        target.proven = dialed.cloned().or(target.proven.take());
        self.down.remove(&key);
    }

    pub(crate) fn on_link_down(&mut self, now: Time, key: PublicKey) {
        let next = now + Duration::from_millis(self.random.u64(FIRST_TRY_MILLISECONDS));
        self.down.extend(self.targets.contains_key(&key).then_some((key, (now, next))));
    }

    /// The way is open, and slow or crowded. More handshakes on it would only keep each other from finishing in time.
    pub(crate) fn on_answer(&mut self, now: Time, key: PublicKey, took: Duration) {
        let own = self.down.get_mut(&key).map(|(_, next)| next);
        if let Some(next) = self.seeking.as_mut().map(|seeking| &mut seeking.next).or(own) {
            *next = (now + LONGEST_HOLD.min(took * 4)).max(*next);
        }
    }

    /// Whether this is news, and so worth a line in the log.
    pub(crate) fn on_failure(&mut self, key: PublicKey, reason: String) -> bool {
        let down = self.targets.get_mut(&key).filter(|target| self.down.contains_key(&key) && target.is_member);
        down.is_some_and(|target| target.trouble.replace(reason).is_none())
    }

    /// It answered, and would not have us. Asking at the usual beat would only fill its log.
    pub(crate) fn on_refusal(&mut self, now: Time, key: PublicKey) {
        if let Some(target) = self.targets.get_mut(&key) {
            target.penalty = (target.penalty * 2).clamp(FIRST_PENALTY, LAST_PENALTY);
            target.barred_until = now + target.penalty;
        }
    }

    /// Why the last attempt to reach a core failed.
    pub(crate) fn trouble(&self, key: PublicKey) -> Option<&str> {
        self.targets.get(&key)?.trouble.as_deref()
    }

    /// The attempts to start now. `is_greeting` says which cores already have a connection that is being tried.
    pub(crate) fn due(&mut self, now: Time, is_greeting: impl Fn(PublicKey) -> bool) -> Vec<(PublicKey, String)> {
        if self.deadline() > now {
            return Vec::new();
        }
        let mut beat = |since: Time| {
            let range = if now.since(since) > LONG_OUTAGE { SLOW_BEAT_MILLISECONDS } else { BEAT_MILLISECONDS };
            now + Duration::from_millis(self.random.u64(range))
        };
        let mut chosen = Vec::new();
        if let Some(seeking) = &mut self.seeking {
            let home = seeking.home.filter(|home| self.targets.contains_key(home));
            let others: Vec<PublicKey> = self.targets.keys().copied().filter(|key| Some(*key) != home).collect();
            let wanders = home.is_none() || now.since(seeking.since) >= LOYALTY;
            (seeking.next, seeking.turn) = (beat(seeking.since), seeking.turn + 1);
            chosen.extend(
                home.into_iter().chain(others.get(seeking.turn % others.len().max(1)).copied().filter(|_| wanders)),
            );
        } else {
            self.targets.retain(|key, target| {
                target.is_member || self.down.get(key).is_some_and(|(since, _)| now.since(*since) < LAST_PENALTY)
            });
            self.down.retain(|key, _| self.targets.contains_key(key));
            for (key, (since, next)) in self.down.iter_mut().filter(|(_, (_, next))| *next <= now) {
                *next = beat(*since);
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

    pub(crate) fn deadline(&self) -> Time {
        let next = if self.is_edge {
            self.seeking.as_ref().map(|seeking| seeking.next)
        } else {
            self.down.values().map(|(_, next)| *next).min()
        };
        next.unwrap_or(Time::NEVER)
    }
}
