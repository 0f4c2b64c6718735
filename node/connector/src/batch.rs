//! A batch of decoded items for the node, which can be split between any two items.

use std::ops::Range;

use hourglass_formats::{Format, Reading, Spelling};
use hourglass_model::items::{Items, ItemsBuilder};
use hourglass_model::{PayloadKind, Timestamp};

/// A batch of this size makes the cost of a request and its sync negligible.
const FULL_BYTES: usize = 1 << 20;

pub struct Batch {
    /// The format of the input.
    format: Format,
    /// A remote node parses each item's time again, and needs this to get the same result.
    pub spelling: Spelling,
    /// Each payload, and a line break.
    bytes: Vec<u8>,
    items: Vec<Entry>,
}

struct Entry {
    start: usize,
    /// The line of the input on which the item starts.
    line: u64,
    kind: PayloadKind,
    time: Option<Timestamp>,
}

impl Batch {
    pub fn new(format: Format, spelling: Spelling) -> Self {
        Self { format, spelling, bytes: Vec::new(), items: Vec::new() }
    }

    pub fn push(&mut self, reading: Reading<'_>) {
        self.items.push(Entry { start: self.bytes.len(), line: reading.line, kind: reading.kind, time: reading.time });
        self.bytes.extend_from_slice(reading.payload);
        self.bytes.push(b'\n');
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= FULL_BYTES
    }

    pub(crate) fn media_type(&self) -> &'static str {
        match self.format {
            Format::Xml | Format::Lines => self.format.content_type(),
            _ => Format::JsonLines.content_type(),
        }
    }

    /// The field that holds each item's time, if the format defines one.
    pub fn time_field(&self) -> Option<&'static str> {
        self.format.time_field()
    }

    /// The query parameters of an HTTP request for these items.
    pub(crate) fn query(&self) -> Vec<(&'static str, String)> {
        let dates = self.spelling.dates.map(|dates| ("dates", dates.to_string()));
        let offset = self.spelling.utc_offset.map(|offset| ("utc-offset", offset.to_string()));
        dates.into_iter().chain(offset).filter(|_| self.time_field().is_none()).collect()
    }

    /// The Unix epoch, if the items have no time.
    pub fn time(&self, item: usize) -> Timestamp {
        self.items[item].time.unwrap_or_default()
    }

    /// The line of the input on which an item starts.
    pub fn line(&self, item: usize) -> u64 {
        self.items[item].line
    }

    /// An HTTP body that holds some of the items.
    pub(crate) fn body(&self, items: Range<usize>) -> Vec<u8> {
        // The node skips empty lines. The first two keep it from taking the start of an item for a byte order mark.
        [b"\n\n", &self.bytes[self.start(items.start)..self.start(items.end)]].concat()
    }

    /// Some of the items, in the form that the provider stores.
    pub(crate) fn packed(&self, items: Range<usize>) -> Vec<Items> {
        let mut packed = ItemsBuilder::default();
        for item in items {
            let Entry { start, kind, time, .. } = self.items[item];
            packed.push(kind, time, &self.bytes[start..self.start(item + 1) - 1]);
        }
        packed.finish()
    }

    fn start(&self, item: usize) -> usize {
        self.items.get(item).map_or(self.bytes.len(), |entry| entry.start)
    }
}

#[cfg(test)]
mod tests {
    use hourglass_formats::{DecodeOptions, Decoder};

    use super::*;

    #[test]
    fn the_node_reads_the_same_items_wherever_a_batch_is_cut() {
        let texts: [&[u8]; 3] = [b"closed\0", "\u{feff}mark".as_bytes(), b"  spaced "];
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
