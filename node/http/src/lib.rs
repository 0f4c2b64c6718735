//! Internal to Hourglass: the HTTP API. It is made of routes that turn a request into one for the provider, and its
//! answer into JSON.
//!
//! Every request passes the [`guard`] first, and a route reaches the provider only through an [`access`] extractor,
//! which checks the scope. Every error is a [`Refusal`].

mod access;
mod admin;
mod body;
mod circuits;
mod commit;
mod connections;
mod console;
mod discards;
mod fleet;
mod guard;
mod influx;
mod items;
mod metrics;
mod openapi;
mod operators;
mod origin;
mod packing;
mod params;
mod probes;
mod reads;
mod refusal;
mod server;
mod services;
mod sql;
mod tickets;
mod topics;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use hourglass_formats::DecodeOptions;
use hourglass_hcdl::HcdlLimits;
use hourglass_model::excerpt;
use hourglass_mqtt::MqttLoad;
use hourglass_runtime::handle::ProviderHandle;
use tokio::sync::watch;

use self::body::Bodies;
use self::connections::Connections;
use self::guard::Guard;
pub use self::metrics::Metrics;
pub use self::origin::Origin;
use self::refusal::{Kind, Refusal};
pub use self::server::{HttpConfig, Server, ServerResources};

/// What the routes share.
struct Api {
    provider: ProviderHandle,
    guard: Guard,
    connections: Arc<Connections>,
    bodies: Bodies,
    metrics: Metrics,
    mqtt: MqttLoad,
    max_body_bytes: usize,
    item_limits: DecodeOptions,
    hcdl_limits: HcdlLimits,
    stopping: watch::Receiver<bool>,
}

fn router(api: Arc<Api>) -> Router {
    let routes = openapi::routes()
        .route("/", get(console::page))
        .route("/console/{name}", get(console::file))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(api.clone());
    // Nested, so that the guard runs before the routing and not once for each route.
    Router::new().fallback_service(routes).layer(from_fn_with_state(api, guard::admit))
}

async fn no_route(uri: Uri) -> Refusal {
    let path = uri.path();
    let cause = match path {
        _ if path.ends_with('/') => "remove the final `/`",
        _ if path.starts_with("/v1/services/") => {
            "a service has /items, /input and /commit; in its name, write `/` as %2F"
        }
        _ if path.starts_with("/v1/circuits/") => {
            "a circuit has /items, /ack, /renew, /ticket and /operators/ID/move; in its name, write `/` as %2F"
        }
        _ => {
            "the routes are under /v1/services, /v1/circuits and others, which /v1/openapi.json lists; the console is at /"
        }
    };
    Kind::NotFound.because(format!("there is no route `{}`: {cause}", excerpt(path)))
}

async fn wrong_method(method: Method, uri: Uri) -> Refusal {
    let method = excerpt(method.as_str());
    let path = excerpt(uri.path());
    Kind::MethodNotAllowed.because(format!("`{path}` does not take {method}; the Allow header lists what it takes"))
}
