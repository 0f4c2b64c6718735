//! Runs syncs off the provider's thread: one thread for each lane, so that housekeeping never delays an acceptance.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;
use std::{io, thread};

use hourglass_provider::Input;
use hourglass_runtime::sockets::is_out_of_descriptors;
use hourglass_storage::disk::{SyncJob, SyncLane};
use prometheus::Histogram;
use tokio::sync::mpsc;

use super::OpenFiles;

/// A failed sync is serious, so a shortage of descriptors is waited out for as long as a handshake may hold one.
const OPEN_ATTEMPTS: u32 = 1000;
const OPEN_PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Syncer {
    journal: SyncSender<SyncJob>,
    checkpoint: SyncSender<SyncJob>,
}

impl Syncer {
    /// Each job's outcome goes to `inputs`. `times` records the duration of each sync that an acceptance waits for.
    pub(crate) fn start(files: &OpenFiles, inputs: &mpsc::Sender<Input>, times: Histogram) -> io::Result<Syncer> {
        let lane = |name, times| start_lane(name, files.clone(), inputs.clone(), times);
        Ok(Syncer { journal: lane("sync-journal", Some(times))?, checkpoint: lane("sync-checkpoint", None)? })
    }

    /// A lane takes one job at a time. A second job fails at once, and the input that reports this is returned.
    pub(crate) fn submit(&self, job: SyncJob) -> Option<Input> {
        let lane = job.lane;
        let queue = match lane {
            SyncLane::Journal => &self.journal,
            SyncLane::Checkpoint => &self.checkpoint,
        };
        queue.try_send(job).err().map(|error| Input::Synced { lane, result: Err(io::Error::other(error.to_string())) })
    }
}

fn start_lane(
    name: &str,
    files: OpenFiles,
    inputs: mpsc::Sender<Input>,
    times: Option<Histogram>,
) -> io::Result<SyncSender<SyncJob>> {
    let (queue, jobs) = sync_channel::<SyncJob>(1);
    thread::Builder::new().name(name.into()).spawn(move || {
        for job in jobs {
            let timer = times.as_ref().map(Histogram::start_timer);
            let result = sync(&files, &job);
            drop(timer);
            if inputs.blocking_send(Input::Synced { lane: job.lane, result }).is_err() {
                return;
            }
        }
    })?;
    Ok(queue)
}

pub(super) fn sync(files: &OpenFiles, job: &SyncJob) -> io::Result<()> {
    let directory = files.directory();
    for name in &job.files {
        // A file that is not open was written by an earlier process, or was synced when it was closed.
        match files.for_syncing(name)?.map_or_else(|| open(&directory.join(name)).map(Arc::new), Ok) {
            Ok(file) => file.sync_data()?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    // A file may be gone; but if the whole directory is, nothing that was written is safe.
    std::fs::metadata(directory)?;
    if job.directory { open(directory)?.sync_all() } else { Ok(()) }
}

fn open(path: &Path) -> io::Result<File> {
    for _ in 1..OPEN_ATTEMPTS {
        match File::open(path) {
            Err(error) if is_out_of_descriptors(&error) => thread::sleep(OPEN_PAUSE),
            result => return result,
        }
    }
    File::open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sync_skips_a_file_that_is_gone_but_not_a_directory_that_is() {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join("here"), "x").unwrap();
        let (sender, mut inputs) = mpsc::channel(1);
        let times = Histogram::with_opts(prometheus::HistogramOpts::new("sync", "sync")).unwrap();
        let syncer = Syncer::start(&OpenFiles::new(root.path().into(), 0), &sender, times.clone()).unwrap();
        let job = |lane, directory| SyncJob { lane, files: vec!["gone".into(), "here".into()], directory };

        assert!(syncer.submit(job(SyncLane::Checkpoint, true)).is_none());
        assert!(matches!(inputs.blocking_recv(), Some(Input::Synced { lane: SyncLane::Checkpoint, result: Ok(()) })));
        root.close().unwrap();
        assert!(syncer.submit(job(SyncLane::Journal, false)).is_none());
        assert!(matches!(inputs.blocking_recv(), Some(Input::Synced { lane: SyncLane::Journal, result: Err(_) })));
        assert_eq!(times.get_sample_count(), 1, "only the journal's sync is timed");
    }
}
