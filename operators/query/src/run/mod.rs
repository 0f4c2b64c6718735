//! Evaluating a program over rows that are at hand. Nothing here knows of producers, or of who is missing.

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
pub(crate) use interpret::{Context, Frame, Library, Sifted};
pub(crate) use parts::{Carry, PartTables, Ranked, Ranking, hash_in};
pub(crate) use pipeline::{AT_ONCE, Arrival, Content, EFFORT, Failure, Output, Pipeline, TOO_MUCH_STATE, Work};
