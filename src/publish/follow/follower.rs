//! Decodes what the tail gives, sends it, and moves the bookmark.
//!
//! A file's items and skipped lines are counted from its start. To carry on, it is decoded from there again, which
//! restores its header and all else that the decoder knew, and what the bookmark has counted is passed over.

use std::collections::VecDeque;
use std::fs::File;
use std::time::{Duration, Instant};

use hourglass_connector::unreported::Unreported;
use hourglass_formats::{DecodeError, Decoder, Format, Reading, Skipped};

use super::bookmark::{Bookmark, Mark};
use super::losses::BAD_LINES;
use super::tail::{Event, Tail};
use crate::failure::Failure;
use crate::publish::batch::Batch;
use crate::publish::producer::{Producer, Step};
use crate::publish::source::{MAY_BE_HEADER, Source, has_whole_line, now};
use crate::terminal::say;

/// Between reports of losses, since each costs the node a sync.
const REPORT_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Follower {
    source: Source,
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
    told: Vec<String>,
    report_at: Instant,
}

#[derive(PartialEq, Eq)]
pub(super) enum Turn {
    Busy,
    /// Every whole line that the file has now is sent.
    Idle,
}

/// One file.
struct Decoding {
    format: Format,
    decoder: Decoder,
    found: Found,
}

/// What a file has given.
struct Found {
    /// Items and skipped lines.
    count: u64,
    last_line: u64,
    /// The items that are still to be sent, and the count as of each.
    batch: Batch,
    counts: Vec<u64>,
    /// The lines that were skipped among those items. They are reported once the bookmark has passed them.
    skipped: VecDeque<SkippedLines>,
}

struct SkippedLines {
    /// How many items of the batch came before them.
    after_items: usize,
    lines: u64,
    detail: String,
}

struct Skips {
    /// Whether any item has been read. Until then a fault is more likely to be in the flags than in the line.
    are_allowed: bool,
    /// The first that came before that.
    refused: Option<DecodeError>,
    lines: u64,
}

impl Follower {
    pub fn new(source: Source, tail: Tail, bookmark: Bookmark, mark: Mark) -> Self {
        let skips = Skips { are_allowed: mark.format().is_some(), refused: None, lines: 0 };
        let (head, told, is_in_cut_line) = (Vec::new(), Vec::new(), mark.starts_in_cut_line);
        let (decoding, report_at) = (None, Instant::now());
        Self {
            source,
            tail,
            bookmark,
            mark,
            head,
            decoding,
            skips,
            is_between_lines: true,
            is_in_cut_line,
            told,
            report_at,
        }
    }

    /// Deals with one chunk, or with the end of a file. `on_rotation` gets a file that is left behind, and the place in it.
    pub fn take_turn(
        &mut self,
        is_stopping: bool,
        producer: &mut Producer<'_>,
        on_rotation: &mut dyn FnMut(File, Mark),
    ) -> Result<Turn, Failure> {
        let has_items = self.decoding.as_ref().is_some_and(|decoding| decoding.found.count > 0);
        let event = self.tail.next(is_stopping, has_items);
        self.tail.take_losses().into_iter().for_each(|loss| loss.record(&mut self.mark.unreported));
        if self.report_at <= Instant::now() {
            self.report(producer);
        }
        match event.map_err(|error| self.source.unreadable(error))? {
            Event::Bytes(bytes) => {
                self.note_place();
                let bytes = self.after_cut_line(&bytes);
                self.feed(bytes, producer)?;
            }
            Event::Replaced { by_truncation } => {
                self.end_file(producer)?;
                if let Some(file) = self.tail.previous().filter(|_| !by_truncation) {
                    on_rotation(file.try_clone().map_err(|error| self.source.unreadable(error))?, self.mark.place());
                }
                self.begin_next_file(by_truncation);
            }
            Event::Idle => {
                self.decode(producer, |decoder, emit| decoder.pause(true, emit))?;
                self.flush(producer)?;
                return Ok(Turn::Idle);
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

    /// What a node that is away cannot be told stays in the bookmark.
    pub fn report(&mut self, producer: &Producer<'_>) {
        while let Some(report) = self.mark.unreported.oldest() {
            self.report_at = Instant::now() + REPORT_PAUSE;
            // With its key, so that a restart does not have it counted twice.
            self.bookmark.write(&self.mark);
            if producer.report(&report).is_err() {
                return;
            }
            self.mark.unreported.remove_oldest();
            self.bookmark.write(&self.mark);
        }
    }

    fn note_place(&mut self) {
        self.mark.file = self.tail.current().map(|current| current.fingerprint()).unwrap_or_default();
    }

    /// The end of `21.5` must not be published as `5`.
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
            let detail = format!("skipped line 1 of {}, as the rest of the line that was cut", self.source.name);
            say(format!("warning: {detail}"));
            self.mark.unreported.add(BAD_LINES, Some(1), detail);
        }
        &bytes[end..]
    }

    fn feed(&mut self, bytes: &[u8], producer: &mut Producer<'_>) -> Result<(), Failure> {
        if self.decoding.is_none() {
            self.head.extend_from_slice(bytes);
            if self.mark.format().is_some() || self.source.can_tell_format(&self.head) {
                return self.start_decoding(producer);
            }
            if has_whole_line(bytes) {
                say(MAY_BE_HEADER);
            }
        }
        self.decode(producer, |decoder, emit| decoder.feed_past_faults(bytes, emit))
    }

    fn decode(
        &mut self,
        producer: &mut Producer<'_>,
        step: impl FnOnce(&mut Decoder, &mut dyn FnMut(Result<Reading<'_>, Skipped>)) -> Result<(), DecodeError>,
    ) -> Result<(), Failure> {
        let Some(Decoding { format, decoder, found }) = &mut self.decoding else { return Ok(()) };
        decoder.set_now(now());
        let (format, done, name) = (*format, self.mark.done, &self.source.name);
        let outcome = step(decoder, &mut |next| found.take(next, done, &mut self.skips, name));
        self.source.tell(decoder.remarks(), &mut self.told);
        let fault = self.skips.refused.take().or(outcome.err());
        if found.batch.is_full() || fault.is_some() {
            self.flush(producer)?;
        }
        let Some(fault) = fault else { return Ok(()) };
        // The user will mend that line, and the file must be known again afterwards.
        if let Some(current) = self.tail.current().filter(|_| fault.line() > self.mark.line) {
            self.mark.file = current.fingerprint_above(fault.line()).unwrap_or(self.mark.file);
            self.bookmark.write(&self.mark);
        }
        Err(self.source.refusal(format, &fault))
    }

    fn start_decoding(&mut self, producer: &mut Producer<'_>) -> Result<(), Failure> {
        let head = std::mem::take(&mut self.head);
        let format = self.mark.format().map_or_else(|| self.source.format_of(&head), Ok)?;
        if self.mark.format().is_none() {
            self.source.tell_of_guess(format, &head);
        }
        self.mark.format = format.to_string();
        let decoder = self.source.decoder(format).after(&self.mark.precedent);
        let found = Found {
            count: 0,
            last_line: 0,
            batch: Batch::new(format, decoder.spelling()),
            counts: Vec::new(),
            skipped: VecDeque::new(),
        };
        self.decoding = Some(Decoding { format, decoder, found });
        self.feed(&head, producer)
    }

    /// Sends what has been found. A request that got no answer last time waits until all its items are here again.
    fn flush(&mut self, producer: &mut Producer<'_>) -> Result<(), Failure> {
        let Self { decoding: Some(Decoding { format, decoder, found }), mark, bookmark, tail, .. } = self else {
            return Ok(());
        };
        let is_short = mark.unanswered.as_ref().is_some_and(|request| request.items > found.batch.len());
        if found.count <= mark.done || is_short {
            return Ok(());
        }
        let mut batch = std::mem::replace(&mut found.batch, Batch::new(*format, decoder.spelling()));
        let counts = std::mem::take(&mut found.counts);
        (batch.spelling, mark.precedent) = (decoder.spelling(), decoder.precedent());
        producer.send_noting(&batch, 0..batch.len(), mark.unanswered.clone(), &mut |step| {
            match step {
                Step::Asking(request) => mark.unanswered = Some(request.clone()),
                Step::Accepted { last } => {
                    (mark.done, mark.line, mark.unanswered) = (counts[last], batch.line(last), None);
                    found.pass_skipped(last, &mut mark.unreported);
                }
            }
            bookmark.write(mark);
            if mark.unanswered.is_some() {
                bookmark.sync(tail.current().map(|current| &current.file));
            }
        })?;
        if mark.done < found.count {
            (mark.done, mark.line) = (found.count, found.last_line);
            found.pass_skipped(batch.len(), &mut mark.unreported);
            bookmark.write(mark);
        }
        Ok(())
    }

    fn end_file(&mut self, producer: &mut Producer<'_>) -> Result<(), Failure> {
        if !self.head.is_empty() {
            self.start_decoding(producer)?;
        }
        if let Some(Decoding { decoder, found, .. }) = &mut self.decoding {
            let (done, name) = (self.mark.done, &self.source.name);
            // Nobody can mend a file that has gone, so its last words must not hold up the next.
            self.skips.are_allowed = true;
            let mut take = |next: Result<Reading<'_>, Skipped>| found.take(next, done, &mut self.skips, name);
            if let Err(error) = decoder.finish_past_faults(&mut take) {
                take(Err(Skipped { last_line: error.line(), error }));
            }
            self.mark.unanswered.take_if(|request| request.items > found.batch.len());
            self.mark.precedent = decoder.precedent();
        }
        self.flush(producer)
    }

    fn begin_next_file(&mut self, by_truncation: bool) {
        self.decoding = None;
        self.mark.restart();
        self.is_in_cut_line = by_truncation && !self.is_between_lines;
        (self.mark.starts_in_cut_line, self.is_between_lines) = (self.is_in_cut_line, true);
        self.note_place();
        self.bookmark.write(&self.mark);
    }

    /// Call when it is idle and will take no more turns.
    pub fn tell_of_unfinished_line(&mut self) {
        let mut has_more = !self.head.trim_ascii().is_empty();
        if let Some(Decoding { decoder, found, .. }) = &mut self.decoding {
            let finished = decoder.finish_past_faults(&mut |_| has_more = true);
            has_more |= finished.is_err() || found.batch.len() > 0;
        }
        if has_more {
            say(format!("the end of {} is not whole yet, and is left for the next run", self.source.name));
        }
    }
}

impl Found {
    /// The first `done` were dealt with before.
    fn take(&mut self, next: Result<Reading<'_>, Skipped>, done: u64, skips: &mut Skips, name: &str) {
        match next {
            _ if skips.refused.is_some() => {}
            Err(skipped) if !skips.are_allowed => skips.refused = Some(skipped.error),
            _ if self.count < done => self.count += 1,
            Ok(reading) => {
                (self.count, self.last_line, skips.are_allowed) = (self.count + 1, reading.line, true);
                self.batch.push(reading);
                self.counts.push(self.count);
            }
            Err(Skipped { error, last_line }) => {
                (self.count, self.last_line) = (self.count + 1, last_line);
                let lines = last_line.saturating_sub(error.line()) + 1;
                skips.lines += lines;
                let detail = match last_line > error.line() {
                    true => format!("skipped up to line {last_line} of {name}, from {error}"),
                    false => format!("skipped in {name}: {error}"),
                };
                say(format!("warning: {detail}"));
                let after_items = self.batch.len();
                let before = self.skipped.pop_back_if(|it| it.after_items == after_items).map_or(0, |it| it.lines);
                self.skipped.push_back(SkippedLines { after_items, lines: before + lines, detail });
            }
        }
    }

    /// The bookmark has passed the skipped lines that came after at most so many items of the batch.
    fn pass_skipped(&mut self, items: usize, unreported: &mut Unreported) {
        while let Some(skipped) = self.skipped.pop_front_if(|skipped| skipped.after_items <= items) {
            unreported.add(BAD_LINES, Some(skipped.lines), skipped.detail);
        }
    }
}
