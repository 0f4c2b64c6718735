//! Tracked queries, after Cormode and Garofalakis: an answer that is always current, within a stated error.
//!
//! ```text
//! scan --updates--> site ==reports==> [site at a parent ==reports==>] coordinator -> rows
//! ```
//!
//! A scan runs beside its site, so updates cross no link. A site keeps a summary of everything below it, and a *mirror*
//! of the prediction that its receiver derives from its reports. Each report promises that, until the next report, the
//! truth stays within a *slack* of that prediction. The coordinator adds up predictions and slacks, so a row's bound
//! follows from what was actually promised, and not from how the error budget was meant to be divided.

mod answers;
mod budget;
mod cell;
mod cell_map;
mod coordinator;
mod inflows;
mod message;
mod methods;
mod mirror;
mod program;
mod scan;
mod site;
mod store;
mod updates;

pub(crate) use coordinator::Coordinator;
pub use program::{
    CoordinatorProgram, Measure, MeasureSpec, Model, Set, SiteProgram, Span, Statistic, SummaryKind, UpdateSpec,
};
pub(crate) use scan::TrackingScanner;
pub(crate) use site::Site;
