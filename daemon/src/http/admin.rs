//! A node's status, its network's members, and its API's tokens.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::StatusCode;
use hourglass_hcdl::ProviderName;
use hourglass_provider::api::{Answer, Request, StatusView, TokenView};
use hourglass_provider::{Role, Scope};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Refusal;
use super::access::{Admin, Reader};
use super::params::Named;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct InviteBody {
    name: ProviderName,
    #[serde(default)]
    core: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TokenBody {
    name: String,
    scopes: BTreeSet<Scope>,
}

/// The provider's status, with the limits that only the API knows.
#[derive(Serialize)]
pub(super) struct Status {
    #[serde(flatten)]
    provider: Box<StatusView>,
    limits: Limits,
}

#[derive(Serialize)]
struct Limits {
    item_bytes: usize,
    body_bytes: usize,
    hcdl_bytes: usize,
    depth: usize,
}

pub(super) async fn status(access: Reader) -> Result<Json<Status>, Refusal> {
    let Answer::Status(provider) = access.ask(Request::Status).await? else {
        return Err(Refusal::mismatched());
    };
    let limits = Limits {
        item_bytes: access.api.max_item_bytes,
        body_bytes: access.api.max_body_bytes,
        hcdl_bytes: access.api.hcdl_limits.max_bytes,
        depth: access.api.hcdl_limits.max_depth,
    };
    Ok(Json(Status { provider, limits }))
}

pub(super) async fn invite(access: Admin, request: HttpRequest) -> Result<(StatusCode, Json<Value>), Refusal> {
    let InviteBody { name, core } = access.api.json(request, r#"{"name":"amb-7","core":false}"#).await?;
    let invite = secret(access.ask(Request::Invite { name, role: if core { Role::Core } else { Role::Edge } }).await?)?;
    Ok((StatusCode::CREATED, Json(json!({"invite": invite}))))
}

pub(super) async fn revoke_member(access: Admin, Named(name): Named<ProviderName>) -> Result<StatusCode, Refusal> {
    access.ask(Request::Revoke { name }).await.map(|_| StatusCode::NO_CONTENT)
}

pub(super) async fn create_token(access: Admin, request: HttpRequest) -> Result<(StatusCode, Json<Value>), Refusal> {
    let TokenBody { name, scopes } = access.api.json(request, r#"{"name":"ward","scopes":["publish"]}"#).await?;
    let token = secret(access.ask(Request::CreateToken { name: name.clone(), scopes: scopes.clone() }).await?)?;
    Ok((StatusCode::CREATED, Json(json!({"name": name, "scopes": scopes, "token": token}))))
}

pub(super) async fn tokens(access: Admin) -> Result<Json<Vec<TokenView>>, Refusal> {
    match access.ask(Request::Tokens).await? {
        Answer::Tokens(tokens) => Ok(Json(tokens)),
        _ => Err(Refusal::mismatched()),
    }
}

pub(super) async fn revoke_token(access: Admin, Named(name): Named<String>) -> Result<StatusCode, Refusal> {
    access.ask(Request::RevokeToken { name }).await.map(|_| StatusCode::NO_CONTENT)
}

fn secret(answer: Answer) -> Result<String, Refusal> {
    match answer {
        Answer::Secret(secret) => Ok(secret),
        _ => Err(Refusal::mismatched()),
    }
}
