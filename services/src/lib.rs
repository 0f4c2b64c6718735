//! Internal to Hourglass: the service layer. Nothing here is promised to other programs; use `hourglass-client`.
//!
//! The [`layer`] moves items from log to log along each [`flow`]. It is told the time and given its storage, and never
//! opens a socket or reads a clock.

pub mod flow;
pub mod layer;
mod regroup;

pub use layer::ServiceRole;
