//! The discarded readings that a proxy has yet to report to its node.

use std::collections::VecDeque;

use hourglass_runtime::random;
use serde::{Deserialize, Serialize};

use crate::Discard;

/// Once there are this many reports, those without a count are merged too.
const MAX_REPORTS: usize = 64;

/// Counts with the same reason are added up until their report is first sent. After that the report and its idempotency
/// key never change, so the node counts it once however often it is sent.
#[derive(Default, Serialize, Deserialize)]
pub struct Unreported {
    reports: VecDeque<Report>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    reason: String,
    count: Option<u64>,
    detail: String,
    is_sent: bool,
    key: Option<String>,
}

impl Unreported {
    pub fn add(&mut self, reason: &str, count: Option<u64>, detail: String) {
        let can_merge = count.is_some() || self.reports.len() >= MAX_REPORTS;
        let is_alike = |it: &&mut Report| !it.is_sent && it.reason == reason && it.count.is_some() == count.is_some();
        match self.reports.iter_mut().find(is_alike).filter(|_| can_merge) {
            Some(report) => {
                report.count = report.count.zip(count).map(|(before, more)| before.saturating_add(more));
                report.detail = detail;
            }
            None => self.reports.push_back(Report { reason: reason.into(), count, detail, is_sent: false, key: None }),
        }
    }

    /// The report to send next. It is given again until [`remove_oldest`](Self::remove_oldest) is called.
    pub fn oldest(&mut self) -> Option<Report> {
        let report = self.reports.front_mut()?;
        if !report.is_sent {
            report.is_sent = true;
            report.key = random::hex_id().ok();
        }
        Some(report.clone())
    }

    pub fn remove_oldest(&mut self) {
        self.reports.pop_front();
    }

    pub fn is_empty(&self) -> bool {
        self.reports.is_empty()
    }
}

impl Report {
    pub fn into_discard(self, source: &str) -> Discard {
        let Report { reason, count, detail, key, .. } = self;
        Discard { source: source.into(), reason, count, detail: Some(detail), key }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_add_up_but_never_change_a_report_that_was_sent() {
        let mut unreported = Unreported::default();
        for count in [1, 2] {
            unreported.add("bad line", Some(count), String::new());
        }
        let first = unreported.oldest().unwrap();
        unreported.add("bad line", Some(4), String::new());
        let again = unreported.oldest().unwrap();
        assert_eq!((again.count, &again.key), (Some(3), &first.key));

        unreported.remove_oldest();
        let second = unreported.oldest().unwrap();
        assert!(second.count == Some(4) && second.key != first.key);
        for _ in 0..1000 {
            unreported.add("truncated", None, String::new());
        }
        assert_eq!(unreported.reports.len(), MAX_REPORTS);
    }
}
