//! The item on `$rejected` that stands for a message which can never be accepted.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hourglass_model::PayloadKind;
use hourglass_model::items::ItemsBuilder;
use serde::Serialize;

#[derive(Serialize)]
struct Rejection<'a> {
    topic: &'a str,
    client: &'a str,
    reason: &'a str,
    payload: String,
}

/// `payload` must already be cut to the item limit.
pub(super) fn pack(topic: &str, client: &str, reason: &str, payload: &[u8], items: &mut ItemsBuilder) {
    let rejection = Rejection { topic, client, reason, payload: STANDARD.encode(payload) };
    items.push(PayloadKind::Json, None, &serde_json::to_vec(&rejection).expect("text can be written as JSON"));
}
