//! One script on a machine, and what it prints. Jobs that it leaves in the background go on printing here.

use std::cell::RefCell;
use std::fs;
use std::process::{Child, Command, Stdio};

use tempfile::NamedTempFile;

use super::machine::Machine;
use crate::support::wait_for;

/// Any failure ends the script, and a refusal is a failure of curl. The pages sleep to let a node start, so `sleep`
/// lasts until one answers, however busy the machine is. The trap lets the shell outlive [`Terminal::stop`].
const PRELUDE: &str = r#"
    set -e -o pipefail
    cd
    echo $$ > "$1"
    trap : TERM
    curl() { command curl -fsS "$@"; }
    answers() { command curl -fsk "$1://127.0.0.1:16801/healthz" > /dev/null; }
    sleep() { until command sleep 0.05; answers http || answers https; do :; done; }
"#;

/// If the test fails, it shows what it ran and what that printed.
pub struct Terminal<'a> {
    machine: &'a Machine,
    script: String,
    shell: RefCell<Child>,
    /// Holds the id of its process group, as the machine numbers it.
    group: NamedTempFile,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl<'a> Terminal<'a> {
    pub fn open(machine: &'a Machine, mut nsenter: Command, script: String) -> Terminal<'a> {
        let [group, stdout, stderr] = [(); 3].map(|()| NamedTempFile::new().unwrap());
        nsenter.args(["setsid", "bash", "-c", &format!("{PRELUDE}{script}"), "bash"]).arg(group.path());
        nsenter.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Terminal { machine, script, shell: nsenter.spawn().unwrap().into(), group, stdout, stderr }
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    /// Gives all the whole lines that there are by then.
    #[track_caller]
    pub fn wait_for_lines(&self, count: usize) -> Vec<String> {
        let printed = wait_for("its lines", || self.stdout(), |printed| printed.matches('\n').count() >= count);
        printed.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(String::from).collect()
    }

    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        wait_for(text, || self.stdout(), |printed| printed.contains(text));
    }

    #[track_caller]
    pub fn wait_for_remark(&self, text: &str) {
        wait_for(text, || self.stderr(), |said| said.contains(text));
    }

    /// Waits for the script to end by itself, with 0.
    #[track_caller]
    pub fn finish(self) -> Self {
        assert_eq!(self.exit_code(), Some(0));
        self
    }

    /// Ends a command that runs for ever, which must then exit with 0.
    #[track_caller]
    pub fn stop(self) {
        self.machine.run(format!("kill -TERM -{}", self.group()));
        self.finish();
    }

    /// Ends it and its background jobs as a crash would, and waits until they have let go of their ports and files.
    pub fn kill(self) {
        let group = self.group();
        self.machine.run(format!("kill -KILL -{group}; while kill -0 -{group}; do command sleep 0.02; done"));
        self.exit_code();
    }

    fn group(&self) -> u32 {
        let written = || fs::read_to_string(&self.group).unwrap().trim().parse().ok();
        wait_for("the shell to start", written, Option::is_some).unwrap()
    }

    #[track_caller]
    fn exit_code(&self) -> Option<i32> {
        wait_for("the script to end", || self.shell.borrow_mut().try_wait().unwrap(), Option::is_some)?.code()
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- {}\n{}{}", self.script.trim(), self.stdout(), self.stderr());
        }
    }
}
