//! Taking items from a producer into its log. They are accepted once the storage's pending commit is synced.

use bytes::Bytes;
use hourglass_model::entry::{Audience, Content, Entry, Run};
use hourglass_model::items::Items;
use hourglass_model::{ServiceName, Timestamp};
use hourglass_storage::{LogId, Stamp};

use super::idempotency::Seen;
use super::{Full, RequestKey, ServiceLayer};

/// About what the storage adds to each batch.
const BATCH_OVERHEAD: u64 = 96;

#[derive(Debug, thiserror::Error)]
pub enum AcceptError {
    #[error(transparent)]
    Full(#[from] Full),
    #[error("this Idempotency-Key was already used for a different body; give each body a key of its own")]
    KeyReused,
    #[error("a later Idempotency-Key of this numbered series was already accepted; number the bodies upwards")]
    KeyOvertaken,
    #[error(
        "this provider already remembers {own} idempotency keys of this producer, its share of the limit of {limit}; \
         send larger bodies, number the keys, shorten --retain or raise --max-idempotency-keys"
    )]
    TooManyKeys { own: u64, limit: u64 },
}

impl ServiceLayer {
    /// Appends all of `batches` or none, and gives how many items that is. For a repeat it gives what it gave before.
    pub fn accept(
        &mut self,
        name: &ServiceName,
        batches: Vec<Items>,
        key: Option<RequestKey>,
    ) -> Result<u64, AcceptError> {
        self.renew_service(name);
        let in_series = key.and_then(|key| self.services.get(name)?.progress.series.look_up(key));
        let takes_room = key.is_some() && in_series.is_none();
        match in_series.or(key.map(|key| self.keys.look_up(key))).unwrap_or(Seen::No) {
            Seen::No => {}
            // The first request may be in a group that a power cut could still undo.
            Seen::Same { .. } if self.storage.has_unconfirmed_group() => return Err(Full::Disk.into()),
            Seen::Same { count } => return Ok(count),
            Seen::WithAnotherBody => return Err(AcceptError::KeyReused),
            Seen::Overtaken => return Err(AcceptError::KeyOvertaken),
        }
        if batches.is_empty() {
            return Ok(0);
        }
        let limit = self.policy.max_idempotency_keys as u64;
        if takes_room && !self.keys.has_room_for(name, limit) {
            return Err(AcceptError::TooManyKeys { own: self.keys.held_by(name), limit });
        }
        self.make_room_for(name, stored_size(&batches))?;
        let count = batches.iter().map(|items| u64::from(items.count())).sum();
        self.append_own(name, batches, None);
        let mut to_log = key.map(|key| (key, count));
        if let Some((key, service)) = key.filter(|key| key.series.is_some()).zip(self.services.get_mut(name)) {
            to_log = service.progress.series.advance(key, count);
            self.save_service_progress(name);
        }
        if let Some((key, count)) = to_log {
            let stamp = self.stamp(self.now.wall);
            self.keys.remember(&mut self.storage, name, key, count, stamp, self.policy.retain);
        }
        Ok(count)
    }

    /// Appends items that `name` itself gives, numbering them.
    pub(super) fn append_own(&mut self, name: &ServiceName, batches: Vec<Items>, audience: Option<&Audience>) {
        let Some(service) = self.services.get(name) else { return };
        let (log, notices) = (service.record.log, service.progress.notices);
        self.rouse_audience(name, audience);
        for items in batches {
            let run = Run {
                origin: None,
                marks: None,
                epoch: self.storage.next_epoch(log),
                first_seq: self.storage.head(log).saturating_sub(notices) + 1,
                accepted: self.now.wall,
                suspect: self.now.wall_suspect,
                items,
            };
            let entry = Entry { audience: audience.cloned(), content: Content::Run(run) };
            self.accepted_items += if name.is_reserved() { 0 } else { entry.span().into() };
            self.append(log, &entry);
        }
        self.note_growth(name);
    }

    pub(super) fn append(&mut self, log: LogId, entry: &Entry) {
        self.append_encoded(log, entry, self.stamp_for(entry), entry.to_bytes());
    }

    /// For an entry that several logs take, and that is stamped and encoded once for them all.
    pub(super) fn append_encoded(&mut self, log: LogId, entry: &Entry, stamp: Stamp, body: Bytes) {
        self.note_repeat_warning(log, entry);
        self.storage.append(log, entry.span(), stamp, body);
        self.count_loss(log, entry);
    }

    pub(super) fn stamp_for(&self, entry: &Entry) -> Stamp {
        self.stamp(entry.run().map_or(self.now.wall, Run::latest_event))
    }

    /// An unchecked wall clock must never be the reason to pass an item over, so it reads as the end of time. Of
    /// two that disagree, the later counts.
    pub(super) fn stamp(&self, latest_event: Timestamp) -> Stamp {
        let wall = self.now.network_wall.map_or(Timestamp::MAX, |wall| wall.max(self.now.wall));
        Stamp { accepted: self.now.time, wall, latest_event }
    }
}

pub(super) fn stored_size(batches: &[Items]) -> u64 {
    batches.iter().map(|items| items.packed_bytes() as u64 + BATCH_OVERHEAD).sum()
}
