//! Publishing on a topic with no announcement first, as a webhook does.

use axum::Json;
use axum::extract::Request as HttpRequest;
use hourglass_model::{ServiceName, Topic};
use hourglass_provider::api::{Announcement, ServiceRole, ServiceView, request};

use super::access::Publisher;
use super::items::{Accepted, BodyParameters, accept_for};
use super::params::{Named, Parameters};
use super::{Kind, Refusal, services};

/// Accepts items on a topic, and announces its producer if there is none
#[utoipa::path(
    post, path = "/v1/topics/{*topic}", operation_id = "publishOnTopic", security(("token" = ["publish"])),
    params(
        ("topic" = String, Path, description = "The topic, which may hold slashes"),
        ("Idempotency-Key" = Option<String>, Header, description = "A repeat under the same key is accepted once"),
        BodyParameters,
    ),
    request_body(content((String = "text/plain"), ("*/*"))),
    responses((status = 200, description = "They are synced to disk", body = Accepted)),
)]
pub(super) async fn publish(
    access: Publisher,
    Named(topic): Named<Topic>,
    request: HttpRequest,
) -> Result<Json<Accepted>, Refusal> {
    let parameters = Parameters::any(request.uri())?;
    let service = producer_of(&access, &topic).await?;
    accept_for(&access, &service, &parameters, request).await
}

/// The producer that has the topic's name, or `http/` and that name if the first is in use for something else. It is
/// announced if it does not exist. One that exists keeps its announcement, and so its `allow`.
pub(super) async fn producer_of(access: &Publisher, topic: &Topic) -> Result<Box<ServiceView>, Refusal> {
    let names = [topic.to_string(), format!("http/{topic}")];
    for name in names.iter().filter_map(|name| name.parse::<ServiceName>().ok()) {
        match services::describe(access, name.clone()).await {
            Ok(service)
                if service.listing.role == ServiceRole::Producer && service.listing.topics == [topic.clone()] =>
            {
                return Ok(service);
            }
            Ok(_) => {}
            Err(refusal) if refusal.kind() == Kind::NotFound => {
                let announcement = Announcement { topics: vec![topic.clone()], ..Announcement::default() };
                return Ok(access.ask(request::Announce { name, announcement }).await?.service);
            }
            Err(refusal) => return Err(refusal),
        }
    }
    Err(Kind::Conflict.because(format!(
        "the services `{}` are announced with other topics; announce one for this topic, and post to it by name",
        names.join("` and `")
    )))
}
