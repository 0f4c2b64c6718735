//! Moving operators, draining providers, and users' modules.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request as HttpRequest};
use axum::http::StatusCode;
use hourglass_model::ProviderName;
use hourglass_provider::api::{CircuitView, DrainView, ModuleView, request};
use hourglass_wasm::{MAX_MODULE_BYTES, binary_of};
use serde::Deserialize;
use utoipa::ToSchema;

use super::Refusal;
use super::access::{Admin, Reader};
use super::body::TREE_GROWTH;
use super::params::{NOT_UTF8, Named};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct MoveBody {
    #[schema(value_type = String)]
    to: ProviderName,
}

/// Moves a running operator
///
/// Only the circuit's maker or an admin may.
#[utoipa::path(
    post, path = "/v1/circuits/{id}/operators/{operator}/move", operation_id = "moveOperator", security(("token" = ["read"])),
    params(
        ("id" = String, Path, description = "The circuit's id or name"),
        ("operator" = String, Path, description = "The operator's id"),
    ),
    request_body = MoveBody,
    responses((status = 200, description = "It runs there", body = CircuitView)),
)]
pub(super) async fn move_operator(
    access: Reader,
    path: Result<Path<(String, String)>, PathRejection>,
    request: HttpRequest,
) -> Result<Json<Box<CircuitView>>, Refusal> {
    let Path((circuit, operator)) = path.map_err(|_| Refusal::invalid(NOT_UTF8))?;
    let MoveBody { to } = access.api.json(request, r#"{"to":"core-2"}"#).await?;
    Ok(Json(access.ask(request::Move { circuit, operator, to }).await?))
}

/// Moves the operators off a provider
#[utoipa::path(
    post, path = "/v1/members/{name}/drain", operation_id = "drain", security(("token" = ["admin"])),
    params(("name" = String, Path, description = "The provider's name")),
    responses((status = 200, description = "What it still runs", body = DrainView)),
)]
pub(super) async fn drain(access: Admin, Named(provider): Named<ProviderName>) -> Result<Json<DrainView>, Refusal> {
    Ok(Json(access.ask(request::Drain { provider, is_draining: true }).await?))
}

/// Lets a provider take operators again
#[utoipa::path(
    delete, path = "/v1/members/{name}/drain", operation_id = "undrain", security(("token" = ["admin"])),
    params(("name" = String, Path, description = "The provider's name")),
    responses((status = 200, description = "What it runs", body = DrainView)),
)]
pub(super) async fn undrain(access: Admin, Named(provider): Named<ProviderName>) -> Result<Json<DrainView>, Refusal> {
    Ok(Json(access.ask(request::Drain { provider, is_draining: false }).await?))
}

/// Uploads a WebAssembly module, binary or text
#[utoipa::path(
    post, path = "/v1/modules", operation_id = "addModule", security(("token" = ["read"])),
    request_body(content(("application/wasm"), (String = "text/plain"))),
    responses(
        (status = 200, description = "It was known", body = ModuleView),
        (status = 201, description = "It is new", body = ModuleView),
    ),
)]
pub(super) async fn add_module(
    access: Reader,
    request: HttpRequest,
) -> Result<(StatusCode, Json<ModuleView>), Refusal> {
    let upload = access.api.bodies.read(request, MAX_MODULE_BYTES, None).await?;
    let assemble = |file: &[u8]| Ok(binary_of(file).map_err(Refusal::invalid)?.into_owned());
    let (file, charge) = upload.decode(TREE_GROWTH, assemble).await?;
    let request::AddedModule { created, module } = access.hand_over(request::AddModule { file }, charge).await?;
    Ok((if created { StatusCode::CREATED } else { StatusCode::OK }, Json(module)))
}

/// Lists the modules
#[utoipa::path(
    get, path = "/v1/modules", operation_id = "listModules", security(("token" = ["read"])),
    responses((status = 200, description = "The modules", body = Vec<ModuleView>)),
)]
pub(super) async fn modules(access: Reader) -> Result<Json<Vec<ModuleView>>, Refusal> {
    Ok(Json(access.ask(request::Modules).await?))
}
