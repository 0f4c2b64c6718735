//! Which column names a table has. A topic may have any name: its columns are created as the query mentions them, so
//! only those are ever read.

use hourglass_expr::{Column, Field, Function, Scalar, Term};

use super::{Planner, column, index_in};
use hourglass_query::program::{Heading, ROW_TIME, WINDOW};

pub(super) type ShapeId = usize;

#[derive(Clone)]
pub(super) enum Shape {
    /// The items of a scan, which lie in a slot.
    Items { scan: usize, slot: usize },
    /// `hidden` has the `_time`, `_producer` and `_meta` that are not among the outputs.
    Listed { outputs: Vec<Output>, hidden: Option<ShapeId> },
    /// A stream, as a table in a slot of its own.
    Table { stream: ShapeId, slot: usize },
}

#[derive(Clone)]
pub(super) struct Output {
    pub(super) heading: Heading,
    pub(super) term: Term,
    /// For a `*`, the shape from which its fields can be read without parsing the whole object.
    pub(super) fields: Option<ShapeId>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Has {
    No,
    Maybe,
    Yes,
}

pub(super) const TIME: &str = "_time";
pub(super) const PRODUCER: &str = "_producer";

fn is_hidden(name: &str) -> bool {
    matches!(name, TIME | PRODUCER | "_meta")
}

impl Output {
    pub(super) fn named(name: &str, term: Term) -> Output {
        Output { heading: Heading::Named(name.to_owned()), term, fields: None }
    }

    pub(super) fn name(&self) -> Option<&str> {
        if let Heading::Named(name) = &self.heading { Some(name) } else { None }
    }
}

/// Finds an output by name. An exact match wins over one that ignores case, because a payload's fields are
/// case-sensitive.
pub(super) fn find<'a>(outputs: &'a [Output], name: &str) -> Option<&'a Output> {
    let loosely = || outputs.iter().find(|output| output.name().is_some_and(|own| own.eq_ignore_ascii_case(name)));
    outputs.iter().find(|output| output.name() == Some(name)).or_else(loosely)
}

fn member(object: Term, path: &[&str]) -> Term {
    let name = |name: &str| Term::Literal(Scalar::Text(name.to_owned().into()));
    path.iter().fold(object, |object, field| Term::Call(Function::Member, vec![object, name(field)]))
}

impl Planner<'_> {
    pub(super) fn add_shape(&mut self, shape: Shape) -> ShapeId {
        self.shapes.push(shape);
        self.shapes.len() - 1
    }

    /// The shape of the rows in a slot, under these headings. Rows that a node produces have a time.
    pub(super) fn shape_of_rows(&mut self, slot: usize, headings: Vec<Heading>, is_timed: bool) -> ShapeId {
        let output = |(index, heading)| Output { heading, term: column(slot, index), fields: None };
        let time = Shape::Listed { outputs: vec![Output::named(TIME, column(WINDOW, ROW_TIME))], hidden: None };
        let hidden = is_timed.then(|| self.add_shape(time));
        self.add_shape(Shape::Listed { outputs: headings.into_iter().enumerate().map(output).collect(), hidden })
    }

    /// Makes `_time` mean the time of the reading behind each of a window's rows. The row's own time is still the
    /// window's.
    pub(super) fn show_reading_time(&mut self, rows: ShapeId, time: Column) {
        let Shape::Listed { outputs, hidden } = self.shapes[rows].clone() else {
            unreachable!("a node lists its rows")
        };
        let reading = Shape::Listed { outputs: vec![Output::named(TIME, Term::Column(time))], hidden };
        self.shapes[rows] = Shape::Listed { outputs, hidden: Some(self.add_shape(reading)) };
        self.times.insert(time);
    }

    pub(super) fn has(&self, shape: ShapeId, name: &str) -> Has {
        match &self.shapes[shape] {
            Shape::Items { .. } if is_hidden(name) => Has::Yes,
            Shape::Items { .. } => Has::Maybe,
            Shape::Table { stream, .. } => self.has(*stream, name),
            Shape::Listed { outputs, .. } if find(outputs, name).is_some() => Has::Yes,
            Shape::Listed { hidden, .. } if is_hidden(name) => hidden.map_or(Has::No, |hidden| self.has(hidden, name)),
            Shape::Listed { outputs, .. } if outputs.iter().any(|output| output.name().is_none()) => Has::Maybe,
            Shape::Listed { .. } => Has::No,
        }
    }

    /// The column names that the shape is known to have.
    pub(super) fn names_in(&self, shape: ShapeId) -> Vec<&str> {
        match &self.shapes[shape] {
            Shape::Items { .. } => Vec::new(),
            Shape::Table { stream, .. } => self.names_in(*stream),
            Shape::Listed { outputs, .. } => outputs.iter().filter_map(Output::name).collect(),
        }
    }

    pub(super) fn resolve(&mut self, shape: ShapeId, path: &[&str]) -> Option<Term> {
        let (name, rest) = path.split_first()?;
        match &self.shapes[shape] {
            &Shape::Items { scan, slot } => Some(self.field(scan, slot, Field::at(path)?)),
            &Shape::Table { stream, slot } => self.resolve(stream, path).map(|term| self.column_for(slot, term)),
            Shape::Listed { outputs, .. } if let Some(output) = find(outputs, name) => {
                Some(member(output.term.clone(), rest))
            }
            &Shape::Listed { hidden, .. } if is_hidden(name) => self.resolve(hidden?, path),
            Shape::Listed { outputs, .. } => {
                let spreads = Vec::from_iter(outputs.iter().filter(|output| output.name().is_none()).cloned());
                let mut found = Vec::from_iter(spreads.into_iter().filter_map(|spread| match spread.fields {
                    Some(fields) => self.resolve(fields, path),
                    None => Some(member(spread.term, path)),
                }));
                if found.len() > 1 { Some(Term::Call(Function::Coalesce, found)) } else { found.pop() }
            }
        }
    }

    /// A row's own time or producer, even if an output column has the same name.
    pub(super) fn own(&mut self, shape: ShapeId, name: &str) -> Option<Term> {
        match self.shapes[shape] {
            Shape::Listed { hidden: Some(hidden), .. } => self.own(hidden, name),
            Shape::Table { stream, slot } => self.own(stream, name).map(|term| self.column_for(slot, term)),
            _ => self.resolve(shape, &[name]),
        }
    }

    /// What `_time` means where no column has that name.
    pub(super) fn hidden_time(&mut self, shape: ShapeId) -> Option<Term> {
        match self.shapes[shape] {
            Shape::Listed { hidden: Some(hidden), .. } => self.resolve(hidden, &[TIME]),
            Shape::Table { stream, slot } => self.hidden_time(stream).map(|term| self.column_for(slot, term)),
            _ => None,
        }
    }

    /// What `*` stands for.
    pub(super) fn all_of(&mut self, shape: ShapeId) -> Vec<Output> {
        match self.shapes[shape].clone() {
            Shape::Items { scan, slot } => {
                vec![Output {
                    heading: Heading::Spread,
                    term: self.field(scan, slot, Field::Whole),
                    fields: Some(shape),
                }]
            }
            Shape::Listed { outputs, .. } => outputs,
            Shape::Table { stream, slot } => {
                let outputs = self.all_of(stream).into_iter();
                outputs.map(|output| Output { term: self.column_for(slot, output.term), ..output }).collect()
            }
        }
    }

    fn field(&mut self, scan: usize, slot: usize, field: Field) -> Term {
        let is_time = field == Field::Time;
        let column = Column { row: slot, index: index_in(&mut self.scans[scan].fields, field) };
        if is_time {
            self.times.insert(column);
        }
        Term::Column(column)
    }

    /// Returns the column of a table that holds a term over its streams, and adds the column if it is new.
    fn column_for(&mut self, slot: usize, term: Term) -> Term {
        let is_time = matches!(term, Term::Column(column) if self.times.contains(&column));
        let column = Column { row: slot, index: index_in(self.table_columns.entry(slot).or_default(), term) };
        if is_time {
            self.times.insert(column);
        }
        Term::Column(column)
    }
}
