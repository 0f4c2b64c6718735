//! A regular file is checked whole, and then read again and sent. Neither pass holds more than a few batches.

use std::fs::File;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use hourglass_connector::{Batch, Failure, Limits, Producer, Progress};
use hourglass_formats::{Format, Survey, ZeroRuns};
use hourglass_model::{excerpt, format_size};

use super::contents::Contents;
use super::pace::Pacer;
use super::spec::InputSpec;

/// A file in which every item has been decoded without an error.
pub(super) struct CheckedFile {
    spec: InputSpec,
    format: Format,
    contents: Contents,
    items: u64,
    zero_runs: ZeroRuns,
}

impl CheckedFile {
    pub fn check(mut spec: InputSpec, file: File, limits: Option<Limits>) -> Result<CheckedFile, Failure> {
        let contents = Contents::open(file, &spec).map_err(|error| spec.unreadable(error))?;
        let (head, bytes) = contents.measure().map_err(|error| spec.unreadable(error))?;
        let format = spec.format_of(&head)?;
        spec.report_guess(format, &head);
        drop(head);

        spec.reporter.progress(Progress::Checking { bytes });
        let mut survey = Survey::new(spec.decoder(format));
        let other_sheets = contents.read_chunks(&spec, format, |chunk| {
            spec.reporter.progress(Progress::Advanced(chunk.len()));
            survey.feed(chunk).map_err(|error| spec.refusal(format, &error))
        })?;
        spec.options.spelling = survey.finish().map_err(|error| spec.refusal(format, &error))?;
        let mut remarks = survey.decoder().remarks();
        if spec.sheet.is_none() && !other_sheets.is_empty() {
            remarks.push(format!(
                "only the first sheet was read; --sheet can name `{}`",
                excerpt(&other_sheets.join("`, `"))
            ));
        }
        spec.report_remarks(remarks, &mut Vec::new());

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
        Ok(CheckedFile { spec, format, contents, items: tally.items, zero_runs: survey.decoder().zero_runs() })
    }

    pub fn send(&self, producer: &mut Producer) -> Result<(), Failure> {
        self.spec.report_zero_runs(self.zero_runs, &mut 0, producer);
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
        let changed = |error| spec.refusal(*format, &error).with_note("It has changed since it was checked.");
        let mut decoder = spec.decoder(*format);
        let mut batch = Batch::new(*format);
        // If this fails then so has the sending thread, whose error is the one that is reported.
        let send = |batch| batches.send(batch).map_err(Failure::other);
        contents.read_chunks(spec, *format, |chunk| {
            decoder.feed(chunk, &mut |reading| batch.push(reading)).map_err(changed)?;
            if batch.is_full() { send(batch.take(&decoder)) } else { Ok(()) }
        })?;
        decoder.finish(&mut |reading| batch.push(reading)).map_err(changed)?;
        send(batch.take(&decoder))
    }
}
