//! Decodes what the tail reads into batches, and moves the bookmark as they are accepted.
//!
//! A file's items and skipped lines are counted from its start. To resume, the file is decoded from its start again, which
//! restores its header and the rest of the decoder's state, and whatever the bookmark has counted is passed over.

use std::collections::VecDeque;
use std::fs::File;

use hourglass_connector::unreported::Unreported;
use hourglass_connector::{Append, Batch, Checkpoint, Failure, SendReport};
use hourglass_formats::{DecodeError, Decoder, Format, Reading, Skipped};

use super::bookmark::{Bookmark, Mark};
use super::losses::BAD_LINES;
use super::tail::{Event, Tail};
use crate::file::spec::{InputSpec, MAY_BE_HEADER, has_whole_line, now};

pub(super) struct Follower {
    spec: InputSpec,
    tail: Tail,
    bookmark: Bookmark,
    mark: Mark,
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
    StartNextFile { by_truncation: bool },
    Fail(Format, DecodeError),
}

/// The state of decoding one file.
struct Decoding {
    format: Format,
    decoder: Decoder,
    found: Found,
}

/// What a file has given.
struct Found {
    /// The number of items and skipped lines.
    count: u64,
    last_line: u64,
    /// The items that `poll` has yet to return.
    batch: Batch,
    /// The position after each of those items. It is kept until the whole batch is committed.
    positions: Vec<Position>,
    /// The lines that were skipped among those items. They are reported once the bookmark has passed them.
    skipped: VecDeque<SkippedLines>,
}

#[derive(Clone, Copy)]
struct Position {
    count: u64,
    line: u64,
}

struct SkippedLines {
    /// How many items of the batch came before them.
    after_items: usize,
    lines: u64,
    detail: String,
}

struct Skips {
    /// Whether any item has been read. Until then an error is more likely to be in the flags than in the line.
    are_allowed: bool,
    /// The first error that came before any item.
    refused: Option<DecodeError>,
    lines: u64,
}

impl Follower {
    pub fn new(spec: InputSpec, tail: Tail, bookmark: Bookmark, mark: Mark) -> Self {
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
        }
    }

    /// Handles one chunk, or the end of a file. `on_rotation` is given a file that is left behind, and the position in it.
    pub fn poll(&mut self, is_stopping: bool, on_rotation: &mut dyn FnMut(File, Mark)) -> Result<Turn, Failure> {
        match self.deferred.take() {
            None => self.read(is_stopping),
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
        let has_items = self.decoding.as_ref().is_some_and(|decoding| decoding.found.count > 0);
        let event = self.tail.next(is_stopping, has_items);
        for loss in self.tail.take_losses() {
            loss.record(&mut self.mark.unreported, &self.spec.reporter);
        }
        let event = event.map_err(|error| self.spec.unreadable(error))?;
        let is_idle = matches!(event, Event::Idle);
        match event {
            Event::Bytes(bytes) => {
                self.update_fingerprint();
                let bytes = self.after_cut_line(&bytes);
                self.feed(bytes)?;
            }
            Event::Replaced { by_truncation } => self.end_file(by_truncation)?,
            Event::Idle => self.decode(|decoder, emit| decoder.pause(true, emit)),
        }

        let is_full = self.decoding.as_ref().is_some_and(|decoding| decoding.found.batch.is_full());
        if (is_idle || is_full || self.deferred.is_some())
            && let Some(batch) = self.take_batch()
        {
            return Ok(Turn::Items(batch));
        }
        Ok(if is_idle && self.deferred.is_none() { Turn::Idle } else { Turn::Busy })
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
        let outcome = step(decoder, &mut |next| found.take(next, self.mark.done, &mut self.skips, &self.spec));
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
        let decoder = self.spec.decoder(format).after(&self.mark.precedent);
        let found = Found {
            count: 0,
            last_line: 0,
            batch: Batch::new(format, decoder.spelling()),
            positions: Vec::new(),
            skipped: VecDeque::new(),
        };
        self.decoding = Some(Decoding { format, decoder, found });
        self.feed(&head)
    }

    /// The items that are ready to be sent. If an append is in doubt, none are ready until all its items are decoded again.
    fn take_batch(&mut self) -> Option<Batch> {
        let Decoding { format, decoder, found } = self.decoding.as_mut()?;
        let is_short = self.mark.in_doubt.as_ref().is_some_and(|append| append.items > found.batch.len());
        if found.count <= self.mark.done || is_short {
            return None;
        }
        let mut batch = std::mem::replace(&mut found.batch, Batch::new(*format, decoder.spelling()));
        batch.spelling = decoder.spelling();
        self.mark.precedent = decoder.precedent();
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
                |next: Result<Reading<'_>, Skipped>| found.take(next, self.mark.done, &mut self.skips, &self.spec);
            if let Err(error) = decoder.finish_skipping_errors(&mut take) {
                take(Err(Skipped { last_line: error.line(), error }));
            }
            self.mark.in_doubt.take_if(|append| append.items > found.batch.len());
            self.mark.precedent = decoder.precedent();
        }
        self.deferred = Some(Deferred::StartNextFile { by_truncation });
        Ok(())
    }

    fn begin_next_file(&mut self, by_truncation: bool) {
        self.decoding = None;
        self.mark.restart();
        self.is_in_cut_line = by_truncation && !self.is_between_lines;
        self.mark.starts_in_cut_line = self.is_in_cut_line;
        self.is_between_lines = true;
        self.update_fingerprint();
        self.bookmark.write(&self.mark);
    }

    /// Says whether the file ends in an unfinished line. This ends the decoder, so the follower cannot be polled afterwards.
    pub fn report_unfinished_line(&mut self) {
        let mut has_more = !self.head.trim_ascii().is_empty();
        if let Some(Decoding { decoder, found, .. }) = &mut self.decoding {
            let finished = decoder.finish_skipping_errors(&mut |_| has_more = true);
            has_more |= finished.is_err() || !found.batch.is_empty();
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
        let found = &mut self.decoding.as_mut().expect("a batch comes from a file that is being decoded").found;
        let position = if accepted == found.positions.len() {
            // The end of the batch also passes the lines that were skipped after its last item.
            found.positions.clear();
            found.pass_skipped(accepted, &mut self.mark.unreported);
            Position { count: found.count, line: found.last_line }
        } else {
            found.pass_skipped(accepted - 1, &mut self.mark.unreported);
            found.positions[accepted - 1]
        };
        self.mark.done = position.count;
        self.mark.line = position.line;
        self.mark.in_doubt = None;
        self.bookmark.write(&self.mark);
    }
}

impl Found {
    /// The first `done` items and skipped lines of the file were committed earlier, and are passed over.
    fn take(&mut self, next: Result<Reading<'_>, Skipped>, done: u64, skips: &mut Skips, spec: &InputSpec) {
        let name = &spec.name;
        match next {
            _ if skips.refused.is_some() => {}
            Err(skipped) if !skips.are_allowed => skips.refused = Some(skipped.error),
            _ if self.count < done => self.count += 1,
            Ok(reading) => {
                self.count += 1;
                self.last_line = reading.line;
                skips.are_allowed = true;
                self.batch.push(reading);
                self.positions.push(Position { count: self.count, line: self.last_line });
            }
            Err(Skipped { error, last_line }) => {
                self.count += 1;
                self.last_line = last_line;
                let lines = last_line.saturating_sub(error.line()) + 1;
                skips.lines += lines;
                let detail = match last_line > error.line() {
                    true => format!("skipped up to line {last_line} of {name}, from {error}"),
                    false => format!("skipped in {name}: {error}"),
                };
                spec.reporter.warn(&detail);
                let after_items = self.batch.len();
                let before = self.skipped.pop_back_if(|it| it.after_items == after_items).map_or(0, |it| it.lines);
                self.skipped.push_back(SkippedLines { after_items, lines: before + lines, detail });
            }
        }
    }

    /// Queues a report of the skipped lines that have at most `items` items of the batch before them.
    fn pass_skipped(&mut self, items: usize, unreported: &mut Unreported) {
        while let Some(skipped) = self.skipped.pop_front_if(|skipped| skipped.after_items <= items) {
            unreported.add(BAD_LINES, Some(skipped.lines), skipped.detail);
        }
    }
}
