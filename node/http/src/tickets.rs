//! Gives a browser a URL at which its `EventSource` can read a circuit, without its token in the URL.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::http::{Method, Uri};
use hourglass_model::Timestamp;
use hourglass_provider::api::request;
use hourglass_provider::{Ticket, TokenTable};
use serde::Serialize;
use utoipa::ToSchema;

use super::access::{Caller, Reader};
use super::params::{Named, Parameters};
use super::{Kind, Refusal};

/// An `EventSource` reconnects with the same URL, so a ticket must outlast a shift's outages.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, ToSchema)]
pub(super) struct IssuedTicket {
    /// The path of the circuit's items, with the ticket. A caller that needs no token gets no ticket.
    url: String,
    /// No read can begin with the ticket after this.
    expires: Option<String>,
}

/// Makes a URL that reads this circuit without the Authorization header
#[utoipa::path(
    post, path = "/v1/circuits/{id}/ticket", operation_id = "makeTicket", security(("token" = ["read"])),
    params(("id" = String, Path, description = "The circuit's id or name")),
    responses((status = 200, description = "The URL", body = IssuedTicket)),
)]
pub(super) async fn issue(access: Reader, Named(circuit): Named<String>) -> Result<Json<IssuedTicket>, Refusal> {
    // With the id, the ticket does not read a later circuit of the same name.
    let id = access.ask(request::Circuit { circuit }).await?.id;
    let ticket = access.token().map(|token| Ticket::issue(token, &id, (SystemTime::now() + LIFETIME).into()));
    let query = ticket.as_ref().map_or(String::new(), |ticket| format!("?ticket={}", ticket.to_text()));
    let expires = ticket.map(|ticket| ticket.expires().to_string());
    Ok(Json(IssuedTicket { url: format!("/v1/circuits/{id}/items{query}"), expires }))
}

/// The caller that a request's ticket stands for. `None` unless the request reads a circuit and has a ticket.
pub(super) fn caller(method: &Method, uri: &Uri, tokens: &TokenTable) -> Result<Option<Caller>, Refusal> {
    let circuit = uri.path().strip_prefix("/v1/circuits/").and_then(|rest| rest.strip_suffix("/items"));
    let Some(circuit) = circuit.filter(|_| method == Method::GET) else { return Ok(None) };
    let parameters = Parameters::any(uri)?;
    let Some(text) = parameters.one("ticket")? else { return Ok(None) };
    let ticket = Ticket::parse(text, circuit).filter(|ticket| ticket.expires() > Timestamp::from(SystemTime::now()));
    let caller = ticket.and_then(|ticket| Some(Caller::Ticket { name: tokens.holder_of(&ticket)?.0.into(), ticket }));
    caller.map(Some).ok_or_else(|| {
        Kind::Unauthorized.because(
            "this ticket has expired, is for another circuit, or its token is revoked; get a new URL from \
             POST /v1/circuits/ID/ticket",
        )
    })
}
