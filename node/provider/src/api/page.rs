//! The lines of the items and input routes. A page is cheap to make and is written out by whoever asked for it, so
//! formatting never blocks the provider.

use std::collections::BTreeMap;
use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hourglass_model::entry::{Content, Entry, Item, Notice, NoticeEvent, RowMarks, Run};
use hourglass_model::{LeaseTerm, PayloadKind, Timestamp};
use hourglass_services::layer::Lines;
use serde::Serialize;

/// The approximate size of a line, without its origin and its payload.
const LINE_BYTES: usize = 80;

#[derive(Debug)]
pub struct Page {
    /// The value of `Hourglass-Log`.
    pub log: String,
    /// The offset that the next read should start after.
    pub through: u64,
    /// The last offset in the inbox when the page was read.
    pub head: u64,
    /// The circuit is complete, and this page ends it.
    pub last: bool,
    /// The lease that an open read must keep renewing.
    pub lease: LeaseTerm,
    after: u64,
    entries: Vec<(u64, Entry)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineStyle {
    Ndjson,
    ServerSentEvents,
}

impl Page {
    pub(crate) fn new(lines: Lines, last: bool, lease: LeaseTerm) -> Page {
        let Lines { entries, after, through, head, log } = lines;
        Page { log, through, head, last, lease, after, entries }
    }

    /// The offset that was read after, and the entries, each with the offset of its first line. The first entry may
    /// begin with lines that were not asked for.
    pub fn into_entries(self) -> (u64, Vec<(u64, Entry)>) {
        (self.after, self.entries)
    }

    /// Whether the page has no lines.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The event id of an offset: the offset, `@`, and the epoch in `Hourglass-Log` that covers the offset.
    pub fn event_id(&self, offset: u64) -> String {
        format!("{offset}@{}", self.epoch_of(offset))
    }

    /// The log's name lists its latest epochs as `EPOCH-FIRST`, newest first. The oldest also covers earlier offsets.
    fn epoch_of(&self, offset: u64) -> &str {
        let first = |epoch: &str| epoch.split_once('-').and_then(|(_, first)| first.parse::<u64>().ok());
        let own = self.log.split('_').find(|epoch| first(epoch).is_some_and(|first| first < offset));
        own.or(self.log.rsplit('_').next()).unwrap_or_default()
    }

    pub fn write(&self, style: LineStyle, out: &mut Vec<u8>) {
        self.write_lines(style, out, usize::MAX);
    }

    /// Writes and removes lines until `out` has about `bytes`. Tiny items take 40 times their size as lines.
    pub fn drain(&mut self, style: LineStyle, out: &mut Vec<u8>, bytes: usize) {
        match self.write_lines(style, out, bytes) {
            Some((entries, through)) => {
                self.entries.drain(..entries);
                self.after = through;
            }
            None => self.entries.clear(),
        }
    }

    /// If it stops early, it returns how many entries it finished, and the last offset that it wrote.
    fn write_lines(&self, style: LineStyle, out: &mut Vec<u8>, bytes: usize) -> Option<(usize, u64)> {
        let mut writer = LineWriter { style, out, epoch: "", time: None };
        for (index, (first, entry)) in self.entries.iter().enumerate() {
            writer.epoch = self.epoch_of(*first);
            let mut recipients = Vec::new();
            if let Some(to) = &entry.recipients {
                field(&mut recipients, "circuits", &to.circuits);
                field(&mut recipients, "input", &to.input);
            }
            match &entry.content {
                Content::Notice(notice) => writer.notice(*first, notice, &recipients),
                Content::Run(run) if let Some(marks) = run.marks.as_deref().filter(|marks| marks.revision > 0) => {
                    writer.revision(first + u64::from(entry.span()) - 1, run, marks);
                }
                Content::Run(run) => {
                    let origin = origin(run);
                    let length = entry.item_bytes() + entry.span() as usize * (origin.len() + LINE_BYTES);
                    writer.out.reserve(length.min(bytes));
                    for (offset, item) in (*first..).zip(run.items()).filter(|(offset, _)| *offset > self.after) {
                        writer.item(offset, &origin, &item, &recipients);
                        if writer.out.len() >= bytes {
                            return Some((index, offset));
                        }
                    }
                }
            }
        }
        None
    }
}

/// The fields that all of a run's lines have in common.
fn origin(run: &Run) -> Vec<u8> {
    let mut out = Vec::new();
    let producer = run.marks.as_ref().and_then(|marks| marks.producer.as_ref());
    field(&mut out, "producer", &producer.or(run.origin.as_ref().map(|origin| &origin.producer)));
    field(&mut out, "topic", &run.origin.as_ref().map(|origin| &origin.topic));
    field(&mut out, "epoch", &run.epoch.to_string());
    if let Some(marks) = &run.marks {
        if let Some((start, end)) = marks.window {
            field(&mut out, "window", &Span::of(start, end));
        }
        match &marks.bound {
            Some(bound) => {
                field(&mut out, "bound", &bound.relative);
                if !bound.absolute.is_empty() {
                    field(&mut out, "error", &BTreeMap::from_iter(bound.absolute.iter().map(|(name, it)| (name, it))));
                }
            }
            None => field(&mut out, "final", &!marks.is_provisional),
        }
        write_quality_flags(&mut out, marks);
    }
    out
}

fn write_quality_flags(out: &mut Vec<u8>, marks: &RowMarks) {
    field(out, "missing", &marks.missing);
    if marks.is_approximate {
        field(out, "approximate", &true);
    }
    if marks.is_partial {
        field(out, "partial", &true);
    }
    if marks.attempt > 0 {
        field(out, "attempt", &marks.attempt);
    }
}

#[derive(Serialize)]
struct Span {
    start: String,
    end: String,
}

impl Span {
    fn of(start: Timestamp, end: Timestamp) -> Span {
        Span { start: start.to_string(), end: end.to_string() }
    }
}

fn field<T: Serialize + ?Sized>(out: &mut Vec<u8>, name: &str, value: &T) {
    out.extend_from_slice(b",\"");
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b"\":");
    json(out, value);
}

fn json<T: Serialize + ?Sized>(out: &mut Vec<u8>, value: &T) {
    serde_json::to_writer(out, value).expect("text and numbers can always be written to memory");
}

struct LineWriter<'a> {
    style: LineStyle,
    out: &'a mut Vec<u8>,
    /// The epoch of the entry that is being written, for its event ids.
    epoch: &'a str,
    /// The last time that was formatted, since the items of one batch mostly share their time.
    time: Option<(Timestamp, Vec<u8>)>,
}

impl LineWriter<'_> {
    fn begin(&mut self, offset: u64) {
        if self.style == LineStyle::ServerSentEvents {
            self.out.extend_from_slice(b"id: ");
            json(self.out, &offset);
            self.out.push(b'@');
            self.out.extend_from_slice(self.epoch.as_bytes());
            self.out.extend_from_slice(b"\ndata: ");
        }
        self.out.extend_from_slice(b"{\"offset\":");
        json(self.out, &offset);
    }

    fn end(&mut self) {
        self.out.extend_from_slice(if self.style == LineStyle::Ndjson { b"}\n" } else { b"}\n\n" });
    }

    fn notice(&mut self, offset: u64, notice: &Notice, recipients: &[u8]) {
        let name = match notice.event {
            NoticeEvent::Joined => "joined",
            NoticeEvent::Disconnected => "disconnected",
            NoticeEvent::Reconnected => "reconnected",
            NoticeEvent::Ended => "ended",
            NoticeEvent::Gap(_) => "gap",
            NoticeEvent::Late(_) => "late",
            NoticeEvent::Failed(_) | NoticeEvent::WindowFailed { .. } => "failed",
            NoticeEvent::Revised(_) => unreachable!("a sink turns a revision into a run for any log that is read"),
        };
        self.begin(offset);
        field(self.out, "notice", name);
        field(self.out, "producer", &notice.producer);
        match &notice.event {
            NoticeEvent::Gap(gap) => {
                field(self.out, "lost", &gap.lost);
                field(self.out, "reason", gap.reason.as_str());
                if gap.is_history {
                    field(self.out, "history", &true);
                }
            }
            NoticeEvent::Late(late) => {
                field(self.out, "count", &late.count);
                field(self.out, "epoch", &late.epoch.to_string());
                field(self.out, "first_seq", &late.first_seq);
                field(self.out, "last_seq", &late.last_seq);
                field(self.out, "slice", &Span::of(late.start, late.end));
            }
            NoticeEvent::Failed(reason) => field(self.out, "reason", reason),
            NoticeEvent::WindowFailed { window: (start, end), reason } => {
                field(self.out, "window", &Span::of(*start, *end));
                field(self.out, "reason", reason);
            }
            _ => {}
        }
        self.out.extend_from_slice(recipients);
        self.end();
    }

    /// Writes a revision as one line, at the offset of its last row.
    fn revision(&mut self, offset: u64, run: &Run, marks: &RowMarks) {
        self.begin(offset);
        field(self.out, "notice", "revised");
        if let Some(producer) = &marks.producer {
            field(self.out, "producer", producer);
        }
        field(self.out, "topic", &run.origin.as_ref().map(|origin| &origin.topic));
        if let Some((start, end)) = marks.window {
            field(self.out, "window", &Span::of(start, end));
        }
        field(self.out, "revision", &marks.revision);
        write_quality_flags(self.out, marks);
        self.out.extend_from_slice(b",\"rows\":[");
        for (index, row) in run.items().enumerate() {
            if index > 0 {
                self.out.push(b',');
            }
            self.on_one_line(row.payload);
        }
        self.out.push(b']');
        self.end();
    }

    /// JSON that came over MQTT is kept as it was published, line breaks and all.
    fn on_one_line(&mut self, json: &[u8]) {
        let mut rest = json.trim_ascii();
        while let Some(end) = memchr::memchr2(b'\n', b'\r', rest) {
            self.out.extend_from_slice(&rest[..end]);
            rest = rest[end + 1..].trim_ascii_start();
        }
        self.out.extend_from_slice(rest);
    }

    fn item(&mut self, offset: u64, origin: &[u8], item: &Item<'_>, recipients: &[u8]) {
        self.begin(offset);
        self.out.extend_from_slice(origin);
        self.out.extend_from_slice(b",\"seq\":");
        json(self.out, &item.seq);
        let (time, text) = self.time.get_or_insert((item.time, Vec::new()));
        if *time != item.time || text.is_empty() {
            *time = item.time;
            text.clear();
            write!(text, ",\"time\":\"{time}\"").expect("text can always be written to memory");
        }
        self.out.extend_from_slice(text);
        if item.time_suspect {
            field(self.out, "time_suspect", &true);
        }
        self.out.extend_from_slice(recipients);
        self.payload(item);
        self.end();
    }

    fn payload(&mut self, item: &Item<'_>) {
        let (kind, text) = match item.kind {
            // The producer's provider validated the JSON. Even if it did not, the payload cannot break out of its line.
            PayloadKind::Json => {
                self.out.extend_from_slice(b",\"data\":");
                return self.on_one_line(item.payload);
            }
            PayloadKind::Text => ("text", String::from_utf8_lossy(item.payload)),
            PayloadKind::Xml => ("xml", String::from_utf8_lossy(item.payload)),
            PayloadKind::Bytes => ("base64", STANDARD.encode(item.payload).into()),
        };
        field(self.out, "type", kind);
        field(self.out, "data", &text);
    }
}
