//! Internal to Hourglass: the service layer. Nothing here is promised to other programs; use `hourglass-client`.
//!
//! [`storage`] keeps logs, a [`link`] carries messages, and the [`layer`] moves items from log to log along each
//! [`flow`]. All of it is told the time and given its disk; none of it opens a socket or reads a clock.

pub mod codec;
pub mod compute;
pub mod disk;
pub mod entry;
pub mod flow;
pub mod items;
pub mod layer;
pub mod lease;
pub mod link;
pub mod memory_disk;
pub mod records;
mod regroup;
pub mod revision;
pub mod shares;
pub mod storage;
pub mod time;
pub mod timers;

pub use layer::ServiceRole;
