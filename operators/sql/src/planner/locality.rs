//! Finds out whether a query ever combines the rows of different producers. If it does not, each producer's windows wait
//! for that producer alone. Below, the *key* is the name of the producer.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_expr::{Column, Comparison, Field, Operator, Term};

use super::Planner;
use super::terms::{Parts, sides};
use hourglass_query::program::{Body, FilterProject, Node, Select, Source, Step, Trigger};

/// The columns of one row that hold the key.
type KeyColumns = BTreeSet<usize>;

/// The columns in scope that hold the key.
type Keys = BTreeSet<Column>;

fn in_slot(slot: usize, columns: &KeyColumns) -> impl Iterator<Item = Column> {
    columns.iter().map(move |index| Column { row: slot, index: *index })
}

fn keys_among(terms: &[Term], keys: &Keys) -> KeyColumns {
    (0..terms.len()).filter(|at| matches!(&terms[*at], Term::Column(column) if keys.contains(column))).collect()
}

fn equated(condition: &Term) -> Option<(Column, Column)> {
    match sides(condition)? {
        (Term::Column(one), Operator::Compare(Comparison::Equal), Term::Column(other)) => Some((one, *other)),
        _ => None,
    }
}

fn through(filter_project: &FilterProject, columns: &KeyColumns) -> KeyColumns {
    let mut keys = Keys::from_iter(in_slot(filter_project.slot, columns));
    for step in &filter_project.steps {
        if let Step::Let(slot, terms) = step {
            keys.extend(Vec::from_iter(in_slot(*slot, &keys_among(terms, &keys))));
        }
    }
    keys_among(&filter_project.outputs, &keys)
}

fn blocks_of(node: &Node) -> Vec<usize> {
    match &node.trigger {
        Trigger::Windows { block, .. } | Trigger::Counts { block, .. } => vec![*block],
        Trigger::Events { drivers, .. } => drivers.iter().map(|driver| driver.block).collect(),
    }
}

impl Planner<'_> {
    /// If no node combines different producers, records each table's producer column and returns true.
    pub(super) fn note_producer_columns(&mut self) -> bool {
        let Some(tables) = self.producer_columns() else { return false };
        for ((node, table), columns) in tables {
            self.nodes[node].node.tables[table].producer = columns.first().copied();
        }
        true
    }

    fn producer_columns(&self) -> Option<BTreeMap<(usize, usize), KeyColumns>> {
        let mut tables: BTreeMap<(usize, usize), KeyColumns> = BTreeMap::new();
        let connect = |tables: &mut BTreeMap<_, KeyColumns>, outlet, columns: KeyColumns| {
            tables.entry(outlet).and_modify(|known| *known = &*known & &columns).or_insert(columns);
        };
        for scan in &self.scans {
            let columns = scan.fields.iter().position(|field| *field == Field::Producer).into_iter().collect();
            if let Some(outlet) = scan.outlet {
                connect(&mut tables, outlet, through(&scan.filter_project, &columns));
            }
        }
        for (at, node) in self.nodes.iter().map(|draft| &draft.node).enumerate() {
            let own =
                (0..node.tables.len()).map(|table| tables.get(&(at, table)).cloned()).collect::<Option<Vec<_>>>()?;
            let mut outputs = KeyColumns::new();
            for block in blocks_of(node) {
                let Body::Select(select) = &self.blocks[block].0.body else { return None };
                let keys = self.keys_in(select, Keys::new(), &own)?;
                outputs = keys_among(&select.outputs, &keys);
                let stays_apart = match node.trigger {
                    Trigger::Counts { producer, .. } => own[0].contains(&producer),
                    _ => {
                        select.grouping.as_ref().is_none_or(|it| keys.iter().any(|key| key.row == it.slot))
                            && (!select.is_distinct || !outputs.is_empty())
                            && (select.order.is_empty() && select.limit.is_none() && select.offset == 0)
                    }
                };
                if !stays_apart {
                    return None;
                }
            }
            if let Some(outlet) = node.outlet {
                connect(&mut tables, outlet, through(&node.filter_project, &outputs));
            }
        }
        Some(tables)
    }

    /// The subqueries directly inside a block that read a stream.
    fn streaming_blocks_in(&self, body: &Body) -> Vec<usize> {
        let mut body = body.clone();
        let parts = Parts::of(&mut body);
        let mut inner = Vec::from_iter(parts.blocks.into_iter().map(|block| *block));
        for term in parts.terms {
            term.visit(&mut |term| inner.extend(if let Term::Subquery(block, _) = term { Some(*block) } else { None }));
        }
        inner.retain(|block| self.blocks[*block].1.streams);
        inner
    }

    /// The columns that hold the key, or `None` if the SELECT joins rows with different keys. For a subquery, `keys`
    /// are those of the outer query.
    fn keys_in(&self, select: &Select, mut keys: Keys, tables: &[KeyColumns]) -> Option<Keys> {
        let is_outermost = keys.is_empty();
        for (at, step) in select.steps.iter().enumerate() {
            let Step::Join(join) = step else { continue };
            let Source::Table(table) = join.source else { continue };
            let own = Keys::from_iter(in_slot(join.slot, &tables[table]));
            let later = select.steps[at..]
                .iter()
                .filter_map(|step| if let Step::Keep(term) = step { Some(term) } else { None });
            let links = join.on.iter().chain(later.filter(|_| !join.is_outer)).filter_map(equated);
            let is_linked =
                links.flat_map(|(a, b)| [(a, b), (b, a)]).any(|(a, b)| own.contains(&a) && keys.contains(&b));
            let starts_the_key = keys.is_empty() && !join.is_outer && !own.is_empty();
            if !is_linked && !starts_the_key {
                return None;
            }
            keys.extend(own.into_iter().filter(|_| !join.is_outer));
        }
        if let Some(grouping) = &select.grouping {
            let columns = match grouping.summary {
                Some(table) if is_outermost => tables[table].range(..grouping.keys.len()).copied().collect(),
                Some(_) => return None,
                None => keys_among(&grouping.keys, &keys),
            };
            keys.extend(in_slot(grouping.slot, &columns));
        }
        let inner = self.streaming_blocks_in(&Body::Select(Box::new(select.clone())));
        (!keys.is_empty() && inner.into_iter().all(|block| self.is_correlated(block, &keys, tables))).then_some(keys)
    }

    fn is_correlated(&self, block: usize, keys: &Keys, tables: &[KeyColumns]) -> bool {
        match &self.blocks[block].0.body {
            Body::Select(select) => self.keys_in(select, keys.clone(), tables).is_some(),
            other => self.streaming_blocks_in(other).into_iter().all(|arm| self.is_correlated(arm, keys, tables)),
        }
    }
}
