//! `hourglass subscribe`: opens a circuit, and prints what it delivers.

mod output;
mod reader;
mod rows;
mod session;

use std::io::{self, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use hourglass_client::Client;
use hourglass_hcdl::{
    Circuit, Condition, Expr, Filter, HcdlLimits, LeaseTerm, Match, Node, NodeKind, Priority, Selector, Start,
    TopicFilter, Until, XmlEvent, XmlReader, parse_interval,
};

use self::output::{Format, Output};
use self::session::Session;
use crate::arguments::{Input, key_value, predicates};
use crate::check::parse_hcdl;
use crate::failure::Failure;

pub(crate) const EXAMPLES: &str = "\
Examples:
  hourglass subscribe vitals -p company=HMSAmbulance --where 'spo2 < 90'
  hourglass subscribe 'ward/#' --from start --until now --output csv > ward.csv
  hourglass subscribe vitals --name archive >> vitals.jsonl
  hourglass subscribe --hcdl dispatch.xml --envelope";

/// The most that a node can be set to take. The node applies its own limits.
const HCDL_LIMITS: HcdlLimits = HcdlLimits { max_bytes: 64 << 20, max_depth: 256 };
/// The size of a pipe on Linux.
const OUTPUT_BUFFER_BYTES: usize = 64 << 10;

#[derive(Args, Debug)]
pub(crate) struct SubscribeArgs {
    /// The topic to read; `+` matches one level and a final `#` any number
    #[arg(required_unless_present = "hcdl")]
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
    /// Where to begin; a duration means that long ago [default: now]
    #[arg(long, value_name = "now|start|TIME|DUR")]
    from: Option<Start>,
    /// End once everything before this is printed; exit 1 if a producer is out of reach
    #[arg(long, value_name = "now|TIME")]
    until: Option<Until>,
    /// End after this many items
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Which traffic goes first on a link [default: normal]
    #[arg(long, value_name = "alert|normal|bulk")]
    priority: Option<Priority>,
    /// Ask the producers to sample this often; the shortest that any circuit asks for wins
    #[arg(long, value_name = "DUR", value_parser = parse_interval, conflicts_with = "hcdl")]
    interval: Option<Duration>,
    /// Keep the circuit under this name; the same command then resumes where this one stops
    #[arg(long, value_name = "N")]
    name: Option<String>,
    /// How long the circuit lasts with nobody reading it [default: 60s, or 7d with --name]
    #[arg(long, value_name = "DUR|forever")]
    lease: Option<LeaseTerm>,
    /// Print each item with its offset, producer, seq and time, and print notices among them
    #[arg(long)]
    envelope: bool,
    /// How to print items [default: each payload as it was sent, one a line]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    output: Option<Format>,
    #[arg(long, hide = true)]
    post: Option<String>,
}

pub(crate) fn run(client: &Client, args: SubscribeArgs) -> Result<(), Failure> {
    if args.post.is_some() {
        return Err(Failure::bad_input("--post is not supported in this version; pipe the output to a program"));
    }
    if args.envelope && matches!(args.output, Some(Format::Csv | Format::Table)) {
        return Err(Failure::bad_input("--envelope prints JSON lines; leave out either it or --output"));
    }
    let circuit = circuit(&args)?;
    let session = Session::new(client)?;
    let opened = match &args.name {
        Some(name) => put(client, name, &circuit.to_string())?,
        None => client.open_circuit(&circuit.to_string())?,
    };
    let stdout = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout());
    let output = Output::new(stdout, args.output, args.envelope, io::stdout().is_terminal());
    session.run(&opened, output, args.count, args.count.is_some() || circuit.until.is_some())
}

fn put(client: &Client, name: &str, hcdl: &str) -> Result<hourglass_client::Circuit, Failure> {
    client.put_circuit(name, hcdl).map_err(|error| {
        let word = if name.chars().all(|c| c.is_alphanumeric() || "-_./".contains(c)) {
            name.to_owned()
        } else {
            format!("'{}'", name.replace('\'', r"'\''"))
        };
        let delete = format!("To start afresh, run `hourglass circuits {word} --delete`.");
        match error.status() {
            Some(409) => Failure::from(error)
                .with_note(format!(
                    "To resume it, give the arguments that made it; `hourglass circuits {word}` shows it."
                ))
                .with_note(delete),
            Some(410) => Failure::from(error).with_note(delete),
            _ => error.into(),
        }
    })
}

fn circuit(args: &SubscribeArgs) -> Result<Circuit, Failure> {
    let base = match &args.hcdl {
        Some(path) => from_file(path)?,
        None => from_topic(args)?,
    };
    if let (Some(Start::At(from)), Some(Until::At(until))) = (args.from, args.until)
        && until < from
    {
        return Err(Failure::bad_input(format!("--until {until} is before --from {from}; swap them")));
    }
    Ok(Circuit {
        lease: args.lease.or(base.lease),
        priority: args.priority.unwrap_or(base.priority),
        from: args.from.unwrap_or(base.from),
        until: args.until.or(base.until),
        ..base
    })
}

fn from_topic(args: &SubscribeArgs) -> Result<Circuit, Failure> {
    let equals = |(key, value): (&str, &str)| Condition::Equals { key: key.into(), value: value.into() };
    let conditions = predicates(&args.predicates)?.into_iter().map(equals).collect();
    let selector = Selector { endpoint: None, topic: args.topic.clone(), conditions };
    let mut node = Node::new(NodeKind::Producer { selector, matching: Match::All, wait: true }, Vec::new());
    node.interval = args.interval;
    if let Some(condition) = &args.condition {
        node = Node::new(NodeKind::Filter(Filter::Where(condition.clone())), vec![node]);
    }
    let mut circuit = Circuit::default();
    circuit.consumer.inputs.push(node);
    Ok(circuit)
}

fn from_file(path: &Path) -> Result<Circuit, Failure> {
    let input = Input::open(path)?;
    let text = input.text(HCDL_LIMITS.max_bytes)?;
    let mut circuit = parse_hcdl(&input, &text, &HCDL_LIMITS)?;
    wait_unless_stated(&mut circuit, &text);
    Ok(circuit)
}

/// The model does not tell `wait="false"` from silence, so this walks it and its source side by side.
fn wait_unless_stated(circuit: &mut Circuit, source: &str) {
    let mut reader = XmlReader::lenient(source);
    let mut is_stated = std::iter::from_fn(|| reader.read().ok().flatten()).filter_map(|event| match event {
        XmlEvent::Open(tag) if tag.name == "producer" => Some(tag.attributes.iter().any(|one| one.name == "wait")),
        _ => None,
    });
    let mut unvisited: Vec<_> = circuit.consumer.inputs.iter_mut().rev().collect();
    while let Some(node) = unvisited.pop() {
        if let NodeKind::Producer { wait, .. } = &mut node.kind {
            *wait |= is_stated.next() != Some(true);
        }
        unvisited.extend(node.inputs.iter_mut().rev());
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn parsed(hcdl: &str) -> Circuit {
        Circuit::parse(hcdl, &HCDL_LIMITS).unwrap()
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
        assert_eq!(parsed(&circuit(&Command::parse_from(words).args).unwrap().to_string()), parsed(expected));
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
