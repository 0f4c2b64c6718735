//! Prints the readings on the topic `vitals`, and notices to stderr. A new run resumes where the last one stopped.
//!
//! ```sh
//! cargo run --example consumer
//! ```

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use hourglass_client::{Client, Error, Line, Position};

const HCDL: &str = r#"<circuit from="start"><consumer><producer topic="vitals" wait="true"/></consumer></circuit>"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::from_env()?;
    until_answered(|| client.put_circuit("ward", HCDL))?;

    // The default starts after the last acknowledged line. A reconnection starts after the last printed line, so that
    // no line is printed twice.
    let mut position = Position::default();
    loop {
        let mut lines = until_answered(|| client.items("ward", &position))?;
        while let Some(line) = lines.next() {
            match line {
                Ok(item @ Line::Item(_)) => writeln!(io::stdout(), "{}", item.raw())?,
                Ok(notice) => writeln!(io::stderr(), "{}", notice.raw())?,
                Err(error) if error.is_transient() => break,
                Err(error) => return Err(error.into()),
            }
            position = lines.reached().clone();
            if !lines.has_buffered() {
                // Acknowledge after printing, so that a crash can repeat lines but cannot lose any.
                io::stdout().flush()?;
                until_answered(|| client.ack("ward", &position))?;
            }
        }
    }
}

/// Repeats a request for as long as the node is down or full.
fn until_answered<T>(request: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    loop {
        match request() {
            Err(error) if error.is_transient() || error.status() == Some(507) => eprintln!("trying again: {error}"),
            answer => return answer,
        }
        thread::sleep(Duration::from_millis(250));
    }
}
