//! A batch of decoded items for the node, which can be split between any two items.

use std::ops::Range;

use hourglass_formats::{Dates, Decoder, Format, Reading, Spelling, Units};
use hourglass_model::items::{Items, ItemsBuilder};
use hourglass_model::{PayloadKind, Timestamp};

use crate::timed::{self, When};

/// A batch of this size makes the cost of a request and its sync negligible.
const FULL_BYTES: usize = 1 << 20;

pub struct Batch {
    /// The format of the input.
    format: Format,
    /// A remote node parses each item's time again, and needs this to get the same result.
    spelling: Spelling,
    /// Set if the node could not find the times from the payloads alone.
    sends_times: bool,
    units: Units,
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
    pub fn new(format: Format) -> Self {
        let (spelling, units, bytes, items) = Default::default();
        Self { format, spelling, sends_times: false, units, bytes, items }
    }

    /// Takes the items so far, with what their decoder has learned about the input.
    pub fn take(&mut self, decoder: &Decoder) -> Batch {
        let taken = std::mem::replace(self, Batch::new(self.format));
        let sends_times = decoder.needs_input_for_times() && self.format != Format::Xml;
        Batch { spelling: decoder.spelling(), sends_times, units: decoder.units(), ..taken }
    }

    pub(crate) fn units(&self) -> &Units {
        &self.units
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
            _ if self.sends_times => timed::MEDIA_TYPE,
            Format::Xml | Format::Lines | Format::Bytes => self.format.content_type(),
            _ => Format::JsonLines.content_type(),
        }
    }

    /// The field that holds each item's time, if the format defines one.
    pub fn time_field(&self) -> Option<&'static str> {
        self.format.time_field()
    }

    /// The query parameters of an HTTP request for these items.
    pub(crate) fn query(&self) -> Vec<(&'static str, String)> {
        if self.sends_times {
            return Vec::new();
        }
        // SenML's times are Unix time, however unlikely the year.
        if self.time_field().is_some() {
            return vec![("dates", Dates::Unix.to_string())];
        }
        let dates = self.spelling.dates.map(|dates| ("dates", dates.to_string()));
        let offset = self.spelling.utc_offset.map(|offset| ("utc-offset", offset.to_string()));
        dates.into_iter().chain(offset).collect()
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
        if self.format == Format::Bytes {
            return self.payload(items.start).to_vec();
        }
        if self.sends_times {
            let mut body = Vec::new();
            for item in items {
                let json = str::from_utf8(self.payload(item)).expect("JSON is UTF-8");
                timed::write_line(&mut body, self.items[item].time.map_or(When::Accepted, When::Time), json);
            }
            return body;
        }
        // The node skips empty lines. The first two keep it from taking the start of an item for a byte order mark.
        [b"\n\n", &self.bytes[self.start(items.start)..self.start(items.end)]].concat()
    }

    /// Some of the items, in the form that the provider stores.
    pub(crate) fn packed(&self, items: Range<usize>) -> Vec<Items> {
        let mut packed = ItemsBuilder::default();
        for item in items {
            packed.push(self.items[item].kind, self.items[item].time, self.payload(item));
        }
        packed.finish()
    }

    fn payload(&self, item: usize) -> &[u8] {
        &self.bytes[self.start(item)..self.start(item + 1) - 1]
    }

    fn start(&self, item: usize) -> usize {
        self.items.get(item).map_or(self.bytes.len(), |entry| entry.start)
    }
}

#[cfg(test)]
mod tests {
    use hourglass_formats::DecodeOptions;

    use super::*;

    #[test]
    fn the_node_reads_the_same_items_wherever_a_batch_is_cut() {
        let texts: [&[u8]; 3] = [b"closed\0", "\u{feff}mark".as_bytes(), b"  spaced "];
        let mut batch = Batch::new(Format::Lines);
        for payload in texts {
            batch.push(Reading::new(PayloadKind::Text, payload, None, 1));
        }
        for cut in 0..=texts.len() {
            let mut read = Vec::new();
            for body in [batch.body(0..cut), batch.body(cut..texts.len())] {
                let format = Format::from_content_type(batch.media_type());
                let mut decoder = Decoder::new(format, DecodeOptions::default());
                decoder.feed(&body, &mut |reading| read.push(reading.payload.to_vec())).unwrap();
            }
            assert_eq!(read, texts);
        }
    }
}
