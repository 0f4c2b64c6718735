//! The logs in which queries keep what revisions need, and the state that has outgrown memory.
//!
//! A record is one frame, and its id is its position. These logs lie outside the buffer, under a limit of their own.

use std::collections::BTreeMap;

use bytes::Bytes;
use hourglass_model::ServiceName;
use hourglass_model::codec::Corrupt;
use hourglass_model::operator::{Archive, StepContext};
use hourglass_storage::{LogId, Stamp, Storage, Table};

#[derive(Default)]
pub(super) struct Archives {
    logs: BTreeMap<ServiceName, LogId>,
    bytes: u64,
}

impl Archives {
    pub(super) fn load(storage: &Storage) -> Result<Archives, Corrupt> {
        let logs = BTreeMap::from_iter(Table::EngineArchive.all::<(ServiceName, LogId)>(storage)?);
        Ok(Archives { bytes: logs.values().map(|log| storage.bytes(*log)).sum(), logs })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn owns(&self, log: LogId) -> bool {
        self.logs.values().any(|own| *own == log)
    }

    pub(super) fn next_id(&self, storage: &Storage, name: &ServiceName) -> u64 {
        self.logs.get(name).map_or(0, |log| storage.head(*log))
    }

    /// Does nothing if the archive has had that id, as when inputs are replayed or a move begins again.
    pub(super) fn put(&mut self, storage: &mut Storage, name: &ServiceName, id: u64, record: Bytes) {
        let log = *self.logs.entry(name.clone()).or_insert_with(|| {
            let log = storage.create_log(id);
            Table::EngineArchive.put(storage, name.as_str(), &(name, log));
            log
        });
        // A record that has moved here also covers the ids before it that were not sent.
        if let Some(span) = id.checked_sub(storage.head(log)).and_then(|skipped| u32::try_from(skipped + 1).ok()) {
            let before = storage.bytes(log);
            storage.append(log, span, Stamp::default(), record);
            self.bytes += storage.bytes(log) - before;
        }
    }

    pub(super) fn get(&self, storage: &mut Storage, name: &ServiceName, id: u64) -> Option<Bytes> {
        storage.read_frame(*self.logs.get(name)?, id).filter(|record| !record.is_empty())
    }

    /// Call only together with a snapshot, since replayed inputs read what they read the first time.
    pub(super) fn keep_only(&mut self, storage: &mut Storage, name: &ServiceName, mut ids: Vec<u64>) {
        let Some(&log) = self.logs.get(name) else { return };
        ids.sort_unstable();
        let mut from = 0;
        for id in ids.into_iter().chain([storage.head(log)]) {
            if from < id {
                self.bytes -= storage.free(log, from..id);
            }
            from = id + 1;
        }
    }

    pub(super) fn remove(&mut self, storage: &mut Storage, name: &ServiceName) {
        if let Some(log) = self.logs.remove(name) {
            self.bytes -= storage.bytes(log);
            storage.remove_log(log);
            Table::EngineArchive.delete(storage, name.as_str());
        }
    }

    pub(super) fn open<'a>(
        &'a mut self,
        storage: &'a mut Storage,
        name: &'a ServiceName,
        moment: StepContext,
    ) -> OpenArchive<'a> {
        OpenArchive { archives: self, storage, name, next_id: moment.next_record, usage: Usage::default() }
    }
}

/// One engine's archive, for one step.
pub(super) struct OpenArchive<'a> {
    archives: &'a mut Archives,
    storage: &'a mut Storage,
    name: &'a ServiceName,
    next_id: u64,
    usage: Usage,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// What a replay would have to read again, and what a snapshot would free.
    pub(super) bytes: u64,
    pub(super) has_lost_record: bool,
}

impl OpenArchive<'_> {
    pub(super) fn close(self) -> Usage {
        self.usage
    }
}

impl Archive for OpenArchive<'_> {
    fn append(&mut self, record: Vec<u8>) -> u64 {
        self.archives.put(self.storage, self.name, self.next_id, record.into_boxed_slice().into());
        self.next_id += 1;
        self.next_id - 1
    }

    fn read(&mut self, id: u64) -> Option<Bytes> {
        let record = self.archives.get(self.storage, self.name, id);
        self.usage.bytes += record.as_ref().map_or(0, |record| record.len() as u64);
        self.usage.has_lost_record |= record.is_none();
        record
    }

    fn note_released(&mut self, bytes: u64) {
        self.usage.bytes += bytes;
    }
}
