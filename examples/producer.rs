//! Publishes each line of JSON on stdin to the topic `vitals`, once, even if the node restarts or an answer is lost.
//!
//! ```sh
//! cargo run --example producer < examples/vitals.jsonl
//! ```

use std::time::{Duration, UNIX_EPOCH};
use std::{io, process, thread};

use hourglass_client::{Announcement, Client, Error};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::from_env()?;
    until_answered(|| client.announce("oximeter", &Announcement::new("vitals")))?;

    // Each reading of each run has its own key. Retries reuse the key, so the node accepts the reading once.
    let run = format!("{}.{}", UNIX_EPOCH.elapsed()?.as_nanos(), process::id());
    for (number, reading) in (1_u64..).zip(io::stdin().lines()) {
        let (key, reading) = (format!("{run}-{number}"), reading?);
        if !reading.trim().is_empty() {
            let (query, body) = ([("numbered", "true")], reading.as_bytes());
            until_answered(|| client.post_items_with("oximeter", "application/x-ndjson", &query, body, Some(&key)))?;
        }
    }
    Ok(())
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
