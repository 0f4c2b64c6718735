//! The top of a query: it takes digests into its lanes, and gives rows and notices.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_hcdl::{Endpoint, Timestamp, format_size};
use hourglass_services::codec;
use hourglass_services::compute::{Emission, Engine, Input, Moment};
use hourglass_services::entry::{Gap, GapReason, Notice, NoticeEvent, Origin};
use hourglass_services::time::Time;
use serde::{Deserialize, Serialize};

use super::digest::{Batch, Digest, Slice};
use super::lane::{EFFORT, Lane, Standing};
use super::marks::{Marker, late, report_late};
use super::roster::{Member, Roster};
use super::{MAX_DEPARTED, Notes, failure};
use crate::program::{FAR, RootProgram, in_range};
use crate::run::{Library, Work};

/// How often lanes that wait on the clock are looked at.
const SWEEP: Duration = Duration::from_millis(250);
/// Past this many spans of sampled time, the oldest two are joined, which can only mark a row too many.
const MAX_SAMPLED: usize = 64;

/// The producer that a lane is for, if it is for just one.
type LaneId = Option<Endpoint>;

pub(super) struct Root {
    program: RootProgram,
    library: Library,
    state: State,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    roster: Roster,
    lanes: BTreeMap<LaneId, Lane>,
    /// The lanes that have had news, each with the flow that it came by, and whether any has rows left to give.
    stirred: BTreeSet<LaneId>,
    flow_of: BTreeMap<Endpoint, u64>,
    is_busy: bool,
    /// The rest of a digest that was too much work for one step, and whatever has come since.
    backlog: VecDeque<Input>,
    watched: BTreeSet<LaneId>,
    /// The last sweep that changed anything.
    swept: i64,
    bytes: u64,
    /// By input.
    notes: BTreeMap<u32, Notes>,
    misfits: u64,
    sampled: Vec<(i64, i64)>,
    is_finished: bool,
    failure: Option<String>,
    /// The last producers to go. Their empty lanes stay, so that one which returns finds its windows closed.
    #[serde(default)]
    departed: VecDeque<Endpoint>,
}

fn work<'a>(program: &'a RootProgram, library: &'a Library, moment: Moment) -> Work<'a> {
    Work {
        nodes: &program.nodes,
        library,
        memory: moment.memory,
        outputs: Vec::new(),
        effort: 0,
        misfits: 0,
        failure: None,
    }
}

impl Root {
    pub(super) fn new(mut program: RootProgram, snapshot: Option<&[u8]>) -> Option<Root> {
        let state: State = snapshot.map_or(Ok(State::default()), codec::decode).ok()?;
        let fits = |lane: &Lane| lane.preview.iter().chain([&lane.pipeline]).all(|it| it.fits(&program.nodes));
        let is_its_own = state.lanes.values().all(fits);
        let library = Library::new(std::mem::take(&mut program.blocks));
        is_its_own.then_some(Root { program, library, state })
    }

    fn stir(&mut self, producers: Vec<Endpoint>) {
        match self.program.is_by_producer {
            _ if self.program.rhythm.is_none() => {}
            true => self.state.stirred.extend(producers.into_iter().map(Some)),
            false => _ = self.state.stirred.insert(None),
        }
    }

    fn take(&mut self, flow: u64, digest: Digest, moment: Moment, out: &mut Vec<Emission>) {
        let Root { program, library, state } = self;
        let Some(input) = state.roster.flows.get(&flow).map(|flow| flow.input) else { return };
        let Some(outlet) = program.inputs.get(input as usize).map(|input| input.outlet) else { return };
        let (source, Digest { mut words, slices, batches, mut notes }) =
            (state.roster.source_of(flow).cloned(), digest);
        state.note_sampled(notes.sampled.take());
        if let lost @ 1.. = std::mem::take(&mut notes.skipped) {
            let event = NoticeEvent::Gap(Gap { lost: Some(lost), reason: GapReason::BestEffort });
            out.push(Emission::Notice(Notice { producer: source.clone(), event }));
        }
        let id = source.clone().filter(|_| program.is_by_producer);
        state.flow_of.extend(id.clone().map(|producer| (producer, flow)));
        let lane = state.lanes.entry(id).or_insert_with(|| Lane::new(program));
        let (mut work, mut unseen) = (work(program, library, moment), work(program, library, moment));
        let before = lane.pipeline.bytes();

        let table = outlet.and_then(|(node, table)| program.nodes.get(node)?.tables.get(table));
        let width = table.and_then(|table| table.summary.as_ref()).map_or(1, |slicing| slicing.width);
        for (start, Slice(cells, parts)) in slices {
            if let Some(preview) = &mut lane.preview {
                preview.take_slice(outlet, start, cells.clone(), &mut unseen);
            }
            if !lane.pipeline.take_slice(outlet, start, cells, &mut work) {
                out.extend(parts.into_iter().map(|part| {
                    late(part.producer.or(source.clone()), part.epoch, part.seqs, part.count, (start, start + width))
                }));
            }
        }
        let mut marker = Marker::new(program, &state.sampled, None, false);
        let mut postponed = Vec::new();
        for Batch { producer, topic, epoch, rows } in batches {
            let (producer, mut rows) = (producer.or(source.clone()), rows.into_iter());
            let origin = producer.clone().zip(topic.clone()).map(|(producer, topic)| Origin { producer, topic });
            while work.effort + unseen.effort < 2 * EFFORT
                && let Some((seq, time, row)) = rows.next()
            {
                if let Some(preview) = &mut lane.preview {
                    preview.take_row(outlet, time, row.clone(), &mut unseen);
                    unseen.outputs.clear();
                }
                if !lane.pipeline.take_row(outlet, time, row, &mut work) {
                    report_late(out, producer.as_ref(), epoch, seq, time);
                }
                let item =
                    origin.as_ref().filter(|_| program.keeps_identity).map(|origin| (origin.clone(), epoch, seq));
                marker.write(&mut work.outputs, item, out);
                if marker.bytes > moment.memory || work.failure.is_some() {
                    work.failure.get_or_insert(
                        "one batch of items gives more rows than --max-query-memory holds; narrow the join",
                    );
                    break;
                }
            }
            postponed.extend((rows.len() > 0).then(|| Batch { producer, topic, epoch, rows: rows.collect() }));
        }
        if !postponed.is_empty() {
            let rest = Digest { words: std::mem::take(&mut words), batches: postponed, ..Digest::default() };
            state.backlog.push_front(Input::Digest { flow, bytes: codec::encode(&rest).into() });
        }
        state.bytes = (state.bytes + lane.pipeline.bytes()).saturating_sub(before);
        state.misfits += work.misfits;
        let why = notes.failure.take().or(work.failure.map(str::to_owned));
        state.notes.entry(input).or_default().absorb(notes);
        let heard = words.into_iter().filter_map(|word| state.roster.hear(flow, word, moment)).collect();
        self.stir(heard);
        why.into_iter().for_each(|why| self.fail(why, out));
    }

    /// Gives whether anything changed.
    fn tick(&mut self, moment: Moment, out: &mut Vec<Emission>) -> bool {
        let Root { program, library, state } = self;
        let Some(rhythm) = program.rhythm else { return false };
        let sweep = moment.time.as_micros() / SWEEP.as_micros() as i64;
        let stirred = std::mem::take(&mut state.stirred);
        let watched = state.watched.iter().filter(|id| sweep != state.swept && !stirred.contains(id)).cloned();
        let due = Vec::from_iter(watched.map(|id| (id, false)).chain(stirred.iter().map(|id| (id.clone(), true))));
        let (mut work, mut changed) = (work(program, library, moment), !stirred.is_empty());
        state.is_busy = false;
        for (id, is_stirred) in due {
            let lane = state.lanes.entry(id.clone()).or_insert_with(|| Lane::new(program));
            let own = id
                .as_ref()
                .and_then(|name| Some((0, name, state.roster.flows.get(state.flow_of.get(name)?)?.members.get(name)?)));
            let standing = match &id {
                _ if state.is_finished => Standing::finished(rhythm),
                Some(_) => Standing::of(program, rhythm, own.into_iter(), &state.roster.begun_inputs, moment),
                None => Standing::of(program, rhythm, state.roster.members(), &state.roster.begun_inputs, moment),
            };
            let before = lane.pipeline.bytes();
            let mut round =
                lane.advance(&standing, moment.time, is_stirred, program.feeds_consumer && id.is_none(), &mut work);
            Marker::new(program, &state.sampled, Some(&standing), false).write(&mut work.outputs, None, out);
            Marker::new(program, &state.sampled, Some(&standing), true).write(&mut round.provisional, None, out);
            let (after, is_watched) = (lane.pipeline.bytes(), lane.is_watched);
            state.bytes = (state.bytes + after).saturating_sub(before);
            (changed, state.is_busy) = (changed || round.changed, state.is_busy || round.is_unfinished);
            state.stirred.extend(round.is_unfinished.then(|| id.clone()));
            if let Some(name) = id.as_ref().filter(|_| own.is_none() && after == 0) {
                if state.flow_of.remove(name).is_some() {
                    state.departed.retain(|earlier| earlier != name);
                    state.departed.push_back(name.clone());
                } else if !state.departed.contains(name) {
                    state.lanes.remove(&id);
                }
            }
            _ = if is_watched { state.watched.insert(id) } else { state.watched.remove(&id) };
        }
        for name in state.departed.drain(..state.departed.len().saturating_sub(MAX_DEPARTED)) {
            if !state.flow_of.contains_key(&name) {
                state.lanes.remove(&Some(name));
            }
        }
        if changed {
            (state.swept, state.misfits) = (sweep, state.misfits + work.misfits);
        }
        work.failure.into_iter().for_each(|why| self.fail(why.to_owned(), out));
        changed
    }

    fn fail(&mut self, why: String, out: &mut Vec<Emission>) {
        out.push(failure(&why));
        self.state = State { notes: std::mem::take(&mut self.state.notes), failure: Some(why), ..State::default() };
    }

    fn apply(&mut self, moment: Moment, input: &Input, out: &mut Vec<Emission>) -> bool {
        match input {
            _ if self.state.failure.is_some() => return false,
            Input::Tick if !self.tick(moment, out) => return false,
            Input::Tick => {}
            Input::Digest { flow, bytes } => self.take(*flow, Digest::read(bytes), moment, out),
            Input::Finish if self.state.is_finished => return false,
            Input::Finish => {
                let state = &mut self.state;
                state.stirred.extend(state.lanes.keys().filter(|_| self.program.rhythm.is_some()).cloned());
                (state.is_finished, state.is_busy) = (true, !state.stirred.is_empty());
            }
            _ => match self.state.roster.update(input) {
                Some(changed) => self.stir(changed),
                None => return false,
            },
        }
        // What a tick is about to give out is no longer needed.
        if self.state.bytes > moment.memory * if self.state.stirred.is_empty() { 1 } else { 2 } {
            let limit = format_size(moment.memory);
            let mend = "shorten the range, group by fewer values, or raise the limit";
            self.fail(format!("the query's windows outgrew --max-query-memory of {limit}; {mend}"), out);
        }
        true
    }
}

impl State {
    fn note_sampled(&mut self, span: Option<(i64, i64)>) {
        self.sampled.extend(span);
        if self.sampled.len() > MAX_SAMPLED {
            let oldest = self.sampled.remove(0);
            self.sampled[0] = (oldest.0.min(self.sampled[0].0), oldest.1.max(self.sampled[0].1));
        }
    }
}

impl Engine for Root {
    fn step(&mut self, moment: Moment, input: &Input, out: &mut Vec<Emission>) -> bool {
        match input {
            Input::Level { .. } | Input::Allot(_) | Input::Resend => return false,
            _ if self.state.backlog.is_empty() => return self.apply(moment, input, out),
            Input::Tick => {
                self.state.backlog.pop_front().into_iter().for_each(|next| _ = self.apply(moment, &next, out))
            }
            _ => self.state.backlog.push_back(input.clone()),
        }
        true
    }

    fn is_busy(&self) -> bool {
        self.state.is_busy || !self.state.backlog.is_empty()
    }

    fn horizon(&self, moment: Moment) -> Option<Timestamp> {
        let (program, state, rhythm) = (&self.program, &self.state, self.program.rhythm?);
        let passes = Standing::of(program, rhythm, state.roster.members(), &state.roster.begun_inputs, moment).passes;
        // A producer that has ended may come back, and there may be none yet.
        let present = in_range(moment.wall) - rhythm.lateness;
        let closed = state.lanes.get(&None).map_or(-FAR, |lane| lane.pipeline.closed());
        let reached = passes.iter().map(|pass| pass.reached).fold(present, i64::min).max(closed.min(present));
        let due = state.lanes.values().filter_map(|lane| lane.pipeline.next_due(&program.nodes)).min();
        // A row is timed before the moment at which it is due, by no more than this.
        let lead = program.nodes.iter().map(|node| node.lag + node.reach_ahead()).max().unwrap_or(0) + 1;
        let horizon = if state.backlog.is_empty() { (reached + 1).min(due.unwrap_or(FAR)) - lead } else { -FAR };
        Some(Timestamp::from_micros(horizon.max(-FAR / 2)))
    }

    fn failure(&self) -> Option<&str> {
        self.state.failure.as_deref()
    }

    fn deadline(&self, moment: Moment) -> Time {
        match (self.state.stirred.is_empty() && self.state.backlog.is_empty(), self.state.watched.is_empty()) {
            (false, _) => moment.time,
            (_, false) => moment.time + SWEEP,
            _ => Time::NEVER,
        }
    }

    fn wants(&self, flow: u64, memory: u64) -> bool {
        if self.state.bytes <= memory {
            return true;
        }
        let (roster, is_shared) = (&self.state.roster, self.program.rhythm.is_some() && !self.program.is_by_producer);
        let is_active = |member: &&Member| member.state == super::digest::State::Active;
        let slowest = roster.members().map(|(.., member)| member).filter(is_active).map(|member| member.latest).min();
        let own =
            roster.flows.get(&flow).and_then(|flow| flow.members.values().filter(is_active).map(|it| it.latest).min());
        // Nothing more is taken until the tick that may free some has run.
        self.state.stirred.is_empty() && (!is_shared || own.is_none() || own <= slowest)
    }

    fn bytes(&self) -> u64 {
        self.state.bytes
    }

    fn snapshot(&self) -> Vec<u8> {
        codec::encode(&self.state)
    }

    fn warnings(&self) -> Vec<String> {
        let inputs =
            self.state.notes.iter().filter_map(|(at, notes)| Some((self.program.inputs.get(*at as usize)?, notes)));
        let (misfit, far_ahead) = ("a value of the wrong type", "closed no window");
        let warnings = BTreeSet::from_iter(inputs.flat_map(|(input, notes)| notes.warnings(input, misfit, far_ahead)));
        let misfits = (self.state.misfits > 0)
            .then(|| format!("a value had the wrong type {} times, and counted as NULL", self.state.misfits));
        let failure = self.state.failure.as_ref().map(|why| format!("the query has stopped: {why}"));
        failure.into_iter().chain(warnings).chain(misfits).collect()
    }
}
