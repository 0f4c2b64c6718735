//! A first pass over input that can be read twice. It finds every error, and lets later rows resolve what earlier rows
//! leave ambiguous: `03/04/2026` is the 3rd of April in a file that goes on to `13/04/2026`.

use crate::{DecodeError, Decoder, Reading, Spelling};

/// Call `feed` with each chunk, then `finish`. Decode the input afterwards with the spelling that this gives.
pub struct Survey {
    decoder: Decoder,
    tally: Tally,
}

/// What a survey has seen.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub items: u64,
    pub payload_bytes: u64,
}

impl Survey {
    /// The decoder must not have been fed yet.
    pub fn new(mut decoder: Decoder) -> Self {
        decoder.conventions.times.defers_ambiguity = true;
        decoder.conventions.marks.defers_ambiguity = true;
        Self { decoder, tally: Tally::default() }
    }

    pub fn feed(&mut self, chunk: &[u8]) -> Result<(), DecodeError> {
        self.decoder.feed(chunk, &mut |reading| self.tally.add(reading))
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    pub fn finish(&mut self) -> Result<Spelling, DecodeError> {
        self.decoder.end(false, &mut |found| found.into_iter().for_each(|reading| self.tally.add(reading)))?;
        self.so_far()
    }

    /// Like `finish`, for input that has not ended yet.
    pub fn so_far(&self) -> Result<Spelling, DecodeError> {
        self.decoder.unresolved().map_or_else(|| Ok(self.decoder.spelling()), Err)
    }
}

impl Tally {
    fn add(&mut self, reading: Reading<'_>) {
        self.items += 1;
        self.payload_bytes += reading.payload.len() as u64;
    }
}
