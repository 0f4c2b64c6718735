//! Decodes what the tail reads into batches, and moves the bookmark as they are accepted.
//!
//! A file's items and skipped lines are counted from its start. To resume, the file is decoded from its start again, which
//! restores its header and the rest of the decoder's state, and whatever the bookmark has counted is passed over.

use std::fs::File;

use hourglass_connector::unreported::Unreported;
use hourglass_connector::{Append, Batch, Checkpoint, Failure, SendReport, counted};
use hourglass_formats::{DecodeError, Decoder, Format, Reading, Skipped};

use super::bookmark::{Bookmark, Mark};
use super::found::{Found, Skips};
use super::item_hashes::{ItemHash, ItemHashes};
use super::losses::BAD_LINES;
use super::resave::{Comparison, Urgency, Verdict};
use super::tail::{Event, Tail};
use crate::file::spec::{InputSpec, MAY_BE_HEADER, has_whole_line, now};

pub(super) struct Follower {
    spec: InputSpec,
    tail: Tail,
    bookmark: Bookmark,
    mark: Mark,
    item_hashes: ItemHashes,
    /// The first bytes, until they tell the format.
    head: Vec<u8>,
    decoding: Option<Decoding>,
    skips: Skips,
    /// Whether the bytes so far end with a line end.
    is_between_lines: bool,
    /// Whether the rest of a line that a truncation cut is still to come.
    is_in_cut_line: bool,
    reported_remarks: Vec<String>,
    /// What to do once the batch that `poll` returned has been committed.
    deferred: Option<Deferred>,
}

pub(super) enum Turn {
    Items(Batch),
    Busy,
    /// Every whole line that the file holds has been sent.
    Idle,
}

enum Deferred {
    /// Another file has taken the place of the marked one, and may be the same file saved again.
    Compare(Replacement, Option<Comparison>),
    StartNextFile {
        by_truncation: bool,
    },
    Fail(Format, DecodeError),
}

#[derive(Clone, Copy)]
pub(super) enum Replacement {
    BeforeStart,
    WhileRunning { by_truncation: bool },
}

/// The state of decoding one file.
struct Decoding {
    format: Format,
    decoder: Decoder,
    found: Found,
}

impl Follower {
    pub fn new(spec: InputSpec, tail: Tail, bookmark: Bookmark, mark: Mark, item_hashes: ItemHashes) -> Self {
        Self {
            skips: Skips { are_allowed: mark.format().is_some(), refused: None, lines: 0 },
            is_in_cut_line: mark.starts_in_cut_line,
            is_between_lines: true,
            head: Vec::new(),
            decoding: None,
            reported_remarks: Vec::new(),
            deferred: None,
            spec,
            tail,
            bookmark,
            mark,
            item_hashes,
        }
    }

    /// Handles one chunk, or the end of a file. `on_rotation` is given a file that is left behind, and the position in it.
    pub fn poll(&mut self, is_stopping: bool, on_rotation: &mut dyn FnMut(File, Mark)) -> Result<Turn, Failure> {
        match self.deferred.take() {
            None => self.read(is_stopping),
            Some(Deferred::Compare(replacement, comparison)) => self.compare(replacement, comparison, is_stopping),
            Some(Deferred::StartNextFile { by_truncation }) => {
                if let Some(file) = self.tail.previous().filter(|_| !by_truncation) {
                    on_rotation(file.try_clone().map_err(|error| self.spec.unreadable(error))?, self.mark.position());
                }
                self.begin_next_file(by_truncation);
                Ok(Turn::Busy)
            }
            Some(Deferred::Fail(format, error)) => {
                // The user will fix the bad line, and the file must still be recognised afterwards.
                if let Some(current) = self.tail.current().filter(|_| error.line() > self.mark.line) {
                    self.mark.file = current.fingerprint_above(error.line()).unwrap_or(self.mark.file);
                    self.bookmark.write(&self.mark);
                }
                Err(self.spec.refusal(format, &error))
            }
        }
    }

    fn read(&mut self, is_stopping: bool) -> Result<Turn, Failure> {
        let has_items = self.decoding.as_ref().is_some_and(|decoding| decoding.found.count() > 0);
        let event = self.tail.next(is_stopping, has_items);
        if !matches!(event, Ok(Event::Replaced { is_rotation: false, .. })) {
            self.record_losses();
        }
        let event = event.map_err(|error| self.spec.unreadable(error))?;
        let is_idle = matches!(event, Event::Idle);
        match event {
            Event::Bytes(bytes) => {
                self.update_fingerprint();
                let bytes = self.after_cut_line(&bytes);
                self.feed(bytes)?;
            }
            Event::Replaced { by_truncation, is_rotation: true } => self.end_file(by_truncation)?,
            Event::Replaced { by_truncation, .. } => self.begin_comparison(Replacement::WhileRunning { by_truncation }),
            Event::Idle => self.decode(|decoder, emit| decoder.pause(true, emit)),
        }

        let is_full = self.decoding.as_ref().is_some_and(|decoding| decoding.found.batch().is_full());
        if (is_idle || is_full || self.deferred.is_some())
            && let Some(batch) = self.take_batch()
        {
            return Ok(Turn::Items(batch));
        }
        Ok(if is_idle && self.deferred.is_none() { Turn::Idle } else { Turn::Busy })
    }

    fn record_losses(&mut self) {
        for loss in self.tail.take_losses() {
            loss.record(&mut self.mark.unreported, &self.spec.reporter);
        }
    }

    /// The mark stays in the old file until the comparison is decided, so a restart makes it again.
    pub fn begin_comparison(&mut self, replacement: Replacement) {
        self.deferred = Some(Deferred::Compare(replacement, None));
    }

    fn compare(
        &mut self,
        replacement: Replacement,
        comparison: Option<Comparison>,
        is_stopping: bool,
    ) -> Result<Turn, Failure> {
        let mut comparison = comparison.or_else(|| self.item_hashes.read(self.mark.done).map(Comparison::new));
        let verdict = match (&mut comparison, self.tail.current(), self.mark.format()) {
            (Some(comparison), Some(current), Some(format)) => {
                let urgency = match (self.tail.is_at_path(), is_stopping) {
                    (false, _) => Urgency::Replaced,
                    (true, true) => Urgency::Stopping,
                    (true, false) => Urgency::None,
                };
                let decoder = self.spec.decoder(format).after(&self.mark.inherited.rewound());
                comparison.poll(&current.file, decoder, urgency).map_err(|error| self.spec.unreadable(error))?
            }
            _ => Verdict::NewFile,
        };
        match (verdict, replacement) {
            (Verdict::Undecided, _) => {
                self.deferred = Some(Deferred::Compare(replacement, comparison));
                return Ok(Turn::Idle);
            }
            (Verdict::SavedAgain(alignment), _) => {
                self.tail.take_losses();
                let known = counted(alignment.known_count(), "item");
                self.spec
                    .reporter
                    .info(format!("{} was saved again; passing over the {known} sent before", self.spec.name));
                if alignment.corrected > 0 {
                    let corrected = counted(alignment.corrected, "item");
                    self.spec
                        .reporter
                        .warn(format!("{}: the change to {corrected} sent before is not sent", self.spec.name));
                }
                self.restart_mark(false);
                self.mark.inherited = self.mark.inherited.rewound();
                self.mark.sent_before = alignment.known;
                self.bookmark.write(&self.mark);
            }
            (Verdict::NewFile, Replacement::BeforeStart) => {
                self.record_losses();
                self.begin_next_file(false);
            }
            (Verdict::NewFile, Replacement::WhileRunning { by_truncation }) => {
                self.record_losses();
                self.end_file(by_truncation)?;
                return Ok(self.take_batch().map_or(Turn::Busy, Turn::Items));
            }
        }
        Ok(Turn::Busy)
    }

    pub fn skipped_lines(&self) -> u64 {
        self.skips.lines
    }

    pub fn into_unreported(self) -> Unreported {
        self.mark.unreported
    }

    /// A report that cannot be sent stays in the bookmark.
    pub fn report_discards(&mut self, send: SendReport<'_>) {
        while let Some(report) = self.mark.unreported.oldest() {
            // The report's key is saved first, so that the node does not count it twice after a restart.
            self.bookmark.write(&self.mark);
            if send(report).is_err() {
                return;
            }
            self.mark.unreported.remove_oldest();
            self.bookmark.write(&self.mark);
        }
    }

    fn update_fingerprint(&mut self) {
        self.mark.file = self.tail.current().map(|current| current.fingerprint()).unwrap_or_default();
    }

    /// Skips the rest of a line that a truncation cut, so that the end of `21.5` is not published as `5`.
    fn after_cut_line<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let is_line_end = |byte: &u8| matches!(byte, b'\n' | b'\r');
        // In UTF-16 a line end has a zero beside it.
        self.is_between_lines = bytes.iter().rfind(|byte| **byte != 0).map_or(self.is_between_lines, is_line_end);
        if !self.is_in_cut_line {
            return bytes;
        }
        let Some(end) = bytes.iter().position(is_line_end) else { return &[] };
        self.is_in_cut_line = false;
        if self.mark.done == 0 {
            self.skips.lines += 1;
            let detail = format!("skipped line 1 of {}, as the rest of the line that was cut", self.spec.name);
            self.spec.reporter.warn(&detail);
            self.mark.unreported.add(BAD_LINES, Some(1), detail);
        }
        &bytes[end..]
    }

    fn feed(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        if self.decoding.is_none() {
            self.head.extend_from_slice(bytes);
            if self.mark.format().is_some() || self.spec.can_guess_format(&self.head) {
                return self.start_decoding();
            }
            if has_whole_line(bytes) {
                self.spec.reporter.info(MAY_BE_HEADER);
            }
        }
        self.decode(|decoder, emit| decoder.feed_skipping_errors(bytes, emit));
        Ok(())
    }

    /// An error that ends the run is deferred, so that the items before it are sent first.
    fn decode(
        &mut self,
        step: impl FnOnce(&mut Decoder, &mut dyn FnMut(Result<Reading<'_>, Skipped>)) -> Result<(), DecodeError>,
    ) {
        let Some(Decoding { format, decoder, found }) = &mut self.decoding else { return };
        decoder.set_now(now());
        let outcome = step(decoder, &mut |next| {
            self.item_hashes.push(next.as_ref().map_or(ItemHash::SKIPPED, ItemHash::of));
            found.take(next, &self.mark, &mut self.skips, &self.spec)
        });
        self.item_hashes.flush();
        let known_runs = self.mark.zero_runs;
        self.spec.note_zero_runs(decoder.zero_runs(), &mut self.mark.zero_runs, &mut self.mark.unreported);
        if self.mark.zero_runs > known_runs {
            self.bookmark.write(&self.mark);
        }
        self.spec.report_remarks(decoder.remarks(), &mut self.reported_remarks);
        if let Some(error) = self.skips.refused.take().or(outcome.err()) {
            self.deferred = Some(Deferred::Fail(*format, error));
        }
    }

    fn start_decoding(&mut self) -> Result<(), Failure> {
        let head = std::mem::take(&mut self.head);
        let format = self.mark.format().map_or_else(|| self.spec.format_of(&head), Ok)?;
        if self.mark.format().is_none() {
            self.spec.report_guess(format, &head);
        }
        self.mark.format = format.to_string();
        let decoder = self.spec.decoder(format).after(&self.mark.inherited);
        self.decoding = Some(Decoding { format, decoder, found: Found::new(format) });
        self.feed(&head)
    }

    /// The items that are ready to be sent. If an append is in doubt, none are ready until all its items are decoded again.
    fn take_batch(&mut self) -> Option<Batch> {
        let Decoding { decoder, found, .. } = self.decoding.as_mut()?;
        let is_short = self.mark.in_doubt.as_ref().is_some_and(|append| append.items > found.batch().len());
        if found.count() <= self.mark.done || is_short {
            return None;
        }
        let batch = found.take_batch(decoder);
        self.mark.inherited = decoder.inherited_format();
        if batch.is_empty() {
            // Only skipped lines were found, and the bookmark can pass those at once.
            self.commit(0);
            return None;
        }
        Some(batch)
    }

    fn end_file(&mut self, by_truncation: bool) -> Result<(), Failure> {
        if !self.head.is_empty() {
            self.start_decoding()?;
        }
        if self.deferred.is_some() {
            return Ok(());
        }
        if let Some(Decoding { decoder, found, .. }) = &mut self.decoding {
            // Nobody can fix a file that has been rotated away, so a bad last line must not hold up the next file.
            self.skips.are_allowed = true;
            let mut take =
                |next: Result<Reading<'_>, Skipped>| found.take(next, &self.mark, &mut self.skips, &self.spec);
            if let Err(error) = decoder.finish_skipping_errors(&mut take) {
                take(Err(Skipped { last_line: error.line(), error }));
            }
            self.mark.in_doubt.take_if(|append| append.items > found.batch().len());
            self.mark.inherited = decoder.inherited_format();
        }
        self.deferred = Some(Deferred::StartNextFile { by_truncation });
        Ok(())
    }

    fn begin_next_file(&mut self, by_truncation: bool) {
        self.restart_mark(by_truncation);
        self.bookmark.write(&self.mark);
    }

    fn restart_mark(&mut self, by_truncation: bool) {
        self.decoding = None;
        self.head.clear();
        self.item_hashes.restart();
        self.mark.restart();
        self.is_in_cut_line = by_truncation && !self.is_between_lines;
        self.mark.starts_in_cut_line = self.is_in_cut_line;
        self.is_between_lines = true;
        self.update_fingerprint();
    }

    /// Says whether the file ends in an unfinished line. This ends the decoder, so the follower cannot be polled afterwards.
    pub fn report_unfinished_line(&mut self) {
        let mut has_more = !self.head.trim_ascii().is_empty();
        if let Some(Decoding { decoder, found, .. }) = &mut self.decoding {
            let finished = decoder.finish_skipping_errors(&mut |_| has_more = true);
            has_more |= finished.is_err() || !found.batch().is_empty();
        }
        if has_more {
            self.spec
                .reporter
                .info(format!("the end of {} is not whole yet, and is left for the next run", self.spec.name));
        }
    }
}

impl Checkpoint for Follower {
    fn in_doubt(&self) -> Option<Append> {
        self.mark.in_doubt.clone()
    }

    fn prepare(&mut self, append: &Append) {
        self.mark.in_doubt = Some(append.clone());
        self.bookmark.write(&self.mark);
        self.bookmark.sync(self.tail.current().map(|current| &current.file));
    }

    fn commit(&mut self, accepted: usize) {
        let decoding = self.decoding.as_mut().expect("a batch comes from a file that is being decoded");
        decoding.found.commit(accepted, &mut self.mark);
        self.bookmark.write(&self.mark);
    }
}
