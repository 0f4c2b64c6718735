//! Evaluating a program over rows that are at hand. Nothing here knows of producers, or of who is missing.

mod cells;
mod fold;
mod interpret;
mod pipeline;
mod rows;
mod select;
mod slices;

pub(crate) use cells::Cells;
pub(crate) use interpret::{Context, Frame, Library, Sifted};
pub(crate) use pipeline::{Output, Pipeline, Work};
