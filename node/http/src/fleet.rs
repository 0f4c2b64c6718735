//! The network's providers as this node last heard of them, and their losses.

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::StatusCode;
use hourglass_model::ProviderName;
use hourglass_provider::api::{LossView, ProvidersView, SeenLoss, request};
use serde::Deserialize;
use utoipa::ToSchema;

use super::Refusal;
use super::access::{Admin, Reader};

/// More than a provider lists.
const MAX_LOSSES: usize = 10_000;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SeenBody {
    /// By default this node. Only a core may name another provider.
    #[schema(value_type = Option<String>)]
    provider: Option<ProviderName>,
    /// By default all of that provider's losses.
    losses: Option<Vec<ShownLoss>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ShownLoss {
    id: u64,
    /// The count that the operator saw. Any readings beyond it stay unseen.
    lost: u64,
}

/// Shows who is in reach, and how much waits at each provider
#[utoipa::path(
    get, path = "/v1/providers", operation_id = "listProviders", security(("token" = ["read"])),
    responses((status = 200, description = "The providers", body = ProvidersView)),
)]
pub(super) async fn providers(access: Reader) -> Result<Json<ProvidersView>, Refusal> {
    Ok(Json(access.ask(request::Providers).await?))
}

/// Lists this node's losses, and at a core the latest unseen losses of every provider
#[utoipa::path(
    get, path = "/v1/losses", operation_id = "listLosses", security(("token" = ["read"])),
    responses((status = 200, description = "The unseen first, and the latest first", body = Vec<LossView>)),
)]
pub(super) async fn losses(access: Reader) -> Result<Json<Vec<LossView>>, Refusal> {
    Ok(Json(access.ask(request::Losses).await?))
}

/// Marks losses as seen
#[utoipa::path(
    post, path = "/v1/losses/seen", operation_id = "markLossesSeen", security(("token" = ["admin"])),
    request_body = SeenBody,
    responses((status = 204, description = "They are marked, or another provider has been told to mark them")),
)]
pub(super) async fn mark_seen(access: Admin, request: HttpRequest) -> Result<StatusCode, Refusal> {
    let example = r#"{"provider":"amb-7","losses":[{"id":3,"lost":120}]}"#;
    let SeenBody { provider, losses } = access.api.json(request, example).await?;
    if losses.as_ref().is_some_and(|losses| losses.len() > MAX_LOSSES) {
        return Err(Refusal::invalid(format!("`losses` has more than {MAX_LOSSES} entries; leave it out to mark all")));
    }
    let shown = losses.map(|losses| losses.iter().map(|it| SeenLoss { id: it.id, items: it.lost }).collect());
    access.ask(request::MarkLossesSeen { provider, shown }).await.map(|()| StatusCode::NO_CONTENT)
}
