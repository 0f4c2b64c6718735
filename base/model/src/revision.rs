//! New rows for a window that was already final.
//!
//! A revision travels, and is stored, as one notice, so nothing on the way can split it. A consumer's log holds it as
//! one run with an offset for each row, since a reader without an envelope gets each row as an item.

use std::sync::Arc;

use crate::{PayloadKind, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Epoch;
use crate::entry::{Origin, RowMarks, Run};
use crate::items::{PackedItem, Packer};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    /// The origin of the rows that the revision replaces. An engine leaves it out if those rows were its own.
    pub origin: Option<Origin>,
    /// Differs from the epoch of any other run, so that the new rows have identities of their own.
    pub epoch: Epoch,
    /// The marks hold the window and the revision number.
    pub marks: RowMarks,
    /// The new rows, as JSON objects.
    pub rows: Vec<String>,
}

impl Revision {
    /// The time of each of its rows.
    pub fn time(&self) -> Timestamp {
        Timestamp::from_micros(self.marks.window.unwrap_or_default().1.as_micros().saturating_sub(1))
    }

    /// The rows as a run of items. If there are no rows, the run has one empty item.
    pub fn to_run(&self) -> Run {
        Run { marks: Some(Arc::new(self.marks.clone())), ..self.pack(|row| row.to_vec()) }
    }

    /// The rows as a run for an operator or a module, which gets each row's marks as extra fields.
    pub fn to_plain_run(&self) -> Run {
        self.pack(|row| self.marks.add_to(row).unwrap_or_else(|| row.to_vec()))
    }

    fn pack(&self, payload_of: impl Fn(&[u8]) -> Vec<u8>) -> Run {
        let mut packer = Packer::default();
        for row in self.rows.iter().map(String::as_str).chain(self.rows.is_empty().then_some("")) {
            let payload = &payload_of(row.as_bytes());
            packer.push(PackedItem { skipped: 0, kind: PayloadKind::Json, time: None, suspect: false, payload });
        }
        let items = packer.finish().expect("the packer was given at least one item");
        Run { origin: self.origin.clone(), ..Run::new(self.epoch, 1, self.time(), items) }
    }
}

impl RowMarks {
    /// Adds the marks to a row as fields, for an output that has no envelope. Returns `None` if there is nothing to
    /// add. An empty `row` is a withdrawal.
    pub fn add_to(&self, row: &[u8]) -> Option<Vec<u8>> {
        let mut fields = Vec::new();
        if let Some((start, end)) = self.window.filter(|_| self.revision > 0) {
            fields.push(("_revision", json!(self.revision)));
            fields.extend([("_window_start", json!(start.to_string())), ("_window_end", json!(end.to_string()))]);
            fields.extend(self.producer.as_ref().map(|producer| ("_producer", json!(producer))));
            if row.is_empty() {
                fields.push(("_withdrawn", json!(true)));
            }
        }
        if !self.missing.is_empty() && !self.is_provisional && self.bound.is_none() {
            fields.push(("_missing", json!(self.missing)));
        }
        let row = str::from_utf8(row).ok().filter(|_| !fields.is_empty())?;
        Some(crate::with_fields(row, fields).into_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain(rows: &[&str]) -> Vec<String> {
        let window = Some((Timestamp::from_micros(0), Timestamp::from_micros(1_000_000)));
        let marks = RowMarks { window, revision: 2, ..RowMarks::default() };
        let rows = rows.iter().map(|row| row.to_string()).collect();
        let run = Revision { origin: None, epoch: Epoch(1), marks, rows }.to_plain_run();
        run.items().map(|item| String::from_utf8(item.payload.to_vec()).unwrap()).collect()
    }

    #[test]
    fn without_an_envelope_each_row_names_its_revision_and_a_withdrawal_is_one_item() {
        let start = Timestamp::from_micros(0);
        let end = Timestamp::from_micros(1_000_000);
        let marks = format!(r#""_revision":2,"_window_start":"{start}","_window_end":"{end}""#);
        assert_eq!(plain(&[r#"{"n":1}"#, "{}"]), [format!(r#"{{"n":1,{marks}}}"#), format!("{{{marks}}}")]);
        assert_eq!(plain(&[]), [format!(r#"{{{marks},"_withdrawn":true}}"#)]);
    }
}
