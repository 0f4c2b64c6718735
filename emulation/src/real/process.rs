//! A child process that cannot outlive us, even if we are killed.
//!
//! The child shares a process group with a keeper: a shell that waits on a pipe whose other end only we hold, and kills
//! the group when that pipe closes. A separate group also shields the child from a terminal's Ctrl-C, so that we decide
//! the order in which things stop.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

pub(super) struct Process {
    child: Child,
    keeper: Child,
}

impl Process {
    pub(super) fn spawn(command: &mut Command) -> io::Result<Process> {
        let mut keeper = Command::new("/bin/sh")
            .args(["-c", "read -r line; kill -s KILL 0"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        match command.process_group(Pid::from_child(&keeper).as_raw_pid()).spawn() {
            Ok(child) => Ok(Process { child, keeper }),
            Err(error) => {
                end(&mut keeper);
                Err(error)
            }
        }
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    /// How it ended, if it has.
    pub(super) fn exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.child.try_wait()
    }

    pub(super) fn terminate(&mut self) -> io::Result<()> {
        // Once the child has been reaped, its id may belong to another process.
        if self.exit_status()?.is_none() {
            kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        }
        Ok(())
    }

    /// Runs `action` while the process is stopped with SIGSTOP.
    pub(super) fn frozen<T>(&mut self, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if self.exit_status()?.is_some() {
            return action();
        }
        let id = Pid::from_child(&self.child);
        kill_process(id, Signal::STOP)?;
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let stopped = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(id), options));
        let outcome = stopped.map_err(io::Error::from).and_then(|_| action());
        kill_process(id, Signal::CONT)?;
        outcome
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        end(&mut self.child);
        end(&mut self.keeper);
    }
}

/// Killing and waiting fail only for a process that is already gone.
fn end(child: &mut Child) {
    let _ = child.kill();
    let _ = child.wait();
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_child_is_killed_when_its_parents_descriptors_close() {
        let mut process = Process::spawn(Command::new("sleep").arg("60")).unwrap();
        drop(process.keeper.stdin.take());
        assert_eq!(process.child.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
    }
}
