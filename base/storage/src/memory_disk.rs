//! A [`Disk`] in memory, for tests and the emulator, that guarantees no more than a real disk.
//!
//! A power cut may undo whatever was not synced. A failed sync abandons the sectors that it covered, as Linux does:
//! they still read back, but no later sync saves them unless they are written again.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use crate::disk::{Disk, FileIdentity, SyncJob};

/// The smallest unit that disks write.
const SECTOR: usize = 512;

/// A handle: clones share one disk, so a test can keep one while a provider owns another.
#[derive(Clone, Default)]
pub struct MemoryDisk(Rc<RefCell<Directory>>);

type Inode = Rc<RefCell<File>>;
type Names = BTreeMap<String, Inode>;

#[derive(Default)]
struct Directory {
    names: Names,
    synced_names: Names,
    unsynced_changes: Vec<NameChange>,
    used: u64,
    capacity: Option<u64>,
    fail_syncs: bool,
    /// How many copies lie between this disk and a new one. It serves as its files' birth time.
    generation: u64,
    last_inode: u64,
}

/// A creation, a removal, or both at once, which is a rename.
struct NameChange {
    removed: Option<String>,
    added: Option<(String, Inode)>,
}

#[derive(Default)]
struct File {
    identity: FileIdentity,
    data: Vec<u8>,
    synced_length: usize,
    unsynced: BTreeMap<usize, Sector>,
}

struct Sector {
    /// The sector's contents on the medium, without trailing zeros.
    synced: Vec<u8>,
    abandoned: bool,
}

impl MemoryDisk {
    pub fn new() -> MemoryDisk {
        MemoryDisk::default()
    }

    pub fn sync(&self, job: &SyncJob) -> io::Result<()> {
        let directory = &mut *self.0.borrow_mut();
        let files = job.files.iter().filter_map(|name| directory.names.get(name));
        if directory.fail_syncs {
            for file in files {
                for sector in file.borrow_mut().unsynced.values_mut() {
                    sector.abandoned = true;
                }
            }
            return Err(io::Error::other("the disk failed to sync"));
        }
        for file in files {
            let file = &mut *file.borrow_mut();
            file.unsynced.retain(|_, sector| sector.abandoned);
            file.synced_length = file.data.len();
        }
        if job.directory {
            directory.settle_names(|| true);
        }
        Ok(())
    }

    /// Each unsynced sector is kept, torn or lost (to zeros, where the file grew); each unsynced change of name is
    /// kept or lost.
    pub fn power_cut(&self, rng: &mut fastrand::Rng) {
        let directory = &mut *self.0.borrow_mut();
        directory.settle_names(|| rng.bool());
        // Half-kept renames can leave one file under two names, which must not change together afterwards.
        let survivors = directory.holding(&directory.synced_names, |file| (file.identity, file.after_cut(rng)));
        *directory = Directory { capacity: directory.capacity, fail_syncs: directory.fail_syncs, ..survivors };
    }

    /// A capacity below what is in use leaves the files alone, and lets none grow.
    pub fn set_capacity(&self, capacity: Option<u64>) {
        self.0.borrow_mut().capacity = capacity;
    }

    pub fn fail_syncs(&self, fail: bool) {
        self.0.borrow_mut().fail_syncs = fail;
    }

    /// A separate, healthy disk with a synced copy of every file as it reads now. Storage can tell that it is a copy.
    pub fn backup(&self) -> MemoryDisk {
        let directory = self.0.borrow();
        let generation = directory.generation + 1;
        let copy = |file: &File| (FileIdentity { birth_time: generation + 1, ..file.identity }, file.data.clone());
        MemoryDisk(Rc::new(RefCell::new(Directory { generation, ..directory.holding(&directory.names, copy) })))
    }

    /// Like a [backup](MemoryDisk::backup), but of the whole device, so that nothing shows it to be a copy.
    pub fn image(&self) -> MemoryDisk {
        let directory = self.0.borrow();
        let image = directory.holding(&directory.names, |file| (file.identity, file.data.clone()));
        MemoryDisk(Rc::new(RefCell::new(image)))
    }

    /// Deletes the newest journal, for good. Returns whether there was one.
    pub fn delete_newest_journal(&self) -> bool {
        let directory = &mut *self.0.borrow_mut();
        let Some(name) = directory.newest_journal() else { return false };
        directory.used -= directory.length(&name);
        directory.change(NameChange { removed: Some(name), added: None });
        directory.settle_names(|| true);
        true
    }

    /// Cuts the newest journal, for good, to the length that `keep` returns; zero empties it. `keep` is given the
    /// file's length without the zeros at its end. Returns whether there was a journal.
    pub fn shorten_newest_journal(&self, keep: impl FnOnce(u64) -> u64) -> bool {
        let directory = &mut *self.0.borrow_mut();
        let Some(name) = directory.newest_journal() else { return false };
        // A power cut must not bring a removed journal back, or this one would not have been the newest.
        directory.settle_names(|| true);
        let file = &mut *directory.names[&name].borrow_mut();
        let written = file.data.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        let length = (keep(written as u64) as usize).min(file.data.len());
        directory.used -= (file.data.len() - length) as u64;
        file.data.truncate(length);
        file.synced_length = length;
        file.unsynced.clear();
        true
    }

    /// Flips one bit of the byte at `offset`, if there is such a byte.
    pub fn flip_bit(&self, name: &str, offset: u64) {
        if let Some(file) = self.0.borrow().names.get(name)
            && let Some(byte) = file.borrow_mut().data.get_mut(offset as usize)
        {
            *byte ^= 1 << (offset % 8);
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.0.borrow().used
    }
}

impl Disk for MemoryDisk {
    fn list(&mut self) -> io::Result<Vec<(String, u64)>> {
        Ok(self.0.borrow().names.iter().map(|(name, file)| (name.clone(), file.borrow().data.len() as u64)).collect())
    }

    fn read_at(&mut self, name: &str, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = self.0.borrow().file(name)?;
        Ok(part(&file.borrow().data, offset as usize, length).to_vec())
    }

    fn write_at(&mut self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let directory = &mut *self.0.borrow_mut();
        let file = directory.file(name).unwrap_or_else(|_| {
            directory.last_inode += 1;
            let inode = directory.last_inode;
            let birth_time = directory.generation + 1;
            let identity = FileIdentity { inode, birth_time, installed_time: 0 };
            let file = Rc::new(RefCell::new(File { identity, ..File::default() }));
            directory.change(NameChange { removed: None, added: Some((name.to_owned(), file.clone())) });
            file
        });
        let file = &mut *file.borrow_mut();
        let start = offset as usize;
        let length = file.data.len();
        let room = (length as u64).saturating_add(directory.free()).saturating_sub(offset);
        let fitting = part(bytes, 0, usize::try_from(room).unwrap_or(usize::MAX));
        if !fitting.is_empty() {
            file.touch(start.min(length)..start + fitting.len());
            file.data.resize(length.max(start), 0);
            let (over, beyond) = fitting.split_at(fitting.len().min(file.data.len() - start));
            file.data[start..start + over.len()].copy_from_slice(over);
            file.data.extend_from_slice(beyond);
            directory.used += (file.data.len() - length) as u64;
        }
        if fitting.len() < bytes.len() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn truncate(&mut self, name: &str, length: u64) -> io::Result<()> {
        let directory = &mut *self.0.borrow_mut();
        let file = directory.file(name)?;
        let file = &mut *file.borrow_mut();
        let old = file.data.len();
        let new = length as usize;
        if new.saturating_sub(old) as u64 > directory.free() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        file.touch(old.min(new)..old.max(new));
        file.data.resize(new, 0);
        directory.used = directory.used - old as u64 + length;
        Ok(())
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        let directory = &mut *self.0.borrow_mut();
        let file = directory.file(from)?;
        if from != to {
            directory.used -= directory.length(to);
            directory.change(NameChange { removed: Some(from.to_owned()), added: Some((to.to_owned(), file)) });
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        let directory = &mut *self.0.borrow_mut();
        if directory.names.contains_key(name) {
            directory.used -= directory.length(name);
            directory.change(NameChange { removed: Some(name.to_owned()), added: None });
        }
        Ok(())
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        Ok(self.0.borrow().free())
    }

    fn identity(&mut self, name: &str) -> io::Result<FileIdentity> {
        Ok(self.0.borrow().file(name)?.borrow().identity)
    }
}

impl Directory {
    /// A healthy directory with the synced files that `copy` makes of `files`.
    fn holding(&self, files: &Names, mut copy: impl FnMut(&File) -> (FileIdentity, Vec<u8>)) -> Directory {
        let mut directory =
            Directory { generation: self.generation, last_inode: self.last_inode, ..Default::default() };
        for (name, file) in files {
            let (identity, data) = copy(&file.borrow());
            directory.used += data.len() as u64;
            let file = File { identity, synced_length: data.len(), data, unsynced: BTreeMap::new() };
            directory.names.insert(name.clone(), Rc::new(RefCell::new(file)));
        }
        directory.synced_names = directory.names.clone();
        directory
    }

    fn file(&self, name: &str) -> io::Result<Inode> {
        self.names.get(name).cloned().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn newest_journal(&self) -> Option<String> {
        self.names.keys().rfind(|name| name.starts_with("journal-")).cloned()
    }

    fn length(&self, name: &str) -> u64 {
        self.names.get(name).map_or(0, |file| file.borrow().data.len() as u64)
    }

    fn free(&self) -> u64 {
        self.capacity.unwrap_or(u64::MAX).saturating_sub(self.used)
    }

    fn change(&mut self, change: NameChange) {
        change.apply(&mut self.names);
        // A file that is renamed over and over is one change, so that the list stays short.
        let is_renamed_again = |last: &&mut NameChange| {
            let are_renames = last.removed.is_some() && change.removed.is_some() && change.added.is_some();
            are_renames && last.added.as_ref().map(|(name, _)| name) == change.removed.as_ref()
        };
        match self.unsynced_changes.last_mut().filter(is_renamed_again) {
            Some(last) if !self.synced_names.contains_key(change.removed.as_deref().unwrap_or_default()) => {
                last.added = change.added
            }
            _ => self.unsynced_changes.push(change),
        }
    }

    fn settle_names(&mut self, mut keep: impl FnMut() -> bool) {
        for change in self.unsynced_changes.drain(..).filter(|_| keep()) {
            change.apply(&mut self.synced_names);
        }
    }
}

impl NameChange {
    fn apply(&self, names: &mut Names) {
        if let Some(name) = &self.removed {
            names.remove(name);
        }
        names.extend(self.added.clone());
    }
}

impl File {
    /// Remembers what the medium holds, before these bytes change.
    fn touch(&mut self, range: Range<usize>) {
        for index in range.start / SECTOR..range.end.div_ceil(SECTOR) {
            let unchanged = || Sector { synced: part(&self.data, index * SECTOR, SECTOR).to_vec(), abandoned: false };
            self.unsynced.entry(index).or_insert_with(unchanged).abandoned = false;
        }
    }

    fn after_cut(&self, rng: &mut fastrand::Rng) -> Vec<u8> {
        let old = self.synced_length;
        let new = self.data.len();
        let length = [old, new, new, rng.usize(old.min(new)..=old.max(new))][rng.usize(..4)];
        let percent_kept = [0, 50, 90, 100][rng.usize(..4)];
        let mut data = self.data.clone();
        data.resize(length, 0);
        for (index, sector) in self.unsynced.range(..length.div_ceil(SECTOR)) {
            let start = index * SECTOR;
            let kept = match (rng.u8(..100) < percent_kept, rng.u8(..4)) {
                (true, _) => SECTOR,
                (false, 0) => rng.usize(..SECTOR),
                (false, _) => 0,
            };
            let kept = kept.min(new.saturating_sub(start));
            for (offset, byte) in data[start..].iter_mut().take(SECTOR).enumerate().skip(kept) {
                *byte = sector.synced.get(offset).copied().unwrap_or(0);
            }
        }
        data
    }
}

fn part(data: &[u8], start: usize, length: usize) -> &[u8] {
    &data[start.min(data.len())..start.saturating_add(length).min(data.len())]
}
