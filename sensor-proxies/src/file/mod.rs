//! Publishes a whole file, a pipe, or a file that is followed as it grows.

mod contents;
mod follow;
mod pace;
mod pipe;
mod spec;
mod whole;

use std::path::{Path, PathBuf};

use hourglass_connector::input::Input;
use hourglass_connector::{Announcement, Context, Failure, Producer, counted};
use hourglass_formats::{DecodeOptions, Format, Measurement, Spelling};
use hourglass_model::{Predicates, ProviderName, ServiceName, Topic};

pub use self::follow::Bookmarks;
pub use self::pace::Pace;
use self::spec::{Access, InputSpec};
use self::whole::CheckedFile;

/// The flags of `hourglass publish`, or the keys of a `[[producer]]` table.
#[derive(Clone, Debug)]
pub struct FileSettings {
    pub topic: Topic,
    /// `-` is stdin.
    pub file: PathBuf,
    /// By default the topic.
    pub name: Option<ServiceName>,
    pub predicates: Predicates,
    /// If it is empty, every member may read the producer.
    pub allow: Vec<ProviderName>,
    /// By default it is guessed.
    pub format: Option<Format>,
    /// The names of the columns of a table that has no header.
    pub columns: Vec<String>,
    /// The sheet of a workbook. By default it is the first.
    pub sheet: Option<String>,
    pub time_field: Option<String>,
    pub spelling: Spelling,
    pub pace: Option<Pace>,
}

/// Sends a file or a pipe to its end.
///
/// A regular file is checked whole first, and `on_checked` is called before any of it is sent. A pipe is sent as it
/// arrives.
pub fn publish(
    context: &Context,
    settings: &FileSettings,
    on_checked: impl FnOnce() -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut spec = settings.spec(context)?;
    let mut producer = settings.producer(context)?;
    let Input { name, mut file } = Input::open(&settings.file)?;
    spec.name = name;
    if spec.format == Some(Format::Workbook) {
        file = contents::seekable(file).map_err(|error| spec.unreadable(error))?;
    }
    // A node that is away is reported later, so that errors in the input come first.
    let limits = context.node.limits();
    spec.apply_limits(limits);
    let outcome = match file.metadata() {
        Err(error) => Err(spec.unreadable(error)),
        Ok(metadata) if metadata.is_file() => CheckedFile::check(spec, file, limits).and_then(|checked| {
            on_checked()?;
            checked.send(&mut producer)
        }),
        Ok(_) => pipe::send(&InputSpec { access: Access::Pipe, ..spec }, file, &mut producer),
    };
    producer.finish(outcome)
}

/// Sends a file's lines as they are written, until a stop is requested. It fails in the end if any line was skipped.
pub fn follow(context: &Context, settings: &FileSettings, bookmarks: &Bookmarks) -> Result<(), Failure> {
    let mut spec = InputSpec { access: Access::Followed, ..settings.spec(context)? };
    if spec.format.is_some() {
        spec.format_of(&[])?;
    }
    let mut producer = settings.producer(context)?.waiting_until_stopped();
    let outcome = check_followable(&settings.file).and_then(|()| {
        producer.keep_alive()?;
        spec.apply_limits(context.node.limits());
        follow::run(spec, settings, bookmarks, &mut producer)
    });
    match producer.finish(outcome)? {
        0 => Ok(()),
        lines => Err(Failure::bad_input(format!("skipped {}; the warnings above say why", counted(lines, "bad line")))),
    }
}

fn check_followable(path: &Path) -> Result<(), Failure> {
    if path.as_os_str() == "-" || path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(Failure::bad_input(
            "--follow needs the name of a regular file; a pipe is sent as it arrives without it",
        ));
    }
    Ok(())
}

impl FileSettings {
    pub fn service_name(&self) -> &str {
        self.name.as_ref().map_or(self.topic.as_str(), ServiceName::as_str)
    }

    fn producer(&self, context: &Context) -> Result<Producer, Failure> {
        let announcement = Announcement {
            topics: vec![self.topic.clone()],
            predicates: self.predicates.clone(),
            time_field: self.time_field.clone(),
            allow: (!self.allow.is_empty()).then(|| self.allow.iter().cloned().collect()),
            ..Announcement::default()
        };
        Producer::new(context.clone(), self.service_name(), announcement)
    }

    fn spec(&self, context: &Context) -> Result<InputSpec, Failure> {
        let Spelling { dates, utc_offset, decimal, separator, header_rows, precision, .. } = self.spelling;
        if self.time_field.is_none() && (dates.is_some() || utc_offset.is_some()) {
            return Err(Failure::bad_input("--dates and --utc-offset need a --time-field; add it, or leave them out"));
        }
        // The first flag that is given implies its format.
        let flags = [
            ("--sheet", self.sheet.is_some(), "a workbook", &[Format::Workbook][..]),
            ("--precision", precision.is_some(), "line protocol", &[Format::Influx]),
            ("--separator", separator.is_some(), "a table in text", &[Format::Csv]),
            ("--decimal", decimal.is_some(), "a table in text", &[Format::Csv]),
            ("--columns", !self.columns.is_empty(), "a table", &[Format::Csv, Format::Workbook]),
            ("--header-rows", header_rows.is_some(), "a table", &[Format::Csv, Format::Workbook]),
        ];
        let mut format = self.format;
        for (flag, _, purpose, formats) in flags.into_iter().filter(|(_, is_given, ..)| *is_given) {
            let chosen = *format.get_or_insert(formats[0]);
            if !formats.contains(&chosen) {
                return Err(Failure::bad_input(format!(
                    "{flag} is for {purpose}; leave it out, or drop `--format {chosen}`"
                )));
            }
        }
        Ok(InputSpec {
            name: self.file.display().to_string(),
            format,
            access: Access::File,
            sheet: self.sheet.clone(),
            columns: self.columns.clone(),
            options: DecodeOptions {
                time_field: self.time_field.clone(),
                spelling: self.spelling,
                measurement: Measurement::Unless(self.topic.to_string()),
                ..DecodeOptions::default()
            },
            pace: self.pace,
            reporter: context.reporter.clone(),
        })
    }
}
