//! The logs that consumers read, one for each circuit that is managed here. Everything before a log's base has been
//! acknowledged.

mod gap_counts;
mod lines;
mod readers;

use std::collections::BTreeMap;

use hourglass_model::CircuitId;
use hourglass_model::codec::Corrupt;
use hourglass_model::entry::{Content, Entry, GapReason, Notice, NoticeEvent};
use hourglass_storage::{LogId, Table};

pub use self::gap_counts::{GapCounts, ReportedGap};
pub use self::lines::{Lines, OffsetError};
pub(crate) use self::lines::{PageRequest, check_offset, read_page};
use self::readers::Readers;
use crate::catalog::REJECTED_TOPIC;
use crate::context::{Context, Event, InboxId, LogOwner};
use crate::losses::{self, LossSubject};

#[derive(Default)]
pub(crate) struct Inboxes {
    logs: BTreeMap<CircuitId, LogId>,
    readers: Readers,
}

/// What a read showed of a consumer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReaderChange {
    None,
    Advanced,
    /// It had been counted as absent.
    Returned,
}

impl Inboxes {
    pub(crate) fn load(cx: &mut Context) -> Result<Inboxes, Corrupt> {
        let mut inboxes = Inboxes::default();
        for (circuit, log) in Table::Inbox.all::<(CircuitId, LogId)>(&cx.storage)? {
            inboxes.logs.insert(circuit, log);
            inboxes.readers.on_recovered(circuit, cx.storage.head(log));
            cx.set_log_owner(log, LogOwner::Inbox(InboxId::Circuit(circuit)));
        }
        Ok(inboxes)
    }

    pub(crate) fn log_of(&self, circuit: CircuitId) -> Option<LogId> {
        self.logs.get(&circuit).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (CircuitId, LogId)> {
        self.logs.iter().map(|(circuit, log)| (*circuit, *log))
    }

    pub(crate) fn open(&mut self, cx: &mut Context, circuit: CircuitId) {
        self.logs.entry(circuit).or_insert_with(|| {
            let log = cx.create_log(0, LogOwner::Inbox(InboxId::Circuit(circuit)));
            Table::Inbox.put(&mut cx.storage, circuit.to_bytes(), &(circuit, log));
            log
        });
    }

    pub(crate) fn close(&mut self, cx: &mut Context, circuit: CircuitId) {
        if let Some(log) = self.logs.remove(&circuit) {
            cx.remove_log(log);
            self.readers.remove(circuit);
            Table::Inbox.delete(&mut cx.storage, circuit.to_bytes());
            GapCounts::delete(&mut cx.storage, circuit);
            cx.emit(Event::Readable(InboxId::Circuit(circuit)));
        }
    }

    /// Call with each entry that is appended to a consumer's log. Only a lossless circuit's gaps are losses, and not
    /// those that are only history.
    pub(crate) fn count_gap(
        &self,
        cx: &mut Context,
        circuit: CircuitId,
        name: Option<&str>,
        entry: &Entry,
        is_lossless: bool,
    ) {
        let Content::Notice(Notice { producer, event: NoticeEvent::Gap(gap) }) = &entry.content else { return };
        let reported = ReportedGap { circuit, reported: cx.now.wall, producer: producer.clone(), gap: *gap };
        // What `$rejected` drops past its cap is counted once, as discarded, and not again for each reader.
        let is_counted_elsewhere = gap.reason == GapReason::BufferFull
            && producer.as_ref().is_some_and(|producer| producer.service.as_str() == REJECTED_TOPIC);
        GapCounts::record(&mut cx.storage, Some(circuit), reported.clone());
        if is_lossless && !gap.is_history && !is_counted_elsewhere {
            GapCounts::record(&mut cx.storage, None, reported);
            let circuit = Some((circuit, name.map(str::to_owned)));
            let subject = LossSubject { circuit, producer: producer.clone(), reason: gap.reason.as_str().to_owned() };
            losses::record(&mut cx.storage, cx.now.wall, subject, gap.lost);
        }
    }

    pub(crate) fn read(
        &mut self,
        cx: &mut Context,
        circuit: CircuitId,
        request: PageRequest<'_>,
    ) -> Result<(Lines, ReaderChange), OffsetError> {
        let log = self.log_of(circuit).ok_or(OffsetError::NoInbox)?;
        let has_only_items = GapCounts::load(&cx.storage, Some(circuit)).gaps == 0;
        let acknowledged = cx.storage.base(log);
        let lines = read_page(&mut cx.storage, log, acknowledged, request, has_only_items)?.lines;
        let has_advanced = lines.through > self.readers.read_through(circuit);
        let change = match (self.readers.on_read(circuit, lines.through), has_advanced) {
            (true, _) => ReaderChange::Returned,
            (false, true) => ReaderChange::Advanced,
            (false, false) => ReaderChange::None,
        };
        Ok((lines, change))
    }

    /// Frees the lines through `offset`. Returns the highest offset that has been acknowledged.
    pub(crate) fn acknowledge(
        &self,
        cx: &mut Context,
        circuit: CircuitId,
        offset: u64,
        log_name: Option<&str>,
    ) -> Result<u64, OffsetError> {
        let log = self.log_of(circuit).ok_or(OffsetError::NoInbox)?;
        check_offset(&cx.storage, log, offset, log_name)?;
        cx.storage.trim(log, offset);
        cx.note_room_freed();
        Ok(cx.storage.base(log))
    }

    /// Whether a full credit window of lines is waiting to be read.
    pub(crate) fn is_reader_behind(&self, cx: &mut Context, circuit: CircuitId) -> bool {
        let read_through = self.readers.read_through(circuit);
        self.log_of(circuit).is_some_and(|log| cx.storage.bytes_from(log, read_through) >= cx.policy.credit_window())
    }

    /// Call while a flow out of a store waits for the reader. Returns true once, when the reader counts as absent.
    pub(crate) fn note_waiting_for_reader(&mut self, cx: &Context, circuit: CircuitId) -> bool {
        let acknowledged = self.log_of(circuit).map_or(0, |log| cx.storage.base(log));
        self.readers.on_waiting(circuit, acknowledged, cx.now.time)
    }

    pub(crate) fn is_reader_absent(&self, circuit: CircuitId) -> bool {
        self.readers.is_absent(circuit)
    }

    /// The highest offset whose acknowledgement a failing disk or a rollback may have lost.
    pub(crate) fn may_have_acknowledged(&self, circuit: CircuitId) -> u64 {
        self.readers.may_have_acknowledged(circuit)
    }

    pub(crate) fn check_invariants(&self, cx: &Context) {
        for (circuit, log) in self.iter() {
            assert_eq!(cx.log_owner(log), Some(&LogOwner::Inbox(InboxId::Circuit(circuit))));
        }
    }
}

#[cfg(test)]
mod tests {
    use hourglass_model::entry::Run;

    use super::*;
    use crate::flow::gap_notice;
    use crate::testing::{Rig, circuit};

    const FROM_THE_START: PageRequest<'_> = PageRequest { after: None, log_name: None };

    fn with_three_lines(rig: &mut Rig) -> Inboxes {
        let mut inboxes = Inboxes::default();
        inboxes.open(&mut rig.cx, circuit(1));
        for _ in 0..3 {
            rig.cx.append(inboxes.log_of(circuit(1)).unwrap(), &Run::opaque(b"x").into());
        }
        inboxes
    }

    #[test]
    fn a_line_is_read_only_once_synced_and_until_it_is_acknowledged() {
        let mut rig = Rig::new("hq");
        let mut inboxes = with_three_lines(&mut rig);
        assert_eq!(inboxes.read(&mut rig.cx, circuit(1), FROM_THE_START).unwrap().1, ReaderChange::None);
        rig.sync();
        assert_eq!(inboxes.acknowledge(&mut rig.cx, circuit(1), 2, None).unwrap(), 2);
        rig.sync();

        let mut rig = rig.restart();
        let mut inboxes = Inboxes::load(&mut rig.cx).unwrap();
        let (lines, change) = inboxes.read(&mut rig.cx, circuit(1), FROM_THE_START).unwrap();
        assert_eq!((lines.after, lines.through, change), (2, 3, ReaderChange::Advanced));
        let freed = inboxes.read(&mut rig.cx, circuit(1), PageRequest { after: Some(1), log_name: None });
        assert!(matches!(freed, Err(OffsetError::Freed(2))));
    }

    #[test]
    fn an_offset_from_another_log_or_past_the_end_acknowledges_nothing() {
        let mut rig = Rig::new("hq");
        let inboxes = with_three_lines(&mut rig);
        rig.sync();
        let mut acknowledge = |offset, log_name| inboxes.acknowledge(&mut rig.cx, circuit(1), offset, log_name);
        assert!(matches!(acknowledge(2, Some("1234abcd-0")), Err(OffsetError::OtherLog(2))));
        assert!(matches!(acknowledge(4, None), Err(OffsetError::PastEnd { offset: 4, head: 3 })));
        assert_eq!(acknowledge(0, None).unwrap(), 0);
    }

    #[test]
    fn only_a_lossless_circuits_gap_counts_in_the_total_and_that_outlasts_the_circuit() {
        let mut rig = Rig::new("hq");
        let mut inboxes = with_three_lines(&mut rig);
        for is_lossless in [true, false] {
            inboxes.count_gap(&mut rig.cx, circuit(1), None, &gap_notice(None, GapReason::Expired), is_lossless);
        }
        let gaps = |rig: &Rig| [Some(circuit(1)), None].map(|scope| GapCounts::load(&rig.cx.storage, scope).gaps);
        assert_eq!(gaps(&rig), [2, 1]);
        inboxes.close(&mut rig.cx, circuit(1));
        assert_eq!(gaps(&rig), [0, 1]);
    }
}
