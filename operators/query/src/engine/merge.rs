//! The part of a query that runs at a parent provider. It adds up the partial aggregates from below, and forwards the
//! progress reports.
//!
//! A merge closes no window. It holds its partial result only until its slowest producer has caught up with the others,
//! and for at most `MAX_HOLD`. So each level adds the latency of a hop, and not of a window.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::operator::{Archive, Emission, Engine, Input, StepContext};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, codec};
use serde::{Deserialize, Serialize};

use super::partial_result::{PartialResult, ProgressReport, Section, Slice, State};
use super::roster::Roster;
use crate::program::{Fold, WindowTiming};

const MAX_HOLD: Duration = Duration::from_millis(500);
const FULL_BYTES: u64 = 512 << 10;

pub(super) struct Merge {
    folds: Vec<Fold>,
    timing: WindowTiming,
    held: Held,
}

#[derive(Default, Serialize, Deserialize)]
struct Held {
    roster: Roster,
    #[serde(rename = "digest")]
    partial_result: PartialResult,
    #[serde(rename = "words")]
    reports: BTreeMap<Endpoint, ProgressReport>,
    bytes: u64,
    /// When the partial result must be sent. `is_dirty` asks for a tick at once, to check whether it should go sooner.
    send_at: Option<Time>,
    #[serde(rename = "is_stirred")]
    is_dirty: bool,
    /// The slowest producer's phase (see [`WindowTiming::phase`]) at the last tick.
    phase: Option<(i64, i64)>,
}

impl Merge {
    pub(super) fn new(folds: Vec<Fold>, timing: WindowTiming, snapshot: Option<&[u8]>) -> Option<Merge> {
        let mut held: Held = snapshot.map_or(Ok(Held::default()), codec::decode).ok()?;
        held.roster.build_index();
        Some(Merge { folds, timing, held })
    }

    fn absorb(&mut self, flow: u64, partial_result: PartialResult, moment: StepContext) {
        let source = self.held.roster.source_of(flow).cloned();
        let held = &mut self.held;
        for (start, Slice(cells, parts)) in partial_result.slices {
            let slice = held.partial_result.slices.entry(start).or_default();
            held.bytes += slice.0.merge(&self.folds, cells) + 64 * parts.len() as u64;
            for part in parts {
                slice.add_part(part.producer.as_ref().or(source.as_ref()), part.epoch, part.seqs, part.count);
            }
        }
        let weigh = |section: &Section| 512 + 128 * (section.seqs.1.saturating_sub(section.seqs.0)).min(FULL_BYTES);
        held.bytes += partial_result.sections.iter().map(weigh).sum::<u64>();
        held.partial_result.sections.extend(partial_result.sections);
        held.partial_result.diagnostics.absorb(partial_result.diagnostics);
        let updated = Vec::from_iter(
            partial_result.reports.into_iter().filter_map(|report| held.roster.apply_report(flow, report, moment)),
        );
        self.queue_reports(flow, updated, moment);
    }

    /// Queues progress reports for these producers. Callers send a change of state at once, because the root may be
    /// waiting for it, or relying on the old state.
    fn queue_reports(&mut self, flow: u64, producers: Vec<Endpoint>, moment: StepContext) {
        let held = &mut self.held;
        for name in producers {
            let gone =
                || ProgressReport { producer: Some(name.clone()), state: State::Complete, ..ProgressReport::default() };
            let mut report = held.roster.member(flow, &name).map_or_else(gone, |member| member.report(name.clone()));
            report.latest = report.latest.max(held.reports.get(&name).and_then(|report| report.latest));
            held.reports.insert(name, report);
        }
        held.send_at.get_or_insert(moment.time + MAX_HOLD);
        held.is_dirty = true;
    }

    fn send(&mut self, out: &mut Vec<Emission>) {
        let held = &mut self.held;
        if held.send_at.take().is_some() {
            let reports = std::mem::take(&mut held.reports).into_values().collect();
            out.push(Emission::PartialResult(codec::encode(&PartialResult {
                reports,
                ..std::mem::take(&mut held.partial_result)
            })));
        }
        held.bytes = 0;
        held.is_dirty = false;
    }

    fn inactive_count(&self, flow: u64) -> usize {
        self.held.roster.members_of(flow).filter(|member| member.state != State::Active).count()
    }
}

impl Engine for Merge {
    fn step(&mut self, moment: StepContext, input: &Input, _: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        match input {
            Input::Tick if self.deadline(moment) > moment.time => return false,
            Input::Tick => {
                let active = self.held.roster.members().filter(|(.., member)| member.state == State::Active);
                let phase =
                    active.map(|(.., member)| member.latest).min().flatten().and_then(|it| self.timing.phase(it));
                let has_passed = self.held.phase != phase;
                self.held.phase = phase;
                self.held.is_dirty = false;
                if has_passed || self.held.send_at.is_some_and(|at| at <= moment.time) {
                    self.send(out);
                }
            }
            Input::Finish => self.send(out),
            Input::PartialResult { flow, bytes } => {
                let inactive = self.inactive_count(*flow);
                self.absorb(*flow, PartialResult::read(bytes), moment);
                if self.held.bytes >= FULL_BYTES || self.inactive_count(*flow) != inactive {
                    self.send(out);
                }
            }
            Input::CaughtUp { .. } | Input::SitePosition(_) | Input::Resend | Input::Scope(_) => return false,
            // Nothing is forwarded, because the root has its own list of the producers to expect.
            Input::Expect { .. } => return self.held.roster.update(input, moment).is_some(),
            Input::Reachability { flow, .. }
            | Input::Ended { flow }
            | Input::Complete { flow }
            | Input::Gone { flow } => {
                let Some(changed) = self.held.roster.update(input, moment) else { return false };
                if !changed.is_empty() {
                    self.queue_reports(*flow, changed, moment);
                    self.send(out);
                }
            }
        }
        true
    }

    fn is_busy(&self) -> bool {
        false
    }

    fn deadline(&self, moment: StepContext) -> Time {
        if self.held.is_dirty { moment.time } else { self.held.send_at.unwrap_or(Time::NEVER) }
    }

    fn failure(&self) -> Option<&str> {
        None
    }

    fn bytes(&self) -> u64 {
        self.held.bytes
    }

    fn snapshot(&self) -> Vec<u8> {
        codec::encode(&self.held)
    }
}
