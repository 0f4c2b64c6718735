//! A flow's count of the items that its filters could not judge. The source sends it to the sink, which warns.

use std::time::Duration;

use hourglass_model::time::Time;

use super::select::Tallies;
use super::{SendCursor, Sender};
use crate::context::Context;
use crate::flow::{Signal, Tally};

/// A count that keeps rising is sent no more often than this.
const INTERVAL: Duration = Duration::from_secs(10);

/// It is not kept through a restart.
#[derive(Default)]
pub(super) struct Unjudged {
    tally: Tally,
    /// Items before this position may be read again, and are not counted again.
    counted_to: u64,
    /// What was last sent, on which handle, and when.
    sent: Option<(Tally, u32, Time)>,
}

impl Unjudged {
    /// When the receiver with this handle is to be sent the count. `None` if it is up to date.
    fn due(&self, handle: u32) -> Option<Time> {
        let report = self.tally.report();
        match self.sent.as_ref().filter(|(_, sent_handle, _)| *sent_handle == handle) {
            Some((sent, _, at)) => (*sent != report).then_some(*at + INTERVAL),
            None => (report != Tally::default()).then_some(Time::ZERO),
        }
    }
}

impl SendCursor {
    /// The flow's filters have run on the items before `end`.
    pub(super) fn count_unjudged(&mut self, tallies: &Tallies, end: u64) {
        if let Some(tally) = tallies.get(&self.filter_key).filter(|_| end > self.unjudged.counted_to) {
            self.unjudged.tally.add(tally);
            self.unjudged.counted_to = end;
        }
    }

    pub(super) fn send_unjudged_if_due(&mut self, cx: &mut Context, sender: &Sender) {
        let Some(due) = self.unjudged.due(sender.handle) else { return };
        if due > cx.now.time && sender.next < self.end() {
            return cx.schedule_flow(self.spec.id, due);
        }
        let tally = self.unjudged.tally.report();
        self.unjudged.sent = Some((tally.clone(), sender.handle, cx.now.time));
        sender.signal(cx, |handle| Signal::Unjudged { handle, tally });
    }
}
