//! `hourglass publish`: announces a producer, sends it a file or a pipe, and ends it.

mod batch;
mod file;
mod follow;
mod pace;
mod pipe;
mod producer;
mod progress;
mod source;
mod stop;

use std::path::PathBuf;

use clap::Args;
use hourglass_client::{Announcement, Client, Status};
use hourglass_formats::{Dates, DecimalMark, DecodeOptions, Format, Separator, Spelling, UtcOffset};
use hourglass_model::{ProviderName, ServiceName, Topic, Value};

use self::pace::Pace;
use self::producer::Producer;
use self::source::Source;
use crate::arguments::{Input, key_value, predicates};
use crate::failure::Failure;
use crate::terminal::counted;

pub(crate) const EXAMPLES: &str = "\
Examples:
  hourglass publish vitals readings.jsonl --name oximeter -p company=HMSAmbulance --time-field taken
  hourglass publish tags walk.csv --columns time,antenna,rssi
  hourglass publish climate export.csv --time-field Date --dates dmy --pace 10x
  hourglass publish logs sensor.log --follow

A file is checked whole before any of it is sent. A pipe is sent as it arrives.
Exit 0 means that every item is synced to the node's disk.";

#[derive(Args, Debug)]
pub(crate) struct PublishArgs {
    /// The topic to publish on, such as vitals or ward/3/pulse
    topic: Topic,
    /// The readings; `-` is stdin
    #[arg(default_value = "-")]
    file: PathBuf,
    /// The producer's name; using it again continues its log [default: the topic]
    #[arg(long, value_name = "SERVICE")]
    name: Option<ServiceName>,
    /// A fact by which subscribers can choose this producer; may be repeated
    #[arg(short = 'p', long = "predicate", value_name = "KEY=VALUE", value_parser = key_value)]
    predicates: Vec<(String, String)>,
    /// How the input is cut into items [default: by the file's extension and by how it starts]
    #[arg(long, value_name = "jsonl|json|csv|senml|sensml|xml|lines")]
    format: Option<Format>,
    /// The names of the columns of a table that has no header
    #[arg(long, value_name = "A,B,..", value_delimiter = ',')]
    columns: Vec<String>,
    /// The field with each item's event time, as a date or Unix time [default: the time of acceptance]
    #[arg(long, value_name = "F")]
    time_field: Option<String>,
    /// Let only these providers read it; repeat it, or use commas [default: every member]
    #[arg(long, value_name = "PROVIDER", value_delimiter = ',')]
    allow: Vec<ProviderName>,
    /// Go on sending the lines that are added to the file, until a signal; run again, it carries on where it was
    #[arg(long)]
    follow: bool,
    /// Replay at a multiple of the recorded pace (1, 10x, 0.5x), or at a rate (200/s, 1/5s)
    #[arg(long, value_name = "Nx|N/DUR", conflicts_with = "follow")]
    pace: Option<Pace>,
    #[command(flatten)]
    spelling: SpellingArgs,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Where the input is ambiguous")]
struct SpellingArgs {
    /// The order of day, month and year in the time field, or what its numbers count
    #[arg(long, value_name = "dmy|mdy|ymd|serial|serial-1904|unix", requires = "time_field")]
    dates: Option<Dates>,
    /// The offset from UTC of the times that name none [default: +00:00]
    #[arg(long, value_name = "+HH:MM", requires = "time_field", allow_hyphen_values = true)]
    utc_offset: Option<UtcOffset>,
    /// A table's decimal mark, which tells what 1,234 is
    #[arg(long, value_name = "point|comma")]
    decimal: Option<DecimalMark>,
    /// What stands between a table's cells
    #[arg(long, value_name = "comma|semicolon|tab|spaces|MARK")]
    separator: Option<Separator>,
}

pub(crate) fn run(client: &Client, args: PublishArgs) -> Result<(), Failure> {
    let name = args.name.as_ref().map_or(args.topic.as_str(), ServiceName::as_str);
    let source = source(&args)?;
    let mut producer = Producer::new(client, name, announcement(&args)?, args.follow)?;
    let sent = match args.follow {
        true => follow(client, source, &args, &mut producer),
        false => send(client, source, Input::open(&args.file)?, &mut producer).map(|()| 0),
    };
    match sent {
        Ok(skipped_lines) => {
            producer.end();
            let skipped = || format!("skipped {}; the warnings above say why", counted(skipped_lines, "bad line"));
            if skipped_lines == 0 { Ok(()) } else { Err(Failure::bad_input(skipped())) }
        }
        Err(failure) => Err(producer.account_for(failure)),
    }
}

fn send(client: &Client, mut source: Source, input: Input, producer: &mut Producer<'_>) -> Result<(), Failure> {
    let status = take_limits(client, &mut source.options);
    source.name = input.name;
    match input.file.metadata().map_err(|error| source.unreadable(error))?.is_file() {
        true => file::send(source, &input.file, status.as_ref().map(|status| &status.buffer), producer),
        false => pipe::send(&source, input.file, producer),
    }
}

fn follow(
    client: &Client,
    mut source: Source,
    args: &PublishArgs,
    producer: &mut Producer<'_>,
) -> Result<u64, Failure> {
    if args.file.as_os_str() == "-" || args.file.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(Failure::bad_input(
            "--follow needs the name of a regular file; a pipe is sent as it arrives without it",
        ));
    }
    producer.stop().catch_signals()?;
    producer.keep_alive()?;
    take_limits(client, &mut source.options);
    follow::send(source, &args.file, args.topic.as_str(), producer)
}

/// A token that may only publish is not told the limits. A node that is away is reported after the input's faults.
fn take_limits(client: &Client, options: &mut DecodeOptions) -> Option<Status> {
    let status = client.status().ok()?;
    if let Some(limits) = &status.limits {
        (options.max_item_bytes, options.max_depth) = (limits.item_bytes, limits.depth);
    }
    Some(status)
}

fn source(args: &PublishArgs) -> Result<Source, Failure> {
    let SpellingArgs { dates, utc_offset, decimal, separator } = args.spelling;
    let for_tables = [
        ("--columns", !args.columns.is_empty()),
        ("--separator", separator.is_some()),
        ("--decimal", decimal.is_some()),
    ];
    let format = match (args.format, for_tables.iter().find(|(_, is_given)| *is_given)) {
        (format, None) => format,
        (None | Some(Format::Csv), Some(_)) => Some(Format::Csv),
        (Some(other), Some((flag, _))) => {
            return Err(Failure::bad_input(format!("{flag} is for a table; leave it out, or drop `--format {other}`")));
        }
    };
    let spelling = Spelling { dates, utc_offset, decimal, separator };
    let options = DecodeOptions { time_field: args.time_field.clone(), spelling, ..DecodeOptions::default() };
    Ok(Source {
        name: args.file.display().to_string(),
        format,
        columns: args.columns.clone(),
        options,
        pace: args.pace,
    })
}

fn announcement(args: &PublishArgs) -> Result<Announcement, Failure> {
    let mut announcement = Announcement::new(args.topic.as_str());
    for (key, text) in predicates(&args.predicates)? {
        let value = serde_json::to_value(Value::from_text(text)).map_err(Failure::bad_input)?;
        announcement = announcement.predicate(key, value);
    }
    if let Some(field) = &args.time_field {
        announcement = announcement.time_field(field);
    }
    if !args.allow.is_empty() {
        announcement = announcement.allow(args.allow.iter().map(ProviderName::as_str));
    }
    Ok(announcement)
}
