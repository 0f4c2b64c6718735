//! Splits a planned query into the programs of its scans, its merges and its root.

use std::time::Duration;

use bytes::Bytes;
use hourglass_expr::SqlError;
use hourglass_hcdl::Query as Options;
use hourglass_model::codec;
use hourglass_model::operator::ScanSpec;
use sqlparser::tokenizer::Location;

use super::gather::Gatherer;
use super::node::{format_micros, gcd};
use super::selector::selector;
use super::terms::Parts;
use super::{Planner, Relation, ScanDraft};
use hourglass_query::program::{
    EngineProgram, FilterProject, Program, RootInput, RootProgram, ScanProgram, Step, Trigger, WindowTiming, micros,
};
use hourglass_query::{Plan, Scan};

const DEFAULT_LATENESS: Duration = Duration::from_secs(5);
const DEFAULT_IDLE: Duration = Duration::from_secs(60);
/// The lower limit of the default `idle`. A short `max-wait` shortens that default, so that it also bounds the wait for
/// a lone producer.
const LEAST_IDLE: Duration = Duration::from_secs(1);
/// Nothing waits for a partial result between the ends of windows, so it is sent only to free the producer's buffer.
const WINDOW_HOLD: Duration = Duration::from_secs(60);
/// How stale a producer's watermark may be when events wait for it.
const EVENT_HOLD: Duration = Duration::from_secs(1);
const IDLE_REPEAT_FOR_EVENTS: Duration = Duration::from_secs(5);
/// Longer chains of views than this would not fit the stack of a provider.
const MAX_STEPS: usize = 100;

fn check_depth(work: &FilterProject, start: Location) -> Result<(), SqlError> {
    let depth = work.steps.iter().filter(|step| !matches!(step, Step::Keep(_))).count();
    if depth > MAX_STEPS { Err(SqlError::too_deep(start)) } else { Ok(()) }
}

fn parts_of(work: &mut FilterProject) -> Parts<'_> {
    let mut parts = Parts::of_steps(&mut work.steps);
    parts.slots.insert(0, &mut work.slot);
    let folds = work.summary.iter_mut().flat_map(|it| &mut it.folds).map(|(_, term)| term);
    parts.terms.extend(work.outputs.iter_mut().chain(folds));
    parts
}

impl ScanDraft {
    pub(super) fn input(&self) -> RootInput {
        RootInput { topic: self.topic.to_string(), fields: self.fields.clone(), outlet: self.outlet }
    }
}

impl Planner<'_> {
    pub(super) fn finish(mut self, relation: Relation, start: Location, options: &Options) -> Result<Plan, SqlError> {
        let Relation::Stream(stream) = relation else {
            return Err(SqlError(
                start,
                "this reads no topic, so it has no stream of rows; name one after FROM".into(),
            ));
        };
        let columns = self.all_of(stream.shape);
        let names = columns.iter().filter_map(|output| output.name());
        let group_columns = names.filter(|name| self.key_names.contains(*name)).map(str::to_owned).collect();
        let (headings, outputs) = columns.into_iter().map(|output| (output.heading, output.term)).unzip();
        self.connect(stream, &FilterProject { outputs, ..FilterProject::default() }, None);

        let is_by_producer = self.note_producer_columns();

        let triggers = || self.nodes.iter().map(|draft| &draft.node.trigger);
        let boundary_step = triggers()
            .filter_map(|it| if let Trigger::Windows { slide, .. } = it { Some(slide.divisor()) } else { None })
            .reduce(gcd);
        let has_events = triggers().any(|trigger| matches!(trigger, Trigger::Events { .. }));
        let lateness = micros(options.lateness.unwrap_or(DEFAULT_LATENESS));
        let mut gatherer = Gatherer::new(&self);
        let mut nodes = Vec::from_iter(self.nodes.iter().map(|draft| draft.node.clone()));
        for node in &mut nodes {
            gatherer.parts(parts_of(&mut node.filter_project));
            match &mut node.trigger {
                Trigger::Windows { block, .. } | Trigger::Counts { block, .. } => gatherer.block(block),
                Trigger::Events { drivers, .. } => {
                    for driver in drivers {
                        gatherer.block(&mut driver.block);
                    }
                }
            }
        }
        let is_one_to_one =
            |scan: &ScanDraft| !scan.filter_project.steps.iter().any(|step| matches!(step, Step::Join(_)));
        let root = RootProgram {
            inputs: self.scans.iter().map(ScanDraft::input).collect(),
            blocks: gatherer.blocks,
            headings,
            timing: (boundary_step.is_some() || has_events).then_some(WindowTiming {
                boundary_step,
                lateness,
                learns_delay: options.lateness.is_none(),
            }),
            idle: options.idle.unwrap_or(options.max_wait.unwrap_or(DEFAULT_IDLE).clamp(LEAST_IDLE, DEFAULT_IDLE)),
            max_wait: options.max_wait,
            revise: options.revise,
            tail: self.nodes.iter().map(|draft| draft.tail).max().unwrap_or(0),
            is_by_producer: is_by_producer && (boundary_step.is_some() || has_events),
            keeps_identity: nodes.is_empty() && matches!(&self.scans[..], [only] if is_one_to_one(only)),
            feeds_consumer: true,
            nodes,
        };
        let engine = |feeds_consumer| {
            encode_checked(&EngineProgram::Root(Box::new(RootProgram { feeds_consumer, ..root.clone() })), start)
        };
        root.nodes.iter().try_for_each(|node| check_depth(&node.filter_project, start))?;
        let work = Vec::from_iter(self.nodes.iter().map(|draft| draft.work.as_str()));
        Ok(Plan {
            scans: self.scans.iter().map(|scan| self.scan(scan, &root, has_events, start)).collect::<Result<_, _>>()?,
            root_for_consumer: engine(true)?,
            root_for_stage: engine(false)?,
            work: if work.is_empty() { "collect rows".to_owned() } else { work.join("; then ") },
            is_by_producer: root.timing.is_none() && !root.nodes.is_empty() && self.scans.len() == 1,
            keeps_rows: self.scans.iter().any(|scan| scan.outlet.is_some() && scan.filter_project.summary.is_none()),
            tracked_keys: None,
            group_columns,
        })
    }

    /// Also returns, in words, what the scan does before it computes its outputs.
    pub(super) fn scan_program(
        &self,
        draft: &ScanDraft,
        start: Location,
    ) -> Result<(ScanProgram, Vec<String>), SqlError> {
        check_depth(&draft.filter_project, start)?;
        let mut filter_project = draft.filter_project.clone();
        let mut gatherer = Gatherer::new(self);
        gatherer.parts(parts_of(&mut filter_project));
        let has = |wanted: fn(&Step) -> bool| filter_project.steps.iter().any(wanted);
        let mut work = Vec::from_iter(has(|step| matches!(step, Step::Keep(_))).then(|| "filter".to_owned()));
        if !gatherer.blocks.is_empty() {
            work.push("static table".to_owned());
        }
        Ok((
            ScanProgram {
                fields: draft.fields.clone(),
                filter_project,
                blocks: gatherer.blocks,
                timing: None,
                update_spec: None,
            },
            work,
        ))
    }

    fn scan(&self, draft: &ScanDraft, root: &RootProgram, has_events: bool, start: Location) -> Result<Scan, SqlError> {
        let (program, mut work) = self.scan_program(draft, start)?;
        let filter_project = &draft.filter_project;
        work.push(
            filter_project
                .summary
                .as_ref()
                .map_or("project".to_owned(), |it| format!("partial aggregate by {}", format_micros(it.width))),
        );
        let merge = filter_project.summary.as_ref().zip(root.timing).filter(|_| !root.is_by_producer).map(
            |(summary, timing)| {
                encode_checked(
                    &EngineProgram::Merge { folds: summary.folds.iter().map(|(fold, _)| *fold).collect(), timing },
                    start,
                )
            },
        );
        let idle_repeat = if root.is_strict() { root.idle.min(IDLE_REPEAT_FOR_EVENTS) } else { root.idle };
        let spec = ScanSpec {
            summarises: filter_project.summary.is_some(),
            program: encode_checked(&ScanProgram { timing: root.timing, ..program }, start)?,
            idle: root.timing.map(|_| root.idle),
            idle_repeat: idle_repeat.max(EVENT_HOLD),
            hold: if root.timing.is_some() && !has_events { WINDOW_HOLD } else { EVENT_HOLD },
        };
        Ok(Scan {
            selector: selector(draft),
            spec,
            merge: merge.transpose()?,
            margins: margins(draft, root),
            work: work.join(", "),
        })
    }
}

/// How far before and after the range a scan must read. Only a scan that other rows are compared with needs a margin.
fn margins(draft: &ScanDraft, root: &RootProgram) -> (Duration, Duration) {
    let mut margins = [0; 2];
    let mut reach = [0; 2];
    let mut outlet = draft.outlet;
    while let Some((node, table)) = outlet.and_then(|(at, table)| Some((root.nodes.get(at)?, table))) {
        match &node.trigger {
            Trigger::Windows { span, .. } => reach[0] += span.longest(),
            Trigger::Events { drivers, is_eager, behind, ahead } => {
                reach = [reach[0] + behind, reach[1] + ahead];
                if !is_eager && drivers.iter().all(|driver| driver.table != table) {
                    margins = reach;
                }
            }
            Trigger::Counts { .. } => {}
        }
        outlet = node.outlet;
    }
    margins.map(|micros: i64| Duration::from_micros(micros.unsigned_abs())).into()
}

/// Encodes a program and reads it back, so that one which a provider would refuse is refused at compile time.
pub(super) fn encode_checked<P: Program + serde::Serialize>(program: &P, start: Location) -> Result<Bytes, SqlError> {
    const MAX_BYTES: usize = 4 << 20;
    let bytes = codec::encode(program);
    if bytes.len() > MAX_BYTES {
        return Err(SqlError(
            start,
            "with its views and tables it comes to more than 4 MiB; make the tables smaller".into(),
        ));
    }
    if P::can_read(&bytes) { Ok(bytes.into()) } else { Err(SqlError::too_deep(start)) }
}
