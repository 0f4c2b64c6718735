//! The results, as Markdown.

use std::fmt;

#[derive(Default)]
pub struct Table {
    rows: Vec<String>,
    notes: Vec<String>,
}

/// What our figure, divided by the other's, should be.
#[derive(Clone, Copy)]
pub enum Aim {
    AtLeast(f64),
    AtMost(f64),
}

impl Table {
    pub fn compare(&mut self, what: &str, ours: f64, (other, theirs): (&str, f64), aim: Aim) {
        let ratio = ours / theirs;
        let (aim, is_met) = match aim {
            Aim::AtLeast(least) => (format!("{least:.2} or more"), ratio >= least),
            Aim::AtMost(most) => (format!("{most:.2} or less"), ratio <= most),
        };
        let (ours, theirs, verdict) = (figure(ours), figure(theirs), if is_met { "" } else { ": **missed**" });
        let row = format!("| {what} | {ours} | {theirs}, {other} | {ratio:.2} | {aim}{verdict} |");
        eprintln!("  {row}");
        self.rows.push(row);
    }

    /// For a cost that should grow no more than `most` times with ten times the size.
    pub fn growth(&mut self, what: &str, [tenth, full]: [f64; 2], most: f64) {
        self.compare(what, full, ("at a tenth", tenth), Aim::AtMost(most));
    }

    pub fn note(&mut self, what: &str, value: f64) {
        let note = format!("| {what} | {} |", figure(value));
        eprintln!("  {note}");
        self.notes.push(note);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| | Hourglass | Beside | Ratio | Aim |\n|---|---|---|---|---|\n{}\n", self.rows.join("\n"))?;
        writeln!(f, "| Also measured | |\n|---|---|\n{}", self.notes.join("\n"))
    }
}

/// To three digits, with thousands set off.
fn figure(value: f64) -> String {
    let places = 2 - value.abs().max(1e-3).log10().floor() as i32;
    if places >= 0 {
        return format!("{value:.*}", places as usize);
    }
    let unit = 10f64.powi(-places);
    let digits = format!("{:.0}", (value / unit).round() * unit);
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}
