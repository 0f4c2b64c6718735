//! The summary for a terminal.

use super::findings::{columns, delays};
use super::words::{NAME, SENTENCE, counted, number, plain, time};
use super::{PatientReport, Report};

/// With these, the summary fits 25 lines.
const MAX_PATIENTS: usize = 6;
const MAX_PROBLEMS: usize = 4;

impl Report {
    /// A short summary for a terminal, with the verdict last and no final line break.
    pub fn text(&self) -> String {
        let mut lines = vec![plain(self.heading(), NAME), self.setting(), String::new()];
        let mut section = |label: &str, rows: Vec<String>| {
            let labels = [label].into_iter().chain(std::iter::repeat(""));
            lines.extend(labels.zip(rows).map(|(label, row)| format!("{label:10}{row}")));
        };
        section("Size", vec![self.extent()]);
        if !self.patients.is_empty() {
            let each = self.patients.iter().filter(|_| self.patients.len() <= MAX_PATIENTS).map(journey);
            section("Patients", [self.patient_summary()].into_iter().chain(each).collect());
        }
        let faults = (!self.faults.is_empty()).then(|| self.fault_summary());
        section("Faults", faults.into_iter().chain(self.comparison()).collect());
        let done = self.moves.iter().filter(|one| one.done_s.is_some()).count();
        section(
            "Moves",
            Vec::from_iter((!self.moves.is_empty()).then(|| format!("{done} of {} done", self.moves.len()))),
        );
        let delay = self.delay.map(|delay| delays(delay).map(|(name, value)| format!("{name} {value}")).join(", "));
        section("Delay", vec![delay.unwrap_or("nothing arrived".into())]);
        let figures = |is_wrong| {
            let columns = columns(&[self.ledger]).into_iter().filter(|column| column.is_wrong == is_wrong);
            columns.map(|c| format!("{} {}", number((c.of)(&self.ledger)), c.name)).collect::<Vec<_>>().join(", ")
        };
        section("Ledger", [figures(false), figures(true)].into_iter().chain(self.refusals()).collect());
        section("Warnings", self.warnings.iter().take(2).map(|warning| plain(warning, SENTENCE)).collect());
        let problems = self.problems.iter().take(MAX_PROBLEMS).map(|problem| plain(problem, SENTENCE));
        let more = self.problems.len().saturating_sub(MAX_PROBLEMS);
        let more = (more > 0).then(|| format!("and {}; --json prints them all", counted(more, "other")));
        section("Problems", problems.chain(more).collect());
        let (verdict, reason) = self.verdict();
        lines.push(format!("\n{verdict}. {reason}"));
        lines.join("\n")
    }
}

fn journey(patient: &PatientReport) -> String {
    format!(
        "{} #{} ({}) at {}: {}",
        plain(&patient.ambulance, NAME),
        patient.patient,
        plain(&patient.need, NAME),
        time(patient.picked_up_s),
        patient.destination()
    )
}
