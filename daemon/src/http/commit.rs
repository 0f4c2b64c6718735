//! An operator's commit: its input position, outputs and state. JSON in it is kept as it was sent.

use std::borrow::Cow;

use axum::Json;
use axum::extract::Request as HttpRequest;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use hourglass_hcdl::{PayloadKind, ServiceName, Timestamp, excerpt, format_size, json_string};
use hourglass_provider::api::{Answer, Commit, Outputs, Request};
use hourglass_sensor_proxies::{DecodeOptions, check_json, check_xml};
use hourglass_services::items::ItemsBuilder;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::access::Publisher;
use super::items::{decode_options, refusal};
use super::params::{LOG_HEADER, Named, header};
use super::{Kind, Refusal, body};

const EXAMPLE: &str = r#"{"offset":17,"outputs":[{"data":{"alarm":true}}],"state":{"seen":17}}"#;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CommitBody<'a> {
    after: Option<u64>,
    offset: u64,
    #[serde(borrow)]
    outputs: Option<Vec<OutputBody<'a>>>,
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    #[schema(value_type = Option<serde_json::Value>)]
    state: Option<&'a RawValue>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct OutputBody<'a> {
    #[serde(borrow)]
    #[schema(value_type = serde_json::Value)]
    data: &'a RawValue,
    circuits: Option<Vec<String>>,
    r#type: Option<DataType>,
    #[serde(borrow)]
    #[schema(value_type = Option<serde_json::Value>)]
    time: Option<&'a RawValue>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum DataType {
    Xml,
    Text,
    Base64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Committed {
    offset: u64,
    committed: bool,
}

/// Commits an operator's position, outputs and state together
#[utoipa::path(
    post, path = "/v1/services/{name}/commit", operation_id = "commit", security(("token" = ["publish"])),
    params(
        ("name" = String, Path, description = "The service's name"),
        ("Hourglass-Log" = Option<String>, Header, description = "From an earlier read; 409 if that history is gone"),
    ),
    request_body = CommitBody,
    responses((status = 200, description = "The offset that stands", body = Committed)),
)]
pub(super) async fn commit(
    access: Publisher,
    Named(name): Named<ServiceName>,
    request: HttpRequest,
) -> Result<Json<Committed>, Refusal> {
    let log = header(request.headers(), LOG_HEADER);
    let options = decode_options(&access, &name).await?;
    let upload = access.api.upload(request).await?;
    let (commit, _charge) = upload.decode(move |body| decode(body, &options, log)).await?;
    match access.ask(Request::Commit { name, commit }).await? {
        Answer::Committed { offset, committed } => Ok(Json(Committed { offset, committed })),
        _ => Err(Refusal::mismatched()),
    }
}

fn decode(bytes: &[u8], options: &DecodeOptions, log: Option<String>) -> Result<Commit, Refusal> {
    let text = body::text(bytes)?;
    let CommitBody { after, offset, outputs, state } = body::parse_object(&text, EXAMPLE)?;
    let untimed = DecodeOptions { time_field: None, ..*options };
    let state = state.map(|state| check_json(state.get(), &untimed).map_err(|error| refusal(&error, "state: ")));
    let state = state.transpose()?.map(|(state, _)| state.into_owned());

    let mut runs: Vec<(Option<Vec<String>>, ItemsBuilder)> = Vec::new();
    for (index, output) in outputs.into_iter().flatten().enumerate() {
        if runs.last().is_none_or(|(circuits, _)| *circuits != output.circuits) {
            runs.push((output.circuits.clone(), ItemsBuilder::default()));
        }
        let last = runs.len() - 1;
        output.pack(index, if output.time.is_some() { &untimed } else { options }, &mut runs[last].1)?;
    }
    let outputs = runs.into_iter().map(|(circuits, items)| Outputs { batches: items.finish(), circuits }).collect();
    Ok(Commit { after, offset, outputs, state, log })
}

impl OutputBody<'_> {
    fn pack(&self, index: usize, options: &DecodeOptions, items: &mut ItemsBuilder) -> Result<(), Refusal> {
        let place = || format!("outputs[{index}]: ");
        let invalid = |cause: String| Refusal::invalid(place() + &cause);
        let given_time = self.time.map(|time| json_string(time.get()).unwrap_or(Cow::Borrowed(time.get())).parse());
        let given_time: Option<Timestamp> = given_time.transpose().map_err(|error| invalid(format!("{error}")))?;
        let Some(data_type) = self.r#type else {
            let (json, time) = check_json(self.data.get(), options).map_err(|error| refusal(&error, &place()))?;
            items.push(PayloadKind::Json, given_time.or(time), json.as_bytes());
            return Ok(());
        };
        let text: String = serde_json::from_str(self.data.get())
            .map_err(|_| invalid("with a `type`, `data` must be a string of valid Unicode".into()))?;
        let (kind, payload) = match (data_type, &options.time_field) {
            (DataType::Xml, _) => {
                let (xml, time) = check_xml(&text, options).map_err(|error| refusal(&error, &place()))?;
                items.push(PayloadKind::Xml, given_time.or(time), xml.as_bytes());
                return Ok(());
            }
            (_, Some(field)) => {
                return Err(invalid(format!("text and bytes have no time field `{}`; give a `time`", excerpt(field))));
            }
            (DataType::Text, None) => (PayloadKind::Text, text.into_bytes()),
            (DataType::Base64, None) => {
                let bytes = STANDARD_PAD_INDIFFERENT.decode(text.split_ascii_whitespace().collect::<String>());
                (PayloadKind::Bytes, bytes.map_err(|error| invalid(format!("`data` is not base 64: {error}")))?)
            }
        };
        if payload.len() > options.max_item_bytes {
            let limit = format_size(options.max_item_bytes as u64);
            let cause = format!("the item is over the limit of {limit}; split it, or raise --max-item-size");
            return Err(Kind::TooLarge.because(place() + &cause));
        }
        items.push(kind, given_time, &payload);
        Ok(())
    }
}

/// A `state` of null is a state; only one that is left out keeps the last.
fn even_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}
