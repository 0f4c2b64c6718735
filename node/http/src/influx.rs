//! InfluxDB's write routes, for Telegraf and InfluxDB's own clients. Each measurement is a topic.
//!
//! Those clients drop a batch after a 4xx and send it again after a 5xx. So a batch is stored whole or not at all, except
//! that version 1, as in InfluxDB, stores the good lines of a batch that has bad ones.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::header::{AUTHORIZATION, RETRY_AFTER};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hourglass_formats::{DecodeOptions, Decoder, Format, Measurement, Precision, Reading, Skipped, Spelling};
use hourglass_model::Topic;
use hourglass_model::items::ItemsBuilder;
use hourglass_provider::api::{Discard, request};
use serde_json::json;

use super::access::Publisher;
use super::body::Scanner;
use super::params::{Parameters, header};
use super::refusal::Detail;
use super::{Kind, Refusal, items, topics};

/// Each is a service. Telegraf with dozens of inputs writes about a hundred.
const MAX_MEASUREMENTS: usize = 1000;
/// `a,b=c d=t` becomes `{"b":"c","d":true}`, with a header.
const GROWTH: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Version {
    One,
    Two,
}

impl Version {
    pub(super) fn of(path: &str) -> Option<Version> {
        match path {
            "/write" | "/ping" => Some(Version::One),
            "/api/v2/write" => Some(Version::Two),
            _ => None,
        }
    }

    /// Gives an answer InfluxDB's headers, and a refusal InfluxDB's body.
    pub(super) fn reword(self, mut response: Response) -> Response {
        if let Some(Detail(detail)) = response.extensions_mut().remove() {
            let (status, code) = match response.status() {
                StatusCode::INSUFFICIENT_STORAGE | StatusCode::SERVICE_UNAVAILABLE => {
                    (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
                }
                status @ StatusCode::UNAUTHORIZED => (status, "unauthorized"),
                status @ StatusCode::FORBIDDEN => (status, "forbidden"),
                status @ StatusCode::PAYLOAD_TOO_LARGE => (status, "request too large"),
                status @ StatusCode::METHOD_NOT_ALLOWED => (status, "method not allowed"),
                status if status.is_server_error() => (status, "internal error"),
                status => (status, "invalid"),
            };
            let body =
                if self == Version::One { json!({"error": detail}) } else { json!({"code": code, "message": detail}) };
            response = (status, Json(body)).into_response();
            if status == StatusCode::SERVICE_UNAVAILABLE {
                response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("5"));
            }
        }
        let version = concat!("hourglass-", env!("CARGO_PKG_VERSION"));
        response.headers_mut().insert("x-influxdb-version", HeaderValue::from_static(version));
        response
    }
}

/// A token in any of InfluxDB's ways: after `Token` or `Bearer`, or as the password in `Basic` or in the parameter `p`.
pub(super) fn token(request: &HttpRequest) -> Option<String> {
    let credentials = match header(request.headers(), AUTHORIZATION).as_ref().and_then(|it| it.split_once(' ')) {
        Some((scheme, encoded)) if scheme.eq_ignore_ascii_case("basic") => {
            String::from_utf8_lossy(&BASE64_STANDARD.decode(encoded.trim()).unwrap_or_default()).into_owned()
        }
        Some((_, credentials)) => credentials.to_owned(),
        None => Parameters::any(request.uri()).ok()?.all("p").next()?.to_owned(),
    };
    credentials.rsplit(':').next().filter(|token| !token.is_empty()).map(str::to_owned)
}

/// Accepts line protocol, as InfluxDB 2 does
#[utoipa::path(
    post, path = "/api/v2/write", operation_id = "writeInfluxV2", security(("token" = ["publish"])),
    params(("precision" = Option<String>, Query, description = "ns, us, ms or s")),
    request_body(content((String = "text/plain"))),
    responses(
        (status = 204, description = "They are synced to disk"),
        (status = "default", description = "A refusal, with `code` and `message`", body = Object),
    ),
)]
pub(super) async fn write_v2(access: Publisher, request: HttpRequest) -> Result<StatusCode, Refusal> {
    write(&access, Version::Two, request).await
}

/// Accepts line protocol, as InfluxDB 1 does
#[utoipa::path(
    post, path = "/write", operation_id = "writeInfluxV1", security(("token" = ["publish"])),
    params(("precision" = Option<String>, Query, description = "n, u, ms, s, m or h")),
    request_body(content((String = "text/plain"))),
    responses(
        (status = 204, description = "They are synced to disk"),
        (status = "default", description = "A refusal, with `error`", body = Object),
    ),
)]
pub(super) async fn write_v1(access: Publisher, request: HttpRequest) -> Result<StatusCode, Refusal> {
    write(&access, Version::One, request).await
}

/// Answers an InfluxDB client's test of the connection
#[utoipa::path(get, path = "/ping", operation_id = "pingInflux", responses((status = 204, description = "The node is up")))]
pub(super) async fn ping() -> StatusCode {
    StatusCode::NO_CONTENT
}

async fn write(access: &Publisher, version: Version, request: HttpRequest) -> Result<StatusCode, Refusal> {
    let precision = Parameters::any(request.uri())?.parsed("precision")?.or(Some(Precision::NANOSECONDS));
    let spelling = Spelling { precision, charset: items::charset(request.headers())?, ..Spelling::default() };
    let options = DecodeOptions { spelling, measurement: Measurement::Never, ..access.api.item_limits.clone() };
    let upload = access.api.upload(request).await?;
    let charge = upload.reserve(upload.len().saturating_mul(GROWTH) + 1024).await;
    let points = Points { room: charge.bytes(), ..Points::default() };
    let sorter = upload
        .scan(
            Sorter { decoder: Decoder::new(Format::Influx, options), points, line_ends: 0, is_in_line: false },
            &charge,
        )
        .await?;
    drop(upload);
    let Points { by_topic, count, bad_lines, first_error, is_too_large, .. } = sorter.finish();
    if is_too_large {
        return Err(Kind::TooLarge.because(format!(
            "the batch is too large, or has over {MAX_MEASUREMENTS} measurements; send less at once"
        )));
    }
    let is_stored = count > 0 && (first_error.is_none() || version == Version::One);
    if is_stored {
        let mut parts = Vec::new();
        for (topic, items) in by_topic.into_values() {
            parts.push((topics::producer_of(access, &topic).await?.name, items.finish()));
        }
        access.hand_over(request::AcceptTogether { parts }, charge).await?;
    }
    let Some(error) = first_error else { return Ok(StatusCode::NO_CONTENT) };
    let dropped = bad_lines + if is_stored { 0 } else { count };
    let discard = Discard::new("an InfluxDB client", "its batch had bad lines", Some(dropped));
    _ = access.ask(Discard { detail: Some(error.clone()), ..discard }).await;
    Err(Refusal::invalid(format!(
        "{}unable to parse {error} dropped={dropped}",
        if is_stored { "partial write: " } else { "" }
    )))
}

struct Sorter {
    decoder: Decoder,
    points: Points,
    line_ends: u64,
    is_in_line: bool,
}

#[derive(Default)]
struct Points {
    /// Keyed by the measurement.
    by_topic: BTreeMap<String, (Topic, ItemsBuilder)>,
    count: u64,
    bad_lines: u64,
    first_error: Option<String>,
    /// How many more bytes the items may take.
    room: usize,
    is_too_large: bool,
}

impl Scanner for Sorter {
    fn feed(&mut self, piece: &[u8]) -> bool {
        self.line_ends += piece.iter().filter(|byte| **byte == b'\n').count() as u64;
        self.is_in_line = piece.last().map_or(self.is_in_line, |last| *last != b'\n');
        let fed = self.decoder.feed_skipping_errors(piece, &mut |next| self.points.take(next));
        fed.is_ok() && !self.points.is_too_large
    }
}

impl Sorter {
    fn finish(mut self) -> Points {
        if let Err(error) = self.decoder.finish(&mut |reading| self.points.take(Ok(reading))) {
            self.points.take(Err(Skipped { error, last_line: self.line_ends + u64::from(self.is_in_line) }));
        }
        self.points
    }
}

impl Points {
    fn take(&mut self, next: Result<Reading<'_>, Skipped>) {
        let reading = match next {
            Ok(reading) => reading,
            Err(Skipped { error, last_line }) => {
                // A quote that is left open takes the following lines with it.
                self.bad_lines += last_line.saturating_sub(error.line());
                return self.refuse(&error);
            }
        };
        if !self.by_topic.contains_key(reading.measurement) {
            match reading.measurement.parse::<Topic>() {
                Ok(topic) if topic.is_reserved() => {
                    return self.refuse(&format!("line {}: a measurement may not begin with `$`", reading.line));
                }
                Ok(_) if self.by_topic.len() == MAX_MEASUREMENTS => self.is_too_large = true,
                Ok(topic) => _ = self.by_topic.insert(reading.measurement.to_owned(), (topic, ItemsBuilder::default())),
                Err(error) => {
                    return self.refuse(&format!("line {}: the measurement is the topic, and {error}", reading.line));
                }
            }
        }
        match (self.by_topic.get_mut(reading.measurement), self.room.checked_sub(reading.payload.len() + 8)) {
            (Some((_, items)), Some(room)) => {
                items.push(reading.kind, reading.time, reading.payload);
                self.room = room;
                self.count += 1;
            }
            _ => self.is_too_large = true,
        }
    }

    fn refuse(&mut self, error: &dyn ToString) {
        self.bad_lines += 1;
        self.first_error.get_or_insert_with(|| error.to_string());
    }
}
