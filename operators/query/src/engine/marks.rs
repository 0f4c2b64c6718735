//! What the root emits: rows with their marks, and notices of revisions, late items and failed windows.

use std::sync::Arc;

use hourglass_model::entry::{Late, Notice, NoticeEvent, Origin, RowMarks};
use hourglass_model::operator::{Emission, Row, Scope};
use hourglass_model::revision::Revision;
use hourglass_model::{Endpoint, Epoch, REGISTRY, Timestamp};

use super::json::write_row;
use super::marked_spans::Spans;
use super::watermarks::Watermarks;
use crate::program::{RootProgram, clamp_time};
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

/// Reports a late item. Consecutive items share a notice.
pub(super) fn report_late(out: &mut Vec<Emission>, whose: Option<&Endpoint>, epoch: Epoch, seq: u64, time: i64) {
    match out.last_mut() {
        Some(Emission::Notice(Notice { producer, event: NoticeEvent::Late(late) }))
            if producer.as_ref() == whose && late.epoch == epoch && seq.wrapping_sub(late.last_seq) <= 1 =>
        {
            late.count += seq.wrapping_sub(late.last_seq);
            late.last_seq = seq;
            late.start = late.start.min(at(time));
            late.end = late.end.max(at(time + 1));
        }
        _ => out.push(late(whose.cloned(), epoch, (seq, seq), 1, (time, time + 1))),
    }
}

pub(super) fn revised(origin: Option<Origin>, marks: RowMarks, rows: Vec<String>) -> Emission {
    let revision = Revision { origin, epoch: Epoch(0), marks, rows };
    Emission::Notice(Notice { producer: None, event: NoticeEvent::Revised(Box::new(revision)) })
}

/// Reports a failed window. Consecutive windows that fail for the same reason share a notice.
pub(super) fn report_failure(out: &mut Vec<Emission>, whose: Option<&Endpoint>, (start, end): (i64, i64), why: &str) {
    match out.last_mut() {
        Some(Emission::Notice(Notice { producer, event: NoticeEvent::WindowFailed { window, reason } }))
            if producer.as_ref() == whose && reason == why =>
        {
            *window = (window.0.min(at(start)), window.1.max(at(end)));
        }
        _ => {
            let event = NoticeEvent::WindowFailed { window: (at(start), at(end)), reason: why.to_owned() };
            out.push(Emission::Notice(Notice { producer: whose.cloned(), event }));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Finality {
    /// Final, with each window's rows together and the windows in order.
    InOrder,
    Final,
    Provisional,
    /// Provisional, for a range that cannot finish. The number is the attempt.
    Stalled(u64),
}

/// Turns outputs into rows with their marks.
#[derive(Clone, Copy)]
pub(super) struct RowWriter<'a> {
    pub(super) program: &'a RootProgram,
    pub(super) scope: &'a Scope,
    pub(super) sampled: &'a Spans,
    pub(super) partial: &'a Spans,
    pub(super) producer: Option<&'a Endpoint>,
    /// `None` for rows that were produced as soon as their item arrived.
    pub(super) watermarks: Option<&'a Watermarks<'a>>,
}

impl<'a> RowWriter<'a> {
    pub(super) fn new(program: &'a RootProgram, scope: &'a Scope, [sampled, partial]: [&'a Spans; 2]) -> RowWriter<'a> {
        RowWriter { program, scope, sampled, partial, producer: None, watermarks: None }
    }

    pub(super) fn of_lane(self, producer: &'a Option<Endpoint>, watermarks: &'a Watermarks<'a>) -> RowWriter<'a> {
        RowWriter { producer: producer.as_ref(), watermarks: Some(watermarks), ..self }
    }

    pub(super) fn marks(
        &self,
        time: i64,
        window: Option<(i64, i64)>,
        needed_watermark: i64,
        finality: Finality,
    ) -> RowMarks {
        let program = self.program;
        let scope = self.scope;
        let inputs = if program.timing.is_some() { program.inputs_of((time, time)) } else { (time, time) };
        let mut missing = match (self.watermarks, finality) {
            (Some(watermarks), Finality::Stalled(_)) => watermarks.incomplete().into_iter().collect(),
            (watermarks, _) => watermarks.map(|watermarks| watermarks.missing(needed_watermark)).unwrap_or_default(),
        };
        missing.extend(scope.left_out.iter().filter(|_| self.producer.is_none()).cloned());
        if scope.is_cut_off && self.producer.is_none() {
            missing.insert(REGISTRY.to_owned());
        }
        // After the range has ended, a reading may still come that contradicts a row about an absence.
        let may_be_undone = |end: Timestamp| scope.is_cut_off || needed_watermark > clamp_time(end) + 1;
        let is_undecided = program.is_strict() && scope.ended_at.is_some_and(may_be_undone);
        let is_cut = |(start, end): (i64, i64)| {
            scope.from.is_some_and(|from| start < clamp_time(from))
                || scope.until.is_some_and(|until| clamp_time(until) < end)
        };
        let is_partial = window.is_some_and(|window| is_undecided || (program.timing.is_some() && is_cut(window)));
        RowMarks {
            window: window.map(|(start, end)| (at(start), at(end))),
            is_provisional: matches!(finality, Finality::Provisional | Finality::Stalled(_))
                || (is_undecided && window.is_none()),
            missing: missing.into_iter().collect(),
            is_approximate: self.sampled.overlap(window.map_or(inputs, |it| (it.0.min(inputs.0), inputs.1))),
            is_partial: is_partial || self.partial.overlap(inputs),
            producer: self.producer.cloned(),
            is_revisable: program.revises(),
            attempt: if let Finality::Stalled(attempt) = finality { attempt } else { 0 },
            ..RowMarks::default()
        }
    }

    /// Emits the outputs as rows, and returns their bytes.
    pub(super) fn write(
        &self,
        outputs: &mut Vec<Output>,
        finality: Finality,
        mut item: Option<(Origin, Epoch, u64)>,
        out: &mut Vec<Emission>,
    ) -> u64 {
        let program = self.program;
        let says_last = finality == Finality::InOrder && !program.feeds_consumer && self.producer.is_none();
        let says_last = says_last && program.has_one_source_of_rows();
        let depends_on_time = !self.sampled.is_empty() || !self.partial.is_empty();
        let mut outputs = outputs.drain(..).peekable();
        let mut bytes = 0;
        let mut last: Option<(_, Arc<RowMarks>)> = None;
        while let Some(Output { row, time, window, needed_watermark }) = outputs.next() {
            let is_last = says_last && outputs.peek().is_none_or(|next| next.window != window);
            let key = (needed_watermark, window, is_last, depends_on_time.then_some(time));
            let marks = match last.take().filter(|(own, _)| *own == key) {
                Some((_, marks)) => marks,
                None => Arc::new(RowMarks { is_last, ..self.marks(time, window, needed_watermark, finality) }),
            };
            last = Some((key, marks.clone()));
            if program.feeds_consumer || !marks.is_provisional {
                let json = write_row(&program.headings, &row);
                bytes += json.len() as u64;
                out.push(Emission::Row(Row { json, time: at(time), marks, item: item.take() }));
            }
        }
        bytes
    }
}

impl RootProgram {
    fn has_one_source_of_rows(&self) -> bool {
        let outlets = self.nodes.iter().map(|node| node.outlet).chain(self.inputs.iter().map(|input| input.outlet));
        outlets.filter(Option::is_none).count() == 1
    }
}
