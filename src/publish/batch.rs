//! Decoded items on their way to the node, in a form that can be cut between any two of them.

use std::ops::Range;

use hourglass_formats::{Format, Reading, Spelling};
use hourglass_model::Timestamp;

/// Enough that the cost of a request and its sync vanishes.
const FULL_BYTES: usize = 1 << 20;

pub(super) struct Batch {
    /// Of the input.
    format: Format,
    /// The node reads each item's time again, and must read it alike.
    pub spelling: Spelling,
    /// Each payload, and a line break.
    bytes: Vec<u8>,
    items: Vec<Entry>,
}

struct Entry {
    start: usize,
    /// Of the input.
    line: u64,
    time: Timestamp,
}

impl Batch {
    pub fn new(format: Format, spelling: Spelling) -> Self {
        Self { format, spelling, bytes: Vec::new(), items: Vec::new() }
    }

    pub fn push(&mut self, reading: Reading<'_>) {
        self.items.push(Entry { start: self.bytes.len(), line: reading.line, time: reading.time.unwrap_or_default() });
        self.bytes.extend_from_slice(reading.payload);
        self.bytes.push(b'\n');
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= FULL_BYTES
    }

    pub fn media_type(&self) -> &'static str {
        match self.format {
            Format::Xml | Format::Lines => self.format.content_type(),
            _ => Format::JsonLines.content_type(),
        }
    }

    /// Where the format itself has each item's time.
    pub fn time_field(&self) -> Option<&'static str> {
        self.format.time_field()
    }

    /// The parameters of a request.
    pub fn query(&self) -> Vec<(&'static str, String)> {
        let dates = self.spelling.dates.map(|dates| ("dates", dates.to_string()));
        let offset = self.spelling.utc_offset.map(|offset| ("utc-offset", offset.to_string()));
        dates.into_iter().chain(offset).filter(|_| self.time_field().is_none()).collect()
    }

    /// The Unix epoch, if the items have no time.
    pub fn time(&self, item: usize) -> Timestamp {
        self.items[item].time
    }

    /// The line of the input on which an item starts.
    pub fn line(&self, item: usize) -> u64 {
        self.items[item].line
    }

    /// A request body that holds some of the items.
    pub fn body(&self, items: Range<usize>) -> Vec<u8> {
        let start = |item: usize| self.items.get(item).map_or(self.bytes.len(), |entry| entry.start);
        // The node skips empty lines. After these, it cannot take the start of an item for a byte order mark.
        [b"\n\n", &self.bytes[start(items.start)..start(items.end)]].concat()
    }
}

#[cfg(test)]
mod tests {
    use hourglass_formats::{DecodeOptions, Decoder};
    use hourglass_model::PayloadKind;

    use super::*;

    #[test]
    fn the_node_reads_the_same_items_wherever_a_batch_is_cut() {
        let texts: [&[u8]; 3] = [b"a\0b", "\u{feff}mark".as_bytes(), b"  spaced "];
        let mut batch = Batch::new(Format::Lines, Spelling::default());
        for payload in texts {
            batch.push(Reading { kind: PayloadKind::Text, payload, time: None, line: 1 });
        }
        for cut in 0..=texts.len() {
            let mut read = Vec::new();
            for body in [batch.body(0..cut), batch.body(cut..texts.len())] {
                let format = Format::from_content_type(batch.media_type()).unwrap();
                let mut decoder = Decoder::new(format, DecodeOptions::default());
                decoder.feed(&body, &mut |reading| read.push(reading.payload.to_vec())).unwrap();
            }
            assert_eq!(read, texts);
        }
    }
}
