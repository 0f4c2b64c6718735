//! Announcing, ending and finding services.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::{StatusCode, Uri};
use hourglass_hcdl::{Condition, LeaseTerm, Predicates, ProviderName, ServiceName, Topic, TopicFilter};
use hourglass_provider::api::{Announcement, Answer, ListingView, Request, ServiceRole, ServiceView};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Refusal;
use super::access::{Publisher, Reader};
use super::params::{Named, Parameters};

const EXAMPLE: &str = r#"{"topics":["vitals"],"predicates":{"crew":2},"lease":"60s"}"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AnnouncementBody {
    topics: Vec<Topic>,
    predicates: Option<Predicates>,
    lease: Option<Box<RawValue>>,
    role: Option<UserRole>,
    schema: Option<String>,
    qos: Option<Predicates>,
    time_field: Option<String>,
    allow: Option<BTreeSet<ProviderName>>,
}

/// The roles that a user may announce; the others are the overlay's own.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum UserRole {
    Producer,
    Operator,
}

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
        time_field: body.time_field,
        allow: body.allow,
    };
    let Answer::Announced { created, service } = access.ask(Request::Announce { name, announcement }).await? else {
        return Err(Refusal::mismatched());
    };
    Ok((if created { StatusCode::CREATED } else { StatusCode::OK }, Json(service)))
}

/// A duration, `forever`, or a number of seconds.
fn lease(json: &RawValue) -> Result<LeaseTerm, Refusal> {
    let as_seconds = |_| serde_json::from_str::<f64>(json.get()).map(|seconds| format!("{seconds}s"));
    let text = serde_json::from_str::<String>(json.get()).or_else(as_seconds).unwrap_or_else(|_| json.get().into());
    text.parse().map_err(Refusal::invalid)
}

pub(super) async fn show(
    access: Publisher,
    Named(name): Named<ServiceName>,
) -> Result<Json<Box<ServiceView>>, Refusal> {
    describe(&access, name).await.map(Json)
}

pub(super) async fn describe(access: &Publisher, name: ServiceName) -> Result<Box<ServiceView>, Refusal> {
    match access.ask(Request::Service { name }).await? {
        Answer::Service(service) => Ok(service),
        _ => Err(Refusal::mismatched()),
    }
}

pub(super) async fn end(access: Publisher, Named(name): Named<ServiceName>) -> Result<StatusCode, Refusal> {
    access.ask(Request::EndService { name }).await.map(|_| StatusCode::NO_CONTENT)
}

pub(super) async fn list(access: Reader, uri: Uri) -> Result<Json<Vec<ListingView>>, Refusal> {
    let parameters = Parameters::of(&uri, &["topic", "where"])?;
    let topic = parameters.one("topic")?.map(topic_filter).transpose()?;
    let conditions = parameters.all("where").map(|text| text.parse().map(Condition::Where));
    let conditions =
        conditions.collect::<Result<_, _>>().map_err(|error| Refusal::invalid(format!("`where`: {error}")))?;
    match access.ask(Request::Services { topic, conditions }).await? {
        Answer::Services(listings) => Ok(Json(listings)),
        _ => Err(Refusal::mismatched()),
    }
}

/// A `+` typed into a URL arrives as a space, and a level that is one space can only have been that wildcard.
fn topic_filter(text: &str) -> Result<TopicFilter, Refusal> {
    let levels: Vec<&str> = text.split('/').map(|level| if level == " " { "+" } else { level }).collect();
    levels.join("/").parse().map_err(Refusal::invalid)
}
