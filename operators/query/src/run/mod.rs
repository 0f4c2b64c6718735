//! Evaluates a program over rows in memory. Nothing here knows about producers, or which of them are missing.

mod cells;
mod fold;
mod interpret;
mod parts;
mod pipeline;
mod row_windows;
mod rows;
mod select;
mod slices;

pub(crate) use cells::Cells;
pub(crate) use interpret::{Context, Frame, Library, Projected};
pub(crate) use parts::{Carry, PartTables, Ranked, Ranking, hash_in};
pub(crate) use pipeline::{Arrival, Content, EFFORT, Failure, IMMEDIATE, Output, Pipeline, TOO_MUCH_STATE, Work};
