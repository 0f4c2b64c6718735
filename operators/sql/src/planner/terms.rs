//! Inspects and rewrites terms and blocks, including their subqueries.

use std::collections::BTreeSet;

use hourglass_expr::{Operator, Term};

use super::Planner;
use hourglass_query::program::{Block, Body, Select, Source, Step, Varies, WINDOW};

/// What a term or a block depends on.
#[derive(Clone, Default)]
pub(super) struct Reads {
    pub(super) slots: BTreeSet<usize>,
    /// Whether there is a subquery over a stream.
    pub(super) streams: bool,
}

impl Reads {
    fn add(&mut self, other: &Reads) {
        self.slots.extend(&other.slots);
        self.streams |= other.streams;
    }

    pub(super) fn is_within(&self, slots: &[usize]) -> bool {
        !self.streams && self.slots.iter().all(|slot| slots.contains(slot))
    }
}

/// Mutable references to a block's terms, to the slots that it fills, and to the other blocks that it uses.
#[derive(Default)]
pub(super) struct Parts<'a> {
    pub(super) terms: Vec<&'a mut Term>,
    pub(super) slots: Vec<&'a mut usize>,
    pub(super) blocks: Vec<&'a mut usize>,
    pub(super) has_table: bool,
}

impl<'a> Parts<'a> {
    pub(super) fn of_steps(steps: &'a mut [Step]) -> Parts<'a> {
        let mut parts = Parts::default();
        for step in steps {
            match step {
                Step::Keep(term) => parts.terms.push(term),
                Step::Let(slot, terms) => {
                    parts.slots.push(slot);
                    parts.terms.extend(terms);
                }
                Step::Join(join) => {
                    parts.slots.push(&mut join.slot);
                    parts.terms.extend(join.on.iter_mut().chain(join.probe.iter_mut().map(|(_, term)| term)));
                    match &mut join.source {
                        Source::Block(block) => parts.blocks.push(block),
                        Source::Table(_) => parts.has_table = true,
                    }
                }
            }
        }
        parts
    }

    pub(super) fn of(body: &'a mut Body) -> Parts<'a> {
        let Select { steps, grouping, outputs, order, .. } = match body {
            Body::Select(select) => &mut **select,
            Body::Union(arms) => return Parts { blocks: arms.iter_mut().collect(), ..Parts::default() },
            Body::Values(rows) => return Parts { terms: rows.iter_mut().flatten().collect(), ..Parts::default() },
        };
        let mut parts = Parts::of_steps(steps);
        parts.terms.extend(outputs.iter_mut().chain(order.iter_mut().map(|sort| &mut sort.term)));
        if let Some(grouping) = grouping {
            parts.slots.push(&mut grouping.slot);
            parts.terms.extend(grouping.keys.iter_mut().chain(&mut grouping.having));
            parts.terms.extend(grouping.aggregates.iter_mut().map(|aggregate| &mut aggregate.argument));
            parts.has_table |= grouping.summary.is_some();
        }
        parts
    }
}

/// Splits a condition at its top-level ANDs.
pub(super) fn conjuncts(term: Term, into: &mut Vec<Term>) {
    match term {
        Term::Chain(first, mut rest) if matches!(rest.last(), Some((Operator::And, _))) => {
            let last = rest
                .split_off(rest.iter().rposition(|(operator, _)| *operator != Operator::And).map_or(0, |at| at + 1));
            conjuncts(if rest.is_empty() { *first } else { Term::Chain(first, rest) }, into);
            for (_, term) in last {
                conjuncts(term, into);
            }
        }
        other => into.push(other),
    }
}

/// The two sides of a term's last operator.
pub(super) fn sides(term: &Term) -> Option<(Term, Operator, &Term)> {
    let Term::Chain(first, rest) = term else { return None };
    let ((operator, right), before) = rest.split_last()?;
    Some((
        if before.is_empty() { (**first).clone() } else { Term::Chain(first.clone(), before.to_vec()) },
        *operator,
        right,
    ))
}

impl Planner<'_> {
    pub(super) fn reads(&self, term: &Term) -> Reads {
        let mut reads = Reads::default();
        term.visit(&mut |term| match term {
            Term::Column(column) => _ = reads.slots.insert(column.row),
            Term::Subquery(block, _) => reads.add(&self.blocks[*block].1),
            _ => {}
        });
        reads
    }

    pub(super) fn add_block(&mut self, mut body: Body) -> usize {
        let parts = Parts::of(&mut body);
        let mut reads = Reads { streams: parts.has_table, ..Reads::default() };
        for term in &parts.terms {
            reads.add(&self.reads(term));
        }
        for block in &parts.blocks {
            reads.add(&self.blocks[**block].1);
        }
        for slot in &parts.slots {
            reads.slots.remove(slot);
        }
        let varies = if reads.is_within(&[]) {
            Varies::Never
        } else if reads.slots.iter().all(|slot| *slot == WINDOW) {
            Varies::ByTrigger
        } else {
            Varies::ByRow
        };
        self.blocks.push((Block { body, varies }, reads));
        self.blocks.len() - 1
    }

    /// Calls `change` on every part of a term, outermost first. If `change` returns true, that part's children are
    /// skipped.
    pub(super) fn rewrite(&mut self, term: &mut Term, change: &mut dyn FnMut(&mut Term) -> bool) {
        if change(term) {
            return;
        }
        if let Term::Subquery(block, _) = term {
            self.rewrite_block(*block, change);
        }
        for part in term.parts_mut() {
            self.rewrite(part, change);
        }
    }

    pub(super) fn rewrite_block(&mut self, block: usize, change: &mut dyn FnMut(&mut Term) -> bool) {
        if self.blocks[block].0.varies == Varies::Never {
            return;
        }
        let mut body = std::mem::replace(&mut self.blocks[block].0.body, Body::Union(Vec::new()));
        let Parts { terms, blocks, .. } = Parts::of(&mut body);
        for term in terms {
            self.rewrite(term, change);
        }
        for block in blocks {
            self.rewrite_block(*block, change);
        }
        self.blocks[block].0.body = body;
    }

    /// Replaces each column of a table's slot by the term over the table's streams that defines it.
    pub(super) fn inline_columns<'t>(&mut self, slot: usize, terms: impl IntoIterator<Item = &'t mut Term>) {
        let table_columns = self.table_columns.get(&slot).cloned().unwrap_or_default();
        let change = &mut |term: &mut Term| match *term {
            Term::Column(column) if column.row == slot => {
                *term = table_columns[column.index].clone();
                true
            }
            _ => false,
        };
        for term in terms {
            self.rewrite(term, change);
        }
    }
}
