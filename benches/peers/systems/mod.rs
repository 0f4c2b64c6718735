//! The systems under test, and clients that speak their protocols. The clients are equally bare, so that none of the
//! difference is a library's.

pub mod hourglass;
mod http;
pub mod mosquitto;
mod mqtt;
pub mod nats;
mod wire;

use std::ops::Range;
use std::path::Path;
use std::process::Command;

pub use self::http::Http;
use crate::Outcome;
use crate::network::Network;
use crate::process::{Server, find_program};

/// Readings that a producer may have sent and not had acknowledged.
pub const IN_FLIGHT: u64 = 1000;

/// A started system, with a producer on its edge and a consumer on its core.
pub struct Running {
    pub producer: Box<dyn Producer>,
    pub consumer: Box<dyn Consumer>,
    pub edge: Server,
    pub core: Server,
    pub network: Network,
    pub files: tempfile::TempDir,
    /// The next reading's number.
    pub next: u64,
}

pub trait Producer: Send {
    /// Returns once all are acknowledged.
    fn publish(&mut self, numbers: Range<u64>) -> Outcome<()>;
}

pub trait Consumer: Send {
    /// Fails unless exactly these come next, byte for byte.
    fn expect(&mut self, numbers: Range<u64>) -> Outcome<()>;
}

impl Running {
    /// Gives the numbers of so many more readings.
    pub fn take(&mut self, count: u64) -> Range<u64> {
        self.next += count;
        self.next - count..self.next
    }

    /// Publishes and consumes at the same time.
    pub fn carry(&mut self, count: u64) -> Outcome<()> {
        let numbers = self.take(count);
        let (producer, consumer) = (&mut self.producer, &mut self.consumer);
        std::thread::scope(|scope| {
            let consuming = scope.spawn(|| consumer.expect(numbers.clone()));
            producer.publish(numbers.clone())?;
            consuming.join().map_err(|_| "the consumer panicked")?
        })
    }

    pub fn processor_time(&self) -> Outcome<f64> {
        Ok(self.edge.processor_time()? + self.core.processor_time()?)
    }
}

pub fn versions() -> Outcome<Vec<String>> {
    let first_line = |program: &Path, flag| -> Outcome<String> {
        let output = Command::new(program).arg(flag).output().map_err(|error| format!("{program:?}: {error}"))?;
        Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
    };
    Ok(vec![
        first_line(Path::new(hourglass::PROGRAM), "--version")?,
        first_line(&nats::program()?, "--version")?,
        first_line(&mosquitto::program()?, "-h")?,
    ])
}

fn peer(name: &str, variable: &str, advice: &str) -> Outcome<std::path::PathBuf> {
    find_program(name, variable)
        .ok_or_else(|| format!("`{name}` is not on the PATH. {advice}, and put it there or in {variable}").into())
}
