//! Internal to Hourglass: stream SQL. Nothing here is promised to other programs; use `hourglass-client`.
//!
//! [`compile`] turns a script into a [`Plan`], whose programs [`OPERATORS`] turns into operators:
//!
//! ```text
//! at each producer: a scan         filters, joins with static tables, and aggregates each slice of time
//! at each parent:   a merge        adds up the partial aggregates from below
//! at the top:       the root       tracks each producer's watermark, and evaluates each window or event
//! ```
//!
//! Scans and merges send *partial results*: rows or partial aggregates, with each producer's watermark.
//!
//! The root also keeps its input on disk, in `history`. From there, `replay` recomputes the windows that late readings
//! revise, and those that do not fit in memory.
//!
//! A query with `WITHIN` has operators of its own, in `track`.
//!
//! Nothing here does IO, reads a clock or knows where it runs.

mod engine;
mod history;
mod offline;
mod plan;
mod planner;
mod program;
mod replay;
mod run;
mod script;
mod sql;
mod track;

use hourglass_model::operator::OperatorFactory;

pub use offline::Source;
pub use plan::{Plan, Scan};
pub use script::{
    Change, Compiled, DEFAULT_DISK, DEFAULT_MEMORY, Definition, changes_views, check_syntax, compile, lists_views,
};

pub const OPERATORS: OperatorFactory = OperatorFactory { new_scanner: engine::new_scanner, engine: engine::engine };
