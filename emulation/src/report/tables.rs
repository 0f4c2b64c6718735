//! The page's tables, which stay short whatever the size of the run.

use super::findings::{Column, columns, imbalance_of};
use super::words::{ABSENT, NAME, SENTENCE, bytes, escaped, millis, number, or_absent, time};
use super::{CircuitReport, FaultReport, Ledger, LinkReport, PatientReport, ProducerReport, Report};

const MAX_ROWS: usize = 25;

struct Row {
    is_wrong: bool,
    cells: Vec<String>,
}

impl Report {
    pub(super) fn link_table(&self) -> String {
        let seconds = self.settled_s.max(self.duration_s);
        let rows = worst(&self.links, MAX_ROWS, LinkReport::both_ways).into_iter().map(|link| {
            let mut cells = vec![link.from.clone(), link.to.clone()];
            cells.extend([link.sent_bytes as f64, link.received_bytes as f64, link.both_ways()].map(bytes));
            cells.push(or_absent((seconds > 0.0).then(|| link.both_ways() / seconds), |rate| bytes(rate) + "/s"));
            Row { is_wrong: false, cells }
        });
        table("Links", &["from", "to"], &["sent", "received", "both ways", "mean rate"], rows)
            + &left_out(MAX_ROWS, self.links.len(), "links that carried most")
    }

    pub(super) fn fault_table(&self) -> String {
        // If all the faults fit, they stay in time order.
        let is_cut_short = self.faults.len() > MAX_ROWS;
        let trouble = |fault: &FaultReport| (fault.never_recovered(), is_cut_short.then(|| fault.slowness()));
        let rows = worst(&self.faults, MAX_ROWS, trouble).into_iter().map(|fault| {
            let detail = if fault.detail.is_empty() { String::new() } else { format!(" ({})", fault.detail) };
            let cells = vec![
                fault.provider.clone(),
                format!("{}{detail}", fault.kind),
                time(fault.from_s),
                if fault.until_s.is_none() { "for good".into() } else { or_absent(fault.lasted_until(), time) },
                number(fault.waiting),
                or_absent(fault.resumed_s, time),
                if fault.never_recovered() { fault.recovery() } else { or_absent(fault.recovered_s, time) },
            ];
            Row { is_wrong: fault.never_recovered(), cells }
        });
        table("Faults", &["provider", "fault"], &["from", "until", "waiting", "resumed in", "recovered in"], rows)
            + &left_out(MAX_ROWS, self.faults.len(), "faults with the slowest recovery")
    }

    pub(super) fn patient_table(&self) -> String {
        let is_cut_short = self.patients.len() > MAX_ROWS;
        let wait = |patient: &PatientReport| patient.wait_for_order().unwrap_or(self.settled_s - patient.picked_up_s);
        let trouble = |patient: &PatientReport| (patient.over_capacity, is_cut_short.then(|| wait(patient)));
        let rows = worst(&self.patients, MAX_ROWS, trouble).into_iter().map(|patient| {
            let cells = vec![
                format!("{} #{}", patient.ambulance, patient.patient),
                patient.need.clone(),
                patient.destination(),
                time(patient.picked_up_s),
                or_absent(patient.wait_for_order(), time),
                or_absent(patient.arrived_s, time),
                number(patient.readings),
            ];
            Row { is_wrong: patient.over_capacity, cells }
        });
        table("Patients", &["patient", "need", "sent to"], &["picked up", "order took", "arrived", "readings"], rows)
            + &left_out(MAX_ROWS, self.patients.len(), "patients over capacity, or longest without an order")
    }

    pub(super) fn circuit_table(&self) -> String {
        let ledgers: Vec<_> = self.circuits.iter().map(|circuit| circuit.ledger).collect();
        let columns = columns(&ledgers);
        let has_orders = self.circuits.iter().any(|circuit| circuit.orders > 0);
        let trouble = |c: &CircuitReport| (imbalance_of(&c.ledger), c.gaps, c.delay.map(|delay| delay.max_ms));
        let rows = worst(&self.circuits, MAX_ROWS, trouble).into_iter().map(|circuit| {
            let delays = [circuit.delay.map(|delay| delay.median_ms), circuit.delay.map(|delay| delay.max_ms)];
            let mut row = ledger_row(vec![circuit.provider.clone(), circuit.name.clone()], &columns, &circuit.ledger);
            if circuit.ledger.accepted == 0 && !row.is_wrong {
                row.cells[2..].fill(String::new());
            }
            row.cells
                .extend(has_orders.then(|| if circuit.orders > 0 { number(circuit.orders) } else { String::new() }));
            row.cells.push(number(circuit.gaps));
            row.cells.extend(delays.map(|delay| or_absent(delay, millis)));
            row
        });
        let figures = columns.iter().map(|column| if column.name == "accepted" { "owed" } else { column.name });
        let figures: Vec<_> = figures
            .chain(has_orders.then_some("orders delivered"))
            .chain(["gaps", "median delay", "max delay"])
            .collect();
        imbalance(&ledgers)
            + &table("Circuits", &["provider", "circuit"], &figures, rows)
            + &if has_orders {
                note("A crew's circuit is owed no readings. It delivers the dispatch service's orders.")
            } else {
                String::new()
            }
            + &left_out(MAX_ROWS, ledgers.len(), "worst circuits, by balance, then gaps, then delay")
            + &self.query_table()
            + &self.placement_table()
    }

    fn placement_table(&self) -> String {
        let placed = self.circuits.iter().flat_map(|circuit| circuit.operators.iter().map(move |it| (circuit, it)));
        let chosen = placed.filter(|(_, it)| matches!(it.kind.as_str(), "wasm" | "query")).take(MAX_ROWS);
        let rows = Vec::from_iter(chosen.map(|(circuit, it)| {
            let names = [&circuit.provider, &circuit.name, &it.id, &it.provider].map(String::clone);
            ledger_row(names.into(), &[], &circuit.ledger)
        }));
        match rows.is_empty() {
            true => String::new(),
            false => {
                table("Operators", &["provider", "circuit", "operator", "ran at the end on"], &[], rows.into_iter())
            }
        }
    }

    fn query_table(&self) -> String {
        let queries = self.circuits.iter().filter_map(|circuit| Some((circuit, circuit.query.as_ref()?)));
        let rows = Vec::from_iter(queries.take(MAX_ROWS).map(|(circuit, query)| {
            let last = query.last_rows.last().map(|row| hourglass_model::excerpt(row)).unwrap_or_default();
            let checked = if query.is_checked { "yes" } else { "no" }.to_owned();
            let mut row =
                ledger_row(vec![circuit.provider.clone(), circuit.name.clone(), checked, last], &[], &circuit.ledger);
            row.cells.extend([query.rows, query.provisional_rows, query.revisions, query.late].map(number));
            row
        }));
        let figures = ["final rows", "provisional rows", "revisions", "late readings"];
        if rows.is_empty() {
            String::new()
        } else {
            table("Queries and modules", &["provider", "circuit", "checked", "last row"], &figures, rows.into_iter())
        }
    }

    pub(super) fn producer_table(&self) -> String {
        let ledgers: Vec<_> = self.producers.iter().map(|producer| producer.ledger).collect();
        let columns = columns(&ledgers);
        let has_refusals = self.refusals().is_some();
        let trouble = |ProducerReport { ledger, unaccepted, .. }: &ProducerReport| {
            (imbalance_of(ledger), ledger.reported.saturating_add(ledger.erased), *unaccepted, ledger.accepted)
        };
        let rows = worst(&self.producers, MAX_ROWS, trouble).into_iter().map(|producer| {
            let mut row = ledger_row(vec![producer.endpoint.clone()], &columns, &producer.ledger);
            row.cells.extend(has_refusals.then(|| number(producer.unaccepted)));
            row
        });
        let figures: Vec<_> = columns.iter().map(|c| c.name).chain(has_refusals.then_some("not accepted")).collect();
        imbalance(&ledgers)
            + &table("Producers", &["producer"], &figures, rows)
            + &left_out(MAX_ROWS, ledgers.len(), "worst producers, by balance, then missing readings, then size")
    }
}

fn ledger_row(mut cells: Vec<String>, columns: &[&Column], ledger: &Ledger) -> Row {
    let is_wrong = imbalance_of(ledger) > 0;
    cells.extend(columns.iter().map(|column| number((column.of)(ledger))));
    Row { is_wrong, cells }
}

fn imbalance(ledgers: &[Ledger]) -> String {
    let all = number(ledgers.len() as u64);
    match ledgers.iter().filter(|ledger| imbalance_of(ledger) > 0).count() {
        0 => note(&format!("In balance: {all} of {all}.")),
        wrong => note(&format!("Out of balance, and listed first: {} of {all}.", number(wrong as u64))),
    }
}

/// The columns of `names` come first, and are set to the left.
fn table(label: &str, names: &[&str], figures: &[&str], rows: impl Iterator<Item = Row>) -> String {
    let line = |tag: &str, cells: &mut dyn Iterator<Item = &str>| {
        let cells = cells.enumerate().map(|(index, cell)| {
            let class = if index < names.len() { r#" class="name""# } else { "" };
            format!("<{tag}{class}>{}</{tag}>", if cell.is_empty() { ABSENT.into() } else { escaped(cell, 2 * NAME) })
        });
        cells.collect::<String>()
    };
    let rows = rows.map(|row| {
        let class = if row.is_wrong { r#" class="wrong""# } else { "" };
        format!("<tr{class}>{}</tr>\n", line("td", &mut row.cells.iter().map(String::as_str)))
    });
    format!(
        "<div class=\"table\" role=\"region\" aria-label=\"{label}\" tabindex=\"0\"><table>\n\
         <thead><tr>{}</tr></thead>\n<tbody>\n{}</tbody></table></div>\n",
        line("th", &mut names.iter().chain(figures).copied()),
        rows.collect::<String>()
    )
}

/// The `most` items that have the greatest keys, greatest first. Equals keep their order.
pub(super) fn worst<T, K: PartialOrd>(items: &[T], most: usize, key: impl Fn(&T) -> K) -> Vec<&T> {
    // Unlike a sort, this needs no total order, so a NaN cannot make it panic.
    let mut kept: Vec<(K, &T)> = Vec::new();
    for item in items {
        let key = key(item);
        let place = kept.iter().position(|(other, _)| key > *other).unwrap_or(kept.len());
        kept.insert(place, (key, item));
        kept.truncate(most);
    }
    kept.into_iter().map(|(_, item)| item).collect()
}

pub(super) fn left_out(shown: usize, all: usize, which: &str) -> String {
    match all.saturating_sub(shown) {
        0 => String::new(),
        rest => note(&format!(
            "These are the {shown} {which}. Left out: {}; report.json has them all.",
            number(rest as u64)
        )),
    }
}

pub(super) fn note(text: &str) -> String {
    format!("<p class=\"note\">{}</p>\n", escaped(text, SENTENCE))
}
