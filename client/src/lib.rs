//! Publish readings, read circuits and write operators for Hourglass.
//!
//! A [`Client`] talks to one running `hourglass node` over HTTP, and blocks until it has the answer.
//!
//! # A producer
//!
//! ```no_run
//! use hourglass_client::{Announcement, Client};
//! use serde_json::json;
//!
//! let client = Client::from_env()?;
//! client.announce("oximeter", &Announcement::new("vitals").predicate("company", "HMSAmbulance"))?;
//! // Once this returns, both readings are synced to the node's disk.
//! client.publish("oximeter", &[json!({"spo2": 97}), json!({"spo2": 88})])?;
//! client.end_service("oximeter")?;
//! # Ok::<(), hourglass_client::Error>(())
//! ```
//!
//! # A consumer
//!
//! ```no_run
//! use hourglass_client::{Client, Line, Position};
//!
//! let client = Client::new("127.0.0.1:16801")?;
//! let hcdl = r#"<circuit><consumer><producer topic="vitals" wait="true"/></consumer></circuit>"#;
//! client.put_circuit("ward-3", hcdl)?;
//!
//! let mut lines = client.items("ward-3", &Position::default())?;
//! while let Some(line) = lines.next() {
//!     match line? {
//!         Line::Item(item) => println!("{} {}", item.producer, item.data),
//!         other => eprintln!("{}", other.raw()),
//!     }
//!     if !lines.has_buffered() {
//!         client.ack("ward-3", lines.reached())?;
//!     }
//! }
//! # Ok::<(), hourglass_client::Error>(())
//! ```
//!
//! # An operator
//!
//! A [`Service`] does no IO. A [`Runner`] feeds it, and commits its input position, outputs and state together, so
//! that each input counts once however often either side crashes.
//!
//! ```no_run
//! use hourglass_client::{Announcement, Client, Item, Outputs, Payload, Runner, Service, ServiceError};
//! use serde_json::{Value, json};
//!
//! struct Alarm {
//!     below: f64,
//! }
//!
//! impl Service for Alarm {
//!     type State = u64;
//!
//!     fn consume(&self, alarms: &mut u64, item: &Item, outputs: &mut Outputs) -> Result<(), ServiceError> {
//!         let Ok(reading) = item.data.parse::<Value>() else { return Ok(()) };
//!         if reading["spo2"].as_f64().is_some_and(|spo2| spo2 < self.below) {
//!             *alarms += 1;
//!             outputs.produce(Payload::json(&json!({"alarm": alarms, "from": item.producer}))?);
//!         }
//!         Ok(())
//!     }
//! }
//!
//! Runner::new(&Client::from_env()?, "alarm", Announcement::new("alarms"), Alarm { below: 90.0 }).run()?;
//! # Ok::<(), hourglass_client::Error>(())
//! ```

#![warn(missing_docs)]

mod announcement;
mod answers;
mod client;
mod discard;
mod error;
mod line;
mod lines;
mod routes;
mod runner;
mod service;
mod stopper;

pub use announcement::Announcement;
pub use answers::{
    Buffer, Circuit, CircuitState, Committed, Discarded, Drain, Holder, Hosted, Limits, Link, Listing, Listings, Loss,
    Operator, Peer, ReportedGap, ServiceInfo, SqlAnswer, Status, Token, View,
};
pub use client::{Client, DEFAULT_API};
pub use discard::Discard;
pub use error::{Error, Fault, Problem};
pub use line::{Item, Line, Notice, NoticeKind, Payload, Window};
pub use lines::{Lines, Position};
pub use runner::Runner;
pub use service::{Output, Outputs, Service, ServiceError};
pub use stopper::Stopper;
