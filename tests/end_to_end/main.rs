//! The real binary, as separate processes with real sockets and syncs. One crate, since each costs a link.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod backend;
mod bad_input;
mod circuits;
mod clients;
mod command_line;
mod console;
mod cores;
mod crowding;
mod demo;
mod emulate;
mod event_streams;
mod field;
mod files;
mod fixtures;
mod fleet;
mod hook;
mod leases;
mod limits;
mod makers;
mod manual;
mod members;
mod modules;
mod monitoring;
mod motes;
mod mqtt;
mod names;
mod openapi;
mod operators;
mod outages;
mod queries;
mod revisions;
mod revocations;
mod syncs;
mod tls;
mod webhooks;
