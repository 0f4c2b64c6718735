//! Reads request bodies, within a limit for each and a budget for all.
//!
//! A body is charged for the bytes that have come, not for those that it promises, and a small one is not charged at
//! all. When the budget is spent, one upload at a time may overdraw it, so large uploads cannot deadlock; and while
//! any upload waits, those that hold memory and have stalled are refused. So at most two full bodies are held.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::header::CONTENT_ENCODING;
use futures::StreamExt;
use hourglass_hcdl::{decode_unicode, excerpt, format_size};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::params::header;
use super::{Api, Kind, Refusal};

/// A body up to this size is free, and is decoded in place: that takes less time than a hand-over to another thread.
const SMALL_BYTES: usize = 64 << 10;
/// An upload is looked at this often. While others wait, it must have sent `PACE_BYTES` since the last look.
const LOOK: Duration = Duration::from_secs(2);
const PACE_BYTES: usize = 256 << 10;
/// An upload that sends nothing for this long is refused even when nobody waits.
const SILENCE: Duration = Duration::from_secs(60);
/// Room for a parser's message and the piece of the body that it quotes.
const MAX_MESSAGE_CHARS: usize = 400;

pub(super) struct BodyBudget {
    bytes: Arc<Semaphore>,
    overdraft: Arc<Semaphore>,
    /// Each upload that waits for room holds a clone.
    waiting: Arc<()>,
}

/// A whole body.
pub(super) struct Upload {
    bytes: Vec<u8>,
    charge: Charge,
}

/// A body's share of the budget. Keep it for as long as what was made from the body is in memory.
#[derive(Default)]
pub(super) struct Charge {
    bytes: Option<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
}

/// Whether a request's body has been read to its end.
#[derive(Clone, Default)]
pub(super) struct Progress(Arc<AtomicBool>);

impl BodyBudget {
    pub(super) fn new(max_body_bytes: usize) -> BodyBudget {
        let bytes = Semaphore::new(max_body_bytes.min(Semaphore::MAX_PERMITS));
        BodyBudget { bytes: Arc::new(bytes), overdraft: Arc::new(Semaphore::new(1)), waiting: Arc::default() }
    }

    /// `flag` is the one that sets `limit`, if any does.
    pub(super) async fn read(&self, request: Request, limit: usize, flag: Option<&str>) -> Result<Upload, Refusal> {
        let too_large = || {
            let limit = format_size(limit as u64);
            let mend = flag.map(|flag| format!("; send less at once, or raise {flag}")).unwrap_or_default();
            Kind::TooLarge.because(format!("the body is over the limit of {limit}{mend}"))
        };
        let (parts, body) = request.into_parts();
        if let Some(encoding) = header(&parts.headers, CONTENT_ENCODING).filter(|encoding| encoding != "identity") {
            let cause = format!("Content-Encoding `{}` is not supported; send the body as it is", excerpt(&encoding));
            return Err(Kind::UnsupportedType.because(cause));
        }
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        // Pages that are never written to take no memory, so a promise that is not kept costs little.
        let bytes = Vec::with_capacity((body.size_hint().lower() as usize).min(2 * SMALL_BYTES));
        let mut chunks = body.into_data_stream();
        let mut upload = Upload { bytes, charge: Charge::default() };
        let mut pace = Pace { next_look: Instant::now() + LOOK, length_at_last_look: 0 };
        while let Some(chunk) = self.next_chunk(&mut chunks, upload.bytes.len(), &mut pace).await? {
            let length = upload.bytes.len() + chunk.len();
            if length > limit {
                return Err(too_large());
            }
            if length > SMALL_BYTES {
                // Time spent waiting for room is not the client's slowness.
                let asked = Instant::now();
                self.charge(&mut upload.charge, chunk.len()).await;
                pace.next_look += asked.elapsed();
            }
            upload.bytes.extend_from_slice(&chunk);
        }
        if let Some(Progress(finished)) = parts.extensions.get() {
            finished.store(true, Ordering::Relaxed);
        }
        Ok(upload)
    }

    async fn next_chunk(
        &self,
        chunks: &mut BodyDataStream,
        length: usize,
        pace: &mut Pace,
    ) -> Result<Option<bytes::Bytes>, Refusal> {
        let silent_since = Instant::now();
        loop {
            if let Ok(chunk) = timeout_at(pace.next_look, chunks.next()).await {
                return chunk.transpose().map_err(|error| Refusal::invalid(format!("the body broke off: {error}")));
            }
            let is_in_the_way = length > SMALL_BYTES && Arc::strong_count(&self.waiting) > 1;
            if silent_since.elapsed() >= SILENCE || (is_in_the_way && length - pace.length_at_last_look < PACE_BYTES) {
                let cause = "the body came too slowly, and none of it was taken; send it again, in smaller parts";
                return Err(Kind::Unavailable.because(cause));
            }
            *pace = Pace { next_look: Instant::now() + LOOK, length_at_last_look: length };
        }
    }

    async fn charge(&self, charge: &mut Charge, bytes: usize) {
        if charge.overdraft.is_some() {
            return;
        }
        let _waiting = self.waiting.clone();
        tokio::select! {
            biased;
            Ok(more) = self.bytes.clone().acquire_many_owned(u32::try_from(bytes).unwrap_or(u32::MAX)) => {
                match &mut charge.bytes {
                    Some(held) => held.merge(more),
                    None => charge.bytes = Some(more),
                }
            }
            overdraft = self.overdraft.clone().acquire_owned() => charge.overdraft = overdraft.ok(),
        }
    }
}

struct Pace {
    next_look: Instant,
    length_at_last_look: usize,
}

impl Upload {
    /// Runs `decode`, on another thread if the body is large, and frees the body.
    pub(super) async fn decode<T: Send + 'static>(
        self,
        decode: impl FnOnce(&[u8]) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<(T, Charge), Refusal> {
        let is_small = self.bytes.len() <= SMALL_BYTES;
        let work = move || Ok((decode(&self.bytes)?, self.charge));
        if is_small {
            return work();
        }
        let failed = |_| Kind::Internal.because("the body could not be decoded; please report this as a bug");
        tokio::task::spawn_blocking(work).await.map_err(failed)?
    }
}

impl Progress {
    /// Gives nothing if the request has no body.
    pub(super) fn follow(request: &mut Request) -> Option<Progress> {
        let progress = (!request.body().is_end_stream()).then(Progress::default)?;
        request.extensions_mut().insert(progress.clone());
        Some(progress)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Api {
    pub(super) async fn upload(&self, request: Request) -> Result<Upload, Refusal> {
        self.budget.read(request, self.max_body_bytes, Some("--max-body-size")).await
    }

    /// The body is JSON whatever its `Content-Type` says, since `curl -d` calls everything a form.
    pub(super) async fn json<T>(&self, request: Request, example: &'static str) -> Result<T, Refusal>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let decode = move |bytes: &[u8]| parse_object(&text(bytes)?, example);
        Ok(self.upload(request).await?.decode(decode).await?.0)
    }
}

pub(super) fn text(bytes: &[u8]) -> Result<std::borrow::Cow<'_, str>, Refusal> {
    decode_unicode(bytes).map_err(|error| Refusal::invalid(&error).at_line(error.line.into()))
}

pub(super) fn parse_object<'a, T: Deserialize<'a>>(text: &'a str, example: &str) -> Result<T, Refusal> {
    // Serde would also fill a struct from an array.
    if !text.trim_start().starts_with('{') {
        return Err(Refusal::invalid(format!("the body must be a JSON object, such as {example}")));
    }
    let refuse = |cause: String, line: usize| {
        let cause: String = cause.chars().take(MAX_MESSAGE_CHARS).filter(|c| !c.is_control()).collect();
        Refusal::invalid(format!("{cause}; the body should look like {example}")).at_line(line as u64)
    };
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut parser)
        .map_err(|error| refuse(error.to_string(), error.inner().line()))?;
    parser.end().map_err(|error| refuse(error.to_string(), error.line()))?;
    Ok(value)
}
