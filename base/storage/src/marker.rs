//! The `marker` file: a record, outside the journal, of how much the journal must hold.
//!
//! ```text
//! | file header | group 8 | journal number 8 | first group 8 | salt 4 | length 8 | rollback 1 | identity 24 | crc 4 |
//! ```
//!
//! The marker states only what is already synced, so after a power cut it may be behind the journal but never ahead.
//! It is written after each group's sync and before that group is reported, so after a kill it is exact. A group waits
//! for the marker's own sync only if it starts a journal or outgrows the recorded length, which is set well ahead.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut};
use hourglass_model::time::Time;

use super::Rollback;
use super::files::Files;
use super::format::{self, MARKER, MARKER_MAGIC};
use super::journal::JournalFile;
use crate::disk::{FileIdentity, SyncJob, SyncLane};

const RECORD_BYTES: usize = 81;
/// All copies lie in one sector. A torn write spoils only the copy in which it stops.
const COPIES: usize = 4;
/// How long the recorded group may stay unsynced. A shorter time would double the writes of a once-a-second sensor.
const SYNC_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct MarkerRecord {
    /// This group and all before it were synced.
    pub group: u64,
    /// The journal that holds the group, with a length that the file never falls below.
    pub journal: Option<JournalFile>,
    /// A rollback that was detected. It is kept until a group has been synced after it.
    pub rollback: Option<Rollback>,
    /// The identity of the file that this record was written to.
    pub identity: FileIdentity,
}

impl MarkerRecord {
    /// `None` if the file is missing or has no intact copy.
    pub fn read(files: &mut Files, name: &str) -> io::Result<Option<MarkerRecord>> {
        let bytes = files.read(name, 0, (COPIES * RECORD_BYTES) as u64)?;
        Ok(bytes.chunks_exact(RECORD_BYTES).find_map(MarkerRecord::decode))
    }

    pub fn write(&self, files: &mut Files, name: &str) -> io::Result<()> {
        files.disk.write_at(name, 0, &self.encode().repeat(COPIES))
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = format::file_header(MARKER_MAGIC);
        let journal = self.journal.unwrap_or_default();
        bytes.put_u64_le(self.group);
        bytes.put_u64_le(journal.number);
        bytes.put_u64_le(journal.first_group);
        bytes.put_u32_le(journal.salt);
        bytes.put_u64_le(journal.length);
        bytes.put_u8(match self.rollback {
            None => 0,
            Some(Rollback::Restored) => 1,
            Some(Rollback::Damaged) => 2,
        });
        let FileIdentity { inode, birth_time, installed_time } = self.identity;
        for field in [inode, birth_time, installed_time] {
            bytes.put_u64_le(field);
        }
        bytes.put_u32_le(crc32fast::hash(&bytes));
        assert_eq!(bytes.len(), RECORD_BYTES);
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<MarkerRecord> {
        let (checked, crc) = bytes.split_last_chunk()?;
        let header = format::file_header(MARKER_MAGIC);
        let mut fields =
            checked.strip_prefix(&header[..]).filter(|_| *crc == crc32fast::hash(checked).to_le_bytes())?;
        let group = fields.get_u64_le();
        let journal = JournalFile {
            number: fields.get_u64_le(),
            first_group: fields.get_u64_le(),
            salt: fields.get_u32_le(),
            length: fields.get_u64_le(),
        };
        let rollback = match fields.get_u8() {
            0 => None,
            1 => Some(Rollback::Restored),
            _ => Some(Rollback::Damaged),
        };
        let identity = FileIdentity {
            inode: fields.get_u64_le(),
            birth_time: fields.get_u64_le(),
            installed_time: fields.get_u64_le(),
        };
        Some(MarkerRecord { group, journal: (journal.first_group > 0).then_some(journal), rollback, identity })
    }
}

/// Keeps the marker file up to date, and decides when it is synced.
pub(super) struct Marker {
    record: MarkerRecord,
    /// Whether the file exists but cannot be read. A bad sector may refuse writes too, so such a file is replaced.
    is_unreadable: bool,
    /// The journal and length that are known to be durable in the file.
    durable_journal: Option<JournalFile>,
    /// Whether a synced group is waiting for the marker's sync.
    is_awaited: bool,
    background_sync_at: Option<Time>,
    is_syncing_in_background: bool,
}

impl Marker {
    pub fn new(record: MarkerRecord, is_unreadable: bool) -> Marker {
        Marker {
            record,
            is_unreadable,
            durable_journal: None,
            is_awaited: false,
            background_sync_at: None,
            is_syncing_in_background: false,
        }
    }

    pub fn rollback(&self) -> Option<Rollback> {
        self.record.rollback
    }

    /// Writes what recovery found. The caller syncs the file and the directory before any group is written.
    pub fn write_first(&mut self, files: &mut Files) -> io::Result<()> {
        if self.is_unreadable {
            files.disk.remove(MARKER)?;
            self.is_unreadable = false;
        }
        self.record.identity = files.create(MARKER)?;
        self.record.write(files, MARKER)
    }

    /// Records a group that has just been synced. If a job is returned, the group must not be reported as synced before
    /// that job ends.
    ///
    /// The group is durable whatever happens to the marker, so after an error the next group simply writes the marker
    /// again.
    pub fn record_group(&mut self, files: &mut Files, now: Time, group: u64, journal: JournalFile) -> Option<SyncJob> {
        self.record = MarkerRecord { group, journal: Some(journal), rollback: None, ..self.record };
        if let Err(error) = self.record.write(files, MARKER) {
            tracing::debug!(%error, "cannot write the marker");
            return None;
        }
        self.is_awaited = self.durable_journal != Some(journal);
        self.background_sync_at = self.background_sync_at.or(Some(now + SYNC_DELAY)).filter(|_| !self.is_awaited);
        self.is_awaited.then(|| sync_job(SyncLane::Journal))
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub fn on_awaited_sync(&mut self, result: io::Result<()>) {
        self.is_awaited = false;
        self.durable_journal = self.record.journal.filter(|_| result.is_ok());
    }

    pub fn background_sync_at(&self) -> Option<Time> {
        self.background_sync_at.filter(|_| !self.is_syncing_in_background)
    }

    pub fn start_background_sync(&mut self) -> SyncJob {
        self.background_sync_at = None;
        self.is_syncing_in_background = true;
        sync_job(SyncLane::Checkpoint)
    }

    pub fn is_syncing_in_background(&self) -> bool {
        self.is_syncing_in_background
    }

    pub fn on_background_sync(&mut self, result: io::Result<()>) {
        self.is_syncing_in_background = false;
        // The kernel may have dropped the page, so the next group writes and syncs it again.
        self.durable_journal = self.durable_journal.filter(|_| result.is_ok());
    }
}

fn sync_job(lane: SyncLane) -> SyncJob {
    SyncJob { lane, files: vec![MARKER.to_owned()], directory: false }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory_disk::MemoryDisk;

    const JOURNAL: JournalFile = JournalFile { number: 2, first_group: 3, salt: 4, length: 5 };

    #[test]
    fn a_record_is_written_byte_for_byte_and_read_back() {
        let identity = FileIdentity { inode: 6, birth_time: 7, installed_time: 8 };
        let record = MarkerRecord { group: 9, journal: Some(JOURNAL), rollback: Some(Rollback::Damaged), identity };
        let hex = String::from_iter(record.encode().iter().map(|byte| format!("{byte:02x}")));
        let golden = "48474c536d61726b0100000058ee0b0b090000000000000002000000000000000300000000000000\
                      0400000005000000000000000206000000000000000700000000000000080000000000000068d3de77";
        assert_eq!(hex, golden);
        assert_eq!(MarkerRecord::decode(&record.encode()), Some(record));
    }

    #[test]
    fn a_group_waits_only_until_its_journal_and_length_are_durable() {
        let files = &mut Files::new(Box::new(MemoryDisk::new()), 1);
        let mut marker = Marker::new(MarkerRecord::default(), false);
        for result in [Err(io::Error::other("failed")), Ok(())] {
            assert!(marker.record_group(files, Time::ZERO, 3, JOURNAL).is_some());
            marker.on_awaited_sync(result);
        }
        assert_eq!(marker.record_group(files, Time::ZERO, 4, JOURNAL), None);
        assert_eq!(marker.background_sync_at(), Some(Time::ZERO + SYNC_DELAY));
        assert!(marker.record_group(files, Time::ZERO, 5, JournalFile { length: 6, ..JOURNAL }).is_some());
    }
}
