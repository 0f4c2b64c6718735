//! `hourglass publish`: announces a producer, sends it a file or a pipe, and ends it.

mod batch;
mod producer;
mod source;

use std::path::PathBuf;

use clap::Args;
use hourglass_client::{Announcement, Client};
use hourglass_hcdl::{ProviderName, ServiceName, Topic, Value};
use hourglass_sensor_proxies::{DecodeOptions, Format};

use self::producer::Producer;
use self::source::Source;
use crate::arguments::{Input, key_value, predicates};
use crate::failure::Failure;

pub(crate) const EXAMPLES: &str = "\
Examples:
  hourglass publish vitals readings.jsonl --name oximeter -p company=HMSAmbulance --time-field taken
  hourglass publish tags walk.csv --columns time,antenna,rssi
  tail -F sensor.log | hourglass publish logs --format lines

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
    /// How the input is cut into items [default: by the file's extension, or else by how it starts]
    #[arg(long, value_name = "jsonl|json|csv|xml|lines")]
    format: Option<Format>,
    /// The names of the columns of a table that has no header
    #[arg(long, value_name = "A,B,..", value_delimiter = ',')]
    columns: Vec<String>,
    /// The field with each item's event time, in RFC 3339 or Unix time [default: the time of acceptance]
    #[arg(long, value_name = "F")]
    time_field: Option<String>,
    /// Let only these providers read it; repeat it, or use commas [default: every member]
    #[arg(long, value_name = "PROVIDER", value_delimiter = ',')]
    allow: Vec<ProviderName>,
    #[arg(long, hide = true)]
    follow: bool,
}

pub(crate) fn run(client: &Client, args: PublishArgs) -> Result<(), Failure> {
    let format = match (args.format, args.columns.is_empty()) {
        (format, true) => format,
        (None | Some(Format::Csv), false) => Some(Format::Csv),
        (Some(other), false) => {
            return Err(Failure::bad_input(format!(
                "--columns is for a table; leave it out, or drop `--format {other}`"
            )));
        }
    };
    if args.follow {
        return Err(Failure::bad_input("--follow is not supported in this version; pipe `tail -F FILE` into publish"));
    }
    let announcement = announcement(&args)?;
    let input = Input::open(&args.file)?;

    // A token that may only publish is not told the limits. A node that is away is reported after the input's faults.
    let limits = client.status().ok().and_then(|status| status.limits);
    let mut options = DecodeOptions { time_field: args.time_field, ..DecodeOptions::default() };
    if let Some(limits) = limits {
        (options.max_item_bytes, options.max_depth) = (limits.item_bytes, limits.depth);
    }

    let name = args.name.as_ref().map_or(args.topic.as_str(), ServiceName::as_str);
    let mut producer = Producer::new(client, name, announcement)?;
    match (Source { input, format, columns: args.columns, options }).send_to(&mut producer) {
        Ok(()) => producer.end(),
        Err(failure) => Err(producer.account_for(failure)),
    }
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
