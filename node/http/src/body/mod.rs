//! Reads request bodies and decodes them, in a fixed amount of memory however many there are.
//!
//! A body first arrives whole in a [`Spool`], at its client's pace. It then waits for its share of the
//! [`DecodeBudget`], and is decoded at the node's pace.

mod budget;
mod encoding;
mod spool;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use futures::StreamExt;
use hourglass_formats::{DecodeOptions, check_json};
use hourglass_model::{decode_unicode, format_size};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::task::coop::consume_budget;
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::timeout;

pub(super) use self::budget::Charge;
use self::budget::DecodeBudget;
use self::encoding::Encoding;
use self::spool::Spool;
use super::connections::{Activity, Connection};
use super::{Api, Kind, Refusal};

/// A body up to this size is decoded in place: that takes less time than a hand-over to another thread.
const SMALL_BYTES: usize = 64 << 10;
/// An upload that sends nothing for this long is refused even when there is room.
const SILENCE: Duration = Duration::from_secs(60);
/// Each thread gets a heap of its own from the allocator, so their number is part of the budget.
const THREADS: usize = 2;
/// The largest announcement is 256 KiB, and JSON's escapes can make that six times as long.
const MAX_OBJECT_BYTES: usize = 2 << 20;
/// How many times its size a text may take once it is parsed into a tree. `"a",` in an array takes 14 times.
pub(super) const TREE_GROWTH: usize = 32;
/// Room for a parser's message and the piece of the body that it quotes.
const MAX_MESSAGE_CHARS: usize = 400;

pub(super) struct Bodies {
    budget: DecodeBudget,
    threads: Arc<Semaphore>,
    spool_directory: PathBuf,
}

/// A body that has arrived whole.
pub(super) struct Upload<'a> {
    bodies: &'a Bodies,
    connection: Connection,
    spool: Arc<Spool>,
    checksum: u32,
}

/// Whether a request's body has been read to its end.
#[derive(Clone, Default)]
pub(super) struct Progress(Arc<AtomicBool>);

impl Bodies {
    pub(super) fn new(max_body_bytes: usize, spool_directory: PathBuf) -> Bodies {
        let threads = Arc::new(Semaphore::new(THREADS));
        Bodies { budget: DecodeBudget::new(max_body_bytes), threads, spool_directory }
    }

    /// The most memory that one body may decode into.
    pub(super) fn decoded_limit(&self) -> usize {
        self.budget.limit()
    }

    /// The bytes that are reserved for decoded bodies, and the most that can be.
    pub(super) fn usage(&self) -> (u64, u64) {
        self.budget.usage()
    }

    /// Receives a whole body of at most `limit` bytes, as it comes and when unpacked. `flag` is the flag that sets the limit, if there is one.
    pub(super) async fn read(&self, request: Request, limit: usize, flag: Option<&str>) -> Result<Upload<'_>, Refusal> {
        let too_large = || {
            let limit = format_size(limit as u64);
            let fix = flag.map(|flag| format!("; send less at once, or raise {flag}")).unwrap_or_default();
            Kind::TooLarge.because(format!("the body is over the limit of {limit}{fix}"))
        };
        let too_slow = || {
            Kind::Unavailable
                .because("the body came too slowly, and none of it was taken; send it again, in smaller parts")
        };
        let (parts, body) = request.into_parts();
        let connection = parts.extensions.get::<Connection>().ok_or_else(Refusal::bug)?.clone();
        let mut encoding = Encoding::of(&parts.headers)?;
        let promised = usize::try_from(body.size_hint().lower()).ok().filter(|promised| *promised <= limit);
        let promised = promised.ok_or_else(too_large)?;
        let mut chunks = body.into_data_stream();
        let mut spool = Spool::new(&connection);
        let mut checksum = crc32fast::Hasher::new();
        let mut keep = async |bytes: &[u8]| {
            if spool.len() + bytes.len() > limit {
                return Err(too_large());
            }
            checksum.update(bytes);
            spool.push(bytes, promised, &connection, &self.spool_directory).await.map_err(unreadable)
        };
        let receive = async {
            let mut received = 0;
            while let Some(chunk) = timeout(SILENCE, chunks.next()).await.map_err(|_| too_slow())? {
                let chunk = chunk.map_err(|error| Refusal::invalid(format!("the body broke off: {error}")))?;
                received += chunk.len();
                if received > limit {
                    return Err(too_large());
                }
                for piece in chunk.chunks(encoding.piece_bytes()) {
                    keep(&encoding.decode(piece)?).await?;
                    consume_budget().await;
                }
            }
            keep(&encoding.finish()?).await
        };
        connection.enter(Activity::Receiving);
        tokio::select! {
            biased;
            outcome = receive => outcome?,
            () = connection.evicted() => return Err(too_slow()),
        }
        connection.start_working();
        if let Some(Progress(finished)) = parts.extensions.get() {
            finished.store(true, Ordering::Relaxed);
        }
        Ok(Upload { bodies: self, connection, spool: Arc::new(spool), checksum: checksum.finalize() })
    }

    async fn on_another_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let thread = self.threads.clone().acquire_owned().await;
        let failed = |_| Kind::Internal.because("the body could not be decoded; please report this as a bug");
        spawn_blocking(move || (work(), thread).0).await.map_err(failed)?
    }
}

/// Takes a body a piece at a time.
pub(super) trait Scanner: Send + 'static {
    /// Returns whether the scanner wants more of the body.
    fn feed(&mut self, piece: &[u8]) -> bool;
}

impl Upload<'_> {
    pub(super) fn len(&self) -> usize {
        self.spool.len()
    }

    /// Enough to tell the kind of a file.
    pub(super) fn first_bytes(&self) -> Result<Vec<u8>, Refusal> {
        Ok(self.spool.read(0, self.len().min(512)).map_err(unreadable)?.to_vec())
    }

    /// Whether the body is one JSON object that could be an item.
    pub(super) fn is_json_object(&self, limits: &DecodeOptions) -> Result<bool, Refusal> {
        if self.len() > limits.max_item_bytes {
            return Ok(false);
        }
        let bytes = self.spool.read(0, self.len()).map_err(unreadable)?;
        let untimed = DecodeOptions { time_field: None, ..limits.clone() };
        Ok(str::from_utf8(&bytes)
            .is_ok_and(|text| text.trim_start().starts_with('{') && check_json(text, &untimed).is_ok()))
    }

    /// The CRC-32 of the body.
    pub(super) fn checksum(&self) -> u32 {
        self.checksum
    }

    /// Waits for this much memory to decode into, or for the most that a body may have.
    pub(super) async fn reserve(&self, bytes: usize) -> Charge {
        self.bodies.budget.reserve(bytes, &self.connection).await
    }

    /// Runs `decode` on the whole body, on another thread if that is large. The body and all that `decode` makes of it
    /// may take `growth` times its size.
    pub(super) async fn decode<T: Send + 'static>(
        self,
        growth: usize,
        decode: impl FnOnce(&[u8]) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<(T, Charge), Refusal> {
        let charge = self.reserve(self.len().saturating_mul(growth)).await;
        let spool = self.spool.clone();
        let length = self.len();
        let work = move || Ok((decode(&spool.read(0, length).map_err(unreadable)?)?, charge));
        if length <= SMALL_BYTES { work() } else { self.bodies.on_another_thread(work).await }
    }

    /// Replaces the body by what `convert` makes of it, which may take all the memory that a body may decode into. The
    /// checksum stays that of the original.
    pub(super) async fn convert(
        self,
        convert: impl FnOnce(&[u8]) -> Result<Vec<u8>, Refusal> + Send + 'static,
    ) -> Result<Self, Refusal> {
        let _charge = self.reserve(usize::MAX).await;
        let original = self.spool.clone();
        let work = move || convert(&original.read(0, original.len()).map_err(unreadable)?);
        let bytes = self.bodies.on_another_thread(work).await?;
        let mut spool = Spool::new(&self.connection);
        spool.push(&bytes, bytes.len(), &self.connection, &self.bodies.spool_directory).await.map_err(unreadable)?;
        self.connection.start_working();
        Ok(Self { spool: Arc::new(spool), ..self })
    }

    /// Feeds the body to a scanner, which must use no more memory than `charge` covers.
    pub(super) async fn scan<S: Scanner>(&self, mut scanner: S, charge: &Charge) -> Result<S, Refusal> {
        let spool = self.spool.clone();
        let mut starts = (0..self.len()).step_by(SMALL_BYTES);
        let mut step = move |scanner: &mut S| match starts.next() {
            Some(start) => Ok(scanner.feed(&spool.read(start, SMALL_BYTES).map_err(unreadable)?) && starts.len() > 0),
            None => Ok::<_, Refusal>(false),
        };
        if self.len() > SMALL_BYTES && !charge.is_large() {
            let work = move || {
                while step(&mut scanner)? {}
                Ok(scanner)
            };
            return self.bodies.on_another_thread(work).await;
        }
        // The provider copies each batch and frees the original. The allocator uses that memory again only if it came
        // from the same thread, so decoding a large body elsewhere would double its cost.
        while step(&mut scanner)? {
            yield_now().await;
        }
        Ok(scanner)
    }
}

fn unreadable(error: io::Error) -> Refusal {
    Kind::Unavailable.because(format!("the body could not be read back from the node's disk ({error}); send it again"))
}

impl Progress {
    /// Returns `None` if the request has no body.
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
    pub(super) async fn upload(&self, request: Request) -> Result<Upload<'_>, Refusal> {
        self.bodies.read(request, self.max_body_bytes, Some("--max-body-size")).await
    }

    /// The body is JSON whatever its `Content-Type` says, since `curl -d` calls everything a form.
    pub(super) async fn json<T>(&self, request: Request, example: &'static str) -> Result<T, Refusal>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let upload = match self.max_body_bytes <= MAX_OBJECT_BYTES {
            true => self.upload(request).await?,
            false => self.bodies.read(request, MAX_OBJECT_BYTES, None).await?,
        };
        Ok(upload.decode(TREE_GROWTH, move |bytes| parse_object(&text(bytes)?, example)).await?.0)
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
    let refuse = |cause: String, line: usize| malformed(&cause, line, example);
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut parser)
        .map_err(|error| refuse(error.to_string(), error.inner().line()))?;
    parser.end().map_err(|error| refuse(error.to_string(), error.line()))?;
    Ok(value)
}

pub(super) fn malformed(cause: &str, line: usize, example: &str) -> Refusal {
    let cause: String = cause.chars().take(MAX_MESSAGE_CHARS).filter(|c| !c.is_control()).collect();
    Refusal::invalid(format!("{cause}; the body should look like {example}")).at_line(line as u64)
}
