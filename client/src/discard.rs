//! A report of readings that a proxy discarded.

use serde::Serialize;

/// Readings that were dropped, skipped or given up outside the node, for
/// [`Client::report_discard`](crate::Client::report_discard).
///
/// ```
/// let discard = hourglass_client::Discard::new("oximeter", "bad checksum", Some(3)).detail("check the cable");
/// ```
#[derive(Clone, Debug, Serialize)]
pub struct Discard {
    source: String,
    reason: String,
    count: Option<u64>,
    detail: Option<String>,
    key: Option<String>,
}

impl Discard {
    /// The node keeps one count for each source and reason, so neither should vary from report to report. `count` is
    /// `None` if it is not known how many readings there were.
    pub fn new(source: &str, reason: &str, count: Option<u64>) -> Self {
        Self { source: source.into(), reason: reason.into(), count, detail: None, key: None }
    }

    /// What is particular to this report, such as a line number. The node shows the latest.
    #[must_use]
    pub fn detail(self, detail: &str) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    /// Makes it safe to send again: a report with the same key as the last for its source and reason is not counted.
    #[must_use]
    pub fn key(self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self }
    }
}
