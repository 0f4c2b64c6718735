//! Streams a circuit's items, or an operator's input.
//!
//! A page is fetched only when the client has taken the last one, so a slow reader costs one page of memory. The lease
//! is renewed apart from that, for as long as the read is open.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use hourglass_model::{LeaseTerm, ServiceName, excerpt};
use hourglass_provider::api::{Inbox, LineStyle, Page, Request, request};
use hourglass_runtime::handle::ProviderHandle;
use hourglass_runtime::shutdown::stopped;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use utoipa::IntoParams;

use super::access::{Access, Reader};
use super::connections::{Connection, Resource, Share};
use super::params::{LOG_HEADER, Named, Parameters, header};
use super::{Kind, Refusal};

const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
const EVENT_STREAM: &str = "text/event-stream";
/// Proxies close an event stream that is silent for much longer than this, as the HTML standard warns.
const EVENT_STREAM_SILENCE: Duration = Duration::from_secs(15);
/// A page is written out in parts of about this size.
const CHUNK_BYTES: usize = 256 << 10;
/// However short a lease is, its renewals do not spin.
const SHORTEST_RENEWAL: Duration = Duration::from_millis(10);

// Only for the description: the values are read with `Parameters`, which names what is wrong with them.
#[derive(IntoParams)]
#[expect(dead_code)]
#[into_params(parameter_in = Query)]
struct ReadParameters {
    /// Begin after this offset; without it, after the last that was acknowledged or committed
    after: Option<u64>,
    /// With false, end with what is there
    follow: Option<bool>,
}

/// Streams what a circuit delivers
#[utoipa::path(
    get, path = "/v1/circuits/{id}/items", operation_id = "readCircuit", security(("token" = ["read"])),
    params(
        ("id" = String, Path, description = "The circuit's id or name"),
        ReadParameters,
        ("ticket" = Option<String>, Query, description = "Stands for a token; the ticket route gives it"),
        ("Hourglass-Log" = Option<String>, Header, description = "From an earlier read; 409 if that history is gone"),
    ),
    responses((status = 200, description = "Items and notices, one JSON object each", content(
        (String = "application/x-ndjson"), (String = "text/event-stream"),
    )), (status = 204, description = "For an event stream: the circuit is complete, and nothing is left")),
)]
pub(super) async fn circuit_items(
    Reader(access): Reader,
    Named(circuit): Named<String>,
    Extension(connection): Extension<Connection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    open(access, connection, Inbox::Circuit(circuit), &uri, &headers).await
}

/// Streams an operator's input
#[utoipa::path(
    get, path = "/v1/services/{name}/input", operation_id = "readInput", security(("token" = ["read"])),
    params(
        ("name" = String, Path, description = "The service's name"),
        ReadParameters,
        ("Hourglass-Log" = Option<String>, Header, description = "From an earlier read; 409 if that history is gone"),
    ),
    responses((status = 200, description = "Items and notices, one JSON object each", content(
        (String = "application/x-ndjson"), (String = "text/event-stream"),
    ))),
)]
pub(super) async fn operator_input(
    Reader(access): Reader,
    Named(name): Named<ServiceName>,
    Extension(connection): Extension<Connection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    open(access, connection, Inbox::Operator(name), &uri, &headers).await
}

async fn open(
    access: Access,
    connection: Connection,
    inbox: Inbox,
    uri: &Uri,
    headers: &HeaderMap,
) -> Result<Response, Refusal> {
    let known: &[&str] =
        if let Inbox::Circuit(_) = inbox { &["after", "follow", "ticket"] } else { &["after", "follow"] };
    let parameters = Parameters::of(uri, known)?;
    // A browser that reconnects repeats its URL, so the header is more recent than `after`.
    let (after, log_of_event) = match header(headers, LAST_EVENT_ID) {
        Some(id) => {
            let (after, log) = id.split_once('@').map_or((id.as_str(), None), |(after, log)| (after, Some(log)));
            (Some(offset("Last-Event-ID", after)?), log.map(str::to_owned))
        }
        None => (parameters.one("after")?.map(|after| offset("after", after)).transpose()?, None),
    };
    let follow = parameters.flag("follow")?.unwrap_or(true);
    let wants_events = header(headers, ACCEPT).is_some_and(|types| types.to_ascii_lowercase().contains(EVENT_STREAM));

    let needs_first_id = wants_events && log_of_event.is_none();
    let log = log_of_event.or_else(|| header(headers, LOG_HEADER));

    wait_for_buffers(&connection).await;
    // This read does not wait, so that a refusal gets its status and the headers leave at once.
    let page = access.ask(request::Read { inbox: inbox.clone(), after, log, wait: false }).await?;
    // An EventSource reconnects whenever a stream ends, until it is told this.
    if wants_events && page.last && page.is_empty() {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let too_many = || {
        Kind::Unavailable.because(
            "the node has as many open reads as it can, and this client has the most; close some, or raise the \
             node's limit on open files",
        )
    };
    let stream = follow.then(|| connection.open_stream(format!("{inbox:?}")).ok_or_else(too_many)).transpose()?;
    // An id with no data is no event. It makes a browser that has had none yet reconnect to the same log.
    let first_id = after.filter(|after| needs_first_id && *after > 0 && page.is_empty());
    let first_id = first_id.map(|after| Ok(format!("id: {}\n\n", page.event_id(after)).into_bytes()));
    let (lease, lease_changes) = watch::channel(page.lease);
    tokio::spawn(keep_renewing(access.api.provider.clone(), inbox.clone(), lease_changes));
    let media_type = if wants_events { EVENT_STREAM } else { "application/x-ndjson" };
    let headers = [(CONTENT_TYPE, media_type.to_owned()), (LOG_HEADER, page.log.clone())];
    let end = (!follow).then_some(page.head);
    let read =
        OpenRead { access, connection, _stream: stream, inbox, wants_events, end, lease, next: Next::Write(page) };
    let chunks = futures::stream::unfold(read, async |mut read| {
        let chunk = read.next_chunk().await?;
        Some((Ok::<_, Infallible>(chunk), read))
    });
    Ok((headers, Body::from_stream(futures::stream::iter(first_id).chain(chunks))).into_response())
}

/// Applies backpressure: while unread answers fill the memory for them, no more are produced.
async fn wait_for_buffers(connection: &Connection) {
    connection.wait_for(Resource::Buffers, 0).await;
}

struct OpenRead {
    access: Access,
    connection: Connection,
    _stream: Option<Share>,
    inbox: Inbox,
    wants_events: bool,
    /// The offset at which a read that does not follow ends.
    end: Option<u64>,
    /// Dropping this sender ends the lease renewals.
    lease: watch::Sender<LeaseTerm>,
    next: Next,
}

enum Next {
    Write(Page),
    /// With `log`, a circuit that is deleted and put again under its name is not taken for the same one.
    Fetch {
        after: u64,
        log: String,
    },
    End,
}

impl OpenRead {
    /// Once the headers are sent, an error cannot be reported, so any error ends the stream between two lines.
    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        let mut chunk = Vec::new();
        while chunk.is_empty() {
            match std::mem::replace(&mut self.next, Next::End) {
                Next::End => return None,
                Next::Write(mut page) => {
                    let style = if self.wants_events { LineStyle::ServerSentEvents } else { LineStyle::Ndjson };
                    page.drain(style, &mut chunk, CHUNK_BYTES);
                    if *self.lease.borrow() != page.lease {
                        self.lease.send_replace(page.lease);
                    }
                    if !page.is_empty() {
                        self.next = Next::Write(page);
                    } else if !page.last && self.end.is_none_or(|end| page.through < end) {
                        self.next = Next::Fetch { after: page.through, log: page.log };
                    }
                }
                Next::Fetch { after, log } => {
                    wait_for_buffers(&self.connection).await;
                    let inbox = self.inbox.clone();
                    let wait = self.end.is_none();
                    let read = request::Read { inbox, after: Some(after), log: Some(log.clone()), wait };
                    tokio::select! {
                        biased;
                        () = stopped(self.access.api.stopping.clone()) => {}
                        () = self.access.revoked() => {}
                        answer = self.access.ask(read) => match answer {
                            Ok(page) if wait || page.through > after => self.next = Next::Write(page),
                            _ => {}
                        },
                        () = sleep(EVENT_STREAM_SILENCE), if self.wants_events => {
                            chunk.extend(b":\n\n");
                            self.next = Next::Fetch { after, log };
                        }
                    }
                }
            }
        }
        Some(chunk)
    }
}

/// Renews at once, at every third of the lease, and when the read closes, so that the client has a whole lease in
/// which to come back.
async fn keep_renewing(provider: ProviderHandle, inbox: Inbox, mut lease: watch::Receiver<LeaseTerm>) {
    let renewal = || match inbox.clone() {
        Inbox::Circuit(circuit) => Request::RenewCircuit { circuit },
        Inbox::Operator(name) => Request::RenewService { name },
    };
    loop {
        // A refusal that lasts also ends the read.
        let _ = provider.ask(renewal()).await;
        let third = match *lease.borrow_and_update() {
            LeaseTerm::For(term) => (term / 3).max(SHORTEST_RENEWAL),
            LeaseTerm::Forever => Duration::MAX,
        };
        if let Ok(Err(_closed)) = timeout(third, lease.changed()).await {
            break;
        }
    }
    let _ = provider.ask(renewal()).await;
}

fn offset(name: &str, text: &str) -> Result<u64, Refusal> {
    text.trim().parse().map_err(|_| {
        Refusal::invalid(format!(
            "`{name}` is `{}`; give the offset of the last line that you have, or 0",
            excerpt(text)
        ))
    })
}
