//! `hourglass subscribe`: opens a circuit, and prints what it delivers.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use hourglass_client::Client;
use hourglass_connector::Failure;
use hourglass_expr::Expr;
use hourglass_hcdl::Circuit;
use hourglass_model::{TopicFilter, parse_interval};
use hourglass_sinks::definition::{self, WIDEST_LIMITS, explain_name_clash};

use crate::arguments::{key_value, predicates};
use crate::connectors;
use crate::consume::ConsumeArgs;

pub(crate) const EXAMPLES: &str = "\
Examples:
  hourglass subscribe vitals -p company=HMSAmbulance --where 'spo2 < 90'
  hourglass subscribe 'ward/#' --from start --until now --output csv > ward.csv
  hourglass subscribe vitals --name archive >> vitals.jsonl
  hourglass subscribe --hcdl dispatch.xml --envelope";

#[derive(Args, Debug)]
pub(crate) struct SubscribeArgs {
    /// The topic to read; `+` matches one level and a final `#` any number. Without it, --name reads a circuit that exists
    #[arg(required_unless_present_any = ["hcdl", "name"])]
    topic: Option<TopicFilter>,
    /// Only producers that announced this predicate; may be repeated
    #[arg(short = 'p', long = "predicate", value_name = "KEY=VALUE", value_parser = key_value)]
    predicates: Vec<(String, String)>,
    /// Only items that meet this SQL condition, such as "spo2 < 90"; it runs at the producer
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    condition: Option<Expr>,
    /// Open the circuit in this file (`-` is stdin); flags override its attributes
    #[arg(long, value_name = "FILE", conflicts_with_all = ["topic", "predicates", "condition"])]
    hcdl: Option<PathBuf>,
    /// Ask the producers to sample this often; the shortest that any circuit asks for wins
    #[arg(long, value_name = "DUR", value_parser = parse_interval, conflicts_with = "hcdl")]
    interval: Option<Duration>,
    #[command(flatten)]
    consume: ConsumeArgs,
}

pub(crate) fn run(client: &Client, args: SubscribeArgs) -> Result<(), Failure> {
    args.consume.check()?;
    if let (None, None, Some(name)) = (&args.topic, &args.hcdl, &args.consume.name) {
        return resume(client, name, &args);
    }
    let (circuit, modules) = circuit(&args)?;
    let context = connectors::context(client);
    connectors::stop_on_signal(&context.stop)?;
    for module in modules {
        client.add_module(&module)?;
    }
    let opened = match &args.consume.name {
        Some(name) => client.put_circuit(name, &circuit.to_string()),
        None => client.open_circuit(&circuit.to_string()),
    };
    let opened =
        opened.map_err(|error| explain_name_clash(&*context.node, args.consume.name.as_deref(), error.into()))?;
    args.consume.follow(&context, &opened, circuit.until.is_some(), args.consume.envelope)
}

/// Reads a named circuit as it stands, whoever opened it.
fn resume(client: &Client, name: &str, args: &SubscribeArgs) -> Result<(), Failure> {
    let ConsumeArgs { from, until, priority, lease, envelope, .. } = args.consume;
    let narrows = !args.predicates.is_empty() || args.condition.is_some() || args.interval.is_some();
    if narrows || from.is_some() || until.is_some() || priority.is_some() || lease.is_some() {
        return Err(Failure::bad_input(
            "without a topic, --name reads a circuit as it was opened; give the topic, or only flags for the output",
        ));
    }
    let context = connectors::context(client);
    connectors::stop_on_signal(&context.stop)?;
    let circuit = client.renew_circuit(name).map_err(|error| match error.status() {
        Some(404) => Failure::from(error).with_note("To open it, give a topic or --hcdl."),
        _ => explain_name_clash(&*context.node, Some(name), error.into()),
    })?;
    let has_until = Circuit::parse(&circuit.hcdl, &WIDEST_LIMITS).is_ok_and(|realized| realized.until.is_some());
    args.consume.follow(&context, &circuit, has_until, envelope)
}

fn circuit(args: &SubscribeArgs) -> Result<(Circuit, Vec<Vec<u8>>), Failure> {
    let (base, modules) = match &args.hcdl {
        Some(path) => definition::of_file(path)?,
        None => (from_topic(args)?, Vec::new()),
    };
    let flags = &args.consume;
    let circuit = Circuit {
        lease: flags.lease.or(base.lease),
        priority: flags.priority.unwrap_or(base.priority),
        from: flags.from.unwrap_or(base.from),
        until: flags.until.or(base.until),
        ..base
    };
    Ok((circuit, modules))
}

fn from_topic(args: &SubscribeArgs) -> Result<Circuit, Failure> {
    let predicates = predicates(&args.predicates)?.into_iter().map(|(key, value)| (key.into(), value.into()));
    Ok(definition::of_topic(args.topic.clone(), predicates, args.condition.clone(), args.interval))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn parsed(hcdl: &str) -> Circuit {
        Circuit::parse(hcdl, &WIDEST_LIMITS).unwrap()
    }

    #[test]
    fn arguments_stay_text_in_the_circuit() {
        #[derive(Parser)]
        struct Command {
            #[command(flatten)]
            args: SubscribeArgs,
        }
        let words = ["subscribe", "a<b", "-p", "k=\"/><x", "--where", "n < 1", "--from", "5 min"];
        let expected = r#"<circuit from="5m"><consumer><filter where="n &lt; 1">
            <producer topic="a&lt;b" wait="true"><predicate k='"/>&lt;x'/></producer></filter></consumer></circuit>"#;
        assert_eq!(parsed(&circuit(&Command::parse_from(words).args).unwrap().0.to_string()), parsed(expected));
    }
}
