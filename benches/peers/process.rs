//! Servers as child processes, and what Linux says that they cost.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::Outcome;

/// Longer than NATS takes to come back after an outage.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// On the build's disk, since /tmp is often in memory, where a sync costs nothing.
const SCRATCH: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/peers");

/// Dropping it is `kill -9`.
pub struct Server {
    child: Child,
    log: PathBuf,
}

impl Server {
    pub fn start(command: &mut Command, log: &Path) -> Outcome<Server> {
        let file = File::create(log)?;
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Server { child: child.map_err(|error| format!("cannot run {command:?}: {error}"))?, log: log.into() })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// In megabytes, resident.
    pub fn peak_memory(&self) -> Outcome<f64> {
        Ok(hourglass_emulation::real::peak_memory(self.id()).ok_or("no VmHWM")? as f64 / 1e6)
    }

    /// In seconds, the kernel's share included.
    pub fn processor_time(&self) -> Outcome<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id()))?;
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
        Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// An interrupted run leaves its files.
pub fn clear_scratch() -> Outcome<()> {
    let _ = fs::remove_dir_all(SCRATCH);
    Ok(fs::create_dir_all(SCRATCH)?)
}

/// What the last trial left unwritten is flushed first, so that this one's syncs do not pay for it.
pub fn scratch() -> Outcome<TempDir> {
    rustix::fs::syncfs(File::open(SCRATCH)?)?;
    Ok(TempDir::new_in(SCRATCH)?)
}

/// The variable's value, or else the first of that name on the `PATH` or in `/usr/sbin`.
pub fn find_program(name: &str, variable: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::env::split_paths(&path).chain(["/usr/sbin".into()]).map(|folder| folder.join(name));
    std::env::var_os(variable).map(PathBuf::from).or_else(|| places.find(|place| place.is_file()))
}

pub fn retry<T>(mut attempt: impl FnMut() -> Outcome<T>) -> Outcome<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < PATIENCE / 4 => sleep(Duration::from_millis(2)),
            outcome => return outcome,
        }
    }
}
