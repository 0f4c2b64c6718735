//! A simulated mote network behind a pty, which any program can open as it would a TelosB's serial port.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::FdFlags;
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use crate::mote::{SimulatedNetwork, Simulation};

/// How soon a new reader, or a stop, is noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// What a real port's driver holds for a reader that has stalled. Whole frames past it are lost, as they would be.
const MAX_UNREAD_BYTES: usize = 64 << 10;

/// The motes run until this is dropped, which is as good as unplugging them.
pub struct SimulatedPort {
    path: PathBuf,
    is_unplugged: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl SimulatedPort {
    pub fn start(simulation: Simulation) -> io::Result<SimulatedPort> {
        let (master, path) = open_pty()?;
        let is_unplugged = Arc::new(AtomicBool::new(false));
        let network = SimulatedNetwork::new(simulation);
        let flag = is_unplugged.clone();
        let thread = thread::Builder::new().name("motes".into()).spawn(move || run(&master, network, &flag))?;
        Ok(SimulatedPort { path, is_unplugged, thread: Some(thread) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for SimulatedPort {
    fn drop(&mut self) {
        self.is_unplugged.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn open_pty() -> io::Result<(OwnedFd, PathBuf)> {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&master, FdFlags::CLOEXEC)?;
    rustix::fs::fcntl_setfl(&master, OFlags::NONBLOCK)?;
    grantpt(&master)?;
    unlockpt(&master)?;
    let path = PathBuf::from(OsStr::from_bytes(ptsname(&master, Vec::new())?.as_bytes()));
    // Closing it again leaves the master hung up until a reader comes.
    let slave = rustix::fs::open(&path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    let mut settings = tcgetattr(&slave)?;
    settings.make_raw();
    tcsetattr(&slave, OptionalActions::Now, &settings)?;
    Ok((master, path))
}

fn run(master: &OwnedFd, mut network: SimulatedNetwork, is_unplugged: &AtomicBool) {
    let started = Instant::now();
    let mut unread = Vec::new();
    let mut buffer = [0; 1024];
    while !is_unplugged.load(Ordering::Relaxed) {
        let wait = network.deadline().saturating_sub(started.elapsed()).min(POLL_INTERVAL);
        let interest = if unread.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        let mut polled = [PollFd::new(master, interest)];
        let _ = poll(&mut polled, Timespec::try_from(wait).ok().as_ref());
        let length = rustix::io::read(master, &mut buffer).unwrap_or(0);
        let mut keep =
            |bytes: Vec<u8>| unread.extend(Some(bytes).filter(|_| unread.len() < MAX_UNREAD_BYTES).unwrap_or_default());
        let now = started.elapsed();
        keep(network.feed(now, &buffer[..length]));
        while network.deadline() <= now && !is_unplugged.load(Ordering::Relaxed) {
            keep(network.step());
        }
        if polled[0].revents().contains(PollFlags::HUP) {
            // Nobody has the port open, so what the motes say goes unheard.
            unread.clear();
            thread::sleep(wait);
        } else if !unread.is_empty() {
            unread.drain(..rustix::io::write(master, &unread).unwrap_or(0));
        }
    }
}
