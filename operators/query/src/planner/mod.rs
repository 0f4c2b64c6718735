//! From a SELECT's tree to its programs.
//!
//! A SELECT is first lowered as if all of its tables were at hand. Each stream in it, subqueries included, is a table
//! of one *draft*, read through a slot of its own. The draft then becomes a node, or, if it needs to keep nothing, more
//! steps on its one stream. Whatever concerns one table alone is moved into that table's streams, and so to the producers.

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

use hourglass_expr::{Column, Field, Flaw, MAX_DEPTH, Place, Term};
use hourglass_hcdl::Query as Options;
use hourglass_model::{Period, TopicFilter};
use sqlparser::ast::Cte;
use sqlparser::tokenizer::Location;

use self::bounds::Constraint;
use self::names::Scope;
use self::shape::{Output, Shape, ShapeId};
use self::terms::Reads;
use self::track::Tracked;
use crate::program::{Block, CellTerms, Join, Node, Outlet, Select, Sift, Step, WINDOW};
use crate::sql::{Create, Tree, Window};
use crate::{Definition, Plan};

/// Tables, subqueries and uses of views and aliases, each of which copies or nests something.
const MAX_PARTS: usize = 500;

pub(crate) struct Catalog {
    pub(crate) stored: BTreeMap<String, Definition>,
    pub(crate) temporary: BTreeMap<String, Rc<Create>>,
    /// How deep sqlparser may recurse.
    pub(crate) levels: usize,
    /// What the summaries of a tracked query may take.
    pub(crate) memory: u64,
}

pub(crate) struct Planner<'a> {
    catalog: &'a Catalog,
    place: Place,
    parts: usize,
    /// The views that are being expanded, and all that have been.
    expanding: Vec<String>,
    used: BTreeSet<String>,
    statement: Statement,
    nest: Nest,

    last_slot: usize,
    shapes: Vec<Shape>,
    /// The columns that hold a time, and where and as what each column was last named.
    times: BTreeSet<Column>,
    mentions: BTreeMap<Column, (Location, String)>,
    /// For each table's slot, the terms over its streams that have been asked for.
    asked: BTreeMap<usize, Vec<Term>>,
    blocks: Vec<(Block, Reads)>,
    scans: Vec<ScanDraft>,
    nodes: Vec<NodeDraft>,
}

/// What belongs to the text that is being planned: the query's own, or a view's.
#[derive(Default)]
struct Statement {
    windows: BTreeMap<Location, Window>,
    used_windows: BTreeSet<Location>,
    ctes: Vec<Rc<Cte>>,
    has_ctes: bool,
}

/// What belongs to a SELECT and the subqueries in its terms.
#[derive(Default)]
struct Nest {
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
    /// Several after UNION ALL.
    strands: Vec<Strand>,
    shape: ShapeId,
    /// The slide and the span of the windows that its rows are for, if they are.
    cadence: Option<(Period, Period)>,
}

struct Strand {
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
    sift: Sift,
    outlet: Outlet,
}

struct NodeDraft {
    node: Node,
    /// How far its own rows may lie behind the query's progress, and how long after an item the last may come.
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
    /// What its streams do before the node sees a row.
    steps: Vec<Step>,
    /// The keys and aggregates of its cells, if it keeps those and not rows.
    cells: Option<CellTerms>,
}

/// A SELECT whose tables are yet to be put in order.
struct Lowered {
    joins: Vec<Join>,
    /// Of WHERE, and of the inner joins.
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
            nest: Nest::default(),
            last_slot: WINDOW,
            shapes: Vec::new(),
            times: (0..3).map(|index| Column { row: WINDOW, index }).collect(),
            mentions: BTreeMap::new(),
            asked: BTreeMap::new(),
            blocks: Vec::new(),
            scans: Vec::new(),
            nodes: Vec::new(),
        }
    }

    pub(crate) fn plan(mut self, tree: &Tree, options: &Options) -> Result<Plan, Flaw> {
        if let Some(within) = &tree.within {
            return self.track(tree, within);
        }
        let relation = self.in_statement(tree, |planner| planner.relation(&tree.query))?;
        self.finish(relation, tree.start, options)
    }

    /// Gives the views that it uses and, if it is to run with these `options`, its plan.
    pub(crate) fn check_view(
        mut self,
        view: &Create,
        options: Option<&Options>,
    ) -> Result<(BTreeSet<String>, Option<Plan>), Flaw> {
        if let Some(within) = view.tree.within.as_ref().filter(|_| options.is_some() && view.columns.is_empty()) {
            self.expanding.push(view.name.value.clone());
            let plan = self.track(&view.tree, within)?;
            return Ok((self.used, Some(plan)));
        }
        let relation = self.view(view)?;
        let used = std::mem::take(&mut self.used);
        Ok((used, options.map(|options| self.finish(relation, view.tree.start, options)).transpose()?))
    }

    fn in_statement<T>(&mut self, tree: &Tree, work: impl FnOnce(&mut Self) -> Result<T, Flaw>) -> Result<T, Flaw> {
        let outer =
            std::mem::replace(&mut self.statement, Statement { windows: tree.windows.clone(), ..Statement::default() });
        self.place.location = tree.start;
        let outcome = work(self);
        let own = std::mem::replace(&mut self.statement, outer);
        let outcome = outcome?;
        match own.windows.iter().find(|(owner, _)| !own.has_ctes && !own.used_windows.contains(owner)) {
            Some((_, window)) => Err(Flaw(window.at, "a window goes after a table in FROM".into())),
            None => Ok(outcome),
        }
    }

    fn view(&mut self, view: &Create) -> Result<Relation, Flaw> {
        if let Some(within) = &view.tree.within {
            let why = "a view with WITHIN must run by itself; write CREATE EXPORTED VIEW, and name its columns with AS";
            return Err(Flaw(within.at, why.into()));
        }
        self.expanding.push(view.name.value.clone());
        let relation = self.in_statement(&view.tree, |planner| planner.relation(&view.tree.query))?;
        self.expanding.pop();
        self.renamed(relation, &Vec::from_iter(&view.columns))
    }

    fn count_part(&mut self) -> Result<(), Flaw> {
        self.parts += 1;
        if self.parts > MAX_PARTS {
            return Err(Flaw(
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

/// Its place among those that are known, which it joins if it is new.
fn index_in<T: PartialEq>(known: &mut Vec<T>, wanted: T) -> usize {
    known.iter().position(|it| *it == wanted).unwrap_or_else(|| {
        known.push(wanted);
        known.len() - 1
    })
}
