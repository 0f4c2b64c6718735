//! Processes that run beside a test, and do not outlive it.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::wait_for;

/// It is also its own [`Child`]. Dropping it is a `kill -9`.
pub struct Background(Child);

/// One whose stdout and stderr are kept together, and printed if the test fails.
pub struct Logged {
    pub process: Background,
    output: NamedTempFile,
}

impl Background {
    pub fn start(command: &mut Command) -> Background {
        Background(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Closes its stdin first.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        drop(self.0.stdin.take());
        wait_for("the command to exit", || self.0.try_wait().unwrap(), Option::is_some).unwrap()
    }
}

impl Deref for Background {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Background {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Logged {
    pub fn start(command: &mut Command) -> Logged {
        let output = NamedTempFile::new().unwrap();
        let file = || output.as_file().try_clone().unwrap();
        Logged { process: Background::start(command.stdout(file()).stderr(file())), output }
    }

    pub fn said(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    /// Returns the rest of the line.
    #[track_caller]
    pub fn wait_to_say(&self, words: &str) -> String {
        let said = wait_for(words, || self.said(), |said| said.contains(words) && said.ends_with('\n'));
        said.split_once(words).unwrap().1.lines().next().unwrap_or_default().to_owned()
    }

    pub fn signal(&mut self, signal: Signal) -> &mut Logged {
        self.process.signal(signal);
        self
    }

    /// Returns all that it said.
    #[track_caller]
    pub fn exits(&mut self, code: i32) -> String {
        assert_eq!(self.process.wait_for_exit().code(), Some(code));
        self.said()
    }
}

impl Drop for Logged {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the output of a command ----\n{}", self.said());
        }
    }
}
