//! Internal to Hourglass: scenarios, played on a virtual network or by real processes behind relays, and their reports.

// No future of a stage's ever crosses a thread, so nobody needs to ask that it be `Send`.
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
