//! TinyOS and Contiki motes, and a simulated network of them.
//!
//! A [`MoteSession`] holds all that is said to and by one attached mote. It is given bytes and the time, and gives
//! readings and bytes to send, so the proxy around it only opens the device and talks to the provider.

mod apps;
mod collect_view;
mod contiki;
mod deduplicator;
mod dialogue;
mod forwarder;
mod frame;
mod interval;
mod item;
mod layouts;
mod packet;
mod platform;
mod printf;
mod proxy;
mod serial;
mod simulated;
mod source;
mod tinyos;
mod units;

pub use dialogue::{Counts, Event, MoteSession, Protocol};
pub use forwarder::{ForwarderError, ForwarderStream, GREETING, forwarded};
pub use item::{MoteItem, Taken};
pub use layouts::{Layouts, LayoutsError};
pub use platform::Platform;
pub use proxy::{MoteProxy, MoteSettings, SimulatedPort};
pub use simulated::{SimulatedNetwork, Simulation};
pub use source::{Source, SourceError};
pub use units::Sensor;
