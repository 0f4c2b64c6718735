//! Reads a scenario's TOML. It does no IO of its own, and reports every error that it can tell apart from the others.
//!
//! An invalid value reads as absent, so reading always goes on to the end. The scenario is returned only if there was
//! no error. A derived `Deserialize` would not do: it stops at the first error, and a value has no type until its
//! placeholders are filled in.

mod circuits;
mod faults;
mod files;
mod groups;
mod limits;
mod links;
mod moves;
mod placeholders;
mod providers;
mod report;
mod routes;
mod services;
mod table;
#[cfg(test)]
mod tests;
mod value;

use std::borrow::Cow;
use std::io;
use std::time::Duration;

use hourglass_model::{Diagnostics, excerpt, format_size};
use toml::de::DeTable;

pub use self::limits::{MAX_FILE_BYTES, MAX_SCENARIO_BYTES};
use self::providers::ProviderList;
use self::report::Report;
use self::services::Services;
use self::table::Table;
use self::value::Value;
use super::{Reference, Scenario, Town};

/// The plain keys, and then the tables.
const TOP_KEYS: [&str; 17] = [
    "title",
    "description",
    "duration",
    "settle",
    "seed",
    "reference",
    "town",
    "provider",
    "link",
    "producer",
    "operator",
    "circuit",
    "fault",
    "move",
    "drain",
    "hospital",
    "ambulance",
];
/// The keys before `reference`, which hold plain values.
const PLAIN_KEYS: &[&str] = TOP_KEYS.split_at(5).0;
/// Those from `provider` on, each of which heads any number of tables.
const REPEATED_KEYS: &[&str] = TOP_KEYS.split_at(7).1;

/// What the other tables are checked against.
struct Context {
    provider_list: ProviderList,
    /// The scenario's duration, or `Duration::MAX` if that is invalid.
    end: Duration,
}

impl Scenario {
    /// Reads a scenario, or reports its first hundred errors. `files` is given each path as it is written.
    pub fn parse(text: &str, files: &dyn Fn(&str) -> io::Result<Vec<u8>>) -> Result<Scenario, Diagnostics> {
        let mut text = Cow::Borrowed(text.trim_start_matches('\u{feff}'));
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n").into();
        }
        let report = Report::new(&text);
        let scenario = top_table(&report).map(|top| read(top, files));
        scenario.filter(|_| report.count() == 0).ok_or_else(|| report.faults())
    }

    /// Whether a text, even if it is not valid TOML, has a key or a heading that only a scenario can have.
    pub fn is_meant_by(text: &str) -> bool {
        text.split(['\n', '\r']).any(|line| {
            let key = line.split(['=', ']', '#']).next().unwrap_or_default().trim_matches([' ', '\t', '[', '"']);
            let is_of_nodes_too = ["mqtt", "mote", "producer", "circuit"].iter().any(|it| key.starts_with(it));
            let is_known = TOP_KEYS.iter().chain(&["scenario"]).any(|known| known.eq_ignore_ascii_case(key));
            !is_of_nodes_too && (is_known || line.trim_start().starts_with("[["))
        })
    }
}

fn top_table<'a>(report: &'a Report<'a>) -> Option<Table<'a>> {
    if report.text.len() > MAX_SCENARIO_BYTES {
        let limit = format_size(MAX_SCENARIO_BYTES as u64);
        report
            .add(0, format!("the scenario is larger than the limit of {limit}; repeat tables with `count` or `each`"));
        return None;
    }
    let toml = DeTable::parse(report.text).map_err(|error| explain(report, &error)).ok()?;
    Some(Table::new(report, "a scenario", 0, value::entries(toml.into_inner()), &TOP_KEYS))
}

fn explain(report: &Report<'_>, error: &toml::de::Error) {
    let offset = error.span().map_or(0, |span| span.start);
    let line = report.text.lines().nth(report.position(offset).line as usize - 1).unwrap_or_default().trim_ascii();
    let heading = line.strip_prefix('[').and_then(|line| line.trim_start_matches('[').split(']').next());

    let fix = match heading.map(str::trim) {
        Some(key) if REPEATED_KEYS.contains(&key) => format!("head each such table `[[{key}]]`, with two brackets"),

        _ if line.starts_with("```") => "remove this line, which is Markdown".into(),
        _ if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) => "retype its no-break spaces".into(),
        _ if line.contains(['“', '”', '‘', '’']) => "use straight quotes".into(),
        _ if line.contains('\\') => "write a path with `/`, and a text that holds `\\` in 'single quotes'".into(),
        _ => "write `key = value`, each key once, with quotes around a text or a number with a unit".into(),
    };
    let key = line.split_once('=').map(|(key, _)| format!("`{}`: ", excerpt(key.trim()))).unwrap_or_default();
    report.add(offset, format!("{key}this is not TOML ({}); {fix}", excerpt(error.message())));
}

fn read(mut top: Table<'_>, load: files::Load<'_>) -> Scenario {
    let duration = top.need("duration", "\"40s\"", |value| value.duration_in(limits::PERIOD));
    let reference = top.inner("reference", "[reference]", &["source", "recovery"]).and_then(|table| {
        let source = table.need("source", "\"the Hourglass paper\"", Value::text);
        let recovery = table.need("recovery", "\"25s\"", |value| value.duration_in(limits::PERIOD));
        Some(Reference { source: source?, recovery: recovery? })
    });
    let town = top.inner("town", "[town]", &["pace"]);
    let pace = town.and_then(|table| table.get("pace", |value| value.number(limits::PACE))).unwrap_or(1.0);

    let context = Context { provider_list: ProviderList::read(&mut top), end: duration.unwrap_or(Duration::MAX) };
    let (links, outages) = links::read(&mut top, &context, load);
    let services = Services::read(&mut top, &context, load);
    let circuits = circuits::read(&mut top, &context, &services, load);
    let faults = faults::read(&mut top, &context, outages);
    let moves = moves::read(&mut top, &context, &circuits);
    let drains = moves::read_drains(&mut top, &context);
    let Services { mut producers, operators, hospitals, ambulances, .. } = { services };
    if circuits.iter().any(|circuit| circuit.plan.is_some() || !circuit.modules.is_empty()) {
        for producer in producers.iter_mut() {
            producer.offer.time_field = Some(super::TIME_FIELD);
        }
    }
    Scenario {
        title: top.get("title", Value::text).unwrap_or_default(),
        description: top.get("description", Value::text).unwrap_or_default(),
        seed: top.get("seed", |value| value.whole(0..=u64::MAX)).unwrap_or(1),
        duration: context.end,
        settle: top.get("settle", |value| value.duration_in(limits::PERIOD)).unwrap_or(Duration::from_secs(120)),
        reference,
        providers: context.provider_list.providers,
        links,
        producers,
        operators,
        circuits,
        faults,
        moves,
        drains,
        town: Town { pace, hospitals, ambulances },
    }
}

fn line_of(table: &Table<'_>, offset: usize) -> u32 {
    table.report.position(offset).line
}
