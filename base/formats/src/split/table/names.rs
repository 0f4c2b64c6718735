//! The names of a table's columns, and how to recognise a repeated header.

use std::collections::{HashMap, HashSet};

use super::cells::{Cell, width};

/// Names are compared without regard to case, quotes or the spaces around them.
pub(super) struct Names {
    in_order: Vec<String>,
    all: HashSet<String>,
}

impl Names {
    pub(super) fn new(names: &[String]) -> Self {
        let in_order: Vec<_> = names.iter().map(|name| name.to_lowercase()).collect();
        Self { all: in_order.iter().filter(|name| !name.is_empty()).cloned().collect(), in_order }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.all.contains(&name.to_lowercase())
    }

    pub(super) fn count_in(&self, cells: &[Cell], record: &str) -> usize {
        cells.iter().filter(|cell| self.has(&cell.name(record))).count()
    }

    pub(super) fn are(&self, cells: &[Cell], record: &str) -> bool {
        cells[..width(cells)].iter().map(|cell| cell.name(record).to_lowercase()).eq(self.in_order.iter().cloned())
    }
}

/// An empty name becomes `column_N`, and a repeated one `NAME_2`, `NAME_3` and so on, passing over names in use.
pub(super) fn distinct(names: &[String]) -> Vec<String> {
    let given: HashSet<_> = names.iter().collect();
    let mut used = HashSet::new();
    let mut counts = HashMap::new();
    let name = |(number, name): (usize, &String)| {
        let stem = if name.is_empty() { format!("column_{number}") } else { name.clone() };
        let mut free = stem.clone();
        let count = counts.entry(stem.clone()).or_insert(1);
        while (free != *name && given.contains(&free)) || !used.insert(free.clone()) {
            *count += 1;
            free = format!("{stem}_{count}");
        }
        free
    };
    (1..).zip(names).map(name).collect()
}
