//! What the root gives out: rows with their marks, and notices of revisions, late items and windows that failed.

use std::sync::Arc;

use hourglass_model::entry::{Late, Notice, NoticeEvent, Origin, RowMarks};
use hourglass_model::operator::{Emission, Row, Scope};
use hourglass_model::revision::Revision;
use hourglass_model::{Endpoint, Epoch, REGISTRY, Timestamp};

use super::caveats::Spans;
use super::json::write_row;
use super::standing::Standing;
use crate::program::{RootProgram, in_range};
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

pub(super) fn revised(origin: Option<Origin>, marks: RowMarks, rows: Vec<String>) -> Emission {
    let revision = Revision { origin, epoch: Epoch(0), marks, rows };
    Emission::Notice(Notice { producer: None, event: NoticeEvent::Revised(Box::new(revision)) })
}

/// Windows that fail one after another for one reason share a notice.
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
    /// Each window's rows come together, and in the order of the windows.
    InOrder,
    Final,
    Provisional,
    /// Provisional, in this attempt at a range that cannot end.
    Stalled(u64),
}

/// Turns outputs into rows with their marks.
#[derive(Clone, Copy)]
pub(super) struct Marker<'a> {
    pub(super) program: &'a RootProgram,
    pub(super) scope: &'a Scope,
    pub(super) sampled: &'a Spans,
    pub(super) partial: &'a Spans,
    pub(super) producer: Option<&'a Endpoint>,
    /// `None` for rows that an item gave as it came.
    pub(super) standing: Option<&'a Standing<'a>>,
}

impl<'a> Marker<'a> {
    pub(super) fn new(program: &'a RootProgram, scope: &'a Scope, [sampled, partial]: [&'a Spans; 2]) -> Marker<'a> {
        Marker { program, scope, sampled, partial, producer: None, standing: None }
    }

    pub(super) fn of_lane(self, producer: &'a Option<Endpoint>, standing: &'a Standing<'a>) -> Marker<'a> {
        Marker { producer: producer.as_ref(), standing: Some(standing), ..self }
    }

    pub(super) fn marks(&self, time: i64, window: Option<(i64, i64)>, needs: i64, finality: Finality) -> RowMarks {
        let (program, scope) = (self.program, self.scope);
        let inputs = if program.rhythm.is_some() { program.inputs_of((time, time)) } else { (time, time) };
        let mut missing = match (self.standing, finality) {
            (Some(standing), Finality::Stalled(_)) => standing.incomplete().into_iter().collect(),
            (standing, _) => standing.map(|standing| standing.missing(needs)).unwrap_or_default(),
        };
        missing.extend(scope.left_out.iter().filter(|_| self.producer.is_none()).cloned());
        missing.extend((scope.is_cut_off && self.producer.is_none()).then(|| REGISTRY.to_owned()));
        // A reading that would undo an absence may yet come, after the range has ended.
        let may_be_undone = |end: Timestamp| scope.is_cut_off || needs > in_range(end) + 1;
        let is_undecided = program.is_strict() && scope.ended_at.is_some_and(may_be_undone);
        let is_cut = |(start, end): (i64, i64)| {
            scope.from.is_some_and(|from| start < in_range(from))
                || scope.until.is_some_and(|until| in_range(until) < end)
        };
        let is_partial = window.is_some_and(|window| is_undecided || (program.rhythm.is_some() && is_cut(window)));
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

    /// Gives the bytes of the rows.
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
        let (mut outputs, mut bytes) = (outputs.drain(..).peekable(), 0);
        let mut last: Option<(_, Arc<RowMarks>)> = None;
        while let Some(Output { row, time, window, needs }) = outputs.next() {
            let is_last = says_last && outputs.peek().is_none_or(|next| next.window != window);
            let key = (needs, window, is_last, depends_on_time.then_some(time));
            let marks = match last.take().filter(|(own, _)| *own == key) {
                Some((_, marks)) => marks,
                None => Arc::new(RowMarks { is_last, ..self.marks(time, window, needs, finality) }),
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
