//! A script: statements that make, drop and list views, and at most one SELECT, which comes last.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use hourglass_expr::{SqlError, on_deep_stack};
use hourglass_hcdl::Query;
use hourglass_model::{Diagnostic, Diagnostics, Position};
use serde::{Deserialize, Serialize};
use sqlparser::ast::Ident;

use crate::planner::{Catalog, Planner};
use crate::syntax::{self, Create, Statement, ViewKind};
use hourglass_query::Plan;

/// A view, as the registry keeps it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    /// The view's CREATE statement.
    pub sql: String,
    /// The view's provider runs it, and others read its rows as a topic.
    pub is_exported: bool,
    /// The views that this view is built on.
    pub uses: BTreeSet<String>,
}

#[derive(Debug)]
pub enum Change {
    /// An exported view comes with its plan.
    Define {
        name: String,
        definition: Definition,
        plan: Option<Box<Plan>>,
    },
    Drop {
        name: String,
    },
}

#[derive(Debug, Default)]
pub struct Compiled {
    pub changes: Vec<Change>,
    pub plan: Option<Plan>,
}

/// Compiles a script. `views` are the existing views. If they are unknown (`None`), dropping any view is allowed.
pub fn compile(
    query: &Query,
    views: Option<&BTreeMap<String, Definition>>,
    memory: u64,
) -> Result<Compiled, Diagnostics> {
    on_deep_stack(|levels| run(query, views, memory, levels)).map_err(|error| placed(error, query))
}

/// Finds only the errors that do not depend on which views exist.
pub fn check_syntax(query: &Query) -> Result<(), Diagnostics> {
    on_deep_stack(|levels| statements_of(query, levels).map(drop)).map_err(|error| placed(error, query))
}

fn placed(SqlError(at, message): SqlError, query: &Query) -> Diagnostics {
    let [line, column] = [at.line, at.column].map(|number| u32::try_from(number.max(1)).unwrap_or(u32::MAX));
    Diagnostics(vec![Diagnostic { position: Position { line, column }.within(query.position), message }])
}

/// Whether the script would create or drop a permanent view. A script with a syntax error would not.
pub fn changes_views(query: &Query) -> bool {
    has(query, |statement| match statement {
        Statement::Create(create) => create.kind != ViewKind::Temporary,
        other => matches!(other, Statement::Drop { .. }),
    })
}

pub fn lists_views(query: &Query) -> bool {
    has(query, |statement| matches!(statement, Statement::Show))
}

fn has(query: &Query, is_wanted: fn(&Statement) -> bool) -> bool {
    on_deep_stack(|levels| Ok(statements_of(query, levels)?.iter().any(is_wanted))).unwrap_or(false)
}

/// Parses a script, ignoring a byte order mark and the kind of line ends.
fn statements_of(query: &Query, levels: usize) -> Result<Vec<Statement>, SqlError> {
    let text = query.sql.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let statements = syntax::parse(&text, levels)?;
    if statements.is_empty() {
        return Err(SqlError((1, 1).into(), "there is no SQL; write a query such as SELECT * FROM readings".into()));
    }
    Ok(statements)
}

fn run(
    query: &Query,
    views: Option<&BTreeMap<String, Definition>>,
    memory: u64,
    levels: usize,
) -> Result<Compiled, SqlError> {
    let mut catalog =
        Catalog { stored: views.cloned().unwrap_or_default(), temporary: BTreeMap::new(), levels, memory };
    // A temporary view holds for the whole script, so that tables from files can be added without moving any line.
    let mut rest = Vec::new();
    for statement in statements_of(query, levels)? {
        match statement {
            Statement::Create(create) if create.kind == ViewKind::Temporary => {
                if let Some(first) = catalog.temporary.insert(create.name.value.clone(), Rc::new(create)) {
                    return Err(about(&first.name, "is defined twice; rename one"));
                }
            }
            other => rest.push(other),
        }
    }
    let mut compiled = Compiled::default();
    for statement in rest {
        match statement {
            Statement::Select(tree) if compiled.plan.is_some() => {
                return Err(SqlError(
                    tree.start,
                    "a script has one SELECT; join them with UNION ALL, or run each by itself".into(),
                ));
            }
            Statement::Select(tree) => compiled.plan = Some(Planner::new(&catalog).plan(&tree, query)?),
            Statement::Create(Create { name, .. }) | Statement::Drop { name, .. } if compiled.plan.is_some() => {
                return Err(SqlError(name.span.start, "the SELECT comes last in a script; move this before it".into()));
            }
            Statement::Create(create) => compiled.changes.extend(define(&create, query, &mut catalog)?),
            Statement::Drop { name, if_exists } => {
                if let Some((user, _)) = catalog.stored.iter().find(|(_, view)| view.uses.contains(&name.value)) {
                    return Err(about(&name, &format!("is used by the view `{user}`; drop that first")));
                }
                match catalog.stored.remove(&name.value) {
                    Some(_) => compiled.changes.push(Change::Drop { name: name.value }),
                    None if if_exists || views.is_none() => {}
                    None => return Err(about(&name, "does not exist; SHOW VIEWS lists those that do")),
                }
            }
            Statement::Show => {}
        }
    }
    Ok(compiled)
}

fn about(view: &Ident, what: &str) -> SqlError {
    SqlError(view.span.start, format!("the view `{}` {what}", view.value))
}

fn define(create: &Create, query: &Query, catalog: &mut Catalog) -> Result<Option<Change>, SqlError> {
    let name = create.name.value.clone();
    let is_exported = create.kind == ViewKind::Exported;
    let (uses, plan) = Planner::new(catalog).check_view(create, is_exported.then_some(query))?;
    if let Some(temporary) = uses.iter().find(|used| catalog.temporary.contains_key(*used)) {
        return Err(about(&create.name, &format!("uses `{temporary}`, which is only temporary; make that a view too")));
    }
    if let Some(user) = uses.iter().find(|used| catalog.stored.get(*used).is_some_and(|it| it.uses.contains(&name))) {
        return Err(about(&create.name, &format!("would be built on `{user}`, which is built on it")));
    }
    let reads_itself = |plan: &Plan| name.parse().is_ok_and(|own| plan.topics().any(|topic| topic.matches(&own)));
    if plan.as_ref().is_some_and(reads_itself) {
        return Err(about(&create.name, "would read its own rows; give it a name that differs from its topics"));
    }
    let definition = Definition { sql: create.text.clone(), is_exported, uses };
    match catalog.stored.insert(name.clone(), definition.clone()) {
        Some(known) if known.sql != definition.sql && !create.replaces => {
            Err(about(&create.name, "exists already, and differs; write CREATE OR REPLACE, or drop it first"))
        }
        // Any number of providers may export one view.
        Some(known) if known == definition && !is_exported => Ok(None),
        _ => Ok(Some(Change::Define { name, definition, plan: plan.map(Box::new) })),
    }
}
