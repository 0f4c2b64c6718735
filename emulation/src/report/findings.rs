//! What the page, the figure and the summary all say about a run. Everything here is plain text, not yet escaped.

use super::words::{NAME, counted, decimal, millis, number, or_absent, plain, time};
use super::{Delay, FaultReport, Ledger, Mode, PatientReport, Report};

/// A figure of the ledger.
pub(super) struct Column {
    pub name: &'static str,
    pub meaning: &'static str,
    pub of: fn(&Ledger) -> u64,
    /// Any count above zero unbalances the ledger.
    pub is_wrong: bool,
    /// The column is left out if it is zero.
    pub is_rare: bool,
}

impl Column {
    const fn new(name: &'static str, of: fn(&Ledger) -> u64, meaning: &'static str) -> Column {
        Column { name, meaning, of, is_wrong: false, is_rare: false }
    }

    const fn wrong(self) -> Column {
        Column { is_wrong: true, ..self }
    }

    const fn rare(self) -> Column {
        Column { is_rare: true, ..self }
    }
}

static COLUMNS: [Column; 11] = [
    Column::new("accepted", |l| l.accepted, "the producer was told yes"),
    Column::new("delivered", |l| l.delivered, "reached every circuit that was owed it"),
    Column::new("unwanted", |l| l.unwanted, "filtered out, or from before any circuit").rare(),
    Column::new("reported", |l| l.reported, "missing, and the consumer was told").rare(),
    Column::new("erased", |l| l.erased, "destroyed with its disk before it was sent").rare(),
    Column::new("repeated", |l| l.repeated, "given again, after a warning").rare(),
    Column::new("lost", |l| l.lost, "missing, with no word or no cause").wrong(),
    Column::new("duplicated", |l| l.duplicated, "given again, with no warning").wrong(),
    Column::new("reordered", |l| l.reordered, "out of its producer's order").wrong(),
    Column::new("altered", |l| l.altered, "not what the producer posted").wrong().rare(),
    Column::new("misdirected", |l| l.misdirected, "reached a circuit that did not ask").wrong().rare(),
];

/// The columns that are worth showing for these ledgers.
pub(super) fn columns(ledgers: &[Ledger]) -> Vec<&'static Column> {
    COLUMNS.iter().filter(|column| !column.is_rare || ledgers.iter().any(|ledger| (column.of)(ledger) > 0)).collect()
}

/// How far a ledger is out of balance.
pub(super) fn imbalance_of(ledger: &Ledger) -> u64 {
    COLUMNS.iter().filter(|column| column.is_wrong).map(|column| (column.of)(ledger)).fold(0, u64::saturating_add)
}

pub(super) fn delays(delay: Delay) -> [(&'static str, String); 4] {
    let Delay { median_ms, p90_ms, p99_ms, max_ms } = delay;
    [("median", median_ms), ("90th percentile", p90_ms), ("99th percentile", p99_ms), ("maximum", max_ms)]
        .map(|(name, value)| (name, millis(value)))
}

impl FaultReport {
    /// When the fault ended, if it took any time and did end.
    pub(super) fn lasted_until(&self) -> Option<f64> {
        self.until_s.filter(|until| *until > self.from_s)
    }

    /// Whether the fault makes its provider unreachable.
    fn is_outage(&self) -> bool {
        self.lasted_until().is_some() && !matches!(self.kind, "slow" | "disk-full" | "sync-failure" | "clock-step")
    }

    pub(super) fn never_recovered(&self) -> bool {
        self.waiting > 0 && self.recovered_s.is_none()
    }

    /// Orders faults by their time to recover.
    pub(super) fn slowness(&self) -> f64 {
        if self.never_recovered() { f64::INFINITY } else { self.recovered_s.unwrap_or(-1.0) }
    }

    pub(super) fn recovery(&self) -> String {
        self.recovered_s.map_or_else(|| if self.never_recovered() { "never" } else { "nothing waited" }.into(), time)
    }

    /// `amb-1, 72 s to 108 s`.
    pub(super) fn place_and_time(&self) -> String {
        format!("{}, {} to {}", plain(&self.provider, NAME), time(self.from_s), or_absent(self.until_s, time))
    }
}

impl PatientReport {
    pub(super) fn wait_for_order(&self) -> Option<f64> {
        self.ordered_s.map(|ordered| ordered - self.picked_up_s)
    }

    pub(super) fn destination(&self) -> String {
        let hospital = self.hospital.as_ref().map_or("no hospital yet".into(), |name| plain(name, NAME));
        let distance = self.distance_km.map(|km| format!(", {} km", decimal(km))).unwrap_or_default();
        format!("{hospital}{distance}{}", if self.over_capacity { ", over capacity" } else { "" })
    }
}

impl Report {
    pub(super) fn heading(&self) -> &str {
        if self.title.trim().is_empty() { "Emulation" } else { &self.title }
    }

    /// A verdict of a word or two, and a sentence that supports it.
    pub(super) fn verdict(&self) -> (&'static str, String) {
        let Ledger { accepted, reported, erased, deliveries, .. } = self.ledger;
        if !self.balanced {
            let wrong = COLUMNS.iter().filter(|column| column.is_wrong && (column.of)(&self.ledger) > 0);
            let mut parts: Vec<_> = wrong.map(|c| format!("{} {}", number((c.of)(&self.ledger)), c.name)).collect();
            if parts.is_empty() || !self.problems.is_empty() {
                parts.push(counted(self.problems.len(), "problem"));
            }
            return ("Not balanced", format!("{}.", parts.join(", ")));
        }
        let reason = match reported.saturating_add(erased) {
            _ if accepted == 0 => "No reading was accepted, so nothing was put to the test.".into(),
            0 if deliveries == 0 => "No reading was owed to a circuit, so nothing was put to the test.".into(),
            0 => "Every reading that a circuit was owed arrived intact and in order.".into(),
            missing => {
                format!(
                    "But {} of {} did not arrive, for known causes.",
                    number(missing),
                    counted(accepted as usize, "reading")
                )
            }
        };
        ("Balanced", reason)
    }

    /// Readings that were due and never accepted. They are outside the ledger, and a planner wants to know.
    pub(super) fn refusals(&self) -> Option<String> {
        let count = self.producers.iter().map(|producer| producer.unaccepted).fold(0, u64::saturating_add);
        (count > 0)
            .then(|| format!("{} fell due but had not been accepted by the end.", counted(count as usize, "reading")))
    }

    pub(super) fn setting(&self) -> String {
        let mode = match self.mode {
            Mode::Virtual => "Virtual network",
            Mode::Real => "Real processes",
        };
        format!(
            "{mode}, seed {}: published for {}, ended at {}",
            self.seed,
            time(self.duration_s),
            time(self.settled_s)
        )
    }

    pub(super) fn extent(&self) -> String {
        let size = self.size;
        [(size.cores, "core"), (size.edges, "edge"), (size.services, "service"), (size.circuits, "circuit")]
            .map(|(count, noun)| counted(count, noun))
            .join(", ")
    }

    /// The outage that ended last. Of several that ended together, the slowest to recover.
    pub(super) fn last_outage(&self) -> Option<&FaultReport> {
        let outages = self.faults.iter().filter(|fault| fault.is_outage());
        let end = |fault: &FaultReport| fault.until_s.unwrap_or(0.0);
        outages.max_by(|a, b| end(a).total_cmp(&end(b)).then(a.slowness().total_cmp(&b.slowness())))
    }

    /// Our time to recover from the last outage, beside the reference's.
    pub(super) fn comparison(&self) -> Option<String> {
        let ours = self.last_outage().map(FaultReport::recovery);
        let Some(reference) = &self.reference else {
            return Some(format!("Recovery from the last outage: {}", ours?));
        };
        Some(format!(
            "Recovery from the last outage: {}, against {} in {}",
            ours.as_deref().unwrap_or("there was none"),
            time(reference.recovery_s),
            plain(&reference.source, NAME / 2)
        ))
    }

    pub(super) fn fault_summary(&self) -> String {
        let outages = self.faults.iter().filter(|fault| fault.is_outage()).count();
        let mut parts = vec![counted(outages, "outage")];
        if outages < self.faults.len() {
            parts.push(counted(self.faults.len() - outages, "other fault"));
        }
        let recoveries = self.faults.iter().filter_map(|fault| fault.recovered_s);
        parts.extend(spread(recoveries).map(|spread| format!("recovery took {spread}")));
        let stuck = self.faults.iter().filter(|fault| fault.never_recovered()).count();
        parts.extend((stuck > 0).then(|| format!("no recovery from {}", number(stuck as u64))));
        parts.join("; ")
    }

    pub(super) fn patient_summary(&self) -> String {
        let count = |is: fn(&PatientReport) -> bool| number(self.patients.iter().filter(|p| is(p)).count() as u64);
        let waits = spread(self.patients.iter().filter_map(PatientReport::wait_for_order));
        format!(
            "{} picked up, {} arrived, {} over capacity{}",
            count(|_| true),
            count(|patient| patient.arrived_s.is_some()),
            count(|patient| patient.over_capacity),
            waits.map(|spread| format!("; orders took {spread}")).unwrap_or_default()
        )
    }
}

fn spread(seconds: impl Iterator<Item = f64>) -> Option<String> {
    let mut seconds: Vec<_> = seconds.collect();
    seconds.sort_by(f64::total_cmp);
    let most = time(*seconds.last()?);
    let median = time(seconds[(seconds.len() - 1) / 2]);
    Some(if seconds.len() == 1 { most } else { format!("{median} (median), {most} at most") })
}
