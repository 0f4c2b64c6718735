//! What the root gives out: rows with their marks, and notices of late items.

use std::sync::Arc;

use hourglass_hcdl::{Endpoint, Timestamp};
use hourglass_services::compute::{Emission, Row};
use hourglass_services::entry::{Late, Notice, NoticeEvent, Origin, RowMarks};
use hourglass_services::storage::Epoch;

use super::json::write_row;
use super::lane::Standing;
use crate::program::RootProgram;
use crate::run::Output;

fn at(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros)
}

pub(super) fn late(
    producer: Option<Endpoint>,
    epoch: Epoch,
    seqs: (u64, u64),
    count: u64,
    times: (i64, i64),
) -> Emission {
    let late = Late { count, epoch, first_seq: seqs.0, last_seq: seqs.1, start: at(times.0), end: at(times.1) };
    Emission::Notice(Notice { producer, event: NoticeEvent::Late(late) })
}

/// Items that follow each other share a notice.
pub(super) fn report_late(out: &mut Vec<Emission>, whose: Option<&Endpoint>, epoch: Epoch, seq: u64, time: i64) {
    match out.last_mut() {
        Some(Emission::Notice(Notice { producer, event: NoticeEvent::Late(late) }))
            if producer.as_ref() == whose && late.epoch == epoch && seq.wrapping_sub(late.last_seq) <= 1 =>
        {
            late.count += seq.wrapping_sub(late.last_seq);
            (late.last_seq, late.start, late.end) = (seq, late.start.min(at(time)), late.end.max(at(time + 1)));
        }
        _ => out.push(late(whose.cloned(), epoch, (seq, seq), 1, (time, time + 1))),
    }
}

/// Turns outputs into rows with their marks.
pub(super) struct Marker<'a> {
    program: &'a RootProgram,
    sampled: &'a [(i64, i64)],
    standing: Option<&'a Standing<'a>>,
    is_provisional: bool,
    last: Option<(i64, Arc<RowMarks>)>,
    pub(super) bytes: u64,
}

impl<'a> Marker<'a> {
    pub(super) fn new(
        program: &'a RootProgram,
        sampled: &'a [(i64, i64)],
        standing: Option<&'a Standing<'a>>,
        is_provisional: bool,
    ) -> Self {
        Marker { program, sampled, standing, is_provisional, last: None, bytes: 0 }
    }

    pub(super) fn write(
        &mut self,
        outputs: &mut Vec<Output>,
        mut item: Option<(Origin, Epoch, u64)>,
        out: &mut Vec<Emission>,
    ) {
        let program = self.program;
        let is_in_order = !program.feeds_consumer && !program.is_by_producer && program.has_one_source_of_rows();
        let mut outputs = outputs.drain(..).peekable();
        while let Some(Output { row, time, window, needs }) = outputs.next() {
            let (first, last) = match window {
                Some((start, end)) if program.nodes.len() == 1 => (start, end - 1),
                _ => (time - program.tail, time + program.tail),
            };
            let is_approximate = self.sampled.iter().any(|span| span.0 <= last && first <= span.1);
            let is_last =
                is_in_order && self.standing.is_some() && outputs.peek().is_none_or(|next| next.window != window);
            let window = window.map(|(start, end)| (at(start), at(end)));
            let is_same = |(own, marks): &(i64, Arc<RowMarks>)| {
                (*own, marks.window, marks.is_approximate, marks.is_last) == (needs, window, is_approximate, is_last)
            };
            let (_, marks) = self.last.take().filter(is_same).unwrap_or_else(|| {
                let missing = self.standing.map(|standing| standing.missing(needs)).unwrap_or_default();
                (
                    needs,
                    Arc::new(RowMarks {
                        window,
                        is_provisional: self.is_provisional,
                        missing,
                        is_approximate,
                        is_last,
                        bound: None,
                    }),
                )
            });
            self.last = Some((needs, marks.clone()));
            let json = write_row(&program.headings, &row);
            self.bytes += json.len() as u64;
            out.push(Emission::Row(Row { json, time: at(time), marks, item: item.take() }));
        }
    }
}

impl RootProgram {
    fn has_one_source_of_rows(&self) -> bool {
        let outlets = self.nodes.iter().map(|node| node.outlet).chain(self.inputs.iter().map(|input| input.outlet));
        outlets.filter(Option::is_none).count() == 1
    }
}
