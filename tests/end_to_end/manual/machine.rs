//! A reader's machine. It has its own network, mounts and processes, so commands run as they are written, on the
//! default ports, and reach nothing else. Whatever they leave running ends with it.

use std::cell::RefCell;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;

use serde_json::Value;
use tempfile::TempDir;

use super::pages::root;
use super::terminal::Terminal;
use crate::support::{binary, has_programs, output_of, skip, stdout_of, wait_for};

const UNSHARE: [&str; 5] = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"];

/// The first process. It makes the home folder look like a checkout, and lasts until its stdin is closed.
const BOOT: &str = r#"
    ip link set lo up
    cp -r "$1/examples" "$1/packaging" .
    mkdir .bin
    touch .bin/hourglass
    mount --bind "$2" .bin/hourglass
    printf '127.0.0.1 localhost\n10.0.0.1 hospital.example.org\n' > .hosts
    mount --bind .hosts /etc/hosts
    echo up
    read -r
"#;

pub struct Machine {
    init: Child,
    home: TempDir,
    /// Every script that was given to this machine or its neighbour, before any substitution.
    history: Rc<RefCell<String>>,
    substitutions: RefCell<Vec<(&'static str, String)>>,
}

impl Machine {
    pub fn or_skip() -> Option<Machine> {
        has_programs(&["unshare", "nsenter", "setsid", "mount", "ip", "curl"]).then_some(())?;
        let unshare = || {
            let mut unshare = Command::new(UNSHARE[0]);
            unshare.arg("--map-root-user").args(&UNSHARE[1..]);
            unshare
        };
        if !output_of(unshare().arg("true")).status.success() {
            return skip("this system does not let `unshare` make a network");
        }
        Some(Machine::boot(unshare(), Rc::default()))
    }

    fn boot(mut unshare: Command, history: Rc<RefCell<String>>) -> Machine {
        let home = tempfile::tempdir().unwrap();
        unshare.args(["bash", "-ec", BOOT, "boot"]).args([root(), binary()]).env("PATH", programs());
        let mut init = unshare.current_dir(&home).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(init.stdout.take().unwrap()).lines().next().expect("the machine did not start").unwrap();
        Machine { init, home, history, substitutions: RefCell::default() }
    }

    /// A second machine, 10.0.0.2, with a cable to this one, which is `hospital.example.org`. Each end is `eth0`.
    pub fn neighbour(&self) -> Machine {
        let mut unshare = self.enter();
        unshare.args(UNSHARE);
        let other = Machine::boot(unshare, self.history.clone());
        let cable = format!("--net ip link add eth0 type veth peer name eth0 netns {}", other.init.id());
        stdout_of(output_of(self.enter().args(cable.split(' ')).env("PATH", programs())));
        self.run("ip address add 10.0.0.1/24 dev eth0; ip link set eth0 up");
        other.run("ip address add 10.0.0.2/24 dev eth0; ip link set eth0 up");
        // A node advertises only the interfaces that are running.
        self.wait_until("ip link show eth0", |link| link.contains("state UP"));
        other
    }

    fn enter(&self) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--target={}", self.init.id())).args(["--user", "--preserve-credentials"]);
        nsenter
    }

    /// For what a reader must fill in, such as an invite.
    pub fn substitute(&self, written: &'static str, meant: &str) {
        self.substitutions.borrow_mut().push((written, meant.trim().into()));
    }

    pub fn start(&self, script: impl AsRef<str>) -> Terminal<'_> {
        self.history.borrow_mut().extend([script.as_ref(), "\n"]);
        let substitute = |script: String, (written, meant): &(&str, String)| script.replace(written, meant);
        let script = self.substitutions.borrow().iter().fold(script.as_ref().into(), substitute);
        let mut nsenter = self.enter();
        nsenter.args(["--net", "--mount", &format!("--pid=/proc/{}/ns/pid_for_children", self.init.id())]);
        let path = format!("{}/.bin:{}", self.home.path().display(), programs());
        nsenter.env_clear().env("PATH", path).env("HOME", self.home.path());
        Terminal::open(self, nsenter, script)
    }

    /// Gives the stdout of a script, each of whose commands must succeed.
    #[track_caller]
    pub fn run(&self, script: impl AsRef<str>) -> String {
        self.start(script).finish().stdout()
    }

    #[track_caller]
    pub fn json(&self, script: impl AsRef<str>) -> Value {
        self.run(script).parse().unwrap()
    }

    /// Runs a script again and again, until its stdout will do.
    #[track_caller]
    pub fn wait_until(&self, script: &str, will_do: impl Fn(&str) -> bool) -> String {
        wait_for(script, || self.run(script), |printed| will_do(printed))
    }

    /// Starts a node, and waits until it answers.
    #[track_caller]
    pub fn node(&self, flags: &str) -> Terminal<'_> {
        let node = self.start(format!("hourglass node {flags}"));
        node.wait_for_remark("is ready");
        node
    }

    /// Starts a script that opens a circuit from now on, and waits until that would miss nothing.
    #[track_caller]
    pub fn listen(&self, script: impl AsRef<str>) -> Terminal<'_> {
        let running = || {
            let circuits = self.json("hourglass circuits --json");
            let running = circuits.as_array().unwrap().iter().filter(|circuit| circuit["state"] == "running");
            Vec::from_iter(running.map(|circuit| circuit["id"].clone()))
        };
        let (before, terminal) = (running(), self.start(script));
        wait_for("a new circuit", running, |now| now.iter().any(|id| !before.contains(id)));
        terminal
    }

    /// Waits until a topic has had so many readings, and gives all that it has.
    #[track_caller]
    pub fn readings(&self, topic: &str, count: usize) -> Vec<String> {
        let subscribe = format!("hourglass subscribe '{topic}' --from start");
        let all = self.run(format!("{subscribe} --count {count} > /dev/null; {subscribe} --until now"));
        all.lines().map(String::from).collect()
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.home.path().join(file), text).unwrap();
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.home.path().join(file)).unwrap()
    }

    pub fn has_run(&self, line: &str) -> bool {
        self.history.borrow().lines().any(|run| run == line)
    }
}

/// The system's own come first, since a version manager's shims do not work in another home.
fn programs() -> String {
    format!("/usr/bin:/usr/sbin:{}", std::env::var("PATH").unwrap())
}

impl Drop for Machine {
    fn drop(&mut self) {
        // This closes its stdin, and returns once the kernel has ended all the machine's processes.
        let _ = self.init.wait();
    }
}
