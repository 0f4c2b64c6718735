//! `hourglass publish`: announces a producer, sends it a file or a pipe, and ends it.

use std::num::NonZeroU8;
use std::path::PathBuf;

use clap::Args;
use hourglass_client::Client;
use hourglass_connector::Failure;
use hourglass_formats::{Charset, Dates, DecimalMark, Format, Precision, Separator, Spelling, UtcOffset};
use hourglass_model::{ProviderName, ServiceName, Topic};
use hourglass_sensor_proxies::file::{self, Bookmarks, FileSettings, Pace};

use crate::arguments::{key_value, state_folder, typed_predicates};
use crate::connectors::{self, stop_on_signal};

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
    /// The readings, which may be gzipped; `-` is stdin
    #[arg(default_value = "-")]
    file: PathBuf,
    /// The producer's name; using it again continues its log [default: the topic]
    #[arg(long, value_name = "SERVICE")]
    name: Option<ServiceName>,
    /// A fact by which subscribers can choose this producer; may be repeated
    #[arg(short = 'p', long = "predicate", value_name = "KEY=VALUE", value_parser = key_value)]
    predicates: Vec<(String, String)>,
    /// How the input is cut into items [default: by the file's extension and by how it starts]
    #[arg(long, value_name = "jsonl|json|csv|xlsx|influx|senml|sensml|xml|lines|binary")]
    format: Option<Format>,
    /// The sheet of a workbook [default: the first]
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
    /// The names of the columns of a table that has no header
    #[arg(long, value_name = "A,B,..", value_delimiter = ',')]
    columns: Vec<String>,
    /// The field with each item's event time, as a date or Unix time; or several to join, as in Date,Time [default: the time of acceptance]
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
    #[arg(long, value_name = "dmy|mdy|ymd|serial|serial-1904|unix|filetime|dotnet", requires = "time_field")]
    dates: Option<Dates>,
    /// The offset from UTC, or the zone such as Europe/Berlin, of the times that name none [default: +00:00]
    #[arg(long, value_name = "+HH:MM|ZONE", requires = "time_field", allow_hyphen_values = true)]
    utc_offset: Option<UtcOffset>,
    /// A table's decimal mark, which tells what 1,234 is
    #[arg(long, value_name = "point|comma")]
    decimal: Option<DecimalMark>,
    /// What stands between a table's cells
    #[arg(long, value_name = "comma|semicolon|tab|spaces|MARK")]
    separator: Option<Separator>,
    /// How many lines a table's header takes: the names, and the units or codes under them
    #[arg(long, value_name = "N")]
    header_rows: Option<NonZeroU8>,
    /// The unit of the timestamps in InfluxDB line protocol [default: ns]
    #[arg(long, value_name = "ns|us|ms|s")]
    precision: Option<Precision>,
    /// The character encoding, such as windows-1251 or shift_jis [default: UTF-8]
    #[arg(long, value_name = "NAME")]
    charset: Option<Charset>,
}

pub(crate) fn run(client: &Client, args: PublishArgs) -> Result<(), Failure> {
    let SpellingArgs { dates, utc_offset, decimal, separator, header_rows, precision, charset } = args.spelling;
    let settings = FileSettings {
        predicates: typed_predicates(&args.predicates)?,
        topic: args.topic,
        file: args.file,
        name: args.name,
        allow: args.allow,
        format: args.format,
        columns: args.columns,
        time_field: args.time_field,
        spelling: Spelling { dates, utc_offset, decimal, separator, header_rows, precision, charset },
        pace: args.pace,
        sheet: args.sheet,
    };
    let context = connectors::context(client);
    if args.follow {
        stop_on_signal(&context.stop)?;
        return file::follow(&context, &settings, &Bookmarks { folder: state_folder("follow"), is_per_file: true });
    }
    // Until a file is being sent, a signal may simply kill the process. From then on it stops between two requests, so
    // that the user can be told what was accepted.
    file::publish(&context, &settings, || stop_on_signal(&context.stop))
}
