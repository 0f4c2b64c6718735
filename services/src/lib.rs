//! Internal to Hourglass: the service layer. Nothing here is promised to other programs; use `hourglass-client`.
//!
//! The [`layer`] moves items from log to log along each [`flow`]. It is told the time and lent its storage, and never
//! opens a socket or reads a clock.
//!
//! ```text
//!  source                            relaying core                          sink
//!  service's log -> sender  ====>  receiver -> relay's log -> sender  ====>  receiver -> inbox, or a stage's input
//! ```
//!
//! A *stage* is a query, Wasm module, store or buffer that a circuit has placed on a provider. A *step* is one message of
//! a flow. A *line* is an item or a notice in a log that an application reads.
//!
//! - Nothing is sent before it is synced here. Nothing is acknowledged before it is synced there, together with the
//!   cursor that covers it.
//! - A flow within one provider takes the same path, through a peer that is the provider itself.
//!
//! Each piece of state has one owner. An owner calls only those above it in this table, and [`layer`] passes each input
//! to the owners that it concerns.
//!
//! | Module | Owns |
//! |---|---|
//! | `context` | The clock, the storage, the links and the outgoing events. It is lent to all the others |
//! | `fragments` | This provider's fragment of each circuit, and whether its manager still answers |
//! | `catalog` | Services, their logs and leases, and idempotency keys |
//! | `inboxes` | Consumers' logs, and the count of their gaps |
//! | `senders` | How far each flow has had a service's log, and the sending ends of flows |
//! | `receivers` | The receiving ends of flows, their routes and their acknowledgements |
//! | `stages` | Queries, Wasm modules and stores that run here, and their migration |
//! | `budget` | The buffer limit: what is freed, who is refused, and who gets credit |
//! | `losses` | The list of losses, and which of them an operator has seen |

mod assignment;
mod budget;
mod catalog;
mod context;
pub mod flow;
mod fragments;
mod growth;
mod inboxes;
pub mod layer;
pub mod losses;
mod outputs;
mod policy;
mod receivers;
mod regroup;
mod relay;
mod senders;
mod stages;
#[cfg(test)]
mod testing;

pub use catalog::ServiceRole;
