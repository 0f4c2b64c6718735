//! The ways in which a circuit's lines are printed. In each, an item is one line or one row.

use std::borrow::Cow;
use std::io::{self, Write};

use clap::ValueEnum;
use hourglass_client::{Item, Line, NoticeKind, Payload};

use super::remarks::{Latecomers, caveat, in_words};
use super::rows::{Layout, Rows};
use super::xml;
use crate::terminal::{printable, say};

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
    late: Latecomers,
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
    ) -> Self {
        let style = match format {
            _ if envelope => Style::Envelope,
            None => Style::Payload,
            Some(Format::Jsonl) => Style::Json,
            Some(Format::Csv) => Style::Rows(Rows::new(Layout::Csv, shows_provisional)),
            Some(Format::Table) => Style::Rows(Rows::new(Layout::Table, shows_provisional)),
        };
        Self { writer, style, is_terminal, shows_provisional, caveat: String::new(), late: Latecomers::default() }
    }

    /// Gives whether it printed an item.
    pub(crate) fn write(&mut self, line: &Line) -> io::Result<bool> {
        match line {
            Line::Item(item) if !item.is_final && !self.shows_provisional => return Ok(false),
            Line::Item(item) if item.bound.is_some() && item.missing.is_empty() && !self.caveat.is_empty() => {
                self.flush()?;
                say("every producer has reported");
                self.caveat.clear();
            }
            Line::Item(item)
                if let Some(caveat) =
                    caveat(item).filter(|it| *it != self.caveat && !matches!(self.style, Style::Envelope)) =>
            {
                self.flush()?;
                say(&caveat);
                self.caveat = caveat;
            }
            _ => {}
        }
        self.print(line).map(|()| matches!(line, Line::Item(_)))
    }

    fn print(&mut self, line: &Line) -> io::Result<()> {
        let text = match (&mut self.style, line) {
            (Style::Envelope, _) => line.raw().into(),
            (Style::Payload | Style::Json, Line::Item(item)) if !item.is_final => marked(item).into(),
            (Style::Payload, Line::Item(item)) => on_one_line(&item.data),
            (Style::Json, Line::Item(item)) => as_json(&item.data),
            (Style::Rows(rows), Line::Item(item)) => return rows.push(item, self.is_terminal),
            (_, Line::Notice(notice)) if notice.kind == NoticeKind::Failed => return Ok(()),
            (_, Line::Notice(notice)) if notice.kind == NoticeKind::Late && !self.late.count(notice) => return Ok(()),
            (_, other) => {
                // What came before the notice is shown before it.
                self.flush()?;
                say(if let Line::Notice(notice) = other { in_words(notice) } else { None }
                    .as_deref()
                    .unwrap_or(other.raw()));
                return Ok(());
            }
        };
        writeln!(self.writer, "{}", if self.is_terminal { printable(&text) } else { Cow::Borrowed(&*text) })
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        if let Style::Rows(rows) = &mut self.style {
            rows.write_to(&mut self.writer)?;
        }
        self.writer.flush()
    }
}

/// A provisional row, which could otherwise not be told from a final one.
fn marked(row: &Item) -> String {
    let (object, missing) = (row.data.to_string(), serde_json::json!(row.missing));
    let fields = object.trim_end().strip_suffix('}').unwrap_or("{").trim_end();
    format!(r#"{fields}{}"_final":false,"_missing":{missing}}}"#, if fields.ends_with('{') { "" } else { "," })
}

fn as_json(payload: &Payload) -> Cow<'_, str> {
    match payload {
        Payload::Json(json) => json.get().into(),
        other => serde_json::Value::String(other.to_string()).to_string().into(),
    }
}

fn on_one_line(payload: &Payload) -> Cow<'_, str> {
    match payload {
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
        let mut output = Output::new(Vec::new(), format, false, false, false);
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
