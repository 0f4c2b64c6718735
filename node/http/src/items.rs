//! Takes a producer's items: the whole body is decoded before any of it goes to the provider.

use std::io::Cursor;
use std::ops::ControlFlow;

use axum::Json;
use axum::extract::Request as HttpRequest;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use hourglass_connector::timed::{self, Moment};
use hourglass_formats::{
    Charset, DecodeError, DecodeOptions, Format, Measurement, Spelling, WorkbookError, ZeroRuns, binary_kind,
    sheet_as_csv,
};
use hourglass_model::{ServiceName, format_size};
use hourglass_provider::api::{Discard, IdempotencyKey, ServiceView, request};
use serde::Serialize;
use utoipa::{IntoParams, ToSchema};

use super::access::Publisher;
use super::body::{Charge, Upload, text};
use super::packing::{Layout, Packed, pack};
use super::params::{FORM_TYPE, Named, Parameters, header, media_parameter, media_type};
use super::{Api, Kind, Refusal, services};

/// A body of timed items is in memory whole, with a copy in UTF-8 if it is UTF-16, beside its items.
const TIMED_GROWTH: usize = 4;
/// All but the first are also flags of `publish`.
const PARAMETERS: [&str; 10] = [
    "numbered",
    "time-field",
    "dates",
    "utc-offset",
    "columns",
    "separator",
    "decimal",
    "header-rows",
    "sheet",
    "precision",
];

/// [`PARAMETERS`], for the OpenAPI description.
#[derive(IntoParams)]
#[into_params(parameter_in = Query, rename_all = "kebab-case")]
#[expect(dead_code)]
pub(super) struct BodyParameters {
    /// The Idempotency-Key ends in a rising number
    numbered: Option<bool>,
    /// In place of the service's own; or several to join, as in Date,Time
    time_field: Option<String>,
    /// dmy, mdy, ymd, serial, serial-1904, unix, filetime or dotnet
    dates: Option<String>,
    /// An offset or a zone, for times that name none
    utc_offset: Option<String>,
    /// For a table without a header
    columns: Option<String>,
    /// Between a table's cells
    separator: Option<String>,
    /// point or comma
    decimal: Option<String>,
    /// How many lines a table's header takes
    header_rows: Option<u8>,
    /// Of a workbook
    sheet: Option<String>,
    /// Of the timestamps in line protocol: ns, us, ms or s
    precision: Option<String>,
}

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
        BodyParameters,
    ),
    request_body(content(
        (String = "application/x-ndjson"), (serde_json::Value = "application/json"), (String = "text/csv"),
        (String = "application/senml+json"), (String = "application/sensml+json"), (String = "application/xml"),
        (String = "text/plain"), ("application/octet-stream"), (String = "application/vnd.influxdb.line-protocol"),
        ("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"), (String = "application/vnd.hourglass.timed+ndjson"),
    )),
    responses((status = 200, description = "They are synced to disk", body = Accepted)),
)]
pub(super) async fn accept(
    access: Publisher,
    Named(name): Named<ServiceName>,
    request: HttpRequest,
) -> Result<Json<Accepted>, Refusal> {
    let parameters = Parameters::of(request.uri(), &PARAMETERS)?;
    if is_unlabelled(request.headers()) {
        // Only the `Content-Type` says whether the same bytes are one item or many, and JSON or text.
        return Err(Kind::UnsupportedType.because(
            "say what the items are, with a Content-Type of application/x-ndjson, application/json, text/csv, \
             application/senml+json, application/xml, text/plain or application/octet-stream; curl's own default is a form",
        ));
    }
    let service = services::describe(&access, name).await?;
    accept_for(&access, &service, &parameters, request).await
}

/// Whether the sender has named no media type of its own.
fn is_unlabelled(headers: &HeaderMap) -> bool {
    media_type(headers).is_none_or(|named| named == FORM_TYPE)
}

pub(super) async fn accept_for(
    access: &Publisher,
    service: &ServiceView,
    parameters: &Parameters,
    request: HttpRequest,
) -> Result<Json<Accepted>, Refusal> {
    let name = service.name.clone();
    let key = idempotency_key(request.headers(), parameters.flag("numbered")?.unwrap_or(false))?;
    if media_type(request.headers()).as_deref() == Some(timed::MEDIA_TYPE) {
        if parameters.one("utc-offset")?.is_some() {
            return Err(Refusal::invalid("`utc-offset` is not for timed items; write each `time` with its offset"));
        }
        return accept_timed(access, service, key, request).await;
    }
    let is_unlabelled = is_unlabelled(request.headers());
    let mut layout = layout(&access.api, service, parameters, request.headers())?;
    let mut upload = access.api.upload(request).await?;
    if layout.format == Format::Workbook {
        upload = sheet_of(&access.api, upload, parameters.one("sheet")?.map(str::to_owned)).await?;
    } else if layout.format != Format::Bytes
        && let Some(kind) = binary_kind(&upload.first_bytes()?)
    {
        return Err(Refusal::invalid(format!(
            "the body is {kind}, and not text; send it as application/octet-stream, or say that it is gzip with Content-Encoding"
        )));
    }
    if is_unlabelled && upload.is_json_object(&layout.options)? {
        layout.format = Format::Json;
    }
    let Packed { batches, charge, units, zero_runs } = pack(&access.api, &upload, &layout).await?;
    let key = fingerprinted(key, upload.checksum());
    drop(upload);
    let accepted = hand_over(access, request::Accept { name: name.clone(), batches, key }, charge).await?;
    // The items are accepted, so a failure to note these must not invite the sender to try again.
    if let Some(detail) = zero_runs.describe() {
        _ = access
            .ask(Discard { detail: Some(detail), ..Discard::new(format!("producer `{name}`"), ZeroRuns::REASON, None) })
            .await;
    }
    if !units.is_empty() && units != service.listing.units {
        _ = access.ask(request::SetUnits { name, units }).await;
    }
    Ok(accepted)
}

fn layout(api: &Api, service: &ServiceView, parameters: &Parameters, headers: &HeaderMap) -> Result<Layout, Refusal> {
    let format = Format::from_content_type(&header(headers, CONTENT_TYPE).unwrap_or_default());
    let spelling = Spelling {
        dates: parameters.parsed("dates")?,
        utc_offset: parameters.parsed("utc-offset")?,
        decimal: parameters.parsed("decimal")?,
        separator: parameters.parsed("separator")?,
        header_rows: parameters.parsed("header-rows")?,
        precision: parameters.parsed("precision")?,
        charset: if format == Format::Bytes { None } else { charset(headers)? },
    };
    let columns = Vec::from_iter(parameters.one("columns")?.into_iter().flat_map(|all| all.split(',')).map(Into::into));
    let is_for_table = !columns.is_empty() || spelling.header_rows.is_some();
    let is_for_text_table = spelling.separator.is_some() || spelling.decimal.is_some();
    if (is_for_table && !format.is_table()) || (is_for_text_table && format != Format::Csv) {
        return Err(Refusal::invalid(
            "`columns`, `header-rows`, `separator` and `decimal` are for a table; send text/csv",
        ));
    }
    let says_header_is_absent = media_parameter(headers, "header").is_some_and(|it| it.eq_ignore_ascii_case("absent"));
    if format == Format::Csv && columns.is_empty() && says_header_is_absent {
        return Err(Refusal::invalid("the table has `header=absent`; name its columns, as in ?columns=time,temp"));
    }
    if format == Format::Influx && parameters.one("time-field")?.is_some() {
        return Err(Refusal::invalid("`time-field` is not for line protocol, whose lines end in their times"));
    }
    let time_field = parameters.one("time-field")?.map(str::to_owned).or_else(|| service.time_field.clone());
    let measurement = Measurement::Unless(service.listing.topics.first().map(ToString::to_string).unwrap_or_default());
    Ok(Layout {
        format,
        columns,
        options: DecodeOptions { time_field, spelling, measurement, ..api.item_limits.clone() },
    })
}

pub(super) fn charset(headers: &HeaderMap) -> Result<Option<Charset>, Refusal> {
    let charset = media_parameter(headers, "charset").map(|name| name.parse::<Charset>()).transpose();
    charset.map_err(|error| Kind::UnsupportedType.because(error.to_string()))
}

/// Replaces a workbook by one of its sheets, as CSV.
async fn sheet_of<'a>(api: &Api, workbook: Upload<'a>, sheet: Option<String>) -> Result<Upload<'a>, Refusal> {
    let limit = api.max_body_bytes;
    let convert = move |bytes: &[u8]| {
        let mut csv = Vec::new();
        let converted = sheet_as_csv(&mut Cursor::new(bytes), sheet.as_deref(), limit as u64 / 2, &mut |chunk| {
            csv.extend(chunk);
            if csv.len() > limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        match converted {
            Err(error @ WorkbookError::TooLarge(_)) => Err(Kind::TooLarge.because(format!("the workbook: {error}"))),
            Err(error) => Err(Refusal::invalid(format!("the workbook: {error}"))),
            Ok(_) if csv.len() > limit => Err(Kind::TooLarge.because(format!(
                "the sheet comes to over {}; raise --max-body-size, or use `hourglass publish`",
                format_size(limit as u64)
            ))),
            Ok(_) => Ok(csv),
        }
    };
    workbook.convert(convert).await
}

/// For a body of [`timed`] items.
async fn accept_timed(
    access: &Publisher,
    service: &ServiceView,
    key: Option<IdempotencyKey>,
    request: HttpRequest,
) -> Result<Json<Accepted>, Refusal> {
    let content_type = header(request.headers(), CONTENT_TYPE).unwrap_or_default();
    let name = service.name.clone();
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
    Ok(DecodeOptions { time_field, ..access.api.item_limits.clone() })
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
