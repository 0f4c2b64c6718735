//! A `revised` notice as the rows that an output without an envelope prints.

use hourglass_client::{Item, Line, Notice};
use hourglass_model::{Timestamp, json_field, with_fields};
use serde_json::json;

/// Returns each new row with the revision's number and window among its fields. If there are none, returns one row that
/// marks the withdrawal.
pub(super) fn as_items(notice: &Notice, raw: &str) -> Vec<Item> {
    let Some(window) = &notice.window else { return Vec::new() };
    let mut marks = vec![("_revision", json!(notice.revision))];
    marks.extend([("_window_start", json!(window.start)), ("_window_end", json!(window.end))]);
    marks.extend(notice.producer.as_ref().map(|producer| ("_producer", json!(producer))));
    marks.extend(notice.rows.is_empty().then_some(("_withdrawn", json!(true))));
    let end = window.end.parse::<Timestamp>().unwrap_or_default();
    let envelope = json!({
        "offset": notice.offset,
        "topic": "$query",
        "time": Timestamp::from_micros(end.as_micros().saturating_sub(1)).to_string(),
        "window": {"start": window.start, "end": window.end},
        "missing": notice.missing,
        "partial": json_field(raw, "partial") == Some("true"),
        "approximate": json_field(raw, "approximate") == Some("true"),
    });
    let envelope = envelope.to_string();
    let rows = notice.rows.iter().map(ToString::to_string).chain(notice.rows.is_empty().then(String::new));
    let lines = rows.map(|row| format!(r#"{{"data":{},{}"#, with_fields(&row, marks.clone()), &envelope[1..]));
    lines.filter_map(|line| if let Ok(Line::Item(item)) = Line::parse(line) { Some(item) } else { None }).collect()
}
