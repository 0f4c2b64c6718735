//! Internal to Hourglass: what a node's tasks share. That is the handle to the provider, sockets, DNS, TLS and signals.

pub mod address;
pub mod error;
pub mod handle;
pub mod random;
pub mod resolver;
pub mod shutdown;
pub mod sockets;
pub mod text_file;
pub mod tls;
