//! Internal to Hourglass: the interface between a node and its sources and sinks.
//!
//! ```text
//! Source --batch, checkpoint--> run_source --append--> NodeApi --page--> consume --page--> Sink
//!        <------commit---------                                <--ack---         <-cursor-
//! ```
//!
//! A connector is blocking code that is given a [`Context`]: a node to talk to, a signal to stop, and a [`Reporter`] for
//! its messages and its [`Health`]. A node runs the connectors of its config on threads of their own, with a
//! [`LocalNode`]. The command line runs the same code with a [`RemoteNode`], over HTTP.

mod api;
mod batch;
mod context;
mod failure;
pub mod input;
mod local;
mod producer;
mod reader;
mod remote;
mod session;
mod sink;
mod source;
mod stop;
pub mod timed;
pub mod unreported;

pub use api::{Announcement, ApiError, Discard, ErrorKind, Limits, NodeApi, Pages, ServiceStatus};
pub use batch::Batch;
pub use context::{Component, Context, Event, Health, Progress, Reporter, counted};
pub use failure::Failure;
pub use local::LocalNode;
pub use producer::{Append, Producer};
pub use remote::RemoteNode;
pub use session::{consume, shell_word};
pub use sink::{Cursor, Page, RangeEnd, Sink, SinkError};
pub use source::{Checkpoint, POLL_INTERVAL, Polled, SendReport, Source, run_source};
pub use stop::Stop;

/// The number of bytes of lines at which a page is full. It bounds what a crash repeats, and what a sink holds in memory.
const PAGE_BYTES: usize = 256 << 10;
