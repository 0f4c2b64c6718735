//! Internal to Hourglass: scenarios, played on a virtual network or by real processes behind relays, and their reports.

// A backend's futures never cross a thread, so no caller needs a `Send` bound on them.
#![allow(async_fn_in_trait)]

pub mod backend;
mod ledger;
pub mod network;
pub mod play;
pub mod real;
pub mod report;
pub mod scenario;
pub mod simulated;
mod town;
