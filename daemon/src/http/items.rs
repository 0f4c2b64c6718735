//! Takes a producer's items: the whole body is decoded before any of it goes to the provider.

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use hourglass_hcdl::{ServiceName, format_size};
use hourglass_provider::api::{Answer, IdempotencyKey, Request};
use hourglass_sensor_proxies::{DecodeError, DecodeOptions, Decoder, Format, Reading};
use hourglass_services::items::{Items, ItemsBuilder};
use serde::Serialize;

use super::access::Publisher;
use super::params::{FORM_TYPE, Named, header, media_type};
use super::{Kind, Refusal, services};

/// A table's rows grow as they become objects, since each repeats the header.
const MAX_GROWTH: usize = 8;

#[derive(Serialize)]
pub(super) struct Accepted {
    accepted: u64,
}

pub(super) async fn accept(
    access: Publisher,
    Named(name): Named<ServiceName>,
    request: HttpRequest,
) -> Result<Json<Accepted>, Refusal> {
    let format = format_of(request.headers())?;
    let key = idempotency_key(request.headers())?;
    let options = decode_options(&access, &name).await?;
    let limit = access.api.max_body_bytes.saturating_mul(MAX_GROWTH);
    let decode = move |body: &[u8]| {
        let key = key.map(|key| IdempotencyKey { key, fingerprint: crc32fast::hash(body) });
        let batches = pack(format, options, body, limit)?;
        Ok((batches, key))
    };
    let ((batches, key), _charge) = access.api.upload(request).await?.decode(decode).await?;
    match access.ask(Request::Accept { name, batches, key }).await? {
        Answer::Accepted { count } => Ok(Json(Accepted { accepted: count })),
        _ => Err(Refusal::mismatched()),
    }
}

pub(super) async fn decode_options(access: &Publisher, name: &ServiceName) -> Result<DecodeOptions, Refusal> {
    Ok(DecodeOptions {
        time_field: services::describe(access, name.clone()).await?.time_field,
        max_item_bytes: access.api.max_item_bytes,
        max_depth: access.api.hcdl_limits.max_depth,
    })
}

/// `place` goes before the error's own words.
pub(super) fn refusal(error: &DecodeError, place: &str) -> Refusal {
    match error.is_too_large() {
        true => Kind::TooLarge.because(format!("{place}{error} (--max-item-size)")),
        false => Kind::Invalid.because(format!("{place}{error}")),
    }
}

/// The type is never guessed: the same bytes are one item or many, and JSON or text, by what it says.
fn format_of(headers: &HeaderMap) -> Result<Format, Refusal> {
    match header(headers, CONTENT_TYPE).filter(|_| media_type(headers).as_deref() != Some(FORM_TYPE)) {
        Some(named) => {
            Format::from_content_type(&named).map_err(|error| Kind::UnsupportedType.because(error.to_string()))
        }
        None => Err(Kind::UnsupportedType.because(
            "say what the items are, with a Content-Type of application/x-ndjson, application/json, text/csv, \
             application/xml, text/plain or application/octet-stream; curl's own default is a form",
        )),
    }
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<Vec<u8>>, Refusal> {
    let mut keys = headers.get_all("idempotency-key").iter().map(|key| key.as_bytes().trim_ascii());
    match (keys.next(), keys.next()) {
        (None, _) => Ok(None),
        (Some(key), None) if !key.is_empty() => Ok(Some(key.to_vec())),
        _ => Err(Refusal::invalid("the Idempotency-Key is empty or is given twice; give one, or leave the header out")),
    }
}

/// `limit` is on the bytes of all the items.
fn pack(format: Format, options: DecodeOptions, body: &[u8], limit: usize) -> Result<Vec<Items>, Refusal> {
    let (mut builder, mut bytes) = (ItemsBuilder::default(), 0);
    let mut keep = |reading: Reading<'_>| {
        bytes += reading.payload.len();
        if bytes <= limit {
            builder.push(reading.kind, reading.time, reading.payload);
        }
    };
    let mut decoder = Decoder::new(format, options);
    let decoded = decoder.feed(body, &mut keep).and_then(|()| decoder.finish(&mut keep));
    decoded.map_err(|error| refusal(&error, "").at_line(error.line()))?;
    if bytes > limit {
        let size = format_size(bytes as u64);
        let cause = format!("its items come to {size}, over {MAX_GROWTH} times --max-body-size; send less at once");
        return Err(Kind::TooLarge.because(cause));
    }
    Ok(builder.finish())
}
