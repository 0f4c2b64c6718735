//! From a message's payload to items.

use std::borrow::Cow;
use std::time::SystemTime;

use hourglass_formats::{DecodeError, DecodeOptions, Decoder, Format, Reading, UtcOffset, check_json};
use hourglass_model::items::ItemsBuilder;
use hourglass_model::{PayloadKind, Timestamp, excerpt, format_size, intended_json};

use super::message::{Refusal, RefusalKind, Verdict};
use super::producers::Route;

/// As for a body over HTTP: a table's rows grow as they become objects, since each repeats the header.
const MAX_GROWTH: usize = 8;

/// Adds all of the payload's items, or none.
pub(super) fn pack(payload: &[u8], route: &Route, items: &mut ItemsBuilder) -> Verdict {
    let has_zone = matches!(route.options.spelling.utc_offset, Some(UtcOffset::Zone(_)));
    let mut recent_times = has_zone.then(|| route.recent_times.lock().expect("nothing panics while it is locked"));
    let mut options = Cow::Borrowed(&route.options);
    if has_zone || route.format.is_some() {
        options.to_mut().now = Some(Timestamp::from(SystemTime::now()));
        options.to_mut().recent_times = recent_times.as_deref().copied().unwrap_or_default();
    }
    let mut push = |kind, time: Option<Timestamp>, payload: &[u8]| {
        items.push(kind, time, payload);
        if let Some((recent_times, time)) = recent_times.as_mut().zip(time) {
            recent_times.note(time);
        }
    };
    match route.format {
        Some(format) => pack_many(payload, Decoder::new(format, options.into_owned()), route, push),
        None => one_item(payload, &options).map(|(kind, time, payload)| push(kind, time, payload)),
    }
}

/// The bytes stay as they came, so that a subscriber gets what was published.
fn one_item<'a>(
    payload: &'a [u8],
    options: &DecodeOptions,
) -> Result<(PayloadKind, Option<Timestamp>, &'a [u8]), Refusal> {
    if payload.len() > options.max_item_bytes {
        let size = payload.len();
        let limit = format_size(options.max_item_bytes as u64);
        return Err(RefusalKind::Unacceptable
            .because(format!("its {size} bytes are over the limit of {limit} (--max-item-size)")));
    }
    let text = str::from_utf8(payload).ok();
    if let Some(json) = text.map(|text| text.strip_prefix('\u{feff}').unwrap_or(text)) {
        match check_json(json, options) {
            Ok((_, time)) => return Ok((PayloadKind::Json, time, json.as_bytes())),
            Err(error) if is_json(json) => return Err(RefusalKind::Unacceptable.because(explain(&error))),
            Err(_) => {}
        }
    }
    if let Some(json) = intended_json(payload).filter(|_| options.time_field.is_some()) {
        let (_, time) =
            check_json(&json, options).map_err(|error| RefusalKind::Unacceptable.because(explain(&error)))?;
        return Ok((PayloadKind::Text, time, payload));
    }
    match &options.time_field {
        Some(field) => Err(RefusalKind::Unacceptable.because(format!(
            "the payload is not JSON, so it has no time field `{}`; give its rule a `format`, or no `time_field`",
            excerpt(field)
        ))),
        None => Ok((if text.is_some() { PayloadKind::Text } else { PayloadKind::Bytes }, None, payload)),
    }
}

fn explain(error: &DecodeError) -> String {
    match error.suggested_flag() {
        Some(flag) => format!("{error} (in an [[mqtt.topic]] rule, --{flag} is `{}`)", flag.replace('-', "_")),
        None => error.to_string(),
    }
}

/// Whatever its depth and its time.
fn is_json(text: &str) -> bool {
    check_json(text, &DecodeOptions { max_item_bytes: usize::MAX, max_depth: usize::MAX, ..Default::default() }).is_ok()
}

fn pack_many(
    payload: &[u8],
    decoder: Decoder,
    route: &Route,
    mut push: impl FnMut(PayloadKind, Option<Timestamp>, &[u8]),
) -> Verdict {
    let Route { options, columns, .. } = route;
    let format = route.format.expect("the rule has a format");
    let mut readings = Vec::new();
    let mut bytes = Vec::new();
    let limit = options.max_item_bytes.max(payload.len()).saturating_mul(MAX_GROWTH);
    let mut keep = |reading: Reading<'_>| {
        if bytes.len() <= limit {
            readings.push((reading.kind, reading.time, bytes.len()..bytes.len() + reading.payload.len()));
            bytes.extend_from_slice(reading.payload);
        }
    };
    let mut decoder = decoder.with_columns(columns);
    let decoded = decoder.feed(payload, &mut keep).and_then(|()| decoder.finish(&mut keep));
    decoded.map_err(|error| RefusalKind::Unacceptable.because(format!("as {format}, {}", explain(&error))))?;
    if format == Format::Csv && readings.is_empty() && columns.is_empty() && !payload.trim_ascii().is_empty() {
        return Err(RefusalKind::Unacceptable
            .because("as csv, it is a header with no rows; if it is a row, give its rule `columns`"));
    }
    if bytes.len() > limit {
        return Err(
            RefusalKind::Unacceptable.because(format!("its items come to over {MAX_GROWTH} times --max-item-size"))
        );
    }
    for (kind, time, place) in readings {
        push(kind, time, &bytes[place]);
    }
    Ok(())
}
