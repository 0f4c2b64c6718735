//! Reading users' HCDL and scenarios with the files that they name, and showing their faults in place.

use std::io;
use std::path::Path;

use hourglass_emulation::scenario::{MAX_FILE_BYTES, MAX_SCENARIO_BYTES, Scenario};
use hourglass_hcdl::{Circuit, HcdlLimits};
use hourglass_model::{Faults, check_slashes};

use crate::arguments::{Input, read_named};
use crate::failure::Failure;
use crate::modules;
use crate::terminal::counted;

/// The most that a node can be set to take, of HCDL or SQL. The node applies its own limits.
pub(crate) const WIDEST_LIMITS: HcdlLimits = HcdlLimits { max_bytes: 64 << 20, max_depth: 256 };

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

    pub(crate) fn beside(path: &Path, name: &str, text: String) -> Result<Self, Failure> {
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

/// Each fault starts a line with `FILE:LINE:COLUMN`, where an editor can find it.
pub(crate) fn refusal(name: &str, text: &str, language: &str, faults: &Faults) -> Failure {
    Failure::bad_input(format!("found {} in the {language}", counted(faults.0.len() as u64, "fault")))
        .with_note(faults.render(name, text))
}
