//! Mosquitto's clients and its broker, where they are installed.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::{Background, find_program, has_programs, output_of, stdout_of, wait_for};

pub const USER: [&str; 2] = ["hourglass", "s3cret-of-the-broker"];

#[derive(Clone, Copy)]
pub struct Mosquitto;

pub struct Subscriber {
    lines: std::io::Lines<BufReader<ChildStdout>>,
    _process: Background,
}

/// It keeps its sessions across a restart, and lets in anyone but a [`USER`] with a wrong password.
pub struct Broker {
    process: Option<Background>,
    directory: TempDir,
    pub address: SocketAddr,
}

/// `flags` are split at spaces.
fn client(program: &str, address: SocketAddr, flags: &str) -> Command {
    let mut command = Command::new(find_program(program).unwrap());
    command.args(["-h", &address.ip().to_string(), "-p", &address.port().to_string()]).args(flags.split(' '));
    // Otherwise it would read the options of whoever runs the tests.
    command.env("XDG_CONFIG_HOME", "/nonexistent").stdin(Stdio::null());
    command
}

impl Mosquitto {
    pub fn or_skip() -> Option<Mosquitto> {
        has_programs(&["mosquitto", "mosquitto_passwd", "mosquitto_pub", "mosquitto_sub"]).then_some(Mosquitto)
    }

    pub fn publisher(self, address: SocketAddr, flags: &str) -> Command {
        client("mosquitto_pub", address, flags)
    }

    #[track_caller]
    pub fn publish(self, address: SocketAddr, flags: &str, payload: &str) {
        stdout_of(output_of(self.publisher(address, flags).args(["-m", payload])));
    }

    /// Each as a message, on one connection.
    #[track_caller]
    pub fn publish_lines(self, address: SocketAddr, flags: &str, lines: &[String]) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, lines.join("\n") + "\n").unwrap();
        stdout_of(output_of(self.publisher(address, flags).arg("-l").stdin(file.reopen().unwrap())));
    }

    /// Runs `mosquitto_sub` to its end, and gives its lines.
    #[track_caller]
    pub fn subscribe(self, address: SocketAddr, flags: &str) -> Vec<String> {
        stdout_of(output_of(&mut client("mosquitto_sub", address, flags))).lines().map(Into::into).collect()
    }

    pub fn subscriber(self, address: SocketAddr, flags: &str) -> Subscriber {
        let mut process =
            Background::start(client("mosquitto_sub", address, flags).args(["-W", "45"]).stdout(Stdio::piped()));
        Subscriber { lines: BufReader::new(process.stdout.take().unwrap()).lines(), _process: process }
    }

    /// `acl` is the text of its access list. It does not run yet.
    pub fn broker(self, acl: &str) -> Broker {
        // A broker cannot tell which port it was given. On an address of its own, no other test takes a free one.
        static NEXT_HOST: AtomicU8 = AtomicU8::new(2);
        let host = [127, 0, 0, NEXT_HOST.fetch_add(1, Ordering::Relaxed)];
        let address = TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap();
        let broker = Broker { process: None, directory: tempfile::tempdir().unwrap(), address };
        let ip = address.ip();
        let port = address.port();
        let place = broker.directory.path().display();
        let config = format!(
            "listener {port} {ip}\nallow_anonymous true\nuser root\npersistence true\npersistence_location {place}/\n\
             password_file {place}/passwords\nacl_file {place}/acl\n"
        );
        fs::write(broker.directory.path().join("broker.conf"), config).unwrap();
        broker.set_acl(acl);
        let mut passwd = Command::new(find_program("mosquitto_passwd").unwrap());
        stdout_of(output_of(passwd.args(["-c", "-b", &format!("{place}/passwords")]).args(USER)));
        broker
    }
}

impl Subscriber {
    #[track_caller]
    pub fn take(&mut self, count: usize) -> Vec<String> {
        let lines = Vec::from_iter(self.lines.by_ref().take(count).map(Result::unwrap));
        assert_eq!(lines.len(), count, "`mosquitto_sub` has ended");
        lines
    }
}

impl Broker {
    /// The change applies from the broker's next start.
    pub fn set_acl(&self, of_the_user: &str) {
        let acl = format!("topic readwrite #\nuser {}\n{of_the_user}\n", USER[0]);
        fs::write(self.directory.path().join("acl"), acl).unwrap();
    }

    pub fn add_config(&self, lines: &str) {
        let mut file = fs::File::options().append(true).open(self.directory.path().join("broker.conf")).unwrap();
        writeln!(file, "{lines}").unwrap();
    }

    pub fn start(&mut self) {
        let mut command = Command::new(find_program("mosquitto").unwrap());
        command.arg("-c").arg(self.directory.path().join("broker.conf")).stdin(Stdio::null()).stderr(Stdio::null());
        self.process = Some(Background::start(&mut command));
        wait_for("the broker to listen", || TcpStream::connect(self.address).is_ok(), |listens| *listens);
    }

    /// The broker saves its sessions before it exits.
    pub fn stop(&mut self) {
        let mut process = self.process.take().unwrap();
        process.signal(Signal::TERM);
        process.wait_for_exit();
    }
}
