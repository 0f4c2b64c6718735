//! Recognises the rows that loggers write under a header: units, column widths and processing codes.

use std::collections::BTreeMap;

use super::cells::{Separator, TAB};
use super::names::distinct;
use super::shape::unhashed;

/// The unit of each column that has one.
pub type Units = BTreeMap<String, String>;

/// Lowercase. Each may have a prefix such as `k` or `milli`, and a plural `s`.
const UNITS: &str = "a ah amp ampere bar bft bit byte c cel celsius cfs count d da day db dba dbm deg degc degf degk degree \
    degt ev f fahrenheit feet fnu foot ft g gal gpm gram h hg hour hr hz in inch j joule k kelvin knot kt l lb liter litre lux \
    lx m meter metre mi mile min minute mmhg mol month mph n nmi north east ntu ohm pa pct percent ph ppb ppm ppt psi psu rad \
    rh rn rpm s sec second siemens sr t ts unitless unit utc v va var volt vwc w watt wh year yr mo dy mn per of since \
    yy yyyy mm dd hh ss dbar decibar";
const PREFIXES: [&str; 15] = ["", "k", "m", "c", "d", "h", "g", "n", "u", "µ", "μ", "kilo", "milli", "micro", "centi"];
/// How a Campbell logger has processed a column.
const CODES: [&str; 11] = ["Smp", "Avg", "Min", "Max", "Tot", "Std", "WVc", "TMx", "TMn", "SMM", "Hst"];
/// What stands for no unit in a row of units.
const DIMENSIONLESS: [&str; 3] = ["1", "1e-3", "0.001"];
const MAX_UNIT_BYTES: usize = 48;

/// How sure it is that a row is part of the header.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Evidence {
    None,
    /// It has only letters such as `m` and `A`, which may be readings too.
    Weak,
    Strong,
}

pub(super) fn cells_of(record: &str, separator: Separator) -> Vec<String> {
    let text = unhashed(record);
    let mut cells = Vec::new();
    if separator.cut(text, &mut cells).is_ok() {
        cells.iter().map(|cell| cell.name(text)).collect()
    } else {
        Vec::new()
    }
}

pub(super) fn evidence(record: &str, separator: Separator) -> Evidence {
    let mut cells = cells_of(record, separator);
    cells.retain(|cell| !cell.is_empty() && cell != "-" && !DIMENSIONLESS.contains(&cell.as_str()));
    if cells.is_empty() {
        return Evidence::None;
    }
    if are_codes(&cells) || (separator == TAB && are_widths(&cells)) {
        return Evidence::Strong;
    }
    let of_cells = Vec::from_iter(cells.iter().map(|cell| of_cell(cell)));
    let count = |least: Evidence| of_cells.iter().filter(|it| **it >= least).count();
    match (2 * count(Evidence::Weak) >= cells.len(), count(Evidence::Strong)) {
        (false, _) => Evidence::None,
        (true, 0) => Evidence::Weak,
        (true, _) => Evidence::Strong,
    }
}

/// Whether the record's only numbers are the unit `1`, among several other units.
pub(super) fn has_only_unit_numbers(record: &str, separator: Separator) -> bool {
    let cells = cells_of(record, separator);
    let others = || cells.iter().filter(|cell| !cell.is_empty() && !DIMENSIONLESS.contains(&cell.as_str()));
    others().all(|cell| of_cell(cell) != Evidence::None)
        && others().filter(|it| of_cell(it) == Evidence::Strong).count() > 1
}

fn are_codes(cells: &[String]) -> bool {
    cells.iter().all(|cell| cell.is_empty() || CODES.contains(&cell.as_str()))
}

/// A USGS table gives each column a width and a type, such as `15s`, `20d` or `14n`.
fn are_widths(cells: &[String]) -> bool {
    let is_width =
        |cell: &String| cell.strip_suffix(['s', 'd', 'n', 'S', 'D', 'N']).is_some_and(|it| it.parse::<u16>().is_ok());
    cells.iter().all(is_width)
}

fn unbracketed(cell: &str) -> Option<&str> {
    let square = cell.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    square.or_else(|| cell.strip_prefix('(')?.strip_suffix(')'))
}

fn of_cell(cell: &str) -> Evidence {
    if cell.len() > MAX_UNIT_BYTES || cell.starts_with(|c: char| c.is_ascii_digit()) && !cell.starts_with("1/") {
        return Evidence::None;
    }
    if unbracketed(cell).is_some() {
        return Evidence::Strong;
    }
    let cell = cell.to_lowercase();
    let is_unit =
        |word: &str| UNITS.split_ascii_whitespace().any(|unit| word == unit || word.strip_suffix('s') == Some(unit));
    let is_prefixed_unit = |word: &str| PREFIXES.iter().any(|prefix| word.strip_prefix(prefix).is_some_and(is_unit));
    let words = Vec::from_iter(cell.split(|c: char| !c.is_alphabetic() || c == 'º').filter(|word| !word.is_empty()));
    let has_symbol = cell.contains(['°', 'º', '%', '‰', '^', '²', '³', 'µ', 'μ', 'ω']);
    match words.iter().all(|word| is_prefixed_unit(word) || *word == "ω") {
        true if has_symbol || (words.len() > 1 && cell != "n/a") || words.iter().any(|word| word.len() > 2) => {
            Evidence::Strong
        }
        true if !words.is_empty() && cell != "n/a" => Evidence::Weak,
        _ => Evidence::None,
    }
}

/// The units in the first of these rows that has any.
pub(super) fn units_in(rows: &[String], names: &[String], separator: Separator) -> Units {
    // With spaces, an empty cell shifts those after it.
    let lines_up =
        |cells: &Vec<String>| cells.len() == names.len() || (separator != Separator::Spaces && cells.len() > 1);
    let mut rows = rows.iter().map(|row| cells_of(row, separator));
    let cells = rows
        .find(|cells| lines_up(cells) && !are_codes(cells) && !are_widths(cells) && cells.first() != names.first())
        .unwrap_or_default();
    let units = cells.iter().map(|cell| unbracketed(cell).unwrap_or(cell).trim().to_owned());
    distinct(names).into_iter().zip(units).filter(|(_, unit)| !unit.is_empty() && unit != "-").collect()
}
