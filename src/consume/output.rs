//! The ways in which a circuit's lines are printed. In each, an item is one line or one row.

use std::borrow::Cow;
use std::io::{self, Write};

use clap::ValueEnum;
use hourglass_client::{Item, Line, Notice, NoticeKind, Payload};

use super::rows::{Layout, Rows};
use crate::terminal::{counted, printable, say};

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

/// A file that is out of order may give thousands of notices. The first few are shown, and then only totals.
#[derive(Default)]
struct Latecomers {
    notices: u64,
    readings: u64,
}

impl Latecomers {
    const SHOWN: u64 = 5;

    /// Gives whether to show the notice itself.
    fn count(&mut self, notice: &Notice) -> bool {
        (self.notices, self.readings) = (self.notices + 1, self.readings.saturating_add(notice.count.unwrap_or(1)));
        if self.notices.is_multiple_of(1000) {
            self.sum_up();
        }
        self.notices <= Self::SHOWN
    }

    fn sum_up(&self) {
        let count = counted(self.readings, "reading");
        say(format!(
            "late: {count} in all; for a file that is not in order of time, set --lateness to all that it spans"
        ));
    }
}

impl Drop for Latecomers {
    fn drop(&mut self) {
        if self.notices > Self::SHOWN {
            self.sum_up();
        }
    }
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

fn caveat(row: &Item) -> Option<String> {
    let what = match () {
        () if !row.is_final => return None,
        () if !row.missing.is_empty() && row.bound.is_some() => {
            return Some(format!("the bound does not cover what has yet to come from {}", row.missing.join(", ")));
        }
        () if !row.missing.is_empty() => format!("final without {}", row.missing.join(", ")),
        () if row.approximate => "estimated from a sample".to_owned(),
        () => return None,
    };
    Some(
        row.window
            .as_ref()
            .map_or(format!("some rows are {what}"), |it| format!("the window that ends at {} is {what}", it.end)),
    )
}

/// A provisional row, which could otherwise not be told from a final one.
fn marked(row: &Item) -> String {
    let (object, missing) = (row.data.to_string(), serde_json::json!(row.missing));
    let fields = object.trim_end().strip_suffix('}').unwrap_or("{").trim_end();
    format!(r#"{fields}{}"_final":false,"_missing":{missing}}}"#, if fields.ends_with('{') { "" } else { "," })
}

fn in_words(notice: &Notice) -> Option<String> {
    let producer = notice.producer.as_deref().unwrap_or("this circuit");
    Some(match notice.kind {
        NoticeKind::Gap => {
            let lost = notice.lost.map_or("an unknown number of items".into(), |lost| counted(lost, "item"));
            format!("gap: lost {lost} from {producer}: {}", notice.reason.as_deref().unwrap_or("no reason was given"))
        }
        NoticeKind::Late => {
            let count = counted(notice.count.unwrap_or(1), "reading");
            format!(
                "late: {count} from {producer} came after the rows for that time were final; a window waits \
                 --lateness for a producer that is running, and not at all for one that has ended"
            )
        }
        NoticeKind::Joined => format!("{producer} joined"),
        NoticeKind::Disconnected => format!("{producer} disconnected"),
        NoticeKind::Reconnected => format!("{producer} reconnected"),
        NoticeKind::Ended => format!("{producer} ended"),
        _ => return None,
    })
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
        Payload::Xml(xml) => xml_on_one_line(xml).into(),
        Payload::Bytes(_) => payload.to_string().into(),
        _ => as_json(payload),
    }
}

/// The same document to an XML parser: a break in text becomes a reference, and one in markup a space.
fn xml_on_one_line(xml: &str) -> String {
    let xml = xml.trim().replace("\r\n", "\n").replace('\r', "\n");
    let (mut line, mut rest, mut depth) = (String::new(), xml.as_str(), 0_usize);
    while !rest.is_empty() {
        let through = |close: &str| rest.find(close).map_or(rest.len(), |at| at + close.len());
        let (length, line_break) = if rest.starts_with("<![CDATA[") {
            (through("]]>"), "]]>&#10;<![CDATA[")
        } else if rest.starts_with("<!--") {
            (through("-->"), " ")
        } else if rest.starts_with("<?") {
            (through("?>"), " ")
        } else if rest.starts_with('<') {
            let tag = &rest[..tag_length(rest)];
            if tag.starts_with("</") {
                depth = depth.saturating_sub(1);
            } else if !tag.starts_with("<!") && !tag.ends_with("/>") {
                depth += 1;
            }
            (tag.len(), " ")
        } else {
            (rest.find('<').unwrap_or(rest.len()), if depth == 0 { "" } else { "&#10;" })
        };
        line += &rest[..length].replace('\n', line_break);
        rest = &rest[length..];
    }
    line
}

/// Through the first `>` that is not in an attribute's value.
fn tag_length(tag: &str) -> usize {
    let mut quote = None;
    for (at, byte) in tag.bytes().enumerate() {
        match (quote, byte) {
            (None, b'>') => return at + 1,
            (None, b'"' | b'\'') => quote = Some(byte),
            (Some(open), _) if open == byte => quote = None,
            _ => {}
        }
    }
    tag.len()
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
    fn xml_on_one_line_is_the_same_document() {
        let xml = "<?xml version='1.0'?>\r\n<a\nb='>\n'>x\r\n<c/><!-- it's\n--><![CDATA[<\n]]></a>\n<!---->";
        let line = "<?xml version='1.0'?><a b='> '>x&#10;<c/><!-- it's --><![CDATA[<]]>&#10;<![CDATA[]]></a><!---->";
        assert_eq!(xml_on_one_line(xml), line);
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
