//! Builds the circuit that a sink reads: from a topic, from a file of HCDL, or from SQL.

use std::path::Path;
use std::time::Duration;

use hourglass_connector::input::Input;
use hourglass_connector::{ApiError, ErrorKind, Failure, NodeApi, counted, shell_word};
use hourglass_expr::{Condition, Expr};
use hourglass_formats::xml::{XmlEvent, XmlReader};
use hourglass_hcdl::{Circuit, HcdlLimits, NodeKind, Query, Selector};
use hourglass_model::{Diagnostics, TopicFilter};

use crate::modules;

/// The highest limits that a node can be given for HCDL or SQL. The node then applies its own.
pub const WIDEST_LIMITS: HcdlLimits = HcdlLimits { max_bytes: 64 << 20, max_depth: 256 };

/// A circuit that reads the producers of a topic which have these predicates.
pub fn of_topic(
    topic: Option<TopicFilter>,
    predicates: impl IntoIterator<Item = (String, String)>,
    filter: Option<Expr>,
    interval: Option<Duration>,
) -> Circuit {
    let conditions = predicates.into_iter().map(|(key, value)| Condition::Equals { key, value }).collect();
    Circuit::of_producers(Selector { endpoint: None, topic, conditions }, interval, filter)
}

/// The circuit in a file, and the modules that it names. Its producers are waited for, unless the file says otherwise.
pub fn of_file(path: &Path) -> Result<(Circuit, Vec<Vec<u8>>), Failure> {
    let input = Input::open(path)?;
    let text = input.text(WIDEST_LIMITS.max_bytes)?;
    let (mut circuit, modules) = parse_hcdl(path, &input, &text, &WIDEST_LIMITS)?;
    wait_unless_stated(&mut circuit, &text);
    Ok((circuit, modules))
}

/// Also reads the module files that the circuit names, and returns their contents.
pub fn parse_hcdl(
    path: &Path,
    input: &Input,
    text: &str,
    limits: &HcdlLimits,
) -> Result<(Circuit, Vec<Vec<u8>>), Failure> {
    let with_modules = |mut circuit| modules::gather(&mut circuit, path).map(|modules| (circuit, modules));
    Circuit::parse(text, limits)
        .and_then(with_modules)
        .map_err(|diagnostics| refusal(&input.name, text, "HCDL", &diagnostics))
}

/// Each error starts a line with `FILE:LINE:COLUMN`, where an editor can find it.
pub fn refusal(name: &str, text: &str, language: &str, diagnostics: &Diagnostics) -> Failure {
    Failure::bad_input(format!("found {} in the {language}", counted(diagnostics.0.len() as u64, "error")))
        .with_note(diagnostics.render(name, text))
}

/// A script of SQL, with the name that messages use for it.
pub struct Script {
    pub name: String,
    pub text: String,
}

impl Script {
    pub fn read(path: &Path) -> Result<Script, Failure> {
        let input = Input::open(path)?;
        Ok(Script { text: input.text(WIDEST_LIMITS.max_bytes)?, name: input.name })
    }

    /// Why the node refused to run the script as the circuit `name`. Errors in the SQL are shown in place.
    pub fn explain_refusal(&self, node: &dyn NodeApi, name: Option<&str>, error: ApiError) -> Failure {
        match &error.diagnostics {
            Some(diagnostics) => refusal(&self.name, &self.text, "SQL", diagnostics),
            None => explain_name_clash(node, name, error),
        }
    }
}

/// If a named circuit could not be opened because another has that name, adds how to resume or delete the other.
pub fn explain_name_clash(node: &dyn NodeApi, name: Option<&str>, error: ApiError) -> Failure {
    let Some(name) = name else { return error.into() };
    let word = shell_word(name);
    let resume = format!("To resume it, give the arguments that made it; `hourglass circuits {word}` shows it.");
    let delete = format!("To start afresh, run `hourglass circuits {word} --delete`, which discards what it holds.");
    match error.kind {
        // SQL can also conflict with a view of another provider.
        ErrorKind::Conflict if node.circuit(name).is_ok() => Failure::from(error).with_note(resume).with_note(delete),
        ErrorKind::Gone => Failure::from(error).with_note(delete),
        _ => error.into(),
    }
}

/// A parsed circuit cannot tell `wait="false"` from an absent `wait`, so this walks the circuit and its XML side by side.
fn wait_unless_stated(circuit: &mut Circuit, source: &str) {
    let mut reader = XmlReader::lenient(source);
    let mut is_stated = std::iter::from_fn(|| reader.read().ok().flatten()).filter_map(|event| match event {
        XmlEvent::Open(tag) if matches!(tag.name, "producer" | "query") => {
            Some(tag.attributes.iter().any(|one| one.name == "wait"))
        }
        _ => None,
    });
    let mut unvisited: Vec<_> = circuit.consumer.inputs.iter_mut().rev().collect();
    while let Some(node) = unvisited.pop() {
        if let NodeKind::Producer { wait, .. } | NodeKind::Query(Query { wait, .. }) = &mut node.kind {
            *wait |= is_stated.next() != Some(true);
        }
        unvisited.extend(node.inputs.iter_mut().rev());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(hcdl: &str) -> Circuit {
        Circuit::parse(hcdl, &WIDEST_LIMITS).unwrap()
    }

    #[test]
    fn a_files_producers_wait_unless_it_says_otherwise() {
        let hcdl = |wait| {
            format!(
                r#"<circuit><consumer><buffer><producer topic="a" wait="false"/><producer topic="b" {wait}/></buffer>
                <producer topic="c" {wait}/></consumer></circuit>"#
            )
        };
        let mut circuit = parsed(&hcdl(""));
        wait_unless_stated(&mut circuit, &hcdl(""));
        assert_eq!(circuit, parsed(&hcdl(r#"wait="true""#)));
    }
}
