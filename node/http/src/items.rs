//! Takes a producer's items: the whole body is decoded before any of it goes to the provider.

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use hourglass_connector::timed::{self, Moment};
use hourglass_formats::{DecodeError, DecodeOptions, Format, Spelling};
use hourglass_model::ServiceName;
use hourglass_provider::api::{IdempotencyKey, request};
use serde::Serialize;
use utoipa::ToSchema;

use super::access::Publisher;
use super::body::{Charge, text};
use super::packing::{Layout, pack};
use super::params::{FORM_TYPE, Named, Parameters, header, media_type};
use super::{Kind, Refusal, services};

/// A body of timed items is in memory whole, with a copy in UTF-8 if it is UTF-16, beside its items.
const TIMED_GROWTH: usize = 4;
/// All but the first are also flags of `publish`.
const PARAMETERS: [&str; 6] = ["numbered", "dates", "utc-offset", "columns", "separator", "decimal"];

#[derive(Serialize, ToSchema)]
pub(super) struct Accepted {
    accepted: u64,
}

/// Accepts items, all or none
#[utoipa::path(
    post, path = "/v1/services/{name}/items", operation_id = "publish", security(("token" = ["publish"])),
    params(
        ("name" = String, Path, description = "The service's name"),
        ("Idempotency-Key" = Option<String>, Header, description = "A repeat under the same key is accepted once"),
        ("numbered" = Option<bool>, Query, description = "The key ends in a rising number"),
        ("dates" = Option<String>, Query, description = "dmy, mdy, ymd, serial, serial-1904 or unix"),
        ("utc-offset" = Option<String>, Query, description = "For times that name none"),
        ("columns" = Option<String>, Query, description = "For a table without a header"),
        ("separator" = Option<String>, Query, description = "Between a table's cells"),
        ("decimal" = Option<String>, Query, description = "point or comma"),
    ),
    request_body(content(
        (String = "application/x-ndjson"), (serde_json::Value = "application/json"), (String = "text/csv"),
        (String = "application/senml+json"), (String = "application/sensml+json"), (String = "application/xml"),
        (String = "text/plain"), ("application/octet-stream"), (String = "application/vnd.hourglass.timed+ndjson"),
    )),
    responses((status = 200, description = "They are synced to disk", body = Accepted)),
)]
pub(super) async fn accept(
    access: Publisher,
    Named(name): Named<ServiceName>,
    request: HttpRequest,
) -> Result<Json<Accepted>, Refusal> {
    let parameters = Parameters::of(request.uri(), &PARAMETERS)?;
    let key = idempotency_key(request.headers(), parameters.flag("numbered")?.unwrap_or(false))?;
    if media_type(request.headers()).as_deref() == Some(timed::MEDIA_TYPE) {
        return accept_timed(&access, name, key, request).await;
    }
    let format = format_of(request.headers())?;
    let options = DecodeOptions { spelling: spelling(&parameters)?, ..decode_options(&access, &name).await? };
    let columns: Option<Vec<String>> = parameters.one("columns")?.map(|all| all.split(',').map(Into::into).collect());
    let Spelling { separator, decimal, .. } = options.spelling;
    if format != Format::Csv && (columns.is_some() || separator.is_some() || decimal.is_some()) {
        return Err(Refusal::invalid("`columns`, `separator` and `decimal` are for a table; send text/csv"));
    }
    if format == Format::Csv && columns.is_none() && says_header_is_absent(request.headers()) {
        return Err(Refusal::invalid("the table has `header=absent`; name its columns, as in ?columns=time,temp"));
    }
    let upload = access.api.upload(request).await?;
    let (batches, charge) = pack(&access.api, &upload, &Layout { format, columns, options }).await?;
    let key = fingerprinted(key, upload.checksum());
    drop(upload);
    hand_over(&access, request::Accept { name, batches, key }, charge).await
}

/// For a body of [`timed`] items.
async fn accept_timed(
    access: &Publisher,
    name: ServiceName,
    key: Option<IdempotencyKey>,
    request: HttpRequest,
) -> Result<Json<Accepted>, Refusal> {
    let content_type = header(request.headers(), CONTENT_TYPE).unwrap_or_default();
    let service = services::describe(access, name.clone()).await?;
    let now = Moment::named_in(&content_type, (service.now, service.is_now_suspect)).map_err(Refusal::invalid)?;
    let limits = access.api.item_limits.clone();
    let decode = move |bytes: &[u8]| match timed::pack(&text(bytes)?, now, &limits) {
        Ok(batches) => Ok(batches),
        Err(bad) if bad.is_too_large => Err(Kind::TooLarge.because(bad.to_string()).at_line(bad.line)),
        Err(bad) => Err(Refusal::invalid(&bad).at_line(bad.line)),
    };
    let upload = access.api.upload(request).await?;
    let key = fingerprinted(key, upload.checksum());
    let (batches, charge) = upload.decode(TIMED_GROWTH, decode).await?;
    hand_over(access, request::Accept { name, batches, key }, charge).await
}

async fn hand_over(access: &Publisher, request: request::Accept, charge: Charge) -> Result<Json<Accepted>, Refusal> {
    Ok(Json(Accepted { accepted: access.hand_over(request, charge).await? }))
}

fn fingerprinted(key: Option<IdempotencyKey>, fingerprint: u32) -> Option<IdempotencyKey> {
    key.map(|key| IdempotencyKey { fingerprint, ..key })
}

pub(super) async fn decode_options(access: &Publisher, name: &ServiceName) -> Result<DecodeOptions, Refusal> {
    let time_field = services::describe(access, name.clone()).await?.time_field;
    Ok(DecodeOptions { time_field, ..access.api.item_limits })
}

fn spelling(parameters: &Parameters) -> Result<Spelling, Refusal> {
    Ok(Spelling {
        dates: parameters.parsed("dates")?,
        utc_offset: parameters.parsed("utc-offset")?,
        decimal: parameters.parsed("decimal")?,
        separator: parameters.parsed("separator")?,
    })
}

/// `place` says where in the body the item is, and goes before the error's message.
pub(super) fn refusal(error: &DecodeError, place: &str) -> Refusal {
    let cause = match error.suggested_flag() {
        Some(flag) => format!("{error} (over HTTP, `--{flag} VALUE` is the parameter `?{flag}=VALUE`)"),
        None => error.to_string(),
    };
    match error.is_too_large() {
        true => Kind::TooLarge.because(format!("{place}{cause} (--max-item-size)")),
        false => Kind::Invalid.because(format!("{place}{cause}")),
    }
}

/// The format is never guessed. Only the `Content-Type` says whether the same bytes are one item or many, and JSON or
/// text.
fn format_of(headers: &HeaderMap) -> Result<Format, Refusal> {
    match header(headers, CONTENT_TYPE).filter(|_| media_type(headers).as_deref() != Some(FORM_TYPE)) {
        Some(named) => {
            Format::from_content_type(&named).map_err(|error| Kind::UnsupportedType.because(error.to_string()))
        }
        None => Err(Kind::UnsupportedType.because(
            "say what the items are, with a Content-Type of application/x-ndjson, application/json, text/csv, \
             application/senml+json, application/xml, text/plain or application/octet-stream; curl's own default is a form",
        )),
    }
}

/// Whether the `Content-Type` has RFC 4180's parameter `header=absent`.
fn says_header_is_absent(headers: &HeaderMap) -> bool {
    header(headers, CONTENT_TYPE).is_some_and(|it| it.to_ascii_lowercase().replace('"', "").contains("header=absent"))
}

/// The key's fingerprint is filled in once the body has arrived.
fn idempotency_key(headers: &HeaderMap, is_numbered: bool) -> Result<Option<IdempotencyKey>, Refusal> {
    let mut keys = headers.get_all("idempotency-key").iter().map(|key| key.as_bytes().trim_ascii());
    match (keys.next(), keys.next()) {
        (None, _) => Ok(None),
        (Some(key), None) if !key.is_empty() => {
            Ok(Some(IdempotencyKey { key: key.to_vec(), fingerprint: 0, is_numbered }))
        }
        _ => Err(Refusal::invalid("the Idempotency-Key is empty or is given twice; give one, or leave the header out")),
    }
}
