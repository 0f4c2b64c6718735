//! `hourglass query`: runs a script of SQL, and prints its rows, its plan or the views.

mod tables;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use hourglass_client::{Client, SqlAnswer, View};
use hourglass_connector::Failure;
use hourglass_hcdl::Query;
use hourglass_model::{Delivery, format_duration, parse_duration};
use hourglass_sinks::definition::Script;
use hourglass_sinks::terminal::{printable_lines, table};
use hourglass_sinks::text::Format;

use crate::arguments::key_value;
use crate::connectors;
use crate::consume::ConsumeArgs;
use crate::terminal::{print, say};

pub(crate) const EXAMPLES: &str = "\
Examples:
  hourglass query \"SELECT mote, avg(temp) AS t FROM readings [RANGE BY '5 min', SLIDE BY '1 min'] GROUP BY mote\"
  hourglass query --file report.sql --from start --until now --output csv > report.csv
  hourglass query 'SELECT r.temp, m.room FROM readings r JOIN motes m USING (mote)' --table motes=motes.csv
  hourglass query 'CREATE VIEW hot AS SELECT * FROM readings WHERE temp > 40'
  hourglass query 'SHOW VIEWS'";

#[derive(Args, Debug)]
pub(crate) struct QueryArgs {
    /// A SELECT, or statements that make, drop and list views; docs/reference/sql.md has the dialect
    #[arg(required_unless_present = "file", allow_hyphen_values = true)]
    sql: Option<String>,
    /// Read the SQL from this file (`-` is stdin)
    #[arg(long, value_name = "FILE", conflicts_with = "sql")]
    file: Option<PathBuf>,
    /// A static table for this query, from a CSV or JSON file; may be repeated
    #[arg(long = "table", value_name = "NAME=FILE", value_parser = key_value)]
    tables: Vec<(String, String)>,
    /// Draw what would run at which provider, and stop
    #[arg(long, conflicts_with = "name")]
    explain: bool,
    /// How far out of order a producer's readings may come [default: 5s, and its learned delay]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    lateness: Option<Duration>,
    /// After this long without readings, a producer holds no window back [default: 1m]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    idle: Option<Duration>,
    /// How long a window waits for a producer that is behind [default: 5m, or with --revise 0 its --max-disconnect]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    max_wait: Option<Duration>,
    /// How long a late reading can still revise a final window; 0 turns revisions off [default: 24h]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    revise: Option<Duration>,
    /// Also print the rows of windows that still wait for somebody
    #[arg(long)]
    provisional: bool,
    /// With best-effort, a producer that cannot keep up sends estimates [default: lossless]
    #[arg(long, value_name = "lossless|best-effort")]
    delivery: Option<Delivery>,
    #[command(flatten)]
    consume: ConsumeArgs,
}

pub(crate) fn run(client: &Client, mut args: QueryArgs) -> Result<(), Failure> {
    args.consume.check()?;
    let script = script(&args)?;
    let query = Query { sql: script.text.clone(), ..Query::default() };
    if args.explain && hourglass_sql::changes_views(&query) {
        return Err(Failure::bad_input(
            "--explain changes nothing, so it takes no CREATE or DROP; write CREATE TEMP VIEW",
        ));
    }
    let parameters = parameters(&args);
    let parameters = Vec::from_iter(parameters.iter().map(|(key, value)| (*key, value.as_str())));
    let context = connectors::context(client);
    connectors::stop_on_signal(&context.stop)?;
    let answer = client.run_sql(args.consume.name.as_deref(), &script.text, &parameters);
    if args.consume.output.is_none()
        && args.consume.post.is_none()
        && !args.consume.envelope
        && io::stdout().is_terminal()
    {
        args.consume.output = Some(Format::Table);
    }
    match answer.map_err(|error| script.explain_refusal(&*context.node, args.consume.name.as_deref(), error.into()))? {
        SqlAnswer::Circuit(circuit) if args.explain => {
            client.delete_circuit(&circuit.id)?;
            print(&printable_lines(circuit.plan.as_deref().unwrap_or_default()))
        }
        SqlAnswer::Circuit(circuit) => {
            args.consume.follow(&context, &circuit, args.consume.until.is_some(), args.provisional)
        }
        SqlAnswer::Views(views) if hourglass_sql::lists_views(&query) => print_views(views, args.consume.output),
        _ => {
            say("done; `hourglass query 'SHOW VIEWS'` lists the views");
            Ok(())
        }
    }
}

fn script(args: &QueryArgs) -> Result<Script, Failure> {
    let mut script = match (&args.file, &args.sql) {
        (Some(path), _) => Script::read(path)?,
        (None, Some(flag)) if flag.starts_with("--") && !flag.contains(char::is_whitespace) => {
            return Err(Failure::bad_input(format!("there is no flag {flag}; `hourglass query --help` lists them")));
        }
        (None, Some(path)) if path.to_lowercase().ends_with(".sql") && !path.contains(' ') => {
            return Err(Failure::bad_input(format!("to run a file, write --file {path}")));
        }
        (None, sql) => Script { name: "query".into(), text: sql.clone().unwrap_or_default() },
    };
    for (name, path) in &args.tables {
        // On a line of its own, in case the script ends in a comment.
        script.text += &format!("\n;{}", tables::definition(name, path.as_ref())?);
    }
    Ok(script)
}

/// An explained query asks for no past readings, since it is only set up and taken down again.
fn parameters(args: &QueryArgs) -> Vec<(&'static str, String)> {
    let range = Some(&args.consume).filter(|_| !args.explain);
    let given = [
        ("wait", Some(true.to_string())),
        ("from", range.and_then(|args| args.from).map(|it| it.to_string())),
        ("until", range.and_then(|args| args.until).map(|it| it.to_string())),
        ("lease", range.and_then(|args| args.lease).map(|it| it.to_string())),
        ("priority", args.consume.priority.map(|it| it.to_string())),
        ("delivery", args.delivery.map(|it| it.to_string())),
        ("lateness", args.lateness.map(format_duration)),
        ("idle", args.idle.map(format_duration)),
        ("max_wait", args.max_wait.map(format_duration)),
        ("revise", args.revise.map(format_duration)),
    ];
    given.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

fn print_views(views: Vec<View>, format: Option<Format>) -> Result<(), Failure> {
    match format {
        Some(Format::Table) => {
            let row = |view: View| {
                let sql = Vec::from_iter(view.sql.split_whitespace()).join(" ");
                [view.name, view.providers.join(", "), hourglass_model::excerpt(&sql)]
            };
            print(&table(["VIEW", "PROVIDERS", "DEFINITION"], views.into_iter().map(row)))
        }
        Some(Format::Csv) => {
            Err(Failure::bad_input("views are listed as a table or as jsonl; choose one with --output"))
        }
        _ => views.into_iter().try_for_each(|View { name, providers, exported, sql, .. }| {
            print(
                &serde_json::json!({"name": name, "providers": providers, "exported": exported, "sql": sql})
                    .to_string(),
            )
        }),
    }
}
