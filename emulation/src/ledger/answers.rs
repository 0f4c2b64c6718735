//! What a query's consumer has read, with the revisions applied.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_client::{Item, Line, Notice, NoticeKind};
use hourglass_model::Timestamp;

#[derive(Default)]
pub(super) struct Answers {
    /// The final rows as they first came, each with when it was read.
    first_rows: Vec<(Duration, Item)>,
    /// The producer and the JSON of each row that has not been replaced, by its time and the start of its window.
    current: BTreeMap<(Timestamp, Timestamp), Vec<(String, String)>>,
    provisional_rows: u64,
    revisions: u64,
    late_readings: u64,
    failure: Option<String>,
}

fn time_of(text: &str) -> Timestamp {
    text.parse().unwrap_or_default()
}

impl Answers {
    /// Returns whether the line is a query's result, and not a notice about a producer.
    pub(super) fn read(&mut self, line: &Line, now: Duration) -> bool {
        match line {
            Line::Item(row) if row.is_final => {
                let start = row.window.as_ref().map_or(&row.time, |window| &window.start);
                let rows = self.current.entry((time_of(&row.time), time_of(start))).or_default();
                rows.push((row.producer.clone(), row.data.to_string()));
                self.first_rows.push((now, row.clone()));
            }
            Line::Item(_) => self.provisional_rows += 1,
            Line::Notice(notice) => match notice.kind {
                NoticeKind::Revised => self.revise(notice),
                NoticeKind::Failed => self.failure.clone_from(&notice.reason),
                NoticeKind::Late => self.late_readings += notice.count.unwrap_or(1),
                _ => return false,
            },
            _ => return false,
        }
        true
    }

    fn revise(&mut self, Notice { window, producer, rows, .. }: &Notice) {
        let Some(window) = window else { return self.failure = Some("a revision names no window".to_owned()) };
        let time = Timestamp::from_micros(time_of(&window.end).as_micros() - 1);
        let current = self.current.entry((time, time_of(&window.start))).or_default();
        current.retain(|(own, _)| producer.as_ref().is_some_and(|producer| producer != own));
        current.extend(rows.iter().map(|row| (producer.clone().unwrap_or_default(), row.to_string())));
        self.revisions += 1;
    }

    pub(super) fn first_rows(&self) -> &[(Duration, Item)] {
        &self.first_rows
    }

    /// The time and the JSON of each final row that no revision has replaced, and of those that revisions brought.
    pub(super) fn current_rows(&self) -> impl DoubleEndedIterator<Item = (Timestamp, &str)> {
        self.current.iter().flat_map(|((time, _), rows)| rows.iter().map(|(_, json)| (*time, json.as_str())))
    }

    pub(super) fn provisional_rows(&self) -> u64 {
        self.provisional_rows
    }

    pub(super) fn revisions(&self) -> u64 {
        self.revisions
    }

    pub(super) fn late_readings(&self) -> u64 {
        self.late_readings
    }

    pub(super) fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_replaces_only_the_rows_of_its_window_and_its_producer() {
        let window = r#""window":{"start":"2020-01-01T00:00:00Z","end":"2020-01-01T00:00:01Z"}"#;
        let row = |producer: &str, n: u8| {
            format!(
                r#"{{"offset":1,"producer":"{producer}","topic":"t","epoch":"0","seq":1,"time":"2020-01-01T00:00:00.999999Z",{window},"final":true,"data":{n}}}"#
            )
        };
        let revision = |more: &str| format!(r#"{{"offset":2,"notice":"revised",{window},"revision":1,{more}}}"#);
        let mut answers = Answers::default();
        let mut current_after = |line: String| {
            assert!(answers.read(&Line::parse(line).unwrap(), Duration::ZERO));
            String::from_iter(answers.current_rows().map(|(_, json)| json))
        };
        assert_eq!([current_after(row("a/s", 1)), current_after(row("b/s", 2))], ["1", "12"]);
        assert_eq!(current_after(revision(r#""producer":"a/s","rows":[3,4]"#)), "234");
        assert_eq!(current_after(revision(r#""rows":[]"#)), "");
    }
}
