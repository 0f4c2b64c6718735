//! Reads a scenario with the files that it names, and shows its errors in place.

use std::io;
use std::path::Path;

use hourglass_connector::Failure;
use hourglass_connector::input::{Input, read_named};
use hourglass_emulation::scenario::{MAX_FILE_BYTES, MAX_SCENARIO_BYTES, Scenario};
use hourglass_model::{Diagnostics, check_slashes};
use hourglass_sinks::definition::refusal;

/// A scenario with its text, so that errors which are found later can be shown in place too.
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
        let mut scenario =
            Scenario::parse(&text, files).map_err(|diagnostics| refusal(name, &text, "scenario", &diagnostics))?;
        if scenario.title.trim().is_empty() {
            scenario.title = Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into();
        }
        Ok(Self { scenario, name: name.to_owned(), text })
    }

    pub(crate) fn refusal(&self, diagnostics: &Diagnostics) -> Failure {
        refusal(&self.name, &self.text, "scenario", diagnostics)
    }
}
