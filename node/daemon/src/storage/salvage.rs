//! `hourglass salvage` on a real data directory.

use std::path::Path;

use hourglass_runtime::error::NodeError;
use hourglass_runtime::{random, sockets};
use hourglass_storage::Salvage;

use super::data_dir::DataDirError;
use super::{DataDir, FileDisk, OpenFiles, syncer};

/// Makes a data directory that a node refuses start again with whatever is intact. Returns a report, one sentence a line.
pub fn salvage(path: &Path) -> Result<Vec<String>, NodeError> {
    let failed = |error: DataDirError| NodeError::Failed(error.to_string());
    if !DataDir::exists(path) {
        return Err(NodeError::Settings(format!(
            "{} is not a node's data directory; check --data-dir",
            path.display()
        )));
    }
    let (data, restored_key) = DataDir::open_restoring_key(path).map_err(failed)?;
    let files = OpenFiles::new(data.log(), sockets::raise_descriptor_limit());
    let disk = Box::new(FileDisk::new(files.clone(), data.key_path()));
    let outcome =
        hourglass_storage::salvage(disk, u64::from_le_bytes(random::bytes()?), &mut |job| syncer::sync(&files, job));

    let mut report = Vec::from_iter(restored_key);
    match outcome.map_err(|error| NodeError::Failed(format!("{}: {error}", path.display())))? {
        Salvage::NotNeeded { notes } => {
            let is_unchanged = report.is_empty();
            report.extend(notes);
            report.push(match is_unchanged {
                true => format!("{} needs no salvage, and nothing was changed. Start the node.", path.display()),
                false => "Start the node.".into(),
            });
        }
        Salvage::Done { report: found } => {
            report.extend(found);
            report.push(format!("Salvaged {}. Start the node; its consumers will get a gap.", data.log().display()));
        }
    }
    Ok(report)
}
