//! The API's routes. One annotation on each handler gives both its route and its part of the OpenAPI description.

use std::sync::{Arc, LazyLock};

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{
    Api, admin, circuits, commit, discards, fleet, influx, items, metrics, operators, probes, reads, refusal, services,
    sql, tickets, topics,
};

#[derive(OpenApi)]
#[openapi(
    info(title = "Hourglass", description = "One node of a data collection overlay. Answers may gain keys."),
    components(schemas(refusal::Document))
)]
struct Outline;

fn described() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::with_openapi(Outline::openapi())
        .routes(routes!(services::list))
        .routes(routes!(services::show, services::announce, services::end))
        .routes(routes!(items::accept))
        .routes(routes!(topics::publish))
        .routes(routes!(influx::write_v2))
        .routes(routes!(influx::write_v1))
        .routes(routes!(influx::ping))
        .routes(routes!(discards::report))
        .routes(routes!(reads::operator_input))
        .routes(routes!(commit::commit))
        .routes(routes!(circuits::list, circuits::open))
        .routes(routes!(circuits::show, circuits::open_named, circuits::delete))
        .routes(routes!(reads::circuit_items))
        .routes(routes!(circuits::ack))
        .routes(routes!(circuits::renew))
        .routes(routes!(tickets::issue))
        .routes(routes!(operators::move_operator))
        .routes(routes!(operators::modules, operators::add_module))
        .routes(routes!(sql::views))
        .routes(routes!(admin::status))
        .routes(routes!(fleet::providers))
        .routes(routes!(fleet::losses))
        .routes(routes!(fleet::mark_seen))
        .routes(routes!(admin::invite))
        .routes(routes!(admin::revoke_member))
        .routes(routes!(operators::drain, operators::undrain))
        .routes(routes!(admin::tokens, admin::create_token))
        .routes(routes!(admin::revoke_token))
        .routes(routes!(metrics::scrape))
        .routes(routes!(probes::health))
        .routes(routes!(probes::readiness))
        .routes(routes!(description))
}

pub(super) fn routes() -> Router<Arc<Api>> {
    described().split_for_parts().0
}

/// Sends this description
#[utoipa::path(get, path = "/v1/openapi.json", operation_id = "openApi", security(("token" = [])),
    responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
async fn description() -> Response {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(document);
    ([(CONTENT_TYPE, "application/json")], Json(&*DOCUMENT)).into_response()
}

/// The generated description, with the error response and the security scheme that all operations share.
fn document() -> Value {
    let mut document = json!(described().into_openapi());
    let problem = json!({"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}});
    let refusal = json!({"description": "A refusal, whose `detail` names the cause and the fix", "content": problem});
    let paths = document["paths"].as_object_mut().into_iter().flatten();
    let paths = paths.filter(|(path, _)| influx::Version::of(path).is_none()).map(|(_, operations)| operations);
    for operation in paths.filter_map(Value::as_object_mut).flat_map(|path| path.values_mut()) {
        operation["responses"]["default"] = refusal.clone();
    }
    // A topic may hold slashes, which only the router has a notation for.
    if let Some(paths) = document["paths"].as_object_mut()
        && let Some(path) = paths.remove("/v1/topics/{*topic}")
    {
        paths.insert("/v1/topics/{topic}".into(), path);
    }
    // Another provider's view of a circuit has none of these.
    document["components"]["schemas"]["ManagedCircuit"]["required"] = json!([]);
    let token = json!({"type": "http", "scheme": "bearer", "description": "Not needed where the API is on loopback"});
    document["components"]["securitySchemes"] = json!({"token": token});
    document
}
