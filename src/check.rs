//! `hourglass check`: finds the faults in a file without a node.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Args;
use hourglass_emulation::scenario::{MAX_FILE_BYTES, MAX_SCENARIO_BYTES, Scenario};
use hourglass_hcdl::{Circuit, Faults, HcdlLimits, NodeKind, Query, check_slashes, format_size};

use crate::arguments::Input;
use crate::failure::Failure;
use crate::modules;
use crate::terminal::{counted, print, printable};

/// As `hourglass node --config` takes.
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
            let (circuit, _) = parse_hcdl(&args.file, &input, &text, &HcdlLimits::default())?;
            for node in circuit.nodes() {
                if let NodeKind::Query(query) = &node.kind {
                    check_sql(&input, &text, query)?;
                }
            }
            format!("valid HCDL, {}", circuit.realization())
        }
        Language::Sql if text.len() > HcdlLimits::default().max_bytes => {
            let limit = format_size(HcdlLimits::default().max_bytes as u64);
            return Err(input.refusal(format!("it is larger than the limit of {limit} for SQL")));
        }
        Language::Sql => check_sql(&input, &text, &Query { sql: text.clone(), ..Query::default() })
            .map(|()| "valid SQL".to_owned())?,
        Language::Toml => match hourglass_daemon::check_config(&text, args.file.parent().unwrap_or(&args.file)) {
            Err(_) if Scenario::is_meant_by(&text) => {
                summary(&ScenarioFile::beside(&args.file, &input.name, text)?.scenario)
            }
            Err(error) => return Err(input.refusal(error)),
            Ok(()) if text.len() > MAX_CONFIG_BYTES => {
                let limit = format_size(MAX_CONFIG_BYTES as u64);
                return Err(input.refusal(format!("it is larger than the limit of {limit} for a config")));
            }
            Ok(()) => "a valid node config".into(),
        },
    };
    print(&format!("{}: {verdict}", printable(&input.name)))
}

/// A name that the text does not define is taken for a topic, since the network's views are not known here.
fn check_sql(input: &Input, text: &str, query: &Query) -> Result<(), Failure> {
    hourglass_query::compile(query, None, hourglass_query::DEFAULT_MEMORY)
        .map(drop)
        .map_err(|faults| refusal(&input.name, text, "SQL", &faults))
}

/// Gives the modules in the files that it names as well.
pub(crate) fn parse_hcdl(
    path: &Path,
    input: &Input,
    text: &str,
    limits: &HcdlLimits,
) -> Result<(Circuit, Vec<Vec<u8>>), Failure> {
    let with_modules = |mut circuit| modules::gather(&mut circuit, path).map(|modules| (circuit, modules));
    Circuit::parse(text, limits).and_then(with_modules).map_err(|faults| refusal(&input.name, text, "HCDL", &faults))
}

/// A scenario with its text, so that faults which are found later can be shown in place too.
pub(crate) struct ScenarioFile {
    pub(crate) scenario: Scenario,
    name: String,
    text: String,
}

impl ScenarioFile {
    /// Reads the files that it names as well. `-` is stdin, whose paths start at the current directory.
    pub(crate) fn read(path: &Path) -> Result<Self, Failure> {
        let input = Input::open(path)?;
        Self::beside(path, &input.name, input.text(MAX_SCENARIO_BYTES)?)
    }

    fn beside(path: &Path, name: &str, text: String) -> Result<Self, Failure> {
        Self::parse(name, text, &|named| {
            check_slashes(named).map_err(io::Error::other)?;
            read_named(&path.parent().unwrap_or(path).join(named), MAX_FILE_BYTES)
        })
    }

    pub(crate) fn parse(
        name: &str,
        text: String,
        files: &dyn Fn(&str) -> io::Result<Vec<u8>>,
    ) -> Result<Self, Failure> {
        let mut scenario = Scenario::parse(&text, files).map_err(|faults| refusal(name, &text, "scenario", &faults))?;
        if scenario.title.trim().is_empty() {
            scenario.title = Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into();
        }
        Ok(Self { scenario, name: name.to_owned(), text })
    }

    pub(crate) fn refusal(&self, faults: &Faults) -> Failure {
        refusal(&self.name, &self.text, "scenario", faults)
    }
}

/// Of a file over the limit, just enough for the reader to refuse it.
pub(crate) fn read_named(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    // Opening a pipe would wait for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is a folder, a pipe or a device; name a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn summary(Scenario { providers, producers, operators, circuits, .. }: &Scenario) -> String {
    let counts =
        [(providers.len(), "provider"), (producers.len() + operators.len(), "service"), (circuits.len(), "circuit")];
    format!("a valid scenario: {}", counts.map(|(count, noun)| counted(count as u64, noun)).join(", "))
}

/// Each fault starts a line with `FILE:LINE:COLUMN`, where an editor can find it.
pub(crate) fn refusal(name: &str, text: &str, language: &str, faults: &Faults) -> Failure {
    Failure::bad_input(format!("found {} in the {language}", counted(faults.0.len() as u64, "fault")))
        .with_note(faults.render(name, text))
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
