//! Internal to Hourglass: users' WebAssembly operators. Nothing here is promised to other programs; the ABI in
//! `docs/reference/wasm.md` is.
//!
//! An [`Instance`] is deterministic, and all of its state is its memory and its globals. So it is saved, restored and
//! moved without the module's help. Nothing here does IO or reads a clock.

mod instance;
mod module;
mod snapshot;

pub use instance::{Instance, Item, Limits};
pub use module::{MAX_MODULE_BYTES, Module, binary_of, hash_of, is_hash};
