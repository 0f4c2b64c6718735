//! The batch in flight, and the part of it that is being sent, kept on disk for a restart.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use hourglass_connector::{Cursor, Reporter};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Batch {
    pub through: Cursor,
    pub body: String,
}

/// The part in flight, if a batch is sent in parts. The bytes before it have been delivered.
#[derive(Serialize, Deserialize)]
struct Part {
    batch_key: String,
    bytes: Range<usize>,
}

/// Without a path it stores nothing. That suits a circuit without a name, which cannot be resumed.
#[derive(Clone)]
pub(super) struct Record {
    path: Option<PathBuf>,
    reporter: Reporter,
}

impl Record {
    pub fn at(path: Option<PathBuf>, reporter: Reporter) -> Record {
        Record { path, reporter }
    }

    pub fn batch(&self) -> Option<Batch> {
        serde_json::from_slice(&fs::read(self.path.as_ref()?).ok()?).ok()
    }

    /// `None` if this batch has only been sent whole.
    pub fn part(&self, batch_key: &str) -> Option<Range<usize>> {
        let part: Part = serde_json::from_slice(&fs::read(self.part_path()?).ok()?).ok()?;
        (part.batch_key == batch_key).then_some(part.bytes)
    }

    pub fn write_batch(&mut self, batch: &Batch) {
        self.write(self.path.clone(), batch);
    }

    pub fn write_part(&mut self, batch_key: &str, bytes: Range<usize>) {
        self.write(self.part_path(), &Part { batch_key: batch_key.into(), bytes });
    }

    pub fn remove(&self) {
        for path in self.path.iter().chain(&self.part_path()) {
            let _ = fs::remove_file(path);
        }
    }

    fn part_path(&self) -> Option<PathBuf> {
        Some(self.path.as_ref()?.with_extension("part"))
    }

    fn write(&mut self, path: Option<PathBuf>, value: &impl Serialize) {
        if let Some(Err(error)) = path.map(|path| replace(&path, value)) {
            self.path = None;
            self.reporter
                .warn(format!("cannot keep the last batch ({error}); after a crash, lines may come under a new key"));
        }
    }
}

fn replace(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let folder = path.with_file_name("");
    let draft = path.with_extension("new");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let mut file = File::create(&draft)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.sync_data()?;
    fs::rename(draft, path)?;
    File::open(folder)?.sync_all()
}
