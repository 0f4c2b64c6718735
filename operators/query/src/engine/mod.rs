//! The operators that the service layer runs: the scan at a producer, the merge at a parent, and the root.

mod admit;
mod diagnostics;
mod expiry;
mod job;
mod json;
mod lane;
mod lanes;
mod marked_spans;
mod marks;
mod merge;
mod partial_result;
mod prepared;
mod progress;
mod root;
mod roster;
mod scan;
mod upgrade;
mod watermarks;

use std::time::Duration;

use hourglass_model::entry::{Notice, NoticeEvent, Run};
use hourglass_model::operator::{Archive, Emission, Engine, Input, Provenance, ScanOperator, StepContext, Urgency};
use hourglass_model::revision::Revision;
use hourglass_model::time::Time;
use hourglass_model::{Timestamp, codec};

pub(crate) use self::diagnostics::{Diagnostics, has_seen_more, seen_by_either, widen};
pub use self::json::fresh_name;
pub(crate) use self::json::write_row;
use self::partial_result::PartialResult;
pub(crate) use self::partial_result::{UNREADABLE, is_default};
pub(crate) use self::prepared::{Prepared, latest_plausible_time};
use crate::program::{EngineProgram, Program, ScanProgram};
use crate::track::{Coordinator, Site, TrackingScanner};

/// An event time that is further than this ahead of the network's clock causes a warning.
const FAR_AHEAD: i64 = 5 * 60 * 1_000_000;
/// How many producers that have gone are remembered, in case they return.
pub(crate) const MAX_DEPARTED: usize = 256;

pub(crate) fn new_scanner(program: &[u8]) -> Box<dyn ScanOperator> {
    match ScanProgram::read(program) {
        Ok(mut program) => match program.update_spec.take() {
            Some(update_spec) => Box::new(TrackingScanner::new(program, update_spec)),
            None => Box::new(scan::Scanner::new(program)),
        },
        Err(why) => Box::new(Unreadable { why, has_reported: false }),
    }
}

pub(crate) fn engine(program: &[u8], snapshot: Option<&[u8]>) -> Box<dyn Engine> {
    let engine = EngineProgram::read(program).and_then(|program| {
        let engine: Option<Box<dyn Engine>> = match program {
            EngineProgram::Root(root) => root::Root::new(*root, snapshot).map(|root| Box::new(root) as _),
            EngineProgram::Merge { folds, timing } => {
                merge::Merge::new(folds, timing, snapshot).map(|it| Box::new(it) as _)
            }
            EngineProgram::Site(site) => Site::new(site, snapshot).map(|it| Box::new(it) as _),
            EngineProgram::Coordinator(it) => Coordinator::new(*it, snapshot).map(|it| Box::new(it) as _),
        };
        engine.ok_or_else(|| "a provider cannot read the query's saved state".to_owned())
    });
    engine.unwrap_or_else(|why| Box::new(Unreadable { why, has_reported: false }))
}

pub(crate) fn failure(why: &str) -> Emission {
    Emission::Notice(Notice { producer: None, event: NoticeEvent::Failed(why.to_owned()) })
}

/// Stands in for an operator whose program or state cannot be read, and reports the reason.
#[derive(Clone)]
struct Unreadable {
    why: String,
    has_reported: bool,
}

impl ScanOperator for Unreadable {
    fn take(&mut self, _: &Run, _: &Provenance<'_>) {}

    fn take_revision(&mut self, _: &Revision, _: &Provenance<'_>) {}

    fn urgency(&self) -> Urgency {
        if self.has_reported { Urgency::None } else { Urgency::Now }
    }

    fn partial_result(&self, _: Option<Timestamp>, _: Duration) -> Vec<u8> {
        codec::encode(&PartialResult {
            diagnostics: Diagnostics { failure: Some(self.why.clone()), ..Diagnostics::default() },
            ..PartialResult::default()
        })
    }

    fn successor(&self) -> Box<dyn ScanOperator> {
        Box::new(Unreadable { has_reported: true, ..self.clone() })
    }
}

impl Engine for Unreadable {
    /// Never reports a change, so that the state on disk stays intact for a version that can read it.
    fn step(&mut self, _: StepContext, input: &Input, _: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        if matches!(input, Input::Reachability { reachable: true, .. } | Input::PartialResult { .. }) {
            out.push(failure(&self.why));
        }
        false
    }

    fn is_busy(&self) -> bool {
        false
    }

    fn deadline(&self, _: StepContext) -> Time {
        Time::NEVER
    }

    fn takes_input(&self) -> bool {
        false
    }

    fn failure(&self) -> Option<&str> {
        Some(&self.why)
    }

    fn bytes(&self) -> u64 {
        0
    }

    fn snapshot(&self) -> Vec<u8> {
        Vec::new()
    }

    fn warnings(&self) -> Vec<String> {
        vec![self.why.clone()]
    }
}
