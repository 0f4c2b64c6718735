//! A `[[circuit]]` table: opens the circuit, and posts its lines if the table has a URL.

use std::path::{Path, PathBuf};

use hourglass_connector::{Context, Failure, LocalNode};
use hourglass_hcdl::{Circuit, HcdlLimits, Query};
use hourglass_model::{LeaseTerm, Priority, Start, format_size};
use hourglass_provider::api::Caller;
use hourglass_sinks::definition::{self, Script, explain_name_clash};
use hourglass_sinks::text::TextOptions;
use hourglass_sinks::webhook::{WebhookUrl, post_circuit};

#[derive(Clone, Debug)]
pub struct CircuitSettings {
    pub(crate) name: String,
    pub source: CircuitSource,
    pub(crate) from: Option<Start>,
    pub(crate) priority: Option<Priority>,
    /// Without a URL the circuit is only opened, for an application to read.
    pub(crate) post: Option<WebhookUrl>,
    pub(crate) envelope: bool,
}

/// What says which items a circuit delivers. A file is read each time that the connector starts.
#[derive(Clone, Debug)]
pub enum CircuitSource {
    Topic(Box<Circuit>),
    HcdlFile(PathBuf),
    Sql(Query),
    /// The query has everything but its SQL.
    SqlFile(PathBuf, Query),
}

impl CircuitSettings {
    /// The name that messages use for the table.
    pub fn title(&self) -> String {
        format!("[[circuit]] `{}`", self.name)
    }

    pub(super) fn run(
        &self,
        node: &LocalNode,
        context: &Context,
        limits: &HcdlLimits,
        state_folder: &Path,
    ) -> Result<(), Failure> {
        let opener = node.acting_as(Caller::Standing { is_for_application: self.post.is_none() }, &context.stop);
        let mut options = TextOptions { envelope: self.envelope, ..TextOptions::default() };
        let opened = match &self.source {
            CircuitSource::Topic(circuit) => {
                Some(self.open_hcdl(&opener, (**circuit).clone(), limits, &mut options)?)
            }
            CircuitSource::HcdlFile(path) => {
                let (circuit, modules) = definition::of_file(path)?;
                for module in modules {
                    opener.add_module(module)?;
                }
                Some(self.open_hcdl(&opener, circuit, limits, &mut options)?)
            }
            CircuitSource::Sql(query) => {
                self.run_sql(&opener, Script { name: "query".into(), text: query.sql.clone() }, query, limits)?
            }
            CircuitSource::SqlFile(path, query) => self.run_sql(&opener, Script::read(path)?, query, limits)?,
        };
        match (opened, &self.post) {
            (Some(circuit), Some(url)) => post_circuit(context, &circuit, url, options, Some(state_folder)),
            _ => Ok(()),
        }
    }

    fn open_hcdl(
        &self,
        node: &LocalNode,
        circuit: Circuit,
        limits: &HcdlLimits,
        options: &mut TextOptions,
    ) -> Result<hourglass_client::Circuit, Failure> {
        options.has_until = circuit.until.is_some();
        options.shows_provisional = self.envelope;
        // Parsing applies the node's limits, and gives exactly the circuit that `hourglass subscribe` would open.
        let circuit = Circuit::parse(&self.with_attributes(circuit).to_string(), limits).map_err(Failure::bad_input)?;
        node.open_circuit(&self.name, circuit).map_err(|error| explain_name_clash(node, Some(&self.name), error))
    }

    /// Returns `None` if the script only defines views.
    fn run_sql(
        &self,
        node: &LocalNode,
        script: Script,
        query: &Query,
        limits: &HcdlLimits,
    ) -> Result<Option<hourglass_client::Circuit>, Failure> {
        if script.text.len() > limits.max_bytes {
            let limit = format_size(limits.max_bytes as u64);
            return Err(Failure::bad_input(format!("the SQL is over the limit of {limit}; raise max-hcdl-size")));
        }
        let circuit = self.with_attributes(Circuit::of_query(Query { sql: script.text.clone(), ..query.clone() }));
        node.run_sql(&self.name, circuit).map_err(|error| script.explain_refusal(node, Some(&self.name), error))
    }

    fn with_attributes(&self, circuit: Circuit) -> Circuit {
        Circuit {
            lease: Some(LeaseTerm::Forever),
            priority: self.priority.unwrap_or(circuit.priority),
            from: self.from.unwrap_or(circuit.from),
            ..circuit
        }
    }
}
