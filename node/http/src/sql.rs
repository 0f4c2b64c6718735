//! A circuit that is asked for in SQL, with its attributes as parameters, and the list of views.

use axum::Json;
use axum::http::Uri;
use hourglass_hcdl::{Circuit, Query};
use hourglass_model::{Start, Until, parse_duration};
use hourglass_provider::api::{SqlRights, ViewListing, request};
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::{IntoParams, PartialSchema};

use super::Refusal;
use super::access::Reader;
use super::params::Parameters;

const PARAMETERS: [&str; 11] =
    ["from", "until", "lease", "wait", "priority", "delivery", "notify", "lateness", "idle", "max_wait", "revise"];

pub(super) struct SqlParameters;

impl IntoParams for SqlParameters {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let parameter = |name| {
            let parameter = ParameterBuilder::new().name(name).parameter_in(ParameterIn::Query);
            let meaning = "For SQL alone: the attribute of this name in HCDL";
            parameter.description(Some(meaning)).schema(Some(String::schema())).build()
        };
        PARAMETERS.map(parameter).into()
    }
}

pub(super) fn circuit(uri: &Uri, sql: String) -> Result<Circuit, Refusal> {
    let given = Parameters::of(uri, &PARAMETERS)?;
    let duration = |key| given.read(key, parse_duration);
    let lateness = duration("lateness")?;
    let idle = duration("idle")?;
    let max_wait = duration("max_wait")?;
    let query = Query {
        sql,
        lateness,
        idle,
        max_wait,
        revise: duration("revise")?,
        wait: given.flag("wait")?.unwrap_or(false),
        ..Query::default()
    };
    let circuit = Circuit {
        lease: given.parsed("lease")?,
        delivery: given.parsed("delivery")?.unwrap_or_default(),
        priority: given.parsed("priority")?.unwrap_or_default(),
        from: given.parsed("from")?.unwrap_or_default(),
        until: given.parsed("until")?,
        notify: given.flag("notify")?.unwrap_or(false),
        ..Circuit::of_query(query)
    };
    match (circuit.from, circuit.until) {
        (Start::At(from), Some(Until::At(until))) if until < from => {
            Err(Refusal::invalid(format!("`until` ({until}) is before `from` ({from}); swap them")))
        }
        _ => Ok(circuit),
    }
}

/// Lists the views
#[utoipa::path(
    get, path = "/v1/views", operation_id = "listViews", security(("token" = ["read"])),
    responses((status = 200, description = "The views", body = Vec<ViewListing>)),
)]
pub(super) async fn views(access: Reader) -> Result<Json<Vec<ViewListing>>, Refusal> {
    let circuit = Box::new(Circuit::of_query(Query { sql: "SHOW VIEWS".into(), ..Query::default() }));
    match access.ask(request::RunSql { name: None, circuit, rights: SqlRights::Read }).await? {
        request::SqlReply::Views { views, .. } => Ok(Json(views)),
        request::SqlReply::Opened(_) => unreachable!("SHOW VIEWS opens no circuit"),
    }
}
