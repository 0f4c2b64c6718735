//! Reads the circuits, from HCDL, from SQL or from the shorthand.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use hourglass_expr::Condition;
use hourglass_hcdl::{Circuit as Hcdl, HcdlLimits, Query, Selector};
use hourglass_model::{Diagnostics, Position, ServiceName, Start, excerpt};
use hourglass_query::Plan;
use hourglass_sql::Change;

use super::files::{self, Files, Load};
use super::groups::{Kind, for_each_member};
use super::limits::Total;
use super::routes::Routes;
use super::services::{Services, unreserved};
use super::table::Table;
use super::value::Value;
use super::{Context, line_of};
use crate::scenario::{Circuit, Program};

const CIRCUIT: Kind = Kind {
    name: "[[circuit]]",
    keys: &[
        "name",
        "at",
        "pause",
        "topic",
        "predicates",
        "where",
        "priority",
        "hcdl",
        "file",
        "sql",
        "lateness",
        "idle",
        "max_wait",
        "revise",
    ],
    total: Total::Circuits,
};
const SOURCES: [&str; 4] = ["hcdl", "sql", "file", "topic"];
const QUERY_KEYS: [&str; 4] = ["lateness", "idle", "max_wait", "revise"];

pub(super) fn read(top: &mut Table<'_>, context: &Context, services: &Services<'_>, load: Load<'_>) -> Vec<Circuit> {
    let mut texts = Files::new(load, files::text);
    let mut routes = Routes::new(&context.provider_list, services);
    let mut programs = Files::new(load, files::module);
    let mut circuits = Vec::new();
    let mut places = Vec::new();
    let mut names = BTreeMap::new();
    // The members of a group often have the same HCDL.
    let mut latest: Option<(Rc<str>, Result<Hcdl, Diagnostics>)> = None;
    for_each_member(top, &CIRCUIT, Some(&context.provider_list), |table, member| {
        let provider = member.provider;
        let at = table.get("at", |value| value.time(context.end)).unwrap_or_default();
        let pause = table.get("pause", |value| {
            let [stops, resumes] =
                value.pair("when it stops reading and when it goes on, such as [\"10s\", \"25s\"]")?;
            match (stops.time(context.end)?, resumes.time(context.end)?) {
                (stops, resumes) if at <= stops && stops < resumes => Ok(stops..resumes),
                _ => Err("the two times must be in order, and no earlier than `at`".into()),
            }
        });
        let name = table.get("name", |value| Ok(unreserved(value)?.parse::<ServiceName>()?.to_string()));
        if let Some(name) = &name
            && let Some(earlier) = names.insert((provider, name.clone()), table.offset)
        {
            let owner = &context.provider_list.providers[provider].name;
            let line = line_of(table, earlier);
            let cause = format!("the table on line {line} already gives `{owner}` a circuit `{name}`; rename one");
            table.error("name", cause);
        }
        let key = source(table)?;
        let text = match key {
            "hcdl" | "sql" => Some(table.get(key, |value| value.as_str().map(Rc::from))?),
            "file" => Some(table.get(key, |path| texts.get(table, path))?),
            _ => None,
        };
        let is_sql =
            key == "sql" || (key == "file" && text.as_ref().is_some_and(|text| !text.trim_start().starts_with('<')));
        if !is_sql {
            table.forbid(&QUERY_KEYS, "it goes only with SQL");
        }
        let mut plan = None;
        let hcdl = match &text {
            Some(text) if is_sql => {
                table.spend(Total::ExpandedBytes, text.len() as u64)?;
                query(table, text).map(|(hcdl, compiled)| {
                    plan = Some(compiled);
                    hcdl
                })
            }
            Some(text) => {
                table.spend(Total::ExpandedBytes, text.len() as u64)?;
                latest.take_if(|(known, _)| known != text);
                latest.get_or_insert_with(|| (text.clone(), Hcdl::parse(text, &HcdlLimits::default()))).1.clone()
            }
            None => Ok(shorthand(table)?),
        };
        let checked = hcdl.and_then(|hcdl| routes.check(table, provider, &hcdl, plan.as_ref()).map(|()| hcdl));
        let checked = checked.and_then(|hcdl| with_modules(table, hcdl, &mut programs));
        let (hcdl, modules) = checked.map_err(|faults| report(table, key, text.as_deref(), faults)).ok()?;
        let position = table.report.position(table.offset);
        circuits.push(Circuit { provider, name: name.unwrap_or_default(), hcdl, plan, modules, at, pause, position });
        places.push((table.offset_of(key), key));
        Some(())
    });
    routes.check_topics(top.report, &circuits, &places);
    name_the_rest(&mut circuits, &names.into_keys().collect());
    circuits
}

/// The key that says what the circuit is.
fn source(table: &Table<'_>) -> Option<&'static str> {
    let Some(index) = SOURCES.iter().position(|key| table.has(key)) else {
        table.error(
            "topic",
            "[[circuit]] needs a `topic` to read, its `hcdl` or `sql`, or the `file` that holds that; add one",
        );
        return None;
    };
    let key = SOURCES[index];
    table.forbid(&SOURCES[index + 1..], format_args!("`{key}` already says what the circuit is; keep one of the two"));
    if key != "topic" {
        table.forbid(&["predicates", "where", "priority"], "it goes only with `topic`; say this in the HCDL");
    }
    Some(key)
}

/// Puts each module's hash in place of its path, which starts at the folder of the file that holds the HCDL.
fn with_modules(
    table: &Table<'_>,
    mut hcdl: Hcdl,
    programs: &mut Files<'_, (String, Arc<Program>)>,
) -> Result<(Hcdl, BTreeMap<String, Arc<Program>>), Diagnostics> {
    let file = table.entry("file").and_then(|entry| entry.value.as_str().ok());
    let folder = file.and_then(|file| Path::new(file).parent());
    let mut modules = BTreeMap::new();
    for (module, position) in hcdl.modules_mut() {
        let path = Value::Text(folder.unwrap_or(Path::new("")).join(&*module).to_string_lossy().into());
        let (hash, program) = programs
            .get(table, &path)
            .map_err(|message| Diagnostics(vec![hourglass_model::Diagnostic { position, message }]))?;
        module.clone_from(&hash);
        modules.insert(hash, program);
    }
    Ok((hcdl, modules))
}

/// It reads from the start, so that the ledger knows just which readings its windows hold.
fn query(table: &Table<'_>, sql: &str) -> Result<(Hcdl, Plan), Diagnostics> {
    let [lateness, idle, max_wait, revise] = QUERY_KEYS.map(|key| table.get(key, Value::duration));
    let query = Query { sql: sql.to_owned(), lateness, idle, max_wait, revise, wait: true, ..Query::default() };
    let compiled = hourglass_sql::compile(&query, None, hourglass_query::DEFAULT_MEMORY)?;
    let exports = compiled.changes.iter().any(|change| matches!(change, Change::Define { plan: Some(_), .. }));
    let message = if exports {
        "the ledger cannot follow an exported view; leave out EXPORTED"
    } else {
        "it has no SELECT; add one at its end"
    };
    let fault = hourglass_model::Diagnostic { position: Position { line: 1, column: 1 }, message: message.to_owned() };
    let plan = compiled.plan.filter(|_| !exports).ok_or(Diagnostics(vec![fault]))?;
    Ok((Hcdl { from: Start::Beginning, ..Hcdl::of_query(query) }, plan))
}

fn shorthand(table: &Table<'_>) -> Option<Hcdl> {
    let topic = table.get("topic", Value::parse);
    let filter = table.get("where", Value::condition);
    let priority = table.get("priority", Value::parse).unwrap_or_default();
    let predicates = table.get("predicates", Value::predicates).unwrap_or_default();
    let conditions = predicates.into_iter().map(|(key, value)| Condition::Equals { key, value: value.to_string() });
    let selector = Selector { endpoint: None, topic: Some(topic?), conditions: conditions.collect() };
    Some(Hcdl { priority, ..Hcdl::of_producers(selector, None, filter) })
}

/// Reports a circuit's errors at their own positions in the scenario, or else at the circuit's key.
fn report(table: &Table<'_>, key: &str, hcdl: Option<&str>, faults: Diagnostics) {
    let Some(entry) = table.entry(key) else { return };
    for hourglass_model::Diagnostic { position, message } in faults.0 {
        let written = table.report.text.get(entry.span.clone()).unwrap_or_default();
        match hcdl {
            None => table.error(key, message),
            Some(_) if key == "file" => {
                let path = excerpt(entry.value.as_str().unwrap_or_default());
                table.error(key, format_args!("{path}: {position}: {message}"))
            }
            Some(hcdl) => match offset_in(written, hcdl, position) {
                Some(offset) => table.error_at(entry.span.start + offset, key, message),
                None => table.error(key, format_args!("{position} of it: {message}")),
            },
        }
    }
}

/// Where a position in a text lies in the TOML string that it came from. After an escape or a placeholder only the
/// line is known, and not even that if they have added lines.
fn offset_in(written: &str, text: &str, position: Position) -> Option<usize> {
    let body = written.strip_prefix("'''").or_else(|| written.strip_prefix("\"\"\""));
    let body = body.map(|body| body.strip_prefix('\n').unwrap_or(body)).or_else(|| written.get(1..))?;
    if body.matches('\n').count() != text.matches('\n').count() {
        return None;
    }
    let index = (position.line as usize).checked_sub(1)?;
    let start: usize = body.split_inclusive('\n').take(index).map(str::len).sum();
    let before: String = text.split('\n').nth(index)?.chars().take(position.column as usize - 1).collect();
    let line = &body[start..];
    let column = if line.starts_with(&before) { before.len() } else { line.len() - line.trim_start().len() };
    Some(written.len() - line.len() + column)
}

fn name_the_rest(circuits: &mut [Circuit], taken: &BTreeSet<(usize, String)>) {
    let mut counts = BTreeMap::new();
    for Circuit { provider, name, .. } in circuits.iter_mut().filter(|circuit| circuit.name.is_empty()) {
        let count = counts.entry(*provider).or_insert(0);
        while name.is_empty() || taken.contains(&(*provider, name.clone())) {
            *count += 1;
            *name = format!("circuit-{count}");
        }
    }
}
