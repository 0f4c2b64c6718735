//! The limits that a provider's owner sets for its service layer.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_model::operator::OperatorFactory;
use hourglass_model::{ProviderName, WhenFull};

pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Debug)]
pub struct Policy {
    pub retain: Duration,
    /// How long a circuit's fragment stays active while its manager does not answer.
    pub grace: Duration,
    pub buffer_limit: u64,
    pub when_full: WhenFull,
    pub max_item_bytes: usize,
    pub max_idempotency_keys: usize,
    /// The most state that one query engine keeps in memory.
    pub max_query_bytes: u64,
    pub max_query_disk: u64,
    pub operator_factory: OperatorFactory,
    pub hosting: Hosting,
    /// True on a core, which is the only kind of provider that relays flows for others.
    pub relays: bool,
}

impl Policy {
    /// Small enough that freeing by whole segments wastes little of the limit, and large enough to need few files.
    pub fn segment_bytes(&self) -> u64 {
        (self.buffer_limit / 32).clamp(16 << 10, 16 << 20)
    }

    /// The most credit that a flow ever has.
    pub(crate) fn credit_window(&self) -> u64 {
        (self.buffer_limit / 16).clamp(16 << 10, 4 << 20)
    }

    /// A step that was sent with credit is stored up to this total, even if others have filled the buffer since.
    pub(crate) fn overdraft_limit(&self) -> u64 {
        self.buffer_limit.saturating_add((self.buffer_limit / 4).max(4 << 20))
    }
}

/// What a provider's owner lets circuits run there.
#[derive(Clone, Debug)]
pub struct Hosting {
    /// Counts queries, their merges, and Wasm modules.
    pub max_operators: usize,
    /// The memory of all those together. Past it the provider takes no more, and asks for some to be moved.
    pub operator_memory: u64,
    pub wasm_memory: u64,
    pub wasm_fuel: u64,
    pub wasm_from: ModuleSenders,
    /// How long this machine takes to use a million units of Wasm fuel.
    pub megafuel: Duration,
}

impl Default for Hosting {
    fn default() -> Hosting {
        Hosting {
            max_operators: 10_000,
            operator_memory: 512 << 20,
            wasm_memory: 128 << 20,
            wasm_fuel: 50_000_000,
            wasm_from: ModuleSenders::Any,
            megafuel: Duration::from_millis(1),
        }
    }
}

/// The providers whose circuits may run Wasm modules here.
#[derive(Clone, Debug, PartialEq)]
pub enum ModuleSenders {
    Any,
    Only(BTreeSet<ProviderName>),
}

impl ModuleSenders {
    pub(crate) fn includes(&self, manager: &ProviderName) -> bool {
        match self {
            ModuleSenders::Any => true,
            ModuleSenders::Only(senders) => senders.contains(manager),
        }
    }
}
