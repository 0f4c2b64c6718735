//! `hourglass check`: finds the errors in a file without a node.

use std::path::{Path, PathBuf};

use clap::Args;
use hourglass_connector::input::Input;
use hourglass_connector::{Failure, counted};
use hourglass_daemon::{CircuitSettings, CircuitSource};
use hourglass_emulation::scenario::{MAX_SCENARIO_BYTES, Scenario};
use hourglass_hcdl::{Circuit, HcdlLimits, NodeKind, Query};
use hourglass_model::format_size;
use hourglass_sinks::definition::{Script, WIDEST_LIMITS, parse_hcdl, refusal};
use hourglass_sinks::terminal::printable;

use crate::scenario_file::ScenarioFile;
use crate::terminal::{print, say};

/// The largest config that `hourglass node --config` accepts.
const MAX_CONFIG_BYTES: usize = 1 << 20;

#[derive(Args, Debug)]
pub(crate) struct CheckArgs {
    /// A circuit in HCDL, a script of SQL, or a scenario or a node's config in TOML; `-` is stdin
    file: PathBuf,
}

pub(crate) fn run(args: CheckArgs) -> Result<(), Failure> {
    let input = Input::open(&args.file)?;
    let text = input.text(MAX_SCENARIO_BYTES)?;
    let verdict = match Language::of(&args.file, &text) {
        Language::Hcdl => {
            let circuit = check_hcdl(&args.file, &input, &text, &HcdlLimits::default(), check_query)?;
            format!("valid HCDL, {}", circuit.realization())
        }
        Language::Sql if text.len() > HcdlLimits::default().max_bytes => {
            let limit = format_size(HcdlLimits::default().max_bytes as u64);
            return Err(input.refusal(format!("it is larger than the limit of {limit} for SQL")));
        }
        Language::Sql => check_query(&input.name, &text, &script(&text)).map(|()| "valid SQL".to_owned())?,
        Language::Toml => match hourglass_daemon::check_config(&text, args.file.parent().unwrap_or(&args.file)) {
            Err(_) if Scenario::is_meant_by(&text) => {
                summary(&ScenarioFile::beside(&args.file, &input.name, text)?.scenario)
            }
            Err(error) => return Err(input.refusal(error)),
            Ok(_) if text.len() > MAX_CONFIG_BYTES => {
                let limit = format_size(MAX_CONFIG_BYTES as u64);
                return Err(input.refusal(format!("it is larger than the limit of {limit} for a config")));
            }
            Ok(circuits) => {
                circuits.iter().try_for_each(check_config_circuit).map(|()| "a valid node config".to_owned())?
            }
        },
    };
    print(&format!("{}: {verdict}", printable(&input.name)))
}

/// Checks the HCDL or SQL of a `[[circuit]]`. The config may raise the limits, so only the widest apply.
fn check_config_circuit(circuit: &CircuitSettings) -> Result<(), Failure> {
    match &circuit.source {
        CircuitSource::Topic(_) => Ok(()),
        CircuitSource::Sql(query) => check_config_query(&circuit.title(), &query.sql, &script(&query.sql)),
        CircuitSource::SqlFile(path, _) => {
            let Script { name, text } = Script::read(path)?;
            check_config_query(&name, &text, &script(&text))
        }
        CircuitSource::HcdlFile(path) => {
            let input = Input::open(path)?;
            let text = input.text(WIDEST_LIMITS.max_bytes)?;
            check_hcdl(path, &input, &text, &WIDEST_LIMITS, check_config_query).map(drop)
        }
    }
}

fn check_hcdl(
    path: &Path,
    input: &Input,
    text: &str,
    limits: &HcdlLimits,
    check_sql: fn(&str, &str, &Query) -> Result<(), Failure>,
) -> Result<Circuit, Failure> {
    let (circuit, _) = parse_hcdl(path, input, text, limits)?;
    for node in circuit.nodes() {
        if let NodeKind::Query(query) = &node.kind {
            check_sql(&input.name, text, query)?;
        }
    }
    Ok(circuit)
}

fn script(sql: &str) -> Query {
    Query { sql: sql.into(), ..Query::default() }
}

/// Only a syntax error fails the check, since the network's views or a raised limit may fix any other. Those give a
/// warning.
fn check_config_query(name: &str, text: &str, query: &Query) -> Result<(), Failure> {
    hourglass_sql::check_syntax(query).map_err(|diagnostics| refusal(name, text, "SQL", &diagnostics))?;
    if let Err(diagnostics) = hourglass_sql::compile(query, None, hourglass_query::DEFAULT_MEMORY) {
        say(format!("warning: this fails, unless the network's views fix it\n{}", diagnostics.render(name, text)));
    }
    Ok(())
}

/// A name that the text does not define is taken for a topic, since the network's views are not known here.
fn check_query(name: &str, text: &str, query: &Query) -> Result<(), Failure> {
    hourglass_sql::compile(query, None, hourglass_query::DEFAULT_MEMORY)
        .map(drop)
        .map_err(|diagnostics| refusal(name, text, "SQL", &diagnostics))
}

fn summary(Scenario { providers, producers, operators, circuits, .. }: &Scenario) -> String {
    let counts =
        [(providers.len(), "provider"), (producers.len() + operators.len(), "service"), (circuits.len(), "circuit")];
    format!("a valid scenario: {}", counts.map(|(count, noun)| counted(count as u64, noun)).join(", "))
}

#[derive(Debug, PartialEq, Eq)]
enum Language {
    Hcdl,
    Sql,
    Toml,
}

impl Language {
    fn of(path: &Path, text: &str) -> Self {
        let text = text.trim_start();
        let first_word = text.split_whitespace().next().unwrap_or_default().to_lowercase();
        match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            _ if text.starts_with('<') => Self::Hcdl,
            "hcdl" | "xml" => Self::Hcdl,
            "sql" => Self::Sql,
            "toml" => Self::Toml,
            _ if text.starts_with("--")
                || text.starts_with("/*")
                || matches!(&*first_word, "select" | "create" | "with" | "drop" | "show") =>
            {
                Self::Sql
            }
            // An empty config is valid, and saying so of an empty pipe would mislead.
            _ if text.is_empty() => Self::Hcdl,
            _ => Self::Toml,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_told_by_its_name_or_else_by_how_it_starts() {
        let of = |name, text| Language::of(Path::new(name), text);
        assert_eq!(of("ward", "\n <circuit/>"), Language::Hcdl);
        assert_eq!(of("ward.HCDL", "circuit>"), Language::Hcdl);
        assert_eq!(of("-", "select * from vitals"), Language::Sql);
        assert_eq!(of("node.conf", "name = \"a\""), Language::Toml);
    }
}
