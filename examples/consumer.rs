//! Prints the readings on the topic `vitals`, and notices to stderr. Run again, it goes on where it left off.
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

    // At first this is the last acknowledgement. After a break it is the last line used, so that none comes twice.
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
                // Only now may the node forget them. A crash just before this repeats lines, and never loses one.
                io::stdout().flush()?;
                until_answered(|| client.ack("ward", &position))?;
            }
        }
    }
}

/// Repeats a request for as long as the node is away or full.
fn until_answered<T>(request: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    loop {
        match request() {
            Err(error) if error.is_transient() || error.status() == Some(507) => eprintln!("trying again: {error}"),
            answer => return answer,
        }
        thread::sleep(Duration::from_millis(250));
    }
}
