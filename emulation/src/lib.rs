//! Internal to Hourglass: scenarios, played on a virtual network or by real processes behind relays, and their reports.

// A stage's futures never cross a thread, so no caller needs a `Send` bound on them.
#![allow(async_fn_in_trait)]

mod ledger;
pub mod network;
pub mod play;
pub mod real;
pub mod report;
pub mod scenario;
pub mod simulated;
pub mod stage;
mod town;
