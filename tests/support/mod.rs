//! Real nodes for tests, and ways to wait for what they do. Nothing here sleeps for a fixed time or leaves loopback.

mod background;
mod http;
mod programs;
mod provider;
mod reader;

use std::fmt::Debug;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use hourglass_client::{Error, Problem};

pub use self::background::{Background, Logged};
pub use self::programs::{find_program, has_programs, skip};
pub use self::provider::{NDJSON, Provider};
pub use self::reader::{Reader, circuit, payloads_in};

/// Far longer than anything takes, so that only a failure waits it out.
pub const PATIENCE: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(25);

pub fn binary() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_hourglass"))
}

/// The binary, unaffected by the variables of whoever runs the tests.
pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments).env_remove("HOURGLASS_API").env_remove("HOURGLASS_TOKEN").env_remove("HOURGLASS_POST");
    command.stdin(Stdio::null());
    command
}

/// Runs a command whose output fits in a pipe. One that should end and does not is killed, and has no exit code.
pub fn output_of(command: &mut Command) -> Output {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let deadline = Instant::now() + PATIENCE;
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        std::thread::sleep(POLL);
    }
    child.kill().unwrap();
    child.wait_with_output().unwrap()
}

#[track_caller]
pub fn stdout_of(output: Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The command must have exited with this code.
#[track_caller]
pub fn stderr_of(output: Output, code: i32) -> String {
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    stderr
}

/// Polls until the value passes the check, and returns it. On a timeout, it panics with the last value.
#[track_caller]
pub fn wait_for<T: Debug>(what: &str, mut look: impl FnMut() -> T, will_do: impl Fn(&T) -> bool) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let seen = look();
        if will_do(&seen) {
            return seen;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}; last saw {seen:?}");
        std::thread::sleep(POLL);
    }
}

#[track_caller]
pub fn refusal<T: Debug>(answer: Result<T, Error>, status: u16) -> Problem {
    match answer {
        Err(Error::Problem(problem)) if problem.status == status => *problem,
        other => panic!("expected a {status}, and got {other:?}"),
    }
}

pub fn example(name: &str) -> String {
    format!("{}/examples/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The 481 readings of one patient: 19, 25, 41 or 49. No two of them are alike.
pub fn vitals(patient: u8) -> Vec<String> {
    let table = std::fs::read_to_string(example(&format!("vitals/bidmc_{patient}_Numerics.csv"))).unwrap();
    let reading = |(second, row): (usize, &str)| {
        let cells = Vec::from_iter(row.split(',').map(|cell| cell.trim().replace("NaN", "null")));
        let [_, hr, pulse, resp, spo2] = &cells[..] else { panic!("{row}") };
        format!(r#"{{"second":{second},"hr":{hr},"pulse":{pulse},"resp":{resp},"spo2":{spo2}}}"#)
    };
    table.lines().skip(1).filter(|row| !row.trim().is_empty()).enumerate().map(reading).collect()
}

/// Numbered readings of a little over `bytes` each, which do not compress to less than half.
pub fn noise(count: usize, bytes: usize) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut text = || (0..bytes).map(|_| random.alphanumeric()).collect::<String>();
    (0..count).map(|n| format!(r#"{{"n":{n},"noise":"{}"}}"#, text())).collect()
}
