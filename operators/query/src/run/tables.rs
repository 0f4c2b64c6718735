//! A node's tables for one window, or for one stretch of events, in memory and outside any pipeline.

use serde::{Deserialize, Serialize};

use super::evaluation::{driven_rows, window_rows};
use super::interpret::View;
use super::rows::{EVERYWHERE, Key, Rows};
use super::{Cause, Cells, Work};
use crate::program::{Driver, Node, Row, Times};

#[derive(Serialize, Deserialize)]
pub(crate) struct Tables {
    tables: Vec<(Rows, Cells)>,
    cell_bytes: u64,
}

impl Tables {
    pub(crate) fn new(node: &Node) -> Tables {
        Tables { tables: vec![Default::default(); node.tables.len()], cell_bytes: 0 }
    }

    /// Adds a row, or a cell's key and state.
    pub(crate) fn insert(&mut self, node: &Node, table: usize, time: i64, (values, state): (Row, Row)) {
        let (rows, cells) = &mut self.tables[table];
        match &node.tables[table].summary {
            Some(slicing) => self.cell_bytes += cells.merge_one(&slicing.folds, Key(values), state),
            None => _ = rows.insert(time, values),
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.cell_bytes + self.tables.iter().map(|(rows, _)| rows.bytes()).sum::<u64>()
    }

    /// The output of the driving rows at these times, each with its time.
    pub(crate) fn events(&self, driver: &Driver, (first, last): Times, work: &mut Work<'_>) -> Vec<(i64, Row)> {
        let Some((driving, _)) = self.tables.get(driver.table) else { return Vec::new() };
        let places = driving.within((first, 0)..=(last, u64::MAX)).map(|(place, _)| *place);
        places.flat_map(|place| driven_rows(self.tables.iter().map(|(rows, _)| rows), driver, place, work)).collect()
    }

    /// The rows of the window. This takes the cells out of the tables.
    pub(crate) fn window(
        &mut self,
        node: &Node,
        block: usize,
        window: (i64, i64),
        work: &mut Work<'_>,
    ) -> Result<Vec<Row>, Cause> {
        let views = node.tables.iter().zip(&mut self.tables).map(|(table, (rows, cells))| match table.summary {
            Some(_) => View::Cells(std::mem::take(cells).into_pairs().collect()),
            None => View::Rows(rows, EVERYWHERE),
        });
        window_rows(block, &Vec::from_iter(views), window, work)
    }
}
