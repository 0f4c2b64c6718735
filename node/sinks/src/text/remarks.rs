//! The messages that accompany a circuit's items: its notices, and what its rows lack.

use hourglass_client::{Item, Notice, NoticeKind};
use hourglass_connector::{Reporter, counted};

pub(super) fn describe(notice: &Notice) -> Option<String> {
    let producer = notice.producer.as_deref().unwrap_or("this circuit");
    Some(match notice.kind {
        NoticeKind::Gap => {
            let lost = notice.lost.map_or("an unknown number of items".into(), |lost| counted(lost, "item"));
            let reason = notice.reason.as_deref().unwrap_or("no reason was given");
            match notice.history {
                true => format!("gap: {producer} no longer has {lost} from before this circuit: {reason}"),
                false => format!("gap: lost {lost} from {producer}: {reason}"),
            }
        }
        NoticeKind::Late => {
            let count = counted(notice.count.unwrap_or(1), "reading");
            format!(
                "late: {count} from {producer} came when the rows for that time could no longer be revised; see --revise"
            )
        }
        NoticeKind::Failed => {
            let window = notice.window.as_ref()?;
            let reason = notice.reason.as_deref()?;
            let whose = notice.producer.as_ref().map(|producer| format!(" of {producer}")).unwrap_or_default();
            format!("failed: the rows{whose} from {} to {}: {reason}", window.start, window.end)
        }
        NoticeKind::Joined => format!("{producer} joined"),
        NoticeKind::Disconnected => format!("{producer} disconnected"),
        NoticeKind::Reconnected => format!("{producer} reconnected"),
        NoticeKind::Ended => format!("{producer} ended"),
        _ => return None,
    })
}

pub(super) fn caveat(row: &Item) -> Option<String> {
    let what = match () {
        () if !row.is_final => return None,
        () if !row.missing.is_empty() && row.bound.is_some() => {
            return Some(format!("the bound does not cover what has yet to come from {}", row.missing.join(", ")));
        }
        () if !row.missing.is_empty() => format!("final without {}", row.missing.join(", ")),
        () if row.approximate => "estimated from a sample".to_owned(),
        () if row.partial => "partial: the range covers only some of it".to_owned(),
        () => return None,
    };
    Some(
        row.window
            .as_ref()
            .map_or(format!("some rows are {what}"), |it| format!("the window that ends at {} is {what}", it.end)),
    )
}

/// A file that is out of order may give thousands of notices. The first few are shown, and then only totals.
pub(super) struct LateNotices {
    reporter: Reporter,
    notices: u64,
    readings: u64,
}

impl LateNotices {
    const SHOWN: u64 = 5;

    pub(super) fn new(reporter: Reporter) -> Self {
        Self { reporter, notices: 0, readings: 0 }
    }

    /// Returns whether to show the notice itself.
    pub(super) fn count(&mut self, notice: &Notice) -> bool {
        self.notices += 1;
        self.readings = self.readings.saturating_add(notice.count.unwrap_or(1));
        if self.notices.is_multiple_of(1000) {
            self.report_total();
        }
        self.notices <= Self::SHOWN
    }

    fn report_total(&self) {
        let count = counted(self.readings, "reading");
        self.reporter.info(format!(
            "late: {count} in all; for readings from the past, ask with --until, which takes them in any order"
        ));
    }
}

impl Drop for LateNotices {
    fn drop(&mut self) {
        if self.notices > Self::SHOWN {
            self.report_total();
        }
    }
}
