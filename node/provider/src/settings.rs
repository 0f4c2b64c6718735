//! What a provider's owner chooses, and what its driver hands over at the start.

use std::time::Duration;

use hourglass_model::{ProviderName, WhenFull};
use hourglass_services::layer::Policy;
pub use hourglass_services::layer::{Hosting, ModuleSenders};
use hourglass_storage::disk::Disk;
use serde::{Deserialize, Serialize};

use crate::membership::Invite;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Debug)]
pub struct Settings {
    /// Must agree with the invite and the data directory, where those give a name.
    pub name: Option<ProviderName>,
    /// The name of a founder that was given none.
    pub default_name: ProviderName,
    pub join: Option<Invite>,
    /// How long this provider keeps its fragment of a circuit whose manager is silent. On an edge, it is also how long
    /// others remember the edge while it is away.
    pub max_disconnect: Option<Duration>,
    pub retain: Duration,
    pub buffer_limit: u64,
    pub when_full: WhenFull,
    pub max_item_bytes: usize,
    pub max_predicates: usize,
    pub max_idempotency_keys: usize,
    pub max_query_bytes: u64,
    pub max_query_disk: u64,
    pub hosting: Hosting,
    /// The core that is to merge this provider's partial results with those of its other children.
    pub parent: Option<ProviderName>,
}

impl Settings {
    /// The defaults.
    pub fn new(default_name: ProviderName) -> Settings {
        Settings {
            name: None,
            default_name,
            join: None,
            max_disconnect: None,
            retain: DAY,
            buffer_limit: 1 << 30,
            when_full: WhenFull::Refuse,
            max_item_bytes: 1 << 20,
            max_predicates: 256,
            max_idempotency_keys: 2_000_000,
            max_query_bytes: hourglass_query::DEFAULT_MEMORY,
            max_query_disk: hourglass_query::DEFAULT_DISK,
            hosting: Hosting::default(),
            parent: None,
        }
    }

    /// The effective `max_disconnect`. A core may set zero, for "always connected"; it then waits for other providers
    /// as long as an edge does by default.
    pub(crate) fn grace(&self) -> Duration {
        self.max_disconnect.filter(|interval| !interval.is_zero()).unwrap_or(DAY)
    }

    pub(crate) fn policy(&self, role: Role) -> Policy {
        let Settings { retain, buffer_limit, when_full, max_item_bytes, max_idempotency_keys, .. } = *self;
        Policy {
            retain,
            grace: self.grace(),
            buffer_limit,
            when_full,
            max_item_bytes,
            max_idempotency_keys,
            max_query_bytes: self.max_query_bytes,
            max_query_disk: self.max_query_disk,
            operator_factory: hourglass_query::OPERATORS,
            hosting: self.hosting.clone(),
            relays: role == Role::Core,
        }
    }
}

/// The highest `max_item_bytes` that links can carry.
pub const ITEM_LIMIT_CEILING: usize = 64 << 20;

/// The things that only a driver can supply.
pub struct Resources {
    pub disk: Box<dyn Disk>,
    /// The Ed25519 secret that the driver also uses to authenticate connections.
    pub secret_key: [u8; 32],
    /// Fresh for each start, and unguessable on a real node: ids, invites and tokens all come from it.
    pub seed: [u8; 32],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ProviderRole)]
pub enum Role {
    Core,
    Edge,
}

/// Where a core can be found, each as `HOST:PORT`. An edge has only aliases.
#[derive(Clone, Debug, Default)]
pub struct Addresses {
    /// What others should dial, best first.
    pub advertised: Vec<String>,
    /// Other addresses that name this provider in an endpoint, such as the ones that it listens on.
    pub aliases: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The owner's mistake: the settings contradict each other or the data directory.
    #[error("{0}")]
    Settings(String),
    #[error("{0}")]
    Storage(String),
}
