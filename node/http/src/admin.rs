//! A node's status, its network's members, and its API's tokens.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::StatusCode;
use hourglass_model::ProviderName;
use hourglass_mqtt::MqttUsage;
use hourglass_provider::api::{StatusView, TokenView, request};
use hourglass_provider::{Role, Scope};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::access::{Admin, Reader};
use super::connections::Resource;
use super::params::Named;
use super::{Api, Refusal};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct InviteBody {
    #[schema(value_type = String)]
    name: ProviderName,
    #[serde(default)]
    core: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TokenBody {
    name: String,
    scopes: BTreeSet<Scope>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Invited {
    invite: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct NewToken {
    name: String,
    scopes: BTreeSet<Scope>,
    token: String,
}

/// The provider's status, with the limits that only the API knows.
#[derive(Serialize, ToSchema)]
pub(super) struct Status {
    #[serde(flatten)]
    provider: Box<StatusView>,
    limits: Limits,
    api: Load,
    /// Empty on a node without MQTT.
    mqtt: Vec<MqttUsage>,
}

/// How busy the API is.
#[derive(Serialize, ToSchema)]
pub(super) struct Load {
    pub(super) connections: u64,
    pub(super) connections_limit: u64,
    /// Closed to make room, since the node started.
    pub(super) evicted_connections: u64,
    /// For bodies, what they decode into, and unread answers.
    pub(super) memory_bytes: u64,
    pub(super) memory_limit_bytes: u64,
    /// The part of that for bodies that are still arriving, which has a limit of its own.
    pub(super) body_memory_bytes: u64,
    pub(super) body_memory_limit_bytes: u64,
}

impl Load {
    pub(super) fn of(api: &Api) -> Load {
        let (connections, connections_limit) = api.connections.usage(Resource::Connections);
        let memory =
            [api.connections.usage(Resource::Buffers), api.connections.usage(Resource::Bodies), api.bodies.usage()];
        let (body_memory_bytes, body_memory_limit_bytes) = api.connections.usage(Resource::Bodies);
        Load {
            body_memory_bytes,
            body_memory_limit_bytes,
            connections,
            connections_limit,
            evicted_connections: api.connections.closed_count(),
            memory_bytes: memory.iter().map(|(used, _)| used).sum(),
            memory_limit_bytes: memory.iter().map(|(_, limit)| limit).sum(),
        }
    }
}

#[derive(Serialize, ToSchema)]
struct Limits {
    item_bytes: usize,
    body_bytes: usize,
    hcdl_bytes: usize,
    depth: usize,
}

/// Shows how the node is doing
#[utoipa::path(
    get, path = "/v1/status", operation_id = "status", security(("token" = ["read"])),
    responses((status = 200, description = "Its status", body = Status)),
)]
pub(super) async fn status(access: Reader) -> Result<Json<Status>, Refusal> {
    let (provider, mqtt) = status_of(&access).await?;
    let limits = Limits {
        item_bytes: access.api.item_limits.max_item_bytes,
        body_bytes: access.api.max_body_bytes,
        hcdl_bytes: access.api.hcdl_limits.max_bytes,
        depth: access.api.hcdl_limits.max_depth,
    };
    Ok(Json(Status { provider, limits, api: Load::of(&access.api), mqtt }))
}

/// Makes an invite for one provider
#[utoipa::path(
    post, path = "/v1/invites", operation_id = "invite", security(("token" = ["admin"])),
    request_body = InviteBody,
    responses((status = 201, description = "It is shown only this once", body = Invited)),
)]
pub(super) async fn invite(access: Admin, request: HttpRequest) -> Result<(StatusCode, Json<Invited>), Refusal> {
    let InviteBody { name, core } = access.api.json(request, r#"{"name":"amb-7","core":false}"#).await?;
    let invite = access.ask(request::Invite { name, role: if core { Role::Core } else { Role::Edge } }).await?;
    Ok((StatusCode::CREATED, Json(Invited { invite })))
}

/// Puts a provider out of the network
#[utoipa::path(
    delete, path = "/v1/members/{name}", operation_id = "revokeMember", security(("token" = ["admin"])),
    params(("name" = String, Path, description = "The provider's name")),
    responses((status = 204, description = "It is out")),
)]
pub(super) async fn revoke_member(access: Admin, Named(name): Named<ProviderName>) -> Result<StatusCode, Refusal> {
    access.ask(request::Revoke { name }).await.map(|()| StatusCode::NO_CONTENT)
}

/// Makes a token
#[utoipa::path(
    post, path = "/v1/tokens", operation_id = "createToken", security(("token" = ["admin"])),
    request_body = TokenBody,
    responses((status = 201, description = "It is shown only this once", body = NewToken)),
)]
pub(super) async fn create_token(access: Admin, request: HttpRequest) -> Result<(StatusCode, Json<NewToken>), Refusal> {
    let TokenBody { name, scopes } = access.api.json(request, r#"{"name":"ward","scopes":["publish"]}"#).await?;
    let token = access.ask(request::CreateToken { name: name.clone(), scopes: scopes.clone() }).await?;
    Ok((StatusCode::CREATED, Json(NewToken { name, scopes, token })))
}

/// Lists the tokens
#[utoipa::path(
    get, path = "/v1/tokens", operation_id = "listTokens", security(("token" = ["admin"])),
    responses((status = 200, description = "Without their secrets", body = Vec<TokenView>)),
)]
pub(super) async fn tokens(access: Admin) -> Result<Json<Vec<TokenView>>, Refusal> {
    Ok(Json(access.ask(request::Tokens).await?))
}

/// Revokes a token
#[utoipa::path(
    delete, path = "/v1/tokens/{name}", operation_id = "revokeToken", security(("token" = ["admin"])),
    params(("name" = String, Path, description = "The token's name")),
    responses((status = 204, description = "It is revoked")),
)]
pub(super) async fn revoke_token(access: Admin, Named(name): Named<String>) -> Result<StatusCode, Refusal> {
    access.ask(request::RevokeToken { name }).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn status_of(access: &Reader) -> Result<(Box<StatusView>, Vec<MqttUsage>), Refusal> {
    let mut status = access.ask(request::Status).await?;
    status.warnings.extend(access.api.connections.warnings());
    let mqtt = access.api.mqtt.usage(&access.api.provider).await;
    status.warnings.extend(mqtt.iter().filter_map(MqttUsage::warning));
    Ok((status, mqtt))
}
