//! Noticing that the directory is a copy.
//!
//! The `marker` and an `origin-N` file each record their own [identity](crate::disk::FileIdentity), which a copy of
//! the file does not share. A copy over the existing directory may overwrite the marker in place and so keep its
//! identity. That is why the origin file keeps changing its name: the copy has to create the old name anew.

use std::io;
use std::time::Duration;

use hourglass_model::time::Time;

use super::files::{Files, Listing};
use super::format::{self, MARKER};
use super::marker::MarkerRecord;

/// A rename costs about as much as a small write, so a busy journal does not pay for one with each group.
const RENAME_INTERVAL: Duration = Duration::from_millis(100);

/// Where the files in the directory came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    WrittenHere,
    Copied,
    /// Files of the directory that was here before are still among the copied ones.
    CopiedOver,
}

pub(super) struct Origin {
    /// The numbers of the origin files of earlier runs, which are kept until this run's marker is durable.
    earlier: Vec<u64>,
    number: u64,
    /// Whether this run has created the file with `number`.
    exists: bool,
    renamed_at: Option<Time>,
}

impl Origin {
    /// Changes no file.
    pub fn read(files: &mut Files, listing: &Listing) -> io::Result<(Origin, Source)> {
        let earlier = Vec::from_iter(listing.keys().filter_map(|name| format::origin_number(name)));
        let mut has_copy = is_copy(files, MARKER)? == Some(true);
        let mut has_original = false;
        for number in &earlier {
            let is_copy = is_copy(files, &format::origin_name(*number))?;
            has_copy |= is_copy == Some(true);
            has_original |= is_copy == Some(false);
        }
        let source = match (has_copy, has_original) {
            (false, _) => Source::WrittenHere,
            (true, false) => Source::Copied,
            (true, true) => Source::CopiedOver,
        };
        let number = earlier.iter().copied().max().unwrap_or(0);
        Ok((Origin { earlier, number, exists: false, renamed_at: None }, source))
    }

    /// Whether the directory has had a durable marker, since an origin file is only created after one.
    pub fn implies_marker(&self) -> bool {
        !self.earlier.is_empty()
    }

    /// Call this once the marker is durable, and with it any rollback that the earlier files showed.
    pub fn replace_earlier(&mut self, files: &mut Files) {
        self.take_next_name(files);
        for number in self.earlier.drain(..) {
            files.remove(&format::origin_name(number));
        }
    }

    pub fn on_group_synced(&mut self, files: &mut Files, now: Time) {
        if self.renamed_at.is_none_or(|at| at + RENAME_INTERVAL <= now) {
            self.renamed_at = Some(now);
            self.take_next_name(files);
        }
    }

    /// The file is never synced. Recovery ignores one that a power cut has lost or torn.
    fn take_next_name(&mut self, files: &mut Files) {
        let old = format::origin_name(self.number);
        let new = format::origin_name(self.number + 1);
        self.number += 1;
        if self.exists && files.disk.rename(&old, &new).is_ok() {
            return;
        }
        let written =
            files.create(&new).and_then(|identity| MarkerRecord { identity, ..Default::default() }.write(files, &new));
        self.exists = written.is_ok();
        if !self.exists {
            files.remove(&new);
        }
    }
}

/// Whether the file is a copy, or `None` if it holds no readable record.
fn is_copy(files: &mut Files, name: &str) -> io::Result<Option<bool>> {
    let Some(record) = MarkerRecord::read(files, name)? else { return Ok(None) };
    Ok(Some(record.identity.differs_from(files.disk.identity(name)?)))
}
