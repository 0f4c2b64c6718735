//! Takes a body of [`timed`] items.

use axum::extract::Request as HttpRequest;
use axum::http::header::CONTENT_TYPE;
use hourglass_hcdl::ServiceName;
use hourglass_provider::api::{Answer, IdempotencyKey, Request};

use super::access::Publisher;
use super::items::decode_options;
use super::params::header;
use super::{Kind, Refusal, body, services};
use crate::timed::{self, Moment};

/// Gives how many were accepted.
pub(super) async fn accept(
    access: &Publisher,
    name: ServiceName,
    key: Option<IdempotencyKey>,
    request: HttpRequest,
) -> Result<u64, Refusal> {
    let content_type = header(request.headers(), CONTENT_TYPE).unwrap_or_default();
    let service = services::describe(access, name.clone()).await?;
    let now = Moment::named_in(&content_type, (service.now, service.is_now_suspect)).map_err(Refusal::invalid)?;
    let options = decode_options(access, &name).await?;
    let decode = move |bytes: &[u8]| {
        let key = key.map(|key| IdempotencyKey { fingerprint: crc32fast::hash(bytes), ..key });
        match timed::pack(&body::text(bytes)?, now, &options) {
            Ok(batches) => Ok((batches, key)),
            Err(bad) if bad.is_too_large => Err(Kind::TooLarge.because(bad.to_string()).at_line(bad.line)),
            Err(bad) => Err(Refusal::invalid(&bad).at_line(bad.line)),
        }
    };
    let ((batches, key), _charge) = access.api.upload(request).await?.decode(decode).await?;
    match access.ask(Request::Accept { name, batches, key }).await? {
        Answer::Accepted { count } => Ok(count),
        _ => Err(Refusal::mismatched()),
    }
}
