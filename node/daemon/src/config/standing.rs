//! The `[[producer]]` and `[[circuit]]` tables, whose keys are arguments of `publish`, `subscribe` and `query`.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use hourglass_expr::Expr;
use hourglass_formats::{Dates, DecimalMark, Format, Separator, UtcOffset};
use hourglass_model::{Priority, ProviderName, ServiceName, Start, Topic, TopicFilter, parse_duration};

use super::ConfigError;
use super::section::Section;
use super::values::parse;
use crate::standing::{CircuitText, Errand, webhook_url};

/// A key that is passed on as the flag of the same name, once or for each of a list, and how a value is checked.
type Flag = (&'static str, fn(&str) -> Result<(), String>);

const PRODUCER_FLAGS: [Flag; 9] = [
    ("name", check::<ServiceName>),
    ("format", check::<Format>),
    ("columns", check::<String>),
    ("time-field", check::<String>),
    ("allow", check::<ProviderName>),
    ("dates", check::<Dates>),
    ("utc-offset", check::<UtcOffset>),
    ("decimal", check::<DecimalMark>),
    ("separator", check::<Separator>),
];
const CIRCUIT_FLAGS: [Flag; 8] = [
    ("name", check::<String>),
    ("from", check::<Start>),
    ("priority", check::<Priority>),
    ("where", check::<Expr>),
    ("lateness", check_duration),
    ("idle", check_duration),
    ("max-wait", check_duration),
    ("revise", check_duration),
];
const SOURCES: [&str; 4] = ["topic", "hcdl", "sql", "sql-file"];

fn check<T: FromStr<Err: Display>>(text: &str) -> Result<(), String> {
    text.parse::<T>().map(drop).map_err(|error| error.to_string())
}

fn check_duration(text: &str) -> Result<(), String> {
    parse_duration(text).map(drop).map_err(|error| error.to_string())
}

/// A relative path is taken from `directory`.
pub(super) fn read(top: &Section<'_>, directory: &Path) -> Result<Vec<Errand>, ConfigError> {
    let keys = |own: &[&'static str], flags: &[Flag]| [own, &Vec::from_iter(flags.iter().map(|it| it.0))].concat();
    let producers =
        top.sections("producer", "[[producer]]", &keys(&["topic", "file", "predicates"], &PRODUCER_FLAGS))?;
    let circuit_keys = keys(&[&SOURCES[..], &["predicates", "post", "envelope"]].concat(), &CIRCUIT_FLAGS);
    let circuits = top.sections("circuit", "[[circuit]]", &circuit_keys)?;
    let mut errands: Vec<Errand> = Vec::new();
    let producers = producers.iter().map(|section| (section, producer(section, directory)));
    for (section, errand) in producers.chain(circuits.iter().map(|section| (section, circuit(section, directory)))) {
        let errand = errand?;
        if errands.iter().any(|other| other.title == errand.title) {
            return Err(section.fault("name", format!("there is an earlier {}; give another name", errand.title)));
        }
        errands.push(errand);
    }
    Ok(errands)
}

fn producer(section: &Section<'_>, directory: &Path) -> Result<Errand, ConfigError> {
    let topic = section.required("topic", parse::<Topic>)?.to_string();
    let file = section.required("file", |path| {
        Some(directory.join(path)).filter(|file| !file.is_dir()).ok_or_else(|| "it is a directory; name a file".into())
    })?;
    let name = section.optional("name", parse::<String>)?.unwrap_or_else(|| topic.clone());
    let mut arguments = vec!["publish".into(), "--follow".into()];
    arguments.extend(flags(section, &PRODUCER_FLAGS)?);
    arguments.extend(["--".into(), topic.into(), file.clone().into()]);
    Ok(Errand { title: format!("[[producer]] `{name}`"), arguments, post: None, file: Some(file), text: None })
}

fn circuit(section: &Section<'_>, directory: &Path) -> Result<Errand, ConfigError> {
    let name = section.required("name", parse::<String>)?;
    let [source] = Vec::from_iter(SOURCES.into_iter().filter(|key| section.has(key)))[..] else {
        return Err(section.fault("[[circuit]]", "give exactly one of `topic`, `hcdl`, `sql` and `sql-file`"));
    };
    let is_sql = source.starts_with("sql");
    let misplaced = |key: &&str| match *key {
        "where" | "predicates" => source != "topic",
        "lateness" | "idle" | "max-wait" | "revise" => !is_sql,
        _ => false,
    };
    if let Some(key) = section.keys().find(misplaced) {
        return Err(section.fault(key, format!("it does not go with `{source}`; remove it")));
    }
    let post = section.optional("post", |url| webhook_url(url).map(|_| url.trim().to_owned()))?;
    let mut arguments = vec![if is_sql { "query" } else { "subscribe" }.into(), "--lease=forever".into()];
    arguments.extend(flags(section, &CIRCUIT_FLAGS)?);
    arguments.extend(section.switch("envelope")?.then(|| "--envelope".into()));
    // Without a URL it is only opened, for an application to read.
    arguments.extend(post.is_none().then(|| "--count=0".into()));
    let title = format!("[[circuit]] `{name}`");
    let (flag, value, text) = section.required(source, |given| match source {
        "topic" => Ok(("--", parse::<TopicFilter>(given)?.to_string().into(), None)),
        "hcdl" => existing(directory, given).map(|it| ("--hcdl", it.clone().into(), Some(CircuitText::HcdlFile(it)))),
        "sql-file" => {
            existing(directory, given).map(|it| ("--file", it.clone().into(), Some(CircuitText::SqlFile(it))))
        }
        _ => Ok(("--", given.into(), Some(CircuitText::Sql { title: title.clone(), sql: given.into() }))),
    })?;
    arguments.extend([flag.into(), value]);
    Ok(Errand { title, arguments, post, file: None, text })
}

/// With a start that no flag has.
fn existing(directory: &Path, name: &str) -> Result<PathBuf, String> {
    let path = Path::new(".").join(directory).join(name);
    if path.is_file() { Ok(path) } else { Err(format!("there is no file {}", directory.join(name).display())) }
}

fn flags(section: &Section<'_>, flags: &[Flag]) -> Result<Vec<OsString>, ConfigError> {
    let mut arguments = Vec::new();
    for (key, check) in flags {
        let flag = |text: &str| check(text).map(|()| OsString::from(format!("--{key}={text}")));
        arguments.extend(match *key {
            "columns" | "allow" => {
                let each = |texts: &[String]| texts.iter().flat_map(|it| it.split(',')).map(flag).collect();
                section.list(key, each)?.unwrap_or_default()
            }
            _ => Vec::from_iter(section.optional(key, flag)?),
        });
    }
    let predicates = section.predicates("predicates")?;
    arguments.extend(predicates.iter().map(|(key, value)| format!("--predicate={key}={value}").into()));
    Ok(arguments)
}
