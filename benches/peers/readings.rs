//! Real TelosB readings as JSON, each with a number of its own in front.

use std::sync::LazyLock;

use crate::Outcome;

/// What follows the number.
static TAILS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut lines = include_str!("telosb.csv").lines();
    let names: Vec<&str> = lines.next().unwrap_or_default().split(',').map(|name| name.trim_matches('"')).collect();
    let field = |(name, cell)| format!(",\"{name}\":{cell}");
    lines.map(|line| names.iter().zip(line.split(',')).map(field).collect::<String>() + "}").collect()
});

/// Keeps its buffer, since the clients share two cores with what they measure.
#[derive(Default)]
pub struct Readings(Vec<u8>);

impl Readings {
    pub fn get(&mut self, number: u64) -> &[u8] {
        self.0.clear();
        self.0.extend_from_slice(b"{\"seq\":");
        self.0.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        self.0.extend_from_slice(TAILS[number as usize % TAILS.len()].as_bytes());
        &self.0
    }

    pub fn check(&mut self, number: u64, payload: &[u8]) -> Outcome<()> {
        if payload == self.get(number) {
            return Ok(());
        }
        Err(format!("reading {number} was due, and this came: {}", String::from_utf8_lossy(payload)).into())
    }
}
