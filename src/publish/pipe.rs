//! A pipe is sent as it arrives.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use hourglass_connector::unreported::Unreported;
use hourglass_formats::{DecodeError, Decoder, Format};

use super::batch::Batch;
use super::pace::Pacer;
use super::producer::Producer;
use super::source::{CHUNK_BYTES, MAY_BE_HEADER, Source, has_whole_line, now};
use crate::failure::Failure;
use crate::terminal::say;

/// Chunks read ahead while a batch is being accepted: about one more batch. Beyond that the writer waits.
const CHUNKS_AHEAD: usize = 16;
/// A shell writes even a short text line by line. Its first lines wait this long for the rest, so that the format
/// is guessed from all of it and a short bad input is refused whole.
const FIRST_WAIT: Duration = Duration::from_millis(100);
/// How often a silent pipe leaves time to see to the lease.
const SILENCE: Duration = Duration::from_millis(500);

/// What a pipe has given cannot be read again, so the node is told when one is abandoned midway.
pub(super) fn send(source: &Source, file: File, producer: &mut Producer<'_>) -> Result<(), Failure> {
    send_all(source, file, producer).inspect_err(|failure| {
        let mut unreported = Unreported::default();
        unreported.add("gave up on its pipe", None, failure.to_string());
        if let Some(report) = unreported.oldest().filter(|_| producer.has_begun()) {
            // The failure itself is what the user must hear of.
            let _ = producer.report(&report);
        }
    })
}

fn send_all(source: &Source, file: File, producer: &mut Producer<'_>) -> Result<(), Failure> {
    if file.is_terminal() {
        say("reading items from the terminal; end with Ctrl-D");
    }
    let (chunks, mut pacer) = (read_ahead(file), Pacer::new(source.pace));
    // The first bytes wait in `head` until there are enough to guess the format.
    let (mut head, mut decoding) = (Vec::new(), None::<Decoding<'_>>);
    let (mut send_after, mut wait, mut has_told_of_wait) = (None, SILENCE, false);
    loop {
        let is_silent = match chunks.recv_timeout(wait) {
            Ok(chunk) => {
                let (chunk, now) = (chunk.map_err(|error| source.unreadable(error))?, Instant::now());
                wait = send_after.get_or_insert(now + FIRST_WAIT).saturating_duration_since(now);
                match &mut decoding {
                    Some(decoding) => {
                        if let Err(fault) = decoding.feed(&chunk) {
                            // A stream that is under way keeps the good lines that came with the bad one.
                            if producer.has_begun() {
                                pacer.send(&decoding.take_batch(), producer)?;
                            }
                            return Err(fault);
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
                let decoding = decoding.map_or_else(|| Decoding::start(source, &head), Ok)?;
                return pacer.send(&decoding.finish()?, producer);
            }
        };
        // When a pipe falls silent, one whole line has to do for the guess.
        match &mut decoding {
            None if !is_silent && source.format.is_none() && head.len() < CHUNK_BYTES => {}
            None if source.can_tell_format(&head) => decoding = Some(Decoding::start(source, &head)?),
            None if has_whole_line(&head) && !std::mem::replace(&mut has_told_of_wait, true) => say(MAY_BE_HEADER),
            Some(decoding) if is_silent => decoding.pause()?,
            _ => {}
        }
        match &mut decoding {
            Some(decoding) if is_silent || decoding.batch.is_full() => pacer.send(&decoding.take_batch(), producer)?,
            None if is_silent => producer.keep_alive()?,
            _ => {}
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

struct Decoding<'a> {
    source: &'a Source,
    format: Format,
    decoder: Decoder,
    batch: Batch,
    told: Vec<String>,
}

impl<'a> Decoding<'a> {
    fn start(source: &'a Source, head: &[u8]) -> Result<Self, Failure> {
        let format = source.format_of(head)?;
        source.tell_of_guess(format, head);
        let batch = Batch::new(format, source.options.spelling);
        let mut decoding = Self { source, format, decoder: source.decoder(format), batch, told: Vec::new() };
        decoding.feed(head)?;
        Ok(decoding)
    }

    fn feed(&mut self, chunk: &[u8]) -> Result<(), Failure> {
        self.decoder.set_now(now());
        let fed = self.decoder.feed(chunk, &mut |reading| self.batch.push(reading));
        self.note(fed)
    }

    fn pause(&mut self) -> Result<(), Failure> {
        let paused = self.decoder.pause(false, &mut |found| found.into_iter().for_each(|it| self.batch.push(it)));
        self.note(paused)
    }

    fn note(&mut self, outcome: Result<(), DecodeError>) -> Result<(), Failure> {
        self.batch.spelling = self.decoder.spelling();
        self.source.tell(self.decoder.remarks(), &mut self.told);
        outcome.map_err(|error| self.source.refusal(self.format, &error))
    }

    fn take_batch(&mut self) -> Batch {
        std::mem::replace(&mut self.batch, Batch::new(self.format, self.decoder.spelling()))
    }

    fn finish(mut self) -> Result<Batch, Failure> {
        let finished = self.decoder.finish(&mut |reading| self.batch.push(reading));
        finished.map(|()| self.batch).map_err(|error| self.source.refusal(self.format, &error))
    }
}
