//! The file for lines that a webhook refuses as too large even one at a time. Keeping them there loses nothing, and
//! lets the lines behind them go on.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hourglass_model::format_size;

/// A receiver that refuses this much is broken, and further lines wait in the circuit.
const MAX_BYTES: u64 = 64 << 20;

/// Clones share their count.
#[derive(Clone)]
pub(super) struct DeadLetters {
    path: Option<PathBuf>,
    added: Arc<AtomicU64>,
}

impl DeadLetters {
    pub fn at(path: Option<PathBuf>) -> DeadLetters {
        DeadLetters { path, added: Arc::default() }
    }

    /// Appends and syncs a line, and returns the file's path.
    pub fn add(&self, line: &str) -> io::Result<PathBuf> {
        let path = self.path.clone().ok_or_else(|| io::Error::other("neither XDG_STATE_HOME nor HOME is set"))?;
        let folder = path.with_file_name("");
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut file = File::options().append(true).create(true).mode(0o600).open(&path)?;
        let length = file.metadata()?.len();
        if length >= MAX_BYTES {
            return Err(io::Error::other(format!("{} holds {}; move it away", path.display(), format_size(length))));
        }
        let written = file.write_all(line.as_bytes()).and_then(|()| file.sync_data());
        written.and_then(|()| File::open(folder)?.sync_all()).inspect_err(|_| _ = file.set_len(length))?;
        self.added.fetch_add(1, Ordering::Relaxed);
        Ok(path)
    }

    /// How many lines this run has added and where, if it has added any.
    pub fn added(&self) -> Option<(u64, PathBuf)> {
        Some((self.added.load(Ordering::Relaxed), self.path.clone()?)).filter(|(lines, _)| *lines > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_file_takes_no_more_until_it_is_moved_away() {
        let folder = tempfile::tempdir().unwrap();
        let dead_letters = DeadLetters::at(Some(folder.path().join("post/c.jsonl")));
        let path = dead_letters.add("1\n").unwrap();
        File::options().write(true).open(&path).unwrap().set_len(MAX_BYTES).unwrap();
        assert!(dead_letters.add("2\n").unwrap_err().to_string().contains("move it away"));
        std::fs::remove_file(&path).unwrap();
        dead_letters.add("2\n").unwrap();
        assert_eq!((std::fs::read_to_string(&path).unwrap(), dead_letters.added()), ("2\n".into(), Some((2, path))));
    }
}
