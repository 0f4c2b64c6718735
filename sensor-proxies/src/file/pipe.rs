//! A pipe is sent as it arrives.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use hourglass_connector::unreported::Unreported;
use hourglass_connector::{Batch, Failure, Producer};
use hourglass_formats::{DecodeError, Decoder, Format, Gunzip, is_gzip};

use super::pace::Pacer;
use crate::file::spec::{CHUNK_BYTES, InputSpec, MAY_BE_HEADER, has_whole_line, now};

/// Chunks read ahead while a batch is being accepted: about one more batch. Beyond that the writer waits.
const CHUNKS_AHEAD: usize = 16;
/// A shell writes even a short text line by line. Its first lines wait this long for the rest, so that the format
/// is guessed from all of it and a short bad input is refused whole.
const FIRST_WAIT: Duration = Duration::from_millis(100);
/// How often a silent pipe is interrupted to renew the lease.
const SILENCE: Duration = Duration::from_millis(500);

/// What a pipe has given cannot be read again, so the node is told when one is abandoned midway.
pub(super) fn send(spec: &InputSpec, file: File, producer: &mut Producer) -> Result<(), Failure> {
    send_all(spec, file, producer).inspect_err(|failure| {
        let mut unreported = Unreported::default();
        unreported.add("gave up on its pipe", None, failure.to_string());
        if let Some(report) = unreported.oldest().filter(|_| producer.is_announced()) {
            // An error here is ignored, since the user needs to see the original failure.
            let _ = producer.report(report);
        }
    })
}

fn send_all(spec: &InputSpec, file: File, producer: &mut Producer) -> Result<(), Failure> {
    if file.is_terminal() {
        spec.reporter.info("reading items from the terminal; end with Ctrl-D");
    }
    let chunks = read_ahead(file, spec.format != Some(Format::Bytes));
    let mut pacer = Pacer::new(spec.pace);
    // The first bytes wait in `head` until there are enough to guess the format.
    let mut head = Vec::new();
    let mut decoding = None::<Decoding<'_>>;
    let mut send_after = None;
    let mut wait = SILENCE;
    let mut has_reported_wait = false;
    loop {
        let is_silent = match chunks.recv_timeout(wait) {
            Ok(chunk) => {
                let chunk = chunk.map_err(|error| spec.unreadable(error))?;
                let now = Instant::now();
                wait = send_after.get_or_insert(now + FIRST_WAIT).saturating_duration_since(now);
                match &mut decoding {
                    Some(decoding) => {
                        if let Err(error) = decoding.feed(&chunk) {
                            // A stream that is under way keeps the good lines that came with the bad one.
                            if producer.is_announced() {
                                decoding.send(&mut pacer, producer)?;
                            }
                            return Err(error);
                        }
                    }
                    None => head.extend(chunk),
                }
                false
            }
            Err(RecvTimeoutError::Timeout) => {
                wait = SILENCE;
                true
            }
            Err(RecvTimeoutError::Disconnected) => {
                let mut decoding = decoding.map_or_else(|| Decoding::start(spec, &head), Ok)?;
                decoding.finish()?;
                return decoding.send(&mut pacer, producer);
            }
        };
        // When a pipe falls silent, one whole line has to do for the guess.
        match &mut decoding {
            None if !is_silent && spec.format.is_none() && head.len() < CHUNK_BYTES => {}
            None if spec.can_guess_format(&head) => decoding = Some(Decoding::start(spec, &head)?),
            None if has_whole_line(&head) && !has_reported_wait => {
                has_reported_wait = true;
                spec.reporter.info(MAY_BE_HEADER);
            }
            Some(decoding) if is_silent => decoding.pause()?,
            _ => {}
        }
        match &mut decoding {
            Some(decoding) if is_silent || decoding.batch.is_full() => decoding.send(&mut pacer, producer)?,
            None if is_silent => producer.keep_alive()?,
            _ => {}
        }
    }
}

/// The channel closes at the end of the input.
fn read_ahead(file: File, unpacks: bool) -> Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::sync_channel(CHUNKS_AHEAD);
    thread::spawn(move || {
        let mut file = BufReader::with_capacity(CHUNK_BYTES, file);
        let mut file: Box<dyn Read> = match file.fill_buf() {
            // At a terminal, another read would wait for a second Ctrl-D.
            Ok([]) => return,
            Ok(start) if unpacks && is_gzip(start) => Box::new(Gunzip::new(file)),
            _ => Box::new(file),
        };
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

struct Decoding<'a> {
    spec: &'a InputSpec,
    format: Format,
    decoder: Decoder,
    batch: Batch,
    reported: Vec<String>,
    reported_zero_runs: u64,
}

impl<'a> Decoding<'a> {
    fn start(spec: &'a InputSpec, head: &[u8]) -> Result<Self, Failure> {
        let format = spec.format_of(head)?;
        spec.report_guess(format, head);
        let batch = Batch::new(format);
        let mut decoding =
            Self { spec, format, decoder: spec.decoder(format), batch, reported: Vec::new(), reported_zero_runs: 0 };
        decoding.feed(head)?;
        Ok(decoding)
    }

    fn feed(&mut self, chunk: &[u8]) -> Result<(), Failure> {
        self.decoder.set_now(now());
        let fed = self.decoder.feed(chunk, &mut |reading| self.batch.push(reading));
        self.note(fed)
    }

    fn pause(&mut self) -> Result<(), Failure> {
        let paused = self.decoder.pause(false, &mut |found| {
            if let Ok(reading) = found {
                self.batch.push(reading);
            }
        });
        self.note(paused)
    }

    fn note(&mut self, outcome: Result<(), DecodeError>) -> Result<(), Failure> {
        self.spec.report_remarks(self.decoder.remarks(), &mut self.reported);
        outcome.map_err(|error| self.spec.refusal(self.format, &error))
    }

    fn send(&mut self, pacer: &mut Pacer, producer: &mut Producer) -> Result<(), Failure> {
        self.spec.report_zero_runs(self.decoder.zero_runs(), &mut self.reported_zero_runs, producer);
        pacer.send(&self.batch.take(&self.decoder), producer)
    }

    fn finish(&mut self) -> Result<(), Failure> {
        let finished = self.decoder.finish(&mut |reading| self.batch.push(reading));
        self.note(finished)
    }
}
