//! The provider's promises, each told as a story on the virtual network.

mod absences;
mod buffers;
mod circuits;
mod city;
mod cramped;
mod custody;
mod disks;
mod field;
mod fleet;
mod isolation;
mod members;
mod operators;
mod outages;
mod placed;
mod queries;
mod ranges;
mod relays;
mod salvage;
#[path = "../support/mod.rs"]
mod support;
mod triage;
