//! Takes one partial result into the root. Input for a timed node is written to the history. It then goes to its lane's
//! pipeline if it is on time, to a revision if it is late, or into a `late` notice if it is too late to revise.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hourglass_expr::Scalar;
use hourglass_model::entry::{Origin, RowMarks};
use hourglass_model::operator::{Archive, Emission, Row as Given, StepContext};
use hourglass_model::{Endpoint, Timestamp, codec};
use xxhash_rust::xxh3::xxh3_64;

use super::lane::Lane;
use super::lanes::{ForgottenLanes, LaneId, Lanes};
use super::marks::{Finality, RowWriter, late, report_failure, report_late, revised};
use super::partial_result::{Batch, Section, Slice};
use super::roster::is_stage;
use super::{FAR_AHEAD, write_row};
use crate::history::{Header, History, encode_record};
use crate::program::{IMMEDIATE, Node, Outlet, RESULT, RootProgram, Row, clamp_time, floor};
use crate::run::{Arrival, Cells, Content, EFFORT, Work};

pub(super) struct Admission<'a> {
    pub(super) lanes: &'a mut Lanes,
    pub(super) forgotten: &'a ForgottenLanes,
    pub(super) recorder: Recorder<'a>,
    pub(super) row_writer: RowWriter<'a>,
    /// The query input that the partial result belongs to. `source` is the producer at the other end of its flow.
    pub(super) input: u32,
    pub(super) source: Option<Endpoint>,
    pub(super) out: &'a mut Vec<Emission>,
    /// The lanes that have had input, and need a tick.
    pub(super) dirty: &'a mut BTreeSet<LaneId>,
    /// The bytes of the rows emitted so far.
    pub(super) emitted_bytes: u64,
}

/// Puts input into one lane and into the history.
pub(super) struct Recorder<'a> {
    program: &'a RootProgram,
    history: &'a mut History,
    archive: &'a mut dyn Archive,
    moment: StepContext,
    pub(super) work: Work<'a>,
    /// Reused between records, since most have the same header.
    header: Header,
    record: Vec<u8>,
    /// The key of the section being recorded, and whether it replaces earlier sections.
    section: Option<(u64, bool)>,
}

impl<'a> Recorder<'a> {
    pub(super) fn new(
        program: &'a RootProgram,
        history: &'a mut History,
        archive: &'a mut dyn Archive,
        moment: StepContext,
        work: Work<'a>,
    ) -> Self {
        history.next_serial();
        let header = Header { lane: None, outlet: (0, 0), serial: 0, is_deferred: false, section: None };
        Recorder { program, history, archive, moment, work, header, record: Vec::new(), section: None }
    }

    fn keeps_history(&self, lane: &Lane) -> bool {
        lane.is_replayable(self.program) && !self.moment.is_of_first_release()
    }

    /// Returns whether the input was accepted. It is not if it is too late even for a revision.
    fn take(&mut self, lane: &mut Lane, arrival: Arrival) -> bool {
        let program = self.program;
        if arrival.outlet.is_none() && program.records_direct_rows() && self.keeps_history(lane) {
            lane.note_input(arrival.time, self.moment.time);
            self.keep(&arrival, false);
        }
        let Some((node, _)) = program.table_at(arrival.outlet).filter(|(node, _)| node.is_timed()) else {
            return self.take_untimed(lane, arrival);
        };
        let time = arrival.time;
        let is_late = lane.pipeline().is_late(node, arrival.time);
        let gives_at_once = || program.nodes.iter().any(|node| node.is_eager() && node.outlet.is_none());
        let is_replacement = self.section.is_some_and(|(_, replaces)| replaces);
        let is_deferred = is_late || is_replacement || (lane.is_spilled() && gives_at_once());
        if is_deferred && !self.defer(lane, arrival.outlet, time, is_late) {
            return false;
        }
        lane.note_input(time, self.moment.time);
        if self.keeps_history(lane) {
            self.keep(&arrival, is_deferred);
        }
        if !is_deferred {
            lane.take(arrival, &mut self.work);
        }
        true
    }

    /// Schedules the rows that depend on `time` to be recomputed. Returns false if the history can no longer give them.
    fn defer(&mut self, lane: &mut Lane, outlet: Outlet, time: i64, is_late: bool) -> bool {
        let outputs = self.program.outputs_via(outlet, (time, time));
        let is_possible = self.keeps_history(lane) && (self.program.revises() || !is_late);
        let is_possible = is_possible && (lane.can_revise(self.program, outputs.0) || (lane.is_spilled() && !is_late));
        if is_possible {
            lane.defer(outputs, self.moment.time);
        }
        is_possible
    }

    fn keep(&mut self, Arrival { outlet, time, content }: &Arrival, is_deferred: bool) {
        let Recorder { history, archive, header, record, .. } = self;
        header.outlet = outlet.unwrap_or(RESULT);
        header.serial = history.serial();
        header.is_deferred = is_deferred;
        header.section = self.section.map(|(section, _)| section);
        let is_far_ahead = *time > clamp_time(self.moment.wall) + FAR_AHEAD;
        let mut keep = |values: &Row, state: &Row| {
            encode_record(record, values, state);
            history.add(header, *time, is_far_ahead, record, *archive);
        };
        match content {
            Content::Row(row) => keep(row, &Row::new()),
            Content::Cells(cells) => cells.for_each(keep),
        }
    }

    fn take_untimed(&mut self, lane: &mut Lane, arrival: Arrival) -> bool {
        if let (Some((at, _)), Some((node, _)), Content::Row(row)) =
            (arrival.outlet, self.program.table_at(arrival.outlet), &arrival.content)
        {
            lane.untimed().load_row_window(at, node, row, self.moment, self.archive);
        }
        lane.untimed().take(arrival, &mut self.work);
        let counted = std::mem::take(&mut self.work.arrivals).into_iter().map(|arrival| self.take(lane, arrival));
        counted.filter(|counts| !counts).count() == 0
    }
}

impl Admission<'_> {
    fn outlet(&self) -> Outlet {
        self.row_writer.program.inputs[self.input as usize].outlet
    }

    /// The column that names each record's lane, or `None` if the whole partial result is for one lane.
    fn lane_column(&self) -> Option<usize> {
        let program = self.row_writer.program;
        let (_, table) = program.table_at(self.outlet())?;
        table.producer.filter(|_| program.is_by_producer && self.source.as_ref().is_some_and(is_stage))
    }

    fn lane_of(&self, values: &[Scalar<'_>]) -> LaneId {
        let named = self.lane_column().and_then(|column| values.get(column)?.borrowed().into_text()?.parse().ok());
        named.or_else(|| self.source.clone()).filter(|_| self.row_writer.program.is_by_producer)
    }

    fn in_lane<T>(&mut self, id: LaneId, change: impl FnOnce(&mut Recorder<'_>, &mut Lane) -> T) -> T {
        let keeps_history = !self.recorder.moment.is_of_first_release();
        let recorder = &mut self.recorder;
        let program = recorder.program;
        let is_range = self.row_writer.scope.ended_at.is_some();
        recorder.header.lane.clone_from(&id);
        let new = || {
            let mut lane = Lane::new(program, keeps_history, is_range);
            if let Some(last_input) = id.as_ref().and_then(|producer| self.forgotten.last_input_of(producer)) {
                lane.resume_after(last_input, program);
            }
            lane
        };
        let outcome = self.lanes.change(&id, new, |lane| change(recorder, lane));
        self.dirty.extend(program.timing.map(|_| id));
        outcome
    }

    fn take_cells(&mut self, start: i64, cells: Cells) -> bool {
        let mut by_lane: BTreeMap<LaneId, Cells> = BTreeMap::new();
        match self.lane_column() {
            Some(_) => {
                for (key, state) in cells.into_pairs() {
                    by_lane.entry(self.lane_of(&key.0)).or_default().merge_one(&[], key, state);
                }
            }
            None => _ = by_lane.insert(self.lane_of(&[]), cells),
        }
        let outlet = self.outlet();
        let mut counts = true;
        for (id, cells) in by_lane {
            let arrival = Arrival { outlet, time: start, content: Content::Cells(cells) };
            counts &= self.in_lane(id, |recorder, lane| recorder.take(lane, arrival));
        }
        counts
    }

    fn slice_width(&self) -> i64 {
        let table = self.row_writer.program.table_at(self.outlet());
        table.and_then(|(_, table)| table.summary.as_ref()).map_or(1, |slicing| slicing.width)
    }

    pub(super) fn take_slice(&mut self, start: i64, Slice(cells, parts): Slice) {
        if !self.take_cells(start, cells) {
            let times = (start, start + self.slice_width());
            let notices = parts
                .into_iter()
                .map(|it| late(it.producer.or(self.source.clone()), it.epoch, it.seqs, it.count, times));
            self.out.extend(notices);
        }
    }

    /// Returns the rest of the batch, if all of it was too much work for one step.
    pub(super) fn take_batch(&mut self, batch: Batch) -> Option<Batch> {
        let Batch { producer, topic, epoch, rows } = batch;
        let producer = producer.or(self.source.clone());
        let mut rows = rows.into_iter();
        let outlet = self.outlet();
        let origin = producer.clone().zip(topic.clone()).map(|(producer, topic)| Origin { producer, topic });
        let origin = origin.filter(|_| self.row_writer.program.keeps_identity);
        let has_one_lane = self.lane_column().is_none();
        let row_writer = self.row_writer;
        let memory = self.recorder.moment.memory;
        let mut out = std::mem::take(self.out);
        let mut emitted_bytes = self.emitted_bytes;
        let has_time = |recorder: &Recorder<'_>, bytes: u64| recorder.work.effort < 2 * EFFORT && bytes <= memory;
        while let Some((.., first)) = rows.as_slice().first().filter(|_| has_time(&self.recorder, emitted_bytes)) {
            let id = self.lane_of(first);
            let row_writer = RowWriter { producer: id.as_ref(), ..row_writer };
            self.in_lane(id.clone(), |recorder, lane| {
                for (seq, time, row) in rows.by_ref() {
                    if !recorder.take(lane, Arrival { outlet, time, content: Content::Row(row) }) {
                        report_late(&mut out, producer.as_ref(), epoch, seq, time);
                    }
                    if let Some(origin) = &origin {
                        let item = Some((origin.clone(), epoch, seq));
                        emitted_bytes += row_writer.write(&mut recorder.work.outputs, Finality::Final, item, &mut out);
                    }
                    if !has_one_lane || !has_time(recorder, emitted_bytes) {
                        break;
                    }
                }
                emitted_bytes += emit_immediate(recorder, row_writer, &mut out);
            });
        }
        *self.out = out;
        self.emitted_bytes = emitted_bytes;
        (rows.len() > 0).then(|| Batch { producer, topic, epoch, rows: rows.collect() })
    }

    /// Returns false for a revision that this query cannot apply.
    pub(super) fn take_section(&mut self, section: Section) -> bool {
        let program = self.row_writer.program;
        let outlet = self.outlet();
        let replaces = section.marks.revision > 0;
        match program.table_at(outlet) {
            None => return self.forward_section(section),
            Some((node, _)) if replaces && !(Node::is_timed(node) && program.is_replayable()) => return false,
            Some(_) => {}
        }
        let Section { origin, marks, time, epoch, seqs, cells, rows } = section;
        let window = marks.window.filter(|(start, _)| clamp_time(*start) < time);
        let key = (self.input, &origin.producer, marks.producer.as_ref().unwrap_or(&origin.producer), window, time);
        let key = xxh3_64(&codec::encode(&key));
        let width = self.slice_width();
        let id = Some(origin.producer.clone()).filter(|_| program.is_by_producer);
        let start = floor(time, width);
        self.recorder.section = Some((key, replaces));
        let mut contents = Vec::from_iter(rows.into_iter().map(|(_, row)| Content::Row(row)));
        if !cells.is_empty() {
            contents.push(Content::Cells(cells));
        }
        let counts = self.in_lane(id.clone(), |recorder, lane| {
            if replaces {
                let is_late = program.table_at(outlet).is_some_and(|(node, _)| lane.pipeline().is_late(node, start));
                if !recorder.defer(lane, outlet, start, is_late) {
                    return false;
                }
                recorder.history.replace(key, time, lane.applied());
            }
            let counted =
                contents.into_iter().map(|content| recorder.take(lane, Arrival { outlet, time: start, content }));
            counted.filter(|counts| !counts).count() == 0
        });
        self.recorder.section = None;
        emit_immediate(&mut self.recorder, RowWriter { producer: id.as_ref(), ..self.row_writer }, self.out);
        if !counts {
            self.out.push(late(
                Some(origin.producer),
                epoch,
                seqs,
                seqs.1.saturating_sub(seqs.0) + 1,
                (time, time + 1),
            ));
        }
        true
    }

    /// Forwards rows that go through no node. They keep their window, so a revision of the input is a revision of the
    /// output.
    fn forward_section(&mut self, Section { origin, marks: theirs, time, epoch, rows, .. }: Section) -> bool {
        let program = self.row_writer.program;
        let own = self.row_writer.marks(time, None, IMMEDIATE, Finality::Final);
        let topic = &program.inputs[self.input as usize].topic;
        let is_alone =
            program.inputs.iter().filter(|input| input.outlet.is_none() && input.topic == *topic).count() == 1;
        let marks = RowMarks {
            producer: theirs.producer.or_else(|| Some(origin.producer.clone()).filter(|_| !program.keeps_identity)),
            missing: BTreeSet::from_iter(theirs.missing.into_iter().chain(own.missing)).into_iter().collect(),
            is_last: false,
            is_revisable: is_alone,
            ..theirs
        };
        let origin = Some(origin).filter(|_| program.keeps_identity);
        let rows = rows.into_iter().map(|(seq, row)| (seq, write_row(&program.headings, &row)));
        if marks.revision > 0 {
            let rows = rows.map(|(_, json)| String::from_utf8(json).expect("a row is written as text"));
            if is_alone {
                self.out.push(revised(origin, marks, rows.collect()));
            }
            return is_alone;
        }
        let marks = Arc::new(marks);
        let time = Timestamp::from_micros(time);
        let given =
            |(seq, json)| Given { json, time, marks: marks.clone(), item: origin.clone().map(|it| (it, epoch, seq)) };
        self.out.extend(rows.map(given).map(Emission::Row));
        true
    }
}

/// Emits the rows and failures that input produced immediately, and returns the bytes of the rows.
fn emit_immediate(recorder: &mut Recorder<'_>, row_writer: RowWriter<'_>, out: &mut Vec<Emission>) -> u64 {
    let bytes = row_writer.write(&mut recorder.work.outputs, Finality::Final, None, out);
    for it in recorder.work.failures.drain(..) {
        report_failure(out, row_writer.producer, it.window, it.reason);
    }
    bytes
}
