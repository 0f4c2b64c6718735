//! Evaluates a program over rows. Nothing here knows about producers, or which of them are missing.

mod cells;
mod evaluation;
mod fold;
mod interpret;
mod pipeline;
mod row_windows;
mod rows;
mod select;
mod slices;
mod stored;
mod tables;
mod work;

pub(crate) use cells::Cells;
pub(crate) use evaluation::{FUEL, FUEL_PER_ROW};
pub(crate) use interpret::{Cause, Context, Frame, Library, Projected};
pub(crate) use pipeline::Pipeline;
pub(crate) use rows::{Key, memory_of};
pub(crate) use select::{Ranked, Ranking};
pub(crate) use stored::{Need, Probe, Stored, StoredWindow, stored_event};
pub(crate) use tables::Tables;
pub(crate) use work::{Arrival, Content, EFFORT, Failure, Output, TOO_MUCH_STATE, Work};
