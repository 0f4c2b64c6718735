//! `hourglass check`: finds the faults in a file without a node.

use std::path::{Path, PathBuf};

use clap::Args;
use hourglass_hcdl::{Circuit, HcdlLimits};

use crate::arguments::Input;
use crate::failure::Failure;
use crate::terminal::{counted, print, printable};

#[derive(Args, Debug)]
pub(crate) struct CheckArgs {
    /// A circuit in HCDL, or a node's config in TOML; `-` is stdin
    file: PathBuf,
}

pub(crate) fn run(args: CheckArgs) -> Result<(), Failure> {
    let input = Input::open(&args.file)?;
    let limits = HcdlLimits::default();
    let text = input.text(limits.max_bytes)?;
    let verdict = match Language::of(&args.file, &text) {
        Language::Hcdl => format!("valid HCDL, {}", parse_hcdl(&input, &text, &limits)?.realization()),
        Language::Sql => return Err(input.refusal("SQL is not supported in this version; write the circuit in HCDL")),
        Language::Toml => match hourglass_daemon::check_config(&text) {
            Ok(()) => "a valid node config".into(),
            Err(error) if is_like_a_scenario(&text) => {
                return Err(input
                    .refusal(error)
                    .with_note("If this is a scenario: those are not supported in this version."));
            }
            Err(error) => return Err(input.refusal(error)),
        },
    };
    print(&format!("{}: {verdict}", printable(&input.name)))
}

/// Each fault starts a line with `FILE:LINE:COLUMN`, where an editor can find it.
pub(crate) fn parse_hcdl(input: &Input, text: &str, limits: &HcdlLimits) -> Result<Circuit, Failure> {
    Circuit::parse(text, limits).map_err(|faults| {
        Failure::bad_input(format!("found {} in the HCDL", counted(faults.0.len() as u64, "fault")))
            .with_note(faults.render(&input.name, text))
    })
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
            _ if text.starts_with("--") || matches!(&*first_word, "select" | "create" | "with") => Self::Sql,
            // An empty config is valid, and saying so of an empty pipe would mislead.
            _ if text.is_empty() => Self::Hcdl,
            _ => Self::Toml,
        }
    }
}

fn is_like_a_scenario(toml: &str) -> bool {
    let starts = ["[[", "[scenario", "seed", "duration"];
    toml.lines().map(str::trim).any(|line| starts.iter().any(|start| line.starts_with(start)) && !line.contains("mqtt"))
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
