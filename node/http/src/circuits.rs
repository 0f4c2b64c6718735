//! Opening, showing, renewing, acknowledging and deleting circuits.

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::response::{IntoResponse, Response};
use hourglass_hcdl::Circuit;
use hourglass_model::{Diagnostic, Diagnostics, Position, decode_text, excerpt};
use hourglass_provider::api::request::{self, Opened, SqlReply};
use hourglass_provider::api::{CircuitView, SqlRights, ViewListing};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::access::Reader;
use super::body::TREE_GROWTH;
use super::params::{FORM_TYPE, LOG_HEADER, Named, header, media_type};
use super::{Kind, Refusal, sql};

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Offset {
    offset: u64,
}

/// SQL without a SELECT opens no circuit.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Opening {
    Circuit(Box<CircuitView>),
    Views { views: Vec<ViewListing> },
}

/// Opens a circuit, or runs SQL that changes or lists views
#[utoipa::path(
    post, path = "/v1/circuits", operation_id = "openCircuit", security(("token" = ["read"])),
    params(sql::SqlParameters),
    request_body(description = "HCDL or SQL", content((String = "application/xml"), (String = "application/sql"))),
    responses(
        (status = 200, description = "No view has changed", body = Opening),
        (status = 201, description = "The circuit, or the views", body = Opening),
    ),
)]
pub(super) async fn open(access: Reader, request: HttpRequest) -> Result<Response, Refusal> {
    realize(access, None, request).await
}

/// Opens a circuit under a name, unless it is there already
#[utoipa::path(
    put, path = "/v1/circuits/{id}", operation_id = "openNamedCircuit", security(("token" = ["read"])),
    params(
        ("id" = String, Path, description = "The circuit's id or name"),
        sql::SqlParameters,
    ),
    request_body(description = "HCDL or SQL", content((String = "application/xml"), (String = "application/sql"))),
    responses(
        (status = 200, description = "It was there", body = Opening),
        (status = 201, description = "It is new", body = Opening),
    ),
)]
pub(super) async fn open_named(
    access: Reader,
    Named(name): Named<String>,
    request: HttpRequest,
) -> Result<Response, Refusal> {
    realize(access, Some(name), request).await
}

async fn realize(access: Reader, name: Option<String>, request: HttpRequest) -> Result<Response, Refusal> {
    let is_sql = is_sql(&request)?;
    let uri = request.uri().clone();
    let limits = access.api.hcdl_limits;
    let rights = if access.is_admin() { SqlRights::ChangeViews } else { SqlRights::Read };
    let upload = access.api.bodies.read(request, limits.max_bytes, Some("--max-hcdl-size")).await?;
    let decode = move |bytes: &[u8]| {
        Ok(match text_of(bytes)? {
            sql if is_sql => Box::new(sql::circuit(&uri, sql.into_owned())?),
            hcdl => Box::new(Circuit::parse(&hcdl, &limits)?),
        })
    };
    // Setting a circuit up may take many seconds, which is too long to hold a share of the budget.
    let (circuit, _) = upload.decode(TREE_GROWTH, decode).await?;
    let reply = match is_sql {
        true => access.ask(request::RunSql { name, circuit, rights }).await?,
        false => SqlReply::Opened(access.ask(request::OpenCircuit { name, circuit }).await?),
    };
    let status = |created| if created { StatusCode::CREATED } else { StatusCode::OK };
    Ok(match reply {
        SqlReply::Opened(Opened { created, circuit }) => {
            (status(created), [(LOCATION, format!("/v1/circuits/{}", circuit.id))], Json(Opening::Circuit(circuit)))
                .into_response()
        }
        SqlReply::Views { is_changed, views } => (status(is_changed), Json(Opening::Views { views })).into_response(),
    })
}

fn is_sql(request: &HttpRequest) -> Result<bool, Refusal> {
    match media_type(request.headers()).as_deref() {
        None | Some("application/xml" | "text/xml" | "text/plain" | FORM_TYPE) => {}
        Some(other) if other.ends_with("+xml") => {}
        Some("application/sql") => return Ok(true),
        Some(other) => {
            let fix = "send HCDL as application/xml, or SQL as application/sql";
            return Err(Kind::UnsupportedType.because(format!("a circuit cannot be `{}`; {fix}", excerpt(other))));
        }
    }
    match request.uri().query().filter(|query| !query.is_empty()) {
        None => Ok(false),
        Some(query) => Err(Refusal::invalid(format!(
            "parameters such as `{}` are for SQL, which is sent as application/sql; in HCDL, use the circuit's \
             attributes, as in <circuit lease=\"10m\">",
            excerpt(query)
        ))),
    }
}

fn text_of(bytes: &[u8]) -> Result<std::borrow::Cow<'_, str>, Diagnostics> {
    decode_text(bytes).map_err(|error| {
        let position = Position { line: error.line, column: error.column };
        Diagnostics(vec![Diagnostic {
            position,
            message: "this is neither UTF-8 nor UTF-16; save the text as UTF-8".into(),
        }])
    })
}

/// Lists this provider's circuits, and its parts of others'
#[utoipa::path(
    get, path = "/v1/circuits", operation_id = "listCircuits", security(("token" = ["read"])),
    responses((status = 200, description = "The circuits", body = Vec<CircuitView>)),
)]
pub(super) async fn list(access: Reader) -> Result<Json<Vec<CircuitView>>, Refusal> {
    Ok(Json(access.ask(request::Circuits).await?))
}

/// Shows a circuit
#[utoipa::path(
    get, path = "/v1/circuits/{id}", operation_id = "showCircuit", security(("token" = ["read"])),
    params(("id" = String, Path, description = "The circuit's id or name")),
    responses((status = 200, description = "The circuit", body = CircuitView)),
)]
pub(super) async fn show(access: Reader, Named(circuit): Named<String>) -> Result<Json<Box<CircuitView>>, Refusal> {
    Ok(Json(access.ask(request::Circuit { circuit }).await?))
}

/// Renews a circuit's lease
#[utoipa::path(
    post, path = "/v1/circuits/{id}/renew", operation_id = "renewCircuit", security(("token" = ["read"])),
    params(("id" = String, Path, description = "The circuit's id or name")),
    responses((status = 200, description = "The circuit", body = CircuitView)),
)]
pub(super) async fn renew(access: Reader, Named(circuit): Named<String>) -> Result<Json<Box<CircuitView>>, Refusal> {
    Ok(Json(access.ask(request::RenewCircuit { circuit }).await?))
}

/// Deletes a circuit
#[utoipa::path(
    delete, path = "/v1/circuits/{id}", operation_id = "deleteCircuit", security(("token" = ["read"])),
    params(("id" = String, Path, description = "The circuit's id or name")),
    responses((status = 204, description = "It is gone")),
)]
pub(super) async fn delete(access: Reader, Named(circuit): Named<String>) -> Result<StatusCode, Refusal> {
    access.ask(request::DeleteCircuit { circuit }).await.map(|()| StatusCode::NO_CONTENT)
}

/// Frees the lines through an offset
#[utoipa::path(
    post, path = "/v1/circuits/{id}/ack", operation_id = "acknowledge", security(("token" = ["read"])),
    params(
        ("id" = String, Path, description = "The circuit's id or name"),
        ("Hourglass-Log" = Option<String>, Header, description = "From an earlier read; 409 if that history is gone"),
    ),
    request_body = Offset,
    responses((status = 200, description = "The offset that stands", body = Offset)),
)]
pub(super) async fn ack(
    access: Reader,
    Named(circuit): Named<String>,
    request: HttpRequest,
) -> Result<Json<Offset>, Refusal> {
    let log = header(request.headers(), LOG_HEADER);
    let Offset { offset } = access.api.json(request, r#"{"offset":17}"#).await?;
    Ok(Json(Offset { offset: access.ask(request::Ack { circuit, offset, log }).await? }))
}
