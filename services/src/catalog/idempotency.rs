//! The idempotency keys of accepted bodies. They have a log of their own, written in the same group as the items, and
//! outlive those items whenever a full buffer frees them early.
//!
//! ```text
//! frame = digest of the service's name and the key (16 bytes), checksum of the body (4 bytes), items accepted,
//!         [digest of the service's name (4 bytes)]
//! ```
//!
//! A sender that numbers its keys, and sends one body at a time, can only ever repeat its latest. That one is kept in
//! its service's record, so a sensor that posts for months takes no more room than one that posts once.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use hourglass_model::ServiceName;
use hourglass_model::codec::{Corrupt, Reader, put_varint};
use hourglass_model::fair_share::{admits, unreserved};
use hourglass_model::time::Time;
use hourglass_storage::{LogId, Read, Stamp, Storage, Table};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::growth::is_growing;

const READ_BYTES: usize = 1 << 20;
/// For one service. The latest key of a series that is longest unused joins the other keys.
const MAX_SERIES: usize = 8;
/// For this long after a restart, no younger key expires: the senders whose answers were lost have yet to try again.
const TIME_TO_RETRY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RequestKey {
    digest: [u8; 16],
    fingerprint: u32,
    /// A digest of all but its number, and the number.
    pub(super) series: Option<(u64, u64)>,
}

/// The latest key of each series, with the items that it brought. The most recently used is last.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Series(Vec<(RequestKey, u64)>);

impl RequestKey {
    pub fn new(service: &ServiceName, key: &[u8], fingerprint: u32) -> RequestKey {
        let hash = Sha256::new().chain_update(service.as_str()).chain_update([0]).chain_update(key).finalize();
        RequestKey { digest: std::array::from_fn(|at| hash[at]), fingerprint, series: None }
    }

    /// `None` unless the key ends in a number.
    pub fn numbered(service: &ServiceName, key: &[u8], fingerprint: u32) -> Option<RequestKey> {
        let (name, digits) = key.split_at(key.iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |at| at + 1));
        let number = str::from_utf8(digits).ok()?.parse().ok()?;
        let series = u64::from_le_bytes(*RequestKey::new(service, name, 0).digest.first_chunk()?);
        Some(RequestKey { series: Some((series, number)), ..RequestKey::new(service, key, fingerprint) })
    }
}

pub(crate) enum Seen {
    No,
    Same {
        count: u64,
    },
    WithAnotherBody,
    /// Its series has gone past it, so this is a request that was given up long ago.
    Overtaken,
}

impl Series {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` if it is of no series that is known here.
    pub(super) fn look_up(&self, key: RequestKey) -> Option<Seen> {
        let (latest, count) = self.0[self.find(key)?];
        Some(match key.series.cmp(&latest.series) {
            Ordering::Greater => Seen::No,
            Ordering::Less => Seen::Overtaken,
            Ordering::Equal if key.fingerprint == latest.fingerprint => Seen::Same { count },
            Ordering::Equal => Seen::WithAnotherBody,
        })
    }

    /// Returns the latest key of a series that it has no more room for.
    pub(super) fn advance(&mut self, key: RequestKey, count: u64) -> Option<(RequestKey, u64)> {
        self.find(key).map(|at| self.0.remove(at));
        self.0.push((key, count));
        (self.0.len() > MAX_SERIES).then(|| self.0.remove(0))
    }

    fn find(&self, key: RequestKey) -> Option<usize> {
        let (wanted, _) = key.series?;
        self.0.iter().position(|(latest, _)| latest.series.is_some_and(|(series, _)| series == wanted))
    }
}

/// Stands for a service in the count of each one's keys. Keys that were stored without one all have `None`.
type Holder = Option<NonZeroU32>;

fn holder_of(service: &ServiceName) -> Holder {
    NonZeroU32::new(crc32fast::hash(service.as_str().as_bytes()))
}

struct Accepted {
    holder: Holder,
    fingerprint: u32,
    count: u32,
    at: Time,
}

#[derive(Default)]
pub(super) struct Keys {
    log: Option<LogId>,
    accepted: BTreeMap<[u8; 16], Accepted>,
    counts: BTreeMap<Holder, u64>,
    expire_at: Option<Time>,
    restarted_at: Option<Time>,
}

impl Keys {
    pub(super) fn load(storage: &mut Storage, now: Time) -> Result<Keys, Corrupt> {
        let Some(log) = Table::IdempotencyLog.get(storage, [])? else { return Ok(Keys::default()) };
        let mut keys = Keys { log: Some(log), expire_at: Some(Time::ZERO), restarted_at: Some(now), ..Keys::default() };
        let mut position = storage.base(log);
        loop {
            match storage.read_with_retries(log, position, READ_BYTES) {
                Ok(Read::Frames(frames)) => {
                    for frame in frames {
                        let mut reader = Reader::new(&frame.body);
                        let (digest, fingerprint) = (reader.array()?, u32::from_le_bytes(reader.array()?));
                        let count = reader.small()?;
                        let holder = if reader.is_empty() { 0 } else { u32::from_le_bytes(reader.array()?) };
                        let holder = NonZeroU32::new(holder);
                        keys.insert(digest, Accepted { holder, fingerprint, count, at: frame.stamp.accepted });
                        position = frame.first + 1;
                    }
                }
                // A forgotten key can let a repeat in, which is less harmful than not starting.
                Ok(Read::Freed { until } | Read::Damaged { until }) => position = until,
                Ok(Read::End) | Err(_) => return Ok(keys),
            }
        }
    }

    pub(super) fn owns(&self, log: LogId) -> bool {
        self.log == Some(log)
    }

    pub(super) fn len(&self) -> usize {
        self.accepted.len()
    }

    pub(super) fn held_by(&self, service: &ServiceName) -> u64 {
        self.counts.get(&holder_of(service)).copied().unwrap_or(0)
    }

    /// Whether the service's share of `limit` has room for one more key.
    pub(super) fn has_room_for(&self, service: &ServiceName, limit: u64) -> bool {
        // Keys of no known service were let in with no reserve, and must not take it now.
        let unattributed = self.counts.get(&None).copied().unwrap_or(0);
        let used = self.len() as u64 - unattributed.saturating_sub(unreserved(limit));
        admits(limit, used, self.held_by(service), 1)
    }

    fn insert(&mut self, digest: [u8; 16], accepted: Accepted) {
        *self.counts.entry(accepted.holder).or_default() += 1;
        if let Some(replaced) = self.accepted.insert(digest, accepted) {
            *self.counts.get_mut(&replaced.holder).expect("every key is counted") -= 1;
        }
    }

    pub(super) fn stored_bytes(&self, storage: &Storage) -> u64 {
        self.log.map_or(0, |log| storage.bytes(log))
    }

    pub(super) fn look_up(&self, key: RequestKey) -> Seen {
        match self.accepted.get(&key.digest) {
            None => Seen::No,
            Some(accepted) if accepted.fingerprint == key.fingerprint => Seen::Same { count: accepted.count.into() },
            Some(_) => Seen::WithAnotherBody,
        }
    }

    pub(super) fn remember(
        &mut self,
        storage: &mut Storage,
        service: &ServiceName,
        key: RequestKey,
        count: u64,
        stamp: Stamp,
        retain: Duration,
    ) {
        let log = *self.log.get_or_insert_with(|| {
            let log = storage.create_log(0);
            Table::IdempotencyLog.put(storage, [], &log);
            log
        });
        let count = u32::try_from(count).unwrap_or(u32::MAX);
        let mut body = [&key.digest[..], &key.fingerprint.to_le_bytes()].concat();
        put_varint(&mut body, count.into());
        let holder = holder_of(service);
        body.extend(holder.map_or(0, NonZeroU32::get).to_le_bytes());
        storage.append(log, 1, stamp, body.into());
        // A journal that is cut short must not keep a request's items without its key, or a retry would repeat them.
        storage.write_first(log);
        self.insert(key.digest, Accepted { holder, fingerprint: key.fingerprint, count, at: stamp.accepted });
        self.expire_at.get_or_insert(stamp.accepted + retain);
    }

    pub(super) fn expire(&mut self, storage: &mut Storage, now: Time, retain: Duration) {
        let Some(log) = self.log.filter(|_| self.deadline() <= now) else { return };
        let has_just_restarted = self.restarted_at.is_some_and(|at| now.since(at) < TIME_TO_RETRY);
        let cutoff = now - if has_just_restarted { retain.max(TIME_TO_RETRY) } else { retain };
        for (_, expired) in self.accepted.extract_if(.., |_, accepted| accepted.at <= cutoff) {
            *self.counts.get_mut(&expired.holder).expect("every key is counted") -= 1;
        }
        self.counts.retain(|_, count| *count > 0);
        let kept = storage.seek(log, &|stamp| stamp.accepted > cutoff);
        storage.trim(log, kept);
        // A sweep visits every key, so a key may outstay its time by a sixteenth.
        self.expire_at = (!self.accepted.is_empty()).then(|| now + (retain / 16).max(Duration::from_secs(1)));
    }

    /// In keys a second, over the last `span` or since the oldest key came.
    pub(super) fn recent_rate(&self, storage: &mut Storage, now: Time, span: Duration) -> f64 {
        let Some((log, oldest)) = self.log.and_then(|log| Some((log, storage.oldest(log)?))) else { return 0.0 };
        if !is_growing(storage, log, now) {
            return 0.0;
        }
        let recent = storage.head(log) - storage.seek(log, &|stamp| stamp.accepted >= now - span);
        recent as f64 / now.since(oldest.accepted).clamp(Duration::from_secs(1), span).as_secs_f64()
    }

    pub(super) fn deadline(&self) -> Time {
        self.expire_at.unwrap_or(Time::NEVER)
    }
}
