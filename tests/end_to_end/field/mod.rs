//! Faults that users of brokers, bridges and log shippers have reported, where real files, limits or flags are the
//! point. The rest are in `emulation/tests/stories/field`.

mod disks;
mod memory;
mod rollbacks;
mod settings;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use hourglass_client::Announcement;
use hourglass_emulation::real::NodeError;
use tempfile::TempDir;

use crate::support::{Provider, Reader, binary, wait_for};

/// An ambulance whose `monitor` has a circuit to the hospital, and whose next start can be given limits and flags.
struct Scene {
    hospital: Provider,
    ambulance: Provider,
    reader: Reader,
    scratch: TempDir,
}

impl Scene {
    fn new(hospital_flags: &[&str]) -> Scene {
        let hospital = Provider::found_with("hospital", hospital_flags);
        let scratch = tempfile::tempdir().unwrap();
        let launcher = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/end_to_end/field/launch.sh");
        let setup = format!("--setup={}", write_setup(&scratch, "").display());
        let ambulance = hospital.add_edge_by(&launcher, "amb", &[], &[&setup]);
        ambulance.offer("monitor", Announcement::new("vitals"));
        let reader = Reader::on_topic(&hospital, "vitals");
        wait_for("the circuit", || ambulance.circuits().unwrap(), |circuits| !circuits.is_empty());
        Scene { hospital, ambulance, reader, scratch }
    }

    /// Starts the ambulance again, after these lines of shell.
    fn restart_after(&mut self, shell: &str) -> Result<(), NodeError> {
        write_setup(&self.scratch, shell);
        self.ambulance.node.restart()
    }

    /// The start must fail with this exit code, and change no file. Returns the end of its log.
    #[track_caller]
    fn refused_start(&mut self, shell: &str, code: i32) -> String {
        let before = files_under(&self.ambulance.node.data_dir());
        let Err(NodeError::Exited { status, log }) = self.restart_after(shell) else { panic!("it did not exit") };
        assert_eq!(status.code(), Some(code), "{log}");
        assert!(before == files_under(&self.ambulance.node.data_dir()), "the data was touched");
        log.lines().last().unwrap().to_owned()
    }

    fn log_dir(&self) -> PathBuf {
        self.ambulance.node.data_dir().join("log")
    }

    #[track_caller]
    fn heal_and_assert_whole(&mut self, readings: &[String]) {
        self.ambulance.heal();
        self.reader.assert_whole(&self.ambulance, "monitor", readings);
        self.ambulance.wait_for_backlog(0);
    }
}

fn write_setup(scratch: &TempDir, shell: &str) -> PathBuf {
    let path = scratch.path().join("setup");
    fs::write(&path, format!("hourglass='{}'\n{shell}\n", binary().display())).unwrap();
    path
}

fn files_under(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let files = |path: PathBuf| match path.is_dir() {
        true => files_under(&path),
        false => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    paths.flat_map(files).collect()
}

/// A journal's length without the zeros that lie ahead of its records.
fn written_length(journal: &[u8]) -> usize {
    journal.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)
}

/// A numbered reading of just this size.
fn reading_of(bytes: usize, n: usize) -> String {
    let head = format!(r#"{{"n":{n},"image":""#);
    format!("{head}{}\"}}", "x".repeat(bytes - head.len() - 2))
}
