//! Evaluates a query over readings that are all in memory, with no network and no waiting. A distributed run must give
//! the same rows, whatever faults occur.

use hourglass_model::entry::Run;
use hourglass_model::operator::{Emission, Input, MemoryArchive, Provenance, Scope, StepContext};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, Predicates, Timestamp, Topic};

use crate::{OPERATORS, Plan};

/// A producer, and all its items.
pub struct Source {
    pub endpoint: Endpoint,
    pub topic: Topic,
    pub predicates: Predicates,
    pub runs: Vec<Run>,
}

impl Plan {
    /// Returns the query's rows and notices.
    pub fn evaluate(&self, sources: &[Source]) -> Vec<Emission> {
        let moment = StepContext::new(Time::ZERO, Timestamp::MAX, u64::MAX / 4);
        let archive = &mut MemoryArchive::default();
        let mut engine = (OPERATORS.engine)(&self.root_for_consumer, None);
        let mut out = Vec::new();
        let scope = Scope { ended_at: Some(Timestamp::MAX), ..Scope::default() };
        engine.step(moment, &Input::Scope(scope), archive, &mut out);
        let inputs =
            (0..).zip(&self.scans).flat_map(|(input, scan)| sources.iter().map(move |source| (input, scan, source)));
        for (flow, (input, scan, source)) in (0..).zip(inputs.filter(|(_, scan, source)| {
            scan.selector.takes(&source.endpoint.provider, &source.endpoint.service, &source.topic, &source.predicates)
        })) {
            let producers = vec![source.endpoint.clone()];
            engine.step(moment, &Input::Expect { flow, input, producers, is_merged: false }, archive, &mut out);
            engine.step(moment, &Input::CaughtUp { flow }, archive, &mut out);
            let Source { endpoint, topic, predicates, runs } = source;
            let provenance = Provenance { topic: Some(topic), ..Provenance::new(endpoint, predicates, moment.wall) };
            let mut scanner = (OPERATORS.new_scanner)(&scan.spec.program);
            for run in runs {
                scanner.take(run, &provenance);
                engine.step(
                    moment,
                    &Input::PartialResult { flow, bytes: scanner.partial_result(None, moment.grace).into() },
                    archive,
                    &mut out,
                );
                scanner = scanner.successor();
            }
        }
        engine.step(moment, &Input::Finish, archive, &mut out);
        while engine.is_busy() {
            engine.step(moment, &Input::Tick, archive, &mut out);
        }
        out
    }
}
