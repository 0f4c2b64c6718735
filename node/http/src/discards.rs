//! Where a proxy outside the node reports the readings that it dropped, skipped or gave up.

use axum::extract::Request as HttpRequest;
use axum::http::StatusCode;
use hourglass_provider::api::{Discard, ProxyRequest, Request};

use super::Refusal;
use super::access::Publisher;

const EXAMPLE: &str = r#"{"source":"oximeter","reason":"bad checksum","count":3}"#;

/// Counts readings that a proxy gave up
#[utoipa::path(
    post, path = "/v1/discards", operation_id = "reportDiscard", security(("token" = ["publish"])),
    request_body = Discard,
    responses((status = 204, description = "They are counted in the status and the metrics")),
)]
pub(super) async fn report(access: Publisher, request: HttpRequest) -> Result<StatusCode, Refusal> {
    let discard: Discard = access.api.json(request, EXAMPLE).await?;
    if discard.source.trim().is_empty() || discard.reason.trim().is_empty() {
        return Err(Refusal::invalid(format!("`source` and `reason` must not be empty; write them as in {EXAMPLE}")));
    }
    access.ask(Request::Proxy(ProxyRequest::Discard(discard))).await.map(|_| StatusCode::NO_CONTENT)
}
