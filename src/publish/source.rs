//! Reads the input in bounded memory. A file is checked whole and then sent; a pipe is sent as it arrives.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Seek, SeekFrom};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use hourglass_sensor_proxies::{DecodeError, DecodeOptions, Decoder, Format};

use super::batch::Batch;
use super::producer::Producer;
use crate::arguments::Input;
use crate::failure::Failure;
use crate::terminal::say;

/// The size of a pipe on Linux, and as much as a guess at the format looks at.
const CHUNK_BYTES: usize = 64 << 10;
/// Chunks read ahead while a batch is being accepted: about one more batch. Beyond that the writer waits.
const CHUNKS_AHEAD: usize = 16;
/// A shell writes even a short text line by line. Its first lines wait this long for the rest, so that the format
/// is guessed from all of it and a short bad input is refused whole.
const FIRST_WAIT: Duration = Duration::from_millis(100);
/// How often a silent pipe leaves time to see to the lease.
const SILENCE: Duration = Duration::from_millis(500);

pub(super) struct Source {
    pub input: Input,
    /// As the user gave it.
    pub format: Option<Format>,
    /// Empty unless the input is a table with no header.
    pub columns: Vec<String>,
    pub options: DecodeOptions,
}

impl Source {
    pub fn send_to(&self, producer: &mut Producer<'_>) -> Result<(), Failure> {
        let metadata = self.input.file.metadata().map_err(|error| self.input.unreadable(error))?;
        if metadata.is_file() { self.send_file(producer) } else { self.send_pipe(producer) }
    }

    fn send_file(&self, producer: &mut Producer<'_>) -> Result<(), Failure> {
        let mut file = &self.input.file;
        let unreadable = |error| self.input.unreadable(error);
        let start = file.stream_position().map_err(unreadable)?;
        let mut is_one_batch = true;
        let (checked, last) = self.decode(file, |_| {
            is_one_batch = false;
            Ok(())
        })?;
        // A file of one batch is not read again, which also suits the files of /sys that differ at each read.
        if is_one_batch {
            return producer.send(&last);
        }
        file.seek(SeekFrom::Start(start)).map_err(unreadable)?;
        // Whatever is appended meanwhile has not been checked.
        let (sent, last) = self.decode(file.take(checked), |batch| producer.send(batch))?;
        if sent < checked {
            return Err(Failure::other(format!("{} was cut short while it was being sent", self.input.name)));
        }
        producer.send(&last)
    }

    /// Hands over each full batch. Returns how many bytes there were, and the last batch.
    fn decode(
        &self,
        mut reader: impl Read,
        mut take: impl FnMut(&Batch) -> Result<(), Failure>,
    ) -> Result<(u64, Batch), Failure> {
        let (mut decoding, mut length) = (Decoding::new(self), 0);
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            let read = reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk);
            if read.map_err(|error| self.input.unreadable(error))? == 0 {
                return Ok((length, decoding.finish()?));
            }
            length += chunk.len() as u64;
            decoding.feed(&chunk)?;
            if decoding.batch.is_full() {
                take(&decoding.take_batch())?;
            }
        }
    }

    fn send_pipe(&self, producer: &mut Producer<'_>) -> Result<(), Failure> {
        if self.input.file.is_terminal() {
            say("reading items from the terminal; end with Ctrl-D");
        }
        let chunks = read_ahead(self.input.file.try_clone().map_err(|error| self.input.unreadable(error))?);
        let mut decoding = Decoding::new(self);
        let (mut send_after, mut wait) = (None, SILENCE);
        loop {
            match chunks.recv_timeout(wait) {
                Ok(chunk) => {
                    let now = Instant::now();
                    wait = send_after.get_or_insert(now + FIRST_WAIT).saturating_duration_since(now);
                    decoding.feed(&chunk.map_err(|error| self.input.unreadable(error))?)?;
                    if decoding.batch.is_full() {
                        producer.send(&decoding.take_batch())?;
                    }
                }
                Err(RecvTimeoutError::Timeout) => {
                    wait = SILENCE;
                    decoding.settle_for_a_line()?;
                    producer.send(&decoding.take_batch())?;
                }
                Err(RecvTimeoutError::Disconnected) => return producer.send(&decoding.finish()?),
            }
        }
    }
}

/// The channel closes at the end of the input.
fn read_ahead(mut file: File) -> Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::sync_channel(CHUNKS_AHEAD);
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let chunk = match file.read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                read => read.map(|length| buffer[..length].to_vec()),
            };
            if sender.send(chunk).is_err() {
                return;
            }
        }
    });
    receiver
}

/// One pass over the input.
struct Decoding<'a> {
    source: &'a Source,
    /// The first bytes, until there are enough to guess the format.
    head: Vec<u8>,
    decoder: Option<(Format, Decoder)>,
    batch: Batch,
}

impl<'a> Decoding<'a> {
    fn new(source: &'a Source) -> Self {
        Self { source, head: Vec::new(), decoder: None, batch: Batch::new() }
    }

    fn feed(&mut self, chunk: &[u8]) -> Result<(), Failure> {
        if let Some((format, decoder)) = &mut self.decoder {
            let fed = decoder.feed(chunk, &mut |reading| self.batch.push(reading));
            return fed.map_err(|error| refusal(self.source, *format, error));
        }
        self.head.extend_from_slice(chunk);
        if self.source.format.is_some() || self.head.len() >= CHUNK_BYTES {
            self.decoder = Some(self.start()?);
        }
        Ok(())
    }

    /// When a pipe falls silent, one whole line has to do for the guess.
    fn settle_for_a_line(&mut self) -> Result<(), Failure> {
        if self.decoder.is_none() && self.head.trim_ascii_start().iter().any(|byte| matches!(byte, b'\n' | b'\r')) {
            self.decoder = Some(self.start()?);
        }
        Ok(())
    }

    fn start(&mut self) -> Result<(Format, Decoder), Failure> {
        let Source { input, format, columns, options } = self.source;
        let format = format.map_or_else(|| Format::guess(Some(&input.name), &self.head), Ok);
        let format = format.map_err(|error| input.refusal(error))?;
        let mut decoder = match columns.is_empty() {
            true => Decoder::new(format, options.clone()),
            false => Decoder::with_columns(columns, options.clone()),
        };
        let fed = decoder.feed(&self.head, &mut |reading| self.batch.push(reading));
        fed.map_err(|error| refusal(self.source, format, error))?;
        Ok((format, decoder))
    }

    fn take_batch(&mut self) -> Batch {
        std::mem::replace(&mut self.batch, Batch::new())
    }

    fn finish(mut self) -> Result<Batch, Failure> {
        let (format, decoder) = match self.decoder.take() {
            Some(started) => started,
            None => self.start()?,
        };
        decoder.finish(&mut |reading| self.batch.push(reading)).map_err(|error| refusal(self.source, format, error))?;
        Ok(self.batch)
    }
}

fn refusal(source: &Source, format: Format, error: DecodeError) -> Failure {
    let failure = source.input.refusal(&error);
    if source.format.is_some() || error.is_too_large() {
        return failure;
    }
    failure.with_note(format!("It was read as {format}; if it is something else, say so with --format."))
}
