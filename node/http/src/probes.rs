//! Health probes for a supervisor or a load balancer. They need no token, so they reveal little and cost little.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use hourglass_provider::api::{Problem, request};
use tokio::time::timeout;

use super::{Api, Kind, Refusal};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Whether the provider answers
#[utoipa::path(get, path = "/healthz", responses((status = 200, description = "It does", body = String)))]
pub(super) async fn health(State(api): State<Arc<Api>>) -> Result<&'static str, Refusal> {
    ask(&api).await.map(|_| "ok\n")
}

/// Whether items would now be accepted
#[utoipa::path(get, path = "/readyz", responses((status = 200, description = "They would", body = String)))]
pub(super) async fn readiness(State(api): State<Arc<Api>>) -> Result<&'static str, Refusal> {
    ask(&api).await??;
    Ok("ready\n")
}

async fn ask(api: &Api) -> Result<Result<(), Problem>, Refusal> {
    let answer = timeout(TIMEOUT, api.provider.ask(request::Readiness)).await;
    answer.map_err(|_| Kind::Unavailable.because("the provider has not answered for 5 s; look at its log and its disk"))
}
