//! Moving operators, draining providers, and users' modules.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request as HttpRequest};
use axum::http::StatusCode;
use hourglass_hcdl::ProviderName;
use hourglass_provider::api::{Answer, CircuitView, DrainView, ModuleView, Request};
use hourglass_wasm::{MAX_MODULE_BYTES, binary_of};
use serde::Deserialize;

use super::access::{Admin, Reader};
use super::params::{NOT_UTF8, Named};
use super::{Refusal, circuits};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MoveBody {
    to: ProviderName,
}

/// Whoever may open a circuit may pin its operators, so the same scope moves them.
pub(super) async fn move_operator(
    access: Reader,
    path: Result<Path<(String, String)>, PathRejection>,
    request: HttpRequest,
) -> Result<Json<Box<CircuitView>>, Refusal> {
    let Path((circuit, operator)) = path.map_err(|_| Refusal::invalid(NOT_UTF8))?;
    let MoveBody { to } = access.api.json(request, r#"{"to":"core-2"}"#).await?;
    circuits::view(access.ask(Request::Move { circuit, operator, to }).await?)
}

pub(super) async fn drain(access: Admin, Named(provider): Named<ProviderName>) -> Result<Json<DrainView>, Refusal> {
    drain_view(access.ask(Request::Drain { provider, is_draining: true }).await?)
}

pub(super) async fn undrain(access: Admin, Named(provider): Named<ProviderName>) -> Result<Json<DrainView>, Refusal> {
    drain_view(access.ask(Request::Drain { provider, is_draining: false }).await?)
}

fn drain_view(answer: Answer) -> Result<Json<DrainView>, Refusal> {
    match answer {
        Answer::Drain(view) => Ok(Json(view)),
        _ => Err(Refusal::mismatched()),
    }
}

pub(super) async fn add_module(
    access: Reader,
    request: HttpRequest,
) -> Result<(StatusCode, Json<ModuleView>), Refusal> {
    let upload = access.api.budget.read(request, MAX_MODULE_BYTES, None).await?;
    let (file, _charge) = upload.decode(|file| Ok(binary_of(file).map_err(Refusal::invalid)?.into_owned())).await?;
    match access.ask(Request::AddModule { file }).await? {
        Answer::Module { created, module } => {
            Ok((if created { StatusCode::CREATED } else { StatusCode::OK }, Json(module)))
        }
        _ => Err(Refusal::mismatched()),
    }
}

pub(super) async fn modules(access: Reader) -> Result<Json<Vec<ModuleView>>, Refusal> {
    match access.ask(Request::Modules).await? {
        Answer::Modules(modules) => Ok(Json(modules)),
        _ => Err(Refusal::mismatched()),
    }
}
