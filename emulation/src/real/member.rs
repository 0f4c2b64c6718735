//! One of a scenario's providers as a [`Node`], and what a fault may do to its process and its files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use hourglass_model::format_duration;

use super::node::{Node, NodeError};
use crate::scenario::Provider;

pub(super) struct Member {
    node: Node,
    settings: Vec<String>,
    /// The flag that belongs with the node's files: the founder's `--name`, or the `--join` that they were created
    /// with.
    identity: String,
    /// The identity that goes with each backup.
    backups: BTreeMap<usize, String>,
    failures: Vec<String>,
}

impl Member {
    /// The member would found a network if started, until it is [wiped](Self::wipe) and given an invite.
    pub(super) fn new(node: Node, provider: &Provider, routes: impl Iterator<Item = String>) -> Member {
        let settings = [
            ("max-disconnect", provider.max_disconnect.map(format_duration)),
            ("parent", provider.parent.as_ref().map(|parent| parent.to_string())),
            ("retain", provider.retain.map(format_duration)),
            ("buffer-limit", provider.buffer_limit.map(|bytes| bytes.to_string())),
            ("when-full", provider.when_full.map(|choice| choice.to_string())),
            ("max-item-size", provider.max_item_bytes.map(|bytes| bytes.to_string())),
            ("max-operators", provider.max_operators.map(|count| count.to_string())),
        ];
        let settings = settings.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
        let settings = settings.chain(routes).collect();
        let identity = format!("--name={}", provider.name);
        Member { node, settings, identity, backups: BTreeMap::new(), failures: Vec::new() }
    }

    pub(super) fn start(&mut self) -> Result<(), NodeError> {
        self.kill();
        self.node.flags = self.settings.iter().chain([&self.identity]).cloned().collect();
        self.node.restart().inspect_err(|_| self.node.kill())
    }

    pub(super) fn stop(&mut self) -> Result<(), NodeError> {
        self.note_if_ended();
        match self.node.terminate().inspect_err(|_| self.node.kill()) {
            Ok(status) if !status.success() => self.note("did not stop cleanly", status),
            Ok(_) | Err(NodeError::Down) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub(super) fn kill(&mut self) {
        self.note_if_ended();
        self.node.kill();
    }

    pub(super) fn take_failures(&mut self) -> Vec<String> {
        self.note_if_ended();
        std::mem::take(&mut self.failures)
    }

    fn note_if_ended(&mut self) {
        if let Ok(Some(status)) = self.node.exit_status() {
            self.note("ended by itself", status);
            self.node.kill();
        }
    }

    fn note(&mut self, what: &str, status: ExitStatus) {
        self.failures.push(format!("it {what} ({status}); its log ends:\n{}", self.node.end_of_log()));
    }

    pub(super) fn back_up(&mut self, number: usize) -> io::Result<()> {
        let data = self.node.data_dir();
        let backup = self.backup_dir(number);
        self.node.frozen(|| replace(&backup, &data))?;
        self.backups.insert(number, self.identity.clone());
        Ok(())
    }

    pub(super) fn restore(&mut self, number: usize) -> io::Result<()> {
        let identity = self.backups.get(&number).ok_or_else(|| io::Error::other("that backup was never taken"))?;
        self.identity = identity.clone();
        replace(&self.node.data_dir(), &self.backup_dir(number))
    }

    fn backup_dir(&self, number: usize) -> PathBuf {
        self.node.path(&format!("backup-{number}"))
    }

    pub(super) fn join_with(&mut self, invite: &str) {
        self.identity = format!("--join={invite}");
    }

    pub(super) fn lose_journal(&mut self, keep: Option<f64>) -> io::Result<()> {
        let files = fs::read_dir(self.node.data_dir().join("log"))?.collect::<io::Result<Vec<_>>>()?;
        let journals = files.iter().filter(|file| file.file_name().to_string_lossy().starts_with("journal-"));
        let Some(newest) = journals.map(fs::DirEntry::path).max() else { return Ok(()) };
        let Some(keep) = keep else { return fs::remove_file(newest) };
        let written = fs::read(&newest)?.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        File::options().write(true).open(newest)?.set_len((written as f64 * keep) as u64)
    }

    pub(super) fn wipe(&mut self, invite: &str) -> io::Result<()> {
        self.join_with(invite);
        empty(&self.node.data_dir())
    }

    pub(super) fn flip_bit(&mut self, number: u64) -> io::Result<()> {
        let log = self.node.data_dir().join("log");
        self.node.frozen(|| if log.exists() { flip_bit(&log, number) } else { Ok(()) })
    }
}

fn empty(directory: &Path) -> io::Result<()> {
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    fs::create_dir(directory)
}

fn replace(directory: &Path, source: &Path) -> io::Result<()> {
    empty(directory)?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let copy = directory.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            replace(&copy, &entry.path())?;
        } else {
            fs::copy(entry.path(), copy)?;
        }
    }
    Ok(())
}

/// The number modulo the total size picks a byte, with the files in name order. The quotient picks the bit.
fn flip_bit(directory: &Path, number: u64) -> io::Result<()> {
    let sized = fs::read_dir(directory)?.map(|entry| entry.and_then(|file| Ok((file.path(), file.metadata()?.len()))));
    let mut files: BTreeMap<PathBuf, u64> = sized.collect::<io::Result<_>>()?;
    // The ballast only reserves space, and is never read.
    files.remove(&directory.join("ballast"));
    let total: u64 = files.values().sum();
    let Some(mut place) = number.checked_rem(total) else { return Ok(()) };
    for (path, size) in files {
        if place < size {
            let file = File::options().read(true).write(true).open(path)?;
            let mut byte = [0];
            file.read_exact_at(&mut byte, place)?;
            return file.write_all_at(&[byte[0] ^ (1 << (number / total % 8))], place);
        }
        place -= size;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_picks_one_bit_among_all_the_files() {
        let directory = tempfile::tempdir().unwrap();
        flip_bit(directory.path(), 9).unwrap();
        let files =
            [("a", 2), ("b", 0), ("ballast", 1), ("c", 3)].map(|(name, size)| (directory.path().join(name), size));
        for (path, size) in files.iter() {
            fs::write(path, vec![0; *size]).unwrap();
        }
        for number in [1, 2, 3 * 5 + 4] {
            flip_bit(directory.path(), number).unwrap();
        }
        assert_eq!(files.map(|(path, _)| fs::read(path).unwrap()).concat(), [0, 1, 0, 1, 0, 8]);
    }
}
