//! Tracked queries, after Cormode and Garofalakis: an answer that is always current, within a stated error.
//!
//! ```text
//! scan --updates--> site ==reports==> [site at a parent ==reports==>] coordinator -> rows
//! ```
//!
//! A scan runs beside its site, so updates cross no link. A site keeps a summary of all that lies below it, and a
//! *mirror* of what its receiver makes of its reports. Each report promises that, until the next, the truth stays within
//! a *slack* of the mirror's prediction. The coordinator adds up predictions and slacks, so the bound on a row rests on
//! what was promised and not on how the budget was meant to be divided.

mod answers;
mod bank;
mod budget;
mod cell;
mod coordinator;
mod holdings;
mod inflows;
mod message;
mod methods;
mod mirror;
mod program;
mod scan;
mod site;
mod updates;

pub(crate) use coordinator::Coordinator;
pub(crate) use program::{Ask, CoordinatorProgram, Family, Feed, Feeding, Measure, Model, Set, SiteProgram, Span};
pub(crate) use scan::Feeder;
pub(crate) use site::Site;
