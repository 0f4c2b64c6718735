//! An operator's commit: its input position, outputs and state. JSON in it is kept as it was sent.

use std::borrow::Cow;
use std::fmt;

use axum::Json;
use axum::extract::Request as HttpRequest;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use hourglass_formats::{DecodeOptions, check_json, check_xml};
use hourglass_model::items::ItemsBuilder;
use hourglass_model::{PayloadKind, ServiceName, Timestamp, excerpt, format_size, json_string};
use hourglass_provider::api::{Commit, Outputs, request};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::access::Publisher;
use super::body::TREE_GROWTH;
use super::items::{decode_options, refusal};
use super::params::{LOG_HEADER, Named, header};
use super::{Kind, Refusal, body};

const EXAMPLE: &str = r#"{"offset":17,"outputs":[{"data":{"alarm":true}}],"state":{"seen":17}}"#;
/// About the memory that a run of outputs to the same circuits takes, beside its items and names.
const RUN_BYTES: usize = 512;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CommitBody<'a> {
    after: Option<u64>,
    offset: u64,
    #[serde(borrow)]
    #[schema(value_type = Option<Vec<OutputBody>>)]
    outputs: Option<&'a RawValue>,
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
    #[serde(borrow)]
    #[schema(value_type = Option<Vec<String>>)]
    circuits: Option<&'a RawValue>,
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
    let limit = access.api.bodies.decoded_limit();
    let ((commit, bytes), mut charge) =
        upload.decode(TREE_GROWTH, move |body| decode(body, &options, log, limit)).await?;
    charge.shrink_to(bytes);
    let request::Committed { offset, committed } = access.hand_over(request::Commit { name, commit }, charge).await?;
    Ok(Json(Committed { offset, committed }))
}

/// Also returns the approximate memory that the commit takes. Together with the body, that is at most `limit`.
fn decode(
    bytes: &[u8],
    options: &DecodeOptions,
    log: Option<String>,
    limit: usize,
) -> Result<(Commit, usize), Refusal> {
    let text = body::text(bytes)?;
    let CommitBody { after, offset, outputs, state } = body::parse_object(&text, EXAMPLE)?;
    let untimed = DecodeOptions { time_field: None, ..options.clone() };
    let state = state.map(|state| check_json(state.get(), &untimed).map_err(|error| refusal(&error, "state: ")));
    let state = state.transpose()?.map(|(state, _)| state.into_owned());

    let room = limit.saturating_sub(bytes.len() + if let Cow::Owned(copy) = &text { copy.len() } else { 0 });
    let mut packer = OutputPacker { options, untimed, runs: Vec::new(), bytes: 0, room, index: None, refusal: None };
    if let Some(outputs) = outputs.map(RawValue::get) {
        serde_json::Deserializer::from_str(outputs).deserialize_seq(&mut packer).map_err(|error| {
            let before = &text[..outputs.as_ptr().addr() - text.as_ptr().addr()];
            let line = before.matches('\n').count() + error.line();
            packer.refusal.take().unwrap_or_else(|| {
                let index = packer.index.map(|index| format!("[{index}]")).unwrap_or_default();
                body::malformed(&format!("outputs{index}: {error}"), line, EXAMPLE)
            })
        })?;
    }
    let finish = |Run { circuits, items, .. }| Outputs { batches: items.finish(), circuits };
    let bytes = packer.bytes + state.as_ref().map_or(0, String::len);
    Ok((Commit { after, offset, outputs: packer.runs.into_iter().map(finish).collect(), state, log }, bytes))
}

/// Packs each output as it is parsed, since a list of them all could take many times the body's memory.
struct OutputPacker<'a> {
    options: &'a DecodeOptions,
    untimed: DecodeOptions,
    runs: Vec<Run<'a>>,
    bytes: usize,
    room: usize,
    /// The output that is being parsed, once the array has been entered.
    index: Option<usize>,
    refusal: Option<Refusal>,
}

struct Run<'a> {
    circuits_json: Option<&'a str>,
    circuits: Option<Vec<String>>,
    items: ItemsBuilder,
}

impl<'a> OutputPacker<'a> {
    fn push(&mut self, index: usize, output: &OutputBody<'a>) -> Result<(), Refusal> {
        let circuits_json = output.circuits.map(RawValue::get);
        let starts_run = self.runs.last().is_none_or(|run| run.circuits_json != circuits_json);
        // The provider copies each batch, and each name is a string of its own.
        self.bytes += 2 * (output.data.get().len() + 2);
        if starts_run {
            self.bytes += RUN_BYTES + circuits_json.map_or(0, |json| json.len() + 64 * json.matches(',').count());
        }
        if self.bytes > self.room {
            let cause = format!("the commit takes too much memory from outputs[{index}] on; commit less at once");
            return Err(Kind::TooLarge.because(cause));
        }
        if starts_run {
            let circuits = circuits_json.map(serde_json::from_str).transpose().map_err(|_| {
                Refusal::invalid(format!("outputs[{index}].circuits: give an array of the circuits' ids, as strings"))
            })?;
            self.runs.push(Run { circuits_json, circuits, items: ItemsBuilder::default() });
        }
        let run = self.runs.last_mut().expect("the first output starts a run");
        output.pack(index, if output.time.is_some() { &self.untimed } else { self.options }, &mut run.items)
    }
}

impl<'a> Visitor<'a> for &mut OutputPacker<'a> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut outputs: A) -> Result<(), A::Error> {
        for index in 0.. {
            self.index = Some(index);
            let Some(output) = outputs.next_element()? else { break };
            if let Err(refusal) = self.push(index, &output) {
                self.refusal = Some(refusal);
                return Err(de::Error::custom("refused"));
            }
        }
        Ok(())
    }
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
