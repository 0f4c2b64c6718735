//! The sink that prints a circuit's lines as text. In every format, an item is one line or one row.

mod cells;
mod remarks;
mod revisions;
mod rows;
mod stalled;
mod xml;

use std::borrow::Cow;
use std::io::{self, Write};

use clap::ValueEnum;
use hourglass_client::{Item, Line, NoticeKind, Payload};
use hourglass_connector::{Cursor, Page, RangeEnd, Reporter, Sink, SinkError, counted};
use hourglass_model::with_fields;
use serde_json::json;

pub use self::cells::fields_in_order;
use self::remarks::{LateNotices, caveat, describe};
use self::rows::{Layout, Rows};
use self::stalled::StalledRows;
use crate::terminal::printable;

/// How many partial windows get a message each. To a query that reads from now on, every window of an old file is partial.
const NAMED_PARTIAL_WINDOWS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// One JSON value a line; XML and text become strings
    Jsonl,
    /// _time, _producer, and a column for each field
    Csv,
    /// The same columns, aligned for people
    Table,
}

#[derive(Clone, Copy, Default)]
pub struct TextOptions {
    /// `None` prints each payload as it is.
    pub format: Option<Format>,
    /// Prints each line as the node sent it, and notices too.
    pub envelope: bool,
    pub is_terminal: bool,
    pub shows_provisional: bool,
    /// Whether the circuit has an `until`.
    pub has_until: bool,
    /// The sink is full after this many items.
    pub count: Option<u64>,
}

pub struct TextSink<W> {
    writer: W,
    reporter: Reporter,
    style: Style,
    is_terminal: bool,
    shows_provisional: bool,
    /// The number of items still to print, if there is a limit.
    remaining: Option<u64>,
    /// The last message about a final row that is partial, estimated or missing producers.
    caveat: String,
    partial_windows: u64,
    late: LateNotices,
    stalled: StalledRows,
    /// The number of rows that were left out because the range ended before they could be decided.
    undecided: u64,
}

enum Style {
    Envelope,
    Payload,
    Json,
    Rows(Rows),
}

impl<W: Write + Send> Sink for TextSink<W> {
    fn write(&mut self, page: &Page) -> Result<Cursor, SinkError> {
        let mut done = page.through.clone();
        for line in &page.lines {
            self.write_line(line)?;
            if self.is_full() {
                done = page.cursor_after(line);
                break;
            }
        }
        self.flush()?;
        Ok(done)
    }

    fn is_full(&self) -> bool {
        self.remaining == Some(0)
    }

    fn end_range(&mut self, end: RangeEnd) -> Result<(), SinkError> {
        match end {
            RangeEnd::Complete => self.report_undecided_rows(),
            RangeEnd::Abandoned => self.write_stalled_rows()?,
        }
        Ok(())
    }
}

impl TextSink<Vec<u8>> {
    /// Removes and returns what has been printed.
    pub(crate) fn take_text(&mut self) -> String {
        String::from_utf8(std::mem::take(&mut self.writer)).expect("only strings are written")
    }
}

impl<W: Write> TextSink<W> {
    pub fn new(writer: W, options: TextOptions, reporter: Reporter) -> Self {
        let rows =
            |layout| Style::Rows(Rows::new(layout, options.shows_provisional, !options.has_until, options.is_terminal));
        let style = match options.format {
            _ if options.envelope => Style::Envelope,
            None => Style::Payload,
            Some(Format::Jsonl) => Style::Json,
            Some(Format::Csv) => rows(Layout::Csv),
            Some(Format::Table) => rows(Layout::Table),
        };
        Self {
            writer,
            style,
            is_terminal: options.is_terminal,
            shows_provisional: options.shows_provisional,
            remaining: options.count,
            caveat: String::new(),
            partial_windows: 0,
            late: LateNotices::new(reporter.clone()),
            stalled: StalledRows::default(),
            undecided: 0,
            reporter,
        }
    }

    fn write_line(&mut self, line: &Line) -> io::Result<()> {
        match line {
            Line::Item(item) if !item.is_final && !self.shows_provisional => {
                self.undecided += u64::from(item.missing.is_empty());
                item.attempt.map_or(Ok(()), |attempt| self.stalled.hold(attempt, line))
            }
            Line::Item(item) => {
                self.stalled.clear();
                self.remaining = self.remaining.map(|remaining| remaining - 1);
                self.write_item(item)
            }
            _ if matches!(self.style, Style::Envelope) => self.write_text(line.raw()),
            Line::Notice(notice) => {
                let message = describe(notice).unwrap_or_else(|| line.raw().to_owned());
                match notice.kind {
                    NoticeKind::Revised => {
                        revisions::as_items(notice, line.raw()).iter().try_for_each(|item| self.write_item(item))
                    }
                    // The failure of the whole circuit is the command's error.
                    NoticeKind::Failed if notice.window.is_none() => Ok(()),
                    NoticeKind::Late if !self.late.count(notice) => Ok(()),
                    NoticeKind::Gap => self.flush().map(|()| self.reporter.gap(message)),
                    _ => self.remark(&message),
                }
            }
            _ => self.remark(line.raw()),
        }
    }

    /// Flushes first, so that the message appears after the lines that came before it.
    fn remark(&mut self, text: &str) -> io::Result<()> {
        self.flush()?;
        self.reporter.info(text);
        Ok(())
    }

    fn write_item(&mut self, item: &Item) -> io::Result<()> {
        if item.bound.is_some() && item.missing.is_empty() && !self.caveat.is_empty() {
            self.remark("every producer has reported")?;
            self.caveat.clear();
        } else if let Some(caveat) =
            caveat(item).filter(|it| *it != self.caveat && !matches!(self.style, Style::Envelope))
        {
            let is_only_partial = item.partial && item.missing.is_empty() && !item.approximate;
            self.partial_windows += u64::from(is_only_partial);
            let text = match self.partial_windows {
                count if !is_only_partial || count <= NAMED_PARTIAL_WINDOWS => Some(caveat.as_str()),
                count if count == NAMED_PARTIAL_WINDOWS + 1 => Some("more windows are partial; --envelope marks each"),
                _ => None,
            };
            match (text, &self.style) {
                (None, _) => {}
                // A flush would print the header before this row has added its columns.
                (Some(text), Style::Rows(rows)) if rows.awaits_header() => self.reporter.info(text),
                (Some(text), _) => self.remark(text)?,
            }
            self.caveat = caveat;
        }
        let text = match &mut self.style {
            Style::Envelope => item.raw().into(),
            Style::Rows(rows) => return rows.push(item),
            _ if !item.is_final || (!item.missing.is_empty() && item.bound.is_none()) => marked(item).into(),
            Style::Payload => on_one_line(&item.data),
            Style::Json => as_json(&item.data),
        };
        self.write_text(&text)
    }

    fn write_text(&mut self, text: &str) -> io::Result<()> {
        let text = if self.is_terminal { printable(text) } else { Cow::Borrowed(text) };
        self.writer.write_all(text.as_bytes())?;
        self.writer.write_all(b"\n")
    }

    /// Prints the provisional rows of a range that is abandoned.
    fn write_stalled_rows(&mut self) -> io::Result<()> {
        let mut stalled = std::mem::take(&mut self.stalled);
        let mut count = 0u64;
        stalled.take(|item| {
            count += 1;
            self.write_item(&item)?;
            if count.is_multiple_of(4096) { self.flush() } else { Ok(()) }
        })?;
        self.flush()
    }

    fn report_undecided_rows(&self) {
        if self.undecided > 0 {
            self.reporter.info(format!(
                "{} provisional, since the range ended before an absence could be decided; --provisional prints them",
                counted(self.undecided, "row") + if self.undecided == 1 { " stays" } else { " stay" }
            ));
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Style::Rows(rows) = &mut self.style {
            rows.write_to(&mut self.writer, &self.reporter)?;
        }
        self.writer.flush()
    }
}

/// Adds `_missing`, and `_final` if it is false, so that the row can be told from a complete one.
fn marked(row: &Item) -> String {
    let marks =
        (!row.is_final).then_some(("_final", json!(false))).into_iter().chain([("_missing", json!(row.missing))]);
    with_fields(&row.data.to_string(), marks)
}

fn as_json(payload: &Payload) -> Cow<'_, str> {
    match payload {
        Payload::Json(json) => json.get().into(),
        other => serde_json::Value::String(other.to_string()).to_string().into(),
    }
}

fn on_one_line(payload: &Payload) -> Cow<'_, str> {
    match payload {
        // The NUL that ends a C string is no part of a line.
        Payload::Text(text) if text.ends_with('\0') && !text.contains(['\n', '\r']) => {
            text.trim_end_matches('\0').into()
        }
        Payload::Xml(text) | Payload::Text(text) if !text.contains(['\n', '\r']) => text.into(),
        Payload::Xml(document) => xml::on_one_line(document).into(),
        Payload::Bytes(_) => payload.to_string().into(),
        _ => as_json(payload),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Prints each batch of payload fields, flushing between batches.
    fn printed(format: Option<Format>, batches: &[&[&str]]) -> String {
        let mut output =
            TextSink::new(Vec::new(), TextOptions { format, ..TextOptions::default() }, Reporter::new(drop));
        for batch in batches {
            for fields in *batch {
                let line = format!(r#"{{"offset":1,"producer":"p/s","time":"T",{fields}}}"#);
                output.write_line(&Line::parse(line).unwrap()).unwrap();
            }
            output.flush().unwrap();
        }
        String::from_utf8(output.writer).unwrap()
    }

    #[test]
    fn a_sink_that_fills_within_a_page_is_done_only_through_its_last_item() {
        let options = TextOptions { count: Some(2), ..TextOptions::default() };
        let mut sink = TextSink::new(Vec::new(), options, Reporter::new(drop));
        let lines = (1..=3).map(|n| Line::parse(format!(r#"{{"offset":{n},"data":{n}}}"#)).unwrap()).collect();
        let done = sink.write(&Page { lines, through: Cursor { offset: Some(3), log: Some("log".into()) } }).unwrap();
        assert_eq!(done, Cursor { offset: Some(2), log: Some("log".into()) });
        assert!(sink.is_full());
        assert_eq!(sink.take_text(), "1\n2\n");
    }

    #[test]
    fn every_payload_takes_one_line() {
        let items = [r#""data":{"b":1.50,"a":2}"#, r#""type":"text","data":"a\\b""#, r#""type":"text","data":"a\nb""#];
        assert_eq!(printed(None, &[&items]), "{\"b\":1.50,\"a\":2}\na\\b\n\"a\\nb\"\n");
        assert_eq!(printed(Some(Format::Jsonl), &[&items[1..2]]), "\"a\\\\b\"\n");
    }

    #[test]
    fn csv_text_stays_text_in_a_spreadsheet() {
        let item = r#""data":{"=h":"=1+1","n":-1.50,"q":"a,\"b\"\n","none":null,"deep":{"x":[1]},"_time":"-3"}"#;
        assert_eq!(
            printed(Some(Format::Csv), &[&[item]]),
            "_time,_producer,'=h,n,q,none,deep,data._time\nT,p/s,'=1+1,-1.50,\"a,\"\"b\"\"\n\",,\"{\"\"x\"\":[1]}\",-3\n"
        );
    }

    #[test]
    fn a_field_that_appears_later_is_not_dropped() {
        let batches: [&[&str]; 2] = [&[r#""data":{"a":1}"#, r#""data":{"b":2}"#], &[r#""data":{"c":3,"a":4}"#]];
        assert_eq!(printed(Some(Format::Csv), &batches), "_time,_producer,a,b\nT,p/s,1,\nT,p/s,,2\nT,p/s,4,,3\n");
        assert!(
            printed(Some(Format::Table), &batches).ends_with("_time  _producer  a  b  c\nT      p/s        4     3\n")
        );
    }
}
