//! Internal to Hourglass: the parser and planner of stream SQL. Nothing here is promised to other programs; use
//! `hourglass-client`.
//!
//! [`compile`] turns a script into a [`Plan`](hourglass_query::Plan), whose programs `hourglass-query` runs. This crate
//! works once for each query, and that one for each reading, so they are built with different optimisations.

mod planner;
mod script;
mod syntax;

pub use script::{Change, Compiled, Definition, changes_views, check_syntax, compile, lists_views};
