//! The ways in which a circuit's lines are printed. In each, an item is one line or one row.

use std::borrow::Cow;
use std::io::{self, Write};

use clap::ValueEnum;
use hourglass_client::{Item, Line, NoticeKind, Payload};
use hourglass_model::with_fields;
use serde_json::json;

use super::remarks::{Latecomers, caveat, in_words};
use super::rows::{Layout, Rows};
use super::stalled::StalledRows;
use super::{revisions, xml};
use crate::terminal::{counted, printable, say};

/// Every window of an old file is partial to a query that reads from now on.
const NAMED_PARTIAL_WINDOWS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    /// One JSON value a line; XML and text become strings
    Jsonl,
    /// _time, _producer, and a column for each field
    Csv,
    /// The same columns, aligned for people
    Table,
}

/// Prints lines. Nothing is sure to have been written until `flush` returns.
pub(crate) struct Output<W> {
    writer: W,
    style: Style,
    is_terminal: bool,
    shows_provisional: bool,
    /// What was last said of a final row that is not all that it might be.
    caveat: String,
    partial_windows: u64,
    late: Latecomers,
    stalled: StalledRows,
    /// The rows that were left out since the range ended before they could be decided, and the windows that failed.
    undecided: u64,
    failed_windows: u64,
}

enum Style {
    Envelope,
    Payload,
    Json,
    Rows(Rows),
}

impl<W: Write> Output<W> {
    pub(crate) fn new(
        writer: W,
        format: Option<Format>,
        envelope: bool,
        is_terminal: bool,
        shows_provisional: bool,
        is_standing: bool,
    ) -> Self {
        let style = match format {
            _ if envelope => Style::Envelope,
            None => Style::Payload,
            Some(Format::Jsonl) => Style::Json,
            Some(Format::Csv) => Style::Rows(Rows::new(Layout::Csv, shows_provisional, is_standing)),
            Some(Format::Table) => Style::Rows(Rows::new(Layout::Table, shows_provisional, is_standing)),
        };
        let (caveat, late, stalled) = Default::default();
        Self {
            writer,
            style,
            is_terminal,
            shows_provisional,
            caveat,
            partial_windows: 0,
            late,
            stalled,
            undecided: 0,
            failed_windows: 0,
        }
    }

    /// Gives whether it printed an item.
    pub(crate) fn write(&mut self, line: &Line) -> io::Result<bool> {
        let has_envelope = matches!(self.style, Style::Envelope);
        match line {
            Line::Item(item) if !item.is_final && !self.shows_provisional => {
                self.undecided += u64::from(item.missing.is_empty());
                item.attempt.map_or(Ok(()), |attempt| self.stalled.hold(attempt, line))?;
                return Ok(false);
            }
            Line::Item(item) => {
                self.stalled.clear();
                self.write_item(item)?;
                return Ok(true);
            }
            Line::Notice(notice) if notice.kind == NoticeKind::Failed => {
                self.failed_windows += u64::from(notice.window.is_some())
            }
            _ => {}
        }
        match line {
            _ if has_envelope => self.write_text(line.raw())?,
            Line::Notice(notice) if notice.kind == NoticeKind::Revised => {
                revisions::as_items(notice, line.raw()).iter().try_for_each(|item| self.write_item(item))?;
            }
            Line::Notice(notice) if notice.kind == NoticeKind::Failed && notice.window.is_none() => {}
            Line::Notice(notice) if notice.kind == NoticeKind::Late && !self.late.count(notice) => {}
            Line::Notice(notice) => self.remark(in_words(notice).as_deref().unwrap_or(line.raw()))?,
            _ => self.remark(line.raw())?,
        }
        Ok(false)
    }

    /// What came before a remark is shown before it.
    fn remark(&mut self, text: &str) -> io::Result<()> {
        self.flush()?;
        say(text);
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
                // A flush would fix the header before this row has added its columns.
                (Some(text), Style::Rows(rows)) if rows.awaits_header() => say(text),
                (Some(text), _) => self.remark(text)?,
            }
            self.caveat = caveat;
        }
        let text = match &mut self.style {
            Style::Envelope => item.raw().into(),
            Style::Rows(rows) => return rows.push(item, self.is_terminal),
            _ if !item.is_final || (!item.missing.is_empty() && item.bound.is_none()) => marked(item).into(),
            Style::Payload => on_one_line(&item.data),
            Style::Json => as_json(&item.data),
        };
        self.write_text(&text)
    }

    fn write_text(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.writer, "{}", if self.is_terminal { printable(text) } else { Cow::Borrowed(text) })
    }

    /// Call when a range is given up on, to print what there is of it.
    pub(crate) fn write_stalled_rows(&mut self) -> io::Result<()> {
        let mut stalled = std::mem::take(&mut self.stalled);
        let mut count = 0u64;
        stalled.take(|item| {
            count += 1;
            self.write_item(&item)?;
            if count.is_multiple_of(4096) { self.flush() } else { Ok(()) }
        })?;
        self.flush()
    }

    /// Call when a range is complete. Gives how many of its windows failed.
    pub(crate) fn sum_up(&self) -> u64 {
        if self.undecided > 0 {
            say(format!(
                "{} provisional, since the range ended before an absence could be decided; --provisional prints them",
                counted(self.undecided, "row") + if self.undecided == 1 { " stays" } else { " stay" }
            ));
        }
        self.failed_windows
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        if let Style::Rows(rows) = &mut self.style {
            rows.write_to(&mut self.writer)?;
        }
        self.writer.flush()
    }
}

/// A row that lacks producers, which could otherwise not be told from a whole one.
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
        let mut output = Output::new(Vec::new(), format, false, false, false, true);
        for batch in batches {
            for fields in *batch {
                let line = format!(r#"{{"offset":1,"producer":"p/s","time":"T",{fields}}}"#);
                output.write(&Line::parse(line).unwrap()).unwrap();
            }
            output.flush().unwrap();
        }
        String::from_utf8(output.writer).unwrap()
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
