//! Internal to Hourglass: the interface between a node and its sources and sinks.

pub mod timed;
pub mod unreported;
