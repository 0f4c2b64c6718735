//! A regular file is checked whole, and then read again and sent. Neither pass holds more than a few batches.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use hourglass_connector::{Batch, Failure, Limits, Producer, Progress};
use hourglass_formats::{Format, Reading, Survey};
use hourglass_model::format_size;

use super::pace::Pacer;
use super::spec::{CHUNK_BYTES, InputSpec};

/// A file of up to this size is read only once, which also suits the files of /sys that differ at each read.
const HEAD_BYTES: u64 = 1 << 20;

/// A file in which every item has been decoded without an error.
pub(super) struct CheckedFile {
    spec: InputSpec,
    format: Format,
    contents: Contents,
    items: u64,
}

/// What a file held when it was opened. Whatever is appended later is left, since it would not have been checked.
struct Contents {
    head: Vec<u8>,
    file: File,
    /// The offset of the end of `head`. It differs from the length if stdin is a file that has been partly read.
    rest_start: u64,
    rest_bytes: u64,
}

impl CheckedFile {
    pub fn check(mut spec: InputSpec, file: File, limits: Option<Limits>) -> Result<CheckedFile, Failure> {
        let contents = Contents::open(file).map_err(|error| spec.unreadable(error))?;
        let format = spec.format_of(&contents.head)?;
        spec.report_guess(format, &contents.head);

        spec.reporter.progress(Progress::Checking { bytes: contents.head.len() as u64 + contents.rest_bytes });
        let mut survey = Survey::new(spec.decoder(format));
        contents.read_chunks(&spec, |chunk| {
            spec.reporter.progress(Progress::Advanced(chunk.len()));
            survey.feed(chunk).map_err(|error| spec.refusal(format, &error))
        })?;
        spec.options.spelling = survey.finish().map_err(|error| spec.refusal(format, &error))?;
        spec.report_remarks(survey.remarks(), &mut Vec::new());

        // A table is far larger as items than it is as a file, so this may well come as a surprise.
        let tally = survey.tally();
        if let Some(limits) = limits.filter(|limits| tally.payload_bytes > limits.buffer_bytes) {
            spec.reporter.warn(format!(
                "the items come to {}, and the node's --buffer-limit is {}; it will be full unless a circuit takes them \
                 as they come",
                format_size(tally.payload_bytes),
                format_size(limits.buffer_bytes)
            ));
        }
        Ok(CheckedFile { spec, format, contents, items: tally.items })
    }

    pub fn send(&self, producer: &mut Producer) -> Result<(), Failure> {
        self.spec.reporter.progress(Progress::Sending { items: self.items });
        // The next batch is decoded while the node syncs the last.
        thread::scope(|scope| {
            let (sender, batches) = mpsc::sync_channel(1);
            let decoding = scope.spawn(|| self.decode(sender));
            let mut pacer = Pacer::new(self.spec.pace);
            for batch in batches {
                pacer.send(&batch, producer)?;
            }
            decoding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// The last batch may be empty.
    fn decode(&self, batches: SyncSender<Batch>) -> Result<(), Failure> {
        let CheckedFile { spec, format, contents, .. } = self;
        let new_batch = || Batch::new(*format, spec.options.spelling);
        let changed = |error| spec.refusal(*format, &error).with_note("It has changed since it was checked.");
        let mut decoder = spec.decoder(*format);
        let mut batch = new_batch();
        let is_wanted = Cell::new(true);
        let mut keep = |reading: Reading<'_>| {
            batch.push(reading);
            if batch.is_full() {
                let full = std::mem::replace(&mut batch, new_batch());
                is_wanted.set(batches.send(full).is_ok());
            }
        };
        contents.read_chunks(spec, |chunk| match is_wanted.get() {
            true => decoder.feed(chunk, &mut keep).map_err(changed),
            // The sending thread has failed, and its error is the one that is reported.
            false => Err(Failure::other("sending has failed")),
        })?;
        decoder.finish(&mut keep).map_err(changed)?;
        batches.send(batch).map_err(Failure::other)
    }
}

impl Contents {
    fn open(mut file: File) -> std::io::Result<Contents> {
        let mut head = Vec::new();
        (&file).take(HEAD_BYTES).read_to_end(&mut head)?;
        let rest_start = file.stream_position()?;
        let is_whole = (head.len() as u64) < HEAD_BYTES;
        let rest_bytes = if is_whole { 0 } else { file.metadata()?.len().saturating_sub(rest_start) };
        Ok(Contents { head, file, rest_start, rest_bytes })
    }

    fn read_chunks(&self, spec: &InputSpec, mut take: impl FnMut(&[u8]) -> Result<(), Failure>) -> Result<(), Failure> {
        self.head.chunks(CHUNK_BYTES).try_for_each(&mut take)?;
        (&self.file).seek(SeekFrom::Start(self.rest_start)).map_err(|error| spec.unreadable(error))?;
        let mut rest = (&self.file).take(self.rest_bytes);
        let mut chunk = vec![0; CHUNK_BYTES];
        while rest.limit() > 0 {
            match rest.read(&mut chunk).map_err(|error| spec.unreadable(error))? {
                0 => return Err(Failure::other(format!("{} was cut short while it was being read", spec.name))),
                length => take(&chunk[..length])?,
            }
        }
        Ok(())
    }
}
