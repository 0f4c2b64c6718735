//! The HTTP API: routes that turn a request into one for the provider, and its answer into JSON.
//!
//! Every request passes the [`guard`] first, and a route reaches the provider only through an [`access`] extractor,
//! which checks the scope. Every error is a [`Refusal`].

mod access;
mod admin;
mod body;
mod circuits;
mod commit;
mod guard;
mod items;
mod operators;
mod params;
mod reads;
mod refusal;
mod server;
mod services;
mod sql;
#[cfg(test)]
mod tests;
mod timed;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::{delete, get, post};
use hourglass_hcdl::{HcdlLimits, excerpt};
use tokio::sync::watch;

use self::body::BodyBudget;
use self::guard::Guard;
use self::refusal::{Kind, Refusal};
pub(crate) use self::server::Server;
use crate::handle::ProviderHandle;

/// What the routes share.
struct Api {
    provider: ProviderHandle,
    guard: Guard,
    budget: BodyBudget,
    max_body_bytes: usize,
    max_item_bytes: usize,
    /// Its depth is also the limit for items.
    hcdl_limits: HcdlLimits,
    stopping: watch::Receiver<bool>,
}

fn router(api: Arc<Api>) -> Router {
    let routes = Router::new()
        .route("/v1/services", get(services::list))
        .route("/v1/services/{name}", get(services::show).put(services::announce).delete(services::end))
        .route("/v1/services/{name}/items", post(items::accept))
        .route("/v1/services/{name}/input", get(reads::operator_input))
        .route("/v1/services/{name}/commit", post(commit::commit))
        .route("/v1/circuits", get(circuits::list).post(circuits::open))
        .route("/v1/circuits/{id}", get(circuits::show).put(circuits::open_named).delete(circuits::delete))
        .route("/v1/circuits/{id}/items", get(reads::circuit_items))
        .route("/v1/circuits/{id}/ack", post(circuits::ack))
        .route("/v1/circuits/{id}/renew", post(circuits::renew))
        .route("/v1/circuits/{id}/operators/{operator}/move", post(operators::move_operator))
        .route("/v1/modules", get(operators::modules).post(operators::add_module))
        .route("/v1/views", get(sql::views))
        .route("/v1/status", get(admin::status))
        .route("/v1/invites", post(admin::invite))
        .route("/v1/members/{name}", delete(admin::revoke_member))
        .route("/v1/members/{name}/drain", post(operators::drain).delete(operators::undrain))
        .route("/v1/tokens", get(admin::tokens).post(admin::create_token))
        .route("/v1/tokens/{name}", delete(admin::revoke_token))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(api.clone());
    // Nested, so that the guard runs before the routing and not once for each route.
    Router::new().fallback_service(routes).layer(from_fn_with_state(api, guard::admit))
}

async fn no_route(uri: Uri) -> Refusal {
    let path = uri.path();
    let cause = match path {
        "/" => "the console is not supported in this version; the API begins at /v1/status",
        "/metrics" => "metrics are not supported in this version; /v1/status has the main figures",
        "/v1/openapi.json" => "the OpenAPI description is not supported in this version",
        _ if path.ends_with('/') => "remove the final `/`",
        _ if path.starts_with("/v1/services/") => {
            "a service has /items, /input and /commit; in its name, write `/` as %2F"
        }
        _ if path.starts_with("/v1/circuits/") => {
            "a circuit has /items, /ack, /renew and /operators/ID/move; in its name, write `/` as %2F"
        }
        _ => {
            "the routes are under /v1/services, /v1/circuits, /v1/modules, /v1/views, /v1/status, /v1/invites, \
             /v1/members and /v1/tokens"
        }
    };
    Kind::NotFound.because(format!("there is no route `{}`: {cause}", excerpt(path)))
}

async fn wrong_method(method: Method, uri: Uri) -> Refusal {
    let (method, path) = (excerpt(method.as_str()), excerpt(uri.path()));
    Kind::MethodNotAllowed.because(format!("`{path}` does not take {method}; the Allow header lists what it takes"))
}
