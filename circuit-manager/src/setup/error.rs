//! Why a circuit could not be set up.

use hourglass_model::ProviderName;

use crate::HostError;
use crate::need::MAX_NEEDS;

#[derive(Clone, Debug, thiserror::Error)]
pub enum SetupError {
    #[error(
        "no provider of this network listens at `{0}`; use an address that `hourglass status` shows, or a provider's name"
    )]
    UnknownAddress(String),
    #[error(
        "the consumer's endpoint is on `{asked}`, but this is `{here}`; post the circuit to `{asked}`, or leave the endpoint out"
    )]
    ConsumerElsewhere { asked: ProviderName, here: ProviderName },
    #[error("{0}")]
    Contradiction(String),
    #[error(
        "the circuit names {0} producers and operators, and the limit is {MAX_NEEDS}; select them by topic instead"
    )]
    TooManyNeeds(usize),
    #[error("there is no {need} to use: {why}")]
    NoMatch { need: String, why: String },
    #[error("there is no {need} that this provider may read: {why}; ask its owner to add this provider")]
    NotAllowed { need: String, why: String },
    #[error("`{host}` cannot take its part of the circuit: {error}; nothing was set up")]
    Host { host: ProviderName, error: HostError },
    #[error(
        "`{0}` is out of reach, so nothing was set up; try again, or let a producer be waited for with wait=\"true\""
    )]
    Unreachable(String),
    #[error(
        "this provider has no module `{0}`; upload it with POST /v1/modules, and give the hash that the upload returns"
    )]
    NoModule(String),
    #[error("{0}; nothing was set up")]
    NoPlace(String),
    #[error("the circuit was deleted while it was being set up")]
    Deleted,
}
