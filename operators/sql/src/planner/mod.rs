//! Turns a SELECT's syntax tree into programs.
//!
//! A SELECT is first lowered as if all of its tables were in memory. Each stream in it, including those in subqueries,
//! becomes a table of one *draft*, and is read through a slot of its own. The draft then becomes a node or, if it needs
//! no state, more steps on its one stream. Whatever concerns only one table is pushed down into that table's streams,
//! and so to the producers.

mod aggregates;
mod arrange;
mod bounds;
mod columns;
mod finish;
mod from;
mod gather;
mod locality;
mod names;
mod node;
mod select;
mod selector;
mod shape;
mod terms;
mod track;
mod union;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use hourglass_expr::{Column, Field, MAX_DEPTH, Place, SqlError, Term};
use hourglass_hcdl::Query as Options;
use hourglass_model::{Period, TopicFilter};
use sqlparser::ast::Cte;
use sqlparser::tokenizer::Location;

use self::bounds::Constraint;
use self::names::Scope;
use self::shape::{Output, Shape, ShapeId};
use self::terms::Reads;
use self::track::Tracked;
use crate::Definition;
use crate::syntax::{Create, Tree, Window};
use hourglass_query::Plan;
use hourglass_query::program::{Block, CellTerms, FilterProject, Join, Node, Outlet, Select, Step, WINDOW};

/// The limit on tables, subqueries and uses of views and aliases, each of which copies or nests a part of the query.
const MAX_PARTS: usize = 500;

pub(crate) struct Catalog {
    pub(crate) stored: BTreeMap<String, Definition>,
    pub(crate) temporary: BTreeMap<String, Rc<Create>>,
    /// How deep sqlparser may recurse.
    pub(crate) levels: usize,
    /// The memory that the summaries of a tracked query may take.
    pub(crate) memory: u64,
}

pub(crate) struct Planner<'a> {
    catalog: &'a Catalog,
    place: Place,
    parts: usize,
    /// The views that are being expanded. `used` has every view that has been expanded so far.
    expanding: Vec<String>,
    used: BTreeSet<String>,
    statement: Statement,
    context: SelectContext,

    last_slot: usize,
    shapes: Vec<Shape>,
    /// The columns that hold a time. `mentions` has where, and by which name, each column was last mentioned.
    times: BTreeSet<Column>,
    mentions: BTreeMap<Column, (Location, String)>,
    /// For each table's slot, the terms over its streams that the SELECT reads. Each becomes a column of the table.
    table_columns: BTreeMap<usize, Vec<Term>>,
    blocks: Vec<(Block, Reads)>,
    scans: Vec<ScanDraft>,
    nodes: Vec<NodeDraft>,
    /// The names under which any SELECT gives the keys of its GROUP BY.
    key_names: BTreeSet<String>,
}

/// The state for the statement that is being planned: the query itself, or a view.
#[derive(Default)]
struct Statement {
    windows: BTreeMap<Location, Window>,
    used_windows: BTreeSet<Location>,
    ctes: Vec<Rc<Cte>>,
    has_ctes: bool,
}

/// The state for one SELECT and the subqueries in its terms.
#[derive(Default)]
struct SelectContext {
    scopes: Vec<Scope>,
    tables: Vec<TableDraft>,
    constraints: Vec<Constraint>,
    /// Where `_window_start` or `_window_end` is named.
    names_window: Option<Location>,
    tracked: Option<Tracked>,
}

enum Relation {
    Stream(Stream),
    Static { block: usize, names: Vec<String> },
}

struct Stream {
    /// There are several after UNION ALL.
    branches: Vec<Branch>,
    shape: ShapeId,
    /// The slide and the span of the windows that produced the stream's rows, if any did.
    source_window: Option<(Period, Period)>,
}

struct Branch {
    origin: Origin,
    slot: usize,
    steps: Vec<Step>,
}

#[derive(Clone, Copy)]
enum Origin {
    Scan(usize),
    Node(usize),
}

struct ScanDraft {
    topic: TopicFilter,
    fields: Vec<Field>,
    filter_project: FilterProject,
    outlet: Outlet,
}

struct NodeDraft {
    node: Node,
    /// How far the node's rows may lag behind the query's watermark. `tail` is how long after an item its last row may
    /// come.
    lag: i64,
    tail: i64,
    work: String,
}

struct TableDraft {
    name: String,
    at: Location,
    stream: Stream,
    slot: usize,
    window: Option<Window>,
    shape: ShapeId,
    /// The steps that the table's streams apply before the node sees a row.
    steps: Vec<Step>,
    /// The keys and aggregates of the table's cells, if it keeps partial aggregates and not rows.
    cells: Option<CellTerms>,
}

/// A SELECT whose tables are yet to be put in order.
struct Lowered {
    joins: Vec<Join>,
    /// The conditions of WHERE and of the inner joins.
    conditions: Vec<Term>,
    select: Select,
    outputs: Vec<Output>,
    at: Location,
}

impl<'a> Planner<'a> {
    pub(crate) fn new(catalog: &'a Catalog) -> Planner<'a> {
        Planner {
            catalog,
            place: Place::new(Location::new(1, 1), MAX_DEPTH + MAX_DEPTH / 4),
            parts: 0,
            expanding: Vec::new(),
            used: BTreeSet::new(),
            statement: Statement::default(),
            context: SelectContext::default(),
            last_slot: WINDOW,
            shapes: Vec::new(),
            times: (0..3).map(|index| Column { row: WINDOW, index }).collect(),
            mentions: BTreeMap::new(),
            table_columns: BTreeMap::new(),
            key_names: BTreeSet::new(),
            blocks: Vec::new(),
            scans: Vec::new(),
            nodes: Vec::new(),
        }
    }

    pub(crate) fn plan(mut self, tree: &Tree, options: &Options) -> Result<Plan, SqlError> {
        if let Some(within) = &tree.within {
            return self.track(tree, within);
        }
        let relation = self.in_statement(tree, |planner| planner.relation(&tree.query))?;
        self.finish(relation, tree.start, options)
    }

    /// Returns the views that this view uses and, if `options` are given, its plan.
    pub(crate) fn check_view(
        mut self,
        view: &Create,
        options: Option<&Options>,
    ) -> Result<(BTreeSet<String>, Option<Plan>), SqlError> {
        if let Some(within) = view.tree.within.as_ref().filter(|_| options.is_some() && view.columns.is_empty()) {
            self.expanding.push(view.name.value.clone());
            let plan = self.track(&view.tree, within)?;
            return Ok((self.used, Some(plan)));
        }
        let relation = self.view(view)?;
        let used = std::mem::take(&mut self.used);
        Ok((used, options.map(|options| self.finish(relation, view.tree.start, options)).transpose()?))
    }

    fn in_statement<T>(
        &mut self,
        tree: &Tree,
        work: impl FnOnce(&mut Self) -> Result<T, SqlError>,
    ) -> Result<T, SqlError> {
        let outer =
            std::mem::replace(&mut self.statement, Statement { windows: tree.windows.clone(), ..Statement::default() });
        self.place.location = tree.start;
        let outcome = work(self);
        let own = std::mem::replace(&mut self.statement, outer);
        let outcome = outcome?;
        match own.windows.iter().find(|(owner, _)| !own.has_ctes && !own.used_windows.contains(owner)) {
            Some((_, window)) => Err(SqlError(window.at, "a window goes after a table in FROM".into())),
            None => Ok(outcome),
        }
    }

    fn view(&mut self, view: &Create) -> Result<Relation, SqlError> {
        if let Some(within) = &view.tree.within {
            let why = "a view with WITHIN must run by itself; write CREATE EXPORTED VIEW, and name its columns with AS";
            return Err(SqlError(within.at, why.into()));
        }
        self.expanding.push(view.name.value.clone());
        let relation = self.in_statement(&view.tree, |planner| planner.relation(&view.tree.query))?;
        self.expanding.pop();
        self.renamed(relation, &Vec::from_iter(&view.columns))
    }

    fn count_part(&mut self) -> Result<(), SqlError> {
        self.parts += 1;
        if self.parts > MAX_PARTS {
            return Err(SqlError(
                self.place.location,
                format!("with its views it has more than {MAX_PARTS} tables and subqueries; split it"),
            ));
        }
        Ok(())
    }

    fn new_slot(&mut self) -> usize {
        self.last_slot += 1;
        self.last_slot
    }
}

fn column(row: usize, index: usize) -> Term {
    Term::Column(Column { row, index })
}

/// The index of `wanted` in `known`, to which it is added if it is new.
fn index_in<T: PartialEq>(known: &mut Vec<T>, wanted: T) -> usize {
    known.iter().position(|it| *it == wanted).unwrap_or_else(|| {
        known.push(wanted);
        known.len() - 1
    })
}
