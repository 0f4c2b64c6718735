//! What a provider shows of the network's providers, and of their losses.

use hourglass_model::{Endpoint, ProviderName, Timestamp};
use serde::Serialize;
use utoipa::ToSchema;

use super::views::as_text;
use crate::settings::Role;

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Providers)]
pub struct ProvidersView {
    /// False at an edge, which lists only itself and its home.
    pub whole_network: bool,
    /// This provider comes first.
    pub providers: Vec<ProviderView>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Provider)]
pub struct ProviderView {
    #[schema(value_type = String)]
    pub name: ProviderName,
    pub role: Role,
    /// The core that an edge uses, or last used.
    #[schema(value_type = Option<String>)]
    pub home: Option<ProviderName>,
    /// Null for an edge whose home is out of reach.
    pub reachable: Option<bool>,
    /// The seconds since a provider that is out of reach was last heard, if that is known.
    pub away_s: Option<u64>,
    /// The round trip from an edge to its home, or from a core to this provider.
    pub rtt_ms: Option<f64>,
    /// Null if it is not known.
    pub waiting: Option<WaitingView>,
    /// What the provider last said of itself. Null if it has said nothing.
    pub summary: Option<SummaryView>,
}

/// A provider's backlog.
#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
#[schema(as = Waiting)]
pub struct WaitingView {
    pub low: u64,
    /// Null if the provider went out of reach before its rate was known.
    pub high: Option<u64>,
    /// The provider is out of reach, and is assumed to go on taking readings as it did.
    #[serde(rename = "estimate")]
    pub is_estimate: bool,
    /// How long the oldest reading has waited.
    pub oldest_s: Option<u64>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = ProviderSummary)]
pub struct SummaryView {
    /// The items that it accepted, over a minute.
    pub items_a_second: f64,
    pub buffer_percent: u64,
    pub unseen_losses: u64,
    /// The cores that a core has no link to.
    #[schema(value_type = Vec<String>)]
    pub unlinked_cores: Vec<ProviderName>,
    pub warnings: u64,
    /// The first of the warnings.
    pub warning: Option<String>,
}

/// The readings of one producer that one circuit missed, or that one provider dropped, for one reason.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Loss)]
pub struct LossView {
    /// The circuit's manager, or the provider that dropped the readings.
    #[schema(value_type = String)]
    pub provider: ProviderName,
    /// Unique at that provider.
    pub id: u64,
    /// Null for readings that the provider dropped. Each circuit that was owed them then gets a gap too.
    pub circuit: Option<String>,
    pub circuit_name: Option<String>,
    #[schema(value_type = Option<String>)]
    pub producer: Option<Endpoint>,
    pub reason: String,
    /// When the provider first learned of the loss.
    #[serde(serialize_with = "as_text")]
    #[schema(value_type = String)]
    pub first: Timestamp,
    /// When the loss last grew.
    #[serde(serialize_with = "as_text")]
    #[schema(value_type = String)]
    pub last: Timestamp,
    /// The readings that are known to be lost.
    pub lost: u64,
    /// An unknown number more may be lost.
    pub uncounted: bool,
    /// An operator has marked it as seen.
    pub seen: bool,
}
