//! Gathers what the tasks have recorded into the run's report.

use std::sync::PoisonError;
use std::time::Duration;

use super::Run;
use crate::report::{Mode, MoveReport, Reference, Report, Size, seconds};
use crate::scenario::{Move, Scenario};

/// A report lists no more than this. The first problems say what is wrong, and the ledger says how much.
const MAX_PROBLEMS: usize = 50;

impl Run<'_> {
    pub(super) fn report(self, mode: Mode, settled: Duration) -> Report {
        let scenario = self.scenario;
        let shared = self.shared.into_inner().unwrap_or_else(PoisonError::into_inner);
        let cores = scenario.cores().count();
        let mut report = Report {
            problems: shared.problems,
            title: scenario.title.clone(),
            description: scenario.description.clone(),
            mode,
            seed: self.seed,
            duration_s: scenario.duration.as_secs_f64(),
            settled_s: seconds(settled),
            size: Size {
                cores,
                edges: scenario.providers.len() - cores,
                services: scenario.producers.len() + scenario.operators.len(),
                circuits: scenario.circuits.len(),
            },
            reference: (scenario.reference.clone())
                .map(|it| Reference { source: it.source, recovery_s: it.recovery.as_secs_f64() }),
            ..Report::default()
        };
        shared.samples.summarize(scenario, &mut report);
        shared.record.summarize(shared.record.judge(&shared.town.destinations()), &shared.unposted, &mut report);
        for (circuit, placed) in shared.placements {
            report.circuits[circuit].operators = placed;
        }
        for (circuit, orders) in shared.orders {
            report.circuits[circuit].orders = orders;
        }
        summarize_moves(scenario, shared.moves, &mut report);
        report.patients = shared.town.into_reports();
        report.warnings.extend(shared.first_full_refusals.iter().take(MAX_PROBLEMS).map(|(producer, (time, why))| {
            format!(
                "{} was refused at {time:.1?}, and had to wait: {why}",
                scenario.endpoint(&scenario.producers[*producer].offer)
            )
        }));
        if let count @ 1.. = report.patients.iter().filter(|patient| patient.hospital.is_none()).count() {
            report.warnings.push(format!(
                "no order came for {count} of the patients; does each crew and hospital have its circuit?"
            ));
        }
        // Whatever unbalances the ledger is also listed as a problem.
        report.balanced = report.problems.is_empty();
        if let Some(more @ 1..) = report.problems.len().checked_sub(MAX_PROBLEMS) {
            report.problems.splice(MAX_PROBLEMS.., [format!("and {more} more")]);
        }
        report
    }
}

fn summarize_moves(scenario: &Scenario, outcomes: Vec<Result<Duration, String>>, report: &mut Report) {
    for (Move { circuit, operator, to, at }, outcome) in scenario.moves.iter().zip(outcomes) {
        let circuit = scenario.circuits[*circuit].name.clone();
        let to = scenario.providers[*to].name.to_string();
        let warning = |why| format!("{operator} of {circuit} was not moved to {to}: {why}");
        report.warnings.extend(outcome.as_ref().err().map(warning));
        let done_s = outcome.ok().map(seconds);
        report.moves.push(MoveReport { circuit, operator: operator.clone(), to, at_s: at.as_secs_f64(), done_s });
    }
}
