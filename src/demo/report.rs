//! What the demo prints at its end, as JSON or as tables.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::ambulance::{FLEET, Plan};
use super::board::{Row, Sheet};
use super::ledger::Ledger;
use crate::terminal::table;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    total: Ledger,
    pub(super) balanced: bool,
    producers: BTreeMap<&'static str, Ledger>,
    outages: Vec<OutageReport>,
}

/// A time is None if the demo gave up before it came.
#[derive(Serialize)]
struct OutageReport {
    producer: &'static str,
    fault: &'static str,
    peak_backlog: u64,
    noticed_ms: Option<u128>,
    resumed_ms: Option<u128>,
}

impl Report {
    pub(super) fn of(sheet: &Sheet) -> Report {
        let fleet = || FLEET.iter().zip(&sheet.rows);
        let producers: BTreeMap<_, _> = fleet().map(|(plan, row)| (plan.name, row.account.ledger())).collect();
        let total: Ledger = producers.values().copied().sum();
        let outage = |(plan, row): (&Plan, &Row)| {
            Some(OutageReport {
                producer: plan.name,
                fault: plan.outage?.fault.name(),
                peak_backlog: row.peak_backlog,
                noticed_ms: row.noticed_after.as_ref().map(Duration::as_millis),
                resumed_ms: row.resumed_after.as_ref().map(Duration::as_millis),
            })
        };
        Report { total, balanced: total.balances(), producers, outages: fleet().filter_map(outage).collect() }
    }

    pub(super) fn text(&self) -> String {
        let time = |ms: Option<u128>| ms.map_or("never".into(), |ms| format!("{:.2} s", ms as f64 / 1000.0));
        let outages = table(
            ["OUTAGE", "FAULT", "PEAK BACKLOG", "NOTICED AFTER", "RESUMED AFTER"],
            self.outages.iter().map(|outage| {
                let OutageReport { producer, fault, peak_backlog, noticed_ms, resumed_ms } = *outage;
                [producer.into(), fault.into(), peak_backlog.to_string(), time(noticed_ms), time(resumed_ms)]
            }),
        );
        let ledger = table(
            ["LEDGER", "ACCEPTED", "DELIVERED", "LOST", "DUPLICATED", "REORDERED", "ALTERED"],
            self.producers.iter().chain([(&"total", &self.total)]).map(|(name, ledger)| {
                let Ledger { accepted, delivered, lost, duplicated, reordered, altered } = ledger;
                [name as &dyn ToString, accepted, delivered, lost, duplicated, reordered, altered]
                    .map(ToString::to_string)
            }),
        );
        let verdict = match self.balanced {
            true => "It balances: every accepted reading arrived once, in order and unchanged.",
            false => "The ledger does not balance.",
        };
        format!("\n{outages}\n{ledger}\n{verdict}")
    }
}
