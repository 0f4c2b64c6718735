//! Internal to Hourglass: the operators of stream SQL. Nothing here is promised to other programs; use `hourglass-client`.
//!
//! `hourglass-sql` turns a script into a [`Plan`], whose programs [`OPERATORS`] turns into operators:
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
pub mod program;
mod replay;
mod run;
pub mod track;

use hourglass_model::operator::OperatorFactory;

pub use engine::fresh_name;
pub use offline::Source;
pub use plan::{Plan, Scan};

pub const OPERATORS: OperatorFactory = OperatorFactory { new_scanner: engine::new_scanner, engine: engine::engine };
/// The default for `--max-query-memory`.
pub const DEFAULT_MEMORY: u64 = 64 << 20;
pub const DEFAULT_DISK: u64 = 2 << 30;
