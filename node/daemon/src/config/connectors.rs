//! The `[[producer]]` and `[[circuit]]` tables, whose keys are arguments of `publish`, `subscribe` and `query`.

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hourglass_expr::Expr;
use hourglass_formats::{Charset, Dates, DecimalMark, Format, Precision, Separator, Spelling, UtcOffset};
use hourglass_hcdl::Query;
use hourglass_model::{
    Predicates, Priority, ProviderName, ServiceName, Start, Topic, TopicFilter, Value, parse_duration,
};
use hourglass_sensor_proxies::file::FileSettings;
use hourglass_sinks::definition;
use hourglass_sinks::webhook::WebhookUrl;
use serde::{Deserialize, Deserializer};

use super::fields::{Text, exact, list, predicates, read_with, texts, trimmed};
use super::table::{Heading, KeyError, Table, Tables};
use crate::connectors::{CircuitSettings, CircuitSource, producer_title};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct ProducerTable {
    #[serde(deserialize_with = "trimmed")]
    topic: Option<Topic>,
    #[serde(deserialize_with = "exact")]
    file: Option<PathBuf>,
    #[serde(deserialize_with = "predicates")]
    predicates: Predicates,
    #[serde(deserialize_with = "exact")]
    name: Option<ServiceName>,
    #[serde(deserialize_with = "exact")]
    format: Option<Format>,
    #[serde(deserialize_with = "texts")]
    columns: Option<Vec<Text>>,
    #[serde(deserialize_with = "exact")]
    time_field: Option<String>,
    #[serde(deserialize_with = "list")]
    allow: Option<Vec<ProviderName>>,
    #[serde(deserialize_with = "exact")]
    dates: Option<Dates>,
    #[serde(deserialize_with = "exact")]
    utc_offset: Option<UtcOffset>,
    #[serde(deserialize_with = "exact")]
    decimal: Option<DecimalMark>,
    #[serde(deserialize_with = "exact")]
    separator: Option<Separator>,
    header_rows: Option<NonZeroU8>,
    #[serde(deserialize_with = "exact")]
    precision: Option<Precision>,
    #[serde(deserialize_with = "exact")]
    charset: Option<Charset>,
}

impl Heading for ProducerTable {
    const HEADING: &str = "[[producer]]";
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct CircuitTable {
    #[serde(deserialize_with = "trimmed")]
    topic: Option<TopicFilter>,
    #[serde(deserialize_with = "exact")]
    hcdl: Option<PathBuf>,
    #[serde(deserialize_with = "exact")]
    sql: Option<String>,
    #[serde(deserialize_with = "exact")]
    sql_file: Option<PathBuf>,
    #[serde(deserialize_with = "predicates")]
    predicates: Predicates,
    #[serde(deserialize_with = "exact")]
    post: Option<WebhookUrl>,
    envelope: bool,
    #[serde(deserialize_with = "exact")]
    name: Option<String>,
    #[serde(deserialize_with = "exact")]
    from: Option<Start>,
    #[serde(deserialize_with = "exact")]
    priority: Option<Priority>,
    #[serde(deserialize_with = "exact")]
    r#where: Option<Expr>,
    #[serde(deserialize_with = "duration")]
    lateness: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    idle: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    max_wait: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    revise: Option<Duration>,
}

impl Heading for CircuitTable {
    const HEADING: &str = "[[circuit]]";
}

/// A relative path is taken from `directory`.
pub(super) fn producers(tables: &Tables<ProducerTable>, directory: &Path) -> Result<Vec<FileSettings>, KeyError> {
    read_all(tables, |table| producer(table, directory), producer_title)
}

/// A relative path is taken from `directory`.
pub(super) fn circuits(tables: &Tables<CircuitTable>, directory: &Path) -> Result<Vec<CircuitSettings>, KeyError> {
    read_all(tables, |table| circuit(table, directory), CircuitSettings::title)
}

fn read_all<T: Heading, S>(
    tables: &Tables<T>,
    read: impl Fn(&Table<T>) -> Result<S, KeyError>,
    title: fn(&S) -> String,
) -> Result<Vec<S>, KeyError> {
    let mut all = Vec::new();
    for table in &tables.0 {
        let settings = read(table)?;
        if all.iter().any(|other| title(other) == title(&settings)) {
            return Err(table.error("name", format!("there is an earlier {}; give another name", title(&settings))));
        }
        all.push(settings);
    }
    Ok(all)
}

fn producer(table: &Table<ProducerTable>, directory: &Path) -> Result<FileSettings, KeyError> {
    let topic = table.required("topic", &table.topic)?;
    let file = directory.join(table.required("file", &table.file)?);
    if file.is_dir() {
        return Err(table.error("file", "it is a directory; name a file"));
    }
    let ProducerTable { dates, utc_offset, decimal, separator, header_rows, precision, charset, .. } = **table;
    Ok(FileSettings {
        topic,
        file,
        name: table.name.clone(),
        predicates: as_flags(&table.predicates).map(|(key, text)| (key, Value::from_text(&text))).collect(),
        allow: table.allow.clone().unwrap_or_default(),
        format: table.format,
        columns: table.columns.iter().flatten().flat_map(|names| names.split(',')).map(str::to_owned).collect(),
        time_field: table.time_field.clone(),
        spelling: Spelling { dates, utc_offset, decimal, separator, header_rows, precision, charset },
        pace: None,
        sheet: None,
    })
}

fn circuit(table: &Table<CircuitTable>, directory: &Path) -> Result<CircuitSettings, KeyError> {
    let name = table.required("name", &table.name)?;
    let existing = |key: &str, name: &Path| {
        // The leading `.` keeps a file that is named `-` from being taken for stdin.
        let path = Path::new(".").join(directory).join(name);
        if path.is_file() {
            Ok(path)
        } else {
            Err(table.error(key, format!("there is no file {}", directory.join(name).display())))
        }
    };
    let CircuitTable { lateness, idle, max_wait, revise, .. } = **table;
    let query = Query { lateness, idle, max_wait, revise, wait: true, ..Query::default() };
    let (key, source) = match (&table.topic, &table.hcdl, &table.sql, &table.sql_file) {
        (Some(topic), None, None, None) => {
            let circuit =
                definition::of_topic(Some(topic.clone()), as_flags(&table.predicates), table.r#where.clone(), None);
            ("topic", CircuitSource::Topic(Box::new(circuit)))
        }
        (None, Some(file), None, None) => ("hcdl", CircuitSource::HcdlFile(existing("hcdl", file)?)),
        (None, None, Some(sql), None) => ("sql", CircuitSource::Sql(Query { sql: sql.clone(), ..query })),
        (None, None, None, Some(file)) => ("sql-file", CircuitSource::SqlFile(existing("sql-file", file)?, query)),
        _ => return Err(table.error("[[circuit]]", "give exactly one of `topic`, `hcdl`, `sql` and `sql-file`")),
    };
    let misplaced = format!("it does not go with `{key}`; remove it");
    if !matches!(source, CircuitSource::Topic(_)) {
        table.forbid(&["where", "predicates"], &misplaced)?;
    }
    if !matches!(source, CircuitSource::Sql(_) | CircuitSource::SqlFile(..)) {
        table.forbid(&["lateness", "idle", "max-wait", "revise"], &misplaced)?;
    }
    Ok(CircuitSettings {
        name,
        source,
        from: table.from,
        priority: table.priority,
        post: table.post.clone(),
        envelope: table.envelope,
    })
}

/// Each predicate as `-p KEY=VALUE` would give it, so that a table means the same as its command. `"3"` is then a number.
fn as_flags(predicates: &Predicates) -> impl Iterator<Item = (String, String)> {
    predicates.iter().map(|(key, value)| (key.trim().to_owned(), value.to_string().trim().to_owned()))
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    read_with(deserializer, parse_duration)
}
