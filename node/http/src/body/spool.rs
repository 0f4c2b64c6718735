//! Where a body waits until it has arrived whole: in memory while that is plentiful, and otherwise in a file with no
//! name in the data directory.
//!
//! Once a body has a spool file, or the right to overflow into memory, it waits only for its client. So uploads cannot
//! deadlock.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::connections::{Activity, Connection, Resource, Share};

/// A body of this size costs less than its connection does, and is not counted.
const FREE_BYTES: usize = 8 << 10;
/// A larger body would crowd the ordinary ones out of memory.
const MAX_MEMORY_BYTES: usize = 8 << 20;
/// Disk space is checked and counted in steps of this size.
const DISK_STEP: u64 = 256 << 10;
/// Spool files leave this much of the disk free, plus as much again as they take, so that the journal never runs out of
/// space.
const DISK_RESERVE: u64 = 4 << 20;

pub(super) struct Spool {
    place: Place,
    length: usize,
}

enum Place {
    Memory { bytes: Vec<u8>, share: Share },
    File { file: File, space: Share, _descriptor: Share },
    Overflow { bytes: Vec<u8>, _share: Share },
}

impl Spool {
    pub(super) fn new(connection: &Connection) -> Spool {
        Spool { place: Place::Memory { bytes: Vec::new(), share: connection.empty_share(Resource::Bodies) }, length: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.length
    }

    /// `promised` is the body's `Content-Length`, or 0. This fails only if the file cannot be read back.
    pub(super) async fn push(
        &mut self,
        chunk: &[u8],
        promised: usize,
        connection: &Connection,
        directory: &Path,
    ) -> io::Result<()> {
        let length = self.length + chunk.len();
        if let Place::Memory { bytes, share } = &mut self.place {
            let is_modest = length.max(promised) <= MAX_MEMORY_BYTES;
            if length > FREE_BYTES && !(is_modest && share.try_grow(length as u64 - share.amount())) {
                let descriptor = queue_for(Resource::SpoolFiles, connection).await;
                let mut space = connection.empty_share(Resource::SpoolBytes);
                let file = tempfile::tempfile_in(directory)
                    .and_then(|mut file| append(&mut file, bytes, length, &mut space, connection).map(|()| file));
                match file {
                    Ok(file) => self.place = Place::File { file, space, _descriptor: descriptor },
                    Err(error) => self.overflow(&error, connection).await?,
                }
            }
        }
        if let Place::File { file, space, .. } = &mut self.place
            && let Err(error) = append(file, chunk, length, space, connection)
        {
            self.overflow(&error, connection).await?;
        }
        if let Place::Memory { bytes, .. } | Place::Overflow { bytes, .. } = &mut self.place {
            bytes.extend_from_slice(chunk);
        }
        self.length = length;
        Ok(())
    }

    /// Moves a body that cannot be spooled into memory. It is not refused, since the provider may free disk space to
    /// accept it.
    async fn overflow(&mut self, cause: &io::Error, connection: &Connection) -> io::Result<()> {
        tracing::debug!("a body stays in memory, since it cannot be spooled: {cause}");
        let share = queue_for(Resource::Overflow, connection).await;
        self.place = Place::Overflow { bytes: self.read(0, self.length)?.into_owned(), _share: share };
        Ok(())
    }

    /// Returns fewer than `length` bytes only at the end.
    pub(super) fn read(&self, start: usize, length: usize) -> io::Result<Cow<'_, [u8]>> {
        let end = self.length.min(start + length);
        match &self.place {
            Place::Memory { bytes, .. } | Place::Overflow { bytes, .. } => Ok(Cow::Borrowed(&bytes[start..end])),
            Place::File { file, .. } => {
                let mut bytes = vec![0; end - start];
                file.read_exact_at(&mut bytes, start as u64)?;
                Ok(Cow::Owned(bytes))
            }
        }
    }
}

async fn queue_for(resource: Resource, connection: &Connection) -> Share {
    connection.enter(Activity::Queued);
    let share = connection.wait_for(resource, 1).await;
    connection.enter(Activity::Receiving);
    share
}

/// Checks that the disk has room for a file of `length` bytes, and then appends to the file.
fn append(file: &mut File, bytes: &[u8], length: usize, space: &mut Share, connection: &Connection) -> io::Result<()> {
    if length as u64 > space.amount() {
        space.resize((length as u64).next_multiple_of(DISK_STEP));
        let disk = rustix::fs::fstatvfs(&*file)?;
        let (spooled, _) = connection.all().usage(Resource::SpoolBytes);
        if disk.f_bavail.saturating_mul(disk.f_frsize) < spooled + DISK_RESERVE {
            return Err(io::ErrorKind::StorageFull.into());
        }
    }
    file.write_all(bytes)
}
