//! Collects the blocks that a program needs, and renumbers them and the program's slots. Scans that do the same work
//! then have the same bytes, even in different queries, and so can be shared.

use std::collections::BTreeMap;

use hourglass_expr::Term;

use super::Planner;
use super::terms::Parts;
use hourglass_query::program::{Blocks, WINDOW};

pub(super) struct Gatherer<'a> {
    planner: &'a Planner<'a>,
    slots: BTreeMap<usize, usize>,
    numbers: BTreeMap<usize, usize>,
    pub(super) blocks: Blocks,
}

impl<'a> Gatherer<'a> {
    pub(super) fn new(planner: &'a Planner<'a>) -> Gatherer<'a> {
        Gatherer { planner, slots: BTreeMap::from([(WINDOW, WINDOW)]), numbers: BTreeMap::new(), blocks: Blocks::new() }
    }

    pub(super) fn parts(&mut self, parts: Parts<'_>) {
        for slot in parts.slots {
            self.slot(slot);
        }
        for block in parts.blocks {
            self.block(block);
        }
        for term in parts.terms {
            self.term(term);
        }
    }

    fn slot(&mut self, slot: &mut usize) {
        let next = self.slots.len();
        *slot = *self.slots.entry(*slot).or_insert(next);
    }

    pub(super) fn block(&mut self, number: &mut usize) {
        let old = *number;
        let next = self.numbers.len();
        *number = *self.numbers.entry(old).or_insert(next);
        if *number == next {
            let mut block = self.planner.blocks[old].0.clone();
            self.parts(Parts::of(&mut block.body));
            self.blocks.insert(next, block);
        }
    }

    fn term(&mut self, term: &mut Term) {
        match term {
            Term::Column(column) => self.slot(&mut column.row),
            Term::Subquery(block, _) => self.block(block),
            _ => {}
        }
        for part in term.parts_mut() {
            self.term(part);
        }
    }
}
