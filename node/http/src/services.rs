//! Announcing, ending and finding services.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use hourglass_expr::Condition;
use hourglass_model::{LeaseTerm, Predicates, ProviderName, ServiceName, Topic, TopicFilter};
use hourglass_provider::api::{Announcement, ListingView, ServiceRole, ServiceView, request};
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::Refusal;
use super::access::{Publisher, Reader};
use super::params::{Named, Parameters};

const EXAMPLE: &str = r#"{"topics":["vitals"],"predicates":{"crew":2},"lease":"60s"}"#;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct AnnouncementBody {
    #[schema(value_type = Vec<String>)]
    topics: Vec<Topic>,
    #[schema(value_type = Option<Object>)]
    predicates: Option<Predicates>,
    #[schema(value_type = Option<serde_json::Value>)]
    lease: Option<Box<RawValue>>,
    role: Option<UserRole>,
    schema: Option<String>,
    #[schema(value_type = Option<Object>)]
    qos: Option<Predicates>,
    units: Option<BTreeMap<String, String>>,
    time_field: Option<String>,
    #[schema(value_type = Option<Vec<String>>)]
    allow: Option<BTreeSet<ProviderName>>,
}

/// The roles that a user may announce; the others are the overlay's own.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ServiceRole)]
enum UserRole {
    Producer,
    Operator,
}

/// Announces or renews a service
#[utoipa::path(
    put, path = "/v1/services/{name}", operation_id = "announce", security(("token" = ["publish"])),
    params(("name" = String, Path, description = "The service's name")),
    request_body = AnnouncementBody,
    responses(
        (status = 200, description = "It was known", body = ServiceView),
        (status = 201, description = "It is new", body = ServiceView),
    ),
)]
pub(super) async fn announce(
    access: Publisher,
    Named(name): Named<ServiceName>,
    request: HttpRequest,
) -> Result<(StatusCode, Json<Box<ServiceView>>), Refusal> {
    let body: AnnouncementBody = access.api.json(request, EXAMPLE).await?;
    let announcement = Announcement {
        topics: body.topics,
        predicates: body.predicates.unwrap_or_default(),
        lease: body.lease.as_deref().map(lease).transpose()?,
        role: match body.role {
            Some(UserRole::Operator) => ServiceRole::Operator,
            Some(UserRole::Producer) | None => ServiceRole::Producer,
        },
        schema: body.schema,
        qos: body.qos.unwrap_or_default(),
        units: body.units.unwrap_or_default(),
        time_field: body.time_field,
        allow: body.allow,
    };
    let request::Announced { created, service } = access.ask(request::Announce { name, announcement }).await?;
    Ok((if created { StatusCode::CREATED } else { StatusCode::OK }, Json(service)))
}

/// A duration, `forever`, or a number of seconds.
fn lease(json: &RawValue) -> Result<LeaseTerm, Refusal> {
    let as_seconds = |_| serde_json::from_str::<f64>(json.get()).map(|seconds| format!("{seconds}s"));
    let text = serde_json::from_str::<String>(json.get()).or_else(as_seconds).unwrap_or_else(|_| json.get().into());
    text.parse().map_err(Refusal::invalid)
}

/// Shows a service of this provider
#[utoipa::path(
    get, path = "/v1/services/{name}", operation_id = "showService", security(("token" = ["publish"])),
    params(("name" = String, Path, description = "The service's name")),
    responses((status = 200, description = "The service", body = ServiceView)),
)]
pub(super) async fn show(
    access: Publisher,
    Named(name): Named<ServiceName>,
) -> Result<Json<Box<ServiceView>>, Refusal> {
    describe(&access, name).await.map(Json)
}

pub(super) async fn describe(access: &Publisher, name: ServiceName) -> Result<Box<ServiceView>, Refusal> {
    access.ask(request::Service { name }).await
}

/// Ends a service; what it accepted is still delivered
#[utoipa::path(
    delete, path = "/v1/services/{name}", operation_id = "endService", security(("token" = ["publish"])),
    params(("name" = String, Path, description = "The service's name")),
    responses((status = 204, description = "It has ended")),
)]
pub(super) async fn end(access: Publisher, Named(name): Named<ServiceName>) -> Result<StatusCode, Refusal> {
    access.ask(request::EndService { name }).await.map(|()| StatusCode::NO_CONTENT)
}

/// Finds services on any provider
#[utoipa::path(
    get, path = "/v1/services", operation_id = "findServices", security(("token" = ["read"])),
    params(
        ("topic" = Option<String>, Query, description = "A topic, or a filter with + and #"),
        ("where" = Option<Vec<String>>, Query, description = "Conditions on predicates"),
    ),
    responses((status = 200, description = "Those that match", body = Vec<ListingView>, headers(
        ("Hourglass-Partial" = bool, description = "True if some of the registry is out of reach"),
    ))),
)]
pub(super) async fn list(access: Reader, uri: Uri) -> Result<impl IntoResponse, Refusal> {
    let parameters = Parameters::of(&uri, &["topic", "where"])?;
    let topic = parameters.one("topic")?.map(topic_filter).transpose()?;
    let conditions = parameters.all("where").map(|text| text.parse().map(Condition::Where));
    let conditions =
        conditions.collect::<Result<_, _>>().map_err(|error| Refusal::invalid(format!("`where`: {error}")))?;
    let request::Listings { listings, is_partial } = access.ask(request::Services { topic, conditions }).await?;
    Ok(([("hourglass-partial", is_partial.to_string())], Json(listings)))
}

/// A `+` typed into a URL arrives as a space, and a level that is one space can only have been that wildcard.
fn topic_filter(text: &str) -> Result<TopicFilter, Refusal> {
    let levels: Vec<&str> = text.split('/').map(|level| if level == " " { "+" } else { level }).collect();
    levels.join("/").parse().map_err(Refusal::invalid)
}
