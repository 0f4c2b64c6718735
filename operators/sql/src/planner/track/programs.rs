//! Splits a tracked query into the programs of its scans, its sites and its coordinator.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use hourglass_expr::{SqlError, Term};
use hourglass_model::operator::ScanSpec;

use super::tables::{Layout, Table};
use crate::planner::finish::encode_checked;
use crate::planner::gather::Gatherer;
use crate::planner::node::format_micros;
use crate::planner::selector::selector;
use crate::planner::shape::Output;
use crate::planner::terms::Parts;
use crate::planner::{Lowered, Origin, Planner, TableDraft};
use crate::syntax::Within;
use hourglass_query::program::{EngineProgram, FilterProject, RootInput, ScanProgram, WINDOW};
use hourglass_query::track::{
    CoordinatorProgram, Measure, MeasureSpec, Model, SiteProgram, Span, Statistic, SummaryKind, UpdateSpec,
};
use hourglass_query::{Plan, Scan};

/// How stale a site may be while its scan is working through a backlog.
const HOLD: Duration = Duration::from_secs(1);

/// The outputs of a table's scans, and how they become updates to its measures.
fn update_spec(table: Table, is_set: bool, span: Option<Span>) -> (Vec<Term>, UpdateSpec) {
    let keys = table.keys.len();
    let mut outputs = table.keys;
    let mut add = |terms: Vec<Term>| {
        let start = outputs.len();
        outputs.extend(terms);
        start..outputs.len()
    };
    let measure_specs = table.needs.into_iter().map(|need| MeasureSpec {
        parts: need.parts.into_iter().map(&mut add).collect(),
        factors: add(need.factors),
        is_numeric: matches!(need.kind, SummaryKind::Totals { .. } | SummaryKind::Ranks),
        keeps_null: is_set,
    });
    let update_spec = UpdateSpec { keys, measure_specs: measure_specs.collect(), span };
    (outputs, update_spec)
}

fn work_of(measures: &[Measure], span: Option<Span>, bound: f64) -> String {
    let mut names = Vec::from_iter(measures.iter().map(|measure| match measure.kind {
        SummaryKind::Totals { .. } => "totals",
        SummaryKind::Ranks => "ranks",
        SummaryKind::Counts { .. } => "heavy hitters",
        SummaryKind::Sample { .. } => "samples",
        SummaryKind::Sketch { .. } => "sketches",
    }));
    names.sort_unstable();
    names.dedup();
    let window = span.map(|span| format!(", over {} every {}", format_micros(span.range), format_micros(span.slide)));
    format!("track {} within {bound}{}", names.join(" and "), window.unwrap_or_default())
}

impl Planner<'_> {
    /// For a set expression, `arms` gives the arm of each branch of its table.
    pub(super) fn programs(
        &mut self,
        lowered: Lowered,
        layout: Layout,
        arms: Option<Vec<usize>>,
        span: Option<Span>,
        within: &Within,
    ) -> Result<Plan, SqlError> {
        let every_model = vec![Model::Linear, Model::Acceleration, Model::Static];
        let models = within.model.map_or(every_model, |(model, _)| vec![model]);
        let mut whole = SiteProgram { measures: Vec::new(), span, models, addends: 1 };
        let mut scans = Vec::new();
        let mut inputs = Vec::new();
        let mut tables = Vec::<Range<usize>>::new();
        let mut planned = Vec::<Vec<(String, Bytes, Option<Bytes>)>>::new();
        for (draft, table) in std::mem::take(&mut self.context.tables).into_iter().zip(layout.tables) {
            let measures = Vec::from_iter(table.needs.iter().map(|it| Measure::new(it.kind.clone(), within.bound)));
            let addends = span.map_or(1, |it| it.range / it.width) as u32 * draft.stream.branches.len() as u32;
            let site = SiteProgram { measures: measures.clone(), addends, ..whole.clone() };
            let own = self.scans_of(draft, update_spec(table, arms.is_some(), span), site, &lowered)?;
            // Both sides of a self-join are tracked once.
            let identity = |(scan, input): &(Scan, RootInput)| {
                (input.topic.clone(), scan.spec.program.clone(), scan.merge.clone())
            };
            planned.push(own.iter().map(identity).collect());
            if let Some(twin) = planned.iter().position(|it| Some(it) == planned.last()).filter(|it| *it < tables.len())
            {
                tables.push(tables[twin].clone());
                continue;
            }
            let first = whole.measures.len();
            for (branch, (scan, input)) in own.into_iter().enumerate() {
                inputs.push((input, first + arms.as_ref().map_or(0, |arms| arms[branch])));
                scans.push(scan);
            }
            let copies = arms.iter().flatten().max().map_or(1, |last| last + 1);
            whole.measures.extend(std::iter::repeat_n(measures, copies).flatten());
            tables.push(first..whole.measures.len());
        }
        let mut statistics = layout.statistics;
        for statistic in &mut statistics {
            if let Statistic::Join(places) = statistic {
                for (place, measures) in places.iter_mut().zip(&tables) {
                    *place += measures.start;
                }
            }
        }
        let is_key = |output: &&Output| {
            output.term.find_column(|it| it.row != WINDOW && it.index >= layout.keys.len()).is_none()
        };
        let key_names: Vec<String> =
            lowered.outputs.iter().filter(is_key).filter_map(Output::name).map(str::to_owned).collect();
        let work = work_of(&whole.measures, span, within.bound);
        let mut gatherer = Gatherer::new(self);
        let mut slot = lowered.select.grouping.map_or(0, |it| it.slot);
        let mut outputs = lowered.select.outputs;
        gatherer.parts(Parts { slots: vec![&mut slot], terms: outputs.iter_mut().collect(), ..Parts::default() });
        let coordinator = CoordinatorProgram {
            site: whole,
            inputs,
            tables,
            keys: layout.keys,
            statistics,
            slot,
            outputs,
            headings: lowered.outputs.into_iter().map(|output| output.heading).collect(),
            blocks: gatherer.blocks,
            bound: within.bound,
        };
        let root = encode_checked(&EngineProgram::Coordinator(Box::new(coordinator)), lowered.at)?;
        let root_for_consumer = root.clone();
        let root_for_stage = root;
        Ok(Plan {
            scans,
            root_for_consumer,
            root_for_stage,
            work,
            is_by_producer: false,
            keeps_rows: false,
            group_columns: key_names.clone(),
            tracked_keys: Some(key_names),
        })
    }

    fn scans_of(
        &mut self,
        TableDraft { stream, slot, mut steps, .. }: TableDraft,
        (mut outputs, update_spec): (Vec<Term>, UpdateSpec),
        site: SiteProgram,
        lowered: &Lowered,
    ) -> Result<Vec<(Scan, RootInput)>, SqlError> {
        let origins = Vec::from_iter(stream.branches.iter().map(|branch| branch.origin));
        self.inline_columns(slot, Parts::of_steps(&mut steps).terms.into_iter().chain(&mut outputs));
        self.connect(stream, &FilterProject { slot, steps, outputs, summary: None }, None);
        let site = encode_checked(&EngineProgram::Site(site), lowered.at)?;
        let drafts =
            origins.into_iter().filter_map(|it| if let Origin::Scan(at) = it { self.scans.get(at) } else { None });
        let scans = drafts.map(|draft| {
            let (program, mut work) = self.scan_program(draft, lowered.at)?;
            work.push("update the summaries".to_owned());
            let program =
                encode_checked(&ScanProgram { update_spec: Some(update_spec.clone()), ..program }, lowered.at)?;
            let spec = ScanSpec { program, idle: None, idle_repeat: HOLD, hold: HOLD, summarises: true };
            let merge = Some(site.clone());
            let margins = Default::default();
            let work = work.join(", ");
            Ok((Scan { selector: selector(draft), spec, merge, margins, work }, draft.input()))
        });
        scans.collect()
    }
}
