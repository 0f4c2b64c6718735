//! Internal to Hourglass: stream SQL. Nothing here is promised to other programs; use `hourglass-client`.
//!
//! [`compile`] turns a script into a [`Plan`], whose programs [`MACHINERY`] turns into operators:
//!
//! ```text
//! at each producer: a scan         filters, joins with static tables, and sums up slices of time
//! at each parent:   a merge        adds up the slices of those below it
//! at the top:       the root       knows who has passed what, and evaluates each window or event
//! ```
//!
//! The root also keeps its input on disk, in `history`. From there `replay` works out again the windows that late readings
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

use hourglass_model::operator::Machinery;

pub use offline::Source;
pub use plan::{Plan, Scan};
pub use script::{
    Change, Compiled, DEFAULT_DISK, DEFAULT_MEMORY, Definition, changes_views, check_syntax, compile, lists_views,
};

pub const MACHINERY: Machinery = Machinery { digester: engine::digester, engine: engine::engine };
