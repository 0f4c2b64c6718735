//! Takes one digest into the root. Input for a timed node goes to the history, and then to its lane's pipeline if it is
//! in time, to a revision if it is late, or else into a `late` notice.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hourglass_expr::Scalar;
use hourglass_model::entry::{Origin, RowMarks};
use hourglass_model::operator::{Archive, Emission, Moment, Row as Given};
use hourglass_model::{Endpoint, Timestamp, codec};
use xxhash_rust::xxh3::xxh3_64;

use super::digest::{Batch, Section, Slice};
use super::lane::Lane;
use super::lanes::{ForgottenLanes, LaneId, Lanes};
use super::marks::{Finality, Marker, late, report_failure, report_late, revised};
use super::roster::is_stage;
use super::{FAR_AHEAD, write_row};
use crate::history::{Header, History, encode_record};
use crate::program::{Node, Outlet, RESULT, RootProgram, Row, floor, in_range};
use crate::run::{AT_ONCE, Arrival, Cells, Content, EFFORT, Work};

pub(super) struct Admission<'a> {
    pub(super) lanes: &'a mut Lanes,
    pub(super) forgotten: &'a ForgottenLanes,
    pub(super) recorder: Recorder<'a>,
    pub(super) marker: Marker<'a>,
    /// The digest's input, and the source of its flow.
    pub(super) input: u32,
    pub(super) source: Option<Endpoint>,
    pub(super) out: &'a mut Vec<Emission>,
    /// The lanes that have had input.
    pub(super) stirred: &'a mut BTreeSet<LaneId>,
    /// The bytes of the rows that it has given.
    pub(super) given_bytes: u64,
}

/// Puts input into one lane and into the history.
pub(super) struct Recorder<'a> {
    program: &'a RootProgram,
    history: &'a mut History,
    archive: &'a mut dyn Archive,
    moment: Moment,
    pub(super) work: Work<'a>,
    /// Kept between records, since most have the same.
    header: Header,
    record: Vec<u8>,
    /// The section in hand, and whether it replaces earlier ones.
    section: Option<(u64, bool)>,
}

impl<'a> Recorder<'a> {
    pub(super) fn new(
        program: &'a RootProgram,
        history: &'a mut History,
        archive: &'a mut dyn Archive,
        moment: Moment,
        work: Work<'a>,
    ) -> Self {
        history.next_serial();
        let header = Header { lane: None, outlet: (0, 0), serial: 0, is_deferred: false, section: None };
        Recorder { program, history, archive, moment, work, header, record: Vec::new(), section: None }
    }

    fn keeps_history(&self, lane: &Lane) -> bool {
        lane.is_replayable(self.program) && !self.moment.is_of_first_release()
    }

    /// Gives whether it counts. It does not if it is too late even for a revision.
    fn take(&mut self, lane: &mut Lane, arrival: Arrival) -> bool {
        let program = self.program;
        if arrival.outlet.is_none() && program.records_direct_rows() && self.keeps_history(lane) {
            lane.note_input(arrival.time, self.moment.time);
            self.keep(&arrival, false);
        }
        let Some((node, _)) = program.table_at(arrival.outlet).filter(|(node, _)| node.is_timed()) else {
            return self.take_untimed(lane, arrival);
        };
        let (time, is_late) = (arrival.time, lane.pipeline().is_late(node, arrival.time));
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

    /// Gives whether the rows that depend on this time can still be worked out again.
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
        (header.outlet, header.serial) = (outlet.unwrap_or(RESULT), history.serial());
        (header.is_deferred, header.section) = (is_deferred, self.section.map(|(section, _)| section));
        let is_far_ahead = *time > in_range(self.moment.wall) + FAR_AHEAD;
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
            lane.untimed().wake_row_window(at, node, row, self.moment, self.archive);
        }
        lane.untimed().take(arrival, &mut self.work);
        let counted = std::mem::take(&mut self.work.arrivals).into_iter().map(|arrival| self.take(lane, arrival));
        counted.filter(|counts| !counts).count() == 0
    }
}

impl Admission<'_> {
    fn outlet(&self) -> Outlet {
        self.marker.program.inputs[self.input as usize].outlet
    }

    /// The column that names each record's lane, unless all of the digest is for one.
    fn lane_column(&self) -> Option<usize> {
        let program = self.marker.program;
        let (_, table) = program.table_at(self.outlet())?;
        table.producer.filter(|_| program.is_by_producer && self.source.as_ref().is_some_and(is_stage))
    }

    fn lane_of(&self, values: &[Scalar<'_>]) -> LaneId {
        let named = self.lane_column().and_then(|column| values.get(column)?.borrowed().into_text()?.parse().ok());
        named.or_else(|| self.source.clone()).filter(|_| self.marker.program.is_by_producer)
    }

    fn in_lane<T>(&mut self, id: LaneId, change: impl FnOnce(&mut Recorder<'_>, &mut Lane) -> T) -> T {
        let (keeps_history, recorder) = (!self.recorder.moment.is_of_first_release(), &mut self.recorder);
        let (program, is_range) = (recorder.program, self.marker.scope.ended_at.is_some());
        recorder.header.lane.clone_from(&id);
        let new = || {
            let mut lane = Lane::new(program, keeps_history, is_range);
            if let Some(last_input) = id.as_ref().and_then(|producer| self.forgotten.last_input_of(producer)) {
                lane.resume_after(last_input, program);
            }
            lane
        };
        let outcome = self.lanes.change(&id, new, |lane| change(recorder, lane));
        self.stirred.extend(program.rhythm.map(|_| id));
        outcome
    }

    fn take_cells(&mut self, start: i64, cells: Cells) -> bool {
        let mut by_lane: BTreeMap<LaneId, Cells> = BTreeMap::new();
        match self.lane_column() {
            Some(_) => cells.into_pairs().for_each(|(key, state)| {
                by_lane.entry(self.lane_of(&key.0)).or_default().merge_one(&[], key, state);
            }),
            None => _ = by_lane.insert(self.lane_of(&[]), cells),
        }
        let (outlet, mut counts) = (self.outlet(), true);
        for (id, cells) in by_lane {
            let arrival = Arrival { outlet, time: start, content: Content::Cells(cells) };
            counts &= self.in_lane(id, |recorder, lane| recorder.take(lane, arrival));
        }
        counts
    }

    fn slice_width(&self) -> i64 {
        let table = self.marker.program.table_at(self.outlet());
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

    /// Gives the rows that were too much work for one step, if any were.
    pub(super) fn take_batch(&mut self, batch: Batch) -> Option<Batch> {
        let Batch { producer, topic, epoch, rows } = batch;
        let (producer, mut rows, outlet) = (producer.or(self.source.clone()), rows.into_iter(), self.outlet());
        let origin = producer.clone().zip(topic.clone()).map(|(producer, topic)| Origin { producer, topic });
        let origin = origin.filter(|_| self.marker.program.keeps_identity);
        let (has_one_lane, marker, memory) = (self.lane_column().is_none(), self.marker, self.recorder.moment.memory);
        let (mut out, mut given_bytes) = (std::mem::take(self.out), self.given_bytes);
        let has_time = |recorder: &Recorder<'_>, bytes: u64| recorder.work.effort < 2 * EFFORT && bytes <= memory;
        while let Some((.., first)) = rows.as_slice().first().filter(|_| has_time(&self.recorder, given_bytes)) {
            let id = self.lane_of(first);
            let marker = Marker { producer: id.as_ref(), ..marker };
            self.in_lane(id.clone(), |recorder, lane| {
                for (seq, time, row) in rows.by_ref() {
                    if !recorder.take(lane, Arrival { outlet, time, content: Content::Row(row) }) {
                        report_late(&mut out, producer.as_ref(), epoch, seq, time);
                    }
                    if let Some(origin) = &origin {
                        let item = Some((origin.clone(), epoch, seq));
                        given_bytes += marker.write(&mut recorder.work.outputs, Finality::Final, item, &mut out);
                    }
                    if !has_one_lane || !has_time(recorder, given_bytes) {
                        break;
                    }
                }
                given_bytes += give(recorder, marker, &mut out);
            });
        }
        (*self.out, self.given_bytes) = (out, given_bytes);
        (rows.len() > 0).then(|| Batch { producer, topic, epoch, rows: rows.collect() })
    }

    /// Gives false for a revision that this query cannot follow.
    pub(super) fn take_section(&mut self, section: Section) -> bool {
        let (program, outlet, replaces) = (self.marker.program, self.outlet(), section.marks.revision > 0);
        match program.table_at(outlet) {
            None => return self.pass_section_on(section),
            Some((node, _)) if replaces && !(Node::is_timed(node) && program.is_replayable()) => return false,
            Some(_) => {}
        }
        let Section { origin, marks, time, epoch, seqs, cells, rows } = section;
        let window = marks.window.filter(|(start, _)| in_range(*start) < time);
        let key = (self.input, &origin.producer, marks.producer.as_ref().unwrap_or(&origin.producer), window, time);
        let (key, width) = (xxh3_64(&codec::encode(&key)), self.slice_width());
        let (id, start) = (Some(origin.producer.clone()).filter(|_| program.is_by_producer), floor(time, width));
        self.recorder.section = Some((key, replaces));
        let mut contents = Vec::from_iter(rows.into_iter().map(|(_, row)| Content::Row(row)));
        contents.extend((!cells.is_empty()).then_some(Content::Cells(cells)));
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
        give(&mut self.recorder, Marker { producer: id.as_ref(), ..self.marker }, self.out);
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

    /// Rows that go through no node keep their window, so a revision of them is one of ours.
    fn pass_section_on(&mut self, Section { origin, marks: theirs, time, epoch, rows, .. }: Section) -> bool {
        let (program, own) = (self.marker.program, self.marker.marks(time, None, AT_ONCE, Finality::Final));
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
            self.out.extend(is_alone.then(|| revised(origin, marks, rows.collect())));
            return is_alone;
        }
        let (marks, time) = (Arc::new(marks), Timestamp::from_micros(time));
        let given =
            |(seq, json)| Given { json, time, marks: marks.clone(), item: origin.clone().map(|it| (it, epoch, seq)) };
        self.out.extend(rows.map(given).map(Emission::Row));
        true
    }
}

/// Gives out the rows and the failures that input has led to at once, and returns the bytes of the rows.
fn give(recorder: &mut Recorder<'_>, marker: Marker<'_>, out: &mut Vec<Emission>) -> u64 {
    let bytes = marker.write(&mut recorder.work.outputs, Finality::Final, None, out);
    recorder.work.failures.drain(..).for_each(|it| report_failure(out, marker.producer, it.window, it.reason));
    bytes
}
